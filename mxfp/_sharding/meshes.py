"""Explicit meshes. Blocking has no sharding rule there, so XLA's partitioner works it out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

Spec: TypeAlias = tuple[tuple[str, ...], ...]  # The mesh axes that shard each axis.


def sharding_of(x: Any) -> jax.NamedSharding:
    return jax.typeof(jax.tree.leaves(x)[0]).sharding


def as_spec(spec: jax.P, ndim: int) -> Spec:
    entries = (*spec.partitions, *[None] * ndim)[:ndim]
    return tuple(() if e is None else (e,) if isinstance(e, str) else tuple(e) for e in entries)


def spec_of(x: Any) -> Spec:
    """How an array, or a QTensor's values, are sharded over Explicit axes."""
    return as_spec(sharding_of(x).spec, x.ndim)


def shard_count(mesh: Any, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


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


def keeping_sharding(fn: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """`fn(x, *rest)`, whose leaves have the axes of `x`, sharded as `x` is."""
    spec, mesh = spec_of(x), sharding_of(x).mesh
    if not any(spec):
        return fn(x, *rest)
    plain = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (x, *rest))
    return automatically(fn, mesh, leaf_specs(jax.eval_shape(fn, *plain), spec, mesh))(x, *rest)
