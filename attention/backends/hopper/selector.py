"""Hopper's selector. A warp holds a chunk of a row in registers, and takes its best k times."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import spread, stack
from mxfp._ops.routing.devices import Target
from mxfp.attention.backends import selection
from mxfp.attention.backends.selection import INVISIBLE, Geometry, Selection

_WARPS = 4


def _take_best(ranks: jax.Array, places: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The rank and the place of the warp's i-th best entry, in its lane i."""
    lane = registers.index() & 31

    def take(round: jax.Array, state: Any) -> Any:
        ranks, kept_rank, kept_place = state
        best = registers.across_warp("max", registers.reduce(jnp.maximum, ranks))
        ties = jnp.where(ranks == spread(best, ranks), places, 2**31 - 1)
        place = registers.across_warp("min", registers.reduce(jnp.minimum, ties))
        ranks = jnp.where(places != spread(place, places), ranks, INVISIBLE)
        return (
            ranks,
            jnp.where(lane == round, best, kept_rank),
            jnp.where(lane == round, place, kept_place),
        )

    return lax.fori_loop(0, k, take, (ranks, lane, lane))[1:]


def _kernel(
    settings: Selection, geometry: Geometry, merges: bool, block: Index, *refs: Ref
) -> None:
    """Reads scores and `visible`, or if it `merges`, the ranks and ids of chunks' winners."""
    (entries, extras, *outputs), k = refs, settings.k
    (rows, length), lane = entries.shape, registers.index() & 31
    chunk = block[0] * _WARPS + registers.place()[0]
    row = jnp.minimum(lax.div(chunk, geometry.chunks), rows - 1)
    first = lax.rem(chunk, geometry.chunks) * geometry.tile + lane
    places = stack([first + i for i in range(0, geometry.tile, 32)])
    ranks = accesses.take(entries, spread(row, places), jnp.minimum(places, length - 1), jnp.int32)
    if not merges:
        visible = jnp.clip(accesses.take(extras, row), 0, length)
        ranks = settings.rank(ranks, places, spread(visible, places))
    rank, place = _take_best(jnp.where(places < length, ranks, INVISIBLE), places, k)
    ids = accesses.take(extras, row, jnp.minimum(place, length - 1)) if merges else place
    offset = jnp.where((lane < k) & (chunk < rows * geometry.chunks), lane * 4, -1)
    for ref, x in zip(outputs, (jnp.where(rank != INVISIBLE, ids, -1), rank), strict=False):
        accesses.store(ref, offset, stack([x]), rows=chunk)


def run(problem: Selection, target: Target) -> jax.Array:
    settings = dataclasses.replace(problem, scores=None, visible=None)  # type: ignore[arg-type]
    inputs, merges = [problem.scores, problem.visible], False
    while True:
        (rows, length) = inputs[0].shape
        geometry = selection.selector_geometry(length)
        winners = jax.ShapeDtypeStruct((rows * geometry.chunks, problem.k), jnp.int32)
        ids, *ranks = launch(
            functools.partial(_kernel, settings, geometry, merges),
            inputs,
            [winners] * min(geometry.chunks, 2),
            grid=(ceil_div(rows * geometry.chunks, _WARPS),),
            kernel_name="mxfp_select",
        )
        if not ranks:
            return ids
        inputs, merges = [x.reshape(rows, -1) for x in (*ranks, ids)], True
