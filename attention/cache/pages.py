"""`KVPages` and `paged_attention`."""

import dataclasses
import functools
import math
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp._arrays import ceil_div, iota, round_up
from mxfp._numerics.formats import Format, FormatLike
from mxfp._numerics.inputs import as_floats, as_operand
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.primitive import on_explicit_axes
from mxfp._pytrees import static
from mxfp.attention._attention import Settings, as_sinks, attend_to_stored, keys_before
from mxfp.attention._inputs import (
    as_count,
    as_heads,
    as_integers,
    check_heads,
    check_range,
    concrete,
)
from mxfp.attention._sharding import labels, results_like
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import PageTable, Visibility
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
    stored_values: Tokens
    page_size: int = static()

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
        sharding: jax.NamedSharding | jax.P | None = None,
    ) -> "KVPages":
        """`count` empty pages of `page_size` tokens each.

        Args:
          sharding: of keys of [count, page_size, kv_heads, head_dim], over the heads.
          format, dtype, value_dim: as in `KVCache.create`.
        """
        dims = {"head_dim": head_dim, "value_dim": head_dim if value_dim is None else value_dim}
        sizes = {"count": count, "page_size": page_size, "kv_heads": kv_heads}
        for name, size in (sizes | dims).items():
            as_count(name, size)
        check_range("count * page_size", count * page_size, 1, 2**30, "Create several pools.")

        def make() -> KVPages:
            shape = 1, kv_heads, count * page_size
            keys, values = (_storage.empty((*shape, n), format, dtype) for n in dims.values())
            return cls(keys, values, page_size)

        return _storage.placed(make, sharding, axes=(None, 2))

    @property
    def count(self) -> int:
        return self.stored_keys.length // self.page_size

    @property
    def format(self) -> Format | None:
        """Of the keys and values, or None if they are floats."""
        return self.stored_keys.format

    @property
    def nbytes(self) -> int:
        """The bytes that all the pages occupy."""
        return _storage.nbytes(self.stored_keys, self.stored_values)

    def write(
        self, k: Any, v: Any, slots: ArrayLike, *, device: DeviceLike | None = None
    ) -> "KVPages":
        """The pool with T tokens written, which may be those of several sequences.

        Args:
          k, v: [T, Hkv, D] floats, or QTensors in the pool's format.
          slots: [T], each `page * page_size + offset`, or -1 to skip that token. They must differ.
            A traced one that is out of range is skipped too.
          device: as in `quantized_dot`.
        """
        remedy = "Pass page * page_size + offset, or -1 to skip a token."
        check_range("slots", slots, -1, self.stored_keys.length - 1, remedy)
        if (known := concrete(slots)) is not None:
            distinct, counts = np.unique(known[known >= 0], return_counts=True)
            if (counts > 1).any():
                slot = distinct[counts.argmax()]
                raise ValueError(f"slots has {slot} more than once. Give each token its own.")
        slots = as_integers("slots", slots, (np.size(slots),))
        k = _as_a_row("k", k, self.stored_keys, len(slots))
        v = _as_a_row("v", v, self.stored_values, len(slots))
        return _write(self, k, v, slots, Placement.of(device, (self, k, v)))

    def __repr__(self) -> str:
        return f"KVPages({self.stored_keys.kind}, count={self.count}, page_size={self.page_size})"


def _as_a_row(name: str, x: Any, stored: Tokens, length: int) -> Any:
    x, shape = as_operand(name, x), (length, stored.heads, stored.dim)
    if x.shape != shape:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be [slots, kv_heads, head_dim] = {shape}. "
            "Flatten the batch into the tokens."
        )
    _storage.check_format(name, x, stored)
    return as_heads(name, x[None])


