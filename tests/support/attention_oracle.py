"""Attention and its gradients in NumPy's float64, sharing no code with the library."""

import numpy as np
import scipy.sparse.csgraph

from tests.support.oracle import f64, fake_quantize


def rounded(x, format):
    """`x` quantized for each token and head."""
    if format != "nvfp4":
        return fake_quantize(x, format)
    return np.apply_along_axis(fake_quantize, -1, np.asarray(x), format)


def as_center(k):
    k = np.where(np.isfinite(f64(k)), f64(k), 0)
    peak, size = np.abs(k).max(-1, keepdims=True), np.sqrt((k**2).mean(-1, keepdims=True))
    return k * (peak <= 1024) * ((size > 1.25) | (peak < 4 * size))


def less(k, center):
    return (f64(k) - center).astype(k.dtype)


def less_first(k):
    """Keys [..., S, K, H] as a cache has them before it rounds them."""
    return less(k, as_center(k[..., :1, :, :]))


def centers(q, k, **options):
    """Of each query and each key: the first key that it is linked to by what queries see."""
    (batch, length, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    if "mask" in options or {"bias", "segment_ids"} <= options.keys():
        seen = visible(batch, length, keys, **options | {"chosen": True})
        seen = seen & (options.get("bias", 0) > -1e8)
    elif "segment_ids" in options:
        seen = visible(batch, length, keys, segment_ids=options["segment_ids"])
    else:
        first = np.argmax(np.ravel(options.get("bias", 0))[:keys] > -1e8)  # After any padding.
        return [as_center(k[:, first, None]).repeat(n, axis=1) for n in (length, keys)]
    seen = np.broadcast_to(seen, (batch, heads, length, keys))
    seen = seen.reshape(batch, kv_heads, -1, length, keys).any(axis=2)
    firsts = np.zeros((batch, keys + length, kv_heads), int)
    for row, head in np.ndindex(batch, kv_heads):
        links = np.pad(seen[row, head], ((keys, 0), (0, length)))
        names = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
        firsts[row, :, head] = np.unique(names, return_index=True)[1][names].clip(max=keys - 1)
    each = as_center(np.take_along_axis(np.asarray(k), firsts[..., None], axis=1))
    return each[:, keys:], each[:, :keys]


def as_flash_rounds(q, k, v, format):
    """Floats as that kernel rounds them. "fp8" values take their tile's first token's mantissa."""
    if format not in ("fp8", "mxfp8"):
        return as_formats_round(q, k, v, format)
    q, k, v = (np.asarray(x, np.float32) for x in (q, k, v))
    first = np.abs(v[:, ::128]).max(-1, keepdims=True).repeat(128, axis=1)[:, : v.shape[1]]
    factor = 0.4375 / np.frexp(np.where(first > 0, first, 1))[0] if format == "fp8" else 1
    return rounded(q, "mxfp8"), rounded(k, "mxfp8"), rounded(v * factor, "mxfp8") / factor


def as_formats_round(q, k, v, format):
    return [rounded(x, format) for x in (q, k, v)]


def visible(batch, length, keys, offsets=0, is_causal=False, local_window_size=None, **options):
    """[B, 1, T, S] for `dot_product_attention`'s options. `chosen` stands for blocks."""
    rows, columns = np.arange(length)[None, :, None], np.arange(keys)[None, None]
    ahead = columns - rows - np.reshape(offsets, (-1, 1, 1))
    seen = np.ones((batch, length, keys), bool) & ((ahead <= 0) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        seen &= (-left <= ahead) & (ahead <= right)
    for name, indices in ("query_seq_lengths", rows), ("key_value_seq_lengths", columns):
        seen &= indices < np.reshape(options.get(name, np.inf), (-1, 1, 1))
    if "segment_ids" in options:
        ids = options["segment_ids"]
        own, others = ids if isinstance(ids, tuple) else (ids, ids)
        seen &= own[:, :, None] == others[:, None]
    return seen[:, None] & options.get("mask", True) & options.get("chosen", True)


def attention(q, k, v, format=None, cotangent=None, rounds=as_formats_round, **options):
    """The result; or with a `cotangent`, the gradients in q, k, v, the bias and the sinks."""
    center = np.zeros(q.shape)
    if format and options.get("center", True):
        of_queries, of_keys = centers(q, k, **options)
        k, center = less(k, of_keys), of_queries.repeat(q.shape[2] // k.shape[2], axis=2)
    shifts, center = (f64(q) * center).sum(-1).mT[..., None], center.swapaxes(1, 2)
    q, k, v = (x.swapaxes(1, 2) for x in rounds(q, k, v, format))
    (batch, heads, length, dim), kv_heads = q.shape, k.shape[1]
    k, v = (np.repeat(x, heads // kv_heads, axis=1) for x in (k, v))
    scale, cap = options.get("scale", dim**-0.5), options.get("softcap")
    scores = (q @ k.mT + shifts) * scale
    capped = cap * np.tanh(scores / cap) if cap else scores
    seen = visible(batch, length, k.shape[2], **options)
    logits = np.where(seen, capped + options.get("bias", 0), -np.inf)
    sinks = f64(options.get("sinks", [-np.inf] * heads))[:, None, None]
    top = np.maximum(logits.max(-1, keepdims=True, initial=-1e300), sinks)
    total = np.exp(logits - top).sum(-1, keepdims=True) + np.exp(sinks - top)
    weights = np.exp(logits - top) / np.where(total, total, 1)
    if cotangent is None:
        return (weights @ v).swapaxes(1, 2)
    pull = f64(cotangent).swapaxes(1, 2)
    mean = (pull * (weights @ v)).sum(-1, keepdims=True)
    d_logits = weights * (pull @ v.mT - mean)
    d_scores = d_logits * scale * (1 - (capped / cap) ** 2 if cap else 1)
    d_k, d_v = (
        x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2)
        for x in (d_scores.mT @ q, weights.mT @ pull)
    )
    d_sinks = -((1 - weights.sum(-1, keepdims=True)) * mean).sum((0, 2, 3))
    d_q = d_scores @ k + d_scores.sum(-1, keepdims=True) * center
    return *(x.swapaxes(1, 2) for x in (d_q, d_k, d_v)), d_logits, d_sinks


def assert_rows_close(actual, expected, tolerance):
    """Holds each element to a share of its row's largest, so that no bad row can hide."""
    actual = f64(actual)
    assert actual.shape == expected.shape
    np.testing.assert_array_less(
        np.abs(actual - expected),
        tolerance * np.abs(expected).max(-1, keepdims=True) + 1e-30 + 0 * actual,
    )
