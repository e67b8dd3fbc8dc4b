"""The flash kernel's backward pass, in bf16.

One kernel holds queries and sums their gradient, and another holds keys and values. Neither needs
atomics, so the bits are the same each time.

A score's gradient is its weight times (dO . v - mean), where the mean is that of dO . v by the
weights. The forward pass's result gives that mean only for its own rounded weights, which would
bias every gradient. So the first kernel measures what is left over, and mends it for both.
Its own gradient it mends by an estimate. Where that could be poor, it runs a second time.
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
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, pad_to_multiple, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.transfers import store_window
from mxfp._mosaic.warpgroups import BY_ROW, fill_panels, load_vector, over_slab, panels
from mxfp._mosaic.wgmma import PingPongBarrier, await_product, tensor_core_product
from mxfp._ops.routing.devices import Target
from mxfp.attention._centers import Centers, centered, centers_at, have_offsets, less
from mxfp.attention.backends.groups import find_groups
from mxfp.attention.backends.hopper.flash_inputs import load_centers, padded_centers
from mxfp.attention.backends.hopper.flash_rounding import as_rounded
from mxfp.attention.backends.hopper.masks import Mask, make_mask
from mxfp.attention.backends.hopper.runs import (
    ForEachRun,
    Run,
    Stream,
    launch_runs,
    most_stages,
)
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Gradients,
    Solution,
    Span,
    Visibility,
    anywhere,
    finite,
)

_SLABS = 2
_RUN = _SLABS * SLAB
_SUMS = 256  # The columns of gradients that a warpgroup has registers for.
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_LOG2_E = math.log2(math.e)


class _Tokens(NamedTuple):
    """Queries and the cotangent, or keys and values: [B, length, heads, H], or a tile of those."""

    scored: Any
    weighed: Any


class _Rows(NamedTuple):
    """Of each query, as [B, N, 1, T]."""

    lse: Any  # In base 2. Without a softcap, it is less the shift.
    mean: Any
    shift: Any  # Over the softcap, if there are both.


class _Extras(NamedTuple):
    """What only the queries' kernel reads."""

    shares: Any = None  # The sinks' weights, as `_Rows`.
    centers: Any = None


class _Stage(NamedTuple):
    tokens: _Tokens
    mask: Any
    rows: _Rows | None  # If the tile holds queries.


@dataclasses.dataclass(frozen=True)
class _Block:
    """`repeats` is how many heads of the streamed tokens each step takes."""

    problem: AttentionProblem
    repeats: int
    held: _Tokens
    streamed: _Tokens
    rows: _Rows
    own: Stream
    tiles: Stream
    buffers: Ref
    ping_pong: Any = None  # Of the warpgroups that multiply.

    def turn(self, run: Run, step: jax.Array) -> jax.Array:
        return run.turn_of(step) * self.repeats

    def take_slab(self) -> _Tokens:
        rows = pl.ds(lax.axis_index("warpgroup") * SLAB, SLAB)
        return jax.tree.map(lambda ref: ref.at[:, rows], self.own.wait(0))

    def sit_out(self, run: Run, first: jax.Array, end: jax.Array) -> None:
        @pl.loop(self.turn(run, first), self.turn(run, end))
        def _(turn: jax.Array) -> None:
            self.tiles.wait(turn)
            self.tiles.release(turn)
            self.ping_pong.sit_out()

    def store(self, run: Run, out: Ref, gradient: jax.Array) -> None:
        rows = run.batch, pl.ds(run.slab * SLAB, SLAB), run.head
        buffers = self.buffers.at[lax.axis_index("warpgroup")]
        warpgroups.store_slab(gradient, buffers, out, rows, run.zero)


