"""An operand on its way from being quantized to its GEMM, which may be in the backward pass."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div, repeat_to
from mxfp._dot import cuts
from mxfp._dot.axes import Axes, axes_of_a_block
from mxfp._numerics import packing
from mxfp._numerics.formats import SCALE_DTYPES, Element, Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp._ops.sharding.meshes import keeping_sharding
from mxfp._pytrees import static
from mxfp.backends import folding
from mxfp.backends.problem import Operand, Preparation
from mxfp.backends.xla.reference import exact_dtype

Names = Sequence[tuple[str, ...]]  # For each axis, the labels of the axes that it merges.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residual:
    """An operand with its axes still apart, so that any of them can be sharded.

    Every leaf has the same axes. Where blocks span several of those, the scales count them along
    the first. An axis of size 1 broadcasts. One-byte leaves may be held as uint8, since not every
    device moves fp8 without widening it.

    Attributes:
      values: floats, or else the elements.
      is_packed: elements narrower than a byte are packed along the last axis of K.
      folded_scales: one for each row. Where `preparation` runs, `values` and `scales` are the fold
        of an MX tensor, under these. On other platforms they are the tensor itself.
      shape: that of the elements.
      in_tiles: the groups of a ragged dot divide K, which has become a batch of tiles.
      stored: as in `Operand`.
      read_as: the axes in a GEMM that the blocks do not suit. A device dequantizes what it gets.
      decodes_to: the dtype that it does so to. By default that holds every value exactly.
    """

    values: Any
    axes: Axes = static()
    shape: tuple[int, ...] = static()
    format: Format | None = static(default=None)
    scales: Any = None
    tensor_scale: Any = None
    zero_points: Any = None
    folded_scales: Any = None
    preparation: Preparation | None = static(default=None)
    in_tiles: bool = static(default=False)
    stored: bool = static(default=False)
    is_packed: bool = static(default=False)
    read_as: Axes | None = static(default=None)
    decodes_to: np.dtype | None = static(default=None)

    @classmethod
    def of(
        cls, x: jax.Array | QTensor, axes: Axes, decodes_to: np.dtype | None = None
    ) -> "Residual":
        """`x` as it is."""
        if not isinstance(x, QTensor):
            return cls(x, axes, x.shape)
        if (q := _along_the_contraction(x, axes)) is None:
            return dataclasses.replace(cls.of(x, _own_axes(x)), read_as=axes, decodes_to=decodes_to)
        leaves = q.format, q.scales, q.tensor_scale, q.zero_points
        return cls(
            q.values, axes, q.shape, *leaves, stored=True, is_packed=q.values.dtype == np.uint8
        )

    @property
    def gemm_axes(self) -> Axes:
        return self.read_as or self.axes

    def scale_layout(self, format: Format, names: Names) -> tuple[tuple[int, ...], Labels]:
        """The shape and the labels of the scales, were they in `format`."""
        shape, labels, length = list(self.shape), list(_first_labels(names)), block_length(format)
        is_square = isinstance(format.block, tuple)
        for group in (self.axes.contracted, self.axes.free)[: 1 + is_square]:
            sizes = [self.shape[axis] for axis in group]
            spanned = group[len(group) - axes_of_a_block(sizes, length) :] if length else group
            for axis in spanned:
                shape[axis], labels[axis] = 1, None
            if length and spanned:
                shape[spanned[0]] = ceil_div(math.prod(self.shape[a] for a in spanned), length)
                if merged := tuple(label for axis in spanned for label in names[axis]):
                    labels[spanned[0]] = Blocks(merged, length)
        return tuple(shape), Labels(labels)

    def labels(self, names: Names) -> "Residual":
        """The labels of each leaf."""
        plain = _first_labels(names)
        labels = jax.tree.map(lambda _: plain, self)
        if self.format is None:
            return labels
        values = list(plain)
        if self.is_packed:
            inner = self.axes.contracted[-1]
            values[inner] = Blocks(names[inner], element_of(self.format).group)
        scales = self.scale_layout(self.format, names)[1]
        zeros = None if self.zero_points is None else scales
        return dataclasses.replace(labels, values=Labels(values), scales=scales, zero_points=zeros)

    def flatten_whole(self, shard: Shard | None = None) -> Operand:
        """A `shard` has all of it, and says where it runs, which decides whether it is folded."""
        names = self.gemm_axes.names("bmk")
        sizes = dict(zip(names, self.shape, strict=True))
        whole = Shard(sizes) if shard is None else dataclasses.replace(shard, sizes=sizes, split={})
        return self.flatten(whole, names)

    def flatten(self, shard: Shard, names: Sequence[str]) -> Operand:
        """A shard's part, as back ends see it. A block that the shard cuts is in pieces."""
        if self.format is None:
            return Operand(self.axes.flatten(self.values), None, self.axes.transposed)
        q, transposed = self._flat_tensor(self.format, shard, names), self.axes.transposed
        if self.read_as is None:
            return Operand(q, None, transposed, stored=self.stored)
        q = folding.block_scaled(q) if folding.is_folded(q) else q
        dtype = self.decodes_to or exact_dtype(q.format)
        floats = q.mT.dequantize(dtype).mT if transposed else q.dequantize(dtype)
        floats = self.axes.unflatten(floats, list(map(shard.size, names)))
        return Operand(self.read_as.flatten(floats), None, self.read_as.transposed)

    def _elements(self, element: Element, shard: Shard, names: Sequence[str]) -> tuple[Any, bool]:
        """The shard's flat elements, and whether they are packed."""
        if not self.is_packed:
            return self.axes.flatten(self.values.view(element.carrier)), False
        inner = self.axes.contracted[-1]
        if not shard.cuts(Blocks((names[inner],), element.group)):
            return self.axes.flatten(self.values), True
        # The shard ends inside a byte, so it has been given all of them.
        carriers = packing.unpack(self.values, element, inner, self.shape[inner])
        return self.axes.flatten(jnp.take(carriers, shard.positions([names[inner]]), inner)), False

    def _flat_tensor(self, format: Format, shard: Shard, names: Sequence[str]) -> QTensor:
        axes, element, singles = self.axes, element_of(format), [(name,) for name in names]

        def flat_scales(scales: jax.Array, format: Format) -> jax.Array:
            shape = shard.shape(*self.scale_layout(format, singles))
            return axes.flatten(jnp.broadcast_to(scales, shape))

        values, is_packed = self._elements(element, shard, names)
        scales, tensor_scale = self.scales.view(SCALE_DTYPES[format.scale]), self.tensor_scale
        if self.folded_scales is not None and self.preparation and self.preparation.on(shard):
            format, tensor_scale = folding.folded_format(format), self.folded_scales
        if tensor_scale is not None and axes.sizes(tensor_scale.shape) == (len(values), 1, 1):
            tensor_scale = axes.flatten(tensor_scale)
        elif tensor_scale is not None:
            tensor_scale = flat_scales(tensor_scale, dataclasses.replace(format, block="row"))
        rows, k = ([names[axis] for axis in group] for group in (axes.free, axes.contracted))
        pad = -math.prod(map(shard.size, k)) % element.group * is_packed
        leaves = values, flat_scales(scales, format), tensor_scale
        cross_axis = -2 if isinstance(format.block, tuple) else None
        zeros = None if self.zero_points is None else flat_scales(self.zero_points, format)
        q = QTensor(*leaves, format, -1, np.dtype(np.float32), pad, cross_axis, zeros)
        return cuts.in_pieces(q, cuts.find_cuts(shard, format, rows, k))


