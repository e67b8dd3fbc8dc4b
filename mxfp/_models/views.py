"""Applies a jaxpr's transposes, slices and other views to a packed weight, without decoding it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._jaxpr.equations import Equation, name_of
from mxfp._jaxpr.tags import TAG
from mxfp._numerics import indexing, layout, reshaping
from mxfp._numerics.formats import block_length, element_of, is_wide_float
from mxfp._numerics.qtensor import QTensor, is_qtensor
from mxfp._numerics.shardings import leaf_shardings
from mxfp._ops.sharding import meshes

_HINTS = {"copy", "layout_constraint", "name", "sharding_constraint", "stop_gradient", TAG}
_LEAFWISE = {"broadcast_in_dim", "dynamic_slice", "gather", "split", "unstack"}


def stand_in(x: Any) -> Any:
    """`x`, or if it is packed, the type of the floats that it stands for."""
    if not isinstance(x, QTensor):
        return x
    like = jax.typeof(x.values)
    sharding = None if like.sharding.mesh.empty else like.sharding
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=sharding, manual_axis_type=like.manual_axis_type
    )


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
        return None if params["dimensions"] else reshaping.axis_after_reshape(old, new, axis)
    return axis if len(old) == len(new) else None


def _view_leaf(eqn: Equation, leaf: jax.Array, axis: int, indices: Sequence[Any]) -> Any:
    """The view of one leaf, whose `axis` has a length of its own."""
    name, params, size = eqn.primitive.name, dict(eqn.params), leaf.shape[axis]
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        return [lax.broadcast_in_dim(leaf, layout.resized(params["shape"], axes[axis], size), axes)]
    if "slice_sizes" in params:
        params["slice_sizes"] = layout.resized(params["slice_sizes"], axis, size)
    if name == "gather":  # A row that is out of range gets NaN scales.
        params["fill_value"] = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else 0
    result = eqn.primitive.bind(leaf, *indices, **params)
    return result if eqn.primitive.multiple_results else [result]


def _leafwise(eqn: Equation, q: QTensor, indices: Sequence[Any]) -> list[QTensor] | None:
    """A view that no QTensor method gives. It must take the blocks' axis whole."""
    axis, shape = q.axis + q.ndim, eqn.outvars[0].aval.shape
    if (moved := follow(eqn, axis)) is None or shape[moved] != q.shape[axis]:
        return None
    q = layout.with_row_scales(q)
    if q.tensor_scale is not None:
        rows = layout.resized(q.shape, axis, 1)
        q = dataclasses.replace(q, tensor_scale=jnp.broadcast_to(q.tensor_scale, rows))
    leaves, tree = jax.tree.flatten(dataclasses.replace(q, axis=moved - len(shape)))
    parts = [_view_leaf(eqn, leaf, axis, indices) for leaf in leaves]
    return [jax.tree.unflatten(tree, part) for part in zip(*parts, strict=True)]


def _rearranged(eqn: Equation, q: QTensor, indices: Sequence[Any]) -> list[QTensor] | None:
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if name == "squeeze" or (name == "reshape" and not params["dimensions"]):
        return [q.reshape(shape)] if reshaping.keeps_blocks(q, shape) else None
    if name == "slice":
        steps = params["strides"] or (1,) * q.ndim
        index = tuple(map(slice, params["start_indices"], params["limit_indices"], steps))
        return [q[index]] if indexing.keeps_blocks(q, index[q.axis]) else None
    return _leafwise(eqn, q, indices) if name in _LEAFWISE else None


def apply(eqn: Equation, q: QTensor, indices: Sequence[Any]) -> list[QTensor] | None:
    """The results of `eqn`, if it is a view that keeps its packed operand's blocks whole."""
    name = name_of(eqn)
    if name in _HINTS:
        return [q]
    if name == "transpose":
        return [q.transpose(eqn.params["permutation"])]
    if name == "convert_element_type":
        dtype = eqn.params["new_dtype"]
        return [dataclasses.replace(q, dtype=dtype)] if is_wide_float(dtype) else None
    if (outer := q.tensor_scale) is None or outer.size != 1:
        return _rearranged(eqn, q, indices)
    # One tensor scale must stay one, or a contraction over several axes would decode the weight.
    results = _rearranged(eqn, dataclasses.replace(q, tensor_scale=None), indices) or []
    return [dataclasses.replace(r, tensor_scale=outer.reshape((1,) * r.ndim)) for r in results]


def _put(x: Any, to: Any) -> Any:
    is_split = isinstance(x, QTensor) and isinstance(to, jax.NamedSharding)
    return jax.device_put(x, leaf_shardings(x, to) if is_split else to)


def hand_on(eqn: Equation, operands: Sequence[Sequence[Any]]) -> Any:
    """A barrier or a `device_put`, with several arrays or QTensors in place of each operand."""
    if eqn.primitive.name == "device_put":
        pairs = zip(operands, eqn.params["devices"], strict=True)
        return [[_put(x, to) for x in parts] for parts, to in pairs]

    def held(packed: bool) -> Any:
        """A barrier gives all its results tangents if one has any, so each kind has its own."""
        own = jax.tree.map(
            lambda x: x if is_qtensor(x) == packed else lax.stop_gradient(x),
            operands,
            is_leaf=is_qtensor,
        )
        return lax.optimization_barrier(own)

    return jax.tree.map(
        lambda q, x: q if is_qtensor(q) else x, held(True), held(False), is_leaf=is_qtensor
    )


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
