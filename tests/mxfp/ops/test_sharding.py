"""On 8 CPU devices: the results of one device, and no gather that the plain dot lacks."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import programs
from tests.support import hardware, oracle

# The specs of x, the up and the down projection, and the hidden layer.
LAYOUTS = {
    "data": (P(("data", "model")), P(), P(), P(("data", "model"))),
    "fsdp and tensor": (
        P("data"),
        P("data", "model"),
        P("model", "data"),
        P("data", None, "model"),
    ),
}
CPU = jax.devices("cpu")


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (kind, kind), devices=CPU)


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(CPU[0]):
        yield


@functools.cache
def inputs():
    # Few bits keep sums exact, so that no rounding depends on their order.
    rng = np.random.default_rng(0)
    shapes = (8, 128, 128), (128, 256), (256, 128)
    x, up, down = (rng.integers(-40, 40, shape).astype(np.float32) for shape in shapes)
    return {"up": up, "down": down}, x, rng.integers(-40, 40, (8, 128, 256)).astype(np.float32)


def layers(params, x, hidden, specs=(None, None)):
    """Both halves of an MLP, each with an input of its own."""
    return (
        jnp.einsum("btd,df->btf", x, params["up"], out_sharding=specs[0]),
        jnp.einsum("btf,fd->btd", hidden, params["down"], out_sharding=specs[1]),
    )


def step(fn, params, x, hidden):
    results, pullback = jax.vjp(fn, params, x, hidden)
    return results, pullback((hidden, x))


@functools.cache
def on_one_device(recipe):
    with jax.default_device(jax.devices("cpu")[0]):  # As the mesh: noise follows the data's bits.
        return jax.jit(functools.partial(step, mxfp.quantize_fn(layers, recipe)))(*inputs())


def assert_all_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, atol=2e-6 * np.abs(e).max(), rtol=0)


def gathered(compiled):
    """The sizes of what a program gathers or exchanges, but for scales and other trifles."""
    moves = re.findall(
        r"= \(?\w+\[([\d,]+)\][^=]* (?:all-gather|all-to-all|collective-permute)",
        compiled.as_text(),
    )
    sizes = (math.prod(map(int, shape.split(","))) for shape in moves)
    return collections.Counter(size for size in sizes if size > 1024)


def sharded(layout, kind, recipe, **options):
    x_spec, up, down, hidden = LAYOUTS[layout]
    plain = functools.partial(
        layers, specs=(hidden, x_spec) if kind == AxisType.Explicit else (None, None)
    )
    shardings = jax.tree.map(
        functools.partial(jax.NamedSharding, make_mesh(kind)),
        ({"up": up, "down": down}, x_spec, hidden),
    )
    arguments = jax.device_put(inputs(), shardings)
    out_shardings = shardings[:0:-1], shardings
    return arguments, [
        jax.jit(functools.partial(step, fn), out_shardings=out_shardings)
        for fn in (mxfp.quantize_fn(plain, recipe, **options), plain)
    ]


@pytest.mark.parametrize(
    ("layout", "kind", "recipe", "device"),
    [
        ("data", AxisType.Auto, "mxfp8", None),
        ("data", AxisType.Explicit, "nvfp4", None),
        ("fsdp and tensor", AxisType.Auto, "fp8", None),
        ("fsdp and tensor", AxisType.Auto, "mxfp4", None),
        ("fsdp and tensor", AxisType.Explicit, "mxfp8", None),
        # A trace for a Hopper is lowered for the CPU here.
        *(
            pytest.param(
                "fsdp and tensor",
                AxisType.Explicit,
                recipe,
                hardware.H100,
                marks=hardware.needs_kernels,
            )
            for recipe in ("mxfp8", "fp8", "fp8_tensor", "fp8_block")
        ),
    ],
)
@pytest.mark.slow
def test_meshes(layout, kind, recipe, device):
    with jax.set_mesh(make_mesh(kind)):
        arguments, steps = sharded(layout, kind, recipe, device=device)
        quantized, plain = (fn.lower(*arguments).compile() for fn in steps)
        results = quantized(*arguments)
    assert_all_close(results, on_one_device(recipe))
    # A weight is gathered once for each way that it is quantized, in a byte for each value.
    assert set(gathered(quantized)) <= set(gathered(plain))
    ours, theirs = (programs.bytes_moved(step, ["all-gather"]) for step in (quantized, plain))
    assert ours <= 0.55 * theirs


@hardware.needs_kernels
def test_kernels_run_on_the_shards_of_an_explicit_mesh():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arguments, (quantized, _) = sharded(
            "fsdp and tensor", AxisType.Explicit, "fp8", device=hardware.H100
        )
        text = quantized.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        plan = mxfp.explain(arguments[1], arguments[0]["up"], device=hardware.H100)
    assert "mxfp_gemm" in text
    assert plan.backend == "hopper"


def test_inside_shard_map():
    def fsdp(params, x, hidden):
        return layers(
            jax.tree.map(lambda w: lax.all_gather(w, "data", tiled=True), params), x, hidden
        )

    rows = P(("data", "model"))
    options = {
        "mesh": make_mesh(AxisType.Auto),
        "in_specs": (P("data"), rows, rows),
        "out_specs": rows,
    }
    wrapped_outside = mxfp.quantize_fn(jax.shard_map(fsdp, **options))
    wrapped_inside = jax.shard_map(mxfp.quantize_fn(fsdp), **options)
    for fn in (wrapped_outside, wrapped_inside):
        assert_all_close(jax.jit(functools.partial(step, fn))(*inputs()), on_one_device("mxfp8"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_edge_inside_a_block(kind, rng):
    x = rng.normal(size=(8, 128)).astype(np.float32)
    w = rng.normal(size=(128, 384)).astype(np.float32)
    expected = oracle.fake_quantize(x, "fp8_block"), oracle.fake_quantize(w, "fp8_block2d", 0)
    with jax.set_mesh(make_mesh(kind)):
        w = jax.device_put(w, P(None, "model"))
        q = mxfp.quantize(w, "fp8_block2d", axis=0)
        np.testing.assert_array_equal(q.dequantize(), expected[1])
        for rhs in (w, q):
            product = mxfp.quantized_dot(x, rhs, recipe="fp8_block", device=hardware.H100)
            oracle.assert_product(product, *expected)
        if jax.__version_info__ >= (0, 11):
            assert mxfp.explain(x, w, recipe="fp8_block", device=hardware.H100).backend == "hopper"


@pytest.mark.parametrize("device", [None, hardware.H100])
def test_stored_operands_and_out_sharding(device, rng):
    x = rng.normal(size=(8, 128)).astype(np.float32)
    w = rng.normal(size=(128, 64)).astype(np.float32)
    expected = oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp4", 0)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x = jax.device_put(x, P("data", "model"))
        q = mxfp.quantize(jax.device_put(w, P("model")), "mxfp4", 0)
        product = mxfp.quantized_einsum(
            "mk,kn->nm", x, q, out_sharding=P("model", "data"), device=device
        )
        assert (q.scales.sharding.spec[0], product.sharding.spec) == ("model", P("model", "data"))
    oracle.assert_product(np.asarray(product).T, *expected)


@pytest.mark.parametrize(
    ("kind", "specs", "recipe"),
    [
        (AxisType.Explicit, (P("data"), P(None, "data", "model")), "mxfp8"),
        pytest.param(AxisType.Auto, (P("data"), P("model")), "mxfp8", marks=pytest.mark.slow),
        pytest.param(
            AxisType.Auto, (P(None, "model"), P("data", "model")), "mxfp8", marks=pytest.mark.slow
        ),
        pytest.param(
            AxisType.Explicit,
            (P("data"), P("data", None, "model")),
            (None, "fp8_tensor"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_ragged_dot_splits_its_rows_its_experts_and_its_widths(kind, specs, recipe, rng):
    """Groups cross the shards' edges, and the last rows, which hold NaN, have none."""
    x, w, g = (
        rng.normal(size=shape).astype("f") for shape in ((64, 128), (4, 128, 256), (64, 256))
    )
    w *= 10 ** np.arange(4)[:, None, None]
    x[57:], sizes = np.nan, np.array([20, 0, 3, 34])

    def step(device, x, w):
        options = {"recipe": mxfp.Recipe(recipe, grad_weight=None), "device": device}
        y, pullback = jax.vjp(lambda x, w: mxfp.quantized_ragged_dot(x, w, sizes, **options), x, w)
        return y, *pullback(
            jax.reshard(g, jax.typeof(y).sharding)
            if jax.typeof(y).sharding.mesh.explicit_axes
            else g
        )

    wanted = jax.jit(step, static_argnums=0)("cpu", x, w)
    with jax.set_mesh(make_mesh(kind)):
        found = jax.jit(step, static_argnums=0)(None, *jax.device_put((x, w), specs))
        if kind == AxisType.Explicit and recipe == "mxfp8":
            assert found[0].sharding.spec == P("data", "model")
    for actual, expected in zip(found, wanted, strict=True):
        largest = np.abs(expected := np.asarray(expected)).max(-1, keepdims=True)
        np.testing.assert_array_less(
            np.abs(np.asarray(actual) - expected),
            1e-5 * np.broadcast_to(largest, expected.shape) + 1e-30,
        )
