"""The randomness of the fp4 recipes: keys for stochastic rounding, and the Hadamard transform."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import pad_to_multiple


def _checksum(x: jax.Array) -> jax.Array:
    """A sum of bit patterns. It wraps around, so sharding and summation order do not change it."""
    if x.dtype.itemsize > 4:
        x = x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, np.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))
    return bits.astype(jnp.uint32).sum(dtype=jnp.uint32)


def derive_key(key: jax.Array | None, salt: int, data: Any) -> jax.Array:
    """A key for one operand. Without `key`, it is reproducible yet changes whenever `data` does."""
    if key is None:
        checksums = map(_checksum, jax.tree.leaves(data))
        key = functools.reduce(jax.random.fold_in, checksums, jax.random.key(0))
    return jax.random.fold_in(key, salt)


def hadamard_matrix(width: int) -> np.ndarray:
    """An orthonormal Hadamard matrix whose rows have fixed, random-looking signs."""
    index = np.arange(width)
    entries = (-1.0) ** np.bitwise_count(index[:, None] & index)
    # NumPy promises that RandomState's stream never changes.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], size=(width, 1))
    return (signs * entries / np.sqrt(width)).astype(np.float32)


def hadamard_transform(x: jax.Array, width: int) -> jax.Array:
    """Rotates each `width` values along the last axis, which is padded to a multiple of that."""
    groups = pad_to_multiple(x, {-1: width}).reshape(*x.shape[:-1], -1, width).astype(jnp.float32)
    return lax.collapse(jnp.dot(groups, hadamard_matrix(width), precision="highest"), -2)
