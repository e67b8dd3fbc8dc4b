"""The memory-bound passes: quantize, fold, and transpose. They give the same bits as XLA.

Results have K contiguous, unless `keep_order` leaves them the way round that the operand is.
The scale of a row needs the whole row. A block holds that in registers if it can, and
otherwise XLA reads the operand once beforehand to find it.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div, crop, prevent_constant_folding, round_up
from mxfp._mosaic.sizes import STEP
from mxfp._numerics import rounding
from mxfp._numerics.encoding import (
    finite_amax,
    loadable,
    share_amax,
    sortable_bits,
    tensor_scale_of,
)
from mxfp._numerics.formats import (
    SCALE_DTYPES,
    Format,
    Quantizer,
    block_length,
    element_of,
)
from mxfp._numerics.noise import amax_before_and_after_hadamard
from mxfp._numerics.qtensor import QTensor, widened_format
from mxfp.backends import folding
from mxfp.backends.problem import Operand
from mxfp.backends.quantize import bodies, geometry
from mxfp.backends.quantize.chunks import Buffer, Fused, Source
from mxfp.backends.quantize.geometry import Geometry
from mxfp.backends.quantize.sweeps import LONGEST_VECTOR, Pass, run_passes

MX_BLOCK = 32


def _floats(operand: Operand) -> tuple[jax.Array, Quantizer]:
    assert not isinstance(operand.data, QTensor)
    assert operand.quantizer is not None
    return loadable(operand.data), operand.quantizer


def _source(operand: Operand, block: int) -> Source:
    """The floats, or what they are computed from."""
    x, transposed = _floats(operand)[0], operand.transposed
    if operand.gathered and x.shape[1] % LONGEST_VECTOR == 0:
        source, lines = operand.gathered
        return Buffer(loadable(source), block, transposed, lines=lines)
    if operand.produced is None:
        return Buffer(x, block, transposed)

    def buffer(y: jax.Array) -> Buffer:
        if y.shape == x.shape:
            return Buffer(y, block, transposed)
        if y.shape[2] == 1:
            return Buffer(y[..., 0], 0)
        return Buffer(y, block, row_span=round_up(x.shape[1], geometry.MOST_ROWS))

    return Fused(tuple(map(buffer, operand.produced.inputs)), operand.produced.producer)


def _holds_rows(x: jax.Array | QTensor, transposed: bool) -> bool:
    is_wide = not isinstance(x, QTensor) and x.dtype == jnp.float32
    return not transposed and x.shape[2] * (1 + is_wide) <= geometry.LONGEST_HELD_ROW


def _choose_geometry(source: Buffer, block: int, turns: bool, holds_rows: bool = False) -> Geometry:
    if source.transposed:
        return geometry.across_rows(block, turns)
    blocks = ceil_div(source.data.shape[2], source.width)
    if holds_rows:
        return geometry.whole_rows(source.data.shape, blocks, block)
    return geometry.streaming(blocks, block)


def _holding_geometry(operand: Operand) -> Geometry | None:
    """One in which a block holds whole rows of floats, and so finds their maxima itself."""
    x, quantizer = _floats(operand)
    if quantizer.format.block == "tensor" or operand.shared_over.row or operand.owners:
        return None
    blocks = ceil_div(x.shape[2], MX_BLOCK)
    if _holds_rows(x, operand.transposed):
        return geometry.whole_rows(x.shape, blocks, MX_BLOCK)
    # A lone matrix with such short rows is small, so its second read comes from the L2 cache.
    if operand.transposed and len(x) > 1 and operand.amax is None and not operand.hadamard:
        return geometry.whole_columns(blocks, MX_BLOCK, x.dtype.itemsize)
    return None


def _largest(x: jax.Array, axis: int) -> jax.Array:
    return rounding.from_magnitude_bits(sortable_bits(x).max(axis), x.dtype)


def _measure_tiles(operand: Operand) -> jax.Array:
    """XLA would gather tiles first, and may write out what a producer makes, to transpose it."""
    source = _source(operand, geometry.SQUARE.shape[0])
    outputs = {"largest": Buffer(jnp.float32, 1, transposed=True)}
    body = functools.partial(bodies.measure)
    return _largest(Pass(body, geometry.SQUARE, {"source": source}, outputs).run()[0], axis=2)


def _is_computed(operand: Operand) -> bool:
    return bool(operand.transposed and operand.produced and not operand.produced.producer.is_cast)


def _row_amax(operand: Operand) -> jax.Array:
    """What each row's scale must cover."""
    x, quantizer = _floats(operand)
    if quantizer.format.block == "tensor":
        amax = operand.group_amax() if operand.owners else finite_amax(x, -1, operand.shared_over)
        assert amax is not None
        return jnp.broadcast_to(amax[..., 0], x.shape[:2])
    if operand.amax is not None:
        amax = operand.amax
    elif operand.gathered or _is_computed(operand):
        amax = _measure_tiles(operand)
    elif operand.transposed:
        # Unlike a CPU's, a GPU's float maximum keeps NaN. On bits, XLA would first store them.
        amax = rounding.widen(jnp.abs(x.mT).max(axis=1))
    else:
        amax = _largest(x, axis=2)
    amax = operand.owners.pooled_amax(amax) if operand.owners else amax
    # A rotation lengthens a value by at most the root of its width, and a little rounding.
    growth = 1.001 * operand.hadamard**0.5 if operand.hadamard else 1
    return share_amax(amax, operand.shared_over.row) * growth


