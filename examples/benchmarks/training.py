"""Training steps of a wrapped MLP and of a Llama block, and the time that tracing takes."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import peers
from examples.benchmarks.harness import Contender, Race, Timing, Work, close_to, nbytes, random
from mxfp.attention import dot_product_attention
from mxfp.rope import Rope

Params = dict[str, jax.Array]

LLAMA_8B = (8192, 14336, 4096)  # Tokens, hidden, width.
HEAD, QUERIES_A_KEY = 128, 4
ROPE = Rope(HEAD, theta=5e5)
# How far a row of a gradient may be from bf16's, after several GEMMs in a format.
TOLERANCES = {"mxfp8": 0.15, "fp8": 0.15, "fp8_block": 0.15, "mxfp4": 0.8}


def swiglu(params: Params, x: jax.Array, dot: Callable[..., jax.Array] = jnp.dot) -> jax.Array:
    return dot(jax.nn.silu(dot(x, params["gate"])) * dot(x, params["up"]), params["down"])


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def llama_block(params: Params, x: jax.Array, attend: Callable[..., jax.Array]) -> jax.Array:
    normed = rms_norm(x, params["attention_norm"])
    q, k, v = ((normed @ params[name]).reshape(1, len(x), -1, HEAD) for name in "qkv")
    x += attend(ROPE(q), ROPE(k), v, is_causal=True).reshape(x.shape) @ params["out"]
    return x + swiglu(params, rms_norm(x, params["mlp_norm"]))


def _weights(hidden: int, width: int, **others: tuple[int, int]) -> Params:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width), **others}
    return {name: random(i + 1, *s) * s[0] ** -0.5 for i, (name, s) in enumerate(shapes.items())}


def _gradients(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.square(model(params, x)).sum(), argnums=(0, 1))


def _flops(weights: Params, tokens: int) -> int:
    return 6 * tokens * sum(w.size for w in weights.values())


def _saved_share(recipe: str, x: jax.Array, w: jax.Array) -> str:
    dot = functools.partial(mxfp.quantized_dot, recipe=recipe)
    saved = jax.eval_shape(lambda x, w: jax.vjp(dot, x, w)[1], x, w)
    share = nbytes(saved) / nbytes(x, w)
    return f"a dot saves {share:.1%} of bf16's bytes"


def mlp(tokens: int, hidden: int, width: int) -> Race:
    """Forward and backward through a SwiGLU MLP: tokens x hidden x width."""
    params, x = args = _weights(hidden, width), random(0, tokens, width)
    expected, work = jax.jit(_gradients(swiglu))(*args), Work(fp8_flops=_flops(params, tokens))
    ours = (
        Contender(
            f"`{recipe}`",
            _gradients(mxfp.quantize_fn(swiglu, recipe)),
            args,
            close_to(expected, tolerance),
            work,
            note=_saved_share(recipe, x, params["up"]),
        )
        for recipe, tolerance in TOLERANCES.items()
    )
    by_qwix = _gradients(functools.partial(swiglu, dot=peers.qwix_training_dot))
    contenders = [
        Contender("bf16", _gradients(swiglu), args, close_to(expected, 0.01)),
        *ours,
        Contender("qwix, `fp8`", by_qwix, args, close_to(expected, TOLERANCES["fp8"])),
    ]
    return Race(f"MLP of {width} x {hidden}, {tokens} tokens, with gradients", contenders)


def _compiled(model: Callable[..., jax.Array], args: Any) -> tuple[jax.stages.Compiled, str]:
    """The gradient of `model`, and what it costs in memory and to compile."""
    start = time.perf_counter()
    compiled = jax.jit(_gradients(model)).lower(*args).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return compiled, f"peak {peak / 1e9:.2f} GB; compiles in {seconds:.0f} s"


def block(tokens: int, hidden: int, width: int) -> Race:
    """Forward and backward through a Llama block: tokens x hidden x width."""
    square, narrow = (width, width), (width, width // QUERIES_A_KEY)
    weights = _weights(hidden, width, q=square, k=narrow, v=narrow, out=square)
    gains = dict.fromkeys(("attention_norm", "mlp_norm"), jnp.ones(width, jnp.bfloat16))
    args = weights | gains, random(0, tokens, width)
    plain, note = _compiled(functools.partial(llama_block, attend=peers.attention), args)
    expected = plain(*args)
    model = functools.partial(llama_block, attend=dot_product_attention)
    ours, our_note = _compiled(mxfp.quantize_fn(model, "mxfp8"), args)
    check = close_to(expected, 2 * TOLERANCES["mxfp8"], typical=True)
    scores = 2 * tokens**2 * width  # Causal attention's FLOPs. Its backward pass is in bf16.
    work = Work(fp8_flops=_flops(weights, tokens) + scores, bf16_flops=2.5 * scores)
    contenders = [
        Contender("bf16, cuDNN", plain, args, close_to(expected, 0.02), note=note),
        Contender("`mxfp8`", ours, args, check, work, note=our_note),
    ]
    return Race(f"Llama block of {width} x {hidden}, {tokens} tokens, with gradients", contenders)


def tracing(layers: int, hidden: int, width: int) -> Race:
    """Tracing the gradient of a stack of MLPs from cold caches: layers x hidden x width."""
    params, x = jax.eval_shape(lambda: (_weights(hidden, width), random(0, 8192, width)))

    def stack(layers: list[Params], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, layer: x + swiglu(layer, x), layers, x)

    def contender(name: str, model: Callable[..., jax.Array]) -> Contender:
        def trace() -> Any:
            jax.clear_caches()
            return jax.eval_shape(_gradients(model), [params] * layers, x)

        def check(gradients: Any) -> None:
            assert gradients == ([params] * layers, x)

        return Contender(
            name, trace, (), check, timer=lambda: Timing(*[timeit.timeit(trace, number=1)] * 2)
        )

    contenders = [contender("plain", stack), contender("wrapped", mxfp.quantize_fn(stack))]
    return Race(f"tracing {layers} MLPs", contenders)
