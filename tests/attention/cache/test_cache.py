import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import (
    KVCache,
    KVPages,
    cached_attention,
    dot_product_attention,
    paged_attention,
)
from tests.support import attention_oracle as oracle

X = np.random.default_rng(0).normal(size=(2, 4, 2, 32)).astype(np.float32)
create = functools.partial(KVCache.create, 2, 6, 2, 32)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_each_token_is_quantized_alone(format):
    small, large = X[:, :1], 1000 * X[:, 1:2]
    cache = create(format).append(small, small).append(large, large)
    both = np.hstack([small, large])
    for stored, x in (cache.centered_keys, oracle.less_first(both)), (cache.values, both):
        assert (stored.shape, stored.format.name) == ((2, 6, 2, 32), format)
        assert_allclose(stored.dequantize("float32")[:, :2], oracle.rounded(x, format), rtol=1e-6)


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
    assert after.append(X[:, :1], X[:, :1]).overflowed.tolist() == [True, False]


def test_queries_are_the_newest_tokens_however_those_came():
    cache = create(center=False).append(X[:, :3], X[:, :3])
    cache = cache.append(*[mxfp.quantize(X[:, 3:], "fp8")] * 2)
    expected = oracle.attention(X, X, X, "fp8", is_causal=True, center=False)
    oracle.assert_rows_close(cached_attention(X, cache), expected, 5e-3)


def test_a_rotated_cache_agrees_with_rotated_attention():
    cached = cached_attention(X, create(hadamard=True).append(X, X))
    whole = dot_product_attention(X, X, X, is_causal=True, hadamard=True, backend="tiled")
    assert_allclose(cached, whole, atol=5e-3)


@pytest.mark.parametrize(("format", "value_dim"), [(None, 64), ("fp8", 64), ("mxfp8", 32)])
def test_an_append_is_exported_for_any_number_of_tokens(format, value_dim, rng):
    empty = KVCache.create(2, 9, 1, 64, format, value_dim=value_dim, hadamard=True)
    k, v = (rng.normal(size=(2, 5, 1, dim)).astype(np.float32) for dim in (64, value_dim))
    arguments = k, v, np.array([5, 2], np.int32)

    @jax.jit
    def append(*arguments):
        """As values, since the kernel's rotation may give a zero the other sign."""
        cache = empty.append(*arguments)
        floats = [x.dequantize() if format else x for x in (cache.centered_keys, cache.values)]
        return jax.tree.leaves(
            (floats, cache.center, cache.lengths, cache.newest, cache.overflowed)
        )

    types = jax.export.symbolic_args_specs(arguments, ("_, t, ...", "_, t, ...", "_"))
    exported = jax.export.export(append)(*types).call(*arguments)
    for actual, expected in zip(exported, append(*arguments), strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), 1e-6, 1e-6)


def test_an_overflowed_row_adds_nothing_to_a_gradient(rng):
    q, k, v = stream(rng, 3)

    def loss(q, k, v):
        cache = KVCache.create(2, 9, *k.shape[2:], None, k.dtype).append(k, v)
        cache = dataclasses.replace(cache, overflowed=jnp.array([False, True]))
        return cached_attention(q, cache).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(q, k, v)
    assert np.isnan(value)
    assert all(np.isfinite(x).all() and x[0].any() and not x[1].any() for x in gradients)


