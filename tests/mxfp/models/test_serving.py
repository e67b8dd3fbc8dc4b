"""Packing gives the model that was trained."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp import QTensor, Recipe, quantize_fn, quantize_params
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
rng = np.random.default_rng(0)
X = rng.normal(size=(4, 64)).astype("f")
W = (rng.normal(size=(2, 64, 64)) * [[[1]], [[0.3]]]).astype("f")
BF16 = jnp.bfloat16

# A layer, and the [K, N] matrices that its matmuls get, in the order of its results.
LAYERS = {
    "scan": (lambda w, x: list(lax.map(lambda w: x @ w, w)), list(W)),
    "late axis": (
        lambda w, x: list(lax.map(lambda w: x @ w.T, w.reshape(2, 64, 64).swapaxes(1, 2))),
        list(W),
    ),
    "cast": (
        lambda w, x: list(lax.map(lambda w: x @ w.astype(BF16).astype("f"), w)),
        list(W.astype(BF16)),
    ),
    "two axes": (
        lambda w, x: [jnp.einsum("bnh,nhd->bd", jnp.tile(x, 2).reshape(4, 2, 64), w)],
        [W.reshape(128, 64)],
    ),
    "merged": (lambda w, x: [jnp.tile(x, 2) @ w.reshape(128, 64)], [W.reshape(128, 64)]),
    "traced index": (lambda w, x: list(lax.map(lambda i: x @ w[i], jnp.arange(2))), list(W)),
    "indexed": (lambda w, x: [x @ w[0], (w[1].T @ x.T).T], list(W)),
    "split": (
        lambda w, x: [x @ part for part in jnp.split(w[1], [24], axis=1)],
        np.split(W[1], [24], axis=1),
    ),
}
QUICK = [("scan", "nvfp4"), ("cast", "mxfp4"), ("two axes", "fp8"), ("split", "nvfp4")]
FORMATS = ["mxfp4", "nvfp4", "fp8", "fp8_tensor", "fp8_block", "fp8_block2d"]
CASES = [(name, format) for name in LAYERS for format in FORMATS]


@pytest.mark.parametrize(
    ("name", "format"),
    [c if c in QUICK else pytest.param(*c, marks=pytest.mark.slow) for c in CASES],
)
def test_the_packed_weights_are_those_that_trained(name, format):
    (layer, matrices), recipe = LAYERS[name], Recipe((None, format), straight_through=True)
    packed = quantize_params(layer, W, X, format=recipe)
    assert (type(packed), packed.shape, packed.dtype) == (QTensor, W.shape, W.dtype)
    trained, served = (
        jax.jit(quantize_fn(layer, recipe))(W, X),
        jax.jit(quantize_fn(layer, None))(packed, X),
    )
    for products in (trained, served):
        for product, w in zip(products, matrices, strict=True):
            x = oracle.f64(np.tile(X, len(w) // 64))
            oracle.assert_product(product, x, oracle.fake_quantize(w, format, 0))
    if name not in ("indexed", "split"):
        by_format = quantize_params(layer, W, X, format=format)
        assert_array_equal(by_format.dequantize(), packed.dequantize())
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (W, X)]
    assert jax.tree.flatten(quantize_params(layer, *shapes, format=recipe)) == jax.tree.flatten(
        jax.eval_shape(lambda: packed)
    )


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda w, x: x @ w @ w.T, "cannot hold"),
        (lambda w, x: x[:, :48] @ w[8:56], "cannot hold"),
        (lambda w, x: w[np.array([1, 2])] @ w.T, "reads it unrounded"),
        (lambda w, x: x @ jnp.concatenate([w, w], axis=1), "no matmul takes it alone"),
    ],
)
def test_what_a_recipe_cannot_pack_exactly_stays_floats(layer, reason):
    params, recipe = {"w": W[0]}, Recipe((None, "mxfp4"))
    with pytest.warns(UserWarning, match=f"'w' stays floats.*{reason}"):
        packed = quantize_params(lambda p, x: layer(p["w"], x), params, X, format=recipe)
    assert packed["w"] is params["w"]


def test_a_weight_that_is_rounded_at_random_stays_floats():
    recipe = Recipe((None, mxfp.Quantizer("mxfp4", stochastic=True)))
    with pytest.warns(UserWarning, match="at random"):
        assert quantize_params(lambda w, x: x @ w, W, X, format=recipe) is W


def test_packing_again_changes_the_format():
    old = mxfp.quantize(W[0], "mxfp8", 0)
    new = quantize_params(lambda w, x: x @ w, old, X, format="mxfp4")
    expected = oracle.fake_quantize(oracle.fake_quantize(W[0], "mxfp8", 0), "mxfp4", 0)
    assert_array_equal(new.dequantize(), expected)
    assert quantize_params(lambda w, x: x @ w, new, X, format="mxfp4").values is new.values


@pytest.mark.parametrize("look_up", [lambda t, i: t[i], lambda t, i: jax.nn.one_hot(i, 64) @ t])
def test_an_embedding_is_packed_if_a_pattern_names_it(look_up):
    def model(params, ids):
        return look_up(params["table"], ids) @ params["w"]

    params, ids = {"table": W[0], "w": W[1]}, np.array([9, 2])
    assert quantize_params(model, params, ids, format={".*": "mxfp4"})["table"] is params["table"]
    packed = quantize_params(model, params, ids, format={"table": "mxfp4"})
    rows = oracle.fake_quantize(W[0], "mxfp4")[ids]
    oracle.assert_product(quantize_fn(model, None)(packed, ids), rows, oracle.f64(W[1]))


def test_adapters_stay_trainable():
    packed = quantize_params(nnx.LoRALinear(64, 8, lora_rank=32, rngs=nnx.Rngs(0)), X)
    assert isinstance(packed.kernel.get_value(), QTensor)
    assert set(nnx.state(packed, nnx.LoRAParam)["lora"]) == {"lora_a", "lora_b"}


def test_an_nnx_model_keeps_the_recipe_of_its_activations():
    model, recipe = nnx.Linear(64, 8, rngs=nnx.Rngs(0)), Recipe(("mxfp8", "mxfp4"))
    packed = quantize_params(model, X, format=recipe)
    assert_allclose(packed(X), mxfp.quantize_model(model, recipe)(X), atol=1e-5)
    abstract = quantize_params(nnx.eval_shape(lambda: model), X, format=recipe)
    assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(nnx.state(packed))


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("format", ["fp8", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_sharding_metadata_is_kept_and_fits_the_leaves(kind, format):
    class Out(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W), out_sharding=("a", None, "b"), note="kept")

        def __call__(self, x):
            out = jax.P() if kind == AxisType.Explicit else None
            return jnp.einsum("bnh,nhd->bd", x, self.w[...], out_sharding=out)

    mesh = jax.make_mesh((2, 4), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        model, x = Out(), X.reshape(2, 2, 64)
        packed = quantize_params(model, x, format=format)
        assert packed.w.get_metadata() == model.w.get_metadata()
        state = nnx.state(packed)
        shardings = nnx.get_named_sharding(state, mesh)
        for leaf, sharding in zip(*map(jax.tree.leaves, (state, shardings)), strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, 3)
        assert packed.w.get_value().values.addressable_data(0).shape[::2] == (1, 16)
        product = packed(x)
    expected = oracle.fake_quantize(W.reshape(128, 64), format, 0)
    oracle.assert_product(product, oracle.f64(X).reshape(2, 128), expected)
