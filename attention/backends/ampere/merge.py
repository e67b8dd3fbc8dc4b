"""The kernel that merges each query's partial softmaxes into its result.

XLA would need one launch for the largest logit and another for the sums. A thread takes four
channels of a query. If there are many parts, neighbouring lanes share them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import ceil_div, next_power_of_two
from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.registers import THREADS, regroup, spread, stack
from mxfp.attention.backends.protocol import AttentionProblem, Solution
from mxfp.backends.ampere.support import SM

TAIL = 4  # A part has the weighted sum of the values, and then the total, the top and padding.
_CHANNELS, _PARTS_A_LANE = 4, 8


def _merged(parts: Ref, query: jax.Array, channel: jax.Array, lanes: int, sink: Any) -> Any:
    (_, count, width), lane = parts.shape, registers.index() & (lanes - 1)
    own = stack([lane + first for first in range(0, count, lanes)])
    starts, rows = jnp.minimum(own, count - 1) * (4 * width), spread(query, own)
    tails = accesses.load(parts, starts + 4 * (width - TAIL), 8, jnp.float32, rows)
    weighted = accesses.load(parts, starts + spread(4 * channel, own), 16, jnp.float32, rows)
    totals, tops = (regroup(lambda x, i=i: x[:, i], tails) for i in range(2))

    def over_parts(combine: Any, x: jax.Array) -> jax.Array:
        return registers.across_lanes(combine, registers.reduce(combine, x, axis=0), lanes)

    top = jnp.maximum(over_parts(jnp.maximum, tops), sink)
    weights = jnp.where(own < count, jnp.exp(tops - spread(top, own)), 0)
    total = over_parts(jnp.add, totals * weights) + jnp.exp(sink - top)
    return top, total, over_parts(jnp.add, weighted * spread(weights, weighted))


def _kernel(tree: Any, lanes: int, index: Index, *refs: Ref) -> None:
    (parts, sinks, lost), (out, lse) = tree.unflatten(refs[:-2]), refs[-2:]
    (sequence, group, block), (_, count, dim) = index, out.shape
    threads = dim // _CHANNELS * lanes  # Of a query.
    query = group * ceil_div(THREADS, threads) + lax.div(registers.index(), threads)
    thread = lax.rem(block * THREADS + registers.index(), threads)
    channel = lax.div(thread, lanes) * _CHANNELS
    is_writer = (query < count) & (thread & (lanes - 1) == 0)
    query, sink = jnp.minimum(query, count - 1), registers.full((), -jnp.inf)
    if sinks is not None:
        sink = accesses.take(sinks, lax.rem(query, sinks.shape[0]))
    is_lost = None if lost is None else lost[sequence]
    top, total, weighted = _merged(parts.at[sequence], query, channel, lanes, sink)
    x = weighted / spread(jnp.where(total == 0, 1, total), weighted)
    x = x if is_lost is None else x + jnp.where(is_lost, jnp.nan, 0.0)
    if out.dtype == jnp.bfloat16:
        x = bf16x2.pack(regroup(lambda x: x.reshape(2, 2), x))
    offsets = jnp.where(is_writer, channel * out.dtype.itemsize, -1)
    accesses.store(out.at[sequence], offsets, x, query)
    offsets = jnp.where(is_writer & (thread == 0), 0, registers.full((), -1, jnp.int32))
    accesses.store(lse.at[sequence], offsets, stack([top + jnp.log(total)]), query)


def merge(problem: AttentionProblem, parts: jax.Array) -> Solution:
    """Of float32 [B, T * N, parts, value_dim + TAIL]."""
    (batch, queries, count, _), dim = parts.shape, problem.value_dim
    lanes = min(32, next_power_of_two(ceil_div(count, _PARTS_A_LANE)))
    threads = dim // _CHANNELS * lanes
    dtype = problem.out_dtype if problem.out_dtype == jnp.bfloat16 else np.dtype(np.float32)
    inputs, tree = jax.tree.flatten((parts, problem.sinks, problem.visibility.invalid_rows))
    out, lse = launch(
        functools.partial(_kernel, tree, lanes),
        inputs,
        [
            jax.ShapeDtypeStruct((batch, queries, dim), dtype),
            jax.ShapeDtypeStruct((batch, queries), jnp.float32),
        ],
        grid=(batch, ceil_div(queries, ceil_div(THREADS, threads)), ceil_div(threads, THREADS)),
        reduces_across_warps=False,
        sm=SM,
        kernel_name="mxfp_merge",
    )
    shape = batch, problem.q.length, problem.q.heads
    return Solution(out.reshape(*shape, dim).astype(problem.out_dtype), lse.reshape(shape).mT)
