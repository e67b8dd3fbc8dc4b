"""The noise of a dot whose operands are so large that only a sample of them seeds it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mxfp

SHAPE = (520, 512)


def gradient(x, w):
    """It depends on `x` through the noise alone."""
    dot = functools.partial(mxfp.quantized_dot, recipe="int8")
    y, pullback = jax.vjp(lambda x: dot(x, w), x)
    return pullback(jnp.zeros_like(y) + jnp.sqrt(jnp.arange(y.shape[1], dtype=y.dtype))[None])[0]


def test_a_few_new_tokens_change_it(rng):
    x, w = rng.normal(size=SHAPE).astype("f"), np.eye(SHAPE[1], dtype="f")
    step, changed = jax.jit(gradient), x.copy()
    changed[-8:] += 1
    np.testing.assert_array_equal(step(x, w), step(x, w))
    assert np.mean(step(x, w) != step(changed, w)) > 0.2


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs a mesh")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_it_is_the_same_on_a_mesh_and_gathers_no_operand(kind, rng):
    x, w = rng.normal(size=SHAPE).astype("f"), np.eye(SHAPE[1], dtype="f")
    x[x < 0] = -0.0
    expected, spec = jax.jit(gradient)(x, w), jax.P("a", None)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        x = jax.device_put(x, spec)
        step = jax.jit(gradient).lower(x, w).compile()
        np.testing.assert_allclose(step(x, w), expected, rtol=1e-5)
    assert "all-gather" not in step.as_text()
