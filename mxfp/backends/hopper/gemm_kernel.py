"""The 8-bit GEMM: fp8 with scales per row or per 128 values of K, or int8 with scales per row.

A persistent block has one warpgroup that copies and up to three that multiply. Tensor cores
truncate a running sum of fp8 to about 14 bits, so each step of K starts a fresh sum and adds
it into float32 registers. While one warpgroup adds, another has the tensor cores. A step
in which a folded operand has `kept_blocks` takes a slower path.

TMA reads zeros past an edge and drops writes there, so any size works. `walks` says which tiles
there are, which is all that sets a ragged dot apart.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import GroupScheduler, Scheduler
from mxfp._mosaic.sizes import COLUMNS, SLAB, STEP
from mxfp._mosaic.warpgroups import load_vector, over_slab
from mxfp._mosaic.wgmma import PingPongBarrier, tensor_core_product
from mxfp._numerics.formats import ELEMENTS, INT8
from mxfp.backends.hopper import kept_blocks
from mxfp.backends.hopper.epilogues import Finish
from mxfp.backends.hopper.tiling import Tiling
from mxfp.backends.hopper.walks import Shape, Tile, Walk
from mxfp.backends.problem import Epilogue

# Scales are about this far below their values. Lifted, they underflow only if the result does.
_LIFT = 2.0**8
ALIGNMENT = 16  # TMA needs rows to start at a multiple of this many bytes.


@dataclasses.dataclass(frozen=True)
class Config:
    """What the kernel is specialized on, besides shapes.

    Attributes:
      stepwise: for each operand, whether its scales change with each step of K. If not, each row
        has one, which is applied last.
      square_rhs: a tile's columns share each scale, which saves a multiply per element.
      fast_accumulate: row-scaled sums stay in the tensor cores, which is exact for int8.
    """

    tiling: Tiling
    multiprocessors: int
    walk: Walk
    stepwise: tuple[bool, bool] = (False, False)
    square_rhs: bool = False
    fast_accumulate: bool = False

    @property
    def block_scaled(self) -> bool:
        return any(self.stepwise)


class Side(NamedTuple):
    """An operand. The kernel gets its scales flattened, and stages a tile's share of each array.

    Attributes:
      values: fp8 or int8 [B, rows, K].
      scales: float32, [B, 1, rows] for both operands, or [B, steps of K, rows] for both.
      shifts: for a fold, int8 [B, steps of K, rows * the blocks of a step]. The kernel gets `Kept`.
    """

    values: Any
    scales: Any
    shifts: Any = None


@dataclasses.dataclass(frozen=True)
class _Block:
    """A thread block's view of the problem. Row scales take a stage after a tile's last step."""

    config: Config
    shape: Shape
    scale_steps: int
    scheduler: Scheduler | GroupScheduler
    outputs: Sequence[Ref]
    memory: Sequence[Side]
    epilogue: Epilogue | None
    lhs: Side  # Its stages in shared memory.
    rhs: Side
    ring: Ring
    buffers: Ref  # Each warpgroup's, through which its results leave.
    landed: Ref = None  # A barrier for each stage's shifts, which few steps copy.
    tables: Ref = None
    fetched: Ref = None  # A barrier for each warpgroup's inputs of the epilogue.

    @property
    def block_scaled(self) -> bool:
        return self.config.block_scaled

    @property
    def has_row_scales(self) -> bool:
        return not all(self.config.stepwise)

    @property
    def sums_in_tensor_cores(self) -> bool:
        return self.config.fast_accumulate and not self.block_scaled

    @property
    def is_int8(self) -> bool:
        return self.lhs.values.dtype == INT8

    @property
    def lowering(self) -> float:
        """Turns a sum of carriers into one that lifted scales apply to."""
        return ((ELEMENTS["int8"].unit if self.is_int8 else 1) / _LIFT) ** 2

    @property
    def unit(self) -> float:
        """What a product is multiplied by as it is added, apart from any scales."""
        return 1 if self.block_scaled or self.sums_in_tensor_cores else self.lowering

    def rows_of(self, tile: Tile) -> tuple[Any, Any]:
        return pl.ds(tile.row, self.config.tiling.rows), pl.ds(tile.column, COLUMNS)

    def folds_of(self, tile: Tile) -> list[kept_blocks.Window]:
        *batches, step = tile.reads(0)
        sides = zip(
            self.memory, batches, self.rows_of(tile), (tile.group is None, True), strict=True
        )
        return [
            kept_blocks.Window(side.shifts, batch * ceil_div(self.shape.k, STEP) + step, *rows)
            for side, batch, *rows in sides
            if side.shifts is not None
        ]

    def for_each_tile(self, body: Callable[[Tile, jax.Array], None]) -> None:
        """Calls `body(tile, turn)`, with the tile's first column and first turn of the ring."""
        blocks = self.config.tiling.blocks

        @self.scheduler.for_each_tile
        def _(coordinates: Index, turn: jax.Array) -> jax.Array:
            tile = self.config.walk.tile(self.shape, coordinates)
            j = tile.column * blocks + lax.axis_index("cluster") if blocks > 1 else tile.column
            body(tile._replace(column=j * COLUMNS), turn)
            return turn + (tile.steps + int(self.has_row_scales))


