"""How a QTensor's leaves fit each other, and exact changes to how its scales are held."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div, repeat_to
from mxfp._numerics import rounding
from mxfp._numerics.formats import SCALE_DTYPES, Format, block_length, element_of

if TYPE_CHECKING:
    from mxfp._numerics.qtensor import QTensor

LEAVES = ("values", "scales", "tensor_scale", "zero_points")
MOVED_AXIS = (
    "If vmap or tree.map added or removed an axis after the blocks' axis, map over a leading axis "
    "instead (out_axes=0), and use transpose, indexing or mxfp.concatenate."
)


def block_shape(
    format: Format, shape: Sequence[int], axis: int, cross_axis: int | None
) -> tuple[int, ...]:
    """The extent of a block along each axis. A tensor's one scale broadcasts over its rows."""
    block = [1] * len(shape)
    block[axis] = block_length(format) or max(shape[axis], 1)
    if cross_axis is not None:
        block[cross_axis] = block[axis]
    return tuple(block)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


def logical_shape(q: "QTensor") -> tuple[int, ...]:
    """The shape that `q.values` stands for, whether or not the other leaves agree."""
    shape = q.values.shape
    if q.values.dtype != np.uint8:
        return shape
    return resized(shape, q.axis, shape[q.axis] * 8 // element_of(q.format).bits - q.pad)


def axis_has_moved(q: "QTensor") -> bool:
    """Whether the blocks plainly run along another axis than `q.axis`."""
    values, scales = q.values.shape, getattr(q.scales, "shape", ())
    return (
        q.cross_axis is None
        and len(scales) == len(values)
        and scales[q.axis] == values[q.axis]
        and scales != values
    )


def misfit(q: "QTensor", remedy: str, may_be_unpacked: bool = False) -> str | None:
    """What is wrong with the dtypes or the shapes of the leaves of `q`, if anything.

    `remedy` ends a complaint about shapes.
    """
    format, element = q.format, element_of(q.format)
    dtypes = {"values": element.storage, "scales": SCALE_DTYPES[format.scale]}
    if q.tensor_scale is not None:
        if format.scale != "e4m3":
            return f"{format} has no tensor_scale. Pass None."
        dtypes["tensor_scale"] = np.dtype(np.float32)
    if element.has_zero_point:
        dtypes["zero_points"] = np.dtype(np.uint8)
    elif q.zero_points is not None:
        return f"{format} has no zero_points. Pass None."
    for name, dtype in dtypes.items():
        leaf = getattr(q, name)
        if not hasattr(leaf, "dtype"):
            return f"{name} is a {type(leaf).__name__}. Pass an array of {dtype}."
        is_carrier = may_be_unpacked and name == "values" and leaf.dtype == element.carrier
        if leaf.dtype != dtype and not is_carrier:
            are_codes = leaf.dtype.kind in "iu" and leaf.dtype.itemsize == dtype.itemsize
            hint = f"If it holds raw codes, pass {name}.view({dtype.name!r})."
            return f"{name} has dtype {leaf.dtype}, but {format} needs {dtype}. " + (
                hint if are_codes else "Convert it, or name the format that it is in."
            )
    axes = [q.axis] if q.cross_axis is None else [q.axis, q.cross_axis]
    if len(set(axes)) != 1 + isinstance(format.block, tuple) or not all(
        -q.ndim <= axis < 0 for axis in axes
    ):
        return (
            f"axis={q.axis} and cross_axis={q.cross_axis} do not suit {format} values of shape "
            f"{q.values.shape}. Both count from the end, and only square blocks have the second."
        )
    shape = logical_shape(q)
    counts = tuple(map(ceil_div, shape, block_shape(format, shape, q.axis, q.cross_axis)))
    if format.block != "tensor" and q.scales.shape != counts and 0 not in shape:
        return f"{format} {shape} needs scales of shape {counts}, not {q.scales.shape}. {remedy}"
    if q.zero_points is not None and q.zero_points.shape != q.scales.shape:
        return f"it has zero_points {q.zero_points.shape} for scales {q.scales.shape}. {remedy}"
    shared, rows = tensor_wide_scale(q), resized(resized(shape, axes[0], 1), axes[-1], 1)
    if shared is not None and (
        shared.ndim != q.ndim
        or any(n not in (1, m) for n, m in zip(shared.shape, rows, strict=True))
    ):
        return f"its tensor scale {shared.shape} does not broadcast to {rows}. {remedy}"
    return None


def check_leaves(q: "QTensor", may_be_unpacked: bool = False) -> None:
    """Runs where a QTensor is used, since transformations build ones of placeholders."""
    if problem := misfit(q, MOVED_AXIS, may_be_unpacked):
        raise ValueError(f"This QTensor is malformed: {problem}")


def map_scales(fn: Callable[[jax.Array], jax.Array], q: "QTensor") -> "QTensor":
    """Rearranges the leaves that have an entry for each block: the scales and the zero points."""
    scales, zero_points = jax.tree.map(fn, (q.scales, q.zero_points))
    return dataclasses.replace(q, scales=scales, zero_points=zero_points)


def tensor_wide_scale(q: "QTensor") -> Any:
    """The leaf, if any, that broadcasts: it has one entry for a whole matrix."""
    return q.scales if q.format.block == "tensor" else q.tensor_scale


def with_tensor_wide_scale(q: "QTensor", scale: Any) -> "QTensor":
    if q.format.block == "tensor":
        return dataclasses.replace(q, scales=scale)
    return dataclasses.replace(q, tensor_scale=scale)


def with_stacked_axes(q: "QTensor", count: int) -> "QTensor":
    """Copies a tensor's scale along `count` new leading axes, so that `scan` can slice them."""
    scale, count = tensor_wide_scale(q), min(count, q.ndim - 2, q.ndim + q.axis)
    if scale is None or count <= 0:
        return q
    shape = q.shape[:count] + scale.shape[count:]
    return with_tensor_wide_scale(q, jnp.broadcast_to(scale, shape))


def with_row_scales(q: "QTensor") -> "QTensor":
    """The same values, with no entry of `scales` shared between rows."""
    scales, length = q.scales, block_length(q.format)
    if q.cross_axis is not None:
        scales = repeat_to(scales, length or 1, q.cross_axis, q.shape[q.cross_axis])
    scales = jnp.broadcast_to(scales, resized(q.shape, q.axis, scales.shape[q.axis]))
    format = dataclasses.replace(q.format, block=length or "row")
    return dataclasses.replace(q, scales=scales, format=format, cross_axis=None)


def with_float_scales(q: "QTensor") -> "QTensor":
    """The same values, with NVFP4's tensor scale multiplied into float32 block scales."""
    if q.tensor_scale is None:
        return q
    scales = rounding.multiplier(q.scales, q.tensor_scale)
    format = dataclasses.replace(q.format, scale="f32")
    return dataclasses.replace(q, scales=scales, tensor_scale=None, format=format)