def _copy_run(block: _Block, run: Run) -> None:
    holds_queries, size = block.tiles.buffers.rows is None, run.mask.tile

    def fill(ring: Ring, slot: jax.Array, sources: _Tokens, place: Any, stage: _Tokens) -> None:
        for source, buffer in zip(sources, stage, strict=True):
            if buffer is not None:
                fill_panels(ring, slot, source, (run.batch, *place), run.zero, buffer)

    slot = block.own.ring.wait_empty(0)
    place = pl.ds(run.start, _RUN), run.head if holds_queries else run.kv_head
    fill(block.own.ring, slot, block.held, place, block.own.stage(slot))

    @pl.loop(run.first, run.end)
    def _(step: jax.Array) -> None:
        tile, ring = run.mask.tile_at(run.number, step), block.tiles.ring

        @pl.loop(0, block.repeats)
        def _(repeat: jax.Array) -> None:
            slot, tokens = ring.wait_empty(block.turn(run, step) + repeat), pl.ds(tile * size, size)
            head = run.kv_head if holds_queries else run.head * block.repeats + repeat
            stage = block.tiles.stage(slot)
            fill(ring, slot, block.streamed, (tokens, head), stage.tokens)
            run.mask.fill(functools.partial(ring.fill, slot), tile, stage.mask)
            for source, buffer in zip(
                *map(jax.tree.leaves, (block.rows, stage.rows)), strict=False
            ):
                ring.fill(slot, source.at[run.batch, head, :, tokens], buffer)


