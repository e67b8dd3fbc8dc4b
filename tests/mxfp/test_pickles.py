"""The pickles that tests/data/make_release_objects.py had a release write, and today's."""

import gzip
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp import attention, rope

FILE = pathlib.Path(__file__).parents[1] / "data/release/public.pickle.gz"
X, ENTRIES = pickle.loads(gzip.decompress(FILE.read_bytes()))
HEADS, PACKAGES = X[:, :, None], {p.__name__: p for p in (mxfp, rope, attention)}
LAYERS = "grouped-query layer", "latent layer", "sparse layer"
MODELS = "NNX with our dot", "wrapped NNX", "wrapped NNX with a key", "packed NNX"
USES = {
    "packed parameters": lambda p: mxfp.quantize_fn(lambda p: X @ p["w"], "mxfp4")(p),
    "cache": lambda cache: attention.cached_attention(HEADS, cache),
    "pages": lambda p: attention.paged_attention(HEADS, p, jnp.array([[1]]), jnp.array([4])),
    "tables": lambda pair: pair[0](HEADS, pair[1]),
    "decoding layer": lambda layer: layer(X[:, :1], decode=True),
    **dict.fromkeys(["RotaryEmbedding", "YarnRotaryEmbedding"], lambda layer: layer(HEADS)),
    **dict.fromkeys([*LAYERS, *MODELS], lambda model: model(X)),
    **dict.fromkeys(["wrapped Linen", "packed Linen"], lambda pair: pair[0].apply(pair[1], X)),
}


def opened(name):
    """The release's object, also after it has been pickled again today."""
    return pickle.loads(pickle.dumps(pickle.loads(ENTRIES[name][0])))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LAYERS)) for name in USES]
)
def test_an_object_computes_what_it_did(name):
    """It did so on a CPU, whose sums of fp8 are longer than a Hopper's."""
    with jax.numpy_rank_promotion("allow"), jax.default_device(jax.devices("cpu")[0]):
        result = USES[name](opened(name))
    np.testing.assert_allclose(result, ENTRIES[name][1], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["plan", "report", "comparison", "monitoring"])
def test_a_result_prints_as_it_did(name):
    assert str(opened(name)) == ENTRIES[name][1]


def test_a_comparison_still_chooses():
    assert opened("comparison").rules(min_sqnr_db=0) == {"w": "mxfp4"}


def test_every_public_name_opens():
    for package, members in opened("names").items():
        for name, member in members.items():
            present = getattr(PACKAGES[package], name)
            assert member is present or member.items() <= present.items()


@pytest.mark.parametrize("package", PACKAGES.values(), ids=PACKAGES)
def test_public_classes_and_functions_pickle_under_their_public_names(package):
    for name in (name for name in package.__all__ if not name.isupper()):
        written = pickle.dumps(getattr(package, name), protocol=0)
        assert written.split()[:2] == [f"c{package.__name__}".encode(), name.encode()]
