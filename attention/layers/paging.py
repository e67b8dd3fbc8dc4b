"""How the layers decode from pages.

A sequence's center is kept beside its pages, and so follows them when they are shared or copied.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mxfp._arrays import iota
from mxfp._numerics.encoding import loadable
from mxfp.attention._centers import as_center, less
from mxfp.attention._inputs import as_integers
from mxfp.attention._tokens import rotate
from mxfp.attention.backends.packing import owners
from mxfp.attention.cache.paged import paged_attention, query_counts
from mxfp.attention.cache.pages import KVPages


class PagedBatch(NamedTuple):
    """The sequences of one step, for a layer that decodes from pages. It is a pytree.

    The fields are as in `paged_attention`, so `lengths` count the step's own tokens too. With
    `query_starts`, the layer's input is [1, tokens, features].

    >>> from flax import nnx
    >>> from mxfp.attention import GroupedQueryAttention, PagedBatch
    >>> layer = GroupedQueryAttention(2, 64, rngs=nnx.Rngs(0))
    >>> layer.init_pages(count=4, page_size=16)
    >>> layer(jnp.ones((2, 5, 64)), paged=PagedBatch([[3], [0]], [5, 5])).shape
    (2, 5, 64)
    """

    page_table: ArrayLike
    lengths: ArrayLike
    query_starts: ArrayLike | None = None


class Places(NamedTuple):
    """Where the new tokens of a `batch` belong.

    Attributes:
      starts, held: [B], each row's first new token, and how many old ones it has; or else -1.
      rows, positions: of each token, in the shape of the layer's input. Padding has -1 for both.
    """

    batch: PagedBatch
    table: jax.Array
    starts: jax.Array
    held: jax.Array
    rows: jax.Array
    positions: jax.Array

    @classmethod
    def of(cls, batch: PagedBatch, shape: tuple[int, ...]) -> "Places":
        if not isinstance(batch, PagedBatch):
            raise TypeError(f"paged is a {type(batch).__name__}. Pass a PagedBatch.")
        sizes, tokens = np.shape(batch.page_table), shape[0] * shape[1]
        is_packed = batch.query_starts is not None
        if len(sizes) != 2 or shape[0] != (1 if is_packed else sizes[0]):
            raise ValueError(
                f"The input has {shape[0]} rows, and page_table has shape {sizes}. Pass [rows, "
                "pages], or with query_starts, an input of [1, tokens, features]."
            )
        table = as_integers("page_table", batch.page_table, sizes)
        lengths = as_integers("lengths", batch.lengths, sizes[:1])
        starts = iota(len(table) + 1) * shape[1]
        if is_packed:
            starts = as_integers("query_starts", batch.query_starts, starts.shape)
        counts, starts = query_counts(starts, tokens), starts[:-1]
        held = jnp.where((counts > 0) & (counts <= lengths), lengths - counts, -1)
        rows = owners(starts, jnp.where(held < 0, 0, counts), tokens)
        positions = jnp.where(rows < 0, -1, iota(tokens) + (held - starts)[rows])
        return cls(batch, table, starts, held, rows.reshape(shape), positions.reshape(shape))

    def page_of(self, rows: jax.Array, positions: jax.Array, pages: KVPages) -> jax.Array:
        """The page that has each token, or for none, the first past the pool."""
        entries = self.table.at[rows, positions // pages.page_size]
        ids = entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return jnp.where((ids < 0) | (ids >= pages.count), pages.count, ids)


def _centers_of_rows(
    k: jax.Array, centers: jax.Array, places: Places, pages: KVPages, window: int | None
) -> tuple[jax.Array, jax.Array]:
    """Each row's center, and the `centers` of the pages after this step.

    A row finds its own beside the first page that it reads. Without a window, that never changes.
    """
    rows, held, in_keys = iota(len(places.held)), places.held, pages.in_keys
    first = as_center(k.at[places.starts].get(mode="clip")[..., in_keys:])
    first = jnp.pad(first, [(0, 0), (0, 0), (in_keys, 0)]).astype(centers.dtype)
    seen = 0 * held if window is None else jnp.maximum(held - window + 1, 0)
    page = places.page_of(rows, seen, pages)
    centers = centers.at[jnp.where(seen == held, page, pages.count)].set(first, mode="drop")
    own = centers.at[page].get(mode="fill", fill_value=0)
    if window is not None:
        rows, positions = places.rows.ravel(), places.positions.ravel()
        centers = centers.at[places.page_of(rows, positions, pages)].set(own[rows], mode="drop")
    return own.astype(jnp.float32), centers


def write_and_attend(
    tokens: tuple[jax.Array, jax.Array, jax.Array | None],
    pages: KVPages,
    centers: jax.Array | None,
    places: Places,
    hadamard: bool,
    **options: Any,
) -> tuple[jax.Array, KVPages, jax.Array | None]:
    """The result for q, and the pages and their centers with k and v."""
    (q, k, v), rows, positions = tokens, places.rows.ravel(), places.positions.ravel()
    k, v = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (k, v))
    center = None
    if centers is not None:
        own, centers = _centers_of_rows(k, centers, places, pages, options.get("window"))
        k, center = less(loadable(k), own[rows]), own[:, None]
    if hadamard and pages.format:
        q, k, center = rotate(q), rotate(k[None])[0], jax.tree.map(rotate, center)
    page = places.page_of(rows, positions, pages)
    slots = jnp.where(page < pages.count, page * pages.page_size + positions % pages.page_size, -1)
    pages, (table, lengths, starts) = pages.write(k, v, slots), places.batch
    given = q if starts is None else q[0]
    out = paged_attention(
        given, pages, table, lengths, query_starts=starts, center=center, **options
    )
    return out.reshape(*q.shape[:3], pages.value_dim), pages, centers
