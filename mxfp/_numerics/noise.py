"""The randomness of the fp4 recipes: noise for stochastic rounding, and the Hadamard transform.

Noise is a hash of a seed and an element's position. That is cheap enough for a memory-bound
kernel, and the same on every back end and under any sharding.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import pad_to_multiple
from mxfp._numerics.rounding import widen
from mxfp._ops.sharding import meshes

_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_SAMPLES, _LARGEST_UNSAMPLED = 2**10, 2**18


def _mix(x: jax.Array) -> jax.Array:
    """A hash of uint32s, with the constants of Chris Wellons's lowbias32. High bits are best."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def _checksum(x: jax.Array) -> jax.Array:
    """A wrapping sum of bits. It skips wide floats' exponents, so loss scaling changes nothing."""
    if (sharding := meshes.sharding_of(x)).spec.reduced:  # JAX cannot take the bits of such a one.
        x = jax.reshard(x, sharding.update(spec=sharding.spec.update(reduced=frozenset())))
    if x.dtype == jnp.uint32:
        return x.sum(dtype=jnp.uint32)
    if x.dtype.itemsize == 1:
        return lax.bitcast_convert_type(x, jnp.uint8).sum(dtype=jnp.uint32)
    if x.dtype == jnp.bfloat16:  # XLA would store a float32 copy, and share it with other readers.
        bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16
    else:
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    bits &= np.uint32(0x807FFFFF)
    return (bits ^ (bits >> 16)).sum(dtype=jnp.uint32)


def sample(x: jax.Array) -> jax.Array:
    """To seed by: values from all over a large array, which would take a pass to read whole."""
    if jax.export.is_symbolic_dim(x.size) or x.size <= _LARGEST_UNSAMPLED:
        return x
    draws = np.random.RandomState(0)
    places = tuple(draws.randint(size, size=_SAMPLES, dtype=np.int32) for size in x.shape)
    mesh = meshes.sharding_of(x).mesh
    everywhere = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    # Devices gather by adding zeros, which would change -0, and e8m0 has none.
    x = x.view(jnp.uint8) if x.dtype.itemsize == 1 else x
    values = x.at[places].get(mode="promise_in_bounds", out_sharding=everywhere)
    return jnp.where(values == 0, 0, values)


def derive_seed(key: jax.Array | None, data: Any = (), salt: int = 0) -> jax.Array:
    """A uint32 that is reproducible, and changes whenever `key`, `data` or `salt` does."""
    seed = jnp.uint32(0) if key is None else jax.random.bits(key, dtype=jnp.uint32)
    for word in (*map(_checksum, jax.tree.leaves(data)), jnp.uint32(salt)):
        seed = _mix(seed + _GOLDEN_RATIO + word)
    return seed


def row_seeds(seed: jax.Array, rows: jax.Array) -> jax.Array:
    """The seed of each row, from its index among all the rows."""
    return _mix(_mix(rows.astype(jnp.uint32)) ^ seed)


def advanced(row_seed: jax.Array, count: jax.Array) -> jax.Array:
    """The seed of what is left of a row after its first `count` elements."""
    return row_seed + count.astype(jnp.uint32) * _GOLDEN_RATIO


def uniform_at(row_seed: jax.Array, position: jax.Array) -> jax.Array:
    """Noise in [0, 1) for the element at uint32 `position` of a row."""
    bits = _mix(advanced(row_seed, position))
    return lax.bitcast_convert_type((bits >> 9) | np.uint32(0x3F800000), jnp.float32) - 1


def uniform(seed: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Noise for an array whose rows run along `axis`."""
    axis %= len(shape)
    rows = (*shape[:axis], 1, *shape[axis + 1 :])
    seeds = row_seeds(seed, jnp.arange(math.prod(rows), dtype=jnp.uint32).reshape(rows))
    return uniform_at(seeds, lax.broadcasted_iota(jnp.uint32, shape, axis))


def random_bits(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A uint32 for each element, at the cost of one hash."""
    position = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(advanced(seed, position))


def hadamard_signs(width: int) -> np.ndarray:
    """Fixed, random-looking signs. NumPy promises that RandomState's stream never changes."""
    return np.random.RandomState(0).choice([-1, 1], size=width)


def hadamard_flips(width: int) -> np.uint32:
    """For kernels: a bit for each sign that is negative, repeated to fill a word."""
    return np.uint32(int(np.resize(hadamard_signs(width) < 0, 32) @ 2 ** np.arange(32)))


def amax_before_and_after_hadamard(x: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """The largest finite magnitude of `x`, and of `hadamard_transform(x.mT, width)`.

    With butterflies and a joint reduction, XLA finds both in one read of `x`.
    """

    def largest(rows: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.maximum, (jnp.where(jnp.isfinite(x), abs(x), 0) for x in rows))

    plain = jnp.unstack(widen(x).reshape(-1, width, x.shape[-1]), axis=1)
    rows = [row * int(sign) for row, sign in zip(plain, hadamard_signs(width), strict=True)]
    for bit in (1 << i for i in range(width.bit_length() - 1)):
        rows = [rows[i ^ bit] + (-row if i & bit else row) for i, row in enumerate(rows)]
    peaks, zeros = (largest(plain), largest(rows) * width**-0.5), (np.float32(0),) * 2
    return lax.reduce(peaks, zeros, functools.partial(jax.tree.map, lax.max), (0, 1))


def hadamard_transform(x: jax.Array, width: int, inverse: bool = False) -> jax.Array:
    """Rotates each `width` values along the last axis, which is padded to a multiple of that."""
    index = np.arange(width)
    matrix = hadamard_signs(width)[:, None] * (-1.0) ** np.bitwise_count(index[:, None] & index)
    matrix = matrix.T if inverse else matrix
    groups = pad_to_multiple(x, {-1: width}).reshape(*x.shape[:-1], -1, width)
    dtype = x.dtype if x.dtype == jnp.bfloat16 else np.dtype(np.float32)  # Each product is exact.
    operands = groups.astype(dtype), matrix.astype(dtype)
    rotated = jnp.dot(*operands, precision="highest", preferred_element_type=jnp.float32)
    return lax.collapse(rotated * width**-0.5, -2)
