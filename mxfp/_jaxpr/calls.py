"""The primitives that call jaxprs: how values enter and leave each, and how to make it anew."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._jaxpr.equations import Equation, Jaxpr, jaxprs_in, name_of, open_jaxpr, params_of

Params: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[..., list[Any]]


class Body(NamedTuple):
    """A jaxpr that an equation calls.

    Attributes:
      operands: for each of its inputs, the equation's operand that gives it, if that is known.
      gives_results: its outputs make the equation's results, one for one.
      carried: the inputs that its first outputs replace in the next iteration.
      sliced: the inputs that are one step's slice of their operand.
      length: how many steps a scan has. Its other outputs are stacked.
      shards: the mesh axes that it sees one shard of, and their sizes.
    """

    jaxpr: Jaxpr
    operands: Sequence[int | None]
    gives_results: bool = True
    carried: range = range(0)
    sliced: range = range(0)
    length: int | None = None
    shards: tuple[tuple[str, int], ...] = ()

    def given(self, operands: Sequence[Any], unknown: Any = None) -> list[Any]:
        """Of something that each operand has, what each input gets."""
        return [unknown if i is None else operands[i] for i in self.operands]


def _plain_bodies(eqn: Equation) -> list[Body]:
    """A body takes the operands in order, if it takes as many."""
    bodies, jaxprs = [], jaxprs_in(params_of(eqn))
    for jaxpr in jaxprs:
        opened, count = open_jaxpr(jaxpr), len(eqn.invars)
        operands = range(count) if len(opened.invars) == count else [None] * len(opened.invars)
        is_only = len(jaxprs) == 1 and len(opened.outvars) == len(eqn.outvars)
        bodies.append(Body(jaxpr, operands, is_only))
    return bodies


def _scan_bodies(eqn: Equation) -> list[Body]:
    """Scanned operands have one more axis than the body's, in every version of JAX."""
    jaxpr, count = eqn.params["jaxpr"], len(eqn.invars)
    sliced, stacked = (
        sum(v.aval.shape != aval.shape for v, aval in zip(outer, inner, strict=True))
        for outer, inner in ((eqn.invars, jaxpr.in_avals), (eqn.outvars, jaxpr.out_avals))
    )
    split = count - sliced
    carried = range(split - (len(eqn.outvars) - stacked), split)
    return [Body(jaxpr, range(count), True, carried, range(split, count), eqn.params["length"])]


def _while_bodies(eqn: Equation) -> list[Body]:
    """The body is first, since the test sees all that it carries."""
    params, count = eqn.params, len(eqn.invars)
    first, consts = params["cond_nconsts"], params["body_nconsts"]
    return [
        Body(params["body_jaxpr"], range(first, count), carried=range(consts, count - first)),
        Body(params["cond_jaxpr"], [*range(first), *range(first + consts, count)], False),
    ]


def _cond_bodies(eqn: Equation) -> list[Body]:
    return [Body(branch, range(1, len(eqn.invars))) for branch in eqn.params["branches"]]


def _shard_map_bodies(eqn: Equation) -> list[Body]:
    mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    shards = tuple((axis, size) for axis, size in mesh.shape.items() if axis in manual)
    return [Body(eqn.params["jaxpr"], range(len(eqn.invars)), shards=shards)]


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding) or not jax.tree_util.all_leaves([x]):
            return x
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    return list(map(constrain, values, shardings))


def _jit(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    """`caching.call_once` makes a call of it again."""
    results = bodies[0](*_constrained(operands, params["in_shardings"]))
    return _constrained(results, params["out_shardings"])


def _remat(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    prevent_cse = params.get("prevent_cse", True)
    return jax.checkpoint(bodies[0], prevent_cse=prevent_cse, policy=params["policy"])(*operands)


def _while(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    body = functools.partial(bodies[0], *operands[first:second])
    test = functools.partial(bodies[1], *operands[:first])
    if not params["cond_jaxpr"].out_avals[0].shape:
        return lax.while_loop(lambda c: test(*c)[0], lambda c: body(*c), list(operands[second:]))

    # Under `vmap`, each example has its own test, and one that has finished keeps its carry.
    def step(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        goes_on, carry = state
        carry = [
            lax.select(lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)
            for new, old in zip(body(*carry), carry, strict=True)
        ]
        return test(*carry)[0], carry

    state = test(*operands[second:])[0], list(operands[second:])
    return lax.while_loop(lambda state: jnp.any(state[0]), step, state)[1]


def _cond(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    return lax.switch(operands[0], bodies, *operands[1:])


def _shard_map(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    mapped = jax.shard_map(
        bodies[0],
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return jax.jit(mapped)(*operands)


def _inline(params: Params, bodies: Sequence[Function], operands: Sequence[Any]) -> list[Any]:
    return bodies[0](*operands)


class Call(NamedTuple):
    """A kind of call.

    Attributes:
      rebuild: makes it with JAX's public functions, from its parameters, a function for each
        body, and operands that may be pytrees. A scan has none: it is made from its `Body`.
      returns_as_is: its results are its one body's own, and so may be any pytrees.
    """

    bodies: Callable[[Equation], list[Body]]
    rebuild: Callable[[Params, Sequence[Function], Sequence[Any]], list[Any]] | None
    returns_as_is: bool = False


CALLS = {
    "jit": Call(_plain_bodies, _jit, returns_as_is=True),
    "closed_call": Call(_plain_bodies, _inline, returns_as_is=True),
    "eval_jaxpr": Call(_plain_bodies, _inline, returns_as_is=True),
    "remat2": Call(_plain_bodies, _remat, returns_as_is=True),
    "shard_map": Call(_shard_map_bodies, _shard_map),
    "cond": Call(_cond_bodies, _cond),
    "while": Call(_while_bodies, _while),
    "scan": Call(_scan_bodies, None),
}
# A rule stands in for their bodies under `grad`, so the bodies cannot be changed alone.
CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}


def bodies_of(eqn: Equation) -> list[Body]:
    """Of any equation. Most have none."""
    call = CALLS.get(name_of(eqn))
    return call.bodies(eqn) if call else _plain_bodies(eqn)


def can_rebuild(eqn: Equation) -> bool:
    return name_of(eqn) in CALLS and "branches_platforms" not in eqn.params


def is_plain_jit(eqn: Equation) -> bool:
    """Whether it asks for no shardings, and so means no more than its body does."""
    if eqn.primitive.name != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)
