"""Strings the passes and the GEMM together."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div, pad_to_multiple, repeat_to
from mxfp._mosaic.sizes import STEP, STEP_BLOCKS
from mxfp._numerics.encoding import default_cross_axis, per_tensor_shape
from mxfp._numerics.formats import INT8, block_length
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp.backends import folding
from mxfp.backends.groups import folds_tiles_apart
from mxfp.backends.hopper.gemm import gemm
from mxfp.backends.hopper.gemm_block import Config, Side
from mxfp.backends.hopper.support import declines_format
from mxfp.backends.hopper.tiling import Tiling, choose_grouped_tiling, choose_tiling
from mxfp.backends.hopper.walks import Dense, GroupedContraction, GroupedRows, Walk
from mxfp.backends.problem import INT8_OVERFLOW, Encoding, GemmProblem, Operand
from mxfp.backends.quantize import passes


def _as_a_pass_takes_it(operand: Operand) -> Operand:
    """Floats, with the rotation done by XLA unless the pass has it."""
    assert operand.format is not None
    folds = folding.can_fold(operand.format)
    if folds and operand.owners and operand.owners.fold_apart:
        operand = dataclasses.replace(operand, owners=None)
    is_narrow = (operand.hadamard or 0) <= passes.MX_BLOCK
    pass_rotates = folds and operand.transposed and is_narrow
    return operand if pass_rotates else operand.rotated()


def _has_row_pass(operand: Operand) -> bool:
    assert operand.format is not None
    return not block_length(operand.format) or folding.can_fold(operand.format)


def _quantize(operand: Operand) -> QTensor:
    assert operand.format is not None
    if _has_row_pass(operand):
        return passes.quantize_to_rows(_as_a_pass_takes_it(operand))[0]
    if operand.noise is None and not declines_format(operand.format):
        return passes.quantize_to_blocks(operand.rotated())
    return operand.quantized()


def to_bytes(operand: Operand) -> QTensor:
    """The operand as `prepare` would give it."""
    q = operand.data
    assert isinstance(q, QTensor)
    if folding.can_fold(q.format) and not folding.is_folded(q):
        return passes.fold(q, operand.transposed)
    if operand.transposed:
        return dataclasses.replace(q, values=passes.make_contiguous(q.values))
    return q


def prepare(first: Operand, second: Operand | None = None) -> Sequence[QTensor]:
    """Quantizes floats for the GEMM. With their transpose, one read serves both where it can."""
    if second is None:
        return [_quantize(first)]
    assert first.format is not None
    if _has_row_pass(first) and _has_row_pass(second):
        return passes.quantize_to_rows(*map(_as_a_pass_takes_it, (first, second)))
    is_plain = first.quantizer == second.quantizer and first.noise is None and not second.hadamard
    if is_plain and block_length(first.format) == STEP and first.transposed != second.transposed:
        if second.owners:
            return passes.quantize_rows_and_tiles(first, second)
        turned, in_place = passes.quantize_both_ways(first if first.transposed else second)
        return (turned, in_place) if first.transposed else (in_place, turned)
    return _quantize(first), _quantize(second)


def _step_shifts(folded: QTensor) -> jax.Array:
    """As the GEMM reads them. XLA drops this where a pass has just written them that way."""
    shifts = pad_to_multiple(folded.scales.view(jnp.int8), {2: STEP_BLOCKS})
    return lax.collapse(shifts.reshape(*shifts.shape[:2], -1, STEP_BLOCKS).swapaxes(1, 2), 2)


def _step_length(q: QTensor) -> int | None:
    """How many values of K share a float32 scale, if not all."""
    return None if folding.is_folded(q) else block_length(q.format)


def as_side(q: QTensor, steps: int) -> Side:
    if folding.is_folded(q):
        return as_side(folding.row_scaled(q), steps)._replace(shifts=_step_shifts(q))
    (batch, rows, _), block, scales = q.shape, block_length(q.format), q.scales.mT
    if block is not None:
        scales = repeat_to(scales, block // STEP, 1, steps)
        scales = scales if q.cross_axis is None else repeat_to(scales, block, 2, rows)
    return Side(q.values, jnp.broadcast_to(scales, (batch, steps, rows)))


def _plan(problem: GemmProblem, target: Target, scales_steps: bool) -> tuple[Tiling, Walk]:
    (_, m, n, _), groups = problem.sizes, problem.groups
    if groups is None:
        tiling, splits = choose_tiling(problem.sizes, target, scales_steps)
        return tiling, Dense(splits)
    if groups.contracted:
        mean = groups.count, m, n, ceil_div(groups.tokens, groups.count)
        tiling, _ = choose_tiling(mean, target, scales_steps, may_split=False)
        return tiling, GroupedContraction(groups.count, groups.tokens)
    has_epilogue = problem.epilogue is not None
    tiling = choose_grouped_tiling(
        problem.sizes, groups.count, target.multiprocessors, has_epilogue
    )
    return tiling, GroupedRows(groups.count)


def _continued(side: Side, more: Side) -> Side:
    """Both along K. Each has scales for every step, and only those are copied."""
    scales, shifts = jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), side[1:3], more[1:3])
    return Side(side.values, scales, shifts, more.values)


def fp8_gemm(problem: GemmProblem, target: Target, folds: bool) -> Any:
    k, lhs, rhs = problem.sizes[3], to_bytes(problem.lhs), to_bytes(problem.rhs)
    also, groups = problem.also, problem.groups
    if also and lhs.values.dtype == INT8:  # Its sums are integers, which take no scale on the way.
        pairs = (problem.lhs, problem.rhs), also
        alone = (dataclasses.replace(problem, lhs=a, rhs=b, also=None) for a, b in pairs)
        return jnp.add(*(fp8_gemm(each, target, folds) for each in alone))
    steps = ceil_div(k, STEP) if also or _step_length(lhs) or _step_length(rhs) else 1
    stepwise = [bool(also or (steps > 1 and _step_length(q))) for q in (lhs, rhs)]
    if groups and groups.contracted:  # Blocks, and a fold made here, give each tile its own scales.
        has_blocks = any(map(_step_length, (lhs, rhs)))
        stepwise = [has_blocks or (folds and x) for x in folds_tiles_apart(*problem.sizes[1:3])]
    tiling, walk = _plan(problem, target, any(stepwise) or folds)
    terms = groups.tokens if groups and groups.contracted else k
    in_one_sum = terms < INT8_OVERFLOW if lhs.values.dtype == INT8 else problem.fast_accumulate
    options: Any = tuple(stepwise), rhs.cross_axis is not None, in_one_sum
    config = Config(tiling, target.multiprocessors, walk, *options)
    sides = as_side(lhs, steps), as_side(rhs, steps)
    if also:
        more = (as_side(to_bytes(x), steps) for x in also)
        sides = _continued(sides[0], next(more)), _continued(sides[1], next(more))
    if problem.epilogue and not groups and walk != Dense():  # No block has a whole sum.
        return problem.epilogue.by_xla(gemm(*sides, problem.out_dtype, config))
    sizes = groups.sizes if groups else None
    return gemm(*sides, problem.out_dtype, config, sizes, problem.epilogue)


def encode(problem: Encoding, target: Target) -> QTensor:
    x, quantizer, axis = problem.x, problem.quantizer, problem.axis
    format, position = quantizer.format, axis + x.ndim
    before, after = x.shape[:position], x.shape[position + 1 :]
    in_place = math.prod(after) > 1 or (axis == -2 and isinstance(format.block, tuple))
    if in_place:
        view = x.reshape(math.prod(before), x.shape[axis], -1).mT
    elif isinstance(format.block, tuple):
        view = x.reshape(-1, *x.shape[-2:])
    else:
        view = x.reshape(1, -1, x.shape[axis])
    operand = Operand(view, quantizer, transposed=in_place, shared_over=problem.shared_over)
    if block_length(format):
        q = passes.quantize_to_blocks(operand, keep_order=in_place)
    else:
        (q,) = passes.quantize_to_rows(operand, keep_order=in_place)

    def restore(leaf: jax.Array, is_square: bool = False) -> jax.Array:
        if in_place:
            return leaf.mT.reshape(*before, leaf.shape[2], *([-1] if is_square else after))
        rows = (*before[:-1], -1) if is_square else before
        return leaf.reshape(*rows, leaf.shape[2], *after)

    def one_for_all(scales: jax.Array) -> jax.Array:
        return jnp.broadcast_to(scales[0, 0, 0], per_tensor_shape(x.shape, axis))

    is_square = q.cross_axis is not None
    return QTensor(
        restore(q.values),
        one_for_all(q.scales) if format.block == "tensor" else restore(q.scales, is_square),
        None if q.tensor_scale is None else one_for_all(q.tensor_scale),
        format,
        axis,
        x.dtype,
        q.pad,
        default_cross_axis(format, axis),
    )
