"""Gradients through a scan that saves its residuals in place, against JAX's own scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import mxfp
from mxfp._dot.stacking import stacking_scan_p
from mxfp._jaxpr.equations import jaxprs_in
from mxfp._models.passes import residuals
from tests.support import hardware

LAYERS, TOKENS, WIDTH, HIDDEN = 4, 512, 128, 256


def layer(x, weights):
    hidden = (x @ weights["gate"]) * (x @ weights["up"])  # However it is fused, it rounds alike.
    y = jnp.dot(hidden, weights["down"], out_sharding=explicit_sharding(x))
    # A derivative of any of these would be NaN, or an error.
    unused = jnp.sqrt(0 * y.max()), lax.stop_gradient(y.max()), y.argmax(-1)
    return x + y, unused


def explicit_sharding(x):
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def stack(weights, x, layer=layer, **options):
    y, (_, frozen, _) = lax.scan(layer, x, weights, **options)
    return jnp.square(y.astype(jnp.float32)).mean() + lax.nextafter(frozen, 2 * frozen).sum() * 0


def nested(weights, x):
    groups = jax.tree.map(lambda w: w.reshape(2, -1, *w.shape[1:]), weights)
    return stack(groups, x, lambda x, weights: lax.scan(layer, x, weights))


def wrapped(model=stack):
    return mxfp.quantize_fn(model, "mxfp8", device=hardware.H100)


def gradient(loss):
    return jax.value_and_grad(loss, (0, 1))


@pytest.fixture
def arguments(rng):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {name: rng.normal(size=(LAYERS, *shape)) / 24 for name, shape in shapes.items()}
    return jax.tree.map(jnp.float32, (weights, rng.normal(size=(TOKENS, WIDTH))))


def equations_in(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in(eqn.params):
            yield from equations_in(inner)


def check(make, arguments, monkeypatch, is_in_place=True):
    """The results are those with a plain scan, and no array is larger than with one."""

    def run():
        traced = jax.jit(make()).trace(*arguments)
        eqns = list(equations_in(traced.jaxpr))
        largest = max(v.aval.size for eqn in eqns for v in eqn.outvars)
        is_used = any(eqn.primitive is stacking_scan_p for eqn in eqns)
        return traced.lower().compile()(*arguments), largest, is_used

    results, largest, is_used = run()
    monkeypatch.setattr(residuals, "_saving_in_place", lambda scan, loop: scan(loop))
    jax.clear_caches()
    expected, limit, was_used = run()
    assert (is_used, was_used) == (is_in_place, False)
    assert largest <= limit
    for ours, theirs in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5 * np.abs(theirs).max(), equal_nan=False)


def mapped_over_tokens():
    return lambda w, x: jax.vmap(gradient(wrapped()), (None, 0))(w, jnp.stack([x, -x]))


def accumulated():
    return lambda w, x: mxfp.accumulate(jax.grad(wrapped()))(w, jnp.stack([x, -x]))


def saving(policy):
    return lambda: gradient(jax.checkpoint(wrapped(), policy=policy))


def variant(**options):
    return lambda: gradient(wrapped(functools.partial(stack, **options)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "is_in_place"),
    [
        pytest.param(variant(reverse=True), True, id="reversed"),
        pytest.param(variant(unroll=2), True, id="unrolled"),
        pytest.param(variant(layer=jax.checkpoint(layer)), True, id="remat inside"),
        pytest.param(lambda: jax.grad(jax.jit(wrapped()), 1), True, id="frozen weights"),
        pytest.param(lambda: gradient(wrapped(nested)), True, id="nested"),
        pytest.param(
            saving(jax.checkpoint_policies.everything_saveable), False, id="remat outside"
        ),
        pytest.param(mapped_over_tokens, False, id="vmap"),
        pytest.param(accumulated, False, id="accumulate"),
    ],
)
def test_gradients_are_unchanged(make, is_in_place, arguments, monkeypatch):
    check(make, arguments, monkeypatch, is_in_place)


@pytest.mark.slow
@pytest.mark.skipif(hardware.ON_GPU, reason="it needs several devices")
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_on_a_mesh(kind, arguments, monkeypatch):
    def mean(weights, x):
        return lax.pmean(wrapped()(weights, x), "data")

    def make():
        if kind != "manual":
            return gradient(wrapped())
        return gradient(jax.shard_map(mean, in_specs=(P(), P("data")), out_specs=P()))

    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), types)):
        check(make, jax.device_put(arguments, (P(), P("data"))), monkeypatch)


@hardware.needs_kernels
def test_a_saved_product_goes_only_to_its_uninitialized_stack(arguments):
    loss = mxfp.quantize_fn(stack, "mxfp8", backend="hopper", device=hardware.H100)
    text = hardware.lowered(jax.grad(loss), "cuda", *arguments)
    product = f"{TOKENS}x{HIDDEN}xf32>"
    assert f"@AllocateBuffer() : () -> tensor<{LAYERS}x{product}" in text
    assert not [x for x in text.splitlines() if "optimization_barrier" in x and product in x]