def _copy_tile(block: _Block, tile: Tile, turn: jax.Array) -> None:
    ring, folds = block.ring, block.folds_of(tile)
    sides = list(zip(block.memory, (block.lhs, block.rhs), block.rows_of(tile), strict=True))
    sharers = "cluster" if block.config.tiling.blocks > 1 else None, None

    def copy_scales(index: jax.Array | int, slot: jax.Array) -> None:
        *batches, step = tile.reads(index)
        for (side, stages, rows), batch in zip(sides, batches, strict=True):
            line = batch * block.scale_steps + jnp.minimum(step, block.scale_steps - 1)
            first = line * round_up(side.values.shape[1], ALIGNMENT // 4) + rows.start
            ring.fill(slot, side.scales.at[pl.ds(first, rows.size)], stages.scales.at[slot])

    def copy_shifts(index: jax.Array, slot: jax.Array) -> None:
        buffers = (side.shifts for side in (block.lhs, block.rhs) if side.shifts is not None)
        for window, buffer in zip(folds, buffers, strict=True):
            window.copy(index, buffer.at[slot], block.landed.at[slot])

    def copy_step(flags: list[jax.Array], index: jax.Array, _: None) -> None:
        slot, (*batches, step) = ring.wait_empty(turn + index), tile.reads(index)
        for (side, stages, rows), batch, axis in zip(sides, batches, sharers, strict=True):
            source = side.values.at[batch, rows, pl.ds(step * STEP, STEP)]
            ring.fill(slot, source, stages.values.at[slot], multicast=axis)
        if block.block_scaled:
            copy_scales(index, slot)
        pl.when(sum(flags) > 0)(functools.partial(copy_shifts, index, slot))

    kept_blocks.over_steps(tile.steps, folds, copy_step, None)
    if block.has_row_scales:
        copy_scales(0, slot := ring.wait_empty(turn + tile.steps))
        for _ in range(2 * block.block_scaled):
            ring.skip(slot)


def _slab_scales(
    block: _Block, slot: jax.Array, rows: Any, stepwise: bool = True, lift: float = 1
) -> jax.Array:
    """For each element of a slab, the product of the scales of that kind, each times `lift`."""

    def lifted(scales: jax.Array) -> jax.Array:
        return scales if lift == 1 else scales * lift

    def by_column() -> jax.Array:
        return over_slab(lifted(load_vector(block.rhs.scales.at[slot], 1)), 1)

    has_left, has_right = (flag == stepwise for flag in block.config.stepwise)
    if not has_left:
        return by_column()
    row_scales = lifted(load_vector(block.lhs.scales.at[slot, rows], 0))
    if has_right and block.config.square_rhs:
        return over_slab(row_scales * lifted(block.rhs.scales[slot, 0]), 0)
    return over_slab(row_scales, 0) * by_column() if has_right else over_slab(row_scales, 0)


def _add_whole_step(
    block: _Block,
    slot: jax.Array,
    slabs: list[Any],
    ping_pong: PingPongBarrier | None,
    totals: list[jax.Array],
) -> list[jax.Array]:
    new_totals = []
    # A square block's two scales a thread can wait in registers. A row of 32 cannot.
    scales_late = block.config.stepwise[1] and not block.config.square_rhs
    for i, (rows, total) in enumerate(zip(slabs, totals, strict=True)):
        a, b = block.lhs.values.at[slot, rows], block.rhs.values.at[slot]
        multiply = functools.partial(
            tensor_core_product, a, b, ping_pong=ping_pong, after_adds=i > 0
        )
        if block.sums_in_tensor_cores:
            total = multiply(total)
        elif not block.block_scaled:
            # Here the multiplication is part of the addition.
            total += multiply().astype(jnp.float32) * block.unit
        elif scales_late:
            total += multiply() * _slab_scales(block, slot, rows)
        else:
            total += _slab_scales(block, slot, rows) * multiply()
        new_totals.append(total)
    if scales_late:
        plgpu.commit_smem()  # Every warp must have read its scales.
    return new_totals


def _add_block_by_block(
    block: _Block, slot: jax.Array, slabs: list[Any], flags: Any, totals: Any
) -> list[jax.Array]:
    """`flags` say which operands keep blocks. If only one does, that halves the arithmetic.

    All of a block's warpgroups come here together, so the barriers can skip this step.
    """
    values, table = (
        (block.lhs.values, block.rhs.values),
        block.tables.at[lax.axis_index("warpgroup")],
    )

    def rescale(rows: Any, product: jax.Array) -> jax.Array:
        return product * _slab_scales(block, slot, rows) if block.block_scaled else product

    def scaling(*shifts: Ref | None) -> Callable[[list[jax.Array]], list[jax.Array]]:
        arguments: Any = values, shifts, slot, table, slabs, block.unit, rescale
        return functools.partial(kept_blocks.add_blocks, *arguments)

    plgpu.barrier_wait(block.landed.at[slot])
    left, right = block.lhs.shifts, block.rhs.shifts
    if len(flags) == 1 or block.block_scaled:
        totals = scaling(left, right)(totals)
    else:
        branches = scaling(left, None), scaling(None, right), scaling(left, right)
        totals = lax.switch(flags[0] + 2 * flags[1] - 1, branches, totals)
    if block.block_scaled:
        plgpu.commit_smem()  # Every warp must have read its scales.
    return totals


def _add_step(
    block: _Block,
    turn: jax.Array,
    slabs: list[Any],
    ping_pong: PingPongBarrier | None,
    flags: list[jax.Array],
    step: jax.Array,
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Adds one step of K to the float32 total of each of a warpgroup's slabs."""
    slot = block.ring.wait_full(turn + step)
    whole = functools.partial(_add_whole_step, block, slot, slabs, ping_pong)
    by_blocks = functools.partial(_add_block_by_block, block, slot, slabs, flags)
    totals = lax.cond(sum(flags) > 0, by_blocks, whole, totals) if flags else whole(totals)
    block.ring.release(slot)
    return totals


def _apply_row_scales(block: _Block, slot: jax.Array, rows: Any, total: jax.Array) -> jax.Array:
    lowered = total * block.lowering if block.sums_in_tensor_cores else total
    return lowered * _slab_scales(block, slot, rows, False, 1 if block.block_scaled else _LIFT)


def _store(total: jax.Array, buffers: Ref, out: Ref, tile: Tile, row: jax.Array) -> None:
    def whole() -> None:
        warpgroups.store_slab(total, buffers, out, (tile.matrix, pl.ds(row, SLAB)), tile.column)

    if tile.group is None:
        return whole()
    start, end = tile.group.start, tile.group.end
    is_whole = (row >= start) & (row + SLAB <= end)
    pl.when(is_whole)(whole)

    @pl.when(~is_whole & (row < end))  # TMA would overwrite the rows of another group.
    def _() -> None:
        corner = row, tile.column
        warpgroups.store_some_rows(total, buffers, out.at[tile.matrix], corner, (start, end))


def _multiply_tile(
    block: _Block, ping_pong: PingPongBarrier | None, tile: Tile, turn: jax.Array
) -> None:
    count, warpgroup = block.config.tiling.slabs, lax.axis_index("warpgroup")
    slabs = [pl.ds((warpgroup * count + i) * SLAB, SLAB) for i in range(count)]
    buffers = block.buffers.at[warpgroup]

    def finish(rows: Any) -> Finish:
        assert block.epilogue is not None
        corner = tile.matrix, tile.row + rows.start, tile.column
        arrays = block.outputs, buffers, block.fetched.at[warpgroup]
        return Finish(block.epilogue, *arrays, corner, block.shape.m)

    def add_step(flags: list[jax.Array], step: jax.Array, totals: Any) -> list[jax.Array]:
        if block.epilogue:  # By the second step, the last tile has left the buffers.
            pl.when(step == min(1, tile.steps - 1))(finish(slabs[0]).start)
        return _add_step(block, turn, slabs, ping_pong, flags, step, totals)

    dtype = jnp.int32 if block.is_int8 and block.sums_in_tensor_cores else jnp.float32
    totals = [warpgroups.zeros(COLUMNS).astype(dtype)] * count
    totals = kept_blocks.over_steps(tile.steps, block.folds_of(tile), add_step, totals)
    slot = block.ring.wait_full(turn + tile.steps) if block.has_row_scales else None
    for rows, total in zip(slabs, totals, strict=True):
        total = total.astype(jnp.float32)
        if slot is not None:
            scale = functools.partial(_apply_row_scales, block, slot, rows)
            # The rows of no group may have NaN for a scale.
            total = (
                lax.cond(tile.steps > 0, scale, lambda x: x, total) if tile.group else scale(total)
            )
        if not block.epilogue:
            _store(total, buffers, block.outputs[0], tile, tile.row + rows.start)
            continue
        if rows is not slabs[0]:
            finish(rows).start()
        finish(rows).run(total)
    if slot is not None:
        block.ring.release(slot)


def kernel(
    config: Config,
    shape: Shape,
    scale_steps: int,
    tree: Any,
    scheduler: Scheduler | GroupScheduler,
    *refs: Ref,
    **shared: Any,
) -> None:
    inputs, outputs = tree.unflatten(refs[: tree.num_leaves]), refs[tree.num_leaves :]
    block = _Block(config, shape, scale_steps, scheduler, outputs, *inputs, **shared)
    count = config.tiling.warpgroups

    def copy() -> None:
        block.for_each_tile(functools.partial(_copy_tile, block))

    def multiply() -> None:
        # Two warpgroups fall into alternation by themselves. Three do not.
        ping_pong = PingPongBarrier.start(lax.axis_index("warpgroup"), count) if count > 2 else None
        block.for_each_tile(functools.partial(_multiply_tile, block, ping_pong))

    warpgroups.specialize(count, [block.ring], copy, multiply)
