"""Applies a jaxpr's transposes, slices and other views to a packed weight, without decoding it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import repeat_to
from mxfp._models.provenance import Equation
from mxfp._numerics.formats import block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp._sharding import meshes

_HINTS = {"copy", "layout_constraint", "name", "sharding_constraint", "stop_gradient"}
_REARRANGEMENTS = {
    "broadcast_in_dim", "dynamic_slice", "gather", "reshape", "slice", "split", "squeeze",
    "unstack",
}  # fmt: skip


def as_floats(tree: Any) -> Any:
    def is_packed(x: Any) -> bool:
        return isinstance(x, QTensor)

    return jax.tree.map(lambda x: x.dequantize() if is_packed(x) else x, tree, is_leaf=is_packed)


def can_slice(x: Any) -> bool:
    """Whether `scan` can take `x` apart leaf by leaf."""
    if not isinstance(x, QTensor):
        return True
    is_stacked = all(len(leaf) == x.shape[0] for leaf in jax.tree.leaves(x))
    return is_stacked and -x.ndim not in (x.axis, x.cross_axis)


def follow(eqn: Equation, axis: int) -> int | None:
    """The axis of a view's result that runs along `axis` of its operand, if one does."""
    name, params = eqn.primitive.name, eqn.params
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "transpose":
        return params["permutation"].index(axis)
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [i for i in range(len(old)) if i not in dropped]
        return dict(zip(kept, numbers.offset_dims, strict=True)).get(axis)
    if name in ("squeeze", "unstack"):
        dropped = params["dimensions"] if name == "squeeze" else (params["axis"],)
        return None if axis in dropped else axis - sum(i < axis for i in dropped)
    if name == "reshape":
        stride = math.prod(old[axis + 1 :])
        matches = (
            i
            for i, n in enumerate(new)
            if math.prod(new[i + 1 :]) == stride and (n > 1) == (old[axis] > 1)
        )
        return None if params["dimensions"] else next(matches, None)
    return axis if len(old) == len(new) else None


def _with_a_scale_for_each_row(q: QTensor) -> QTensor:
    """`q`, with leaves that differ from its shape only along its axis."""
    scales, format = q.scales, q.format
    if q.cross_axis is not None:
        scales = repeat_to(scales, block_length(format) or 1, q.cross_axis, q.shape[q.cross_axis])
    format = dataclasses.replace(format, block=block_length(format) or "row")
    q = dataclasses.replace(q, scales=scales, format=format, cross_axis=None)
    return jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, _resized(q.shape, q.axis, leaf.shape[q.axis])), q
    )


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


def _view_leaf(
    eqn: Equation, leaf: jax.Array, axis: int, shape: tuple[int, ...], indices: Sequence[Any]
) -> Any:
    """The view of one leaf, whose `axis` has a length of its own. `shape` is the result's."""
    name, params, size = eqn.primitive.name, dict(eqn.params), leaf.shape[axis]
    if name == "reshape":
        return [leaf.reshape(shape)]
    for key in params.keys() & {"limit_indices", "slice_sizes"}:
        params[key] = _resized(params[key], axis, size)
    if name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(leaf, shape, params["broadcast_dimensions"])]
    if name == "gather":  # A row that is out of range gets NaN scales.
        params["fill_value"] = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else 0
    result = eqn.primitive.bind(leaf, *indices, **params)
    return result if eqn.primitive.multiple_results else [result]


def apply(eqn: Equation, operands: Sequence[Any]) -> list[QTensor] | None:
    """The results of `eqn`, if it is a view that keeps its packed operand's blocks whole."""
    name, (q, *indices) = eqn.primitive.name, operands
    if not isinstance(q, QTensor):
        return None
    if name in _HINTS:
        return [q]
    if name == "transpose":
        return [q.transpose(eqn.params["permutation"])]
    if name == "convert_element_type":
        dtype = eqn.params["new_dtype"]
        is_wide_float = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
        return [dataclasses.replace(q, dtype=dtype)] if is_wide_float else None
    axis = q.axis + q.ndim
    if name not in _REARRANGEMENTS or (moved := follow(eqn, axis)) is None:
        return None
    old, shape = q.shape[axis], eqn.outvars[0].aval.shape
    block = math.lcm(block_length(q.format) or old, element_of(q.format).group)
    if shape[moved] != old and (name != "reshape" or math.gcd(old, shape[moved]) % block):
        return None
    # One tensor scale must stay one, or a contraction over several axes would decode the weight.
    outer = q.tensor_scale if q.tensor_scale is not None and q.tensor_scale.size == 1 else None
    rows = _with_a_scale_for_each_row(
        q if outer is None else dataclasses.replace(q, tensor_scale=None)
    )
    if shape[moved] != old and (rows.tensor_scale is not None or not block_length(q.format)):
        return None
    leaves, tree = jax.tree.flatten(dataclasses.replace(rows, axis=moved - len(shape)))
    shapes = (_resized(shape, moved, leaf.shape[axis] * shape[moved] // old) for leaf in leaves)
    parts = [
        _view_leaf(eqn, leaf, axis, s, indices) for leaf, s in zip(leaves, shapes, strict=True)
    ]
    results = [jax.tree.unflatten(tree, part) for part in zip(*parts, strict=True)]
    if outer is None:
        return results
    return [dataclasses.replace(r, tensor_scale=outer.reshape((1,) * r.ndim)) for r in results]


def shard(x: Any, spec: jax.P, mesh: Any) -> tuple[Any, Any]:
    """`x` and its spec for a `shard_map`. A weight stays packed unless a shard cuts a block."""
    if not isinstance(x, QTensor):
        return x, spec
    axes = meshes.as_spec(spec, x.ndim)
    block = math.lcm(block_length(x.format) or 1, element_of(x.format).group)
    for axis in filter(None, (x.axis, x.cross_axis)):
        if axes[axis] and x.shape[axis] % (block * meshes.shard_count(mesh, axes[axis])):
            return x.dequantize(), spec
    return x, meshes.leaf_specs(x, axes, mesh)
