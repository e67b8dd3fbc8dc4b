"""The GEMM's steps in which a folded operand has blocks that kept their scales.

One `wgmma` covers one MX block, so such a step scales each one's product by itself. The other steps
must not pay for that: even reading their shifts from shared memory would cost them a tenth. So a
small kernel first flags each slab's steps, and the GEMM holds 32 steps' flags in a register.

The flags come from the shifts, so they hold for any shard, and for a stored or a saved operand.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, fragments, registers
from mxfp._mosaic.indices import Index, div_up
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._mosaic.sizes import COLUMNS, DEPTH, SLAB, STEP_BLOCKS
from mxfp._mosaic.warpgroups import load_vector, over_slab
from mxfp._mosaic.wgmma import tensor_core_product

TABLE_BYTES = STEP_BLOCKS * COLUMNS * 4
_LANES, _LOAD = 32, 16


class Kept(NamedTuple):
    """A fold's shifts. A line is one step of K of one matrix.

    Attributes:
      shifts: int8 [lines, rows * the blocks of a step].
      flags: int32 [slabs, lines], which are 0 where all those shifts are.
    """

    shifts: Any
    flags: Any


def _flag_slabs(first: jax.Array, shifts: Ref, flags: Ref) -> None:
    """Each thread takes one slab of one line."""
    (slabs, lines), width = flags.shape, SLAB * STEP_BLOCKS
    place = jnp.minimum(first + registers.index(), slabs * lines - 1)
    slab, line = lax.div(place, lines), lax.rem(place, lines)
    pieces = plgpu.broadcasted_iota(
        jnp.int32, (width // _LOAD, THREADS), 0, layout=registers.LAYOUT
    )
    offsets = jnp.minimum(spread(slab * width, pieces) + pieces * _LOAD, shifts.shape[1] - _LOAD)
    words = accesses.load(shifts, offsets, _LOAD, jnp.int32, spread(line, offsets))
    accesses.store(flags, line * 4, stack([registers.any_bits(words)]), slab)


def flagged(*shifts: jax.Array) -> list[Kept]:
    """One launch serves both operands."""
    shapes = [(ceil_div(x.shape[1], SLAB * STEP_BLOCKS), len(x)) for x in shifts]
    counts = [ceil_div(slabs * lines, THREADS) for slabs, lines in shapes]

    def kernel(index: Index, *refs: Ref) -> None:
        for i, count in enumerate(counts):
            own = index[0] - sum(counts[:i])
            work = functools.partial(_flag_slabs, own * THREADS, *refs[i :: len(counts)])
            pl.when((own >= 0) & (own < count))(work)

    types = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    options: Any = {"reduces_across_warps": False, "kernel_name": "mxfp_flag_kept_blocks"}
    return list(map(Kept, shifts, launch(kernel, shifts, types, (sum(counts),), **options)))


class Window(NamedTuple):
    """A tile's view of an operand's `Kept`: its first line, and its rows."""

    kept: Kept
    line: jax.Array
    rows: Any
    is_aligned: bool  # The rows start a slab.

    def mask(self, step: jax.Array) -> jax.Array:
        """A bit for each of 32 steps from `step` on, which is set if the tile keeps a block."""
        (slabs, lines), first = self.kept.flags.shape, lax.div(self.rows.start, SLAB)
        line = jnp.minimum(self.line + step + (registers.index() & (_LANES - 1)), lines - 1)
        count = self.rows.size // SLAB + (not self.is_aligned)
        rows = stack([0 * line + jnp.minimum(first + i, slabs - 1) for i in range(count)])
        flags = accesses.take(self.kept.flags, rows, spread(line, rows))
        return registers.ballot(registers.any_bits(flags))

    def copy(self, step: jax.Array, buffer: Ref, barrier: Ref) -> None:
        """Rows past the edge get whatever lies there, and their products are not stored."""
        line = jnp.minimum(self.line + step, self.kept.shifts.shape[0] - 1)
        source = self.kept.shifts.at[line, pl.ds(self.rows.start * STEP_BLOCKS, buffer.shape[0])]
        plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=plgpu.OOBFillMode.UNDEFINED)


def over_steps(count: Any, windows: Sequence[Window], body: Callable[..., Any], state: Any) -> Any:
    """Folds `body(flags, step, state)` over a tile's steps, with a 0 or 1 for each of `windows`."""
    if not windows:
        return lax.fori_loop(0, count, functools.partial(body, []), state)

    def run(number: jax.Array, state: Any) -> Any:
        first = number * _LANES
        masks = [window.mask(first) for window in windows]

        def visit(step: jax.Array, state: Any) -> Any:
            return body([mask >> (step - first) & 1 for mask in masks], step, state)

        return lax.fori_loop(first, jnp.minimum(first + _LANES, count), visit, state)

    return lax.fori_loop(0, div_up(count, _LANES), run, state)


def table_type(warpgroups: int) -> Any:
    """Each warpgroup's factors of the columns, which it decodes once for all its threads."""
    return plgpu.SMEM((warpgroups, STEP_BLOCKS, COLUMNS), jnp.float32)


def _words(stages: Ref, slot: jax.Array, rows: jax.Array) -> jax.Array:
    """The four shifts of each of `rows`."""
    words = accesses.load_shared(stages, 0 * rows + slot.astype(jnp.int32), rows * STEP_BLOCKS, 4)
    # After a bitcast, Mosaic would still treat them as unsigned.
    return regroup(lambda x: x[..., 0], words).astype(jnp.int32)


def factors_of(words: jax.Array, block: jax.Array | int) -> jax.Array:
    """`folding.factor_of`, without its clamp: no stored shift is below -127."""
    shifts = words << (24 - 8 * block) >> 24
    return lax.bitcast_convert_type((shifts + 127) << 23, jnp.float32)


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
        factors = stack([factors_of(words, i) for i in range(STEP_BLOCKS)])
        accesses.publish(table, factors * unit if left is None else factors)

    def add(block: jax.Array, slab: int, total: jax.Array) -> jax.Array:
        rows = slabs[slab]
        if left is not None:
            words = _words(left, slot, rows.start + fragments.own_rows())
            factors = factors_of(words, block) * unit
        product = tensor_core_product(
            lhs.at[slot, rows], rhs.at[slot], depth=DEPTH, first=block * DEPTH, after_adds=slab > 0
        )
        if left is not None:
            product *= over_slab(fragments.as_column(factors), 0)
        if right is not None:
            product *= over_slab(load_vector(table.at[block], 1), 1)
        return total + rescale(rows, product)

    def add_to_each(block: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        return [add(block, *each) for each in enumerate(totals)]

    return lax.fori_loop(0, STEP_BLOCKS, add_to_each, totals)
