"""NumPy's reshape, on the leaves of a QTensor."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import repeat_to
from mxfp._numerics import layout
from mxfp._numerics.formats import block_length, element_of
from mxfp._ops.sharding.meshes import Spec, spec_of
from mxfp._ops.sharding.rearranging import rearrange

if TYPE_CHECKING:
    from mxfp._numerics.qtensor import QTensor

Shape = tuple[int, ...]
_FINEST_BLOCK = 16  # With a scale for fewer values, a tensor would hardly be packed.


def _strides(shape: Shape) -> list[int]:
    return [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]


def axis_after_reshape(old: Shape, new: Shape, axis: int) -> int | None:
    """The axis of `new` along which the neighbours along `axis` of `old` lie, if there is one."""
    stride = _strides(old)[axis]
    matches = (
        i for i, s in enumerate(_strides(new)) if s == stride and (new[i] == 1) == (old[axis] == 1)
    )
    return next(matches, None)


def _varying_axes(scale: jax.Array, old: Shape, new: Shape) -> list[bool]:
    """The axes of `new` along which `scale`, which broadcasts to `old`, may change."""
    spans = [(s, s * n) for s, n in zip(_strides(old), scale.shape, strict=True) if n > 1]
    return [
        n != 1 and any(s % end and start % (s * max(n, 1)) for start, end in spans)
        for s, n in zip(_strides(new), new, strict=True)
    ]


def _reshape_broadcast(scale: jax.Array, old: Shape, new: Shape) -> jax.Array:
    """`broadcast_to(scale, old).reshape(new)`, of length 1 wherever it does not change."""
    varies = _varying_axes(scale, old, new)
    shape = tuple(n if v else 1 for n, v in zip(new, varies, strict=True))
    if 0 in old:
        return jnp.ones(shape, scale.dtype)
    if math.prod(shape) == scale.size:
        return scale.reshape(shape)
    sources = np.unravel_index(np.ravel_multi_index(tuple(np.indices(shape)), new), old)
    return jnp.asarray(scale)[tuple(i % n for i, n in zip(sources, scale.shape, strict=True))]


def _common_block(q: "QTensor", old: int, new: int) -> int:
    """The longest blocks that lie within those of `q`, and within rows of either length."""
    return math.gcd(block_length(q.format) or old, old, new)


def _blocked_axis(q: "QTensor", shape: Shape) -> int | None:
    """What the blocks' axis becomes, counted from the end, if the result can stay packed."""
    moved = axis_after_reshape(q.shape, shape, q.axis)
    if q.format.block == "tensor":  # Any axis along which the scale does not change will do.
        constant = [i for i, v in enumerate(_varying_axes(q.scales, q.shape, shape)) if not v]
        if constant:
            return (moved if moved is not None and moved in constant else constant[-1]) - len(shape)
    if moved is None:
        return None
    old, new = q.shape[q.axis], shape[moved]
    block = _common_block(q, old, new)
    is_coarse = block >= min(block_length(q.format) or min(old, new), _FINEST_BLOCK)
    is_possible = old * new and is_coarse and not math.gcd(old, new) % element_of(q.format).group
    return moved - len(shape) if old == new or is_possible else None


def _cross_axis(q: "QTensor", shape: Shape, axis: int) -> int | None:
    """What the second axis of square blocks becomes, if they stay whole."""
    if q.cross_axis is None or (moved := axis_after_reshape(q.shape, shape, q.cross_axis)) is None:
        return None
    lengths = (q.shape[q.axis], shape[axis]), (q.shape[q.cross_axis], shape[moved])
    are_whole = all(a == b or _common_block(q, a, b) == block_length(q.format) for a, b in lengths)
    return moved - len(shape) if are_whole and moved - len(shape) != axis else None


def keeps_blocks(q: "QTensor", shape: Shape) -> bool:
    return _blocked_axis(q, shape) is not None


def _apply(q: "QTensor", shape: Shape, axis: int) -> "QTensor":
    old, new, shared = q.shape[q.axis], shape[axis], layout.tensor_wide_scale(q)
    varies = [False] * len(shape) if shared is None else _varying_axes(shared, q.shape, shape)
    if varies[axis]:
        q, shared = layout.with_row_scales(layout.with_float_scales(q)), None
    cross_axis = _cross_axis(q, shape, axis)
    if q.cross_axis is not None and (cross_axis is None or varies[cross_axis]):
        q, cross_axis = layout.with_row_scales(q), None
    result, format = q, q.format
    if new != old and format.block != "tensor" and cross_axis is None:
        block = _common_block(q, old, new)
        copies = (block_length(format) or old) // block
        result = layout.map_scales(lambda s: repeat_to(s, copies, q.axis, old // block), q)
        stays_row = format.block == "row" and block == new
        format = dataclasses.replace(format, block="row" if stays_row else block)

    def reshape(leaf: jax.Array, *moves: tuple[int | None, int | None]) -> jax.Array:
        """Along each blocked axis, `leaf` has a length of its own, which changes in proportion."""
        own = list(shape)
        for source, target in moves:
            if source is not None and target is not None:
                own[target] = leaf.shape[source] * (shape[target] or 1) // (q.shape[source] or 1)
        return leaf.reshape(own)

    if format.block == "tensor":
        values = q.values.reshape(shape)
    else:
        values = reshape(q.values, (q.axis, axis))
        moves = (q.axis, axis), (q.cross_axis, cross_axis)
        result = layout.map_scales(lambda scales: reshape(scales, *moves), result)
    result = dataclasses.replace(
        result, values=values, format=format, axis=axis, cross_axis=cross_axis
    )
    if shared is None:
        return result
    result = layout.with_tensor_wide_scale(result, _reshape_broadcast(shared, q.shape, shape))
    # The parts of a split blocked axis are contracted together, which needs one scale for all.
    return layout.with_stacked_axes(result, len(shape) - q.ndim if new == old else 0)


def _result_spec(q: "QTensor", shape: Shape) -> Spec:
    """An axis's sharding goes to the new axis that starts where it starts, if one does."""
    starts = {math.prod(q.shape[:i]): axes for i, axes in enumerate(spec_of(q)) if q.shape[i] > 1}
    return tuple(starts.get(math.prod(shape[:i]), ()) if n > 1 else () for i, n in enumerate(shape))


def _resolve(q: "QTensor", sizes: Sequence[int]) -> Shape:
    shape = tuple(map(operator.index, sizes))
    known = math.prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and known:
        shape = layout.resized(shape, shape.index(-1), q.size // known)
    if math.prod(shape) != q.size or min(shape, default=0) < 0:
        raise ValueError(
            f"Cannot reshape {q} to {tuple(sizes)}. The sizes, of which one may be -1, must "
            f"multiply to {q.size}."
        )
    return shape


def reshape(q: "QTensor", sizes: Sequence[int]) -> "QTensor":
    layout.check_leaves(q)
    shape = _resolve(q, sizes)
    if (axis := _blocked_axis(q, shape)) is None:
        raise ValueError(
            f"Cannot reshape {q} to {shape}: that would cut its blocks. Their axis can be split, "
            f"or merged with the axes before it, only in whole blocks or multiples of "
            f"{_FINEST_BLOCK}. Reshape q.dequantize() instead."
        )
    return rearrange(lambda q: _apply(q, shape, axis), (q,), lambda _: _result_spec(q, shape))
