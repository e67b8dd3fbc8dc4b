"""The rotation itself, in real arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np

LAYOUTS = ("half", "interleaved", "interleaved_to_half")


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, layout: str) -> jax.Array:
    """Rotates all of `x` [B, T, N, H] by tables [B or 1, T, H / 2], in the tables' dtype."""
    *leading, dim = x.shape
    if layout == "half":
        pairs = x.reshape(*leading, 2, dim // 2)
    else:
        pairs = x.reshape(*leading, dim // 2, 2)
        pairs = pairs.mT if layout == "interleaved_to_half" else pairs
    pair_axis, other_axis = (4, 3) if layout == "interleaved" else (3, 4)
    pairs = pairs.astype(cos.dtype)
    cos, sin = (jnp.expand_dims(table, (2, pair_axis)) for table in (cos, sin))
    signs = np.expand_dims(np.array([-1, 1], cos.dtype), (0, 1, 2, other_axis))
    return (pairs * cos + jnp.flip(pairs, pair_axis) * (sin * signs)).reshape(x.shape)
