"""The quantized tensor."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mxfp._arrays import map_blocks, materialize_on_cpu
from mxfp._numerics import indexing, layout, packing, reshaping, rounding
from mxfp._numerics.formats import E5M2, ELEMENTS, Element, Format, element_of
from mxfp._numerics.layout import block_shape
from mxfp._ops.sharding.meshes import keeping_sharding
from mxfp._tables import Table, as_html


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """An immutable quantized array, made by `mxfp.quantize`. It is a pytree.

    Every leaf has the tensor's rank and axis order, so `scan`, `vmap` and `tree.map` can
    slice or stack leading axes. A QTensor takes no gradient: keep it out of `grad`'s
    arguments and out of optimizers.

    The weight-only kernels read the scale 2^-127 as zero. They read an fp8 NaN or infinity as a
    large number, unless its scale is NaN too or is the tensor's. `quantize` makes it so.

    Attributes:
      values: the elements. 8-bit ones have their own dtype. 4- and 6-bit ones are packed
        along `axis` into uint8, the earliest in the lowest bits.
      scales: one for each block, as float8_e8m0fnu, float8_e4m3fn or float32.
      tensor_scale: NVFP4's float32 multiplier of `scales`; None in other formats.
      format: the `Format`.
      axis: the axis that blocks run along, counted from the end (so negative).
      dtype: the dtype of the array that was quantized.
      pad: how many zero codes were appended along `axis` to fill the last bytes.
      cross_axis: the second axis of a square block, counted from the end; otherwise None.
      zero_points: in int4, the element of each block that stands for zero, as uint8; else None.

    >>> q = mxfp.quantize(jnp.ones((8, 64)), "mxfp4")
    >>> q
    QTensor(mxfp4, float32[8,64], axis=-1)
    >>> q.values.shape, q.scales.shape, q.nbytes
    ((8, 32), (8, 2), 272)
    """

    values: jax.Array
    scales: jax.Array
    tensor_scale: jax.Array | None
    format: Format
    axis: int
    dtype: np.dtype
    pad: int = 0
    cross_axis: int | None = None
    zero_points: jax.Array | None = None

    __array_ufunc__ = None  # Makes `numpy_array @ q` defer to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that was quantized, not of the packed `values`."""
        if self.values.dtype == np.uint8 and layout.axis_has_moved(self):
            raise ValueError(
                f"This QTensor has no shape: its values {self.values.shape} and scales "
                f"{self.scales.shape} are not blocked along axis {self.axis}. {layout.MOVED_AXIS}"
            )
        return layout.logical_shape(self)

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the leaves occupy."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The values that this tensor stands for, saturated to `dtype` (default: `self.dtype`)."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"Cannot dequantize to {dtype}: pass a float dtype, and cast that.")
        layout.check_leaves(self, may_be_unpacked=True)
        with jax.disable_jit(False):  # Step by step, `debug_nans` would trip on a NaN constant.
            return keeping_sharding(lambda q: _dequantize(q, dtype), self)

    def transpose(self, axes: Sequence[int] | None = None) -> "QTensor":
        """Permutes the axes (default: reverses them). Blocks move along; nothing is rounded."""
        order = range(self.ndim)[::-1] if axes is None else axes
        moved = jax.tree.map(lambda leaf: jnp.transpose(leaf, order), self)
        positions = [axis % self.ndim - self.ndim for axis in order]

        def follow(axis: int) -> int:
            return positions.index(axis) - self.ndim

        cross_axis = None if self.cross_axis is None else follow(self.cross_axis)
        return dataclasses.replace(moved, axis=follow(self.axis), cross_axis=cross_axis)

    @property
    def T(self) -> "QTensor":
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> "QTensor":
        """The tensor with its last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}. Use T.")
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def reshape(self, *shape: int | Sequence[int]) -> "QTensor":
        """The same values in another shape, still packed. One size may be -1.

        The blocks' axis can be split, or merged with the axes before it. Blocks that this cuts
        become smaller ones, down to 16 values. Any other shape raises a ValueError.

        >>> mxfp.quantize(jnp.ones((8, 128)), "mxfp4").reshape(2, 4, -1, 64)
        QTensor(mxfp4, float32[2,4,2,64], axis=-1)
        """
        sizes: Any = shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        return reshaping.reshape(self, sizes)

    def __getitem__(self, index: Any) -> "QTensor":
        """Indexes as an array does, without unpacking or changing a value.

        The blocks' axis takes a slice that starts at the start of a block, or lies within one.
        Anything else there raises a ValueError. The other axes take any index. An integer that is
        out of range raises an IndexError, and an array's entries are clamped, as in JAX. Square
        blocks whose rows are cut or reordered become blocks of one row.

        >>> q = mxfp.quantize(jnp.ones((8, 128)), "mxfp4")
        >>> q[jnp.array([5, 0]), 32:100]
        QTensor(mxfp4, float32[2,68], axis=-1)
        """
        return indexing.getitem(self, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask for the length.

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Otherwise NumPy would read it as a sequence, into an array of objects.
        raise TypeError(f"{self} is not an array of numbers. Call its dequantize() first.")

    def __matmul__(self, other: Any) -> jax.Array:
        from mxfp._dot.einsum import matmul  # The dot is built on this module.

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        from mxfp._dot.einsum import matmul

        return matmul(other, self)

    def __repr__(self) -> str:
        # Transformations put placeholders without shapes in the leaves.
        has_shape = hasattr(self.values, "shape") and self.ndim >= -self.axis
        shape = ",".join(map(str, layout.logical_shape(self))) if has_shape else "?"
        return f"QTensor({self.format}, {self.dtype}[{shape}], axis={self.axis})"

    def _repr_html_(self) -> str:
        leaves = {name: getattr(self, name) for name in layout.LEAVES}
        rows = [
            (name, str(leaf.dtype), str(leaf.shape), f"{leaf.size * leaf.dtype.itemsize:,}")
            for name, leaf in leaves.items()
            if leaf is not None
        ]
        bits = f"{8 * self.nbytes / max(self.size, 1):.3g} bits a value"
        return as_html(
            [f"{self}: {bits}", Table(("leaf", "dtype", "shape", "bytes"), rows, ["bytes"])]
        )


def _flatten(q: QTensor) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Only int4 has a child for zero points, as Orbax refuses checkpoints that lack a child.

    A step of decoding waits for this on every weight, so it calls nothing.
    """
    fields = q.format, q.axis, q.dtype, q.pad, q.cross_axis
    if ELEMENTS[q.format.element].has_zero_point:
        return (q.values, q.scales, q.tensor_scale, q.zero_points), fields
    return (q.values, q.scales, q.tensor_scale), fields


