"""qwix adds adapters by patching JAX's functions while a model runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import mxfp
from tests.support import oracle

qwix = pytest.importorskip("qwix")
pytestmark = [
    pytest.mark.usefixtures("as_flax_expects"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix"),
]
X = np.random.default_rng(0).normal(size=(16, 32)).astype("f")


def with_adapters(model, *args, **kwargs):
    provider = qwix.LoraProvider(module_path=".*", rank=4, alpha=4.0)
    return qwix.apply_lora_to_model(model, provider, *args, **kwargs)


def expected(kernel, a, b, input_format):
    base = oracle.fake_quantize(X, input_format) @ oracle.fake_quantize(kernel, "mxfp4", 0)
    return base + X @ oracle.f64(a) @ oracle.f64(b)


@pytest.mark.parametrize("is_packed", [False, True], ids=["wrapped", "packed"])
def test_adapters_train_on_an_nnx_model(is_packed):
    plain = nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    base = mxfp.quantize_params(plain, X) if is_packed else mxfp.quantize_model(plain, "mxfp4")
    model = with_adapters(base, X, rngs=nnx.Rngs(1))
    layer = model.layers[0]
    gradient = nnx.grad(lambda model: model(X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    for step in (gradient, nnx.jit(gradient)):
        slope = step(model)["layers"][0]["kernel_lora_b"][...]
        assert_allclose(slope, (X @ layer.kernel_lora_a[...]).T @ np.ones((16, 8)), atol=1e-4)
        layer.kernel_lora_b[...] -= slope / 10
    weights = plain.layers[0].kernel[...], layer.kernel_lora_a[...], layer.kernel_lora_b[...]
    assert_allclose(model(X), expected(*weights, None if is_packed else "mxfp4"), atol=1e-4)
    assert isinstance(layer.kernel.get_value(), mxfp.QTensor) == is_packed


def test_adapters_on_a_linen_model():
    rules = {".*_lora_[ab]": None, ".*": "mxfp4"}
    model = with_adapters(mxfp.quantize_model(linen.Dense(8), rules))
    params = model.init(jax.random.key(0), X)["params"] | {"kernel_lora_b": jnp.ones((4, 8))}
    weights = (params[name] for name in ("kernel", "kernel_lora_a", "kernel_lora_b"))
    assert_allclose(model.apply({"params": params}, X), expected(*weights, "mxfp4"), atol=1e-4)
