"""Which scores the flash kernels keep, and which tiles they can skip or need not mask.

A kernel's block holds a run of slabs of its own tokens, which are queries or keys, and streams
tiles of the other kind. Each slab's tiles are worked out beforehand.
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

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.warpgroups import load_vector, over_slab
from mxfp._pytrees import static
from mxfp.attention.backends.protocol import AttentionProblem

_MOST_SCORES_ON_HOST = 2**28


class _Queries(NamedTuple):
    """int32 [B or 1, K or 1, entries, T], or None if it restricts nothing."""

    high: Any  # One past the last key.
    low: Any
    segment: Any
    blocks: Any


class _Keys(NamedTuple):
    position: Any
    segment: Any


class Steps(NamedTuple):
    """A slab sees the tiles of steps `first` to `end`, and all of those in `whole` to `partial`."""

    first: Any
    whole: Any
    partial: Any
    end: Any


def _of_head(ref: Ref, batch: jax.Array, head: jax.Array) -> Ref:
    return ref.at[batch if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Arrays, or their Refs, that start with an axis for the batch and one for the key heads.

    Attributes:
      own, streamed: what the mask needs to know of the queries and of the keys.
      steps: for each slab. They may be empty, or out of order, if it sees nothing.
      tiles: [runs, steps], the tile of each step, if that is not the step's own number.
    """

    own: Any
    streamed: Any
    steps: Steps
    tiles: Any
    slabs: int = static()  # In a run.
    tile: int = static()
    block_size: int = static()

    def of_head(self, batch: jax.Array, head: jax.Array) -> "Mask":
        return jax.tree.map(lambda ref: _of_head(ref, batch, head), self)

    def run_steps(self, run: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first step of a run, and one past its last. There is at least one."""
        first, end = self.steps.first[run * self.slabs], self.steps.end[run * self.slabs]
        for slab in (run * self.slabs + i for i in range(1, self.slabs)):
            first = jnp.minimum(first, self.steps.first[slab])
            end = jnp.maximum(end, self.steps.end[slab])
        end = jnp.maximum(end, 1)
        return jnp.minimum(first, end - 1), end

    def slab_steps(self, slab: jax.Array, run_end: jax.Array) -> Steps:
        """At least one step, within those of the slab's run."""
        first, whole, partial, end = (ref[slab] for ref in self.steps)
        first = jnp.minimum(first, run_end - 1)
        return Steps(first, whole, partial, jnp.maximum(end, first + 1))

    def tile_at(self, run: jax.Array, step: jax.Array) -> jax.Array:
        return step if self.tiles is None else self.tiles[run, step]

    def stages(self, count: int) -> Any:
        """The scratch type of `count` tiles of what is `streamed`."""
        return jax.tree.map(
            lambda x: plgpu.SMEM((count, x.shape[2], self.tile), jnp.int32), self.streamed
        )

    def fill(self, fill: Callable[[Ref, Ref], None], tile: jax.Array, stage: Any) -> None:
        tokens = pl.ds(tile * self.tile, self.tile)
        jax.tree.map(lambda ref, buffer: fill(ref.at[:, tokens], buffer), self.streamed, stage)

    def sees(self, slab: jax.Array, stage: Any) -> jax.Array:
        """Booleans [64, tile], for a slab's own tokens and a stage's."""
        own = jax.tree.map(lambda ref: ref.at[:, pl.ds(slab * SLAB, SLAB)], self.own)
        axis = 0 if isinstance(own, _Queries) else 1
        queries, keys = (stage, own) if axis else (own, stage)

        def each(ref: Ref, axis: int) -> jax.Array:
            return over_slab(load_vector(ref.at[0], axis), axis, self.tile)

        position, high = each(keys.position, 1 - axis), load_vector(queries.high.at[0], axis)
        if queries.blocks is not None:
            block, count = lax.div(keys.position[0, 0], self.block_size), queries.blocks.shape[0]
            matches = (load_vector(queries.blocks.at[i], axis) == block for i in range(count))
            high = jnp.where(functools.reduce(jnp.logical_or, matches), high, 0)
        seen = position < over_slab(high, axis, self.tile)
        if queries.low is not None:
            seen &= position >= each(queries.low, axis)
        if queries.segment is not None:
            seen &= each(queries.segment, axis) == each(keys.segment, 1 - axis)
        return seen


def _tokens(problem: AttentionProblem, queries: int, keys: int) -> tuple[_Queries, _Keys]:
    """Padded to these counts. The rest of the last query's slab repeats it, and so stays whole."""
    visibility, length = problem.visibility, problem.q.length
    # A short job would notice the launches, so NumPy works out bounds that depend on no array.
    bounding = dataclasses.replace(visibility, segments=None)
    is_constant = not jax.tree.leaves(bounding) and queries * keys <= _MOST_SCORES_ON_HOST
    xp: Any = np if is_constant else jnp

    def padded(x: jax.Array, count: int) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, count - x.shape[3])], "edge").astype(jnp.int32)

    rows = xp.arange(queries, dtype=np.int32)
    low, high = visibility.bounds(xp.minimum(rows, length - 1), problem.key_count)
    high = xp.where(rows[None] < round_up(length, SLAB), high, 0)
    low, high = (x[:, None, None].astype(np.int32) for x in (low, high))
    own = others = blocks = None
    if visibility.segments is not None:
        own, others = (
            padded(ids[:, None, None], count)
            for ids, count in zip(visibility.segments, (queries, keys), strict=True)
        )
    if visibility.blocks is not None:
        blocks = padded(visibility.blocks.transpose(0, 2, 3, 1), queries)
    position = xp.arange(keys, dtype=np.int32).reshape(1, 1, 1, -1)
    return _Queries(high, low, own, blocks), _Keys(position, others)


