"""A step of the GEMM in which an operand has blocks that its fold kept.

One `wgmma` covers one MX block, so such a step scales each one's product by itself. A stage has a
word of four shifts for each row. Zeros keep nothing, and so neither do the rows past an edge.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic import accesses, fragments, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import COLUMNS, DEPTH, STEP_BLOCKS
from mxfp._mosaic.warpgroups import load_vector, spread
from mxfp._mosaic.wgmma import tensor_core_product
from mxfp.backends import folding

COPY = 256  # The most entries that TMA copies along an axis.
TABLE_BYTES = STEP_BLOCKS * COLUMNS * 4
_LANES = 32


def table_type(warpgroups: int) -> Any:
    """Each warpgroup's factors of the columns, which it decodes once for all its threads."""
    return plgpu.SMEM((warpgroups, STEP_BLOCKS, COLUMNS), jnp.float32)


def fill(ring: Ring, slot: jax.Array, shifts: Ref, first_row: jax.Array, stages: Ref) -> None:
    for start in range(0, stages.shape[1], COPY):
        source = shifts.at[pl.ds(first_row * STEP_BLOCKS + start, COPY)]
        ring.fill(slot, source, stages.at[slot, pl.ds(start, COPY)])


def _words(stages: Ref, slot: jax.Array, rows: jax.Array, count: int = 1) -> jax.Array:
    """Those of so many rows, from each of `rows` on."""
    slots = 0 * rows + slot.astype(jnp.int32)
    return accesses.load_shared(stages, slots, rows * STEP_BLOCKS, count * STEP_BLOCKS)


def any_kept(stages: Ref, slot: jax.Array, first_row: jax.Array | int, rows: int) -> jax.Array:
    """1 if so many rows of a stage keep a block, or else 0. Each warp reads them all."""
    count = rows // _LANES
    words = _words(stages, slot, first_row + (registers.index() & (_LANES - 1)) * count, count)
    return registers.any_in_warp(registers.reduce(jnp.bitwise_or, words))


def _factors(words: jax.Array, block: jax.Array | int) -> jax.Array:
    word = lax.bitcast_convert_type(registers.regroup(lambda x: x[..., 0], words), jnp.int32)
    return folding.factor_of(word << (24 - 8 * block) >> 24)


def add_blocks(
    values: tuple[Ref, Ref],
    shifts: tuple[Ref | None, Ref | None],
    slot: jax.Array,
    table: Ref,
    slabs: Sequence[Any],
    unit: float,
    rescale: Callable[[Any, jax.Array], jax.Array],
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Adds a stage's products, times `unit`, to the total of each of the `slabs`.

    Args:
      values, shifts: the stages of lhs and of rhs. An operand that keeps no block needs no shifts.
      rescale: applies any other scales to a slab's product.
    """
    (lhs, rhs), (left, right) = values, shifts
    if right is not None:
        words = _words(right, slot, registers.index())
        factors = registers.stack([_factors(words, i) for i in range(STEP_BLOCKS)])
        accesses.publish(table, factors * unit if left is None else factors)

    def add(block: jax.Array, slab: int, total: jax.Array) -> jax.Array:
        rows = slabs[slab]
        if left is not None:
            factors = _factors(_words(left, slot, rows.start + fragments.own_rows()), block) * unit
        product = tensor_core_product(
            lhs.at[slot, rows], rhs.at[slot], depth=DEPTH, first=block * DEPTH, after_adds=slab > 0
        )
        if left is not None:
            product *= spread(fragments.as_column(factors), 0)
        if right is not None:
            product *= spread(load_vector(table.at[block], 1), 1)
        return total + rescale(rows, product)

    def add_to_each(block: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        return [add(block, *each) for each in enumerate(totals)]

    totals = lax.fori_loop(0, STEP_BLOCKS, add_to_each, totals)
    plgpu.commit_smem()  # Every warp must have read its shifts.
    return totals
