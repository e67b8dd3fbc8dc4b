import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

import mxfp
from tests.support import oracle


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield  # qwix relies on it.


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_there_and_back_keeps_every_value(format, rng):
    q = mxfp.quantize(rng.normal(size=(2, 131, 5)).astype(jnp.bfloat16), format, axis=1)
    qarray, values = jax.jit(mxfp.to_qwix)(q), q.dequantize(jnp.float32)
    np.testing.assert_array_equal(jax.jit(qwix.dequantize)(qarray.astype(jnp.float32)), values)
    back = jax.jit(lambda qarray: mxfp.from_qwix(qarray).dequantize(jnp.float32))
    np.testing.assert_array_equal(back(qarray), values)


@pytest.mark.parametrize(
    ("qtype", "options", "format", "axis"),
    [
        ("mxfp8", {"channelwise_axes": [0], "tiled_axes": {1: 32}}, "mxfp8", -1),
        ("mxfp4", {"channelwise_axes": [1], "tiled_axes": {0: 32}}, "mxfp4", -2),
        ("mxint8", {"channelwise_axes": [0], "tiled_axes": {1: 32}}, "mxint8", -1),
        (
            "nvfp4",
            {"channelwise_axes": [0], "tiled_axes": {1: 16}},
            "e2m1 with an f32 scale per 16",
            -1,
        ),
        (jnp.float8_e4m3fn, {"channelwise_axes": [1]}, "fp8", -2),
        (jnp.float8_e4m3fn, {}, "fp8_tensor", -1),
        (jnp.float8_e4m3fn, {"tiled_axes": {0: 128, 1: 128}}, "fp8_block2d", -1),
        (jnp.float8_e4m3fn, {"tiled_axes": {0: 64, 1: 128}}, "fp8_block", -1),
        (jnp.int8, {"channelwise_axes": [0]}, "int8", -1),
        (jnp.int4, {"channelwise_axes": [1], "tiled_axes": {0: 128}}, "int4", -2),
        (jnp.int4, {"tiled_axes": {0: 128, 1: 128}, "calibration_method": "minmax"}, "int4", -1),
    ],
)
def test_what_qwix_makes_keeps_its_values_and_format(qtype, options, format, axis, rng):
    x = jnp.asarray(rng.normal(size=(256, 256)), jnp.bfloat16).at[:32, :32].set(0)
    qarray = jax.jit(lambda x: qwix.quantize(x, qtype, **options))(x)
    q = jax.jit(mxfp.from_qwix)(qarray)
    assert (q.format.name, q.axis, q.dtype) == (format, axis, jnp.bfloat16)
    np.testing.assert_array_equal(oracle.f64(q.dequantize()), oracle.f64(qwix.dequantize(qarray)))


def test_nvfp4_scales_that_were_never_rounded_are_kept(rng):
    x = jnp.asarray(rng.normal(size=(2, 32)), jnp.float32)
    qarray = qwix.quantize(x, "nvfp4", channelwise_axes=[0], tiled_axes={1: 16})
    assert mxfp.from_qwix(qarray).format.name == "nvfp4"
    qarray = qarray.replace(scale=qarray.scale * 1.01)
    np.testing.assert_array_equal(mxfp.from_qwix(qarray).dequantize(), qwix.dequantize(qarray))


def test_a_qarray_is_an_operand_and_its_zero_blocks_do_not_spoil_folding(rng):
    w = jnp.asarray(rng.normal(size=(64, 8)) * 1e-8, jnp.float32).at[:32].set(0)
    qarray = qwix.quantize(w, "mxfp8", channelwise_axes=[1], tiled_axes={0: 32})
    product = mxfp.quantized_dot(jnp.ones((4, 64)), qarray, backend="tiled", device="TPU v6e")
    oracle.assert_product(product, np.ones((4, 64)), oracle.f64(qwix.dequantize(qarray)), 3e-3)


def test_what_cannot_be_exact_is_refused():
    x = jnp.ones((2, 32))
    with pytest.raises(ValueError, match="a zero point"):
        mxfp.from_qwix(qwix.quantize(x, jnp.int8, calibration_method="minmax"))
    with pytest.raises(ValueError, match="qtype 'nf4'"):
        mxfp.from_qwix(qwix.quantize(x, "nf4"))
    odd = dataclasses.replace(mxfp.to_qwix(mxfp.quantize(x, "mxfp8")), scale=jnp.full((2, 1), 3.0))
    with pytest.raises(ValueError, match=r"must have e8m0 scales.* 3\.0"):
        mxfp.from_qwix(odd)
    assert np.isnan(jax.jit(mxfp.from_qwix)(odd).dequantize()).all()
