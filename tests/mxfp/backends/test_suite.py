"""One suite for every back end. Without a Hopper GPU, its kernels run in the interpreter."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from tests.mxfp.backends.conftest import Route
from tests.support import hardware, oracle

M, K, N = 17, 200, 24
LAST = (((1,), (1,)), ((), ()))


def operands(rng, m=M, k=K, n=N):
    return rng.normal(size=(m, k)).astype(np.float32), rng.normal(size=(k, n)).astype(np.float32)


def quantized(x, w, lhs_format="mxfp8", rhs_format=None):
    return oracle.fake_quantize(x, lhs_format), oracle.fake_quantize(w, rhs_format or lhs_format, 0)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_random_one_signed_and_real_data(route, format, rng):
    real = np.load(pathlib.Path(__file__).parents[2] / "data" / "smollm2_layer.npz")
    x, w = operands(rng)
    for lhs, rhs in ((x, w), (np.abs(x), np.abs(w)), (real["inputs"], real["weight"])):
        product = route.dot(lhs, rhs, recipe=mxfp.Recipe(format))
        route.check(product, *quantized(lhs, rhs, format))


@pytest.mark.parametrize(
    ("lhs_format", "rhs_format"),
    [
        ("mxfp8", "mxfp4"),
        ("mxfp8_e5m2", "mxfp6"),
        ("nvfp4", "nvfp4"),
        ("fp8_block", "fp8_block2d"),
        ("fp8_tensor", "fp8_block"),
        ("mxfp4", "fp8"),
        ("int8", "mxint8"),
        ("int8", "int4"),
    ],
)
def test_stored_operands_of_mixed_formats(route, lhs_format, rhs_format, rng):
    x, w = operands(rng)
    product = route.dot(mxfp.quantize(x, lhs_format), mxfp.quantize(w, rhs_format, axis=0))
    route.check(product, *quantized(x, w, lhs_format, rhs_format))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 40, 1), (130, 1, 131)])
def test_sizes_act_as_if_zero_padded(route, m, k, n, rng):
    x, w = operands(rng, m, k, n)
    route.check(route.dot(x, w), *quantized(x, w))


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_operands_that_are_constants_of_the_program(route, format, rng):
    x, w = operands(rng, 8, 96, 6)
    w *= 2.0 ** rng.integers(0, 8, w.shape).astype(np.float32)
    q = mxfp.quantize(w, format, axis=0)
    dot = functools.partial(route.dot, recipe=mxfp.Recipe(format))
    for product in jax.jit(lambda: (dot(x, w), dot(x, q), dot(q.T, x.T).T))():
        route.check(product, *quantized(x, w, format))


@pytest.mark.parametrize("tokens", [(8, 12), pytest.param((5, 7), marks=pytest.mark.slow)])
def test_a_rotation_runs_across_the_axes_of_the_tokens(route, tokens, rng):
    x, w, g = (rng.normal(size=s).astype("f") for s in ((*tokens, 32), (32, 8), (*tokens, 8)))
    recipe = mxfp.Recipe("mxfp8", "mxfp8", "mxfp8", hadamard=32)

    def gradient(x, g):
        return jax.vjp(lambda w: route.dot(x, w, recipe=recipe), w)[1](g)[0]

    flat = gradient(x.reshape(-1, 32), g.reshape(-1, 8))
    np.testing.assert_allclose(gradient(x, g), flat, atol=1e-4)


def test_batch_axes_and_vmap(route, rng):
    x, w = rng.normal(size=(2, 5, 72)), rng.normal(size=(72, 2, 6))
    lhs, rhs = oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp8", 0).swapaxes(0, 1)
    route.check(route.dot(x, w, (((2,), (0,)), ((0,), (1,)))), lhs, rhs)
    route.check(jax.vmap(route.dot, (0, None))(x, w[:, 0]), lhs, rhs[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_results_are_rounded_once(route, dtype, rng):
    x, w = (a.astype(dtype) for a in operands(rng))
    product = route.dot(x, w, preferred_element_type=None)
    assert product.dtype == dtype
    oracle.assert_product(product, *quantized(x, w), tolerance=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block"])
def test_both_gradients_are_quantized_along_their_own_contraction(route, recipe, rng):
    (x, w), g = operands(rng, 40, 136, 33), rng.normal(size=(40, 33)).astype(np.float32)
    grad_x, grad_w = jax.vjp(lambda x, w: route.dot(x, w, recipe=recipe), x, w)[1](g)
    weight_format = "fp8_block2d" if recipe == "fp8_block" else recipe
    route.check(grad_x, *quantized(g, w.T, recipe, weight_format))
    route.check(grad_w, *quantized(x.T, g, recipe))


def test_gradients_after_a_hadamard_transform(route, rng):
    (x, w), g = operands(rng, 40, 64, 33), rng.normal(size=(40, 33)).astype(np.float32)
    recipe = mxfp.Recipe("mxfp4", hadamard=32)
    x, g = np.rint(x * 16), np.rint(g * 16)
    actual, expected = (
        jax.vjp(functools.partial(dot, recipe=recipe), x, w)[1](g)
        for dot in (route.dot, Route("reference", None).dot)
    )
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, atol=3e-3 * np.abs(e).max())


def rows(first, second):
    """An operand of the usual shape whose rows are a block of `first`, then one of `second`."""
    x = np.zeros((max(M, N), K), np.float32)
    x[:, :32], x[:, 32:64] = first, second
    return x


def test_a_small_block_beside_a_large_one_is_kept(route):
    assert (route.dot(rows(1, 2**-8)[:M], rows(1, 1).T) == 32.125).all()


@pytest.mark.parametrize("precision", [None, "highest"])
def test_huge_blocks_that_meet_tiny_ones(route, precision):
    product = route.dot(rows(2**20, 2**-20)[:M], rows(2**-20, 2**20).T, precision=precision)
    assert (product == 64).all()


@pytest.mark.parametrize(
    "format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8", "fp8_tensor", "int8"]
)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_reaches_its_row_alone(route, format, bad):
    x = np.ones((M, K), np.float32)
    x[5, 70] = bad
    product = np.asarray(route.dot(x, np.ones((K, N), np.float32), recipe=mxfp.Recipe(format)))
    assert not np.isfinite(product[5]).any()
    np.testing.assert_allclose(np.delete(product, 5, axis=0), K, rtol=1e-3)


@pytest.mark.parametrize("format", ["mxfp8", "fp8"])
@pytest.mark.parametrize(("left", "right"), [(1e-30, 1e30), (1e-17, 1e-17), (1e17, 1e17), (0, 1)])
def test_extreme_scales(route, format, left, right, rng):
    x, w = operands(rng)
    x, w = x * np.float32(left), w * np.float32(right)
    route.check(route.dot(x, w, recipe=mxfp.Recipe(format)), *quantized(x, w, format))


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_block"])
def test_long_one_signed_sums_do_not_stall(route, recipe, rng):
    if route.backend == "hopper" and not hardware.ON_HOPPER:
        pytest.skip("the interpreter has no short accumulator")
    ones = np.ones((16, 32768), np.float32)
    np.testing.assert_allclose(route.dot(ones, ones.T, recipe=recipe), 32768, rtol=3e-5)
    x = rng.uniform(size=ones.shape).astype(np.float32)
    expected = quantized(x, x.T, recipe, "fp8_block2d" if recipe == "fp8_block" else recipe)
    oracle.assert_product(route.dot(x, x.T, recipe=recipe), *expected, tolerance=3e-3)


def test_stochastic_rounding(route):
    x = np.full((323, 32), 1.3, np.float32)
    x[:, 0] = 6
    recipe = mxfp.Recipe((mxfp.Quantizer("mxfp4", stochastic=True), "mxfp4"))
    rounded = np.asarray(route.dot(x, np.eye(32), recipe=recipe, key=jax.random.key(0)))[:, 1:]
    assert set(rounded.flat) == {1, 1.5}
    assert rounded.mean() == pytest.approx(1.3, abs=0.01)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8", "nvfp4"])
def test_scales_whose_product_is_subnormal(route, format):
    x, w = np.full((M, 64), 1e-20, np.float32), np.full((64, N), 1e-15, np.float32)
    dot = functools.partial(route.dot, recipe=mxfp.Recipe(format))
    for product in (dot(x, w), jax.jit(dot)(x[:1], w[:, :1])):
        np.testing.assert_allclose(product, 6.4e-34, rtol=1e-3)
