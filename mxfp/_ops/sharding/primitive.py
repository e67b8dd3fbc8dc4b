"""Primitives that are split over devices, and given to a back end, when a program is lowered.

Only then are the platform and the number of devices known. So a jaxpr stays small, and one trace
serves every platform. Each device runs the operation on its own shard, wherever the call is:

- On one device, or inside the caller's `shard_map`, that is the whole operation.
- On an Explicit mesh, types hold the shardings, and a `shard_map` follows them.
- Elsewhere XLA chooses the shardings, and calls back with them (see `auto`).
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from mxfp import _compat
from mxfp._ops.sharding import auto, meshes
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.labels import Shard

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu", None)


def _result_specs(call: Call, mesh: Any, inputs: Sequence[Any]) -> list[jax.P]:
    """How the results are sharded over the mesh's Explicit axes."""
    unconstrained = dataclasses.replace(call.signature, whole=())
    shard = unconstrained.split(list(map(meshes.spec_of, inputs)), [], mesh.shape)
    return [
        meshes.leaf_specs(result, shard.spec(labels), mesh) if result.spec is None else result.spec
        for result, labels in zip(call.results, call.signature.outputs, strict=True)
    ]


def _abstract_eval(*inputs: Any, call: Call) -> list[Any]:
    mesh = meshes.mesh_of(inputs)
    return [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=jax.NamedSharding(mesh, spec),
            manual_axis_type=inputs[0].manual_axis_type,
        )
        for result, spec in zip(call.results, _result_specs(call, mesh, inputs), strict=True)
    ]


def on_explicit_axes(
    call: Call, *inputs: jax.Array, check_vma: bool = True, **lowering: Any
) -> list[jax.Array]:
    """Runs `call` on each shard of the mesh's Explicit axes, if it has any.

    `lowering` has the fields of `Shard` that are known only then.
    """
    mesh = meshes.mesh_of(inputs)
    whole = Shard(dict(call.signature.sizes), xla_partitions=call.xla_partitions, **lowering)
    if not mesh.explicit_axes:
        return call.on(whole, *inputs)
    specs = _result_specs(call, mesh, inputs)
    if call.xla_partitions:
        return meshes.automatically(functools.partial(call.on, whole), mesh, specs)(*inputs)
    wanted = [meshes.as_spec(s, len(r.shape)) for s, r in zip(specs, call.results, strict=True)]
    shard = call.signature.split(list(map(meshes.spec_of, inputs)), wanted, mesh.shape)
    unreduced = specs[0].unreduced
    on_device, given, made = call.partitioned(
        dataclasses.replace(shard, **lowering), wanted, unreduced
    )
    in_specs = tuple(map(meshes.as_partition_spec, given))
    mapped = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[meshes.as_partition_spec(spec).update(unreduced=unreduced) for spec in made],
        axis_names={
            *mesh.explicit_axes,
            *(axis for axis in mesh.auto_axes if mesh.shape[axis] == 1),
        },
        check_vma=check_vma,
    )
    return jax.reshard(
        mapped(*jax.reshard(inputs, meshes.on(mesh, in_specs))), meshes.on(mesh, specs)
    )


@_compat.unpatched
def _lower(ctx: Any, *values: Any, call: Call, platform: str | None) -> Any:
    if all(0 in result.shape for result in call.results):
        return mlir.lower_fun(call.zeros)(ctx, *values)
    context, mesh = ctx.module_context.axis_context, meshes.mesh_of(ctx.avals_in)
    is_nested = isinstance(context, mlir.SPMDAxisContext)
    devices, manual = meshes.device_counts(ctx)
    has_auto_axes = devices > manual * meshes.shard_count(mesh, mesh.explicit_axes)
    # An exported program cannot call back. Inside a partly manual `shard_map`, XLA does, but
    # does not say which devices it means.
    for_export = ctx.module_context.lowering_parameters.for_export
    can_call_back = not (is_nested or for_export)
    lowering: Any = {"platform": platform, "for_export": for_export}
    if has_auto_axes and can_call_back and not call.xla_partitions:
        return auto.lower(ctx, values, call, platform, devices)
    if has_auto_axes or (mesh.explicit_axes and devices > manual):
        call = dataclasses.replace(call, xla_partitions=call.xla_partitions or has_auto_axes)
        run = functools.partial(on_explicit_axes, call, check_vma=False, **lowering)
        return mlir.lower_fun(run)(ctx, *values)
    # JAX's own operations with a `custom_partitioning` must see that nothing is left to split.
    shard = Shard(dict(call.signature.sizes), **lowering)
    return auto.lower_without_a_mesh(functools.partial(call.on, shard), ctx, values, devices=1)


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "A quantized operation has a first derivative, in reverse mode, and no second one. "
        "Use the plain one, such as lax.dot_general, where a gradient is differentiated again."
    )


