"""Enters the calls and loops that hold a wanted matmul or take a packed weight.

Each stays the kind of call that it was, and equal ones are rewritten once.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._dot.remat import SavingAmax
from mxfp._jaxpr.caching import call_once
from mxfp._jaxpr.calls import CALLS, bodies_of, can_rebuild, is_plain_jit
from mxfp._jaxpr.equations import Equation, name_of, params_of
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models import marks, views
from mxfp._models.analysis.provenance import Program, matmuls_in
from mxfp._models.decisions import decide
from mxfp._models.rewrite import Context, Loop, Scan, Scope, evaluate
from mxfp._models.values import Scaled, as_floats, bare, can_slice, is_packed


def _as_floats(xs: Sequence[Any]) -> list[Any]:
    return list(map(as_floats, xs))


def _portable(x: Any) -> Any:
    """Only a `jit` is sure to leave a layer's stack where it lies."""
    return dataclasses.replace(x, weight=bare(x.weight)) if isinstance(x, Scaled) else bare(x)


def _counted_scan(eqn: Equation, context: Context, loop: Loop) -> Any:
    """The counter is carried, as XLA would launch a copy to slice it from a range."""
    reverse, steps = eqn.params["reverse"], loop.steps

    def step(state: Any, slices: Any) -> Any:
        carry, counter = state
        here = context._replace(
            steps=(*context.steps, steps), counters=(*context.counters, counter)
        )
        carry, ys = loop.step(here, carry, slices)
        return (carry, counter + (-1 if reverse else 1)), list(map(bare, ys))

    state = loop.carry, jnp.int32(steps.stop - 1 if reverse else steps.start)
    (carry, _), ys = lax.scan(step, state, loop.xs, len(steps), reverse, eqn.params["unroll"])
    return carry, ys


def _scan(scope: Scope, index: int, context: Context, operands: Sequence[Any]) -> list[Any]:
    eqn = scope.graph.eqns[index]
    (body,) = bodies_of(eqn)
    consts, carried = operands[: body.carried.start], len(body.carried)

    def step(context: Context, carry: list[Any], slices: list[Any]) -> Any:
        results = evaluate(scope.scans[index], context, *consts, *carry, *slices)
        return _as_floats(results[:carried]), results[carried:]

    scan: Scan = functools.partial(_counted_scan, eqn, context)
    for change in reversed(scope.loops.get(index, ())):
        scan = functools.partial(change.run, scan)
    xs = [x if can_slice(x) else as_floats(x) for x in operands[body.sliced.start :]]
    carry = [as_floats(operands[i]) for i in body.carried]
    carry, ys = scan(Loop(step, carry, xs, range(eqn.params["length"])))
    return [*carry, *ys]


def _shard(x: Any, spec: jax.P, mesh: Any) -> tuple[Any, Any]:
    if not isinstance(x, Scaled):
        return views.shard(x, spec, mesh)
    weight, specs = views.shard(x.weight, spec, mesh)
    return dataclasses.replace(x, weight=weight), Scaled(spec, specs, jax.P())  # type: ignore[arg-type]


def _rebuild(scope: Scope, index: int, context: Context, operands: Sequence[Any]) -> list[Any]:
    eqn = scope.graph.eqns[index]
    name, params = name_of(eqn), dict(params_of(eqn))
    if (rebuild := CALLS[name].rebuild) is None:
        return _scan(scope, index, context, operands)

    def run(program: Program, *arguments: Any) -> list[Any]:
        results = evaluate(program, context, *arguments)
        return results if CALLS[name].returns_as_is else _as_floats(results)

    body = bodies_of(eqn)[0]
    carried = {body.operands[i] for i in body.carried}
    operands = [as_floats(x) if i in carried else x for i, x in enumerate(operands)]
    if name == "remat2":
        context = context._replace(has_policy=context.has_policy or bool(params["policy"]))
        params["policy"] = SavingAmax(params["policy"])
    if name == "shard_map":
        shard = functools.partial(_shard, mesh=params["mesh"])
        pairs = list(map(shard, operands, params["in_specs"]))
        operands, params["in_specs"] = [x for x, _ in pairs], [spec for _, spec in pairs]
    return rebuild(params, [functools.partial(run, each) for each in scope.calls[index]], operands)


def _choices(scope: Scope, index: int) -> Hashable:
    """All that the rewrite of a call depends on. Its weights' names seldom matter."""
    context, origins = scope.context, scope.program.origins(scope.graph.eqns[index].invars)
    settings = dataclasses.replace(context.settings, key=None)
    if settings.has_layer_rules or marks.in_wrapper.value:
        return context.passes, context.has_policy, context.steps, tuple(origins), settings
    decisions = tuple(decide(matmul, settings) for matmul in matmuls_in(scope.calls[index]))
    return (
        context.passes,
        context.has_policy,
        tuple(origin.unnamed() for origin in origins),
        decisions,
    )


def _run(scope: Scope, index: int, is_wanted: bool, *given: Any) -> list[Any] | None:
    if not (is_wanted or any(map(is_packed, given))):
        return None
    eqn, context = scope.graph.eqns[index], scope.context
    operands = list(given if is_plain_jit(eqn) else map(_portable, given))
    if not context.is_pure or any(isinstance(v.aval, jax.ref.AbstractRef) for v in eqn.invars):
        return _rebuild(scope, index, context, operands)

    def call(key: jax.Array | None, operands: list[Any]) -> list[Any]:
        inner = context._replace(settings=dataclasses.replace(context.settings, key=key))
        return _rebuild(scope, index, inner, operands)

    key = context.settings.key
    return call_once(eqn, _choices(scope, index), call, key, operands, is_eager=scope.is_eager)


def enter_calls(scope: Scope) -> Iterator[Rewrite]:
    settings, wants = scope.context.settings, scope.context.wants
    for index, programs in scope.calls.items():
        if can_rebuild(scope.graph.eqns[index]):
            is_wanted = any(wants(x, settings) or x.is_of_experts for x in matmuls_in(programs))
            is_wanted |= any(origin.is_scaled for each in programs for origin in each.outputs)
            yield Rewrite.of(scope.graph, index, functools.partial(_run, scope, index, is_wanted))