def _weights(
    problem: AttentionProblem, scores: jax.Array, rows: _Rows, seen: jax.Array | None
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The weights, and the function from the logits' gradient to that of the scaled scores."""
    cap = problem.softcap
    if cap:
        scores *= problem.scale / cap
        scores = jnp.tanh(scores if rows.shift is None else scores + rows.shift)
    weights = jnp.exp2(scores * ((cap or problem.scale) * _LOG2_E) - rows.lse)
    weights = weights if seen is None else jnp.where(seen, weights, 0)
    return weights, lambda x: x * (1 - scores * scores) if cap else x


def _products(block: _Block, own: _Tokens, tile: _Tokens) -> tuple[jax.Array, jax.Array | None]:
    """q . k, and dO . v if the slab has its side of that."""
    depth = block.held.scored.shape[3]
    if own.weighed is None:
        return tensor_core_product(
            own.scored, tile.scored, depth=depth, ping_pong=block.ping_pong
        ), None
    scores = tensor_core_product(
        own.scored,
        tile.scored,
        depth=depth,
        pending=True,
        after_adds=True,
        ping_pong=PingPongBarrier(block.ping_pong.own, None),
    )
    pulls = tensor_core_product(
        own.weighed,
        tile.weighed,
        depth=block.held.weighed.shape[3],
        ping_pong=PingPongBarrier(None, block.ping_pong.next),
    )
    return await_product(scores), pulls


def _over_steps(block: _Block, run: Run, add: Callable[..., Any], state: Any) -> tuple[Any, Any]:
    """Folds `add(stage, seen, state)` over a slab's tiles. Gives the last turn too, unreleased."""
    steps = run.slab_steps()
    whole, partial, end = (block.turn(run, step) for step in steps[1:])

    def add_tile(is_whole: bool, turn: jax.Array, state: Any) -> Any:
        stage = block.tiles.wait(turn)
        state = add(stage, lambda: None if is_whole else run.mask.sees(run.slab, stage.mask), state)
        pl.when(turn != end - 1)(lambda: block.tiles.release(turn))
        return state

    def add_either(turn: jax.Array, state: Any) -> Any:
        branches = (functools.partial(add_tile, is_whole, turn) for is_whole in (True, False))
        return lax.cond((turn >= whole) & (turn < partial), *branches, state)

    block.sit_out(run, run.first, steps.first)
    state = lax.fori_loop(block.turn(run, steps.first), end, add_either, state)
    block.own.release(0)
    return state, steps.end


class _Sums(NamedTuple):
    """Over the keys of each query: their weights, and their slopes."""

    weights: Any
    slopes: Any

    def add(self, weights: jax.Array, slopes: jax.Array) -> "_Sums":
        return _Sums(self.weights + weights.sum(axis=1), self.slopes + slopes.sum(axis=1))


def _sum_queries(block: _Block, extras: _Extras, outputs: Any, run: Run) -> None:
    own, size = block.take_slab(), run.mask.tile
    place = run.batch, run.head, 0, pl.ds(run.slab * SLAB, SLAB)
    given = jax.tree.map(lambda ref: load_vector(ref.at[place], 0), block.rows)
    lse, mean, _ = given

    def add(stage: _Stage, sees: Any, state: Any) -> Any:
        gradient, of_logits, of_scores = state
        scores, pulls = _products(block, own, stage.tokens)
        assert pulls is not None
        rows = jax.tree.map(lambda x: over_slab(x, 0, size), given)
        weights, uncap = _weights(block.problem, scores, rows, sees())
        slopes = weights * (pulls - rows.mean)
        if _is_plain(block.problem) and not block.problem.softcap:
            slopes = slopes.astype(_BF16).astype(_F32)  # So that their rounding is mended too.
        of_logits, slopes = of_logits.add(weights, slopes), uncap(slopes)
        of_scores = of_scores and of_scores.add(uncap(weights), slopes)
        gradient = tensor_core_product(
            slopes.astype(_BF16), stage.tokens.scored, gradient, by_rows=True, after_adds=True
        )
        return gradient, of_logits, of_scores

    width, zeros = _width(own.scored), plgpu.layout_cast(jnp.zeros(SLAB, _F32), BY_ROW)
    empty = _Sums(zeros, zeros)
    (gradient, of_logits, of_scores), end = _over_steps(
        block, run, add, (warpgroups.zeros(width), empty, empty if block.problem.softcap else None)
    )
    of_scores = of_scores or of_logits
    share = zeros if extras.shares is None else load_vector(extras.shares.at[place], 0)
    total = jnp.where(of_logits.weights + share > 0, of_logits.weights + share, 1)
    error = (of_logits.slopes - share * mean) / total
    surplus = error * of_scores.weights
    # The error has put some of the mean key into the gradient. That matters if the keys share an
    # offset, and then those of the last tile stand for them all.
    last = block.turn(run, end) - 1
    stage = block.tiles.stage(block.tiles.ring.slot(last))
    seen = run.mask.sees(run.slab, stage.mask).astype(_F32)
    amends = seen * over_slab(-surplus / jnp.maximum(seen.sum(axis=1), 1), 0, size)
    gradient = tensor_core_product(
        amends.astype(_BF16), stage.tokens.scored, gradient, by_rows=True
    )
    block.tiles.release(last)
    block.sit_out(run, end, run.end)
    if extras.centers is not None:
        centers = load_centers(extras.centers, run, 0, width)
        gradient += centers * over_slab(of_scores.slopes - surplus, 0, width)
    block.store(run, outputs[0], gradient * over_slab(block.problem.scale / total, 0, width))
    for ref, mended in zip(outputs[1:], (lse + jnp.log2(total), mean + error), strict=True):
        store_window(ref.at[place], (0,), BY_ROW, mended)


def _sum_keys(wanted: str, block: _Block, _: _Extras, outputs: Any, run: Run) -> None:
    """`wanted` has "k", "v" or both."""
    own, size = block.take_slab(), run.mask.tile

    def add(stage: _Stage, sees: Any, sums: dict[str, jax.Array]) -> Any:
        assert stage.rows is not None
        scores, pulls = _products(block, own, stage.tokens)
        rows = jax.tree.map(lambda ref: over_slab(load_vector(ref.at[0], 1), 1, size), stage.rows)
        weights, uncap = _weights(block.problem, scores, rows, sees())
        factors = {"v": (weights.astype(_BF16), stage.tokens.weighed)}
        if pulls is not None:
            factors["k"] = uncap(weights * (pulls - rows.mean)).astype(_BF16), stage.tokens.scored
        sums = {
            name: tensor_core_product(
                *factors[name],
                sums[name],
                by_rows=True,
                pending=name != wanted[-1],
                after_adds=name == wanted[0],
            )
            for name in wanted
        }
        return {n: x if n == wanted[-1] else await_product(x) for n, x in sums.items()}

    widths = dict(zip("kv", map(_width, block.tiles.buffers.tokens), strict=True))
    sums, end = _over_steps(block, run, add, {n: warpgroups.zeros(widths[n]) for n in wanted})
    block.tiles.release(block.turn(run, end) - 1)
    block.sit_out(run, end, run.end)
    for name, out in zip(wanted, outputs, strict=True):
        block.store(run, out, sums[name] * block.problem.scale if name == "k" else sums[name])


def _width(stack: Ref) -> int:
    return stack.shape[-3] * stack.shape[-1]


def _kernel(
    problem: AttentionProblem,
    repeats: int,
    body: Callable[..., None],
    for_each_run: ForEachRun,
    inputs: Any,
    outputs: Any,
    **shared: Any,
) -> None:
    *memory, extras = inputs
    block = _Block(problem, repeats, *memory, **shared)

    def multiply() -> None:
        own = dataclasses.replace(
            block, ping_pong=PingPongBarrier.start(lax.axis_index("warpgroup"), _SLABS)
        )
        for_each_run(functools.partial(body, own, extras, outputs))

    copy = functools.partial(for_each_run, functools.partial(_copy_run, block))
    warpgroups.specialize(_SLABS, [block.own.ring, block.tiles.ring], copy, multiply)


def _scratch(
    held: _Tokens, streamed: _Tokens, mask: Mask, streamed_rows: _Rows | None, dtype: np.dtype
) -> dict[str, Any] | None:
    """None if two stages do not fit."""

    def stacks(tokens: _Tokens, stages: int, rows: int) -> _Tokens:
        return jax.tree.map(lambda x: panels((stages,), rows, x.shape[3], _BF16), tokens)

    def tiles(stages: int) -> _Stage:
        rows = jax.tree.map(lambda _: plgpu.SMEM((stages, 1, mask.tile), _F32), streamed_rows)
        return _Stage(stacks(streamed, stages, mask.tile), mask.stages(stages), rows)

    own, buffers = stacks(held, 1, _RUN), warpgroups.store_buffers(_SLABS, dtype, slots=1)
    if (stages := most_stages(lambda n: (own, buffers, tiles(n)))) < 2:
        return None
    streams = {"own": Stream.scratch(own, _SLABS), "tiles": Stream.scratch(tiles(stages), _SLABS)}
    return streams | {"buffers": buffers}


def _launch(
    problem: AttentionProblem,
    target: Target,
    body: Callable[..., None],
    inputs: tuple[_Tokens, _Tokens, _Rows, _Extras],
    outputs: list[jax.ShapeDtypeStruct],
    largest_tile: int,
) -> list[jax.Array]:
    holds_queries, heads = body is _sum_queries, outputs[0].shape[2]
    streamed_rows = None if holds_queries else inputs[2]
    for tile in largest_tile, largest_tile // 2:
        mask = make_mask(problem, _SLABS, tile, holds_queries)
        if scratch := _scratch(*inputs[:2], mask, streamed_rows, outputs[0].dtype):
            break
    return launch_runs(
        functools.partial(_kernel, problem, problem.q.heads // heads, body),
        inputs,
        outputs,
        mask,
        (problem.batch, heads, heads // problem.k.heads),
        target.multiprocessors,
        grows=holds_queries,
        scratch_types=scratch,
        kernel_name=f"mxfp_flash_{'query' if holds_queries else 'key'}_gradients",
    )


def _operands(problem: AttentionProblem) -> list[jax.Array]:
    """q, k and v [B, length, heads, H] in bf16, rounded as the forward pass rounded them."""
    if problem.centers.pending:
        k = centered(problem.k.values, problem.centers.firsts)
        problem = dataclasses.replace(problem, k=dataclasses.replace(problem.k, values=k))
    tiles = problem.q.tile(_F32), *problem.keys_and_values(Span(0, problem.key_count), _F32)
    q, k, v = (tile.dequantize().swapaxes(1, 2) for tile in tiles)
    floats = (
        as_rounded(q, k, v, problem.quantize_in_kernel) if problem.quantize_in_kernel else (q, k, v)
    )
    q, k, v = (x.astype(_BF16) for x in floats)
    is_copied = problem.quantize_in_kernel or problem.q.format
    return [finite(q) if is_copied or _may_see_nothing(problem) else q, k, v]


def _may_see_nothing(problem: AttentionProblem) -> bool:
    """Whether some queries may be padding."""
    visibility = problem.visibility
    is_oblong = problem.q.length > problem.key_count and visibility.left is not None
    others = dataclasses.replace(visibility, segments=None)
    has_two_ids = visibility.segments is not None and not visibility.shares_ids
    return is_oblong or has_two_ids or bool(jax.tree.leaves(others))


def _is_plain(problem: AttentionProblem) -> bool:
    """Whether the keys have no format, whose error would hide that of bf16."""
    return not (problem.quantize_in_kernel or problem.k.format)


def _sees_last_tile(visibility: Visibility) -> bool:
    """Whether each query that sees a key surely sees one in the last tile of its slab."""
    if visibility.blocks is not None:
        return False
    if visibility.right == 0 and visibility.newest is None:
        return visibility.segments is None or visibility.shares_ids
    return visibility.segments is None and visibility.left is None and visibility.right is None


def _with_centers(problem: AttentionProblem) -> AttentionProblem:
    """Centers plain keys in the heads where they have offsets, and so lose no bits by it."""
    k, shape = problem.k.values, (problem.batch, problem.q.length, problem.key_count)
    groups = find_groups(problem.visibility, None, (*shape, problem.k.heads))
    of_queries, of_keys = (
        jnp.where(have_offsets(k, 5)[:, None, :, None], centers_at(k, firsts), 0)
        for firsts in groups
    )
    keys = dataclasses.replace(problem.k, values=less(k, of_keys))
    return dataclasses.replace(problem, k=keys, centers=Centers(vectors=of_queries.swapaxes(1, 2)))


def _head_splits(problem: AttentionProblem, target: Target) -> int:
    """Into how many parts a key head's query heads go, so that there are runs enough for all."""
    runs = problem.batch * problem.k.heads * ceil_div(problem.key_count, _RUN)
    divisors = [n for n in range(1, problem.group + 1) if problem.group % n == 0]
    return next((n for n in divisors if n * runs >= 2 * target.multiprocessors), problem.group)


def gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    # Or XLA dequantizes during the forward pass, and keeps that in memory.
    problem, cotangent = lax.optimization_barrier((problem, cotangent))
    is_plain, is_mended = _is_plain(problem), _sees_last_tile(problem.visibility)
    if is_plain and not (is_mended or problem.k.head_major or problem.q.format):
        problem = _with_centers(problem)
    q, k, v = _operands(problem)
    queries, keys = _Tokens(q, cotangent.astype(_BF16)), _Tokens(k, v)

    def by_row(x: jax.Array) -> jax.Array:
        return pad_to_multiple(x, {2: _RUN})[:, :, None]

    def result(x: jax.Array, heads: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        shape = (*x.shape[:2], heads, x.shape[3])
        return jax.ShapeDtypeStruct(shape, dtype if dtype.itemsize == 2 else _F32)

    lse, shifts = solution.lse, None if problem.shifts is None else finite(problem.shifts)
    if shifts is not None:
        lse, shifts = (lse, shifts / problem.softcap) if problem.softcap else (lse - shifts, None)
    rows = jax.tree.map(by_row, _Rows(lse * _LOG2_E, solution.row_term(cotangent), shifts))
    shares = None if problem.sinks is None else by_row(solution.shares_of(problem.sinks))
    extras = _Extras(shares, padded_centers(problem, _RUN))

    def sum_queries(rows: _Rows) -> tuple[jax.Array, _Rows]:
        outputs = [jax.ShapeDtypeStruct(rows.lse.shape, _F32)] * 2
        outputs.insert(0, result(q, problem.q.heads, problem.q.dtype))
        inputs, tile = (queries, keys, rows, extras), 128 if problem.q.dim <= 128 else 64
        dq, lse, mean = _launch(problem, target, _sum_queries, inputs, outputs, tile)
        return dq, _Rows(lse, mean, rows.shift)

    def mended_where(heads: jax.Array, rows: _Rows) -> _Rows:
        each = heads.repeat(problem.group, axis=1)[:, :, None, None]
        return jax.tree.map(functools.partial(jnp.where, each), sum_queries(rows)[1], rows)

    if not is_mended:
        _, rows = sum_queries(rows)
    elif is_plain:  # No format's error hides what the estimate misses.
        heads = solution.blurs_row_term(problem.k.heads)
        rows = lax.cond(anywhere(heads), mended_where, lambda _, rows: rows, heads, rows)
    dq, mended = sum_queries(rows)

    splits, sums = _head_splits(problem, target), dict[str, jax.Array]()
    dtype = problem.k.dtype if splits == 1 else _F32
    fit_together = round_up(k.shape[3], SLAB) + round_up(v.shape[3], SLAB) <= _SUMS
    for wanted in ["kv"] if fit_together else ["k", "v"]:
        held = keys if "k" in wanted else keys._replace(weighed=None)
        outputs = [result(k if n == "k" else v, problem.k.heads * splits, dtype) for n in wanted]
        body, inputs = functools.partial(_sum_keys, wanted), (held, queries, mended, _Extras())
        sums.update(zip(wanted, _launch(problem, target, body, inputs, outputs, SLAB), strict=True))
    dk, dv = (sums[n].reshape(*k.shape[:3], splits, -1).sum(axis=3) for n in "kv")
    return Gradients(dq, dk, dv, None).cast_for(problem)
