"""The decode kernel for many heads that read one latent, whose first channels are its value.

A block takes 64 queries and a share of their keys, in tiles of 64. One warpgroup works out a tile's
weights, while the other decodes the next tile into shared memory. Each then sums half of the
values' channels, from the same copy.

The tensor cores give a thread pairs that lie 8 apart. Keys and channels are shuffled on their way
to shared memory, so that those are 16 neighbours.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, fragments, registers, warpgroups
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.transfers import store_swizzled
from mxfp._mosaic.wgmma import tensor_core_product
from mxfp._ops.routing.devices import Target
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.ampere import merge, warps
from mxfp.attention.backends.ampere.queries import Set, Sets
from mxfp.attention.backends.ampere.streams import Stream, in_decoded_order, streams_of
from mxfp.attention.backends.protocol import AttentionProblem, Solution

_KEYS, _PANEL, _RUN, _WARPGROUPS = 64, 64, 16, 2  # A thread has a run of a panel's channels.
_WORDS = _RUN // 2  # Of a query's weights, in a thread.
_BF16_PANELS = 5  # The registers hold no more.


class _Inputs(NamedTuple):
    q: Any  # bf16 [B, T * N, H], in the order that the keys are decoded.
    terms: Any  # Each query's scale, and any shift.
    k: Tokens
    visibility: Any
    ends: Any  # The sinks and the invalid rows, if the kernel finishes its softmaxes.


def _own_keys(k: Stream, start: jax.Array) -> list[jax.Array]:
    """The positions and the slots of the two keys of a tile that the thread decodes."""
    warp, g, _ = registers.place()
    eight, place = start + (g >> 1) * _RUN + (warp >> 1) * 8, (warp & 1) * 4 + (g & 1)
    return [stack([x + place, x + place + 2]) for x in (eight, k.slot(eight))]


def _decode_tile(
    k: Stream, live: warps.Live, start: jax.Array, stage: Ref, ahead: jax.Array
) -> None:
    """Meanwhile the tile `ahead` comes into the L2 cache."""
    (keys, slots), first = _own_keys(k, start), registers.place()[2] * _RUN
    panels = range(stage.shape[0])
    count = len(panels) if k.element else _BF16_PANELS
    for some in (panels[i : i + count] for i in panels[::count]):
        loaded = [k.load(slots, first + panel * _PANEL, _RUN) for panel in some]
        if some.start == 0:
            accesses.prefetch(k.tokens.values, _own_keys(k, ahead)[1])
        registers.pin()
        for panel, parts in zip(some, loaded, strict=True):
            words, codes = warps.finite_outside(live, k, keys, *parts)
            store_swizzled(stage.at[panel], fragments.as_matrix(k.decode(words, codes, codes)))


def _load_queries(floats: Ref, vectors: jax.Array, q: Ref) -> None:
    for panel in range(q.shape[0]):
        offsets = spread(2 * (registers.place()[2] * _RUN + panel * _PANEL), vectors)
        words = accesses.load(floats, offsets, 2 * _RUN, rows=vectors)
        store_swizzled(q.at[panel], fragments.as_matrix(words))


def _synchronize(barrier: Ref) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _published(shared: Ref, barrier: Ref) -> tuple[jax.Array, jax.Array]:
    """What the first warpgroup has for the thread's two queries: a float each, and some more."""
    _synchronize(barrier)
    x = accesses.published_by(registers.place()[0], shared)
    return regroup(lambda x: x[:2], x), regroup(lambda x: x[2:].reshape(2, _WORDS), x)


