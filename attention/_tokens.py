"""Queries, keys or values as back ends read them: quantized for each token and head."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import iota, prevent_constant_folding
from mxfp._dot.quantize import quantize_along
from mxfp._numerics.formats import (
    FORMATS,
    SCALE_DTYPES,
    Format,
    FormatLike,
    Quantizer,
    as_format,
    element_of,
)
from mxfp._numerics.noise import hadamard_transform
from mxfp._numerics.qtensor import QTensor, carriers
from mxfp._ops.routing.devices import Placement
from mxfp._pytrees import static

HADAMARD_WIDTH = 32  # It measured better than a whole head of 64.
# What kernels decode and round in registers.
REGISTER_FORMATS = tuple(FORMATS[name] for name in ("fp8", "mxfp8", "mxfp4", "nvfp4"))


def as_token_format(format: FormatLike | None) -> Format | None:
    format = None if format is None else as_format(format)
    if format and (format.block == "tensor" or isinstance(format.block, tuple)):
        raise ValueError(
            f"{format} shares a scale between tokens, but attention quantizes each one alone. "
            "Use a format such as 'fp8' or 'mxfp8'."
        )
    if format and element_of(format).has_zero_point:
        raise ValueError(
            f"{format} has zero points, which attention and its caches do not keep. "
            "For 4 bits, use 'nvfp4' or 'mxfp4'."
        )
    return format


def rotate(x: jax.Array) -> jax.Array:
    """Queries or keys after a Hadamard rotation, which cancels in their product."""
    width = math.gcd(x.shape[3], HADAMARD_WIDTH)
    return x if 0 in x.shape else hadamard_transform(x, width).astype(x.dtype)


class Tile(NamedTuple):
    """Tokens [B, heads, length, H], and the scale of each that is left for after a product."""

    values: jax.Array
    scales: jax.Array  # [B, heads, length]

    def dequantize(self) -> jax.Array:
        return self.values.astype(jnp.float32) * self.scales[..., None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(unsafe_hash=True)  # A frozen one is slow to make, and decoding makes many.
class Tokens:
    """[B, length, heads, H] floats, or the leaves of such a QTensor.

    One-byte leaves are held as uint8: to slice or update fp8, XLA's CPU converts all of it.

    Attributes:
      head_major: the leaves are [B, heads, length, ...], as in a cache.
    """

    values: jax.Array
    scales: jax.Array | None
    tensor_scale: jax.Array | None
    format: Format | None = static()
    dtype: np.dtype = static()
    dim: int = static()
    head_major: bool = static(default=False)

    @classmethod
    def holding(cls, x: jax.Array | QTensor, head_major: bool = False) -> "Tokens":
        """`x` as it is."""
        if not isinstance(x, QTensor):
            return cls(x, None, None, None, x.dtype, x.shape[3], head_major)
        outer = (
            None if x.tensor_scale is None else jnp.broadcast_to(x.tensor_scale, (*x.shape[:3], 1))
        )
        return cls(x.values, x.scales, outer, x.format, x.dtype, x.shape[3], head_major)

    @classmethod
    def of(
        cls, x: jax.Array | QTensor, format: Format | None, placement: Placement, backend: str
    ) -> "Tokens":
        """Quantizes floats, by that back end of `quantize`. A QTensor is used as it is."""
        if isinstance(x, QTensor):
            q = prevent_constant_folding(x)
        elif format is None:
            return cls.holding(x)
        else:
            q = _quantize(x, format, placement, backend)
        return cls.holding(q).as_bytes()

    def as_bytes(self) -> "Tokens":
        return jax.tree.map(lambda x: x.view(jnp.uint8) if x.dtype.itemsize == 1 else x, self)

    @property
    def kind(self) -> str:
        return str(self.format or self.dtype)

    @property
    def length(self) -> int:
        return self.values.shape[2 if self.head_major else 1]

    @property
    def heads(self) -> int:
        return self.values.shape[1 if self.head_major else 2]

    def arranged(self, head_major: bool) -> "Tokens":
        if head_major == self.head_major:
            return self
        moved = jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), self)
        return dataclasses.replace(moved, head_major=head_major)

    def window(self, start: jax.Array | int, size: int) -> "Tokens":
        axis = 2 if self.head_major else 1
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, axis), self)

    def take(self, slots: jax.Array) -> "Tokens":
        """The tokens at `slots` [B, count] of each head-major row, or of the only one."""
        at = slots[:, None, :, None]
        return jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, at, 2, mode="clip"), self)

    def written(self, new: "Tokens", slots: jax.Array) -> "Tokens":
        """Head-major rows, with `new` [rows, T, heads, H] at `slots` [rows, T], if those exist."""
        if not slots.size:
            return self
        rows, heads = iota(len(slots)), iota(new.heads)
        index = rows[:, None, None], heads[None, None], slots[..., None]

        def write_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
            places = _compat.vary_like(old, new).at[index]
            return places.set(new.astype(old.dtype), mode="drop", unique_indices=True)

        # Or XLA moves a token's projection into the scatter, where one thread sums each channel.
        computed = lax.optimization_barrier(jax.tree.leaves(new))
        leaves = map(write_leaf, jax.tree.leaves(self), computed)
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def tensor(self) -> jax.Array | QTensor:
        """The floats or the QTensor, with the leaves' axes."""
        if self.format is None or self.scales is None:
            return self.values
        element = element_of(self.format)
        values = self.values.view(element.storage)
        scales = self.scales.view(SCALE_DTYPES[self.format.scale])
        pad = -self.dim % element.group
        return QTensor(values, scales, self.tensor_scale, self.format, -1, self.dtype, pad)

    @property
    def row_scales(self) -> jax.Array | None:
        """The float32 scale of each whole token and head, if there is one."""
        is_row_scaled = self.format and (self.format.block, self.format.scale) == ("row", "f32")
        return self.scales if is_row_scaled else self.tensor_scale

    def tile(self, dtype: np.dtype) -> Tile:
        """bf16 holds the values exactly, unless blocks have float32 scales."""
        tokens = self.arranged(head_major=True)
        x, scales = tokens.tensor(), tokens.row_scales
        if isinstance(x, QTensor) and scales is not None and x.tensor_scale is None:
            x = carriers(x).astype(jnp.float32) * element_of(x.format).unit
        elif isinstance(x, QTensor):
            x = dataclasses.replace(x, tensor_scale=None).dequantize(jnp.float32)
        ones = jnp.ones(x.shape[:3], jnp.float32)
        return Tile(x.astype(dtype), ones if scales is None else scales[..., 0])


def _quantize(x: jax.Array, format: Format, placement: Placement, backend: str) -> QTensor:
    def along_last_axis(x: jax.Array, backend: str) -> QTensor:
        return quantize_along(x, None, Quantizer(format), -1, placement, backend)

    if format.scale != "e4m3":
        return along_last_axis(x, backend)
    # A tensor scale over all tokens would make each depend on later ones.
    return jax.vmap(jax.vmap(jax.vmap(lambda row: along_last_axis(row, "reference"))))(x)


def rounded(x: jax.Array, format: Format | None) -> jax.Array:
    """`x` [B, T, N, H] as a cache would hold it. Gradients pass straight through."""
    if format is None:
        return x
    frozen = lax.stop_gradient(x)
    return _quantize(frozen, format, Placement.of(None, x), "auto").dequantize() + (x - frozen)