def _row_format(format: Format) -> Format:
    if folding.can_fold(format):
        return folding.row_format(format)
    return dataclasses.replace(format, block="row")


def _row_outputs(format: Format, may_keep: bool, transposed: bool = False) -> dict[str, Buffer]:
    """In the order that `_row_scaled` takes them."""
    values = Buffer(element_of(_row_format(format)).storage, MX_BLOCK, transposed)
    outputs = {"values": values, "scales": Buffer(jnp.float32, 0)}
    keeps = may_keep and folding.can_fold(format)
    return outputs | ({"shifts": Buffer(jnp.int8, 1, by_steps=True)} if keeps else {})


def _row_scaled(
    like: jax.Array | QTensor,
    format: Format,
    values: jax.Array,
    scales: jax.Array,
    shifts: jax.Array | None = None,
) -> QTensor:
    values, scales = crop(values, like.shape), scales[..., None]
    if shifts is None:
        return QTensor(values, scales, None, _row_format(format), -1, like.dtype)
    format = folding.folded_format(format)
    return QTensor(values, shifts, scales, format, -1, like.dtype)


def _row_pass(operand: Operand, keep_order: bool, may_keep: bool) -> Pass:
    (x, quantizer), transposed = _floats(operand), operand.transposed
    format, source = quantizer.format, Buffer(x, MX_BLOCK, transposed)
    inputs = {"source": _source(operand, MX_BLOCK)}
    holding = _holding_geometry(operand)
    if not holding:
        inputs["largest"] = Buffer(_row_amax(operand), 0)
    if operand.noise is not None:
        inputs["seeds"] = Buffer(operand.noise.row_seeds, 0)
    if folding.can_fold(format):
        body = functools.partial(bodies.quantize_and_fold, quantizer, operand.hadamard)
    else:
        body = functools.partial(bodies.quantize_rows, quantizer)
    split = holding or _choose_geometry(source, MX_BLOCK, not keep_order)
    outputs = _row_outputs(format, may_keep, transposed and keep_order)
    return Pass(body, geometry.WHOLE_BLOCKS if operand.hadamard else split, inputs, outputs)


def quantize_to_rows(
    *operands: Operand, keep_order: bool = False, may_keep: bool = True
) -> list[QTensor]:
    """Quantizes to fp8 or int8 without blocks, or to an MX format and folds that in one pass.

    Several operands should be views of one array, which is then read from memory once.
    Unless it `may_keep` blocks, a fold gives row-scaled fp8, whatever that loses.
    """
    results = run_passes(*(_row_pass(operand, keep_order, may_keep) for operand in operands))
    return [
        _row_scaled(x.data, _floats(x)[1].format, *result)
        for x, result in zip(operands, results, strict=True)
    ]


