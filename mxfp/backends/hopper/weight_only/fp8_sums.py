"""Sums a tile of fp8 tokens times a stored weight, on the fp8 tensor cores.

Those truncate a running sum, so each panel starts a fresh one, which is added in float32. A step
in which the tokens keep a block, or the weight has one that does not fold, goes block by block.
A weight with float32 block scales has a sum for each of its runs.

The warpgroup votes on that at each step. A row's scales fold if they lie from 2^6 below its first
to 2^5 above, and going block by block is five times slower.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, fragments, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._mosaic.sizes import DEPTH, STEP
from mxfp._mosaic.wgmma import await_product, tensor_core_product
from mxfp._numerics.formats import E4M3
from mxfp.backends.hopper import kept_blocks
from mxfp.backends.hopper.gemm_block import LIFT
from mxfp.backends.hopper.weight_only import fp8_panels
from mxfp.backends.hopper.weight_only.fp8_panels import Fold
from mxfp.backends.weight_only import panels
from mxfp.backends.weight_only.sums import Runs, load_runs
from mxfp.backends.weight_only.support import WeightLayout
from mxfp.backends.weight_only.tiles import Arrays, Config, Place, store


class Stage(NamedTuple):
    """A step in shared memory: the panels of the tokens, and the slab's square of the weight."""

    x: Ref
    values: Ref
    scales: Ref | None


def _anew(place: Place) -> Place:
    """Or the addresses of all the thread's tokens would be computed before the loop, and spill."""
    return place._replace(
        token=registers.exchange(registers.full((), 0, jnp.int32) + place.token, 0)
    )


