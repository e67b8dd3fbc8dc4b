"""Hopper's weight-only kernel. One warpgroup copies by TMA, and each other one takes a slab."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mxfp._arrays import ceil_div
from mxfp._mosaic import fragments, warpgroups
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import STEP
from mxfp._mosaic.wgmma import await_product, tensor_core_product
from mxfp.backends.hopper.tiling import MAX_TOKENS
from mxfp.backends.hopper.weight_only import fp8_sums
from mxfp.backends.hopper.weight_only.fp8_sums import Stage
from mxfp.backends.weight_only import panels, sums, tiles
from mxfp.backends.weight_only.sums import Runs
from mxfp.backends.weight_only.support import PANEL
from mxfp.backends.weight_only.tiles import Arrays, Place

_SCALE_BYTES = 16  # The narrowest strip that TMA reads.


@dataclasses.dataclass(frozen=True)
class Config(tiles.Config):
    by_warps: bool  # Each warp multiplies alone, and so never waits for a product.
    one_tile_a_block: bool
    token_type: np.dtype

    @property
    def panel(self) -> int:
        return STEP // self.token_type.itemsize

    @property
    def panels(self) -> int:
        return self.layout.step // self.panel

    @property
    def steps_a_strip(self) -> int:
        """An [N, K] weight's scales come several steps at once: each row costs a request."""
        if self.layout.transposed or not self.layout.blocks:
            return 1
        widest = _SCALE_BYTES * (1 if self.tiling.tokens >= MAX_TOKENS else 2)
        return math.gcd(self.steps, widest // self.layout.blocks)

    @property
    def steps_a_burst(self) -> int:
        """Memory is quicker to give 256 bytes of each long row than a step's 128 bytes twice."""
        is_streaming = self.by_warps and self.tiling.slabs == 4 and self.steps >= 32
        has_bytes_in_rows = self.layout.element.bits == 8 and not self.layout.transposed
        return math.gcd(self.steps, 2) if is_streaming and has_bytes_in_rows else 1

    @property
    def strip(self) -> int:
        return max(_SCALE_BYTES, self.steps_a_strip * self.layout.blocks)


class Stages(NamedTuple):
    """Buffers in shared memory, and their ring."""

    x: Ref
    values: Ref
    scales: Ref
    ring: Ring

    def scales_at(self, config: Config, turn: jax.Array) -> Ref:
        return self.scales.at[lax.rem(lax.div(turn, config.steps_a_strip), self.scales.shape[0])]


def _copy(config: Config, stages: Stages, memory: Arrays, _: Ref, place: Place) -> None:
    layout, tiling, ring = config.layout, config.tiling, stages.ring
    tokens, rows = pl.ds(place.token, tiling.tokens), pl.ds(place.row, tiling.rows)

    def copy_step(index: jax.Array) -> None:
        slot, step = ring.slot(place.turn + index), place.step + index

        @pl.when(index & (config.steps_a_burst - 1) == 0)
        def _() -> None:
            for i in range(config.steps_a_burst):
                ring.wait_empty(place.turn + index + i)

        for i in range(tiling.rows // STEP):
            window = pl.ds(place.row + i * STEP, STEP), pl.ds(step * layout.step_bytes, STEP)
            window = window[::-1] if layout.transposed else window
            ring.fill(slot, memory.values.at[window], stages.values.at[slot, i])
        for i in range(config.panels):
            columns = pl.ds(step * layout.step + i * config.panel, config.panel)
            ring.fill(slot, memory.x.at[tokens, columns], stages.x.at[slot, i])
        if not layout.blocks:
            return
        # A last split may run past K. It reads zeros, and any scales will do.
        block = jnp.minimum(step, ceil_div(memory.x.shape[1], layout.step) - 1) * layout.blocks
        strip = rows, pl.ds(block & -config.strip, config.strip)
        window = (pl.ds(block, layout.blocks), rows) if layout.transposed else strip
        is_first = index & (config.steps_a_strip - 1) == 0
        scales = stages.scales_at(config, place.turn + index)
        pl.when(is_first)(lambda: ring.fill(slot, memory.scales.at[window], scales))
        pl.when(~is_first)(lambda: ring.skip(slot))

    pl.loop(0, config.steps)(copy_step)


def _await_stage(config: Config, stages: Stages, place: Place, index: jax.Array) -> Stage:
    slot = stages.ring.wait_full(place.turn + index)
    scales = stages.scales_at(config, place.turn + index) if config.layout.blocks else None
    return Stage(stages.x.at[slot], stages.values.at[slot, place.slab >> 1], scales)


def _release(stages: Stages, place: Place, index: jax.Array | int) -> None:
    stages.ring.release(stages.ring.slot(place.turn + index))


def _await_step(
    config: Config, stages: Stages, place: Place, index: jax.Array, runs: Runs
) -> tuple[Iterator[jax.Array], Ref]:
    """The panels of the warpgroup's slab, and those of the tokens."""
    x, values, scales = _await_stage(config, stages, place, index)
    row, step = panels.own_row(place.slab), place.step + index
    return panels.decode(config.layout, values, scales, runs.zero_points, row, step), x


def _add_by_runs(
    config: Config, decoded: Iterator[jax.Array], x: Ref, runs: Runs, total: jax.Array
) -> jax.Array:
    product, length = None, config.layout.run // PANEL
    for i, panel in enumerate(decoded):
        product = tensor_core_product(fragments.as_matrix(panel), x.at[i], product)
        if (i + 1) % length == 0:
            total, product = runs.add(i // length, fragments.from_matrix(product), total), None
    return total


def _sum_step_by_step(config: Config, stages: Stages, memory: Arrays, place: Place) -> jax.Array:
    def add_step(index: jax.Array, runs: list[Runs], totals: list[jax.Array]) -> list[jax.Array]:
        decoded, x = _await_step(config, stages, place, index, *runs)
        if config.by_warps:
            totals = sums.add_by_warps(config, [decoded], x, runs, totals)
        else:
            totals = [_add_by_runs(config, decoded, x, runs[0], totals[0])]
        _release(stages, place, index)
        return totals

    return sums.over_steps(config, memory, [place], add_step)[0]


def _sum_in_accumulator(config: Config, stages: Stages, place: Place) -> jax.Array:
    # Two warpgroups have the registers to decode a panel while the last is still multiplied.
    # In a loop over tiles, ptxas serializes e2m1's products if they are pending across steps.
    layout, within_steps = config.layout, config.tiling.slabs == 2
    across_steps = within_steps and (layout.element.bits == 8 or config.one_tile_a_block)
    release = functools.partial(_release, stages, place)

    def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
        decoded, x = _await_step(config, stages, place, index, Runs())
        for i, panel in enumerate(decoded):
            pending = within_steps if i < layout.panels - 1 else across_steps
            total = tensor_core_product(fragments.as_matrix(panel), x.at[i], total, pending=pending)
            if across_steps and i == 0:
                pl.when(index > 0)(lambda: release(index - 1))
        if not across_steps:
            release(index)
        return total

    total = lax.fori_loop(0, config.steps, add_step, warpgroups.zeros(config.tiling.tokens))
    if across_steps:
        total = await_product(total)
        release(config.steps - 1)
    return fragments.from_matrix(total)


def kernel(config: Config, *arguments: Any, stages: Stages) -> None:
    def for_each_tile(*bodies: Any) -> None:
        # Asking for the warpgroup in each step would repeat all that follows from it.
        tiles.Walk(config, *arguments).for_each_tile(lax.axis_index("warpgroup"), *bodies)

    def multiply(memory: Arrays, out: Ref, place: Place) -> None:
        if memory.token_scales is not None:
            await_stage = functools.partial(_await_stage, config, stages, place)
            release = functools.partial(_release, stages, place)
            return fp8_sums.multiply(config, memory, out, place, await_stage, release)
        if config.by_warps or config.layout.scales_sums:
            total = _sum_step_by_step(config, stages, memory, place)
        else:
            total = _sum_in_accumulator(config, stages, place)
        tiles.store(config.layout, total, memory.row_scales, out, place)

    def clear(out: Ref, place: Place) -> None:
        tiles.store(config.layout, config.zeros(), None, out, place)

    warpgroups.specialize(
        config.tiling.slabs,
        [stages.ring],
        lambda: for_each_tile(functools.partial(_copy, config, stages)),
        lambda: for_each_tile(multiply, clear),
    )
