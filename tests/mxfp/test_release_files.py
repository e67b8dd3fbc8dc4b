"""Pickles and an Orbax checkpoint that tests/data/make_release_files.py had release 0.1 write."""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mxfp
from tests import oracle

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


def test_an_orbax_checkpoint(old):
    target = {name: mxfp.quantize(jnp.zeros((3, 35)), name) for name in old["tensors"]}
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, target)
    assert_tensors(ocp.StandardCheckpointer().restore(ROOT / "orbax", target), old["x"])
