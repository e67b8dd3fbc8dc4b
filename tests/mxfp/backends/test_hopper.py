"""The kernels' own corners: every tiling, and passes that must give XLA's very bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp._numerics.producers import CAST, Constant, Operation, Produced, Producer
from mxfp._numerics.qtensor import unpacked
from mxfp._ops.routing.devices import resolve_target
from mxfp.backends import folding
from mxfp.backends.hopper.tiling import TILINGS, choose_tiling
from mxfp.backends.problem import Noise, Operand
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels

# The interpreter takes about a second for every ten thread blocks.
SHAPES = [(37, 200)] + hardware.ON_HOPPER * [(1000, 2880), (130, 20000), (7, 33000), (2880, 720)]
ALIGNED = (48, 208)  # It ends inside a block, but no vector is cut, so its edges are masked.


@pytest.fixture(autouse=True)
def kernels():
    with hardware.kernels():
        yield


def awkward(rng, shape, dtype=jnp.bfloat16):
    x = rng.normal(size=shape) * 2.0 ** rng.integers(-10, 10, shape)
    x[1], x[2, :32], x[3, 5], x[4, 40] = 0, 0, np.nan, -np.inf
    x[5] *= 1e-25
    if dtype != np.float16 and len(x) > 6:  # Blocks that a fold keeps, below and above.
        x[0, :32] *= 1e12
        x[6, ::50] *= 1e5
    return x.astype(dtype)


def assert_same(actual, expected):
    """Equal leaves, but for the elements of non-finite blocks, which nothing reads."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
    if folding.is_folded(expected):
        np.testing.assert_array_equal(actual.tensor_scale, expected.tensor_scale)
        actual, expected = map(folding.block_scaled, (actual, expected))
    np.testing.assert_array_equal(oracle.f64(actual.scales), oracle.f64(expected.scales))
    np.testing.assert_array_equal(actual.dequantize(jnp.float32), expected.dequantize(jnp.float32))


