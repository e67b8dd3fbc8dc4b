"""Angles for any position, to float32's precision, without float64 on the device.

In float32, position times frequency is off by up to a radian at position 10 million. So a
frequency is held in 2^-32 of a turn, where integer overflow drops the whole turns exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np

_UNIT = 2 * np.pi / 2**32


def outer(positions: jax.Array, row: jax.typing.ArrayLike) -> jax.Array:
    """[B, T] times [pairs], as [B, T, pairs]."""
    return positions[..., None] * jnp.asarray(row)[None, None]


def angles_at(positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """Each position times each float64 frequency, less whole turns."""
    if jnp.issubdtype(positions.dtype, jnp.floating):
        whole = jnp.floor(positions)
        rest = outer((positions - whole).astype(jnp.float32), frequencies.astype(np.float32))
        return angles_at(whole.astype(jnp.int32), frequencies) + rest
    units = np.rint(frequencies / _UNIT)
    wrapped = outer(positions.astype(jnp.int32), units.astype(np.int64).astype(np.int32))
    rest = outer(positions.astype(jnp.float32), (frequencies - units * _UNIT).astype(np.float32))
    return wrapped.astype(jnp.float32) * _UNIT + rest
