"""What is handled once, above the back ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import mxfp
from tests.support import oracle

dot = functools.partial(mxfp.quantized_dot, backend="reference")


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def matrices(x, batch, contracted):
    """`x` as [batch, rows, K]."""
    free = [axis for axis in range(x.ndim) if axis not in batch + contracted]
    sizes = [np.prod([x.shape[i] for i in group], dtype=int) for group in (batch, free, contracted)]
    return np.transpose(x, [*batch, *free, *contracted]).reshape(sizes)


@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape", "numbers"),
    [
        ((40,), (40,), (((0,), (0,)), ((), ()))),
        ((3,), (2, 4), (((), ()), ((), ()))),
        ((2, 16, 5), (2, 16, 7), (((0, 1), (0, 1)), ((), ()))),
        ((5, 3, 9, 2), (9, 2, 4, 5), (((2, 0), (0, 3)), ((3,), (1,)))),
    ],
)
def test_blocks_run_over_the_flattened_contraction(lhs_shape, rhs_shape, numbers, rng):
    x, w = normal(rng, *lhs_shape), normal(rng, *rhs_shape)
    product, pullback = jax.vjp(lambda x, w: dot(x, w, numbers, recipe=mxfp.Recipe("mxfp4")), x, w)
    assert product.shape == jax.eval_shape(lambda: jax.lax.dot_general(x, w, numbers)).shape
    left, right = zip(numbers[1], numbers[0], strict=True)
    a, b, g = matrices(x, *left), matrices(w, *right), normal(rng, *product.shape)
    q = functools.partial(oracle.fake_quantize, format="mxfp4")
    flat_g, (grad_x, grad_w) = g.reshape(len(a), a.shape[1], -1), pullback(g)
    oracle.assert_product(product.reshape(flat_g.shape), q(a), q(b).mT)
    oracle.assert_product(matrices(grad_x, *left), q(flat_g), q(b.mT).mT)
    oracle.assert_product(matrices(grad_w, *right), q(flat_g.mT), q(a.mT).mT)


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8", "fp8_tensor", "fp8_block2d"])
@pytest.mark.parametrize("contracted", [(1,), (2,), (0, 1)])
def test_a_qtensor_is_never_requantized(format, contracted, rng):
    w = normal(rng, 3, 128, 6)
    x = normal(rng, 4, *(w.shape[axis] for axis in contracted))
    numbers = (tuple(range(1, x.ndim)), contracted), ((), ())
    product = dot(x, mxfp.quantize(w, format, axis=1), numbers, recipe="mxfp4")
    lhs = oracle.fake_quantize(x.reshape(4, -1), "mxfp4")
    rhs = matrices(oracle.fake_quantize(w, format, 1), (), contracted)[0]
    oracle.assert_product(product.reshape(4, -1), lhs, rhs.T)


def test_bf16_times_mxfp4(rng):
    x, w = normal(rng, 5, 64).astype(jnp.bfloat16), normal(rng, 64, 8).astype(jnp.bfloat16)
    expected = oracle.f64(x), oracle.fake_quantize(w, "mxfp4", 0)
    stored = mxfp.quantized_dot(x, mxfp.quantize(w, "mxfp4", 0), None, None, "float32", recipe=None)
    oracle.assert_product(stored, *expected)
    on_the_fly = mxfp.quantized_dot(x, w, recipe=mxfp.Recipe((None, "mxfp4")))
    assert on_the_fly.dtype == jnp.bfloat16
    oracle.assert_product(on_the_fly, *expected, tolerance=2**-8)


def test_5743_rows(rng):
    x, w = normal(rng, 5743, 40), normal(rng, 40, 3)
    grad_w = jax.grad(lambda w: mxfp.quantized_dot(x, w).sum())(w)
    oracle.assert_product(grad_w, oracle.fake_quantize(x.T, "mxfp8"), np.ones((5743, 3)), 3e-3)


@pytest.mark.parametrize(("m", "k", "n"), [(3, 0, 4), (3, 8, 0), (0, 8, 4)])
def test_empty_axes(m, k, n):
    x, w = jnp.ones((m, k)), jnp.ones((k, n))
    product, pullback = jax.vjp(mxfp.quantized_dot, x, w)
    np.testing.assert_array_equal(product, np.zeros((m, n)))
    for gradient, operand in zip(pullback(product), (x, w), strict=True):
        np.testing.assert_array_equal(gradient, np.zeros(operand.shape))


def test_dtypes():
    def result(lhs, rhs, **options):
        operands = jax.ShapeDtypeStruct((2, 2), lhs), jax.ShapeDtypeStruct((2, 2), rhs)
        return jax.eval_shape(functools.partial(dot, **options), *operands).dtype

    assert result(jnp.bfloat16, jnp.float32) == jnp.float32
    assert result(jnp.float8_e4m3fn, jnp.bfloat16) == jnp.bfloat16
    assert result(jnp.float32, jnp.float32, preferred_element_type=jnp.float16) == jnp.float16
    with jax.enable_x64():
        x = jnp.full((2, 40), 0.5, jnp.float64)
        gradient = jax.grad(lambda x: mxfp.quantized_dot(x, x.T).sum())(x)
        np.testing.assert_array_equal(gradient, np.full((2, 40), 2.0), strict=True)


def test_it_stands_in_for_dot_general_in_flax(rng):
    x = normal(rng, 4, 64)
    layer = nnx.Linear(64, 8, use_bias=False, dot_general=dot, rngs=nnx.Rngs(0))
    w = layer.kernel[...]
    expected = oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp8", 0)
    oracle.assert_product(layer(x), *expected)
    dense = linen.Dense(8, use_bias=False, dot_general=dot)
    oracle.assert_product(dense.apply({"params": {"kernel": w}}, x), *expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rhs": np.ones((9, 2))}, ValueError, r"contracted axes .* \(8,\) .* \(9,\). Transpose"),
        ({"dimension_numbers": (((1,), (0,)), ((0,), (1,)))}, ValueError, "The batch axes"),
        ({"dimension_numbers": (((2,), (0,)), ((), ()))}, ValueError, "counting from 0 to 1"),
        ({"dimension_numbers": (1, 0)}, TypeError, r"\(1, 0\) is malformed"),
        ({"lhs": 2.0}, ValueError, "a scalar has none"),
        ({"lhs": np.ones((4, 8), np.int8)}, TypeError, "lhs has dtype int8"),
        ({"rhs": np.ones((8, 2), np.complex64)}, TypeError, "rhs has dtype complex64"),
        ({"recipe": "fp9"}, ValueError, "Unknown recipe 'fp9'"),
        ({"backend": "triton"}, ValueError, "Unknown back end 'triton'"),
        ({"device": "abacus"}, ValueError, "Unknown device 'abacus'"),
        ({"preferred_element_type": jnp.int32}, TypeError, "int32 is not a real float"),
        ({"backend": "tiled", "recipe": "int4"}, ValueError, "zero points.*'reference'"),
        ({"backend": "hopper", "device": "TPU v6e"}, ValueError, "needs an sm90 GPU"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        mxfp.quantized_dot(**{"lhs": np.ones((4, 8)), "rhs": np.ones((8, 2))} | arguments)
