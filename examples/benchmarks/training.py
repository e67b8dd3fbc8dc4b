"""The gradients of a wrapped MLP and of scanned blocks, and the time that tracing takes."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import models, peers
from examples.benchmarks.harness import Contender, Race, Timing, Work, close_to, nbytes, random
from examples.benchmarks.models import Params, swiglu
from examples.benchmarks.stopwatch import Entrant, Job

LLAMA_8B = (8192, 14336, 4096)  # Tokens, hidden, width.
# How far a row of a gradient may be from bf16's, after several GEMMs in a format.
TOLERANCES = {"mxfp8": 0.15, "fp8": 0.15, "fp8_block": 0.15, "mxfp4": 0.8}


def _weights(hidden: int, width: int) -> Params:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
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


def blocks(sizes: models.Sizes = models.LLAMA_8B, layers: int = 4) -> Job:
    """The gradients of scanned blocks: by qwix, in plain XLA by `tiled`, and by `auto`."""

    def loss(params: Params, x: jax.Array, dot: models.Function = jnp.dot) -> jax.Array:
        block = functools.partial(models.block, head=sizes.head, dot=dot)
        return jnp.square(models.through_layers(params, x, block).astype(jnp.float32)).mean()

    losses: dict[str, models.Function] = {"bf16, scanned": loss}
    for name, dtype in {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}.items():
        by_qwix = functools.partial(peers.qwix_training_dot, dtype=dtype)
        losses[f"qwix's {name}"] = functools.partial(loss, dot=by_qwix)
        for backend in ("tiled", "auto"):
            losses[f"**`{name}`** by `{backend}`"] = mxfp.quantize_fn(loss, name, backend=backend)
    fast = mxfp.quantize_fn(loss, mxfp.Recipe("fp8", fast_accumulate=True), backend="tiled")
    losses["**`fp8`** by `tiled`, with `fast_accumulate`"] = fast
    entrants = {who: Entrant(jax.grad(fn)) for who, fn in losses.items()}
    inputs = functools.partial(models.inputs, sizes, layers)
    return Job(inputs, entrants, tolerance=0.3, tokens=sizes.batch * sizes.length)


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
