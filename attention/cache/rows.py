"""What a `KVCache` does to its rows, after it has checked whatever is concrete.

A row holds the tokens from `first_held` up to its length. In a ring, token i lies in slot i modulo
the slots. What cannot be done to a row marks it as `overflowed`, and reaches no other row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mxfp._arrays import iota, pad_to_multiple, round_up
from mxfp._numerics.encoding import loadable
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Placement
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.labels import Shard
from mxfp._ops.sharding.layers import LayerRun
from mxfp.attention._sharding import labels, results_like, sharded_like, token_labels
from mxfp.attention._tokens import Tokens, rotate
from mxfp.attention.backends.appending import APPEND, Append, Appended, Rows, center_keys, rounds
from mxfp.attention.cache import storage as _storage
from mxfp.attention.cache.storage import TILE

Cache = Any  # A KVCache, whose module imports this one.


def first_held(cache: Cache) -> jax.Array:
    return jnp.zeros_like(cache.lengths) if cache.oldest is None else cache.oldest


class _Write(LayerRun):
    updates = True

    def __call__(self, shard: Shard, problem: Append, *new: Tokens) -> Appended:
        return self.route.choice(shard).run(dataclasses.replace(problem, new=list(new)))


def _in_keys(cache: Cache) -> int:
    return cache.value_dim if cache.stored_values is None else 0


def _centered(cache: Cache, k: Any, placement: Placement) -> tuple[Any, jax.Array]:
    """New keys less their rows' centers, and those centers, for where no kernel does it."""
    center, lengths = cache.stored_center, cache.lengths

    def of_floats(k: jax.Array, center: jax.Array, lengths: jax.Array) -> Any:
        k, center = center_keys(loadable(k), center, lengths, _in_keys(cache))
        return k, center.swapaxes(1, 2)

    if not isinstance(k, QTensor):
        k, center = sharded_like(k, of_floats, k, center, lengths)
        return k, center.swapaxes(1, 2)

    # They are rounded already, so they start no center, and keep their bits if a row has none.
    def rest(k: QTensor, center: jax.Array, lengths: jax.Array) -> Any:
        center = jnp.where(lengths[:, None, None, None] == 0, 0, center.swapaxes(1, 2))
        return k.dequantize(jnp.float32) - center, center, (center != 0).any(axis=3, keepdims=True)

    def choose(is_centered: jax.Array, *leaves: list[jax.Array]) -> list[jax.Array]:
        return [jnp.where(is_centered, x, y) for x, y in zip(*leaves, strict=True)]

    floats, center, is_centered = sharded_like(k, rest, k, center, lengths)
    again, given = (_storage.like(cache.stored_keys, x, placement) for x in (floats, k))
    leaves = sharded_like(k, choose, is_centered, *map(jax.tree.leaves, (again, given)))
    return jax.tree.unflatten(jax.tree.structure(given), leaves).tensor(), center.swapaxes(1, 2)


def _problem(
    cache: Cache, k: Any, v: Any, center: Any, lengths: Any, placement: Placement
) -> Append:
    stored, length = [x for x in (cache.stored_keys, cache.stored_values) if x], k.shape[1]
    rotates = bool(cache.hadamard and cache.format)
    if rotates and not rounds(cache.stored_keys, length):
        k, rotates = rotate(k), False

    def prepared(old: Tokens, x: Any) -> Tokens:
        if isinstance(x, jax.Array) and rounds(old, length):
            return Tokens.holding(loadable(x))
        return _storage.like(old, x, placement)

    new, rows = list(map(prepared, stored, (k, v))), Rows(cache.lengths, cache.oldest)
    state = rows, cache.newest, cache.overflowed, center
    return Append(stored, new, *state, lengths, length, cache.capacity, _in_keys(cache), rotates)


@jax.jit(static_argnums=4)
def append(cache: Cache, k: Any, v: Any, lengths: jax.Array | None, placement: Placement) -> Cache:
    k, v = _storage.admitted(cache.stored_keys, k, v)
    center = pending = cache.stored_center
    is_left_as_floats = isinstance(k, jax.Array) and rounds(cache.stored_keys, k.shape[1])
    if center is not None and not is_left_as_floats:
        (k, center), pending = _centered(cache, k, placement), None
    problem = _problem(cache, k, v, pending, lengths, placement)
    route = APPEND.route(problem, placement, "auto")
    stored, new = (list(map(token_labels, x)) for x in (problem.stored, problem.new))
    # As arguments of their own, the new tokens have a say in how the result is sharded.
    rest = dataclasses.replace(problem, new=[])
    names = dataclasses.replace(labels(rest, "b"), stored=stored, center=labels(pending, "bn"))
    results = results_like(problem.before, names.before)
    after = _Write(route).bind((rest, *problem.new), (names, *new), results)
    return dataclasses.replace(
        cache,
        stored_keys=after.stored[0],
        stored_values=cache.stored_values and after.stored[1],
        stored_center=center if pending is None else after.center,
        overflowed=after.overflowed,
        newest=after.newest,
        **after.rows._asdict(),
    )


