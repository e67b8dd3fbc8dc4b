"""The split-key decode kernel.

A thread block takes 16 queries that share a key head, and a share of their live tiles of keys. A
second kernel merges the blocks' softmaxes, unless there are so many queries that no keys are split.
Packed rows are cut into pieces, which the blocks take in turn.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import iota
from mxfp._mosaic import accesses, registers
from mxfp._mosaic.indices import Index, div_up, even_share
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._ops.routing.devices import Target
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import packing
from mxfp.attention.backends.ampere import queries
from mxfp.attention.backends.ampere.merge import TAIL, Ends, Softmaxes, finish, merge, result_types
from mxfp.attention.backends.ampere.queries import Set, Sets
from mxfp.attention.backends.ampere.streams import Stream
from mxfp.attention.backends.ampere.warps import (
    CHANNELS,
    KEYS,
    WARPS,
    Tiles,
    Warp,
    attend_apart,
    attend_together,
)
from mxfp.attention.backends.protocol import AttentionProblem, Solution, Visibility
from mxfp.backends.ampere.support import SM

_BLOCKS_PER_MULTIPROCESSOR = 2  # As many as its registers hold.
_MOST_WAVES = 4  # Of blocks, if packed rows are split. All their parts are merged, used or not.


class _Inputs(NamedTuple):
    floats: Any  # As `queries.as_inputs`.
    k: Tokens
    v: Tokens | None
    visibility: Any
    tiles: Tiles | None
    pieces: packing.Pieces | None
    ends: Any  # The sinks and the invalid rows, if the kernel finishes its softmaxes.


def _share(
    bounds: list[tuple[jax.Array, jax.Array]], tiles: Tiles | None, splits: int, split: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """This block's first step and one past its last, and the same of the keys that are seen."""
    high = functools.reduce(jnp.maximum, (high for _, high in bounds))
    low = functools.reduce(jnp.minimum, (low for low, _ in bounds), high)
    if tiles is None:
        first = lax.div(low, KEYS)
        count = div_up(high, KEYS) - first
    else:
        first, count = jnp.int32(0), tiles.count[0]
    begin, end = even_share(count, splits, split)
    return first + begin, first + end, low, high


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


def _finish(
    ends: Ends, own: Set, shared: Ref | None, top: jax.Array, total: jax.Array, weighted: jax.Array
) -> None:
    """With `shared`, the warps exchange their softmaxes, and each merges a quarter of them."""
    (warp, _, t), members = registers.place(), queries.own_members()
    channels = regroup(lambda x: x.mT.reshape(2, -1), weighted)
    softmax, width = (top, registers.across_lanes(jnp.add, total), channels), channels.shape[1]
    if shared is None:
        parts, first = Softmaxes(*(stack([x]) for x in softmax)), (warp * 4 + t) * width
    else:
        accesses.publish(shared, regroup(lambda *xs: np.column_stack(xs).ravel(), *softmax))
        count, zero = width // WARPS, registers.full((), 0, jnp.int32)
        wanted = [zero, zero + 1, *(2 + warp * count + i for i in range(count))]
        rows = stack(
            [stack([stack([i + half * (2 + width) for i in wanted]) for half in (0, 1)])] * WARPS
        )
        lanes = stack([(other * 32 + (registers.index() & 31)) * 4 for other in range(WARPS)])
        words = accesses.load_shared(shared, rows, spread(lanes, rows), 4)
        x = lax.bitcast_convert_type(words, jnp.float32)
        parts = Softmaxes(*(regroup(lambda x, i=i: x[:, :, i, 0], x) for i in (0, 1, np.s_[2:])))
        first = t * width + warp * count
    finish(
        ends,
        parts,
        own.vector(members),
        jnp.where(own.is_real(members), spread(first, members), -1),
    )


def _streams(k: Tokens, v: Tokens | None, pages: Any, sequence: jax.Array, head: jax.Array) -> Any:
    stored = (sequence if k.values.shape[0] > 1 else 0), head  # Sequences can share their pages.
    return (Stream(jax.tree.map(lambda ref: ref.at[stored], x), pages) for x in (k, v or k))


def _attend(
    problem: AttentionProblem,
    inputs: _Inputs,
    outputs: Sequence[Ref],
    own: Set,
    sequence: Any,
    split: jax.Array,
    q: Ref,
    scores: Ref | None = None,
    softmaxes: Ref | None = None,
) -> None:
    """For one set of queries, whose own visibility and tiles the `inputs` have."""
    visibility, tiles, count = inputs.visibility, inputs.tiles, WARPS if scores is None else 1
    floats = jax.tree.map(lambda ref: ref.at[sequence], inputs.floats)
    publish_queries = functools.partial(queries.publish, problem, *queries.load(own, *floats), q)
    k, v = _streams(inputs.k, inputs.v, visibility.pages, sequence, own.key_head)

    def bounds(token: jax.Array) -> tuple[jax.Array, jax.Array]:
        in_row = token - own.first if problem.is_packed else token
        return visibility.bounds_by(lambda x: x, in_row, problem.key_count)

    splits = 1 if inputs.ends else outputs[0].shape[2]
    begin, end, low, high = _share(list(map(bounds, own.tokens)), tiles, splits, split)
    live = None if visibility.left is None else low, high
    seen, width = bounds(own.token(queries.own_members())), problem.value_dim * count // WARPS
    warp = Warp(q, tiles, k, v, problem, width, begin, end, live, seen)
    if scores is None:
        softmax = attend_apart(warp, publish_queries)
    else:
        publish_queries()
        softmax = attend_together(warp, scores)
    if inputs.ends:
        _finish(Ends.of(sequence, *inputs.ends, *outputs), own, softmaxes, *softmax)
    else:
        _store(outputs[0].at[sequence, :, split], own, count, *softmax)


