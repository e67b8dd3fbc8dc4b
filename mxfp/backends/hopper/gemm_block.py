"""What a thread block of the GEMM knows, and how one of its warpgroups copies a tile's operands."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import GroupScheduler, Scheduler
from mxfp._mosaic.sizes import COLUMNS, STEP
from mxfp._numerics.formats import ELEMENTS, INT8
from mxfp.backends.hopper import kept_blocks
from mxfp.backends.hopper.tiling import Tiling
from mxfp.backends.hopper.walks import Shape, Tile, Walk
from mxfp.backends.problem import Epilogue

# Scales are about this far below their values. Lifted, they underflow only if the result does.
LIFT = 2.0**8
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
      more: further values, which continue K from its next whole step.
    """

    values: Any
    scales: Any
    shifts: Any = None
    more: Any = None


@dataclasses.dataclass(frozen=True)
class Block:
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
        return ((ELEMENTS["int8"].unit if self.is_int8 else 1) / LIFT) ** 2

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


def copy_tile(block: Block, tile: Tile, turn: jax.Array) -> None:
    ring, folds = block.ring, block.folds_of(tile)
    sides = list(zip(block.memory, (block.lhs, block.rhs), block.rows_of(tile), strict=True))
    sharers = "cluster" if block.config.tiling.blocks > 1 else None, None
    first_part = ceil_div(block.memory[0].values.shape[2], STEP)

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

        def copy_values(is_more: bool = False) -> None:
            for (side, stages, rows), batch, axis in zip(sides, batches, sharers, strict=True):
                values, place = (side.more, step - first_part) if is_more else (side.values, step)
                source = values.at[batch, rows, pl.ds(place * STEP, STEP)]
                ring.fill(slot, source, stages.values.at[slot], multicast=axis)

        if block.memory[0].more is None:
            copy_values()
        else:
            lax.cond(step < first_part, copy_values, functools.partial(copy_values, True))
        if block.block_scaled:
            copy_scales(index, slot)
        pl.when(sum(flags) > 0)(functools.partial(copy_shifts, index, slot))

    kept_blocks.over_steps(tile.steps, folds, copy_step, None)
    if block.has_row_scales:
        copy_scales(0, slot := ring.wait_empty(turn + tile.steps))
        for _ in range(2 * block.block_scaled):
            ring.skip(slot)