def _own_tokens(config: Config, place: Place) -> jax.Array:
    """Those of the thread's sums, [tiles, 2]. Past the tile's end, any token will do."""
    first = place.token + registers.place()[2] * 2
    tokens = stack([first + i // 2 * 8 + i % 2 for i in range(config.tiling.tokens // 4)])
    return regroup(lambda x: x.reshape(-1, 2), jnp.minimum(tokens, place.end - 1))


def _load_shifts(shifts: Ref, tokens: jax.Array, panel: jax.Array) -> jax.Array:
    """For each of `tokens`, a word with the shifts of the panel's blocks."""
    rows = registers.full(tokens.shape[:-1], 0, jnp.int32) + jnp.minimum(panel, shifts.shape[0] - 1)
    return regroup(lambda x: x[..., 0], accesses.load(shifts, tokens * 4, 4, jnp.int32, rows))


def _watched_shifts(config: Config, memory: Arrays, place: Place, index: Any) -> list[jax.Array]:
    """The thread's share of all the tokens' shifts in a step."""
    if memory.shifts is None:
        return []
    count, firsts = config.layout.step // STEP, range(0, config.tiling.tokens, THREADS)
    last = jnp.minimum(place.end, place.token + config.tiling.tokens) - 1
    tokens = jnp.minimum(stack([registers.index() + i + place.token for i in firsts]), last)
    first = (place.step + index) * count
    return [_load_shifts(memory.shifts, tokens, first + i) for i in range(count)]


def _as_operand(layout: WeightLayout, words: jax.Array) -> jax.Array:
    return fragments.as_matrix(words, E4M3 if layout.blocks else layout.element.storage)


def _unit(layout: WeightLayout) -> float:
    """Of the sums, for a weight whose scales are applied last."""
    return 1 if layout.blocks else LIFT**-2


def _add_panels(
    layout: WeightLayout, stage: Stage, row: jax.Array, fold: Fold | None, total: jax.Array
) -> jax.Array:
    factors = _unit(layout) if fold is None else spread(fold.factors, total)
    count, words = layout.step // STEP, fp8_panels.decode(layout, stage.values, row, 0, fold)
    for i in range(count):
        operands, pending = (_as_operand(layout, words), stage.x.at[i]), i < count - 1
        product = tensor_core_product(*operands, after_adds=i > 0, pending=pending)
        if pending:  # The next panel is decoded while this one is multiplied.
            words = fp8_panels.decode(layout, stage.values, row, i + 1, fold)
            registers.pin()
            product = await_product(product)
        total += fragments.from_matrix(product) * factors
    return total


def _add_runs(
    layout: WeightLayout, stage: Stage, row: jax.Array, runs: Runs, total: jax.Array
) -> jax.Array:
    count, words = STEP // layout.run, fp8_panels.decode(layout, stage.values, row, 0, None)
    for i in range(count):
        operands = _as_operand(layout, panels.share(words, count, i)), stage.x.at[0]
        product = tensor_core_product(*operands, depth=layout.run, first=jnp.int32(i * layout.run))
        total = runs.add(i, fragments.from_matrix(product), total)
    return total


def _add_blocks(
    config: Config, memory: Arrays, place: Place, stage: Stage, step: jax.Array, total: jax.Array
) -> jax.Array:
    layout, row = config.layout, panels.own_row(place.slab)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        scales = fp8_panels.read_scales(layout, stage.scales, row, step) if layout.blocks else None
        words, own = fp8_panels.decode_block(layout, stage.values, row & (STEP - 1), block, scales)
        operands = _as_operand(layout, words), stage.x.at[block >> 2]
        product = tensor_core_product(*operands, depth=DEPTH, first=(block & 3) * DEPTH)
        factors = _unit(layout) if own is None else spread(own, total)
        product = fragments.from_matrix(product)
        if memory.shifts is not None:
            panel = step * (layout.step // STEP) + (block >> 2)
            words = _load_shifts(memory.shifts, _own_tokens(config, _anew(place)), panel)
            product *= spread(kept_blocks.factors_of(words, block & 3), total, 1)
        return total + product * factors

    return lax.fori_loop(0, layout.step // DEPTH, add_block, total)


def _apply_row_scales(config: Config, memory: Arrays, place: Place, total: jax.Array) -> jax.Array:
    by_token = accesses.take(memory.token_scales, _own_tokens(config, place))
    if memory.row_scales is None:
        return total * spread(by_token, total, axis=1)
    rows = jnp.minimum(place.own_rows(), memory.row_scales.shape[0] - 1)
    by_row = accesses.take(memory.row_scales, rows)
    return total * (spread(by_token * LIFT, total, axis=1) * spread(by_row * LIFT, total))


def multiply(
    config: Config,
    memory: Arrays,
    out: Ref,
    place: Place,
    await_stage: Callable[[jax.Array], Stage],
    release: Callable[[jax.Array], None],
) -> None:
    """Computes and stores a slab. The two functions take the index of a step."""
    layout, row = config.layout, panels.own_row(place.slab)
    blocks = ceil_div(memory.x.shape[1], DEPTH)
    has_tail = blocks < config.steps * config.tiling.splits * layout.blocks

    def load(index: jax.Array | int) -> tuple[list[jax.Array], Runs]:
        shifts = _watched_shifts(config, memory, place, index)
        return shifts, load_runs(layout, memory, place, index)

    def add_step(index: jax.Array, state: Any) -> Any:
        ((marks, runs), total), step, fold = state, place.step + index, None
        following = load(index + 1)
        if jax.tree.leaves(following):  # They come straight from global memory, so a step ahead.
            registers.pin()
        stage = await_stage(index)
        if layout.blocks:
            scales = fp8_panels.read_scales(layout, stage.scales, row, step)
            fold = Fold.of(scales, blocks - step * layout.blocks if has_tail else None)
            marks = [*marks, fold.misfits]
        by_panels = functools.partial(_add_panels, layout, stage, row & (STEP - 1), fold)
        if layout.scales_sums:
            total = _add_runs(layout, stage, row & (STEP - 1), runs, total)
        elif marks:
            by_blocks = functools.partial(_add_blocks, config, memory, place, stage, step)
            joined = regroup(lambda *xs: np.concatenate([x.ravel() for x in xs]), *marks)
            total = lax.cond(registers.any_thread(joined), by_blocks, by_panels, total)
        else:
            total = by_panels(total)
        release(index)
        return following, total

    total = lax.fori_loop(0, config.steps, add_step, (load(0), config.zeros()))[1]
    last = _anew(place)
    store(layout, _apply_row_scales(config, memory, last, total), None, out, last)