def assert_kernel_quantizes_as_xla(x, *args):
    by_kernel = mxfp.quantize(x, *args, backend="hopper", device=hardware.H100)
    assert_same(by_kernel, mxfp.quantize(x, *args, backend="reference"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", [f for f in oracle.FORMATS if f != "int4"])
def test_quantize(format, axis, shape, rng):
    assert_kernel_quantizes_as_xla(awkward(rng, shape), format, axis)


@pytest.mark.parametrize(
    ("format", "shape", "axis", "dtype", "rule"),
    [
        ("mxfp8", (6, 64, 32), -1, np.float32, "floor"),
        ("mxfp4", (6, 64, 32), -1, np.float32, "even"),
        ("nvfp4", (6, 41, 2, 3), 1, np.float16, "up"),
        ("fp8_block2d", (6, 130, 1), 1, np.float32, "up"),
        ("fp8_tensor", (6, 41, 1), 1, np.float32, "up"),
    ],
)
def test_quantize_other_ranks_and_dtypes(format, shape, axis, dtype, rule, rng):
    assert_kernel_quantizes_as_xla(awkward(rng, shape, dtype), format, axis, rule)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp4"])
def test_fold_alone_and_fused_with_quantize(format, transposed, shape, rng):
    from mxfp.backends.quantize import passes

    x = jnp.asarray(awkward(rng, shape))[None]
    q = mxfp.quantize(x, format, backend="reference")
    expected = jax.jit(folding.fold)(unpacked(q))
    assert_same(jax.jit(passes.fold, static_argnums=1)(q, transposed), expected)
    (fused,) = jax.jit(passes.quantize_to_rows)(Operand(x, mxfp.Quantizer(format), transposed))
    assert_same(fused, expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", ["mxfp8", "fp8"])
def test_two_passes_share_a_kernel(format, shape, rng):
    from mxfp.backends.quantize import passes

    x, quantizer = jnp.asarray(awkward(rng, shape))[None], mxfp.Quantizer(format)
    operands = Operand(x, quantizer), Operand(x.mT, quantizer, transposed=True)
    for q, operand in zip(jax.jit(passes.quantize_to_rows)(*operands), operands, strict=True):
        expected = mxfp.quantize(operand.data, format, backend="reference")
        assert_same(q, jax.jit(folding.fold)(expected) if format == "mxfp8" else expected)


@pytest.mark.parametrize("k", [200, 768] + hardware.ON_HOPPER * [64, 2048, 2880, 8192])
@pytest.mark.parametrize(("format", "dtype"), [("mxfp8", np.float16), ("fp8", jnp.bfloat16)])
def test_a_block_takes_more_rows_where_there_are_many(format, dtype, k, rng, monkeypatch):
    from mxfp.backends.quantize import geometry, passes

    monkeypatch.setattr(geometry, "_FILLING_BLOCKS", 0)
    x = jnp.asarray(awkward(rng, (70, k), dtype))[None]
    (q,) = passes.quantize_to_rows(Operand(x, mxfp.Quantizer(format)))
    expected = mxfp.quantize(x, format, backend="reference")
    assert_same(q, jax.jit(folding.fold)(expected) if format == "mxfp8" else expected)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "mxfp4"])
def test_every_element_is_folded_by_every_factor(format):
    from mxfp.backends.quantize import passes

    elements = np.arange(256, dtype="u1").view(jnp.float8_e4m3fn).astype("f")
    blocks = np.insert(np.nan_to_num(elements).reshape(16, 16), [0] * 16, 448, axis=1)
    x = jnp.asarray(blocks[:, None] * 2.0 ** -np.arange(32)[:, None], "f").reshape(1, 16, -1)
    q = mxfp.quantize(x, format, backend="reference")
    expected = jax.jit(folding.fold)(unpacked(q))
    assert_same(jax.jit(passes.fold, static_argnums=1)(q, False), expected)
    assert_same(passes.quantize_to_rows(Operand(x, mxfp.Quantizer(format)))[0], expected)


@pytest.mark.parametrize("size", [200, 1000, 1536, 4080], ids="{} bytes".format)
@pytest.mark.parametrize(("format", "dtype"), [("mxfp8", jnp.bfloat16), ("fp8", np.float32)])
def test_a_stack_of_matrices_with_short_columns(format, dtype, size, rng):
    from mxfp.backends.quantize import passes

    k = size // np.dtype(dtype).itemsize
    x = jnp.stack([awkward(rng, (272 if hardware.ON_HOPPER else 16, k), dtype) for _ in range(2)])
    (q,) = jax.jit(passes.quantize_to_rows)(Operand(x, mxfp.Quantizer(format), transposed=True))
    expected = mxfp.quantize(x, format, backend="reference")
    assert_same(q, jax.jit(folding.fold)(expected) if format == "mxfp8" else expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "fp8", "fp8_block", "fp8_block2d"])
def test_quantize_with_masked_edges(format, axis, rng):
    assert_kernel_quantizes_as_xla(awkward(rng, ALIGNED), format, axis)


@pytest.mark.parametrize("shape", [*SHAPES, ALIGNED])
@pytest.mark.parametrize(
    ("format", "transposed"),
    [("mxfp8", False), ("fp8", True), ("fp8_block", False), ("fp8_block2d", True)],
)
def test_a_pass_computes_its_operand(format, transposed, shape, rng):
    from mxfp.backends.hopper.run import prepare

    # Small whole numbers, so that no step rounds.
    shapes = shape, shape, (shape[0], 1), (1, shape[1])
    a, b, rows, columns = (rng.integers(-3, 4, (1, *s)).astype(np.float32) for s in shapes)
    bf16, f32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
    steps = [
        Operation(CAST, (1,), f32),
        Operation("mul", (0, 4), f32),
        Operation("max", (5, 2), f32),
        Operation("mul", (6, 3), f32),
        Operation("sub", (Constant(50), 7), f32),
        Operation(CAST, (8,), bf16),
    ]
    expected = jnp.asarray(50 - np.maximum(a * b, rows) * columns, bf16)
    produced = Produced(expected, (a, b.astype(bf16), rows, columns), Producer(tuple(steps)))
    plain = Operand(expected, mxfp.Quantizer(format), transposed)
    (fused,), (read,) = map(
        jax.jit(prepare), (dataclasses.replace(plain, produced=produced), plain)
    )
    assert_same(fused, read)


