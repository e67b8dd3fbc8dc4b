import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from tests.support import oracle

formats = pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_tensor", "fp8_block2d", "int4"])


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_nbytes_is_what_the_format_promises(format):
    x = jax.ShapeDtypeStruct((1024, 4096), jnp.bfloat16)
    q = jax.eval_shape(lambda x: mxfp.quantize(x, format), x)
    assert 8 * q.nbytes / q.size == pytest.approx(q.format.bits_per_value, abs=0.01)


@formats
def test_transposing_rounds_nothing(format, rng):
    q = mxfp.quantize(rng.normal(size=(2, 5, 131)), format)
    values = np.asarray(q.dequantize())
    np.testing.assert_array_equal(q.T.dequantize(), values.T)
    np.testing.assert_array_equal(q.mT.dequantize(), values.mT)
    assert (q.T.axis, q.mT.axis) == (-3, -2)


@formats
def test_scan_and_vmap_slice_and_stack(format, rng):
    x = (rng.normal(size=(2, 5, 131)) * [[[1]], [[100]]]).astype(np.float32)
    q = mxfp.quantize(x, format)
    _, scanned = jax.lax.scan(lambda _, layer: (None, layer.dequantize()), None, q)
    np.testing.assert_array_equal(scanned, q.dequantize())
    stacked = jax.vmap(lambda layer: mxfp.quantize(layer, format))(x)
    np.testing.assert_array_equal(
        stacked.dequantize(), [oracle.fake_quantize(m, format) for m in x]
    )


def test_the_smallest_and_the_nan_scale_code_decode():
    q = mxfp.quantize(jnp.full((2, 32), 256.0), "mxfp8")
    scales = np.array([[0], [255]], np.uint8).view(jnp.float8_e8m0fnu)
    values = mxfp.QTensor(q.values, scales, None, q.format, -1, q.dtype).dequantize()
    np.testing.assert_array_equal(values[:, 0], [2.0**-119, np.nan])


@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 1, 3, 40)])
def test_matmul_leaves_floats_alone(shape, rng):
    x, w = rng.normal(size=shape).astype(np.float32), rng.normal(size=(4, 40, 5))
    q, decoded = mxfp.quantize(w, "mxfp4", axis=1), oracle.fake_quantize(w, "mxfp4", 1)
    oracle.assert_product(x @ q, oracle.f64(x), decoded)
    if x.ndim > 1:
        oracle.assert_product(q.mT @ jnp.asarray(x).mT, decoded.mT, oracle.f64(x).mT)


def test_bad_uses():
    q = mxfp.quantize(jnp.ones(32), "mxfp8")
    with pytest.raises(TypeError, match="Cannot dequantize to int32"):
        q.dequantize(jnp.int32)
    with pytest.raises(ValueError, match="mT needs at least two axes"):
        _ = q.mT
    with pytest.raises(ValueError, match=r"Cannot multiply shapes \(3, 1\) @ \(32,\)"):
        jnp.ones((3, 1)) @ q
    with pytest.raises(TypeError, match="already quantized"):
        mxfp.quantize(q, "mxfp4")
