"""Evaluates a jaxpr with its parameters' matmuls quantized.

A call or loop that holds such a matmul, or takes a packed weight, is rebuilt with JAX's public
functions. Every other equation is bound as it is. A packed weight stays a QTensor through the
views that it can take, and is dequantized only where it is used otherwise.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from mxfp._dot.remat import SavingAmax
from mxfp._jaxpr.equations import bind, context_of, read
from mxfp._models import caching, matmuls, scopes, views
from mxfp._models.analysis.provenance import (
    Found,
    Matmul,
    Program,
    is_rewritable,
    matmuls_in,
    scan_counts,
)
from mxfp._models.passes import recomputing
from mxfp._models.passes.hints import NO_HINTS, Offers, OperandHints
from mxfp._models.passes.merging import Layer, Merger
from mxfp._models.passes.stacks import Slices, updated_inputs
from mxfp._models.replacing import is_wanted, note, replace
from mxfp._models.settings import Settings
from mxfp._models.views import as_floats
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.layers import Layered

Body = Callable[..., list[Any]]


class Context(NamedTuple):
    """A wrapper's settings, and for each enclosing scan, where it stands.

    Attributes:
      steps: the run of steps that is being traced. A scan is cut where a layer's recipe changes.
      counters: the present step, if a tap, a packed weight or a cache needs it.
      recomputes: the innermost scan saves no elementwise value unless it is named.
      layer: where the innermost scan's packed weights come from.
      bind: binds an equation that is not rewritten.
    """

    settings: Settings
    steps: tuple[range, ...] = ()
    counters: tuple[jax.Array | None, ...] = ()
    recomputes: bool = False
    layer: Layer | None = None
    bind: Callable[[Any, Sequence[Any]], Sequence[Any]] = bind


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding) or isinstance(x, QTensor):
            return x
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    return list(map(constrain, values, shardings))


def _scanned_caches(eqn: core.JaxprEqn, body: Program) -> dict[int, int]:
    """For each of a scan's ys that is one of its xs after an append, by their places, that one."""
    const_count, carry_count = scan_counts(eqn)
    first = const_count + carry_count
    pairs = ((y - carry_count, x - first) for y, x in updated_inputs(body.jaxpr).items())
    return {y: x for y, x in pairs if min(x, y) >= 0}


def _scan(eqn: core.JaxprEqn, body: Program, context: Context, operands: list[Any]) -> list[Any]:
    (const_count, carry_count), params, settings = scan_counts(eqn), eqn.params, context.settings
    consts, rest = operands[:const_count], operands[const_count:]
    xs = [x if views.can_slice(x) else as_floats(x) for x in rest[carry_count:]]
    is_watched = settings.tap or scopes.is_watched()
    caches = {} if is_watched or not params["length"] else _scanned_caches(eqn, body)
    recomputes = not (is_watched or caches) and recomputing.can_recompute(body)
    state = as_floats(rest[:carry_count]), {x: xs[x] for x in caches.values()}
    xs = [None if i in caches.values() else x for i, x in enumerate(xs)]
    is_counted = settings.tap or caches or any(map(views.is_packed, xs))

    def step(run: range, state: Any, slices: list[Any]) -> tuple[Any, list[Any]]:
        ((carry, stacks), counter), steps, known = state, (*context.steps, run), Slices()
        layers = {i: Layered(stack, counter) for i, stack in stacks.items()}
        slices = [known.read(layers[i]) if i in layers else x for i, x in enumerate(slices)]
        pairs = [(x, stack) for x, stack in zip(slices, xs, strict=True) if views.is_packed(x)]
        layer, counters = Layer(counter, pairs) if pairs else None, (*context.counters, counter)
        inner = Context(settings, steps, counters, recomputes, layer, known.bind)
        results = evaluate(body, inner, *consts, *carry, *slices)
        carry, ys = as_floats(results[:carry_count]), results[carry_count:]
        stacks = {x: layers[x].stack_with(known.find(ys[y])) for y, x in caches.items()}
        counter = None if counter is None else counter + (-1 if params["reverse"] else 1)
        return ((carry, stacks), counter), [None if i in caches else y for i, y in enumerate(ys)]

    def scan(run: range, state: Any) -> tuple[Any, list[Any]]:
        cut = functools.partial(lax.slice_in_dim, start_index=run.start, limit_index=run.stop)
        part = xs if len(run) == params["length"] else jax.tree.map(cut, xs)
        # It is carried, as XLA would launch a copy to slice each step's number from a range.
        first = run.stop - 1 if params["reverse"] else run.start
        counter = jnp.int32(first) if is_counted else None
        options = {"length": len(run), "reverse": params["reverse"], "unroll": params["unroll"]}
        layer: Any = functools.partial(step, run)
        layer = recomputing.recomputing(layer) if recomputes else layer
        (state, _), ys = lax.scan(layer, (state, counter), part, **options)
        return state, ys

    runs = matmuls.segments(list(body.matmuls()), settings, len(context.steps), params["length"])
    parts = {}
    for run in reversed(runs) if params["reverse"] else runs:
        state, parts[run] = scan(run, state)
    (carry, stacks), ys = state, parts[runs[0]]
    if len(runs) > 1:
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(parts.get, runs))
    return carry + [stacks[caches[i]] if i in caches else y for i, y in enumerate(ys)]


