"""Puts a stored weight in the fp8 tensor cores' registers, from either order in memory.

Here a panel is 128 values of each row. Lane 4g + t of a warp gives rows 2g and 2g + 1, at columns
4t to 4t + 3 of every 16. MXFP4 is folded on the way: a row's step has one factor, and what is left
of each block's scale goes into the table in which its codes are looked up.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._mosaic.sizes import STEP, STEP_BLOCKS
from mxfp._numerics.rounding import power_of_two
from mxfp.backends.weight_only import panels
from mxfp.backends.weight_only.support import WeightLayout

_EACH_BYTE = 0x01010101
# e2m1's eight magnitudes as e4m3, so far down that the least is its least normal number.
_TABLE, _LOWERED = (0x14100800, 0x24201C18), 5
_BINADE = 0x08080800, 0x08080808  # Doubles each entry of the table.
_LEVELS = 12  # Of the table, before its largest entry would leave e4m3.


def _split(words: jax.Array, first: Any, second: Any) -> jax.Array:
    """Registers [2n] as [2 rows, n]. Each selector picks a row's bytes from a pair of them."""
    pairs = regroup(lambda x: x.reshape(-1, 2), words)
    return stack([bf16x2.join(first, pairs), bf16x2.join(second, pairs)])


def _read_fp8(layout: WeightLayout, values: Ref, row: jax.Array) -> jax.Array:
    """Half of each matrix's lines trade places with the next one's, to lie in other banks."""
    lane, (_, g, t) = registers.index() & 31, registers.place()
    line, second = lane & 7, (lane >> 3 ^ lane >> 2) & 1
    starts = stack([(lane & 16) + first for first in range(0, STEP, 32)])
    if layout.transposed:
        lines = starts + spread((line >> 1) * 4 + second * 2 + (line & 1), starts)
        words = accesses.load_matrices(values, lines, spread(row & -16, lines), transposed=True)
        selectors, traded = (0x6420, 0x7531), t >> 1
    else:
        words = accesses.load_matrices(
            values, spread((row & -16) + line * 2 + second, starts), starts
        )
        selectors, traded = (0x3210, 0x7654), g >> 2
    return _split(words, *(x ^ traded * 0x4444 for x in selectors))


def _read_e2m1(layout: WeightLayout, values: Ref, row: jax.Array, panel: Any) -> jax.Array:
    """Words [2 rows, blocks], each with the thread's eight codes."""
    if not layout.transposed:
        return _split(panels.read_8_bit_rows(values, row, panel), 0x6420, 0x7531)
    lines = stack([panel * 64 + first + (registers.index() & 31) for first in (0, 32)])
    words = accesses.load_matrices(values, lines, spread(row & -16, lines), transposed=True)
    return _split(words, 0x6420, 0x7531)


def _look_up(codes: jax.Array, levels: jax.Array) -> jax.Array:
    """Each word of `codes` as two of e4m3, from the table at its level."""
    table = [levels * step + entries for entries, step in zip(_TABLE, _BINADE, strict=True)]
    magnitudes, evens = codes & 0x77777777, codes << 4
    return registers.in_turn(
        *(
            bf16x2.pick_bytes(selectors, *table)
            | bf16x2.pick_bytes(signs, evens, codes) & np.uint32(0x80 * _EACH_BYTE)
            for selectors, signs in ((magnitudes, 0x5140), (magnitudes >> 16, 0x7362))
        )
    )


class Fold(NamedTuple):
    """The scales of a step, for the thread's two rows.

    Attributes:
      levels: words [2, panels], with a byte for each block.
      factors: [2], what the step's products are to be multiplied by.
      misfits: not 0 if some block has no level, as it is too far from the first or NaN.
    """

    levels: jax.Array
    factors: jax.Array
    misfits: jax.Array

    @classmethod
    def of(cls, codes: jax.Array, blocks: jax.Array | None) -> "Fold":
        """From `read_scales`. If K may end within the step, it has so many `blocks` left."""
        first = (regroup(lambda x: x[:, 0], codes) & 0xFF).astype(jnp.int32)
        lowest = jnp.minimum(jnp.maximum(first - _LEVELS // 2, 0), 255 - _LEVELS)
        lowest = lowest.astype(jnp.uint32)
        levels = codes - spread(lowest * _EACH_BYTE, codes)  # A byte that borrows is a misfit.
        if blocks is not None:
            left = [registers.full((), i, jnp.int32) + blocks for i in (0, -STEP_BLOCKS)]
            bits = (jnp.minimum(jnp.maximum(stack(left), 0), STEP_BLOCKS) * 4).astype(jnp.uint32)
            ones = registers.full((2,), 1, jnp.uint32)
            levels &= spread((ones << bits << bits) - 1, levels, axis=1)
        beyond = (levels | levels + (16 - _LEVELS) * _EACH_BYTE) & np.uint32(0xF0 * _EACH_BYTE)
        misfits = registers.any_bits(lax.bitcast_convert_type(beyond, jnp.int32))
        return cls(levels, power_of_two(lowest + _LOWERED), misfits)


def read_scales(layout: WeightLayout, scales: Ref, row: jax.Array, step: jax.Array) -> jax.Array:
    """The e8m0 codes of a step, as words [2 rows, panels]."""
    if not layout.transposed:
        first = registers.full((2,), 0, jnp.int32) + (step * layout.blocks & scales.shape[1] - 1)
        return accesses.load_shared(scales, stack([row, row + 1]), first, layout.blocks)
    blocks = stack([registers.full((), i, jnp.int32) for i in range(layout.blocks)])
    codes = accesses.load_shared(scales, blocks, spread(row, blocks), 2)
    return _split(bf16x2.join(0x5410, regroup(lambda x: x.reshape(-1, 2), codes)), 0x6420, 0x7531)


def decode(
    layout: WeightLayout, values: Ref, row: jax.Array, panel: int, fold: Fold | None
) -> jax.Array:
    """A panel of a slab, as words [2, 8] for `fragments.as_matrix`."""
    if fold is None:
        return _read_fp8(layout, values, row)
    word, zeros = regroup(lambda x: x[:, panel], fold.levels), registers.full((2,), 0, jnp.uint32)
    levels = [bf16x2.pick_bytes(0x4440 + i, word, zeros) for i in range(STEP_BLOCKS)]
    codes = _read_e2m1(layout, values, row, panel)
    return _look_up(codes, regroup(np.transpose, stack(levels)))


def _pick(words: jax.Array, parts: int, part: jax.Array) -> jax.Array:
    """`panels.share`, for a traced `part`."""
    picked = panels.share(words, parts, 0)
    part = registers.full(picked.shape[:-1], 0, jnp.int32) + part
    for i in range(1, parts):
        picked = jnp.where(part == i, panels.share(words, parts, i), picked)
    return picked


def decode_block(
    layout: WeightLayout, values: Ref, row: jax.Array, block: jax.Array, scales: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """One block of a step without a fold: words [2, 2], and from `read_scales`, its factors."""
    panel, within = block >> 2, block & 3
    if scales is None:
        return _pick(_read_fp8(layout, values, row), STEP_BLOCKS, within), None
    codes = _pick(_read_e2m1(layout, values, row, panel), STEP_BLOCKS, within)
    shifts = (registers.full((2,), 0, jnp.int32) + within * 8).astype(jnp.uint32)
    exponents = regroup(np.ravel, _pick(scales, 2, panel)) >> shifts & 0xFF
    factors = power_of_two(exponents)
    factors += factors * 0  # NaN's code has made an infinity.
    return _look_up(codes, registers.full((2, 1), _LOWERED, jnp.uint32)), factors
