import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import mxfp
from tests.support import oracle

quantize_model = functools.partial(mxfp.quantize_model, backend="reference")
X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
pytestmark = pytest.mark.usefixtures("as_flax_expects")


def assert_layer(actual, kernel, format):
    operands = oracle.fake_quantize(X, format), oracle.fake_quantize(kernel, format, 0)
    oracle.assert_product(actual, *operands)


class Pair(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(64, 64, rngs=nnx.Rngs(i)) for i in range(2)])

    def __call__(self, x):
        return [layer(x) for layer in self.layers]

    def project(self, x):
        return nnx.remat(lambda self, x: x @ self.layers[0].kernel[...])(self, x)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs=None, record=False):
        x = self.linear(x)
        if record:
            self.hidden = nnx.Intermediate(x)
        return self.dropout(self.norm(x), rngs=rngs)


def test_nnx_quantizes_every_way_in_and_spares_the_original():
    model = Pair()
    quantized = quantize_model(model, {"layers/0/kernel": "mxfp4"})
    kernels = [layer.kernel[...] for layer in model.layers]
    assert isinstance(quantized, Pair)
    assert jax.tree.structure(nnx.state(quantized)) == jax.tree.structure(nnx.state(model))
    call = nnx.jit(lambda model: model(X))
    for result in (quantized(X), call(quantized), jax.jit(lambda: quantized(X))()):
        assert_layer(result[0], kernels[0], "mxfp4")
        assert_layer(result[1], kernels[1], None)
    assert_layer(quantized.project(X), kernels[0], "mxfp4")
    assert_layer(quantized.layers[0](X), kernels[0], "mxfp4")
    assert_layer(quantized.layers[1](X), kernels[1], None)
    assert_layer(call(model)[0], kernels[0], None)
    assert_layer(quantize_model(quantized, "mxfp8")(X)[0], kernels[0], "mxfp8")
    assert [row.path for row in mxfp.report(quantized.project, X).rows] == ["layers/0/kernel"]
    with pytest.raises(ValueError, match="layers/0/bias, layers/0/kernel"):
        quantize_model(model, {"kernel": "mxfp8"})


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_nnx_state_updates_as_in_the_plain_model(transform):
    plain = Stateful()
    quantized, call = quantize_model(plain), transform(lambda model, **options: model(X, **options))
    mxfp.report(quantized, X)
    ours, theirs = nnx.Rngs(dropout=1), nnx.Rngs(dropout=1)
    for rngs in ((None, None), (None, None), (ours, theirs)):
        np.testing.assert_array_equal(
            call(quantized, rngs=rngs[0]) == 0, call(plain, rngs=rngs[1]) == 0
        )
    assert ours.dropout.count[...] == 1
    assert 0 < oracle.relative_error(quantized.norm.mean[...], plain.norm.mean[...]) < 0.1


def test_nnx_new_variables_and_modes():
    model = quantize_model(Stateful())
    model(X, record=True)
    assert_layer(model.hidden[...], model.linear.kernel[...], "mxfp8")
    model.eval()
    assert model(X).all()


@pytest.mark.slow
def test_nnx_attention_fills_its_cache():
    plain = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0))
    quantized = quantize_model(plain)
    for model in (plain, quantized):
        model.init_cache((1, 4, 64))
        model(X[None, :1])
    assert quantized.cache_index[...] == 1
    assert 0 < oracle.relative_error(quantized.cached_key[...], plain.cached_key[...]) < 0.1


def test_nnx_scanned_layers():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0), 1)
            )

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model = Stack()
    assert_layer(quantize_model(model)(X), model.layers.kernel[0], "mxfp8")


def test_nnx_trains_with_optax_and_restores_into_the_plain_model(tmp_path):
    plain = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    model = quantize_model(plain)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(X) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    assert (plain(X) ** 2).mean() > losses[0] * 0.9
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(plain, checkpointer.restore(tmp_path / "model", nnx.state(plain)))
    np.testing.assert_array_equal(plain.kernel[...], model.kernel[...])


class Encoder(linen.Module):
    def setup(self):
        self.dense, self.norm = linen.Dense(64), linen.BatchNorm()

    def __call__(self, x, train):
        return self.norm(self.dense(x), use_running_average=not train)

    def project(self, x):
        return self.dense(x)


