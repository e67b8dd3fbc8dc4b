"""Quantization in plain XLA. This defines the bits; kernels must produce the same ones."""

import dataclasses

import jax
import jax.numpy as jnp

from mxfp import _packing, _rounding
from mxfp._arrays import map_blocks, materialize_on_cpu, split_blocks, within_block_axes
from mxfp._formats import Format, Quantizer, element_of
from mxfp._qtensor import QTensor, block_shape


def default_cross_axis(format: Format, axis: int) -> int | None:
    """A square block spans `axis` and the last other axis."""
    if not isinstance(format.block, tuple):
        return None
    return -2 if axis == -1 else -1


def block_amax(x: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """The largest magnitude in each block, in float32. NaN counts as largest."""
    bits = _rounding.magnitude_bits(split_blocks(x, block))
    return _rounding.from_magnitude_bits(bits.max(within_block_axes(x.ndim), initial=0), x.dtype)


def per_tensor_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The shape of a tensor's one scale. Each stacked matrix has a copy, so they can be sliced."""
    return tuple(1 if i >= -2 or i == axis else shape[i] for i in range(-len(shape), 0))


def finite_amax(x: jax.Array, axis: int) -> jax.Array:
    """The largest finite magnitude in `x`, in `per_tensor_shape`."""
    bits = _rounding.magnitude_bits(x)
    infinity = _rounding.magnitude_bits(jnp.array(jnp.inf, x.dtype))
    amax = _rounding.from_magnitude_bits(
        jnp.where(bits < infinity, bits, 0).max(initial=0), x.dtype
    )
    return jnp.broadcast_to(amax, per_tensor_shape(x.shape, axis))


def tensor_scale_of(x: jax.Array, format: Format, axis: int) -> jax.Array | None:
    if format.scale != "e4m3":
        return None
    return _rounding.choose_tensor_scale(finite_amax(x, axis), format)


def widen_for_rounding(x: jax.Array) -> jax.Array:
    """`x` as one of the three float types that quantization reads."""
    return x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)


def encode_unpacked(
    x: jax.Array, quantizer: Quantizer, axis: int, key: jax.Array | None = None
) -> QTensor:
    """Quantizes `x` along `axis`, counted from the end. Stochastic rounding needs `key`."""
    format, element, dtype = quantizer.format, element_of(quantizer.format), x.dtype
    x = widen_for_rounding(x)
    cross_axis = default_cross_axis(format, axis)
    block = block_shape(format, x.shape, axis, cross_axis)
    amax = finite_amax(x, axis) if format.block == "tensor" else block_amax(x, block)
    tensor_scale = tensor_scale_of(x, format, axis)
    scales = _rounding.choose_scale(amax, quantizer, tensor_scale)
    multipliers = materialize_on_cpu(_rounding.multiplier(scales, tensor_scale))

    def to_carriers(blocks: jax.Array, scale: jax.Array) -> jax.Array:
        noise = None if key is None else jax.random.uniform(key, blocks.shape, jnp.float32)
        normalized = _rounding.normalize(blocks.astype(jnp.float32), scale, format)
        return _packing.to_carrier(_rounding.round_to(normalized, element, noise), element)

    carriers = materialize_on_cpu(map_blocks(to_carriers, x, block, multipliers))
    return QTensor(carriers, scales, tensor_scale, format, axis, dtype, 0, cross_axis)


def encode(x: jax.Array, quantizer: Quantizer, axis: int, key: jax.Array | None = None) -> QTensor:
    q, element = encode_unpacked(x, quantizer, axis, key), element_of(quantizer.format)
    values = _packing.pack(q.values, element, axis)
    return dataclasses.replace(q, values=values, pad=-x.shape[axis] % element.group)
