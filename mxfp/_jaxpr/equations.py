"""What all the passes over a jaxpr need of its equations."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jax.extend import core, source_info_util

Equation: TypeAlias = Any  # A JaxprEqn, whose annotations hide that its values have shapes.


def open_jaxpr(traced: Any) -> Any:
    return traced if isinstance(traced, core.Jaxpr) else traced.jaxpr


def read(values: Mapping[core.Var, Any], atoms: Sequence[Any]) -> list[Any]:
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


def primitives_in(eqn: Equation) -> Iterator[str]:
    """The name of its primitive, and of every one that it calls."""
    yield eqn.primitive.name
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from primitives_in(inner)
