"""Block selection beside `lax.top_k`, and block-sparse decode beside dense attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mxfp
from examples.benchmarks.attention import each_token_close_to, peer, print_speeds, random_heads
from examples.benchmarks.dot import Shape
from examples.benchmarks.harness import Contender, race
from mxfp.attention import KVCache, block_scores, cached_attention, select_blocks

K, BLOCK, HEADS, KV_HEADS = 16, 128, 64, 4


def selection(shapes: list[Shape] | None) -> None:
    """The best blocks of each row; a shape is rows x blocks x k."""
    for rows, blocks, k in shapes or [(256, 74, K), (256, 1024, K)]:
        scores, visible = random_heads(0, rows, blocks, dtype=jnp.float32), jnp.full(rows, blocks)
        expected = np.argsort(-np.asarray(scores), kind="stable")[:, :k]
        check = functools.partial(np.testing.assert_array_equal, desired=expected)
        contenders = [
            Contender("`lax.top_k`", lambda x, k=k: jax.lax.top_k(x, k)[1], (scores,), check),
            Contender(
                "**`select_blocks`**",
                lambda x, n, k=k: select_blocks(x, k, n, 0, 0),
                (scores, visible),
                check,
            ),
        ]
        print_speeds(f"{k} of {blocks} blocks, in {rows} rows", race(contenders))


def _attend(q: jax.Array, cache: KVCache, index_q: jax.Array, index_k: Any) -> jax.Array:
    visible = (cache.lengths[:, None, None] + BLOCK - 1) // BLOCK
    blocks = select_blocks(block_scores(index_q, index_k, cache.lengths), K, visible)
    return cached_attention(q, cache, blocks=blocks)


@jax.jit
def _expected(
    q: jax.Array, k: jax.Array, v: jax.Array, index_q: jax.Array, index_k: jax.Array
) -> jax.Array:
    """The same, by a sort and a gather."""
    scores = jnp.einsum(
        "bhd,bsd->bhs",
        index_q[:, 0],
        index_k,
        precision="highest",
        preferred_element_type=jnp.float32,
    )
    best = scores.reshape(*scores.shape[:2], -1, BLOCK).max(axis=3).at[..., -1].set(jnp.inf)
    tokens = jnp.argsort(-best)[..., :K, None] * BLOCK + jnp.arange(BLOCK)
    at = tokens.reshape(len(q), KV_HEADS, -1).mT[..., None]
    return jax.nn.dot_product_attention(
        q, jnp.take_along_axis(k, at, 1), jnp.take_along_axis(v, at, 1)
    )


def decode(shapes: list[Shape] | None) -> None:
    """Score, select and attend, over an fp8 cache; a shape is batch x keys x head_dim."""
    for batch, keys, dim in shapes or [(16, 131072, 128)]:
        q, index_q = (random_heads(i, batch, 1, n, dim) for i, n in enumerate((HEADS, KV_HEADS)))
        k, v = (random_heads(i, batch, keys, KV_HEADS, dim) for i in (2, 3))
        index, cache = (
            random_heads(4, batch, keys, dim),
            KVCache.create(batch, keys, KV_HEADS, dim).append(k, v),
        )
        # On random data the result is a small mean, beside which fp8's noise is large.
        dense = each_token_close_to(cached_attention(q, cache), 0.25)
        contenders = [Contender("dense bf16", peer, (q, k, v), dense)]
        for format in (None, "fp8"):
            stored: Any = mxfp.quantize(index, format) if format else index
            floats = stored.dequantize(jnp.float32) if format else index
            check = each_token_close_to(_expected(q, k, v, index_q, floats), 0.15)
            name = f"**sparse, {format or 'bf16'} index**"
            contenders.append(Contender(name, _attend, (q, cache, index_q, stored), check))
        print_speeds(f"B={batch}, {keys} keys, {HEADS}/{KV_HEADS} heads of {dim}", race(contenders))
