"""`Quantizer(amax=)`, on each path that quantizes."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import mxfp
from mxfp import Quantizer
from tests.support import hardware, oracle

AMAX = 1.75
FIXED = Quantizer("fp8_tensor", amax=AMAX)
formats = pytest.mark.parametrize("format", ["fp8_tensor", "fp8", "int8", "nvfp4"])


def expected(x, format="fp8_tensor", axis=-1, amax=AMAX):
    """Clipped, and rounded beside a block that has the range's largest value."""
    x = np.moveaxis(np.clip(x, -amax, amax), axis, -1)
    beside = np.concatenate([np.full((*x.shape[:-1], 16), amax, "f"), x], -1)
    return np.moveaxis(oracle.fake_quantize(beside, format)[..., 16:], -1, axis)


def data(rng, *shape):
    """Some rows clip, and others stay far inside the range."""
    return (rng.normal(size=shape) * 4.0 ** rng.integers(-3, 2, (*shape[:-1], 1))).astype("f")


@formats
def test_values_clip_and_the_scale_ignores_them(format, rng):
    x, quantizer = data(rng, 8, 40), Quantizer(format, amax=AMAX)
    x[0, :2] = 3e38, -3e38
    for y in (x, x[1:2].repeat(8, 0) / 100):
        np.testing.assert_array_equal(mxfp.quantize(y, quantizer).dequantize(), expected(y, format))


@formats
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_is_not_clipped_away(format, bad):
    x = np.ones((8, 40), "f")
    x[2, 3] = bad
    result = np.asarray(mxfp.quantize(x, Quantizer(format, amax=AMAX)).dequantize())
    assert not np.isfinite(result[2, 3])
    assert np.isfinite(np.delete(result, 2, 0)).all()


def test_a_rows_scale_tells_of_its_nan():
    """The weight-only kernels look no further."""
    q = mxfp.quantize(np.array([[1, np.nan], [1, 1]], "f"), Quantizer("fp8", amax=AMAX))
    np.testing.assert_array_equal(np.isnan(q.scales), [[True], [False]])


def test_no_maximum_is_taken():
    dot = jax.jit(functools.partial(mxfp.quantized_dot, recipe=FIXED, backend="tiled"))
    x = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
    assert "stablehlo.reduce(" not in dot.lower(x, x).as_text()


def test_a_key_keeps_the_range():
    q = mxfp.quantize(jnp.array([100.0, 1.0]), FIXED, key=jax.random.key(0))
    assert q.dequantize()[0] == AMAX


@pytest.mark.parametrize(
    "backend", ["tiled", pytest.param("hopper", marks=[hardware.needs_kernels, pytest.mark.slow])]
)
def test_a_recipe_fixes_its_operands_but_not_the_cotangent(backend, rng):
    x, w, g = data(rng, 17, 40), data(rng, 40, 24), data(rng, 17, 24) * np.float32(1e-8)
    options = {"backend": backend, "device": hardware.H100 if backend == "hopper" else None}
    with hardware.kernels() if backend == "hopper" else contextlib.nullcontext():
        y, pullback = jax.vjp(functools.partial(mxfp.quantized_dot, recipe=FIXED, **options), x, w)
        dx, dw = pullback(g)
    x, w, g = expected(x), expected(w), oracle.fake_quantize(g, "fp8_tensor")
    for actual, *operands in ((y, x, w), (dx, g, w.T), (dw, x.T, g)):
        oracle.assert_product(actual, *operands, 3e-3 if hardware.ON_GPU else 2e-5)


@hardware.needs_kernels
def test_the_quantizing_kernel_declines():
    with pytest.raises(ValueError, match="a fixed range"):
        mxfp.quantize(jnp.ones(4), FIXED, backend="hopper", device=hardware.H100)


@pytest.mark.slow
@formats
def test_groups_and_shards_that_cut_blocks(format, rng):
    x, w, recipe = data(rng, 16, 64), data(rng, 2, 64, 8), Quantizer(format, amax=AMAX)
    options, (a, b) = (
        {"recipe": recipe, "backend": "reference"},
        (expected(x, format), expected(w, format, 1)),
    )
    ragged = mxfp.quantized_ragged_dot(x, w, jnp.array([5, 11]), **options)
    oracle.assert_product(ragged[:5], a[:5], b[0])
    oracle.assert_product(ragged[5:], a[5:], b[1])
    with jax.set_mesh(jax.make_mesh((8,), ("k",), devices=jax.devices("cpu"))):
        operands = jax.device_put((x, w[0]), (P(None, "k"), P("k")))
        oracle.assert_product(mxfp.quantized_dot(*operands, out_sharding=P(), **options), a, b[0])


def test_packing_keeps_the_range(rng):
    w = data(rng, 40, 8)
    packed = mxfp.quantize_params(lambda p, x: x @ p["w"], {"w": w}, w.T, format=FIXED)
    np.testing.assert_array_equal(packed["w"].dequantize(), expected(w))


@pytest.mark.parametrize(
    ("format", "amax", "message"),
    [
        *(("fp8", amax, "is not a range") for amax in (0, -1.0, np.nan, np.inf, 1e39, "1", True)),
        *((format, 1, "fits each block") for format in ("mxfp8", "fp8_block", "int4")),
    ],
)
def test_bad_ranges(format, amax, message):
    with pytest.raises(ValueError, match=message):
        Quantizer(format, amax=amax)
