"""The decode kernel's loop over tiles of 128 keys.

Each warp has 32 keys of a tile, and a softmax of its own. Threads load the cache straight into
registers, and decode it there.

A warp has no room to sum wider values than 128, such as a latent's. There the warps share their
scores, and each sums a quarter of the channels over the whole tile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._mosaic import accesses, bf16x2, fragments, registers
from mxfp._mosaic.indices import div_up, even_share
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp.attention.backends.ampere import queries
from mxfp.attention.backends.ampere.streams import Stream
from mxfp.attention.backends.protocol import AttentionProblem, Visibility

KEYS, WARPS, CHANNELS = 128, 4, 128
LOWEST = -1e30


class Tiles(NamedTuple):
    """The only tiles that each run of queries reads: [B, K, runs, ...], or one run's."""

    ids: Any  # Padded with -1.
    count: Any  # [1]


class Keys(NamedTuple):
    """Of each key whose scores a thread has."""

    positions: jax.Array
    scales: Any
    value_scales: Any


class Live(NamedTuple):
    """The first key that a block's queries see, and one past their last."""

    first: jax.Array
    end: jax.Array
    has_window: bool


def of_row(tree: Any, row: jax.Array) -> Any:
    return jax.tree.map(lambda ref: ref[row] if ref.ndim == 1 else ref.at[row], tree)


def live_keys(visibility: Visibility, bounds: list[tuple[jax.Array, jax.Array]]) -> Live:
    end = functools.reduce(jnp.maximum, (high for _, high in bounds))
    first = functools.reduce(jnp.minimum, (low for low, _ in bounds), end)
    return Live(first, end, visibility.left is not None)


def share_of_tiles(live: Live, size: int, splits: int, split: jax.Array) -> tuple[Any, Any]:
    """This block's first tile of `size` keys, and one past its last."""
    first = lax.div(live.first, size)
    begin, end = even_share(div_up(live.end, size) - first, splits, split)
    return first + begin, first + end


def finite_outside(live: Live, v: Stream, keys: jax.Array, words: jax.Array, codes: Any) -> Any:
    """The words and codes of values, such that those that are not `live` decode to no NaN."""

    def only_live(x: jax.Array) -> jax.Array:
        at = spread(keys, x)
        return jnp.where(
            (at >= live.first) & (at < live.end) if live.has_window else at < live.end, x, 0
        )

    return words if v.element else only_live(words), None if codes is None else only_live(codes)


def weigh(
    problem: AttentionProblem,
    top: jax.Array,
    total: jax.Array,
    scores: jax.Array,
    terms: list[jax.Array],
    keys: Keys,
    bounds: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, ...]:
    """A softmax's next top and total, the decay of its sum so far, and the new weights' words."""

    def times(x: jax.Array, scales: jax.Array | None) -> jax.Array:
        return x if scales is None else x * spread(scales, x, axis=1)

    logits, (q_scales, *shifts) = (
        times(regroup(lambda x: x.reshape(2, -1), scores), keys.scales),
        terms,
    )
    logits *= spread(q_scales, logits)
    if shifts:
        logits += spread(shifts[0], logits)
    if cap := problem.softcap:
        logits = cap * jnp.tanh(logits * (1 / cap))
    low, high = (spread(bound, logits) for bound in bounds)
    at = spread(keys.positions, logits, axis=1)
    seen = (at >= low) & (at < high)
    logits = jnp.where(seen, logits, -jnp.inf)
    new_top = jnp.maximum(
        top, registers.across_lanes(jnp.maximum, registers.reduce(jnp.maximum, logits))
    )
    weights, decay = jnp.exp(logits - spread(new_top, logits)), jnp.exp(top - new_top)
    total = total * decay + registers.reduce(jnp.add, weights)
    weights = jnp.where(seen, times(weights, keys.value_scales), 0)
    return new_top, total, decay, bf16x2.pack(regroup(lambda x: x.reshape(2, -1, 2), weights))


class _Values(NamedTuple):
    """What a thread loads for 32 keys, apart from the keys themselves."""

    keys: Keys
    words: jax.Array
    codes: Any


def _decode_values(v: Stream, values: _Values, live: Live) -> jax.Array:
    """Two tokens in each word."""
    words, codes = finite_outside(live, v, values.keys.positions, values.words, values.codes)
    words = bf16x2.interleave(regroup(lambda x: x.reshape(4, 2, -1), words))
    if codes is None:
        return v.decode(words, None, None)
    return v.decode(words, regroup(lambda x: x[::2], codes), regroup(lambda x: x[1::2], codes))


