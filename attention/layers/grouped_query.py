"""`GroupedQueryAttention`."""

import dataclasses
import functools
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mxfp._arrays import round_up
from mxfp._dot.dot import quantized_dot
from mxfp._dot.recipes import Recipe, RecipeLike, as_recipe
from mxfp._jaxpr.tags import tag
from mxfp._models import marks
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.qtensor import QTensor
from mxfp.attention._attention import dot_product_attention
from mxfp.attention._inputs import as_count
from mxfp.attention._tokens import as_token_format
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.pages import KVPages
from mxfp.attention.cache.storage import TILE
from mxfp.attention.layers.base import Attention, NewTokens

LECUN_NORMAL, ZEROS = nnx.initializers.lecun_normal(), nnx.initializers.zeros_init()
_SPARE_TOKENS = 64  # A ring holds these beyond its window, for short steps and for `truncate`.


@dataclasses.dataclass(frozen=True)
class _Dot:
    """`quantized_dot` with a recipe, which a wrapper's rule replaces.

    Unlike a partial, it compares equal, so traces are shared.
    """

    recipe: Recipe

    def __call__(self, lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> jax.Array:
        if not marks.in_wrapper.value or isinstance(rhs, QTensor):
            return quantized_dot(lhs, rhs, *args, recipe=self.recipe, **kwargs)
        return tag(jax.lax.dot_general(lhs, rhs, *args, **kwargs), marks.Default(self.recipe))


def projections(recipe: RecipeLike, **options: Any) -> Any:
    """A maker of `nnx.LinearGeneral`s that multiply by `recipe`."""
    dot = None if recipe is None else _Dot(as_recipe(recipe))
    return functools.partial(nnx.LinearGeneral, dot_general=dot, **options)


class GroupedQueryAttention(Attention):
    """Causal self-attention with RoPE, quantized projections and a quantized cache.

    The arguments up to `decode`, and the parameters, are named as in `nnx.MultiHeadAttention`.

    Args:
      normalize_qk: True for a LayerNorm on each head of q and k, or "rms" for an RMSNorm.
      rope: a `Rope`, or a layer from `mxfp.rope`.
      recipe: for the projections; None leaves them plain. A wrapper's rule replaces it.
      format, query_format, hadamard, center, scale, softcap, backend: as in
        `dot_product_attention`.
      window: as in `cached_attention`. The cache is then a ring, unless its capacity is no more.
      use_sinks: learn a sink for each head.

    >>> from flax import nnx
    >>> from mxfp.attention import GroupedQueryAttention
    >>> layer = GroupedQueryAttention(4, 128, num_kv_heads=2, rngs=nnx.Rngs(0))
    >>> layer.init_cache((1, 256, 128))
    >>> layer(jnp.ones((1, 5, 128)), decode=True).shape
    (1, 5, 128)
    """

    query_format: Format | EllipsisType | None = ...  # A pickle that lacks it reads this default.

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = ZEROS,
        use_bias: bool = True,
        normalize_qk: bool | str = False,
        decode: bool = False,
        rope: Any = None,
        recipe: RecipeLike = "mxfp8",
        format: FormatLike | None = "fp8",
        query_format: FormatLike | EllipsisType | None = ...,
        hadamard: bool = False,
        center: bool = True,
        is_causal: bool = True,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        use_sinks: bool = False,
        backend: str = "auto",
        rngs: nnx.Rngs,
    ):
        super().__init__(rope, format, center, decode, is_causal, backend)
        self.num_heads = as_count("num_heads", num_heads)
        self.num_kv_heads = (
            num_heads if num_kv_heads is None else as_count("num_kv_heads", num_kv_heads)
        )
        self.head_dim, rest = divmod(qkv_features or in_features, num_heads)
        if rest or num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads={num_heads} must divide the {qkv_features or in_features} features, "
                f"and num_kv_heads={self.num_kv_heads} must divide it. Change one of them."
            )
        norms = {
            False: None,
            True: functools.partial(nnx.LayerNorm, use_bias=False),
            "rms": nnx.RMSNorm,
        }
        if normalize_qk not in norms:
            raise ValueError(
                f"normalize_qk={normalize_qk!r} is no norm. Pass False, True or 'rms'."
            )
        self.hadamard, self.softcap = hadamard, softcap
        self.query_format = ... if query_format is ... else as_token_format(query_format)
        self.scale = self._scale(self.head_dim) if scale is None else scale
        self.window = None if window is None else as_count("window", window)
        shared: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear = projections(
            recipe,
            use_bias=use_bias,
            kernel_init=kernel_init,
            bias_init=bias_init,
            precision=precision,
            **shared,
        )
        self.query, self.key, self.value = (
            linear(in_features, (heads, self.head_dim))
            for heads in (num_heads, self.num_kv_heads, self.num_kv_heads)
        )
        norm: Any = norms[normalize_qk]
        self.query_ln, self.key_ln = (norm and norm(self.head_dim, **shared) for _ in range(2))
        self.out = linear(
            (num_heads, self.head_dim),
            out_features or in_features,
            axis=(-2, -1),
            kernel_init=out_kernel_init or kernel_init,
        )
        self.sinks = nnx.Param(jnp.zeros(num_heads, param_dtype)) if use_sinks else None

    def _create_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        window = self._ring_window(capacity)
        capacity = capacity if window is None else round_up(window + _SPARE_TOKENS, TILE)
        sizes = batch, capacity, self.num_kv_heads, self.head_dim
        return KVCache.create(
            *sizes, self.format, dtype, hadamard=self.hadamard, center=self.center, window=window
        )

    def _create_pages(self, count: int, page_size: int, dtype: DTypeLike) -> KVPages:
        return KVPages.create(
            count, page_size, self.num_kv_heads, self.head_dim, self.format, dtype
        )

    def _ring_window(self, capacity: int) -> int | None:
        return self.window if self.window and self.window < capacity else None

    def _project(self, x: jax.Array, positions: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k = self.query(x), self.key(x)
        if self.query_ln is not None:
            q, k = self.query_ln(q), self.key_ln(k)
        return self._rotate(q, positions), self._rotate(k, positions), self.value(x)

    def _options(self) -> dict[str, Any]:
        sinks = None if self.sinks is None else self.sinks[...]
        softmax = {"scale": self.scale, "softcap": self.softcap, "sinks": sinks}
        return softmax | {"query_format": self.query_format}

    def _forward(self, x: jax.Array, positions: Any, **options: Any) -> jax.Array:
        options |= {"format": self.format, "hadamard": self.hadamard, "center": self.center}
        options |= self._options()
        window = None if self.window is None else self.window - 1
        q, k, v = self._project(x, positions)
        return self.out(dot_product_attention(q, k, v, local_window_size=window, **options))

    def _step(self, x: jax.Array, positions: Any, rows: NewTokens, **options: Any) -> jax.Array:
        options |= {"window": self.window, **self._options()}
        return self.out(self._decode(*self._project(x, positions), rows, **options))
