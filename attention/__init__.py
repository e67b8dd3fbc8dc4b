"""Quantized attention, a quantized KV cache, and the layers on top."""

from mxfp import _pickles
from mxfp.attention._attention import cached_attention, dot_product_attention
from mxfp.attention._explain import explain
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.paged import paged_attention
from mxfp.attention.cache.pages import KVPages
from mxfp.attention.layers.attention_fn import attention_fn
from mxfp.attention.layers.block_sparse import BlockSparseAttention
from mxfp.attention.layers.grouped_query import GroupedQueryAttention
from mxfp.attention.layers.latent import LatentAttention
from mxfp.attention.layers.paging import PagedBatch
from mxfp.attention.sparse.pages import sparse_table
from mxfp.attention.sparse.scores import block_scores
from mxfp.attention.sparse.selection import select_blocks

__all__ = [
    "BlockSparseAttention",
    "GroupedQueryAttention",
    "KVCache",
    "KVPages",
    "LatentAttention",
    "PagedBatch",
    "attention_fn",
    "block_scores",
    "cached_attention",
    "dot_product_attention",
    "explain",
    "paged_attention",
    "select_blocks",
    "sparse_table",
]
_pickles.use_public_names(__name__)
