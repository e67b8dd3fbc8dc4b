"""The split-key decode kernel.

A thread block takes 16 queries that share a key head, and a share of their live tiles of 128
keys. Each warp has 32 keys of a tile and a softmax of its own, and XLA merges those. Threads
load the cache straight into registers, and decode it there.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import pad_to_multiple
from mxfp._mosaic import bf16x2, registers
from mxfp._mosaic.indices import Index, even_share
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._routing.devices import Target
from mxfp.attention.backends.hopper.streams import Stream, in_decoded_order, load_queries
from mxfp.attention.backends.protocol import Problem, Solution
from mxfp.attention.backends.tiled import Softmax

_KEYS, _QUERIES, _WARPS = 128, 16, 4
_BLOCKS_PER_MULTIPROCESSOR = 2  # As many as its registers hold.
_LOWEST = -1e30


class _Queries(NamedTuple):
    """Sets of 16 queries: the arrays are [B, K, sets, ...], or one set's part of those."""

    # int32 [16, H / 2 + 4], so that one launch makes it. A row has the query in bf16, ordered as
    # `bf16x2.decode` orders a key. Then come its first key, one past its last, and its scale.
    rows: Any
    tiles: Any  # The only tiles to read, and then -1; or None.
    count: Any  # [1]: how many of those there are.

    def bound(self, row: int, side: int) -> jax.Array:
        return self.rows[row, self.rows.shape[1] - 4 + side]


def _times(x: jax.Array, row_scales: jax.Array | None) -> jax.Array:
    return x if row_scales is None else x * spread(row_scales, x, axis=1)


def _decode_values(
    v: Stream, words: jax.Array, codes: Any, keys: jax.Array, live: jax.Array
) -> jax.Array:
    """Two tokens in each word. Past `live`, all is finite."""
    if v.element is None:
        words = jnp.where(spread(keys, words) < live, words, 0)
    words = bf16x2.interleave(regroup(lambda x: x.reshape(4, 2, -1), words))
    if codes is None:
        return v.decode(words, None, None)
    codes = jnp.where(spread(keys, codes) < live, codes, 0)
    return v.decode(words, regroup(lambda x: x[::2], codes), regroup(lambda x: x[1::2], codes))


