"""What the attention layers share."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from mxfp._arrays import iota
from mxfp._numerics.formats import FormatLike
from mxfp._numerics.inputs import concrete
from mxfp.attention._attention import cached_attention
from mxfp.attention._inputs import as_integers
from mxfp.attention._solve import ATTENTION
from mxfp.attention._tokens import as_token_format
from mxfp.attention.cache import rows as _rows
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.pages import KVPages, valid_pairs
from mxfp.attention.layers.paging import PagedBatch, Places, write_and_attend
from mxfp.rope import CosSin, Rope

# How many each row of a cache gets, or their places in pages.
NewTokens = ArrayLike | Places | None
_FIX_THE_LENGTH = "Fix its length, as in dataclasses.replace(rope, length=capacity)."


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
    hadamard = False
    page_centers: Any = None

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

    def _create_pages(self, count: int, page_size: int, dtype: DTypeLike) -> KVPages:
        raise NotImplementedError

    def _forward(self, x: jax.Array, positions: Any, **options: Any) -> jax.Array:
        raise NotImplementedError

    def _step(self, x: jax.Array, positions: Any, rows: NewTokens) -> jax.Array:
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

    def init_pages(self, count: int, page_size: int = 16, dtype: DTypeLike = jnp.float32) -> None:
        """Makes a pool of `count` empty pages in place of a cache, for calls with `paged`.

        `dtype` is that of the keys' centers, or of the keys if the layer's `format` is None.
        """
        self.cache = nnx.Cache(pages := self._create_pages(count, page_size, dtype))
        if self.center and self.format:
            keys = pages.stored_keys
            self.page_centers = nnx.data(nnx.Cache(jnp.zeros((count, keys.heads, keys.dim), dtype)))

    def copy_pages(self, sources: ArrayLike, targets: ArrayLike) -> None:
        """`KVPages.copy` on the layer's pool, and on the centers that go with its pages."""
        pages = self._stored(KVPages)
        self.cache.set_value(pages.copy(sources, targets))
        if self.page_centers is not None:
            centers, (old, new) = self.page_centers[...], valid_pairs(sources, targets, pages.count)
            self.page_centers.set_value(centers.at[new].set(centers[old], mode="drop"))

    def _stored(self, kind: type) -> Any:
        if self.cache is not None and isinstance(stored := self.cache.get_value(), kind):
            return stored
        if kind is KVPages:
            raise ValueError("This layer has no pages. Call init_pages(count, page_size).")
        raise ValueError(
            "Decoding needs a cache. Call init_cache((batch, capacity, features)), or with pages, "
            "pass paged=."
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
        paged: PagedBatch | None = None,
    ) -> jax.Array:
        """Attends over `inputs_q` [B, T, features].

        Args:
          positions: for RoPE. By default they count from 0, or from the cache's lengths.
          lengths: [B], how many of the T tokens are real. The rest are padding, on the right.
          mask, segment_ids: as in `dot_product_attention`; not while decoding.
          is_causal, decode: in place of the layer's own. Decoding appends to the cache.
          paged: decodes these sequences from the layer's pages. It replaces `lengths`.
        """
        x, is_causal = jnp.asarray(inputs_q), self.is_causal if is_causal is None else is_causal
        if x.ndim != 3:
            raise ValueError(f"The input is {x.shape}, not [batch, length, features]. Reshape it.")
        if paged is not None and (lengths is not None or decode is False):
            raise ValueError("paged decodes, with lengths of its own. Omit lengths and decode.")
        places = None if paged is None else Places.of(paged, x.shape[:2])
        is_real = None if places is None else places.rows >= 0
        if lengths is not None:
            is_real = iota(x.shape[1])[None] < as_integers("lengths", lengths, x.shape[:1])[:, None]
        if is_real is not None:
            x = jnp.where(is_real[..., None], x, 0)  # Padding must not set a projection's scale.
        if places is None and not (self.decode if decode is None else decode):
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
        stored = self._stored(KVCache if places is None else KVPages)
        if mask is not None or segment_ids is not None or not is_causal:
            raise ValueError(
                "Decoding is causal, and takes no mask or segment_ids. Mark padding with lengths=."
            )
        if places is not None:
            longest = places.table.shape[1] * stored.page_size
            if self.rope and not self.rope.same_frequencies(1, longest):
                raise ValueError(
                    f"{self.rope.scaling} changes its frequencies within the {longest} tokens that "
                    f"the page table allows, but pages keep their keys. {_FIX_THE_LENGTH}"
                )
            positions = places.positions if positions is None else positions
            return self._step(x, self._tables(positions, is_real), places)
        if positions is None:
            positions = stored.lengths[:, None] + iota(x.shape[1])[None]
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

    def _decode(
        self, q: jax.Array, k: jax.Array, v: jax.Array | None, rows: NewTokens, **options: Any
    ) -> jax.Array:
        """Stores the new tokens, and attends for them."""
        options |= {"backend": self.backend}
        if not isinstance(rows, Places):
            return cached_attention(q, self._append(k, v, rows), **options)
        centers = None if self.page_centers is None else self.page_centers[...]
        stored = self.cache.get_value(), centers
        out, pages, centers = write_and_attend((q, k, v), *stored, rows, self.hadamard, **options)
        self.cache.set_value(pages)
        if centers is not None:
            self.page_centers.set_value(centers)
        return out

    def _rotate(self, x: jax.Array, positions: Any) -> jax.Array:
        return x if self.rope is None else self.rope(x, positions)

    def _scale(self, head_dim: int) -> float:
        return head_dim**-0.5 * (self.rope.softmax_factor if self.rope else 1)
