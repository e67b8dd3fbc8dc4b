"""Ragged dots on every back end: each group must be a quantized dot of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import mxfp
from examples.benchmarks import programs
from mxfp.backends.hopper.tiling import TILINGS
from tests.support import hardware, oracle

STORED_BY_ROWS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))
# Rows, K, N and the groups. The last rows belong to no group.
SMALL = 80, 48, 16, [37, 1, 0, 40]
LARGE = 1500, 528, 400, [0, 301, 1, 0, 128, 67, 640, 0, 230]
CASE = LARGE if hardware.ON_HOPPER else SMALL
ROUTES = {
    "reference": {"backend": "reference", "device": "cpu"},
    "ragged_dot": {"backend": "reference", "device": "TPU7x"},
    "tiled": {"backend": "tiled", "device": "cpu"},
    "scaled_matmul": {"backend": "scaled_matmul"},
    "hopper": {"backend": "hopper", "device": hardware.H100},
}
HOPPER = pytest.param("hopper", marks=hardware.needs_kernels)
SCALED_MATMUL = pytest.param("scaled_matmul", marks=pytest.mark.kernels)
# What the tensor cores' short sums cost.
TOLERANCE = 3e-3 if hardware.ON_HOPPER else 1e-5
GRADIENT_FORMATS = {"fp8_tensor": ("e5m2", "tensor", "f32")}
WEIGHT_FORMATS = {"fp8_block": "fp8_block2d"}


@pytest.fixture(autouse=True)
def kernels(request):
    with hardware.kernels() if "kernels" in request.keywords else jax.default_device(None):
        yield


@functools.partial(jax.jit, static_argnames=("recipe", "route"))
def product_and_gradients(x, w, sizes, g, recipe, route="reference"):
    dot = functools.partial(mxfp.quantized_ragged_dot, recipe=recipe, **ROUTES[route])
    product, pullback = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
    return product, *pullback(g)


def operands(draw, case=SMALL):
    """Each group has a magnitude of its own, and the rows of no group hold NaN."""
    m, k, n, sizes = case
    x, w, g = (draw(size=s).astype(np.float32) for s in ((m, k), (len(sizes), k, n), (m, n)))
    for group, rows in enumerate(slices(sizes)):
        for array in (x[rows], w[group], g[rows]):
            array *= 1e3 ** (group % 3 - 1)
    x[sum(sizes) :] = g[sum(sizes) :] = np.nan
    return x, w, np.array(sizes, np.int32), g


def slices(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def assert_each_group_is_a_dot(recipe, route, x, w, sizes, g):
    product, grad_x, grad_w = map(np.asarray, product_and_gradients(x, w, sizes, g, recipe, route))
    q, check = oracle.fake_quantize, functools.partial(oracle.assert_product, tolerance=TOLERANCE)
    of_w, of_g = WEIGHT_FORMATS.get(recipe, recipe), GRADIENT_FORMATS.get(recipe, recipe)
    for i, rows in enumerate(slices(sizes)):
        if sizes[i]:
            check(product[rows], q(x[rows], recipe), q(w[i], of_w, 0))
            check(grad_x[rows], q(g[rows], of_g), q(w[i].T, of_w, 0))
            check(grad_w[i], q(x[rows].T, recipe), q(g[rows], of_g, 0))
    zeros = product[sizes.sum() :], grad_x[sizes.sum() :], grad_w[sizes == 0]
    assert not any(map(np.any, zeros))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_tensor", "fp8_block"])
@pytest.mark.parametrize("route", ["reference", "ragged_dot", "tiled", HOPPER])
def test_each_group_is_a_quantized_dot_of_its_own(route, recipe, rng):
    case = CASE if route == "hopper" else SMALL
    for draw in (rng.normal, rng.uniform):
        assert_each_group_is_a_dot(recipe, route, *operands(draw, case))


@hardware.needs_kernels
@pytest.mark.parametrize(("recipe", "order"), [("mxfp8", 1), ("mxfp8", -1), ("fp8", 1)])
def test_a_wide_gradient_whose_tiles_share_their_scales(recipe, order, rng, monkeypatch):
    monkeypatch.setattr("mxfp.backends.groups._FEW_ROWS", 0)
    widths = ((272, 144) if hardware.ON_HOPPER else (32, 16))[::order]
    case = (6000, *widths, [3500, 0, 2490]) if hardware.ON_HOPPER else (150, *widths, [140])
    assert_each_group_is_a_dot(recipe, "hopper", *operands(rng.normal, case))


@pytest.mark.parametrize("route", ["reference", SCALED_MATMUL, HOPPER])
def test_any_split_of_the_rows(route, rng):
    m, k, n, sizes = CASE if route == "hopper" else SMALL
    first, last = np.eye(len(sizes), dtype=int)[[0, -1]]
    random = np.diff(np.sort(rng.integers(0, m, (2, len(sizes)))), prepend=0)
    for split in (first * m, last * m, first * 0, *random):
        assert_each_group_is_a_dot("mxfp8", route, *operands(rng.normal, (m, k, n, split)))


@hardware.needs_kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: f"{t.warpgroups}x{t.slabs}")
def test_every_tiling_writes_only_its_groups_rows(tiling, dtype, rng):
    from mxfp.backends.hopper.gemm import gemm
    from mxfp.backends.hopper.gemm_block import Config, Side
    from mxfp.backends.hopper.walks import GroupedRows

    m, k, n, sizes = LARGE if hardware.ON_HOPPER else (140, 16, 16, [3, 0, 130])
    a, b = (rng.uniform(size=s).astype(jnp.float8_e4m3fn) for s in ((1, m, k), (len(sizes), n, k)))
    sides = [Side(x, np.ones((len(x), 1, x.shape[1]), np.float32)) for x in (a, b)]
    config = Config(tiling, tiling.blocks, GroupedRows(len(sizes)))
    product = gemm(*sides, np.dtype(dtype), config, jnp.array(sizes))[0]
    for expert, rows in zip(oracle.f64(b), slices(sizes), strict=True):
        oracle.assert_product(product[rows], oracle.f64(a[0, rows]), expert.T, 8e-3)
    assert not product[sum(sizes) :].any()


@jax.enable_x64()
@jax.numpy_dtype_promotion("standard")
def test_x64(rng):
    x, w, sizes, g = operands(rng.normal)
    assert_each_group_is_a_dot("mxfp8", "reference", x, w, sizes.astype(np.int64), g)


@pytest.mark.parametrize("route", ["tiled", HOPPER])
def test_sizes_that_suit_no_vector(route, rng):
    assert_each_group_is_a_dot("mxfp8", route, *operands(rng.normal, (141, 37, 5, [3, 131])))


@pytest.mark.parametrize("route", ["reference", "ragged_dot", HOPPER])
def test_traced_sizes_are_clipped_to_the_rows(route, rng):
    m, k, n, sizes = CASE if route == "hopper" else SMALL
    rest = [0] * (len(sizes) - 4)
    x, w, clipped, g = operands(rng.normal, (m, k, n, [0, 30, m - 30, 0, *rest]))
    wild = np.array([-5, 30, 2**31 - 1, 2**31 - 1, *rest], np.int32)
    results = (product_and_gradients(x, w, s, g, "mxfp8", route) for s in (wild, clipped))
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "recipe"),
    [
        ("reference", "nvfp4"),
        ("reference", "mxfp4"),
        ("reference", "fp8_block2d"),
        ("reference", mxfp.Recipe("mxfp8", grad_weight=(None, "mxfp8"), hadamard=16)),
        pytest.param("hopper", "mxfp4", marks=hardware.needs_kernels),
        pytest.param("hopper", mxfp.Quantizer("mxfp4", "search"), marks=hardware.needs_kernels),
    ],
    ids=str,
)
def test_small_groups_survive_beside_large_ones(route, recipe, rng):
    x, w, sizes, g = operands(rng.normal, CASE if route == "hopper" else SMALL)
    product, grad_x, grad_w = product_and_gradients(x, w, sizes, g, recipe, route)
    for i, rows in enumerate(slices(sizes)):
        exact = x[rows] @ w[i], g[rows] @ w[i].T, x[rows].T @ g[rows]
        for actual, expected in zip((product[rows], grad_x[rows], grad_w[i]), exact, strict=True):
            assert oracle.relative_error(actual, expected) < 0.4 if sizes[i] else not actual.any()


def test_rows_of_no_group_do_not_seed_the_noise(rng):
    x, w, sizes, g = operands(rng.normal)
    pairs = (x, g), (np.nan_to_num(x), np.nan_to_num(g))
    results = (product_and_gradients(x, w, sizes, g, "mxfp4") for x, g in pairs)
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8", "fp8_block2d"])
@pytest.mark.parametrize("route", ["reference", HOPPER])
def test_packed_experts(route, format, by_rows, rng):
    m, k, n, sizes = (150, 2880, 720, [0, 70, 1, 0, 9, 33]) if hardware.ON_HOPPER else SMALL
    x = rng.normal(size=(m, k)).astype(jnp.bfloat16)
    w = rng.normal(size=(len(sizes), k, n)).astype(np.float32)
    x[sum(sizes) :] = np.nan
    packed = mxfp.quantize(w.mT if by_rows else w, format, 1 + by_rows)
    options = ROUTES[route] | {"dimension_numbers": STORED_BY_ROWS if by_rows else None}
    product = np.asarray(
        mxfp.quantized_ragged_dot(x, packed, sizes, None, preferred_element_type="f4", **options)
    )
    for expert, rows in zip(oracle.fake_quantize(w, format, 1), slices(sizes), strict=True):
        oracle.assert_product(product[rows], oracle.f64(x[rows]), expert)
    assert not product[sum(sizes) :].any()


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_packed_experts_pass_a_gradient_back(recipe, rng):
    x, w, _, g = operands(rng.normal, (8, 40, 6, [0, 8, 0]))
    q, decoded = mxfp.quantize(w, "mxfp4", axis=1), oracle.fake_quantize(w, "mxfp4", 1)
    pullback = jax.vjp(lambda x: mxfp.quantized_ragged_dot(x, q, [0, 8, 0], recipe), x)[1]
    left, right = (
        oracle.fake_quantize(y, recipe) if recipe else oracle.f64(y) for y in (g, decoded[1])
    )
    oracle.assert_product(
        pullback(g)[0], left, right.T, 3e-3 if recipe and hardware.ON_GPU else 1e-5
    )


@pytest.mark.parametrize("format", ["mxfp8", "fp8_tensor", "fp8_block2d"])
def test_stored_tokens(format, rng):
    x, w, sizes, g = operands(rng.normal, (70, 40, 6, [33, 37]))
    stored, decoded = mxfp.quantize(x, format), oracle.fake_quantize(x, format)
    product, pullback = jax.vjp(lambda w: mxfp.quantized_ragged_dot(stored, w, sizes, "fp8"), w)
    for i, rows in enumerate(slices(sizes)):
        q = functools.partial(oracle.fake_quantize, format="fp8", axis=0)
        oracle.assert_product(product[rows], decoded[rows], q(w[i]), TOLERANCE)
        oracle.assert_product(pullback(g)[0][i], decoded[rows].T, q(g[rows]))


@pytest.mark.slow
@pytest.mark.parametrize(("lhs_order", "rhs_order"), [((0, 1), (0, 2, 1)), ((1, 0), (1, 0, 2))])
def test_axes_in_another_order(lhs_order, rhs_order, rng):
    x, w, sizes, g = operands(rng.normal)
    contracted = (lhs_order.index(1),), (rhs_order.index(1),)
    numbers = lax.RaggedDotDimensionNumbers(
        (contracted, ((), ())), (lhs_order.index(0),), (rhs_order.index(0),)
    )

    def dot(x, w):
        x, w = x.transpose(lhs_order), w.transpose(rhs_order)
        return mxfp.quantized_ragged_dot(x, w, sizes, dimension_numbers=numbers)

    product, pullback = jax.vjp(dot, x, w)
    expected = product_and_gradients(x, w, sizes, g, "mxfp8")
    for actual, plain in zip((product, *pullback(g)), expected, strict=True):
        assert oracle.relative_error(actual, plain) < TOLERANCE


@pytest.mark.parametrize("route", ["tiled", HOPPER])
def test_vmap_maps_the_sizes_too(route, rng):
    x, w, _, _ = operands(rng.normal, (16, 32, 16, [8, 8]))
    sizes = np.array([[3, 9], [16, 0]], np.int32)
    dot = jax.jit(lambda sizes: mxfp.quantized_ragged_dot(x, w, sizes, "fp8", **ROUTES[route]))
    np.testing.assert_allclose(jax.vmap(dot)(sizes), np.stack(list(map(dot, sizes))), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_memory_on_a_cpu_does_not_grow_with_rows_times_groups(recipe):
    def temporaries(groups):
        dot = functools.partial(mxfp.quantized_ragged_dot, recipe=recipe, device="cpu")
        step = jax.value_and_grad(lambda x, w, sizes: dot(x, w, sizes).sum(), (0, 1))
        shapes = jax.eval_shape(
            lambda: (jnp.ones((8192, 64)), jnp.ones((groups, 64, 64)), jnp.ones(groups, int))
        )
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(64) < 2 * temporaries(4)


@pytest.mark.parametrize(
    ("device", "backend", "method"),
    [
        ("cpu", "tiled", "for each tile"),
        ("TPU7x", "reference", "one ragged_dot"),
        ("NVIDIA B200", "scaled_matmul", "for each tile"),
        pytest.param(hardware.H100, "hopper", "over groups", marks=pytest.mark.kernels),
    ],
)
def test_explain(device, backend, method):
    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((4096, 512), (8, 512, 256)))
    plan = mxfp.explain(x, w, device=device, group_sizes=jax.ShapeDtypeStruct((8,), np.int32))
    assert (plan.backend, plan.sizes["groups"], plan.sizes["M"]) == (backend, 8, 4096)
    assert method in plan.method


def test_explain_refuses_abstract_sizes_that_are_floats():
    x, w, sizes = (jax.ShapeDtypeStruct(s, np.float32) for s in ((8, 32), (2, 32, 8), (2,)))
    with pytest.raises(TypeError, match="group_sizes has dtype float32"):
        mxfp.explain(x, w, group_sizes=sizes)


@pytest.mark.slow
def test_compare(rng):
    x, w, sizes, _ = operands(rng.normal)
    x = np.nan_to_num(x)
    options = {"gradients": True, "timed": False, "progress": False}
    baseline, ours, _ = mxfp.compare((x, w, sizes), "mxfp8", "reference", **options).rows
    exact = np.concatenate([oracle.f64(x[rows]) @ w[i] for i, rows in enumerate(slices(sizes))])
    error = oracle.relative_error(mxfp.quantized_ragged_dot(x, w, sizes)[: len(exact)], exact)
    assert baseline.backend == "ragged_dot"
    assert ours.sqnr_db == pytest.approx(-20 * np.log10(error), abs=0.05)
    assert 20 < ours.grad_weight_sqnr_db < baseline.grad_weight_sqnr_db


def test_a_tpu_gets_its_own_ragged_dot(rng):
    x, w, sizes, g = operands(rng.normal)
    step = jax.jit(
        jax.grad(lambda x, w: (mxfp.quantized_ragged_dot(x, w, sizes) * g).sum(), (0, 1))
    )
    text = jax.export.export(step, platforms=["tpu"])(x, w).mlir_module()
    assert "ragged_dot" in text
    assert "while" not in text


# Without the mark `kernels`, as that would run them in the interpreter.
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need jax 0.11")
def test_a_step_that_is_planned_for_hopper_is_right_on_a_cpu(rng):
    x, w, sizes, g = operands(rng.normal)

    def gradients(device):
        def loss(x, w):
            return (mxfp.quantized_ragged_dot(x, w, sizes, device=device) * g).sum()

        exported = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=["cpu"])(x, w)
        with jax.default_device(jax.devices("cpu")[0]):
            return exported.call(x, w)

    for actual, expected in zip(gradients(hardware.H100), gradients("cpu"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def routed(params, x, sizes):
    def layer(x, w):
        hidden = jax.nn.silu(lax.ragged_dot_general(x, w["up"], sizes, STORED_BY_ROWS))
        return x + lax.ragged_dot(hidden, w["down"].mT, sizes), None

    return lax.scan(jax.checkpoint(layer), x, params)[0]


def routed_by_hand(params, x, sizes, recipe):
    dot = functools.partial(mxfp.quantized_ragged_dot, group_sizes=sizes, recipe=recipe)
    for up, down in zip(params["up"], params["down"], strict=True):
        x += dot(jax.nn.silu(dot(x, up.mT)), down.mT)
    return x


def routed_parameters(rng, experts):
    shapes = {"up": (2, experts, 64, 32), "down": (2, experts, 32, 64)}
    scales = 4.0 ** -np.arange(2, 2 + experts)[:, None, None]
    return {name: (rng.normal(size=s) * scales).astype(np.float32) for name, s in shapes.items()}


def assert_close(actual, expected):
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert oracle.relative_error(a, e) < TOLERANCE


@pytest.mark.slow
def test_a_wrapped_model_under_scan_and_remat(rng):
    params, x = routed_parameters(rng, 3), rng.normal(size=(50, 32)).astype(np.float32)
    wrapped, sizes = mxfp.quantize_fn(routed, "fp8"), jnp.array([11, 0, 39])
    ours, expected = (
        jax.jit(jax.value_and_grad(lambda p, fn=fn: fn(p, x, sizes).sum()))(params)
        for fn in (wrapped, functools.partial(routed_by_hand, recipe="fp8"))
    )
    assert_close(ours, expected)
    assert [row.sizes for row in mxfp.report(wrapped, params, x, sizes).rows] == [
        (1, 50, 64, 32),
        (1, 50, 32, 64),
    ]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_packing_gives_each_expert_its_own_tensor_scale(format, rng):
    params, x = routed_parameters(rng, 3), rng.normal(size=(50, 32)).astype(np.float32)
    sizes = jnp.array([11, 9, 30])
    packed = mxfp.quantize_params(routed, params, x, sizes, format=format)
    expected = [[oracle.fake_quantize(w, format) for w in layer] for layer in params["up"]]
    np.testing.assert_allclose(packed["up"].dequantize(), expected, rtol=1e-6)


@pytest.mark.slow
def test_experts_in_parallel(rng):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("experts",))
    params, x = routed_parameters(rng, 4), rng.normal(size=(80, 32)).astype(np.float32)
    sizes = np.array([11, 29, 0, 40], np.int32)  # Each device has 40 rows.
    specs = {
        "in_specs": (P(None, "experts"), P("experts"), P("experts")),
        "out_specs": P("experts"),
    }
    ours, expected = (
        jax.jit(jax.value_and_grad(lambda p, fn=fn: fn(p, x, sizes).sum()))
        for fn in (
            mxfp.quantize_fn(jax.shard_map(routed, mesh=mesh, **specs), "fp8_tensor"),
            functools.partial(routed_by_hand, recipe="fp8_tensor"),
        )
    )
    with jax.default_device(mesh.devices[0]):  # A GPU's sums would round to other fp8 values.
        compiled = ours.lower(params).compile()
        assert_close(compiled(params), expected(params))
    assert programs.bytes_moved(compiled, ["all-gather", "all-to-all"]) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"group_sizes": [4]}, ValueError, r"group_sizes \(1,\), but must be"),
        ({"group_sizes": [3, 2]}, ValueError, "more than lhs's 4 rows"),
        ({"group_sizes": np.array([2**32, 2])}, ValueError, "more than lhs's 4 rows"),
        ({"out_sharding": "x"}, TypeError, "out_sharding='x'"),
        ({"group_sizes": [-1, 2]}, ValueError, "must not be negative"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "Cast it to int32"),
        ({"dimension_numbers": (((1,), (1,)), ((), ()))}, TypeError, "RaggedDotDimensionNumbers"),
        (
            {"dimension_numbers": lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])},
            ValueError,
            "must have groups of rows",
        ),
    ],
)
def test_bad_input(arguments, error, message):
    good = {"lhs": np.ones((4, 8)), "rhs": np.ones((2, 8, 3)), "group_sizes": [1, 2]}
    with pytest.raises(error, match=message):
        mxfp.quantized_ragged_dot(**good | arguments)
