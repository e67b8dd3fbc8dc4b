"""`BlockSparseAttention`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mxfp._arrays import ceil_div, iota
from mxfp._numerics.formats import FormatLike
from mxfp.attention._inputs import as_count
from mxfp.attention._tokens import as_token_format
from mxfp.attention.cache.kv_cache import KVCache, newest_tokens
from mxfp.attention.layers.base import NewTokens
from mxfp.attention.layers.grouped_query import GroupedQueryAttention, projections
from mxfp.attention.sparse.scores import block_scores
from mxfp.attention.sparse.selection import select_blocks


class BlockSparseAttention(GroupedQueryAttention):
    """MiniMax-M3's attention: each token and key head reads only its `k` best blocks.

    The index has a query for each key head, and one key for each token, in a cache of its own.
    Both are projected without bias, normalized and rotated. No gradient reaches them. The other
    arguments are `GroupedQueryAttention`'s, but by default without biases and with RMSNorms.

    Args:
      k, init_blocks, local_blocks: as in `select_blocks`.
      index_head_dim: by default, the width of a head.
      index_format: of the index's keys; None leaves them as floats.

    >>> from flax import nnx
    >>> from mxfp.attention import BlockSparseAttention
    >>> layer = BlockSparseAttention(2, 64, num_kv_heads=1, k=2, block_size=4, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 20, 64))).shape
    (1, 20, 64)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *sizes: int | None,
        k: int = 16,
        block_size: int = 128,
        init_blocks: int = 0,
        local_blocks: int = 1,
        index_head_dim: int | None = None,
        index_format: FormatLike | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ):
        options = {"use_bias": False, "normalize_qk": "rms", "recipe": "mxfp8", **options}
        super().__init__(num_heads, in_features, *sizes, rngs=rngs, **options)
        self.k, self.block_size = as_count("k", k), as_count("block_size", block_size)
        self.init_blocks = as_count("init_blocks", init_blocks, 0)
        self.local_blocks = as_count("local_blocks", local_blocks, 0)
        self.index_head_dim = as_count(
            "index_head_dim", self.head_dim if index_head_dim is None else index_head_dim
        )
        self.index_format, like = as_token_format(index_format), self.key
        shared: dict[str, Any] = {
            "dtype": like.dtype,
            "param_dtype": like.param_dtype,
            "rngs": rngs,
        }
        linear = projections(options["recipe"], use_bias=False, precision=like.precision, **shared)
        self.index_query, self.index_key = (
            linear(in_features, (heads, self.index_head_dim)) for heads in (self.num_kv_heads, 1)
        )
        self.index_query_ln, self.index_key_ln = (
            nnx.RMSNorm(self.index_head_dim, **shared) for _ in range(2)
        )
        self.index_cache: Any = nnx.data(None)

    def _ring_window(self, capacity: int) -> None:
        """The ids of blocks count from a row's first token, so its cache is never a ring."""

    def _create_pages(self, count: int, page_size: int, dtype: DTypeLike) -> NoReturn:
        raise ValueError("The index scores a KVCache, so this layer has no pages. Call init_cache.")

    def _create_index(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        sizes = batch, capacity, 1, self.index_head_dim
        return KVCache.create(*sizes, self.index_format, dtype, values_in_keys=True)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> None:
        super().init_cache(input_shape, dtype)
        self.index_cache = nnx.Cache(self._create_index(input_shape[0], input_shape[1], dtype))

    def _choose(
        self, x: jax.Array, positions: Any, lengths: Any, index: KVCache | None
    ) -> tuple[dict[str, Any], KVCache]:
        """The arguments that make attention sparse, and the index with the keys of `x`."""
        x = jax.lax.stop_gradient(x)
        q = self._rotate(self.index_query_ln(self.index_query(x)), positions)
        k = self._rotate(self.index_key_ln(self.index_key(x)), positions)
        index = index or self._create_index(len(k), k.shape[1], k.dtype)
        index = index.append(jax.lax.stop_gradient(k), lengths=lengths)
        seen = newest_tokens(index, x.shape[1]).bounds(iota(x.shape[1]), index.capacity)[1]
        visible = ceil_div(seen[..., None], self.block_size)
        scores = block_scores(q, index, block_size=self.block_size)
        blocks = select_blocks(scores, self.k, visible, self.init_blocks, self.local_blocks)
        return {"blocks": blocks, "block_size": self.block_size}, index

    def _forward(self, x: jax.Array, positions: Any, **options: Any) -> jax.Array:
        is_masked = options["mask"] is not None or options["segment_ids"] is not None
        if is_masked or not options["is_causal"]:
            raise ValueError(
                "The index chooses causally, without a mask or segment_ids. Use lengths= to pad."
            )
        sparse, _ = self._choose(x, positions, options["query_seq_lengths"], None)
        return super()._forward(x, positions, **options, **sparse)

    def _step(self, x: jax.Array, positions: Any, rows: NewTokens, **options: Any) -> jax.Array:
        sparse, index = self._choose(x, positions, rows, self.index_cache.get_value())
        out = super()._step(x, positions, rows, **options, **sparse)
        self.index_cache.set_value(index)
        return out
