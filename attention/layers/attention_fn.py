"""`attention_fn`, for Flax's own attention layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mxfp._arrays import iota
from mxfp.attention._attention import as_window, dot_product_attention


def _while_decoding(
    mask: jax.Array,
    keys: int,
    is_causal: bool = False,
    local_window_size: Any = None,
    **others: Any,
) -> tuple[jax.Array, dict[str, Any]]:
    """Flax passes one query and its whole cache. The query is at the last key that `mask` shows."""
    left, _ = as_window(local_window_size, is_causal)
    if left is None:
        return mask, others
    places = iota(keys).reshape(*[1] * (mask.ndim - 1), keys)
    own = jnp.where(mask, places, 0).max(axis=-1, keepdims=True)
    return mask & (places >= own - left), others


def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    input_positions: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """`dot_product_attention`, as `nnx.MultiHeadAttention` and Linen's call it.

    Set its `options`, such as `format`, with `functools.partial`. NNX always passes its own
    `is_causal`, so give that one to the layer's call. The attention weights are never built, so
    they cannot be dropped out or sown. The layer's `precision` applies only to its projections.
    To raise that of the attention, use `jax.default_matmul_precision("highest")`.

    >>> from flax import nnx
    >>> from mxfp.attention import attention_fn
    >>> layer = nnx.MultiHeadAttention(2, 64, attention_fn=attention_fn, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 64)), decode=False).shape
    (1, 5, 64)
    """
    if (dropout_rate and not deterministic) or module is not None:
        raise ValueError(
            f"dropout_rate={dropout_rate} and sow_weights={module is not None}, but the attention "
            "weights are never built. Turn both off, or use Flax's own attention_fn."
        )
    batch = query.shape[:-3]

    def one_batch_axis(x: Any) -> Any:
        if x is None or x.ndim <= 3:
            return x
        x = x if math.prod(x.shape[:-3]) == 1 else jnp.broadcast_to(x, batch + x.shape[-3:])
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    q, k, v = (x.astype(dtype or x.dtype) for x in (query, key, value))
    mask = None if mask is None else mask.astype(bool)  # Flax's masks may be floats.
    if mask is not None and query.shape[-3] == 1 < key.shape[-3]:
        mask, options = _while_decoding(mask, key.shape[-3], **options)
    out = dot_product_attention(*map(one_batch_axis, (q, k, v, bias, mask)), **options)
    return out.reshape(*query.shape[:-1], value.shape[-1])
