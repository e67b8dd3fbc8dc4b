"""`KVCache`."""

import dataclasses
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mxfp._arrays import iota, round_up
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.inputs import concrete
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._pytrees import static
from mxfp.attention._inputs import (
    as_count,
    as_heads,
    as_integers,
    check_range,
    check_rotatable,
)
from mxfp.attention._sharding import sharded_like
from mxfp.attention._tokens import Tokens, rotate
from mxfp.attention.backends.protocol import PageTable, Visibility
from mxfp.attention.cache import rows as _rows
from mxfp.attention.cache import storage as _storage
from mxfp.attention.cache.storage import TILE


@dataclasses.dataclass(frozen=True, repr=False)
class KVCache:
    """Keys and values of fixed capacity, quantized for each token and head. It is a pytree.

    Donate it to a jitted step, and `append` works in place. Every leaf starts with the batch.

    A quantized cache keeps each row's first key in float32, and stores every key less that center.
    A row that is truncated to 0 takes a new one, and a ring keeps its own. A row that starts with
    QTensors has a center of zero, and QTensors that follow floats are rounded again. A cache that
    was saved without a center stays so, and `insert` moves its rows into a centered one. In
    `nvfp4`, each token and head has a tensor scale of its own.

    Attributes:
      lengths: [B], how many tokens each row has been given.
      overflowed: [B], whether a traced change could not be made. Such a row attends to NaN.
      newest: [B, 2], the last `append`'s T, and how many of those were real.
      oldest: in a ring, [B], the position of the first token that each row still holds.

    >>> from mxfp.attention import KVCache
    >>> k = jnp.ones((2, 3, 4, 64))
    >>> KVCache.create(2, 1024, 4, 64).append(k, k, lengths=jnp.array([3, 1])).lengths
    Array([3, 1], dtype=int32)
    """

    stored_keys: Tokens
    stored_values: Tokens | None
    lengths: jax.Array
    overflowed: jax.Array
    newest: jax.Array
    capacity: int = static()
    value_dim: int = static()
    hadamard: bool = static()
    oldest: jax.Array | None = None
    window: int | None = static(default=None)
    is_centered: bool = static(default=False)
    stored_center: jax.Array | None = None  # [B, Hkv, 1, D], before any rotation.

    saved_as: ClassVar[str] = "kv_cache"

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        format: FormatLike | None = "fp8",
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int | None = None,
        values_in_keys: bool = False,
        hadamard: bool = False,
        center: bool = True,
        window: int | None = None,
        sharding: jax.NamedSharding | jax.P | None = None,
    ) -> "KVCache":
        """An empty cache.

        Args:
          format: such as "fp8", "mxfp8", "mxfp4" or "nvfp4"; None stores `dtype`.
          value_dim: the width of a value; by default `head_dim`.
          values_in_keys: a value is the first `value_dim` channels of its key, as in latent
            attention, and is not stored again.
          hadamard: as in `dot_product_attention`. The stored keys are then the rotated ones.
          center: as in `dot_product_attention`. Channels that are values too are not centered.
          window: makes it a ring, which keeps the newest `capacity` tokens and never fills.
            Attention of T tokens at once needs a capacity of `window + T - 1`.
          sharding: of keys of [batch, capacity, kv_heads, head_dim], over rows and heads.
        """
        value_dim = head_dim if value_dim is None else value_dim
        sizes = {"batch": batch, "capacity": capacity, "kv_heads": kv_heads}
        for name, size in (sizes | {"head_dim": head_dim, "value_dim": value_dim}).items():
            as_count(name, size)
        if values_in_keys and (hadamard or value_dim > head_dim):
            raise ValueError(
                f"values_in_keys reads values from unrotated keys, but value_dim={value_dim}, "
                f"head_dim={head_dim} and hadamard={hadamard}. Store the values apart."
            )
        if window is not None and as_count("window", window) > capacity:
            raise ValueError(
                f"window={window} is more than the capacity of {capacity} tokens. Make the "
                "capacity at least the window, and more to attend for several tokens at once."
            )

        def make() -> KVCache:
            shape = batch, kv_heads, round_up(capacity, TILE)
            keys = _storage.empty((*shape, head_dim), format, dtype)
            values = None if values_in_keys else _storage.empty((*shape, value_dim), format, dtype)
            lengths, newest = jnp.zeros(batch, jnp.int32), jnp.zeros((batch, 2), jnp.int32)
            overflowed = jnp.zeros(batch, bool)
            oldest = None if window is None else jnp.zeros(batch, jnp.int32)
            is_centered = bool(center and format and not (values_in_keys and value_dim == head_dim))
            zeros = jnp.zeros((*shape[:2], 1, head_dim), jnp.float32) if is_centered else None
            state = lengths, overflowed, newest
            cache = cls(keys, values, *state, capacity, value_dim, hadamard, oldest, window)
            return dataclasses.replace(cache, is_centered=is_centered, stored_center=zeros)

        return _storage.placed(make, sharding, axes=(0, 2))

    @property
    def format(self) -> Format | None:
        """Of the keys and values, or None if they are floats."""
        return self.stored_keys.format

    @property
    def keys(self) -> jax.Array | QTensor:
        """[B, capacity, Hkv, D]: a copy, to look at. A ring's start with its oldest token.

        With a `center`, that is added back and the sum is rounded again. So these are less precise
        than what attention reads, which is `centered_keys`.
        """
        keys, center = self.centered_keys, self.center
        if center is None:
            return keys

        def whole(keys: QTensor, center: jax.Array, counts: jax.Array) -> jax.Array:
            is_held = (iota(self.capacity)[None] < counts[:, None])[..., None, None]
            return keys.dequantize(jnp.float32) + jnp.where(is_held, center, 0)

        floats = sharded_like(keys, whole, keys, center, self.lengths - _rows.first_held(self))
        tokens = Tokens.of(floats, self.format, Placement.of(None, self), "reference")
        return dataclasses.replace(tokens, dtype=self.stored_keys.dtype).tensor()

    @property
    def centered_keys(self) -> jax.Array | QTensor:
        """As `keys`, but less any `center`, and with the bits that are stored."""
        return self._in_order(self.stored_keys)

    @property
    def center(self) -> jax.Array | None:
        """Float32 [B, 1, Hkv, D], which is subtracted from each row's keys, or else None."""
        if self.stored_center is None:
            return None
        return (rotate(self.stored_center) if self.hadamard else self.stored_center).swapaxes(1, 2)

    @property
    def values(self) -> jax.Array | QTensor | None:
        """As `keys`, or None with `values_in_keys`."""
        return None if self.stored_values is None else self._in_order(self.stored_values)

    def _in_order(self, stored: Tokens) -> jax.Array | QTensor:
        if self.oldest is not None:
            stored = _rows.in_order(stored, self.oldest, count=self.capacity)
        return stored.window(0, self.capacity).arranged(head_major=False).tensor()

    @property
    def nbytes(self) -> int:
        """The bytes that the keys and values occupy, at full capacity."""
        return _storage.nbytes(self.stored_keys, self.stored_values)

    def append(
        self,
        k: Any,
        v: Any = None,
        lengths: ArrayLike | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> "KVCache":
        """The cache with new tokens after each row's last. Old tokens never change.

        A row without room raises a ValueError. Under `jit`, where that cannot be known, the
        row takes none of the new tokens and is marked `overflowed`.

        Args:
          k, v: [B, T, Hkv, D] floats, or QTensors in the cache's format.
          lengths: [B], how many of the T are real. The rest are padding, on the right.
          device: as in `quantized_dot`.
        """
        k = self._checked("k", k, self.stored_keys)
        v = self._checked("v", v, self.stored_values, k.shape[1])
        batch, length = k.shape[:2]
        if lengths is not None:
            lengths = as_integers("lengths", lengths, (batch,))
        self._check_room(length, lengths)
        if self.hadamard:
            check_rotatable("k", k)
        return _rows.append(self, k, v, lengths, Placement.of(device, (self, k, v)))

    def truncate(self, lengths: ArrayLike) -> "KVCache":
        """The cache with only the first `lengths` [B] tokens of each row. No token is moved.

        A row that is cut to 0 is as new, even if it had overflowed.
        """
        counts = as_integers("lengths", lengths, self.lengths.shape)
        check_range("lengths", lengths, 0, self.lengths, "A row can only get shorter.")
        return _rows.truncate(self, counts)

    def take(self, rows: ArrayLike) -> "KVCache":
        """A cache of these `rows`, in this order. They may repeat, as in a beam search."""
        check_range("rows", rows, 0, len(self.lengths) - 1, "Pass rows of this cache.")
        return _rows.take(self, as_integers("rows", rows, (np.size(rows),)))

    def insert(self, row: ArrayLike, other: "KVCache") -> "KVCache":
        """The cache with `row` replaced by the only row of `other`, whose tokens must fit.

        `other` may have any capacity, and either may be a ring.
        """
        check_range("row", row, 0, len(self.lengths) - 1, "Pass a row of this cache.")
        if not isinstance(other, KVCache):
            raise TypeError(f"other is a {type(other).__name__}. Pass a KVCache of one row.")
        if len(other.lengths) != 1 or other._layout != self._layout:
            raise ValueError(
                f"other has {len(other.lengths)} rows of {other._layout}, but must have one of "
                f"{self._layout}. Create it as this cache was, or pick a row with take."
            )
        if other.is_centered and not self.is_centered:
            raise ValueError(
                "other has centered keys, but this cache keeps no center. Create other with "
                "center=False."
            )
        if self.window is None:
            check_range("other.lengths", other.lengths, 0, self.capacity, "Create a larger cache.")
        if other.oldest is not None:
            needed = jnp.maximum(other.lengths + 1 - self.window, 0) if self.window else 0
            remedy = "That ring has dropped tokens that this cache needs: use a larger one."
            check_range("other.oldest", other.oldest, 0, needed, remedy)
        return _rows.insert(self, as_integers("row", row, ()), other)

    @property
    def _layout(self) -> dict[str, Any]:
        """What two caches must share to exchange rows."""
        keys = self.stored_keys
        return {
            "format": str(self.format),
            "dtype": keys.dtype.name,
            "kv_heads": keys.heads,
            "head_dim": keys.dim,
            "value_dim": self.value_dim,
            "values_in_keys": self.stored_values is None,
            "hadamard": self.hadamard,
        }

    def to_saved(self) -> dict[str, Any]:
        """What `mxfp.save` writes. It does not depend on how the tokens are laid out."""
        if self.lengths.ndim != 1:
            raise ValueError(
                f"Cannot save a KVCache whose lengths are {self.lengths.shape}, not [batch]. "
                "Save a stack of caches as a list, with one for each layer."
            )
        names = "values", "lengths", "overflowed", "newest", "oldest", "window", "value_dim"
        saved = {name: getattr(self, name) for name in (*names, "hadamard")}
        center = {} if self.stored_center is None else {"center": self.stored_center[:, :, 0]}
        return {"keys": self.centered_keys, **saved, **center}

    @classmethod
    def from_saved(cls, keys: Any, values: Any, center: Any = None, **fields: Any) -> "KVCache":
        """Inverts `to_saved`."""

        def stored(x: Any) -> Any:
            tokens = None if x is None else Tokens.holding(x).as_bytes()
            return _rows.as_stored(tokens, fields["oldest"])

        if center is not None:
            fields |= {"is_centered": True, "stored_center": center[:, :, None]}
        return cls(stored(keys), stored(values), capacity=keys.shape[1], **fields)

    def _checked(self, name: str, x: Any, stored: Tokens | None, length: int | None = None) -> Any:
        if stored is None:
            if x is not None:
                raise ValueError("This cache has its values in its keys. Call append(k).")
            return None
        x = as_heads(name, x)
        length = x.shape[1] if length is None else length
        shape = len(self.lengths), length, stored.heads, stored.dim
        if x.shape != shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but this cache takes [batch, T, kv_heads, head_dim] "
                f"= {shape}. Transpose it, or create a cache that fits."
            )
        _storage.check_format(name, x, stored)
        return x

    def _check_room(self, length: int, lengths: jax.Array | None) -> None:
        given = concrete(np.full(len(self.lengths), length) if lengths is None else lengths)
        if given is None:
            return
        counts = given.tolist()
        if not 0 <= min(counts) <= max(counts) <= length:
            raise ValueError(
                f"lengths is {counts}, but counts the real ones of {length} new tokens. "
                f"Pass 0 to {length}."
            )
        if self.window is not None:
            return
        known = concrete(self.lengths)
        held = [0] * len(counts) if known is None else known.tolist()
        for row, (old, new) in enumerate(zip(held, counts, strict=True)):
            if old + new > self.capacity:
                raise ValueError(
                    f"Row {row} would hold {old + new} tokens or more, but the capacity is "
                    f"{self.capacity}. Create a larger cache."
                )

    def __repr__(self) -> str:
        kind, ring = self.stored_keys.kind, f", window={self.window}" if self.window else ""
        return f"KVCache({kind}, capacity={self.capacity}{ring}, lengths={self.lengths})"


