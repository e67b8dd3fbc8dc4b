"""What the memory-bound passes do to a chunk in registers. `passes` launches these."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mxfp._mosaic import registers
from mxfp._mosaic.intrinsics import round_to_carriers
from mxfp._numerics import noise, packing, rounding
from mxfp._numerics.formats import E4M3, ELEMENTS, Element, Format, Quantizer, element_of
from mxfp.backends import folding
from mxfp.backends.quantize.chunks import Buffer, Chunk, Fused, Source
from mxfp.backends.quantize.geometry import BLOCKS, ROWS, WITHIN


def _encode(
    chunk: Chunk,
    x: jax.Array,
    scale: jax.Array,
    format: Format,
    exact: bool = True,
    seeds: Buffer | None = None,
) -> jax.Array:
    """Unless it is `exact`, a tie may round either way, in a third of the instructions."""
    x = x.astype(jnp.float32)
    normalized = rounding.normalize(x, scale, format) if exact else x * (1 / scale)
    return chunk.round(normalized, element_of(format), chunk.draws(seeds))


def _row_max(per_block: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.maximum, per_block).max(axis=BLOCKS)


def _in_turn(*columns: list[Any]) -> Iterator[tuple[Any, ...]]:
    """`zip`. Left to itself, ptxas works on all of a long row at once, in twice the registers."""
    for entries in zip(*columns, strict=True):
        if len(columns[0]) > 2:
            registers.pin()
        yield entries


def _store_blocks(
    quantizer: Quantizer,
    chunk: Chunk,
    x: jax.Array,
    values: list[Buffer],
    scales: Buffer,
    tensor_scale: jax.Array | None = None,
    exact: bool = True,
    seeds: Buffer | None = None,
    widens: bool = False,
) -> None:
    format, largest = quantizer.format, chunk.block_amax(x)
    if isinstance(format.block, tuple):
        largest = chunk.broadcast(rounding.max_magnitude(largest, ROWS), rank=2, first=BLOCKS)
    stored = rounding.choose_scale(largest, quantizer, tensor_scale)
    scale = chunk.broadcast(rounding.multiplier(stored, tensor_scale))
    carriers, element = _encode(chunk, x, scale, format, exact, seeds), element_of(format)
    if widens and element.bits < 8:
        carriers = round_to_carriers(_elements(carriers, element), ELEMENTS["e4m3"])
    for buffer in values:
        chunk.store(buffer, carriers if widens else chunk.pack(carriers, element))
    chunk.store(scales, stored)


def quantize_blocks(
    quantizer: Quantizer,
    hadamard: int | None,
    widens: bool,
    chunks: list[Chunk],
    source: Source,
    values: Buffer,
    scales: Buffer,
    tensor_scale: Buffer | None = None,
    seeds: Buffer | None = None,
) -> None:
    for chunk, x in zip(chunks, [chunk.load(source) for chunk in chunks], strict=True):
        outer = None if tensor_scale is None else chunk.broadcast(chunk.load(tensor_scale), rank=2)
        x = _rotate(chunk, x, hadamard) if hadamard else x
        _store_blocks(quantizer, chunk, x, [values], scales, outer, seeds=seeds, widens=widens)


def quantize_both_ways(
    quantizer: Quantizer,
    chunks: list[Chunk],
    source: Source,
    values: Buffer,
    scales: Buffer,
    cross_values: Buffer,
    cross_scales: Buffer | None = None,
) -> None:
    """Quantizes a 128 x 128 chunk along K and across it. Square blocks serve both ways."""
    (chunk,) = chunks
    x = chunk.load(source)
    if cross_scales is None:
        return _store_blocks(quantizer, chunk, x, [values, cross_values], scales)
    exact = not (isinstance(source, Fused) and source.is_approximate)
    _store_blocks(quantizer, chunk, x, [values], scales, exact=exact)
    scale = rounding.choose_scale(rounding.max_magnitude(x, ROWS), quantizer)
    spread = chunk.broadcast(scale, first=BLOCKS)
    chunk.store(cross_values, _encode(chunk, x, spread, quantizer.format, exact))
    chunk.store(cross_scales, scale)


def measure(chunks: list[Chunk], source: Source, largest: Buffer) -> None:
    for chunk in chunks:
        chunk.store(largest, chunk.block_amax(chunk.load(source)))


def quantize_rows(
    quantizer: Quantizer,
    chunks: list[Chunk],
    source: Source,
    values: Buffer,
    scales: Buffer,
    largest: Buffer | None = None,
    seeds: Buffer | None = None,
) -> None:
    loaded = [chunk.load(source) for chunk in chunks]
    if largest:
        top = chunks[0].load(largest)
    else:
        bits = _row_max([rounding.magnitude_bits(chunks[0].block_amax(x)) for x in loaded])
        top = rounding.from_magnitude_bits(bits, jnp.float32)
    scale = rounding.choose_scale(top, quantizer)
    for chunk, x in _in_turn(chunks, loaded):
        chunk.store(
            values, _encode(chunk, x, chunk.broadcast(scale), quantizer.format, seeds=seeds)
        )
    chunks[0].store(scales, scale)


def _rotate(chunk: Chunk, x: jax.Array, width: int) -> jax.Array:
    """`hadamard_transform` by butterflies, for a thread that holds whole blocks."""
    index, block = chunk.iota(WITHIN), x.shape[WITHIN]

    def sign(is_negative: jax.Array) -> jax.Array:  # A constant in each register.
        return 1 - 2 * (is_negative & 1).astype(jnp.float32)

    x = x.astype(jnp.float32) * sign(jnp.full_like(index, noise.hadamard_flips(width)) >> index)
    for bit in range(width.bit_length() - 1):
        x = chunk.permute(x, [i ^ (1 << bit) for i in range(block)]) + x * sign(index >> bit)
    return x * width**-0.5


def _elements(carriers: jax.Array, element: Element) -> jax.Array:
    """Float16 takes half the instructions, and holds all that a fold into e4m3 does not drop."""
    if element.carrier == E4M3:
        return carriers.astype(jnp.float16) * element.unit
    return packing.from_carrier(carriers, element)


def _store_folded(
    format: Format,
    chunk: Chunk,
    elements: jax.Array,
    code: jax.Array,
    row: jax.Array,
    values: Buffer,
    shifts: Buffer | None,
) -> None:
    """Without `shifts`, every block slides."""
    shift = folding.shift_of(code, chunk.broadcast(row, rank=2))
    if shifts is None:
        factor = folding.factor_of(shift)
    else:
        quarters = chunk.quarter_amax(elements.astype(jnp.float16))
        is_kept = folding.must_keep(quarters, shift, format, chunk.broadcast_to_quarters)
        factor, left = folding.share(shift, is_kept)
        chunk.store(shifts, left)
    folded = folding.slide(elements, chunk.broadcast(factor.astype(elements.dtype)), format)
    chunk.store(values, round_to_carriers(folded, element_of(folding.row_format(format))))


def quantize_and_fold(
    quantizer: Quantizer,
    hadamard: int | None,
    chunks: list[Chunk],
    source: Source,
    values: Buffer,
    scales: Buffer,
    shifts: Buffer | None = None,
    largest: Buffer | None = None,
    seeds: Buffer | None = None,
) -> None:
    format, element = quantizer.format, element_of(quantizer.format)
    loaded = [chunk.load(source) for chunk in chunks]
    if hadamard:
        loaded = [_rotate(chunk, x, hadamard) for chunk, x in zip(chunks, loaded, strict=True)]
    codes = [rounding.choose_scale_code(chunks[0].block_amax(x), quantizer) for x in loaded]
    if largest:
        top = rounding.choose_scale_code(chunks[0].load(largest), quantizer)
    row = folding.row_code(top if largest else _row_max(codes), format, bool(shifts))
    for chunk, x, code in _in_turn(chunks, loaded, codes):
        scale = chunk.broadcast(rounding.scale_from_code(code))
        normalized = rounding.normalize(x.astype(jnp.float32), scale, format)
        if seeds is None and element.is_fp8:
            elements = _elements(round_to_carriers(normalized, element), element)
        else:
            elements = rounding.round_to(normalized, element, chunk.draws(seeds))
        _store_folded(format, chunk, elements, code, row, values, shifts)
    chunks[0].store(scales, rounding.scale_from_code(row))


def fold(
    format: Format,
    chunks: list[Chunk],
    source: Buffer,
    block_scales: Buffer,
    values: Buffer,
    scales: Buffer,
    shifts: Buffer | None = None,
    largest: Buffer | None = None,
) -> None:
    element = element_of(format)
    codes = [rounding.scale_codes(chunk.load(block_scales)) for chunk in chunks]
    loaded = [chunk.load(source) for chunk in chunks]
    top = chunks[0].load(largest) if largest else _row_max(codes)
    row = folding.row_code(top, format, bool(shifts))
    for chunk, x, code in _in_turn(chunks, loaded, codes):
        elements = _elements(chunk.unpack(x, element), element)
        _store_folded(format, chunk, elements, code, row, values, shifts)
    chunks[0].store(scales, rounding.scale_from_code(row))


def transpose(order: list[int] | None, chunks: list[Chunk], source: Buffer, values: Buffer) -> None:
    for chunk in chunks:
        x = chunk.load(source)
        chunk.store(values, x if order is None else chunk.permute(x, order))
