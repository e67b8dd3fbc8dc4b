"""Attention beside cuDNN on a GPU, and beside `jax.nn` and ONNX Runtime on a CPU."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks import models
from examples.benchmarks.harness import Contender, Race, Timing, Work, close_to, nbytes, random
from mxfp.attention import (
    KVCache,
    KVPages,
    cached_attention,
    dot_product_attention,
    paged_attention,
)

HEADS, KV_HEADS = 32, 8
# How far a token's result may be from the unquantized one.
TOLERANCES = {"fp8": 0.15, "mxfp8": 0.15, "mxfp4": 0.5, "nvfp4": 0.5, None: 0.02}
# ExecuTorch's cases: key heads, old tokens and new tokens.
CPU_CASES = [(8, old, 1) for old in (0, 64, 256, 512, 1024)]
CPU_CASES += [(8, 0, 128), (8, 0, 512), (32, 256, 1)]
CPU_CAPACITY = 2048


def each_token_close_to(expected: Any, tolerance: float) -> Callable[[Any], None]:
    # The first query's gradient is zero, and the last key's is nearly so.
    inner = np.s_[:, 1:-1] if isinstance(expected, tuple) else np.s_[:]

    def by_token(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1)[inner], tree)

    return lambda actual: close_to(by_token(expected), tolerance)(by_token(actual))


def _causal(batch: int, length: int, dim: int, with_backward: bool) -> Race:
    def job(attention: Callable[..., jax.Array], **options: Any) -> Callable[..., Any]:
        fn = functools.partial(attention, is_causal=True, **options)
        return (lambda q, k, v: jax.vjp(fn, q, k, v)[1](q)) if with_backward else fn

    heads = HEADS, KV_HEADS, KV_HEADS
    operands = tuple(random(i, batch, length, n, dim) for i, n in enumerate(heads))
    expected = jax.jit(job(models.attention))(*operands)
    flops = 2 * batch * HEADS * length**2 * dim
    work = Work(nbytes(operands, expected), flops, 2.5 * flops * with_backward)
    contenders = [
        Contender(
            "bf16, cuDNN", job(models.attention), operands, each_token_close_to(expected, 0.02)
        )
    ]
    for format in ("fp8", "mxfp8"):
        fn = job(dot_product_attention, format=format)
        check = each_token_close_to(expected, 2 * TOLERANCES[format])
        contenders.append(Contender(f"`{format}`", fn, operands, check, work))
    sizes = f"causal, B={batch}, T={length}, {HEADS}/{KV_HEADS} heads of {dim}"
    return Race(sizes + ", with gradients" * with_backward, contenders)


def forward(batch: int, length: int, dim: int) -> Race:
    """Causal attention from bf16: batch x length x head_dim."""
    return _causal(batch, length, dim, with_backward=False)


def backward(batch: int, length: int, dim: int) -> Race:
    """The same, forward and backward."""
    return _causal(batch, length, dim, with_backward=True)


def decode(batch: int, keys: int, dim: int) -> Race:
    """One token over a full cache: batch x keys x head_dim."""
    q = random(0, batch, 1, HEADS, dim)
    k, v = (random(i, batch, keys, KV_HEADS, dim) for i in (1, 2))
    expected = jax.jit(models.attention)(q, k, v)
    contenders = [
        Contender("bf16, cuDNN", models.attention, (q, k, v), each_token_close_to(expected, 0.02))
    ]
    for format, tolerance in TOLERANCES.items():
        args = q, KVCache.create(batch, keys, KV_HEADS, dim, format).append(k, v)
        name, check = f"`{format}`" if format else "bf16", each_token_close_to(expected, tolerance)
        contenders.append(Contender(name, cached_attention, args, check, Work(nbytes(args))))
    return Race(f"B={batch}, {keys} keys, {HEADS}/{KV_HEADS} heads of {dim}", contenders)


def paged(batch: int, keys: int, page_size: int) -> Race:
    """One token over fp8 pages in a random order, beside a cache: batch x keys x page_size."""
    q = random(0, batch, 1, HEADS, 128)
    k, v = (random(i, batch, keys, KV_HEADS, 128) for i in (1, 2))
    cache = KVCache.create(batch, keys, KV_HEADS, 128).append(k, v)
    entries, token = -(-keys // page_size), np.arange(keys)
    table = np.random.default_rng(0).permutation(batch * entries).reshape(batch, entries)
    slots = table[:, token // page_size] * page_size + token % page_size
    pages = KVPages.create(table.size, page_size, KV_HEADS, 128)
    centered = k - cache.center.astype(k.dtype)
    pages = pages.write(*(x.reshape(-1, KV_HEADS, 128) for x in (centered, v)), slots.ravel())
    args = q, pages, jnp.asarray(table), cache.lengths
    check = each_token_close_to(cached_attention(q, cache), 0.02)
    contenders = [
        Contender("`KVCache`", cached_attention, (q, cache), check),
        Contender("`KVPages`", paged_attention, args, check, Work(nbytes(args))),
    ]
    return Race(f"B={batch}, {keys} keys in pages of {page_size}, `fp8`", contenders)


def on_cpu(kv_heads: int, old: int, new: int) -> Race:
    """ExecuTorch's float32 cases, for a CPU: key heads x old tokens x new tokens."""
    from examples.benchmarks.onnx_attention import group_query_attention

    q, total = random(0, 1, new, HEADS, 128, dtype=jnp.float32), old + new
    k, v = (random(i, 1, CPU_CAPACITY, kv_heads, 128, dtype=jnp.float32) for i in (1, 2))
    mask = jnp.arange(CPU_CAPACITY)[None] <= jnp.arange(old, total)[:, None]
    padded = functools.partial(models.attention, mask=mask)
    check = close_to(padded(q, k, v), 1e-4)
    arrays = (np.array(x) for x in (q, k[:, old:total], v[:, old:total]))
    onnx = group_query_attention(*arrays, tuple(np.array(x.swapaxes(1, 2)) for x in (k, v)), total)
    cache = KVCache.create(1, CPU_CAPACITY, kv_heads, 128, None, jnp.float32)
    contenders = [
        Contender("`jax.nn`", padded, (q, k, v), check),
        Contender("ours", cached_attention, (q, cache.append(k[:, :total], v[:, :total])), check),
        Contender(
            "ONNX Runtime",
            onnx,
            (),
            check,
            timer=lambda: Timing(*[timeit.timeit(onnx, number=1)] * 2),
        ),
    ]
    return Race(f"{HEADS}/{kv_heads} heads, {old} old and {new} new tokens", contenders)
