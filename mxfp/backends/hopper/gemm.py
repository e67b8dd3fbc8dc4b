"""The fp8 GEMM, with scales per row or per 128 values of K.

A persistent block has one warpgroup that copies and up to three that multiply. Tensor cores
truncate their running sum to about 14 bits, so each step of K starts a fresh sum and adds
it into float32 registers. While one warpgroup adds, another has the tensor cores.

TMA reads zeros past an edge and drops writes there, so any size works. `walks` says which tiles
there are, which is all that sets a ragged dot apart.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import crop, pad_to_multiple, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import GroupScheduler, Scheduler
from mxfp._mosaic.sizes import COLUMNS, SHARED_BYTES, SLAB, STEP
from mxfp._mosaic.warpgroups import load_vector, spread
from mxfp._mosaic.wgmma import SWIZZLE, Relay, tensor_core_product
from mxfp.backends.hopper.tiling import Tiling
from mxfp.backends.hopper.walks import Dense, Shape, Tile, Walk

_SHARED_BYTES = SHARED_BYTES - 1024  # Less the barriers.
_MAX_STAGES = 8
# Scales are about this far below their values. Lifted, they underflow only if the result does.
_LIFT = 2.0**8
_ALIGNMENT = 16  # TMA needs rows to start at a multiple of this many bytes.


@dataclasses.dataclass(frozen=True)
class Config:
    """What the kernel is specialized on, besides shapes.

    Attributes:
      block_scaled: the scales change with each step of K. Otherwise each row has one.
      square_rhs: a tile's columns share each scale, which saves a multiply per element.
      fast_accumulate: row-scaled sums stay in the tensor cores' short accumulator.
    """

    tiling: Tiling
    multiprocessors: int
    walk: Walk
    block_scaled: bool
    square_rhs: bool = False
    fast_accumulate: bool = False


class _Side(NamedTuple):
    """One operand in global memory, and its stages in shared memory."""

    values: Ref  # [batch, rows, K]
    scales: Ref  # [batch, steps or 1, rows], flattened.
    staged: Ref  # [stages, rows of a tile, STEP]
    staged_scales: Ref  # [stages, rows of a tile]


@dataclasses.dataclass(frozen=True)
class _Block:
    """A thread block's view of the problem. Row scales take a stage after a tile's last step."""

    config: Config
    shape: Shape
    scale_steps: int
    lhs: _Side
    rhs: _Side
    ring: Ring
    scheduler: Scheduler | GroupScheduler

    @property
    def block_scaled(self) -> bool:
        return self.config.block_scaled

    @property
    def sums_in_tensor_cores(self) -> bool:
        return self.config.fast_accumulate and not self.block_scaled

    def for_each_tile(self, body: Callable[[Tile, jax.Array], None]) -> None:
        """Calls `body(tile, turn)`, with the tile's first column and first turn of the ring."""
        blocks = self.config.tiling.blocks

        @self.scheduler.for_each_tile
        def _(coordinates: Index, turn: jax.Array) -> jax.Array:
            tile = self.config.walk.tile(self.shape, coordinates)
            j = tile.column * blocks + lax.axis_index("cluster") if blocks > 1 else tile.column
            body(tile._replace(column=j * COLUMNS), turn)
            return turn + (tile.steps + int(not self.block_scaled))


