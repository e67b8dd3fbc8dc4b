"""A scan whose kernels write their results straight into its stacks.

JAX fills each of a scan's stacks with zeros. XLA then points a kernel at a layer of a stack, but
only if nothing else reads the kernel's result, and otherwise copies it there. So this scan leaves
its stacks uninitialized, and has the other readers read the stack.

It differs from `scan` only in its lowering, and most transformations turn it back into one. It must
not carry its stacks any earlier, or a checkpoint could save every step's version of them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from mxfp._jaxpr import equations
from mxfp._jaxpr.calls import bodies_of, is_plain_jit
from mxfp._jaxpr.equations import Atom, Equation, name_of, primitives_in
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Amendment, Rewrite, interpret
from mxfp._jaxpr.tags import TAG
from mxfp._ops.sharding import meshes

_BARRIER = "optimization_barrier"


def _inline(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """Opens the calls that hide a barrier."""
    is_call = is_plain_jit(eqn) or name_of(eqn) in ("closed_call", "eval_jaxpr")
    if is_call and _BARRIER in primitives_in(eqn):
        return interpret(Graph.of(bodies_of(eqn)[0].jaxpr), operands, bind=_inline)
    return equations.bind(eqn, operands)


def _guarded_result(graph: Graph, y: Atom) -> tuple[int, int] | None:
    """The barrier and its operand, if `y` is the only use of a kernel's result behind one."""

    def costs_nothing(eqn: Equation) -> bool:
        is_free = name_of(eqn) in ("name", "reduce_precision", "reshape", "dot_general", TAG)
        if name_of(eqn) == "dot_general":  # The one of `remat.as_a_dot`.
            is_free = not any(eqn.params["dimension_numbers"][0])
        return is_free and len(graph.readers[eqn.invars[0]]) == 1

    start, _ = graph.before(y, costs_nothing)
    if not (barrier := graph.maker(start)) or name_of(barrier) != _BARRIER:
        return None
    result = barrier.invars[place := barrier.outvars.index(start)]
    is_ours = (kernel := graph.maker(result)) and "call" in kernel.params
    return (graph.position(start), place) if is_ours and len(graph.readers[result]) == 1 else None


def _barrier_except(places: set[int], *operands: Any) -> list[Any]:
    held = lax.optimization_barrier({i: x for i, x in enumerate(operands) if i not in places})
    return [held.get(i, x) for i, x in enumerate(operands)]


def _step(
    body: Graph, operands: Sequence[Any], stacks: Sequence[jax.Array], number: jax.Array
) -> tuple[list[Any], list[jax.Array]]:
    """The next carry, and the stacks with this step's layer."""
    graph = Graph.of(jax.make_jaxpr(lambda: interpret(body, operands, bind=_inline))())
    carried, written = len(graph.outputs) - len(stacks), dict[int, jax.Array]()

    def write(i: int, y: jax.Array) -> jax.Array:
        written[i] = lax.dynamic_update_index_in_dim(
            stacks[i], y, number, 0, allow_negative_indices=False
        )
        # If XLA saw that the indices are equal, it would give `y` itself.
        same = jnp.minimum(number, len(stacks[i]) - 1)
        return lax.dynamic_index_in_dim(written[i], same, 0, False, allow_negative_indices=False)

    changes, unguarded = list[Rewrite | Amendment](), dict[int, set[int]]()
    for i, y in enumerate(graph.outputs[carried:]):
        if found := _guarded_result(graph, y):
            changes.append(Amendment(y, (), functools.partial(write, i)))
            unguarded.setdefault(found[0], set()).add(found[1])
    for index, places in unguarded.items():
        changes.append(Rewrite.of(graph, index, functools.partial(_barrier_except, places)))
    results = interpret(graph, (), changes)
    for i, y in enumerate(results[carried:]):
        if i not in written:
            write(i, y)
    return results[:carried], [written[i] for i in range(len(stacks))]


