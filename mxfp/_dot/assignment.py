"""Which row of a layer's ragged dots each token takes, for each expert that it chose."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._arrays import iota
from mxfp._numerics.producers import Taken
from mxfp.backends.groups import Groups


def _sum_rows(indices: jax.Array, *matrices: jax.Array) -> jax.Array:
    """For each row of `indices`, the sum of the rows that it names."""
    # Term by term, XLA reads whole rows. It would reduce a middle axis more slowly.
    terms = [Taken(x, rows).value.astype(jnp.float32) for x in matrices for rows in indices.T]
    return functools.reduce(jnp.add, terms).astype(matrices[0].dtype)


@jax.custom_vjp
def _gather(x: jax.Array, indices: jax.Array, inverse: jax.Array) -> jax.Array:
    """`_sum_rows`, whose gradient gathers too. `inverse` says where each row of `x` goes."""
    return _sum_rows(indices, x)


_gather.defvjp(
    lambda x, indices, inverse: (_sum_rows(indices, x), (inverse, indices)),
    lambda indices, cotangent: (_gather(cotangent, *indices), None, None),
)


@jax.custom_vjp
def _repeat(vectors: jax.Array, groups: Groups) -> jax.Array:
    return groups.repeat(vectors)


_repeat.defvjp(
    lambda vectors, groups: (groups.repeat(vectors), groups),
    lambda groups, cotangent: (groups.sum(cotangent), None),
)


class Assignment(NamedTuple):
    """The tokens' choices, sorted by expert. A skipped one has an index past the end.

    Attributes:
      choices: [rows], which of all the tokens' choices each row stands for.
      places: [tokens, k], the row of each choice.
      sizes: how many rows each expert has.
    """

    choices: jax.Array
    places: jax.Array
    sizes: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, experts: int) -> "Assignment":
        is_valid, count = (ids >= 0) & (ids < experts), ids.size
        keys = jnp.where(is_valid, ids, experts).ravel()
        owners, choices = lax.sort_key_val(keys, iota(count))
        _, places = lax.sort_key_val(choices, iota(count), is_stable=False)
        return cls(
            jnp.where(owners < experts, choices, count),
            jnp.where(is_valid, places.reshape(ids.shape), count),
            (iota(experts)[:, None] == keys[None]).sum(axis=1, dtype=jnp.int32),
        )

    @property
    def tokens(self) -> jax.Array:
        """The token of each row."""
        return lax.div(self.choices, jnp.int32(self.places.shape[1]))

    def take(self, x: jax.Array) -> Taken:
        return Taken(x, self.tokens)

    def combine(self, *rows: jax.Array) -> jax.Array:
        """Each token's sum over its rows."""
        return _sum_rows(self.places, *rows)

    def _vary(self, x: jax.Array) -> Any:
        return _compat.vary_like(x, self)

    def to_rows(self, x: jax.Array) -> jax.Array:
        """`take`, for JAX to differentiate."""
        return _gather(self._vary(x), self.tokens[:, None], self.places)

    def to_tokens(self, rows: jax.Array) -> jax.Array:
        """`combine`, for JAX to differentiate."""
        return _gather(self._vary(rows), self.places, self.tokens[:, None])

    def by_row(self, weights: jax.Array) -> jax.Array:
        """[tokens, k] as [rows, 1]."""
        flat = self._vary(weights).reshape(-1, 1)
        return _gather(flat, self.choices[:, None], self.places.reshape(-1, 1))

    def by_expert(self, vectors: jax.Array) -> jax.Array:
        """[experts, n] as [rows, n]."""
        return _repeat(self._vary(vectors), Groups(self.sizes, len(self.choices)))
