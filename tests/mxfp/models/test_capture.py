import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import mxfp


def assert_operands(actual, expected):
    assert list(actual) == list(expected)
    for name, pair in expected.items():
        for a, e in zip(actual[name], pair, strict=True):
            np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-4, strict=True)


@jax.default_matmul_precision("highest")
def test_each_layer_of_a_scan_with_the_unquantized_activations(rng):
    stack, head, x = (rng.normal(size=s).astype("f") for s in ((2, 8, 8), (3, 8), (5, 8)))

    @jax.jit
    def model(params, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        x = lax.scan(layer, x, params["stack"])[0]
        return (params["head"] @ x.T) @ x

    hidden = np.tanh(x @ stack[0])
    expected = {"stack[0]": (x, stack[0]), "stack[1]": (hidden, stack[1])}
    expected["head"] = np.tanh(hidden @ stack[1]), head.T
    assert_operands(mxfp.capture(model, {"stack": stack, "head": head}, x), expected)


def test_each_expert_with_its_own_tokens(rng):
    experts, x = (rng.normal(size=s).astype("f") for s in ((3, 8, 2), (6, 8)))

    def model(params, x):
        dense = jnp.einsum("etd,edh->eth", x.reshape(3, 2, 8), params["dense"])
        return dense, lax.ragged_dot(x, params["ragged"], jnp.array([1, 0, 4]))

    expected = {f"dense[{i}]": (x[2 * i :][:2], experts[i]) for i in range(3)}
    expected |= {"ragged[0]": (x[:1], experts[0]), "ragged[2]": (x[1:5], experts[2])}
    assert_operands(mxfp.capture(model, {"dense": experts, "ragged": experts}, x), expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_nnx_model_keeps_its_state(wrapped):
    rngs, x = nnx.Rngs(0), np.arange(24, dtype="f").reshape(2, 3, 4)
    model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    model = mxfp.quantize_model(model) if wrapped else model
    expected = {"layers/0/kernel": (x.reshape(6, 4), np.asarray(model.layers[0].kernel[...]))}
    assert_operands(mxfp.capture(model, x), expected)
    assert not model.layers[1].mean[...].any()


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
@pytest.mark.slow
def test_rules_from_a_linen_model_fit_that_model(rng):
    model, x = linen.Sequential([linen.Dense(32), linen.Dense(32)]), np.ones((4, 32), "f")
    variables = model.init(jax.random.key(0), x)
    variables["params"]["layers_0"]["kernel"] = jnp.asarray(
        rng.integers(-3, 4, (32, 32)), "float32"
    )
    c = mxfp.compare(
        mxfp.capture(model, variables, x), ["mxfp8", "mxfp4"], "reference", progress=False
    )
    rows = mxfp.report(mxfp.quantize_model(model, c.rules(min_sqnr_db=22)), variables, x).rows
    assert [row.recipe for row in rows] == ["mxfp4", "mxfp8"]


def test_what_cannot_be_captured():
    x = jnp.ones((4, 4))
    with pytest.raises(ValueError, match="before quantize_fn"):
        mxfp.capture(mxfp.quantize_fn(jnp.dot), x, x)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: mxfp.capture(jnp.dot, x, x))(x)
    with pytest.raises(TypeError, match="parameters first"):
        mxfp.capture(jnp.dot)
