"""Conversion to and from `qwix.QArray`. qwix is imported on use, as that takes seconds."""

import math
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import map_blocks, materialize_on_cpu, repeat_to
from mxfp._numerics import packing, rounding
from mxfp._numerics.encoding import block_amax, per_tensor_shape
from mxfp._numerics.formats import (
    E4M3,
    E5M2,
    ELEMENTS,
    FORMATS,
    INT4_MIDDLE,
    SCALE_DTYPES,
    Format,
    element_of,
)
from mxfp._numerics.layout import block_shape, map_scales
from mxfp._numerics.qtensor import QTensor, blocks_of, carriers, multipliers

if TYPE_CHECKING:
    import qwix

_E2M1, _INT8, _INT4 = map(np.dtype, (jnp.float4_e2m1fn, jnp.int8, jnp.int4))
_ELEMENTS = {E4M3: "e4m3", E5M2: "e5m2", _E2M1: "e2m1", _INT8: "int8", _INT4: "int4"}
NAMED_QTYPES = {name: FORMATS[name] for name in ("mxfp8", "mxfp4", "mxint8", "nvfp4")} | {
    "mxfp8_16": Format("e4m3", 16, "e8m0")
}


def is_qarray(x: Any) -> bool:
    return "qwix" in sys.modules and isinstance(x, sys.modules["qwix"].QArray)


def _is_e4m3(scales: jax.Array) -> bool:
    """Whether `scales` are known to be e4m3 values. On a GPU, XLA can skip qwix's rounding."""
    if isinstance(scales, jax.core.Tracer):
        return False
    known = np.asarray(scales).astype(np.float32)
    return bool(((known.astype(E4M3).astype(np.float32) == known) | ~np.isfinite(known)).all())


