"""MX operands whose blocks lie far apart, and whose outliers meet only zeros.

Every back end must then be as accurate as `reference`, in each row and each column.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp._numerics.qtensor import unpacked
from mxfp.backends import folding
from tests.support import hardware, oracle

M, K, N = (400, 1000, 304) if hardware.ON_HOPPER else (160, 160, 96)
SEEDS = range(12 if hardware.ON_HOPPER else 3)


@pytest.fixture(
    params=[
        pytest.param(("tiled", "cpu"), marks=pytest.mark.slow),
        ("tiled", "TPU7x"),
        pytest.param(("scaled_matmul", "NVIDIA B200"), marks=hardware.needs_kernels),
        pytest.param(("hopper", hardware.H100), marks=hardware.needs_kernels),
    ],
    ids=" on ".join,
)
def options(request):
    backend, device = request.param
    options = {"backend": backend, "device": device, "preferred_element_type": jnp.float32}
    if backend != "hopper":
        yield options
        return
    with hardware.kernels():
        yield options


def draw(seed, m=M, k=K, n=N, span=40):
    """[m, k] and [k, n]. Whole blocks or lone channels of each stand out, in some of its rows."""
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(m, k)), rng.normal(size=(n, k))
    x, w = (np.abs(x), np.abs(w)) if seed % 3 == 2 else (x, w)
    width = 1 if seed % 2 else 32
    places = rng.permutation(k // width)[: min(6, k // width - 1)]
    for place, (own, other) in zip(places, [(x, w), (x, w), (w, x)] * 2, strict=False):
        run = slice(place * width, (place + 1) * width)
        own[:, run] *= 2.0 ** (
            rng.uniform(0, span, (len(own), 1)) * (rng.random((len(own), 1)) < 0.7)
        )
        other[:, run] = 0
    return x.astype(np.float32), w.T.astype(np.float32)


def assert_faithful(actual, reference, exact):
    for axis in (-1, -2):
        ours, theirs = (
            np.linalg.norm(oracle.f64(y) - exact, axis=axis) for y in (actual, reference)
        )
        np.testing.assert_array_less(ours, 1.25 * theirs + 1e-300)


def by_reference(options):
    return options | {"backend": "reference", "device": None}


@pytest.mark.parametrize(
    ("format", "stored"),
    [
        ("mxfp8", "neither"),
        ("mxfp8", "both"),
        ("mxfp4", "rhs"),
        pytest.param("mxfp6", "neither", marks=pytest.mark.slow),
        pytest.param("mxfp8_e5m2", "neither", marks=pytest.mark.slow),
    ],
)
def test_the_product(options, format, stored):
    def product(options, x, w):
        x = mxfp.quantize(x, format, backend="reference") if stored == "both" else x
        w = w if stored == "neither" else mxfp.quantize(w, format, 0, backend="reference")
        return mxfp.quantized_dot(x, w, recipe=mxfp.Recipe(format), **options)

    ours, reference = (
        jax.jit(functools.partial(product, o)) for o in (options, by_reference(options))
    )
    for x, w in map(draw, SEEDS):
        assert_faithful(ours(x, w), reference(x, w), oracle.f64(x) @ oracle.f64(w))


@pytest.mark.parametrize("sizes", [None, [M - 3 * M // 7, 0, 3 * M // 7]], ids=["dense", "ragged"])
def test_all_three_gemms(options, sizes):
    def gemms(options, x, w, g):
        if sizes is None:
            dot, w = functools.partial(mxfp.quantized_dot, **options), w[0]
        else:
            groups = jnp.array(sizes)
            dot = functools.partial(mxfp.quantized_ragged_dot, group_sizes=groups, **options)
        y, pullback = jax.vjp(dot, x, w)
        return y, *pullback(g)

    def exact(x, w, g):
        x, w, g = map(oracle.f64, (x, w, g))
        if sizes is None:
            return x @ w[0], g @ w[0].T, x.T @ g
        xs, gs = (np.split(y, np.cumsum(sizes)[:-1]) for y in (x, g))
        rows = np.vstack(list(map(np.matmul, xs, w))), np.vstack(list(map(np.matmul, gs, w.mT)))
        return *rows, np.stack([a.T @ b for a, b in zip(xs, gs, strict=True)])

    ours, reference = (
        jax.jit(functools.partial(gemms, o)) for o in (options, by_reference(options))
    )
    for seed in SEEDS[:2] if sizes and not hardware.ON_HOPPER else SEEDS:
        (x, w), (g, turned) = draw(seed), draw(seed, M, N, K)
        # Each group starts its blocks of tokens afresh.
        groups = [draw(seed, K, size, N) for size in sizes or [M] if size]
        tokens, h = np.hstack([a for a, _ in groups]), np.vstack([b for _, b in groups])
        # Each GEMM has its own contraction, and so its own outliers.
        for i, (x_i, w_i, g_i) in enumerate([(x, w, g), (x, turned.T, g), (tokens.T, w, h)]):
            arrays = x_i, np.stack([w_i, -w_i, 2 * w_i]), g_i
            assert_faithful(*(fn(*arrays)[i] for fn in (ours, reference, exact)))


@pytest.mark.parametrize("size", [1e5, 1e19, 1e37])
def test_outliers_of_any_size_on_both_sides(options, size, rng):
    x, w = rng.normal(size=(M, K)).astype("f"), rng.normal(size=(K, N)).astype("f")
    x[:, :32], w[:32], x[:, 32:64], w[32:64] = size, 0, 0, size
    ours, reference = (mxfp.quantized_dot(x, w, **o) for o in (options, by_reference(options)))
    assert_faithful(ours, reference, oracle.f64(x) @ oracle.f64(w))


@pytest.mark.parametrize("other", ["fp8", "fp8_block"])
@hardware.needs_kernels
def test_beside_an_operand_that_is_not_folded(other, rng):
    x, w = rng.normal(size=(M, K)).astype("f"), rng.normal(size=(K, N)).astype("f")
    x[::2, :32], w[:32] = 1e8, 0
    expected = oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, other, 0)
    with hardware.kernels():
        dot = functools.partial(mxfp.quantized_dot, backend="hopper", device=hardware.H100)
        oracle.assert_product(dot(x, w, recipe=mxfp.Recipe(("mxfp8", other))), *expected, 3e-3)
        turned = dot(w.T, x.T, recipe=mxfp.Recipe((other, "mxfp8"), fast_accumulate=True))
        oracle.assert_product(turned.T, *expected, 1e-2)


@pytest.mark.parametrize("data", ["normal", "relu", "product", "padded"])
def test_ordinary_data_keeps_no_block(data, rng):
    """Or it would leave the fast path."""
    x, y = rng.normal(size=(2, 256, 1024))
    x = {"normal": x, "relu": x.clip(0), "product": x * y, "padded": x * (np.arange(1024) < 500)}[
        data
    ]
    assert not folding.fold(unpacked(mxfp.quantize(x, "mxfp8"))).scales.any()
