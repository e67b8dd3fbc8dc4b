"""Which keys share a center: those that queries compare, such as the keys of one document.

A group is named by its first key. Padding that no query sees is in no group with a real key.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._arrays import ceil_div, iota, nominal
from mxfp.attention.backends.protocol import Span, Visibility

_MOST_COMPARISONS = 2**26  # In a row. Up to here, one launch compares ids faster than a sort.
_QUERIES_AT_ONCE = 1024
# A bias hides a key if it lies this far below the query's largest, or if it rounds the scores away.
_HIDING_GAP, _HIDING_BIAS = 2.0**12, -(2.0**29)


class Groups(NamedTuple):
    """The group of each query and key, as [B, length or 1, K or 1]. None if a row is one group."""

    queries: jax.Array | None
    keys: jax.Array | None


def _first_places(ids: jax.Array, among: jax.Array) -> jax.Array:
    """Where each of a row's `ids` first occurs `among` others. Any place, if it does not."""
    places = iota(among.shape[0])
    if nominal(ids.shape[0]) * nominal(among.shape[0]) <= _MOST_COMPARISONS:
        return jnp.where(ids[:, None] == among[None], places[None], len(among) - 1).min(axis=1)
    among, places = lax.sort((among, places), num_keys=2)
    return places.at[jnp.searchsorted(among, ids, method="scan_unrolled")].get(mode="clip")


def linked_groups(visibility: Visibility, bias: jax.Array | None, shape: tuple[int, ...]) -> Groups:
    """Two keys are linked if a query sees both. Each takes the least name that it is linked to."""
    batch, length, keys, kv_heads = shape
    heads = max(x.shape[1] for x in (visibility.mask, bias) if x is not None)
    names_shape = batch, kv_heads if heads > 1 else 1, keys
    size = jax.core.min_dim(_QUERIES_AT_ONCE, length)

    def seen_by(rows: Span, columns: Span, is_hidden: Any) -> jax.Array:
        """[B, K or 1, rows, columns], by any of a key head's query heads."""
        seen = visibility.sees(rows, columns, keys, heads)
        if bias is not None:
            part = columns.of(rows.of(bias, 2), 3).astype(jnp.float32)
            seen &= ~is_hidden(jnp.where(seen, part, -jnp.inf))
        seen = jnp.broadcast_to(seen, (batch, heads, rows.size, columns.size))
        return seen.reshape(*names_shape[:2], -1, *seen.shape[2:]).any(axis=2)

    def is_far_below(part: jax.Array) -> jax.Array:
        return part <= jnp.maximum(part.max(axis=3, keepdims=True) - _HIDING_GAP, _HIDING_BIAS)

    def link(index: jax.Array, names: Groups) -> Groups:
        assert names.queries is not None
        assert names.keys is not None
        rows = Span.at(index, size, length)
        seen = seen_by(rows, Span(0, keys), is_far_below)
        least = jnp.where(seen, names.keys[:, :, None], keys - 1).min(axis=3)
        of_keys = jnp.where(seen, least[..., None], names.keys[:, :, None]).min(axis=2)
        return Groups(lax.dynamic_update_slice_in_dim(names.queries, least, rows.start, 2), of_keys)

    def sweep(state: tuple[Groups, jax.Array]) -> tuple[Groups, jax.Array]:
        queries, names = lax.fori_loop(0, ceil_div(length, size), link, state[0])
        names = lax.fori_loop(  # Each step halves a chain of names, such as a window makes.
            0, nominal(keys).bit_length(), lambda _, x: jnp.take_along_axis(x, x, axis=2), names
        )
        return Groups(queries, names), (names != state[0].keys).any()

    # Mostly all queries see the first key, and then no more of a large mask or bias is read.
    first = seen_by(Span(0, length), Span(0, 1), lambda part: part <= -_HIDING_GAP)
    is_one_group = first.all(axis=2)
    of_queries = jnp.zeros((*names_shape[:2], length), jnp.int32)
    names = Groups(of_queries, jnp.where(is_one_group, 0, iota(keys)[None, None]))
    start = _compat.vary_like((names, ~is_one_group.all()), (visibility, bias))
    (of_queries, of_keys), _ = lax.while_loop(lambda state: state[1], sweep, start)
    return Groups(of_queries.mT, of_keys.mT)


def _after_padding(bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[B, 1, K or 1]: the first key after any that a bias hides from their own queries.

    Padding ends with a leap in the bias, which tells it from a steep slope such as ALiBi's.
    """
    batch, _, keys, kv_heads = shape
    places = iota(keys)
    own = bias.at[:, :, places, places].get(mode="clip").astype(jnp.float32)
    leaps = own - jnp.roll(own, 1, axis=2) >= _HIDING_GAP
    first = jnp.where(own[..., 0] <= -_HIDING_GAP, jnp.argmax(leaps, axis=2).astype(jnp.int32), 0)
    first = first.reshape(len(first), kv_heads if first.shape[1] > 1 else 1, -1).min(axis=2)
    return jnp.broadcast_to(first[:, None], (batch, 1, first.shape[1]))


def find_groups(visibility: Visibility, bias: jax.Array | None, shape: tuple[int, ...]) -> Groups:
    """`shape` is the batch, the queries, the keys and the key heads."""
    if visibility.mask is not None or (bias is not None and visibility.segments is not None):
        # A choice of blocks comes from the tokens, and so would let later ones count.
        return linked_groups(dataclasses.replace(visibility, blocks=None), bias, shape)
    if bias is not None:  # A bias seldom divides a row, and a loop makes a GPU wait for its host.
        return Groups(*[_after_padding(bias, shape)] * 2)
    if visibility.segments is None:
        return Groups(None, None)
    ids = visibility.segments
    return Groups(*(jax.vmap(_first_places)(x, ids[1])[..., None] for x in ids))
