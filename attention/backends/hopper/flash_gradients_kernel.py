"""The kernels of flash attention's backward pass, in bf16.

One kernel holds queries and sums their gradient, and another holds keys and values. Neither needs
atomics, so the bits are the same each time.

A score's gradient is its weight times (dO . v - mean), where the mean is that of dO . v by the
weights. The forward pass's result gives that mean only for its own rounded weights, which would
bias every gradient. So the first kernel measures what is left over, and mends it for both.
Its own gradient it mends by an estimate. Where that could be poor, it runs a second time.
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

from mxfp._mosaic import warpgroups
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.transfers import store_window
from mxfp._mosaic.warpgroups import BY_ROW, fill_panels, load_vector, over_slab
from mxfp._mosaic.wgmma import PingPongBarrier, await_product, tensor_core_product
from mxfp.attention.backends.hopper.flash_inputs import load_centers
from mxfp.attention.backends.hopper.runs import (
    LOG2_E,
    ForEachRun,
    Run,
    Stream,
)
from mxfp.attention.backends.protocol import (
    AttentionProblem,
)

SLABS = 2
RUN = SLABS * SLAB
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


class Pair(NamedTuple):
    """Queries and the cotangent, or keys and values: [B, length, heads, H], or a tile of those."""

    scored: Any
    weighed: Any


class Rows(NamedTuple):
    """Of each query, as [B, N, 1, T]."""

    lse: Any  # In base 2. Without a softcap, it is less the shift.
    mean: Any
    shift: Any  # Over the softcap, if there are both.


class Extras(NamedTuple):
    """What only the queries' kernel reads."""

    shares: Any = None  # The sinks' weights, as `Rows`.
    centers: Any = None


class Stage(NamedTuple):
    tokens: Pair
    mask: Any
    rows: Rows | None  # If the tile holds queries.


@dataclasses.dataclass(frozen=True)
class _Block:
    """`repeats` is how many heads of the streamed tokens each step takes."""

    problem: AttentionProblem
    repeats: int
    held: Pair
    streamed: Pair
    rows: Rows
    own: Stream
    tiles: Stream
    buffers: Ref
    ping_pong: Any = None  # Of the warpgroups that multiply.

    def turn(self, run: Run, step: jax.Array) -> jax.Array:
        return run.turn_of(step) * self.repeats

    def take_slab(self) -> Pair:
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

    def fill(ring: Ring, slot: jax.Array, sources: Pair, place: Any, stage: Pair) -> None:
        for source, buffer in zip(sources, stage, strict=True):
            if buffer is not None:
                fill_panels(ring, slot, source, (run.batch, *place), run.zero, buffer)

    slot = block.own.ring.wait_empty(0)
    place = pl.ds(run.start, RUN), run.head if holds_queries else run.kv_head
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


def has_plain_keys(problem: AttentionProblem) -> bool:
    """Whether the keys have no format, whose error would hide that of bf16."""
    return not (problem.quantize_in_kernel or problem.k.format)


def _weights(
    problem: AttentionProblem, scores: jax.Array, rows: Rows, seen: jax.Array | None
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The weights, and the function from the logits' gradient to that of the scaled scores."""
    cap = problem.softcap
    if cap:
        scores *= problem.scale / cap
        scores = jnp.tanh(scores if rows.shift is None else scores + rows.shift)
    weights = jnp.exp2(scores * ((cap or problem.scale) * LOG2_E) - rows.lse)
    weights = weights if seen is None else jnp.where(seen, weights, 0)
    return weights, lambda x: x * (1 - scores * scores) if cap else x


def _products(block: _Block, own: Pair, tile: Pair) -> tuple[jax.Array, jax.Array | None]:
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


def sum_queries(block: _Block, extras: Extras, outputs: Any, run: Run) -> None:
    own, size = block.take_slab(), run.mask.tile
    place = run.batch, run.head, 0, pl.ds(run.slab * SLAB, SLAB)
    given = jax.tree.map(lambda ref: load_vector(ref.at[place], 0), block.rows)
    lse, mean, _ = given

    def add(stage: Stage, sees: Any, state: Any) -> Any:
        gradient, of_logits, of_scores = state
        scores, pulls = _products(block, own, stage.tokens)
        assert pulls is not None
        rows = jax.tree.map(lambda x: over_slab(x, 0, size), given)
        weights, uncap = _weights(block.problem, scores, rows, sees())
        slopes = weights * (pulls - rows.mean)
        if has_plain_keys(block.problem) and not block.problem.softcap:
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


def sum_keys(wanted: str, block: _Block, _: Extras, outputs: Any, run: Run) -> None:
    """`wanted` has "k", "v" or both."""
    own, size = block.take_slab(), run.mask.tile

    def add(stage: Stage, sees: Any, sums: dict[str, jax.Array]) -> Any:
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


def kernel(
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
            block, ping_pong=PingPongBarrier.start(lax.axis_index("warpgroup"), SLABS)
        )
        for_each_run(functools.partial(body, own, extras, outputs))

    copy = functools.partial(for_each_run, functools.partial(_copy_run, block))
    warpgroups.specialize(SLABS, [block.own.ring, block.tiles.ring], copy, multiply)
