"""The kernel that merges each query's partial softmaxes into its result.

XLA would need one launch for the largest logit and another for the sums. A thread takes four
channels of a query. If there are many parts, neighbouring lanes share them.
"""

import functools
from typing import Any, NamedTuple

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

_TAIL = 4  # A part has the weighted sum of the values, and then the total, the top and padding.
_CHANNELS, _PARTS_A_LANE = 4, 8


class Ends(NamedTuple):
    """What finishes one sequence's softmaxes, and where they go."""

    sinks: Ref | None
    is_lost: jax.Array | None
    out: Ref
    lse: Ref

    @classmethod
    def of(cls, sequence: Any, sinks: Ref | None, lost: Ref | None, out: Ref, lse: Ref) -> "Ends":
        is_lost = None if lost is None else lost[sequence]
        return cls(sinks, is_lost, out.at[sequence], lse.at[sequence])


class Softmaxes(NamedTuple):
    """Registers whose first axis is the parts, and whose next, if any, is the thread's queries."""

    tops: jax.Array
    totals: jax.Array
    weighted: jax.Array  # [..., channels]


def finish(
    ends: Ends, parts: Softmaxes, query: jax.Array, channel: jax.Array, lanes: int = 1
) -> None:
    """Merges the parts that `lanes` hold, and stores them from `channel` on, unless that is -1."""

    def over_parts(combine: Any, x: jax.Array) -> jax.Array:
        return registers.across_lanes(combine, registers.reduce(combine, x, axis=0), lanes)

    (tops, totals, weighted), sink = parts, registers.full(query.shape[:-1], -jnp.inf)
    if ends.sinks is not None:
        sink = accesses.take(ends.sinks, lax.rem(query, ends.sinks.shape[0]))
    top = jnp.maximum(over_parts(jnp.maximum, tops), sink)
    weights = jnp.exp(tops - spread(top, tops, axis=1))
    total = over_parts(jnp.add, totals * weights) + jnp.exp(sink - top)
    x = over_parts(jnp.add, weighted * spread(weights, weighted))
    x /= spread(jnp.where(total == 0, 1, total), x)
    x = x if ends.is_lost is None else x + jnp.where(ends.is_lost, jnp.nan, 0.0)
    if ends.out.dtype == jnp.bfloat16:
        x = bf16x2.pack(regroup(lambda x: x.reshape(*x.shape[:-1], -1, 2), x))
    accesses.store(ends.out, channel * ends.out.dtype.itemsize, x, query)
    lse = regroup(lambda x: x[..., None], top + jnp.log(total))
    accesses.store(ends.lse, jnp.where(channel == 0, channel, -1), lse, query)


def store_part(
    out: Ref,
    softmax: Softmaxes,
    query: jax.Array,
    channel: jax.Array,
    part: Any = 0,
    parts: int = 1,
) -> None:
    """Stores one softmax from `channel` on, as one of the `parts` in its query's row of `out`."""
    width = out.shape[1] // parts
    tail = regroup(lambda *xs: np.stack(xs, -1), softmax.totals, softmax.tops)
    first = channel + part * width
    accesses.store(out, jnp.where(channel == 0, 4 * (first + width - _TAIL), -1), tail, query)
    accesses.store(out, jnp.where(channel >= 0, 4 * first, -1), softmax.weighted, query)


def _load(parts: Ref, query: jax.Array, channel: jax.Array, lanes: int) -> Softmaxes:
    (_, count, width), lane = parts.shape, registers.index() & (lanes - 1)
    own = stack([lane + first for first in range(0, count, lanes)])
    starts, rows = jnp.minimum(own, count - 1) * (4 * width), spread(query, own)
    tails = accesses.load(parts, starts + 4 * (width - _TAIL), 8, jnp.float32, rows)
    weighted = accesses.load(parts, starts + spread(4 * channel, own), 16, jnp.float32, rows)
    totals, tops = (regroup(lambda x, i=i: x[:, i], tails) for i in range(2))
    return Softmaxes(jnp.where(own < count, tops, -jnp.inf), totals, weighted)


def _kernel(tree: Any, lanes: int, index: Index, *refs: Ref) -> None:
    (parts, *given), (sequence, group, block) = tree.unflatten(refs[:-2]), index
    ends = Ends.of(sequence, *given, *refs[-2:])
    count, dim = ends.out.shape
    threads = dim // _CHANNELS * lanes  # Of a query.
    query = group * ceil_div(THREADS, threads) + lax.div(registers.index(), threads)
    thread = lax.rem(block * THREADS + registers.index(), threads)
    channel = lax.div(thread, lanes) * _CHANNELS
    is_writer = (query < count) & (thread & (lanes - 1) == 0)
    query = jnp.minimum(query, count - 1)
    loaded = _load(parts.at[sequence], query, channel, lanes)
    finish(ends, loaded, query, jnp.where(is_writer, channel, -1), lanes)


def _result_types(problem: AttentionProblem) -> list[jax.ShapeDtypeStruct]:
    """Of `Ends.out` and `lse`, for all the sequences."""
    rows = problem.batch, problem.q.length * problem.q.heads
    dtype = problem.out_dtype if problem.out_dtype == jnp.bfloat16 else np.dtype(np.float32)
    out = jax.ShapeDtypeStruct((*rows, problem.value_dim), dtype)
    return [out, jax.ShapeDtypeStruct(rows, jnp.float32)]


def ends_and_outputs(problem: AttentionProblem, splits: int, softmaxes: int) -> tuple[Any, Any]:
    """For a kernel whose blocks have so many `softmaxes`. If no keys are split, it can `finish`.

    It then gets the sinks and the invalid rows. Otherwise it gets None, and stores its parts.
    """
    results = _result_types(problem)
    if splits == 1:
        return (problem.sinks, problem.visibility.invalid_rows), results
    shape = *results[1].shape, splits, softmaxes * (problem.value_dim + _TAIL)
    return None, [jax.ShapeDtypeStruct(shape, jnp.float32)]


def solution_of(problem: AttentionProblem, outputs: list[jax.Array]) -> Solution:
    """From what such a kernel gave."""
    if len(outputs) == 1:
        rows = outputs[0].shape[:2]
        outputs = _merge(problem, outputs[0].reshape(*rows, -1, problem.value_dim + _TAIL))
    (out, lse), shape = outputs, (problem.batch, problem.q.length, problem.q.heads)
    return Solution(out.reshape(*shape, -1).astype(problem.out_dtype), lse.reshape(shape).mT)


def _merge(problem: AttentionProblem, parts: jax.Array) -> list[jax.Array]:
    batch, queries, count, _ = parts.shape
    lanes = min(32, next_power_of_two(ceil_div(count, _PARTS_A_LANE)))
    threads = problem.value_dim // _CHANNELS * lanes
    inputs, tree = jax.tree.flatten((parts, problem.sinks, problem.visibility.invalid_rows))
    return launch(
        functools.partial(_kernel, tree, lanes),
        inputs,
        _result_types(problem),
        grid=(batch, ceil_div(queries, ceil_div(THREADS, threads)), ceil_div(threads, THREADS)),
        reduces_across_warps=False,
        sm=SM,
        kernel_name="mxfp_merge",
    )
