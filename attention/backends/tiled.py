"""Attention in plain XLA, a tile at a time, with an online softmax.

Memory is linear in the lengths, forward and backward. The loop over keys covers only those
that some query of the tile can see, so its time follows a cache's live length. A last tile
is moved back to end at the edge, which spares a padded copy of the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import ceil_div, iota
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention._tokens import Tile
from mxfp.attention.backends.packing import Pieces, in_pieces
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Backend,
    Gradients,
    Solution,
    Span,
    finite,
)


class _Tiling(NamedTuple):
    rows: int
    columns: int
    dtype: np.dtype  # Of the products' operands.


class Softmax(NamedTuple):
    """A running softmax: its largest logit, and two sums of exp(logit - top)."""

    top: jax.Array  # [B, N, rows]
    total: jax.Array
    weighted: jax.Array  # [B, N, rows, width]

    @classmethod
    def start(cls, problem: AttentionProblem, rows: int, width: int) -> "Softmax":
        shape = (problem.batch, problem.q.heads, rows)
        sinks = -jnp.inf if problem.sinks is None else problem.sinks[None, :, None]
        top = jnp.maximum(jnp.full(shape, sinks, jnp.float32), jnp.finfo(jnp.float32).min)
        zeros = jnp.zeros((*shape, width), jnp.float32)
        return _compat.vary_like(cls(top, jnp.exp(sinks - top), zeros), problem)

    def add(self, logits: jax.Array, weigh: Callable[[jax.Array], jax.Array]) -> "Softmax":
        """Takes in `logits` [B, N, rows, columns]. `weigh` sums their values by weights."""
        top = jnp.maximum(self.top, logits.max(axis=3))
        weights, decay = jnp.exp(logits - top[..., None]), jnp.exp(self.top - top)
        weighted = self.weighted * decay[..., None] + weigh(weights)
        return Softmax(top, self.total * decay + weights.sum(axis=3), weighted)

    def finish(self, problem: AttentionProblem) -> Solution:
        out = self.weighted / jnp.where(self.total == 0, 1, self.total)[..., None]
        out = problem.visibility.fill_invalid(out.swapaxes(1, 2).astype(problem.out_dtype))
        return Solution(out, self.top + jnp.log(self.total))


def product_dtype(q: np.dtype, k: np.dtype, target: Target) -> np.dtype:
    is_narrow = target.platform != "cpu" and q == k == jnp.bfloat16
    return np.dtype(jnp.bfloat16 if is_narrow else jnp.float32)


def _tiling(problem: AttentionProblem, target: Target) -> _Tiling:
    side = 128 if target.platform == "cpu" else 1024  # A CPU's tile should stay in its cache.
    rows, columns = (jax.core.min_dim(side, n) for n in (problem.q.length, problem.key_count))
    return _Tiling(rows, columns, product_dtype(problem.q.dtype, problem.k.dtype, target))


def _over_keys(
    problem: AttentionProblem, rows: Span, size: int, step: Callable[..., Any], state: Any
) -> Any:
    """Folds `step(columns, state)` over the tiles that `rows` can see."""
    low, high = problem.visibility.bounds(rows.indices, problem.key_count)
    return lax.fori_loop(
        low.min() // size,
        ceil_div(high.max(), size),
        lambda i, state: step(Span.at(i, size, problem.key_count), state),
        state,
    )


def _queries(problem: AttentionProblem, rows: Span, dtype: np.dtype) -> Tile:
    # If XLA sees that both operands were fp8, a GPU sums in its short accumulator.
    return lax.optimization_barrier(problem.q.window(rows.start, rows.size).tile(dtype))


def _product(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """An einsum of `x` [B, N, rows, ...], whose heads join its rows, and `y` [B, K, ...]."""
    grouped = x.astype(y.dtype).reshape(*y.shape[:2], -1, x.shape[3])
    result = jnp.einsum(spec, grouped, y, preferred_element_type=jnp.float32)
    return result.reshape(*x.shape[:3], -1)


def _per_column(scales: jax.Array, heads: int) -> jax.Array:
    return jnp.repeat(scales, heads // scales.shape[1], axis=1)[:, :, None]


def _against(x: jax.Array, tile: Tile) -> jax.Array:
    """Each row of `x` times each token of `tile`."""
    return _product("bkth,bksh->bkts", x, tile.values) * _per_column(tile.scales, x.shape[1])


def _weigh(tile: Tile, weights: jax.Array) -> jax.Array:
    weights *= _per_column(tile.scales, weights.shape[1])
    return _product("bkts,bksh->bkth", weights, tile.values)


def _scores(problem: AttentionProblem, q: Tile, k: Tile) -> jax.Array:
    return _against(q.values, k) * (q.scales * problem.scale)[..., None]


def _shifts(problem: AttentionProblem, rows: Span) -> jax.Array | None:
    return None if problem.shifts is None else rows.of(problem.shifts, 2)


def _bias(problem: AttentionProblem, rows: Span, columns: Span) -> jax.Array | None:
    return None if problem.bias is None else columns.of(rows.of(problem.bias, 2), 3)


def over_queries(
    problem: AttentionProblem, size: int, solve: Callable[[Span], Softmax]
) -> Solution:
    """Puts together the results of tiles of `size` queries."""
    shape = (problem.batch, problem.q.length, problem.q.heads)

    def step(index: jax.Array, whole: Solution) -> Solution:
        rows = Span.at(index, size, shape[1])
        part = solve(rows).finish(problem)
        out = lax.dynamic_update_slice_in_dim(whole.out, part.out, rows.start, 1)
        return Solution(out, lax.dynamic_update_slice_in_dim(whole.lse, part.lse, rows.start, 2))

    out = jnp.zeros((*shape, problem.value_dim), problem.out_dtype)
    empty = Solution(out, jnp.zeros(shape, jnp.float32).mT)
    return lax.fori_loop(0, ceil_div(shape[1], size), step, _compat.vary_like(empty, problem))


def _gathers(problem: AttentionProblem) -> bool:
    visibility = problem.visibility
    per_score = problem.bias, visibility.mask, visibility.segments
    return visibility.blocks is not None and all(x is None for x in per_score)


def _solve_by_blocks(problem: AttentionProblem, dtype: np.dtype, rows: Span) -> Softmax:
    """Gathers one of each query's own blocks at a time, as a batch of B x K x rows."""
    visibility, length = problem.visibility, problem.key_count
    assert visibility.blocks is not None
    q = _queries(problem, rows, dtype)
    ids = rows.of(visibility.blocks, 1).swapaxes(1, 2)
    low, high = (bound[:, None, :, None] for bound in visibility.bounds(rows.indices, length))
    offsets = iota(visibility.block_size).reshape(1, 1, 1, -1)

    def product(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
        grouped = x.astype(dtype).reshape(*y.shape[:2], -1, *x.shape[2:])
        return lax.collapse(jnp.einsum(spec, grouped, y, preferred_element_type=jnp.float32), 1, 3)

    def step(index: jax.Array, softmax: Softmax) -> Softmax:
        at = lax.dynamic_slice_in_dim(ids, index, 1, 3) * visibility.block_size + offsets
        seen = (at >= low) & (at < high)
        k, v = problem.gather(at, seen, dtype)
        k_scales, v_scales, seen = (
            x.repeat(problem.group, axis=1) for x in (k.scales, v.scales, seen)
        )
        scores = product("bkgth,bktsh->bkgts", q.values, k.values) * k_scales
        scores *= (q.scales * problem.scale)[..., None]
        logits = problem.adjust(scores, _shifts(problem, rows), None)
        return softmax.add(
            jnp.where(seen, logits, -jnp.inf),
            lambda weights: product("bkgts,bktsh->bkgth", weights * v_scales, v.values),
        )

    empty = Softmax.start(problem, rows.size, problem.value_dim)
    return lax.fori_loop(0, (ids >= 0).sum(axis=3).max(), step, empty)


def _softmax(
    problem: AttentionProblem,
    tiling: _Tiling,
    rows: Span,
    weigh: Callable[..., jax.Array],
    width: int,
) -> Softmax:
    """`weigh(values, weights)` gives what a tile adds to the weighted sum, of that `width`."""
    q, shifts = _queries(problem, rows, tiling.dtype), _shifts(problem, rows)

    def step(columns: Span, softmax: Softmax) -> Softmax:
        k, v = problem.keys_and_values(columns, tiling.dtype)
        logits = problem.adjust(_scores(problem, q, k), shifts, _bias(problem, rows, columns))
        seen = problem.visibility.sees(rows, columns, problem.key_count, problem.q.heads)
        return softmax.add(jnp.where(seen, logits, -jnp.inf), functools.partial(weigh, v))

    empty = Softmax.start(problem, rows.size, width)
    return _over_keys(problem, rows, tiling.columns, step, empty)


def _run(problem: AttentionProblem, target: Target) -> Solution:
    tiling = _tiling(problem, target)
    if _gathers(problem):
        size = min(
            problem.q.length, max(1, tiling.rows * 8 // problem.visibility.block_size), tiling.rows
        )
        return over_queries(
            problem, size, functools.partial(_solve_by_blocks, problem, tiling.dtype)
        )
    solve = functools.partial(_softmax, problem, tiling, weigh=_weigh, width=problem.value_dim)
    return over_queries(problem, tiling.rows, solve)


def _add_at(whole: jax.Array, part: jax.Array, spans: dict[int, Span]) -> jax.Array:
    starts = (spans[i].start if i in spans and n > 1 else 0 for i, n in enumerate(whole.shape))
    corner = [jnp.int32(start) for start in starts]  # With x64 on, their types would differ.
    return lax.dynamic_update_slice(
        whole, lax.dynamic_slice(whole, corner, part.shape) + part, corner
    )


def _onto_keys(weights: jax.Array, x: jax.Array, kv_heads: int) -> jax.Array:
    """Sums rows `x` [B, N, rows, H] onto each key by `weights`, as [B, columns, K, H]."""
    weights, x = (y.astype(x.dtype).reshape(len(y), kv_heads, -1, y.shape[3]) for y in (weights, x))
    return jnp.einsum("bkts,bkth->bskh", weights, x, preferred_element_type=jnp.float32)


def _measured(
    problem: AttentionProblem, tiling: _Tiling, rows: Span, d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's largest logit, the log of its sum below that, and its `row_term`."""

    def weigh(v: Tile, weights: jax.Array) -> jax.Array:
        return (weights * _against(d_out, v)).sum(axis=3, keepdims=True)

    top, total, weighted = _softmax(problem, tiling, rows, weigh, 1)
    total = jnp.where(total == 0, 1, total)[..., None]
    return top[..., None], jnp.log(total), weighted / total


def gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    """Recomputes each tile's weights from the logs of the denominators.

    A first pass over the keys measures what the solution may have rounded away: the log of the
    sum beside a bias of -1e9, and the spread of the values beside their offset.
    """
    tiling, kv_heads = _tiling(problem, target), problem.k.heads
    is_exact = target.platform == "cpu" and problem.out_dtype.itemsize >= 4 and problem.bias is None
    row_term = solution.row_term(cotangent)

    def add_rows(index: jax.Array, sums: Gradients) -> Gradients:
        rows = Span.at(index, tiling.rows, problem.q.length)
        q, shifts = jax.tree.map(
            finite, (_queries(problem, rows, tiling.dtype), _shifts(problem, rows))
        )
        d_out = rows.of(cotangent, 1).swapaxes(1, 2).astype(tiling.dtype)
        lse, mean = (rows.of(x, 2)[..., None] for x in (solution.lse, row_term))
        counts = (rows.indices >= rows.first)[None, None, :, None] & (lse > -jnp.inf)
        top, rest = lse, jnp.float32(0)
        if not is_exact:
            top, rest, mean = _measured(problem, tiling, rows, d_out)

        def add_tile(columns: Span, sums: Gradients) -> Gradients:
            k, v = problem.keys_and_values(columns, tiling.dtype)
            logits, vjp = jax.vjp(
                problem.adjust, _scores(problem, q, k), shifts, _bias(problem, rows, columns)
            )
            seen = (
                problem.visibility.sees(rows, columns, problem.key_count, problem.q.heads) & counts
            )
            weights = jnp.where(seen, jnp.exp(logits - top - rest), 0)
            scores, of_shifts, bias = vjp(weights * (_against(d_out, v) - mean))
            scores *= problem.scale
            onto_queries = _weigh(k, scores).swapaxes(1, 2)
            if of_shifts is not None:
                onto_queries += problem.through_shifts(of_shifts, rows)
            onto_keys = _onto_keys(scores * q.scales[..., None], q.values, kv_heads)
            return Gradients(
                _add_at(sums.q, onto_queries, {1: rows}),
                _add_at(sums.k, onto_keys, {1: columns}),
                _add_at(sums.v, _onto_keys(weights, d_out, kv_heads), {1: columns}),
                None if sums.bias is None else _add_at(sums.bias, bias, {2: rows, 3: columns}),
            )

        return _over_keys(problem, rows, tiling.columns, add_tile, sums)

    per_key = (problem.batch, problem.key_count, kv_heads)
    zeros = Gradients(
        jnp.zeros((*cotangent.shape[:3], problem.q.dim), jnp.float32),
        jnp.zeros((*per_key, problem.k.dim), jnp.float32),
        jnp.zeros((*per_key, problem.value_dim), jnp.float32),
        None if problem.bias is None else jnp.zeros_like(problem.bias),
    )
    tiles = ceil_div(problem.q.length, tiling.rows)
    return lax.fori_loop(0, tiles, add_rows, _compat.vary_like(zeros, problem)).cast_for(problem)


def _method(problem: AttentionProblem, target: Target) -> Method:
    if problem.is_packed:
        problem = jax.eval_shape(lambda x: Pieces.evenly(x).as_rows(x), problem)
    rows, columns, dtype = _tiling(problem, target)
    parts = "the chosen blocks" if _gathers(problem) else f"tiles of {rows} x {columns}"
    caveat = "; it is slow on a GPU" if target.is_gpu else ""
    description = f"an online softmax over {parts}, with products in {dtype}{caveat}"
    return Method(description, in_pieces(_run))


BACKEND = Backend(name="tiled", method=_method, gradients=gradients)
