"""Quantized attention, a quantized KV cache, and the layers on top."""

from mxfp.attention._attention import cached_attention, dot_product_attention
from mxfp.attention._cache import KVCache
from mxfp.attention._explain import Plan, explain
from mxfp.attention._flax import attention_fn
from mxfp.attention._latent import LatentAttention
from mxfp.attention._layers import GroupedQueryAttention

__all__ = [
    "GroupedQueryAttention",
    "KVCache",
    "LatentAttention",
    "Plan",
    "attention_fn",
    "cached_attention",
    "dot_product_attention",
    "explain",
]