@dataclasses.dataclass(frozen=True)
class Warp:
    """Its softmax is the top, the total, and the weighted sum of `width` channels of the values."""

    q: Ref
    tiles: Tiles | None
    k: Stream
    v: Stream
    problem: AttentionProblem
    width: int
    begin: jax.Array
    end: jax.Array
    live: Live
    bounds: tuple[jax.Array, jax.Array]

    def start_of(self, step: jax.Array, warp: jax.Array) -> jax.Array:
        step, tiles = jnp.maximum(jnp.minimum(step, self.end - 1), 0), self.tiles
        return (step if tiles is None else jnp.maximum(tiles.ids[step], 0)) * KEYS + warp * 32

    def _last_run(self) -> jax.Array:
        """Where the last 32 live keys start. Later ones are masked, so warps reread these."""
        return jnp.maximum(self.live.end - 1, 0) & -32

    def load_keys(self, start: jax.Array, run: range) -> tuple[jax.Array, Any]:
        return self.k.load_keys(jnp.minimum(start, self._last_run()), run)

    def load_values(self, start: jax.Array, first_channel: jax.Array | int = 0) -> _Values:
        (_, g, t), count = registers.place(), self.width // 8
        keys = stack([start + t * 8 + i for i in range(8)])
        slot = self.v.slot(jnp.minimum(start, self._last_run()) + t * 8)
        scales = self.k.load_row_scales(slot), self.v.load_row_scales(slot)
        slots = stack([slot + i for i in range(8)])
        return _Values(Keys(keys, *scales), *self.v.load(slots, first_channel + g * count, count))

    def empty(self) -> Any:
        weighted = registers.full((2, self.width // 8, 2), 0)
        return registers.full([2], LOWEST), registers.full([2], 0), weighted

    def add(self, softmax: Any, scores: jax.Array, terms: list[jax.Array], values: _Values) -> Any:
        top, total, weighted = softmax
        top, total, decay, p = weigh(
            self.problem, top, total, scores, terms, values.keys, self.bounds
        )
        decoded = regroup(np.transpose, _decode_values(self.v, values, self.live))
        return top, total, fragments.mma(p, decoded, weighted * spread(decay, weighted))


def attend_apart(own: Warp, publish_queries: Callable[[], None]) -> Any:
    """The softmax over the warp's keys of each tile. The first keys load as q is rounded."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    looks_ahead = k.element is not None  # bf16 leaves no registers for that.
    first = own.load_keys(own.start_of(own.begin, warp), channels) if looks_ahead else None
    publish_queries()
    q, terms = queries.read(own.q, channels), queries.read_terms(own.problem, own.q)

    def add_tile(step: jax.Array, state: Any) -> Any:
        """Values load while the keys are multiplied, and the next keys while the values are."""
        (softmax, loaded), start = state, own.start_of(step, warp)
        words, codes = loaded or own.load_keys(start, channels)
        values = own.load_values(start)
        if looks_ahead:
            registers.pin()
        scores = fragments.mma(q, k.decode(words, codes, codes), registers.full((2, 4, 2), 0))
        if looks_ahead:
            loaded = own.load_keys(own.start_of(step + 1, warp), channels)
            registers.pin()
        return own.add(softmax, scores, terms, values), loaded

    return lax.fori_loop(own.begin, own.end, add_tile, (own.empty(), first))[0]


def attend_together(own: Warp, shared: Ref) -> Any:
    """The softmax over all the keys, for the warp's quarter of the values."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    terms = queries.read_terms(own.problem, own.q)

    def add_tile(step: jax.Array, softmax: Any) -> Any:
        scores = registers.full((2, 4, 2), 0)
        for run in (channels[i : i + CHANNELS] for i in channels[::CHANNELS]):
            words, codes = own.load_keys(own.start_of(step, warp), run)
            q = queries.read(own.q, run)
            scores = fragments.mma(q, k.decode(words, codes, codes), scores)
        accesses.publish(shared, regroup(np.ravel, scores))

        def add_keys_of(other: jax.Array, softmax: Any) -> Any:
            other = registers.full((), 0, jnp.int32) + other
            values = own.load_values(own.start_of(step, other), warp * own.width)
            return own.add(softmax, accesses.published_by(other, shared), terms, values)

        return lax.fori_loop(0, WARPS, add_keys_of, softmax)

    return lax.fori_loop(own.begin, own.end, add_tile, own.empty())
