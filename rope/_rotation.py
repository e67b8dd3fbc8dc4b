"""The rotation itself, in real arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np

LAYOUTS = ("half", "interleaved", "interleaved_to_half")


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, layout: str) -> list[jax.Array]:
    """Rotates all of `x` [B, T, N, H] by tables [B or 1, T, H / 2], in the tables' dtype.

    The result is in pieces to concatenate, which XLA writes from one pass over `x`.
    """
    x, cos, sin = x.astype(cos.dtype), cos[:, :, None], sin[:, :, None]
    pairs = x.reshape(*x.shape[:3], x.shape[3] // 2, 2)
    if layout == "interleaved":
        signed = sin[..., None] * np.array([-1, 1], sin.dtype).reshape(1, 1, 1, 1, 2)
        return [(pairs * cos[..., None] + jnp.flip(pairs, 4) * signed).reshape(x.shape)]
    u, v = jnp.split(x, 2, axis=3) if layout == "half" else (pairs[..., 0], pairs[..., 1])
    return [u * cos - v * sin, u * sin + v * cos]
