"""Keeps caches that a scan appends to in their stack.

`scan` would copy each layer's cache out of one stack, and then into another. Instead the stack is
carried, and the kernels index it. A program still gets its slices, which XLA drops if unused.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from mxfp import _compat
from mxfp._jaxpr import equations
from mxfp._jaxpr.calls import CUSTOM_DERIVATIVES, bodies_of, is_plain_jit
from mxfp._jaxpr.equations import Atom, Equation, name_of, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Rewrite, interpret
from mxfp._models import values
from mxfp._models.rewrite import Context, Loop, LoopRewrite, Scan, Scope
from mxfp._models.values import Sliced, as_floats
from mxfp._ops.sharding.layers import Layered, LayerRun, on_layers


def _run_of(eqn: Equation) -> LayerRun | None:
    run = getattr(call := eqn.params.get("call"), "run", None)
    return run if isinstance(run, LayerRun) and not call.mapped else None


def _body_of(eqn: Equation) -> Graph:
    return Graph.of(bodies_of(eqn)[0].jaxpr)


def _takes_layers(eqn: Equation) -> bool:
    is_open = is_plain_jit(eqn) or name_of(eqn) in CUSTOM_DERIVATIVES
    return bool(_run_of(eqn)) or (is_open and any(map(_takes_layers, _body_of(eqn).eqns)))


def _is_count(v: Atom) -> bool:
    return v.aval.ndim <= 2


def _updated_inputs(graph: Graph) -> dict[int, int]:
    """For each result that is a new version of an input, by their places, that input.

    If anything else needs an old version, XLA may have to copy the whole stack. That is allowed
    only for a cache's counts.
    """
    inputs, versions = {v: i for i, v in enumerate(graph.inputs)}, dict[Atom, int]()
    for eqn in graph.eqns:
        if is_plain_jit(eqn):
            places = _updated_inputs(_body_of(eqn))
        else:
            run = _run_of(eqn)
            places = {i: i for i in range(len(eqn.outvars))} if run and run.updates else {}
        for new, old in ((eqn.outvars[i], eqn.invars[j]) for i, j in places.items()):
            is_free = variables([old]) and (len(graph.readers[old]) == 1 or _is_count(old))
            if is_free and (source := versions.get(old, inputs.get(old))) is not None:
                versions[new] = source
    results = [(i, v) for i, v in enumerate(graph.outputs) if variables([v])]
    last = {versions[v]: i for i, v in results if v in versions}
    return {result: source for source, result in last.items()}


def scanned_caches(eqn: Equation) -> dict[int, int]:
    """For each of a scan's ys that is one of its xs after an append, by their places, that one."""
    (body,) = bodies_of(eqn)
    updated = _updated_inputs(Graph.of(body.jaxpr)) if body.length else {}
    pairs = ((y - len(body.carried), x - body.sliced.start) for y, x in updated.items())
    return {y: x for y, x in pairs if min(x, y) >= 0}


def _is_layer(x: Any) -> bool:
    return isinstance(x, Sliced) and not values.is_packed(x)


def _on_stacks(eqn: Equation, run: LayerRun, operands: Sequence[Any]) -> list[Any]:
    layer, is_stacked = next(filter(_is_layer, operands)), list(map(_is_layer, operands))
    call = on_layers(eqn.params["call"], is_stacked, len(layer.stack))
    inputs = [*(x.stack if _is_layer(x) else as_floats(x) for x in operands), layer.number]
    results = eqn.primitive.bind(*_compat.vary_like(inputs, inputs), call=call)
    return [
        Sliced.of(x, layer.number) if run.updates and is_stacked[i] else x
        for i, x in enumerate(results)
    ]


def _bind(eqn: Equation, operands: Sequence[Any], is_primal: bool = False) -> Sequence[Any]:
    """On stacks, where it can take them. If `is_primal`, nothing will be differentiated."""
    is_custom = name_of(eqn) in CUSTOM_DERIVATIVES
    if not (is_custom and is_primal) and not (any(map(_is_layer, operands)) and _takes_layers(eqn)):
        return values.bind(eqn, operands)
    if run := _run_of(eqn):
        return _on_stacks(eqn, run, operands)
    if is_custom and not is_primal:
        return _keeping_derivative(eqn, operands)
    return interpret(_body_of(eqn), operands, bind=functools.partial(_bind, is_primal=is_primal))


def _keeping_derivative(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """The equation's own rule works on the slices, so no step saves a whole stack."""

    @jax.custom_jvp
    def call(arrays: list[Any], layers: dict[int, Any]) -> list[Any]:
        given = [Sliced.of(*layers[i]) if i in layers else x for i, x in enumerate(arrays)]
        return list(map(as_floats, _bind(eqn, given, is_primal=True)))

    @call.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return jax.jvp(lambda xs: equations.bind(eqn, xs), primals[:1], tangents[:1])

    layers = {i: (x.stack, x.number) for i, x in enumerate(operands) if _is_layer(x)}
    return call(list(map(as_floats, operands)), layers)


def _pass_stacks(scope: Scope) -> Iterator[Rewrite]:
    for index, eqn in enumerate(scope.graph.eqns):
        if _takes_layers(eqn):
            yield Rewrite.of(scope.graph, index, lambda *operands, eqn=eqn: _bind(eqn, operands))


def _carrying(caches: Mapping[int, int], scan: Scan, loop: Loop) -> Any:
    def step(context: Context, state: Any, slices: list[Any]) -> Any:
        (carry, stacks), number = state, context.counters[-1]
        slices = [Sliced.of(stacks[i], number) if i in stacks else x for i, x in enumerate(slices)]
        carry, ys = loop.step(context.with_pass(last=_pass_stacks), carry, slices)
        stacks = {
            x: ys[y].stack if _is_layer(ys[y]) else Layered(stacks[x], number).stack_with(ys[y])
            for y, x in caches.items()
        }
        return (carry, stacks), [None if i in caches else y for i, y in enumerate(ys)]

    stacks = {x: loop.xs[x] for x in caches.values()}
    xs = [None if i in stacks else x for i, x in enumerate(loop.xs)]
    (carry, stacks), ys = scan(Loop(step, (loop.carry, stacks), xs, loop.steps))
    return carry, [stacks[caches[i]] if i in caches else y for i, y in enumerate(ys)]


def carry_stacks(scope: Scope) -> Iterator[LoopRewrite]:
    for index in scope.scans:
        if caches := scanned_caches(scope.graph.eqns[index]):
            yield LoopRewrite(index, functools.partial(_carrying, caches))