def _coverage(
    queries: _Queries, keys: _Keys, rows: int, columns: int, block_size: int
) -> tuple[jax.Array, jax.Array]:
    """Whether a tile of `rows` queries may see some of one of keys, and surely sees all."""

    def extremes(x: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        tiles = x.reshape(*x.shape[:2], -1, size)
        return tiles.min(axis=3, keepdims=True), tiles.max(axis=3, keepdims=True)

    starts = keys.position[..., ::columns]
    low, high = extremes(queries.low, rows), extremes(queries.high, rows)
    some = (low[0] < starts + columns) & (starts < high[1])
    every = (low[1] <= starts) & (starts + columns <= high[0])
    if queries.segment is not None:
        least, most = extremes(queries.segment, rows)
        first, last = (x.mT for x in extremes(keys.segment, columns))
        some = (least <= last) & (first <= most) & some
        every = (least == last) & (first == most) & every
    if queries.blocks is not None:
        ids = queries.blocks.reshape(*queries.blocks.shape[:3], -1, rows, 1)
        some &= (ids == starts[None, None] // block_size).any(axis=(2, 4))
        every &= False
    return some, every & some


def _steps(some: jax.Array, every: jax.Array) -> Steps:
    count, xp = some.shape[3], some.__array_namespace__()
    step = xp.arange(count, dtype=np.int32).reshape(1, 1, 1, -1)

    def extent(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
        return xp.where(flags, step, count).min(axis=3), xp.where(flags, step + 1, 0).max(axis=3)

    (first, end), (whole, partial) = extent(some), extent(every)
    has_no_gap = every.sum(axis=3, dtype=jnp.int32) == partial - whole
    return Steps(first, whole, xp.where(has_no_gap, partial, 0), end)


def make_mask(problem: AttentionProblem, slabs: int, tile: int, owns_queries: bool = True) -> Mask:
    """For runs of so many `slabs`, and tiles of `tile` tokens."""
    run, block_size = slabs * SLAB, problem.visibility.block_size
    counts = problem.q.length, problem.key_count
    queries, keys = _tokens(
        problem, *map(round_up, counts, (run, tile) if owns_queries else (tile, run))
    )
    rows, columns = (SLAB, tile) if owns_queries else (tile, SLAB)
    some, every = (
        x if owns_queries else x.mT for x in _coverage(queries, keys, rows, columns, block_size)
    )
    tiles = None
    if queries.blocks is not None:  # The chosen blocks are scattered, so those move to the front.
        runs = some.reshape(*some.shape[:2], ceil_div(some.shape[2], slabs), slabs, -1).any(axis=3)
        tiles = jnp.argsort(~runs, axis=3).astype(jnp.int32)
        some = jnp.take_along_axis(some, tiles.repeat(slabs, axis=2), axis=3)
    if problem.visibility.left is None and problem.visibility.ranges is None:
        queries = queries._replace(low=None)
    own, streamed = (queries, keys) if owns_queries else (keys, queries)
    return Mask(own, streamed, _steps(some, every), tiles, slabs, tile, block_size)