@jax.jit(static_argnums=4)
def _write(pages: KVPages, k: Any, v: Any, slots: jax.Array, placement: Placement) -> KVPages:
    def on_a_device(_: Any, pages: KVPages, k: Any, v: Any, slots: jax.Array) -> KVPages:
        past_the_end = pages.stored_keys.length + iota(len(slots))
        slots = jnp.where(slots < 0, past_the_end, slots)[None]
        keys, values = (
            stored.written(_storage.like(stored, x, placement), slots)
            for stored, x in ((pages.stored_keys, k), (pages.stored_values, v))
        )
        return KVPages(keys, values, pages.page_size)

    arguments, names = (pages, k, v, slots), labels(pages, ".n")
    given = names, *labels((k, v), "..n"), labels(slots, ".")
    call = Call.of(on_a_device, arguments, given, results_like(pages, names))
    return jax.tree.unflatten(call.out_tree, on_explicit_axes(call, *jax.tree.leaves(arguments)))


def _pages_read(table: Any, lengths: Any, size: int, reach: int | None) -> tuple[Any, Any]:
    """Each row's first page that a query sees, and for each entry of `table`, whether one does."""
    first = 0 * lengths if reach is None else (lengths - reach).clip(0) // size
    page = np.arange(table.shape[-1], dtype=np.int32).reshape(*[1] * lengths.ndim, -1)
    return first, (page >= first[..., None]) & (page * size < lengths[..., None])


