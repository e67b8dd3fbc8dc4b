"""The formats and the dot in NumPy and gfloat, sharing no code with the library."""

import gfloat
import numpy as np
from gfloat import formats

ELEMENTS = {
    "e4m3": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e2m3": formats.format_info_ocp_e2m3,
    "e3m2": formats.format_info_ocp_e3m2,
    "e2m1": formats.format_info_ocp_e2m1,
    "int8": formats.format_info_ocp_int8,
}
FORMATS = {
    "mxfp8": ("e4m3", 32, "e8m0"),
    "mxfp8_e5m2": ("e5m2", 32, "e8m0"),
    "mxfp6": ("e2m3", 32, "e8m0"),
    "mxfp6_e3m2": ("e3m2", 32, "e8m0"),
    "mxfp4": ("e2m1", 32, "e8m0"),
    "mxint8": ("int8", 32, "e8m0"),
    "nvfp4": ("e2m1", 16, "e4m3"),
    "fp8": ("e4m3", "row", "f32"),
    "fp8_e5m2": ("e5m2", "row", "f32"),
    "fp8_tensor": ("e4m3", "tensor", "f32"),
    "fp8_block": ("e4m3", 128, "f32"),
    "fp8_block2d": ("e4m3", (128, 128), "f32"),
    "int8": ("int8", "row", "f32"),
    "int4": ("int4", 128, "f32"),
}
TINY = np.float32(2.0**-126)


def f64(x):
    return np.asarray(x).astype(np.float64)


def round_elements(x, element):
    if element == "int8":
        return np.clip(np.rint(f64(x) * 64), -128, 127) / 64
    return gfloat.round_ndarray(ELEMENTS[element], f64(x), sat=True)


def _spread_max(x, block, axis):
    starts = np.arange(0, x.shape[axis], block)
    largest = np.repeat(np.maximum.reduceat(x, starts, axis), block, axis)
    return np.take(largest, np.arange(x.shape[axis]), axis)


def _amax(x, block, axis):
    x = np.abs(x)
    if block == "tensor":
        return x.max()
    if block == "row":
        return x.max(axis, keepdims=True)
    if isinstance(block, tuple):
        other = -2 if axis % x.ndim == x.ndim - 1 else -1
        return _spread_max(_spread_max(x, block[0], axis), block[1], other)
    return _spread_max(x, block, axis)


def _affine(x, block, axis):
    """Sixteen even steps over a range that holds zero, with zero on one of them."""
    above, below = (f64(_amax(np.maximum(y, 0), block, axis)) for y in (x, -x))
    half_range = ((above + below) / 2).astype(np.float32)
    scale = np.maximum(half_range / np.float32(7.5), TINY)
    zero = np.rint(below.astype(np.float32) / scale)
    return f64((np.clip(np.rint(x / scale) + zero, 0, 15) - zero) * scale)


def fake_quantize(x, format, axis=-1, rule="up"):
    """The float64 values that finite `x` has after quantization; `x` itself for format None."""
    if format is None:
        return f64(x)
    element, block, scale_type = FORMATS[format] if isinstance(format, str) else format
    x = np.asarray(x).astype(np.float32)
    if element == "int4":
        return _affine(x, block, axis)
    info = ELEMENTS[element]
    amax, largest = _amax(x, block, axis), np.float32(info.max)
    with np.errstate(divide="ignore", invalid="ignore", under="ignore", over="ignore"):
        if scale_type == "e8m0":
            up = np.ceil(np.log2(f64(amax) / info.max))
            fraction, exponent = np.frexp(f64(amax))
            if rule == "even":
                steps = 2 ** (info.precision - (element == "int8"))  # gfloat counts its sign.
                fraction = np.rint(fraction * steps) / steps
            floor = np.floor(np.log2(np.ldexp(fraction, exponent))) - np.floor(np.log2(info.max))
            scale = 2.0 ** np.clip(up if rule == "up" else floor, -126, 127)
            return round_elements(x / scale, element) * scale
        scale = np.maximum(amax / largest, TINY)
        if scale_type == "e4m3":
            outer = np.maximum(np.abs(x).max() / (448 * largest), TINY)
            scale = round_elements(amax / largest / outer, "e4m3").astype(np.float32) * outer
        elements = round_elements(np.where(scale == 0, 0, x / scale), element)
        return f64(elements.astype(np.float32) * scale)


def assert_product(actual, lhs, rhs, tolerance=1e-5):
    """Holds each element of `actual` to float64 `lhs @ rhs`, relative to its terms' sizes."""
    actual, expected = f64(actual), lhs @ rhs
    assert actual.shape == expected.shape
    np.testing.assert_array_less(
        np.abs(actual - expected), tolerance * (np.abs(lhs) @ np.abs(rhs)) + 1e-300
    )
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - f64(expected)) / np.linalg.norm(f64(expected))
