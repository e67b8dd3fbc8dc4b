"""The flash kernel's forward pass, with products in fp8 or in bf16.

A persistent block has one warpgroup that copies tiles of 128 keys, and two that each attend for
64 queries. They take the tensor cores in turn, for one tile's P V and the next one's Q K, while
the other runs its softmax.

A value's scale must multiply its weight before that is rounded to fp8, so its log is added to
the logit. Each tile's largest such product is rounded exactly, however large other tiles' are.
Each P V starts a fresh sum, which is added into float32, as the tensor cores keep only 14 bits.
They truncate the rest, so the weights are summed by them too, in a few channels that hold a
constant. Rounding and truncation then cancel for values that are all alike.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.sizes import COLUMNS, SLAB
from mxfp._mosaic.transfers import load_window, store_swizzled, store_window
from mxfp._mosaic.warpgroups import BY_ROW, fill_panels, load_vector, over_slab, panels
from mxfp._mosaic.wgmma import PingPongBarrier, await_product, tensor_core_product
from mxfp._numerics import rounding
from mxfp._numerics.formats import E4M3
from mxfp._ops.routing.devices import Target
from mxfp.attention.backends.hopper.flash_inputs import Arrays, Term, load_centers, to_arrays
from mxfp.attention.backends.hopper.flash_rounding import KEYS, MXFP8, encode
from mxfp.attention.backends.hopper.masks import Mask, make_mask
from mxfp.attention.backends.hopper.runs import (
    LOG2_E,
    ForEachRun,
    Run,
    Stream,
    launch_runs,
    most_stages,
)
from mxfp.attention.backends.protocol import AttentionProblem, Solution

_SLABS = 2  # A third would leave each too few registers, and is no faster.
_HEADROOM = 8  # A tile's largest weight is 2^8, so that small ones stay within fp8's range.
_DEPTH = 40  # A tile that lies over 2^40 below the largest weight so far is rounded against that.
_LOWEST = -1e30
# The fewest channels that the tensor cores take, and a constant that is truncated as values are.
_SUMS, _CONSTANT = 8, 1.75


class _Values(NamedTuple):
    """A tile of values, and all that its softmax needs."""

    v: Ref
    terms: Ref
    mask: Any


@dataclasses.dataclass(frozen=True)
class _Block:
    scale: float
    softcap: float | None
    memory: Arrays
    sinks: Ref | None
    out: Ref
    lse: Ref
    queries: Stream
    keys: Stream
    values: Stream
    rounded: Ref | None  # Each slab's queries, if they came as floats.
    buffers: Ref

    @property
    def sums_weights(self) -> bool:
        """The values end with constant channels."""
        return self.memory.v.dtype == E4M3

    @property
    def looks_ahead(self) -> bool:
        """It has the registers to multiply the next scores while it takes a tile's exponentials."""
        return self.sums_weights and self.channels <= COLUMNS

    @property
    def channels(self) -> int:
        return self.values.buffers.v.shape[2] - _SUMS * self.sums_weights


def _fill_constants(block: _Block) -> None:
    """A store takes a slab. The values then overwrite all but its last rows."""
    constants = (warpgroups.zeros(KEYS) + _CONSTANT).astype(E4M3)
    for slot in range(block.values.ring.stages):
        rows = pl.ds(block.channels + _SUMS - SLAB, SLAB)
        store_swizzled(block.values.buffers.v.at[slot, 0, rows], constants)
    plgpu.commit_smem()


def _copy_run(block: _Block, run: Run) -> None:
    memory, place = block.memory, (run.batch, run.kv_head)
    slot = block.queries.ring.wait_empty(0)
    rows = run.batch, pl.ds(run.start, _SLABS * SLAB), run.head
    fill_panels(block.queries.ring, slot, memory.q, rows, run.zero, block.queries.stage(slot))

    @pl.loop(run.first, run.end)
    def _(step: jax.Array) -> None:
        tile, ring = run.mask.tile_at(run.number, step), block.keys.ring
        slot, rows = ring.wait_empty(run.turn_of(step)), (*place, pl.ds(tile * KEYS, KEYS))
        fill_panels(ring, slot, memory.k, rows, run.zero, block.keys.stage(slot))
        ring = block.values.ring
        slot = ring.wait_empty(run.turn_of(step))
        stage = block.values.stage(slot)
        ring.fill(slot, memory.terms.at[*place, tile], stage.terms)
        run.mask.fill(functools.partial(ring.fill, slot), tile, stage.mask)
        rows = *place, pl.ds(run.zero, block.channels)
        fill_panels(ring, slot, memory.v, rows, tile * KEYS, stage.v.at[:, : block.channels])


