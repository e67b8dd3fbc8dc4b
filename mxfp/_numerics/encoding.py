"""Quantization in plain XLA. This defines the bits; kernels must produce the same ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import (
    map_blocks,
    materialize_on_cpu,
    nominal,
    prevent_constant_folding,
    split_blocks,
    within_block_axes,
)
from mxfp._numerics import packing, rounding, search
from mxfp._numerics.formats import Format, Quantizer, block_length, element_of
from mxfp._numerics.qtensor import QTensor, block_shape

_WINDOW = 32  # The values that one of a GPU's threads reads.


class SharedOver(NamedTuple):
    """The mesh axes whose shards share each row's scale, and those that share the tensor's."""

    row: tuple[str, ...] = ()
    tensor: tuple[str, ...] = ()


ONE_SHARD = SharedOver()


def default_cross_axis(format: Format, axis: int) -> int | None:
    """A square block spans `axis` and the last other axis."""
    if not isinstance(format.block, tuple):
        return None
    return -2 if axis == -1 else -1


def sortable_bits(x: jax.Array) -> jax.Array:
    """`magnitude_bits` in an XLA program, where `x` may be a constant.

    A factor that XLA cannot see stops its folding of `x`, and still lets it fuse.
    """
    return rounding.magnitude_bits(x * prevent_constant_folding(jnp.ones((), x.dtype)))


def block_amax(x: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """The largest magnitude in each block, in float32. NaN counts as largest."""

    def by_reduction(bits: jax.Array) -> jax.Array:
        largest = bits.max(within_block_axes(x.ndim), initial=0)
        return rounding.from_magnitude_bits(largest, x.dtype)

    def by_windows(bits: jax.Array) -> jax.Array:
        window = (1,) * (bits.ndim - 1) + (math.gcd(block[-1], _WINDOW),)
        least = np.array(np.iinfo(bits.dtype).min, bits.dtype)
        return by_reduction(lax.reduce_window(bits, least, lax.max, window, window))

    bits, extents = sortable_bits(split_blocks(x, block)), list(map(nominal, block))
    if 1 < extents[-1] == math.prod(extents) < nominal(x.shape[-1]):
        # XLA fuses a window with the choice of its scale, but not a reduction along a row.
        return lax.platform_dependent(bits, cuda=by_windows, default=by_reduction)
    return by_reduction(bits)


def per_tensor_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The shape of a tensor's one scale. Each stacked matrix has a copy, so they can be sliced."""
    return tuple(1 if i >= -2 or i == axis else shape[i] for i in range(-len(shape), 0))


def finite_bits(x: jax.Array) -> jax.Array:
    """`sortable_bits`, with zero for NaN and infinity."""
    bits = sortable_bits(x)
    return jnp.where(bits < rounding.magnitude_bits(jnp.array(jnp.inf, x.dtype)), bits, 0)


def finite_amax(x: jax.Array, axis: int, shared_over: SharedOver = ONE_SHARD) -> jax.Array:
    """The largest finite magnitude in `x`, in `per_tensor_shape`."""
    largest = finite_bits(x).max(initial=0)
    amax = share_amax(rounding.from_magnitude_bits(largest, x.dtype), shared_over.tensor)
    return jnp.broadcast_to(amax, per_tensor_shape(x.shape, axis))


def share_amax(amax: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """Inside `shard_map`, the largest `amax` of the shards along `mesh_axes`."""
    if not mesh_axes:
        return amax
    bits = lax.pmax(rounding.magnitude_bits(amax), mesh_axes)
    return _compat.vary_like(rounding.from_magnitude_bits(bits, amax.dtype), amax)


def tensor_scale_of(
    x: jax.Array, format: Format, axis: int, shared_over: SharedOver
) -> jax.Array | None:
    if format.scale != "e4m3":
        return None
    return rounding.choose_tensor_scale(finite_amax(x, axis, shared_over), format)


def loadable(x: jax.Array) -> jax.Array:
    """`x` as one of the three float types that kernels load and quantization reads."""
    return x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)


def round_blocks(
    x: jax.Array,
    format: Format,
    block: tuple[int, ...],
    multipliers: jax.Array,
    draws: jax.Array | None,
    zero_points: jax.Array | None = None,
) -> jax.Array:
    """The carriers of `x`, given each block's whole scale. Uniform `draws` round stochastically."""
    element = element_of(format)
    draws = None if draws is None else split_blocks(draws, block)

    def to_carriers(blocks: jax.Array, scale: jax.Array, zero: jax.Array | None) -> jax.Array:
        normalized = rounding.normalize(rounding.widen(blocks), scale, format)
        rounded = rounding.round_around(normalized, element, zero, draws)
        return packing.to_carrier(rounded, element, zero)

    per_block = materialize_on_cpu((multipliers, zero_points))
    return materialize_on_cpu(map_blocks(to_carriers, x, block, *per_block))


