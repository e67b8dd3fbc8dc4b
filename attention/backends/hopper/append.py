"""The kernel that appends a few tokens to a cache. A block copies one row's, and counts them.

It rotates and rounds floats itself.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic import accesses, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp._numerics.formats import block_length, element_of
from mxfp._routing.devices import Target
from mxfp.attention._tokens import HADAMARD_WIDTH, Tokens
from mxfp.attention.backends.appending import Append, Appended, Rows, slots_of
from mxfp.attention.backends.hopper import vectors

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


def _rounded(x: jax.Array, vector: jax.Array, target: Tokens) -> Iterator[_Pieces]:
    format: Any = target.format
    element, channels = element_of(format), vectors.first_channels(target.dim)
    values, block_scales, row_scale = vectors.scale(x, format, target.dim)
    each, words = spread(vector, channels), vectors.encode(values, element)
    yield _Pieces(target.values, each, channels * element.bits >> 3, words, element.bits)
    if block := block_length(format):
        offsets = jnp.where(channels & (block - 1) == 0, lax.div(channels, block), -1)
        codes = lax.bitcast_convert_type(block_scales, jnp.uint8).astype(jnp.uint32)
        yield _Pieces(target.scales, each, offsets, regroup(lambda x: x[:, None], codes), 1)
    if row_scale is not None:  # Only the lane with the first channel has an offset of 0.
        offsets = regroup(lambda x: x[0], -channels)
        yield _Pieces(target.row_scales, vector, offsets, stack([row_scale]), 4)


def _load(source: Tokens, target: Tokens, rotates: bool) -> list[_Pieces]:
    """The new keys or values, whose leaves are [length * heads, width]."""
    if source.format is not None:
        return list(map(_copied, jax.tree.leaves(source), jax.tree.leaves(target)))
    pieces: list[_Pieces] = []
    count, lanes = source.values.shape[0], vectors.lanes_of(target.dim)
    for first in range(0, count, THREADS // lanes):
        vector = first + lax.div(registers.index(), lanes)
        x = vectors.load(source.values, jnp.minimum(vector, count - 1))
        if rotates:
            x = vectors.rotate(x, target.dim, HADAMARD_WIDTH).astype(source.dtype).astype(x.dtype)
        pieces.extend(_rounded(x, vector, target))
    return pieces


def _store(problem: Append, pieces: _Pieces, held: jax.Array, rows: Rows) -> None:
    """Vectors past the last new one belong to tokens that the row does not keep."""
    heads, end = problem.stored[0].heads, problem.stored[0].length
    slots, is_kept = slots_of(held + lax.div(pieces.vectors, heads), rows, end)
    places = lax.rem(pieces.vectors, heads) * end + jnp.where(is_kept, slots, 0)
    offsets = jnp.where(is_kept, pieces.offsets, -1)
    accesses.store(pieces.target, offsets, pieces.words, places, pieces.size)


def _kernel(problem: Append, tree: Any, index: Index, *refs: Ref) -> None:
    (row,), (stored, rows, newest, overflowed, new, counts) = index, tree.unflatten(refs)
    before = jax.tree.map(lambda ref: ref[row], rows)
    count = problem.length if counts is None else counts[row]
    new, stored = jax.tree.map(lambda ref: ref.at[row], (new, stored))
    loaded = [x for each in map(_load, new, stored, (problem.rotates, False)) for x in each]
    after = problem.advanced(before, count)
    for pieces in loaded:
        _store(problem, pieces, before.lengths, after)
    plgpu.commit_smem()  # A barrier, so that every warp has read the counts before they change.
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

    flat, new = jax.tree.map(by_vectors, (problem.stored, problem.new))
    written = problem.before._replace(stored=flat)
    inputs, tree = jax.tree.flatten((*written, new, problem.counts))
    results = launch(
        functools.partial(_kernel, problem, tree),
        inputs,
        outputs=[],
        grid=(problem.newest.shape[0],),
        in_place=len(jax.tree.leaves(written)),
        kernel_name="mxfp_append",
    )
    written = jax.tree.unflatten(jax.tree.structure(written), results)
    stored = jax.tree.map(lambda new, old: new.reshape(old.shape), written.stored, problem.stored)
    return written._replace(stored=stored)