def _keeping_shardings(fn: Callable[..., Any]) -> Callable[..., Any]:
    """On an Explicit mesh, shards each leaf of the result as that leaf of the first argument is."""

    @functools.wraps(fn)
    def run(first: Any, *rest: Any, **sizes: int) -> Any:
        work, mesh = functools.partial(fn, **sizes), meshes.mesh_of((first, rest))
        if not mesh.explicit_axes:
            return work(first, *rest)

        def specs_of(result: Any) -> Any:
            leaves, tree = jax.tree.flatten(result)
            pairs = zip(leaves, jax.tree.leaves(first), strict=True)
            specs = [meshes.leaf_specs(new, meshes.spec_of(old), mesh) for new, old in pairs]
            return jax.tree.unflatten(tree, specs)

        return meshes.with_result_specs(work, mesh, specs_of, first, *rest)

    return run


def _run_from(starts: jax.Array, count: int) -> jax.Array:
    return starts[:, None] + iota(count)[None]


@jax.jit(static_argnames="count")
@_keeping_shardings
def in_order(stored: Any, oldest: jax.Array, *, count: int) -> Any:
    """`count` slots of a ring's keys or values, from its oldest token on."""
    return stored and stored.take(_run_from(oldest, count) % stored.length)


def as_stored(tokens: Tokens | None, oldest: jax.Array | None) -> Tokens | None:
    """Inverts `in_order`, and pads to whole tiles."""
    if tokens is None:
        return None
    padded = jax.tree.map(lambda leaf: pad_to_multiple(leaf, {2: TILE}), tokens.arranged(True))
    return padded if oldest is None else in_order(padded, -oldest, count=padded.length)


def _relaid(cache: Cache, like: Cache, slots: int) -> Cache:
    """`cache`, with so many `slots`, and the capacity and the window of `like`."""
    first, is_ring = first_held(cache), like.window is not None
    start = jnp.maximum(first, cache.lengths - like.capacity) if is_ring else 0 * first
    tokens = start[:, None] + _run_from(-start, slots) % slots
    keys, values = (
        x and x.take(tokens % x.length) for x in (cache.stored_keys, cache.stored_values)
    )
    # A ring must still have what the next token sees, and a plain cache must have all.
    needed = jnp.maximum(cache.lengths - like.window + 1, 0) if is_ring else 0
    fits = (start <= needed) if is_ring else (first == 0) & (cache.lengths <= like.capacity)
    center = cache.stored_center
    if center is None and like.stored_center is not None:
        center = jnp.zeros((len(first), *like.stored_center.shape[1:]), jnp.float32)
    return dataclasses.replace(
        like,
        stored_keys=keys,
        stored_values=values,
        stored_center=center,
        lengths=jnp.where(fits, cache.lengths, 0),
        overflowed=cache.overflowed | ~fits,
        newest=cache.newest,
        oldest=jnp.where(fits, start, 0) if is_ring else None,
    )


@jax.jit(static_argnames="capacity")
@_keeping_shardings
def widened(ring: Cache, *, capacity: int) -> Cache:
    like = dataclasses.replace(ring, capacity=capacity)
    return _relaid(ring, like, round_up(capacity, TILE))


@jax.jit
@_keeping_shardings
def insert(cache: Cache, row: jax.Array, other: Cache) -> Cache:
    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[row].set(new[0], mode="drop", wrap_negative_indices=False)

    return jax.tree.map(put, cache, _relaid(other, cache, cache.stored_keys.length))


@_keeping_shardings
def _take(cache: Cache, rows: jax.Array) -> Cache:
    def get(leaf: jax.Array) -> jax.Array:
        is_flag = leaf.dtype == bool
        return leaf.at[rows].get(mode="fill", fill_value=is_flag, wrap_negative_indices=False)

    return jax.tree.map(get, cache)


def take(cache: Cache, rows: jax.Array) -> Cache:
    """On an Auto mesh XLA would replicate gathered rows, so known shardings are asked for."""

    def known(leaf: jax.Array) -> jax.sharding.Sharding | None:
        sharding = None if isinstance(leaf, jax.core.Tracer) else leaf.sharding
        is_kept = isinstance(sharding, jax.NamedSharding) and len(rows) % len(leaf) == 0
        return sharding if is_kept else None

    return jax.jit(_take, out_shardings=jax.tree.map(known, cache))(cache, rows)


@jax.jit
@_keeping_shardings
def _shortened(rows: Cache, lengths: jax.Array) -> Cache:
    is_valid = (lengths >= 0) & (lengths <= rows.lengths)
    lengths = jnp.where(is_valid, lengths, rows.lengths)
    return dataclasses.replace(
        rows,
        lengths=lengths,
        overflowed=(rows.overflowed & (lengths > 0)) | ~is_valid,
        newest=jnp.zeros_like(rows.newest),
        oldest=None if rows.oldest is None else jnp.minimum(rows.oldest, lengths),
    )


def truncate(cache: Cache, lengths: jax.Array) -> Cache:
    """The keys and values stay out of the jitted part, which would copy them."""
    stored = {x: getattr(cache, x) for x in ("stored_keys", "stored_values", "stored_center")}
    rows = _shortened(dataclasses.replace(cache, **dict.fromkeys(stored)), lengths)
    return dataclasses.replace(rows, **stored)
