"""Finds dots whose products go only into the activation that another dot reads, as in an MLP."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.epilogue import MOST_TILES
from mxfp._dot.mlp import Activation, Mlp, can_fuse, derivative_of, mlp_product
from mxfp._dot.plan import Dot
from mxfp._jaxpr.equations import Atom, primitives_in, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Rewrite, interpret
from mxfp._models import values
from mxfp._models.passes.fusion import Fusion, find_fusion
from mxfp._models.rewrite import Scope
from mxfp._ops.routing.devices import resolve_target


class Group(NamedTuple):
    """The indices of the dots, of which the last reads the activation, and what makes that."""

    dots: list[int]
    fusion: Fusion

    @property
    def vectors(self) -> Sequence[Atom]:
        return self.fusion.inputs[len(self.dots) - 1 :]


def _is_dense(scope: Scope, index: int) -> bool:
    """Whether it is a quantized `dot_general` whose rhs is the weight."""
    matmul = scope.dots[index] if index in scope.quantized else None
    return matmul is not None and matmul.name == "dot_general" and matmul.weight_side == 1


def _find(scope: Scope, last: int) -> Group | None:
    graph, hidden = scope.graph, scope.graph.eqns[last].invars[0]
    if not (fusion := find_fusion(graph, hidden, [last])) or fusion.views:
        return None
    products = [v for v in fusion.inputs if v.aval.shape == hidden.aval.shape]
    group = Group([*map(graph.position, products), last], fusion)
    if len(products) > MOST_TILES or not all(_is_dense(scope, i) for i in group.dots):
        return None
    inside = {graph.position(eqn.outvars[0]) for eqn in fusion.eqns} | {last}
    made = [*products, *(eqn.outvars[0] for eqn in fusion.eqns)]
    columns = (*[1] * (hidden.aval.ndim - 1), hidden.aval.shape[-1])
    x = graph.eqns[group.dots[0]].invars[0]
    readers = graph.readers[x] if variables([x]) else []  # With other dots, it is `sharing`'s.
    fits = (
        all(inside.issuperset(graph.readers[v]) for v in made)
        and sorted(group.dots[:-1]) == [i for i in readers if i in scope.quantized]
        and all(graph.eqns[i].invars[0] is x for i in group.dots[:-1])
        and all(v.aval.shape == columns for v in group.vectors)
        and all(v.aval.dtype == jnp.bfloat16 for v in (hidden, *fusion.inputs))
    )
    return group if fits else None


def _activation(fusion: Fusion) -> Activation | None:
    """The derivative comes from the equations, since only they know of a custom rule."""
    result = fusion.eqns[-1].outvars[0]
    graph = Graph(fusion.inputs, fusion.eqns, [result], {})
    types = [result.aval] * (1 + len(fusion.inputs))
    found = derivative_of(lambda *xs: interpret(graph, xs)[0], *types)
    if found is None or len(set(found.outputs)) > MOST_TILES:
        return None
    return Activation(fusion.producer, found)


def inputs_of(scope: Scope, group: Group) -> list[Atom]:
    eqns = [scope.graph.eqns[i] for i in group.dots]
    return [eqns[0].invars[0], *(eqn.invars[1] for eqn in eqns), *group.vectors]


class Planner:
    """Plans the groups of one scope. That is slow, so equal layers share what they can."""

    def __init__(self, scope: Scope):
        self._scope, self._can_fuse = scope, functools.cache(can_fuse)
        self._activations = dict[Hashable, Activation | None]()

    def _activation(self, fusion: Fusion) -> Activation | None:
        if any("custom_jvp_call" in primitives_in(eqn) for eqn in fusion.eqns):
            return _activation(fusion)  # Equal functions may have different rules.
        if fusion.producer not in self._activations:
            self._activations[fusion.producer] = _activation(fusion)
        return self._activations[fusion.producer]

    def _arguments(self, group: Group, x: Any, *others: Any) -> tuple[Any, ...] | None:
        """Those of `mlp_product`, from the values of `inputs_of`, if it can run."""
        scope, count, aval = self._scope, len(group.dots), group.fusion.eqns[-1].outvars[0].aval
        tokens = [*[x] * (count - 1), jax.ShapeDtypeStruct(aval.shape, aval.dtype)]
        dots = [scope.stand_in(i, xs) for i, *xs in zip(group.dots, tokens, others, strict=False)]
        plans = tuple(Dot.sharded(dot.options, *dot.operands[:2]) for dot in dots)
        if any(dot.factor is not None for dot in dots) or not self._can_fuse(plans):
            return None
        if (activation := self._activation(group.fusion)) is None:
            return None
        inputs: Any = [*[dots[0].operands.lhs] * (count - 1), None]
        operands = [dot.operands._replace(lhs=x) for dot, x in zip(dots, inputs, strict=True)]
        vectors = list(map(values.as_floats, others[count:]))
        return Mlp(plans, activation, scope.context.has_policy), operands, vectors

    def describe(self, group: Group, *inputs: Any) -> str | None:
        text = f"gradient: the derivative of {group.fusion.producer}"
        return text if self._arguments(group, *inputs) else None

    def run(self, group: Group, *inputs: Any) -> list[jax.Array] | None:
        arguments = self._arguments(group, *inputs)
        return [mlp_product(*arguments)] if arguments else None


def mlps_in(scope: Scope) -> list[Group]:
    """Only GPU kernels have epilogues."""
    devices = {scope.decisions[index].device for index in scope.quantized}
    if not any(resolve_target(device).platform == "cuda" for device in devices):
        return []
    return [group for index in scope.quantized if (group := _find(scope, index))]


def fuse_mlps(scope: Scope) -> Iterator[Rewrite]:
    planner = Planner(scope)
    for group in mlps_in(scope):
        between = (scope.graph.position(eqn.outvars[0]) for eqn in group.fusion.eqns)
        inputs, result = inputs_of(scope, group), scope.graph.eqns[group.dots[-1]].outvars
        yield Rewrite(
            [*group.dots, *between], inputs, result, functools.partial(planner.run, group)
        )
