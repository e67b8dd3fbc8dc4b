"""Our Mosaic GPU kernels for Hopper's fp8 and int8 tensor cores.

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
from mxfp.backends.weight_only.support import method as weight_only_method
from mxfp.backends.weight_only.support import method_of

_RUN, _WEIGHT_ONLY = f"{__name__}.run", f"{__name__}.weight_only.gemm"


def _method(problem: GemmProblem, target: Target) -> Method:
    if support.reads_weight_in_fp8(problem):
        method = method_of(problem, problem.rhs, lazy(_WEIGHT_ONLY, "in_fp8"))
        description = f"{method.description} for the fp8 tensor cores"
        folds = is_mx_float(problem.formats[0])  # The weight loses no bit.
        return method._replace(
            description=description, folds=folds, prepared=True, gain="arithmetic"
        )
    if operands := support.tokens_and_weight(problem):
        return weight_only_method(problem, operands[1], lazy(_WEIGHT_ONLY, "gemm"))
    grouped = ", over groups" if problem.groups else ""
    folds = any(map(is_mx_float, problem.formats))
    has_blocks = any(block_length(format) and not is_mx_float(format) for format in problem.formats)
    kernel = f"the {'128-block' if has_blocks else 'row-scaled'} fp8 kernel"
    if support.is_int8(problem):
        kernel = "the int8 kernel"
    elif problem.fast_accumulate and not has_blocks:
        kernel += " with the short accumulator"
    description = (f"fold, then {kernel}" if folds else kernel) + grouped
    run = functools.partial(lazy(_RUN, "fp8_gemm"), folds=folds)
    by_rows = not (problem.groups and problem.groups.contracted)
    return Method(description, run, folds, prepared=True, gain="arithmetic", has_epilogue=by_rows)


BACKEND = Backend(
    "hopper",
    _method,
    support.declines,
    support.slower,
    layout=OperandLayout(
        lazy(_RUN, "prepare"),
        folding.can_fold,
        support.fuses,
        take_rows=lazy("mxfp.backends.quantize.taking", "take_rows"),
    ),
    opaque=True,
    symbolic=False,
    tile=STEP,
)
ENCODER = of_a_kernel("hopper", lazy(_RUN, "encode"), support.declines_encoding)
