"""The split-key decode kernel.

A thread block takes 16 queries that share a key head, and a share of their live tiles of 128
keys. Each warp has 32 keys of a tile and a softmax of its own, and a second kernel merges those.
Threads load the cache straight into registers, and decode it there.

A warp has no room to sum wider values than 128, such as a latent's. There the warps share their
scores, and each sums a quarter of the channels over the whole tile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import iota
from mxfp._mosaic import accesses, bf16x2, fragments, registers
from mxfp._mosaic.indices import Index, div_up, even_share
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._ops.routing.devices import Target
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.ampere import queries
from mxfp.attention.backends.ampere.merge import TAIL, merge
from mxfp.attention.backends.ampere.queries import Set, Sets
from mxfp.attention.backends.ampere.streams import Stream
from mxfp.attention.backends.protocol import AttentionProblem, Solution
from mxfp.backends.ampere.support import SM

_KEYS, _WARPS, _CHANNELS = 128, 4, 128
_BLOCKS_PER_MULTIPROCESSOR = 2  # As many as its registers hold.
_LOWEST = -1e30


class _Tiles(NamedTuple):
    """The only tiles that each run of queries reads: [B, K, runs, ...], or one run's."""

    ids: Any  # Padded with -1.
    count: Any  # [1]


class _Values(NamedTuple):
    """What a thread loads for 32 keys, apart from the keys themselves."""

    keys: jax.Array  # The positions of its eight.
    key_scales: Any
    value_scales: Any
    words: jax.Array
    codes: Any


def _times(x: jax.Array, row_scales: jax.Array | None) -> jax.Array:
    return x if row_scales is None else x * spread(row_scales, x, axis=1)


def _decode_values(v: Stream, values: _Values, live: jax.Array) -> jax.Array:
    """Two tokens in each word. Past `live`, all is finite."""
    keys, words, codes = values.keys, values.words, values.codes
    if v.element is None:
        words = jnp.where(spread(keys, words) < live, words, 0)
    words = bf16x2.interleave(regroup(lambda x: x.reshape(4, 2, -1), words))
    if codes is None:
        return v.decode(words, None, None)
    codes = jnp.where(spread(keys, codes) < live, codes, 0)
    return v.decode(words, regroup(lambda x: x[::2], codes), regroup(lambda x: x[1::2], codes))


