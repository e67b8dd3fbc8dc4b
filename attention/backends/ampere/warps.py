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
from mxfp.attention.backends.ampere.merge import Softmaxes
from mxfp.attention.backends.ampere.queries import CHANNELS
from mxfp.attention.backends.ampere.streams import Stream
from mxfp.attention.backends.protocol import AttentionProblem, Visibility

KEYS, WARPS = 128, 4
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
    across: Callable[..., jax.Array] = registers.across_lanes,
) -> tuple[jax.Array, ...]:
    """A softmax's next top and total, the decay of its sum so far, and the new weights [2, keys].

    `across` reduces over the lanes that have a query's other scores.
    """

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
    new_top = jnp.maximum(top, across(jnp.maximum, registers.reduce(jnp.maximum, logits)))
    weights, decay = jnp.exp(logits - spread(new_top, logits)), jnp.exp(top - new_top)
    total = total * decay + registers.reduce(jnp.add, weights)
    return new_top, total, decay, jnp.where(seen, times(weights, keys.value_scales), 0)


def as_words(weights: jax.Array) -> jax.Array:
    return bf16x2.pack(regroup(lambda x: x.reshape(2, -1, 2), weights))


class _Values(NamedTuple):
    """What a thread loads for 32 keys, apart from the keys themselves."""

    keys: Keys
    positions: jax.Array
    words: jax.Array
    codes: Any


