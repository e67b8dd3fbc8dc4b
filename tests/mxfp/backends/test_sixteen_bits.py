"""16-bit operands take no float32 GEMM on a GPU or a TPU, and lose little by that."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from tests.support import hardware, oracle

DEVICES = ["NVIDIA A100", "NVIDIA L40S", "NVIDIA B200", "TPU v6e", "TPU7x"]
RECIPES = {**mxfp.RECIPES, "straight": mxfp.Recipe("fp8_block", straight_through=True)}
WEIGHTS = [(name, None) for name in RECIPES]
WEIGHTS += [(recipe, format) for format in mxfp.FORMATS for recipe in (None, "mxfp8")]
DTYPES = [("bfloat16", None), ("bfloat16", "float32"), ("float16", None)]


def draw_cases():
    """Each recipe and packed format, dense and ragged, with devices and dtypes dealt at random."""
    rng = np.random.default_rng(0)
    for weight, ragged in itertools.product(WEIGHTS, (False, True)):
        case = *weight, ragged, DEVICES[rng.integers(len(DEVICES))], *DTYPES[rng.integers(3)]
        yield pytest.param(*case, marks=pytest.mark.slow)


def float32_gemms(recipe, format, ragged, device, dtype, result, precision=None):
    x, w = (jax.ShapeDtypeStruct(s, dtype) for s in ((256, 384), (2,) * ragged + (384, 512)))
    w = jax.eval_shape(lambda w: mxfp.quantize(w, format, -2), w) if format else w
    options = {"recipe": RECIPES.get(recipe), "device": device, "precision": precision}
    dot = mxfp.quantized_dot
    if ragged:
        dot = functools.partial(mxfp.quantized_ragged_dot, group_sizes=np.array([56, 200]))
    dot = functools.partial(dot, preferred_element_type=result, **options)

    def step(x, w):
        y, pullback = jax.vjp(lambda x: dot(x, w), x) if format else jax.vjp(dot, x, w)
        return y, pullback(y)

    lines = hardware.lowered(step, "tpu" if "TPU" in device else "cuda", x, w).splitlines()
    gemms = [
        line for line in lines if re.search(r"dot_general|ragged_dot\"|block_scaled_dot", line)
    ]
    assert gemms
    # A Hadamard transform is a dot too, and so is the scalar product that marks a result for remat.
    is_small = re.compile(r", tensor<(16x16x|32x32x)?f32>\)").search
    wide = [line for line in gemms if re.search(r"xf32>(, \S+)*\) ->", line) and not is_small(line)]
    if device != "NVIDIA B200" or recipe == "mxfp8_e5m2":  # Unfused, it works in its result's type.
        wide += [line for line in gemms if re.search(r"block_scaled_dot.*-> \S+xf32>", line)]
    return wide


@pytest.mark.parametrize(
    ("recipe", "format", "ragged", "device", "dtype", "result"),
    [
        ("fp8_block", None, False, "NVIDIA A100", "bfloat16", None),
        ("nvfp4", None, False, "NVIDIA L40S", "bfloat16", None),
        ("int8", None, True, "TPU v6e", "bfloat16", None),
        (None, "int4", False, hardware.H100, "float16", None),
        *draw_cases(),
    ],
)
def test_no_float32_gemm(recipe, format, ragged, device, dtype, result):
    assert not float32_gemms(recipe, format, ragged, device, dtype, result)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", None), ("bfloat16", "highest")])
def test_float32_operands_and_the_highest_precision_keep_it(dtype, precision):
    assert len(float32_gemms("fp8_block", None, False, "NVIDIA A100", dtype, None, precision)) == 3


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("format", "rounds"), [("int4", True), ("mxfp4", False), ("int8", False)])
def test_only_values_under_float32_block_scales_are_rounded(format, rounds, dtype, rng):
    x, w = rng.normal(1, size=(9, 200)).astype(dtype), rng.normal(1, size=(200, 24)).astype("f")
    options = {"backend": "reference", "device": "NVIDIA A100", "preferred_element_type": "float32"}
    product = mxfp.quantized_dot(x, mxfp.quantize(w, format, 0), recipe=None, **options)
    decoded = oracle.fake_quantize(w, format, 0)
    decoded = oracle.f64(decoded.astype("f").astype(jnp.bfloat16)) if rounds else decoded
    oracle.assert_product(product, oracle.f64(x), decoded)
