"""`sparse_table`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from mxfp._arrays import iota
from mxfp.attention._inputs import as_count, as_integers


def sparse_table(
    blocks: ArrayLike,
    lengths: ArrayLike,
    block_table: ArrayLike,
    block_size: int = 128,
    page_size: int = 16,
    stride: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The pages and context lengths with which a paged decode kernel reads only `blocks`.

    Each query becomes a sequence of its own. Its whole blocks come first, in their order, and
    its own block last, so that one length does all the masking. Unused entries are 0.

    Args:
      blocks: [B, T, k] or [B, T, H, k], from `select_blocks`, for each row's newest T tokens.
      lengths: [B], the tokens in each row, the newest included.
      block_table: [B, blocks], where each block lies in the cache.
      stride: pages from one block of the cache to the next; by default, a block's own.

    Returns:
      The pages, with `block_size / page_size` entries for each of `blocks`, and for each row of
      those, the number of tokens to attend to.

    >>> from mxfp.attention import sparse_table
    >>> places = jnp.array([[7, 3, 9, 4, 8, 6]])
    >>> sparse_table(jnp.array([[[5, 1, 2]]]), jnp.array([701]), places, page_size=64)
    (Array([[[ 6,  7, 18, 19, 12, 13]]], dtype=int32), Array([[317]], dtype=int32))
    """
    shape, table_shape = jnp.shape(blocks), jnp.shape(block_table)
    pages, rest = divmod(as_count("block_size", block_size), as_count("page_size", page_size))
    if rest:
        raise ValueError(f"page_size={page_size} must divide block_size={block_size}. Change one.")
    if len(shape) not in (3, 4) or len(table_shape) != 2 or table_shape[0] != shape[0]:
        raise ValueError(
            f"blocks is {shape} and block_table is {table_shape}. Pass [B, T, k] or [B, T, H, k], "
            "and [B, blocks]."
        )
    stride = pages if stride is None else as_count("stride", stride, pages)
    ids = as_integers("blocks", blocks, shape)
    ids = ids if ids.ndim == 4 else ids[:, :, None]
    table = as_integers("block_table", block_table, table_shape)[:, None, None]
    newest = as_integers("lengths", lengths, shape[:1])[:, None, None, None]
    position = newest - shape[1] + lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    own = position // block_size
    is_repeat = jnp.tril(ids[..., None] == ids[..., None, :], -1).any(axis=4)
    is_read = (ids >= 0) & (ids <= own) & (ids < table_shape[1]) & ~is_repeat
    tokens = jnp.where(is_read, jnp.where(ids < own, block_size, position % block_size + 1), 0)
    group = jnp.where(is_read, (ids == own).astype(jnp.int32), 2)
    group, ids = lax.sort((group, ids), dimension=3, num_keys=1, is_stable=True)
    first = jnp.take_along_axis(table, ids, axis=3, mode="clip") * stride
    entries = first[..., None] + iota(pages).reshape(1, 1, 1, 1, -1)
    entries = jnp.where(group[..., None] < 2, entries, 0)
    counts = tokens.sum(axis=3, dtype=jnp.int32).reshape(shape[:-1])
    return entries.reshape(*shape[:-1], shape[-1] * pages), counts