@jax.custom_jvp
def first_order_only(operands: Any) -> Any:
    """For a VJP's forward rule, in which a `stop_gradient` would make second derivatives zero."""
    return operands


first_order_only.defjvp(_refuse_derivative)


def _drop_unused_results(used: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    """A `run` with a method `keeping` returns a list, whose entries can be computed apart."""
    eqn = next(x for x in arguments if isinstance(x, core.JaxprEqn))  # jax 0.12 passes more.
    call = eqn.params["call"]
    if not any(used):
        return [False] * len(eqn.invars), None
    if hasattr(call.run, "keeping"):
        entries = jax.tree.unflatten(call.out_tree, range(len(used)))
        is_kept = [any(used[i] for i in jax.tree.leaves(entry)) for entry in entries]
        kept, tree = jax.tree.flatten([e for e, flag in zip(entries, is_kept, strict=True) if flag])
        outputs = tuple(call.signature.outputs[i] for i in kept)
        call = dataclasses.replace(
            call,
            run=call.run.keeping(is_kept),
            out_tree=tree,
            signature=dataclasses.replace(call.signature, outputs=outputs),
            results=tuple(call.results[i] for i in kept),
        )
        eqn = eqn.replace(outvars=[eqn.outvars[i] for i in kept], params={"call": call})
    return [True] * len(eqn.invars), eqn


class Primitive:
    """A JAX primitive whose one parameter is a `Call`. It has no derivative of its own."""

    def __init__(self, name: str):
        self._primitive = primitive = core.Primitive(name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(_abstract_eval)
        primitive.def_impl(self._run_eagerly)
        self._compiled = jax.jit(primitive.bind, static_argnames="call")
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = _refuse_derivative
        pe.dce_rules[primitive] = _drop_unused_results
        for platform in _PLATFORMS:
            rule = functools.partial(_lower, platform=platform)
            mlir.register_lowering(primitive, rule, platform)

    def __call__(
        self,
        run: Any,
        arguments: Sequence[Any],
        labels: Sequence[Any],
        results: Any,
        **options: Any,
    ) -> Any:
        """`run(shard, *arguments)` on every device. The arguments are those of `Call.of`."""
        call, inputs = (
            Call.of(run, arguments, labels, results, **options),
            jax.tree.leaves(arguments),
        )
        inputs = _compat.vary_like(inputs, inputs)
        is_unreduced = any(r.spec is not None and r.spec.unreduced for r in call.results)
        # The interpreter's side effects must be seen while tracing.
        if _compat.interpreting_kernels() or (is_unreduced and _compat.ONLY_JAX_MAKES_UNREDUCED):
            is_split = call.xla_partitions and bool(meshes.mesh_of(inputs).explicit_axes)
            call = dataclasses.replace(call, xla_partitions=is_split)
            outputs = on_explicit_axes(call, *inputs, check_vma=False)
        else:
            outputs = self._primitive.bind(*inputs, call=call)
        return jax.tree.unflatten(call.out_tree, outputs)

    def _run_eagerly(self, *inputs: jax.Array, call: Call) -> list[jax.Array]:
        with jax.disable_jit(False):
            return self._compiled(*inputs, call=call)

    def _batch(self, _: Any, inputs: Any, axes: Any, *, call: Call) -> tuple[Any, Any]:
        is_mapped = [axis is not None for axis in axes]
        if any(is_mapped):
            pairs = zip(inputs, axes, strict=True)
            inputs = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
            first = inputs[is_mapped.index(True)]
            call = call.batched(is_mapped, first.shape[0], meshes.spec_of(first)[0])
        outputs = self._primitive.bind(*inputs, call=call)
        return outputs, [0 if any(is_mapped) else None] * len(outputs)
