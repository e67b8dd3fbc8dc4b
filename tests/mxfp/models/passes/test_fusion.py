"""Operands that a quantizing kernel computes for itself, against the program that reads them."""

import contextlib

import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import mxfp
from mxfp._jaxpr.equations import variables
from mxfp._jaxpr.graph import Graph
from mxfp._models.passes import fusion
from mxfp._numerics.producers import Produced
from tests.support import hardware, oracle

pytestmark = pytest.mark.usefixtures("as_flax_expects")
WIDTH, HIDDEN = 64, 96
ON_HOPPER = {"device": hardware.H100, "backend": "hopper"}


@pytest.fixture(autouse=True)
def default_precision(as_flax_expects):
    with jax.default_matmul_precision("default"):
        yield


def norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True))).astype(x.dtype) * gain


def cast(p, x):
    return jax.tree.map(lambda w: w.astype(x.dtype), p)


def swiglu(p, x):
    p = cast(p, x)
    x = norm(x, p["gain"])
    return (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


def einsum_geglu(p, x):
    p = cast(p, x)
    gate, up = (jnp.einsum("btd,dhk->bthk", x, p[n].reshape(WIDTH, 3, -1)) for n in ("gate", "up"))
    return jnp.einsum("bthk,hkd->btd", jax.nn.gelu(gate) * up, p["down"].reshape(3, -1, WIDTH))


def fused_gate_and_up(p, x):
    p = cast(p, x)
    gate, up = jnp.split(x @ jnp.concatenate([p["gate"], p["up"]], 1), 2, -1)
    return (jax.nn.silu(gate) * up) @ p["down"]


def weight_first(p, x):
    p = cast(p, x)
    return p["down"].T @ jnp.square(jax.nn.relu(p["up"].T @ x[0].T))


def exact_gelu(p, x):
    p = cast(p, x)
    return jax.nn.gelu(x @ p["up"], approximate=False) @ p["down"]


def returns_its_activation(p, x):
    p = cast(p, x)
    hidden = jnp.tanh(x @ p["up"])
    return hidden @ p["down"] + hidden[..., :WIDTH]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(HIDDEN, dtype=x.dtype)(nn.RMSNorm(dtype=x.dtype)(x)))
        return nn.Dense(WIDTH, dtype=x.dtype)(x)


def plain_function(fn):
    def make(x, rng):
        shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
        params = {n: rng.normal(size=s).astype(np.float32) / 8 for n, s in shapes.items()}
        return fn, params | {"gain": rng.uniform(0.5, 2, WIDTH).astype(np.float32)}

    return make


def linen(x, _):
    return Linen().apply, Linen().init(jax.random.key(0), x)


def with_nnx(x, _):
    options = {"dtype": x.dtype, "rngs": nnx.Rngs(0)}
    layers = nnx.Linear(WIDTH, HIDDEN, **options), nnx.Linear(HIDDEN, WIDTH, **options)
    graph, state = nnx.split(
        nnx.Sequential(nnx.RMSNorm(WIDTH, **options), layers[0], nnx.silu, layers[1])
    )
    return lambda state, x: nnx.merge(graph, state)(x), state


CAST = "weight: cast"
NORM, FLAX_NORM, GELU = "input: cast, mul", "input: cast, sub, mul", "square, mul, add, tanh"
STYLES = {
    "swiglu": (plain_function(swiglu), [(NORM, CAST)] * 2 + [("input: logistic, mul", CAST)]),
    "einsum": (plain_function(einsum_geglu), [(CAST,)] * 2 + [(f"input: {GELU}", CAST)]),
    "fused gate and up": (plain_function(fused_gate_and_up), [(), (CAST,)]),
    "weight first": (plain_function(weight_first), [(CAST,), ("input: max, square", CAST)]),
    "exact GELU": (plain_function(exact_gelu), [(CAST,), (CAST,)]),
    "read twice": (plain_function(returns_its_activation), [(CAST,), (CAST,)]),
    "Linen": (linen, [(FLAX_NORM, CAST), ("input: add, square, mul, tanh", CAST)]),
    "NNX": (with_nnx, [(FLAX_NORM, CAST), ("input: add, logistic, mul", CAST)]),
}


def build(style, rng, dtype=jnp.bfloat16):
    x = jnp.asarray(rng.normal(size=(2, 16, WIDTH)), dtype)
    return *STYLES[style][0](x, rng), x


