"""The search and `calibrate` for int4, against slow NumPy versions of both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose

import mxfp
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("error")
FORMAT = mxfp.Format("int4", 32, "f32")


def on_grid(x, scale, zero):
    return (np.clip(np.rint(x / scale) + zero, 0, 15) - zero) * scale


def best_grids(w, hessian):
    """The scale and the zero point of each value of a [K, N] matrix."""
    scales, zeros = np.zeros((2, *w.shape))
    for start, column in np.ndindex(-(-len(w) // 32), w.shape[1]):
        rows = slice(32 * start, 32 * start + 32)
        x = w[rows, column]
        step = (x.max(initial=0) - x.min(initial=0)) / 15
        options, zero = step * np.linspace(1, 0.68, 9), np.rint(-x.min(initial=0) / step)
        errors = [(e := on_grid(x, s, zero) - x) @ hessian[rows, rows] @ e for s in options]
        scales[rows, column], zeros[rows, column] = options[np.argmin(errors)], zero
    return scales, zeros


def gptq(w, x):
    w, x = oracle.f64(w), oracle.f64(x)
    hessian = x.T @ x + 0.01 * np.square(x).sum(0).mean() * np.eye(len(w))
    (scales, zeros), inverse, result = best_grids(w, hessian), np.linalg.inv(hessian), 0 * w
    for i in np.argsort(-np.diag(hessian), kind="stable"):
        result[i] = on_grid(w[i], scales[i], zeros[i])
        w -= np.outer(inverse[:, i], w[i] - result[i]) / inverse[i, i]
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return result


@pytest.mark.parametrize("sign", [np.positive, np.abs])
def test_the_search_takes_the_best_scale(sign, rng):
    w = sign(rng.normal(size=(72, 16))).astype("f")
    expected = on_grid(w, *best_grids(oracle.f64(w), np.eye(72)))
    assert_allclose(mxfp.quantize(w, FORMAT, 0, "search").dequantize(), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["row", 32])
def test_shards_agree_on_a_search(block, rng):
    x, w = rng.normal(size=(2, 64, 64)).astype("f")
    recipe = mxfp.Quantizer(mxfp.Format("int4", block, "f32"), "search")
    expected = mxfp.quantized_dot(x, w, recipe=recipe)
    with jax.set_mesh(jax.make_mesh((8,), ("k",), devices=jax.devices("cpu"))):
        operands = jax.device_put((x, w), (P(None, "k"), P("k")))
        actual = mxfp.quantized_dot(*operands, recipe=recipe, out_sharding=P())
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 5])
def test_calibrate_is_gptq_with_weighted_scales(heads, rng):
    """Heads of 16 end inside a block."""
    x = (rng.normal(size=(300, 80)) * 0.95 ** np.arange(80) @ rng.normal(size=(80, 80))).astype("f")
    w = rng.normal(0.5, size=(80, 8)).astype("f")
    batches = [(x.reshape(300, heads, -1),)]
    q = mxfp.calibrate(
        lambda w, x: jnp.einsum("thd,hdn->tn", x, w),
        w.reshape(heads, -1, 8),
        batches,
        format=FORMAT,
    )
    assert_allclose(q.dequantize().reshape(80, 8), gptq(w, x), rtol=1e-6)
