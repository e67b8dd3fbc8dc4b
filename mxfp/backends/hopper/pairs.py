"""Decodes packed elements, exactly, into the words of two bf16 that `threads.mma` takes.

Hopper has no cast from fp8 or fp4 to bf16. So a code's bits are moved to the bottom of bf16's
exponent, where subnormals line up too, and one multiplication corrects the bias.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._formats import ELEMENTS, Element
from mxfp.backends.hopper import threads
from mxfp.backends.hopper.threads import halves, instruction, regroup

_BOTH = 0x00010001
_NAN = 0x7FFF


def _from_halves(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint32)


def pack(x: jax.Array) -> jax.Array:
    """Rounds float32 registers [..., 2] to one word each."""
    low, high = (regroup(lambda x, i=i: x[..., i], x) for i in range(2))
    return instruction(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", lambda *xs: _from_halves(jnp.stack(xs, -1)), low, high
    )


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    def meaning(a: jax.Array, b: jax.Array) -> jax.Array:  # XLA flushes a subnormal `a`.
        bits, x, y = lax.bitcast_convert_type(a, jnp.uint16), halves(a), halves(b)
        fraction = jnp.copysign((bits & 0x7F).astype(jnp.float32) / 128, x)
        small = fraction * lax.optimization_barrier(y * 2.0**-126)
        return _from_halves(jnp.where(bits & 0x7F80 == 0, small, x * y))

    return instruction("mul.rn.bf16x2 $0, $1, $2;", meaning, a, b)


def times_power(words: jax.Array, exponent: int) -> jax.Array:
    return multiply(
        words, threads.full(words.shape[:-1], _BOTH * ((127 + exponent) << 7), jnp.uint32)
    )


def _pick_bytes(selector: int, low: jax.Array, high: jax.Array) -> jax.Array:
    """Each hex digit picks a byte of the two words; with 8 added, that byte's sign, repeated."""

    def meaning(low: jax.Array, high: jax.Array) -> jax.Array:
        pool = jnp.stack([low, high], -1).view(jnp.int8)
        digits = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
        picked = jnp.stack([pool[..., d % 8] >> (7 if d > 7 else 0) for d in digits], -1)
        return lax.bitcast_convert_type(picked, jnp.uint32)

    return instruction(f"prmt.b32 $0, $1, $2, {selector};", meaning, low, high)


def interleave(words: jax.Array) -> jax.Array:
    """Registers [..., 2, n] of two rows as [..., 2n], each with 16 bits from either row."""
    first, second = (regroup(lambda x, i=i: x[..., i, :], words) for i in range(2))
    low, high = (_pick_bytes(selector, first, second) for selector in (0x5410, 0x7632))
    return regroup(lambda *xs: np.stack(xs, -1).reshape(*xs[0].shape[:-1], -1), low, high)


def bias_of(element: Element) -> int:
    """The power of two by which `decode` must multiply."""
    return 126 + element.min_exponent


def decode(words: jax.Array, element: Element | None, rebias: bool = True) -> jax.Array:
    """Registers [..., n] of e4m3 or e2m1 codes as [..., n * f], where 16 bits hold f codes.

    Each result has one code from either half of its word. With no `element`, they are bf16.
    e4m3's NaN is read as 480: its scale carries the NaN. Without `rebias`, that multiplication
    is left to the caller.
    """
    if element is None:
        return words
    if element.bits == 8:
        extended = (_pick_bytes(selector, words, words) for selector in (0xA280, 0xB391))
        fields = [(x << 4) & np.uint32(0x87F0 * _BOTH) for x in extended]
    else:  # One multiplication makes two copies, which place the magnitude and the sign.
        fields = [
            ((x & (0xF * _BOTH << shift)) * (0x1040 >> shift)) & np.uint32(0x81C0 * _BOTH)
            for x in (words, words >> 8)
            for shift in (0, 4)
        ]
    ordered = regroup(lambda *xs: np.stack(xs, -1).reshape(*xs[0].shape[:-1], -1), *fields)
    return times_power(ordered, bias_of(element)) if rebias else ordered


def decode_scales(low: jax.Array, high: jax.Array, scale_type: str) -> jax.Array:
    """Two e8m0 or e4m3 scale bytes as one word. e8m0's NaN becomes infinite."""
    codes = low | (high << 16)
    if scale_type == "e8m0":
        return codes << 7
    is_nan = (((codes & 0x7F * _BOTH) + _BOTH) >> 7) & _BOTH
    return times_power(codes << 4, bias_of(ELEMENTS["e4m3"])) | (is_nan * _NAN)


def scaled(words: jax.Array, scales: jax.Array) -> jax.Array:
    """Multiplies registers [..., n] by the scales [..., blocks] of equal runs of them."""
    run = words.shape[-2] // scales.shape[-2]
    return multiply(words, threads.regroup(lambda s: np.repeat(s, run, -1), scales))
