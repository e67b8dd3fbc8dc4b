"""The recipe `int8`, and packed integer weights."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp.attention import KVCache, dot_product_attention
from tests.support import hardware, oracle

X = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)


def step(x, w, **options):
    product, pullback = jax.vjp(functools.partial(mxfp.quantized_dot, **options), x, w)
    return product, *pullback(product)


@pytest.mark.parametrize(
    ("device", "platform"), [("NVIDIA A100", "cuda"), (hardware.H100, "cuda"), ("TPU v6e", "tpu")]
)
def test_each_gemm_is_one_int8_dot_with_int32_sums(device, platform):
    x, w = X.update(shape=(128, 512)), X.update(shape=(512, 256))
    text = hardware.lowered(functools.partial(step, recipe="int8", device=device), platform, x, w)
    dots = re.findall(r"dot_general.*: \(\S+x(\w+)>, \S+x(\w+)>\) -> \S+x(\w+)>", text)
    assert dots == [("i8", "i8", "i32")] * 3


@pytest.mark.parametrize("k", [2**17 - 1, 2**17, 2**18 + 5])
def test_a_long_sum_does_not_overflow(k):
    q = mxfp.quantize(jnp.ones((2, k)), "int8")
    q = mxfp.QTensor(jnp.full_like(q.values, -128), q.scales, None, q.format, -1, q.dtype)
    product = mxfp.quantized_dot(q, q.T, backend="tiled")
    np.testing.assert_allclose(product, k * (128 / 127) ** 2, rtol=1e-6)


def test_a_symbolic_contraction_is_summed_in_floats():
    x = X.update(shape=jax.export.symbolic_shape("rows, 512"))
    program = jax.jit(functools.partial(step, recipe="int8", device="NVIDIA A100"))
    text = jax.export.export(program, platforms=["cuda"])(x, X).mlir_module()
    assert sorted(re.findall(r"batching_dims.*-> \S+x(\w+)>", text)) == ["f32", "i32", "i32"]


def test_the_gradient_keeps_what_is_far_below_a_rows_largest():
    """As in a softmax's gradient, the small values together weigh as much as the large one."""
    cotangent = jnp.full((256, 1024), 2.0**-10).at[:, 0].set(1)
    dot = functools.partial(mxfp.quantized_dot, recipe="int8", backend="tiled")
    (gradient,) = jax.vjp(lambda x: dot(x, jnp.ones((8, 1024))), jnp.ones((256, 8)))[1](cotangent)
    assert gradient.mean() == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_packed_weight_and_the_gradient_through_it(format, axis, rng):
    x, w, g = (rng.normal(1, size=s).astype("f") for s in ((5, 200), (200, 131), (5, 131)))
    q, decoded = mxfp.quantize(w, format, axis), oracle.fake_quantize(w, format, axis)
    product, pullback = jax.vjp(lambda x: x @ q, x)
    oracle.assert_product(product, oracle.f64(x), decoded)
    oracle.assert_product(pullback(g)[0], oracle.f64(g), decoded.T)


@hardware.needs_kernels
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_kernels_decline_by_name(format):
    options = {"backend": "hopper", "device": hardware.H100}
    packed = jax.eval_shape(lambda w: mxfp.quantize(w, format, 0), X)
    for call, operands in (
        (functools.partial(mxfp.quantize, format=format), [X]),
        (functools.partial(mxfp.quantized_dot, recipe=format), [X, X]),
        (functools.partial(mxfp.quantized_dot, recipe="fp8"), [X, packed]),
    ):
        with pytest.raises(ValueError, match=f"(no pass for|but not) {format}|{format} does not"):
            jax.eval_shape(functools.partial(call, **options), *operands)


def test_attention_takes_int8_and_refuses_int4(rng):
    x = rng.normal(size=(1, 8, 2, 32)).astype("f")
    rounded = jnp.asarray(oracle.fake_quantize(x, "int8"), jnp.float32)
    actual = dot_product_attention(x, x, x, format="int8", center=False)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(rounded, rounded, rounded)
    np.testing.assert_allclose(actual, expected, atol=2e-2 if hardware.ON_GPU else 1e-4)
    for call in (
        lambda: dot_product_attention(x, x, x, format="int4"),
        lambda: dot_product_attention(x, mxfp.quantize(x, "int4"), x),
        lambda: KVCache.create(1, 8, 2, 32, format="int4"),
    ):
        with pytest.raises(ValueError, match="int4 has zero points"):
            call()