class _Rows(NamedTuple):
    """What turns the raw scores of a slab's queries into scaled ones."""

    scales: jax.Array
    shifts: jax.Array | None


def _take_queries(block: _Block, run: Run) -> tuple[Ref, _Rows]:
    """The slab's queries as the tensor cores read them."""
    warpgroup, memory = lax.axis_index("warpgroup"), block.memory
    _, count, _, width = block.queries.buffers.shape
    place = run.batch, run.head, pl.ds(run.slab * SLAB, SLAB)
    centers = [
        load_centers(memory.centers, run, i * width, width)
        for i in range(0 if memory.centers is None else count)
    ]
    q = block.queries.wait(0).at[:, pl.ds(warpgroup * SLAB, SLAB)]
    if memory.q_scales is not None:
        given = memory.q_scales, memory.shifts
        return q, _Rows(*jax.tree.map(lambda ref: load_vector(ref.at[place], 0), given))
    parts = [load_window(q.at[i], (0, 1), plgpu.Layout.WGMMA, swizzled=True) for i in range(count)]
    shifts = None
    if centers:
        products = (x.astype(jnp.float32) * y for x, y in zip(parts, centers, strict=True))
        shifts = functools.reduce(jnp.add, products).sum(axis=1) * block.scale
    if block.rounded is None:
        return q, _Rows(plgpu.layout_cast(jnp.ones(SLAB, jnp.float32), BY_ROW), shifts)
    bits = functools.reduce(jnp.maximum, map(rounding.magnitude_bits, parts)).max(axis=1)
    code = rounding.choose_scale_code(rounding.from_magnitude_bits(bits, q.dtype), MXFP8)
    scales = rounding.scale_from_code(code)
    rounded = block.rounded.at[warpgroup]
    for i, part in enumerate(parts):
        values = encode(part, over_slab(scales, 0, width))
        store_swizzled(rounded.at[0], values, first=i * width)
    plgpu.commit_smem()
    block.queries.release(0)
    return rounded, _Rows(scales, shifts)


class _Softmax(NamedTuple):
    """A slab's running softmax, in base 2, and the raw scores of the tile to add next."""

    scores: jax.Array
    peak: jax.Array  # The highest `level` so far.
    total: jax.Array  # Of the weights, over 2^peak, in 8 parts.
    level: jax.Array  # What the last tile's weights were rounded against.
    weighted: list[jax.Array]  # The sum of the values by their weights, over 2^level.


def _each(terms: Ref, term: Term) -> jax.Array:
    return over_slab(load_vector(terms.at[term.value], 1), 1)


def _first(terms: Ref, term: Term) -> jax.Array:
    return terms[term.value, 0]


def _exponents(
    block: _Block, terms: Ref, rows: _Rows, seen: jax.Array | None, state: _Softmax
) -> tuple[jax.Array, jax.Array]:
    """The logs of a tile's weights times their values' scales, less a level, and that level.

    Without `seen`, the whole tile is seen, and its keys share their terms.
    """
    if seen is None:
        scores, scales = state.scores, rows.scales * _first(terms, Term.KEY_SCALE)
    else:
        scores, scales = state.scores * _each(terms, Term.KEY_SCALE), rows.scales
    if block.softcap:
        scores *= over_slab(scales, 0)
        scores = jnp.tanh(scores if rows.shifts is None else scores + over_slab(rows.shifts, 0))
        scales = plgpu.layout_cast(jnp.full(SLAB, block.softcap * LOG2_E, jnp.float32), BY_ROW)
    if seen is None:
        shift = _first(terms, Term.LOG_VALUE_SCALE)
        level = jnp.maximum(state.peak - _DEPTH, scores.max(axis=1) * scales + (shift - _HEADROOM))
        return scores * over_slab(scales, 0) + over_slab(shift - level, 0), level
    logits = scores * over_slab(scales, 0) + _each(terms, Term.LOG_VALUE_SCALE)
    logits = jnp.where(seen, logits, -jnp.inf)
    level = jnp.maximum(state.peak - _DEPTH, logits.max(axis=1) - _HEADROOM)
    return logits - over_slab(level, 0), level


def _partial_sums(x: jax.Array) -> jax.Array:
    """Of each row, in 8 parts, which takes no exchange between threads."""
    return functools.reduce(jnp.add, (x[:, i : i + _SUMS] for i in range(0, KEYS, _SUMS)))


