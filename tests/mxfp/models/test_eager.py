"""Outside `jit`, a wrapped function's Python runs once, and gives what `jit` gives."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from tests.mxfp.models.analysis import test_routers as routers
from tests.mxfp.models.analysis.test_reach import W, X
from tests.mxfp.models.test_functions import assert_quantized, quantize_fn
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]


def test_an_iterator_loses_no_batch_and_every_effect_happens_once():
    steps, callbacks, counter = [], [], jax.new_ref(0)

    def totals(w, batches):
        steps.append("start")
        own, found = jax.new_ref(0), []
        for x in batches:
            counter[...] += 1
            own[...] += 2
            jax.debug.callback(callbacks.append, x[0, 0])
            found.append(float((x @ w).sum()))
        return found, own[...]

    found, own = quantize_fn(totals)(W, iter([X, 2 * X, -X]))
    jax.effects_barrier()
    total = (oracle.fake_quantize(X, "mxfp8") @ oracle.fake_quantize(W, "mxfp8", 0)).sum()
    assert_allclose(found, total * np.array([1, 2, -1]), rtol=1e-4)
    assert (steps, len(callbacks), counter[...], own) == (["start"], 3, 3, 6)


READS = {
    "bool": lambda y: bool(y[0] > 0),
    "int": lambda y: int(y[0]),
    "index": lambda y: "abcdefgh"[y.argmax()],
    "item": lambda y: y[0].item(),
    "tolist": lambda y: y.tolist(),
    "format": lambda y: f"{y[0]:.2f} {y}",
    "numpy": lambda y: np.sort(y).tolist(),
    "device_get": lambda y: jax.device_get(y).tolist(),
    "waiting": lambda y: y.block_until_ready().tolist(),
    "mask": lambda y: y[y > 0].tolist(),
    "unique": lambda y: jnp.unique(y).tolist(),
    "bincount": lambda y: jnp.bincount(y.argsort()).tolist(),
    "placing": lambda y: jnp.array(jax.device_put(y, jax.devices()[-1])).tolist(),
    "size": lambda y: jnp.arange(y.argmax()).tolist(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_way_to_read_a_value(read):
    def call(fn):  # Some of these choose, and would make a router of a weight that has no name.
        return quantize_fn(lambda params: fn((X @ params["up"])[0, :8]), {"up": "mxfp8"})({"up": W})

    assert call(read) == read(call(lambda y: y))


def test_a_closed_over_teacher_stays_plain_though_it_is_the_same_array():
    def both(w, x):
        assert float(x.sum()) < 1e9
        return x @ w, x @ W

    student, teacher = quantize_fn(both)(W, X)
    assert_quantized(student, X, W)
    assert_array_equal(teacher, X @ W)


def test_a_value_that_python_keeps_is_usable_afterwards():
    kept = []
    quantize_fn(lambda w: kept.append(X @ w))(W)
    assert_quantized(kept[0] + 0, X, W)


def test_what_came_before_an_error_has_happened():
    counter = jax.new_ref(0)

    def failing(w):
        counter[...] += 1
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        quantize_fn(failing)(W)
    assert counter[...] == 1


def test_an_inner_wrapper_may_read_values_too():
    def inner(w):
        y = X @ w
        return y if y.sum() < 1e9 else None

    assert_quantized(quantize_fn(lambda w: quantize_fn(inner, "mxfp4")(w))(W), X, W)


@pytest.mark.parametrize("choice", ["softmax", pytest.param("argmax", marks=pytest.mark.slow)])
def test_a_router_is_found_after_values_have_been_read(choice):
    def model(params, ids, read):
        x = params["table"][ids]
        read(x)
        x = routers.hidden(params, x, routers.CHOICES[choice])
        read(x)
        scores = x @ params["head"]
        return scores, routers.top(scores)

    qfn, arguments = quantize_fn(model, "mxfp4"), (routers.PARAMS, routers.IDS)
    expected, _ = jax.jit(qfn, static_argnums=2)(*arguments, id)
    assert_allclose(qfn(*arguments, np.asarray)[0], expected, atol=1e-5)


def in_a_jit(bias):
    return jax.jit(lambda w: X @ w + bias)


def in_a_loop(bias):
    return lambda w: lax.map(in_a_jit(bias), w[None])[0]


@pytest.mark.parametrize("model", [in_a_jit, in_a_loop])
def test_a_call_keeps_no_closed_over_array_alive(model):
    bias = jnp.zeros((32, 32))
    assert_quantized(mxfp.quantize_fn(model(bias))(W), X, W)
    alive = weakref.ref(bias)
    del bias
    for _ in range(4):  # Each of JAX's caches lets go of the next.
        gc.collect()
    assert alive() is None
