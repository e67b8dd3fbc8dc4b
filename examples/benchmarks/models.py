"""Transformer blocks as plain functions, which know nothing of quantization."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mxfp.rope import Rope

Params = dict[str, jax.Array]
Function = Callable[..., jax.Array]
EPSILON, THETA = 1e-5, 5e5  # Of the norms, and of RoPE.


class Sizes(NamedTuple):
    width: int
    hidden: int
    heads: int
    key_heads: int
    batch: int
    length: int

    @property
    def head(self) -> int:
        return self.width // self.heads


LLAMA_8B = Sizes(4096, 14336, 32, 8, batch=1, length=8192)
LLAMA_1B = Sizes(2048, 8192, 32, 8, batch=4, length=2048)
SMALL = Sizes(768, 2048, 12, 12, batch=32, length=1024)


def attention(*operands: jax.Array, **options: object) -> jax.Array:
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(*operands, implementation=implementation, **options)


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPSILON)
    return normed.astype(x.dtype) * gain[None, None]


def swiglu(params: Params, x: jax.Array, dot: Function = jnp.dot) -> jax.Array:
    return dot(jax.nn.silu(dot(x, params["gate"])) * dot(x, params["up"]), params["down"])


def block(
    params: Params, x: jax.Array, head: int, dot: Function = jnp.dot, attend: Function = attention
) -> jax.Array:
    """A Llama block on x [batch, length, width], which computes in x's dtype."""
    params = jax.tree.map(  # qwix's arrays cast themselves, and keep their fp8.
        lambda w: w.astype(x.dtype), params, is_leaf=lambda w: hasattr(w, "astype")
    )
    normed, rope = rms_norm(x, params["attention_norm"]), Rope(head, theta=THETA)
    q, k, v = (dot(normed, params[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
    x += dot(attend(rope(q), rope(k), v, is_causal=True).reshape(x.shape), params["out"])
    return x + swiglu(params, rms_norm(x, params["mlp_norm"]), dot)


def through_layers(
    params: Params | list[Params], x: jax.Array, layer: Function, remat: bool = False
) -> jax.Array:
    """Unrolls `layer(params, x)` over a list of parameters, or scans it over a stack."""
    is_unrolled = isinstance(params, list)
    layer = jax.checkpoint(layer, prevent_cse=is_unrolled) if remat else layer
    if is_unrolled:
        return functools.reduce(lambda x, params: layer(params, x), params, x)
    return jax.lax.scan(lambda x, params: (layer(params, x), None), x, params)[0]


def unstacked(params: Params) -> list[Params]:
    return [dict(zip(params, layer, strict=True)) for layer in zip(*params.values(), strict=True)]


def inputs(sizes: Sizes, layers: int) -> tuple[Params, jax.Array]:
    """A stack of float32 blocks, and bf16 tokens."""
    width, hidden, narrow = sizes.width, sizes.hidden, sizes.key_heads * sizes.head
    shapes = dict.fromkeys(("gate", "up"), (width, hidden)) | {"down": (hidden, width)}
    shapes |= dict.fromkeys(("q", "out"), (width, width)) | dict.fromkeys("kv", (width, narrow))
    *keys, last = jax.random.split(jax.random.key(0), len(shapes) + 1)
    params = {
        name: jax.random.normal(key, (layers, *shape)) * shape[0] ** -0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    params |= dict.fromkeys(("attention_norm", "mlp_norm"), jnp.ones((layers, width)))
    return params, jax.random.normal(last, (sizes.batch, sizes.length, width)).astype(jnp.bfloat16)
