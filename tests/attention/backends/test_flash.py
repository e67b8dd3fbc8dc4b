"""The flash kernels: every mask and width with its gradients, and their accuracy on hard data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp.attention import KVCache, cached_attention, dot_product_attention, explain
from tests.attention.backends.test_suite import DATA, operands
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.attention_oracle import assert_rows_close
from tests.support.oracle import f64, relative_error

pytestmark = hardware.needs_kernels
attend = functools.partial(dot_product_attention, backend="hopper", device=hardware.H100)


@pytest.fixture
def on_kernels():
    with hardware.kernels():
        yield


def with_gradients(fn, q, k, v, cotangent):
    out, pull_back = jax.vjp(fn, q, k, v)
    return out, *pull_back(cotangent)


def expected_with_gradients(q, k, v, cotangent, format=None, **options):
    expected = functools.partial(oracle.attention, q, k, v, format, **options)
    return expected(), *expected(cotangent)[:3]


def normal(rng, length, keys=None, heads=(2, 1), dims=(64, 64), batch=1):
    """q, k, v and a cotangent."""
    counts = (length, heads[0]), *[(keys or length, heads[1])] * 2, (length, heads[0])
    shapes = zip(counts, (dims[0], dims[0], dims[1], dims[1]), strict=True)
    return [rng.normal(size=(batch, *count, dim)).astype(np.float32) for count, dim in shapes]


def check(arrays, dtype, format="fp8", **options):
    arrays = [jnp.asarray(x, dtype) for x in arrays]
    actual = with_gradients(functools.partial(attend, format=format, **options), *arrays)
    if (ids := options.pop("blocks", None)) is not None:
        chosen = (ids[..., None] == np.arange(arrays[1].shape[1]) // 128).any(axis=3)
        options["chosen"] = chosen.swapaxes(1, 2).repeat(arrays[0].shape[2] // ids.shape[2], axis=1)
    expected = expected_with_gradients(*arrays, format, rounds=oracle.as_flash_rounds, **options)
    assert_rows_close(actual[0], expected[0], 0.012 if format in ("nvfp4", None) else 0.12)
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert ours.dtype == dtype
        if np.abs(theirs).max() < 1e-12:  # No query has two keys to choose from.
            np.testing.assert_allclose(f64(ours), 0, atol=1e-4)
            continue
        np.testing.assert_allclose(f64(ours), theirs, atol=0.04 * np.abs(theirs).max())
        assert relative_error(ours, theirs) < 0.02


def draw(rng):
    """The arguments of `check`."""
    batch, (length, keys) = rng.integers(1, 4), rng.integers(2, 700, 2)
    keys = rng.choice([keys, length])
    format = rng.choice(["fp8", "fp8", "fp8", "mxfp8", "mxfp4", "nvfp4", None])
    dims = [(64, 64), (96, 96), (128, 128), (128, 64), (192, 128), (256, 256)]
    dims = dims[rng.integers(4 if format in ("nvfp4", None) else 6)]
    heads = [(1, 1), (4, 2), (6, 1)][rng.integers(3)]
    ids = rng.integers(-1, 3, (batch, length)), rng.integers(-1, 3, (batch, keys))
    options = {
        "is_causal": True,
        "scale": rng.choice([-0.1, 0.2]),
        "local_window_size": tuple(rng.integers(0, 400, 2).tolist()),
        "query_seq_lengths": rng.integers(length // 2, length + 1, batch),
        "key_value_seq_lengths": rng.integers(keys // 2, keys + 1, batch),
        "segment_ids": tuple(map(np.sort, ids)) if rng.integers(3) else ids,
        "softcap": 5.0,
        "sinks": rng.normal(size=heads[0]).astype(np.float32) + 2,
        "blocks": rng.integers(-1, keys // 128 + 1, (batch, length, heads[1], 2)),
    }
    options = {name: value for name, value in options.items() if rng.uniform() < 0.35}
    dtype = jnp.dtype(rng.choice(["bfloat16", "float16", "float32"]) if format else "bfloat16")
    return normal(rng, length, keys, heads, dims, batch), dtype, format, options


@hardware.needs_hopper
@pytest.mark.parametrize("seed", range(24))
def test_drawn_options(seed):
    *arguments, options = draw(np.random.default_rng(seed))
    check(*arguments, **options)


PACKED = np.repeat([7, -2, 7], [270, 100, 30])[None]


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((400,), jnp.bfloat16, {"is_causal": True, "segment_ids": PACKED, "sinks": np.ones(2)}),
        ((140, 530, (1, 1), (96, 96)), jnp.float16, {"local_window_size": (9, 300), "softcap": 3}),
        ((270, 270, (1, 1), (192, 128)), jnp.float32, {"local_window_size": (20, 0)}),
        ((70, 130, (1, 1), (256, 256)), jnp.bfloat16, {"query_seq_lengths": np.array([5])}),
        (
            (4, 400),
            jnp.bfloat16,
            {"format": None, "blocks": np.array([[3, 0], [0, 0], [-1, -1], [3, 3]])[None, :, None]},
        ),
    ],
    ids=["segments", "window", "latent", "wide", "blocks"],
)
def test_options_with_gradients(on_kernels, sizes, dtype, options, rng):
    check(normal(rng, *sizes), dtype, **options)


def test_stored_operands_keep_their_own_scales(on_kernels, rng):
    q, k, v = operands(rng, 70, 270, dims=(96, 96))
    options = {"local_window_size": (9, 200), "softcap": 4}
    stored = [mxfp.quantize(x, "fp8", backend="reference") for x in (q, k, v)]
    expected = oracle.attention(q, k, v, "fp8", center=False, **options)
    assert_rows_close(attend(*stored, **options), expected, 0.08)


def test_prefill_with_a_window_runs_on_the_flash_kernel(on_kernels, rng):
    q, k, v = operands(rng, 70, 270)
    cache, options = KVCache.create(1, 300, 1, 64).append(k, v), {"device": hardware.H100}
    assert "flash" in explain(q, cache, window=100, **options).method
    expected = oracle.attention(q, k, v, "fp8", offsets=200, local_window_size=(99, 0))
    assert_rows_close(cached_attention(q, cache, window=100, **options), expected, 0.08)


@pytest.mark.parametrize("owns_queries", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 300},
        {"is_causal": True, "segment_ids": np.arange(1024)[None] // 400},
        {"query_seq_lengths": np.array([500]), "key_value_seq_lengths": np.array([700])},
    ],
    ids=["window", "segments", "lengths"],
)
def test_a_slab_visits_only_tiles_that_it_sees_and_masks_only_edges(options, owns_queries):
    from mxfp.attention.backends.hopper.masks import make_mask

    problems = []

    def note(call, arrays):
        problems.append(call.problem(arrays))
        return arrays.q

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mxfp.attention._attention, "solve", note)
        dot_product_attention(*[jnp.zeros((1, 1024, 1, 8))] * 3, format=None, **options)
    steps = jax.jit(make_mask, static_argnums=(1, 2, 3))(*problems, 2, 128, owns_queries).steps
    first, whole, partial, end = (np.asarray(x)[0, 0, :, None] for x in steps)
    seen = oracle.visible(1, 1024, 1024, **options)[0, 0]
    tiles, step = (seen if owns_queries else seen.T).reshape(16, 64, 8, 128), np.arange(8)
    np.testing.assert_array_equal((first <= step) & (step < end), tiles.any(axis=(1, 3)))
    np.testing.assert_array_equal((whole <= step) & (step < partial), tiles.all(axis=(1, 3)))


def test_keys_behind_a_sink_still_count(on_kernels):
    keys = 131072 if hardware.ON_HOPPER else 512
    q, k, v = (
        np.zeros((1, 1, 1, 64), "f"),
        np.zeros((1, keys, 1, 64), "f"),
        np.ones((keys, 64), "f"),
    )
    q[..., 0], k[0, 0, 0, 0], v[0] = 8, 14, 0
    share = (keys - 1) / (keys - 1 + np.exp(14))
    np.testing.assert_allclose(attend(q, k, v[None, :, None]), share, rtol=0.002)


@pytest.mark.parametrize("change", [1e6, np.inf])
def test_no_bit_depends_on_a_later_token_another_head_or_another_row(on_kernels, change, rng):
    q, k, v, _ = (jnp.asarray(x, jnp.bfloat16) for x in normal(rng, 200, heads=(2, 2), batch=2))
    is_kept = np.zeros((2, 200, 2, 1), bool)
    is_kept[0, :150, 0] = True
    changed = [jnp.where(is_kept, x, x * change) for x in (q, k, v)]
    before, after = (f64(attend(*xs, is_causal=True)) for xs in ((q, k, v), changed))
    np.testing.assert_array_equal(after[0, :150, 0], before[0, :150, 0])
    assert np.isfinite(after[0, 150:, 0]).all() == np.isfinite(change)


def hard_data(name, rng):
    """q, k, v, a cotangent, and whether attention is causal."""
    if name == "real":
        real = np.load(DATA / "smollm2_attention.npz")
        return *(real[x] for x in "qkv"), rng.normal(size=real["q"].shape), True
    if name == "sink":
        q, k, v, cotangent = normal(rng, 64, 131072, (1, 1))
        q[..., 0], k[..., 0], k[:, 0, :, 0], v[:, 0] = 8, 0, 13, v[:, 0] / 10
        return q, k, v, cotangent, False
    # Each tile rounds bf16's few offset values with a bias of its own, which many heads even out.
    length, heads = (1024, (16, 16)) if hardware.ON_HOPPER else (256, (2, 1))
    q, k, v, cotangent = normal(rng, length, heads=heads, dims=(128, 128))
    sharpness = 4 if name == "sharp" else 1
    return q * sharpness, k + 8 * ("keys" in name), v + 8 * ("values" in name), cotangent, True


@pytest.mark.parametrize(
    "name",
    ["offset keys and values"]
    + ["normal", "sharp", "offset keys", "offset values", "real", "sink"] * hardware.ON_HOPPER,
)
def test_errors_stay_near_the_references(on_kernels, name, rng):
    *arrays, is_causal = hard_data(name, rng)
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in arrays]
    exact = expected_with_gradients(*arrays, is_causal=is_causal)
    ours, reference = (
        with_gradients(functools.partial(attend, is_causal=is_causal, backend=backend), *arrays)
        for backend in ("hopper", "reference")
    )
    for a, b, truth in zip(ours, reference, exact, strict=True):
        error, allowed = f64(a) - truth, f64(b) - truth
        assert np.linalg.norm(error) < 1.5 * np.linalg.norm(allowed)
        # Neighbours' errors are not independent, so chance leaves about a hundredth in the mean.
        assert abs(error.mean()) < 1.5 * abs(allowed.mean()) + 0.03 * allowed.std()
    # Shifting every key changes nothing, so the keys' gradients must sum to zero.
    sums = [np.linalg.norm(f64(each[2]).sum(axis=1)) for each in (ours, reference)]
    assert sums[0] < 3 * sums[1]