def _add_values(
    block: _Block,
    stage: _Values,
    is_plain: bool,
    ping_pong: PingPongBarrier,
    exponents: jax.Array,
    level: jax.Array,
    state: _Softmax,
) -> _Softmax:
    """Adds a tile's P V, and the sum of its weights. `is_plain` if its keys share their terms."""
    weights = jnp.exp2(exponents)
    peak, decay = jnp.maximum(state.peak, level), jnp.exp2(state.level - level)
    factor, sums = jnp.exp2(level - peak), None
    if is_plain:
        factor *= _first(stage.terms, Term.INVERSE_VALUE_SCALE)
        sums = None if block.sums_weights else _partial_sums(weights)
    else:
        sums = _partial_sums(weights * _each(stage.terms, Term.INVERSE_VALUE_SCALE))
    weights, weighted = weights.astype(stage.v.dtype), []
    for i, before in enumerate(state.weighted):
        width, is_final = before.shape[1], i == len(state.weighted) - 1
        barriers = PingPongBarrier(
            None if i else ping_pong.own, ping_pong.next if is_final else None
        )
        rows = pl.ds(i * COLUMNS, width + _SUMS * (is_final and sums is None))
        product = tensor_core_product(
            weights, stage.v.at[:, rows], ping_pong=barriers, after_adds=True
        )
        weighted.append(before * over_slab(decay, 0, width) + product[:, :width])
    if sums is None:
        sums, factor = product[:, width:], factor * (1 / (_SUMS * _CONSTANT))
    total = state.total * over_slab(jnp.exp2(state.peak - peak), 0, _SUMS)
    return _Softmax(state.scores, peak, total + sums * over_slab(factor, 0, _SUMS), level, weighted)


def _store(block: _Block, run: Run, shifts: Any, state: _Softmax) -> None:
    """`shifts` are those that the logits still lack."""
    peak, total, rows = state.peak, state.total.sum(axis=1), pl.ds(run.slab * SLAB, SLAB)
    shifts = 0 if shifts is None else jnp.where(total == 0, 0, shifts)  # Padding may hold NaN.
    if block.sinks is not None:
        sink = block.sinks[run.head] * LOG2_E - shifts
        peak = jnp.maximum(peak, sink)
        total = total * jnp.exp2(state.peak - peak) + jnp.exp2(sink - peak)
    factor = jnp.exp2(state.level - peak) / jnp.where(total != 0, total, 1)
    buffers = block.buffers.at[lax.axis_index("warpgroup")]
    for i, part in enumerate(state.weighted):
        out, where = part * over_slab(factor, 0, part.shape[1]), (run.batch, rows, run.head)
        warpgroups.store_slab(out, buffers, block.out, where, run.zero + i * COLUMNS)
    lse = (peak + shifts) * math.log(2) + jnp.log(total)
    store_window(block.lse.at[run.batch, run.head, rows], (0,), BY_ROW, lse)


def _attend_run(block: _Block, ping_pong: PingPongBarrier, run: Run) -> None:
    steps = run.slab_steps()
    q, (scales, shifts) = _take_queries(block, run)
    unit = 1 / block.softcap if block.softcap else LOG2_E
    rows = _Rows(scales * (block.scale * unit), None if shifts is None else shifts * unit)
    widths = [min(COLUMNS, block.channels - i) for i in range(0, block.channels, COLUMNS)]
    take, give = PingPongBarrier(ping_pong.own, None), PingPongBarrier(None, ping_pong.next)

    def sit_out(step: jax.Array) -> None:
        for stream in block.keys, block.values:
            stream.wait(run.turn_of(step))
            stream.release(run.turn_of(step))
        ping_pong.sit_out()

    def scores_of(k: Ref, ping_pong: PingPongBarrier, pending: bool = False) -> jax.Array:
        depth = block.memory.q.shape[3]
        return tensor_core_product(
            q, k, depth=depth, ping_pong=ping_pong, after_adds=True, pending=pending
        )

    def add_tile(
        turn: jax.Array, state: _Softmax, is_plain: bool = False, is_last: bool = False
    ) -> _Softmax:
        stage, scores = block.values.stage(block.values.ring.slot(turn)), state.scores
        seen = None if is_plain else run.mask.sees(run.slab, stage.mask)
        next_keys = None if is_last else block.keys.wait(turn + 1)
        exponents, level = _exponents(block, stage.terms, rows, seen, state)
        if block.looks_ahead and is_last:
            ping_pong.take()
        elif block.looks_ahead:
            scores = scores_of(next_keys, take, pending=True)
        barriers = give if block.looks_ahead else ping_pong if is_last else take
        state = _add_values(block, stage, is_plain, barriers, exponents, level, state)
        if not is_last:
            scores = await_product(scores) if block.looks_ahead else scores_of(next_keys, give)
            block.keys.release(turn + 1)
        block.values.release(turn)
        return state._replace(scores=scores)

    def add_either(step: jax.Array, state: _Softmax) -> _Softmax:
        turn = run.turn_of(step)
        is_shared = block.values.wait(turn).terms[Term.IS_SHARED.value, 0] > 0
        if block.scale <= 0:  # The largest score is then not the largest logit.
            return add_tile(turn, state)
        return lax.cond(
            is_shared & (step >= steps.whole) & (step < steps.partial),
            functools.partial(add_tile, turn, is_plain=True),
            functools.partial(add_tile, turn),
            state,
        )

    pl.loop(run.first, steps.first)(sit_out)
    turn, zeros = run.turn_of(steps.first), plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), BY_ROW)
    first_keys = block.keys.wait(turn)
    ping_pong.take()
    weighted = list(map(warpgroups.zeros, widths))
    lowest, total = zeros + _LOWEST, warpgroups.zeros(_SUMS)
    state = _Softmax(scores_of(first_keys, give), lowest, total, lowest, weighted)
    block.keys.release(turn)
    state = lax.fori_loop(steps.first, steps.end - 1, add_either, state)
    if block.rounded is None:
        block.queries.release(0)
    turn = run.turn_of(steps.end - 1)
    block.values.wait(turn)
    state = add_tile(turn, state, is_last=True)
    pl.loop(steps.end, run.end)(sit_out)
    _store(block, run, None if block.softcap else rows.shifts, state)


