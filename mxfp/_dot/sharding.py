"""The dot on an Explicit mesh: by XLA's partitioner, or for kernels by a `shard_map`."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax import lax

from mxfp._dot.gradient import Dot, Tensor, quantized_product
from mxfp._numerics.formats import Format, Quantizer, block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp._sharding import meshes
from mxfp._sharding.meshes import Spec, shard_count
from mxfp.backends import hopper


def _local_specs(dot: Dot, lhs: Tensor, rhs: Tensor) -> tuple[Spec, Spec]:
    """Shardings under which each device multiplies its own shards. They gather what they must."""
    (left, right), given, used = dot.axes, (meshes.spec_of(lhs), meshes.spec_of(rhs)), set[str]()
    specs: list[list[tuple[str, ...]]] = [[()] * lhs.ndim, [()] * rhs.ndim]

    def assign(mesh_axes: tuple[str, ...], *places: tuple[int, int]) -> None:
        if not used.intersection(mesh_axes):
            used.update(mesh_axes)
            for side, axis in places:
                specs[side][axis] = mesh_axes

    for i, j in zip(left.batch, right.batch, strict=True):
        assign(given[0][i] or given[1][j], (0, i), (1, j))
    for side, axes in enumerate(dot.axes):
        for axis in axes.free:
            assign(given[side][axis], (side, axis))
    for i, j in zip(left.contracted, right.contracted, strict=True):
        if given[0][i] == given[1][j]:
            assign(given[0][i], (0, i), (1, j))
    return tuple(specs[0]), tuple(specs[1])


def _formats(dot: Dot, lhs: Tensor, rhs: Tensor) -> list[Format]:
    entries = dot.recipe.forward + dot.recipe.grad_input + dot.recipe.grad_weight
    return [x.format for x in (*entries, lhs, rhs) if isinstance(x, Quantizer | QTensor)]


def _cut_block(dot: Dot, lhs: Tensor, rhs: Tensor) -> str | None:
    """Says which shard edge, if any, falls inside a block."""
    lengths = (block_length(f) or element_of(f).group for f in _formats(dot, lhs, rhs))
    block = math.lcm(dot.recipe.hadamard or 1, *lengths)
    for name, x, axes, spec in zip(
        ("lhs", "rhs"), (lhs, rhs), dot.axes, _local_specs(dot, lhs, rhs), strict=True
    ):
        # A frozen weight has no gradient, and so no blocks along lhs's rows.
        groups = [axes.contracted] + [axes.free] * (x is rhs or not isinstance(rhs, QTensor))
        own_axes = (
            {a % x.ndim for a in (x.axis, x.cross_axis) if a} if isinstance(x, QTensor) else set()
        )
        for group in (*groups, *([axis] for axis in own_axes)):
            for position, axis in enumerate(group):
                run = math.prod(x.shape[i] for i in group[position:]) // shard_count(
                    dot.placement.mesh, spec[axis]
                )
                if spec[axis] and run % block:
                    return (
                        f"axis {axis} of {name} has shards of {run} values over mesh axis "
                        f"{', '.join(spec[axis])}, which cuts blocks of {block}"
                    )
    return None


def place_kernels(dot: Dot, lhs: Tensor, rhs: Tensor) -> Dot:
    """`dot`, free to take kernels if a `shard_map` of ours can serve them on its mesh."""
    placement = dot.placement
    if not placement.explicit or not placement.partitioned or dot.backend not in ("auto", "hopper"):
        return dot
    if (
        hopper.declines_target(placement.target)
        or shard_count(placement.mesh, placement.mesh.auto_axes) > 1
    ):
        return dot
    if any(hopper.declines_operand(format, dot.highest) for format in _formats(dot, lhs, rhs)):
        return dot
    return dataclasses.replace(
        dot, placement=dataclasses.replace(placement, partitioned=_cut_block(dot, lhs, rhs))
    )


def _result_sharding(dot: Dot, lhs: Tensor, rhs: Tensor, out_sharding: Any) -> Any:
    """The sharding that `lax.dot_general` gives its result."""

    def stand_in(x: Tensor) -> jax.ShapeDtypeStruct:
        sharding = meshes.sharding_of(x)
        return jax.ShapeDtypeStruct(
            x.shape, "float32", sharding=None if sharding.mesh.empty else sharding
        )

    left, right = dot.axes
    numbers = (left.contracted, right.contracted), (left.batch, right.batch)
    plain = functools.partial(lax.dot_general, dimension_numbers=numbers, out_sharding=out_sharding)
    return jax.typeof(jax.eval_shape(plain, stand_in(lhs), stand_in(rhs))).sharding


def _by_shard_map(
    dot: Dot, specs: tuple[Spec, Spec], in_specs: Any, lhs: Tensor, rhs: Tensor, key: Any
) -> jax.Array:
    mesh = dot.placement.mesh
    left, right = (
        dataclasses.replace(
            axes,
            mesh_axes=tuple(
                sum((spec[i] for i in group), ())
                for group in (axes.batch, axes.free, axes.contracted)
            ),
        )
        for axes, spec in zip(dot.axes, specs, strict=True)
    )

    def multiply_shards(lhs: Tensor, rhs: Tensor) -> jax.Array:
        local = dataclasses.replace(dot, axes=(left, right), shapes=(lhs.shape, rhs.shape))
        return lax.psum(quantized_product(local, lhs, rhs, key), left.mesh_axes[2])

    out_axes = [specs[0][i] for i in left.batch + left.free] + [specs[1][i] for i in right.free]
    out_specs = jax.P(*(axes or None for axes in out_axes))
    mapped = jax.shard_map(
        multiply_shards,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
    )
    return mapped(lhs, rhs)


@jax.jit(static_argnums=(0, 4))
def sharded_product(
    dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None, out_sharding: Any
) -> jax.Array:
    sharding = _result_sharding(dot, lhs, rhs, out_sharding)
    mesh, specs = sharding.mesh, _local_specs(dot, lhs, rhs)
    in_specs = tuple(
        meshes.leaf_specs(x, spec, mesh) for x, spec in zip((lhs, rhs), specs, strict=True)
    )
    lhs, rhs = jax.reshard((lhs, rhs), meshes.on(mesh, in_specs))
    if dot.placement.partitioned or shard_count(mesh, mesh.explicit_axes) == 1:
        return meshes.automatically(functools.partial(quantized_product, dot), mesh, sharding)(
            lhs, rhs, key
        )
    return jax.reshard(_by_shard_map(dot, specs, in_specs, lhs, rhs, key), sharding)
