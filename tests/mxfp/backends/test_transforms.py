"""Each JAX transform, over every back end. Without a Hopper GPU, its kernels are only lowered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import mxfp
from tests.mxfp.backends.conftest import HAS_SCALED_MATMUL, Route
from tests.support import hardware, oracle

M, K, N = 8, 72, 24


@pytest.fixture(
    params=[
        pytest.param("reference", marks=pytest.mark.slow),
        "tiled",
        pytest.param(
            "scaled_matmul", marks=pytest.mark.skipif(not HAS_SCALED_MATMUL, reason="old jax")
        ),
        pytest.param("hopper", marks=hardware.needs_kernels),
    ]
)
def route(request):
    return Route(request.param, hardware.H100 if request.param == "hopper" else None)


def one_device_mesh():
    return jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])


def twice(x):
    return jnp.stack([x, 2 * x])


# Each makes, from a dot, another way to compute it.
TRANSFORMS = {
    "jit": jax.jit,
    "vmap of lhs": lambda dot: lambda x, w: jax.vmap(dot, (0, None))(twice(x), w)[0],
    "vmap of rhs": lambda dot: lambda x, w: jax.vmap(dot, (None, 2))(x, twice(w.T).T)[0],
    "vmap of vmap": lambda dot: (
        lambda x, w: jax.vmap(jax.vmap(dot, (0, None)), (None, 0))(twice(x), twice(w))[0, 0]
    ),
    "scan": lambda dot: lambda x, w: lax.map(lambda w: dot(x, w), twice(w))[0],
    "cond": lambda dot: lambda x, w: lax.cond(x[0, 0] < 99, dot, jnp.dot, x, w),
    "remat": jax.checkpoint,
    "remat of vmap": lambda dot: jax.checkpoint(TRANSFORMS["vmap of lhs"](dot)),
    "shard_map": lambda dot: jax.shard_map(
        dot, mesh=one_device_mesh(), in_specs=P(), out_specs=P()
    ),
}


def step(dot, x, w, cotangent):
    product, vjp = jax.vjp(dot, x, w)
    return product, *vjp(cotangent)


@pytest.fixture
def data(rng):
    return [rng.normal(size=shape).astype(np.float32) for shape in ((M, K), (K, N), (M, N))]


def check(route, fn, data, run=lambda fn, *data: jax.jit(fn)(*data)):
    """`fn(x, w, cotangent)` gives the product, and perhaps both gradients."""
    if route.backend == "hopper" and not hardware.ON_HOPPER:
        assert "mxfp_gemm" in hardware.lowered(fn, "cuda", *data)
        return
    x, w, g = data
    pairs = (x, w), (g, w.T), (x.T, g)
    for result, (lhs, rhs) in zip(jax.tree.leaves(run(fn, *data)), pairs, strict=False):
        route.check(
            result, oracle.fake_quantize(lhs, "mxfp8"), oracle.fake_quantize(rhs, "mxfp8", 0)
        )


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_product_and_its_gradients(route, name, data):
    check(route, functools.partial(step, TRANSFORMS[name](route.dot)), data)


def test_vmap_of_grad(route, data):
    def first(*data):
        results = jax.vmap(functools.partial(step, route.dot))(*map(twice, data))
        return [result[0] for result in results]

    check(route, first, data)


def test_while_loop(route, data):
    def loop(x, w, g):
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, route.dot(x, w)), (0, g))[1]

    check(route, loop, data)


def test_x64(route, data):
    with jax.enable_x64():
        check(route, functools.partial(step, route.dot), data)


def test_finite_data_raises_nothing_while_debugging_nans(route, data):
    def eagerly(fn, *data):
        with jax.disable_jit(), jax.debug_nans():
            return fn(*data)

    check(route, functools.partial(step, route.dot), data, eagerly)


def test_export(route, data):
    def exported(fn, *data):
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("__op$block_scaled_dot")]
        saved = jax.export.export(jax.jit(fn), disabled_checks=unchecked * hardware.ON_GPU)(*data)
        return saved.call(*data)

    check(route, functools.partial(step, route.dot), data, exported)


def test_vmap_over_an_empty_batch(route, data):
    x, w, g = data
    mapped = jax.vmap(functools.partial(step, route.dot), (0, None, 0))
    arguments = x[None][:0], w, g[None][:0]
    if route.backend == "hopper" and not hardware.ON_HOPPER:
        assert f"tensor<0x{M}x{N}xf32>" in hardware.lowered(mapped, "cuda", *arguments)
    else:
        assert [y.shape for y in mapped(*arguments)] == [(0, M, N), (0, M, K), (0, K, N)]


def test_other_derivatives_are_errors(route, data):
    x, w, _ = data
    with pytest.raises(TypeError, match="forward-mode"):
        hardware.lowered(lambda: jax.jvp(route.dot, (x, w), (x, w)), "cuda")
    with pytest.raises(TypeError, match="no second one"):
        jax.eval_shape(jax.grad(lambda x: step(route.dot, x, w, data[2])[2].sum()), x)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_quantizing_finite_data_raises_nothing_while_debugging_nans(format, data):
    with jax.disable_jit(), jax.debug_nans():
        values = mxfp.quantize(data[0], format).dequantize()
    np.testing.assert_array_equal(values, oracle.fake_quantize(data[0], format).astype(np.float32))
