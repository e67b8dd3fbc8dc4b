"""The back ends of the dot and of `quantize`, in the order that `auto` tries them."""

from mxfp._routing.router import Router
from mxfp.backends import hopper, reference, scaled_matmul, tiled
from mxfp.backends.problem import Backend, Problem

_BACKENDS = hopper.BACKEND, scaled_matmul.BACKEND, tiled.BACKEND, reference.BACKEND
ALWAYS_ABLE = reference.BACKEND.name


def _lacks(backend: Backend, problem: Problem) -> str | None:
    if problem.groups is None or backend.takes_groups:
        return None
    others = " or ".join(repr(other.name) for other in _BACKENDS if other.takes_groups)
    return f"it has no ragged dot, and only {others} has one"


DOTS = Router("dot", _BACKENDS, _lacks)
ENCODERS = Router("quantization", (hopper.ENCODER, reference.ENCODER))
