"""Native fp8 `dot_general` over tiles of K, with the scales applied to the results."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._arrays import ceil_div, pad_to_multiple, repeat_to
from mxfp._numerics.formats import Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor, multipliers
from mxfp._routing.devices import Target
from mxfp._routing.protocol import Backend, Method
from mxfp.backends import folding, reference
from mxfp.backends.problem import CONTRACT_LAST, Operand, Problem, declines_floats


def declines(problem: Problem, target: Target) -> str | None:
    for format in problem.formats:
        if not element_of(format).is_float:
            return f"{format} has integer elements, which fp8 cannot hold"
    return declines_floats(problem)


def _folds(format: Format) -> bool:
    return folding.can_fold(format) and isinstance(format.block, int)


def tile_length(problem: Problem) -> int | None:
    """The longest run of K over which no scale changes, after folding; None for all of K."""
    blocks = (block_length(format) for format in problem.formats if not _folds(format))
    return math.gcd(*filter(None, blocks)) or None


def _must_be_exact(problem: Problem, target: Target) -> bool:
    return problem.highest or target.platform == "cpu"


def slower(problem: Problem, target: Target) -> str | None:
    if target.is_gpu and target.sm is not None and target.sm < 89:
        return f"{target.kind} has no fp8 tensor cores"
    if target.is_gpu and problem.highest and any(map(_folds, problem.formats)):
        return "checking a fold at run time is slower than dequantizing"
    if target.sm == 90 and (reason := reference.fuses_best(problem)):
        return reason
    tile, measured = tile_length(problem), target.platform == "cpu" or target.sm == 90
    if tile is not None and tile < problem.sizes[3] and (tile < 128 or measured):
        return f"a dot for each {tile} of K is slower than dequantizing"
    return None


def describe(problem: Problem, target: Target) -> Method:
    tile = tile_length(problem)
    dots = f"an fp8 dot_general for each {tile} of K" if tile else "one fp8 dot_general"
    if not any(map(_folds, problem.formats)):
        return Method(dots)
    if _must_be_exact(problem, target):
        return Method(
            f"fold, then {dots}, if a run-time check finds the fold exact; else dequantize"
        )
    return Method(f"fold, then {dots}", folds=True)


def _scales_per_tile(q: QTensor, tile: int) -> jax.Array:
    """[B, rows, tiles] multipliers of the carriers of `q`."""
    batch, rows, k = q.shape
    scales, block = multipliers(q) * element_of(q.format).unit, block_length(q.format)
    if block is None:
        return jnp.broadcast_to(scales, (batch, rows, ceil_div(k, tile)))
    if q.cross_axis is not None:
        scales = repeat_to(scales, block, 1, rows)
    return repeat_to(scales, block // tile, 2, ceil_div(k, tile))


def _multiply(lhs: QTensor, rhs: QTensor, problem: Problem, target: Target) -> jax.Array:
    batch, m, n, k = problem.sizes
    tile = tile_length(problem) or k
    # At the default precision, cuBLAS keeps the whole sum in a 14-bit accumulator.
    promote = target.is_gpu and not problem.fast_accumulate
    precision = lax.Precision.HIGHEST if promote else lax.Precision.DEFAULT
    values = [pad_to_multiple(q.values, {2: tile}) for q in (lhs, rhs)]
    scales = [_scales_per_tile(q, tile) for q in (lhs, rhs)]

    def tile_product(index: jax.Array | int) -> jax.Array:
        a, b = (lax.dynamic_slice_in_dim(x, index * tile, tile, axis=2) for x in values)
        product = lax.dot_general(a, b, CONTRACT_LAST, precision, jnp.float32)
        return reference.apply_row_scales(
            product, *(lax.dynamic_index_in_dim(x, index, axis=2) for x in scales)
        )

    if k <= tile:
        return tile_product(0).astype(problem.out_dtype)
    zeros = _compat.vary_like(jnp.zeros((batch, m, n), jnp.float32), values)
    total = lax.fori_loop(0, ceil_div(k, tile), lambda i, total: total + tile_product(i), zeros)
    return total.astype(problem.out_dtype)


def run(problem: Problem, target: Target) -> jax.Array:
    operands = problem.lhs.quantized(), problem.rhs.quantized()

    def fold_and_multiply() -> jax.Array:
        lhs, rhs = (folding.fold(q) if _folds(q.format) else q for q in operands)
        return _multiply(lhs, rhs, problem, target)

    def dequantize_and_multiply() -> jax.Array:
        lhs, rhs = map(Operand, operands)
        return reference.run(dataclasses.replace(problem, lhs=lhs, rhs=rhs), target)

    to_fold = [q for q in operands if _folds(q.format)]
    if not to_fold or not _must_be_exact(problem, target):
        return fold_and_multiply()
    exact = jnp.all(jnp.stack([folding.folds_exactly(q) for q in to_fold]))
    return lax.cond(exact, fold_and_multiply, dequantize_and_multiply)


BACKEND = Backend("tiled", declines, run, describe, slower)
