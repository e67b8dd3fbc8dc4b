"""Between a dot's dimension numbers and the [batch, rows, K] operands that back ends see."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import repeat_to
from mxfp._numerics.formats import Quantizer, block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp.backends.problem import Operand

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Axes:
    """The part that each axis of an operand plays in a GEMM.

    Inside a `shard_map` of ours, `mesh_axes` names what shards each of the three groups.
    """

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]
    mesh_axes: tuple[tuple[str, ...], ...] = ((), (), ())

    @property
    def swapped(self) -> "Axes":
        """The parts in the gradient GEMM that this operand feeds."""
        batch, free, contracted = self.mesh_axes
        return Axes(self.batch, self.contracted, self.free, (batch, contracted, free))

    def of_cotangent(self, rhs: "Axes") -> "Axes":
        """The parts of the [batch, M, N] cotangent in the gradient of this, the lhs."""
        return Axes((0,), (1,), (2,), (*self.mesh_axes[:2], rhs.mesh_axes[1]))

    @property
    def transposed(self) -> bool:
        """Whether rows, rather than K, are contiguous in memory."""
        return max(self.free, default=-1) > max(self.contracted, default=-1)

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        groups = self.batch, self.free, self.contracted
        return tuple(math.prod(shape[axis] for axis in group) for group in groups)

    def flatten(self, x: Array) -> Array:
        """[batch, rows, K]. A transposed operand stays a view that XLA can see through."""
        axes = self.swapped if self.transposed else self
        flat = x.transpose(axes.batch + axes.free + axes.contracted).reshape(axes.sizes(x.shape))
        return flat.mT if self.transposed else flat

    def unflatten(self, x: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self.batch + self.free + self.contracted
        return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _check_axes(name: str, shape: Sequence[int], batch: Any, contracted: Any) -> Axes:
    named = batch + contracted
    if len(set(named)) < len(named) or not all(0 <= axis < len(shape) for axis in named):
        raise ValueError(
            f"dimension_numbers gives {name}, of shape {shape}, contracted axes {contracted} and "
            f"batch axes {batch}. Name each axis at most once, counting from 0 to {len(shape) - 1}."
        )
    return Axes(batch, tuple(axis for axis in range(len(shape)) if axis not in named), contracted)


def parse_dimension_numbers(
    dimension_numbers: Any, lhs_shape: Sequence[int], rhs_shape: Sequence[int]
) -> tuple[Axes, Axes]:
    if dimension_numbers is None:
        if not lhs_shape or not rhs_shape:
            raise ValueError(
                f"Shapes {lhs_shape} and {rhs_shape} have no axes to contract: a scalar has "
                "none. Multiply by it with `*`."
            )
        dimension_numbers = (((len(lhs_shape) - 1,), (0,)), ((), ()))
    try:
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = (
            [tuple(map(operator.index, axes)) for axes in pair] for pair in dimension_numbers
        )
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"dimension_numbers={dimension_numbers!r} is malformed. As for lax.dot_general, pass "
            "((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch)), each a sequence of ints."
        ) from error
    lhs = _check_axes("lhs", lhs_shape, lhs_batch, lhs_contracted)
    rhs = _check_axes("rhs", rhs_shape, rhs_batch, rhs_contracted)
    for part in ("contracted", "batch"):
        lhs_axes, rhs_axes = getattr(lhs, part), getattr(rhs, part)
        sizes = tuple(lhs_shape[i] for i in lhs_axes), tuple(rhs_shape[i] for i in rhs_axes)
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The {part} axes must have equal sizes, but axes {lhs_axes} of lhs {lhs_shape} "
                f"have {sizes[0]} and axes {rhs_axes} of rhs {rhs_shape} have {sizes[1]}. "
                "Transpose an operand, or pass other dimension_numbers."
            )
    return lhs, rhs


def _turn_to(q: QTensor, axis: int) -> QTensor:
    """Relabels `q` as blocked along `axis`, if its scales serve that axis just as well."""
    if element_of(q.format).bits == 8 and axis == q.cross_axis:
        return dataclasses.replace(q, axis=axis, cross_axis=q.axis)
    if q.format.block == "tensor" and q.scales.shape[axis] == 1:
        return dataclasses.replace(q, axis=axis)
    return q


def _flatten_quantized(q: QTensor, axes: Axes) -> QTensor | None:
    """`q` as [batch, rows, K], or None if its blocks do not run along the contraction."""
    if not axes.contracted:
        return None
    *outer, inner = axes.contracted
    q = _turn_to(q, inner - q.ndim)
    if q.axis != inner - q.ndim:
        return None
    shape, format, scales, tensor_scale = q.shape, q.format, q.scales, q.tensor_scale
    block = block_length(format)
    if math.prod(shape[axis] for axis in outer) > 1:
        block = block or shape[inner]
        varies = tensor_scale is not None and axes.sizes(tensor_scale.shape)[2] > 1
        if shape[inner] % block or q.pad or varies:
            return None

    def for_each_row(x: jax.Array, also: Sequence[int] = ()) -> jax.Array:
        full = (*axes.batch, *axes.free, *also)
        return jnp.broadcast_to(x, [shape[i] if i in full else n for i, n in enumerate(x.shape)])

    stays_square = q.cross_axis is not None and axes.free == (q.cross_axis + q.ndim,)
    if not stays_square:
        if q.cross_axis is not None:
            scales = repeat_to(scales, block_length(format) or 1, q.cross_axis, shape[q.cross_axis])
        scales = for_each_row(scales, outer)
        format = dataclasses.replace(format, block=block or "row")
    if tensor_scale is not None:
        is_one = tensor_scale.size == axes.sizes(shape)[0] == 1
        tensor_scale = axes.flatten(tensor_scale if is_one else for_each_row(tensor_scale))
    values, scales = axes.flatten(q.values), axes.flatten(scales)
    cross_axis = -2 if stays_square else None
    return QTensor(values, scales, tensor_scale, format, -1, q.dtype, q.pad, cross_axis)


def to_operand(x: jax.Array | QTensor, axes: Axes, quantizer: Quantizer | None) -> Operand:
    """Floats are left for `quantizer`. A QTensor is used as it is, or else dequantized."""
    if not isinstance(x, QTensor):
        spans = {"row": axes.mesh_axes[2], "tensor": sum(axes.mesh_axes, ())}
        shared_over = spans.get(str(quantizer.format.block), ()) if quantizer else ()
        return Operand(axes.flatten(x), quantizer, axes.transposed, shared_over=shared_over)
    if flat := _flatten_quantized(x, axes):
        return Operand(flat, None, axes.transposed)
    exact_dtype = jnp.bfloat16 if x.format.scale == "e8m0" else jnp.float32
    return Operand(axes.flatten(x.dequantize(exact_dtype)), None, axes.transposed)
