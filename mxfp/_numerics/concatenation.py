"""`concatenate`."""

import dataclasses
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._numerics import layout
from mxfp._numerics.formats import block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.meshes import spec_of
from mxfp._ops.sharding.rearranging import rearrange


def _check(parts: Sequence[QTensor], axis: int) -> None:
    if not parts:
        raise ValueError("There is nothing to concatenate. Pass at least one QTensor.")
    for q in parts:
        if not isinstance(q, QTensor):
            raise TypeError(f"Cannot concatenate a {type(q).__name__}. Quantize every part first.")
        layout.check_leaves(q)
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"axis={axis} is not an axis of {first}. Pass one below {first.ndim}.")

    def kind(q: QTensor) -> tuple[object, ...]:
        return q.format, q.dtype, q.axis, q.cross_axis, layout.resized(q.shape, axis, 0)

    if odd := [q for q in parts if kind(q) != kind(first)]:
        raise ValueError(
            f"Cannot concatenate {first} and {odd[0]}: they may differ only in their length along "
            f"axis {axis}. Quantize them alike, or concatenate their dequantized values."
        )


def _blocked_for_joining(parts: Sequence[QTensor]) -> list[QTensor]:
    """The parts, in a format in which they can follow each other along their blocks' axis."""
    first, lengths = parts[0], [q.shape[q.axis] for q in parts]
    block = block_length(first.format) or max(lengths)
    unit = np.lcm(block, element_of(first.format).group)
    if any(length % unit for length in lengths[:-1]):
        rule = f"a multiple of {unit}" if block_length(first.format) else f"{unit}"
        raise ValueError(
            f"Cannot concatenate {first.format} parts of lengths {lengths} along their blocks' "
            f"axis: each length but the last must be {rule}. Concatenate "
            "their dequantized values, and quantize that."
        )
    parts = [layout.with_float_scales(q) for q in parts]
    if block_length(first.format):
        return parts
    format = dataclasses.replace(parts[0].format, block=block)
    return [dataclasses.replace(layout.with_row_scales(q), format=format) for q in parts]


def _join(parts: Sequence[QTensor], axis: int) -> QTensor:
    first = parts[0]
    cuts_squares = axis == first.cross_axis and (
        first.tensor_scale is not None
        or any(q.shape[axis] % (block_length(q.format) or 1) for q in parts[:-1])
    )
    if axis == first.axis:
        parts = _blocked_for_joining(parts)
    elif cuts_squares or (first.format.block == "tensor" and axis >= -2):
        parts = [layout.with_row_scales(q) for q in parts]
    if layout.tensor_wide_scale(parts[0]) is not None:  # Each part keeps its own.
        scales = [layout.tensor_wide_scale(q) for q in parts]
        shape = np.broadcast_shapes(*(layout.resized(s.shape, axis, 1) for s in scales))
        parts = [
            layout.with_tensor_wide_scale(
                q, jnp.broadcast_to(s, layout.resized(shape, axis, q.shape[axis]))
            )
            for q, s in zip(parts, scales, strict=True)
        ]
    columns = zip(*map(jax.tree.leaves, parts), strict=True)
    leaves = [jnp.concatenate(column, axis) for column in columns]
    return jax.tree.unflatten(jax.tree.structure(parts[-1]), leaves)


def concatenate(tensors: Sequence[QTensor], axis: int = 0) -> QTensor:
    """Joins QTensors of one format along `axis`. They stay packed, and no value changes.

    Along the axis that blocks run along, every part but the last must end at the end of a block.
    Parts keep their own scales, so the result may have a finer format than theirs: two
    `fp8_tensor` matrices give one with a scale for each row, and whole rows that are joined
    end to end become blocks.

    NVFP4 tensors that are joined along their blocks' axis get a float32 scale for each block, and
    so take 6 bits a value.

    >>> q, k = mxfp.quantize(jnp.ones((8, 64)), "nvfp4"), mxfp.quantize(jnp.ones((2, 64)), "nvfp4")
    >>> mxfp.concatenate([q, k])
    QTensor(nvfp4, float32[10,64], axis=-1)
    >>> mxfp.concatenate([q[None], q[None]])  # A stack.
    QTensor(nvfp4, float32[2,8,64], axis=-1)
    """
    parts, axis = list(tensors), operator.index(axis)
    _check(parts, axis)
    axis = axis % parts[0].ndim - parts[0].ndim
    parts = [q for q in parts if q.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return rearrange(
        lambda *parts: _join(parts, axis), parts, lambda _: max(map(spec_of, parts), key=any)
    )
