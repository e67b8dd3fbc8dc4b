"""The quantizing passes as Blackwell runs them, which must give XLA's very bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp._numerics.noise import amax_before_and_after_hadamard, hadamard_transform
from mxfp._numerics.producers import Produced, Producer
from mxfp._numerics.qtensor import packed, widened
from mxfp.backends.problem import Noise, Operand
from tests.mxfp.backends.test_hopper import assert_same
from tests.support import hardware

B200 = {"backend": "scaled_matmul", "device": "NVIDIA B200"}
SHAPES = [(64, 72)] + hardware.ON_HOPPER * [(2016, 2880)]


def whole_numbers(rng, shape):
    """In any order, the sums of a rotation are exact."""
    x = np.rint(rng.normal(size=shape) * 20) * 2.0 ** rng.integers(-8, 8, shape[-1])
    x[..., 1], x[..., 3, 5], x[..., 40, 9] = 0, np.nan, -np.inf
    return jnp.asarray(x, jnp.bfloat16)


def negated(x):
    return Produced.by(Producer.of(jax.lax.neg, jax.ShapeDtypeStruct((), x.dtype)), x)


@hardware.needs_kernels
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("format", "widens", "stochastic", "hadamard", "is_computed"),
    [
        ("mxfp8", True, False, None, True),
        ("mxfp6", True, False, 64, False),
        ("mxfp4", True, True, 32, False),
        ("mxfp4", False, False, 32, True),
        ("nvfp4", False, True, 16, False),
        ("nvfp4", False, False, None, True),
    ],
)
def test_both_ways_in_one_read(format, widens, stochastic, hadamard, is_computed, shape, rng):
    from mxfp.backends.quantize import passes

    x, quantizer = whole_numbers(rng, (1, *shape)), mxfp.Quantizer(format, stochastic=stochastic)
    made = negated(-x)

    def view(made, transposed):
        seeds = jnp.asarray(rng.integers(2**32, size=made.value.shape[:2], dtype=np.uint32))
        operand = Operand(made.value, quantizer, transposed, Noise(seeds) if stochastic else None)
        return dataclasses.replace(operand, produced=made if is_computed else None)

    rows, columns = view(made, False), view(made.mT, True)
    operands = rows, columns.with_hadamard(hadamard) if hadamard else columns
    quantize = functools.partial(passes.quantize_for_scaled_matmul, widens=widens)
    with hardware.kernels():
        results = jax.jit(quantize)(*operands)
    for q, operand in zip(results, operands, strict=True):
        expected = jax.jit(lambda x: (widened if widens else packed)(x.quantized()))(operand)
        assert_same(q, dataclasses.replace(expected, dtype=q.dtype))
        np.testing.assert_array_equal(q.tensor_scale, expected.tensor_scale)


@pytest.mark.parametrize("width", [2, 16])
def test_one_read_measures_an_array_and_its_rotation(width, rng):
    x = whole_numbers(rng, (2, 64, 24))
    arrays = np.asarray(x, np.float32), np.asarray(hadamard_transform(x.mT, width))
    expected = [np.abs(y[np.isfinite(y)]).max() for y in arrays]
    np.testing.assert_array_equal(amax_before_and_after_hadamard(x, width), expected)


def step(x, w, cotangent, **options):
    dot = functools.partial(mxfp.quantized_dot, preferred_element_type=jnp.float32, **options)
    product, pullback = jax.vjp(dot, x, w)
    return product, *pullback(cotangent)


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("recipe", "fuses_mxfp4", "has_kernels"),
    [
        ("mxfp8", False, True),
        ("mxfp4", False, False),
        ("nvfp4", False, False),
        *[("mxfp4", False, True), ("mxfp4", True, True), ("nvfp4", False, True)]
        * hardware.ON_HOPPER,
    ],
)
def test_the_product_and_its_gradients(recipe, fuses_mxfp4, has_kernels, rng, monkeypatch):
    monkeypatch.setattr("mxfp._compat.FUSES_MXFP4", fuses_mxfp4)
    m, k, n = (1000, 523, 1300) if hardware.ON_HOPPER else (40, 37, 24)
    operands = [np.rint(rng.normal(size=s) * 20).astype("f") for s in ((m, k), (k, n), (m, n))]
    options = B200 | {"device": f"NVIDIA B200, {fuses_mxfp4}"}  # Plans are cached by their device.
    with hardware.kernels() if has_kernels else jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(functools.partial(step, recipe=recipe, **options))(*operands)
    expected = jax.jit(functools.partial(step, recipe=recipe, backend="reference"))(*operands)
    tolerance = 2e-3 if hardware.ON_GPU else 1e-5  # Unfused, a GPU multiplies in TF32.
    for actual, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=tolerance * np.abs(exact).max())


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("recipe", "fuses_mxfp4", "element"),
    [("nvfp4", False, "f4E2M1FN"), ("mxfp4", True, "f4E2M1FN"), ("mxfp4", False, "f8E4M3FN")],
)
def test_four_bits_stay_packed_where_xla_takes_them(recipe, fuses_mxfp4, element, monkeypatch):
    monkeypatch.setattr("mxfp._compat.FUSES_MXFP4", fuses_mxfp4)
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    program = functools.partial(step, recipe=recipe, device=f"NVIDIA B200, {fuses_mxfp4}")
    text = hardware.lowered(program, "cuda", x, x, x)
    calls = [line for line in text.splitlines() if "block_scaled_dot" in line]
    assert calls
    assert all(line.count(element) == 2 for line in calls)
    assert "mxfp_quantize_blocks" in text


@hardware.needs_kernels
def test_hoppers_pass_rotates_what_it_computes(rng):
    from mxfp.backends.hopper.run import prepare

    x = whole_numbers(rng, (1, *SHAPES[-1])).mT
    plain = Operand(x, mxfp.Quantizer("mxfp4"), transposed=True)
    operands = (
        y.with_hadamard(32) for y in (dataclasses.replace(plain, produced=negated(-x)), plain)
    )
    with hardware.kernels():
        (fused,), (read,) = map(jax.jit(prepare), operands)
    assert_same(fused, read)
