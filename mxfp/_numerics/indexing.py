"""NumPy's indexing, on the leaves of a QTensor."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import ceil_div
from mxfp._numerics import layout, packing
from mxfp._numerics.formats import block_length, element_of
from mxfp._ops.sharding.meshes import Spec, spec_of
from mxfp._ops.sharding.rearranging import rearrange

if TYPE_CHECKING:
    from mxfp._numerics.qtensor import QTensor

_ALL = slice(None)
# An index, as pairs of an item and the axis that it applies to. None and `...` apply to none.
_Index = list[tuple[Any, int | None]]


def _is_array(item: Any) -> bool:
    return isinstance(item, jax.Array | np.ndarray)


def _as_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    if isinstance(item, list | tuple):
        item = np.asarray(item, None if item else int)
    if not _is_array(item) or item.dtype.kind not in ("iub" if item.ndim else "iu"):
        raise TypeError(
            f"Cannot index a QTensor with {item!r}. Use integers, slices, None, ..., or arrays of "
            "integers or booleans."
        )
    return item


def _parse(index: Any, shape: tuple[int, ...]) -> _Index:
    """Gives each axis one item: an integer, a slice or an array of integers."""

    def width(item: Any) -> int:
        is_mask = _is_array(item) and item.dtype == bool
        return item.ndim if is_mask else int(item is not None and item is not ...)

    items = [_as_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses, spare = sum(item is ... for item in items), len(shape) - sum(map(width, items))
    if ellipses > 1 or spare < 0:
        raise IndexError(f"{index!r} has too many indices or ellipses for the shape {shape}.")
    parsed: _Index = []
    axis = 0
    for item in items if ellipses else [*items, ...]:
        parts: Sequence[Any] = [item]
        if item is None or (item is ... and not spare):  # Even so, it separates arrays.
            parsed.append((item, None))
            continue
        if item is ...:
            parts = [_ALL] * spare
        elif _is_array(item) and item.dtype == bool:
            if item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(
                    f"A mask of shape {item.shape} does not fit axis {axis} of {shape}."
                )
            parts = np.nonzero(item)
        elif isinstance(item, int) and not -shape[axis] <= item < shape[axis]:
            raise IndexError(f"Index {item} is out of range for axis {axis} of the shape {shape}.")
        parsed += [(part, axis + i) for i, part in enumerate(parts)]
        axis += len(parts)
    return parsed


def _blocks_taken(item: Any, length: int, block: int) -> slice | None:
    """The blocks that `item` takes, if its values still fall into blocks that start at zero."""
    if not isinstance(item, slice):
        return None
    taken = range(length)[item]
    if not taken:
        return slice(0)
    first = taken[0] // block
    if first == taken[-1] // block:
        return slice(first, first + 1)
    is_aligned = taken.step == 1 and taken.start % block == 0
    return slice(first, ceil_div(taken.stop, block)) if is_aligned else None


def keeps_blocks(q: "QTensor", item: Any) -> bool:
    """Whether `item` can index the axis that the blocks of `q` run along."""
    length = q.shape[q.axis]
    return _blocks_taken(item, length, block_length(q.format) or max(length, 1)) is not None


def _along(x: jax.Array, axis: int, item: slice | None) -> jax.Array:
    return jnp.asarray(x)[(_ALL,) * (axis % x.ndim) + (item,)]


def _slice_blocked_axis(q: "QTensor", item: slice) -> "QTensor":
    length, element = q.shape[q.axis], element_of(q.format)
    taken = range(length)[item]
    if taken == range(length):
        return q
    if q.format.block != "tensor":
        blocks = _blocks_taken(item, length, block_length(q.format) or length)
        q = layout.map_scales(lambda leaf: _along(leaf, q.axis, blocks), q)
    is_whole_bytes = not taken.start % element.group and (
        taken.stop == length or not taken.stop % element.group
    )
    if taken and taken.step == 1 and is_whole_bytes:
        ends = (ceil_div(n, element.group) * element.group for n in (taken.start, taken.stop))
        start, stop = (n * element.bits // 8 for n in ends)
        values = lax.slice_in_dim(q.values, start, stop, axis=q.axis)
    else:
        carriers = packing.unpack(jnp.asarray(q.values), element, q.axis, length)
        values = packing.pack(_along(carriers, q.axis, item), element, q.axis)
    return dataclasses.replace(q, values=values, pad=-len(taken) % element.group)


def _first(item: Any) -> Any:
    """The item that takes the one entry of an axis, and leaves the axes that `item` does."""
    if _is_array(item):
        return np.zeros((1,) * item.ndim, int)
    return 0 if isinstance(item, int) else _ALL if isinstance(item, slice) else item


def _destination(index: _Index, axis: int, array_axis: int | None = None) -> int:
    """Where a sliced `axis` lands, or else `array_axis` of its array, counted from the end."""
    shape, items = [1] * sum(own is not None for _, own in index), []
    for item, own in index:
        items.append(_first(item))
        if own == axis and array_axis is None:
            shape[axis] = 2
        elif own == axis and array_axis is not None:
            items[-1] = items[-1].repeat(2, array_axis)
    result = np.empty(shape)[tuple(items)].shape  # NumPy knows the rules: see where a 2 goes.
    return result.index(2) - len(result)


def _apply(q: "QTensor", index: _Index) -> "QTensor":
    items = {own: item for item, own in index}
    axis, shared = q.axis + q.ndim, layout.tensor_wide_scale(q)
    q, scale_items, cross_axis = _slice_blocked_axis(q, items[axis]), {axis: _ALL}, None
    if q.cross_axis is not None:
        cross = q.cross_axis + q.ndim
        if blocks := _blocks_taken(items[cross], q.shape[cross], block_length(q.format) or 1):
            scale_items[cross], cross_axis = blocks, _destination(index, cross)
        else:
            q = layout.with_row_scales(q)

    def take(leaf: jax.Array, changes: dict[Any, Any]) -> jax.Array:
        return jnp.asarray(leaf)[tuple(changes.get(own, item) for item, own in index)]

    result = dataclasses.replace(
        q if q.format.block == "tensor" else layout.map_scales(lambda s: take(s, scale_items), q),
        values=take(q.values, {axis: _ALL}),
        axis=_destination(index, axis),
        cross_axis=cross_axis,
    )
    if shared is None:
        return result
    shared = take(shared, {i: _first(items[i]) for i, n in enumerate(shared.shape) if n == 1})
    result = layout.with_tensor_wide_scale(result, shared)
    return layout.with_stacked_axes(result, result.ndim - q.ndim)


def _result_spec(q: "QTensor", index: _Index, ndim: int) -> Spec:
    """Each axis is sharded as its source is. Index arrays have first claim on a mesh axis."""
    claims = [
        (_destination(index, own, i), axes)
        for item, own in index
        if own is not None and isinstance(item, jax.Array)
        for i, axes in enumerate(spec_of(item))
    ]
    claims += [
        (_destination(index, own), spec_of(q)[own])
        for item, own in index
        if own is not None and isinstance(item, slice)
    ]
    spec: list[tuple[str, ...]] = [()] * ndim
    for axis, axes in claims:
        spec[axis] = spec[axis] or tuple(a for a in axes if not any(a in used for used in spec))
    return tuple(spec)


def getitem(q: "QTensor", key: Any) -> "QTensor":
    layout.check_leaves(q)
    index = _parse(key, q.shape)
    item = next(item for item, own in index if own == q.axis + q.ndim)
    if not keeps_blocks(q, item):
        block = block_length(q.format)
        rule = f"a slice that starts at a multiple of {block} with step 1" if block else "a slice"
        raise ValueError(
            f"Cannot take {item!r} along axis {q.axis} of {q}: its blocks run along that axis, "
            f"which takes only {rule}. Index q.dequantize() instead."
        )

    def apply(q: "QTensor", arrays: dict[int | None, jax.Array]) -> "QTensor":
        return _apply(q, [(arrays.get(own, item), own) for item, own in index])

    arrays = {own: item for item, own in index if isinstance(item, jax.Array)}
    return rearrange(apply, (q, arrays), lambda ndim: _result_spec(q, index, ndim))
