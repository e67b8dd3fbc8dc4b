"""`paged_attention`."""

import dataclasses
import functools
import math
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mxfp._arrays import ceil_div, iota, round_up
from mxfp._numerics.formats import FormatLike
from mxfp._numerics.inputs import as_floats, as_operand, concrete
from mxfp._ops.routing.devices import DeviceLike
from mxfp._ops.sharding import meshes
from mxfp.attention._attention import Settings, as_sinks, attend_to_stored, keys_before
from mxfp.attention._inputs import (
    as_heads,
    as_integers,
    check_heads,
    check_range,
)
from mxfp.attention._sharding import sharded_like
from mxfp.attention.backends.packing import owners
from mxfp.attention.backends.protocol import PageTable, Visibility
from mxfp.attention.cache import storage as _storage
from mxfp.attention.cache.pages import KVPages


def _pages_read(table: Any, lengths: Any, size: int, reach: Any) -> tuple[Any, Any]:
    """Each row's first page that a query sees, and for each entry of `table`, whether one does."""
    first = 0 * lengths if reach is None else (lengths - reach).clip(0) // size
    page = np.arange(table.shape[-1], dtype=np.int32).reshape(*[1] * lengths.ndim, -1)
    return first, (page >= first[..., None]) & (page * size < lengths[..., None])


def query_counts(starts: jax.Array, tokens: int) -> jax.Array:
    """Each row's, or 0 if they are not among the `tokens`, or if an earlier row has one of them."""
    begins, ends, rows = starts[:-1], starts[1:], iota(len(starts) - 1)
    is_inside = (begins >= 0) & (begins < ends) & (ends <= tokens)
    overlaps = (begins[None] < ends[:, None]) & (begins[:, None] < ends[None])
    is_taken = (overlaps & is_inside[None] & (rows[None] < rows[:, None])).any(axis=1)
    return jnp.where(is_inside & ~is_taken, ends - begins, 0)


