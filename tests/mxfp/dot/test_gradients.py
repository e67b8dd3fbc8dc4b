import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mxfp
from mxfp._dot.dot import check_options
from mxfp._dot.plan import Dot
from mxfp._numerics.noise import hadamard_signs
from tests.support import oracle

dot = functools.partial(mxfp.quantized_dot, backend="reference")


@pytest.fixture
def data(rng):
    return [rng.normal(size=shape).astype(np.float32) for shape in ((48, 40), (40, 33), (48, 33))]


@functools.partial(jax.jit, static_argnames="recipe")
def gradients(x, w, g, recipe, key=None):
    return jax.vjp(functools.partial(dot, recipe=recipe, key=key), x, w)[1](g)


@pytest.mark.parametrize(
    ("recipe", "grad_input", "grad_weight"),
    [
        ("fp8", ("fp8", "fp8"), ("fp8", "fp8")),
        (
            "fp8_tensor",
            (("e5m2", "tensor", "f32"), "fp8_tensor"),
            ("fp8_tensor", ("e5m2", "tensor", "f32")),
        ),
        (
            mxfp.Recipe("fp8", ("mxfp4", "mxfp8"), (None, "mxint8")),
            ("mxfp4", "mxfp8"),
            (None, "mxint8"),
        ),
        (None, (None, None), (None, None)),
    ],
)
def test_each_gemm_takes_its_entries_of_the_recipe(recipe, grad_input, grad_weight, data):
    (x, w, g), q = data, oracle.fake_quantize
    grad_x, grad_w = gradients(x, w, g, recipe)
    oracle.assert_product(grad_x, q(g, grad_input[0]), q(w.T, grad_input[1], 0))
    oracle.assert_product(grad_w, q(x.T, grad_weight[0]), q(g, grad_weight[1], 0))


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_tensor", "mxfp4", "nvfp4"])
def test_tiny_cotangents_do_not_underflow(recipe, data):
    x, w, g = data
    full, tiny = gradients(x, w, g, recipe), gradients(x, w, g * np.float32(2**-20), recipe)
    for a, b in zip(full, tiny, strict=True):
        np.testing.assert_array_equal(a * 2**-20, b)


def test_the_hadamard_transform_cancels(data):
    x, w, g = data
    _, grad_w = gradients(x, w, g, mxfp.Recipe(None, hadamard=32))
    oracle.assert_product(grad_w, oracle.f64(x.T), oracle.f64(g))


def test_the_weight_gradient_is_quantized_after_the_hadamard_transform(data):
    x, w, g = (np.rint(a * 16) for a in data)  # Their rotations are exact in float32.
    rotation = np.kron(np.eye(3), hadamard_signs(16)[:, None] * scipy.linalg.hadamard(16) / 4)
    _, grad_w = gradients(x, w, g, mxfp.Recipe("mxfp4", hadamard=16))
    lhs, rhs = (oracle.fake_quantize(a.T @ rotation, "mxfp4") for a in (x, g))
    oracle.assert_product(grad_w, lhs, rhs.T)


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_fp4_recipes_round_the_cotangent_without_bias(recipe, data):
    x, w, g = data
    draws = [gradients(x, w, g, recipe, jax.random.key(seed))[0] for seed in range(100)]
    expected = g @ oracle.fake_quantize(w.T, recipe, 0)
    mean_error = oracle.relative_error(np.mean(draws, axis=0), expected)
    assert mean_error < oracle.relative_error(draws[0], expected) / 7


