"""Finds a library function in a graph, by comparing it with that function's own trace.

So a pattern follows JAX from one version to the next.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from mxfp._jaxpr.calls import bodies_of
from mxfp._jaxpr.equations import Atom, Equation, name_of, variables
from mxfp._jaxpr.graph import Graph


class Match(NamedTuple):
    """The indices of the function's equations, and its result."""

    eqns: set[int]
    result: core.Var


def _signature(eqn: Equation) -> tuple[str, str]:
    """A call goes by the text of its body, since a rule of differentiation has no equality."""
    return name_of(eqn), str([body.jaxpr for body in bodies_of(eqn)] or eqn.params)


def _pair(
    graph: Graph, pattern: Graph, given: Mapping[Atom, Atom], result: Atom
) -> set[int] | None:
    """The equations that make `result` as the pattern makes its own."""
    paired, pending, eqns = dict(given), [(pattern.outputs[0], result)], set[int]()
    while pending:
        wanted, found = pending.pop()
        if isinstance(wanted, core.Literal) or isinstance(found, core.Literal):
            if type(wanted) is not type(found) or not np.array_equal(wanted.val, found.val):
                return None
        elif wanted in paired:
            if paired[wanted] is not found:
                return None
        else:
            own, other = pattern.maker(wanted), graph.maker(found)
            if not (own and other and own.primitive is other.primitive):
                return None
            if len(own.invars) != len(other.invars) or _signature(own) != _signature(other):
                return None
            paired[wanted] = found
            eqns.add(graph.position(found))
            pending += zip(own.invars, other.invars, strict=True)
    return eqns


def find_call(graph: Graph, fn: Callable[..., Any], *inputs: Atom) -> Match | None:
    """Where the graph computes `fn(*inputs)`, if it does."""
    pattern = Graph.of(jax.make_jaxpr(fn)(*(v.aval for v in inputs)))
    given, reached = dict(zip(pattern.inputs, inputs, strict=True)), variables(inputs[:1])
    for _ in pattern.eqns:
        readers = sorted({i for v in reached for i in graph.readers[v] if i < len(graph.eqns)})
        reached = [v for i in readers for v in graph.eqns[i].outvars]
        for result in reached:
            if eqns := _pair(graph, pattern, given, result):
                # With those of its equations whose results it does not use.
                unused = (i for j in eqns for v in graph.eqns[j].outvars for i in graph.readers[v])
                return Match(eqns | {i for i in unused if graph.is_dead(i)}, result)
    return None