def _copy_tile(block: _Block, tile: Tile, turn: jax.Array) -> None:
    ring, tiling = block.ring, block.config.tiling
    sides = (
        (block.lhs, pl.ds(tile.row, tiling.rows), "cluster" if tiling.blocks > 1 else None),
        (block.rhs, pl.ds(tile.column, COLUMNS), None),
    )

    def copy_scales(index: jax.Array | int, slot: jax.Array) -> None:
        *batches, step = tile.reads(index)
        for (side, rows, _), batch in zip(sides, batches, strict=True):
            line = batch * block.scale_steps + jnp.minimum(step, block.scale_steps - 1)
            first = line * round_up(side.values.shape[1], _ALIGNMENT // 4) + rows.start
            source = side.scales.at[pl.ds(first, rows.size)]
            ring.fill(slot, source, side.staged_scales.at[slot])

    @pl.loop(0, tile.steps)
    def _(index: jax.Array) -> None:
        slot, (*batches, step) = ring.wait_empty(turn + index), tile.reads(index)
        for (side, rows, sharers), batch in zip(sides, batches, strict=True):
            source = side.values.at[batch, rows, pl.ds(step * STEP, STEP)]
            ring.fill(slot, source, side.staged.at[slot], multicast=sharers)
        if block.block_scaled:
            copy_scales(index, slot)

    if not block.block_scaled:
        copy_scales(0, ring.wait_empty(turn + tile.steps))


def _slab_scales(block: _Block, slot: jax.Array, rows: Any, lift: float = 1) -> jax.Array:
    """The product of both operands' scales, each times `lift`, for each element of a slab."""

    def lifted(scales: jax.Array) -> jax.Array:
        return scales if lift == 1 else scales * lift

    row_scales = lifted(load_vector(block.lhs.staged_scales.at[slot, rows], 0))
    if block.config.square_rhs:
        return spread(row_scales * lifted(block.rhs.staged_scales[slot, 0]), 0)
    column_scales = lifted(load_vector(block.rhs.staged_scales.at[slot], 1))
    return spread(row_scales, 0) * spread(column_scales, 1)


def _add_step(
    block: _Block,
    turn: jax.Array,
    slabs: list[Any],
    relay: Relay | None,
    step: jax.Array,
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Adds one step of K to the float32 total of each of a warpgroup's slabs."""
    slot, new_totals = block.ring.wait_full(turn + step), []
    # A square block's two scales a thread can wait in registers. A row of 32 cannot.
    scales_late = block.block_scaled and not block.config.square_rhs
    for i, (rows, total) in enumerate(zip(slabs, totals, strict=True)):
        a, b = block.lhs.staged.at[slot, rows], block.rhs.staged.at[slot]
        multiply = functools.partial(tensor_core_product, a, b, relay=relay, after_adds=i > 0)
        if block.sums_in_tensor_cores:
            total = multiply(total)
        elif not block.block_scaled:
            total += multiply() * _LIFT**-2  # Here the multiplication is part of the addition.
        elif scales_late:
            total += multiply() * _slab_scales(block, slot, rows)
        else:
            total += _slab_scales(block, slot, rows) * multiply()
        new_totals.append(total)
    if scales_late:
        plgpu.commit_smem()  # Every warp must have read its scales.
    block.ring.release(slot)
    return new_totals


def _apply_row_scales(block: _Block, slot: jax.Array, rows: Any, total: jax.Array) -> jax.Array:
    lowered = total * _LIFT**-2 if block.sums_in_tensor_cores else total
    return lowered * _slab_scales(block, slot, rows, _LIFT)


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
    block: _Block, relay: Relay | None, buffers: Ref, out: Ref, tile: Tile, turn: jax.Array
) -> None:
    count, warpgroup = block.config.tiling.slabs, lax.axis_index("warpgroup")
    slabs = [pl.ds((warpgroup * count + i) * SLAB, SLAB) for i in range(count)]
    add_step = functools.partial(_add_step, block, turn, slabs, relay)
    totals = lax.fori_loop(0, tile.steps, add_step, [warpgroups.zeros(COLUMNS)] * count)
    slot = None if block.block_scaled else block.ring.wait_full(turn + tile.steps)
    for rows, total in zip(slabs, totals, strict=True):
        if slot is not None:
            scale = functools.partial(_apply_row_scales, block, slot, rows)
            # The rows of no group may have NaN for a scale.
            total = (
                lax.cond(tile.steps > 0, scale, lambda x: x, total) if tile.group else scale(total)
            )
        _store(total, buffers.at[warpgroup], out, tile, tile.row + rows.start)
    if slot is not None:
        block.ring.release(slot)


def _kernel(
    config: Config,
    shape: Shape,
    scale_steps: int,
    scheduler: Scheduler | GroupScheduler,
    *refs: Ref,
    lhs: Any,
    rhs: Any,
    buffers: Ref,
    ring: Ring,
) -> None:
    sides = _Side(*refs[0:2], *lhs), _Side(*refs[2:4], *rhs)
    block = _Block(config, shape, scale_steps, *sides, ring, scheduler)
    count = config.tiling.warpgroups

    def copy() -> None:
        block.for_each_tile(functools.partial(_copy_tile, block))

    def multiply() -> None:
        # Two warpgroups fall into alternation by themselves. Three do not.
        relay = Relay.start(lax.axis_index("warpgroup"), count) if count > 2 else None
        block.for_each_tile(functools.partial(_multiply_tile, block, relay, buffers, refs[4]))

    warpgroups.specialize(count, [ring], copy, multiply)


def _scratch(tiling: Tiling, dtypes: list[np.dtype], block_scaled: bool) -> dict[str, Any]:
    lhs_dtype, rhs_dtype, out_dtype = dtypes
    store_bytes = tiling.warpgroups * warpgroups.STORE_BYTES
    stage_bytes = (tiling.rows + COLUMNS) * (STEP + 4)
    stages = min(_MAX_STAGES, (_SHARED_BYTES - store_bytes) // stage_bytes)

    def staged(rows: int, dtype: np.dtype) -> tuple[Any, Any]:
        values = plgpu.SMEM((stages, rows, STEP), dtype, transforms=(SWIZZLE,))
        return values, plgpu.SMEM((stages, rows), jnp.float32)

    cluster_axis = "cluster" if tiling.blocks > 1 else None
    return {
        "lhs": staged(tiling.rows, lhs_dtype),
        "rhs": staged(COLUMNS, rhs_dtype),
        "buffers": warpgroups.store_buffers(tiling.warpgroups, out_dtype),
        "ring": Ring.scratch(stages, 4 if block_scaled else 2, tiling.warpgroups, cluster_axis),
    }


def _aligned(x: jax.Array) -> jax.Array:
    return pad_to_multiple(x, {2: _ALIGNMENT // x.dtype.itemsize})


@jax.jit(static_argnums=(0, 1, 2))  # Equal GEMMs are traced, lowered and compiled once.
def _gemm(out_dtype: np.dtype, config: Config, pad_scales: bool, *operands: jax.Array) -> jax.Array:
    *sizes, lhs, lhs_scales, rhs, rhs_scales = operands
    tiling, walk, (batch, m, k), n = config.tiling, config.walk, lhs.shape, rhs.shape[1]
    shape = Shape(batch, m, k, tiling.rows, tiling.grid(m, n)[1])
    matrices, splits = walk.matrices(shape), walk.splits if isinstance(walk, Dense) else 1
    dtype = out_dtype if out_dtype.itemsize == 2 and splits == 1 else np.dtype(np.float32)
    cluster: dict[str, Any] = (
        {"cluster": (tiling.blocks,), "cluster_names": ("cluster",)} if tiling.blocks > 1 else {}
    )
    left, right = ((_aligned(s) if pad_scales else s).ravel() for s in (lhs_scales, rhs_scales))
    inputs = [*sizes, _aligned(lhs), left, _aligned(rhs), right]
    out = jax.ShapeDtypeStruct((matrices, m, round_up(n, _ALIGNMENT // dtype.itemsize)), dtype)
    (result,) = warpgroups.launch_persistent(
        functools.partial(_kernel, config, shape, lhs_scales.shape[1]),
        inputs,
        [out],
        walk.order(shape),
        config.multiprocessors // tiling.blocks,
        tiling.warpgroups,
        scratch_types=_scratch(tiling, [lhs.dtype, rhs.dtype, dtype], config.block_scaled),
        kernel_name="mxfp_gemm",
        **cluster,
    )
    if splits > 1:
        result = result.reshape(batch, splits, m, -1).sum(axis=1)
    return crop(result, (len(result), m, n)).astype(out_dtype)


def gemm(
    lhs: jax.Array,
    lhs_scales: jax.Array,
    rhs: jax.Array,
    rhs_scales: jax.Array,
    out_dtype: np.dtype,
    config: Config,
    sizes: jax.Array | None = None,
) -> jax.Array:
    """fp8 [B, M, K] x [B, N, K] -> [B, M, N], or with the groups' `sizes`, a ragged dot.

    The float32 scales are [B, 1, rows] for both operands, or [B, steps of K, rows] for both.
    """
    padded, bare = (functools.partial(_gemm, out_dtype, config, pad) for pad in (True, False))
    operands = lhs, lhs_scales, rhs, rhs_scales
    if sizes is not None:
        return padded(sizes, *operands)
    is_aligned = all(x.shape[1] * 4 % _ALIGNMENT == 0 for x in (lhs, rhs))
    if is_aligned or lhs_scales.shape[:2] != (1, 1):
        return padded(*operands)
    # Padding would cost a single token a launch. A lone line needs none, until vmap stacks it.
    lone = jax.custom_batching.custom_vmap(bare)

    @lone.def_vmap
    def stacked(_: int, is_mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        return jax.vmap(padded, tuple(0 if m else None for m in is_mapped))(*operands), True

    return lone(*operands)
