"""A weight that the model multiplies by a scalar."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import mxfp
from tests.mxfp.models.analysis.test_reach import W, X
from tests.mxfp.models.test_functions import SPELLINGS, assert_quantized, quantize_fn
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
LAYERS = {
    "right": lambda w, x: x @ (w * 0.3),
    "left": lambda w, x: x @ (jnp.full((1, 1), 0.3) * w),
    "twice": lambda w, x: x @ ((w.T * 0.6).T / 2),
    "made in a jit": lambda w, x: x @ jax.jit(lambda w: w * 0.3)(w),
} | {
    name: lambda w, x, name=name: SPELLINGS[name](w * 0.3, x)
    for name in ("einsum", "weight first", "ragged", "jit", "remat", "scanned weights", "cond")
}
QUICK = ("right", "twice", "scanned weights")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LAYERS]
)
def test_the_weight_is_rounded_alone_and_packs_to_the_same(name):
    layer, recipe = LAYERS[name], mxfp.RECIPES["mxfp8"]
    packed = mxfp.quantize_params(layer, W, X, format=recipe)
    assert isinstance(packed, mxfp.QTensor)
    for weight in (W, packed):
        assert_quantized(quantize_fn(layer, recipe)(weight, X) / 0.3, X, W)
        assert [row.recipe for row in mxfp.report(quantize_fn(layer), weight, X).rows] == ["mxfp8"]


def test_a_learned_scalar_has_its_gradient():
    qfn = quantize_fn(lambda p: (X @ (p["w"] * p["s"])).sum())
    gradients = jax.jit(jax.grad(qfn))({"w": W, "s": jnp.float32(0.25)})
    assert_quantized(gradients["w"] * 4, X.T, np.ones((32, 32)))
    product = oracle.fake_quantize(X, "mxfp8") @ oracle.fake_quantize(W, "mxfp8", 0)
    assert_allclose(gradients["s"], product.sum(), rtol=1e-4)
    frozen = quantize_fn(lambda s: (X @ lax.stop_gradient(s[0] * s[1])).sum())
    assert jax.grad(frozen)((W, 0.25))[1] == 0


def test_other_readers_get_the_scaled_weight():
    product, scaled = quantize_fn(lambda w: (X @ (s := w * 0.3), s.T))(W)
    assert_quantized(product / 0.3, X, W)
    np.testing.assert_array_equal(scaled, (W * 0.3).T)


def test_float16_does_not_overflow_before_the_scalar():
    w = jnp.full((32, 32), 256, jnp.float16)
    assert (quantize_fn(lambda w: w @ (w / 1024))(w) == 2048).all()


def test_a_weight_that_the_model_rounds_itself_is_computed():
    def layer(w):
        return X @ ((w * 50).astype(jnp.float8_e4m3fn).astype(w.dtype) / 50)

    with pytest.warns(UserWarning, match="computed"):
        np.testing.assert_array_equal(quantize_fn(layer)(W), layer(W))