def _share(
    bounds: list[tuple[jax.Array, jax.Array]], tiles: _Tiles | None, splits: int, split: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This block's first step, one past its last, and one past the last key that is seen."""
    live = functools.reduce(jnp.maximum, (high for _, high in bounds))
    if tiles is None:
        first = lax.div(functools.reduce(jnp.minimum, (low for low, _ in bounds), live), _KEYS)
        count = div_up(live, _KEYS) - first
    else:
        first, count = jnp.int32(0), tiles.count[0]
    begin, end = even_share(count, splits, split)
    return first + begin, first + end, live


@dataclasses.dataclass(frozen=True)
class _Warp:
    """Its softmax is the top, the total, and the weighted sum of `width` channels of the values."""

    q: Ref
    tiles: _Tiles | None
    k: Stream
    v: Stream
    problem: AttentionProblem
    width: int
    begin: jax.Array
    end: jax.Array
    live: jax.Array
    bounds: tuple[jax.Array, jax.Array]

    def start_of(self, step: jax.Array, warp: jax.Array) -> jax.Array:
        step, tiles = jnp.maximum(jnp.minimum(step, self.end - 1), 0), self.tiles
        return (step if tiles is None else jnp.maximum(tiles.ids[step], 0)) * _KEYS + warp * 32

    def load_values(self, start: jax.Array, first_channel: jax.Array | int = 0) -> _Values:
        (_, g, t), count = registers.place(), self.width // 8
        keys, slot = stack([start + t * 8 + i for i in range(8)]), self.v.slot(start + t * 8)
        scales = self.k.load_row_scales(slot), self.v.load_row_scales(slot)
        slots = stack([slot + i for i in range(8)])
        return _Values(keys, *scales, *self.v.load(slots, first_channel + g * count, count))

    def empty(self) -> Any:
        weighted = registers.full((2, self.width // 8, 2), 0)
        return registers.full([2], _LOWEST), registers.full([2], 0), weighted

    def add(self, softmax: Any, scores: jax.Array, terms: list[jax.Array], values: _Values) -> Any:
        (top, total, weighted), (q_scales, *shifts) = softmax, terms
        logits = _times(regroup(lambda x: x.reshape(2, 8), scores), values.key_scales)
        logits *= spread(q_scales, logits)
        if shifts:
            logits += spread(shifts[0], logits)
        if cap := self.problem.softcap:
            logits = cap * jnp.tanh(logits * (1 / cap))
        low, high = (spread(bound, logits) for bound in self.bounds)
        at = spread(values.keys, logits, axis=1)
        seen = (at >= low) & (at < high)
        logits = jnp.where(seen, logits, -jnp.inf)
        new_top = jnp.maximum(
            top, registers.across_lanes(jnp.maximum, registers.reduce(jnp.maximum, logits))
        )
        weights, decay = jnp.exp(logits - spread(new_top, logits)), jnp.exp(top - new_top)
        total = total * decay + registers.reduce(jnp.add, weights)
        weights = jnp.where(seen, _times(weights, values.value_scales), 0)
        p = bf16x2.pack(regroup(lambda x: x.reshape(2, 4, 2), weights))
        decoded = regroup(np.transpose, _decode_values(self.v, values, self.live))
        return new_top, total, fragments.mma(p, decoded, weighted * spread(decay, weighted))


def _attend_apart(own: _Warp, publish_queries: Callable[[], None]) -> Any:
    """The softmax over the warp's keys of each tile. The first keys load as q is rounded."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    looks_ahead = k.element is not None  # bf16 leaves no registers for that.
    first = k.load_keys(own.start_of(own.begin, warp), channels) if looks_ahead else None
    publish_queries()
    q, terms = queries.read(own.q, channels), queries.read_terms(own.problem, own.q)

    def add_tile(step: jax.Array, state: Any) -> Any:
        """Values load while the keys are multiplied, and the next keys while the values are."""
        (softmax, loaded), start = state, own.start_of(step, warp)
        words, codes = loaded or k.load_keys(start, channels)
        values = own.load_values(start)
        if looks_ahead:
            registers.pin()
        scores = fragments.mma(q, k.decode(words, codes, codes), registers.full((2, 4, 2), 0))
        if looks_ahead:
            loaded = k.load_keys(own.start_of(step + 1, warp), channels)
            registers.pin()
        return own.add(softmax, scores, terms, values), loaded

    return lax.fori_loop(own.begin, own.end, add_tile, (own.empty(), first))[0]


def _attend_together(own: _Warp, shared: Ref) -> Any:
    """The softmax over all the keys, for the warp's quarter of the values."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    terms = queries.read_terms(own.problem, own.q)

    def add_tile(step: jax.Array, softmax: Any) -> Any:
        scores = registers.full((2, 4, 2), 0)
        for run in (channels[i : i + _CHANNELS] for i in channels[::_CHANNELS]):
            words, codes = k.load_keys(own.start_of(step, warp), run)
            q = queries.read(own.q, run)
            scores = fragments.mma(q, k.decode(words, codes, codes), scores)
        accesses.publish(shared, regroup(np.ravel, scores))

        def add_keys_of(other: jax.Array, softmax: Any) -> Any:
            other = registers.full((), 0, jnp.int32) + other
            values = own.load_values(own.start_of(step, other), warp * own.width)
            return own.add(softmax, accesses.published_by(other, shared), terms, values)

        return lax.fori_loop(0, _WARPS, add_keys_of, softmax)

    return lax.fori_loop(own.begin, own.end, add_tile, own.empty())


def _store(
    out: Ref, own: Set, softmaxes: int, top: jax.Array, total: jax.Array, weighted: jax.Array
) -> None:
    """A query's row of `out` has a part for each of the block's `softmaxes`."""
    (warp, _, t), members = registers.place(), queries.own_members()
    width = out.shape[1] // softmaxes
    rows, is_real = own.vector(members), own.is_real(members)
    start = spread(lax.rem(warp, softmaxes) * (4 * width), rows)
    piece = spread(lax.div(warp, softmaxes) * 4 + t, rows)
    tail = regroup(lambda *xs: np.stack(xs, -1), registers.across_lanes(jnp.add, total), top)
    offsets = jnp.where(is_real & (piece == 0), start + 4 * (width - TAIL), -1)
    accesses.store(out, offsets, tail, rows)
    channels = regroup(lambda x: x.mT.reshape(2, -1), weighted)
    offsets = jnp.where(is_real, start + piece * (4 * channels.shape[1]), -1)
    accesses.store(out, offsets, channels, rows)


def _streams(k: Tokens, v: Tokens | None, pages: Any, sequence: jax.Array, head: jax.Array) -> Any:
    stored = (sequence if k.values.shape[0] > 1 else 0), head  # Sequences can share their pages.
    return (Stream(jax.tree.map(lambda ref: ref.at[stored], x), pages) for x in (k, v or k))


def _kernel(
    problem: AttentionProblem,
    tree: Any,
    index: Index,
    *refs: Ref,
    q: Ref,
    scores: Ref | None = None,
) -> None:
    (floats, k, v, visibility, tiles), out = tree.unflatten(refs[:-1]), refs[-1]
    sequence, head, run, number, split = index
    own, softmaxes = Set(Sets.of(problem), head, run, number), _WARPS if scores is None else 1
    visibility = jax.tree.map(lambda x: x[sequence] if x.ndim == 1 else x.at[sequence], visibility)
    x, scale, center = queries.load(own, *jax.tree.map(lambda ref: ref.at[sequence], floats))
    publish_queries = functools.partial(queries.publish, problem, x, scale, center, q)

    k, v = _streams(k, v, visibility.pages, sequence, head)
    tiles = jax.tree.map(lambda ref: ref.at[sequence, head, run], tiles)
    bounds = functools.partial(visibility.bounds_by, lambda x: x, keys=problem.key_count)
    steps = _share(list(map(bounds, own.tokens)), tiles, out.shape[2], split)
    seen, width = bounds(own.token(queries.own_members())), problem.value_dim * softmaxes // _WARPS
    warp = _Warp(q, tiles, k, v, problem, width, *steps, seen)

    if scores is None:
        softmax = _attend_apart(warp, publish_queries)
    else:
        publish_queries()
        softmax = _attend_together(warp, scores)
    _store(out.at[sequence, :, split], own, softmaxes, *softmax)


def _chosen_tiles(problem: AttentionProblem) -> _Tiles | None:
    if (blocks := problem.visibility.blocks) is None:
        return None
    each = problem.visibility.block_size // _KEYS
    ids = lax.collapse(blocks[..., None] * each + iota(each).reshape(1, 1, 1, 1, -1), 3)
    ids = jnp.where((ids >= 0) & (ids * _KEYS < problem.key_count), ids, -1).swapaxes(1, 2)
    return _Tiles(ids, (ids >= 0).sum(axis=3, keepdims=True, dtype=jnp.int32))


def run(problem: AttentionProblem, target: Target) -> Solution:
    sets, tiles = (problem.batch, problem.k.heads, *Sets.of(problem).shape), _chosen_tiles(problem)
    steps = problem.key_count // _KEYS if tiles is None else tiles.ids.shape[3]
    blocks = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    splits, is_wide = max(1, min(blocks // math.prod(sets), steps)), problem.value_dim > _CHANNELS
    rows, width = (problem.batch, problem.q.length * problem.q.heads), problem.value_dim + TAIL
    scratch = {"q": queries.scratch_type(problem)}
    scratch |= {"scores": plgpu.SMEM((16, THREADS), jnp.float32)} if is_wide else {}
    visibility = dataclasses.replace(problem.visibility, blocks=None, invalid_rows=None)
    arrays = queries.as_inputs(problem), problem.k, problem.v, visibility, tiles
    inputs, tree = jax.tree.flatten(arrays)
    (parts,) = launch(
        functools.partial(_kernel, problem, tree),
        inputs,
        [jax.ShapeDtypeStruct((*rows, splits, width * (1 if is_wide else _WARPS)), jnp.float32)],
        approx_math=True,
        grid=(*sets, splits),
        scratch_types=scratch,
        sm=SM,
        kernel_name="mxfp_decode",
    )
    return merge(problem, parts.reshape(*rows, -1, width))
