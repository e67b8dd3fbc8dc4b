"""A training step of a wrapped MLP, and the time that wrapping adds to tracing."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import peers
from examples.benchmarks.dot import Shape
from examples.benchmarks.harness import Contender, close_to, microseconds, print_table, race

Params = dict[str, jax.Array]

# How far a row of a gradient may be from bf16's, after several GEMMs in a format.
TOLERANCES = {"mxfp8": 0.15, "fp8": 0.15, "fp8_block": 0.15, "mxfp4": 0.8}


def swiglu(params: Params, x: jax.Array, dot: Callable[..., jax.Array] = jnp.dot) -> jax.Array:
    return dot(jax.nn.silu(dot(x, params["gate"])) * dot(x, params["up"]), params["down"])


def _inputs(tokens: int, hidden: int, width: int) -> tuple[Params, jax.Array]:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    params = {
        name: jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) * shape[0] ** -0.5
        for i, (name, shape) in enumerate(shapes.items())
    }
    return params, jax.random.normal(jax.random.key(3), (tokens, width), jnp.bfloat16)


def _gradients(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.square(model(params, x)).sum(), argnums=(0, 1))


def _saved_share(recipe: str, x: jax.Array, w: jax.Array) -> str:
    dot = functools.partial(mxfp.quantized_dot, recipe=recipe)
    saved = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(dot, x, w)[1], x, w))
    return f"{sum(s.size * s.dtype.itemsize for s in saved) / (x.nbytes + w.nbytes):.1%}"


def mlp(shapes: list[Shape] | None) -> None:
    """Forward and backward through a SwiGLU MLP; a shape is tokens x hidden x width."""
    for tokens, hidden, width in shapes or [(8192, 14336, 4096)]:
        params, x = _inputs(tokens, hidden, width)
        plain = _gradients(swiglu)
        expected = jax.tree.leaves(jax.jit(plain)(params, x))

        def check(gradients: Any, tolerance: float, expected: Any = expected) -> None:
            for actual, wanted in zip(jax.tree.leaves(gradients), expected, strict=True):
                close_to(wanted, tolerance)(actual)

        def contender(
            name: str, model: Any, tolerance: float, args: Any = (params, x)
        ) -> Contender:
            return Contender(
                name, _gradients(model), args, functools.partial(check, tolerance=tolerance)
            )

        timings = race(
            [
                contender("bf16", swiglu, 0.01),
                *(contender(r, mxfp.quantize_fn(swiglu, r), t) for r, t in TOLERANCES.items()),
                contender(
                    "qwix, fp8 per row",
                    functools.partial(swiglu, dot=peers.qwix_training_dot),
                    0.15,
                ),
            ]
        )
        bf16 = timings["bf16"]
        rows = (
            [
                f"**`{name}`**" if name in TOLERANCES else name,
                microseconds(timing.seconds),
                f"{bf16.seconds / timing.seconds:.2f}",
                f"{bf16.wall_seconds / timing.wall_seconds:.2f}",
                _saved_share(name, x, params["up"]) if name in TOLERANCES else "",
            ]
            for name, timing in timings.items()
        )
        header = ["", "µs", "x bf16", "by wall clock", "bytes saved by a dot, over bf16's"]
        print_table(f"SwiGLU MLP of {width} x {hidden}, {tokens} tokens", header, rows)


def tracing(shapes: list[Shape] | None) -> None:
    """Tracing the gradient of 4 and of 40 MLPs, plain and wrapped."""
    params, x = jax.eval_shape(lambda: _inputs(*(shapes or [(8192, 14336, 4096)])[0]))

    def model(layers: list[Params], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, layer: x + swiglu(layer, x), layers, x)

    def seconds(wrap: Callable[..., Any], layers: int) -> str:
        def trace() -> None:
            jax.clear_caches()
            jax.make_jaxpr(_gradients(wrap(model)))([params] * layers, x)

        return f"{min(timeit.repeat(trace, number=1, repeat=3)):.2f}"

    rows = ([str(n), seconds(lambda fn: fn, n), seconds(mxfp.quantize_fn, n)] for n in (4, 40))
    print_table(
        "Seconds to trace a gradient, from cold caches", ["layers", "plain", "wrapped"], rows
    )