def _blocked(
    operand: Operand,
    values: jax.Array,
    scales: jax.Array,
    tensor_scale: jax.Array | None = None,
    widens: bool = False,
) -> QTensor:
    """A pass's results, in whole blocks and with scales for every row, as a QTensor."""
    (batch, rows, k), format = operand.data.shape, _floats(operand)[1].format
    format = widened_format(format) if widens else format
    element, cross_axis = element_of(format), None
    pad = -k % element.group
    values = crop(values.reshape(batch, rows, -1), (batch, rows, (k + pad) * element.bits // 8))
    scales = scales.reshape(batch, rows, -1)
    if isinstance(format.block, tuple):
        scales, cross_axis = scales[:, :: format.block[0]], -2
    return QTensor(values, scales, tensor_scale, format, -1, operand.data.dtype, pad, cross_axis)


def _turned(operand: Operand) -> Operand:
    data, produced = jax.tree.map(lambda x: x.mT, (operand.data, operand.produced))
    return dataclasses.replace(operand, data=data, produced=produced, transposed=True)


def _by_row(tensor_scale: jax.Array | None, operand: Operand) -> jax.Array | None:
    rows = operand.data.shape[:2]
    return None if tensor_scale is None else jnp.broadcast_to(tensor_scale[0, 0], rows)


def _block_pass(
    operand: Operand,
    tensor_scale: jax.Array | None = None,
    *,
    keep_order: bool = False,
    rows_last: bool = True,
    widens: bool = False,
) -> Pass:
    """With `rows_last`, the scales of a transposed operand are transposed too.

    `tensor_scale` is repeated for each row.
    """
    (x, quantizer), transposed = _floats(operand), operand.transposed
    format, block = quantizer.format, block_length(quantizer.format)
    assert block is not None
    element = element_of(widened_format(format) if widens else format)
    inputs = {"source": _source(operand, block)}
    if tensor_scale is not None:
        inputs["tensor_scale"] = Buffer(tensor_scale, 0)
    if operand.noise is not None:
        inputs["seeds"] = Buffer(operand.noise.row_seeds, 0)
    outputs = {
        "values": Buffer(element.storage, block * element.bits // 8, transposed and keep_order),
        "scales": Buffer(SCALE_DTYPES[format.scale], 1, transposed and rows_last),
    }
    split = _choose_geometry(Buffer(x, block, transposed), block, not keep_order)
    if isinstance(format.block, tuple):
        split = geometry.SQUARE
    elif operand.hadamard and block == MX_BLOCK:
        split = geometry.WHOLE_BLOCKS
    body = functools.partial(bodies.quantize_blocks, quantizer, operand.hadamard, widens)
    return Pass(body, split, inputs, outputs)


def _as_one_row(operand: Operand, block: int) -> Operand:
    """If its blocks allow that. No chunk then overhangs but the last."""
    leaves, shape = jax.tree.leaves(operand), operand.data.shape
    if operand.transposed or shape[2] % block or any(x.shape != shape for x in leaves):
        return operand
    return jax.tree.map(lambda x: x.reshape(1, 1, -1), operand)


def quantize_to_blocks(operand: Operand, keep_order: bool = False) -> QTensor:
    """Quantizes to a format with blocks."""
    x, quantizer = _floats(operand)
    if isinstance(quantizer.format.block, tuple) and not operand.transposed:
        # Squares are the same either way round.
        turned = quantize_to_blocks(_turned(operand), keep_order=True).mT
        return dataclasses.replace(turned, axis=-1, cross_axis=-2, dtype=operand.data.dtype)
    tensor_scale = tensor_scale_of(x, quantizer.format, -1, operand.shared_over)
    flat = _as_one_row(operand, block_length(quantizer.format) or 1)
    values, scales = _block_pass(flat, _by_row(tensor_scale, flat), keep_order=keep_order).run()
    return _blocked(operand, values, scales, tensor_scale)


def quantize_rows_and_tiles(*operands: Operand) -> list[QTensor]:
    """Quantizes a ragged dot's tokens and their tiles to 128-blocks of fp8, in one read."""
    results = run_passes(*(_block_pass(_as_one_row(operand, STEP)) for operand in operands))
    return [_blocked(operand, *result) for operand, result in zip(operands, results, strict=True)]


def _pass_rotates(operand: Operand) -> bool:
    """Whether a thread of the pass holds all the values that a rotation mixes, if there is one."""
    block = block_length(_floats(operand)[1].format) or 0
    return not operand.hadamard or (operand.transposed and operand.hadamard <= block)


def _tensor_scales(operands: Sequence[Operand]) -> list[jax.Array | None]:
    """Views of one array share its measurement."""
    lead = max(operands, key=lambda operand: operand.hadamard or 0)
    x = _floats(lead)[0].mT if lead.transposed else _floats(lead)[0]
    if lead.hadamard:
        plain, rotated = amax_before_and_after_hadamard(x, lead.hadamard)
    else:
        plain = rotated = finite_amax(x, -1)

    def scale(operand: Operand) -> jax.Array | None:
        amax = share_amax(rotated if operand.hadamard else plain, operand.shared_over.tensor)
        format, amax = _floats(operand)[1].format, jnp.broadcast_to(amax, (len(x), 1, 1))
        return rounding.choose_tensor_scale(amax, format) if format.scale == "e4m3" else None

    return list(map(scale, operands))


def quantize_for_scaled_matmul(*operands: Operand, widens: bool) -> list[QTensor]:
    """Quantizes views of one array to MX formats or NVFP4, in one read. K is last in the scales."""
    if not all(map(_pass_rotates, operands)):
        return [quantize_for_scaled_matmul(x.rotated(), widens=widens)[0] for x in operands]
    # Without the barrier, XLA would compute the scales again for each GEMM, in launches of its own.
    by_row = list(map(lax.optimization_barrier, map(_by_row, _tensor_scales(operands), operands)))
    tensor_scales = jax.tree.map(lambda x: x[:, :1, None], by_row)
    make_pass = functools.partial(_block_pass, rows_last=False, widens=widens)
    results = run_passes(*map(make_pass, operands, by_row))
    return [
        _blocked(operand, values, scales, outer, widens)
        for operand, (values, scales), outer in zip(operands, results, tensor_scales, strict=True)
    ]


def quantize_both_ways(operand: Operand) -> tuple[QTensor, QTensor]:
    """Reads a transposed operand once, and quantizes it and its transpose to 128-blocks of fp8."""
    x, quantizer = _floats(operand)
    format = quantizer.format
    dtype = element_of(format).storage
    side = geometry.SQUARE.shape[0]
    outputs = {
        "values": Buffer(dtype, side),
        "scales": Buffer(jnp.float32, 1, transposed=True),
        "cross_values": Buffer(dtype, side, transposed=True),
    }
    if not isinstance(format.block, tuple):
        outputs["cross_scales"] = Buffer(jnp.float32, side, row_span=side)
    body = functools.partial(bodies.quantize_both_ways, quantizer)
    values, scales, cross_values, *rest = Pass(
        body, geometry.SQUARE, {"source": _source(operand, side)}, outputs
    ).run()
    q = _blocked(operand, values, scales)
    cross_scales = rest[0][..., : x.shape[2]] if rest else q.scales
    return q, dataclasses.replace(q, values=crop(cross_values, x.shape).mT, scales=cross_scales.mT)


def fold(q: QTensor, transposed: bool, may_keep: bool = True) -> QTensor:
    """`folding.fold`, for a stored MX operand. `may_keep` is as in `quantize_to_rows`."""
    source = Buffer(q.values, MX_BLOCK * element_of(q.format).bits // 8, transposed)
    codes = prevent_constant_folding(q.scales.mT if transposed else q.scales)
    codes = codes.mT if transposed else codes
    inputs = {"source": source, "block_scales": Buffer(codes, 1, transposed)}
    holds_rows = _holds_rows(q, transposed)
    if not holds_rows:
        inputs["largest"] = Buffer(rounding.scale_codes(codes).max(axis=2), 0)
    body, outputs = functools.partial(bodies.fold, q.format), _row_outputs(q.format, may_keep)
    split = _choose_geometry(source, MX_BLOCK, True, holds_rows)
    return _row_scaled(q, q.format, *Pass(body, split, inputs, outputs).run())


def make_contiguous(values: jax.Array, order: list[int] | None = None) -> jax.Array:
    """Copies a transposed view of bytes so that K is contiguous, as tensor cores need.

    Each 32 values along K are put in `order`, which keeps each within its 16.
    """
    (turned,) = Pass(
        functools.partial(bodies.transpose, order),
        geometry.across_rows(MX_BLOCK, True),
        {"source": Buffer(values, MX_BLOCK, transposed=True)},
        {"values": Buffer(values.dtype, MX_BLOCK)},
    ).run()
    return crop(turned, values.shape)
