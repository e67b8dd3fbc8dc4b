"""The 8-bit GEMM: fp8 with scales per row or per 128 values of K, or int8 with scales per row.

A persistent block has one warpgroup that copies and up to three that multiply. Tensor cores
truncate a running sum of fp8 to about 14 bits, so each step of K starts a fresh sum and adds
it into float32 registers. While one warpgroup adds, another has the tensor cores. A step
in which a folded operand has `kept_blocks` takes a slower path.

TMA reads zeros past an edge and drops writes there, so any size works. `walks` says which tiles
there are, which is all that sets a ragged dot apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic import warpgroups
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.schedulers import GroupScheduler, Scheduler
from mxfp._mosaic.sizes import COLUMNS, SLAB, STEP
from mxfp._mosaic.warpgroups import load_vector, over_slab
from mxfp._mosaic.wgmma import PingPongBarrier, tensor_core_product
from mxfp.backends.hopper import kept_blocks
from mxfp.backends.hopper.epilogues import Finish
from mxfp.backends.hopper.gemm_block import LIFT, Block, Config, copy_tile
from mxfp.backends.hopper.walks import Shape, Tile


def _slab_scales(
    block: Block, slot: jax.Array, rows: Any, stepwise: bool = True, lift: float = 1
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
    block: Block,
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
    block: Block, slot: jax.Array, slabs: list[Any], flags: Any, totals: Any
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
    block: Block,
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


def _apply_row_scales(block: Block, slot: jax.Array, rows: Any, total: jax.Array) -> jax.Array:
    lowered = total * block.lowering if block.sums_in_tensor_cores else total
    return lowered * _slab_scales(block, slot, rows, False, 1 if block.block_scaled else LIFT)


def _store(total: jax.Array, buffers: Ref, out: Ref, tile: Tile, row: jax.Array) -> None:
    def whole() -> None:
        warpgroups.store_slab(total, buffers, out, (tile.matrix, pl.ds(row, SLAB)), tile.column)

    if (group := tile.group) is None:
        return whole()
    pl.when(is_whole := group.covers(row, SLAB))(whole)

    @pl.when(~is_whole & (row < group.end))  # TMA would overwrite the rows of another group.
    def _() -> None:
        warpgroups.store_some_rows(total, buffers, out.at[0], (row, tile.column), group[1:])


def _multiply_tile(
    block: Block, ping_pong: PingPongBarrier | None, tile: Tile, turn: jax.Array
) -> None:
    count, warpgroup = block.config.tiling.slabs, lax.axis_index("warpgroup")
    slabs = [pl.ds((warpgroup * count + i) * SLAB, SLAB) for i in range(count)]
    buffers = block.buffers.at[warpgroup]

    def finish(rows: Any) -> Finish:
        assert block.epilogue is not None
        corner = tile.matrix, tile.row + rows.start, tile.column
        arrays = block.outputs, buffers, block.fetched.at[warpgroup]
        size = block.shape.m, block.memory[1].values.shape[1]
        return Finish(block.epilogue, *arrays, corner, size, tile.reads(0)[1], tile.group)

    def add_step(flags: list[jax.Array], step: jax.Array, totals: Any) -> list[jax.Array]:
        if block.epilogue:  # By the second step, the last tile has left the buffers.
            pl.when(step == min(1, ceil_div(block.shape.k, STEP) - 1))(finish(slabs[0]).start)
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
        pl.when(rows is not slabs[0] or tile.steps == 0)(finish(rows).start)
        finish(rows).run(total)
    if slot is not None:
        block.ring.release(slot)


def _sit_out(block: Block, ping_pong: PingPongBarrier, tile: Tile, turn: jax.Array) -> None:
    """A warpgroup whose slab lies past its group's end leaves its turns to the others."""

    def step(flags: list[jax.Array], index: jax.Array, _: None) -> None:
        slot = block.ring.wait_full(turn + index)
        if flags:
            await_shifts = functools.partial(plgpu.barrier_wait, block.landed.at[slot])
            lax.cond(sum(flags) > 0, await_shifts, ping_pong.sit_out)
        else:
            ping_pong.sit_out()
        block.ring.release(slot)

    kept_blocks.over_steps(tile.steps, block.folds_of(tile), step, None)
    if block.has_row_scales:
        block.ring.release(block.ring.wait_full(turn + tile.steps))


def _take_part(
    block: Block, ping_pong: PingPongBarrier | None, tile: Tile, turn: jax.Array
) -> None:
    work = functools.partial(_multiply_tile, block, ping_pong, tile, turn)
    if tile.group is None or ping_pong is None:
        return work()
    has_rows = tile.row + lax.axis_index("warpgroup") * SLAB < tile.group.end
    lax.cond(has_rows, work, functools.partial(_sit_out, block, ping_pong, tile, turn))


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
    block = Block(config, shape, scale_steps, scheduler, outputs, *inputs, **shared)
    count = config.tiling.warpgroups

    def copy() -> None:
        block.for_each_tile(functools.partial(copy_tile, block))

    def multiply() -> None:
        # Two warpgroups fall into alternation by themselves. Three do not.
        ping_pong = PingPongBarrier.start(lax.axis_index("warpgroup"), count) if count > 2 else None
        block.for_each_tile(functools.partial(_take_part, block, ping_pong))

    warpgroups.specialize(count, [block.ring], copy, multiply)