def _visibility(
    pages: KVPages, table: jax.Array, lengths: jax.Array, queries: int, counts: Any, left: Any
) -> Visibility:
    """For rows with `counts` queries. One with a bad length or a bad page reads nothing."""
    size, entries = pages.page_size, table.shape[1]
    first, is_read = _pages_read(table, lengths, size, None if left is None else left + counts)
    is_outside = (table < 0) | (table >= pages.count)
    is_lost = (lengths < 0) | (lengths > entries * size) | (is_read & is_outside).any(axis=1)
    first, lengths = (jnp.where(is_lost, 0, x) for x in (first, lengths))
    count = entries if left is None else min(entries, ceil_div(left + queries, size) + 1)
    count = round_up(count, _storage.TILE // math.gcd(_storage.TILE, size))
    entry = first[:, None] + iota(count)[None]
    ids = jnp.take_along_axis(jnp.where(is_read & ~is_outside, table, 0), entry, 1, mode="clip")
    visibility = Visibility(
        key_lengths=lengths, invalid_rows=is_lost, newest=queries, left=left, right=0
    )
    return visibility.from_page(first, PageTable(ids, size))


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
    """One sequence for each row of `q`."""
    visibility = _visibility(pages, table, lengths, q.shape[1], q.shape[1], left)
    stored = pages.stored_keys, pages.stored_values
    return attend_to_stored(q, *stored, center, sinks, visibility, settings)


def _attend_packed(
    q: Any,
    pages: KVPages,
    table: jax.Array,
    lengths: jax.Array,
    starts: jax.Array,
    center: jax.Array | None,
    sinks: jax.Array | None,
    *,
    left: int | None,
    settings: Settings,
) -> jax.Array:
    """`q` is [1, T, N, H]. A row that is at fault has no queries, and its tokens give NaN."""
    tokens, claimed = iota(q.shape[1]), query_counts(starts, q.shape[1])
    visibility: Any = _visibility(pages, table, lengths, len(tokens), claimed, left)
    counts = jnp.where(visibility.invalid_rows | (claimed > lengths), 0, claimed)
    rows = owners(starts[:-1], counts, len(tokens))
    visibility = dataclasses.replace(
        visibility, query_starts=starts[:-1], query_lengths=counts, invalid_rows=None
    )
    if center is not None:
        center = sharded_like(center, lambda x, rows: x[rows].swapaxes(0, 2), center, rows)
    stored = pages.stored_keys, pages.stored_values
    out = attend_to_stored(q, *stored, center, sinks, visibility, settings)[0]
    # If the first or the last start is at fault, no token on its side is known to be padding.
    is_before = (tokens < starts[0]) & ((starts[0] <= starts[1]) | (starts[1] < 0))
    is_after = (tokens >= starts[-1]) & ((starts[-2] <= starts[-1]) | (starts[-2] > len(tokens)))
    is_lost = (rows < 0) & ~is_before & ~is_after
    return jnp.where(is_lost[:, None, None], jnp.nan, out)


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


def _as_packed(q: Any) -> Any:
    if (q := as_operand("q", q)).ndim != 3:
        raise ValueError(
            f"q has shape {q.shape}, but with query_starts must be [tokens, heads, head_dim]. "
            "Lay the rows' tokens end to end."
        )
    return q[None]


def _rows_of(query_starts: ArrayLike) -> int:
    if len(shape := np.shape(query_starts)) != 1 or shape[0] < 2:
        raise ValueError(
            f"query_starts has shape {shape}, but must be [rows + 1], with at least one row. Pass "
            "each row's first token, and then the end of the last."
        )
    return shape[0] - 1


def _checked_counts(query_starts: ArrayLike, lengths: ArrayLike, tokens: int) -> np.ndarray | None:
    """How many queries each row has, if that is known."""
    check_range("query_starts", query_starts, 0, tokens, "Pass places among the tokens of q.")
    if (starts := concrete(query_starts)) is None:
        return None
    counts = np.diff(starts.astype(np.int64))
    if (counts < 0).any():
        row = int((counts < 0).argmax())
        raise ValueError(
            f"query_starts[{row + 1}] is {starts[row + 1]}, after {starts[row]}, but they must not "
            "decrease. Repeat a start for a row without new tokens."
        )
    if (known := concrete(lengths)) is not None and (counts > known).any():
        row = int((counts > known).argmax())
        raise ValueError(
            f"Row {row} has {counts[row]} queries, but lengths[{row}] is {known[row]}. Count the "
            "newest tokens in lengths too."
        )
    return counts


def _check_pages(table: Any, lengths: Any, pages: KVPages, counts: Any, left: int | None) -> None:
    """For rows with `counts` queries. That is None if it is traced."""
    longest = np.shape(table)[-1] * pages.page_size
    check_range("lengths", lengths, 0, longest, "Pass a wider page_table.")
    ids, known = concrete(table), concrete(lengths)
    if ids is not None and known is not None and counts is not None:
        reach = None if left is None else left + counts
        read = np.where(_pages_read(ids, known * (counts > 0), pages.page_size, reach)[1], ids, 0)
        check_range("page_table", read, 0, pages.count - 1, "Pass pages of this pool.")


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
    query_starts: ArrayLike | None = None,
    center: ArrayLike | None = None,
    query_format: FormatLike | EllipsisType | None = ...,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """`cached_attention`, for sequences whose keys and values lie in pages of one pool.

    `page_table` and `lengths` may also be the result of `sparse_table`, which gives each query, or
    each query and key head, a sequence of its own.

    What lies before a row's window or past its length never reaches it, even if it is NaN. A row
    whose traced `query_starts` decrease, pass the tokens, take a token of an earlier row, or give
    it more queries than its length is left out. Its tokens give NaN, unless another row has them.

    Args:
      q: [B, T, Hq, D], for each sequence's newest T tokens, which were written already.
      page_table: [B, P], each sequence's pages in order. Entries past its length, or wholly before
        its window, may hold anything.
      lengths: [B], the tokens in each sequence, the newest included.
      query_starts: [B + 1], for rows with any numbers of new tokens. q is then [tokens, Hq, D], and
        row b has those from `query_starts[b]` up to `query_starts[b + 1]`. Later ones give 0.
      center: [B, 1, Hkv, D], what was subtracted from each sequence's keys before they were
        written. It matters only with a softcap or sinks.

    The other arguments are as in `cached_attention`.

    Returns:
      q's shape and dtype, with the width of a value. A length, a page or a start that is out of
      range is an error if it is concrete. If it is traced, that sequence gives NaN.

    >>> from mxfp.attention import KVPages, paged_attention
    >>> q, kv = jnp.ones((1, 1, 8, 64)), jnp.ones((20, 2, 64))
    >>> pages = KVPages.create(10, 16, 2, 64).write(kv, kv, 48 + jnp.arange(20))
    >>> paged_attention(q, pages, jnp.array([[3, 4]]), jnp.array([20])).shape
    (1, 1, 8, 64)
    """
    if not isinstance(pages, KVPages):
        raise TypeError(f"pages is a {type(pages).__name__}, not KVPages. Use KVPages.create.")
    q = as_heads("q", q if query_starts is None else _as_packed(q))
    keys, shape = pages.stored_keys, np.shape(page_table)
    check_heads(q.shape, q.shape[0], keys.heads, keys.dim)
    (batch, queries, heads, dim), rows, left = q.shape, shape[:-1], keys_before(window)
    sparse: Any = (batch, queries), (batch, queries, 1), (batch, queries, keys.heads)
    if query_starts is not None:
        batch, sparse = _rows_of(query_starts), ()
    if rows not in ((batch,), *sparse) or not shape[-1]:
        raise ValueError(
            f"page_table has shape {shape}, but there are {batch} sequences. Pass [{batch}, pages] "
            f"with at least one page{', or the result of sparse_table' * bool(sparse)}."
        )
    if window is not None and rows in sparse:
        raise ValueError(f"window={window} needs positions, which a sparse table lacks. Omit it.")
    table, counts = (
        as_integers("page_table", page_table, shape),
        as_integers("lengths", lengths, rows),
    )
    settings = Settings(scale, softcap, query_format, pages.value_dim, backend, device)
    sinks = as_sinks(sinks, heads)
    centers = None if center is None else _as_center(center, (batch, 1, keys.heads, dim))
    if query_starts is not None:
        starts = as_integers("query_starts", query_starts, (batch + 1,))
        _check_pages(
            page_table, lengths, pages, _checked_counts(query_starts, lengths, queries), left
        )
        arrays = table, counts, starts, centers, sinks
        return _attend_packed(q, pages, *arrays, left=left, settings=settings)
    _check_pages(page_table, lengths, pages, queries, left)
    attend = functools.partial(_attend, left=left, settings=settings)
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
