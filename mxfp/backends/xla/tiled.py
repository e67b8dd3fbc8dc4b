"""Native fp8 or int8 `dot_general` over tiles of K, with the scales applied to the results."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from mxfp._arrays import ceil_div, nominal, repeat_to
from mxfp._numerics.formats import E5M2, Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor, multipliers
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.backends import folding
from mxfp.backends.problem import (
    CONTRACT_LAST,
    INT8_OVERFLOW,
    Backend,
    GemmProblem,
    Operand,
    OperandLayout,
    declines_floats,
)
from mxfp.backends.xla import reference

_SHORTEST_FAST_TILE = 256  # qwix's bound on TPUs. A loop over tiles of 128 gives 0.05x on an H100.


def _is_int8(problem: GemmProblem) -> bool:
    return not any(element_of(format).is_float for format in problem.formats)


def declines(problem: GemmProblem, target: Target) -> str | None:
    for format in problem.formats:
        if element_of(format).has_zero_point:
            return f"{format} has zero points, which its dots do not apply"
        if not element_of(format).is_float and not _is_int8(problem):
            return f"{format} has integer elements, and the other operand has floats"
    if reason := declines_floats(problem):
        return reason
    if _is_int8(problem) and jax.export.is_symbolic_dim(problem.sizes[3]):
        return "an int32 sum over a symbolic K could overflow"
    return None


def _folds(format: Format) -> bool:
    return folding.can_fold(format) and isinstance(format.block, int)


def tile_length(problem: GemmProblem) -> int | None:
    """The longest run of K over which no scale changes, after folding; None for all of K."""
    blocks = (block_length(format) for format in problem.formats if not _folds(format))
    return math.gcd(*filter(None, blocks)) or None


def _dot_length(problem: GemmProblem) -> int | None:
    """`tile_length`, or less if an integer sum of so many terms could overflow."""
    tile, k = tile_length(problem), problem.sizes[3]
    may_overflow = _is_int8(problem) and min(tile or k, k) >= INT8_OVERFLOW
    return math.gcd(tile or 0, INT8_OVERFLOW // 2) if may_overflow else tile


def _must_be_exact(problem: GemmProblem, target: Target) -> bool:
    """A device that widens fp8 gains nothing from a fold, so it should lose nothing by one."""
    return problem.highest or not target.fp8


def slower(problem: GemmProblem, target: Target) -> str | None:
    if _is_int8(problem) and not target.int8:
        return f"{target.kind} multiplies int8 no faster than floats"
    if target.is_gpu and not target.fp8 and not _is_int8(problem):
        return f"{target.kind} has no tensor cores for OCP's fp8"
    if target.is_gpu and all(element_of(f).carrier == E5M2 for f in problem.formats):
        return "cuBLASLt has no product of e5m2 by e5m2"
    if target.is_gpu and problem.highest and any(map(_folds, problem.formats)):
        return "checking a fold at run time is slower than dequantizing"
    if target.sm == 90 and (reason := reference.fuses_best(problem)):
        return reason
    tile = tile_length(problem)
    if (
        tile
        and tile < nominal(problem.sizes[3])
        and (tile < _SHORTEST_FAST_TILE or target.platform != "tpu")
    ):
        return f"a dot for each {tile} of K is slower than dequantizing"
    return None


def method(problem: GemmProblem, target: Target) -> Method:
    tile = _dot_length(problem)
    name, is_native = ("int8", target.int8) if _is_int8(problem) else ("fp8", target.fp8)
    dots = f"an {name} dot_general for each {tile} of K" if tile else f"one {name} dot_general"
    gain: Any = "arithmetic" if is_native else None
    if not any(map(_folds, problem.formats)):
        return Method(dots, run, gain=gain, prepared=target.is_gpu and not problem.groups)
    is_exact = _must_be_exact(problem, target)
    check = f"if a run-time check finds the fold {'exact' if is_exact else 'harmless'}"
    return Method(f"fold, then {dots}, {check}; else dequantize", run, not is_exact, gain=gain)


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _prepare(*operands: Operand) -> list[QTensor]:
    """cuBLAS needs K contiguous. Left free, XLA would transpose floats, even a scan's stacks."""

    def prepare(operand: Operand) -> QTensor:
        q = operand.quantized()
        values = _row_major(q.values.mT).mT if operand.transposed else q.values
        return dataclasses.replace(q, values=_row_major(values))

    return list(map(prepare, operands))


def _scales_per_tile(q: QTensor, tile: int) -> jax.Array:
    """[B, rows, tiles] multipliers of the carriers of `q`."""
    batch, rows, k = q.shape
    scales, block = multipliers(q) * element_of(q.format).unit, block_length(q.format)
    if block is None:
        return jnp.broadcast_to(scales, (batch, rows, ceil_div(k, tile)))
    if q.cross_axis is not None:
        scales = repeat_to(scales, block, 1, rows)
    return repeat_to(scales, block // tile, 2, ceil_div(k, tile))


def _multiply(lhs: QTensor, rhs: QTensor, problem: GemmProblem, target: Target) -> jax.Array:
    k = problem.sizes[3]
    tile, is_int8 = _dot_length(problem) or k, _is_int8(problem)
    # At the default precision, cuBLAS keeps the whole sum of fp8 in a 14-bit accumulator.
    promote = target.is_gpu and not (problem.fast_accumulate or is_int8)
    precision = lax.Precision.HIGHEST if promote else lax.Precision.DEFAULT
    floats = jnp.float32 if _dot_length(problem) else reference.sum_dtype(problem, target)
    sums = jnp.int32 if is_int8 else floats
    values, scales = (lhs.values, rhs.values), [_scales_per_tile(q, tile) for q in (lhs, rhs)]

    def tile_product(index: jax.Array | int, length: int = tile) -> jax.Array:
        a, b = (lax.dynamic_slice_in_dim(x, index * tile, length, axis=2) for x in values)
        product = lax.dot_general(a, b, CONTRACT_LAST, precision, sums)
        return reference.apply_row_scales(
            product.astype(jnp.float32),
            *(lax.dynamic_index_in_dim(x, index, axis=2) for x in scales),
        )

    last = ceil_div(k, tile) - 1
    total = tile_product(last, k - last * tile)
    if last:
        total = lax.fori_loop(0, last, lambda i, total: total + tile_product(i), total)
    return total.astype(problem.out_dtype)


def run(problem: GemmProblem, target: Target) -> jax.Array:
    operands = problem.lhs.quantized(), problem.rhs.quantized()

    def fold_and_multiply() -> jax.Array:
        lhs, rhs = (folding.fold_whole(q) if _folds(q.format) else q for q in operands)
        return _multiply(lhs, rhs, problem, target)

    def dequantize_and_multiply() -> jax.Array:
        lhs, rhs = map(Operand, operands)
        return reference.run(dataclasses.replace(problem, lhs=lhs, rhs=rhs), target)

    to_fold = [q for q in operands if _folds(q.format)]
    if not to_fold:
        return fold_and_multiply()
    check = folding.folds_exactly if _must_be_exact(problem, target) else folding.folds_harmlessly
    may_fold = jnp.all(jnp.stack(list(map(check, to_fold))))
    return lax.cond(may_fold, fold_and_multiply, dequantize_and_multiply)


BACKEND = Backend(
    "tiled",
    method,
    declines,
    slower,
    layout=OperandLayout(_prepare, is_optional=True),
    takes_any_block=lambda *_: True,
)
