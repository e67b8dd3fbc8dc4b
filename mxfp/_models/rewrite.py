"""Evaluates a jaxpr with its parameters' matmuls quantized.

A call or loop that holds such a matmul, or takes a packed weight, is rebuilt with JAX's public
functions. Every other equation is bound as it is. A packed weight stays a QTensor through the
views that it can take, and is dequantized only where it is used otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from mxfp._models import matmuls, views
from mxfp._models.provenance import Matmul, Program, is_rewritable, scan_counts
from mxfp._models.settings import Settings
from mxfp._models.views import as_floats
from mxfp._numerics.qtensor import QTensor

Body = Callable[..., list[Any]]


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding) or isinstance(x, QTensor):
            return x
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    return list(map(constrain, values, shardings))


def _scan(eqn: core.JaxprEqn, body: Body, operands: list[Any]) -> list[Any]:
    (const_count, carry_count), params = scan_counts(eqn), eqn.params
    consts, rest = operands[:const_count], operands[const_count:]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*consts, *carry, *xs)
        return as_floats(results[:carry_count]), results[carry_count:]

    xs = [x if views.can_slice(x) else as_floats(x) for x in rest[carry_count:]]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, as_floats(rest[:carry_count]), xs, **options)
    return carry + ys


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


def _call(eqn: core.JaxprEqn, bodies: list[Body], operands: list[Any]) -> Sequence[Any]:
    params, body = eqn.params, bodies[0]
    match eqn.primitive.name:
        case "jit":
            results = body(*_constrained(operands, params["in_shardings"]))
            return _constrained(results, params["out_shardings"])
        case "remat2":
            return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(
                *operands
            )
        case "shard_map":
            return _shard_map(params, body, operands)
        case "scan":
            return _scan(eqn, body, operands)
        case "while":
            return _while(eqn, bodies[0], bodies[1], operands)
        case "cond":
            branches = [lambda *xs, body=body: as_floats(body(*xs)) for body in bodies]
            return lax.switch(operands[0], branches, *operands[1:])
        case _:
            return body(*operands)


def _apply(
    eqn: core.JaxprEqn,
    found: Matmul | list[Program] | None,
    settings: Settings,
    operands: list[Any],
) -> Sequence[Any]:
    is_packed = any(isinstance(x, QTensor) for x in operands)
    if isinstance(found, Matmul):
        recipe = matmuls.decide(found, settings).recipe
        if recipe and settings.tap:
            settings.tap(found, *as_floats(operands))
        elif recipe or (is_packed and not matmuls.obstacle(found)):
            return [matmuls.multiply(found, recipe, settings, *operands)]
    elif found:
        inner = (m for program in found for m in program.matmuls())
        if (is_packed and is_rewritable(eqn)) or any(
            matmuls.decide(m, settings).recipe for m in inner
        ):
            return _call(eqn, [functools.partial(evaluate, p, settings) for p in found], operands)
    elif is_packed and (viewed := views.apply(eqn, operands)):
        return viewed
    operands = as_floats(operands)
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def evaluate(program: Program, settings: Settings, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last_use = {v: i for i, atoms in enumerate(readers) for v in atoms if isinstance(v, core.Var)}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with (
            source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            results = _apply(eqn, program.found.get(index), settings, read(eqn.invars))
        values.update(zip(eqn.outvars, results, strict=True))
        for v in [*eqn.invars, *eqn.outvars]:  # Outside jit, these hold device memory.
            if isinstance(v, core.Var) and last_use.get(v, index) == index:
                values.pop(v, None)
    return read(jaxpr.outvars)
