"""`GroupedQueryAttention`, and what the attention layers share."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from mxfp._arrays import iota, round_up
from mxfp._dot.dot import quantized_dot
from mxfp._dot.recipes import Recipe, RecipeLike, as_recipe
from mxfp._jaxpr.tags import tag
from mxfp._models import marks
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.qtensor import QTensor
from mxfp.attention._attention import cached_attention, dot_product_attention
from mxfp.attention._inputs import as_count, as_integers, concrete
from mxfp.attention._solve import ATTENTION
from mxfp.attention._tokens import as_token_format
from mxfp.attention.cache import rows as _rows
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.storage import TILE
from mxfp.rope import CosSin, Rope

LECUN_NORMAL, ZEROS = nnx.initializers.lecun_normal(), nnx.initializers.zeros_init()
_SPARE_TOKENS = 64  # A ring holds these beyond its window, for short steps and for `truncate`.
_FIX_THE_LENGTH = "Fix its length, as in dataclasses.replace(rope, length=capacity)."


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


def _rows_of(positions: jax.Array) -> jax.Array:
    """[B, T]. Of multimodal positions, the largest of the three."""
    return positions.max(axis=0) if positions.ndim == 3 else jnp.atleast_2d(positions)


def _lengths(positions: jax.Array, is_real: jax.Array | None) -> jax.Array:
    """For each row, one more than its largest real position."""
    rows = _rows_of(positions)
    return (rows if is_real is None else jnp.where(is_real, rows, 0)).max(axis=1, initial=0) + 1


class Attention(nnx.Module):
    """Self-attention that runs on whole sequences or, with `decode`, through a cache."""

    center = False  # A pickle that lacks it holds a cache without one.

    def __init__(
        self,
        rope: Any,
        format: FormatLike | None,
        center: bool,
        decode: bool,
        is_causal: bool,
        backend: str,
    ):
        ATTENTION.check(backend)
        rope = getattr(rope, "rope", rope)
        if not isinstance(rope, Rope | None):
            raise TypeError(f"rope={rope!r} is not a Rope. Pass one from mxfp.rope, or None.")
        self.rope, self.format, self.backend = rope, as_token_format(format), backend
        self.center, self.decode, self.is_causal = center, decode, is_causal
        self.cache: Any = nnx.data(None)

    def _create_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        raise NotImplementedError

    def _forward(self, x: jax.Array, positions: Any, **options: Any) -> jax.Array:
        raise NotImplementedError

    def _step(self, x: jax.Array, positions: Any, lengths: ArrayLike | None) -> jax.Array:
        raise NotImplementedError

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> None:
        """Makes an empty cache for inputs of [batch, capacity, features].

        `dtype` is what it stores if the layer's `format` is None.
        """
        self.cache = nnx.Cache(self._create_cache(input_shape[0], input_shape[1], dtype))
        if self.rope and not self.rope.same_frequencies(1, input_shape[1]):
            warnings.warn(
                f"{self.rope.scaling} changes its frequencies within {input_shape[1]} tokens. A "
                f"row that decodes past that point fails, or is NaN under jit. {_FIX_THE_LENGTH}",
                stacklevel=2,
            )

    def set_view(self, decode: bool | None = None, **others: Any) -> dict[str, Any]:
        """Lets `nnx.view` switch `decode`."""
        self.decode = self.decode if decode is None else decode
        return others

    def __call__(
        self,
        inputs_q: jax.Array,
        *,
        positions: ArrayLike | CosSin | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        is_causal: bool | None = None,
        decode: bool | None = None,
    ) -> jax.Array:
        """Attends over `inputs_q` [B, T, features].

        Args:
          positions: for RoPE. By default they count from 0, or from the cache's lengths.
          lengths: [B], how many of the T tokens are real. The rest are padding, on the right.
          mask, segment_ids: as in `dot_product_attention`; not while decoding.
          is_causal, decode: in place of the layer's own. Decoding appends to the cache.
        """
        x, is_causal = jnp.asarray(inputs_q), self.is_causal if is_causal is None else is_causal
        if x.ndim != 3:
            raise ValueError(f"The input is {x.shape}, not [batch, length, features]. Reshape it.")
        is_real = None
        if lengths is not None:
            is_real = iota(x.shape[1])[None] < as_integers("lengths", lengths, x.shape[:1])[:, None]
            x = jnp.where(is_real[..., None], x, 0)  # Padding must not set a projection's scale.
        if not (self.decode if decode is None else decode):
            return self._forward(
                x,
                self._tables(iota(x.shape[1]) if positions is None else positions, is_real),
                mask=None if mask is None else jnp.asarray(mask).astype(bool),
                segment_ids=segment_ids,
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                is_causal=is_causal,
                backend=self.backend,
            )
        if self.cache is None:
            raise ValueError(
                "Decoding needs a cache. Call init_cache((batch, capacity, features))."
            )
        if mask is not None or segment_ids is not None or not is_causal:
            raise ValueError(
                "Decoding is causal, and takes no mask or segment_ids. Mark padding with lengths=."
            )
        if positions is None:
            positions = self.cache.get_value().lengths[:, None] + iota(x.shape[1])[None]
        if not isinstance(positions, CosSin):
            self._check_frequencies(jnp.asarray(positions), is_real)
        return self._step(x, self._tables(positions, is_real), lengths)

    def _tables(self, positions: Any, is_real: jax.Array | None) -> Any:
        """RoPE's tables. Padding does not count toward the length that its scheme may go by."""
        if self.rope is None or isinstance(positions, CosSin):
            return positions
        positions = jnp.asarray(positions)
        if is_real is None or self.rope.same_frequencies(1, 2**31):
            return self.rope.cos_sin(positions)
        return self.rope.cos_sin(positions, length=_lengths(positions, is_real))

    def _check_frequencies(self, positions: jax.Array, is_real: jax.Array | None) -> None:
        """Cached keys are not rotated again, so RoPE's frequencies must stay as they were."""
        if self.rope is None or self.rope.same_frequencies(1, 2**31):
            return
        cache, rows = self.cache.get_value(), _rows_of(positions)
        old, new = rows[:, 0], _lengths(rows, is_real)
        is_stale = (cache.lengths > 0) & (new > old) & ~self.rope.same_frequencies(old, new)
        if (stale := concrete(is_stale)) is not None and stale.any():
            raise ValueError(
                f"Row {stale.argmax()} has grown to where {self.rope.scaling} changes its "
                f"frequencies, so its cached keys no longer fit. {_FIX_THE_LENGTH}"
            )
        self.cache.set_value(dataclasses.replace(cache, overflowed=cache.overflowed | is_stale))

    def _append(self, k: jax.Array, v: jax.Array | None, lengths: ArrayLike | None) -> KVCache:
        """Returns a cache with all that the new tokens see, which a ring may be too short for."""
        old = self.cache.get_value()
        self.cache.set_value(cache := old.append(k, v, lengths))
        if old.window and (needed := old.window + k.shape[1] - 1) > old.capacity:
            return _rows.widened(old, capacity=needed).append(k, v, lengths)
        return cache

    def _rotate(self, x: jax.Array, positions: Any) -> jax.Array:
        return x if self.rope is None else self.rope(x, positions)

    def _scale(self, head_dim: int) -> float:
        return head_dim**-0.5 * (self.rope.softmax_factor if self.rope else 1)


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

    def _step(
        self, x: jax.Array, positions: Any, lengths: ArrayLike | None, **options: Any
    ) -> jax.Array:
        q, k, v = self._project(x, positions)
        options |= {"window": self.window, "backend": self.backend, **self._options()}
        return self.out(cached_attention(q, self._append(k, v, lengths), **options))