def _infer_format(
    qarray: "qwix.QArray", element: str, axis: int | None
) -> tuple[Format, int, int | None]:
    """The format, axis and cross axis that keep the QArray's blocks."""
    shape, counts = qarray.shape, qarray.scale.shape
    tiles = {i: shape[i] // counts[i] for i in range(-len(shape), 0) if shape[i] > counts[i]}
    cut = [i for i in tiles if counts[i] > 1]
    named = NAMED_QTYPES.get(qarray.qtype) if isinstance(qarray.qtype, str) else None
    if axis is None:
        whole_blocks = [i for i in tiles if named and tiles[i] == named.block]
        axis = (cut or whole_blocks or list(tiles) or [-1])[-1]
    tile = tiles.get(axis, 1)
    if named:
        # A short axis is one partial block of the named size.
        is_partial = counts[axis] == 1 and isinstance(named.block, int) and tile < named.block
        scale = "f32" if named.scale == "e4m3" and not _is_e4m3(qarray.scale) else named.scale
        return Format(element, named.block if is_partial else tile, scale), axis, None
    if math.prod(counts) == 1 and ELEMENTS[element].is_fp8:
        return Format(element, "tensor", "f32"), axis, None
    squares = [i for i in cut if i != axis and tiles[i] == tile]
    if squares and not ELEMENTS[element].has_zero_point:
        return Format(element, (tile, tile), "f32"), axis, squares[-1]
    return Format(element, tile if counts[axis] > 1 else "row", "f32"), axis, None


def _to_unsigned(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int8) + INT4_MIDDLE


def _to_signed(x: jax.Array) -> jax.Array:
    return (x.astype(jnp.int8) - INT4_MIDDLE).astype(_INT4)


@jax.jit(static_argnums=(3, 4, 5, 6))
def _convert(
    values: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    format: Format,
    axis: int,
    cross_axis: int | None,
    dtype: np.dtype,
) -> tuple[QTensor, jax.Array | None]:
    """The QTensor, and with e8m0 scales, the largest one that e8m0 cannot hold, or -inf."""
    element, block = element_of(format), block_shape(format, values.shape, axis, cross_axis)

    def for_each_block(x: jax.Array) -> jax.Array:
        for i, size in enumerate(values.shape):
            if block[i] == 1 and (format.block != "tensor" or i < values.ndim - 2):
                x = repeat_to(x, size // max(x.shape[i], 1), i, size)
        return x

    if element.has_zero_point:
        zeros = jnp.broadcast_to(0 if zero_points is None else zero_points, scales.shape)
        values = _to_unsigned(values)
        zero_points = for_each_block(_to_unsigned(zeros).astype(jnp.uint8))
    scales = for_each_block(scales.astype(jnp.float32))
    if not element.is_float:
        scales /= element.unit
    elif not element.is_fp8:
        values = packing.to_carrier(values.astype(jnp.float32), element)
    if format.scale == "e8m0":
        # e8m0 has no zero. And qwix gives a block of zeros the scale 1, which would push its
        # row's small blocks out of range when they are folded.
        values = map_blocks(
            lambda v, s: jnp.where(s == 0, jnp.zeros_like(v), v), values, block, scales
        )
        values = materialize_on_cpu(values)
        is_zero = (block_amax(values.astype(jnp.float32), block) == 0) & jnp.isfinite(scales)
        stored, misfit = _as_e8m0(jnp.where(is_zero, rounding.SMALLEST_SCALE, scales))
    else:
        stored, misfit = scales.astype(SCALE_DTYPES[format.scale]), None
    tensor_scale = None
    if format.scale == "e4m3":
        tensor_scale = jnp.ones(per_tensor_shape(values.shape, axis), jnp.float32)
    leaves, pad = (packing.pack(values, element, axis), stored), -values.shape[axis] % element.group
    return QTensor(*leaves, tensor_scale, format, axis, dtype, pad, cross_axis, zero_points), misfit


def _as_e8m0(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A traced scale that is no power of two cannot raise, so it becomes NaN."""
    stored = rounding.to_e8m0(scales)
    is_exact = (rounding.multiplier(stored) == scales) | ~jnp.isfinite(scales)
    bits = jnp.where(is_exact, lax.bitcast_convert_type(stored, jnp.uint8), 0xFF)
    misfit = scales.max(where=~is_exact, initial=-jnp.inf)
    return lax.bitcast_convert_type(bits, stored.dtype), misfit


def from_qwix(qarray: "qwix.QArray", axis: int | None = None) -> QTensor:
    """The QTensor with exactly the values of an int4, or a symmetric fp8, fp4 or int8, QArray.

    Args:
      qarray: the array to convert.
      axis: the axis that blocks run along. By default, the last one that shares scales.

    >>> import qwix
    >>> mxfp.from_qwix(qwix.quantize(jnp.ones((4, 64)), "mxfp8", channelwise_axes=[0],
    ...                              tiled_axes={1: 32}))
    QTensor(mxfp8, float32[4,64], axis=-1)
    """
    if not is_qarray(qarray):
        raise TypeError(f"from_qwix takes a qwix.QArray, not a {type(qarray).__name__}.")
    name, rank = _ELEMENTS.get(qarray.qvalue.dtype), qarray.ndim
    if name is None or (qarray.zero_point is not None and not ELEMENTS[name].has_zero_point):
        kind = "a zero point" if name else f"qtype {qarray.qtype!r}"
        raise ValueError(
            f"This QArray has {kind}, but only int4, and symmetric e4m3, e5m2, e2m1 and int8, "
            "convert exactly. Quantize qwix.dequantize(qarray) instead."
        )
    sizes = zip(qarray.shape, qarray.scale.shape, strict=False)
    if not 0 < rank == qarray.scale.ndim or any(size % max(count, 1) for size, count in sizes):
        raise ValueError(
            f"Scales of shape {qarray.scale.shape} do not tile values of shape {qarray.shape}: "
            "there must be at least one axis, and each must divide. Reshape the QArray."
        )
    if axis is not None and not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is not an axis of {qarray.shape}. Pass one below {rank}.")
    format, axis, cross_axis = _infer_format(
        qarray, name, None if axis is None else axis % rank - rank
    )
    leaves = qarray.qvalue, qarray.scale, qarray.zero_point
    q, misfit = _convert(*leaves, format, axis, cross_axis, qarray.dtype)
    if not isinstance(misfit, jax.core.Tracer | None) and float(misfit) > -math.inf:
        raise ValueError(
            f"A QArray of qtype {qarray.qtype!r} must have {format.scale} scales, but this one has "
            f"a scale of {misfit}. Set its qtype to its qvalue's dtype."
        )
    return q


def to_qwix(q: QTensor) -> "qwix.QArray":
    """The `qwix.QArray` with exactly the values of `q`.

    qwix needs blocks that divide the axis, so partial ones are cut into equal tiles that
    repeat their scale. 6-bit elements widen to e4m3. The scales, and so what qwix
    dequantizes to, are bf16 if `q` came from bf16 and that holds them, else float32.

    >>> mxfp.to_qwix(mxfp.quantize(jnp.ones((4, 40)), "mxfp8")).scale.shape
    (4, 5)
    """
    import qwix

    if not isinstance(q, QTensor):
        raise TypeError(f"to_qwix takes a QTensor, not a {type(q).__name__}. Call quantize first.")
    element, values = element_of(q.format), carriers(q)
    for axis, (size, block) in enumerate(zip(q.shape, blocks_of(q), strict=True)):
        if size > block and size % block:
            tile = math.gcd(size, block)
            q = map_scales(
                partial(repeat_to, repeats=block // tile, axis=axis, length=size // tile), q
            )
    scales = multipliers(q)
    if q.zero_points is not None:
        return qwix.QArray(_to_signed(values), scales, _to_signed(q.zero_points), qtype=_INT4)
    if not element.is_float:
        scales *= element.unit
    elif not element.is_fp8:
        values = packing.from_carrier(values, element).astype(_E2M1 if element.bits == 4 else E4M3)
    qtype: Any = values.dtype
    if q.format.scale == "e8m0":
        scales = scales.astype(jnp.bfloat16) if q.dtype == jnp.bfloat16 else scales
        if q.format.name in NAMED_QTYPES and q.shape[q.axis] % 32 == 0:
            qtype = q.format.name
    return qwix.QArray(values, scales, qtype=qtype)
