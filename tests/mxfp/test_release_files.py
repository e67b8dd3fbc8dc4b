"""Files that the scripts tests/data/make_release_*.py had earlier releases write."""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mxfp
from mxfp.attention import KVCache, cached_attention
from tests.support import oracle

ROOT = pathlib.Path(__file__).resolve().parents[1] / "data/release"


@pytest.fixture(scope="module")
def old():
    return pickle.loads((ROOT / "objects.pickle").read_bytes())


def assert_tensors(tensors, x):
    assert set(tensors) == {"mxfp6", "nvfp4", "fp8_block2d"}
    for name, q in tensors.items():
        np.testing.assert_array_equal(q.dequantize(), oracle.fake_quantize(x, name))


def test_pickled_tensors(old):
    assert_tensors(old["tensors"], old["x"])


def test_pickled_settings(old):
    assert old["format"] == mxfp.Format("e4m3", 64, "f32")
    assert old["quantizer"] == mxfp.Quantizer("mxfp4", "even", stochastic=True)
    assert old["recipe"] == mxfp.RECIPES["nvfp4"]
    assert (old["plan"].backend, old["plan"].sizes["K"]) == ("tiled", 64)
    assert "TPU v6e" in str(old["plan"])


def test_a_pickled_cache_goes_on(old):
    keys = old["x"][None, :, None, :32]
    cache = old["cache"].append(keys[:, :1], 2 * keys[:, :1])
    expected = oracle.fake_quantize(keys, "mxfp4")[:, [0, 1, 2, 0]]
    np.testing.assert_array_equal(cache.lengths, [4])
    np.testing.assert_array_equal(cache.keys.dequantize(), expected)
    np.testing.assert_array_equal(cache.values.dequantize(), 2 * expected)


@pytest.mark.parametrize("kind", ["saved", "pickled", "orbax"])
def test_a_cache_without_a_center_attends_as_it_did(kind):
    saved = mxfp.load(ROOT / "cache.safetensors")
    cache, (q, k, v) = saved["cache"], saved["next"]
    if kind == "pickled":
        cache = pickle.loads((ROOT / "cache.pickle").read_bytes())
    if kind == "orbax":
        target = {"cache": KVCache.create(1, 8, 1, 32, center=False)}
        cache = ocp.StandardCheckpointer().restore(ROOT / "orbax_cache", target)["cache"]
    moved = KVCache.create(1, 8, 1, 32).insert(0, cache)  # Into one whose new rows get centers.
    for each in cache, moved:
        with jax.default_matmul_precision("highest"):
            out = cached_attention(q, each.append(k, v), softcap=5.0, backend="reference")
        np.testing.assert_allclose(out, saved["result"], atol=1e-5)


def test_an_orbax_checkpoint(old):
    target = {name: mxfp.quantize(jnp.zeros((3, 35)), name) for name in old["tensors"]}
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, target)
    assert_tensors(ocp.StandardCheckpointer().restore(ROOT / "orbax", target), old["x"])
