"""Packed rows on Hopper: long chunks of queries on the flash kernel, and the rest on decode's.

The flash kernel reads a copy of the chunks' keys, which lie end to end as their queries do. It has
room for the longest row that the page table allows, and for as many more keys as there are queries.
The longest chunks come first, and any that find no room are decoded. It takes the rows with over
64 queries for each key head, if there are at least 128 more tokens than rows.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div, iota
from mxfp._ops.routing.devices import Placement, Target
from mxfp.attention._centers import Centers
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import packing
from mxfp.attention.backends.ampere import FEW_QUERIES, decode
from mxfp.attention.backends.hopper import flash
from mxfp.attention.backends.hopper.flash_rounding import KEYS
from mxfp.attention.backends.protocol import AttentionProblem, PageTable, Solution, Visibility


def _split(problem: AttentionProblem) -> tuple[Visibility, Visibility]:
    """What the chunks' queries see, as one row, and what the other rows see."""
    whole: Any = problem.visibility
    counts, pages, rows = whole.query_lengths, whole.pages, iota(len(whole.query_lengths))
    room = ceil_div(problem.key_count + problem.q.length, KEYS)
    # Each starts a tile, so that its result does not depend on those before it.
    tiles = ceil_div(whole.key_lengths - whole.first_keys, KEYS)
    tiles = jnp.where(counts * problem.group > FEW_QUERIES, tiles, 0)
    is_before = counts[None] + (rows[None] < rows[:, None]).astype(jnp.int32) > counts[:, None]
    begins = jnp.where(is_before, tiles[None], 0).sum(axis=1, dtype=jnp.int32)
    tiles = jnp.where(begins + tiles <= room, tiles, 0)
    moves = begins * KEYS - whole.first_keys

    row = jnp.maximum(packing.owners(begins, tiles, room), 0).repeat(KEYS)
    page, offset = jnp.divmod(iota(room * KEYS) - moves[row], pages.size)
    slots = pages.ids.at[row, page].get(mode="clip") * pages.size + offset

    taken = jnp.where(tiles > 0, counts, 0)
    found = packing.owners(whole.query_starts, taken, problem.q.length)
    row = jnp.maximum(found, 0)
    places = iota(problem.q.length) - whole.query_starts[row]
    low, high = (x + moves[row] for x in whole.bounds_by(lambda x: x[row], places, pages.length))
    ranges = jnp.where(found < 0, room * KEYS, low)[None], jnp.where(found < 0, 0, high)[None]
    rest = dataclasses.replace(whole, query_lengths=counts - taken)
    return Visibility(ranges=ranges, pages=PageTable(slots[None], 1)), rest


def _with_rounded_queries(problem: AttentionProblem, target: Target) -> AttentionProblem:
    if (format := problem.quantize_in_kernel) is None:
        return problem
    here = Placement(target, True, may_be_sharded=False, xla_partitions=False, single_device=True)
    q = Tokens.of(problem.q.values, format, here, "auto")
    centers = Centers(vectors=problem.centers.vectors, shifts=problem.shifts)
    return dataclasses.replace(problem, q=q, centers=centers, quantize_in_kernel=None)


def run(problem: AttentionProblem, target: Target, dtype: np.dtype) -> Solution:
    """With the flash kernel's products in `dtype`."""
    chunks, rest = (dataclasses.replace(problem, visibility=x) for x in _split(problem))
    of_chunks = flash.run(_with_rounded_queries(chunks, target), target, dtype)
    return decode.run(rest, target, others=of_chunks)
