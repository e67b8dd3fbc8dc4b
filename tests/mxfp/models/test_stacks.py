"""Rules for single layers of a stack."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
rng = np.random.default_rng(0)
X, W = rng.normal(size=(4, 32)).astype("f"), rng.normal(size=(4, 32, 32)).astype("f") / 6
RULES, FORMATS = {r"w\[3\]": None, r"w\[0\]": "fp8", ".*": "mxfp8"}, ["fp8", "mxfp8", "mxfp8", None]


def scan(x, w, **options):
    return lax.scan(lambda x, w: (x @ w, None), x, w, **options)[0]


MODELS = {
    "scan": lambda p, x: scan(x, p["w"]),
    "reverse": lambda p, x: scan(x, p["w"], reverse=True),
    "two scans": lambda p, x: scan(scan(x, p["w"][:1]), p["w"][1:]),
    "nested": lambda p, x: lax.scan(
        jax.checkpoint(lambda x, w: (scan(x, w), None)), x, p["w"].reshape(2, 2, 32, 32)
    )[0],
    "python": lambda p, x: functools.reduce(jnp.dot, [p["w"][i] for i in range(4)], x),
    "iterated": lambda p, x: functools.reduce(jnp.dot, p["w"], x),
}


@pytest.mark.parametrize(
    "name", [n if n == "reverse" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_each_layer_and_its_gradients_follow_its_rule(name):
    def by_hand(params, x):
        for i in range(4)[:: -1 if name == "reverse" else 1]:
            x = mxfp.quantized_dot(x, params["w"][i], recipe=FORMATS[i])
        return x

    ours, theirs = (
        jax.jit(lambda *args, f=f: (f(*args), jax.vjp(f, *args)[1](X)))({"w": W}, X)
        for f in (mxfp.quantize_fn(MODELS[name], RULES), by_hand)
    )
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), ours, theirs)
    captured = mxfp.capture(MODELS[name], {"w": W}, X)
    assert_array_equal([captured[f"w[{i}]"][1] for i in range(4)], W)


def test_the_report_has_a_row_for_each_run():
    rows = mxfp.report(mxfp.quantize_fn(MODELS["scan"], RULES), {"w": W}, X).rows
    assert [(row.path, row.recipe, row.share) for row in rows] == [
        ("w[0]", "fp8", 0.25),
        ("w[1:3]", "mxfp8", 0.5),
        ("w[3]", None, 0.25),
    ]


def test_a_rule_for_one_layer_alone_reaches_it():
    qfn = mxfp.quantize_fn(MODELS["scan"], {r"w\[2\]": "fp8"})
    assert str(jax.make_jaxpr(qfn)({"w": W}, X)).count("scaled_dot") == 1


def test_the_trace_does_not_grow_with_the_stack():
    def size(layers):
        qfn = mxfp.quantize_fn(MODELS["scan"], {rf"w\[{layers - 1}\]": None, ".*": "mxfp8"})
        traced = jax.make_jaxpr(qfn)({"w": jax.ShapeDtypeStruct((layers, 32, 32), "f")}, X)
        return str(traced).count(" = ")

    assert size(4) == size(400)


def test_a_rule_that_cannot_hold_is_never_ignored():
    with pytest.raises(ValueError, match=r"matches no parameter.*counting from 0"):
        mxfp.quantize_fn(MODELS["scan"], {r"w\[4\]": None})({"w": W}, X)
    looped = mxfp.quantize_fn(
        lambda p, x: lax.fori_loop(0, 4, lambda i, x: x @ p["w"][i], x), RULES
    )
    with pytest.warns(UserWarning, match="layers of 'w'.*traced index"):
        jax.eval_shape(looped, {"w": W}, X)
    with pytest.raises(ValueError, match="a stack is one QTensor"):
        mxfp.quantize_params(MODELS["scan"], {"w": W}, X, format=RULES)


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: scan(x, p["w"].swapaxes(0, 1)),
        lambda p, x: functools.reduce(jnp.dot, [p["w"][:, i] for i in range(4)], x),
    ],
    ids=["scanned", "indexed"],
)
def test_layers_that_are_stacked_on_a_later_axis_are_counted(model):
    def run(layer):
        jax.eval_shape(
            mxfp.quantize_fn(model, {rf"w\[{layer}\]": "fp8"}), {"w": W.swapaxes(0, 1)}, X
        )

    with warnings.catch_warnings(action="ignore"):  # No rule for a layer applies to `w[:, i]`.
        run(3)
    with pytest.raises(ValueError, match="matches no parameter"):
        run(20)


def test_the_report_says_that_a_layers_rule_cannot_apply():
    looped = mxfp.quantize_fn(
        lambda p, x: lax.fori_loop(0, 4, lambda i, x: x @ p["w"][i], x), RULES
    )
    (row,) = mxfp.report(looped, {"w": W}, X).rows
    assert (row.recipe, row.note[:34]) == ("mxfp8", "a rule for its layers cannot apply")
