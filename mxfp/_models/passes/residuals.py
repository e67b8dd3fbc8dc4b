"""Has a scan on a GPU save its residuals by a `stacking_scan`, with no copies and no zero fills.

The scan that saves them exists only once JAX has differentiated, so this pass gives a derivative
rule. That is JAX's own linearization, with the one primitive exchanged. The stacks go
unzeroed only on one device or in a `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core.primitives import scan_p

from mxfp._dot.stacking import stacking_scan_p
from mxfp._jaxpr import equations
from mxfp._jaxpr.equations import Equation, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import interpret
from mxfp._models import marks
from mxfp._models.rewrite import Loop, LoopRewrite, Scan, Scope, is_quantized
from mxfp._ops.routing.devices import resolve_target


def _trace(fn: Callable[..., Any], *arguments: Any) -> tuple[Graph, Any]:
    """The graph, and the structure of its outputs."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
    return Graph.of(jaxpr), jax.tree.structure(shapes)


def _stacking(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    is_scan = eqn.primitive is scan_p
    return equations.bind(eqn.replace(primitive=stacking_scan_p) if is_scan else eqn, operands)


def _tangents(linear: Callable[..., Any], given: Sequence[Any]) -> list[Any]:
    """With symbolic zeros for what is not differentiated, which `linear` would fill in."""
    graph, _ = _trace(linear, *given)
    moving = set(graph.inputs)
    for eqn in graph.eqns:
        if moving.intersection(variables(eqn.invars)):
            moving.update(eqn.outvars)
    pairs = zip(graph.outputs, interpret(graph, given), strict=True)
    return [x if moving.intersection(variables([v])) else SymbolicZero(v.aval) for v, x in pairs]


def _derivative(graph: Graph, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def run(*changed: Any) -> list[Any]:
        new = dict(zip(moving, changed, strict=True))
        return interpret(graph, [new.get(i, x) for i, x in enumerate(primals)])

    forward, tree = _trace(lambda: jax.linearize(run, *(primals[i] for i in moving)))
    results, linear = tree.unflatten(interpret(forward, (), bind=_stacking))
    return results, _tangents(linear, list(moving.values()))


def _saving_in_place(scan: Scan, loop: Loop) -> Any:
    traced, tree = _trace(lambda: scan(loop))
    if any(eqn.effects for eqn in traced.eqns):
        return tree.unflatten(interpret(traced, ()))
    graph = dataclasses.replace(traced, inputs=list(traced.consts), consts={})
    call = jax.custom_jvp(lambda *operands: interpret(graph, operands))
    call.defjvp(functools.partial(_derivative, graph), symbolic_zeros=True)
    return tree.unflatten(call(*traced.consts.values()))


def save_in_place(scope: Scope) -> Iterator[LoopRewrite]:
    settings = scope.context.settings
    # An outer wrapper or an observer must be able to enter the scan.
    if scope.is_eager or marks.in_wrapper.value or marks.current_observer():
        return
    for index, body in scope.scans.items():
        is_wanted = any(is_quantized(matmul, settings) for matmul in body.matmuls())
        if is_wanted and resolve_target(settings.device).platform == "cuda":
            yield LoopRewrite(index, _saving_in_place)
