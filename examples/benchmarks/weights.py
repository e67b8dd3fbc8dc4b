"""bf16 activations times packed weights, beside bf16 weights."""

from typing import Any

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks.dot import Shape
from examples.benchmarks.harness import Contender, close_to, microseconds, print_table, race

FORMATS = ("mxfp4", "nvfp4", "mxfp8", "fp8")
SHAPES = [(m, 28672, 8192) for m in (1, 16, 64, 256, 1024, 4096)]
SHAPES += [(m, 4096, 4096) for m in (16, 256, 4096)]
_VALUES_BEYOND_L2 = 2**28  # Small weights take turns, until there are this many values.


def _contender(
    xs: list[jax.Array], weights: list[jax.Array], format: str | None, axis: int
) -> Contender:
    numbers = ((1,), (axis,)), ((), ())
    stored: list[Any] = [w if axis else w.T for w in weights]
    stored = [mxfp.quantize(w, format, axis) for w in stored] if format else stored

    def multiply(xs: list[jax.Array], stored: list[Any]) -> list[jax.Array]:
        if format is None:
            return [jax.lax.dot_general(x, w, numbers) for x, w in zip(xs, stored, strict=True)]
        return [
            mxfp.quantized_dot(x, w, numbers, recipe=None) for x, w in zip(xs, stored, strict=True)
        ]

    last = stored[-1].dequantize() if format else stored[-1]
    check = close_to(jax.lax.dot_general(xs[-1], last, numbers), 0.01)
    return Contender(f"{format} {axis}", multiply, (xs, stored), lambda results: check(results[-1]))


def _row(m: int, n: int, k: int) -> list[str]:
    count = min(16, max(1, _VALUES_BEYOND_L2 // (n * k)))
    keys = jax.random.split(jax.random.key(0), (2, count))
    xs, weights = (
        [jax.random.normal(key, (rows, k), jnp.bfloat16) for key in row]
        for rows, row in zip((m, n), keys, strict=True)
    )
    timings = race([_contender(xs, weights, f, axis) for f in (None, *FORMATS) for axis in (0, 1)])
    bf16 = min(timings[f"None {axis}"].seconds for axis in (0, 1))
    speeds = (
        " / ".join(f"{bf16 / timings[f'{f} {axis}'].seconds:.2f}" for axis in (0, 1))
        for f in FORMATS
    )
    return [f"{m}x{n}x{k}", microseconds(bf16 / count), *speeds]


def weight_only(shapes: list[Shape] | None) -> None:
    """Weight-only dots, for weights held as [K, N] and as [N, K]."""
    header = ["MxNxK", "bf16: µs", *(f"**`{format}`**" for format in FORMATS)]
    print_table("x bf16, for [K, N] / [N, K]", header, (_row(*shape) for shape in shapes or SHAPES))
