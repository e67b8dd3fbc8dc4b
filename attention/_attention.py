"""`dot_product_attention` and `cached_attention`."""

import dataclasses
import math
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from mxfp._arrays import iota
from mxfp._numerics.encoding import loadable
from mxfp._numerics.formats import FORMATS, Format, FormatLike
from mxfp._numerics.inputs import as_floats, as_operand
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._ops.routing.precision import asks_for_highest
from mxfp.attention._centers import Centers, centered, centers_at
from mxfp.attention._inputs import (
    as_count,
    as_heads,
    as_integers,
    check_heads,
    for_each_score,
    rotated,
)
from mxfp.attention._sharding import sharded_like
from mxfp.attention._solve import Call, Operands, solve
from mxfp.attention._tokens import Tokens, as_token_format, rotate
from mxfp.attention.backends.groups import find_groups
from mxfp.attention.backends.protocol import Visibility
from mxfp.attention.cache.kv_cache import KVCache, newest_tokens, through_the_ring


def _numbers(scale: Any, softcap: Any, head_dim: int) -> tuple[float, float | None]:
    if any(isinstance(x, jax.core.Tracer) for x in (scale, softcap)):
        raise TypeError(
            f"scale={scale} and softcap={softcap} must be known while tracing. "
            "Pass Python numbers, and multiply q by a scale that is learned."
        )
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap={softcap} must be positive and finite. For no cap, pass None.")
    scale = max(head_dim, 1) ** -0.5 if scale is None else float(scale)
    return scale, float(softcap) if softcap else None


def as_sinks(sinks: ArrayLike | None, heads: int) -> jax.Array | None:
    if sinks is None:
        return None
    sinks = as_floats("sinks", sinks)
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks has shape {sinks.shape}, but q has {heads} heads. Pass one for each."
        )
    return sinks.astype(jnp.float32)


def _mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask has dtype {mask.dtype}, but must be bool. Pass floats to add as bias=."
        )
    return for_each_score("mask", mask, shape)


def _pair(name: str, entries: Any) -> Any:
    if len(entries) != 2:
        raise ValueError(f"{name} has {len(entries)} entries. Pass a pair, or one entry for both.")
    return entries


def _segments(ids: Any, batch: int, length: int, keys: int) -> tuple[jax.Array, jax.Array] | None:
    if ids is None:
        return None

    def low_bits(x: Any) -> jax.Array:  # Ids may be hashes, which saturating would make equal.
        x = jnp.asarray(x)
        return x.astype(jnp.int32) if jnp.issubdtype(x.dtype, jnp.integer) else x

    own, others = map(low_bits, _pair("segment_ids", ids if isinstance(ids, tuple) else (ids, ids)))
    return (
        as_integers("segment_ids", own, (batch, length)),
        as_integers("the keys' segment_ids", others, (batch, keys)),
    )


def as_window(size: Any, is_causal: bool) -> tuple[int | None, int | None]:
    sides = _pair("local_window_size", size if isinstance(size, tuple | list) else (size, size))
    left, right = (
        None if n is None else min(as_count("local_window_size", n, 0), 2**30) for n in sides
    )
    return left, 0 if is_causal else right


