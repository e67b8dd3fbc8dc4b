"""Decodes packed elements, exactly, into the words of two bf16 that `fragments.mma` takes.

Before Blackwell there is no cast from fp8 or fp4 to bf16. So a code's bits are moved to the bottom
of bf16's exponent, where subnormals line up too, and one multiplication corrects the bias.
An integer becomes the fraction of a power of two, which is then subtracted.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._mosaic import registers
from mxfp._mosaic.registers import halves, in_turn, instruction, regroup
from mxfp._numerics.formats import ELEMENTS, Element

_BOTH = 0x00010001
# sm80 has no multiplication of bf16. Where there is one, ptxas takes this sum with -0 for it.
_MULTIPLY = "{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}"


def _from_halves(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint32)


def pack(x: jax.Array) -> jax.Array:
    """Rounds float32 registers [..., 2] to one word each."""
    low, high = (regroup(lambda x, i=i: x[..., i], x) for i in range(2))
    return instruction(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", lambda *xs: _from_halves(jnp.stack(xs, -1)), low, high
    )


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """For the interpreter. XLA would flush a subnormal `a`."""
    bits, x, y = lax.bitcast_convert_type(a, jnp.uint16), halves(a), halves(b)
    fraction = jnp.copysign((bits & 0x7F).astype(jnp.float32) / 128, x)
    small = fraction * lax.optimization_barrier(y * 2.0**-126)
    return _from_halves(jnp.where(bits & 0x7F80 == 0, small, x * y))


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return instruction(_MULTIPLY, _product, a, b)


def add(a: jax.Array, b: jax.Array) -> jax.Array:
    template = "{.reg .b32 one; mov.b32 one, 0x3F803F80; fma.rn.bf16x2 $0, $1, one, $2;}"
    return instruction(template, lambda a, b: _from_halves(halves(a) + halves(b)), a, b)


def _nan_where_infinite(marks: jax.Array, words: jax.Array) -> jax.Array:
    def meaning(marks: jax.Array, words: jax.Array) -> jax.Array:
        return _from_halves(jnp.where(jnp.isinf(halves(marks)), jnp.nan, halves(words)))

    template = "{.reg .b32 zero; mov.b32 zero, 0; fma.rn.bf16x2 $0, $1, zero, $2;}"
    return instruction(template, meaning, marks, words)


def restore_nan(words: jax.Array, element: Element) -> jax.Array:
    """Makes NaN of the decoded fp8 that lie above its largest finite value."""
    # Times this, 448 or 57344 is just below bf16's largest, and the next code is above it.
    factor = (254 - element.max_exponent) << 7 | 0x10
    factors = registers.full(words.shape[:-1], factor * _BOTH, jnp.uint32)
    return _nan_where_infinite(multiply(words, factors), words)


def larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """In each half, the larger magnitude or NaN, with any sign. This alone needs sm86."""

    def meaning(a: jax.Array, b: jax.Array) -> jax.Array:
        low, high = (jnp.maximum(a & mask, b & mask) for mask in (0x7FFF, 0x7FFF0000))
        return low | high

    return instruction("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", meaning, a, b)


def times_power(words: jax.Array, exponent: int, where: jax.Array | None = None) -> jax.Array:
    """With `where`, only in the few warps where that is not 0."""
    power = registers.full(words.shape[:-1], _BOTH * ((127 + exponent) << 7), jnp.uint32)
    if where is None:
        return multiply(words, power)
    return registers.seldom(where, _MULTIPLY, _product, words, power)


def pick_bytes(selector: int | jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Each hex digit picks a byte of the two words; with 8 added, that byte's sign, repeated."""

    def meaning(low: jax.Array, high: jax.Array, selector: jax.Array) -> jax.Array:
        def byte(digit: jax.Array) -> jax.Array:
            value = jnp.where(digit & 4 == 0, low, high) >> (digit & 3) * 8 & 0xFF
            return jnp.where(digit & 8 == 0, value, (value >> 7) * 0xFF)

        return functools.reduce(jnp.add, (byte(selector >> 4 * i) << 8 * i for i in range(4)))

    if isinstance(selector, int):
        selector = registers.full((), selector, jnp.uint32)
    selectors = registers.spread(selector.astype(jnp.uint32), low)
    return instruction("prmt.b32 $0, $1, $2, $3;", meaning, low, high, selectors)


def join(selector: int | jax.Array, words: jax.Array) -> jax.Array:
    """`pick_bytes` of registers [..., 2]."""
    return pick_bytes(selector, *(regroup(lambda x, i=i: x[..., i], words) for i in range(2)))


def interleave(words: jax.Array) -> jax.Array:
    """Registers [..., 2, n] of two rows as [..., 2n], each with 16 bits from either row."""
    first, second = (regroup(lambda x, i=i: x[..., i, :], words) for i in range(2))
    return in_turn(*(pick_bytes(selector, first, second) for selector in (0x5410, 0x7632)))


def bias_of(element: Element) -> int:
    """The power of two by which `decode` must multiply."""
    return 126 + element.min_exponent


