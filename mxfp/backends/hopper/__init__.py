"""Our Mosaic GPU kernels for Hopper's fp8 tensor cores.

`support` says what they take, and `run` strings together the quantizing passes and the GEMMs.
"""

import functools

from mxfp._mosaic import lazy
from mxfp._mosaic.sizes import STEP
from mxfp._numerics.formats import block_length, is_mx_float
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method, of_a_kernel
from mxfp.backends import folding
from mxfp.backends.hopper import support
from mxfp.backends.problem import Backend, GemmProblem, OperandLayout

_RUN = f"{__name__}.run"


def _method(problem: GemmProblem, target: Target) -> Method:
    grouped = ", over groups" if problem.groups else ""
    if operands := support.tokens_and_weight(problem):
        run = functools.partial(lazy(_RUN, "weight_only"), weight_first=operands[1] is problem.lhs)
        description = f"the weight-only kernel{grouped}, which decodes in registers"
        is_plain = operands[0] is problem.lhs and not (problem.lhs.format or problem.groups)
        merged = lazy(_RUN, "weights_only") if is_plain else None
        return Method(description, run, gain="bandwidth", run_merged=merged)
    folds = any(map(is_mx_float, problem.formats))
    has_blocks = any(block_length(format) and not is_mx_float(format) for format in problem.formats)
    kernel = f"the {'128-block' if has_blocks else 'row-scaled'} fp8 kernel"
    if problem.fast_accumulate and not has_blocks:
        kernel += " with the short accumulator"
    description = (f"fold, then {kernel}" if folds else kernel) + grouped
    run = functools.partial(lazy(_RUN, "fp8_gemm"), folds=folds)
    return Method(
        description, run, folds, prepared=True, gain="arithmetic", has_epilogue=not problem.groups
    )


BACKEND = Backend(
    "hopper",
    _method,
    support.declines,
    support.slower,
    layout=OperandLayout(lazy(_RUN, "prepare"), folding.can_fold, support.fuses),
    opaque=True,
    symbolic=False,
    tile=STEP,
)
ENCODER = of_a_kernel("hopper", lazy(_RUN, "encode"), support.declines_encoding)