def test_linen_has_the_same_variables_and_calls():
    plain = Encoder()
    quantized = quantize_model(plain, {"dense/kernel": "mxfp4"})
    variables = quantized.init(jax.random.key(0), X, train=False)
    assert jax.tree.all(
        jax.tree.map(np.array_equal, variables, plain.init(jax.random.key(0), X, train=False))
    )
    kernel = variables["params"]["dense"]["kernel"]
    for method in ("project", Encoder.project, quantized.project):
        assert_layer(quantized.apply(variables, X, method=method), kernel, "mxfp4")
    assert_layer(plain.apply(variables, X, method="project"), kernel, None)
    assert_layer(
        mxfp.quantize_fn(plain.apply, {"dense/kernel": "mxfp4"})(variables, X, method="project"),
        kernel,
        "mxfp4",
    )
    _, updates = quantized.apply(variables, X, train=True, mutable=["batch_stats"])
    assert updates["batch_stats"]["norm"]["mean"].all()
    assert [row.recipe for row in mxfp.report(quantized, variables, X, train=False).rows] == [
        "mxfp4"
    ]


def test_linen_never_runs_unquantized_in_silence():
    quantized = quantize_model(linen.Dense(4))
    with pytest.raises(TypeError, match="only through apply"):
        quantized.bind(quantized.init(jax.random.key(0), X))(X)
    with pytest.raises(TypeError, match="only through apply"):
        linen.Sequential([quantized]).init(jax.random.key(0), X)


def test_each_wrapper_points_to_the_other():
    with pytest.raises(TypeError, match=r"use mxfp\.quantize_fn"):
        mxfp.quantize_model(jnp.dot)
    with pytest.raises(TypeError, match=r"Use mxfp\.quantize_model"):
        mxfp.quantize_fn(Pair())


@pytest.mark.parametrize("build", [Pair, lambda: linen.Dense(4)], ids=["nnx", "linen"])
def test_wrapping_in_a_loop_keeps_nothing_alive(build):
    model, keys, classes = build(), [], weakref.WeakSet()
    for seed in range(5):
        keys.append(weakref.ref(key := jax.random.key(seed)))
        classes.add(type(quantize_model(model, "nvfp4", key=key)))
        classes.add(type(quantize_model(model, lambda path, shape: "fp8")))
    del key
    gc.collect()
    assert len(classes) <= 2
    assert not any(key() is not None for key in keys)


def test_each_model_rounds_by_its_own_key():
    recipe = mxfp.Recipe((None, mxfp.Quantizer("mxfp4", stochastic=True)))
    first = quantize_model(plain := Pair(), recipe, key=jax.random.key(0))
    second = quantize_model(first, recipe, key=jax.random.key(1))
    assert jax.tree.structure(nnx.state(first)) == jax.tree.structure(nnx.state(plain))
    call = nnx.jit(lambda model: model(X)[0])
    for seed, model in enumerate([first, second]):
        dot = functools.partial(mxfp.quantized_dot, recipe=recipe, backend="reference")
        expected = dot(X, plain.layers[0].kernel[...], key=jax.random.key(seed))
        for actual in (call(model), model.layers[0](X), pickle.loads(pickle.dumps(model))(X)[0]):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert nnx.graphdef(quantize_model(first)) == nnx.graphdef(quantize_model(plain))


def test_a_matmul_in_a_property_is_quantized():
    class Prompt(nnx.Module):
        def __init__(self):
            self.x, self.w = nnx.Cache(jnp.asarray(X)), nnx.Param(jnp.asarray(X.T))

        @property
        def product(self):
            return self.x[...] @ self.w[...]

        @product.setter
        def product(self, x):
            self.x[...] = x

        @functools.cached_property
        def cached(self):
            return jnp.dot(self.x[...], self.w[...])

        @property
        def placement(self):
            return self.w[...].sharding

    model = quantize_model(Prompt())
    for product in (model.product, nnx.jit(lambda model: model.product)(model), model.cached):
        assert_layer(product, X.T, "mxfp8")
    assert model.cached is model.cached
    assert model.placement == model.w[...].sharding
    model.product = 0 * X
    assert not model.product.any()


def test_a_container_gives_the_models_own_parts():
    model = quantize_model(nnx.Dict(pair=Pair()))
    assert [pair is model["pair"] for pair in model.values()] == [True]