def _place_e2m1(codes: jax.Array, shift: int) -> jax.Array:
    """Each half's only code is `shift` bits up. Two copies place its magnitude and its sign."""
    return (codes * (0x1040 >> shift)) & np.uint32(0x81C0 * _BOTH)


def _fraction(words: jax.Array, mask: int, power: int) -> jax.Array:
    """In each half, the bits of `mask` joined to those of a `power` of two."""
    constants = mask * _BOTH, power * _BOTH
    template = "lop3.b32 $0, $1, {:#x}, {:#x}, 0xEA;".format(*constants)
    return instruction(template, lambda x: x & constants[0] | np.uint32(constants[1]), words)


def _decode_int8(words: jax.Array) -> jax.Array:
    """Of each half's low byte, in 64ths: 2 and its low bits, less 2, or 4 if it is negative."""
    return add(_fraction(words, 0x7F, 0x4000), _fraction(words, 0x80, 0xC000))


def decode_int4(words: jax.Array) -> jax.Array:
    """Registers [..., n] as [..., 4n], each with a byte's two codes, plus 128."""
    high = words >> 4
    return _fraction(
        in_turn(*(pick_bytes(0x400 + 0x101 * i, words, high) for i in range(4))), 0xF, 0x4300
    )


def offsets_of(zero_points: jax.Array) -> jax.Array:
    """What to `add` to `decode_int4`, for words that each hold one zero point."""
    return zero_points * _BOTH + np.uint32(0xC300 * _BOTH)


def decode(
    words: jax.Array, element: Element | None, rebias: bool = True, by_bytes: bool = False
) -> jax.Array:
    """Registers [..., n] of 8-bit or e2m1 codes as [..., n * f], where 16 bits hold f codes.

    Each result has one code from either half of its word, or `by_bytes`, the two e2m1 codes of a
    byte, which costs more. With no `element`, they are bf16. fp8's NaN and infinity are read as
    numbers: the scale carries them. Without `rebias`, a float's bias is left to the caller.
    """
    if element is None:
        return words
    if not element.is_float:
        return _decode_int8(in_turn(words, words >> 8))
    if element.bits == 8:
        shift = 7 - element.mantissa_bits
        extended = (pick_bytes(selector, words, words) for selector in (0xA280, 0xB391))
        fields = [(x << shift) & np.uint32((0x8000 | 0x7F << shift) * _BOTH) for x in extended]
    elif by_bytes:
        low, high = (x & (0x0F0F * _BOTH) for x in (words, words >> 4))
        fields = [_place_e2m1(pick_bytes(0x8480 + 0x101 * i, low, high), 0) for i in range(4)]
    else:
        fields = [
            _place_e2m1(x & (0xF * _BOTH << shift), shift)
            for x in (words, words >> 8)
            for shift in (0, 4)
        ]
    return times_power(in_turn(*fields), bias_of(element)) if rebias else in_turn(*fields)


def widen_bytes(words: jax.Array) -> jax.Array:
    """Registers [..., n] as [..., 2n], with a byte in each half."""
    zeros = registers.full(words.shape[:-1], 0, jnp.uint32)
    return in_turn(*(pick_bytes(selector, words, zeros) for selector in (0x4140, 0x4342)))


def repeat_halves(words: jax.Array) -> jax.Array:
    """Registers [..., n] as [..., 2n], each with one half twice. A multiplication does it free."""

    def repeat(half: int) -> jax.Array:
        moves = f"mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{half}, h{half}}};"
        template = f"{{.reg .b16 h0, h1; {moves}}}"
        return instruction(template, lambda x: (x >> 16 * half & 0xFFFF) * _BOTH, words)

    return in_turn(repeat(0), repeat(1))


def decode_scales(codes: jax.Array, scale_type: str) -> jax.Array:
    """Words with an e8m0 or e4m3 scale byte in each half. e8m0's NaN becomes infinite."""
    if scale_type == "e8m0":
        return codes << 7
    marks = (codes << 8) + 0x80 * _BOTH  # Only NaN's code makes an infinity.
    return _nan_where_infinite(marks, times_power(codes << 4, bias_of(ELEMENTS["e4m3"])))


def decode_biased_scales(codes: jax.Array, bias: int) -> tuple[jax.Array, jax.Array]:
    """e8m0 `decode_scales` of registers [n], times 2^bias if the warp's scales leave room.

    They do from 2^-126 to 2, as nearly all weights' scales are. The second result is then 0.
    """
    outside = registers.reduce(jnp.bitwise_or, codes - _BOTH) & (0x80 * _BOTH)
    outside = registers.across_warp("max", outside.astype(jnp.int32))
    addend = (outside == 0).astype(jnp.uint32) * ((bias << 7) * _BOTH)
    return codes * 128 + registers.spread(addend, codes), outside


def over_runs(x: jax.Array, words: jax.Array) -> jax.Array:
    """Repeats registers [..., blocks] over equal runs of the registers [..., n] of `words`."""
    return regroup(lambda x: np.repeat(x, words.shape[-2] // x.shape[-1], -1), x)


def scaled(words: jax.Array, scales: jax.Array) -> jax.Array:
    """Multiplies registers [..., n] by the scales [..., blocks] of equal runs of them."""
    return multiply(words, over_runs(scales, words))