def within_range(x: jax.Array, quantizer: Quantizer) -> jax.Array:
    """`loadable(x)`, with its finite values clipped if the range is fixed."""
    x = loadable(x)
    if quantizer.amax is None:
        return x
    x = rounding.widen(x)
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -quantizer.amax, quantizer.amax), x)


class Scales(NamedTuple):
    """What a tensor's values are rounded by."""

    scales: jax.Array
    tensor_scale: jax.Array | None = None
    zero_points: jax.Array | None = None


def choose_scales(
    x: jax.Array,
    quantizer: Quantizer,
    amax_of: Callable[[jax.Array], jax.Array],
    tensor_amax: Callable[[], jax.Array],
) -> Scales:
    """Those of `x`, before any search.

    Args:
      amax_of: gives the largest magnitude under each scale, of an array like `x`.
      tensor_amax: gives what NVFP4's tensor scale must cover.
    """
    format, element, fixed = quantizer.format, element_of(quantizer.format), quantizer.amax
    if element.has_zero_point:
        above, below = amax_of(jnp.where(x < 0, 0, x)), amax_of(jnp.where(x < 0, x, 0))
        scales, zero_points = rounding.choose_grid(above, below, quantizer)
        return Scales(scales, None, zero_points)

    def measured_unless_fixed(measure: Callable[[], jax.Array]) -> jax.Array:
        if fixed is None:
            return measure()
        return _compat.vary_like(jnp.full(jax.eval_shape(measure).shape, fixed, jnp.float32), x)

    if format.scale == "e4m3":
        tensor_scale = rounding.choose_tensor_scale(measured_unless_fixed(tensor_amax), format)
        return Scales(rounding.choose_scale(amax_of(x), quantizer, tensor_scale), tensor_scale)
    if fixed is None or (element.is_fp8 and format.block == "tensor"):
        amax = measured_unless_fixed(lambda: amax_of(x))
    else:  # The elements, or a kernel that decodes them, would lose a NaN, so the scale must tell.
        amax = jnp.where(jnp.isfinite(amax_of(x)), jnp.float32(fixed), jnp.nan)
    return Scales(rounding.choose_scale(amax, quantizer))


def encode(
    x: jax.Array,
    quantizer: Quantizer,
    axis: int,
    draws: jax.Array | None = None,
    shared_over: SharedOver = ONE_SHARD,
    covered: jax.Array | None = None,
) -> QTensor:
    """Quantizes `x` along `axis`, counted from the end. The result is `unpacked`.

    Args:
      covered: the magnitudes that the scales of rows, or NVFP4's tensor scales, must cover, if
        those are not the largest in `x`.
    """
    format, dtype, x = quantizer.format, x.dtype, within_range(x, quantizer)
    cross_axis = default_cross_axis(format, axis)
    block = block_shape(format, x.shape, axis, cross_axis)
    sharing = () if block_length(format) else shared_over.row

    def amax_of(x: jax.Array) -> jax.Array:
        if format.block == "tensor":
            amax = finite_amax(x, axis, shared_over)
        else:
            amax = share_amax(block_amax(x, block), sharing)
        if covered is None or format.scale == "e4m3":
            return amax
        return jnp.broadcast_to(covered, amax.shape)

    scales, tensor_scale, zero_points = choose_scales(
        x,
        quantizer,
        amax_of,
        lambda: finite_amax(x, axis, shared_over) if covered is None else covered,
    )
    if quantizer.searches:
        amax = amax_of(x)

        def errors_of(scales: jax.Array) -> jax.Array:
            multipliers = rounding.multiplier(scales, tensor_scale)
            errors = search.squared_errors(x, format, block, multipliers, amax, zero_points)
            return _compat.vary_like(lax.psum(errors, sharing), errors) if sharing else errors

        scales = search.best_scales(scales, format, errors_of)
    multipliers = rounding.multiplier(scales, tensor_scale)
    carriers = round_blocks(x, format, block, multipliers, draws, zero_points)
    return QTensor(carriers, scales, tensor_scale, format, axis, dtype, 0, cross_axis, zero_points)
