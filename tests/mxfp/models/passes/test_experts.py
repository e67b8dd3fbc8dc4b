"""`quantized_moe` inside a wrapper."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mxfp
from tests.mxfp.dot.test_experts import NAMES, assert_close, draw, exact_geglu, on_a_mesh, swiglu
from tests.support import oracle

MATRICES = NAMES[2:5]


@pytest.fixture
def case(rng):
    arrays, ids, _ = jax.tree.map(np.nan_to_num, draw(rng, biased=True))
    return arrays.pop("x"), ids, arrays.pop("weights"), arrays


def layer(params, x, ids, weights, **options):
    return mxfp.quantized_moe(x, ids, weights, **params, **options)


def with_gradients(fn, x, ids, weights, params):
    def step(params, x, weights):
        y, pullback = jax.vjp(lambda p, x, w: fn(p, x, ids, w), params, x, weights)
        by_params, by_x, by_weights = pullback(y)
        return by_params | {"y": y, "x": by_x, "weights": by_weights}

    return jax.tree.map(oracle.f64, jax.jit(step)(params, x, weights))


@pytest.mark.slow
def test_a_rule_replaces_the_layers_own_recipe(case):
    wrapped = mxfp.quantize_fn(layer, "fp8")
    own = with_gradients(lambda *xs: layer(*xs, recipe="fp8"), *case)
    assert_close(with_gradients(wrapped, *case), own, 0)
    assert str(jax.make_jaxpr(wrapped)(case[3], *case[:3])).count("name=experts_product") == 1


@pytest.mark.parametrize("activation", [swiglu, pytest.param(exact_geglu, marks=pytest.mark.slow)])
def test_each_matrix_follows_its_rule_and_has_a_row(activation, case):
    x, ids, weights, params = case
    own = functools.partial(layer, activation=activation, recipe="mxfp6", backend="reference")
    wrapped = mxfp.quantize_fn(own, {"gate": "fp8", "down": None}, backend="reference")
    rows = mxfp.report(wrapped, params, x, ids, weights).rows
    assert [(row.path, row.recipe) for row in rows] == [
        ("gate", "fp8"),
        ("up", "mxfp6"),
        ("down", None),
    ]
    wanted = np.zeros(x.shape)
    for token, choice in np.argwhere((ids >= 0) & (ids < 4)):
        p, q = jax.tree.map(lambda w, e=ids[token, choice]: w[e], params), oracle.fake_quantize
        gate, up = (
            q(x[token], format) @ q(p[name], format, 0) + p[f"{name}_bias"]
            for name, format in (("gate", "fp8"), ("up", "mxfp6"))
        )
        hidden = np.asarray(activation(*jnp.float32([gate, up])))
        wanted[token] += (hidden @ p["down"] + p["down_bias"]) * weights[token, choice]
    assert_close({"y": jax.jit(wrapped)(params, x, ids, weights)}, {"y": wanted})


@pytest.mark.parametrize("transposed", [False, True])
def test_its_experts_are_packed(transposed, case):
    *inputs, params = case
    own = functools.partial(layer, transposed=transposed)
    packed = mxfp.quantize_params(own, params, *inputs, format="mxfp4")
    assert [packed[name].axis for name in MATRICES] == [-1 if transposed else -2] * 3
    found = jax.jit(mxfp.quantize_fn(own, None))(packed, *inputs)
    assert_close({"y": found}, {"y": oracle.f64(own(packed, *inputs, recipe=None))}, 0)


@pytest.mark.slow
def test_it_is_monitored_and_calibrated(rng):
    params, ids, _ = jax.tree.map(np.nan_to_num, draw(rng, (512, 2, 3, 32, 32)))
    inputs = (
        params.pop("x") @ np.float32(rng.normal(size=(32, 32)) / 6) ** 3,
        ids,
        params.pop("weights"),
    )
    ids[ids == 2] = rng.choice([1, 2], (ids == 2).sum())
    params = {name: np.float32(rng.normal(size=w.shape)) for name, w in params.items()}
    wrapped = mxfp.quantize_fn(layer, "mxfp4")
    _, stats = mxfp.monitor(lambda *xs: (wrapped(*xs) ** 2).sum(), params, *inputs)
    assert set(MATRICES) == set(stats)
    run, exact = jax.jit(mxfp.quantize_fn(layer, None)), layer(params, *inputs, recipe=None)
    fitted, plain = (
        mxfp.calibrate(layer, params, [inputs]),
        mxfp.quantize_params(layer, params, *inputs),
    )
    errors = [oracle.relative_error(run(each, *inputs), exact) for each in (fitted, plain)]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("around", ["vmap", "grad", "scan", "remat", "wrapper"])
def test_under_a_transformation_inside_the_wrapper(around, case):
    *inputs, params = case

    def model(params, x, *others, **options):
        fn = functools.partial(layer, params, **options)
        if around == "grad":
            return jax.grad(lambda x: (fn(x, *others) ** 2).sum())(x)
        if around == "wrapper" and not options:
            return mxfp.quantize_fn(layer, "mxfp4")(params, x, *others)
        if around in ("remat", "wrapper"):
            return jax.checkpoint(fn)(x, *others)
        xs = jax.tree.map(lambda y: y.reshape(2, 12, -1), (x, *others))
        return jax.vmap(fn)(*xs) if around == "vmap" else jax.lax.map(lambda xs: fn(*xs), xs)

    found = jax.jit(mxfp.quantize_fn(model, "fp8"))(params, *inputs)
    wanted = jax.jit(functools.partial(model, recipe="fp8"))(params, *inputs)
    assert oracle.relative_error(found, wanted) < (0.1 if around == "grad" else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [swiglu, exact_geglu])
def test_on_an_explicit_mesh(activation, rng):
    case = jax.tree.map(np.nan_to_num, draw(rng, biased=True))
    mesh, (arrays, ids, _) = on_a_mesh(case, AxisType.Explicit, "fsdp and tensor")
    recipe, own = (
        mxfp.Recipe("mxfp8", grad_weight=None),
        functools.partial(layer, activation=activation),
    )

    def step(fn, arrays, ids):
        return with_gradients(fn, arrays.pop("x"), ids, arrays.pop("weights"), arrays)

    with jax.set_mesh(mesh):
        found = step(mxfp.quantize_fn(own, recipe), arrays, ids)
    with jax.default_device(mesh.devices.flat[0]):  # A GPU would multiply the floats in TF32.
        assert_close(found, step(functools.partial(own, recipe=recipe), *case[:2]))


@pytest.mark.parametrize(
    "around", [jax.jit, pytest.param(lambda fn: fn, marks=pytest.mark.slow)], ids=["jit", "eager"]
)
def test_without_a_recipe_an_idle_expert_is_still_not_read(around, rng):
    params, ids, _ = draw(rng)
    inputs = params.pop("x"), ids, params.pop("weights")
    own = functools.partial(layer, recipe=None)
    found = around(mxfp.quantize_fn(jax.checkpoint(own), None))(params, *inputs)
    assert_close({"y": found}, {"y": oracle.f64(own(params, *inputs))})
