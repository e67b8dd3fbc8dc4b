"""Evaluates a jaxpr with its parameters' matmuls quantized.

A call or loop that holds such a matmul is rebuilt with JAX's public functions. Every other
equation is bound as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from mxfp._models import matmuls
from mxfp._models.provenance import Matmul, Program, scan_counts
from mxfp._models.settings import Settings

Body = Callable[..., list[Any]]


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding):
            return x
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    return list(map(constrain, values, shardings))


def _scan(eqn: core.JaxprEqn, body: Body, operands: list[Any]) -> list[Any]:
    (const_count, carry_count), params = scan_counts(eqn), eqn.params
    consts, rest = operands[:const_count], operands[const_count:]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*consts, *carry, *xs)
        return results[:carry_count], results[carry_count:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, rest[:carry_count], rest[carry_count:], **options)
    return carry + ys


def _while(eqn: core.JaxprEqn, test: Body, body: Body, operands: list[Any]) -> list[Any]:
    first, second = (
        eqn.params["cond_nconsts"],
        eqn.params["cond_nconsts"] + eqn.params["body_nconsts"],
    )
    return lax.while_loop(
        lambda carry: test(*operands[:first], *carry)[0],
        lambda carry: body(*operands[first:second], *carry),
        operands[second:],
    )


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
            options = {name: params[name] for name in ("mesh", "in_specs", "check_vma")}
            mapped = jax.shard_map(
                body,
                out_specs=list(params["out_specs"]),
                axis_names=params["newly_manual_axes"],
                **options,
            )
            return jax.jit(mapped)(*operands)
        case "scan":
            return _scan(eqn, body, operands)
        case "while":
            return _while(eqn, bodies[0], bodies[1], operands)
        case "cond":
            return lax.switch(operands[0], bodies, *operands[1:])
        case _:
            return body(*operands)


def _apply(
    eqn: core.JaxprEqn,
    found: Matmul | list[Program] | None,
    settings: Settings,
    operands: list[Any],
) -> Sequence[Any]:
    if isinstance(found, Matmul):
        if recipe := matmuls.decide(found, settings).recipe:
            return [matmuls.multiply(found, recipe, settings, *operands)]
    elif found and any(matmuls.decide(m, settings).recipe for p in found for m in p.matmuls()):
        return _call(eqn, [functools.partial(evaluate, p, settings) for p in found], operands)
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
