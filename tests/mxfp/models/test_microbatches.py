"""`accumulate` gives what a loop over the microbatches gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import mxfp
from mxfp._jaxpr.equations import primitives_in

pytestmark = pytest.mark.usefixtures("as_flax_expects")
BATCHES = np.random.default_rng(0).normal(size=(3, 32, 32)).astype("f")
W = BATCHES[0].T


def build():
    rngs = nnx.Rngs(0)
    layers = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    return mxfp.quantize_model(nnx.Sequential(*layers))


def loss(model, x):
    return jnp.square(model(x) - x[:, :8]).mean()


def roundings_in_the_loop(fn, *args):
    loop = [eqn for eqn in jax.make_jaxpr(fn)(*args).eqns if eqn.primitive.name == "scan"][-1]
    return list(primitives_in(loop)).count("quantize")


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_an_nnx_models_state_advances_with_each_microbatch(transform):
    ours, theirs, step = build(), build(), nnx.value_and_grad(loss)
    actual, jitted = transform(mxfp.accumulate(step))(ours, BATCHES), nnx.jit(step)
    expected = jax.tree.map(lambda *xs: sum(xs) / 3, *(jitted(theirs, x) for x in BATCHES))
    states = (nnx.state(model, (nnx.BatchStat, nnx.RngCount)) for model in (ours, theirs))
    for pair in ((actual, expected), states):
        jax.tree.map(lambda a, e: assert_allclose(a, e, atol=1e-5), *pair)


def test_state_does_not_keep_a_weight_in_the_loop():
    def step(model, batches):
        return mxfp.accumulate(nnx.grad(loss))(model, batches)

    assert roundings_in_the_loop(step, build(), BATCHES) == 2  # The input, and the cotangent.


def test_a_variable_that_is_added_is_refused():
    with pytest.raises(ValueError, match="adds or removes a Variable"):
        mxfp.accumulate(lambda model, x: setattr(model, "x", nnx.Cache(x)))(build(), BATCHES)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_ref_advances_with_each_microbatch(transform):
    counter, product = jax.new_ref(jnp.float32(0)), mxfp.quantize_fn(lambda w, x: (x @ w).sum())

    def count(w, x):
        counter[...] += 1
        return counter[...], jax.grad(product)(w, x)

    mean, _ = transform(mxfp.accumulate(count))(W, BATCHES)
    assert (mean, counter[...]) == (2, 3)
    assert roundings_in_the_loop(mxfp.accumulate(count), W, BATCHES) == roundings_in_the_loop(
        mxfp.accumulate(jax.grad(product)), W, BATCHES
    )


def test_other_effects_happen_for_each_microbatch():
    calls = []

    def fn(w, x):
        jax.debug.callback(lambda: calls.append(None))
        return x

    def with_scratch(w, x):
        scratch = jax.new_ref(w)
        scratch[...] += x
        return scratch[...]

    jax.block_until_ready(mxfp.accumulate(fn)(W, BATCHES))
    jax.effects_barrier()
    assert len(calls) == 3
    assert_allclose(mxfp.accumulate(with_scratch)(W, BATCHES), W + BATCHES.mean(0), atol=1e-5)


def test_counts_are_averaged_as_floats():
    def counts(w, batch):
        first, _ = batch.values()
        return (first * w).sum(), {"positive": (first > 0).sum(), "any": first[0, 0] > 0}

    step = mxfp.accumulate(jax.grad(counts, has_aux=True))
    _, aux = step(W, {"z": BATCHES, "a": -BATCHES})
    assert [(x.dtype, x.shape) for x in aux.values()] == [(jnp.float32, ())] * 2
    assert_allclose(aux["positive"], (BATCHES > 0).sum() / 3, rtol=1e-6)
    assert_allclose(aux["any"], (BATCHES[:, 0, 0] > 0).mean(), rtol=1e-6)
