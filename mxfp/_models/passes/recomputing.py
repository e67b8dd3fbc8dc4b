"""Has the backward pass of a scanned layer recompute elementwise values, and not save them.

JAX saves the inputs of every nonlinear operation, and `scan` copies each into a stack. For SwiGLU
that is five arrays, though two give the rest. Outside a loop, XLA makes this choice by itself.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from mxfp._jaxpr.equations import open_jaxpr, primitives_in
from mxfp._models.analysis.provenance import CONVOLUTION, DOTS, KERNELS, Program, matmuls_in

KEPT = "mxfp.kept"
_CHEAP = {
    "abs", "add", "add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy",
    "div", "erf", "erfc", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "logistic", "max",
    "min", "mul", "neg", "one_minus_square", "pow", "reshape", "rsqrt", "select_n", "slice",
    "split", "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "tanh", "transpose",
}  # fmt: skip
_CALLS = {"jit", "custom_jvp_call"}
# From jax 0.12, the derivative of `erf` is a call that has these as well.
_CHEAP_IN_A_CALL = _CHEAP | _CALLS | {"and", "bitcast_convert_type", "polynomial"}
_READ_MEMORY = {*DOTS, *KERNELS, CONVOLUTION, "custom_vjp_call"}  # XLA can fuse nothing into them.
_TOLERATED = 1.25  # A value is recomputed from up to so many times its bytes.


def _is_saved(primitive: Any, *_: Any, **params: Any) -> bool:
    if primitive.name != "custom_jvp_call":
        return primitive.name not in _CHEAP
    eqns = open_jaxpr(params["call_jaxpr"]).eqns
    return not all(_CHEAP_IN_A_CALL.issuperset(primitives_in(eqn)) for eqn in eqns)


def can_recompute(program: Program) -> bool:
    """An effect must not run twice, and a policy would override that of a checkpoint inside."""
    jaxpr = program.jaxpr
    return not jaxpr.effects and all("remat2" not in primitives_in(eqn) for eqn in jaxpr.eqns)


def recomputing(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.checkpoint(fn, prevent_cse=False, policy=_is_saved)


def worth_keeping(program: Program) -> set[core.Var]:
    """Elementwise values that are cheaper to save, if the backward pass needs them at all."""
    eqns, kept = program.jaxpr.eqns, set[core.Var]()
    for index, found in program.found.items():
        has_weight = any(matmul.weight.sources for matmul in matmuls_in(found))
        if not has_weight and _READ_MEMORY.intersection(primitives_in(eqns[index])):
            kept.update(v for v in eqns[index].invars if isinstance(v, core.Var))
    # What each value would be recomputed from. The layer's own inputs are at hand anyway.
    sources: dict[core.Var, set[Any]] = {}
    for eqn in eqns:
        is_cheap = set(primitives_in(eqn)) <= _CHEAP | _CALLS
        needed = set[Any]().union(
            *(sources.get(v, ()) for v in eqn.invars if isinstance(v, core.Var))
        )
        for v in eqn.outvars:
            # The gradient of a product needs both factors in any case.
            if is_cheap and eqn.primitive.name not in ("mul", "div") and _outweigh(needed, v):
                kept.add(v)
            sources[v] = needed if is_cheap and v not in kept else {v}
    return kept & sources.keys()


def _outweigh(sources: set[Any], v: Any) -> bool:
    """A slice counts only for its share of an array."""
    size = math.prod(v.aval.shape)
    total = sum(min(math.prod(x.aval.shape), size) * x.aval.dtype.itemsize for x in sources)
    return total > _TOLERATED * size * v.aval.dtype.itemsize
