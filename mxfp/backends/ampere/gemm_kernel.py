"""The weight-only kernel. A block is one warpgroup, which copies a few steps ahead of its sums."""

import functools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from mxfp._mosaic import copies, registers
from mxfp._mosaic.launch import Ref
from mxfp.backends.weight_only import panels, sums, tiles
from mxfp.backends.weight_only.sums import Runs
from mxfp.backends.weight_only.support import PANEL, WeightLayout
from mxfp.backends.weight_only.tiles import Arrays, Config, Place


class Stages(NamedTuple):
    """Buffers in shared memory, or those of one step."""

    x: Ref
    values: Ref
    scales: Ref

    def of_step(self, index: jax.Array) -> "Stages":
        slot = lax.rem(index, self.x.shape[0])
        return jax.tree.map(lambda ref: ref.at[slot], self)


def _copy(layout: WeightLayout, memory: Arrays, stage: Stages, place: Place, step: Any) -> None:
    def corner(bytes_a_step: int) -> Any:
        return (place.row, step * bytes_a_step)[:: -1 if layout.transposed else 1]

    copies.start(memory.values, corner(layout.step_bytes), stage.values, swizzled=True)
    if layout.blocks:
        copies.start(memory.scales, corner(layout.blocks), stage.scales)
    for i in range(layout.panels):
        first = place.token, step * layout.step + i * PANEL
        copies.start(memory.x, first, stage.x.at[i], swizzled=True)


def _slabs(config: Config, place: Place) -> list[Place]:
    return [place._replace(slab=i) for i in range(config.tiling.slabs)]


def _multiply(config: Config, stages: Stages, memory: Arrays, out: Ref, place: Place) -> None:
    layout, slabs, ahead = config.layout, _slabs(config, place), stages.x.shape[0] - 1

    def copy(index: jax.Array) -> None:
        stage, step = stages.of_step(index), place.step + index
        pl.when(index < config.steps)(lambda: _copy(layout, memory, stage, place, step))
        copies.commit()

    def add_step(index: jax.Array, runs: list[Runs], totals: list[jax.Array]) -> list[jax.Array]:
        copies.wait(pending=ahead - 1)  # All warps have also left the stage that is filled next.
        copy(index + ahead)
        (x, values, scales), step = stages.of_step(index), place.step + index
        decoded = [
            panels.decode(layout, values, scales, own.zero_points, panels.own_row(i), step)
            for i, own in enumerate(runs)
        ]
        return sums.add_by_warps(config, decoded, x, runs, totals)

    registers.synchronize()  # Other warps may still read the last tile's stages.
    pl.loop(0, ahead)(copy)
    for slab, total in zip(slabs, sums.over_steps(config, memory, slabs, add_step), strict=True):
        tiles.store(layout, total, memory.row_scales, out, slab)


def kernel(config: Config, *arguments: Any, stages: Stages) -> None:
    def clear(out: Ref, place: Place) -> None:
        for slab in _slabs(config, place):
            tiles.store(config.layout, config.zeros(), None, out, slab)

    multiply = functools.partial(_multiply, config, stages)
    tiles.Walk(config, *arguments).for_each_tile(0, multiply, clear)