def _share(
    queries: _Queries, rows: int, splits: int, split: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This block's first step, one past its last, and one past the last key that is seen."""
    live = functools.reduce(jnp.maximum, (queries.bound(i, 1) for i in range(rows)))
    if queries.tiles is None:  # Padding has a high of 0, and other empty ranges start at the end.
        lows = (jnp.where(queries.bound(i, 1) > 0, queries.bound(i, 0), live) for i in range(rows))
        first = lax.div(functools.reduce(jnp.minimum, lows), _KEYS)
        count = lax.div(live + _KEYS - 1, _KEYS) - first
    else:
        first, count = jnp.int32(0), queries.count[0]
    begin, end = even_share(count, splits, split)
    return first + begin, first + end, live


def _attend(queries: _Queries, k: Stream, v: Stream, softcap: float | None, share: Any) -> Any:
    """The warp's softmax over this block's `share` of the tiles."""
    (warp, g, t), (begin, end, live) = registers.place(), share
    q, dim = load_queries(queries.rows, k.tokens.dim), k.tokens.dim
    starts = stack([g, g + 8]) * (2 * dim + 16) + 2 * dim
    bounds = registers.load(queries.rows, starts, 8, jnp.int32)
    q_scales = registers.load(queries.rows, starts + 8, 4, jnp.float32)
    looks_ahead = k.element is not None  # bf16 leaves no registers for that.

    def start_of(step: jax.Array) -> jax.Array:
        step = jnp.maximum(jnp.minimum(step, end - 1), 0)
        tile = step if queries.tiles is None else jnp.maximum(queries.tiles[step], 0)
        return tile * _KEYS + warp * 32

    def add_tile(step: jax.Array, state: Any) -> Any:
        """Values load while the keys are multiplied, and the next keys while the values are."""
        (top, total, weighted, loaded), start = state, start_of(step)
        words, codes = loaded or k.load_keys(start)
        keys = stack([start + t * 8 + i for i in range(8)])
        slot = v.slot(start + t * 8)
        k_scales, v_scales = k.load_row_scales(slot), v.load_row_scales(slot)
        values = v.load(stack([slot + i for i in range(8)]), g, 8)
        if looks_ahead:
            registers.pin()
        logits = registers.mma(q, k.decode(words, codes, codes), registers.full((2, 4, 2), 0))
        if looks_ahead:
            loaded = k.load_keys(start_of(step + 1))
            registers.pin()
        logits = _times(regroup(lambda x: x.reshape(2, 8), logits), k_scales)
        logits *= spread(q_scales, logits)
        if softcap:
            logits = softcap * jnp.tanh(logits * (1 / softcap))
        low, high = (spread(regroup(lambda x, i=i: x[:, i], bounds), logits) for i in range(2))
        at = spread(keys, logits, axis=1)
        seen = (at >= low) & (at < high)
        logits = jnp.where(seen, logits, -jnp.inf)
        new_top = jnp.maximum(
            top, registers.across_quad(jnp.maximum, registers.reduce(jnp.maximum, logits))
        )
        weights, decay = jnp.exp(logits - spread(new_top, logits)), jnp.exp(top - new_top)
        total = total * decay + registers.reduce(jnp.add, weights)
        weights = jnp.where(seen, _times(weights, v_scales), 0)
        p = bf16x2.pack(regroup(lambda x: x.reshape(2, 4, 2), weights))
        decoded = regroup(np.transpose, _decode_values(v, *values, keys, live))
        return new_top, total, registers.mma(p, decoded, weighted * spread(decay, weighted)), loaded

    sums = registers.full([2], 0), registers.full((2, v.tokens.dim // 8, 2), 0)
    state = (
        registers.full([2], _LOWEST),
        *sums,
        k.load_keys(start_of(begin)) if looks_ahead else None,
    )
    top, total, weighted, _ = lax.fori_loop(begin, end, add_tile, state)
    return top, registers.across_quad(jnp.add, total), weighted


def _kernel(tree: Any, softcap: float | None, share: Index, *refs: Ref) -> None:
    """A row of the result has the weighted sum of the values, the total, the top, and padding."""
    (queries, k, v, pages), out = tree.unflatten(refs[:-1]), refs[-1]
    (splits, _, rows, width), dim = out.shape[3:], v.dim
    (sequence, head), own, split = share[:2], share[:3], share[3]
    stored = (sequence if k.values.shape[0] > 1 else 0), head  # Sequences can share their pages.
    pages = jax.tree.map(lambda ref: ref.at[sequence], pages)
    k, v = (Stream(jax.tree.map(lambda ref: ref.at[stored], x), pages) for x in (k, v))
    queries = jax.tree.map(lambda ref: ref.at[own], queries)
    top, total, weighted = _attend(queries, k, v, softcap, _share(queries, rows, splits, split))

    warp, g, t = registers.place()
    row = stack([jnp.where(g + i < rows, warp * rows + g + i, -1) for i in (0, 8)])
    starts, lane = row * (4 * width), spread(t, row)
    both = regroup(lambda *xs: np.stack(xs, -1), total, top)
    registers.store(out.at[share], jnp.where((lane == 0) & (row >= 0), starts + 4 * dim, -1), both)
    channels = regroup(lambda x: x.mT.reshape(2, -1), weighted)
    registers.store(out.at[share], starts + lane * dim, channels)


def _in_sets(problem: Problem, x: jax.Array) -> jax.Array:
    """[B, N, T, ...] as [B, K, sets, 16, ...]. With `blocks`, a set has one token's queries."""
    x = x.reshape(len(x), problem.k.heads, problem.group, *x.shape[2:]).swapaxes(2, 3)
    if problem.visibility.blocks is None:
        x = lax.collapse(x, 2, 4)[:, :, None]
    return pad_to_multiple(x, {3: _QUERIES}).reshape(*x.shape[:2], -1, _QUERIES, *x.shape[4:])


def _from_sets(problem: Problem, x: jax.Array) -> jax.Array:
    """[B, K, sets, rows, ...] as [B, N, T, ...]."""
    (batch, heads), rest, length = x.shape[:2], x.shape[4:], problem.q.length
    runs = 1 if problem.visibility.blocks is None else length
    x = x.reshape(batch, heads, runs, -1, *rest)[:, :, :, : length // runs * problem.group]
    return lax.collapse(x.reshape(batch, heads, length, -1, *rest).swapaxes(2, 3), 1, 3)


def _chosen_tiles(problem: Problem, sets: int) -> jax.Array | None:
    if (blocks := problem.visibility.blocks) is None:
        return None
    each = problem.visibility.block_size // _KEYS
    tiles = lax.collapse(blocks[..., None] * each + jnp.arange(each).reshape(1, 1, 1, 1, -1), 3)
    tiles = jnp.where((tiles >= 0) & (tiles * _KEYS < problem.key_count), tiles, -1)
    return tiles.swapaxes(1, 2).repeat(sets // problem.q.length, axis=2).astype(jnp.int32)


def _queries(problem: Problem) -> _Queries:
    q, visibility = problem.q.tile(np.dtype(jnp.bfloat16)), problem.visibility
    halves = in_decoded_order(q.values, problem.k).view(jnp.uint16).astype(jnp.int32)
    bounds = visibility.bounds(jnp.arange(problem.q.length), problem.key_count)
    scales = (q.scales * problem.scale).view(jnp.int32)
    others = *(jnp.broadcast_to(x[:, None], scales.shape) for x in bounds), scales, scales
    columns = halves[..., ::2] | halves[..., 1::2] << 16, *(x[..., None] for x in others)
    rows = _in_sets(problem, jnp.concatenate([x.astype(jnp.int32) for x in columns], axis=3))
    tiles = _chosen_tiles(problem, rows.shape[2])
    count = None if tiles is None else (tiles >= 0).sum(axis=3, keepdims=True, dtype=jnp.int32)
    return _Queries(rows, tiles, count)


def run(problem: Problem, target: Target) -> Solution:
    queries = _queries(problem)
    sets = queries.rows.shape[:3]
    tiles = problem.key_count // _KEYS if queries.tiles is None else queries.tiles.shape[3]
    blocks = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    splits = max(1, min(blocks // math.prod(sets), tiles))
    tokens = problem.q.length if queries.tiles is None else 1
    shape = (*sets, splits, _WARPS, min(_QUERIES, tokens * problem.group))
    inputs, tree = jax.tree.flatten((queries, problem.k, problem.v, problem.visibility.pages))
    (shares,) = launch(
        functools.partial(_kernel, tree, problem.softcap),
        inputs,
        [jax.ShapeDtypeStruct((*shape, problem.value_dim + 4), jnp.float32)],
        approx_math=True,
        grid=(*sets, splits),
        kernel_name="mxfp_decode",
    )
    sums, tops = shares[..., :-3], shares[..., -3:-2]
    top = tops.max(axis=(3, 4), keepdims=True)
    sums = _from_sets(problem, (sums * jnp.exp(tops - top)).sum(axis=(3, 4)))
    keys = Softmax(_from_sets(problem, top[:, :, :, 0, 0, :, 0]), sums[..., -1], sums[..., :-1])
    return keys.merge(Softmax.start(problem, problem.q.length)).finish(problem.out_dtype)
