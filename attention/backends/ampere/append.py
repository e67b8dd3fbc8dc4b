"""The kernel that appends a few tokens to a cache. A block copies one row's, and counts them.

It centers, rotates and rounds floats itself.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mxfp._mosaic import accesses, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._numerics.formats import block_length, element_of
from mxfp._ops.routing.devices import Target
from mxfp.attention._centers import difference, is_center
from mxfp.attention._tokens import HADAMARD_WIDTH, Tokens
from mxfp.attention.backends.ampere import vectors
from mxfp.attention.backends.appending import Append, Appended, Rows, slots_of
from mxfp.backends.ampere.support import SM

_SM_WITH_FP8 = 89
_WIDEST = 16  # A thread copies up to so many bytes at once.


class _Pieces(NamedTuple):
    """The thread's share of the new bytes of `target`, a leaf of [heads * slots, width]."""

    target: Ref
    vectors: jax.Array  # Among the new ones, which are [length, heads].
    offsets: jax.Array  # In bytes, within the vector. A negative one is not stored.
    words: jax.Array
    size: int


def _copied(source: Ref, target: Ref) -> _Pieces:
    count, width = source.shape[0], target.shape[1] * target.dtype.itemsize
    size = math.gcd(width, _WIDEST)
    starts = range(0, count * width, THREADS * size)
    offsets = stack([registers.index() * size + start for start in starts])
    words = accesses.load(source, jnp.minimum(offsets, count * width - size), size)
    return _Pieces(target, lax.div(offsets, width), lax.rem(offsets, width), words, size)


def _rounded(x: jax.Array, vector: jax.Array, target: Tokens, has_cast: bool) -> Iterator[_Pieces]:
    format: Any = target.format
    element, channels = element_of(format), vectors.first_channels(target.dim)
    values, block_scales, row_scale = vectors.scale(x, format, target.dim)
    each, words = spread(vector, channels), vectors.encode(values, element, has_cast)
    yield _Pieces(target.values, each, channels * element.bits >> 3, words, element.bits)
    if block := block_length(format):
        offsets = jnp.where(channels & (block - 1) == 0, lax.div(channels, block), -1)
        codes = vectors.encode_scales(block_scales, format)
        yield _Pieces(target.scales, each, offsets, regroup(lambda x: x[:, None], codes), 1)
    if row_scale is not None:  # Only the lane with the first channel has an offset of 0.
        offsets = regroup(lambda x: x[0], -channels)
        yield _Pieces(target.row_scales, vector, offsets, stack([row_scale]), 4)


def _as_center(first: jax.Array, dim: int, in_keys: int) -> jax.Array:
    """As in `center_keys`."""
    first, starts = jnp.where(jnp.abs(first) < jnp.inf, first, 0), vectors.first_channels(dim)
    if in_keys:
        channels = regroup(np.transpose, stack([starts + i for i in range(vectors.PIECE)]))
        first = jnp.where(channels >= in_keys, first, 0)

    def over_channels(combine: Any, x: jax.Array) -> jax.Array:
        own = registers.reduce(combine, regroup(np.ravel, x))
        return registers.across_lanes(combine, own, vectors.lanes_of(dim))

    largest, squares = (
        over_channels(jnp.maximum, jnp.abs(first)),
        over_channels(jnp.add, first * first),
    )
    is_kept = is_center(largest, squares * (1 / (dim - in_keys))).astype(jnp.float32)
    return first * spread(is_kept, first)


@dataclasses.dataclass(frozen=True)
class _Centers:
    """A row's centers. Only an empty row's are written, and what is read of those is not used."""

    stored: Ref  # [heads, dim]
    keys: Ref
    held: jax.Array
    in_keys: int

    def of(self, vector: jax.Array) -> jax.Array:
        (heads, dim), held = self.stored.shape, registers.full((), 0, jnp.int32) + self.held
        first, old = (vectors.load(ref, lax.rem(vector, heads)) for ref in (self.keys, self.stored))
        return jnp.where(spread(held, old) == 0, _as_center(first, dim, self.in_keys), old)

    def store(self) -> None:
        heads, dim = self.stored.shape
        starts = vectors.first_channels(dim)
        for vector in _own_vectors(heads, dim):
            head = jnp.minimum(vector, heads - 1)
            center = _as_center(vectors.load(self.keys, head), dim, self.in_keys)
            offsets = jnp.where(spread(vector, starts) < heads, starts * 4, -1)
            accesses.store(self.stored, offsets, center, spread(head, starts))


