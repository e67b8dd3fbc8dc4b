"""Finds the steps that `quantized_moe` leaves in a wrapper's trace, and runs them as one layer."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mxfp._dot.experts import Arrays, experts_product
from mxfp._dot.mlp import Activation
from mxfp._jaxpr.equations import Atom, Equation, variables
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._jaxpr.tags import tag_p
from mxfp._models import marks, values
from mxfp._models.analysis import axes
from mxfp._models.matmuls import StandIn
from mxfp._models.rewrite import Scope


class Layer(NamedTuple):
    """Its equations, of which the last gives the result.

    Attributes:
      dots: the indices of gate, up and down.
      arrays: its other arguments, by their places in `Arrays`.
    """

    activation: Activation
    eqns: list[int]
    dots: list[int]
    weights: list[Atom]
    arrays: dict[int, Atom]


def _label(eqn: Equation) -> Any:
    return eqn.params["label"] if eqn.primitive is tag_p else None


def _find(scope: Scope, last: int) -> Layer | None:
    """Differentiated or mapped inside the wrapper, its steps stay apart."""
    graph, eqns, arrays, pending = scope.graph, set[int](), {}, [last]
    while pending:
        if (index := pending.pop()) < 0:
            return None
        eqn = graph.eqns[index]
        if isinstance(label := _label(eqn), marks.Argument):
            arrays[label.number] = eqn.outvars[0]
        elif index not in eqns:
            eqns.add(index)
            read = eqn.invars[::2] if index in scope.dots else eqn.invars
            pending += map(graph.position, variables(read))
    dots = sorted(i for i in eqns if i in scope.dots)
    readers = (j for i in eqns - {last} for v in graph.eqns[i].outvars for j in graph.readers[v])
    is_closed = all(i in eqns or graph.is_dead(i) for i in readers)
    if len(dots) != 3 or not is_closed or any(axes.mapped_axes(scope.dots[i]) for i in dots):
        return None
    weights = [graph.eqns[i].invars[1] for i in dots]
    return Layer(_label(graph.eqns[last]).activation, sorted(eqns), dots, weights, arrays)


def layers_in(scope: Scope) -> list[Layer]:
    ends = (i for i, eqn in enumerate(scope.graph.eqns) if isinstance(_label(eqn), marks.Experts))
    return [layer for index in ends if (layer := _find(scope, index))]


def _dots(scope: Scope, layer: Layer, *weights: Any) -> list[StandIn] | None:
    def stand_in(index: int, weight: Any) -> StandIn:
        rows, _, sizes = (v.aval for v in scope.graph.eqns[index].invars)
        unread = jax.ShapeDtypeStruct(rows.shape, rows.dtype), np.zeros(sizes.shape, sizes.dtype)
        return scope.stand_in(index, [unread[0], weight, unread[1]])

    dots = list(map(stand_in, layer.dots, weights))
    return None if any(dot.factor is not None for dot in dots) else dots


def describe(scope: Scope, layer: Layer, *weights: Any) -> str | None:
    return "layer: experts" if _dots(scope, layer, *weights) else None


def _run(scope: Scope, layer: Layer, *inputs: Any) -> list[jax.Array] | None:
    if (dots := _dots(scope, layer, *inputs[:3])) is None:
        return None
    given: Any = dict(zip(layer.arrays, map(values.as_floats, inputs[3:]), strict=True))
    arrays = Arrays(*map(given.get, range(len(Arrays._fields))))
    options = tuple(dot.options._replace(out_sharding=None) for dot in dots)
    matrices = [dot.operands.rhs for dot in dots]
    return [experts_product(layer.activation, options, arrays, matrices, dots[0].operands.key)]


def fuse_experts(scope: Scope) -> Iterator[Rewrite]:
    for layer in layers_in(scope):
        inputs = [*layer.weights, *layer.arrays.values()]
        result = scope.graph.eqns[layer.eqns[-1]].outvars
        yield Rewrite(layer.eqns, inputs, result, functools.partial(_run, scope, layer))
