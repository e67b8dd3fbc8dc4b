"""The kernel that appends a few tokens to a cache. A block copies one row's, and counts them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic import registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, stack
from mxfp._routing.devices import Target
from mxfp.attention.backends.appending import Append, Appended, Rows, slots_of


def _load(
    problem: Append, source: Ref, first: int, target: Ref
) -> Callable[[jax.Array, Rows], None]:
    """Reads one array's new tokens, from `first` on. Gives the function that stores them."""
    heads, end = problem.stored[0].heads, problem.stored[0].length
    width = target.shape[1] * target.dtype.itemsize
    size = math.gcd(width, 16)
    count = problem.length * heads * width // size
    pieces = stack([registers.index() + start for start in range(0, count, THREADS)])
    offsets = jnp.minimum(pieces, count - 1) * size
    words = registers.load(source, offsets + first * heads * width, size)

    def store(held: jax.Array, rows: Rows) -> None:
        token, head = lax.div(offsets, heads * width), lax.rem(lax.div(offsets, width), heads)
        slots, is_kept = slots_of(held + token, rows, end)
        within = jnp.where(is_kept & (pieces < count), lax.rem(offsets, width), -1)
        registers.store(target, within, words, rows=head * end + jnp.where(is_kept, slots, 0))

    return store


def _kernel(problem: Append, tree: Any, index: Index, *refs: Ref) -> None:
    (row,), (stored, rows, new, counts) = index, tree.unflatten(refs[:-1])
    sources = dataclasses.replace(problem, new=new).sources
    stores = [
        _load(problem, source.at[row], first, target.at[row])
        for targets, (tokens, first) in zip(stored, sources, strict=True)
        for source, target in zip(*map(jax.tree.leaves, (tokens, targets)), strict=True)
    ]
    before = jax.tree.map(lambda ref: ref[row], rows)
    after = problem.advanced(before, problem.length if counts is None else counts[row])
    for store in stores:
        store(before.lengths, after)
    plgpu.commit_smem()  # A barrier, so that every warp has read the counts before they change.
    refs[-1][row, 0], refs[-1][row, 1] = jnp.int32(problem.length), after.lengths - before.lengths
    for ref, value in zip(*map(jax.tree.leaves, (rows, after)), strict=True):
        ref[row] = value


def run(problem: Append, target: Target) -> Appended:
    batch = len(problem.rows.lengths)
    written = jax.tree.map(lambda x: lax.collapse(x, 1, 3), problem.stored), problem.rows
    inputs, tree = jax.tree.flatten((*written, problem.new, problem.counts))
    newest, *results = launch(
        functools.partial(_kernel, problem, tree),
        inputs,
        [jax.ShapeDtypeStruct((batch, 2), jnp.int32)],
        grid=(batch,),
        in_place=len(jax.tree.leaves(written)),
        kernel_name="mxfp_append",
    )
    stored, rows = jax.tree.unflatten(jax.tree.structure(written), results)
    stored = jax.tree.map(lambda new, old: new.reshape(old.shape), stored, problem.stored)
    return Appended(stored, rows, newest)
