"""Indexing, reshaping and joining, against NumPy on the oracle's values."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import mxfp
from tests.support import oracle

# Small blocks give small tensors several, and a partial one.
FORMATS = [
    ("e2m1", 4, "e8m0"),
    ("e2m3", 8, "e8m0"),
    ("e2m1", 4, "e4m3"),
    ("e2m1", 3, "f32"),
    ("int8", 4, "e8m0"),
    ("e4m3", "row", "f32"),
    ("e3m2", "row", "e4m3"),
    ("e4m3", "tensor", "f32"),
    ("e4m3", (4, 4), "f32"),
    ("e2m1", (4, 4), "e4m3"),
    ("int4", 4, "f32"),
    ("int4", "row", "f32"),
]
formats = pytest.mark.parametrize("format", FORMATS, ids=str)


def stack(rng, shape, format, axis):
    """Matrices with scales of their own, and the values that they stand for."""
    x = (rng.normal(size=shape) * 4.0 ** rng.integers(-3, 3, (*shape[:-1], 1))).astype("f")
    q = jax.jit(jax.vmap(lambda m: mxfp.quantize(m, mxfp.Format(*format), axis)))(x)
    return q, np.stack([oracle.fake_quantize(m, format, axis) for m in x])


def check(fn, operands, cases):
    """Holds `fn(operands, case)` to each expected array, in one compilation."""
    results = jax.jit(lambda x: [(q := fn(x, case), q.dequantize()) for case, _ in cases])(operands)
    for (q, actual), (case, expected) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(actual, expected.astype("f"), err_msg=str(case), strict=True)
        assert q.shape == expected.shape
        assert q.values.dtype == jax.tree.leaves(operands)[0].dtype


def draw_index(rng, shape, axis, block):
    def along_blocks(n):
        start = block * rng.integers(n // block + 1)
        within = slice(min(start + block, n) - 1, start, -2) if start < n else slice(None)
        options = [slice(None), slice(start, None), slice(start, rng.integers(n)), within]
        return options[rng.integers(4)]

    def free(n):
        ends = rng.integers(-n, n, 2)
        options = [slice(None), slice(4, None), slice(*ends, rng.choice([1, 2, -1])), int(ends[0])]
        options += [rng.integers(-n, n, size) for size in (3, (2, 1))]
        return options[rng.integers(6)]

    items = [along_blocks(n) if i - len(shape) == axis else free(n) for i, n in enumerate(shape)]
    for extra in (None, ...):
        if rng.random() < 0.3:
            items.insert(rng.integers(len(items) + 1), extra)
    return tuple(items)


@pytest.mark.slow
@formats
def test_indexing_is_numpys(format):
    rng = np.random.default_rng(FORMATS.index(format))
    axis = -1 - FORMATS.index(format) % 2
    q, values = stack(rng, (3, 10, 19), format, axis)
    block = q.shape[axis] if isinstance(format[1], str) else int(np.max(format[1]))
    indices = [draw_index(rng, q.shape, axis, block) for _ in range(10)]
    indices += [-1, (..., slice(0, 7)), [2, 0], np.array([True, False, True])]
    check(lambda q, index: q[index], q, [(index, values[index]) for index in indices])


@pytest.mark.slow
@formats
def test_reshaping_is_numpys(format, rng):
    q, values = stack(rng, (2, 8, 24), format, -1)
    shapes = [(16, 24), (2, 2, 4, -1), (1, 2, 8, 1, 24), (2, 192), (-1,), (8, 48)]
    shapes += [(2, 8, 2, 12)] if format[1] != 8 else [(6, 8, 8)]
    check(mxfp.QTensor.reshape, q, [(shape, values.reshape(shape)) for shape in shapes])
    cases = [(shape, values.mT.reshape(shape)) for shape in [(48, 8), (2, 24, 2, 4)]]
    check(lambda q, shape: q.mT.reshape(*shape), q, cases)
    q, values = stack(rng, (2, 6, 7), format, -1)
    check(mxfp.QTensor.reshape, q, [(s, values.reshape(s)) for s in [(3, 4, 7), (2, 1, 6, 7)]])


@pytest.mark.slow
@formats
def test_concatenating_is_numpys(format, rng):
    shapes = (2, 8, 24), (2, 8, 24), (2, 5, 24), (2, 8, 7)
    qs, values = zip(*(stack(rng, shape, format, -1) for shape in shapes), strict=True)
    cases = [([0, 1], 0), ([0, 2], 1), ([2, 0, 1], -2), ([0, 1, 3], -1), ([3, 3], 0)]
    check(
        lambda qs, case: mxfp.concatenate([qs[i] for i in case[0]], case[1]),
        qs,
        [((ids, axis), np.concatenate([values[i] for i in ids], axis)) for ids, axis in cases],
    )


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8", "fp8_tensor", "fp8_block2d"])
def test_results_keep_their_format_and_feed_scan_and_the_dot(format, rng):
    w, x = rng.normal(size=(256, 256)).astype("f"), rng.normal(size=(3, 512)).astype("f")
    q, values = mxfp.quantize(w, format), oracle.fake_quantize(w, format)

    @jax.jit
    def use(q, ids):
        assert q[128:, :128].format == q.reshape(2, 128, 256).format == q.format
        layers = jax.lax.map(lambda layer: layer.dequantize(), q.reshape(2, 128, 256))
        joined = mxfp.concatenate([q[ids], q[ids + 1]], 1)
        return layers, q[ids[0]].dequantize(), x @ joined.T

    ids = np.array([200, -2, 3])
    layers, row, product = use(q, ids)
    np.testing.assert_array_equal(layers, values.reshape(2, 128, 256))
    np.testing.assert_array_equal(row, values[200])
    oracle.assert_product(product, oracle.f64(x), np.hstack([values[ids], values[ids + 1]]).T)


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8", "fp8_block", "fp8_block2d"])
def test_heads_may_cut_blocks(format, rng):
    q, values = stack(rng, (2, 130, 192), oracle.FORMATS[format], -1)
    shapes = [(2, 130, 3, 64), (2, 130, 4, 48), (2, 65, 384)]
    check(mxfp.QTensor.reshape, q, [(shape, values.reshape(shape)) for shape in shapes])


def test_a_slice_that_ends_within_a_byte_pads_with_zeros():
    q = mxfp.quantize(jnp.ones((2, 32)), "mxfp4")
    np.testing.assert_array_equal(q[:, :3].values, mxfp.quantize(jnp.ones((2, 3)), "mxfp4").values)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda q: q[:, 3], ValueError, "starts at a multiple of 32"),
        (lambda q: q[:, 16:48], ValueError, "starts at a multiple of 32"),
        (lambda q: q[:, ::2], ValueError, "starts at a multiple of 32"),
        (lambda q: q[:, jnp.arange(32)], ValueError, "starts at a multiple of 32"),
        (lambda q: q[4], IndexError, "out of range"),
        (lambda q: q[0, :, 0], IndexError, "too many"),
        (lambda q: q[np.ones(3, bool)], IndexError, "mask of shape"),
        (lambda q: q[1.0], TypeError, "Cannot index"),
        (lambda q: q.reshape(32, 8), ValueError, "cut its blocks"),
        (lambda q: q.T.reshape(-1), ValueError, "cut its blocks"),
        (lambda q: q.reshape(3, -1), ValueError, "multiply to 256"),
        (lambda q: mxfp.concatenate([q[:, :8], q], 1), ValueError, "multiple of 32"),
        (lambda q: mxfp.concatenate([q, q.T]), ValueError, "may differ only"),
        (lambda q: mxfp.concatenate([q], 2), ValueError, "not an axis"),
        (lambda q: mxfp.concatenate([]), ValueError, "nothing"),
        (lambda q: mxfp.concatenate([q, jnp.ones((4, 64))]), TypeError, "Quantize every part"),
        (np.asarray, TypeError, "dequantize"),
        (lambda q: np.stack([q, q]), TypeError, "dequantize"),
        (jnp.asarray, TypeError, "QTensor"),
        (lambda q: jnp.ones((4, 64)) * q, TypeError, "QTensor"),
        (jnp.concatenate, TypeError, "QTensor"),
        (lambda q: mxfp.leaf_shardings(q, P("x")), ValueError, "set_mesh"),
        (lambda q: mxfp.leaf_shardings(q, P(None, None, None)), ValueError, "more axes"),
        (lambda q: mxfp.leaf_shardings({"a": q}, {"b": P()}), ValueError, r"tree\['a'\]"),
    ],
)
def test_bad_uses(use, error, message):
    with pytest.raises(error, match=message):
        use(mxfp.quantize(jnp.ones((4, 64)), "mxfp4"))


def test_length_iteration_and_truth():
    q = mxfp.quantize(jnp.ones((3, 64)), "mxfp4")
    assert (len(q), len(q.T), [row.shape for row in q]) == (3, 64, [(64,)] * 3)
    assert q[:0]


@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        ("scales", lambda x: x.view(jnp.uint8), "scales has dtype uint8.*view"),
        ("values", lambda x: x.view(jnp.int8), "values has dtype int8"),
        ("tensor_scale", lambda x: x.astype(jnp.bfloat16), "tensor_scale has dtype bfloat16"),
        ("tensor_scale", lambda x: 2.0, "tensor_scale is a float"),
        ("scales", lambda x: x[:, :1], r"needs scales of shape \(4, 4\)"),
        ("tensor_scale", lambda x: x.reshape(()), "does not broadcast"),
        ("axis", lambda x: 1, "count from the end"),
    ],
)
def test_a_wrong_leaf_is_named_wherever_it_is_used(leaf, change, message):
    q = mxfp.quantize(jnp.ones((4, 64)), "nvfp4")
    q = dataclasses.replace(q, **{leaf: change(getattr(q, leaf))})
    for use in (q.dequantize, lambda: q @ jnp.ones(64), lambda: q[0], lambda: q.reshape(-1)):
        with pytest.raises(ValueError, match=message):
            use()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8", "fp8_tensor"])
def test_vmap_cannot_silently_move_the_blocks_axis(format):
    q = jax.vmap(lambda x: mxfp.quantize(x, format), 1, 1)(jnp.ones((32, 3)))
    with pytest.raises(ValueError, match="out_axes=0"):
        q.shape if format == "mxfp4" else q.dequantize()
    np.testing.assert_array_equal(jax.vmap(mxfp.QTensor.dequantize, 1)(q), np.ones((3, 32)))


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block2d"])
def test_on_a_mesh(kind, format, rng):
    mesh, w = make_mesh(kind), rng.normal(size=(256, 256)).astype("f")
    q, values = mxfp.quantize(w, format), oracle.fake_quantize(w, format)
    shardings = mxfp.leaf_shardings(q, jax.NamedSharding(mesh, P("data", "model")))
    q, ids = jax.device_put(q, shardings), rng.integers(256, size=(4, 3))

    def views(x, ids, join):
        return x[2], x[:, :128], x[ids], x.reshape(4, 64, 2, 128), join([x, x])

    @jax.jit(in_shardings=(shardings, jax.NamedSharding(mesh, P("data"))))
    def run(q, ids):
        return [view.dequantize() for view in views(q, ids, mxfp.concatenate)]

    with jax.set_mesh(mesh):
        results = run(q, jax.device_put(ids, P("data")))
    for actual, expected in zip(results, views(values, ids, np.concatenate), strict=True):
        np.testing.assert_array_equal(actual, expected)
    if kind == AxisType.Explicit:
        shards = [math.prod(r.sharding.shard_shape(r.shape)) * 8 // r.size for r in results]
        assert shards == [4, 1, 1, 1, 1]
    np.testing.assert_array_equal(jax.device_get(q[3:5]).dequantize(), values[3:5])


def test_leaf_shardings_takes_prefixes_specs_and_a_float_models_state():
    mesh = make_mesh(AxisType.Auto)
    q = mxfp.quantize(jnp.ones((8, 32)), "nvfp4")
    with jax.set_mesh(mesh):
        specs = mxfp.leaf_shardings({"a": [q, jnp.ones(8)], "b": q}, {"a": P("model"), "b": None})
        split = mxfp.leaf_shardings(q, P("model", "data"))
    assert jax.tree.leaves(specs) == [P("model", None), P("model", None), P(None, None), P("model")]
    assert jax.tree.leaves(split) == [P("model", "data"), P("model", None), P(None, None)]

    model = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    wanted = jax.tree.map(lambda _: jax.NamedSharding(mesh, P("data")), nnx.state(model))
    state = nnx.state(mxfp.quantize_params(model, jnp.ones(64)))
    kernel = jax.device_put(state, mxfp.leaf_shardings(state, wanted))["kernel"].get_value()
    assert [leaf.addressable_data(0).shape for leaf in jax.tree.leaves(kernel)] == [(8, 8), (2, 8)]
