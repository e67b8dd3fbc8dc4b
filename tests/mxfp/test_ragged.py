import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from tests import oracle


@functools.partial(jax.jit, static_argnames="recipe")
def product_and_gradients(x, w, sizes, g, recipe):
    product, pullback = jax.vjp(lambda x, w: mxfp.quantized_ragged_dot(x, w, sizes, recipe), x, w)
    return product, *pullback(g)


def operands(rng, rows):
    return [rng.normal(size=s).astype(np.float32) for s in ((rows, 40), (3, 40, 6), (rows, 6))]


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_block"])
def test_each_group_is_a_quantized_dot_of_its_own(recipe, rng):
    (x, w, g), q = operands(rng, 80), oracle.fake_quantize
    x[37:] *= 1000
    product, grad_x, grad_w = product_and_gradients(x, w, np.array([37, 1, 40]), g, recipe)
    weight_format = "fp8_block2d" if recipe == "fp8_block" else recipe
    for expert, rows in enumerate([slice(0, 37), slice(37, 38), slice(38, 78)]):
        oracle.assert_product(product[rows], q(x[rows], recipe), q(w[expert], weight_format, 0))
        oracle.assert_product(grad_x[rows], q(g[rows], recipe), q(w[expert].T, weight_format, 0))
        oracle.assert_product(grad_w[expert], q(x[rows].T, recipe), q(g[rows], recipe, 0))


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "nvfp4"])
def test_unused_rows_and_empty_groups_give_exact_zeros(recipe, rng):
    x, w, g = operands(rng, 8)
    x[5:], g[5:] = np.nan, np.nan
    product, grad_x, grad_w = product_and_gradients(x, w, np.array([3, 0, 2]), g, recipe)
    assert not any(np.any(zeros) for zeros in (product[5:], grad_x[5:], grad_w[1]))
    assert oracle.relative_error(grad_w[2], x[3:5].T @ g[3:5]) < 0.2


def test_packed_experts_are_used_as_they_are(rng):
    x, w, g = operands(rng, 8)
    q, decoded = mxfp.quantize(w, "mxfp4", axis=1), oracle.fake_quantize(w, "mxfp4", 1)
    product, pullback = jax.vjp(lambda x: mxfp.quantized_ragged_dot(x, q, [0, 8, 0], None), x)
    oracle.assert_product(product, oracle.f64(x), decoded[1])
    oracle.assert_product(pullback(g)[0], oracle.f64(g), decoded[1].T)


def test_it_costs_about_what_lax_does_with_many_small_groups():
    def flops(dot):
        step = jax.value_and_grad(lambda x, w, sizes: dot(x, w, sizes).sum(), (0, 1))
        shapes = jax.eval_shape(
            lambda: (jnp.ones((256, 512)), jnp.ones((128, 512, 512)), jnp.ones(128, int))
        )
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*shapes).compile().cost_analysis()["flops"]

    assert flops(mxfp.quantized_ragged_dot) < 2 * flops(jax.lax.ragged_dot)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"group_sizes": [4]}, ValueError, r"group_sizes \(1,\), but must be"),
        ({"group_sizes": [3, 2]}, ValueError, "more than lhs's 4 rows"),
        ({"group_sizes": [-1, 2]}, ValueError, "must not be negative"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "Cast it to int32"),
        ({"backend": "tiled"}, ValueError, "only 'reference' has one"),
    ],
)
def test_bad_input(arguments, error, message):
    good = {"lhs": np.ones((4, 8)), "rhs": np.ones((2, 8, 3)), "group_sizes": [1, 2]}
    with pytest.raises(error, match=message):
        mxfp.quantized_ragged_dot(**good | arguments)
