"""The fp8 GEMM, with scales per row or per 128 values of K.

A persistent block has one warpgroup that copies and several that multiply. Tensor cores
truncate their running sum to about 14 bits, so each step of K starts a fresh sum and adds
it into float32 registers. While one warpgroup adds, another has the tensor cores.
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

from mxfp import _compat
from mxfp._arrays import ceil_div, crop, pad_to_multiple, round_up
from mxfp.backends.hopper.intrinsics import SWIZZLE, tensor_core_product
from mxfp.backends.hopper.launch import Ref, launch

STEP = 128  # Values of K in a stage: one swizzled row of shared memory.
_SLAB = 64  # Rows of one wgmma.
_SHARED_BYTES = 227 * 1024


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's share of the result: `warpgroups` x `slabs` x 64 rows, by `columns`."""

    warpgroups: int
    slabs: int
    columns: int
    pair: str | None = None  # Two blocks side by side along "m" or "n" share the other's loads.
    snake: int = 8
    steps_per_sum: int = 1
    out_bytes: int = 128
    out_slots: int = 1
    max_stages: int = 8
    regs: int = 232
    fence: int = 1
    order: int = 0

    @property
    def rows(self) -> int:
        return self.warpgroups * self.slabs * _SLAB


class _Side(NamedTuple):
    """One operand's references."""

    values: Ref  # [B, rows, K]
    scales: Ref  # [B, steps or 1, rows]
    staged: Ref  # [stages, rows of a tile, STEP], as the copy engine writes it
    staged_scales: Ref  # [stages, rows of a tile]


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Barriers over a ring of stages. `turn` counts the stages that have gone round."""

    full: Ref
    empty: Ref
    stages: int

    def wait_empty(self, turn: jax.Array) -> jax.Array:
        slot = lax.rem(turn, jnp.uint32(self.stages))
        plgpu.barrier_wait(self.empty.at[slot])
        return slot

    def wait_full(self, turn: jax.Array) -> jax.Array:
        slot = lax.rem(turn, jnp.uint32(self.stages))
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])


def _wgmma_layout(x):
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA)


def _spread(ref: Ref, axis: int, shape: tuple[int, int]) -> jax.Array:
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return _wgmma_layout(lax.broadcast_in_dim(vector, shape, [axis]))


def gemm(lhs, lhs_scales, rhs, rhs_scales, out_dtype, t, multiprocessors=132, uniform_rhs=False, fast=False):
    batch, m, k = lhs.shape
    n = rhs.shape[1]
    steps = ceil_div(k, STEP)
    per_step = lhs_scales.shape[1] > 1
    out_dtype = np.dtype(out_dtype)
    out_cols = t.out_bytes // out_dtype.itemsize
    out_smem_bytes = t.warpgroups * t.out_slots * _SLAB * t.out_bytes
    stage_bytes = (t.rows + t.columns) * STEP + 4 * (t.rows + t.columns)
    stages = min(t.max_stages, (_SHARED_BYTES - out_smem_bytes - 1024) // stage_bytes)
    pm, pn = 1 + (t.pair == "m"), 1 + (t.pair == "n")
    grid = (ceil_div(m, t.rows * pm), ceil_div(n, t.columns * pn))
    tiles = batch * grid[0] * grid[1]
    workers = min(tiles, multiprocessors // (pm * pn))
    turns_per_tile = steps + (not per_step)
    slab_shape = (_SLAB, t.columns)

    def kernel(a_ref, sa_ref, b_ref, sb_ref, out_ref, *, a_smem, b_smem, sa_smem, sb_smem, out_smem, full, empty):
        a = _Side(a_ref, sa_ref, a_smem, sa_smem)
        b = _Side(b_ref, sb_ref, b_smem, sb_smem)
        ring = _Ring(full, empty, stages)
        wg = lax.axis_index("wg")

        def for_each_tile(fn):
            @plgpu.nd_loop((tiles,), collective_axes="worker")
            def _(info):
                (index,) = info.index
                per = grid[0] * grid[1]
                i, j = plgpu.planar_snake(lax.rem(index, per), grid, 1, t.snake)
                if t.pair == "m": i = 2 * i + lax.axis_index("pair")
                if t.pair == "n": j = 2 * j + lax.axis_index("pair")
                fn(lax.div(index, per), i * t.rows, j * t.columns, (info.local_index * turns_per_tile).astype(jnp.uint32))

        @pl.when(wg == t.warpgroups)
        def _():
            if t.warpgroups > 1: plgpu.set_max_registers(504 - 2 * t.regs if t.warpgroups <= 2 else 32, action="decrease")

            @for_each_tile
            def _(bi, row, col, turn):
                sides = ((a, pl.ds(row, t.rows), t.pair == "n"), (b, pl.ds(col, t.columns), t.pair == "m"))

                def copy_scales(step, slot):
                    for side, rows, _ in sides:
                        plgpu.copy_gmem_to_smem(side.scales.at[bi, step, rows], side.staged_scales.at[slot], full.at[slot])

                @pl.loop(0, steps)
                def _(step):
                    slot = ring.wait_empty(turn + step.astype(jnp.uint32))
                    for side, rows, shared in sides:
                        plgpu.copy_gmem_to_smem(side.values.at[bi, rows, pl.ds(step * STEP, STEP)], side.staged.at[slot], full.at[slot], collective_axes="pair" if shared else None)
                    if per_step:
                        copy_scales(step, slot)

                if not per_step:
                    copy_scales(0, ring.wait_empty(turn + steps))

            for slot in range(stages):
                plgpu.barrier_wait(empty.at[slot])

        @pl.when(wg < t.warpgroups)
        def _():
            if t.warpgroups > 1: plgpu.set_max_registers(t.regs if t.warpgroups <= 2 else 160, action="increase")
            for slot in range(stages):
                ring.release(slot)
            if t.order:
                pl.when(wg == t.warpgroups - 1)(plgpu.inline_mgpu()(lambda _: __import__("jax").experimental.mosaic.gpu.utils.inline_ptx("bar.arrive 8, 256;")))
            ids = (wg + 8, jnp.where(wg == t.warpgroups - 1, 8, wg + 9))
            slab_rows = [pl.ds((wg * t.slabs + s) * _SLAB, _SLAB) for s in range(t.slabs)]

            def scale(slot, rows):
                if uniform_rhs:
                    v = plgpu.load(sa_smem.at[slot, rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                    return _wgmma_layout(lax.broadcast_in_dim(v * sb_smem[slot, 0], slab_shape, [0]))
                return _spread(sa_smem.at[slot, rows], 0, slab_shape) * _spread(sb_smem.at[slot], 1, slab_shape)

            def mma(acc, slot, rows):
                plgpu.wgmma(acc, a.staged_tiled.at[slot, rows], b.staged_tiled.at[slot].transpose((1, 0)))

            @for_each_tile
            def _(bi, row, col, turn):
                def add_step(step, totals):
                    first = turn + step.astype(jnp.uint32) * t.steps_per_sum
                    slots = [ring.wait_full(first)]
                    new = []
                    for s, rows in enumerate(slab_rows):
                        if per_step and uniform_rhs:
                            factor = scale(slots[0], rows)
                        part = totals[s] if fast else None
                        for u in range(t.steps_per_sum):
                            if u and s == 0: slots.append(ring.wait_full(first + u))
                            if u and s == t.slabs - 1: ring.release(slots[u - 1])
                            part = tensor_core_product(a_smem.at[slots[u], rows], b_smem.at[slots[u]], part, fence=t.fence and s > 0, order=t.order, wgs=ids if t.order else ())
                        if per_step and not uniform_rhs:
                            factor = scale(slots[0], rows)
                        late = per_step and not uniform_rhs
                        if s == t.slabs - 1 and not late:
                            ring.release(slots[-1])
                        new.append(part if fast else totals[s] + (part * factor if per_step else part))
                        if s == t.slabs - 1 and late:
                            plgpu.commit_smem()
                            ring.release(slots[-1])
                    return new

                zeros = [_wgmma_layout(jnp.zeros(slab_shape, jnp.float32))] * t.slabs
                totals = lax.fori_loop(0, steps // t.steps_per_sum, add_step, zeros)
                if not per_step:
                    slot = ring.wait_full(turn + steps)
                for i, (total, rows) in enumerate(zip(totals, slab_rows)):
                    if not per_step:
                        total = total * scale(slot, rows)
                    total = total.astype(out_dtype)
                    cols = list(range(0, t.columns, out_cols))
                    for g0 in range(0, len(cols), t.out_slots):
                        group = list(enumerate(cols[g0:g0 + t.out_slots]))
                        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                        for j, c in group:
                            out_smem[wg, j] = total[:, c : c + out_cols]
                        plgpu.commit_smem()
                        for j, c in group:
                            plgpu.copy_smem_to_gmem(out_smem.at[wg, j], out_ref.at[bi, pl.ds(row + rows.start, _SLAB), pl.ds(col + c, out_cols)])
                if not per_step:
                    ring.release(slot)

            plgpu.wait_smem_to_gmem(0)

    def staged(rows, dtype):
        return plgpu.SMEM((stages, rows, STEP), dtype, transforms=(SWIZZLE,))

    paired = t.pair is not None
    scratch = dict(
        a_smem=staged(t.rows, lhs.dtype), b_smem=staged(t.columns, rhs.dtype),
        sa_smem=plgpu.SMEM((stages, t.rows), jnp.float32), sb_smem=plgpu.SMEM((stages, t.columns), jnp.float32),
        out_smem=plgpu.SMEM((t.warpgroups, t.out_slots, _SLAB, out_cols), out_dtype, transforms=(plgpu.SwizzleTransform(t.out_bytes),)),
        full=plgpu.Barrier(num_arrivals=4 if per_step else 2, num_barriers=stages),
        empty=plgpu.ClusterBarrier(collective_axes=("pair",), num_arrivals=t.warpgroups, num_barriers=stages) if paired else plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=stages),
    )
    out = jax.ShapeDtypeStruct((batch, m, round_up(n, 16 // out_dtype.itemsize)), out_dtype)
    inputs = [pad_to_multiple(lhs, {2: 16}), pad_to_multiple(lhs_scales, {2: 4}), pad_to_multiple(rhs, {2: 16}), pad_to_multiple(rhs_scales, {2: 4})]
    (result,) = launch(kernel, inputs, [out], scratch_types=scratch, grid=(workers,), grid_names=("worker",),
        cluster=(2,) if paired else (), cluster_names=("pair",) if paired else (), num_threads=t.warpgroups + 1, thread_name="wg", kernel_name="mxfp_gemm")
    return crop(result, (batch, m, n))
