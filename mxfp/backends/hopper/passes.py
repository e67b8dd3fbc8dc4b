"""The memory-bound passes: quantize, fold, and transpose. They give the same bits as XLA.

Operands are [batch, rows, K] views; `transposed` says that memory holds them with the rows
last. The scale of a row needs the whole row. A block holds that in registers if it can, and
otherwise XLA reads the operand once beforehand to find it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from mxfp import _compat, _packing, _rounding
from mxfp._arrays import ceil_div, crop
from mxfp._encoding import finite_amax, tensor_scale_of, widen_for_rounding
from mxfp._formats import SCALE_DTYPES, Element, Format, Quantizer, block_length, element_of
from mxfp._qtensor import QTensor
from mxfp.backends import folding
from mxfp.backends.hopper import geometry
from mxfp.backends.hopper.chunks import Buffer, Chunk, run_pass
from mxfp.backends.hopper.geometry import BLOCKS, ROWS, WITHIN

_MX_BLOCK = 32


def _to_carriers(x: jax.Array, element: Element) -> jax.Array:
    # The hardware's cast to fp8 rounds and saturates. The interpreter's is XLA's, which does not.
    if not element.is_fp8 or _compat.interpreting_kernels():
        x = _rounding.round_to(x, element)
    return _packing.to_carrier(x, element)


def _block_amax(x: jax.Array) -> jax.Array:
    """The bits of each block's largest magnitude as a float32, which sort as it does."""
    bits = _rounding.magnitude_bits(x).max(axis=WITHIN)
    return _rounding.magnitude_bits(_rounding.from_magnitude_bits(bits, x.dtype))


def _as_float(bits: jax.Array) -> jax.Array:
    return _rounding.from_magnitude_bits(bits, jnp.float32)


def _row_max(per_block: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.maximum, per_block).max(axis=BLOCKS)


def _quantize_blocks(
    quantizer: Quantizer,
    chunks: list[Chunk],
    source: Buffer,
    values: Buffer,
    scales: Buffer,
    tensor_scale: Buffer | None = None,
) -> None:
    format, element = quantizer.format, element_of(quantizer.format)
    for chunk, x in zip(chunks, [chunk.load(source) for chunk in chunks], strict=True):
        amax = _block_amax(x)
        if isinstance(format.block, tuple):
            amax = chunk.spread(amax.max(axis=ROWS), rank=2, first=BLOCKS)
        outer = None if tensor_scale is None else chunk.spread(chunk.load(tensor_scale), rank=2)
        stored = _rounding.choose_scale(_as_float(amax), quantizer, outer)
        scale = chunk.spread(_rounding.multiplier(stored, outer))
        normalized = _rounding.normalize(x.astype(jnp.float32), scale, format)
        chunk.store(values, chunk.pack(_to_carriers(normalized, element), element))
        chunk.store(scales, stored)


def _quantize_rows(
    quantizer: Quantizer,
    chunks: list[Chunk],
    source: Buffer,
    values: Buffer,
    scales: Buffer,
    largest: Buffer | None = None,
) -> None:
    loaded = [chunk.load(source) for chunk in chunks]
    amax = (
        chunks[0].load(largest) if largest else _as_float(_row_max(list(map(_block_amax, loaded))))
    )
    scale = _rounding.choose_scale(amax, quantizer)
    for chunk, x in zip(chunks, loaded, strict=True):
        normalized = _rounding.normalize(
            x.astype(jnp.float32), chunk.spread(scale), quantizer.format
        )
        chunk.store(values, _to_carriers(normalized, element_of(quantizer.format)))
    chunks[0].store(scales, scale)


def _store_folded(
    format: Format,
    chunk: Chunk,
    values: Buffer,
    elements: jax.Array,
    code: jax.Array,
    row: jax.Array,
) -> None:
    factor = chunk.spread(folding.block_factor(code, chunk.spread(row, rank=2)))
    folded = folding.slide(elements, factor, format)
    chunk.store(values, _to_carriers(folded, element_of(folding.folded_format(format))))


def _quantize_and_fold(
    quantizer: Quantizer,
    chunks: list[Chunk],
    source: Buffer,
    values: Buffer,
    scales: Buffer,
    largest: Buffer | None = None,
) -> None:
    format, element = quantizer.format, element_of(quantizer.format)
    loaded = [chunk.load(source) for chunk in chunks]
    codes = [_rounding.choose_scale_code(_as_float(_block_amax(x)), quantizer) for x in loaded]
    top = (
        _rounding.choose_scale_code(chunks[0].load(largest), quantizer)
        if largest
        else _row_max(codes)
    )
    row = folding.row_code(top, format)
    for chunk, x, code in zip(chunks, loaded, codes, strict=True):
        scale = chunk.spread(_rounding.scale_from_code(code))
        normalized = _rounding.normalize(x.astype(jnp.float32), scale, format)
        if element.is_fp8:
            elements = _packing.from_carrier(_to_carriers(normalized, element), element)
        else:
            elements = _rounding.round_to(normalized, element)
        _store_folded(format, chunk, values, elements, code, row)
    chunks[0].store(scales, _rounding.scale_from_code(row))


def _fold(
    format: Format,
    chunks: list[Chunk],
    source: Buffer,
    block_scales: Buffer,
    values: Buffer,
    scales: Buffer,
    largest: Buffer | None = None,
) -> None:
    element = element_of(format)
    codes = [_rounding.scale_codes(chunk.load(block_scales)) for chunk in chunks]
    loaded = [chunk.load(source) for chunk in chunks]
    row = folding.row_code(chunks[0].load(largest) if largest else _row_max(codes), format)
    for chunk, x, code in zip(chunks, loaded, codes, strict=True):
        elements = _packing.from_carrier(chunk.unpack(x, element), element)
        _store_folded(format, chunk, values, elements, code, row)
    chunks[0].store(scales, _rounding.scale_from_code(row))


