"""Layers with MaxText's arguments. They have no state, so Linen modules can call them too."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from mxfp._numerics.formats import FormatLike
from mxfp.rope._rope import CosSin, Rope
from mxfp.rope._schemes import Linear, Yarn, check_positive


class _Embedding(nnx.Module):
    rope: Rope
    cast_as_fprop_dtype: bool
    fprop_dtype: DTypeLike

    def __call__(
        self,
        inputs: Any,
        position: ArrayLike | CosSin | None = None,
        format: FormatLike | None = None,
    ) -> Any:
        """`self.rope(inputs, position, format)`, with floats rounded once, to `fprop_dtype`."""
        dtype = self.fprop_dtype if self.cast_as_fprop_dtype else None
        return self.rope(inputs, position, format, dtype=dtype)


class RotaryEmbedding(_Embedding):
    """Plain RoPE on [batch, length, heads, embedding_dims].

    Periods run from `min_timescale` to `max_timescale` (theta), times
    `rope_linear_scaling_factor`. `layout` is as in `Rope`, and the rest as in
    `YarnRotaryEmbedding`.

    >>> from mxfp.rope import RotaryEmbedding
    >>> RotaryEmbedding(embedding_dims=8)(jnp.ones((1, 5, 2, 8))).dtype
    dtype(bfloat16)
    """

    def __init__(
        self,
        min_timescale: float = 1,
        max_timescale: float = 10_000,
        mesh: jax.sharding.Mesh | None = None,
        embedding_dims: int = 0,
        cast_as_fprop_dtype: bool = True,
        fprop_dtype: DTypeLike = jnp.bfloat16,
        shard_mode: Any = None,
        rope_linear_scaling_factor: float = 1.0,
        rngs: nnx.Rngs | None = None,
        *,
        layout: str = "half",
    ):
        _check_width(embedding_dims)
        check_positive("min_timescale", min_timescale)
        scaling = Linear(min_timescale * rope_linear_scaling_factor)
        self.rope = Rope(embedding_dims, max_timescale / min_timescale, layout, scaling)
        self.cast_as_fprop_dtype, self.fprop_dtype = cast_as_fprop_dtype, fprop_dtype


class YarnRotaryEmbedding(_Embedding):
    """YaRN on [batch, length, heads, embedding_dims]. The defaults are DeepSeek-V3's.

    Args:
      mesh, shard_mode, rngs: unused. The result is sharded as the input is.
      max_position_embeddings: unused. No table limits the positions.
      cast_as_fprop_dtype: give the result `fprop_dtype`, not the input's dtype.
      interleave: pair neighbouring channels, not halves.
      pairwise: write neighbours too. Otherwise the result is in halves.
      truncate: as in `Yarn`.
      attention_scaling: multiply the result by 1 + 0.1 ln(rope_factor).

    >>> from mxfp.rope import YarnRotaryEmbedding
    >>> YarnRotaryEmbedding(4, pairwise=True)(jnp.ones((1, 2, 1, 4)))[0, 1, 0]
    Array([-0.300781, 1.38281, 0.996094, 1.00781], dtype=bfloat16)
    """

    def __init__(
        self,
        embedding_dims: int,
        mesh: jax.sharding.Mesh | None = None,
        max_position_embeddings: int = 16384,
        original_max_position_embeddings: int = 4096,
        beta_fast: float = 32,
        beta_slow: float = 1,
        rope_theta: float = 10_000.0,
        rope_factor: float = 40,
        cast_as_fprop_dtype: bool = True,
        fprop_dtype: DTypeLike = jnp.bfloat16,
        shard_mode: Any = None,
        interleave: bool = True,
        truncate: bool = True,
        attention_scaling: bool = False,
        pairwise: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        _check_width(embedding_dims)
        if pairwise and not interleave:
            raise ValueError(
                "pairwise=True rotates neighbouring channels, so it needs interleave=True, but "
                "interleave=False. Set interleave=True, or pairwise=False."
            )
        layout = "interleaved" if pairwise else "interleaved_to_half" if interleave else "half"
        amplitude = None if attention_scaling else 1.0
        scaling = Yarn(
            rope_factor, original_max_position_embeddings, beta_fast, beta_slow, truncate, amplitude
        )
        self.rope = Rope(embedding_dims, rope_theta, layout, scaling)
        self.cast_as_fprop_dtype, self.fprop_dtype = cast_as_fprop_dtype, fprop_dtype


def _check_width(embedding_dims: int) -> None:
    if embedding_dims < 2 or embedding_dims % 2:
        raise ValueError(
            f"embedding_dims={embedding_dims} must be positive and even, as channels rotate in "
            "pairs. Pass the width of a head."
        )
