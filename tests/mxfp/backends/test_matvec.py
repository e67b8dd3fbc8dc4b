import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import mxfp
from tests.support import oracle

FUSED = "decode the weight while multiplying it by each token"


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def multiply(x, q):
    numbers = ((x.ndim - 1,), (q.axis + 2,)), ((), ())
    assert mxfp.explain(x, q, numbers, recipe=None, device="cpu").method == FUSED
    return mxfp.quantized_dot(x, q, numbers, recipe=None, device="cpu")


@pytest.mark.parametrize(("format", "axis"), [(f, i % 2) for i, f in enumerate(mxfp.FORMATS)])
def test_the_product_is_that_of_the_dequantized_weight(format, axis, rng):
    sizes = np.exp(3 * rng.normal(size=(264, 1))) * np.exp(3 * rng.normal(size=(1, 259)))
    x, w = rng.normal(size=(3, 264)).astype("f"), (sizes * rng.normal(size=(264, 259))).astype("f")
    q = mxfp.quantize(w.T if axis else w, format, axis)
    oracle.assert_product(multiply(x, q), oracle.f64(x), oracle.fake_quantize(w, format, 0))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4"])
def test_every_code_and_every_scale_is_decoded_as_dequantize_does(format):
    q = mxfp.quantize(jnp.zeros((8, 2**16)), format, axis=0)
    codes, scales = np.divmod(np.arange(2**16), 256)
    values = np.zeros(q.values.shape, np.uint8)
    values[0] = codes
    scales = scales.astype(np.uint8)[None].view(q.scales.dtype)
    q = dataclasses.replace(q, values=values.view(q.values.dtype), scales=scales)
    np.testing.assert_array_equal(multiply(jnp.eye(1, 8), q)[0], q.dequantize()[0])


@pytest.mark.parametrize(("format", "k"), [("mxfp4", 8 * 12), ("mxfp6", 8 * 6), ("nvfp4", 8 * 5)])
def test_shards_may_cut_blocks_and_bytes(format, k, rng):
    x, w = (rng.uniform(size=shape).astype("f") for shape in ((2, k), (k, 2048)))
    q = mxfp.quantize(w, format, axis=0)
    mesh = jax.make_mesh((8,), ("k",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        product = jax.jit(multiply)(jax.device_put(x, P(None, "k")), q)
    oracle.assert_product(product, oracle.f64(x), oracle.fake_quantize(w, format, 0))


def test_packed_experts(rng):
    x, w = rng.normal(size=(4, 256)).astype("f"), rng.normal(size=(3, 256, 256)).astype("f")
    q, sizes = mxfp.quantize(w, "mxfp4", axis=1), jnp.array([1, 0, 3])
    assert FUSED in mxfp.explain(x, q, group_sizes=sizes, recipe=None, device="cpu").method
    product = mxfp.quantized_ragged_dot(x, q, sizes, recipe=None, device="cpu")
    for rows, expert in ((slice(1), 0), (slice(1, 4), 2)):
        expected = oracle.fake_quantize(w[expert], "mxfp4", 0)
        oracle.assert_product(product[rows], oracle.f64(x[rows]), expected)


def test_the_weight_is_never_held_as_floats():
    q = mxfp.quantize(jnp.ones((1024, 1024), jnp.bfloat16), "mxfp4", axis=0)
    compiled = jax.jit(multiply).lower(jnp.ones((2, 1024), jnp.bfloat16), q).compile()
    assert compiled.out_info.dtype == jnp.bfloat16
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * q.size