def _transpose(chunks: list[Chunk], source: Buffer, values: Buffer) -> None:
    for chunk in chunks:
        chunk.store(values, chunk.load(source))


def _holds_rows(k: int, transposed: bool) -> bool:
    return not transposed and k <= geometry.LONGEST_HELD_ROW


def _choose_geometry(
    k: int, block: int, transposed: bool, turns: bool, holds_rows: bool = False
) -> geometry.Geometry:
    if transposed:
        return geometry.across_rows(block, turns)
    return (geometry.whole_rows if holds_rows else geometry.streaming)(ceil_div(k, block), block)


def _row_amax(x: jax.Array, transposed: bool) -> jax.Array:
    bits = _rounding.magnitude_bits(x.mT if transposed else x).max(axis=1 if transposed else 2)
    return _rounding.from_magnitude_bits(bits, x.dtype)


def quantize_to_rows(
    x: jax.Array, quantizer: Quantizer, transposed: bool, keep_order: bool = False
) -> QTensor:
    """Quantizes to row- or tensor-scaled fp8, or to an MX format and folds that in one pass.

    The result has K contiguous, unless `keep_order` leaves it the way round that `x` is.
    """
    format, dtype, x = quantizer.format, x.dtype, widen_for_rounding(x)
    inputs = {"source": Buffer(x, _MX_BLOCK, transposed)}
    if format.block == "tensor":
        inputs["largest"] = Buffer(jnp.broadcast_to(finite_amax(x, -1)[..., 0], x.shape[:2]), 0)
    elif not _holds_rows(x.shape[2], transposed):
        inputs["largest"] = Buffer(_row_amax(x, transposed), 0)
    folds = folding.can_fold(format)
    result = folding.folded_format(format) if folds else dataclasses.replace(format, block="row")
    values, scales = run_pass(
        functools.partial(_quantize_and_fold if folds else _quantize_rows, quantizer),
        _choose_geometry(
            x.shape[2], _MX_BLOCK, transposed, not keep_order, "largest" not in inputs
        ),
        inputs,
        {
            "values": Buffer(element_of(result).storage, _MX_BLOCK, transposed and keep_order),
            "scales": Buffer(jnp.float32, 0),
        },
    )
    return QTensor(crop(values, x.shape), scales[..., None], None, result, -1, dtype)


def quantize_to_blocks(
    x: jax.Array, quantizer: Quantizer, transposed: bool, keep_order: bool = False
) -> QTensor:
    """Quantizes to a format with blocks. `keep_order` is as for `quantize_to_rows`."""
    format, dtype, x = quantizer.format, x.dtype, widen_for_rounding(x)
    element, block, is_square = (
        element_of(format),
        block_length(format),
        isinstance(format.block, tuple),
    )
    assert block is not None
    batch, rows, k = x.shape
    tensor_scale = tensor_scale_of(x, format, -1)
    if not (transposed or is_square or k % block):
        x = x.reshape(1, 1, -1)  # As one long row, no chunk overhangs but the last.
    inputs = {"source": Buffer(x, block, transposed)}
    if tensor_scale is not None:
        inputs["tensor_scale"] = Buffer(jnp.broadcast_to(tensor_scale[0, 0], x.shape[:2]), 0)
    values, scales = run_pass(
        functools.partial(_quantize_blocks, quantizer),
        geometry.squares(transposed)
        if is_square
        else _choose_geometry(x.shape[2], block, transposed, not keep_order),
        inputs,
        {
            "values": Buffer(element.storage, block * element.bits // 8, transposed and keep_order),
            "scales": Buffer(SCALE_DTYPES[format.scale], 1, transposed or is_square),
        },
        row_multiple=block if is_square else 1,
    )
    pad = -k % element.group
    values = crop(values.reshape(batch, rows, -1), (batch, rows, (k + pad) * element.bits // 8))
    scales = scales[:, ::block] if is_square else scales.reshape(batch, rows, -1)
    return QTensor(values, scales, tensor_scale, format, -1, dtype, pad, -2 if is_square else None)


def fold(q: QTensor, transposed: bool) -> QTensor:
    """`folding.fold`, for a stored MX operand. The result has K contiguous."""
    element, result, k = element_of(q.format), folding.folded_format(q.format), q.shape[2]
    inputs = {
        "source": Buffer(q.values, _MX_BLOCK * element.bits // 8, transposed),
        "block_scales": Buffer(q.scales, 1, transposed),
    }
    if not _holds_rows(k, transposed):
        inputs["largest"] = Buffer(_rounding.scale_codes(q.scales).max(axis=2), 0)
    values, scales = run_pass(
        functools.partial(_fold, q.format),
        _choose_geometry(k, _MX_BLOCK, transposed, True, "largest" not in inputs),
        inputs,
        {"values": Buffer(element_of(result).storage, _MX_BLOCK), "scales": Buffer(jnp.float32, 0)},
    )
    return QTensor(crop(values, q.shape), scales[..., None], None, result, -1, q.dtype)


def make_contiguous(values: jax.Array) -> jax.Array:
    """Copies a transposed view of fp8 values so that K is contiguous, as tensor cores need."""
    (turned,) = run_pass(
        _transpose,
        geometry.across_rows(_MX_BLOCK, True),
        {"source": Buffer(values, _MX_BLOCK, transposed=True)},
        {"values": Buffer(values.dtype, _MX_BLOCK)},
    )
    return crop(turned, values.shape)