def _by_panels(k: Stream, weighted: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """The first channel of each of the thread's runs, and its sums [2, 16] in their own order."""
    order = np.argsort(in_decoded_order(np.arange(_RUN), k.tokens))
    sums, width = fragments.from_matrix(weighted), weighted.shape[1]
    first = registers.place()[2] * _RUN + lax.axis_index("warpgroup") * width
    return [
        (first + i * _PANEL, regroup(lambda x, i=i: x.reshape(2, -1, _RUN)[:, i, order], sums))
        for i in range(width // _PANEL)
    ]


def _kernel(
    problem: AttentionProblem,
    tree: Any,
    index: Index,
    *refs: Ref,
    q: Ref,
    stages: Ref,
    shared: Ref,
    barrier: Ref,
) -> None:
    inputs, outputs = tree.unflatten(refs[: tree.num_leaves]), refs[tree.num_leaves :]
    (sequence, head, split, number), sets = index, _sets(problem)
    visibility, members = warps.of_row(inputs.visibility, sequence), fragments.own_rows()
    own = Set(sets, head, number, jnp.int32(0), sets.tokens)
    vectors, warpgroup = own.vector(members), lax.axis_index("warpgroup")
    k, _ = streams_of(inputs.k, None, visibility.pages, sequence, head)
    bounds = functools.partial(visibility.bounds_by, lambda x: x, keys=problem.key_count)
    splits, width = 1 if inputs.ends else outputs[0].shape[2], problem.value_dim // _WARPGROUPS
    live = warps.live_keys(visibility, list(map(bounds, own.tokens)))
    begin, end = warps.share_of_tiles(live, _KEYS, splits, split)
    seen = bounds(own.token(members))

    def start_of(step: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.minimum(step, end - 1), 0) * _KEYS

    def decode(step: jax.Array) -> None:
        _decode_tile(k, live, start_of(step), stages.at[step & 1], start_of(step + 1))

    def weigh(step: jax.Array, top: jax.Array, total: jax.Array) -> Any:
        first, scales = start_of(step) + registers.place()[2] * _RUN, None
        if k.tokens.row_scales is not None:
            scales = regroup(np.append, *(k.load_row_scales(k.slot(first + i)) for i in (0, 8)))
        scores = fragments.from_matrix(tensor_core_product(q, stages.at[step & 1], after_adds=True))
        keys = warps.Keys(stack([first + i for i in range(_RUN)]), scales, scales)
        top, total, decay, p = warps.weigh(problem, top, total, scores, terms, keys, seen)
        words = lax.bitcast_convert_type(warps.as_words(p), jnp.float32)
        accesses.publish(shared, regroup(np.append, decay, words))
        return top, total

    def add_tile(step: jax.Array, state: Any) -> Any:
        *softmax, weighted = state
        softmax = lax.cond(warpgroup == 0, functools.partial(weigh, step), lambda *xs: xs, *softmax)
        pl.when((warpgroup == 1) & (step + 1 < end))(functools.partial(decode, step + 1))
        decay, p = _published(shared, barrier)
        weighted *= warpgroups.over_slab(fragments.as_column(decay), 0, width)
        p = fragments.as_matrix(lax.bitcast_convert_type(p, jnp.uint32))
        values = stages.at[step & 1, pl.ds(warpgroup * (width // _PANEL), width // _PANEL)]
        weighted = tensor_core_product(p, values, weighted, by_rows=True, after_adds=True)
        _synchronize(barrier)
        return *softmax, weighted

    terms = [accesses.take(ref.at[sequence], vectors) for ref in inputs.terms]
    pl.when(warpgroup == 0)(functools.partial(_load_queries, inputs.q.at[sequence], vectors, q))
    pl.when(warpgroup == 1)(functools.partial(decode, begin))
    _synchronize(barrier)
    empty = registers.full([2], warps.LOWEST), registers.full([2], 0), warpgroups.zeros(width)
    top, total, weighted = lax.fori_loop(begin, end, add_tile, empty)
    last = regroup(lambda x, y: np.append(x, y.repeat(_WORDS)), top, total)
    pl.when(warpgroup == 0)(functools.partial(accesses.publish, shared, last))
    top, totals = _published(shared, barrier)
    total = registers.across_lanes(jnp.add, regroup(lambda x: x[:, 0], totals))
    for first, sums in _by_panels(k, weighted):
        channel = jnp.where(own.is_real(members), spread(first, members), -1)
        if inputs.ends:
            parts = merge.Softmaxes(*(stack([x]) for x in (top, total, sums)))
            merge.finish(merge.Ends.of(sequence, *inputs.ends, *outputs), parts, vectors, channel)
        else:
            softmax = merge.Softmaxes(top, total, sums)
            merge.store_part(outputs[0].at[sequence, :, split], softmax, vectors, channel)


def _sets(problem: AttentionProblem) -> Sets:
    return dataclasses.replace(Sets.of(problem), size=SLAB)


def run(problem: AttentionProblem, target: Target) -> Solution:
    values, scales = problem.q.tile(np.dtype(jnp.bfloat16))
    terms = [scales * problem.scale, *jax.tree.leaves(problem.shifts)]
    q, *terms = (lax.collapse(x.swapaxes(1, 2), 1, 3) for x in (values, *terms))
    heads, sets, dim = (problem.batch, problem.k.heads), _sets(problem).shape[1], problem.q.dim
    room = target.multiprocessors // (problem.batch * problem.k.heads * sets)
    splits = max(1, min(room, ceil_div(problem.key_count, _KEYS)))
    ends, outputs = merge.ends_and_outputs(problem, splits, 1)
    visibility = dataclasses.replace(problem.visibility, invalid_rows=None)
    inputs = _Inputs(in_decoded_order(q, problem.k), terms, problem.k, visibility, ends)
    leaves, tree = jax.tree.flatten(inputs)
    results = launch(
        functools.partial(_kernel, problem, tree),
        leaves,
        outputs,
        grid=(*heads, splits, sets),  # Neighbours read the same keys, and share them in the L2.
        approx_math=True,
        reduces_across_warps=False,
        num_threads=_WARPGROUPS,
        thread_name="warpgroup",
        scratch_types={
            "q": warpgroups.panels((), SLAB, dim, jnp.bfloat16),
            "stages": warpgroups.panels((2,), _KEYS, dim, jnp.bfloat16),
            "shared": plgpu.SMEM((2 + 2 * _WORDS, registers.THREADS), jnp.float32),
            "barrier": plgpu.Barrier(num_arrivals=_WARPGROUPS),
        },
        kernel_name="mxfp_decode_latent",
    )
    return merge.solution_of(problem, results)
