"""What the backward pass keeps: under `scan`, under remat's policies, and over microbatches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import models
from mxfp._jaxpr.equations import primitives_in
from mxfp._models.passes import recomputing
from tests.support import hardware, oracle

LAYERS, TOKENS, WIDTH, HIDDEN = 3, 64, 32, 96
policies = jax.checkpoint_policies


@pytest.fixture
def arguments(rng):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    params = {
        n: jnp.asarray(rng.normal(size=(LAYERS, *s)) / 8, "float32") for n, s in shapes.items()
    }
    return params, jnp.asarray(rng.normal(size=(TOKENS, WIDTH)), "float32")


def stack(layer, wrap=lambda step: step):
    def loss(params, x):
        y, _ = lax.scan(wrap(lambda x, p: (x + layer(p, x), None)), x, params)
        return jnp.square(y).mean()

    return loss


def saved(fn, *arguments):
    return jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *arguments))


def hidden_floats(fn, *arguments):
    """How many floats are saved, in arrays as large as a hidden activation."""
    arrays = [
        x for x in saved(fn, *arguments) if x.dtype == "float32" and x.shape[:2] == (LAYERS, TOKENS)
    ]
    return sum(x.size for x in arrays) / (LAYERS * TOKENS * HIDDEN)


def count(name, fn, *arguments):
    """Equations of that primitive that are left once the unused ones are dropped."""
    jaxpr = jax.make_jaxpr(fn)(*arguments).jaxpr
    jaxpr, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return sum(list(primitives_in(eqn)).count(name) for eqn in jaxpr.eqns)


def assert_same_gradients(first, second, *arguments):
    results = (jax.jit(jax.grad(fn, (0, 1)))(*arguments) for fn in (first, second))
    for a, b in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-3 * np.abs(b).max())


def fused_gate_and_up(p, x):
    gate, up = jnp.split(x @ jnp.concatenate([p["gate"], p["up"]], 1), 2, -1)
    return (jax.nn.silu(gate) * up) @ p["down"]


def gelu_of_a_sum(p, x):
    return jax.nn.gelu(x @ p["gate"] + x @ p["up"]) @ p["down"]


def with_dropout(p, x):
    keep = jax.random.bernoulli(jax.random.key(0), 0.9, (TOKENS, HIDDEN))
    return jnp.where(keep, jax.nn.gelu(x @ p["up"], approximate=False), 0) @ p["down"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "arrays"),
    [
        (models.swiglu, 2),
        (fused_gate_and_up, 2),
        (gelu_of_a_sum, 1),
        (with_dropout, 1),
    ],
)
def test_a_scanned_layer_recomputes_its_elementwise_values(layer, arrays, arguments, monkeypatch):
    wrapped = mxfp.quantize_fn(stack(layer))
    assert hidden_floats(wrapped, *arguments) == arrays

    def saving_all(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(recomputing, "can_recompute", lambda _: False)
            return wrapped(*arguments)

    assert hidden_floats(saving_all, *arguments) > arrays + 1
    assert_same_gradients(wrapped, saving_all, *arguments)


@pytest.mark.slow
def test_an_effect_in_a_layer_runs_once(arguments):
    calls = []

    def layer(p, x):
        jax.debug.callback(calls.append, x[0, 0])
        return models.swiglu(p, x)

    jax.block_until_ready(jax.jit(jax.grad(mxfp.quantize_fn(stack(layer))))(*arguments))
    jax.effects_barrier()
    assert len(calls) == LAYERS


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [True, False], ids=["wrapped", "direct"])
@pytest.mark.parametrize(
    ("policy", "products", "roundings"),
    [
        (None, 11, 15),
        (policies.dots_saveable, 9, 15),
        (policies.dots_with_no_batch_dims_saveable, 9, 15),
        (policies.save_only_these_names("mxfp.product"), 9, 15),
        (policies.save_only_these_names("mxfp.product", "mxfp.weight"), 9, 12),
        (policies.save_only_these_names("mxfp.product", "mxfp.weight", "mxfp.input"), 9, 9),
    ],
)
def test_policies_find_a_quantized_dot(policy, products, roundings, is_wrapped, arguments):
    def model(wrap):
        if is_wrapped:
            return mxfp.quantize_fn(stack(models.swiglu, wrap))
        return stack(functools.partial(models.swiglu, dot=mxfp.quantized_dot), wrap)

    loss = model(functools.partial(jax.checkpoint, policy=policy))
    gradient = jax.grad(loss, (0, 1))
    assert count("scaled_dot", gradient, *arguments) == products
    shared = is_wrapped * (1 if roundings == 9 else 2)  # gate and up read one input.
    assert count("quantize", gradient, *arguments) == roundings - shared
    if roundings == 9:
        assert_same_gradients(loss, model(lambda step: step), *arguments)


def test_a_policy_for_unbatched_dots_leaves_a_batched_one_alone():
    def loss(x, w):
        return jnp.sin(mxfp.quantized_einsum("eij,ejk->eik", x, w)).sum()

    x, counts = jnp.ones((2, 32, 32)), []
    for policy in (policies.dots_saveable, policies.dots_with_no_batch_dims_saveable):
        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        counts.append(count("scaled_dot", step, x, x))
    assert counts == [2, 3]


@pytest.mark.skipif(hardware.ON_GPU, reason="it needs 8 devices")
def test_fsdp_keeps_no_gathered_weight():
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        x, w = jax.device_put((jnp.ones((256, 256), "bfloat16"),) * 2, P("x"))
        dot = functools.partial(mxfp.quantized_dot, out_sharding=P("x"))
        residuals = jax.jit(lambda x, w: jax.vjp(dot, x, w)[1])(x, w)
    on_a_device = sum(y.addressable_shards[0].data.nbytes for y in jax.tree.leaves(residuals))
    assert on_a_device <= 0.55 * (x.nbytes + w.nbytes) / 8


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
def test_accumulate_quantizes_each_weight_once(scanned, arguments):
    params, x = arguments
    if not scanned:
        params = jax.tree.map(lambda w: w[0], params)
    loss = stack(models.swiglu) if scanned else lambda p, x: jnp.square(models.swiglu(p, x)).mean()
    step, batches = jax.value_and_grad(mxfp.quantize_fn(loss)), x.reshape(2, -1, WIDTH)
    expected = jax.tree.map(lambda *xs: sum(xs) / 2, *(jax.jit(step)(params, x) for x in batches))
    actual = jax.jit(mxfp.accumulate(step))(params, batches)
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert oracle.relative_error(a, e) < 1e-5
    jaxpr = jax.make_jaxpr(mxfp.accumulate(step))(params, batches).jaxpr
    loop = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"][-1]
    assert list(primitives_in(loop)).count("quantize") == 2 + 3  # Inputs, and cotangents.


def test_accumulate_sums_in_float32():
    mean = mxfp.accumulate(lambda w, x: w * x["x"])
    result = mean(jnp.bfloat16(3), {"x": jnp.ones(1000, jnp.bfloat16)})
    assert (result.dtype, result) == (jnp.bfloat16, 3)


def test_accumulate_refuses_what_it_cannot_average():
    for batches in [(), (1.0,), (jnp.ones(0),), (jnp.ones(2), jnp.ones(3))]:
        with pytest.raises(ValueError, match="must start with the number of microbatches"):
            mxfp.accumulate(lambda w, *xs: w)(1.0, *batches)
    with pytest.raises(TypeError, match="key<fry>, but only numbers"):
        mxfp.accumulate(lambda w, x: jax.random.key(0))(1.0, jnp.ones((2, 3)))
