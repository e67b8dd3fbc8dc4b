"""Adam's two moments of one element, in 16 bits.

No scale is shared between elements. So a step is elementwise: XLA makes one kernel of it, and any
sharding suits it. The second moment's root is a float of 9 bits, and is the scale of the first
moment, whose ratio to it is about the size of Adam's step whatever the size of the gradients.
The other 7 bits hold that ratio r as r / (1 + |r|), which is finest near zero and has no bound.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_RATIO_BITS = 7
_RATIO_ZERO = 1 << (_RATIO_BITS - 1)  # The ratio's code is offset by this, and code 0 is NaN.
_LARGEST_RATIO = 2 * _RATIO_ZERO - 1
_DROPPED_BITS = 20  # The root keeps 3 of float32's 23 bits of mantissa, and 6 of exponent.
_SMALLEST_ROOT = np.float32(2.0**-44).view(np.uint32)
_LARGEST_ROOT = _SMALLEST_ROOT + np.uint32(511 << _DROPPED_BITS)
# Added to a number in [-1, 1], this leaves its code in the mantissa, above 8 bits of fraction.
_TO_FIXED_POINT = 2.0 ** (23 - 8) / _RATIO_ZERO + 1

ZERO = np.uint16(_RATIO_ZERO)


def ratio_unit(b1: jax.Array, b2: jax.Array, steps: jax.Array) -> jax.Array:
    """About twice the ratio that gradients of pure noise give, after so many steps."""
    return jnp.sqrt(2 * (1 - b1) / (1 - b2**steps)) * (1 - b1**steps)


def pack(mu: jax.Array, root: jax.Array, unit: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds by the top 24 bits of `noise`. To the nearest, a slow average would never move."""
    bits = jnp.clip(lax.bitcast_convert_type(root, jnp.uint32), _SMALLEST_ROOT, _LARGEST_ROOT)
    root_code = (bits - _SMALLEST_ROOT + (noise >> (32 - _DROPPED_BITS))) >> _DROPPED_BITS

    # Against the rounded root, so that its error does not pass to the first moment.
    squashed = mu / (unit * _root(root_code) + jnp.abs(mu))
    limit = 1 - 1 / _RATIO_ZERO
    fixed = jnp.clip(squashed, -limit, limit) + _TO_FIXED_POINT
    bits = lax.bitcast_convert_type(fixed, jnp.uint32) + (noise >> 8 & 0xFF)
    ratio_code = jnp.where(jnp.isnan(squashed), 0, bits >> 8 & _LARGEST_RATIO)
    return (root_code << _RATIO_BITS | ratio_code).astype(jnp.uint16)


def unpack(packed: jax.Array, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first moment, and the second's root."""
    codes = packed.astype(jnp.uint32)
    root, ratio_code = _root(codes >> _RATIO_BITS), codes & _LARGEST_RATIO
    squashed = jnp.where(ratio_code == 0, jnp.nan, ratio_code.astype(jnp.float32) - _RATIO_ZERO)
    return unit * root * squashed / (_RATIO_ZERO - jnp.abs(squashed)), root


def _root(code: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((code << _DROPPED_BITS) + _SMALLEST_ROOT, jnp.float32)
