"""The kernel that appends to a cache, against a row of tokens that NumPy keeps."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mxfp
from mxfp._numerics.noise import hadamard_signs
from mxfp.attention import KVCache, cached_attention
from tests.attention.backends.test_suite import dirty
from tests.support import attention_oracle as oracle
from tests.support import hardware

pytestmark = hardware.needs_kernels
CAPACITY, HELD = 128, np.array([0, 126, 125, 50], np.int32)
COUNTS = np.array([3, 3, 2, -1], np.int32)


@jax.jit(static_argnames="device")
def append(cache, k, v, device=hardware.H100):
    return cache.append(k, v, jnp.asarray(COUNTS) + 0 * cache.lengths, device=device)


CASES = [("fp8", None, 128), ("fp8", 100, 96), ("nvfp4", 100, 64)] + hardware.ON_HOPPER * [
    (format, window, 128) for format in ("fp8", "mxfp8", "mxfp4") for window in (None, 100)
]


@pytest.mark.parametrize(("format", "window", "value_dim"), CASES)
def test_it_writes_only_each_rows_new_tokens(format, window, value_dim, rng):
    k, v = (rng.normal(size=(4, 3, 2, dim)).astype(np.float32) for dim in (128, value_dim))
    empty = KVCache.create(4, CAPACITY, 2, 128, format, value_dim=value_dim, window=window)
    before = jax.tree.map(lambda x: jnp.asarray(HELD) if x is empty.lengths else x, dirty(empty))
    assert "mxfp_append" in hardware.lowered(append, "cuda", before, k, v)
    with hardware.kernels():
        after = append(before, k, v)
    taken = np.array([3, 3 if window else 0, 2, 0])
    np.testing.assert_array_equal(after.lengths, HELD + taken)
    np.testing.assert_array_equal(after.overflowed, taken != COUNTS)
    np.testing.assert_array_equal(after.newest, [[3, n] for n in taken])
    assert after.oldest is None or after.oldest.tolist() == [0, 1, 0, 0]
    center = oracle.as_center(k[:, :1]) * (HELD == 0)[:, None, None, None]
    np.testing.assert_array_equal(after.center, center)
    for stored, new in (after.stored_keys, k - center), (after.stored_values, v):
        expected = np.full((4, CAPACITY, *new.shape[2:]), np.nan)
        for row, (held, count) in enumerate(zip(HELD, taken, strict=True)):
            slots = (held + np.arange(count)) % CAPACITY
            expected[row, slots] = oracle.rounded(new[row], format)[:count]
        actual = stored.tensor().dequantize(jnp.float32).swapaxes(1, 2)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_vmap_gives_each_example_its_own_cache(rng):
    ks, cache = rng.normal(size=(2, 4, 3, 1, 64)).astype(np.float32), KVCache.create(4, 9, 1, 64)
    with hardware.kernels():
        caches = jax.vmap(lambda k: append(cache, k, k))(ks)
    for i, k in enumerate(ks):
        keys = jax.tree.map(lambda x, i=i: x[i], caches).centered_keys.dequantize(jnp.float32)
        np.testing.assert_allclose(
            keys[0, :3], oracle.rounded(oracle.less_first(k[0]), "fp8"), rtol=1e-6
        )


DTYPES = jnp.bfloat16, jnp.float16, jnp.float32
ROUNDED = [("fp8", 32, DTYPES[0]), ("mxfp8", 64, DTYPES[1]), ("mxfp4", 96, DTYPES[2])]
if hardware.ON_HOPPER:
    ROUNDED = list(itertools.product(("fp8", "mxfp8", "mxfp4"), (32, 96, 256), DTYPES))


@pytest.mark.parametrize(("format", "dim", "dtype"), ROUNDED)
def test_it_rounds_to_the_bits_that_quantize_gives(format, dim, dtype, rng):
    k = rng.normal(size=(4, 3, 5, dim)) * 4.0 ** rng.integers(-6, 6, (4, 3, 5, 1))
    k[0, 0, 0], k[0, 1, 1, 7], k[0, 2, 2, 31], k[1] = 0, np.nan, np.inf, abs(k[1])
    k = jnp.asarray(k, dtype)
    with hardware.kernels():
        device = "NVIDIA A100" if dim == 96 else hardware.H100  # That has no cast to fp8.
        cache = append(KVCache.create(4, 3, 5, dim, format, dtype), k, -k, device)
    for actual, x in (cache.centered_keys, oracle.less_first(k)), (cache.values, -k):
        expected = mxfp.quantize(x, format, backend="reference")
        for leaves in (
            (actual.scales, expected.scales),
            (actual.dequantize(), expected.dequantize()),
        ):
            np.testing.assert_array_equal(*(np.float32(leaf[:2]) for leaf in leaves))


def test_nan_or_infinity_spoils_only_its_block_of_an_nvfp4_token(rng):
    k = rng.normal(size=(4, 3, 2, 64)).astype(np.float32)
    is_bad = np.zeros(k.shape, bool)
    for place, value in ((0, 0, 0, 3), np.inf), ((0, 1, 1, 40), np.nan), ((1, 2, 0, 63), -np.inf):
        k[place], is_bad[place] = value, True
    k[0, 0, 0, 4] = 50  # The tensor scale covers this, although its block is lost.
    with hardware.kernels():
        cache = append(KVCache.create(4, 3, 2, 64, "nvfp4"), k, k)
    actual = cache.values.dequantize(jnp.float32)[:2]
    expected = oracle.rounded(np.where(is_bad, 0, k)[:2], "nvfp4")
    is_lost = is_bad.reshape(4, 3, 2, 4, 16).any(-1).repeat(16, -1)[:2]
    np.testing.assert_allclose(actual, np.where(is_lost, np.nan, expected), rtol=1e-6)


def test_infinity_in_an_nvfp4_query_spoils_only_its_head(rng):
    q, k = (rng.normal(size=(1, length, 2, 64)).astype(np.float32) for length in (1, 9))
    cache = KVCache.create(1, 9, 2, 64, "nvfp4").append(k, k)
    q[0, 0, 0, 20] = np.inf
    with hardware.kernels():
        actual = cached_attention(q, cache, backend="hopper", device=hardware.H100)
    assert np.isnan(actual[:, :, 0]).all()
    expected = oracle.attention(q[:, :, 1:], k[:, :, 1:], k[:, :, 1:], "nvfp4")
    oracle.assert_rows_close(actual[:, :, 1:], expected, 0.012)


@pytest.mark.parametrize(("format", "dim"), [("nvfp4", 96)] + [("fp8", 128)] * hardware.ON_HOPPER)
def test_it_rotates_only_the_keys(format, dim, rng):
    k = jnp.asarray(rng.integers(-40, 41, (4, 3, 2, dim)), jnp.bfloat16)  # Its sums are exact.
    with hardware.kernels():
        cache = append(KVCache.create(4, 3, 2, dim, format, hadamard=True), k, k)
    matrix = hadamard_signs(32)[:, None] * scipy.linalg.hadamard(32)
    rotated = np.float32(np.float64(oracle.less_first(k)).reshape(-1, 32) @ matrix) * np.float32(
        32**-0.5
    )
    for stored, x in (
        (cache.centered_keys, rotated.reshape(k.shape).astype(k.dtype)),
        (cache.values, k),
    ):
        actual, expected = stored.dequantize(jnp.float32)[0], oracle.rounded(x[0], format)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "in_keys"),
    [(jnp.float16, 0), (jnp.bfloat16, 36)] + [(jnp.float32, 0)] * hardware.ON_HOPPER,
)
def test_a_center_leaves_out_values_outliers_sinks_and_what_is_not_finite(dtype, in_keys, rng):
    k = rng.normal(size=(4, 3, 18, 64)) + 40
    k[0, 0, 0, 50], k[0, 0, 1, 51], k[0, 0, 2, 52], k[0, 1, 3] = np.nan, -np.inf, 2000, -65500
    k[0, 0, 4] = 4.0 * (np.arange(64) == 60)  # A sink.
    k = jnp.asarray(k, dtype)
    options = {"value_dim": in_keys, "values_in_keys": True} if in_keys else {}
    with hardware.kernels():
        cache = append(KVCache.create(4, 3, 18, 64, **options), k, None if in_keys else k)
    center = np.pad(oracle.as_center(k[:, :1, :, in_keys:]), [(0, 0)] * 3 + [(in_keys, 0)])
    assert center[0, 0, :6].any(axis=1).tolist() == [True, True, False, True, False, True]
    np.testing.assert_array_equal(cache.center, center)
    rest, keys = np.float64(k) - center, cache.centered_keys.dequantize(jnp.float32)
    np.testing.assert_allclose(keys[0, 1:], rest[0, 1:], rtol=0.07, atol=1e-3)


def test_it_copies_quantized_tokens_whose_scales_are_no_whole_words(rng):
    k = mxfp.quantize(rng.normal(size=(4, 3, 2, 96)), "mxfp8", backend="reference")
    with hardware.kernels():
        cache = append(KVCache.create(4, 3, 2, 96, "mxfp8", jnp.float32), k, k)
    np.testing.assert_array_equal(cache.keys.dequantize()[:2], k.dequantize()[:2])
    np.testing.assert_array_equal(cache.keys.dequantize()[3], 0)


@hardware.needs_hopper
@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_appending_is_one_launch_and_attending_is_two(format):
    def launches(fn, *arguments):
        text = fn.lower(*arguments).compile().as_text()
        return re.findall(r" (fusion|custom-call|copy)\(", text[text.index("\nENTRY") :])

    q, k = (jnp.ones((2, 1, heads, 128), jnp.bfloat16) for heads in (8, 2))
    create = functools.partial(KVCache.create, 2, 4096, 2, 128, format)
    step = jax.jit(KVCache.append, donate_argnums=0)
    assert launches(step, create(hadamard=True), k, k) == ["custom-call"]
    assert launches(jax.jit(cached_attention), q, create()) == ["custom-call"] * 2


def test_caches_that_are_scanned_over_keep_their_old_tokens(rng):
    ks = rng.normal(size=(2, 3, 4, 3, 1, 64)).astype(np.float32)
    caches = jax.vmap(lambda _: KVCache.create(4, 9, 1, 64))(ks[0])
    step = jax.jit(lambda *xs: jax.lax.map(lambda layer: append(*layer), xs), donate_argnums=0)
    with hardware.kernels():
        for k in ks:
            caches = step(caches, k, k)
    for layer in range(3):
        keys = jax.tree.map(lambda x, i=layer: x[i], caches).centered_keys.dequantize(jnp.float32)
        expected = oracle.rounded(oracle.less_first(np.concatenate(ks[:, layer, 0])), "fp8")
        np.testing.assert_allclose(keys[0, :6], expected, rtol=1e-6)
