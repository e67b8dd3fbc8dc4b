"""Two properties of generated models, in every way of calling them.

A matmul's result changes exactly if the report says so, and nothing else about a model changes.
"""

import copy
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
X = np.random.default_rng(0).normal(size=(4, 32)).astype("f")
IDS = np.array([5, 0, 7, 7])

# Each gives a list of products, and has so many stacked layers, if any.
USES = {
    "dense": (lambda w, x: [x @ w], 0),
    "left": (lambda w, x: [(w.T @ x.T).T], 0),
    "jit": (jax.jit(lambda w, x: [jnp.einsum("md,dn->mn", x, w)]), 0),
    "remat": (jax.checkpoint(lambda w, x: [x @ w]), 0),
    "cond": (lambda w, x: [lax.cond(x.sum() < 1e9, lambda: x @ w, lambda: x)], 0),
    "lookup": (lambda w, x: [jax.nn.one_hot(IDS, 32) @ w], 0),
    "scan": (lambda w, x: list(lax.map(lambda w: x @ w, w)), 3),
    "indexed": (lambda w, x: [x @ w[i] for i in range(2)], 2),
}


class Block(nnx.Module):
    def __init__(self, use, rng):
        layers = USES[use][1]
        self.use, self.calls = use, nnx.BatchStat(jnp.zeros(()))
        self.w = nnx.Param(jnp.asarray(rng.normal(size=(layers,) * (layers > 0) + (32, 32)), "f"))

    def __call__(self, x):
        return USES[self.use][0](self.w[...], x)


class Model(nnx.Module):
    """Blocks side by side."""

    def __init__(self, rng):
        uses = rng.choice(list(USES), 3, replace=False).tolist()
        self.blocks = nnx.List([Block(use, rng) for use in [*uses, uses[0]]])
        self.blocks[-1].w = self.blocks[0].w
        self.blocks[1].w.set_metadata(note="kept")
        self.title = "generated"

    def __call__(self, x):
        return [block(x) for block in self.blocks]

    def block(self, index):
        """Counts a call of it."""
        self.blocks[index].calls[...] += 1
        return {"block": self.blocks[index], "weight": self.blocks[index].w, "model": self}

    def generate(self, x, limit):
        outputs = []
        while (block := self.block(len(outputs))["block"]).calls[...] < limit:
            outputs.append(USES[block.use][0](block.w[...], x))
            if len(outputs) == len(self.blocks) or np.isnan(outputs[-1][0]).any():
                break
        return outputs

    def stream(self, x):
        yield from (block(x) for block in self.blocks)


def generated(seed):
    """A model, rules for it, and the format that they give each of its products."""
    rng = np.random.default_rng(seed)
    model = Model(rng)
    names = [
        [f"blocks/{i}/w[{layer}]" for layer in range(USES[block.use][1])] or [f"blocks/{i}/w"]
        for i, block in enumerate(model.blocks)
    ]
    chosen = rng.permutation([name for each in names for name in each])[:3].tolist()
    formats = {name: [None, "mxfp8", "mxfp4"][rng.integers(3)] for name in chosen}
    rest = [None, "mxfp4"][seed % 3 != 2]

    def format_of(index, name):
        tied = [re.sub(r"\d", i, name, count=1) for i in "03"] if index in (0, 3) else [name]
        format = next((formats[each] for each in formats if each in tied), rest)
        return None if model.blocks[index].use == "lookup" else format

    rules = {re.escape(name): format for name, format in formats.items()}
    expected = [[format_of(i, name) for name in each] for i, each in enumerate(names)]
    return model, rules | ({".*": rest} if rest else {}), expected


def split_and_merge(model, x):
    graphdef, state = nnx.split(model)
    return jax.jit(lambda state: nnx.merge(graphdef, state)(x))(state)


CALLS = {
    "eager": lambda model, x: model(x),
    "jax.jit": jax.jit(lambda model, x: model(x)),
    "nnx.jit": nnx.jit(lambda model, x: model(x)),
    "split and merge": split_and_merge,
    "parts": lambda model, x: [block(x) for block in model.blocks],
}


def assert_products(products, model, formats):
    for block, results, each in zip(model.blocks, products, formats, strict=True):
        x = np.eye(32)[IDS] if block.use == "lookup" else X
        for result, w, format in zip(results, block.w[...].reshape(-1, 32, 32), each, strict=True):
            rounded = oracle.fake_quantize(x, format), oracle.fake_quantize(w, format, 0)
            oracle.assert_product(result, *rounded)


def seeds(quick, count):
    return [s if s < quick else pytest.param(s, marks=pytest.mark.slow) for s in range(count)]


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_product_changes_exactly_as_the_report_says(seed, way):
    model, rules, formats = generated(seed)
    wrapped = mxfp.quantize_model(model, rules, backend="reference")
    assert_products(CALLS[way](wrapped, X), model, formats)
    rows = mxfp.report(CALLS[way], wrapped, X).rows
    reported = [row.recipe for row in rows for _ in range(row.flops // (2 * X.size * 32))]
    assert reported == [format for each in formats for format in each]


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_all_but_the_rounding_is_as_in_the_plain_model(seed):
    model, rules, formats = generated(seed)
    wrapped = mxfp.quantize_model(model, rules, backend="reference")
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(type(wrapped), name) == getattr(Model, name)
    assert inspect.signature(wrapped.block) == inspect.signature(model.block)
    assert (wrapped.title, wrapped.block.__doc__) == (model.title, model.block.__doc__)
    assert_products(wrapped.generate(X, limit=2), model, formats)
    assert_products(list(wrapped.stream(X)), model, formats)
    model.generate(X, limit=2)
    for each in (model, wrapped):
        assert each.generate(X, limit=2) == []
        found = each.block(1)
        assert found["block"] is each.blocks[1]
        assert found["weight"] is each.blocks[1].w
        assert found["model"] is each
        found["block"].calls[...] += 10
    assert jax.tree.structure(nnx.state(wrapped)) == jax.tree.structure(nnx.state(model))
    jax.tree.map(assert_array_equal, nnx.state(wrapped), nnx.state(model))
    graphdef, state = pickle.loads(pickle.dumps(nnx.split(wrapped)))
    for twin in (
        pickle.loads(pickle.dumps(wrapped)),
        copy.deepcopy(wrapped),
        nnx.merge(graphdef, state),
    ):
        assert (type(twin), twin.blocks[1].w.note) == (type(wrapped), "kept")
        assert twin.blocks[0].w is twin.blocks[3].w
        assert_products(twin(X), model, formats)


@pytest.mark.parametrize("way", ["eager", "jax.jit", "nnx.jit"])
def test_a_rule_for_a_tied_head_holds_everywhere(way):
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
            self.head.kernel = self.embed.embedding

        def __call__(self, ids):
            return self.head(self.embed(ids))

    model = Tied(nnx.Rngs(0))
    wrapped = mxfp.quantize_model(model, {"head/.*": None, ".*": "mxfp4"})
    assert_allclose(CALLS[way](wrapped, IDS), model(IDS), atol=1e-6)
    (row,) = mxfp.report(CALLS[way], wrapped, IDS).rows
    assert (row.path, row.recipe) == ("head/kernel", None)


class Scaled(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x @ self.param("w", lambda _: jnp.full((32, 2), 1.1))


def test_a_linen_model_pickles():
    wrapped = mxfp.quantize_model(Scaled(), "mxfp4", backend="reference")
    twin = pickle.loads(pickle.dumps(wrapped))
    assert twin == wrapped
    assert_array_equal(twin.apply(twin.init(jax.random.key(0), X), np.ones(32, "f")), [32, 32])
