"""Rules that are functions of a weight's path and shape."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_array_equal

import mxfp
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
X, W = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f")
PARAMS = {"large": W, "small": W[:, :8], "bias": W[0], "ids": np.ones((2, 2), int), "scale": 2.0}


def both(params, x):
    return [x @ params["large"], x @ params["small"]]


def if_large(path, shape):
    return "mxfp4" if min(shape[-2:]) > 8 else None


def assert_rounded(actual, w, format, input_format):
    operands = oracle.fake_quantize(X, input_format), oracle.fake_quantize(w, format, 0)
    oracle.assert_product(actual, *operands)


def recipes(*call):
    return {row.path: row.recipe for row in mxfp.report(*call).rows}


class Both(nnx.Module):
    def __init__(self):
        self.large, self.small = (nnx.Linear(64, n, rngs=nnx.Rngs(0)) for n in (64, 8))

    def __call__(self, x):
        return [self.large(x), self.small(x)]


def test_a_function_is_asked_about_each_float_matrix():
    asked = []
    wrapped = mxfp.quantize_fn(both, lambda *weight: asked.append(weight) or if_large(*weight))
    large, small = wrapped(PARAMS, X)
    assert asked == [("large", (64, 64)), ("small", (64, 8))]
    assert_rounded(large, W, "mxfp4", "mxfp4")
    assert_rounded(small, W[:, :8], None, None)


def test_an_nnx_model_keeps_the_answers():
    model = Both()
    wrapped = mxfp.quantize_model(model, lambda path, _: "mxfp4" if "large" in path else None)
    twin = pickle.loads(pickle.dumps(wrapped))
    assert type(twin) is type(wrapped) is type(mxfp.quantize_model(model, if_large))
    for large, small in (nnx.jit(lambda m: m(X))(twin), (wrapped.large(X), wrapped.small(X))):
        assert_rounded(large, model.large.kernel[...], "mxfp4", "mxfp4")
        assert_rounded(small, model.small.kernel[...], None, None)
    as_params = mxfp.quantize_fn(lambda model, x: model(x), if_large)
    assert recipes(as_params, model, X) == {"large/kernel": "mxfp4", "small/kernel": None}


def test_a_linen_model():
    model = linen.Sequential([linen.Dense(64), linen.Dense(8)])
    wrapped = mxfp.quantize_model(model, if_large)
    found = recipes(wrapped, model.init(jax.random.key(0), X), X)
    assert found == {"layers_0/kernel": "mxfp4", "layers_1/kernel": None}


def test_routers_and_adapters_need_a_pattern():
    class Routed(nnx.Module):
        def __init__(self):
            self.router = nnx.Param(W[:, :16])
            self.up = nnx.LoRALinear(64, 64, lora_rank=16, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.lax.top_k(x @ self.router[...], 2), self.up(x)

    def quantized(rules):
        return {path for path, r in recipes(mxfp.quantize_model(Routed(), rules), X).items() if r}

    assert quantized(if_large) == quantized({".*": if_large}) == {"up/kernel"}
    assert quantized({"router": "fp8", ".*": if_large}) == {"router", "up/kernel"}
    assert quantized({".*lora.*": if_large}) == {"up/lora/lora_a", "up/lora/lora_b"}
    packed = mxfp.quantize_params(Routed(), X, format=if_large)
    assert {path for path, r in recipes(packed, X).items() if r} == {"up/kernel"}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (if_large, {"w": "mxfp4"}),
        ({r"w\[2\]": None, ".*": if_large}, {"w[0:2]": "mxfp4", "w[2]": None}),
        ({r"w\[2\]": if_large}, {"w[0:2]": None, "w[2]": "mxfp4"}),
    ],
)
def test_a_stack_is_one_weight(rules, expected):
    def stack(params, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, params["w"])[0]

    assert recipes(mxfp.quantize_fn(stack, rules), {"w": jnp.stack([W] * 3)}, X) == expected


def test_a_tied_weight_needs_one_answer():
    def but_the_head(path, _):
        return None if "head" in path else "mxfp4"

    class Tied(nnx.Module):
        def __init__(self):
            self.embed = self.head = nnx.Param(jnp.asarray(W))

        def __call__(self, ids):
            return self.embed[ids] @ self.head[...]

    ids = np.arange(4)
    with pytest.raises(ValueError, match="'embed' and 'head' different recipes"):
        mxfp.quantize_model(Tied(), but_the_head)
    settled = mxfp.quantize_model(Tied(), {"head": "fp8", ".*": but_the_head})
    assert recipes(settled, ids) == {"head": "fp8"}
    assert recipes(mxfp.quantize_model(Tied(), {"head": if_large}), ids) == {"head": "mxfp4"}
    with pytest.raises(ValueError, match="No parameter can be packed"):
        mxfp.quantize_params(Tied(), ids, format=if_large)


def test_packing_and_calibrating():
    batches = [(np.concatenate([X, W]),)]
    for pack, inputs in ((mxfp.quantize_params, X), (mxfp.calibrate, batches)):
        actual, expected = (
            pack(both, PARAMS, inputs, format=rules) for rules in (if_large, {"large": "mxfp4"})
        )
        assert actual["small"] is PARAMS["small"]
        assert_array_equal(actual["large"].dequantize(), expected["large"].dequantize())


def test_a_packed_model_runs_the_recipes_among_the_answers():
    model, answers = Both(), {"large/kernel": mxfp.Recipe("mxfp8"), "small/kernel": "mxfp4"}
    packed = mxfp.quantize_params(model, X, format=lambda path, _: answers[path])
    large, small = pickle.loads(pickle.dumps(packed))(X)
    assert_rounded(large, model.large.kernel[...], "mxfp8", "mxfp8")
    assert_rounded(small, model.small.kernel[...], "mxfp4", None)


@pytest.mark.parametrize("answer", [True, False, "fp9", 8, {".*": "fp8"}, ["fp8"], if_large])
def test_a_bad_answer_names_its_weight(answer):
    with pytest.raises(ValueError, match=r"returned .* for 'large', but must return one recipe"):
        mxfp.quantize_fn(both, lambda *_: answer)(PARAMS, X)
    with pytest.raises(ValueError, match=r"returned .* for 'large/kernel'"):
        mxfp.quantize_params(Both(), X, format=lambda *_: answer)
