"""Operands that were quantized ahead of their GEMM, for Hopper's kernels.

A trace for Hopper may be lowered for a CPU after all, which must not fold. So a prepared MX
operand is typed as MXFP8: XLA's is the true tensor, and a kernel's is its fold, with the
row's scale in every block.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._numerics import packing, rounding
from mxfp._numerics.formats import Format, element_of
from mxfp._numerics.qtensor import QTensor, multipliers
from mxfp.backends import folding
from mxfp.backends.problem import Operand


def as_prepared(q: QTensor, format: Format) -> Operand:
    """`q`, a kernel's or XLA's rendering of `format`, in the type that they share."""
    (batch, rows, k), element, values, scales = q.shape, element_of(q.format), q.values, q.scales
    is_mx = format.scale == "e8m0"
    if is_mx:
        if not element.is_fp8:
            values = packing.from_carrier(values, element).astype(values.dtype)
        scales = jnp.broadcast_to(rounding.to_e8m0(scales), (batch, rows, ceil_div(k, 32)))
        format = Format(folding.folded_format(format).element, 32, "e8m0")
    elif format.block == "tensor":
        scales = jnp.broadcast_to(scales, (batch, rows, 1))
        format = dataclasses.replace(format, block="row")
    prepared = QTensor(values, scales, None, format, -1, np.dtype(np.float32), 0, q.cross_axis)
    return Operand(prepared, folded=is_mx)


def as_rows(q: QTensor) -> QTensor:
    """The fold that a kernel put in a prepared MX operand."""
    scales = multipliers(dataclasses.replace(q, scales=q.scales[..., :1]))
    return dataclasses.replace(q, scales=scales, format=folding.folded_format(q.format))
