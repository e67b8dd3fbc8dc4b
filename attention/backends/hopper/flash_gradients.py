"""The flash kernel's backward pass, which prepares and launches `flash_gradients_kernel`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, pad_to_multiple, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.warpgroups import panels
from mxfp._ops.routing.devices import Target
from mxfp.attention._centers import Centers, centered, centers_at, have_offsets, less
from mxfp.attention.backends.groups import find_groups
from mxfp.attention.backends.hopper.flash_gradients_kernel import (
    RUN,
    SLABS,
    Extras,
    Pair,
    Rows,
    Stage,
    has_plain_keys,
    kernel,
    sum_keys,
    sum_queries,
)
from mxfp.attention.backends.hopper.flash_inputs import padded_centers
from mxfp.attention.backends.hopper.flash_rounding import as_rounded
from mxfp.attention.backends.hopper.masks import Mask, make_mask
from mxfp.attention.backends.hopper.runs import (
    LOG2_E,
    Stream,
    launch_runs,
    most_stages,
)
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Gradients,
    Solution,
    Span,
    Visibility,
    anywhere,
    finite,
)

_SUMS = 256  # The columns of gradients that a warpgroup has registers for.
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


def _scratch(
    held: Pair, streamed: Pair, mask: Mask, streamed_rows: Rows | None, dtype: np.dtype
) -> dict[str, Any] | None:
    """None if two stages do not fit."""

    def stacks(tokens: Pair, stages: int, rows: int) -> Pair:
        return jax.tree.map(lambda x: panels((stages,), rows, x.shape[3], _BF16), tokens)

    def tiles(stages: int) -> Stage:
        rows = jax.tree.map(lambda _: plgpu.SMEM((stages, 1, mask.tile), _F32), streamed_rows)
        return Stage(stacks(streamed, stages, mask.tile), mask.stages(stages), rows)

    own, buffers = stacks(held, 1, RUN), warpgroups.store_buffers(SLABS, dtype, slots=1)
    if (stages := most_stages(lambda n: (own, buffers, tiles(n)))) < 2:
        return None
    streams = {"own": Stream.scratch(own, SLABS), "tiles": Stream.scratch(tiles(stages), SLABS)}
    return streams | {"buffers": buffers}


def _launch(
    problem: AttentionProblem,
    target: Target,
    body: Callable[..., None],
    inputs: tuple[Pair, Pair, Rows, Extras],
    outputs: list[jax.ShapeDtypeStruct],
    largest_tile: int,
) -> list[jax.Array]:
    holds_queries, heads = body is sum_queries, outputs[0].shape[2]
    streamed_rows = None if holds_queries else inputs[2]
    for tile in largest_tile, largest_tile // 2:
        mask = make_mask(problem, SLABS, tile, holds_queries)
        if scratch := _scratch(*inputs[:2], mask, streamed_rows, outputs[0].dtype):
            break
    return launch_runs(
        functools.partial(kernel, problem, problem.q.heads // heads, body),
        inputs,
        outputs,
        mask,
        (problem.batch, heads, heads // problem.k.heads),
        target.multiprocessors,
        grows=holds_queries,
        scratch_types=scratch,
        kernel_name=f"mxfp_flash_{'query' if holds_queries else 'key'}_gradients",
    )


def _operands(problem: AttentionProblem) -> list[jax.Array]:
    """q, k and v [B, length, heads, H] in bf16, rounded as the forward pass rounded them."""
    if problem.centers.pending:
        k = centered(problem.k.values, problem.centers.firsts)
        problem = dataclasses.replace(problem, k=dataclasses.replace(problem.k, values=k))
    tiles = problem.q.tile(_F32), *problem.keys_and_values(Span(0, problem.key_count), _F32)
    q, k, v = (tile.dequantize().swapaxes(1, 2) for tile in tiles)
    floats = (
        as_rounded(q, k, v, problem.quantize_in_kernel) if problem.quantize_in_kernel else (q, k, v)
    )
    q, k, v = (x.astype(_BF16) for x in floats)
    is_copied = problem.quantize_in_kernel or problem.q.format
    return [finite(q) if is_copied or _may_see_nothing(problem) else q, k, v]


def _may_see_nothing(problem: AttentionProblem) -> bool:
    """Whether some queries may be padding."""
    visibility = problem.visibility
    is_oblong = problem.q.length > problem.key_count and visibility.left is not None
    others = dataclasses.replace(visibility, segments=None)
    has_two_ids = visibility.segments is not None and not visibility.shares_ids
    return is_oblong or has_two_ids or bool(jax.tree.leaves(others))


def _sees_last_tile(visibility: Visibility) -> bool:
    """Whether each query that sees a key surely sees one in the last tile of its slab."""
    if visibility.blocks is not None:
        return False
    if visibility.right == 0 and visibility.newest is None:
        return visibility.segments is None or visibility.shares_ids
    return visibility.segments is None and visibility.left is None and visibility.right is None


def _with_centers(problem: AttentionProblem) -> AttentionProblem:
    """Centers plain keys in the heads where they have offsets, and so lose no bits by it."""
    k, shape = problem.k.values, (problem.batch, problem.q.length, problem.key_count)
    groups = find_groups(problem.visibility, None, (*shape, problem.k.heads))
    of_queries, of_keys = (
        jnp.where(have_offsets(k, 5)[:, None, :, None], centers_at(k, firsts), 0)
        for firsts in groups
    )
    keys = dataclasses.replace(problem.k, values=less(k, of_keys))
    return dataclasses.replace(problem, k=keys, centers=Centers(vectors=of_queries.swapaxes(1, 2)))


def _head_splits(problem: AttentionProblem, target: Target) -> int:
    """Into how many parts a key head's query heads go, so that there are runs enough for all."""
    runs = problem.batch * problem.k.heads * ceil_div(problem.key_count, RUN)
    divisors = [n for n in range(1, problem.group + 1) if problem.group % n == 0]
    return next((n for n in divisors if n * runs >= 2 * target.multiprocessors), problem.group)


def gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    # Or XLA dequantizes during the forward pass, and keeps that in memory.
    problem, cotangent = lax.optimization_barrier((problem, cotangent))
    is_plain, is_mended = has_plain_keys(problem), _sees_last_tile(problem.visibility)
    if is_plain and not (is_mended or problem.k.head_major or problem.q.format):
        problem = _with_centers(problem)
    q, k, v = _operands(problem)
    queries, keys = Pair(q, cotangent.astype(_BF16)), Pair(k, v)

    def by_row(x: jax.Array) -> jax.Array:
        return pad_to_multiple(x, {2: RUN})[:, :, None]

    def result(x: jax.Array, heads: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        shape = (*x.shape[:2], heads, x.shape[3])
        return jax.ShapeDtypeStruct(shape, dtype if dtype.itemsize == 2 else _F32)

    lse, shifts = solution.lse, None if problem.shifts is None else finite(problem.shifts)
    if shifts is not None:
        lse, shifts = (lse, shifts / problem.softcap) if problem.softcap else (lse - shifts, None)
    rows = jax.tree.map(by_row, Rows(lse * LOG2_E, solution.row_term(cotangent), shifts))
    shares = None if problem.sinks is None else by_row(solution.shares_of(problem.sinks))
    extras = Extras(shares, padded_centers(problem, RUN))

    def query_pass(rows: Rows) -> tuple[jax.Array, Rows]:
        outputs = [jax.ShapeDtypeStruct(rows.lse.shape, _F32)] * 2
        outputs.insert(0, result(q, problem.q.heads, problem.q.dtype))
        inputs, tile = (queries, keys, rows, extras), 128 if problem.q.dim <= 128 else 64
        dq, lse, mean = _launch(problem, target, sum_queries, inputs, outputs, tile)
        return dq, Rows(lse, mean, rows.shift)

    def mended_where(heads: jax.Array, rows: Rows) -> Rows:
        each = heads.repeat(problem.group, axis=1)[:, :, None, None]
        return jax.tree.map(functools.partial(jnp.where, each), query_pass(rows)[1], rows)

    if not is_mended:
        _, rows = query_pass(rows)
    elif is_plain:  # No format's error hides what the estimate misses.
        heads = solution.blurs_row_term(problem.k.heads)
        rows = lax.cond(anywhere(heads), mended_where, lambda _, rows: rows, heads, rows)
    dq, mended = query_pass(rows)

    splits, sums = _head_splits(problem, target), dict[str, jax.Array]()
    dtype = problem.k.dtype if splits == 1 else _F32
    fit_together = round_up(k.shape[3], SLAB) + round_up(v.shape[3], SLAB) <= _SUMS
    for wanted in ["kv"] if fit_together else ["k", "v"]:
        held = keys if "k" in wanted else keys._replace(weighed=None)
        outputs = [result(k if n == "k" else v, problem.k.heads * splits, dtype) for n in wanted]
        body, inputs = functools.partial(sum_keys, wanted), (held, queries, mended, Extras())
        sums.update(zip(wanted, _launch(problem, target, body, inputs, outputs, SLAB), strict=True))
    dk, dv = (sums[n].reshape(*k.shape[:3], splits, -1).sum(axis=3) for n in "kv")
    return Gradients(dq, dk, dv, None).cast_for(problem)
