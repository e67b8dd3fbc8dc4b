"""A master weight, split into the 16-bit parameter that the model reads and a remainder.

An int8 remainder counts 256ths of a bf16's last place, away from zero. A float32 one is the plain
difference.
"""

import jax
import jax.numpy as jnp
from jax import lax


def join(param: jax.Array, remainder: jax.Array | None) -> jax.Array:
    if remainder is None:
        return param
    wide = param.astype(jnp.float32)
    if remainder.dtype != jnp.int8:
        return wide + remainder
    bits = lax.bitcast_convert_type(wide, jnp.int32) + (remainder.astype(jnp.int32) << 8)
    # A caller may have zeroed the parameter since, and the bits below those of zero are a NaN's.
    return jnp.where(wide == 0, wide, lax.bitcast_convert_type(bits, jnp.float32))


def move(
    param: jax.Array, remainder: jax.Array, step: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds `step` to the master, and gives the parameter's own step and the new remainder.

    The low 8 bits of `noise` round an int8 remainder, so that the smallest steps add up too.
    """
    master, wide = join(param, remainder) + step, param.astype(jnp.float32)
    if remainder.dtype != jnp.int8:
        # XLA may drop a cast to 16 bits and back, but not this.
        info = jnp.finfo(param.dtype)
        nearest = lax.reduce_precision(master, info.nexp, info.nmant)
        return nearest - wide, master - nearest
    bits = lax.bitcast_convert_type(master, jnp.uint32) + (noise & 0xFF)
    nearest = lax.bitcast_convert_type((bits + 0x8000) >> 16 << 16, jnp.float32)
    remainder = lax.bitcast_convert_type((bits >> 8).astype(jnp.uint8), jnp.int8)
    return jnp.where(jnp.isnan(master), master, nearest - wide), remainder