def _attend(
    q: Any,
    pages: KVPages,
    table: jax.Array,
    lengths: jax.Array,
    center: jax.Array | None,
    sinks: jax.Array | None,
    *,
    left: int | None,
    settings: Settings,
) -> jax.Array:
    """One sequence for each row of `q`. One with a bad length or a bad page reads nothing."""
    size, queries, entries = pages.page_size, q.shape[1], table.shape[1]
    reach = None if left is None else left + queries
    first, is_read = _pages_read(table, lengths, size, reach)
    is_outside = (table < 0) | (table >= pages.count)
    is_lost = (lengths < 0) | (lengths > entries * size) | (is_read & is_outside).any(axis=1)
    first, lengths = (jnp.where(is_lost, 0, x) for x in (first, lengths))
    count = entries if reach is None else min(entries, ceil_div(reach, size) + 1)
    count = round_up(count, _storage.TILE // math.gcd(_storage.TILE, size))
    entry = first[:, None] + iota(count)[None]
    ids = jnp.take_along_axis(jnp.where(is_read & ~is_outside, table, 0), entry, 1, mode="clip")
    visibility = Visibility(
        key_lengths=lengths, invalid_rows=is_lost, newest=queries, left=left, right=0
    )
    visibility = visibility.from_page(first, PageTable(ids, size))
    stored = pages.stored_keys, pages.stored_values
    return attend_to_stored(q, *stored, center, sinks, visibility, settings)


def _for_each_head(attend: Any, q: Any, pages: KVPages, *rest: Any) -> jax.Array:
    """`attend(q, pages, *rest)`, where each key head has pages of its own."""
    heads = pages.stored_keys.heads

    def by_key_head(axis: int, tree: Any) -> Any:
        def split(x: jax.Array) -> jax.Array:
            shape = *x.shape[:axis], heads, x.shape[axis] // heads, *x.shape[axis + 1 :]
            return x.reshape(shape)

        return jax.tree.map(split, tree)

    def run(q: Any, pages: KVPages, table: Any, lengths: Any, center: Any, sinks: Any) -> jax.Array:
        q, (pages, center) = by_key_head(2, q), by_key_head(1, (pages, center))
        each = jax.vmap(attend, (2, 1, 1, 1, 1, 0), 2)
        out = each(q, pages, table, lengths, center, by_key_head(0, sinks))
        return lax.collapse(out, 2, 4)

    # On an Explicit mesh, vmap would insist that the table is sharded as the heads are.
    return meshes.keeping_sharding(run, q, pages, *rest)


def _as_center(center: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    center = as_floats("center", center)
    if center.shape != shape:
        raise ValueError(
            f"center has shape {center.shape}, but must be [batch, 1, kv_heads, head_dim] = "
            f"{shape}. Pass each sequence's first key."
        )
    return lax.stop_gradient(center).astype(jnp.float32).swapaxes(1, 2)


def paged_attention(
    q: Any,
    pages: KVPages,
    page_table: ArrayLike,
    lengths: ArrayLike,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    *,
    center: ArrayLike | None = None,
    query_format: FormatLike | EllipsisType | None = ...,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """`cached_attention`, for sequences whose keys and values lie in pages of one pool.

    `page_table` and `lengths` may also be the result of `sparse_table`, which gives each query, or
    each query and key head, a sequence of its own.

    Args:
      q: [B, T, Hq, D], for each sequence's newest T tokens, which were written already.
      page_table: [B, P], each sequence's pages in order. Entries past its length, or wholly before
        its window, may hold anything.
      lengths: [B], the tokens in each sequence, the newest included.
      center: [B, 1, Hkv, D], what was subtracted from each sequence's keys before they were
        written. It matters only with a softcap or sinks.

    The other arguments are as in `cached_attention`.

    Returns:
      [B, T, Hq, value_dim], in q's dtype. A length or a page that is out of range is an error if
      it is concrete. If it is traced, that sequence gives NaN.

    >>> from mxfp.attention import KVPages, paged_attention
    >>> q, kv = jnp.ones((1, 1, 8, 64)), jnp.ones((20, 2, 64))
    >>> pages = KVPages.create(10, 16, 2, 64).write(kv, kv, 48 + jnp.arange(20))
    >>> paged_attention(q, pages, jnp.array([[3, 4]]), jnp.array([20])).shape
    (1, 1, 8, 64)
    """
    if not isinstance(pages, KVPages):
        raise TypeError(f"pages is a {type(pages).__name__}, not KVPages. Use KVPages.create.")
    q, keys, shape = as_heads("q", q), pages.stored_keys, np.shape(page_table)
    check_heads(q.shape, q.shape[0], keys.heads, keys.dim)
    (batch, queries, heads, dim), rows, left = q.shape, shape[:-1], keys_before(window)
    sparse = (batch, queries), (batch, queries, 1), (batch, queries, keys.heads)
    if rows not in ((batch,), *sparse) or not shape[-1]:
        raise ValueError(
            f"page_table has shape {shape}, but q is {q.shape}. Pass [{batch}, pages] with at "
            "least one page, or the result of sparse_table."
        )
    if window is not None and rows in sparse:
        raise ValueError(f"window={window} needs positions, which a sparse table lacks. Omit it.")
    table, counts = (
        as_integers("page_table", page_table, shape),
        as_integers("lengths", lengths, rows),
    )
    check_range("lengths", lengths, 0, shape[-1] * pages.page_size, "Pass a wider page_table.")
    if (ids := concrete(page_table)) is not None and (known := concrete(lengths)) is not None:
        reach = None if left is None else left + queries
        read = np.where(_pages_read(ids, known, pages.page_size, reach)[1], ids, 0)
        check_range("page_table", read, 0, pages.count - 1, "Pass pages of this pool.")
    settings = Settings(scale, softcap, query_format, pages.stored_values.dim, backend, device)
    attend = functools.partial(_attend, left=left, settings=settings)
    sinks = as_sinks(sinks, heads)
    centers = None if center is None else _as_center(center, (batch, 1, keys.heads, dim))
    if rows not in sparse:
        return attend(q, pages, table, counts, centers, sinks)
    if centers is not None:
        centers = lax.collapse(centers[:, None].repeat(queries, axis=1), 0, 2)
    each = keys.heads if rows[2:] > (1,) else 1
    q, counts = q.reshape(batch * queries, 1, heads, dim), counts.reshape(batch * queries, each)
    table = table.reshape(*counts.shape, shape[-1])
    if each == 1:
        out = attend(q, pages, table[:, 0], counts[:, 0], centers, sinks)
    else:
        out = _for_each_head(attend, q, pages, table, counts, centers, sinks)
    return out.reshape(batch, queries, *out.shape[2:])
