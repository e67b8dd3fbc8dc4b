"""A head and its cross-entropy in a wrapped function, against the same loss on its dot's logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mxfp
from tests.support import hardware
from tests.support.oracle import f64, relative_error

pytestmark = pytest.mark.usefixtures("as_flax_expects")
WORDS = 200
by_optax = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def default_precision(as_flax_expects):
    with jax.default_matmul_precision("default"):
        yield


def wide(z):
    return z.astype(jnp.float32)


def by_log_softmax(z, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(wide(z)), labels[..., None], -1)[..., 0]


def with_z_loss(z, labels):
    total = jax.nn.logsumexp(z := wide(z), -1)
    return total - jnp.take_along_axis(z, labels[..., None], -1)[..., 0] + 0.1 * total**2


KNOWN = {
    "optax": lambda z, labels: by_optax(wide(z), labels),
    "in bf16": by_optax,
    "flat": lambda z, labels: by_optax(wide(z).reshape(-1, WORDS), labels.ravel()),
    "log_softmax": by_log_softmax,
    "z-loss": with_z_loss,
    "masked": lambda z, y: jnp.where(y % 2, by_optax(wide(z), jnp.where(y % 2, y, WORDS)), 0),
    "from the end": lambda z, labels: by_optax(wide(z), labels - WORDS),
}
UNKNOWN = {
    "logits that are read again": lambda z, y: by_optax(z := wide(z), y) + z.mean(),
    "another axis": lambda z, y: by_optax(wide(z), jnp.zeros((2, WORDS), int), axis=1),
    "some words": lambda z, y: by_optax(
        wide(z), y * 0, where=jnp.ones(z.shape, bool).at[..., 5].set(False)
    ),
    "a temperature": lambda z, y: by_optax(wide(z) / 2, y),
}


def build(loss, rng, tied=True):
    table = rng.normal(size=(WORDS, 64)).astype(np.float32) / 4
    x = jnp.asarray(rng.normal(size=(2, 24, 64)), jnp.bfloat16)
    labels = rng.integers(0, WORDS, (2, 24)).astype(np.int32)

    def model(table, x, dot=jnp.dot):
        w = table.astype(x.dtype)
        return wide(loss(dot(x, w.T if tied else w), labels)).mean()

    return model, table if tied else table.T, x


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tied"), [(name, i % 2) for i, name in enumerate(KNOWN)])
def test_the_loss_and_its_gradients_are_those_of_the_logits(name, tied, rng):
    model, *arrays = build(KNOWN[name], rng, tied)
    wrapped = mxfp.quantize_fn(model, device="TPU7x")
    step = jax.jit(jax.value_and_grad(wrapped, (0, 1)))

    def unrounded_gradients(x, w):
        return mxfp.quantized_dot(x, w, recipe=mxfp.Recipe("mxfp8", None, None))

    actual = step(*arrays)
    expected = jax.jit(jax.value_and_grad(model, (0, 1)), static_argnums=2)(
        *arrays, unrounded_gradients
    )
    np.testing.assert_allclose(actual[0], expected[0], 4e-3 if name == "in bf16" else 1e-4)
    for a, e in zip(actual[1], expected[1], strict=True):
        assert a.dtype == e.dtype
        np.testing.assert_allclose(f64(a), f64(e), 0, 0.1 * np.abs(f64(e)).max())
        # The reference has the label's term from rounded operands.
        assert relative_error(a, e) < 0.05


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_only_a_known_loss_is_fused_and_the_report_says_so(name, rng):
    model, *arrays = build((KNOWN | UNKNOWN)[name], rng)
    wrapped = mxfp.quantize_fn(model, device="TPU7x")
    assert ("split_logits" in str(jax.jit(wrapped).trace(*arrays).jaxpr)) == (name in KNOWN)
    assert ("fused loss" in str(mxfp.report(wrapped, *arrays))) == (name in KNOWN)


@pytest.mark.slow
@pytest.mark.skipif(hardware.ON_GPU, reason="it needs 8 devices")
@pytest.mark.parametrize("is_manual", [False, True], ids=["Explicit", "shard_map"])
def test_it_is_found_on_a_mesh(is_manual, rng):
    def losses(table, x, labels):
        return by_optax(wide(x @ table.astype(x.dtype).T), labels)

    def step(fn):
        wrapped = mxfp.quantize_fn(fn, device="TPU7x")
        return jax.jit(jax.value_and_grad(lambda *xs: wrapped(*xs).mean()))

    arrays = *build(by_optax, rng)[1:], rng.integers(0, WORDS, (2, 24)).astype(np.int32)
    expected, specs = step(losses)(*arrays), (jax.P(), jax.P("data"), jax.P("data"))
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        fn = step(jax.shard_map(losses, out_specs=specs[1]) if is_manual else losses)
        arrays = jax.device_put(arrays, specs)
        assert "split_logits" in str(fn.trace(*arrays).jaxpr)
        for a, e in zip(fn(*arrays), expected, strict=True):
            np.testing.assert_allclose(a, e, 0, 0.03 * np.abs(e).max())


def test_monitor_still_sees_the_gradient(rng):
    model, table, x = build(KNOWN["optax"], rng)
    wrapped = mxfp.quantize_fn(lambda p, x: model(p["w"], x), device="TPU7x")
    assert 0 < mxfp.monitor(wrapped, {"w": table}, x)[1]["w"]["gradient"].amax <= 1 / 47
