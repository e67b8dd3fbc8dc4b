"""Caches that a wrapped scan keeps in their stack, against the same layers in a Python loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import mxfp
from mxfp.attention import KVCache, cached_attention
from tests.support import hardware

pytestmark = hardware.needs_kernels
LAYERS, BATCH, DIM = 3, 2, 64
STACK = f"{LAYERS}x{BATCH}x128x{DIM}xui8"  # As the append kernel sees the keys.


def layer(x, w, cache, device=hardware.H100):
    k, v = x @ w, x + cache.lengths[:, None, None, None].astype(x.dtype)
    cache = cache.append(*lax.stop_gradient((k, v)), device=device)
    return cached_attention(k / 64, cache, device=device), cache  # Or it would see only itself.


def looks_back(x, w, cache):
    y, new = layer(x, w, cache)
    return cached_attention(y, cache, device=hardware.H100), new


def scanned(layer, **options):
    def model(weights, x, caches):
        return lax.scan(lambda x, each: layer(x, *each), x, (weights, caches), **options)

    return model


def looped(layer, reverse=False):
    def model(weights, x, caches):
        new = {}
        for i in range(LAYERS)[:: -1 if reverse else 1]:
            x, new[i] = layer(x, weights[i], jax.tree.map(lambda leaf, i=i: leaf[i], caches))
        return x, jax.tree.map(lambda *xs: jnp.stack(xs), *(new[i] for i in range(LAYERS)))

    return model


def draw(rng, window=None):
    """Each layer and row has a length of its own, and one is full."""
    k = rng.normal(size=(LAYERS, BATCH, 5, 1, DIM)).astype(np.float32)
    empty = KVCache.create(BATCH, 5, 1, DIM, dtype=jnp.float32, window=window)
    caches = jax.vmap(empty.append)(k, -k, jnp.array([[1, 2], [3, 5], [4, 1]]))
    return rng.normal(size=(LAYERS, DIM, DIM)).astype(np.float32) / 8, k[0, :, :1], caches


def wrapped(model, recipe="fp8"):
    return jax.jit(mxfp.quantize_fn(model, recipe, backend="reference"))


def assert_same(actual, expected):
    """NaN reaches a row's later layers, where a code may then be any of NaN's."""
    readable = functools.partial(
        jax.tree.map,
        lambda x: (
            (x.lengths, x.overflowed, x.newest, x.stored_keys.tensor().dequantize())
            if isinstance(x, KVCache)
            else x
        ),
        is_leaf=lambda x: isinstance(x, KVCache),
    )
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, readable(actual), readable(expected))


@pytest.mark.parametrize(
    ("layer", "window", "options"),
    [(layer, None, {}), (jax.jit(layer), 3, {"reverse": True}), (looks_back, None, {})],
    ids=["plain", "jitted rings in reverse", "the old cache is read"],
)
def test_each_layer_has_its_own_cache(layer, window, options, rng):
    arguments = draw(rng, window)
    actual = wrapped(scanned(layer, **options))(*arguments)
    assert_same(actual, wrapped(looped(layer, **options))(*arguments))
    assert np.isfinite(actual[0][0]).all()


@pytest.mark.parametrize(("layer", "is_whole"), [(layer, True), (looks_back, False)])
def test_the_kernels_get_whole_stacks_unless_the_old_cache_is_needed(layer, is_whole, rng):
    text = hardware.lowered(wrapped(scanned(layer)), "cuda", *draw(rng))
    append, *_ = re.findall(r"@mosaic_gpu\w*\(.* : \((.*)\) ->", text)
    assert (STACK in append) == is_whole


def test_the_report_sees_attention_on_a_stack(rng):
    report = mxfp.report(wrapped(scanned(layer)), *draw(rng))
    assert [row.flops for row in report.rows] == [2 * LAYERS * BATCH * DIM * DIM]
    assert [row.flops for row in report.attention] == [2 * LAYERS * BATCH * 128 * 2 * DIM]


def test_gradients_and_a_recipe_for_one_layer(rng):
    weights, x, caches = draw(rng)

    def gradients(model):
        def loss(weights, x):
            y, new = wrapped(model, {r"w\[1\]": "mxfp8", "w": "fp8"})({"w": weights}, x)
            return (y[0] ** 2).sum(), new

        return jax.grad(loss, (0, 1), has_aux=True)(weights, x)

    def of(model):
        return lambda params, x: model(params["w"], x, jax.tree.map(lambda c: c[:, :1], caches))

    x = x[:1]
    actual = gradients(of(scanned(layer)))
    assert_same(actual, gradients(of(scanned(jax.checkpoint(layer)))))  # This one is copied.
    assert (np.abs(actual[0][0]).max(axis=(1, 2)) > 1e-5).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_rows_of_a_stack_stay_sharded(kind, rng):
    cpus, model = jax.devices("cpu"), wrapped(scanned(layer))
    weights, x, caches = arguments = jax.device_put(draw(rng), cpus[0])
    mesh = jax.make_mesh((BATCH,), ("data",), (kind,), devices=cpus[:BATCH])
    specs = (jax.NamedSharding(mesh, jax.P(*names)) for names in ((), ["data"], [None, "data"]))
    expected = model(*arguments)
    with jax.set_mesh(mesh):
        actual = model(*jax.device_put((weights, x, caches), tuple(specs)))
    assert actual[1].stored_keys.values.sharding.spec[1] == "data"
    assert_same(*jax.device_get((actual, expected)))


def test_a_kernel_reads_and_writes_one_layer_of_a_stack(rng):
    from mxfp._mosaic.launch import launch
    from mxfp._ops.sharding.layers import Layered

    def kernel(index, written, plain, read, out):
        out[index], written[index] = written[index], read[index] + plain[index]

    @jax.jit
    def run(written, plain, read, number):
        inputs = Layered(written, number), plain, Layered(read, number)
        out, written = launch(kernel, inputs, [jax.ShapeDtypeStruct((4,), "i")], (4,), in_place=1)
        return out, written.stack

    written, read = rng.integers(99, size=(2, 3, 4), dtype=np.int32)
    with hardware.kernels():
        out, stack = run(written, read[0], read, np.int32(2))
    np.testing.assert_array_equal(out, written[2])
    np.testing.assert_array_equal(stack, [*written[:2], read[2] + read[0]])