def _of_row(tree: Any, row: jax.Array) -> Any:
    return jax.tree.map(lambda ref: ref[row] if ref.ndim == 1 else ref.at[row], tree)


def _kernel(
    problem: AttentionProblem, tree: Any, stride: int, index: Index, *refs: Ref, **scratch: Ref
) -> None:
    inputs, outputs = tree.unflatten(refs[: tree.num_leaves]), refs[tree.num_leaves :]
    (sequence, head, run, number, split), sets, pieces = index, Sets.of(problem), inputs.pieces
    if pieces is None:
        tiles = jax.tree.map(lambda ref: ref.at[sequence, head, run], inputs.tiles)
        inputs = inputs._replace(visibility=_of_row(inputs.visibility, sequence), tiles=tiles)
        own = Set(sets, head, number, run, sets.tokens)
        _attend(problem, inputs, outputs, own, sequence, split, **scratch)
        return

    @pl.loop(0, div_up(pieces.count[0] - sequence, stride))
    def _(turn: jax.Array) -> None:
        piece = sequence + turn * stride
        pages = _of_row(inputs.visibility.pages, pieces.rows[piece])
        visibility = dataclasses.replace(_of_row(pieces.visibility, piece), pages=pages)
        own = Set(sets, head, number, visibility.query_starts, visibility.query_lengths)
        _attend(problem, inputs._replace(visibility=visibility), outputs, own, 0, split, **scratch)


def _chosen_tiles(problem: AttentionProblem) -> Tiles | None:
    if (blocks := problem.visibility.blocks) is None:
        return None
    each = problem.visibility.block_size // KEYS
    ids = lax.collapse(blocks[..., None] * each + iota(each).reshape(1, 1, 1, 1, -1), 3)
    ids = jnp.where((ids >= 0) & (ids * KEYS < problem.key_count), ids, -1).swapaxes(1, 2)
    return Tiles(ids, (ids >= 0).sum(axis=3, keepdims=True, dtype=jnp.int32))


def _grid(problem: AttentionProblem, inputs: _Inputs, target: Target) -> tuple[int, ...]:
    """The rows, the key heads, the runs, their sets, and the splits of the keys."""
    each, rows = (problem.k.heads, *Sets.of(problem).shape), problem.batch
    steps = problem.key_count // KEYS if inputs.tiles is None else inputs.tiles.ids.shape[3]
    room = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // math.prod(each)
    if inputs.pieces is None:
        return rows, *each, max(1, min(room // rows, steps))
    rows, most = inputs.visibility.pages.ids.shape[0], len(inputs.pieces.rows)
    splits = max(1, min(room // min(rows, most), _MOST_WAVES * room // most, steps))
    return min(max(rows, room // splits), most), *each, splits


def _scratch(problem: AttentionProblem, finishes: bool) -> dict[str, Any]:
    scratch = {"q": queries.scratch_type(problem)}
    if problem.value_dim > CHANNELS:
        scratch["scores"] = plgpu.SMEM((16, THREADS), jnp.float32)
    elif finishes:
        scratch["softmaxes"] = plgpu.SMEM((2 * (2 + problem.value_dim // 4), THREADS), jnp.float32)
    return scratch


def run(problem: AttentionProblem, target: Target, others: Solution | None = None) -> Solution:
    """If the rows are packed, the tokens that none of them has get what `others` has."""
    visibility, pieces = (
        dataclasses.replace(problem.visibility, blocks=None, invalid_rows=None),
        None,
    )
    if problem.is_packed:
        pieces = packing.Pieces.of(visibility, Sets.of(problem).tokens)
        visibility = Visibility(pages=visibility.pages)
    floats, tiles = queries.as_inputs(problem), _chosen_tiles(problem)
    inputs = _Inputs(floats, problem.k, problem.v, visibility, tiles, pieces, None)
    grid, outputs = _grid(problem, inputs, target), result_types(problem)
    rows, width = outputs[1].shape, problem.value_dim + TAIL
    if finishes := grid[-1] == 1:
        inputs = inputs._replace(ends=(problem.sinks, problem.visibility.invalid_rows))
    else:
        softmaxes = 1 if problem.value_dim > CHANNELS else WARPS
        outputs = [jax.ShapeDtypeStruct((*rows, grid[-1], width * softmaxes), jnp.float32)]
    leaves, tree = jax.tree.flatten(inputs)
    results = launch(
        functools.partial(_kernel, problem, tree, grid[0]),
        leaves,
        outputs,
        approx_math=True,
        grid=grid,
        sm=SM,
        scratch_types=_scratch(problem, finishes),
        kernel_name="mxfp_decode",
    )
    out, lse = results if finishes else merge(problem, results[0].reshape(*rows, -1, width))
    shape = problem.batch, problem.q.length, problem.q.heads
    solution = Solution(out.reshape(*shape, -1).astype(problem.out_dtype), lse.reshape(shape).mT)
    if not problem.is_packed:
        return solution
    return packing.select(problem.visibility, solution, others or packing.blank(problem))