_STATIC = [field.name for field in dataclasses.fields(KVCache) if field.metadata.get("static")]
_CHILDREN = [field.name for field in dataclasses.fields(KVCache) if field.name not in _STATIC]
_FIELDS = *_STATIC, *_CHILDREN
_settings, _children = operator.attrgetter(*_STATIC), operator.attrgetter(*_CHILDREN)


def _flatten(cache: KVCache) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Orbax counts even a child that is None, and older checkpoints have none for a center."""
    children = _children(cache)
    return children if cache.is_centered else children[:-1], _settings(cache)


def _flatten_with_keys(cache: KVCache) -> tuple[list[Any], tuple[Any, ...]]:
    children, settings = _flatten(cache)
    return list(zip(map(jax.tree_util.GetAttrKey, _CHILDREN), children, strict=False)), settings


def _unflatten(settings: Any, children: Any) -> KVCache:
    """A step of decoding waits for this on every layer, and a frozen `__init__` is slow."""
    cache = object.__new__(KVCache)
    vars(cache).update(zip(_FIELDS, (*settings, *children), strict=False))
    return cache


jax.tree_util.register_pytree_with_keys(KVCache, _flatten_with_keys, _unflatten, _flatten)


def newest_tokens(cache: KVCache, length: int) -> Visibility:
    """What the newest `length` tokens see. They are padded as an `append` of as many was."""
    return Visibility(key_lengths=cache.lengths, appended=cache.newest, newest=length, right=0)


def through_the_ring(ring: KVCache, visibility: Any) -> Visibility:
    """A ring's tiles are pages, which each row reads from that of its oldest token on.

    A row is lost if it has dropped a token that its queries see.
    """
    assert ring.oldest is not None
    first_seen = visibility.first_keys
    is_lost = (first_seen < ring.oldest) & (visibility.real_queries > 0)
    if (lost := concrete(is_lost)) is not None and lost.any():
        row = int(lost.argmax())
        raise ValueError(
            f"The queries of row {row} see tokens from {first_seen[row]} on, but the ring has "
            f"dropped those before {ring.oldest[row]}. Append fewer tokens at a time, or create "
            "it with a capacity of window + T - 1."
        )
    tiles, first = ring.stored_keys.length // TILE, ring.oldest // TILE
    # The first tile comes again, as the newest tokens may have wrapped into it.
    ids = (first[:, None] + iota(tiles + 1)[None]) % tiles
    visibility = dataclasses.replace(visibility, invalid_rows=visibility.invalid_rows | is_lost)
    return visibility.from_page(first, PageTable(ids, TILE))