def _own_vectors(count: int, dim: int) -> list[jax.Array]:
    """Those of which the thread takes pieces. The last may be past the `count`."""
    lanes = vectors.lanes_of(dim)
    return [
        first + lax.div(registers.index(), lanes) for first in range(0, count, THREADS // lanes)
    ]


def _load(
    source: Tokens, target: Tokens, centers: _Centers | None, rotates: bool, has_cast: bool
) -> list[_Pieces]:
    """The new keys or values, whose leaves are [length * heads, width]."""
    if source.format is not None:
        return list(map(_copied, jax.tree.leaves(source), jax.tree.leaves(target)))
    pieces: list[_Pieces] = []
    count = source.values.shape[0]
    for vector in _own_vectors(count, target.dim):
        x = vectors.load(source.values, jnp.minimum(vector, count - 1))
        if centers:
            x = difference(x, centers.of(vector), source.dtype).astype(x.dtype)
        if rotates:
            x = vectors.rotate(x, target.dim, HADAMARD_WIDTH).astype(source.dtype).astype(x.dtype)
        pieces.extend(_rounded(x, vector, target, has_cast))
    return pieces


def _store(problem: Append, pieces: _Pieces, held: jax.Array, rows: Rows) -> None:
    """Vectors past the last new one belong to tokens that the row does not keep."""
    heads, end = problem.stored[0].heads, problem.stored[0].length
    slots, is_kept = slots_of(held + lax.div(pieces.vectors, heads), rows, end)
    places = lax.rem(pieces.vectors, heads) * end + jnp.where(is_kept, slots, 0)
    offsets = jnp.where(is_kept, pieces.offsets, -1)
    accesses.store(pieces.target, offsets, pieces.words, places, pieces.size)


def _kernel(problem: Append, has_cast: bool, tree: Any, index: Index, *refs: Ref) -> None:
    (row,), (stored, rows, newest, overflowed, center, new, counts) = index, tree.unflatten(refs)
    before = jax.tree.map(lambda ref: ref[row], rows)
    count = problem.length if counts is None else counts[row]
    new, stored = jax.tree.map(lambda ref: ref.at[row], (new, stored))
    centers = None
    if center is not None:
        centers = _Centers(center.at[row], new[0].values, before.lengths, problem.in_keys)
    each = map(_load, new, stored, (centers, None), (problem.rotates, False), [has_cast] * 2)
    loaded = [x for pieces in each for x in pieces]
    after = problem.advanced(before, count)
    for pieces in loaded:
        _store(problem, pieces, before.lengths, after)
    if centers:
        pl.when(before.lengths == 0)(centers.store)
    registers.synchronize()  # Every warp must have read the counts before they change.
    taken = after.lengths - before.lengths
    newest[row, 0], newest[row, 1] = jnp.int32(problem.length), taken
    for ref, value in zip(*map(jax.tree.leaves, (rows, after)), strict=True):
        ref[row] = value

    @pl.when(taken != count)
    def _() -> None:
        overflowed[row] = jnp.bool(True)


def run(problem: Append, target: Target) -> Appended:
    def by_vectors(x: jax.Array) -> jax.Array:
        return x.reshape((x.shape[0], -1, x.shape[3]))

    arrays = problem.stored, problem.center
    (stored, center), new = jax.tree.map(by_vectors, (arrays, problem.new))
    written = problem.before._replace(stored=stored, center=center)
    inputs, tree = jax.tree.flatten((*written, new, problem.counts))
    results = launch(
        functools.partial(_kernel, problem, target.fp8, tree),
        inputs,
        outputs=[],
        grid=(problem.newest.shape[0],),
        in_place=len(jax.tree.leaves(written)),
        sm=_SM_WITH_FP8 if target.fp8 else SM,
        kernel_name="mxfp_append",
    )
    written = jax.tree.unflatten(jax.tree.structure(written), results)
    flat = written.stored, written.center
    stored, center = jax.tree.map(lambda new, old: new.reshape(old.shape), flat, arrays)
    return written._replace(stored=stored, center=center)
