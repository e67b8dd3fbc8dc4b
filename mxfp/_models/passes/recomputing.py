"""Has the backward pass of a scanned layer recompute elementwise values, and not save them.

JAX saves the inputs of every nonlinear operation, and `scan` copies each into a stack. For SwiGLU
that is five arrays, though two give the rest. Outside a loop, XLA makes this choice by itself.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from mxfp._jaxpr.equations import jaxprs_in, primitives_in, variables
from mxfp._jaxpr.interpreter import Amendment
from mxfp._jaxpr.tags import TAG
from mxfp._models.analysis.provenance import CONVOLUTION, DOTS, KERNELS, Program, matmuls_in
from mxfp._models.passes.stacks import scanned_caches
from mxfp._models.rewrite import Context, Loop, LoopRewrite, Scan, Scope

KEPT = "mxfp.kept"
_CHEAP = {
    "abs", "add", "add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy",
    "div", "erf", "erfc", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "logistic", "max",
    "min", "mul", "neg", "one_minus_square", "pow", "reshape", "rsqrt", "select_n", "slice",
    "split", "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "tanh", "transpose",
    TAG,
}  # fmt: skip
_CALLS = {"jit", "custom_jvp_call"}
# From jax 0.12, the derivative of `erf` is a call that has these as well.
_CHEAP_IN_A_CALL = _CHEAP | _CALLS | {"and", "bitcast_convert_type", "polynomial"}
_READ_MEMORY = {*DOTS, *KERNELS, CONVOLUTION, "custom_vjp_call"}  # XLA can fuse nothing into them.
_TOLERATED = 1.25  # A value is recomputed from up to so many times its bytes.


def _is_saved(primitive: Any, *_: Any, **params: Any) -> bool:
    if primitive.name != "custom_jvp_call":
        return primitive.name not in _CHEAP
    eqns = jaxprs_in(params)[0].eqns
    return not all(_CHEAP_IN_A_CALL.issuperset(primitives_in(eqn)) for eqn in eqns)


def can_recompute(program: Program) -> bool:
    """An effect must not run twice, and a policy would override that of a checkpoint inside."""
    return not any(eqn.effects or "remat2" in primitives_in(eqn) for eqn in program.graph.eqns)


def _worth_keeping(program: Program) -> set[core.Var]:
    """Elementwise values that are cheaper to save, if the backward pass needs them at all."""
    eqns, kept = program.graph.eqns, set[core.Var]()
    for index, found in program.found.items():
        has_weight = any(matmul.weight.sources for matmul in matmuls_in(found))
        if not has_weight and _READ_MEMORY.intersection(primitives_in(eqns[index])):
            kept.update(variables(eqns[index].invars))
    # What each value would be recomputed from. The layer's own inputs are at hand anyway.
    sources: dict[core.Var, set[Any]] = {}
    for eqn in eqns:
        is_cheap = set(primitives_in(eqn)) <= _CHEAP | _CALLS
        needed = set[Any]().union(*(sources.get(v, ()) for v in variables(eqn.invars)))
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


def _named(x: Any) -> Any:
    return checkpoint_name(x, KEPT) if isinstance(x, jax.Array) else x


def _name_kept_values(scope: Scope) -> Iterator[Amendment]:
    return (Amendment(v, (), _named) for v in _worth_keeping(scope.program))


def _recomputing(scan: Scan, loop: Loop) -> Any:
    def step(context: Context, carry: Any, slices: Any) -> Any:
        layer = functools.partial(loop.step, context.with_pass(first=_name_kept_values))
        return jax.checkpoint(layer, prevent_cse=False, policy=_is_saved)(carry, slices)

    return scan(loop._replace(step=step))


def recompute_in_scans(scope: Scope) -> Iterator[LoopRewrite]:
    for index, body in scope.scans.items():
        if can_recompute(body) and not scanned_caches(scope.graph.eqns[index]):
            yield LoopRewrite(index, _recomputing)
