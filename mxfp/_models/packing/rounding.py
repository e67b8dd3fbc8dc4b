"""Rounds a whole parameter as the dots round the parts of it that they are given."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._dot.quantize import quantize
from mxfp._models.packing.layouts import Operand
from mxfp._numerics import encoding, reshaping, rounding
from mxfp._numerics.concatenation import concatenate
from mxfp._numerics.formats import Format, Quantizer, block_length, has_tensor_scale
from mxfp._numerics.qtensor import QTensor, packed
from mxfp._ops.sharding.meshes import keeping_sharding


class Layout(NamedTuple):
    """How to round a parameter.

    Attributes:
      contracted: the axes that a dot contracts. Blocks run along the last.
      free: if given, the parameter is rounded as matrices of these axes by the contracted ones.
      stacked: each entry along these axes is a tensor of its own.
      casts: the dtypes that it goes through first.
      cuts: axes, and the edges along each between parts that are tensors of their own.
    """

    contracted: tuple[int, ...]
    free: tuple[int, ...] | None = None
    stacked: tuple[int, ...] = ()
    casts: tuple[np.dtype, ...] = ()
    cuts: tuple[tuple[int, tuple[int, ...]], ...] = ()


def _is_square(format: Format) -> bool:
    return isinstance(format.block, tuple)


def _couples_rows(format: Format) -> bool:
    """Whether a value's rounding depends on other rows than its own."""
    return has_tensor_scale(format) or _is_square(format)


def _is_aligned(operand: Operand, shape: Sequence[int], format: Format) -> bool:
    """Whether the operand's blocks are those of the parameter's last contracted axis."""
    length, part = block_length(format), operand.view.box[operand.contracted[-1]]
    if math.prod(operand.lengths) == len(part) == shape[operand.contracted[-1]]:
        return True
    return bool(length and not math.gcd(part.start, len(part), operand.lengths[-1]) % length)


def _can_be_merged(operand: Operand, shape: Sequence[int], format: Format) -> bool:
    """Whether the contraction is whole axes, which a QTensor can hold apart once it is rounded."""
    lengths = [shape[axis] for axis in operand.contracted]
    if math.prod(lengths) != math.prod(operand.lengths):
        return False
    row = jax.ShapeDtypeStruct((1, math.prod(lengths)), np.float32)
    return reshaping.keeps_blocks(jax.eval_shape(lambda x: quantize(x, format), row), (1, *lengths))


def _layout(
    operand: Operand, shape: Sequence[int], format: Format, experts: Sequence[int]
) -> Layout:
    """It follows the casts, the scans and the contraction, and ignores constant slices."""
    is_merged = not _is_aligned(operand, shape, format) and _can_be_merged(operand, shape, format)
    experts = experts if has_tensor_scale(format) else ()
    stacked = tuple(sorted({*operand.view.stacked, *experts})) if _couples_rows(format) else ()
    free = tuple(a for a in operand.free if a not in experts) if is_merged else None
    return Layout(operand.contracted, free, stacked, operand.view.casts)


def nearest_layout(operand: Operand, shape: Sequence[int], format: Format) -> Layout:
    """Each matrix has its own tensor scale, also where a dot would give them one between them."""
    return _layout(operand, shape, format, operand.matrices)


def exact_layout(
    operands: Sequence[Operand], shape: Sequence[int], format: Format
) -> Layout | None:
    """The layout that gives every one of these operands the values that its dot would round to."""
    layouts = {_layout(operand, shape, format, operand.experts) for operand in operands}
    layout = layouts.pop()
    if layouts or (
        layout.free is None and not all(_is_aligned(o, shape, format) for o in operands)
    ):
        return None
    if not _couples_rows(format):
        return layout
    axes = [axis for axis in range(len(shape)) if axis not in layout.stacked]
    if any(o.size != math.prod(len(o.view.box[a]) for a in {*axes, *o.experts}) for o in operands):
        return None
    cuts = []
    for axis in axes:
        parts = {operand.view.box[axis] for operand in operands}
        edges = sorted({0, shape[axis], *(e for part in parts for e in (part.start, part.stop))})
        overlaps = any(part.start < edge < part.stop for part in parts for edge in edges)
        if overlaps or (len(edges) > 2 and axis in layout.contracted):
            return None
        cuts += [(axis, tuple(edges))] if len(edges) > 2 else []
    return layout._replace(
        free=operands[0].free if _is_square(format) else layout.free, cuts=tuple(cuts)
    )


