"""Loads and rounds a few tokens in registers, which spares the launches that XLA would need.

A vector is one head of one token. Up to eight neighbouring lanes share it, and take its pieces of
eight channels in turn, so a thread holds float32 [pieces, 8].
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._mosaic import accesses, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._numerics import noise, packing, rounding
from mxfp._numerics.formats import ELEMENTS, Element, Format, Quantizer, block_length

PIECE = 8
_INFINITY_BITS, _LARGEST_E4M3_BITS = 0x7F800000, 0x43E00000


def lanes_of(dim: int) -> int:
    return math.gcd(dim // PIECE, 8)


def first_channels(dim: int) -> jax.Array:
    """Where each of the thread's pieces starts."""
    lanes = lanes_of(dim)
    own = (registers.index() & (lanes - 1)) * PIECE
    return stack([own + start for start in range(0, dim, lanes * PIECE)])


def widen_halves(words: jax.Array, dtype: np.dtype) -> jax.Array:
    """Registers [..., n] of two 16-bit floats, as float32 [..., 2n]."""

    def half(i: int) -> jax.Array:
        kind = "bf16" if dtype == jnp.bfloat16 else "f16"
        return registers.instruction(
            f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.{kind} $0, h{i};}}",
            lambda x: lax.bitcast_convert_type(x, dtype)[..., i].astype(jnp.float32),
            words,
            dtype=jnp.float32,
        )

    return registers.in_turn(half(0), half(1))


def load(ref: Ref, vector: jax.Array) -> jax.Array:
    """The thread's pieces of that row of the floats `ref` [vectors, dim]."""
    size, starts = ref.dtype.itemsize, first_channels(ref.shape[1])
    dtype = jnp.float32 if size == 4 else jnp.uint32
    words = accesses.load(ref, starts * size, PIECE * size, dtype, rows=spread(vector, starts))
    return words if size == 4 else widen_halves(words, ref.dtype)


def rotate(x: jax.Array, dim: int, width: int) -> jax.Array:
    """`hadamard_transform` by butterflies, for a `width` that the lanes span."""
    starts = first_channels(dim)
    channels = regroup(np.transpose, stack([(starts + i) & (width - 1) for i in range(PIECE)]))
    flips = noise.hadamard_flips(width)

    def signed(x: jax.Array, is_negative: jax.Array) -> jax.Array:
        return jnp.where(is_negative & 1 == 0, x, -x)

    x = signed(x, registers.full(x.shape[:-1], flips, jnp.uint32) >> channels.astype(jnp.uint32))
    for bit in range(width.bit_length() - 1):
        if 1 << bit < PIECE:
            other = regroup(lambda x, bit=bit: x[:, np.arange(PIECE) ^ 1 << bit], x)
        else:
            other = registers.exchange(x, (1 << bit) // PIECE)
        x = other + signed(x, channels >> bit)
    return x * width**-0.5


class Scaled(NamedTuple):
    """A vector under its scales, before its elements are rounded."""

    values: jax.Array
    block_scales: Any  # Float32, one for each piece; or None.
    row_scale: Any  # Float32, or None.


def scale(x: jax.Array, format: Format, dim: int) -> Scaled:
    def amax(bits: jax.Array, lanes: int) -> jax.Array:
        bits = registers.across_lanes(jnp.maximum, bits, lanes)
        return rounding.from_magnitude_bits(bits, x.dtype)

    def of_pieces(magnitudes: jax.Array) -> jax.Array:
        return registers.reduce(jnp.maximum, magnitudes)

    def whole(bits: jax.Array) -> jax.Array:
        return amax(registers.reduce(jnp.maximum, bits), lanes_of(dim))

    quantizer, block = Quantizer(format), block_length(format)
    magnitudes = rounding.magnitude_bits(x)
    bits = of_pieces(magnitudes)
    if block is None:
        row_scale = rounding.choose_scale(whole(bits), quantizer)
        return Scaled(rounding.normalize(x, spread(row_scale, x), format), None, row_scale)
    largest = amax(bits, block // PIECE)
    if format.scale == "e8m0":
        scales = rounding.scale_from_code(rounding.choose_scale_code(largest, quantizer))
        return Scaled(rounding.normalize(x, spread(scales, x), format), scales, None)
    # NaN or infinity must spoil only its own block.
    finite = jnp.where(magnitudes < _INFINITY_BITS, magnitudes, 0)
    outer = rounding.choose_tensor_scale(whole(of_pieces(finite)), format)
    each = spread(outer, bits)
    scales = rounding.choose_relative_scale(largest, quantizer, each)
    return Scaled(rounding.normalize(x, spread(scales * each, x), format), scales, outer)


def _e4m3_codes(x: jax.Array) -> jax.Array:
    """Rounds float32, saturating. Before sm89 there is no such cast.

    Beside a power of two whose last bit is worth one step of e4m3, a sum rounds to whole steps.
    """
    e4m3, bits = ELEMENTS["e4m3"], rounding.magnitude_bits(x)
    size, lowest = jnp.minimum(bits, _LARGEST_E4M3_BITS), 127 + e4m3.min_exponent
    exponent = jnp.maximum(size >> 23, lowest)
    power = rounding.power_of_two(exponent + (23 - e4m3.mantissa_bits))
    steps = rounding.magnitude_bits(rounding.from_magnitude_bits(size, x.dtype) + power) & 0xFF
    codes = steps + ((exponent - lowest) << e4m3.mantissa_bits)
    signed = codes | lax.bitcast_convert_type(x, jnp.int32) >> 24 & 0x80
    return jnp.where(bits <= _INFINITY_BITS, signed, 0x7F).astype(jnp.uint32)


def encode_e4m3(x: jax.Array, has_cast: bool) -> jax.Array:
    """Rounds float32 registers [..., 4n] to n words of e4m3."""

    def without_cast(*xs: jax.Array) -> jax.Array:
        a, b, c, d = map(_e4m3_codes, xs)
        return a | b << 8 | c << 16 | d << 24

    quarters = [regroup(lambda x, i=i: x[..., i::4], x) for i in range(4)]
    if not has_cast:
        return without_cast(*quarters)
    cast = "cvt.rn.satfinite.e4m3x2.f32"
    template = f"{{.reg .b16 a, b; {cast} a, $2, $1; {cast} b, $4, $3; mov.b32 $0, {{a, b}};}}"
    return registers.instruction(template, without_cast, *quarters)


def encode_scales(scales: jax.Array, format: Format) -> jax.Array:
    """The byte that stores each of `Scaled.block_scales`."""
    if format.scale == "e4m3":
        return _e4m3_codes(scales)
    return (rounding.magnitude_bits(scales) >> 23).astype(jnp.uint32)


def encode(values: jax.Array, element: Element, has_cast: bool) -> jax.Array:
    """The words that store each piece in e4m3 or e2m1."""
    if element.bits == 8:
        return encode_e4m3(values, has_cast)
    carriers = encode_e4m3(rounding.round_to(values, element) * (1 / element.unit), has_cast)
    codes = packing.close_gaps(packing.narrow(carriers, element), element)
    low, high = (regroup(lambda x, i=i: x[:, i::2], codes) for i in range(2))
    return low | high << 16