def _with_blocks(
    visibility: Visibility, blocks: ArrayLike | None, size: int, shape: tuple[int, ...], keys: int
) -> Visibility:
    """`shape` is the batch, the queries and the key heads."""
    if blocks is None:
        return visibility
    size, given = as_count("block_size", size), jnp.shape(blocks)
    if len(given) != 4 or given[:2] != shape[:2] or given[2] not in (1, shape[2]) or not given[3]:
        raise ValueError(
            f"blocks has shape {given}, but must be {shape} and then k: ids for each query and "
            "key head, or with one head for all. Pass the result of select_blocks."
        )
    ids = as_integers("blocks", blocks, given)
    high = visibility.bounds(iota(shape[1]), keys)[1]
    ids = jnp.where((ids >= 0) & (ids <= (high[..., None, None] - 1) // size), ids, -1)
    ids = jnp.sort(ids, axis=3, descending=True)
    is_repeat = ids == lax.pad(ids, jnp.int32(-1), [(0, 0, 0)] * 3 + [(1, -1, 0)])
    ids = jnp.sort(jnp.where(is_repeat, -1, ids), axis=3, descending=True)
    return dataclasses.replace(
        visibility, blocks=jnp.broadcast_to(ids, (*shape, given[3])), block_size=size
    )


def as_visibility(
    scores: tuple[int, ...],
    mask: ArrayLike | None,
    segment_ids: Any,
    query_seq_lengths: ArrayLike | None,
    key_value_seq_lengths: ArrayLike | None,
    is_causal: bool,
    local_window_size: Any = None,
) -> Visibility:
    """Of `dot_product_attention`'s options, for `scores` of [B, N, T, S]."""
    batch, _, length, keys = scores
    query_lengths, key_lengths = (
        None if x is None else as_integers(f"{name}_seq_lengths", x, (batch,))
        for name, x in (("query", query_seq_lengths), ("key_value", key_value_seq_lengths))
    )
    left, right = as_window(local_window_size, is_causal)
    segments = _segments(segment_ids, batch, length, keys)
    arrays = _mask(mask, scores), segments, query_lengths, key_lengths
    shares_ids = segments is not None and not isinstance(segment_ids, tuple)
    return Visibility(*arrays, left=left, right=right, shares_ids=shares_ids)


@jax.jit(static_argnums=(3, 4))
def _find_centers(
    k: jax.Array, visibility: Visibility, bias: jax.Array | None, length: int, shifts_count: bool
) -> Centers:
    def find(k: jax.Array, visibility: Visibility, bias: jax.Array | None) -> Any:
        groups = find_groups(visibility, bias, (k.shape[0], length, *k.shape[1:3]))
        return groups.keys, centers_at(k, groups.queries) if shifts_count else None

    firsts, vectors = sharded_like(k, find, *lax.stop_gradient((k, visibility, bias)))
    return Centers(firsts, None if vectors is None else vectors.swapaxes(1, 2), pending=True)


def less_centers(k: jax.Array, visibility: Visibility) -> jax.Array:
    """The keys of self-attention, as `dot_product_attention` centers them."""
    if 0 in k.shape:
        return k
    firsts = _find_centers(k, visibility, None, k.shape[1], False).firsts
    return sharded_like(k, centered, k, firsts)


def _rotated_keys(k: Any, centers: Centers, format: Format | None) -> tuple[jax.Array, Centers]:
    """They are centered first, since a rotation is rounded to their dtype."""
    if not centers.pending:
        return rotated("k", k, format), centers
    k, vectors = sharded_like(k, centered, k, centers.firsts), centers.vectors
    return rotate(k), Centers(vectors=None if vectors is None else rotate(vectors))


def dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    blocks: ArrayLike | None = None,
    block_size: int = 128,
    format: FormatLike | None = "fp8",
    query_format: FormatLike | EllipsisType | None = ...,
    hadamard: bool = False,
    center: bool = True,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, with q, k and v quantized for each token and head.

    The arguments up to `local_window_size` mean what they do there, but a query that sees no
    key gives 0. Gradients (reverse mode) pass straight through the rounding.

    The flash kernel rounds floats under scales of its own, so its bits differ from `quantize`'s,
    and in an MX format it folds all of a token's blocks. A gradient's last bits may depend on later
    tokens. `jax.default_matmul_precision("highest")` keeps the format's own scales, and QTensors
    keep each token's. Unquantized, with small offsets in the keys and few keys for each query,
    `cudnn`'s gradient of q can be 0.7% off, where `jax.nn`'s is under 0.3%.

    With `segment_ids`, the center is each segment's first key, and with a `mask` the first of each
    group that queries see together. With only a `bias`, left padding must have one of -4096 or
    less. A first key is no center if it has a channel over 1024, or looks like an attention sink.

    Args:
      q, k, v: [B, T, N, H], [B, S, K, H] and [B, S, K, Hv], where K divides N. They are floats,
        for which B is optional, or QTensors, which are used as they are.
      segment_ids: [B, T], or a pair for the queries and the keys. A query sees its own segment.
        Only an id's low 32 bits count.
      softcap: bounds the scores by `softcap * tanh(score / softcap)`, before the bias.
      sinks: [N] logits that join each head's softmax, and have no value.
      blocks, block_size: as in `cached_attention`.
      format: "fp8", "mxfp8", another format with blocks within a head, or None for floats.
      query_format: what q is rounded to, if not `format`. None leaves it alone.
      hadamard: rotate q and k first, which spreads their outliers and cancels in the scores.
      center: round each key less the first key of its sequence, so that an offset which they share
        costs no accuracy. It applies to floats with a `format`.
      backend: "auto", or one that must run: "hopper", "ampere", "cudnn", "tiled", "reference".
      device: as in `quantized_dot`.

    Returns:
      [B, T, N, Hv], in q's dtype.

    >>> from mxfp.attention import dot_product_attention
    >>> q, kv = jnp.ones((1, 5, 8, 64)), jnp.ones((1, 5, 2, 64))
    >>> dot_product_attention(q, kv, kv, is_causal=True).shape
    (1, 5, 8, 64)
    """
    q, k, v = as_operand("q", q), as_operand("k", k), as_operand("v", v)
    if is_unbatched := all(isinstance(x, jax.Array) and x.ndim == 3 for x in (q, k, v)):
        q, k, v = q[None], k[None], v[None]
    q, k, v = as_heads("q", q), as_heads("k", k), as_heads("v", v)
    (batch, keys, kv_heads, head_dim), (_, length, heads, _) = k.shape, q.shape
    check_heads(q.shape, batch, kv_heads, head_dim)
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"k is {k.shape} and v is {v.shape}. Give them the same batch, length and heads."
        )
    scores, format = (batch, heads, length, keys), as_token_format(format)
    if bias is not None:
        bias = for_each_score("bias", as_floats("bias", bias), scores)
    lengths = query_seq_lengths, key_value_seq_lengths
    visibility = as_visibility(scores, mask, segment_ids, *lengths, is_causal, local_window_size)
    visibility = _with_blocks(visibility, blocks, block_size, (batch, length, kv_heads), keys)
    numbers, sinks = _numbers(scale, softcap, head_dim), as_sinks(sinks, heads)
    query_format = format if query_format is ... else as_token_format(query_format)
    centers = Centers()
    if center and format and not isinstance(k, QTensor) and 0 not in (*scores, head_dim):
        k = loadable(k)
        centers = _find_centers(k, visibility, bias, length, bool(softcap) or sinks is not None)
    if hadamard:
        q, (k, centers) = rotated("q", q, format), _rotated_keys(k, centers, format)
    bias = None if bias is None else bias.astype(jnp.float32)
    operands = Operands(q, k, v, bias, sinks, visibility, centers)
    may_fold = (
        format in (FORMATS["fp8"], FORMATS["mxfp8"])
        and query_format == format
        and not any(isinstance(x, QTensor) for x in (q, k, v))
    )
    placement, precise = Placement.of(device, operands), asks_for_highest(None)
    call = Call(query_format, format, *numbers, v.shape[3], backend, placement, precise, may_fold)
    out = solve(call, operands)
    return out[0] if is_unbatched else out


def cached_attention(
    q: Any,
    cache: KVCache,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    blocks: ArrayLike | None = None,
    block_size: int = 128,
    *,
    query_format: FormatLike | EllipsisType | None = ...,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """Causal attention of a cache's newest tokens: a prompt, a chunk of one, or a decode step.

    It means what ONNX Runtime's GroupQueryAttention does, and its time follows the live length.

    On Hopper, a prompt makes one pass over the whole capacity, to transpose the values. On other
    GPUs the decode kernel reads it, unless the values are wider than 128.

    Args:
      q: [B, T, Hq, D], for the newest T tokens, which were appended already. If the last
        `append` had T tokens, q is padded as they were, and the padding gives 0.
      window: how many tokens a query sees, its own included. By default, a ring's own window.
      blocks: [B, T, Hkv or 1, k], the ids of the only blocks of `block_size` tokens that each
        query reads. An id that is repeated, negative or past the query is ignored.
      query_format: what q is rounded to: by default the cache's format; None leaves it alone.
      scale, softcap, sinks, backend, device: as in `dot_product_attention`.

    Returns:
      [B, T, Hq, value_dim], in q's dtype; NaN in a row that has `overflowed`.

    >>> from mxfp.attention import KVCache, cached_attention
    >>> q, kv = jnp.ones((1, 1, 8, 64)), jnp.ones((1, 1, 2, 64))
    >>> cached_attention(q, KVCache.create(1, 256, 2, 64).append(kv, kv)).shape
    (1, 1, 8, 64)
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}, not a KVCache. Use KVCache.create.")
    q, keys = as_heads("q", q), cache.stored_keys
    check_heads(q.shape, len(cache.lengths), keys.heads, keys.dim)
    left = keys_before(cache.window if window is None else window)
    visibility = newest_tokens(cache, q.shape[1])
    visibility = dataclasses.replace(visibility, left=left, invalid_rows=cache.overflowed)
    if cache.window is not None:
        if blocks is not None:
            raise ValueError(f"blocks cannot index a ring, {cache}. Create it without a window.")
        visibility = through_the_ring(cache, visibility)
    visibility = _with_blocks(
        visibility, blocks, block_size, (*q.shape[:2], keys.heads), keys.length
    )
    center = cache.stored_center
    if cache.hadamard:
        q, center = rotated("q", q, cache.format), None if center is None else rotate(center)
    settings = Settings(scale, softcap, query_format, cache.value_dim, backend, device)
    return attend_to_stored(q, keys, cache.stored_values, center, sinks, visibility, settings)


def keys_before(window: int | None) -> int | None:
    return None if window is None else min(as_count("window", window), 2**30) - 1


class Settings(NamedTuple):
    """The options of attention over a cache or over pages, as the user gave them."""

    scale: float | None
    softcap: float | None
    query_format: FormatLike | EllipsisType | None
    value_dim: int
    backend: str
    device: DeviceLike | None


def attend_to_stored(
    q: Any,
    keys: Tokens,
    values: Tokens | None,
    center: jax.Array | None,
    sinks: ArrayLike | None,
    visibility: Visibility,
    settings: Settings,
) -> jax.Array:
    """`center` [B, K, 1, H] is what each row's keys lack."""
    scale, softcap, query_format, value_dim, backend, device = settings
    query_format = keys.format if query_format is ... else as_token_format(query_format)
    numbers, sinks = _numbers(scale, softcap, keys.dim), as_sinks(sinks, q.shape[2])
    centers = Centers(vectors=center if softcap or sinks is not None else None)
    operands = Operands(q, keys, values, None, sinks, visibility, centers)
    placement, precise = Placement.of(device, operands), asks_for_highest(None)
    call = Call(query_format, None, *numbers, value_dim, backend, placement, precise)
    return solve(call, operands)
