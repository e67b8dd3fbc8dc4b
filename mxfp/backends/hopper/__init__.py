"""Our Mosaic GPU kernels for Hopper's fp8 tensor cores.

`support` says what they take, and `run` strings together the `passes` and the `gemm`. The
kernels are imported on first use, as they need jax 0.11.
"""

from collections.abc import Sequence

import jax

from mxfp._numerics.formats import Quantizer, block_length, is_mx_float
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import Target
from mxfp._routing.protocol import Backend, Method
from mxfp.backends.hopper.support import (
    declines,
    declines_operand,
    declines_quantize,
    declines_target,
    slower,
    tokens_and_weight,
)
from mxfp.backends.problem import Operand, Problem

__all__ = [
    "BACKEND",
    "declines_operand",
    "declines_quantize",
    "declines_target",
    "encode",
    "prepare",
]


def _describe(problem: Problem, target: Target) -> Method:
    if tokens_and_weight(problem):
        return Method("the weight-only kernel, which decodes in registers")
    folds = any(map(is_mx_float, problem.formats))
    has_blocks = any(block_length(format) and not is_mx_float(format) for format in problem.formats)
    kernel = f"the {'128-block' if has_blocks else 'row-scaled'} fp8 kernel"
    if problem.fast_accumulate and not has_blocks:
        kernel += " with the short accumulator"
    return Method(f"fold, then {kernel}" if folds else kernel, folds)


def _run(problem: Problem, target: Target) -> jax.Array:
    from mxfp.backends.hopper import run

    return run.run(problem, target)


def prepare(first: Operand, second: Operand) -> Sequence[QTensor]:
    from mxfp.backends.hopper import run

    return run.prepare(first, second)


def encode(x: jax.Array, quantizer: Quantizer, axis: int) -> QTensor:
    from mxfp.backends.hopper import run

    return run.quantize(x, quantizer, axis)


BACKEND = Backend("hopper", declines, _run, _describe, slower)
