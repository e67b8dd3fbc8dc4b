"""`explain`: which back end a call of attention takes, and why."""

from typing import Any

from mxfp._ops.routing.plan import Plan
from mxfp._pytrees import trace_abstractly
from mxfp.attention import _solve
from mxfp.attention._attention import cached_attention, dot_product_attention
from mxfp.attention.cache.kv_cache import KVCache
from mxfp.attention.cache.paged import paged_attention
from mxfp.attention.cache.pages import KVPages

_BY_STORAGE: dict[type, Any] = {KVCache: cached_attention, KVPages: paged_attention}


def explain(q: Any, k: Any, *args: Any, **options: Any) -> Plan:
    """Says what `dot_product_attention` would do with these arguments, and computes nothing.

    If `k` is a `KVCache` or `KVPages`, they are those of `cached_attention` or `paged_attention`.
    Arrays may be `jax.ShapeDtypeStruct`s.

    >>> from mxfp.attention import explain
    >>> x = jax.ShapeDtypeStruct((1, 4096, 8, 128), jnp.bfloat16)
    >>> explain(x, x, x, is_causal=True, device="TPU v6e").backend
    'tiled'
    """
    seen: list[Any] = []
    token = _solve.observer.set(seen)
    try:
        attend = _BY_STORAGE.get(type(k), dot_product_attention)
        trace_abstractly(attend, q, k, *args, **options)
    finally:
        _solve.observer.reset(token)
    (route,) = seen
    problem = route.problem.tree
    queries, keys = problem.q, problem.k
    sizes = {"batch": problem.batch, "queries": queries.length, "keys": problem.key_count}
    sizes |= {"heads": queries.heads, "kv_heads": keys.heads, "head_dim": keys.dim}
    kinds = queries.kind, keys.kind
    return route.plan(kinds, sizes)
