"""Elementwise arithmetic of quantization, shared by the XLA code and the kernels.

Exponents are handled as integer bits. XLA's `exp2`, `log2` and division are inexact, its
`max` can drop NaN, and its casts to fp8 do not saturate.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._numerics.formats import E4M3, E8M0, ELEMENTS, Element, Format, Quantizer, element_of

SMALLEST_SCALE = 2.0**-126
_EXPONENT_MASK = 0x7F800000
_MANTISSA_MASK = 0x007FFFFF
_NAN_CODE = 255


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _constant_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def magnitude_bits(x: jax.Array) -> jax.Array:
    """Integers that sort as |x| does, with NaN above infinity."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(x, integer) & int(np.iinfo(integer).max)


def from_magnitude_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 value of `magnitude_bits` that were taken from a `dtype` array."""
    return lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)


def max_magnitude(x: jax.Array, axis: int) -> jax.Array:
    """The largest magnitudes along `axis`, in float32."""
    return from_magnitude_bits(magnitude_bits(x).max(axis=axis), x.dtype)


def keep_cast(x: jax.Array, mantissa_bits: int) -> jax.Array:
    """`x`, which was widened from so few bits. On a GPU, XLA may skip the cast that cut them."""
    info = jnp.finfo(x.dtype)
    return x if mantissa_bits >= info.nmant else lax.reduce_precision(x, info.nexp, mantissa_bits)


def widen(x: jax.Array) -> jax.Array:
    return keep_cast(x.astype(jnp.float32), jnp.finfo(x.dtype).nmant)


def split_into_bf16(x: jax.Array, count: int) -> list[jax.Array]:
    """So many float32 terms, which bf16 holds and whose sum is `x`, if they have enough bits."""
    rest, terms = widen(x), []
    for _ in range(count - 1):
        terms.append(_float(_bits(rest) & ~0xFFFF))
        rest = jnp.where(rest == terms[-1], 0, rest - terms[-1])  # An infinity has no rest.
    return [*terms, rest]


def binade(x: jax.Array) -> jax.Array:
    """The largest power of two at or below |x|."""
    return _float(_bits(x) & _EXPONENT_MASK)


def _inverse_power(power: jax.Array) -> jax.Array:
    """1 / power, for powers of two from 2^-126 to 2^126."""
    return _float((254 << 23) - _bits(power))


def power_of_two(biased_exponent: jax.Array) -> jax.Array:
    """2^(biased_exponent - 127) in float32, or zero below 2^-126."""
    return _float(jnp.maximum(biased_exponent, 0) << 23)


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """x / y for positive y, rounded as IEEE division is, on every platform.

    XLA multiplies by a reciprocal instead. That last bit matters: quotients of bf16
    values often land exactly between two fp8 values. Non-finite inputs give NaN.
    """

    def leading_half(value: jax.Array) -> jax.Array:  # Products of these are exact.
        return _float(_bits(value) & ~0xFFF)

    inverse_binade = _inverse_power(jnp.minimum(binade(y), 2.0**126))
    x, y = x * inverse_binade, y * inverse_binade  # Keeps the remainder from underflowing.
    reciprocal = 1 / y
    estimate, y_high = leading_half(x * reciprocal), leading_half(y)
    excess = (estimate * y_high - x) + estimate * (y - y_high)
    return estimate - excess * reciprocal


def _divide_by_constant(x: jax.Array, divisor: float) -> jax.Array:
    scale = jnp.clip(binade(x), SMALLEST_SCALE, 2.0**126)
    quotient = divide(x * _inverse_power(scale), jnp.full_like(x, divisor))
    return quotient * scale


def round_to(x: jax.Array, element: Element, noise: jax.Array | None = None) -> jax.Array:
    """Rounds float32 `x` to values of `element`, saturating. NaN stays NaN.

    Ties go to even. With `noise`, uniform in [0, 1), rounding is stochastic and unbiased.
    """
    x = jnp.clip(x, element.min, element.max)
    exponent = jnp.maximum(_bits(x) & _EXPONENT_MASK, _constant_bits(2.0**element.min_exponent))
    step = _float(exponent - (element.mantissa_bits << 23))
    position = x * _inverse_power(step)
    nearest = lax.round(position, lax.RoundingMethod.TO_NEAREST_EVEN)
    if noise is None:
        return nearest * step
    rest = position - nearest  # The result is ceil(position - noise), with nothing rounded.
    at_most = jnp.where(rest > noise - 1, nearest, nearest - 1)
    return jnp.where(rest > noise, nearest + 1, at_most) * step


def scale_codes(scales: jax.Array) -> jax.Array:
    """The biased exponents of e8m0 `scales`, as int32."""
    return lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.int32)


def to_e8m0(scales: jax.Array) -> jax.Array:
    """Powers of two, or NaN, as e8m0."""
    if scales.dtype == E8M0:
        return scales
    return lax.bitcast_convert_type((magnitude_bits(scales) >> 23).astype(jnp.uint8), E8M0)


def scale_from_code(code: jax.Array) -> jax.Array:
    """The float32 value of an e8m0 code from 1 up."""
    return jnp.where(code == _NAN_CODE, jnp.nan, power_of_two(code))


def multiplier(scales: jax.Array, tensor_scale: jax.Array | None = None) -> jax.Array:
    """Each block's whole scale in float32. The e8m0 scale 2^-127 gives zero."""
    if scales.dtype == E8M0:
        return scale_from_code(scale_codes(scales))
    scales = scales.astype(jnp.float32)
    return scales if tensor_scale is None else scales * tensor_scale


