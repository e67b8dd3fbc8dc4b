"""`KVCache`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp import _compat
from mxfp._arrays import round_up
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.inputs import as_floats
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import static
from mxfp._routing.devices import DeviceLike, Placement
from mxfp._sharding.call import Call
from mxfp._sharding.primitive import on_explicit_axes
from mxfp.attention._inputs import as_count, as_heads, as_integers, rotated
from mxfp.attention._sharding import labels, results_like, token_labels
from mxfp.attention._tokens import Tokens, as_token_format
from mxfp.attention.backends.protocol import Visibility

_TILE = 128  # Storage is a whole number of the decode kernel's tiles.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache:
    """Keys and values of fixed capacity, quantized for each token and head. It is a pytree.

    Donate it to a jitted step, and `append` works in place. Every leaf starts with the batch.

    Attributes:
      lengths: [B], how many tokens each row holds.
      overflowed: [B], whether a traced `append` did not fit. Such a row attends to NaN.
      newest: [B, 2], the last `append`'s T, and how many of those were real.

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
    ) -> "KVCache":
        """An empty cache.

        Args:
          format: such as "fp8", "mxfp8", "mxfp4" or "nvfp4"; None stores `dtype`.
          value_dim: the width of a value; by default `head_dim`.
          values_in_keys: a value is the first `value_dim` channels of its key, as in latent
            attention, and is not stored again.
          hadamard: as in `dot_product_attention`. The stored keys are then the rotated ones.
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
        quantize = functools.partial(
            Tokens.of,
            format=as_token_format(format),
            placement=Placement.of(None, ()),
            backend="reference",
        )

        def empty(dim: int) -> Tokens:
            token = as_floats("dtype", jax.ShapeDtypeStruct((1, 1, 1, dim), dtype))
            shape = (batch, kv_heads, round_up(capacity, _TILE))
            leaves = jax.eval_shape(quantize, token)
            zeros = jax.tree.map(lambda x: jnp.zeros((*shape, x.shape[3]), x.dtype), leaves)
            return dataclasses.replace(zeros, head_major=True)

        stored = empty(head_dim), None if values_in_keys else empty(value_dim)
        lengths, newest = jnp.zeros(batch, jnp.int32), jnp.zeros((batch, 2), jnp.int32)
        state = lengths, jnp.zeros(batch, bool), newest
        return cls(*stored, *state, capacity, value_dim, hadamard)

    @property
    def format(self) -> Format | None:
        """Of the keys and values, or None if they are floats."""
        return self.stored_keys.format

    @property
    def keys(self) -> jax.Array | QTensor:
        """[B, capacity, Hkv, D]: a copy, to look at."""
        return self.stored_keys.window(0, self.capacity).arranged(head_major=False).tensor()

    @property
    def values(self) -> jax.Array | QTensor | None:
        """As `keys`, or None with `values_in_keys`."""
        stored = self.stored_values
        return None if stored is None else stored.window(0, self.capacity).arranged(False).tensor()

    @property
    def nbytes(self) -> int:
        """The bytes that the keys and values occupy, at full capacity."""
        leaves = jax.tree.leaves((self.stored_keys, self.stored_values))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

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
        k = rotated("k", k, self.format) if self.hadamard else k
        return _append(self, k, v, lengths, Placement.of(device, (self, k, v)))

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
        if isinstance(x, QTensor) and x.format != self.format:
            raise ValueError(
                f"{name} is in {x.format}, but the cache is in {self.format}. Pass floats."
            )
        return x

    def _check_room(self, length: int, lengths: jax.Array | None) -> None:
        if isinstance(lengths, jax.core.Tracer):
            return
        counts = [length] * len(self.lengths) if lengths is None else lengths.tolist()
        if not 0 <= min(counts) <= max(counts) <= length:
            raise ValueError(
                f"lengths is {counts}, but counts the real ones of {length} new tokens. "
                f"Pass 0 to {length}."
            )
        is_known = not isinstance(self.lengths, jax.core.Tracer)
        held = self.lengths.tolist() if is_known else [0] * len(counts)
        for row, (old, new) in enumerate(zip(held, counts, strict=True)):
            if old + new > self.capacity:
                raise ValueError(
                    f"Row {row} would hold {old + new} tokens or more, but the capacity is "
                    f"{self.capacity}. Create a larger cache."
                )

    def __repr__(self) -> str:
        kind = self.stored_keys.kind
        return f"KVCache({kind}, capacity={self.capacity}, lengths={self.lengths})"


def newest_tokens(cache: KVCache, length: int) -> Visibility:
    """What the newest `length` tokens see. They are padded as an `append` of as many was."""
    real = jnp.where(cache.newest[:, 0] == length, cache.newest[:, 1], length)
    return Visibility(
        query_lengths=real, key_lengths=cache.lengths, offsets=cache.lengths - real, right=0
    )


def _write(
    placement: Placement, cache: KVCache, k: Any, v: Any, lengths: jax.Array | None
) -> KVCache:
    batch, length, heads, _ = k.shape
    counts = jnp.full_like(cache.lengths, length) if lengths is None else lengths
    fits = (counts >= 0) & (counts <= length) & (cache.lengths + counts <= cache.capacity)
    counts, new = jnp.where(fits, counts, 0), jnp.arange(length)[None]
    # Padding is sent past the end, where it is dropped.
    places = new + jnp.where(
        new < counts[:, None], cache.lengths[:, None], cache.stored_keys.length
    )
    index = jnp.arange(batch)[:, None, None], jnp.arange(heads)[None, None], places[..., None]

    def write_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        slots = _compat.vary_like(old, new).at[index]
        return slots.set(new.astype(old.dtype), mode="drop", unique_indices=True)

    def write(stored: Any, x: Any) -> Any:
        if stored is None or not length:
            return stored
        x = x if stored.format is None else lax.stop_gradient(x)
        tokens = Tokens.of(x, stored.format, placement, "auto")
        leaves = map(write_leaf, jax.tree.leaves(stored), jax.tree.leaves(tokens))
        return jax.tree.unflatten(jax.tree.structure(stored), leaves)

    return dataclasses.replace(
        cache,
        stored_keys=write(cache.stored_keys, k),
        stored_values=write(cache.stored_values, v),
        lengths=cache.lengths + counts,
        overflowed=cache.overflowed | ~fits,
        newest=jnp.stack([jnp.full_like(counts, length), counts], axis=1),
    )


@jax.jit(static_argnums=4)
def _append(
    cache: KVCache, k: Any, v: Any, lengths: jax.Array | None, placement: Placement
) -> KVCache:
    """A cache of floats is differentiable, so this is no primitive. XLA splits it on Auto axes."""
    keys, values = token_labels(cache.stored_keys), token_labels(cache.stored_values)
    names = dataclasses.replace(labels(cache, "b"), stored_keys=keys, stored_values=values)
    arguments = cache, k, v, lengths
    call = Call.of(
        lambda shard, *arguments: _write(placement, *arguments),
        arguments,
        (names, *labels((k, v), "b.n"), labels(lengths, "b")),
        results_like(cache, names),
    )
    return jax.tree.unflatten(call.out_tree, on_explicit_axes(call, *jax.tree.leaves(arguments)))
