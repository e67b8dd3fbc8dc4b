"""bf16 activations times packed weights, beside bf16 weights."""

from typing import Any

import jax

import mxfp
from examples.benchmarks.harness import Contender, Race, Work, close_to, label, nbytes, random

FORMATS = ("mxfp4", "nvfp4", "mxfp8", "fp8")
SHAPES = [
    *((m, 28672, 8192) for m in (1, 16, 256, 4096)),
    *((m, 4096, 4096) for m in (16, 256, 512, 4096)),
]
_VALUES_BEYOND_L2 = 2**28  # Small weights take turns, until there are this many values.


def _contender(
    xs: list[jax.Array], weights: list[jax.Array], format: str | None, axis: int
) -> Contender:
    numbers = ((1,), (axis,)), ((), ())
    stored: list[Any] = [w if axis else w.T for w in weights]
    stored = [mxfp.quantize(w, format, axis) for w in stored] if format else stored

    def multiply(xs: list[jax.Array], stored: list[Any]) -> list[jax.Array]:
        pairs = zip(xs, stored, strict=True)
        if format is None:
            return [jax.lax.dot_general(x, w, numbers) for x, w in pairs]
        return [mxfp.quantized_dot(x, w, numbers, recipe=None) for x, w in pairs]

    last = stored[-1].dequantize() if format else stored[-1]
    check = close_to(jax.lax.dot_general(xs[-1], last, numbers), 0.01)
    (m, k), outputs = xs[0].shape, len(xs) * len(weights[0])
    work = Work(nbytes(xs, stored) + 2 * m * outputs, bf16_flops=2 * m * k * outputs)
    name = f"`{format}`" if format else "bf16"
    return Contender(name, multiply, (xs, stored), lambda ys: check(ys[-1]), format and work)


def weight_only(m: int, n: int, k: int) -> Race:
    """M x N x K, with a packed weight held as [N, K] and as [K, N]."""
    count = min(16, max(1, _VALUES_BEYOND_L2 // (n * k)))
    xs, weights = (
        [random(2 * i + j, rows, k) for i in range(count)] for j, rows in enumerate((m, n))
    )
    contenders = [_contender(xs, weights, f, axis) for f in (None, *FORMATS) for axis in (1, 0)]
    times = f"{count} of " * (count > 1)
    return Race(f"{times}{label((m, n, k))}, [N, K] / [K, N]", contenders)