def _first_labels(names: Names) -> Labels:
    return Labels(merged[0] if merged else None for merged in names)


def _own_axes(q: QTensor) -> Axes:
    """Those of a GEMM that its blocks suit."""
    axis, others = q.axis + q.ndim, [i for i in range(q.ndim) if i != q.axis + q.ndim]
    free = others if q.cross_axis is None else [q.cross_axis + q.ndim]
    return Axes(tuple(i for i in others if i not in free), tuple(free), (axis,))


def _turn_to(q: QTensor, axis: int) -> QTensor:
    """Relabels `q` as blocked along `axis`, if its scales serve that axis just as well."""
    if element_of(q.format).bits == 8 and axis == q.cross_axis:
        return dataclasses.replace(q, axis=axis, cross_axis=q.axis)
    if q.format.block == "tensor" and q.scales.shape[axis] == 1:
        return dataclasses.replace(q, axis=axis)
    return q


def suits(q: QTensor, axes: Axes) -> bool:
    """Whether a GEMM with these axes can read its blocks."""
    return jax.eval_shape(lambda q: _along_the_contraction(q, axes), q) is not None


def _along_the_contraction(q: QTensor, axes: Axes) -> QTensor | None:
    """`q`, with the format that it has once it is flattened, if it has one."""
    if not axes.contracted:
        return None
    *outer, inner = axes.contracted
    q = _turn_to(q, inner - q.ndim)
    if q.axis != inner - q.ndim:
        return None
    shape, block = q.shape, block_length(q.format)
    if math.prod(shape[axis] for axis in outer) > 1:
        block = block or shape[inner]
        varies = q.tensor_scale is not None and axes.sizes(q.tensor_scale.shape)[2] > 1
        if shape[inner] % block or q.pad or varies:
            return None
    if (cross := q.cross_axis) is not None:
        if axes.free == (cross + q.ndim,):
            return q
        scales = keeping_sharding(lambda q: repeat_to(q.scales, block or 1, cross, shape[cross]), q)
        q = dataclasses.replace(q, scales=scales, cross_axis=None)
    return dataclasses.replace(q, format=dataclasses.replace(q.format, block=block or "row"))