def result_and_gradients(fn, params, x):
    def run(params, x):
        y, pullback = jax.vjp(fn, params, x)
        return y, pullback(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

    # By default, XLA skips some of the roundings to bf16, which a kernel makes.
    options = {"xla_allow_excess_precision": False}
    return jax.tree.leaves(jax.jit(run, compiler_options=options)(params, x))


def assert_near(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        bound = tolerance * np.abs(oracle.f64(e)).max()
        np.testing.assert_allclose(oracle.f64(a), oracle.f64(e), rtol=0, atol=bound)


@hardware.needs_kernels
@pytest.mark.parametrize("style", STYLES)
def test_the_report_says_what_is_fused(style, rng):
    fn, params, x = build(style, rng)
    report = mxfp.report(mxfp.quantize_fn(fn, **ON_HOPPER), params, x)
    assert [row.fused for row in report.rows] == STYLES[style][1]
    assert f"fused {CAST}" in str(report)
    for options in ({"device": "TPU7x"}, {"recipe": mxfp.Quantizer("mxfp4", stochastic=True)}):
        other = mxfp.quantize_fn(fn, **{"device": hardware.H100} | options)
        assert not any(row.fused for row in mxfp.report(other, params, x).rows)


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("style", "recipe"),
    [(style, "mxfp8") for style in STYLES]
    + [("swiglu", "fp8_block")]
    + hardware.ON_HOPPER * [("swiglu", r) for r in ("fp8", "fp8_tensor", "mxfp8_e5m2")],
)
def test_a_fused_model_gives_what_the_unfused_one_does(style, recipe, rng, monkeypatch):
    fn, params, x = build(style, rng)
    wrapped = mxfp.quantize_fn(fn, recipe, device=hardware.H100)
    assert any(row.fused for row in mxfp.report(wrapped, params, x).rows)
    # The interpreter is slow. Without it, a CPU computes the same producers with XLA.
    with hardware.kernels() if (style, recipe) == ("NNX", "mxfp8") else contextlib.nullcontext():
        fused = result_and_gradients(wrapped, params, x)
        monkeypatch.setattr(fusion, "find_fusion", lambda *_: None)
        unfused = result_and_gradients(wrapped, params, x)
    # In bf16, XLA's logistic rounds three times and a kernel's once, so some codes differ.
    has_logistic = "logistic" in str(STYLES[style][1])
    assert_near(fused, unfused, (0.15 if "e5m2" in recipe else 0.08) if has_logistic else 0.02)


@hardware.needs_kernels
@pytest.mark.skipif(hardware.ON_GPU, reason="it needs 8 devices")
@pytest.mark.parametrize("spec", [P("x", "y"), P("x", None, "y")], ids=["tokens", "width"])
def test_each_device_computes_its_own_shard(spec, rng):
    def layer(p, x):
        return jax.nn.silu(norm(x, p["gain"])) @ p["up"]

    _, params, x = build("swiglu", rng, jnp.float32)
    wrapped = mxfp.quantize_fn(layer, device=hardware.H100)
    large = params | {"up": jax.ShapeDtypeStruct((WIDTH, 4096), "float32")}
    assert mxfp.report(wrapped, large, x).rows[0].fused
    params["up"] = rng.normal(size=(WIDTH, 4096)).astype(np.float32)
    expected = result_and_gradients(wrapped, params, x)
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2)):
        assert_near(result_and_gradients(wrapped, params, jax.device_put(x, spec)), expected, 1e-4)


@jax.jit
def _silu(x):
    """XLA's bf16 logistic rounds three times, and a producer's only once."""
    return x * jax.nn.sigmoid(x.astype("float32")).astype(x.dtype)


_UNARY = [_silu, jax.nn.gelu, jax.nn.relu, jnp.tanh, jnp.negative, jnp.square, jnp.cos]
_UNARY += [lambda x: x**3, lambda x: 1 - x / 3, lambda x: x.astype("float32").astype(x.dtype)]
_BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum]
_STEPS = st.tuples(st.sampled_from(_UNARY + _BINARY), st.integers(0, 99), st.integers(0, 99))


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(_STEPS, min_size=1, max_size=6), st.sampled_from(["float32", "bfloat16"])
)
def test_any_producer_that_is_found_computes_its_operand(steps, dtype):
    rng = np.random.default_rng(0)
    shapes = (4, 8), (4, 8), (4, 1), (1, 8), ()
    arguments = [jnp.asarray(rng.uniform(-1, 1, shape), dtype) for shape in shapes]

    def operand(*values):
        values, last = list(values), values[0]
        for fn, i, j in steps:
            last = values[i % len(values)] if i % 3 == 0 and i % len(values) > 4 else last
            values.append(last := fn(last) if fn in _UNARY else fn(last, values[j % len(values)]))
        return last

    jaxpr = jax.make_jaxpr(lambda *xs: operand(*xs) @ xs[0].T)(*arguments).jaxpr
    for v in variables(jaxpr.eqns[-1].invars):
        if not (found := fusion.find_fusion(Graph.of(jaxpr), v, {len(jaxpr.eqns) - 1})):
            continue
        cut = jaxpr.replace(outvars=[v, *found.inputs])
        with jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
            value, *inputs = jax.core.eval_jaxpr(cut, [], *arguments)
            made = Produced.by(found.producer, *found.offer(value, *inputs).inputs).value
        assert made.dtype == value.dtype
        tolerance = 2**-7 if dtype == "bfloat16" else 1e-6
        np.testing.assert_allclose(oracle.f64(made), oracle.f64(value), tolerance, tolerance / 8)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_block"])
def test_dots_that_read_one_input_quantize_it_once(recipe, rng):
    def both(p, x, dot=jnp.dot):
        return dot(x, p["gate"]) * dot(x, p["up"])

    def direct(p, x):
        return both(p, x, lambda x, w: mxfp.quantized_dot(x, w, recipe=recipe))

    _, params, x = build("swiglu", rng, jnp.float32)
    wrapped = mxfp.quantize_fn(both, recipe)
    assert_near(*(result_and_gradients(fn, params, x) for fn in (wrapped, direct)), 1e-6)

    def saved_copies_of_the_input(fn):
        saved = jax.eval_shape(lambda p, x: jax.vjp(fn, p, x)[1], params, x)
        return sum(y.size == x.size and y.dtype.itemsize == 1 for y in jax.tree.leaves(saved))

    assert (saved_copies_of_the_input(wrapped), saved_copies_of_the_input(direct)) == (1, 2)
