"""Gradients on keys and values with offsets, which magnify whatever a backward pass rounds."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp.attention import dot_product_attention
from tests.attention.backends.test_cudnn import HAS_CUDNN, stand_in_for_cudnn
from tests.attention.backends.test_flash import normal
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.oracle import f64, relative_error


@pytest.fixture
def attend(backend, monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    is_elsewhere = backend == "hopper" or (backend == "cudnn" and not HAS_CUDNN)
    device = hardware.H100 if is_elsewhere else None
    with hardware.kernels() if backend == "hopper" else contextlib.nullcontext():
        yield functools.partial(dot_product_attention, backend=backend, device=device)


def gradients(fn, q, k, v, cotangent):
    return jax.jit(lambda *xs: jax.vjp(fn, *xs[:3])[1](xs[3]))(q, k, v, cotangent)


def assert_as_good_as_the_peers(attend, arrays, **options):
    """Each gradient's error is within 1.5 times the larger of `reference`'s and `jax.nn`'s."""
    arrays = q, k, _, _ = [jnp.asarray(x, jnp.bfloat16) for x in arrays]
    exact = oracle.attention(*arrays[:3], cotangent=arrays[3], **options | {"format": None})[:3]
    seen = oracle.visible(*q.shape[:2], k.shape[1], **options)

    def plain(q, k, v):
        out = jax.nn.dot_product_attention(q, k, v, mask=seen)
        return jnp.where(seen.any(axis=3).mT[..., None], out, 0)

    def errors(fn):
        return np.array(list(map(relative_error, gradients(fn, *arrays), exact)))

    ours = errors(functools.partial(attend, **options))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        peers = errors(functools.partial(attend, backend="reference", **options)), errors(plain)
    np.testing.assert_array_less(ours, 1.5 * np.max(peers, axis=0))


def draw(rng, backend):
    """Operands with offsets, and options that `backend` takes."""
    longest = 1000 if hardware.ON_GPU else 150
    length = 2 * int(rng.integers(40, longest))
    q, k, v, cotangent = normal(rng, length)
    ids = (np.arange(length)[None] + rng.integers(32)) // rng.choice([7, 32, 100])
    options = {
        "is_causal": True,
        "local_window_size": tuple(rng.integers(8, 80, 2).tolist()),
        "query_seq_lengths": rng.integers(length // 2, length, 1),
        "key_value_seq_lengths": rng.integers(length // 2, length, 1),
        "segment_ids": ids if rng.integers(3) else ids % 2,
        "mask": rng.uniform(size=(length, length)) < 0.5,
    }
    options = {name: value for name, value in options.items() if rng.uniform() < 0.4}
    if backend == "hopper":
        options.pop("mask", None)
    if backend == "cudnn" and {"segment_ids", "local_window_size"} & options.keys():
        options.setdefault("mask", np.ones(length, bool))
    options["format"] = rng.choice([None, None, None, "fp8", "mxfp8"])
    owners = options.get("segment_ids", 0 * ids)  # Each segment has offsets of its own.

    def offsets():
        signs = rng.choice([-1, 1], (owners.max() + 1, 1, 64))
        return signs[owners] * rng.choice([1, 3, 8, 9, 40])

    return (q, k + offsets(), v + offsets(), cotangent), options


def cases(backend, quick, slow, marks=()):
    count = 2 * slow if hardware.ON_GPU else slow
    return [
        pytest.param(backend, seed, marks=[*marks, *[pytest.mark.slow] * (seed >= quick)])
        for seed in range(count)
    ]


@pytest.mark.parametrize(
    ("backend", "seed"),
    cases("tiled", 1, 6) + cases("cudnn", 1, 10) + cases("hopper", 2, 6, [hardware.needs_kernels]),
)
def test_drawn_masks_and_offsets(attend, backend, seed, request):
    if (backend, seed) == ("cudnn", 19):
        reason = "cuDNN's own rounding gives dq 2.5 times the error where queries see 2 keys or so"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    arrays, options = draw(np.random.default_rng(seed), backend)
    assert_as_good_as_the_peers(attend, arrays, **options)


HOPPER = pytest.param("hopper", marks=hardware.needs_kernels)


@pytest.mark.parametrize("backend", ["tiled", "cudnn", HOPPER])
def test_plain_bf16(attend, rng):
    q, k, v, cotangent = normal(rng, 2048 if hardware.ON_GPU else 256)
    arrays = q, k + 8, v + 8, cotangent
    assert_as_good_as_the_peers(attend, arrays, is_causal=True, format=None)


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("center", [True, False])
def test_short_segments_that_straddle_tiles(attend, center, rng):
    q, k, v, cotangent = (jnp.asarray(x, jnp.bfloat16) for x in normal(rng, 256))
    arrays, ids = (q, k + 8, v + 8, cotangent), {"segment_ids": (np.arange(256)[None] + 16) // 32}
    exact = oracle.attention(*arrays[:3], None, cotangent, **ids)[0]
    fns = (
        functools.partial(attend, center=center, **ids, **x) for x in ({}, {"backend": "reference"})
    )
    ours, reference = (np.linalg.norm(f64(gradients(fn, *arrays)[0]) - exact, axis=3) for fn in fns)
    assert np.linalg.norm(ours) < 1.5 * np.linalg.norm(reference)
    assert ours.max() < 2 * reference.max()


@pytest.mark.parametrize("backend", ["reference", "tiled", "cudnn", HOPPER])
@pytest.mark.parametrize(
    ("format", "by_ids"),
    [
        ("fp8", False),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(None, False), (None, True)]),
    ],
)
def test_a_padded_query_may_hold_nan_beside_sinks(attend, backend, format, by_ids, rng):
    q, k, v, cotangent = (x.astype(jnp.bfloat16) for x in normal(rng, 20))
    options = {"format": format, "sinks": np.ones(2, "f"), "query_seq_lengths": np.array([7])}
    if by_ids:
        del options["query_seq_lengths"]
        options["segment_ids"] = np.int32(np.arange(20) >= 7)[None], np.zeros((1, 20), int)
        options |= {"mask": np.ones(20, bool)} if backend == "cudnn" else {}
    fn, padded = functools.partial(attend, **options), q.copy()
    padded[:, 7:] = np.nan
    step = jax.jit(lambda q: (fn(q, k, v), *gradients(fn, q, k, v, cotangent)))
    for actual, expected in zip(step(padded), step(q), strict=True):
        assert np.isfinite(f64(actual)).all()
        np.testing.assert_array_equal(f64(actual), f64(expected))