def _new_stack(aval: Any, is_whole: bool) -> jax.Array:
    """XLA cannot split an uninitialized array over devices."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    stack = (lax.empty if is_whole else jnp.zeros)(aval.shape, aval.dtype, out_sharding=sharding)
    varying = tuple(sorted(aval.manual_axis_type.varying))
    return lax.pcast(stack, varying, to="varying") if varying else stack


def _run(is_whole: bool, *operands: Any, **params: Any) -> Sequence[Any]:
    (eqn,) = jax.make_jaxpr(lambda: scan_p.bind(*operands, **params))().eqns
    (body,), reverse = bodies_of(eqn), params["reverse"]
    types = [v.aval for v in eqn.outvars[len(body.carried) :]]
    if params["unroll"] != 1 or not body.length or not all(map(_is_ordinary, types)):
        return scan_p.bind(*operands, **params)
    consts = operands[: body.carried.start]

    def step(state: Any, slices: Any) -> tuple[Any, None]:
        number, carry, stacks = state
        carry, stacks = _step(Graph.of(body.jaxpr), [*consts, *carry, *slices], stacks, number)
        return (number + (-1 if reverse else 1), carry, stacks), None

    stacks = [_new_stack(aval, is_whole) for aval in types]
    start = (
        jnp.int32(body.length - 1 if reverse else 0),
        [operands[i] for i in body.carried],
        stacks,
    )
    (_, carry, stacks), _ = lax.scan(
        step, start, operands[body.sliced.start :], body.length, reverse
    )
    return [*carry, *stacks]


def _is_ordinary(aval: Any) -> bool:
    """Not keys, partial sums or what is kept on the host."""
    is_numeric = jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool
    is_partial = aval.sharding.spec.unreduced or aval.sharding.spec.reduced
    return is_numeric and not is_partial and aval.memory_space == jax.memory.Space.Device


def _lower(ctx: Any, *values: Any, **params: Any) -> Any:
    devices, manual = meshes.device_counts(ctx)
    return mlir.lower_fun(functools.partial(_run, devices == manual, **params))(ctx, *values)


def _split(trace: Any, *tracers: Any, **params: Any) -> Any:
    """Differentiation finds every input known. `accumulate` needs the loop cut in two."""
    if all(tracer.is_known() for tracer in tracers):
        return trace.default_process_primitive(stacking_scan_p, tracers, params)
    return pe.custom_partial_eval_rules[scan_p](trace, *tracers, **params)


def _as_a_scan(rules: Any) -> Any:
    """`scan`'s entry in a table of rules that take an equation."""

    def rule(*arguments: Any) -> Any:
        return rules[scan_p](
            *(x.replace(primitive=scan_p) if isinstance(x, core.JaxprEqn) else x for x in arguments)
        )

    return rule


def _drop_unused(*arguments: Any) -> tuple[list[bool], Equation | None]:
    used, eqn = _as_a_scan(pe.dce_rules)(*arguments)
    return used, eqn and eqn.replace(primitive=stacking_scan_p)


stacking_scan_p: Any = core.Primitive("scan")  # By that name, our own analyses read it as one.
stacking_scan_p.multiple_results = True
stacking_scan_p.def_impl(scan_p.impl)
stacking_scan_p.def_effectful_abstract_eval(scan_p.abstract_eval)
stacking_scan_p.is_high, stacking_scan_p.to_lojax = scan_p.is_high, scan_p.to_lojax
ad.primitive_jvps[stacking_scan_p] = ad.primitive_jvps[scan_p]
batching.fancy_primitive_batchers[stacking_scan_p] = batching.fancy_primitive_batchers[scan_p]
pe.custom_partial_eval_rules[stacking_scan_p] = _split
pe.partial_eval_jaxpr_custom_rules[stacking_scan_p] = _as_a_scan(pe.partial_eval_jaxpr_custom_rules)
pe.dce_rules[stacking_scan_p] = _drop_unused
mlir.register_lowering(stacking_scan_p, _lower)
