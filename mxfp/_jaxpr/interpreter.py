"""Evaluates a graph, with some of its equations replaced."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import core

from mxfp._jaxpr import equations
from mxfp._jaxpr.equations import Atom, Equation, context_of, read, variables
from mxfp._jaxpr.graph import Graph

Bind: TypeAlias = Callable[[Equation, Sequence[Any]], Sequence[Any]]


class Rewrite(NamedTuple):
    """`outputs = run(*inputs)`, in place of a group of equations.

    It runs where the first of them stood, and whatever makes its inputs is brought forward. If
    several rewrites want an equation, the first that applies gets it.

    Attributes:
      replaces: their indices.
      outputs: all that they make and that any other equation reads.
      run: it may return None, to leave them to other rewrites.
    """

    replaces: Sequence[int]
    inputs: Sequence[Atom]
    outputs: Sequence[core.Var]
    run: Callable[..., Sequence[Any] | None]

    @classmethod
    def of(cls, graph: Graph, index: int, run: Callable[..., Sequence[Any] | None]) -> "Rewrite":
        """Of one equation."""
        return cls((index,), graph.eqns[index].invars, graph.eqns[index].outvars, run)


class Amendment(NamedTuple):
    """`variable = run(variable, *inputs)`, where its equation stood, whatever has made it.

    It lapses if a rewrite has done away with any of them.
    """

    variable: core.Var
    inputs: Sequence[Atom]
    run: Callable[..., Any]


def interpret(
    graph: Graph,
    arguments: Sequence[Any],
    changes: Iterable[Rewrite | Amendment] = (),
    bind: Bind = equations.bind,
) -> list[Any]:
    """The graph's outputs. Values may be any objects that `changes` and `bind` understand."""
    values = {**graph.consts, **dict(zip(graph.inputs, arguments, strict=True))}
    rewrites = collections.defaultdict[int, list[Rewrite]](list)
    amendments = collections.defaultdict[core.Var, list[Amendment]](list)
    last_use = {v: readers[-1] for v, readers in graph.readers.items() if readers}
    for change in changes:
        if isinstance(change, Rewrite):
            rewrites[index := min(change.replaces)].append(change)
        else:
            amendments[change.variable].append(change)
            index = graph.position(change.variable)
        last_use |= {v: max(index, last_use.get(v, -1)) for v in variables(change.inputs)}
    done = set[int]()

    def amend(v: core.Var) -> None:
        for amendment in amendments.pop(v):
            if all(each in values for each in variables([v, *amendment.inputs])):
                values[v] = amendment.run(values[v], *read(values, amendment.inputs))

    def apply(rewrite: Rewrite, index: int) -> bool:
        early = graph.needed_for(rewrite.inputs, index)
        if any(i in rewrite.replaces or graph.eqns[i].effects for i in early):
            return False  # The group would wait for itself, or effects would change their order.
        for i in early:
            run(i)
        if not done.isdisjoint(rewrite.replaces):
            return False
        with context_of(graph.eqns[index]):
            if (results := rewrite.run(*read(values, rewrite.inputs))) is not None:
                values.update(zip(rewrite.outputs, results, strict=True))
                done.update(rewrite.replaces)
        return results is not None

    def run(index: int) -> None:
        eqn = graph.eqns[index]
        if index not in done and not any(apply(each, index) for each in rewrites.get(index, ())):
            with context_of(eqn):
                values.update(zip(eqn.outvars, bind(eqn, read(values, eqn.invars)), strict=True))
            done.add(index)
        for v in filter(amendments.__contains__, eqn.outvars):
            with context_of(eqn):
                amend(v)

    unused = collections.defaultdict[int, list[core.Var]](list)
    for v, index in {**graph.makers, **last_use}.items():
        unused[index].append(v)
    for index in range(len(graph.eqns)):
        run(index)
        for v in unused.get(index, ()):  # Outside jit, these hold device memory.
            values.pop(v, None)
    return read(values, graph.outputs)