def choose_scale_code(amax: jax.Array, quantizer: Quantizer) -> jax.Array:
    """The e8m0 code, as int32, for blocks whose largest magnitude is `amax`."""
    element, bits = element_of(quantizer.format), _bits(amax)
    carry = {  # Added to amax's mantissa, this reaches the exponent when the scale must double.
        "up": ~_constant_bits(element.max) & _MANTISSA_MASK,
        "even": 1 << (22 - element.mantissa_bits),
        "floor": 0,
    }["up" if quantizer.searches else quantizer.scale_rule]
    code = jnp.clip(((bits + carry) >> 23) - element.max_exponent, 1, _NAN_CODE - 1)
    # The constant must come second, or Mosaic treats the result as unsigned.
    return jnp.where(bits & _EXPONENT_MASK != _EXPONENT_MASK, code, _NAN_CODE)


def choose_tensor_scale(amax: jax.Array, format: Format) -> jax.Array:
    """The float32 scale that brings a tensor's block scales into e4m3's range."""
    largest = ELEMENTS["e4m3"].max * element_of(format).max
    return jnp.maximum(_divide_by_constant(amax, largest), SMALLEST_SCALE)


def choose_scale(
    amax: jax.Array, quantizer: Quantizer, tensor_scale: jax.Array | None = None
) -> jax.Array:
    """The stored scale for blocks whose largest magnitude is `amax`; NaN if that is not finite."""
    format = quantizer.format
    if format.scale == "e8m0":
        code = choose_scale_code(amax, quantizer)
        return lax.bitcast_convert_type(code.astype(jnp.uint8), E8M0)
    if tensor_scale is None:
        return jnp.maximum(_divide_by_constant(amax, element_of(format).max), SMALLEST_SCALE)
    return choose_relative_scale(amax, quantizer, tensor_scale).astype(E4M3)


def choose_relative_scale(
    amax: jax.Array, quantizer: Quantizer, tensor_scale: jax.Array
) -> jax.Array:
    """The e4m3 scale of blocks under a `tensor_scale`, in float32."""
    scale = _divide_by_constant(amax, element_of(quantizer.format).max)
    # Zero noise rounds up, so that no element clips and biases stochastic rounding.
    noise = jnp.zeros_like(scale) if quantizer.stochastic else None
    return round_to(divide(scale, tensor_scale), ELEMENTS["e4m3"], noise)


def choose_grid(
    above: jax.Array, below: jax.Array, quantizer: Quantizer
) -> tuple[jax.Array, jax.Array]:
    """The scale and the zero point of blocks whose values reach so far above and below zero."""
    # A whole zero point shifts the grid. With a step to spare, stochastic rounding never clips.
    steps = element_of(quantizer.format).max - quantizer.stochastic
    up, down, both = (_divide_by_constant(x, steps) for x in (above, below, above + below))
    scale = jnp.maximum(jnp.where(jnp.isinf(above + below), up + down, both), SMALLEST_SCALE)
    zero = (jnp.ceil if quantizer.stochastic else jnp.rint)(divide(below, scale))
    return scale, jnp.nan_to_num(zero).astype(jnp.uint8)


def round_around(
    x: jax.Array, element: Element, zero_point: jax.Array | None, noise: jax.Array | None = None
) -> jax.Array:
    """`round_to`, for an element that may have a zero point. The result counts from that."""
    rounded = round_to(x, element, noise)
    if zero_point is None:
        return rounded
    zero = zero_point.astype(jnp.float32)
    return jnp.clip(rounded, -zero, element.max - zero)


def normalize(x: jax.Array, scale: jax.Array, format: Format) -> jax.Array:
    """x / scale, where float32 `scale` is the whole multiplier of a block in `format`."""
    if format.scale != "e8m0":
        return divide(x, jnp.where(scale == 0, 2.0**126, scale))
    if element_of(format).is_float:
        return x * _inverse_power(scale)
    return x * _inverse_power(scale * 0.5) * 0.5  # int8 scales reach 2^127.
