import dataclasses
import pickle
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import mxfp
from tests.support import hardware, oracle

slow = pytest.mark.slow


def draw(rng, *shapes):
    return [rng.normal(size=shape).astype("f") for shape in shapes]


@pytest.mark.parametrize(
    "formats",
    [
        (None, "nvfp4"),
        ("fp8_tensor", "mxfp4"),
        *(pytest.param((name, name), marks=slow) for name in oracle.FORMATS),
    ],
    ids=str,
)
def test_gradients_are_those_of_the_rounded_product(formats, rng):
    x, w, g = draw(rng, (2, 5, 3, 24), (3, 24, 7), (2, 5, 7))
    recipe = mxfp.Recipe(formats, straight_through=True)

    def dot(x, w):
        return mxfp.quantized_einsum("btnh,nhd->btd", x, w, recipe=recipe, backend="reference")

    dx, dw = jax.jit(lambda x, w: jax.vjp(dot, x, w)[1](g))(x, w)
    lhs = oracle.fake_quantize(x.reshape(10, 72), formats[0])
    rhs, g = oracle.fake_quantize(w.reshape(72, 7), formats[1], 0), oracle.f64(g).reshape(10, 7)
    oracle.assert_product(dx.reshape(10, 72), g, rhs.T)
    oracle.assert_product(dw.reshape(72, 7), lhs.T, g)


@slow
def test_experts(rng):
    x, w, g = draw(rng, (6, 32), (2, 32, 8), (6, 8))
    recipe, sizes = mxfp.Recipe("mxfp4", straight_through=True), np.array([2, 3], np.int32)
    ours = jax.vjp(lambda x, w: mxfp.quantized_ragged_dot(x, w, sizes, recipe), x, w)[1](g)
    rounded = (oracle.fake_quantize(a, "mxfp4", 1).astype("f") for a in (x, w))
    plain = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes, "highest"), *rounded)[1](g)
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_on_a_mesh(kind, format, rng):
    x, w, g = draw(rng, (8, 96), (96, 16), (8, 16))
    recipe = mxfp.Recipe(format, straight_through=True)

    def dot(x, w):
        out = jax.P("a") if kind == AxisType.Explicit else None
        return mxfp.quantized_dot(x, w, recipe=recipe, out_sharding=out)

    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))):
        placed = jax.device_put((x, w, g), (jax.P("a", "b"), jax.P("b"), jax.P("a")))
        dx, dw = jax.jit(lambda x, w, g: jax.vjp(dot, x, w)[1](g))(*placed)
    oracle.assert_product(dx, oracle.f64(g), oracle.fake_quantize(w, format, 0).T)
    oracle.assert_product(dw, oracle.fake_quantize(x, format).T, oracle.f64(g))


@slow
@hardware.needs_kernels
def test_operands_that_a_kernel_prepared_lower_for_the_gradients():
    recipe, x = mxfp.Recipe("mxfp8", straight_through=True), jax.ShapeDtypeStruct((512, 512), "f")

    def loss(x, w):
        y = mxfp.quantized_dot(x, w, recipe=recipe, backend="hopper", device=hardware.H100)
        return (y * y).sum()

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(x, x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    # The dot that marks the product for remat policies contracts nothing.
    assert len(re.findall(r"stablehlo.dot_general.*contracting_dims = \[\d", text)) == 2


@slow
@hardware.needs_kernels
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_a_wrapped_model_on_the_kernels(format, rng):
    x, w, g = draw(rng, (64, 256), (256, 128), (64, 128))
    options = {"backend": "hopper", "device": hardware.H100}
    layer = mxfp.quantize_fn(
        lambda w, x: x @ w, mxfp.Recipe(format, straight_through=True), **options
    )
    with hardware.kernels():  # The outer wrapper must not take the kernels for the user's own.
        own = mxfp.quantize_fn(lambda w, x: mxfp.quantized_dot(x, w, **options))
        jax.eval_shape(own, w, x)
        dw, dx = jax.jit(lambda w, x: jax.vjp(layer, w, x)[1](g))(w, x)
    oracle.assert_product(dx, oracle.f64(g), oracle.fake_quantize(w, format, 0).T)
    oracle.assert_product(dw, oracle.fake_quantize(x, format).T, oracle.f64(g))


def test_the_recipe():
    recipe = mxfp.Recipe((None, "nvfp4"), straight_through=True)
    assert recipe == dataclasses.replace(recipe) == pickle.loads(pickle.dumps(recipe))
    with pytest.raises(ValueError, match="Leave grad_weight out"):
        mxfp.Recipe("mxfp4", grad_weight="mxfp8", straight_through=True)
