"""The kernel of `block_scores`. A warp takes one block of keys, for 16 queries."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div, pad_to_multiple
from mxfp._mosaic import accesses, fragments, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.ampere.queries import QUERIES, own_members
from mxfp.attention.backends.ampere.streams import Stream, in_decoded_order

_WARPS = 4


def _kernel(tree: Any, block_size: int, index: Index, *refs: Ref) -> None:
    (queries, limits, tokens), out = tree.unflatten(refs[:-1]), refs[-1]
    rows, own, run = out.shape[3], index[:2], index[2]
    keys, last = Stream(jax.tree.map(lambda ref: ref.at[own[0], 0], tokens)), tokens.length - 1
    channels = range(tokens.dim)
    (warp, _, t), own_rows, quarter = registers.place(), own_members(), tokens.dim // 2  # Bytes.
    q = accesses.load(queries.at[own], (own_rows * 4 + spread(t, own_rows)) * quarter, quarter)
    limit = accesses.load(limits.at[own], own_rows * 4, 4, jnp.int32)

    def add_keys(step: jax.Array, best: jax.Array) -> jax.Array:
        start = (run * _WARPS + warp) * block_size + step * 32
        words, codes = keys.load_keys(start, channels, last)
        at = stack([start + t * 8 + i for i in range(8)])
        if (scales := keys.tokens.row_scales) is not None:
            scales = accesses.take(scales, jnp.minimum(at, last))
        registers.pin()
        scores = fragments.mma(q, keys.decode(words, codes, codes), registers.full((2, 4, 2), 0))
        scores = regroup(lambda x: x.reshape(2, 8), scores)
        if scales is not None:
            scores *= spread(scales, scores, axis=1)
        scores = jnp.where(spread(at, scores, axis=1) < spread(limit, scores), scores, -jnp.inf)
        return jnp.maximum(best, registers.reduce(jnp.maximum, scores))

    live = functools.reduce(jnp.maximum, (limits[*own, i] for i in range(rows)))
    steps = (run * _WARPS * block_size < live).astype(jnp.int32) * (block_size // 32)
    best = registers.across_lanes(
        jnp.maximum, lax.fori_loop(0, steps, add_keys, registers.full([2], -jnp.inf))
    )
    offsets = (own_rows * _WARPS + spread(warp, own_rows)) * 4
    offsets = jnp.where((own_rows < rows) & (spread(t, own_rows) == 0), offsets, -1)
    accesses.store(out.at[*own, run], offsets, regroup(lambda x: x[:, None], best))


def run(q: jax.Array, keys: Tokens, limits: jax.Array, block_size: int) -> jax.Array:
    (batch, length, heads, _), blocks = q.shape, ceil_div(keys.length, block_size)

    def in_sets(x: jax.Array) -> jax.Array:
        padded = pad_to_multiple(lax.collapse(x, 1, 3), {1: QUERIES})
        return padded.reshape(batch, -1, QUERIES, *x.shape[3:])

    limits = in_sets(jnp.broadcast_to(limits[..., None], q.shape[:3]).astype(jnp.int32))
    inputs, tree = jax.tree.flatten((in_sets(in_decoded_order(q, keys)), limits, keys))
    runs = (*limits.shape[:2], ceil_div(blocks, _WARPS))
    (scores,) = launch(
        functools.partial(_kernel, tree, block_size),
        inputs,
        [jax.ShapeDtypeStruct((*runs, min(QUERIES, length * heads), _WARPS), jnp.float32)],
        grid=runs,
        kernel_name="mxfp_block_scores",
    )
    scores = scores.swapaxes(2, 3).reshape(batch, -1, runs[2] * _WARPS)
    return scores[:, : length * heads, :blocks].reshape(batch, length, heads, blocks)
