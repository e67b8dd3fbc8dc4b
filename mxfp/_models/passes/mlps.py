"""Finds dots whose products go only into the activation that another dot reads, as in an MLP."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.epilogue import MOST_TILES
from mxfp._dot.mlp import Activation, Mlp, mlp_product
from mxfp._dot.plan import Dot
from mxfp._jaxpr.equations import Atom, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Rewrite, interpret
from mxfp._models import values
from mxfp._models.passes.fusion import Fusion, find_fusion
from mxfp._models.rewrite import Scope
from mxfp._numerics.producers import Producer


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

    def derivative(cotangent: jax.Array, *inputs: jax.Array) -> Any:
        return jax.vjp(lambda *xs: interpret(graph, xs)[0], *inputs)[1](cotangent)

    found = Producer.of(derivative, *[result.aval] * (1 + len(fusion.inputs)))
    if found is None or len(set(found.outputs)) > MOST_TILES:
        return None
    return Activation(fusion.producer, found)


def inputs_of(scope: Scope, group: Group) -> list[Atom]:
    eqns = [scope.graph.eqns[i] for i in group.dots]
    return [eqns[0].invars[0], *(eqn.invars[1] for eqn in eqns), *group.vectors]


def planned(scope: Scope, group: Group, x: Any, *others: Any) -> tuple[Mlp, list[Any]] | None:
    """The arguments of `mlp_product`, from the values of `inputs_of`, if it can run."""
    count, aval = len(group.dots), group.fusion.eqns[-1].outvars[0].aval
    tokens = [*[x] * (count - 1), jax.ShapeDtypeStruct(aval.shape, aval.dtype)]
    dots = [scope.stand_in(i, pair) for i, *pair in zip(group.dots, tokens, others, strict=False)]
    if any(dot.factor is not None for dot in dots):
        return None
    if not (activation := _activation(group.fusion)):
        return None
    plans = tuple(Dot.sharded(dot.options, *dot.operands[:2]) for dot in dots)
    mlp, (lhs, _, key, _) = Mlp(plans, activation, scope.context.has_policy), dots[0].operands
    weights = [dot.operands.rhs for dot in dots]
    vectors = list(map(values.as_floats, others[count:]))
    return (mlp, [lhs, weights, vectors, key]) if mlp.can_fuse else None


def mlps_in(scope: Scope) -> list[Group]:
    return [group for index in scope.quantized if (group := _find(scope, index))]


def describe(scope: Scope, group: Group, *inputs: Any) -> str | None:
    return planned(scope, group, *inputs) and f"gradient: the derivative of {group.fusion.producer}"


def _run(scope: Scope, group: Group, *inputs: Any) -> list[jax.Array] | None:
    found = planned(scope, group, *inputs)
    return found and [mlp_product(found[0], *found[1])]


def fuse_mlps(scope: Scope) -> Iterator[Rewrite]:
    for group in mlps_in(scope):
        between = (scope.graph.position(eqn.outvars[0]) for eqn in group.fusion.eqns)
        result = scope.graph.eqns[group.dots[-1]].outvars
        run = functools.partial(_run, scope, group)
        yield Rewrite([*group.dots, *between], inputs_of(scope, group), result, run)
