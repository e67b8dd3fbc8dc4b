"""Sums a tile's steps. Each run with a float32 scale has a sum of its own, which meets it after."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._mosaic import accesses, fragments, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._numerics.formats import block_length
from mxfp.backends.weight_only import panels
from mxfp.backends.weight_only.support import PANEL, WeightLayout
from mxfp.backends.weight_only.tiles import Arrays, Config, Place


class Runs(NamedTuple):
    """Registers [2 rows, runs] for one step of a slab, each None in a format without them."""

    scales: Any = None
    zero_points: Any = None

    def add(self, run: int, product: jax.Array, total: jax.Array) -> jax.Array:
        return total + product * spread(regroup(lambda x: x[:, run], self.scales), total)


def load_runs(layout: WeightLayout, memory: Arrays, place: Place, index: Any) -> Runs:
    """Past an edge the products are zero or unused, and any scale will do."""
    if not layout.scales_sums:
        return Runs()
    block, count, rows = block_length(layout.format), layout.step // layout.run, place.own_rows()
    first = lax.div((place.step + index) * count, block // layout.run) if block else 0
    rows = lax.div(rows, block) if block and isinstance(layout.format.block, tuple) else rows
    blocks = stack([registers.full((), i, jnp.int32) + first for i in range(count)])
    like = registers.full((2, count), 0)

    def load(ref: Ref) -> jax.Array:
        sizes = ref.shape[::-1] if layout.transposed else ref.shape
        at = [
            spread(jnp.minimum(x, size - 1), like, axis)
            for axis, (x, size) in enumerate(zip((rows, blocks), sizes, strict=True))
        ]
        return accesses.take(ref, *(at[::-1] if layout.transposed else at))

    return jax.tree.map(load, Runs(memory.run_scales, memory.zero_points))


def over_steps(
    config: Config,
    memory: Arrays,
    slabs: Sequence[Place],
    add_step: Callable[[jax.Array, list[Runs], list[jax.Array]], list[jax.Array]],
) -> list[jax.Array]:
    """Each slab's total, after `add_step(index, runs, totals)` for every step of the tile."""

    def load(index: jax.Array | int) -> list[Runs]:
        return [load_runs(config.layout, memory, place, index) for place in slabs]

    def body(index: jax.Array, state: Any) -> Any:
        following = load(index + 1)  # They come straight from global memory, so a step ahead.
        if config.layout.scales_sums:
            registers.pin()
        return following, add_step(index, *state)

    return lax.fori_loop(0, config.steps, body, (load(0), [config.zeros() for _ in slabs]))[1]


def add_by_warps(
    config: Config,
    decoded: Sequence[Iterator[jax.Array]],
    x: Ref,
    runs: Sequence[Runs],
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Adds each slab's panels of a step. A warp goes on decoding while its own products run."""
    layout, parts = config.layout, max(1, PANEL // config.layout.run)
    zeros = [config.zeros() for _ in totals] if layout.scales_sums else None
    sums = zeros or totals
    for i, slabs in enumerate(zip(*decoded, strict=True)):
        tokens = panels.load_tokens(x.at[i])
        for part in range(parts):
            b, *weights = (panels.share(words, parts, part) for words in (tokens, *slabs))
            sums = [fragments.mma(a, b, old) for a, old in zip(weights, sums, strict=True)]
            ended, left = divmod(i * PANEL + (part + 1) * PANEL // parts, layout.run)
            if zeros and not left:
                each = zip(runs, sums, totals, strict=True)
                totals, sums = [own.add(ended - 1, *pair) for own, *pair in each], zeros
    return totals if zeros else sums
