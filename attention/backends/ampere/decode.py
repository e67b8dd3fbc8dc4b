"""The split-key decode kernel.

A thread block takes a set of queries that share a key head, and a share of their live tiles of
keys. A second kernel merges the blocks' softmaxes, unless there are so many queries that no keys
are split. Packed rows are cut into pieces, which the blocks take in turn.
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
from mxfp.attention.backends.ampere import merge, queries, warps
from mxfp.attention.backends.ampere.merge import Ends, Softmaxes
from mxfp.attention.backends.ampere.queries import CHANNELS, SMALL_SET, Set, Sets
from mxfp.attention.backends.ampere.streams import streams_of
from mxfp.attention.backends.ampere.warps import KEYS, WARPS, Tiles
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


def _exchanged(shared: Ref, softmax: Softmaxes) -> Softmaxes:
    """Every warp's softmax, with this warp's quarter of each thread's channels."""
    accesses.publish(shared, regroup(lambda *xs: np.column_stack(xs).ravel(), *softmax))
    size, zero = shared.shape[0] // 2, registers.full((), 0, jnp.int32)
    count = softmax.weighted.shape[1] // WARPS
    own = stack([zero, zero + 1, *(2 + registers.place()[0] * count + i for i in range(count))])
    rows = stack([stack([own, own + size])] * WARPS)
    lanes = stack([(warp * 32 + (registers.index() & 31)) * 4 for warp in range(WARPS)])
    words = accesses.load_shared(shared, rows, spread(lanes, rows), 4)
    x = lax.bitcast_convert_type(words, jnp.float32)
    return Softmaxes(*(regroup(lambda x, i=i: x[:, :, i, 0], x) for i in (0, 1, np.s_[2:])))


