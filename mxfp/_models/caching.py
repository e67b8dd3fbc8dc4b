"""Compiles a rewritten loop or call once, however often it is called outside `jit`.

JAX's caches go by a function's identity, and each call of a wrapper builds new functions. So the
key here is the structure of the equation.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mxfp._jaxpr.equations import Equation, open_jaxpr

# Each trace makes these anew, and only a derivative reads them.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def _of_value(value: Any, with_rules: bool) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        consts = tuple(map(id, getattr(value, "consts", ())))  # The cache keeps them alive.
        return consts, _of_jaxpr(open_jaxpr(value), with_rules)
    if type(value) in (tuple, list):
        return tuple(_of_value(item, with_rules) for item in value)
    return value if isinstance(value, Hashable) else id(value)


def _of_equation(eqn: Equation, with_rules: bool) -> Hashable:
    names = [name for name in sorted(eqn.params) if with_rules or name not in _DERIVATIVE_RULES]
    params = tuple((name, _of_value(eqn.params[name], with_rules)) for name in names)
    return eqn.primitive, params, repr(eqn.ctx)


def _of_jaxpr(jaxpr: Any, with_rules: bool) -> Hashable:
    numbers: dict[core.Var, int] = {}

    def atom(v: Any) -> Hashable:
        if isinstance(v, core.Literal):
            return v.aval, np.asarray(v.val).tobytes()
        return v.aval, numbers.setdefault(v, len(numbers))

    inputs = tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (_of_equation(eqn, with_rules), tuple(map(atom, [*eqn.invars, *eqn.outvars])))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(atom, jaxpr.outvars))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    fn: Callable[..., Any] = dataclasses.field(compare=False)


@jax.jit(static_argnums=0)
def _rewritten(keyed: _Keyed, *arguments: Any) -> Any:
    return keyed.fn(*arguments)


def is_eager(arguments: Any) -> bool:
    """Whether all have values, as they do under a `grad` that is outside any `jit`."""
    return not any(
        isinstance(x, jax.Ref) or (isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None)
        for x in jax.tree.leaves(arguments)
    )


def call_compiled(eqn: Equation, choices: Hashable, fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)`, where `fn` depends only on `eqn` and on `choices`."""
    with_rules = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
    return _rewritten(_Keyed((_of_equation(eqn, with_rules), choices), fn), *arguments)
