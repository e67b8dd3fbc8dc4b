"""Traces and compiles a rewritten call once, however often it is met.

JAX's caches go by a function's identity, and each rewrite builds new functions. So the key here is
the equation. What is cached for it lives no longer than its jaxpr, and so keeps no array alive.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from mxfp import _compat
from mxfp._jaxpr.equations import Atom, Equation, Jaxpr, bind, jaxprs_in, open_jaxpr, params_of

# Each trace makes these anew, and only a derivative reads them.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_ARITHMETIC = {"add", "sub", "mul", "div", "max", "min", "exp", "tanh", "square", "dot_general"}
_by_jaxpr = weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Callable[..., Any]]]()


@dataclasses.dataclass(frozen=True)
class _Same:
    """Stands for something that has no hash. Holding it keeps its id from being used again."""

    id: int
    value: Any = dataclasses.field(compare=False)


def _of_value(value: Any, of_jaxpr: Callable[[Jaxpr], Hashable]) -> Hashable:
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return of_jaxpr(value)
    if type(value) in (tuple, list):
        return tuple(_of_value(item, of_jaxpr) for item in value)
    return value if isinstance(value, Hashable) else _Same(id(value), value)


def _of_equation(eqn: Equation, of_jaxpr: Callable[[Jaxpr], Hashable], with_rules: bool) -> Any:
    params = params_of(eqn)
    names = [name for name in sorted(params) if with_rules or name not in _DERIVATIVE_RULES]
    values = tuple((name, _of_value(params[name], of_jaxpr)) for name in names)
    return eqn.primitive, type(eqn.params.get("_prim")), values, repr(eqn.ctx)


def _structure(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    jaxpr, numbers = open_jaxpr(jaxpr), dict[core.Var, int]()
    of_jaxpr = functools.partial(_structure, with_rules=with_rules)

    def atom(v: Atom) -> Hashable:
        if isinstance(v, core.Literal):
            return v.aval, np.asarray(v.val).tobytes()
        return v.aval, numbers.setdefault(v, len(numbers))

    inputs = tuple(map(atom, jaxpr.invars))
    eqns = tuple(
        (_of_equation(eqn, of_jaxpr, with_rules), tuple(map(atom, [*eqn.invars, *eqn.outvars])))
        for eqn in jaxpr.eqns
    )
    return inputs, eqns, tuple(map(atom, jaxpr.outvars))


def _holds_arrays(eqn: Equation) -> bool:
    return any(
        open_jaxpr(jaxpr).constvars or any(map(_holds_arrays, jaxpr.eqns))
        for jaxpr in jaxprs_in(params_of(eqn))
    )


@dataclasses.dataclass(frozen=True)
class _Borrowed:
    """A static argument by which `jit` can call a function once, and does not keep it."""

    key: Hashable
    fn: weakref.ref[Callable[..., Any]] = dataclasses.field(compare=False)


def _new_jit(name: str | None, inline: bool = False) -> Callable[..., Any]:
    def call(borrowed: Any, *arguments: Any) -> Any:
        return borrowed.fn()(*arguments)

    call.__name__ = call.__qualname__ = name or "rewritten"
    return jax.jit(call, static_argnums=0, inline=inline and _compat.INLINE)


@functools.lru_cache(256)
def _by_structure(structure: Hashable) -> Callable[..., Any]:
    return _new_jit(None)  # If it were inlined, its transpose would be compiled at each call.


def call_once(
    eqn: Equation, choices: Hashable, fn: Callable[..., Any], *arguments: Any, is_eager: bool
) -> Any:
    """`fn(*arguments)`, where `fn` depends only on `eqn`, which calls a jaxpr, and on `choices`.

    A `jit` stays one, under its name. Under `jit`, any other equation leaves just what `fn` binds.
    """
    name = eqn.params["name"] if eqn.primitive.name == "jit" else None
    # Outside `jit`, the body of a loop is often a new closure, and compiling it again is dear.
    if is_eager and name is None and not _holds_arrays(eqn):
        with_rules = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
        structure = functools.partial(_structure, with_rules=with_rules)
        jitted = _by_structure(_of_equation(eqn, structure, with_rules))
    else:
        known = _by_jaxpr.setdefault(jaxprs_in(params_of(eqn))[0], {})
        if (key := _of_equation(eqn, weakref.ref, True)) not in known:
            known[key] = _new_jit(name, inline=name is None)
        jitted = known[key]
    return jitted(_Borrowed(choices, weakref.ref(fn)), *arguments)


@jax.jit(static_argnums=(0, 1), inline=_compat.INLINE)
def _arithmetic(primitive: core.Primitive, params: Any, *operands: Any) -> Any:
    return primitive.bind(*operands, **dict(params))


def bind_cached(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """`bind`. As in `jnp`, a `jit` that leaves no trace spares deriving the same rule again."""
    if eqn.primitive.name not in _ARITHMETIC or not any(map(_is_transformed, operands)):
        return bind(eqn, operands)
    return [_arithmetic(eqn.primitive, tuple(eqn.params.items()), *operands)]


def _is_transformed(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and not isinstance(x, pe.DynamicJaxprTracer)