@pytest.mark.parametrize("format", ["fp8", "mxfp6"])  # Only the first is left for the kernel.
@pytest.mark.parametrize("paged", [False, True])
def test_a_quantized_cache_refuses_a_gradient_that_it_would_lose(format, paged):
    def loss(q, k, v):
        if not paged:
            return cached_attention(q, create(format).append(k, v)).sum()
        pages = KVPages.create(1, 4, 2, 32, format).write(k[0], v[0], np.arange(4))
        return paged_attention(q[:1], pages, [[0]], [4]).sum()

    for argument in 1, 2:
        with pytest.raises(TypeError, match=r"format=None.*stop_gradient"):
            jax.eval_shape(jax.grad(loss, argument), X, X, X)
    frozen = jax.grad(lambda x: loss(x, *jax.lax.stop_gradient((x, x))))
    assert_allclose(jax.jit(frozen)(X), jax.jit(jax.grad(loss))(X, X, X), atol=1e-6)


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
        (lambda: create(window=7), "more than the capacity"),
        (lambda: create(sharding=jax.P(None, "t")), "splits the tokens"),
        (lambda: cached_attention(X, create(window=2), blocks=np.zeros((2, 4, 1, 1), int)), "ring"),
        (lambda: create().truncate([0, 1]), r"lengths\[1\] is 1, but must be from 0 to 0"),
        (lambda: create().take([0, -1]), r"rows\[1\] is -1"),
        (lambda: create().insert(2, create().take([0])), "row is 2"),
        (lambda: create().insert(0, create()), "2 rows"),
        (lambda: create(center=False).insert(0, create().take([0])), "center=False"),
        (lambda: create().insert(0, create("mxfp8").take([0])), "mxfp8"),
        (lambda: KVCache.create(1, 3, 2, 32).insert(0, create().append(X, X).take([0])), "is 4"),
        (
            lambda: KVCache.create(1, 9, 2, 32).insert(
                0, create(window=2).append(X, X).append(X, X).take([0])
            ),
            "ring has dropped",
        ),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def stream(rng, length, batch=2):
    return rng.normal(size=(3, batch, length, 2, 32)).astype(np.float32)


def windowed(q, k, v, window, format="fp8"):
    return oracle.attention(q, k, v, format, local_window_size=(window - 1, 0))


def held(cache, row):
    count = min(int(cache.lengths[row]), cache.capacity)
    return np.stack(
        [x.dequantize("float32")[row, :count] for x in (cache.centered_keys, cache.values)]
    )


@jax.jit
def append_and_attend(cache, q, k, v, lengths=None):
    cache = cache.append(k, v, lengths)
    return cache, cached_attention(q, cache)


@pytest.mark.slow
@jax.default_matmul_precision("highest")
@pytest.mark.parametrize(("capacity", "window"), [(128, 89), (150, 20), (45, 6)])
def test_a_ring_never_fills(capacity, window, rng):
    q, k, v = tokens = stream(rng, 440)
    cache, expected = KVCache.create(2, capacity, 2, 32, window=window), windowed(q, k, v, window)
    for _ in range(11):
        starts, real = np.asarray(cache.lengths), np.array([40, rng.integers(41)])
        at = np.arange(2)[:, None], starts[:, None] + np.arange(40)
        cache, out = append_and_attend(cache, *(x[at] for x in tokens), real)
        is_real = np.arange(40)[None, :, None, None] < real[:, None, None, None]
        oracle.assert_rows_close(out, expected[at] * is_real, 1e-4)
    stored = np.stack([oracle.less_first(k), v])[:, 0, -capacity:]
    assert_allclose(held(cache, 0), oracle.rounded(stored, "fp8"), rtol=1e-6)


def test_a_ring_says_when_it_has_dropped_what_a_query_sees(rng):
    q, k, v = stream(rng, 300)
    ring, real = create(window=4), np.array([300, 5])
    cache, out = append_and_attend(ring, q, k, v, real)
    assert np.isnan(out).mean(axis=(1, 2, 3)).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"row 0 .* dropped those before 294"):
        cached_attention(q, cache)
    last = cached_attention(q[:, -3:], cache)[:1]
    oracle.assert_rows_close(last, windowed(q, k, v, 4)[:1, -3:], 5e-3)
    with pytest.raises(ValueError, match="dropped"):
        cached_attention(q[:, :1], cache.truncate([296, 5]))


@jax.default_matmul_precision("highest")
def test_gradients_pass_through_an_unquantized_ring(rng):
    q, k, v = stream(rng, 140)

    def attend(q, k, v):
        ring = KVCache.create(2, 30, 2, 32, None, jnp.float32, window=9)
        return cached_attention(q[:, -20:], ring.append(k, v))

    cotangent = q * (np.arange(140) >= 120)[:, None, None]
    expected = oracle.attention(q, k, v, None, cotangent, local_window_size=(8, 0))[:3]
    assert_allclose(jax.vjp(attend, q, k, v)[1](q[:, -20:]), expected, atol=1e-4)


