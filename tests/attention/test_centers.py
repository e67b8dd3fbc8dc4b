"""Keys with offsets: what centering gains, and what a result may still not depend on."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import (
    KVCache,
    KVPages,
    attention_fn,
    block_scores,
    cached_attention,
    dot_product_attention,
    paged_attention,
)
from mxfp.attention.backends import groups
from mxfp.attention.backends.protocol import Visibility
from tests.attention.backends.test_flash import normal, with_gradients
from tests.attention.backends.test_gradients import HOPPER, attend  # noqa: F401
from tests.attention.backends.test_suite import DATA
from tests.attention.layers.test_layers import grouped, latent
from tests.support import attention_oracle as oracle
from tests.support.oracle import relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
OFFSETS = {
    "all": np.linspace(-40, 40, 64, dtype="f"),
    "few": np.float32(np.arange(64) % 21 == 1) * 200,
}
BACKENDS = [slow("reference"), "tiled", slow("cudnn"), HOPPER]


@pytest.fixture
def precise():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def bf16(*arrays):
    return [x.astype(jnp.bfloat16) for x in arrays]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("hadamard", [False, slow(True)])
def test_offsets_cost_no_accuracy(attend, hadamard, rng):  # noqa: F811
    q, k, v, _ = normal(rng, 140, heads=(3, 3))
    q, k, v = bf16(q, k + np.stack([OFFSETS["all"], OFFSETS["few"], np.full(64, 40, "f")]), v)
    assert relative_error(attend(q, k, v, hadamard=hadamard), oracle.attention(q, k, v)) < 0.06


def test_small_keys_are_centered_too(rng):
    q, k, v, _ = normal(rng, 40)
    q, k = q * 1024, (k + OFFSETS["all"]) / 1024
    actual = dot_product_attention(q, k, v, backend="tiled")
    assert relative_error(actual, oracle.attention(q, k, v)) < 0.06


def test_without_centering_they_do(rng):
    q, k, v, _ = normal(rng, 40)
    k += OFFSETS["all"]
    actual = dot_product_attention(q, k, v, center=False, backend="reference")
    assert_allclose(actual, oracle.attention(q, k, v, "fp8", center=False), atol=1e-3)
    assert relative_error(actual, oracle.attention(q, k, v)) > 0.3


@pytest.mark.parametrize("data", ["normal", "real", "a huge first key"])
def test_other_data_loses_little(data, rng):
    q, k, v, _ = normal(rng, 140, heads=(8, 8))
    if data == "real":
        q, k, v = (np.load(DATA / "smollm2_attention.npz")[x].astype("f") for x in "qkv")
    k[:, 0] *= 1000 if data == "a huge first key" else 1
    fn, exact = (
        functools.partial(f, q, k, v, is_causal=True)
        for f in (dot_product_attention, oracle.attention)
    )
    errors = [relative_error(fn(center=c, backend="tiled"), exact()) for c in (True, False)]
    assert errors[0] < 1.15 * errors[1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "names", ["sinks", slow("softcap"), slow("softcap sinks segment_ids"), slow("sinks hadamard")]
)
def test_a_softcap_and_sinks_see_the_whole_score(attend, backend, names, rng):  # noqa: F811
    q, k, v, cotangent = normal(rng, 140)
    ids = np.arange(140)[None] // 50 * ("segment_ids" in names)
    arrays = bf16(q, k + (1 - ids[..., None, None]) * OFFSETS["all"], v, cotangent)
    every = {"sinks": np.float32([1, 9]), "softcap": 30.0, "segment_ids": ids, "hadamard": True}
    options = {name: every[name] for name in names.split()}
    if backend == "cudnn":
        options = options | {"softcap": None, "mask": np.ones(140, bool)}
    out, *gradients = with_gradients(functools.partial(attend, **options), *arrays)
    assert relative_error(out, oracle.attention(*arrays[:3], **options)) < 0.06
    exact = oracle.attention(*arrays[:3], None, arrays[3], **options)
    assert max(map(relative_error, gradients, exact)) < 0.1


IDS = np.array([[5] * 4 + [2] * 9 + [7] * 3 + [2] * 4])  # One document comes in two parts.
SAME = IDS[:, None, :, None] == IDS[:, None, None]
HIDING = {
    "ids": {"segment_ids": IDS},
    "a mask": {"mask": SAME},
    "a mask with a window": {"mask": SAME & (np.tri(20, k=-3) == 0)},
    "a mask for each head": {"mask": SAME.repeat(2, axis=1)},
    "padding": {"mask": IDS[0] == 2},
    "a bias beside a mask": {"bias": np.where(SAME, 0, -1e4).astype("f"), "mask": IDS[0] > 0},
    "a steep bias": {"bias": np.where(IDS[0] == 2, np.arange(-19, 1) * 1e3, -np.inf).astype("f")},
    "a bias for padding": {"bias": np.where(IDS[0] == 2, 0, np.finfo("f").min).astype("f")},
}


@pytest.mark.usefixtures("precise")
@pytest.mark.parametrize("name", [*list(HIDING)[:2], *map(slow, list(HIDING)[2:])])
def test_a_document_depends_on_no_other_token(name, rng):
    q, k, v, _ = normal(rng, 20, heads=(2, 2), batch=2)
    options = {
        key: x.repeat(2, axis=0) if key == "segment_ids" else x for key, x in HIDING[name].items()
    }
    fn = jax.jit(functools.partial(dot_product_attention, is_causal=True, **options))
    k += OFFSETS["all"]
    is_kept = np.zeros((2, 20, 2, 1), bool)
    is_kept[0, :18, 0, 0] = IDS[0, :18] == 2
    before, after = (fn(q, x, v)[is_kept[..., 0]] for x in (k, np.where(is_kept, k, -3 * k)))
    assert_array_equal(after, before)
    exact = oracle.attention(q, k, v, is_causal=True, **options)[is_kept[..., 0]]
    assert relative_error(before, exact) < 0.06


@pytest.mark.parametrize("backend", [HOPPER])
def test_the_flash_kernel_centers_each_segment(attend, rng):  # noqa: F811
    ids = np.repeat([[3, 1, 3, 0]], [5, 130, 20, 45], axis=1)
    q, k, v, _ = normal(rng, 200, heads=(2, 2))
    k += (ids[..., None, None] - 2) * OFFSETS["all"] / 2
    k[0, 155, 0] *= 1000  # An outlier and a sink are no centers.
    k[0, 155, 1] = 5 * (np.arange(64) == 3)
    q, k, v = bf16(q, k, v)
    expected = oracle.attention(q, k, v, "fp8", rounds=oracle.as_flash_rounds, segment_ids=ids)
    oracle.assert_rows_close(attend(q, k, v, segment_ids=ids), expected, 0.12)


@pytest.mark.parametrize("backend", ["tiled", HOPPER])
def test_a_first_key_that_is_not_finite_spoils_only_the_queries_that_see_it(attend, rng):  # noqa: F811
    q, k, v, _ = normal(rng, 40)
    k += OFFSETS["few"]
    exact = oracle.attention(q, k, v, local_window_size=(9, 0))
    k[0, 0, 0, 2:4] = np.nan, np.inf
    assert relative_error(attend(q, k, v, local_window_size=(9, 0))[:, 10:], exact[:, 10:]) < 0.06


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_keys_share_a_center_if_and_only_if_queries_link_them(seed, monkeypatch):
    monkeypatch.setattr(groups, "_QUERIES_AT_ONCE", 16)
    rng = np.random.default_rng(seed)
    mask = rng.uniform(size=(2, 4, 37, 50)) < rng.choice([0.01, 0.02, 0.04])
    found = groups.find_groups(Visibility(jnp.asarray(mask)), None, (2, 37, 50, 2))
    places = np.broadcast_to(np.arange(50.0)[:, None, None], (2, 50, 2, 1))
    expected = oracle.centers(np.zeros((2, 37, 4, 1)), places, mask=mask)
    sees = mask.reshape(2, 2, 2, 37, 50).any(axis=(2, 4)).mT
    assert_array_equal(found.queries[sees], expected[0][sees][:, 0])
    assert_array_equal(found.keys, expected[1][..., 0])


def test_a_steep_bias_is_no_padding():
    bias = jnp.arange(-9999.0, 1).reshape(1, 1, 1, -1)
    assert groups.find_groups(Visibility(), bias, (1, 10000, 10000, 1)).keys == 0


def test_long_rows_of_segments_are_sorted(rng):
    ids = jnp.asarray(rng.integers(-300, 300, (1, 9000)), jnp.int32)
    _, firsts, inverse = np.unique(ids[0], return_index=True, return_inverse=True)
    for found in groups.find_groups(Visibility(segments=(ids, ids)), None, (1, 9000, 9000, 1)):
        assert_array_equal(found[0, :, 0], firsts[inverse])


def test_a_mask_of_keys_takes_linear_memory():
    x, mask = jax.ShapeDtypeStruct((1, 2**16, 1, 32), "f"), jax.ShapeDtypeStruct((2**16,), bool)
    fn = jax.jit(lambda x, mask: dot_product_attention(x, x, x, mask=mask, is_causal=True))
    assert fn.lower(x, mask).compile().memory_analysis().temp_size_in_bytes < 2**30


def test_flaxs_layers_center_on_the_first_real_key(rng):
    q, k, v, _ = normal(rng, 40)
    is_real = np.arange(40)[None] >= 7
    k += OFFSETS["all"] * is_real[..., None, None]
    with jax.numpy_dtype_promotion("standard"):
        mask = linen.make_attention_mask(is_real, is_real)
    exact = oracle.attention(q, k, v, mask=np.asarray(mask) > 0)
    assert relative_error(attention_fn(q, k, v, mask=mask), exact) < 0.06


@pytest.mark.usefixtures("precise")
@pytest.mark.parametrize(
    ("options", "window"),
    [({}, None), slow({"hadamard": True}, None), slow({"format": "nvfp4"}, 9), slow({}, 9)],
)
def test_decoding_in_any_chunks_gives_the_forward_pass(options, window, rng):
    q, k, v, _ = normal(rng, 150, heads=(32, 32), batch=2)  # A long chunk is rounded beforehand.
    k += OFFSETS["all"]
    softmax = {"softcap": 30.0, "sinks": np.ones(32, "f"), "backend": "reference"}
    seen = {"local_window_size": (window or 999) - 1, "is_causal": True}
    whole = dot_product_attention(q, k, v, **seen, **softmax, **options)
    cache = KVCache.create(2, 140 if window else 150, 32, 64, window=window, **options)
    cache = (
        cache.append(-k[:, :1], v[:, :1])
        .truncate([0, 0])
        .append(-k[:, :1], v[:, :1], np.zeros(2, int))
    )
    for start, end in (0, 1), (1, 120), (120, 150):
        cache = cache.append(k[:, start:end], v[:, start:end])
        assert (
            relative_error(cached_attention(q[:, start:end], cache, **softmax), whole[:, start:end])
            < 2e-3
        )


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("length", [1, 70])
def test_the_kernels_add_a_caches_center_back(attend, length, rng):  # noqa: F811
    q, k, v, cotangent = normal(rng, length, 140, (4, 2))
    q, k, v, cotangent = bf16(q, k + OFFSETS["all"], v, cotangent)
    cache, options = (
        KVCache.create(1, 140, 2, 64).append(k, v),
        {"softcap": 30.0, "sinks": np.ones(4)},
    )
    out, pull_back = jax.vjp(lambda q: cached_attention(q, cache, **options, **attend.keywords), q)
    expected = functools.partial(
        oracle.attention, q, k, v, "fp8", offsets=140 - length, is_causal=True, **options
    )
    assert relative_error(out, expected()) < 0.03
    assert relative_error(pull_back(cotangent)[0], expected(cotangent)[0]) < 0.03


def test_a_center_moves_with_its_row(tmp_path, rng):
    q, k, v, _ = normal(rng, 9, batch=2)
    k += np.float32([1, -1])[:, None, None, None] * OFFSETS["all"]
    cache = KVCache.create(2, 9, 1, 64).append(k[:, :8], v[:, :8])
    mxfp.save(tmp_path / "cache", cache.insert(0, cache.take([1])).insert(1, cache.take([0])))
    cache = pickle.loads(pickle.dumps(mxfp.load(tmp_path / "cache"))).take([1, 0])
    assert_array_equal(cache.center, k[:, :1])
    out = cached_attention(q, cache.append(k[:, 8:], v[:, 8:]), softcap=30)
    assert relative_error(out, oracle.attention(q, k, v, is_causal=True, softcap=30)) < 0.06


@pytest.mark.parametrize("format", ["fp8", slow("mxfp8"), slow("nvfp4")])
def test_keys_come_back_whole_and_quantized_ones_go_in(format, rng):
    k = normal(rng, 6, batch=2)[1] + np.float32(3)
    given = mxfp.quantize(k[:, 3:], format)
    cache = KVCache.create(2, 8, 1, 64, format).append(k[:, :3], k[:, :3], np.array([3, 0]))
    cache = cache.append(given, given)
    keys = np.asarray(cache.keys.dequantize(jnp.float32))
    assert relative_error(keys[0, :6], k[0]) < (0.2 if format == "nvfp4" else 0.05)
    assert not keys[0, 6:].any()
    assert not cache.center[1].any()
    assert_array_equal(cache.centered_keys.dequantize("f")[1, :3], given.dequantize("f")[1])


@pytest.mark.usefixtures("precise")
def test_a_latents_values_are_not_centered(rng):
    q, k, _, _ = normal(rng, 40)
    k[..., 32:] += 40
    cache = KVCache.create(1, 40, 1, 64, value_dim=32, values_in_keys=True).append(k)
    exact = oracle.attention(q, k, k[..., :32], is_causal=True)
    assert relative_error(cached_attention(q, cache), exact) < 0.06


def test_an_index_scores_whole_keys(rng):
    q, k, _, _ = normal(rng, 2, 40)
    k += OFFSETS["all"]
    scores = block_scores(q, KVCache.create(1, 64, 1, 64).append(k, k), block_size=16)
    expected = block_scores(q, np.pad(k[:, :, 0], [(0, 0), (0, 24), (0, 0)]), np.array([40]), 16)
    assert_allclose(scores, expected, atol=1)


def test_pages_take_the_center_that_their_keys_lack(rng):
    q, k, v, _ = normal(rng, 16)
    k += OFFSETS["all"]
    pages = KVPages.create(1, 16, 1, 64).write((k - k[:, :1])[0], v[0], np.arange(16))
    out = paged_attention(q, pages, [[0]], [16], softcap=30, center=k[:, :1])
    assert relative_error(out, oracle.attention(q, k, v, is_causal=True, softcap=30)) < 0.06
    with pytest.raises(ValueError, match=r"center has shape \(1, 1, 64\)"):
        paged_attention(q, pages, [[0]], [16], center=k[:, 0])


@pytest.mark.slow
@pytest.mark.usefixtures("precise")
@pytest.mark.parametrize("center", [True, False])
def test_a_layer_with_a_large_key_bias(center, rng):
    x = rng.normal(size=(2, 20, 64)).astype(np.float32)
    layer, exact = (grouped(recipe=None, format=format, center=center) for format in ("fp8", None))
    for each in layer, exact:
        each.key.bias[...] += OFFSETS["all"][::2]
    layer.init_cache(x.shape)
    decoded = np.hstack([layer(part, decode=True) for part in np.split(x, 2, axis=1)])
    assert_allclose(decoded, layer(x), atol=1e-3)
    assert (relative_error(decoded, exact(x)) < 0.06) == center


@pytest.mark.slow
@pytest.mark.usefixtures("precise")
def test_a_latent_layer_centers_each_document(rng):
    x, layer = rng.normal(size=(1, 8, 64)).astype(np.float32), latent(recipe=None)
    call, positions = nnx.jit(type(layer).__call__), np.arange(8) % 4
    packed = call(layer, x, segment_ids=np.arange(8)[None] // 4, positions=positions)
    assert_allclose(packed[:, 4:], call(layer, x[:, 4:]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["ids", "a mask for each head", "a cache", "quantized keys"])
def test_on_a_mesh(kind, name, rng):
    q, k, v, _ = normal(rng, 20, heads=(2, 2), dims=(32, 32), batch=2)
    sinks, cpus = np.ones(2, "f"), jax.devices("cpu")

    @jax.jit
    def step(q, k, v):
        if name in HIDING:
            options = jax.tree.map(lambda x: x.repeat(2, axis=0), HIDING[name])
            return with_gradients(
                functools.partial(dot_product_attention, sinks=sinks, **options), q, k, v, q
            )
        cache = KVCache.create(2, 200, 2, 32).append(k, v)
        more = mxfp.quantize(k, "fp8") if name == "quantized keys" else k.repeat(4, axis=1)
        cache = cache.append(more, more)
        return cached_attention(q, cache, sinks=sinks), cache.keys.dequantize()

    expected = step(*jax.device_put((q, k + 9, v), cpus[0]))
    with jax.set_mesh(jax.make_mesh((2, 2), ("b", "n"), (kind,) * 2, devices=cpus[:4])):
        actual = step(*jax.device_put((q, k + 9, v), jax.P("b", None, "n")))
    assert actual[0].addressable_shards[0].data.shape == (1, 20, 1, 32)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-3), *jax.device_get((actual, expected)))
