"""Rows whose queries lie end to end, each with any number of them.

Such a problem's q has a batch of one, and its visibility has `query_starts`. No two rows have the
same token, and a token that no row has gives zeros. No shape depends on how the tokens are shared.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mxfp._arrays import ceil_div, iota
from mxfp._ops.routing.devices import Target
from mxfp.attention._centers import Centers
from mxfp.attention.backends.protocol import AttentionProblem, Solution, Visibility


def owners(starts: jax.Array, counts: jax.Array, length: int) -> jax.Array:
    """For each of `length` places, which of these runs has it, or -1."""
    places = iota(length)[:, None] - starts[None]
    has = (places >= 0) & (places < counts[None])
    return jnp.where(has, iota(len(starts))[None], -1).max(axis=1, initial=-1)


def rows_of_tokens(visibility: Any) -> jax.Array:
    return owners(visibility.query_starts, visibility.query_lengths, visibility.newest)


def blank(problem: AttentionProblem) -> Solution:
    """That of tokens that no row has."""
    shape = 1, problem.q.length, problem.q.heads
    out = jnp.zeros((*shape, problem.value_dim), problem.out_dtype)
    return Solution(out, jnp.full(shape, -jnp.inf, jnp.float32).mT)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pieces:
    """Rows that are cut into pieces of a few queries, each of which attends as a row would.

    Attributes:
      count: [1]. The pieces after so many are empty.
      rows: the row of each, whose pages it reads.
      visibility: of each, without those pages.
    """

    count: jax.Array
    rows: jax.Array
    visibility: Any

    @classmethod
    def of(cls, whole: Any, size: int) -> "Pieces":
        counts, tokens = whole.query_lengths, whole.newest
        most = min(tokens, (tokens + len(counts) * (size - 1)) // size)
        each = ceil_div(counts, size)
        is_before = iota(len(each))[None] < iota(len(each))[:, None]
        firsts = jnp.where(is_before, each[None], 0).sum(axis=1, dtype=jnp.int32)
        found = owners(firsts, each, most)
        rows = jnp.maximum(found, 0)
        done = (iota(most) - firsts[rows]) * size
        lengths = jnp.where(found < 0, 0, jnp.minimum(counts[rows] - done, size))
        visibility = dataclasses.replace(
            whole,
            query_starts=whole.query_starts[rows] + done,
            query_lengths=lengths,
            key_lengths=jnp.where(found < 0, 0, whole.offsets[rows] + done + lengths),
            pages=None,
            newest=size,
        )
        return cls(firsts[-1:] + each[-1:], rows, visibility)

    @classmethod
    def evenly(cls, problem: AttentionProblem) -> "Pieces":
        """With their padding, these have at most twice the rows and about twice the tokens."""
        whole: Any = problem.visibility
        return cls.of(whole, max(ceil_div(whole.newest, len(whole.query_lengths)), 1))

    def _tokens(self, length: int) -> jax.Array:
        """[pieces, size]. Padding lies past the `length`."""
        visibility, places = self.visibility, iota(self.visibility.newest)[None]
        is_real = places < visibility.query_lengths[:, None]
        return jnp.where(is_real, visibility.query_starts[:, None] + places, length)

    def cut(self, x: jax.Array, axis: int = 1) -> jax.Array:
        """`x`, whose tokens lie along `axis`, with a row for each piece."""
        tokens = jnp.moveaxis(x[0], axis - 1, 0)
        rows = tokens.at[self._tokens(len(tokens))].get(mode="fill", fill_value=0)
        return jnp.moveaxis(rows, 1, axis)

    def join(self, rows: jax.Array, into: jax.Array) -> jax.Array:
        """Inverts `cut`."""
        return into.at[0, self._tokens(into.shape[1])].set(rows, mode="drop")

    def as_rows(self, problem: AttentionProblem) -> AttentionProblem:
        pages: Any = problem.visibility.pages
        pages = dataclasses.replace(pages, ids=pages.ids[self.rows])
        visibility = dataclasses.replace(self.visibility, query_starts=None, pages=pages)
        centers: Centers = jax.tree.map(lambda x: self.cut(x, 2), problem.centers)
        q = jax.tree.map(self.cut, problem.q)
        return dataclasses.replace(problem, q=q, visibility=visibility, centers=centers)


Solve = Callable[[AttentionProblem, Target], Solution]


def in_pieces(solve: Solve) -> Solve:
    """Lets a function that needs a rectangle of queries take packed ones too."""

    def run(problem: AttentionProblem, target: Target) -> Solution:
        if not problem.is_packed:
            return solve(problem, target)
        pieces, empty = Pieces.evenly(problem), blank(problem)
        out, lse = solve(pieces.as_rows(problem), target)
        return Solution(pieces.join(out, empty.out), pieces.join(lse.mT, empty.lse.mT).mT)

    return run


def select(visibility: Visibility, own: Solution, others: Solution) -> Solution:
    """`own` for the tokens that these rows have."""
    has = rows_of_tokens(visibility) >= 0
    out = jnp.where(has[None, :, None, None], own.out, others.out)
    return Solution(out, jnp.where(has[None, None], own.lse, others.lse))
