"""Conversions between element values, their one-byte carriers and packed storage."""

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import pad_to_multiple
from mxfp._numerics.formats import ELEMENTS, Element


def to_carrier(
    elements: jax.Array, element: Element, zero_points: jax.Array | None = None
) -> jax.Array:
    """The carriers of float32 values that `element` holds exactly."""
    if zero_points is not None:
        elements += zero_points.astype(jnp.float32)
    return (elements * (1 / element.unit)).astype(element.carrier)


def from_carrier(carriers: jax.Array, element: Element) -> jax.Array:
    return carriers.astype(jnp.float32) * element.unit


def _masks(element: Element, lanes: int) -> tuple[int, int]:
    """Masks of a code's magnitude and sign, repeated in `lanes` bytes."""
    ones = int.from_bytes(b"\x01" * lanes, "little")
    sign = 1 << (element.bits - 1)
    return ones * (sign - 1), ones * sign


def narrow(carrier_bits: jax.Array, element: Element) -> jax.Array:
    """Turns each e4m3 byte of unsigned integers into a code of `element`."""
    magnitude, sign = _masks(element, carrier_bits.dtype.itemsize)
    magnitudes = (carrier_bits >> (3 - element.mantissa_bits)) & magnitude
    return magnitudes | ((carrier_bits >> (8 - element.bits)) & sign)


def widen(codes: jax.Array, element: Element) -> jax.Array:
    """Inverts `narrow`, ignoring the bits above each code."""
    magnitude, sign = _masks(element, codes.dtype.itemsize)
    magnitudes = (codes & magnitude) << (3 - element.mantissa_bits)
    return magnitudes | ((codes & sign) << (8 - element.bits))


def close_gaps(words: jax.Array, element: Element) -> jax.Array:
    """Packs the four codes of each uint32, one to a byte, into its low bytes."""
    gap = 8 - element.bits
    pairs = (words & 0x00FF00FF) | ((words & 0x7F007F00) >> gap)
    return (pairs & 0xFFFF) | ((pairs >> 16) << (16 - 2 * gap))


def open_gaps(words: jax.Array, element: Element) -> jax.Array:
    """Inverts `close_gaps`, whatever the high bytes hold."""
    pair, code = 2 ** (2 * element.bits) - 1, 0x00010001 * (2**element.bits - 1)
    pairs = (words & pair) | ((words << (16 - 2 * element.bits)) & (pair << 16))
    return (pairs & code) | ((pairs << (8 - element.bits)) & (code << 8))


def _regroup(fields: jax.Array, width: int, new_width: int, count: int, axis: int) -> jax.Array:
    """Reads each `count` little-endian bit fields along `axis` as fields of `new_width` bits."""
    before, after = fields.shape[:axis], fields.shape[axis + 1 :]
    groups, new_count = fields.shape[axis] // count, count * width // new_width
    fields = fields.reshape(*before, groups, count, *after).astype(jnp.uint32)
    words = sum(lax.index_in_dim(fields, i, axis + 1) << (i * width) for i in range(count))
    shape = (*before, groups, new_count, *after)
    shifts = lax.broadcasted_iota(jnp.uint32, shape, axis + 1) * new_width
    regrouped = ((words >> shifts) & (2**new_width - 1)).astype(jnp.uint8)
    return regrouped.reshape(*before, groups * new_count, *after)


def pack(carriers: jax.Array, element: Element, axis: int) -> jax.Array:
    """Packs carriers along `axis`, earliest in the lowest bits, with zeros to fill a group."""
    if element.bits == 8:
        return carriers
    axis %= carriers.ndim
    codes = lax.bitcast_convert_type(carriers, jnp.uint8)
    codes = narrow(codes, element) if element.is_float else codes
    codes = pad_to_multiple(codes, {axis: element.group})
    return _regroup(codes, element.bits, 8, element.group, axis)


def unpack(values: jax.Array, element: Element, axis: int, length: int) -> jax.Array:
    """The first `length` carriers along `axis` of packed `values`."""
    if element.bits == 8:
        return values
    axis %= values.ndim
    codes = _regroup(values, 8, element.bits, element.group * element.bits // 8, axis)
    codes = lax.slice_in_dim(codes, 0, length, axis=axis)
    codes = widen(codes, element) if element.is_float else codes
    return lax.bitcast_convert_type(codes, element.carrier)


def _through_float16(codes: jax.Array, element: Element) -> jax.Array:
    """Decodes the low bits of uint16 `codes`. A CPU widens float16 fast, but not fp8."""
    magnitude, sign = _masks(element, 1)
    bits = (codes & magnitude) << (10 - element.mantissa_bits)
    bits |= (codes & sign) << (16 - element.bits)
    values = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
    values *= 2.0 ** (element.min_exponent + 14)
    is_e4m3 = element == ELEMENTS["e4m3"]
    return jnp.where(codes & magnitude == magnitude, jnp.nan, values) if is_e4m3 else values


def decode_runs(runs: jax.Array, axis: int, element: Element, is_packed: bool) -> list[jax.Array]:
    """The float32 elements that the uint8 `runs` hold along `axis`: an array for each position."""
    bytes_ = jnp.unstack(runs, axis=axis)
    if not (is_packed or element.is_fp8):
        return [from_carrier(byte.view(element.carrier), element) for byte in bytes_]

    def code(bit: int) -> jax.Array:
        low, high = (bytes_[i // 8].astype(jnp.uint16) for i in (bit, bit + element.bits - 1))
        return (low | high << 8 if bit % 8 + element.bits > 8 else low) >> bit % 8

    codes = map(code, range(0, 8 * len(bytes_), element.bits))
    if not element.is_float:
        return [from_carrier(code & (2**element.bits - 1), element) for code in codes]
    return [_through_float16(code, element) for code in codes]