@pytest.mark.parametrize("name", ["logistic", "tanh", "exp", "neg", "square"])
def test_a_pass_computes_functions_as_closely_as_fp8_can_tell(name, rng):
    from mxfp.backends.hopper.run import prepare

    x = rng.normal(size=(1, 16, 128)) * 4
    x[0, 0, :4] = (0, 100, -100, -1e4) if name != "exp" else 0
    producer = Producer((Operation(name, (0,), np.dtype(np.float32)),))
    made = Produced.by(producer, jnp.asarray(x, jnp.float32))
    (q,) = jax.jit(prepare)(Operand(made.value, mxfp.Quantizer("fp8"), produced=made))
    functions = {"logistic": lambda x: (1 + np.tanh(x / 2)) / 2, "neg": np.negative}
    expected = oracle.fake_quantize((functions.get(name) or getattr(np, name))(x), "fp8")
    actual = q.dequantize(jnp.float32)
    assert np.isclose(actual, expected, rtol=1e-4, atol=0).mean() > 0.995
    assert (np.abs(actual - expected) <= np.abs(expected).max(2, keepdims=True) / 14).all()


@pytest.mark.parametrize("shape", [*SHAPES, ALIGNED])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_block2d"])
def test_quantize_both_ways(format, shape, rng):
    from mxfp.backends.quantize import passes

    x = jnp.asarray(awkward(rng, shape))[None]
    results = jax.jit(passes.quantize_both_ways)(Operand(x, mxfp.Quantizer(format), True))
    for q, source in zip(results, (x, x.mT), strict=True):
        assert_same(q, mxfp.quantize(source, format, backend="reference"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("format", "transposed", "hadamard"),
    [("mxfp4", False, None), ("mxfp4", True, 32), ("mxfp4", True, 16), ("fp8", True, None)],
)
def test_stochastic_rounding_and_the_hadamard_transform(format, transposed, hadamard, shape, rng):
    from mxfp.backends.quantize import passes

    x = jnp.asarray(np.rint(rng.normal(size=(2, *shape)) * 50), jnp.bfloat16)
    noise = Noise(jnp.asarray(rng.integers(2**32, size=x.shape[:2], dtype=np.uint32)))
    operand = Operand(x, mxfp.Quantizer(format, stochastic=True), transposed, noise)
    operand = operand.with_hadamard(hadamard) if hadamard else operand
    (by_kernel,), by_xla = (
        jax.jit(f)(operand) for f in (passes.quantize_to_rows, Operand.quantized)
    )
    by_kernel = folding.block_scaled(by_kernel) if format == "mxfp4" else by_kernel
    np.testing.assert_array_equal(by_kernel.dequantize("float32"), by_xla.dequantize("float32"))


@pytest.mark.parametrize(
    "scales", ["rows", "square", "blocks", "kept", "kept and blocks", "kept and lhs", "rhs"]
)
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: f"{t.warpgroups}x{t.slabs}")
def test_gemm_with_several_tiles_a_block_and_ragged_edges(tiling, scales, rng):
    from mxfp.backends.hopper.gemm import gemm
    from mxfp.backends.hopper.gemm_block import Config, Side
    from mxfp.backends.hopper.walks import Dense

    m, n, k = (1501, 1203, 1300) if hardware.ON_HOPPER else (tiling.rows + 3, 131, 300)
    a, b = (rng.uniform(size=(1, rows, k)).astype(jnp.float8_e4m3fn) for rows in (m, n))
    steps = 1 if scales in ("rows", "kept") else -(-k // 128)
    a_scales, b_scales = (rng.uniform(1, 2, (1, steps, r)).astype(np.float32) for r in (m, n))
    if scales == "square":
        b_scales = np.repeat(b_scales[..., ::128], 128, axis=2)[..., :n]
    splits = 2 if tiling.rows <= 128 else 1
    stepwise = steps > 1 and "rhs" not in scales, steps > 1 and "lhs" not in scales
    for varies, x in zip(stepwise, (a_scales, b_scales), strict=True):
        x[:] = x if varies else x[:, :1]
    config = Config(tiling, tiling.blocks, Dense(splits), stepwise, square_rhs=scales == "square")

    def side(values, step_scales, kept_steps):
        """The operand and its values. In turn, the steps keep blocks of lhs, of both and of rhs."""
        shifts = np.zeros((1, -(-k // 128), values.shape[1], 4), np.int8)
        for step in kept_steps if "kept" in scales else ():
            some = shifts[:, step::4, 1::70]
            some[:] = rng.integers(-3, 4, some.shape)
        factors = 2.0 ** shifts.swapaxes(1, 2).reshape(*values.shape[:2], -1).repeat(32, 2)[..., :k]
        factors *= np.repeat(step_scales.mT, k if steps == 1 else 128, axis=2)[..., :k]
        shifts = shifts.reshape(*shifts.shape[:2], -1) if "kept" in scales else None
        return Side(values, step_scales, shifts), oracle.f64(values) * factors

    (lhs, left), (rhs, right) = side(a, a_scales, (0, 1)), side(b, b_scales, (1, 2))
    product = jax.jit(gemm, static_argnums=(2, 3))(lhs, rhs, np.dtype(np.float32), config)
    oracle.assert_product(product, left, right.mT, 3e-3 if hardware.ON_HOPPER else 1e-5)


def test_small_results_get_small_tiles_and_a_split_contraction():
    h100 = resolve_target("NVIDIA H100")
    tiling, splits = choose_tiling((1, 8192, 8192, 8192), h100, False)
    assert (tiling.rows, splits) == (192, 1)
    tiling, splits = choose_tiling((1, 64, 64, 32768), h100, False)
    assert tiling.rows == 64
    assert splits >= 32


@hardware.needs_hopper
def test_the_short_accumulator_is_an_option(rng):
    x = rng.uniform(size=(256, 8192)).astype(np.float32)
    expected = oracle.fake_quantize(x, "fp8") @ oracle.fake_quantize(x, "fp8").T
    default, fast = (
        mxfp.quantized_dot(x, x.T, recipe=mxfp.Recipe("fp8", fast_accumulate=f), backend="hopper")
        for f in (False, True)
    )
    assert (
        oracle.relative_error(default, expected)
        < 3e-3
        < oracle.relative_error(fast, expected)
        < 0.2
    )


@hardware.needs_hopper
@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block"])
def test_a_full_gpu(recipe):
    x = jax.random.normal(jax.random.key(0), (5743, 4096))
    ours, expected = (
        mxfp.quantized_dot(x, x.T, recipe=recipe, backend=b) for b in ("hopper", "reference")
    )
    assert (jnp.abs(ours - expected) < 3e-3 * (jnp.abs(expected) + 64)).all()


@hardware.needs_hopper
def test_an_activation_that_feeds_two_weights_is_quantized_once():
    def loss(a, b, x):
        return (mxfp.quantized_dot(x, a) * mxfp.quantized_dot(x, b)).sum()

    x = jnp.ones((256, 256), jnp.bfloat16)
    text = jax.jit(jax.grad(loss, (0, 1))).lower(x, x, x).compile().as_text()
    # Five passes (x, two weights, two cotangents), and four GEMMs, each after its flags.
    assert text.count('custom_call_target="mosaic_gpu') == 13
