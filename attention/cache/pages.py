"""`KVPages`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp._arrays import iota
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.inputs import as_operand, concrete
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.primitive import on_explicit_axes
from mxfp._pytrees import static
from mxfp.attention._inputs import (
    as_count,
    as_heads,
    as_integers,
    check_range,
)
from mxfp.attention._sharding import labels, results_like
from mxfp.attention._tokens import Tokens
from mxfp.attention.cache import storage as _storage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVPages:
    """A pool of pages of keys and values, which many sequences share. It is a pytree.

    The caller decides which sequence has which page, and subtracts a sequence's first key from all
    its keys if they may share an offset. Donate it to a jitted step, and `write` works in place.

    >>> from mxfp.attention import KVPages
    >>> k = jnp.ones((3, 4, 64))
    >>> KVPages.create(100, 16, 4, 64).write(k, k, jnp.array([32, 33, -1]))
    KVPages(fp8, count=100, page_size=16)
    """

    stored_keys: Tokens  # One row, with all the slots.
    stored_values: Tokens | None
    page_size: int = static()
    in_keys: int = static(default=0)  # How many of a key's first channels are its value too.

    saved_as: ClassVar[str] = "kv_pages"

    @classmethod
    def create(
        cls,
        count: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        format: FormatLike | None = "fp8",
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int | None = None,
        values_in_keys: bool = False,
        sharding: jax.NamedSharding | jax.P | None = None,
    ) -> "KVPages":
        """`count` empty pages of `page_size` tokens each.

        Args:
          sharding: of keys of [count, page_size, kv_heads, head_dim], over the heads.
          format, dtype, value_dim, values_in_keys: as in `KVCache.create`.
        """
        value_dim = head_dim if value_dim is None else value_dim
        sizes = {"count": count, "page_size": page_size, "kv_heads": kv_heads}
        for name, size in (sizes | {"head_dim": head_dim, "value_dim": value_dim}).items():
            as_count(name, size)
        check_range("count * page_size", count * page_size, 1, 2**30, "Create several pools.")
        if values_in_keys:
            check_range("value_dim", value_dim, 1, head_dim, "Store the values apart.")

        def make() -> KVPages:
            shape = 1, kv_heads, count * page_size
            keys = _storage.empty((*shape, head_dim), format, dtype)
            if values_in_keys:
                return cls(keys, None, page_size, value_dim)
            return cls(keys, _storage.empty((*shape, value_dim), format, dtype), page_size)

        return _storage.placed(make, sharding, axes=(None, 2))

    @property
    def count(self) -> int:
        return self.stored_keys.length // self.page_size

    @property
    def format(self) -> Format | None:
        """Of the keys and values, or None if they are floats."""
        return self.stored_keys.format

    @property
    def value_dim(self) -> int:
        return self.stored_values.dim if self.stored_values else self.in_keys

    @property
    def nbytes(self) -> int:
        """The bytes that all the pages occupy."""
        return _storage.nbytes(self.stored_keys, self.stored_values)

    def write(
        self, k: Any, v: Any, slots: ArrayLike, *, device: DeviceLike | None = None
    ) -> "KVPages":
        """The pool with T tokens written, which may be those of several sequences.

        Args:
          k, v: [T, Hkv, D] floats, or QTensors in the pool's format. A pool that has its
            `values_in_keys` takes None for v.
          slots: [T], each `page * page_size + offset`, or -1 to skip that token. They must differ.
            A traced one that is out of range is skipped too.
          device: as in `quantized_dot`.
        """
        remedy = "Pass page * page_size + offset, or -1 to skip a token."
        check_range("slots", slots, -1, self.stored_keys.length - 1, remedy)
        _check_distinct("slots", slots, "Give each token its own.")
        slots = as_integers("slots", slots, (np.size(slots),))
        k = _as_a_row("k", k, self.stored_keys, len(slots))
        v = _as_a_row("v", v, self.stored_values, len(slots))
        return _write(self, k, v, slots, Placement.of(device, (self, k, v)))

    def copy(self, sources: ArrayLike, targets: ArrayLike) -> "KVPages":
        """The pool with each of the pages `targets` [N] holding what that one of `sources` held.

        All are read before any is written. The targets must differ. A pair with a -1 is skipped,
        and so is a traced one that is out of range.
        """
        for name, ids in ("sources", sources), ("targets", targets):
            check_range(
                name, ids, -1, self.count - 1, "Pass pages of this pool, or -1 to skip one."
            )
        _check_distinct("targets", targets, "Copy only one page to each.")
        sources = as_integers("sources", sources, (np.size(sources),))
        return _copy(self, sources, as_integers("targets", targets, sources.shape))

    def to_saved(self) -> dict[str, Any]:
        """What `mxfp.save` writes: keys and values of [count, page_size, Hkv, D]."""
        if self.stored_keys.values.ndim != 4:
            raise ValueError(
                "Cannot save a stack of KVPages. Save a list, with one for each layer."
            )

        def by_page(stored: Tokens) -> Any:
            shape, tokens = (self.count, self.page_size), stored.arranged(head_major=False)
            return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), tokens).tensor()

        values = self.stored_values and by_page(self.stored_values)
        return {"keys": by_page(self.stored_keys), "values": values, "in_keys": self.in_keys}

    @classmethod
    def from_saved(cls, keys: Any, values: Any, in_keys: int) -> "KVPages":
        """Inverts `to_saved`."""

        def stored(x: Any) -> Tokens:
            tokens = jax.tree.map(
                lambda x: lax.collapse(x, 0, 2)[None], Tokens.holding(x).as_bytes()
            )
            return tokens.arranged(head_major=True)

        return cls(stored(keys), None if values is None else stored(values), keys.shape[1], in_keys)

    def __repr__(self) -> str:
        return f"KVPages({self.stored_keys.kind}, count={self.count}, page_size={self.page_size})"


def _as_a_row(name: str, x: Any, stored: Tokens | None, length: int) -> Any:
    if stored is None:
        if x is not None:
            raise ValueError("This pool has its values in its keys. Pass None for v.")
        return None
    x, shape = as_operand(name, x), (length, stored.heads, stored.dim)
    if x.shape != shape:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be [slots, kv_heads, head_dim] = {shape}. "
            "Flatten the batch into the tokens."
        )
    _storage.check_format(name, x, stored)
    return as_heads(name, x[None])


def _check_distinct(name: str, x: ArrayLike, remedy: str) -> None:
    if (known := concrete(x)) is not None:
        distinct, counts = np.unique(known[known >= 0], return_counts=True)
        if (counts > 1).any():
            raise ValueError(f"{name} has {distinct[counts.argmax()]} more than once. {remedy}")


def _written(pages: KVPages, new: Sequence[Any], slots: jax.Array) -> KVPages:
    """With `new` keys and values at those of the `slots` that exist."""
    end = pages.stored_keys.length
    slots = jnp.where((slots < 0) | (slots >= end), end + iota(len(slots)), slots)[None]
    keys = pages.stored_keys.written(new[0], slots)
    values = pages.stored_values and pages.stored_values.written(new[1], slots)
    return dataclasses.replace(pages, stored_keys=keys, stored_values=values)


def _on_each_device(change: Callable[..., KVPages], pages: KVPages, *rest: Any) -> KVPages:
    """`rest` are indices, and tokens of [1, T, heads, H]."""
    names = labels(pages, ".n")
    call = Call.of(
        change, (pages, *rest), (names, *labels(rest, "..n")), results_like(pages, names)
    )
    leaves = on_explicit_axes(call, *jax.tree.leaves((pages, *rest)))
    return jax.tree.unflatten(call.out_tree, leaves)


@jax.jit(static_argnums=4)
def _write(pages: KVPages, k: Any, v: Any, slots: jax.Array, placement: Placement) -> KVPages:
    def change(_: Any, pages: KVPages, k: Any, v: Any, slots: jax.Array) -> KVPages:
        pairs = (pages.stored_keys, k), (pages.stored_values, v)
        return _written(
            pages, [old and _storage.like(old, x, placement) for old, x in pairs], slots
        )

    return _on_each_device(change, pages, *_storage.admitted(pages.stored_keys, k, v), slots)


def valid_pairs(sources: Any, targets: Any, count: int) -> list[jax.Array]:
    """Both have `count` where either is no page of so many."""
    ids = [as_integers("pages", x, (np.size(x),)) for x in (sources, targets)]
    is_valid = (jnp.minimum(*ids) >= 0) & (jnp.maximum(*ids) < count)
    return [jnp.where(is_valid, x, count) for x in ids]


@jax.jit
def _copy(pages: KVPages, sources: jax.Array, targets: jax.Array) -> KVPages:
    def change(_: Any, pages: KVPages, sources: jax.Array, targets: jax.Array) -> KVPages:
        starts = (x[:, None] * pages.page_size for x in valid_pairs(sources, targets, pages.count))
        old, new = ((x + iota(pages.page_size)[None]).ravel() for x in starts)
        stored = pages.stored_keys, pages.stored_values
        return _written(pages, [x and x.take(old[None]).arranged(False) for x in stored], new)

    return _on_each_device(change, pages, sources, targets)
