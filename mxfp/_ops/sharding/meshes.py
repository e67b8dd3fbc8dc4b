"""Reading and writing the shardings that types carry on an Explicit mesh."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from mxfp import _compat
from mxfp._pytrees import Types

Spec: TypeAlias = tuple[tuple[str, ...], ...]  # The mesh axes that shard each axis.


def sharding_of(x: Any) -> jax.NamedSharding:
    leaf = jax.tree.leaves(x)[0]
    return (leaf if isinstance(leaf, jax.core.ShapedArray) else jax.typeof(leaf)).sharding


def mesh_of(arrays: Any) -> Any:
    """The mesh in force, else that of one of `arrays`, else an empty one."""
    mesh = jax.sharding.get_abstract_mesh()
    others = (sharding_of(x).mesh for x in jax.tree.leaves(arrays))
    return next((other for other in others if not other.empty), mesh) if mesh.empty else mesh


def as_spec(spec: jax.P, ndim: int) -> Spec:
    entries = (*spec.partitions, *[None] * ndim)[:ndim]
    return tuple(() if e is None else (e,) if isinstance(e, str) else tuple(e) for e in entries)


def as_partition_spec(spec: Spec) -> jax.P:
    return jax.P(*(axes or None for axes in spec))


def spec_of(x: Any) -> Spec:
    """How an array, or a QTensor's values, are sharded over Explicit axes."""
    return as_spec(sharding_of(x).spec, x.ndim)


def cotangent_spec(x: Any) -> jax.P:
    """A gradient is unreduced where its operand is reduced, and the other way round."""
    spec = sharding_of(x).spec
    return spec.update(unreduced=spec.reduced, reduced=spec.unreduced)


def zeros(shape: Sequence[int], dtype: Any, spec: jax.P, operands: Any) -> jax.Array:
    """The result of an operation that has nothing to do."""
    mesh = mesh_of(operands)
    sharding = jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None
    return _compat.vary_like(jnp.zeros(shape, dtype, out_sharding=sharding), operands)


def shard_count(mesh: Any, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def device_counts(ctx: Any) -> tuple[int, int]:
    """For a lowering rule, the number of devices, and of the shards that `shard_map`s have made."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices, 1
    return context.mesh.size, shard_count(context.mesh, context.manual_axes)


def leaf_specs(tree: Any, spec: Spec, mesh: Any) -> Any:
    """`spec` for each leaf, but for the axes that are too short to share out."""

    def fit(leaf: Any) -> jax.P:
        pairs = zip(leaf.shape, spec, strict=True)
        return jax.P(
            *(None if size % shard_count(mesh, axes) else axes or None for size, axes in pairs)
        )

    return jax.tree.map(fit, tree)


def on(mesh: Any, specs: Any) -> Any:
    return jax.tree.map(lambda s: jax.NamedSharding(mesh, s) if isinstance(s, jax.P) else s, specs)


def automatically(fn: Callable[..., Any], mesh: Any, out_sharding: Any) -> Callable[..., Any]:
    """`fn` with the mesh's Explicit axes handed to the partitioner."""
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=on(mesh, out_sharding))


def with_result_specs(
    fn: Callable[..., Any], mesh: Any, specs_of: Callable[[Any], Any], *arguments: Any
) -> Any:
    """`fn(*arguments)`, left to the partitioner, and sharded by `specs_of(the result's types)`.

    JAX's own rules would judge each step by its shapes, and refuse to cut a short axis.
    """
    specs = specs_of(jax.eval_shape(fn, *Types.of(arguments).tree))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return automatically(fn, mesh, specs)(*arguments)


def keeping_sharding(fn: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """`fn(x, *rest)`, whose leaves have the axes of `x`, sharded as `x` is."""
    spec, mesh = spec_of(x), sharding_of(x).mesh
    if not any(spec):
        return fn(x, *rest)
    return with_result_specs(fn, mesh, lambda result: leaf_specs(result, spec, mesh), x, *rest)


def on_any_mesh(summary: Callable[..., Any]) -> Callable[..., Any]:
    """Lets XLA shard a function that sums up arrays, whose steps an Explicit mesh would refuse."""

    @functools.wraps(summary)
    def sharded(*arrays: Any, **options: Any) -> Any:
        fn, mesh = functools.partial(summary, **options), mesh_of(arrays)
        return (automatically(fn, mesh, jax.P()) if mesh.explicit_axes else fn)(*arrays)

    return sharded
