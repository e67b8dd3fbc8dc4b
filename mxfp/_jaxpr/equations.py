"""Reading and binding one equation."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core, source_info_util

# JAX's own annotations hide that values have shapes, and differ between its versions.
Equation: TypeAlias = Any
Atom: TypeAlias = Any  # A variable or a literal.
Jaxpr: TypeAlias = Any  # Open or closed.

# Under its upgrade flags, JAX binds objects of these classes in place of these primitives.
_UPGRADED = {
    "RematTraced": "remat2",
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def name_of(eqn: Equation) -> str:
    if (upgraded := eqn.params.get("_prim")) is None:
        return eqn.primitive.name
    return _UPGRADED.get(type(upgraded).__name__, type(upgraded).__name__)


def params_of(eqn: Equation) -> Mapping[str, Any]:
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def jaxprs_in(params: Mapping[str, Any]) -> list[Jaxpr]:
    """Those among an equation's parameters, with their constants."""
    found = []
    for value in params.values():
        for x in value if isinstance(value, tuple) else (value,):
            if isinstance(x, (core.Jaxpr, core.ClosedJaxpr)):
                found.append(x)
            elif isinstance(x, jax.stages.Traced):
                found.append(x.jaxpr)
    return found


def primitives_in(eqn: Equation) -> Iterator[str]:
    """The name of its primitive, and of every one that it calls."""
    yield name_of(eqn)
    for jaxpr in jaxprs_in(params_of(eqn)):
        for inner in jaxpr.eqns:
            yield from primitives_in(inner)


def is_backward(eqn: Equation) -> bool:
    """Whether JAX made it by transposing. It records that as a transform, which no scope is."""
    stack = eqn.source_info.name_stack.stack
    return any(type(x).__name__ == "Transform" and x.name == "transpose" for x in stack)


def variables(atoms: Iterable[Atom]) -> list[core.Var]:
    return [v for v in atoms if isinstance(v, core.Var)]


def read(values: Mapping[core.Var, Any], atoms: Iterable[Atom]) -> list[Any]:
    return [v.val if isinstance(v, core.Literal) else values[v] for v in atoms]


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """What is bound in here has the equation's scopes, source and settings."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]
