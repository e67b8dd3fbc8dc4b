"""A wrapped call gets its caller's own containers, in their own order."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import mxfp
from tests.support import oracle

pytestmark = pytest.mark.usefixtures("as_flax_expects")
X, W, V = np.random.default_rng(0).normal(size=(3, 32, 32)).astype("f")


def assert_rounded(actual, w=W):
    oracle.assert_product(
        actual, oracle.fake_quantize(X, "mxfp8"), oracle.fake_quantize(w, "mxfp8", 0)
    )


class Calling(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W))

    def __call__(self, fn, *args, **kwargs):
        return fn(X @ self.w[...], *args, **kwargs)


class LinenCalling(linen.Module):
    @linen.compact
    def __call__(self, fn, *args, **kwargs):
        return fn(X @ self.param("w", lambda _: W), *args, **kwargs)


@pytest.fixture(params=["function", "nnx", "linen"])
def call(request):
    """`call(fn, ...)` is `fn(product, ...)`, inside a wrapper."""
    if request.param == "nnx":
        return mxfp.quantize_model(Calling())
    if request.param == "linen":
        model = mxfp.quantize_model(LinenCalling())
        return lambda *args, **kwargs: model.apply({"params": {"w": W}}, *args, **kwargs)
    wrapped = mxfp.quantize_fn(lambda w, fn, *args, **kwargs: fn(X @ w, *args, **kwargs))
    return lambda *args, **kwargs: wrapped(W, *args, **kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    y: jax.Array | None = None


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_writes_to_arguments_stay(call, transform):
    def write(y, items, nested, queue, *, plain, registered):
        items[0], nested[0]["new"], plain.y, registered.y = y, (y, "text"), y, y
        del nested[0]["old"]
        queue.append({"y": y})
        return items

    @transform
    def run(old):
        items, nested, queue = [old, old], ({"old": old, 1: None},), collections.deque()
        plain, registered = types.SimpleNamespace(), Registered()
        plain.itself = plain
        assert call(write, items, nested, queue, plain=plain, registered=registered) is items
        assert (list(nested[0]), nested[0]["new"][1], items[1] is old) == ([1, "new"], "text", True)
        return items[0], nested[0]["new"][0], queue.pop()["y"], plain.y, registered.y

    for y in run(jnp.zeros(2)):
        assert_rounded(y)


def test_no_tracer_outlives_the_call():
    store = mxfp.quantize_fn(lambda w, items: items.append({"y": (X @ w,)}))
    with jax.checking_leaks():
        store(W, items := [])
    assert_rounded(items[0]["y"][0])


def test_nnx_objects_in_a_container_stay_the_callers(call):
    def step(y, caches):
        caches[0][...] += y
        caches[:] = [nnx.Cache(y), caches[0]]

    first = nnx.Cache(jnp.zeros((32, 32)))
    call(step, caches := [first])
    assert caches[1] is first
    caches[0][...] += 0  # A new Variable belongs to the caller too.
    for cache in caches:
        assert_rounded(cache[...])


def test_a_call_that_fails_leaves_no_traced_value_behind(call):
    def fail(y, caches):
        caches[0] = {"y": y}
        raise KeyError("late")

    def run():
        with pytest.raises(KeyError, match="late"):
            call(fail, caches)

    caches = list(before := [X, nnx.Cache(X)])
    jax.eval_shape(run)
    assert list(map(id, caches)) == list(map(id, before))


def test_arguments_and_results_keep_their_order(call):
    def scaled(y, factors, **more):
        return {name: y * factor for name, factor in (factors | more).items()}

    result = call(scaled, {"z": 1, "a": 2}, y2=3, b=4)
    assert list(result) == ["z", "a", "y2", "b"]
    assert_rounded(result["z"])


@pytest.mark.filterwarnings("error")
def test_an_iterator_passes_as_it_is(call):
    assert_rounded(call(lambda y, factors: y * next(factors), factors := iter([1, 2])))
    assert list(factors) == [2]


def chain(params, x):
    for w in params["layers"].values():
        x = x @ w
    return x


class Chain(nnx.Module):
    def __init__(self, container):
        self.layers = container({"up": nnx.Param(W[:, :8]), "down": nnx.Param(V[:8])})

    def __call__(self, x, record=False):
        if record:
            self.seen = nnx.Intermediate(x)
        return chain({"layers": {name: w[...] for name, w in self.layers.items()}}, x)


def test_parameters_keep_their_order():
    params = {"layers": {"up": W[:, :8], "down": V[:8]}}
    assert_allclose(mxfp.quantize_fn(chain, None)(params, X), chain(params, X), atol=1e-4)
    paths = ["layers/up", "layers/down"]
    assert [row.path for row in mxfp.report(mxfp.quantize_fn(chain), params, X).rows] == paths
    assert list(mxfp.capture(chain, params, X)) == paths
    assert list(mxfp.quantize_params(chain, params, X)["layers"]) == ["up", "down"]


@pytest.mark.parametrize("container", [nnx.Dict, nnx.data])
def test_a_models_dicts_keep_their_order(container):
    model = Chain(container)
    wrapped = mxfp.quantize_model(model, None)
    for record in (True, False):
        assert_allclose(wrapped(X, record), model(X), atol=1e-4)
    assert oracle.relative_error(mxfp.quantize_params(model, X, format="mxfp8")(X), model(X)) < 0.06
