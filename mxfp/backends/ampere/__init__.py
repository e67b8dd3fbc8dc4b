"""Our weight-only GEMM in sm80's instructions, for every NVIDIA GPU from the A100 on."""

from mxfp._mosaic import lazy
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.backends.ampere import support
from mxfp.backends.problem import Backend, GemmProblem
from mxfp.backends.weight_only import support as weight_only


def _method(problem: GemmProblem, target: Target) -> Method:
    weight = problem.lhs if problem.lhs.format else problem.rhs
    return weight_only.method(problem, weight, lazy(f"{__name__}.gemm", "gemm"))


BACKEND = Backend("ampere", _method, support.declines, support.slower, opaque=True, symbolic=False)
