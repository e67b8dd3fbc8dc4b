import gfloat
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxfp
from tests.support import oracle

ML_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def at_scale_one(values, element):
    """Quantizes `values` in one block, beside the element maximum that fixes its scale."""
    x = np.array([*values, oracle.ELEMENTS[element].max], np.float32)
    return mxfp.quantize(x, mxfp.Format(element, "row", "e8m0"), scale_rule="floor")


def stored_codes(q, bits):
    stream = np.unpackbits(np.asarray(q.values).view(np.uint8), bitorder="little")
    return stream.reshape(-1, bits) @ 2 ** np.arange(bits)


def test_names_stand_for_the_specified_records():
    assert {name: mxfp.Format(*spec) for name, spec in oracle.FORMATS.items()} == mxfp.FORMATS
    bits = [8.25, 8.25, 6.25, 6.25, 4.25, 8.25, 4.5, 8, 8, 8, 8.25, 8, 8, 4.31]
    assert [round(format.bits_per_value, 2) for format in mxfp.FORMATS.values()] == bits


@pytest.mark.parametrize("element", oracle.ELEMENTS)
def test_every_finite_code_survives_decode_then_encode(element):
    info = oracle.ELEMENTS[element]
    decoded = {code: gfloat.decode_float(info, code).fval for code in range(2**info.k)}
    codes = [code for code, value in decoded.items() if abs(value) <= info.max]
    values = np.array([decoded[code] for code in codes])
    q = at_scale_one(values, element)
    np.testing.assert_array_equal(stored_codes(q, info.k)[: len(codes)], codes)
    np.testing.assert_array_equal(q.dequantize()[:-1], values)


@pytest.mark.parametrize("element", ML_DTYPES)
def test_ties_and_their_neighbours_round_as_ml_dtypes_does(element):
    dtype, info = ML_DTYPES[element], oracle.ELEMENTS[element]
    grid = np.arange(2 ** (info.k - 1), dtype=np.uint8).view(dtype).astype(np.float32)
    ties = (grid[1:] + grid[:-1])[np.isfinite(grid[1:])] / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    codes = stored_codes(at_scale_one(x, element), info.k)[: x.size]
    np.testing.assert_array_equal(codes, x.astype(dtype).view(np.uint8))


def test_e2m1_ties_go_to_even():
    q = at_scale_one([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "e2m1")
    assert q.dequantize()[:-1].tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_mxint8_saturates_at_both_ends():
    q = mxfp.quantize(jnp.array([-1.999, 1.999]), "mxint8", scale_rule="floor")
    assert q.values.tolist() == [-128, 127]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mxfp.Format("e4m4", 32, "e8m0"), "Unknown element type 'e4m4'.*Did you mean"),
        (lambda: mxfp.Format("e4m3", 32, "f16"), "Unknown scale type 'f16'"),
        (lambda: mxfp.Format("e4m3", 0, "f32"), "block=0 is not a block"),
        (lambda: mxfp.Format("e4m3", (128, 64), "f32"), "a square such as"),
        (lambda: mxfp.Format("e2m1", "tensor", "f32"), "can hold a NaN"),
        (lambda: mxfp.Quantizer("fp8", "floor"), "fp8 has f32 scales"),
        (lambda: mxfp.Recipe(("fp8",) * 3), "has 3 entries"),
        (lambda: mxfp.Recipe("mxfp4", hadamard=24), "hadamard=24.*power of two"),
    ],
)
def test_bad_records_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