def _round_tensor(x: jax.Array, amax: Any, quantizer: Quantizer, layout: Layout) -> QTensor:
    def rounded(x: jax.Array, axis: int) -> QTensor:
        if amax is None:
            return quantize(x, quantizer, axis)
        covered = jnp.broadcast_to(amax, encoding.per_tensor_shape(x.shape, axis))
        return packed(encoding.encode(lax.stop_gradient(x), quantizer, axis, covered=covered))

    axes = layout.contracted
    if layout.free is None:
        q = rounded(x, axes[-1] - x.ndim)
    else:
        batch = [axis for axis in range(x.ndim) if axis not in (*layout.free, *axes)]
        x = x.transpose(order := (*batch, *layout.free, *axes))
        sizes = (math.prod(x.shape[len(batch) : -len(axes)]), math.prod(x.shape[-len(axes) :]))
        q = rounded(x.reshape(*x.shape[: len(batch)], *sizes), -1)
        q = q.reshape(x.shape).transpose(np.argsort(order).tolist())
    if q.tensor_scale is None:
        return q
    # Its copies are equal, and a dot must be able to see that.
    one = tuple(slice(1) if axis in axes else slice(None) for axis in range(q.ndim))
    return dataclasses.replace(q, tensor_scale=q.tensor_scale[one])


def _round(x: jax.Array, amax: Any, quantizer: Quantizer, layout: Layout) -> QTensor:
    if layout.cuts:
        (axis, edges), rest = layout.cuts[0], layout._replace(cuts=layout.cuts[1:])
        parts = (lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise(edges))
        return concatenate([_round(part, amax, quantizer, rest) for part in parts], axis)
    if not layout.stacked:
        return _round_tensor(x, amax, quantizer, layout)
    axis, *stacked = layout.stacked

    def without_it(axes: Any) -> Any:
        return None if axes is None else tuple(a - (a > axis) for a in axes)

    rest = Layout(*map(without_it, (layout.contracted, layout.free, stacked)))
    order = [axis, *(a for a in range(x.ndim) if a != axis)]
    q = jax.vmap(functools.partial(_round, quantizer=quantizer, layout=rest))(
        x.transpose(order), amax
    )
    return q.transpose(np.argsort(order).tolist())


def _as_read(x: jax.Array | QTensor, layout: Layout) -> jax.Array:
    floats = x.dequantize() if isinstance(x, QTensor) else x
    for dtype in layout.casts:  # The barrier keeps XLA from dropping a cast that is widened again.
        floats = lax.optimization_barrier(floats.astype(dtype))
    return floats


@jax.jit(static_argnums=1)
def amax_of(x: jax.Array | QTensor, layout: Layout) -> jax.Array:
    """The largest finite magnitude of each of its tensors, with an axis for each stacked one."""
    floats = encoding.loadable(_as_read(lax.stop_gradient(x), layout))
    within = [axis for axis in range(x.ndim) if axis not in layout.stacked]
    bits = encoding.finite_bits(floats).max(within, initial=0)
    return rounding.from_magnitude_bits(bits, floats.dtype)


@jax.jit(static_argnums=(1, 2))
def round_parameter(
    x: jax.Array | QTensor, quantizer: Quantizer, layout: Layout, amax: jax.Array | None = None
) -> QTensor:
    """It keeps the dtype of `x`, so that the model traces as before.

    NVFP4's tensor scales cover `amax`, if that is given in place of `amax_of(x, layout)`.
    """
    rounded = functools.partial(_round, quantizer=quantizer, layout=layout)
    q = keeping_sharding(rounded, _as_read(x, layout), amax)
    return dataclasses.replace(q, dtype=x.dtype)
