"""The decode kernel's queries. A block takes a set of up to 16 that share a key head.

It rounds them once, and keeps them in shared memory as operands of `fragments.mma`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._numerics import rounding
from mxfp._numerics.encoding import loadable
from mxfp._numerics.formats import element_of
from mxfp.attention.backends.ampere import vectors
from mxfp.attention.backends.ampere.streams import in_decoded_order
from mxfp.attention.backends.protocol import AttentionProblem

QUERIES, SMALL_SET = 16, 8
CHANNELS = 128  # The most of a value's that one warp sums.
_LANES = THREADS // QUERIES
_WORDS = vectors.PIECE // 2


@dataclasses.dataclass(frozen=True)
class Sets:
    """A key head's queries, token by token, form runs that are cut into sets.

    With `blocks`, each token is a run, as it reads keys of its own. Packed rows are cut into runs
    that fill a set. Otherwise all are one run.
    """

    heads: int
    group: int
    runs: int
    tokens: int  # Of a run.
    size: int

    @classmethod
    def of(cls, problem: AttentionProblem, are_single: bool = False) -> "Sets":
        """Packed rows `are_single` if most have one token, whatever their mean."""
        visibility: Any = problem.visibility
        runs = 1 if visibility.blocks is None else problem.q.length
        parts = len(visibility.query_lengths) if problem.is_packed else runs
        tokens = 1 if are_single else ceil_div(problem.q.length, parts)
        is_small = tokens * problem.group <= SMALL_SET and problem.value_dim <= CHANNELS
        size = SMALL_SET if is_small else QUERIES
        tokens = max(size // problem.group, 1) if problem.is_packed else tokens
        return cls(problem.q.heads, problem.group, runs, tokens, size)

    @property
    def shape(self) -> tuple[int, int]:
        return self.runs, ceil_div(self.tokens * self.group, self.size)


@dataclasses.dataclass(frozen=True)
class Set:
    sets: Sets
    key_head: jax.Array
    number: jax.Array
    first: jax.Array  # The run's first token.
    length: jax.Array | int

    def is_real(self, member: jax.Array) -> jax.Array:
        return self.number * self.sets.size + member < self.length * self.sets.group

    def _place(self, member: jax.Array | int) -> jax.Array:
        """In the run. Members past its end repeat the last."""
        return jnp.minimum(self.number * self.sets.size + member, self.length * self.sets.group - 1)

    def token(self, member: jax.Array | int) -> jax.Array:
        return self.first + lax.div(self._place(member), self.sets.group)

    def vector(self, member: jax.Array) -> jax.Array:
        """Among a sequence's [T * N] queries."""
        head = self.key_head * self.sets.group + lax.rem(self._place(member), self.sets.group)
        return self.token(member) * self.sets.heads + head

    @property
    def tokens(self) -> list[jax.Array]:
        """Each token that has a query in the set, at least once."""
        last, group = self.sets.size - 1, self.sets.group
        count = min(self.sets.tokens, ceil_div(last, group) + 1)
        return [self.token(min(i * group, last)) for i in range(count)]


def own_members() -> jax.Array:
    """The two queries whose scores the thread has."""
    g = registers.place()[1]
    return stack([g, g + 8])


def as_inputs(problem: AttentionProblem) -> tuple[jax.Array, jax.Array | None, Any]:
    """Floats [B, T * N, H], each one's scale if they are rounded, and any centers."""
    q, centers = problem.q, problem.centers.vectors
    centers = None if centers is None else centers.reshape((centers.shape[0], -1, q.dim))
    if q.format is None:
        return lax.collapse(loadable(q.values), 1, 3), None, centers
    values, scales = (lax.collapse(x.swapaxes(1, 2), 1, 3) for x in q.tile(np.dtype(jnp.bfloat16)))
    return values, scales, centers


def scratch_type(problem: AttentionProblem) -> Any:
    """Each thread's words, and then its query's scale and any shift."""
    terms = 1 + (problem.centers.vectors is not None)
    return plgpu.SMEM((_word_count(problem) + terms, THREADS), jnp.uint32)


def _word_count(problem: AttentionProblem) -> int:
    return problem.q.dim // _LANES // 2


def load(own: Set, floats: Ref, scales: Ref | None, centers: Ref | None) -> tuple[Any, Any, Any]:
    member = lax.div(registers.index(), _LANES)
    vector, center = own.vector(member), None
    scale = registers.full((), 1) if scales is None else accesses.take(scales, vector)
    if centers is not None:  # A key head has one, or one for each token.
        each = centers.shape[0] * own.sets.group // own.sets.heads
        center = vectors.load(centers, own.key_head * each + lax.rem(own.token(member), each))
    return vectors.load(floats, vector), scale, center


def publish(
    problem: AttentionProblem, x: jax.Array, scale: jax.Array, center: Any, shared: Ref
) -> None:
    """Takes what `load` gave."""
    shifts = []
    if center is not None:
        own = registers.reduce(jnp.add, regroup(np.ravel, x * center))
        shifts.append(registers.across_lanes(jnp.add, own, _LANES) * scale)
    if format := problem.quantize_in_kernel:
        values, block_scales, row_scale = vectors.scale(x, format, problem.q.dim)
        x = rounding.round_to(values, element_of(format))
        x = x if block_scales is None else x * spread(block_scales, x)
        scale = scale if row_scale is None else row_scale
    words = bf16x2.pack(regroup(lambda x: in_decoded_order(x, problem.k).reshape(-1, 2), x))
    terms = lax.bitcast_convert_type(stack([scale, *shifts]) * problem.scale, jnp.uint32)
    accesses.publish(shared, regroup(np.append, words, terms))


def read_terms(problem: AttentionProblem, shared: Ref, members: jax.Array) -> list[jax.Array]:
    """The scales of two `members`, and then any shifts."""

    def read_row(row: int) -> jax.Array:
        rows = registers.full([2], row, jnp.int32)
        words = accesses.load_shared(shared, rows, members * (_LANES * 4), 4)
        return lax.bitcast_convert_type(regroup(np.ravel, words), jnp.float32)

    return [read_row(row) for row in range(_word_count(problem), shared.shape[0])]


def read(shared: Ref, run: range, members: jax.Array) -> jax.Array:
    """The words [members, n] of the thread's quarter of a run of channels."""
    count = len(run) // 4 // vectors.PIECE
    piece = run.start // vectors.PIECE + registers.place()[2] * count
    own = stack([lax.div(piece, _LANES) * _WORDS + i for i in range(_WORDS)])
    rows = stack([own] * len(members))
    threads = spread(members * _LANES, rows) + spread(lax.rem(piece, _LANES), rows)
    words = accesses.load_shared(shared, rows, threads * 4, count * 4)
    return regroup(lambda x: x.mT.reshape(len(x), -1), words)
