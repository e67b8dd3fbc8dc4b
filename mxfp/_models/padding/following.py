"""A pass that follows padding from a model's inputs to its matmuls, and changes no value."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from mxfp._arrays import iota
from mxfp._jaxpr.calls import CALLS, CUSTOM_DERIVATIVES, bodies_of, can_rebuild
from mxfp._jaxpr.equations import name_of, params_of
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models import values
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.padding.masks import Masks, covered_by
from mxfp._models.padding.rules import Masked, masked, masks_of, real_rows
from mxfp._models.rewrite import Scope, evaluate
from mxfp._models.settings import Tap
from mxfp._models.values import as_floats, bare, can_slice


def _detached(x: Any) -> Any:
    """No gradient flows back through its padding, so the padding's loss reaches no real token."""
    if not isinstance(x, Masked) or not jnp.issubdtype(x.value.dtype, jnp.floating):
        return x
    return Masked(lax.select(x.real, x.value, lax.stop_gradient(x.value)), x.real)


def _scan(scope: Scope, index: int, operands: Sequence[Any]) -> list[Any]:
    eqn, context = scope.graph.eqns[index], scope.context
    (body,), length = bodies_of(eqn), eqn.params["length"]

    def step(carry: list[Any], slices: Any) -> Any:
        steps, counters = (*context.steps, range(length)), (*context.counters, slices[0])
        here = context._replace(steps=steps, counters=counters)
        arguments = *operands[: body.carried.start], *carry, *slices[1:]
        results = list(map(masked, evaluate(scope.scans[index], here, *arguments)))
        return results[: len(carry)], results[len(carry) :]

    carry = [masked(operands[i]) for i in body.carried]
    xs = [x if can_slice(x) else as_floats(x) for x in operands[body.sliced.start :]]
    carry, ys = lax.scan(step, carry, [iota(length), *xs], length, eqn.params["reverse"])
    return [*carry, *ys]


def _call(scope: Scope, index: int, operands: Sequence[Any]) -> list[Any]:
    """All that leaves a branch or a loop's body gets a mask, so that their structures agree."""
    eqn = scope.graph.eqns[index]
    call, bodies = CALLS[name_of(eqn)], bodies_of(eqn)
    if call.rebuild is None:
        return _scan(scope, index, operands)

    def run(number: int, *arguments: Any) -> list[Any]:
        results = evaluate(scope.calls[index][number], scope.context, *arguments)
        finish = masked if bodies[number].gives_results else as_floats
        return results if call.returns_as_is else list(map(finish, results))

    if not call.returns_as_is:
        taken = {i for body in bodies for i in body.operands}
        operands = [masked(x) if i in taken else bare(x) for i, x in enumerate(operands)]
    runs = [functools.partial(run, number) for number in range(len(bodies))]
    return call.rebuild(params_of(eqn), runs, operands)


def _run(seeds: Mapping[int, Masked], tap: Tap, scope: Scope, index: int, *given: Any) -> Any:
    operands = [seeds.get(id(x), x) for x in given]
    if not any(isinstance(x, Masked) for x in operands):
        return None
    eqn, found, context = scope.graph.eqns[index], scope.program.found.get(index), scope.context
    if isinstance(found, list) and can_rebuild(eqn):
        return _call(scope, index, operands)
    matmul, product = found if isinstance(found, Matmul) else None, None
    if eqn.primitive.name == "reduce_sum":
        operands = list(map(_detached, operands))
    if matmul and context.wants(matmul, context.settings):
        real = real_rows(matmul, masked(operands[1 - matmul.weight_side]))
        product = tap.run(matmul, context.counters, *map(as_floats, operands), real=real)
    results = values.bind(eqn, list(map(bare, operands))) if product is None else [product]
    if name_of(eqn) in CUSTOM_DERIVATIVES and not eqn.effects:
        # Its body gives the masks, and the call itself keeps its derivative.
        inner = evaluate(scope.calls[index][0], context, *lax.stop_gradient(operands))
        masks: Any = [x.real if isinstance(x, Masked) else True for x in inner]
    else:
        masks = masks_of(eqn, matmul, operands, results)
    results = list(map(masked, results, masks))
    return list(map(_detached, results)) if matmul and matmul.weight.sources else results


def without_padding(tap: Tap, arguments: Sequence[Any], masks: Masks) -> Tap:
    """`tap`, whose `run` also gets `real=`: which rows of the matmul's input are no padding.

    The arguments are the tracers that the program closes over, and each has a mask or None.
    """
    seeds = {
        id(x): masked(x, jnp.expand_dims(mask, range(mask.ndim, x.ndim)))
        for argument, mask in zip(arguments, masks, strict=True)
        if mask is not None
        for x in covered_by(mask, argument)
    }

    def follow_padding(scope: Scope) -> Iterator[Rewrite]:
        for index in range(len(scope.graph.eqns)):
            yield Rewrite.of(scope.graph, index, functools.partial(_run, seeds, tap, scope, index))

    return tap._replace(passes=(follow_padding,)) if seeds else tap


def zero_padding(matmul: Matmul, operands: Sequence[Any], real: Any) -> list[Any]:
    """The operands that a tap was given, with zeros in the rows that are not `real`."""
    side = None if real is None else 1 - matmul.weight_side
    return [jnp.where(real, x, 0) if i == side else x for i, x in enumerate(operands)]