def _kernel(
    problem: AttentionProblem, for_each_run: ForEachRun, inputs: Any, outputs: Any, **shared: Any
) -> None:
    block = _Block(problem.scale, problem.softcap, *inputs, *outputs, **shared)

    def attend() -> None:
        ping_pong = PingPongBarrier.start(lax.axis_index("warpgroup"), _SLABS)
        for_each_run(functools.partial(_attend_run, block, ping_pong))

    def copy() -> None:
        if block.sums_weights:
            _fill_constants(block)
        for_each_run(functools.partial(_copy_run, block))

    rings = [stream.ring for stream in (block.queries, block.keys, block.values)]
    warpgroups.specialize(_SLABS, rings, copy, attend)


def _scratch(arrays: Arrays, mask: Mask, out_dtype: np.dtype) -> dict[str, Any]:
    dim, dtype = arrays.q.shape[3], arrays.k.dtype

    def keys(stages: int) -> Any:
        return panels((stages,), KEYS, dim, dtype)

    def values(stages: int) -> _Values:
        terms = plgpu.SMEM((stages, len(Term), KEYS), jnp.float32)
        channels = round_up(arrays.v.shape[2], SLAB) + _SUMS * (dtype == E4M3)
        return _Values(panels((stages,), channels, KEYS, dtype), terms, mask.stages(stages))

    queries = panels((1,), _SLABS * SLAB, dim, arrays.q.dtype)
    rounded = None if arrays.q.dtype == dtype else panels((_SLABS,), SLAB, dim, dtype)
    buffers = warpgroups.store_buffers(_SLABS, out_dtype)
    # Values are held through the softmax, and keys only for their product.
    value_stages = most_stages(lambda n: (queries, rounded, buffers, keys(2), values(n)))
    key_stages = most_stages(lambda n: (queries, rounded, buffers, keys(n), values(value_stages)))
    streams = {"queries": queries, "keys": keys(key_stages), "values": values(value_stages)}
    streams = {name: Stream.scratch(each, _SLABS) for name, each in streams.items()}
    return streams | {"rounded": rounded, "buffers": buffers}


def run(problem: AttentionProblem, target: Target, dtype: np.dtype) -> Solution:
    """With products in `dtype`."""
    problem = problem.without_pages()
    length, heads = problem.q.length, (problem.batch, problem.q.heads)
    arrays, mask = to_arrays(problem, dtype, _SLABS * SLAB), make_mask(problem, _SLABS, KEYS)
    out_dtype = problem.out_dtype if problem.out_dtype.itemsize == 2 else np.dtype(np.float32)
    out, lse = launch_runs(
        functools.partial(_kernel, problem),
        (arrays, problem.sinks),
        [
            jax.ShapeDtypeStruct((*arrays.q.shape[:3], problem.value_dim), out_dtype),
            jax.ShapeDtypeStruct((*heads, round_up(length, _SLABS * SLAB)), jnp.float32),
        ],
        mask,
        (*heads, problem.group),
        target.multiprocessors,
        scratch_types=_scratch(arrays, mask, out_dtype),
        kernel_name="mxfp_flash",
    )
    out = problem.visibility.fill_invalid(out.astype(problem.out_dtype))
    return Solution(out, lse[..., :length])
