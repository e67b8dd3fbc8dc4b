"""MLPs whose GEMMs run epilogues, against the same dots apart."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp._models.passes import mlps
from tests.support import hardware, oracle

pytestmark = [hardware.needs_kernels, pytest.mark.usefixtures("as_flax_expects")]


@pytest.fixture(autouse=True)
def default_precision(as_flax_expects):
    with jax.default_matmul_precision("default"):
        yield


@pytest.fixture(autouse=True)
def one_device():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("x",))):
        yield


def silu(x):
    """XLA's bf16 logistic rounds three times, and a kernel's only once."""
    return x * jax.nn.sigmoid(x.astype("float32")).astype(x.dtype)


@jax.custom_jvp
def straight_tanh(x):
    return jnp.tanh(x)


straight_tanh.defjvp(lambda xs, tangents: (jnp.tanh(*xs), 3 * tangents[0]))

ACTIVATIONS = {
    "swiglu": lambda gate, up, bias: silu(gate()) * up(),
    "gelu with a bias": lambda gate, up, bias: jax.nn.gelu(up() + bias),
    "squared relu": lambda gate, up, bias: jax.nn.relu(up()) ** 2,
    "a custom rule": lambda gate, up, bias: straight_tanh(up()),
    "not zero at zero": lambda gate, up, bias: jnp.exp(
        up() * -0.125 - 4 * jnp.square(gate() + bias)
    ),
}
UNKNOWN = {
    "exact gelu": lambda gate, up, bias: jax.nn.gelu(up(), approximate=False),
    "three gradients": lambda gate, up, bias: silu(gate() * bias) * up(),
    "a product that is read twice": lambda gate, up, bias: (
        silu(x := up()) * x.sum(-1, keepdims=True)
    ),
}


def mlp(activation, p, x):
    p = jax.tree.map(lambda w: w.astype(x.dtype), p)
    return activation(lambda: x @ p["gate"], lambda: x @ p["up"], p["bias"][None, None]) @ p["down"]


def inputs(rng, tokens=(2, 37), width=160, hidden=200):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    params = {k: rng.normal(size=s).astype(np.float32) * s[0] ** -0.5 for k, s in shapes.items()}
    params["bias"] = rng.normal(size=hidden).astype(np.float32)
    return params, jnp.asarray(rng.normal(size=(*tokens, width)), jnp.bfloat16)


def step(fn):
    def run(params, x):
        y, pullback = jax.vjp(fn, params, x)
        return y, pullback(jnp.cos(jnp.arange(y.size) ** 1.5).reshape(y.shape).astype(y.dtype))

    return jax.jit(run, compiler_options={"xla_allow_excess_precision": False})


def epilogues(fn, *arguments):
    return str(step(fn).trace(*arguments).jaxpr).count(", then ")


def assert_as_apart(monkeypatch, fn, *arguments, context=contextlib.nullcontext):
    with context():
        fused = step(fn)(*arguments)
    monkeypatch.setattr(mlps, "mlps_in", lambda scope: [])
    jax.clear_caches()  # A checkpoint is rewritten once.
    assert not epilogues(fn, *arguments)
    for actual, expected in zip(*map(jax.tree.leaves, (fused, step(fn)(*arguments))), strict=True):
        assert actual.dtype == expected.dtype
        error = oracle.f64(actual) - oracle.f64(expected)
        assert np.linalg.norm(error) <= 0.03 * np.linalg.norm(oracle.f64(expected))
        # A last bit of bf16 can change an element's code, and so a term by an eighth.
        bound = 0.08 * np.abs(oracle.f64(expected)).max()
        np.testing.assert_allclose(oracle.f64(actual), oracle.f64(expected), rtol=0, atol=bound)


def wrapped(activation, recipe="mxfp8"):
    return mxfp.quantize_fn(functools.partial(mlp, activation), recipe, device=hardware.H100)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [(name, "mxfp8") for name in ACTIVATIONS] + [("swiglu", r) for r in ("fp8", "fp8_block")],
)
def test_a_fused_mlp_gives_what_its_dots_do_apart(name, recipe, rng, monkeypatch):
    fn, arguments = wrapped(ACTIVATIONS[name], recipe), inputs(rng)
    assert epilogues(fn, *arguments) >= 2
    assert "gradient: the derivative of" in mxfp.report(fn, *arguments).rows[-1].fused[-1]
    assert_as_apart(monkeypatch, fn, *arguments)


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_pattern_that_is_not_known_runs_apart(name, rng):
    fn, arguments = wrapped(UNKNOWN[name]), inputs(rng)
    assert not epilogues(fn, *arguments)
    assert "derivative" not in str(mxfp.report(fn, *arguments))


def test_experts_run_apart(rng):
    def experts(p, x):
        def dot(x, name):
            return jax.lax.ragged_dot(x, p[name].astype(x.dtype)[None], jnp.int32([len(x)]))

        return dot(silu(dot(x, "gate")) * dot(x, "up"), "down")

    assert not epilogues(mxfp.quantize_fn(experts, device=hardware.H100), *inputs(rng, (64,)))


def test_the_kernels_run_it(rng, monkeypatch):
    sizes = [(3, 700), 640, 1000] if hardware.ON_HOPPER else [(1, 32), 64, 96]
    fn = wrapped(ACTIVATIONS["swiglu"])
    assert_as_apart(monkeypatch, fn, *inputs(rng, *sizes), context=hardware.kernels)


@pytest.mark.skipif(hardware.ON_GPU, reason="it needs 8 devices")
def test_each_device_of_a_shard_map_fuses_its_own(rng, monkeypatch):
    layer, specs = functools.partial(mlp, ACTIVATIONS["gelu with a bias"]), (jax.P(), jax.P("x"))
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        fn = mxfp.quantize_fn(jax.shard_map(layer, out_specs=specs[1]), device=hardware.H100)
        arguments = jax.device_put(inputs(rng), specs)
        step = jax.jit(jax.grad(lambda *xs: fn(*xs).astype("float32").var()))
        assert ", then " in str(step.trace(*arguments).jaxpr)
        fused = step(*arguments)
        monkeypatch.setattr(mlps, "mlps_in", lambda scope: [])
        jax.clear_caches()
        for name in ("up", "bias", "down"):
            assert oracle.relative_error(fused[name], step(*arguments)[name]) < 0.03


@pytest.mark.parametrize("form", ["scan", "remat", "vmap", "packed"])
def test_it_is_right_under_transformations(form, rng, monkeypatch):
    layer, (params, x) = functools.partial(mlp, ACTIVATIONS["swiglu"]), inputs(rng)
    packed = mxfp.quantize_params(layer, params, x)
    if form == "scan":
        params = jax.tree.map(lambda w: np.stack([w, w[::-1]]), params)
    model = {
        "scan": lambda p, x: jax.lax.scan(lambda x, p: (x + layer(p, x), None), x, p)[0],
        "remat": jax.checkpoint(layer),
    }.get(form, layer)
    fn = inner = mxfp.quantize_fn(model, device=hardware.H100)
    if form == "vmap":
        fn, x = jax.vmap(inner, (None, 0)), x[:, None]
    if form == "packed":
        fn = functools.partial(lambda _, x: inner(packed, x))
    assert epilogues(fn, params, x)
    assert_as_apart(monkeypatch, fn, params, x)


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_policy_that_saves_dots_runs_no_gemm_again(place, rng):
    saving = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    layer = functools.partial(mlp, ACTIVATIONS["swiglu"])
    wrap = functools.partial(mxfp.quantize_fn, device=hardware.H100)
    fn = wrap(saving(layer)) if place == "inside" else saving(wrap(layer))
    assert str(step(fn).trace(*inputs(rng)).jaxpr).count("call=forward by") == 3


def test_monitor_sees_every_gradient(rng):
    fn = wrapped(ACTIVATIONS["swiglu"])
    _, stats = mxfp.monitor(lambda p, x: fn(p, x).astype("float32").var(), *inputs(rng))
    assert all(stats[name]["gradient"].amax > 0 for name in ("gate", "up", "down"))
