import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

from mxfp.rope import RotaryEmbedding, YarnRotaryEmbedding
from tests.support import rope_oracle as oracle
from tests.support.oracle import f64

X = np.random.default_rng(0).normal(size=(2, 8, 4, 16)).astype(np.float32)


def test_maxtexts_example():
    result = YarnRotaryEmbedding(embedding_dims=4)(jnp.ones((1, 2, 1, 4)))
    assert result.dtype == jnp.bfloat16
    assert_allclose(f64(result)[0, 1, 0], [-0.300781, 0.996094, 1.38281, 1.00781], rtol=1e-5)


def test_pairwise_only_reorders_the_output():
    positions = np.arange(16).reshape(2, 8) * 5000  # Past max_position_embeddings too.
    options = {"attention_scaling": True, "cast_as_fprop_dtype": False}
    plain, pairwise = (YarnRotaryEmbedding(16, pairwise=p, **options) for p in (False, True))
    pairs = np.asarray(pairwise(X, positions))
    expected = oracle.rotate(X, positions, plain.rope.frequencies, "interleaved", 1.36888795)
    assert_allclose(pairs, expected, atol=5e-6)
    halves = np.concatenate([pairs[..., ::2], pairs[..., 1::2]], axis=-1)
    assert_allclose(plain(X, positions), halves, atol=1e-6)
    assert "2x8x4x8x2xf32" in jax.jit(pairwise).lower(X).as_text()
    with pytest.raises(ValueError, match=r"pairwise=True.*interleave=True"):
        YarnRotaryEmbedding(16, pairwise=True, interleave=False)


def test_timescales():
    layer = RotaryEmbedding(2, 800, embedding_dims=16, fprop_dtype=jnp.float32)
    expected = oracle.rotate(X, np.arange(8), oracle.plain(16, 400) / 2, "half")
    assert_allclose(layer(X), expected, atol=5e-6)


def test_inside_nnx_and_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return YarnRotaryEmbedding(16)(x)

    expected = YarnRotaryEmbedding(16)(X)
    assert_array_equal(Model().apply({}, X), expected)
    assert_array_equal(
        nnx.bridge.to_linen(YarnRotaryEmbedding, 16).init_with_output(jax.random.key(0), X)[0],
        expected,
    )
    assert_array_equal(nnx.jit(lambda m: m(X))(nnx.Sequential(YarnRotaryEmbedding(16))), expected)


@pytest.mark.parametrize("options", [{"pairwise": True}, {}, {"interleave": False}], ids=str)
def test_explicit_sharding_needs_no_collective(options):
    layer, positions = YarnRotaryEmbedding(16, **options), np.arange(16).reshape(2, 8)
    expected = layer(X, positions), layer(X)
    types = (jax.sharding.AxisType.Explicit,) * 3
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("b", "t", "n"), types, devices=jax.devices("cpu"))):
        x = jax.device_put(X, jax.P("b", "t", "n"))
        arguments = x, jax.device_put(positions, jax.P("b", "t"))
        compiled = jax.jit(lambda x, at: (layer(x, at), layer(x))).lower(*arguments).compile()
        results = compiled(*arguments)
    assert not re.search("all-|collective-|reduce-scatter", compiled.as_text())
    for result, wanted in zip(results, expected, strict=True):
        assert result.sharding.is_equivalent_to(x.sharding, 4)
        assert_allclose(f64(result), f64(wanted), rtol=2**-7)