def _store(
    out: Ends | Ref, own: Set, each: warps.Warp, is_wide: bool, shared: Ref | None, state: Softmaxes
) -> None:
    """The warps have a softmax each, or if the values are wide, a quarter of one's channels."""
    warp, members, (softmax, first) = registers.place()[0], each.members(), each.result(state)
    width, vectors = softmax.weighted.shape[1], own.vector(members)
    first = first + warp * each.width if is_wide else first
    first = first if shared is None else first + warp * (width // WARPS)
    channel = jnp.where(own.is_real(members), spread(first, members), -1)
    if not isinstance(out, Ends):
        part = () if is_wide else (spread(warp, members), WARPS)
        merge.store_part(out, softmax, vectors, channel, *part)
    elif shared is None:
        merge.finish(out, Softmaxes(*(stack([x]) for x in softmax)), vectors, channel)
    else:
        merge.finish(out, _exchanged(shared, softmax), vectors, channel)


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
    k, v = streams_of(inputs.k, inputs.v, visibility.pages, sequence, own.key_head)

    def bounds(token: jax.Array) -> tuple[jax.Array, jax.Array]:
        in_row = token - own.first if problem.is_packed else token
        return visibility.bounds_by(lambda x: x, in_row, problem.key_count)

    splits = 1 if inputs.ends else outputs[0].shape[2]
    live = warps.live_keys(visibility, list(map(bounds, own.tokens)))
    if tiles is None:
        begin, end = warps.share_of_tiles(live, KEYS, splits, split)
    else:
        begin, end = even_share(tiles.count[0], splits, split)
    kind = warps.TurnedWarp if own.sets.size == SMALL_SET else warps.Warp
    seen, width = bounds(own.token(kind.members())), problem.value_dim * count // WARPS
    warp = kind(q, tiles, k, v, problem, width, begin, end, live, seen)
    if scores is None:
        softmax = warps.attend_apart(warp, publish_queries)
    else:
        publish_queries()
        softmax = warps.attend_together(warp, scores)
    ends = inputs.ends and Ends.of(sequence, *inputs.ends, *outputs)
    out = ends or outputs[0].at[sequence, :, split]
    _store(out, own, warp, scores is not None, softmaxes, softmax)


def _kernel(
    problem: AttentionProblem,
    sets: Sets,
    tree: Any,
    stride: int,
    index: Index,
    *refs: Ref,
    **scratch: Ref,
) -> None:
    inputs, outputs = tree.unflatten(refs[: tree.num_leaves]), refs[tree.num_leaves :]
    (sequence, head, run, number, split), pieces = index, inputs.pieces
    if pieces is None:
        tiles = jax.tree.map(lambda ref: ref.at[sequence, head, run], inputs.tiles)
        inputs = inputs._replace(visibility=warps.of_row(inputs.visibility, sequence), tiles=tiles)
        own = Set(sets, head, number, run, sets.tokens)
        _attend(problem, inputs, outputs, own, sequence, split, **scratch)
        return

    @pl.loop(0, div_up(pieces.count[0] - sequence, stride))
    def _(turn: jax.Array) -> None:
        piece = sequence + turn * stride
        pages = warps.of_row(inputs.visibility.pages, pieces.rows[piece])
        visibility = dataclasses.replace(warps.of_row(pieces.visibility, piece), pages=pages)
        own = Set(sets, head, number, visibility.query_starts, visibility.query_lengths)
        _attend(problem, inputs._replace(visibility=visibility), outputs, own, 0, split, **scratch)


def _chosen_tiles(problem: AttentionProblem) -> Tiles | None:
    if (blocks := problem.visibility.blocks) is None:
        return None
    each = problem.visibility.block_size // KEYS
    ids = lax.collapse(blocks[..., None] * each + iota(each).reshape(1, 1, 1, 1, -1), 3)
    ids = jnp.where((ids >= 0) & (ids * KEYS < problem.key_count), ids, -1).swapaxes(1, 2)
    return Tiles(ids, (ids >= 0).sum(axis=3, keepdims=True, dtype=jnp.int32))


def _grid(
    problem: AttentionProblem, sets: Sets, inputs: _Inputs, target: Target
) -> tuple[int, ...]:
    """The rows, the key heads, the runs, their sets, and the splits of the keys."""
    each, rows = (problem.k.heads, *sets.shape), problem.batch
    steps = problem.key_count // KEYS if inputs.tiles is None else inputs.tiles.ids.shape[3]
    room = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // math.prod(each)
    if inputs.pieces is None:
        return rows, *each, max(1, min(room // rows, steps))
    rows, most = inputs.visibility.pages.ids.shape[0], len(inputs.pieces.rows)
    splits = max(1, min(room // min(rows, most), _MOST_WAVES * room // most, steps))
    return min(max(rows, room // splits), most), *each, splits


def _scratch(problem: AttentionProblem, sets: Sets, finishes: bool) -> dict[str, Any]:
    scratch = {"q": queries.scratch_type(problem)}
    if problem.value_dim > CHANNELS:
        scratch["scores"] = plgpu.SMEM((16, THREADS), jnp.float32)
    elif finishes:
        sums = sets.size * problem.value_dim // 32  # Of each thread.
        scratch["softmaxes"] = plgpu.SMEM((4 + sums, THREADS), jnp.float32)
    return scratch


def run(problem: AttentionProblem, target: Target, others: Solution | None = None) -> Solution:
    """If the rows are packed, the tokens that none of them has get what `others` has."""
    visibility = dataclasses.replace(problem.visibility, blocks=None, invalid_rows=None)
    sets, pieces = Sets.of(problem, are_single=others is not None), None
    if problem.is_packed:
        pieces = packing.Pieces.of(visibility, sets.tokens)
        visibility = Visibility(pages=visibility.pages)
    floats, tiles = queries.as_inputs(problem), _chosen_tiles(problem)
    inputs = _Inputs(floats, problem.k, problem.v, visibility, tiles, pieces, None)
    grid = _grid(problem, sets, inputs, target)
    softmaxes = 1 if problem.value_dim > CHANNELS else WARPS
    ends, outputs = merge.ends_and_outputs(problem, grid[-1], softmaxes)
    leaves, tree = jax.tree.flatten(inputs._replace(ends=ends))
    results = launch(
        functools.partial(_kernel, problem, sets, tree, grid[0]),
        leaves,
        outputs,
        approx_math=True,
        grid=grid,
        sm=SM,
        scratch_types=_scratch(problem, sets, ends is not None),
        kernel_name="mxfp_decode",
    )
    solution = merge.solution_of(problem, results)
    if not problem.is_packed:
        return solution
    return packing.select(problem.visibility, solution, others or packing.blank(problem))
