import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import KVCache, cached_attention, dot_product_attention
from tests.attention import oracle

X = np.random.default_rng(0).normal(size=(2, 4, 2, 32)).astype(np.float32)
create = functools.partial(KVCache.create, 2, 6, 2, 32)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_each_token_is_quantized_alone(format):
    small, large = X[:, :1], 1000 * X[:, 1:2]
    cache = create(format).append(small, small).append(large, large)
    both = np.hstack([small, large])
    for stored in (cache.keys, cache.values):
        assert (stored.shape, stored.format.name) == ((2, 6, 2, 32), format)
        assert_allclose(
            stored.dequantize("float32")[:, :2], oracle.rounded(both, format), rtol=1e-6
        )


def test_a_step_is_traced_once_and_works_in_place():
    traces = []

    @jax.jit(donate_argnums=0)
    def step(cache, x):
        traces.append(x)
        cache = cache.append(x, x)
        return cache, cached_attention(x, cache)

    cache = KVCache.create(2, 2**15, 2, 32)
    for t in range(4):
        cache, out = step(cache, X[:, t : t + 1])
    assert len(traces) == 1
    oracle.assert_rows_close(out, oracle.attention(X, X, X, "fp8", is_causal=True)[:, 3:], 5e-3)
    memory = step.lower(cache, X[:, :1]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.nbytes / 10 < memory.alias_size_in_bytes


def test_a_full_row_loses_nothing():
    cache = create(None, jnp.float32).append(X, X, np.array([4, 1]))
    with pytest.raises(ValueError, match=r"Row 0 would hold 8 .* capacity is 6"):
        cache.append(X, X)
    with pytest.raises(ValueError, match="capacity is 6"):
        jax.jit(KVCache.append)(cache, np.hstack([X, X]), np.hstack([X, X]))
    after = jax.jit(KVCache.append)(cache, X, X)
    assert (after.overflowed.tolist(), after.lengths.tolist()) == ([True, False], [4, 5])
    assert_array_equal(after.keys[0], cache.keys[0])
    assert np.isnan(cached_attention(X, after)).mean(axis=(1, 2, 3)).tolist() == [1, 0]


def test_queries_are_the_newest_tokens_however_those_came():
    cache = create().append(X[:, :3], X[:, :3]).append(*[mxfp.quantize(X[:, 3:], "fp8")] * 2)
    expected = oracle.attention(X, X, X, "fp8", is_causal=True)
    oracle.assert_rows_close(cached_attention(X, cache), expected, 5e-3)


def test_a_rotated_cache_agrees_with_rotated_attention():
    cached = cached_attention(X, create(hadamard=True).append(X, X))
    whole = dot_product_attention(X, X, X, is_causal=True, hadamard=True)
    assert_allclose(cached, whole, atol=5e-3)


def test_gradients_pass_through_an_unquantized_cache():
    def attend(q, k):
        cache = create(None, jnp.float32, value_dim=8, values_in_keys=True)
        return cached_attention(q, cache.append(k))

    d_q, d_k, d_v = oracle.attention(X, X, X[..., :8], None, X[..., :8], is_causal=True)[:3]
    d_k[..., :8] += d_v
    assert_allclose(jax.vjp(attend, X, X)[1](X[..., :8]), (d_q, d_k), atol=5e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: KVCache.create(1, 0, 1, 8), "capacity=0"),
        (lambda: create("fp8_tensor"), "between tokens"),
        (lambda: create().append(X[..., :8], X), r"\(2, 4, 2, 32\)"),
        (lambda: create().append(X, X[:, :1]), "v has shape"),
        (lambda: create().append(X, X, np.array([5, 1])), "0 to 4"),
        (lambda: create().append(mxfp.quantize(X), X), "cache is in fp8"),
        (lambda: cached_attention(X[:, :, :1], create()), "multiple"),
        (lambda: cached_attention(X, create(), window=0), "window=0"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
