"""Calls and loops: each stays what it was, and equal ones are rewritten once."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from examples.benchmarks.models import swiglu
from mxfp._dot import merging
from mxfp._models import passes, tracing
from mxfp._models.passes import merging as merging_pass
from tests.mxfp.models.analysis.test_reach import W, X, rows_of
from tests.mxfp.models.test_functions import assert_quantized, quantize_fn
from tests.support import hardware, oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]


def through(layer):
    return lambda layers, x: functools.reduce(lambda x, p: layer(p, x), layers, x).sum()


def test_a_jitted_layer_lowers_to_about_as_much_as_one_that_calls_the_dot():
    layers = [dict.fromkeys(("gate", "up", "down"), W)] * 32

    def lines(loss):
        return jax.jit(jax.grad(loss)).lower(layers, X).as_text().count("\n")

    by_hand = through(jax.jit(functools.partial(swiglu, dot=mxfp.quantized_dot)))
    assert lines(mxfp.quantize_fn(through(jax.jit(swiglu)))) <= 1.5 * lines(by_hand)


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint])
def test_calls_are_rewritten_once_for_each_recipe(call, monkeypatch):
    @call
    def layer(w, x):
        return x @ w

    scopes, formats = [], ["mxfp8", "mxfp4", "mxfp8", "mxfp4", "mxfp8"]
    monkeypatch.setattr(tracing, "PASSES", (lambda s: scopes.append(s) or (), *passes.PASSES))
    qfn = quantize_fn(lambda ws: [layer(w, X) for w in ws], {"1|3": "mxfp4", ".*": "mxfp8"})
    for product, format in zip(jax.jit(qfn)([W] * 5), formats, strict=True):
        assert_quantized(product, X, W, format)
    assert len(scopes) == 1 + 2
    names = [eqn.params.get("name") for eqn in jax.make_jaxpr(qfn)([W] * 5).eqns]
    assert names == ["layer" if call is jax.jit else None] * 5


def test_calls_that_differ_in_what_they_are_given_share_nothing():
    layer = jax.jit(lambda a, b: a @ b)
    qfn = quantize_fn(lambda w: (layer(X, w), layer(w, X)), mxfp.Recipe((None, "mxfp4")))
    right, left = jax.jit(qfn)(W)
    oracle.assert_product(right, oracle.f64(X), oracle.fake_quantize(W, "mxfp4", 0))
    oracle.assert_product(left, oracle.fake_quantize(W, "mxfp4"), oracle.f64(X))


def test_each_example_of_a_mapped_loop_stops_by_itself():
    def repeated(w, x, count, dot=jnp.dot):
        step = lambda c: (c[0] + 1, dot(c[1], w) / 8)  # noqa: E731
        return lax.while_loop(lambda c: c[0] < count, step, (0, x))[1]

    counts = jnp.array([2, 0, 1])
    actual = quantize_fn(jax.vmap(repeated, (None, 0, 0)))(W, X[:3], counts)
    dot = functools.partial(mxfp.quantized_dot, backend="reference")
    expected = [repeated(W, x, count, dot) for x, count in zip(X[:3], counts, strict=True)]
    assert_allclose(actual, np.stack(expected), atol=1e-5)


@contextlib.contextmanager
def upgraded(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this jax has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_next_implementation_of_checkpoint(policy, is_scanned):
    def model(w, x):
        layer = jax.checkpoint(lambda w: x @ checkpoint_name(w, "w"), policy=policy)
        return lax.map(lambda w: x @ w, w[None])[0] + layer(w) if is_scanned else 2 * layer(w)

    with upgraded("jax_remat3"):
        qfn = quantize_fn(model)
        assert_quantized(qfn(W, X) / 2, X, W)
        gradient = jax.jit(jax.grad(lambda w: qfn(w, X).sum()))(W)
        assert_quantized(gradient / 2, X.T, np.ones((32, 32)))
        assert [recipe for _, recipe in rows_of(qfn, W, X)] == ["mxfp8"] * (1 + is_scanned)


def solved(w, x):
    return lax.custom_linear_solve(lambda y: y @ w, x, lambda _, b: b)


def with_a_rule(w, x):
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, g))
    return product(x, w)


@pytest.mark.parametrize(
    ("layer", "flag", "message"),
    [
        (solved, None, "inside custom_linear_solve.*Move the matmul out"),
        (with_a_rule, None, "custom derivative.*quantized_dot in that function"),
        (with_a_rule, "jax_custom_vjp3", "custom derivative.*quantized_dot in that function"),
    ],
)
def test_a_call_that_hides_a_matmul_is_named_with_its_remedy(layer, flag, message):
    qfn = quantize_fn(lambda params: layer(params["w"], X))
    with upgraded(flag) if flag else contextlib.nullcontext():
        with pytest.warns(UserWarning, match=f"'w' stays unquantized.*{message}"):
            assert_array_equal(qfn({"w": W}), layer(W, X))
        assert rows_of(qfn, {"w": W}) == [("w", None)]


@hardware.needs_kernels
@pytest.mark.parametrize("device", [None, hardware.H100])
def test_packed_weights_that_share_an_input_are_each_planned_once(device, monkeypatch):
    planned, packed = [], jax.eval_shape(lambda: mxfp.quantize(W, "mxfp4", 0))
    monkeypatch.setattr(
        merging_pass, "merge_key", lambda d: planned.append(d) or merging.merge_key(d)
    )
    qfn = mxfp.quantize_fn(lambda ws, x: [x @ w for w in ws], None, device=device)
    assert len(jax.eval_shape(qfn, [packed] * 160, X[:2].astype(jnp.bfloat16))) == 160
    assert len(planned) == 1