@pytest.mark.parametrize("window", [None, 3])
def test_truncating_forgets_a_draft(window):
    drafted = create(window=window).append(X[:, :2], X[:, :2]).append(X[:, :3] * 9, X[:, :3] * 9)
    _, out = append_and_attend(drafted.truncate([2, 2]), *[X[:, 2:]] * 3)
    oracle.assert_rows_close(out, windowed(X, X, X, window or 9)[:, 2:], 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3])
def test_take_repeats_and_reorders_rows(window):
    cache = create("nvfp4", window=window).append(X, -X, np.array([4, 2]))
    taken = cache.take([1, 0, 1])
    for new, old in enumerate([1, 0, 1]):
        assert_array_equal(held(taken, new), held(cache, old))
    assert_array_equal(
        cached_attention(X[[1, 0, 1]], taken), cached_attention(X, cache)[[1, 0, 1],]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "source"),
    [
        ((200, None), (150, None)),
        ((150, None), (700, None)),
        ((20, 8), (150, None)),
        ((140, 8), (30, 8)),
        ((200, None), (160, 8)),
    ],
)
def test_insert_replaces_one_row(target, source, rng):
    q, k, v = stream(rng, 141, batch=1)
    cache = KVCache.create(2, target[0], 2, 32, window=target[1]).append(X, X)
    other = KVCache.create(1, source[0], 2, 32, window=source[1]).append(k[:, :-1], v[:, :-1])
    inserted = cache.insert(1, other)
    assert_array_equal(held(inserted, 0), held(cache, 0))
    _, out = append_and_attend(inserted, *(x[:, -1:].repeat(2, axis=0) for x in (q, k, v)))
    oracle.assert_rows_close(out[1:], windowed(q, k, v, target[1] or 999)[:, -1:], 5e-3)


def test_traced_rows_and_lengths_that_are_out_of_range_reach_no_other_row():
    cache, long = create().append(X, X), KVCache.create(1, 8, 2, 32).append(X[:1], X[:1])
    for row in (-1, 2):
        jax.tree.map(assert_array_equal, jax.jit(KVCache.insert)(cache, row, long), cache)
    changed = (
        jax.jit(KVCache.insert)(cache, 0, long.append(X[:1], X[:1])),
        *(jax.jit(KVCache.take)(cache, jnp.array([row, 1])) for row in (-1, 2)),
        *(jax.jit(KVCache.truncate)(cache, jnp.array([n, 4])) for n in (-1, 5)),
    )
    for each in changed:
        out = cached_attention(X, each)
        assert np.isnan(out[0]).all()
        assert_array_equal(out[1], cached_attention(X, cache)[1])
        assert not each.truncate([0, 4]).overflowed.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("window", [None, 5])
def test_a_sharded_cache_stays_sharded(kind, window):
    def run(sharding):
        cache = create(window=window, sharding=sharding)
        other = KVCache.create(1, 9, 2, 32).append(-X[:1], X[:1])
        cache = cache.append(X, X).take([1, 0]).insert(1, other).truncate([3, 4])
        return cache, cached_attention(X[:, :1], cache), cache.keys.dequantize()

    cpus = jax.devices("cpu")
    with jax.default_device(cpus[0]):
        _, *expected = run(None)
    with jax.set_mesh(jax.make_mesh((2, 2), ("b", "n"), (kind,) * 2, devices=cpus[:4])):
        cache, *actual = run(jax.P("b", None, "n"))
    assert cache.stored_keys.values.addressable_shards[0].data.shape[:2] == (1, 1)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4", "hadamard": True},
        {"format": "mxfp8", "window": 3},
        {"format": None, "values_in_keys": True, "value_dim": 8},
    ],
)
def test_a_saved_cache_goes_on_where_it_was(options, tmp_path):
    new = X[:, :2], None if "value_dim" in options else -X[:, :2]
    cache = create(**options)
    for _ in range(70 if "window" in options else 2):
        cache = cache.append(*new, np.array([2, 1]))
    mxfp.save(tmp_path / "cache", {"layers": [cache]})
    (loaded,) = mxfp.load(tmp_path / "cache")["layers"]
    assert jax.tree.structure(loaded) == jax.tree.structure(cache)
    for change in (lambda cache: cache, lambda cache: cache.append(*new)):
        assert_array_equal(*(cached_attention(X[:, :2], change(c)) for c in (loaded, cache)))
