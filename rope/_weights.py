"""Moves a checkpoint from one channel pairing to the other."""

from typing import TypeVar

import jax
import numpy as np

from mxfp._names import check_name
from mxfp.rope._rope import Rope, rotary_channels
from mxfp.rope._rotation import LAYOUTS

Array = TypeVar("Array", jax.Array, np.ndarray)


def convert_weights(
    weights: Array, rope: Rope, to: str, *, head_dim: int | None = None, axis: int = -1
) -> Array:
    """Reorders weights that were trained with `rope`, for the same RoPE in layout `to`.

    Convert the q and k projections, with their biases and the gains of any norm before the
    rotation. Attention scores then stay as they were.

    Args:
      weights: an array whose `axis` holds the channels of one head, or of several in a row.
      rope: the RoPE that they were trained with.
      to: the new layout.
      head_dim: the width of a head; needed if only a part of it rotates.
      axis: the output channels: -1 for a Flax kernel, 0 for a PyTorch weight.

    >>> from mxfp.rope import Rope, convert_weights
    >>> convert_weights(jnp.arange(8), Rope(4, layout="interleaved"), to="half")
    Array([0, 2, 1, 3, 4, 6, 5, 7], dtype=int32)
    """
    check_name("layout", to, LAYOUTS)
    if not isinstance(weights, jax.Array | np.ndarray):
        raise TypeError(
            f"weights is a {type(weights).__name__}, but must be a JAX or NumPy array. "
            "Convert weights one at a time, and before quantizing them."
        )
    if head_dim is None and rope.partial:
        raise ValueError(f"{rope} rotates a part of each head. Pass the whole width as head_dim=.")
    head_dim = rope.dim if head_dim is None else head_dim
    rotary, size = rotary_channels(rope, head_dim), np.size(weights, axis)
    if size % head_dim:
        raise ValueError(
            f"Axis {axis} of weights {weights.shape} does not hold whole heads of {head_dim} "
            "channels. Pass the axis of the output channels, and the right head_dim."
        )
    order = np.arange(size).reshape(-1, head_dim)
    if (rope.layout == "half") != (to == "half"):
        rows = rope.dim // 2 if to == "half" else 2
        order[:, rotary] = order[:, rotary].reshape(len(order), rows, -1).mT.reshape(-1, rope.dim)
    return weights.take(order.ravel(), axis=axis)
