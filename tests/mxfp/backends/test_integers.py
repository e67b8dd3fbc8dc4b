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


@pytest.mark.parametrize(("device", "platform"), [("NVIDIA A100", "cuda"), ("TPU v6e", "tpu")])
def test_each_gemm_is_one_int8_dot_with_int32_sums(device, platform):
    x, w = X.update(shape=(128, 512)), X.update(shape=(512, 256))
    text = hardware.lowered(functools.partial(step, recipe="int8", device=device), platform, x, w)
    dots = re.findall(r"dot_general.*: \(\S+x(\w+)>, \S+x(\w+)>\) -> \S+x(\w+)>", text)
    assert dots == [("i8", "i8", "i32")] * 3


@pytest.mark.parametrize("k", [2**17 - 1, 2**17, 2**18 + 5])
@pytest.mark.parametrize("backend", ["tiled", pytest.param("hopper", marks=hardware.needs_hopper)])
def test_a_long_sum_does_not_overflow(backend, k):
    q = mxfp.quantize(jnp.ones((2, k)), "int8")
    q = mxfp.QTensor(jnp.full_like(q.values, -128), q.scales, None, q.format, -1, q.dtype)
    product = mxfp.quantized_dot(q, q.T, backend=backend)
    np.testing.assert_allclose(product, k * (128 / 127) ** 2, rtol=1e-6)


def test_a_symbolic_contraction_is_summed_in_floats():
    x = X.update(shape=jax.export.symbolic_shape("rows, 512"))
    program = jax.jit(functools.partial(step, recipe="int8", device="NVIDIA A100"))
    text = jax.export.export(program, platforms=["cuda"])(x, X).mlir_module()
    assert sorted(re.findall(r"batching_dims.*-> \S+x(\w+)>", text)) == ["bf16", "i32", "i32"]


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
@pytest.mark.parametrize(
    ("recipe", "stored", "refused"),
    [
        ("int4", None, "int4"),
        ("fp8", "int8", "int8"),
        ("int8", "mxint8", "int8"),
    ],
)
def test_the_kernels_decline_by_name(recipe, stored, refused):
    w = jax.eval_shape(lambda w: mxfp.quantize(w, stored, 0), X) if stored else X
    options = {"recipe": recipe, "backend": "hopper", "device": hardware.H100}
    with pytest.raises(ValueError, match=f"{refused} does not"):
        jax.eval_shape(functools.partial(mxfp.quantized_dot, **options), X, w)


def assert_kernels_agree_with_xla(dot, *operands):
    """Sums of int8 are exact, and the noise is the same, so only float32's rounding is left."""

    def run(backend, x, w, cotangent):
        options = {"recipe": "int8", "backend": backend, "device": hardware.H100}
        product, pullback = jax.vjp(functools.partial(dot, **options), x, w)
        return product, *pullback(cotangent)

    with hardware.kernels():
        ours, expected = (jax.jit(run, static_argnums=0)(b, *operands) for b in ("hopper", "tiled"))
    for actual, exact in zip(ours, expected, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-5, atol=1e-5 * np.abs(exact).max())


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("m", "k", "n"), [(37, 200, 24)] + hardware.ON_HOPPER * [(2050, 1300, 2900), (2**17, 48, 32)]
)
def test_the_kernels_give_xlas_product_and_gradients(m, k, n, rng):
    operands = (rng.normal(1, size=s).astype("f") for s in ((m, k), (k, n), (m, n)))
    assert_kernels_agree_with_xla(mxfp.quantized_dot, *operands)


@hardware.needs_kernels
def test_the_kernels_give_xlas_ragged_product_and_gradients(rng):
    m, k, n, sizes = (
        (3000, 400, 272, [1700, 0, 1290]) if hardware.ON_HOPPER else (150, 32, 16, [9, 0, 135])
    )
    operands = (rng.normal(1, size=s).astype("f") for s in ((m, k), (3, k, n), (m, n)))
    dot = functools.partial(mxfp.quantized_ragged_dot, group_sizes=jnp.array(sizes))
    assert_kernels_agree_with_xla(dot, *operands)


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