def _flatten_with_keys(q: QTensor) -> tuple[list[Any], tuple[Any, ...]]:
    children, fields = _flatten(q)
    return list(zip(map(jax.tree_util.GetAttrKey, layout.LEAVES), children, strict=False)), fields


def _unflatten(fields: tuple[Any, ...], children: Any) -> QTensor:
    return QTensor(*children[:3], *fields, *children[3:])


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten, _flatten)


def is_qtensor(x: Any) -> bool:
    return isinstance(x, QTensor)


def blocks_of(q: QTensor) -> tuple[int, ...]:
    return block_shape(q.format, q.shape, q.axis, q.cross_axis)


def carriers(q: QTensor) -> jax.Array:
    """The elements of `q`, in one byte each."""
    if q.values.dtype != np.uint8:
        return q.values
    values = packing.unpack(q.values, element_of(q.format), q.axis, q.shape[q.axis])
    return materialize_on_cpu(values)


def unpacked(q: QTensor) -> QTensor:
    """`q` with its carriers as `values`: a form for back ends, which users never see."""
    return dataclasses.replace(q, values=carriers(q), pad=0)


def packed(q: QTensor) -> QTensor:
    """Inverts `unpacked`."""
    element = element_of(q.format)
    values = packing.pack(q.values, element, q.axis)
    return dataclasses.replace(q, values=values, pad=-q.shape[q.axis] % element.group)


def widened_format(format: Format) -> Format:
    """One whose e4m3 elements hold those of `format`, if these are floats narrower than a byte."""
    return dataclasses.replace(format, element="e4m3") if element_of(format).bits < 8 else format


def widened(q: QTensor) -> QTensor:
    """The values of an `unpacked` `q`, in `widened_format`."""
    element = element_of(q.format)
    if element.bits == 8:
        return q
    values = packing.from_carrier(q.values, element).astype(element.carrier)
    return dataclasses.replace(q, values=values, format=widened_format(q.format))


def multipliers(q: QTensor) -> jax.Array:
    return rounding.multiplier(q.scales, q.tensor_scale)


def scale_factors(q: QTensor) -> list[jax.Array]:
    """For each block, float32 factors whose product is its whole scale."""
    scales = multipliers(q)
    if q.format.scale != "e8m0":
        return [scales]
    # 2^-127 is subnormal, so it is applied in two steps.
    is_smallest = rounding.scale_codes(q.scales) == 0
    scales = jnp.where(is_smallest, rounding.SMALLEST_SCALE, scales)
    return [jnp.where(is_smallest, jnp.float32(0.5), 1), scales]


def scaled(
    elements: jax.Array,
    element: Element,
    zero_points: jax.Array | None,
    factors: Sequence[jax.Array],
    dtype: np.dtype,
) -> jax.Array:
    """Float32 `elements` less their zero points, times `scale_factors`, saturated to `dtype`."""
    largest, value = min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max)), elements
    if zero_points is not None:
        value -= zero_points.astype(jnp.float32)
    elif not element.is_fp8:
        # Keeps XLA from moving the carrier's unit into the scale, which could overflow.
        value = jnp.clip(value, element.min, element.max)
    for factor in factors:
        value = value * factor
    saturated = jnp.clip(value, -largest, largest)
    if element.carrier == E5M2:  # The only element type with infinities.
        saturated = jnp.where(jnp.isinf(elements), value, saturated)
    return saturated.astype(dtype)


@jax.jit(static_argnums=1)
def _dequantize(q: QTensor, dtype: np.dtype) -> jax.Array:
    element = element_of(q.format)

    def decode(carrier: jax.Array, zero: jax.Array | None, *factors: jax.Array) -> jax.Array:
        return scaled(packing.from_carrier(carrier, element), element, zero, factors, dtype)

    return map_blocks(decode, carriers(q), blocks_of(q), q.zero_points, *scale_factors(q))
