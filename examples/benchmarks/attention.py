"""Attention beside cuDNN on a GPU, and beside `jax.nn` and ONNX Runtime on a CPU."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks.dot import Shape
from examples.benchmarks.harness import Contender, Timing, close_to, microseconds, print_table, race
from mxfp.attention import KVCache, cached_attention, dot_product_attention

HEADS, KV_HEADS = 32, 8
# How far a token's result may be from the unquantized one.
TOLERANCES = {None: 0.02, "fp8": 0.15, "mxfp8": 0.15, "mxfp4": 0.5, "nvfp4": 0.5}
# ExecuTorch's cases: key heads, old tokens and new tokens, in a cache of 2048.
CPU_CASES = [(8, old, 1) for old in (0, 64, 256, 512, 1024)] + [
    (8, 0, 128),
    (8, 0, 512),
    (32, 256, 1),
]


def random_heads(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def peer(*operands: jax.Array, **options: Any) -> jax.Array:
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(*operands, implementation=implementation, **options)


def each_token_close_to(expected: Any, tolerance: float) -> Callable[[Any], None]:
    def check(actual: Any) -> None:
        for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            ours, theirs = (x.reshape(*x.shape[:2], -1) for x in (ours, theirs))
            # The first query's gradient is zero, and the last key's is nearly so.
            inner = np.s_[:, 1:-1] if isinstance(expected, tuple) else np.s_[:]
            close_to(theirs[inner], tolerance)(ours[inner])

    return check


def print_speeds(title: str, timings: dict[str, Timing]) -> None:
    first = next(iter(timings.values()))
    rows = (
        [
            name,
            microseconds(t.seconds),
            f"{first.seconds / t.seconds:.2f}",
            f"{first.wall_seconds / t.wall_seconds:.2f}",
        ]
        for name, t in timings.items()
    )
    print_table(title, ["", "µs", "x the first", "by wall clock"], rows)


def _flash(title: str, transform: Callable[..., Any], shapes: list[Shape] | None) -> None:
    for batch, length, dim in shapes or [(2, 8192, 128)]:
        operands = tuple(
            random_heads(i, batch, length, n, dim)
            for i, n in enumerate((HEADS, KV_HEADS, KV_HEADS))
        )
        plain = transform(functools.partial(peer, is_causal=True))
        expected = jax.jit(plain)(*operands)
        contenders = [Contender("bf16", plain, operands, each_token_close_to(expected, 0.02))]
        for format in ("fp8", "mxfp8"):
            fn = transform(functools.partial(dot_product_attention, is_causal=True, format=format))
            check = each_token_close_to(expected, 2 * TOLERANCES[format])
            contenders.append(Contender(f"**`{format}`**", fn, operands, check))
        print_speeds(
            f"{title}, B={batch}, T={length}, {HEADS}/{KV_HEADS} heads of {dim}", race(contenders)
        )


def forward(shapes: list[Shape] | None) -> None:
    """Causal attention from bf16; a shape is batch x length x head_dim."""
    _flash("Causal forward", lambda fn: fn, shapes)


def backward(shapes: list[Shape] | None) -> None:
    """The same, forward and backward."""
    _flash("Forward and backward", lambda fn: lambda q, k, v: jax.vjp(fn, q, k, v)[1](q), shapes)


def decode(shapes: list[Shape] | None) -> None:
    """One token over a full cache; a shape is batch x keys x head_dim."""
    for batch, keys, dim in shapes or [(16, 16384, 128)]:
        q = random_heads(0, batch, 1, HEADS, dim)
        k, v = (random_heads(i, batch, keys, KV_HEADS, dim) for i in (1, 2))
        expected = jax.jit(peer)(q, k, v)
        contenders = [Contender("bf16", peer, (q, k, v), each_token_close_to(expected, 0.02))]
        for format, tolerance in TOLERANCES.items():
            cache = KVCache.create(batch, keys, KV_HEADS, dim, format).append(k, v)
            check = each_token_close_to(expected, tolerance)
            contenders.append(Contender(f"**`{format}`**", cached_attention, (q, cache), check))
        print_speeds(
            f"Decode, B={batch}, {keys} keys, {HEADS}/{KV_HEADS} heads of {dim}", race(contenders)
        )


def _cpu_case(kv_heads: int, old: int, new: int) -> list[str]:
    from examples.benchmarks.onnx_attention import group_query_attention

    q, total = random_heads(0, 1, new, HEADS, 128, dtype=jnp.float32), old + new
    k, v = (random_heads(i, 1, 2048, kv_heads, 128, dtype=jnp.float32) for i in (1, 2))
    mask = jnp.arange(2048)[None] <= jnp.arange(old, total)[:, None]
    check = close_to(peer(q, k, v, mask=mask), 1e-4)
    arrays = (np.array(x) for x in (q, k[:, old:total], v[:, old:total]))
    onnx = group_query_attention(
        *arrays, (np.array(k.swapaxes(1, 2)), np.array(v.swapaxes(1, 2))), total
    )

    def time_onnx() -> Timing:
        seconds = timeit.timeit(onnx, number=1)
        return Timing(seconds, seconds)

    cache = KVCache.create(1, 2048, kv_heads, 128, None, jnp.float32).append(
        k[:, :total], v[:, :total]
    )
    timings = race(
        [
            Contender("ours", cached_attention, (q, cache), check),
            Contender(
                "jax.nn", lambda q, k, v, mask: peer(q, k, v, mask=mask), (q, k, v, mask), check
            ),
            Contender("onnx", onnx, (), check, time_onnx),
        ]
    )
    return [
        f"{HEADS}/{kv_heads}",
        str(old),
        str(new),
        *(microseconds(t.seconds) for t in timings.values()),
    ]


def cpu(shapes: list[Shape] | None) -> None:
    """ExecuTorch's float32 cases; a shape is key heads x old tokens x new tokens."""
    header = [
        "heads",
        "old tokens",
        "new tokens",
        "**`cached_attention`**",
        "`jax.nn`",
        "ONNX Runtime",
    ]
    print_table(
        "µs for a cache of 2048", header, (_cpu_case(*case) for case in shapes or CPU_CASES)
    )