def _decode_values(v: Stream, values: _Values, live: Live) -> jax.Array:
    """[channels, 4], with two tokens in each word."""
    words, codes = finite_outside(live, v, values.positions, values.words, values.codes)
    words = bf16x2.interleave(regroup(lambda x: x.reshape(4, 2, -1), words))
    halves = [None if codes is None else regroup(lambda x, i=i: x[i::2], codes) for i in range(2)]
    return regroup(np.transpose, v.decode(words, *halves))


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

    def _keys(self, start: jax.Array, positions: jax.Array, slot: jax.Array) -> Keys:
        """The thread has the scores of the tokens whose values it loads."""
        return Keys(positions, self.k.load_row_scales(slot), self.v.load_row_scales(slot))

    def load_values(self, start: jax.Array, first_channel: jax.Array | int = 0) -> _Values:
        (_, g, t), count = registers.place(), self.width // 8
        positions = stack([start + t * 8 + i for i in range(8)])
        slot = self.v.slot(jnp.minimum(start, self._last_run()) + t * 8)
        keys, slots = self._keys(start, positions, slot), stack([slot + i for i in range(8)])
        return _Values(keys, positions, *self.v.load(slots, first_channel + g * count, count))

    @staticmethod
    def members() -> jax.Array:
        """The two queries whose scores and sums the thread has."""
        return queries.own_members()

    def read_queries(self, run: range) -> jax.Array:
        return queries.read(self.q, run, self.members())

    def score(self, q: jax.Array, keys: jax.Array) -> jax.Array:
        return fragments.mma(q, keys, registers.full((2, 4, 2), 0))

    def empty(self) -> Softmaxes:
        weighted = registers.full((2, self.width // 8, 2), 0)
        return Softmaxes(registers.full([2], LOWEST), registers.full([2], 0), weighted)

    def add(self, old: Softmaxes, scores: jax.Array, terms: Any, values: _Values) -> Softmaxes:
        given = scores, terms, values.keys, self.bounds
        top, total, decay, p = weigh(self.problem, old.tops, old.totals, *given)
        decoded, weighted = _decode_values(self.v, values, self.live), old.weighted
        weighted = fragments.mma(as_words(p), decoded, weighted * spread(decay, weighted))
        return Softmaxes(top, total, weighted)

    def result(self, softmax: Softmaxes) -> tuple[Softmaxes, jax.Array]:
        """With whole totals and [2, channels] of the sums, and the first of those channels."""
        sums = regroup(lambda x: x.mT.reshape(2, -1), softmax.weighted)
        totals = registers.across_lanes(jnp.add, softmax.totals)
        return Softmaxes(softmax.tops, totals, sums), registers.place()[2] * sums.shape[1]


class TurnedWarp(Warp):
    """Up to eight queries would leave half of each product's rows unused, so they are its columns.

    That halves the products, the softmax, and the registers of the sums.
    """

    _across = staticmethod(functools.partial(registers.across_lanes, lanes=8, apart=4))

    def _keys(self, start: jax.Array, positions: jax.Array, slot: jax.Array) -> Keys:
        """The thread has the scores of the keys that it loads."""
        slots = self.k.own_keys(jnp.minimum(start, self._last_run()))
        stored = self.k.tokens.row_scales, self.v.tokens.row_scales
        scales = jax.tree.map(lambda ref: accesses.take(ref, slots), stored)
        unpaged = Stream(self.k.tokens)  # Its slots are the keys' positions.
        return Keys(unpaged.own_keys(start), *scales)

    @staticmethod
    def members() -> jax.Array:
        return stack([registers.place()[2] * 2 + i for i in range(2)])

    def read_queries(self, run: range) -> jax.Array:
        return queries.read(self.q, run, stack([registers.place()[1]]))

    def score(self, q: jax.Array, keys: jax.Array) -> jax.Array:
        return _turned_product(keys, q, registers.full((2, 4), 0))

    def empty(self) -> Softmaxes:
        return super().empty()._replace(weighted=registers.full((2, self.width // 8), 0))

    def add(self, old: Softmaxes, scores: jax.Array, terms: Any, values: _Values) -> Softmaxes:
        given = scores, terms, values.keys, self.bounds, self._across
        top, total, decay, p = weigh(self.problem, old.tops, old.totals, *given)
        p = fragments.transpose(bf16x2.pack(regroup(lambda x: x.T[None], p)))
        decoded, weighted = _decode_values(self.v, values, self.live), old.weighted
        weighted = _turned_product(decoded, p, weighted * spread(decay, weighted))
        return Softmaxes(top, total, weighted)

    def result(self, softmax: Softmaxes) -> tuple[Softmaxes, jax.Array]:
        first = registers.place()[1] * softmax.weighted.shape[1]
        return softmax._replace(totals=self._across(jnp.add, softmax.totals)), first


def _turned_product(rows: jax.Array, queries: jax.Array, total: jax.Array) -> jax.Array:
    """`total` [2 queries, rows], plus the product of the words of `queries` [1, n] and `rows`."""

    def of_pair(pair: slice) -> jax.Array:
        a, start = regroup(lambda x: x[pair], rows), regroup(lambda x: x.T[pair, None], total)
        return fragments.mma(a, queries, start)

    products = [of_pair(slice(i, i + 2)) for i in range(0, len(rows), 2)]
    return regroup(lambda *xs: np.concatenate(xs)[:, 0].T, *products)


def attend_apart(own: Warp, publish_queries: Callable[[], None]) -> Any:
    """The softmax over the warp's keys of each tile. The first keys load as q is rounded."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    looks_ahead = k.element is not None  # bf16 leaves no registers for that.
    first = own.load_keys(own.start_of(own.begin, warp), channels) if looks_ahead else None
    publish_queries()
    q, terms = own.read_queries(channels), queries.read_terms(own.problem, own.q, own.members())

    def add_tile(step: jax.Array, state: Any) -> Any:
        """Values load while the keys are multiplied, and the next keys while the values are."""
        (softmax, loaded), start = state, own.start_of(step, warp)
        words, codes = loaded or own.load_keys(start, channels)
        values = own.load_values(start)
        if looks_ahead:
            registers.pin()
        scores = own.score(q, k.decode(words, codes, codes))
        if looks_ahead:
            loaded = own.load_keys(own.start_of(step + 1, warp), channels)
            registers.pin()
        return own.add(softmax, scores, terms, values), loaded

    return lax.fori_loop(own.begin, own.end, add_tile, (own.empty(), first))[0]


def attend_together(own: Warp, shared: Ref) -> Any:
    """The softmax over all the keys, for the warp's quarter of the values."""
    k, warp, channels = own.k, registers.place()[0], range(own.k.tokens.dim)
    terms = queries.read_terms(own.problem, own.q, own.members())

    def add_tile(step: jax.Array, softmax: Any) -> Any:
        scores = registers.full((2, 4, 2), 0)
        for run in (channels[i : i + CHANNELS] for i in channels[::CHANNELS]):
            words, codes = own.load_keys(own.start_of(step, warp), run)
            scores = fragments.mma(own.read_queries(run), k.decode(words, codes, codes), scores)
        accesses.publish(shared, regroup(np.ravel, scores))

        def add_keys_of(other: jax.Array, softmax: Any) -> Any:
            other = registers.full((), 0, jnp.int32) + other
            values = own.load_values(own.start_of(step, other), warp * own.width)
            return own.add(softmax, accesses.published_by(other, shared), terms, values)

        return lax.fori_loop(0, WARPS, add_keys_of, softmax)

    return lax.fori_loop(own.begin, own.end, add_tile, own.empty())
