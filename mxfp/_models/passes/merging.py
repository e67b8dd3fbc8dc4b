"""Gives the dots with packed weights that read one input a single launch.

In a scan, that launch reads the stacks in place, so even a lone dot gains.
"""

import bisect
import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mxfp._dot.merging import from_merged, merge_key, merged_products
from mxfp._jaxpr.equations import Atom, Equation, variables
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models import values
from mxfp._models.analysis.axes import is_turned
from mxfp._models.matmuls import StandIn, is_replaced
from mxfp._models.rewrite import Context, Loop, LoopRewrite, Scan, Scope
from mxfp._models.values import Sliced
from mxfp._numerics.qtensor import QTensor


def _is_cast(eqn: Equation) -> bool:
    return eqn.primitive.name == "convert_element_type"


def _stored(scope: Scope, index: int) -> Atom:
    """A dot's weight, before any transpose that the dot undoes."""
    graph, matmul = scope.graph, scope.dots[index]
    rhs = matmul.eqn.invars[1]
    return graph.eqns[graph.position(rhs)].invars[0] if is_turned(matmul) else rhs


def _groups(scope: Scope) -> Iterator[list[int]]:
    """A launch runs where its first dot stood, and takes the weights that are at hand by then."""
    by_input = collections.defaultdict[Atom, list[list[int]]](list)
    for index, matmul in scope.dots.items():
        is_stored = matmul.weight_side == 1 and matmul.weight.is_packed
        if is_stored and matmul.name == "dot_general":
            weight, _ = scope.graph.before(_stored(scope, index), _is_cast)
            for groups in (by_input[x] for x in variables(matmul.eqn.invars[:1])):
                place = bisect.bisect(groups, scope.graph.position(weight), key=lambda g: g[0])
                groups += [[]] * (place == len(groups))
                groups[place].append(index)
    return (group for groups in by_input.values() for group in groups)


def _launch(dots: Sequence[StandIn], layers: Sequence[Sliced]) -> list[jax.Array]:
    """With `layers`, each dot's weight is one."""
    weights: Any = [x.stack for x in layers] or [dot.operands.rhs for dot in dots]
    number, plans = layers[0].number if layers else None, [dot.plan() for dot in dots]
    products = merged_products(plans, dots[0].operands.lhs, weights, number)
    return [dot.run(from_merged, y) for dot, y in zip(dots, products, strict=True)]


def _run(scope: Scope, group: Sequence[int], x: Any, *given: Any) -> list[Any] | None:
    """`given` has each dot's weight as it reads it, and then as it is stored."""
    if values.is_packed(x):
        return None
    key_of, cut = functools.cache(merge_key), dict[int, Any]()
    launches = collections.defaultdict[Any, dict[int, tuple[StandIn, Any]]](dict)
    for index, weight, stored in zip(group, given[::2], given[1::2], strict=True):
        if is_replaced(scope.dots[index], scope.decisions[index], [x, weight]):
            dot, layer = scope.stand_in(index, [x, weight]), values.without_factor(stored)[0]
            key = key_of(dot.plan()) if values.is_packed(weight) else None
            launches[key, isinstance(layer, Sliced)][index] = dot, layer
        else:  # A view has cut its blocks.
            cut[index] = weight
    gains = {key: key[0] and (key[1] or len(launch) > 1) for key, launch in launches.items()}
    if not any(gains.values()):  # The dots may still share their input's quantization.
        return None
    results = {i: values.bind(scope.graph.eqns[i], [x, weight])[0] for i, weight in cut.items()}
    for (key, is_layer), launch in launches.items():
        dots, layers = zip(*launch.values(), strict=True)
        if gains[key, is_layer]:
            results.update(zip(launch, _launch(dots, layers if is_layer else ()), strict=True))
        else:
            results.update(zip(launch, (dot.run() for dot in dots), strict=True))
    return [results[index] for index in group]


def _showing_stacks(scan: Scan, loop: Loop) -> Any:
    def step(context: Context, carry: Any, slices: list[Any]) -> Any:
        slices = [
            Sliced(x, stack, context.counters[-1]) if isinstance(x, QTensor) else x
            for x, stack in zip(slices, loop.xs, strict=True)
        ]
        return loop.step(context, carry, slices)

    return scan(loop._replace(step=step))


def merge_launches(scope: Scope) -> Iterator[Rewrite | LoopRewrite]:
    for group in () if scope.is_eager else _groups(scope):
        eqns = [scope.graph.eqns[index] for index in group]
        weights = (v for i in group for v in (scope.graph.eqns[i].invars[1], _stored(scope, i)))
        inputs, outputs = [eqns[0].invars[0], *weights], [eqn.outvars[0] for eqn in eqns]
        yield Rewrite(group, inputs, outputs, functools.partial(_run, scope, group))
    for index in scope.scans:
        yield LoopRewrite(index, _showing_stacks)
