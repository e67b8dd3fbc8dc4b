"""Sends dots and quantization to their back ends."""

from collections.abc import Sequence

import jax

from mxfp._numerics.encoding import encode
from mxfp._numerics.formats import Quantizer
from mxfp._numerics.noise import derive_seed
from mxfp._numerics.qtensor import QTensor, packed
from mxfp._routing.devices import Placement
from mxfp._routing.router import Router, on_kernels
from mxfp.backends import hopper, reference, scaled_matmul, tiled
from mxfp.backends.prepared import as_prepared
from mxfp.backends.problem import Operand, Problem

DOTS = Router("dot", (hopper.BACKEND, scaled_matmul.BACKEND, tiled.BACKEND, reference.BACKEND))
check_backend = DOTS.check


@jax.jit(static_argnums=(1, 2))
def solve(problem: Problem, placement: Placement, name: str) -> jax.Array:
    """The [B, M, N] product, by the back end `name` or by "auto"."""
    return DOTS.run(problem, placement, name)


def kernels_take(
    entries: Sequence[Quantizer | None], highest: bool, placement: Placement, name: str
) -> bool:
    """Whether every GEMM of operands that are quantized by `entries` goes to `hopper`."""
    allowed = name == "hopper" or (name == "auto" and not placement.partitioned)
    if not allowed or hopper.declines_target(placement.target):
        return False
    return all(entry and not hopper.declines_operand(entry.format, highest) for entry in entries)


@jax.jit(static_argnums=(2, 3))
def prepare(first: Operand, second: Operand, placement: Placement, name: str) -> list[Operand]:
    """Quantizes a tensor and its transpose for the two kernels that they feed.

    This depends on the tensor alone, so XLA merges the calls of dots that share it.
    """

    def finish(results: Sequence[QTensor]) -> list[Operand]:
        formats = first.format, second.format
        return [as_prepared(q, f) for q, f in zip(results, formats, strict=True) if f]

    return on_kernels(
        lambda: finish(hopper.prepare(first, second)),
        lambda: finish([first.quantized(), second.quantized()]),
        placement,
        name,
    )


@jax.jit(static_argnums=(2, 3, 4, 5))
def quantize(
    x: jax.Array,
    key: jax.Array | None,
    quantizer: Quantizer,
    axis: int,
    placement: Placement,
    name: str,
) -> QTensor:
    """Quantizes `x` along `axis`, by a kernel where one serves."""
    reason = hopper.declines_target(placement.target) or hopper.declines_quantize(
        x, quantizer, axis
    )
    if name == "hopper" and reason:
        raise ValueError(
            f"backend='hopper' cannot quantize this on {placement.target.kind}: {reason}. "
            "Pass backend='auto' or 'reference'."
        )

    def by_xla() -> QTensor:
        return packed(encode(x, quantizer, axis, None if key is None else derive_seed(key)))

    if reason or name == "reference" or (name == "auto" and placement.partitioned):
        return by_xla()
    return on_kernels(lambda: hopper.encode(x, quantizer, axis), by_xla, placement, name)