def _while(eqn: core.JaxprEqn, test: Body, body: Body, operands: list[Any]) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: test(*operands[:first], *carry)[0],
        lambda carry: as_floats(body(*operands[first:second], *carry)),
        as_floats(operands[second:]),
    )


def _shard_map(params: Any, body: Body, operands: list[Any]) -> list[Any]:
    pairs = [
        views.shard(x, spec, params["mesh"])
        for x, spec in zip(operands, params["in_specs"], strict=True)
    ]
    mapped = jax.shard_map(
        lambda *shards: as_floats(body(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(spec for _, spec in pairs),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return jax.jit(mapped)(*(x for x, _ in pairs))


def _call(
    eqn: core.JaxprEqn, programs: list[Program], context: Context, operands: list[Any]
) -> Sequence[Any]:
    bodies: list[Body] = [functools.partial(evaluate, program, context) for program in programs]
    params, body = eqn.params, bodies[0]
    match eqn.primitive.name:
        case "jit":
            results = body(*_constrained(operands, params["in_shardings"]))
            return _constrained(results, params["out_shardings"])
        case "remat2":
            policy = SavingAmax(params["policy"])
            return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=policy)(*operands)
        case "shard_map":
            return _shard_map(params, body, operands)
        case "scan":
            return _scan(eqn, programs[0], context, operands)
        case "while":
            return _while(eqn, bodies[0], bodies[1], operands)
        case "cond":
            branches = [lambda *xs, body=body: as_floats(body(*xs)) for body in bodies]
            return lax.switch(operands[0], branches, *operands[1:])
        case _:
            return body(*operands)


def _call_once_compiled(
    eqn: core.JaxprEqn, programs: list[Program], context: Context, operands: list[Any]
) -> Sequence[Any]:
    settings = dataclasses.replace(context.settings, key=None)
    choices = tuple((m.origins, m.default) for m in matmuls_in(programs))

    def call(key: jax.Array | None, operands: list[Any]) -> Sequence[Any]:
        keyed = context._replace(settings=dataclasses.replace(settings, key=key))
        return _call(eqn, programs, keyed, operands)

    key = context.settings.key
    return caching.call_compiled(eqn, (settings, context.steps, choices), call, key, operands)


def _apply(
    eqn: core.JaxprEqn,
    found: Found | None,
    context: Context,
    operands: list[Any],
    offers: Sequence[OperandHints],
) -> Sequence[Any]:
    (settings, steps, counters, *_), observer = context, scopes.current_observer()
    is_packed = any(map(views.is_packed, operands))
    if found is None:
        return (is_packed and views.apply(eqn, operands)) or context.bind(eqn, as_floats(operands))
    if observer and observer.notes_of(eqn) is not None:  # An inner wrapper has dealt with it.
        return context.bind(eqn, as_floats(operands))
    inner = matmuls_in(found)
    if isinstance(found, Matmul):
        if (product := replace(found, settings, steps, counters, operands, offers)) is not None:
            return [product]
    elif (is_packed and is_rewritable(eqn)) or any(is_wanted(m, settings) for m in inner):
        is_plain = not (observer or settings.tap or eqn.effects)
        if is_plain and caching.is_eager((settings.key, operands)):
            return _call_once_compiled(eqn, found, context, operands)
        return _call(eqn, found, context, operands)
    operands = as_floats(operands)
    if not (observer and inner) or scopes.in_wrapper.value:
        return context.bind(eqn, operands)
    with observer.noting([note(m, settings, m.steps) for m in inner]):
        return context.bind(eqn, operands)


def evaluate(program: Program, context: Context, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )
    offers, merger = (
        Offers(program),
        Merger(program, context.settings, context.steps, context.layer),
    )
    kept = recomputing.worth_keeping(program) if context.recomputes else set()
    readers = list(map(offers.needed_for, [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]))
    readers = [[*atoms, *merger.needed_for(i)] for i, atoms in enumerate(readers)]
    last_use = {v: i for i, atoms in enumerate(readers) for v in atoms}

    for index, eqn in enumerate(jaxpr.eqns):
        with context_of(eqn):
            found = program.found.get(index)
            offered = offers.of(found, values) if isinstance(found, Matmul) else NO_HINTS
            if (product := merger.product(index, values)) is not None:
                offered = offered[0], offered[1]._replace(product=product)
            results = _apply(eqn, found, context, read(values, eqn.invars), offered)
        for v, x in zip(eqn.outvars, results, strict=True):
            values[v] = checkpoint_name(x, recomputing.KEPT) if v in kept else x
        for v in [*readers[index], *eqn.outvars]:  # Outside jit, these hold device memory.
            if last_use.get(v, index) == index:
                values.pop(v, None)
    return read(values, jaxpr.outvars)
