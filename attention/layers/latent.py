"""`LatentAttention`: DeepSeek's multi-head latent attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from mxfp._dot.recipes import RecipeLike
from mxfp._jaxpr.tags import tag
from mxfp._models.marks import REORDERED
from mxfp._numerics.formats import FormatLike
from mxfp.attention._attention import (
    as_visibility,
    dot_product_attention,
    less_centers,
)
from mxfp.attention._tokens import rounded
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.pages import KVPages
from mxfp.attention.layers.base import Attention, NewTokens
from mxfp.attention.layers.grouped_query import LECUN_NORMAL, projections
from mxfp.rope import Rope, Yarn


class LatentAttention(Attention):
    """Causal self-attention whose keys and values come from one small latent for each token.

    The cache holds only that latent and one rotary key, in `format`. The whole forward pass
    rounds them alike, and expands them to every head. Decoding instead moves `kv_up` onto the
    queries and the result. So that the two agree, no recipe or rule quantizes the matmuls of
    `kv_up`, and the queries are not quantized. A format can still pack its weight.

    The sizes are named as in DeepSeek's configs, and default to DeepSeek-V3's. Other
    arguments, and calls, are as in `GroupedQueryAttention`.

    Args:
      q_lora_rank: None projects the queries in one step.
      rope: rotates `qk_rope_head_dim` channels, and gives the softmax its factor. By default,
        DeepSeek-V3's YaRN on neighbouring pairs.

    >>> from flax import nnx
    >>> from mxfp.attention import LatentAttention
    >>> layer = LatentAttention(2, 64, q_lora_rank=32, kv_lora_rank=64, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 64))).shape
    (1, 5, 64)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        out_features: int | None = None,
        *,
        q_lora_rank: int | None = 1536,
        kv_lora_rank: int = 512,
        qk_nope_head_dim: int = 128,
        qk_rope_head_dim: int = 64,
        v_head_dim: int = 128,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        decode: bool = False,
        rope: Any = None,
        recipe: RecipeLike = "mxfp8",
        format: FormatLike | None = "fp8",
        center: bool = True,
        backend: str = "auto",
        rngs: nnx.Rngs,
    ):
        yarn = Yarn(40, 4096, mscale=1, mscale_all_dim=1)
        rope = Rope(qk_rope_head_dim, layout="interleaved", scaling=yarn) if rope is None else rope
        super().__init__(rope, format, center, decode, True, backend)
        assert self.rope is not None
        if self.rope.dim != qk_rope_head_dim:
            raise ValueError(
                f"rope rotates {self.rope.dim} channels, but qk_rope_head_dim={qk_rope_head_dim}. "
                "Make them equal."
            )
        self.rope = dataclasses.replace(self.rope, partial="last")
        self.kv_lora_rank, self.qk_nope_head_dim = kv_lora_rank, qk_nope_head_dim
        self.qk_rope_head_dim = qk_rope_head_dim
        self.scale = self._scale(qk_nope_head_dim + qk_rope_head_dim)
        shared: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        options = {"use_bias": False, "kernel_init": kernel_init, "precision": precision, **shared}
        linear, plain = projections(recipe, **options), projections(None, **options)
        self.query_down = linear(in_features, q_lora_rank) if q_lora_rank else None
        self.query_ln = nnx.RMSNorm(q_lora_rank, **shared) if q_lora_rank else None
        head = (num_heads, qk_nope_head_dim + qk_rope_head_dim)
        self.query = linear(q_lora_rank or in_features, head)
        self.kv_down = linear(in_features, kv_lora_rank + qk_rope_head_dim)
        self.kv_ln = nnx.RMSNorm(kv_lora_rank, **shared)
        self.kv_up = plain(kv_lora_rank, (num_heads, qk_nope_head_dim + v_head_dim))
        self.out = linear((num_heads, v_head_dim), out_features or in_features, axis=(-2, -1))

    def _create_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        sizes = batch, capacity, 1, self.kv_lora_rank + self.qk_rope_head_dim
        return KVCache.create(
            *sizes,
            self.format,
            dtype,
            value_dim=self.kv_lora_rank,
            values_in_keys=True,
            center=self.center,
        )

    def _create_pages(self, count: int, page_size: int, dtype: DTypeLike) -> KVPages:
        sizes, rank = (count, page_size, 1), self.kv_lora_rank
        dim = rank + self.qk_rope_head_dim
        return KVPages.create(*sizes, dim, self.format, dtype, value_dim=rank, values_in_keys=True)

    def _project(self, x: jax.Array, positions: Any) -> tuple[jax.Array, jax.Array]:
        """The queries, and the latent followed by the rotary key, as one head."""
        narrow = self.query_ln(self.query_down(x)) if self.query_ln and self.query_down else x
        latent, rotary = jnp.split(self.kv_down(x)[:, :, None], [self.kv_lora_rank], axis=3)
        token = jnp.concatenate([self.kv_ln(latent), rotary], axis=3)
        return self._rotate(self.query(narrow), positions), self._rotate(token, positions)

    def _centered(self, token: jax.Array, heads: int, backend: str, **masks: Any) -> jax.Array:
        """As the cache has it: the latent gives the values too, so only the rotary key changes."""
        latent, rotary = jnp.split(token, [self.kv_lora_rank], axis=3)
        visibility = as_visibility((len(token), heads, token.shape[1], token.shape[1]), **masks)
        return jnp.concatenate([latent, less_centers(rotary, visibility)], axis=3)

    def _forward(self, x: jax.Array, positions: Any, **options: Any) -> jax.Array:
        q, token = self._project(x, positions)
        if self.center and self.format:
            token = self._centered(token, q.shape[2], **options)
        latent, rotary = jnp.split(rounded(token, self.format), [self.kv_lora_rank], axis=3)
        expanded = tag(self.kv_up(latent[:, :, 0]), REORDERED)
        plain, v = jnp.split(expanded, [self.qk_nope_head_dim], axis=3)
        k = jnp.concatenate(
            [plain, jnp.broadcast_to(rotary, (*q.shape[:3], rotary.shape[3]))], axis=3
        )
        return self.out(dot_product_attention(q, k, v, scale=self.scale, format=None, **options))

    def _step(self, x: jax.Array, positions: Any, rows: NewTokens) -> jax.Array:
        q, token = self._project(x, positions)
        plain, rotary = jnp.split(q, [self.qk_nope_head_dim], axis=3)
        to_keys, to_values = jnp.split(
            self.kv_up.kernel[...].astype(q.dtype), [self.qk_nope_head_dim], axis=2
        )

        def absorb(subscripts: str, x: jax.Array, weight: jax.Array) -> jax.Array:
            return tag(jnp.einsum(subscripts, x, weight, precision=self.kv_up.precision), REORDERED)

        q = jnp.concatenate([absorb("btnh,rnh->btnr", plain, to_keys), rotary], axis=3)
        latents = self._decode(q, token, None, rows, scale=self.scale, query_format=None)
        return self.out(absorb("btnr,rnh->btnh", latents, to_values))
