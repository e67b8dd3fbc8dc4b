"""`choose_rules`, against a score that is worked out by hand and a search of every mix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mxfp
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("error")
FORMATS = ["mxfp4", "mxfp8"]
rng = np.random.default_rng(0)
PARAMS = dict(zip(["a.0", "b", "c", "d"], rng.normal(size=(4, 32, 32)).astype("f"), strict=True))
X = rng.normal(size=(16, 32)).astype("f")
COTANGENTS = (rng.normal(size=(4, 16, 32)) * np.array([1, 4, 2, 3])[:, None, None]).astype("f")


def loss(p, x):
    a, b, c, d = p.values()
    x, y, z, other = jnp.stack([x] * 4)  # Weights that read one input would be one set.
    ragged = lax.ragged_dot(other, d[None], jnp.array([16]))
    products = [y @ a, (b.T @ z.T).T, lax.map(lambda row: row @ c, x), ragged]
    return (jnp.stack(products) * COTANGENTS).sum()


def harm(mix):
    changes = [oracle.fake_quantize(w, f, 0) - w for w, f in zip(PARAMS.values(), mix, strict=True)]
    return np.square((X @ np.array(changes) * COTANGENTS).sum(2)).sum()


@pytest.mark.parametrize("wide", [0, 1, 3])
def test_it_finds_the_mix_with_the_least_harm(wide):
    rules = mxfp.choose_rules(loss, PARAMS, [(X,)], FORMATS, bits=4.25 + wide)
    mixes = [mix for mix in itertools.product(FORMATS, repeat=4) if mix.count("mxfp8") <= wide]
    assert rules == dict(zip([r"a\.0", "b", "c", "d"], min(mixes, key=harm), strict=True))
    packed = mxfp.quantize_params(loss, PARAMS, X, format=rules)
    assert 8 * sum(x.nbytes for x in jax.tree.leaves(packed)) == (4.25 + wide) * 4 * 32 * 32


def test_small_weights_win_if_they_remove_more_harm_for_their_bits():
    def loss(p, x):  # The wide weight does 2.25 times a narrow one's harm, in 4 times the bits.
        return sum(((x * (0.75 if name == "wide" else 1)) @ w).sum() for name, w in p.items())

    columns = {"wide": 128, "a": 32, "b": 32, "c": 32, "d": 32}
    random = np.random.default_rng(1)
    params = {name: random.normal(size=(256, n)).astype("f") for name, n in columns.items()}
    rules = mxfp.choose_rules(loss, params, [(np.eye(256, dtype="f"),)], FORMATS, bits=6.25)
    assert rules == {"wide": "mxfp4"} | dict.fromkeys("abcd", "mxfp8")


@pytest.mark.parametrize(("wide", "expected"), [(1, "c"), (2, "a.0 b")])
def test_a_set_gets_one_format(wide, expected):
    def loss(p, x):  # Alone, `a.0` would be the first to get more bits.
        return (x @ p["a.0"] * 9 + x @ p["b"] / 9 + (2 * x) @ p["c"]).sum()

    rules = mxfp.choose_rules(loss, PARAMS, [(X,)], FORMATS, bits=4.25 + 4 * wide / 3 + 0.01)
    assert rules[r"a\.0"] == rules["b"]
    assert [p.replace("\\", "") for p, f in rules.items() if f == "mxfp8"] == expected.split()


def test_padding_does_no_harm():
    def loss(p, x):  # Each token also sees the sum of those before it.
        y = jnp.tanh(x[:, :16] @ p["b"][:16]).cumsum(0) + x[:, 16:] @ p["c"][16:]
        return jnp.square(y).sum()

    padded = np.concatenate(
        [X * np.repeat(np.float32([1, 1e-3]), 16), X * np.repeat(np.float32([0, 99]), 16)]
    )
    choose = functools.partial(mxfp.choose_rules, loss, PARAMS, formats=FORMATS, bits=6.25)
    assert choose([(padded,)]) == {"b": "mxfp4", "c": "mxfp8"}
    expected = {"b": "mxfp8", "c": "mxfp4"}
    assert choose([(padded,)], masks=[np.arange(32) < 16]) == choose([(padded[:16],)]) == expected


def test_recipes_and_floats_in_an_nnx_model():
    def loss(model, x):
        return jnp.square(model["loud"](x) * 100 + model["quiet"](-x)).mean()

    recipe, rngs = mxfp.Recipe("mxfp4"), nnx.Rngs(0)
    layers = {name: nnx.Linear(32, 8, use_bias=False, rngs=rngs) for name in ("loud", "quiet")}
    rules = mxfp.choose_rules(loss, nnx.Dict(layers), [(X,), (X[:5],)], {None, recipe}, bits=20)
    assert rules == {"loud/kernel": None, "quiet/kernel": recipe}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 4}, ValueError, "the least that these formats allow is 4.25"),
        ({"bits": np.nan}, ValueError, "cannot be met"),
        ({"formats": "mxfp4"}, ValueError, "offers no choice"),
        ({"batches": [(X * np.nan,)]}, ValueError, "'a.0' is NaN"),
        ({"loss": lambda p, x: x @ p["b"]}, TypeError, "one float scalar"),
    ],
)
def test_bad_input(change, error, message):
    given = {"loss": loss, "params": PARAMS, "batches": [(X,)], "formats": FORMATS, "bits": 5}
    with pytest.raises(error, match=message):
        mxfp.choose_rules(**given | change)