@pytest.mark.parametrize("key", [None, jax.random.key(0)])
def test_noise_is_reproducible_and_follows_the_data(key, data):
    x, w, g = data
    first, again = (gradients(x, w, g, "mxfp4", key)[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    # Neither change reaches these rows of the input gradient, but through the noise.
    assert (gradients(x + 1, w, g, "mxfp4", key)[0] != first).any()
    g[0] += 1
    assert (gradients(x, w, g, "mxfp4", key)[0][1:] != first[1:]).any()


def test_noise_is_the_same_with_x64(data):
    expected = gradients(*data, "mxfp4")
    with jax.enable_x64():
        jax.tree.map(np.testing.assert_array_equal, gradients(*data, "mxfp4"), expected)


def test_noise_is_the_same_whether_or_not_the_residuals_are_packed(data):
    def pull_back(device):  # Among several devices, an unnamed one's residuals are not packed.
        return jax.vjp(functools.partial(dot, recipe="nvfp4", device=device), *data[:2])[1](data[2])

    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_allclose(pull_back("cpu")[0], pull_back(None)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "share"), [("mxfp8", 0.52), ("fp8_block", 0.52), ("nvfp4", 0.29)]
)
def test_residuals_are_saved_quantized(recipe, share):
    x = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    saved = jax.eval_shape(
        lambda x, w: jax.vjp(functools.partial(dot, recipe=recipe, device="cpu"), x, w)[1], x, x
    )
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved))
    assert 0 < size <= share * 2 * x.size * 2


def test_the_input_gradient_uses_a_packed_weight_as_it_is(data):
    x, w, _ = data
    q = mxfp.quantize(w, "mxfp4", axis=0)
    gradient = jax.grad(lambda x: (x @ q).sum())(x)
    oracle.assert_product(gradient, np.ones((48, 33)), oracle.fake_quantize(w, "mxfp4", 0).T)


@pytest.mark.parametrize(
    ("format", "recipe", "again"),
    [("mxfp4", "mxfp8", "mxfp8"), ("nvfp4", "fp8", "fp8"), ("fp8_block2d", "fp8_block", None)],
)
def test_a_recipe_rounds_a_packed_weight_along_the_gradients_own_k(format, recipe, again, data):
    x, w, g = data
    q = mxfp.quantize(w, format, axis=0)
    (gradient,) = jax.vjp(lambda x: dot(x, q, recipe=recipe), x)[1](g)
    decoded = oracle.f64(q.dequantize())
    decoded = oracle.fake_quantize(decoded, again) if again else decoded
    oracle.assert_product(gradient, oracle.fake_quantize(g, recipe), decoded.T)


@pytest.mark.parametrize(("recipe", "weight"), [(None, "bfloat16"), ("mxfp4", "mxfp8")])
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp4"])
def test_the_input_gradient_of_a_packed_weight_is_no_float32_gemm(format, recipe, weight):
    x = jnp.ones((512, 256), jnp.bfloat16)
    q = mxfp.quantize(x.T, format, axis=0)
    plan = Dot.of(check_options(None, None, None, None, recipe, "auto", "NVIDIA A100"), x, q)
    rhs = plan.gradients[0].gemm.route.problem.tree.rhs
    assert str(rhs.format or rhs.data.dtype) == weight


def test_gradients_compose_with_vmap_scan_and_remat(data):
    x, w, g = data

    def loss(w):
        layer = jax.checkpoint(lambda _, x: (None, jax.vmap(lambda x: dot(x, w))(x)))
        return (jax.lax.scan(layer, None, x.reshape(1, 1, *x.shape))[1][0, 0] * g).sum()

    expected = oracle.fake_quantize(x.T, "mxfp8"), oracle.fake_quantize(g, "mxfp8", 0)
    oracle.assert_product(jax.jit(jax.grad(loss))(w), *expected)


def test_derivatives_that_do_not_exist_are_errors(data):
    x, w, _ = data
    with pytest.raises(TypeError, match="rhs is a mxfp8 QTensor, which is frozen"):
        jax.grad(lambda q: dot(x, q).sum())(mxfp.quantize(w, "mxfp8", axis=0))
    with pytest.raises(TypeError, match="no second one"):
        jax.grad(lambda x: jax.grad(lambda w: (dot(x, w) ** 2).sum())(w).sum())(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(dot, (x, w), (x, w))
