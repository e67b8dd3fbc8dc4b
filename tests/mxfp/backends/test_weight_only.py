"""The weight-only kernels of `hopper` and `ampere`: every format, layout and way to read them."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp._ops.routing.devices import resolve_target
from mxfp.backends.ampere import tiling as ampere_tiling
from mxfp.backends.hopper import support
from mxfp.backends.hopper.tiling import choose_weight_tiling
from mxfp.backends.weight_only.support import WeightLayout, WeightTiling
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels
GPUS = ("A100", "A10G", "L40S", "B200", "RTX PRO 6000")


@pytest.fixture(autouse=True)
def kernels():
    with hardware.kernels():
        yield


HOPPER_READINGS = [  # The format, how it is read, the rows of a tile, and the tokens.
    ("mxfp4", "transposed", 256, 3),
    ("mxfp4", "in order", 128, 8),
    ("nvfp4", "by quarters", 256, 16),
    ("mxfp8", "in order", 128, 17),
    ("fp8", "transposed", 128, 130),
]
if hardware.ON_HOPPER:
    HOPPER_READINGS = list(
        itertools.product(
            ("mxfp4", "nvfp4", "mxfp8", "fp8", "fp8_block"),
            ("transposed", "in order", "by quarters"),
            (128, 256),
            (7, 9, 17, 200),
        )
    )


def as_format(format):
    return mxfp.FORMATS[format] if isinstance(format, str) else mxfp.Format(*format)


def check_weight_only(multiply, format, m, rng, k=1100):
    """`multiply(x, q, dtype)`, for an [N, K] weight with uneven blocks and one NaN."""
    k, n = (k, 263) if m < 100 or hardware.ON_HOPPER else (130, 20)
    x = jnp.asarray(rng.uniform(size=(m, k)), jnp.bfloat16)
    w = rng.normal(size=(n, k)) * 2.0 ** rng.integers(-6, 6, (n, k // 10)).repeat(10, 1)
    w[7, 5] = 0
    expected = oracle.fake_quantize(w, format).T
    spoiled = slice(128) if format == "fp8_block2d" else slice(7, 8)
    w[7, 5] = np.nan
    q = mxfp.quantize(w, as_format(format), backend="reference")
    actual = oracle.f64(multiply(x, q, np.dtype(jnp.bfloat16 if m > 100 else jnp.float32)))
    assert not np.isfinite(actual[:, spoiled]).any()
    actual, expected = (np.delete(y, spoiled, axis=1) for y in (actual, expected))
    oracle.assert_product(actual, oracle.f64(x), expected, 4e-3 if m > 100 else 1e-5)


@pytest.mark.parametrize(("format", "reading", "rows", "m"), HOPPER_READINGS)
def test_weight_only_kernel(format, reading, rows, m, rng):
    tokens, splits = (128, 1) if m > 100 else (max(8, 1 << (m - 1).bit_length()), 2)
    tokens = min(tokens, 64) if format == "fp8_block" else tokens
    tiling = WeightTiling(tokens, rows, splits, reading == "by quarters")

    # With two multiprocessors, each block takes several tiles.
    check_weight_only(
        hardware.weight_only("hopper", reading == "transposed", tiling, 2), format, m, rng
    )


OTHER_BLOCKS = [
    *(("int4", block, "f32") for block in (32, 64, 512, "row")),
    ("int8", 64, "f32"),
    ("e4m3", 16, "e8m0"),
    ("e2m1", 16, "e8m0"),
]
EVERY_FORMAT = [  # The back end, the format, whether it is [K, N], and the tokens.
    ("ampere", "mxfp6", True, 3),
    ("ampere", "fp8_tensor", False, 9),
    ("ampere", ("int4", 32, "f32"), False, 3),
    ("ampere", "mxint8", True, 3),
    ("hopper", "int4", True, 17),
    ("hopper", "mxfp6_e3m2", False, 3),
]
if hardware.ON_HOPPER:
    EVERY_FORMAT = [
        (backend, format, transposed, (3, 200, 16, 30)[(i + transposed) % 4])
        for backend in ("ampere", "hopper")
        for i, format in enumerate([*oracle.FORMATS, *OTHER_BLOCKS])
        for transposed in (False, True)
    ]


@pytest.mark.parametrize(("backend", "format", "transposed", "m"), EVERY_FORMAT, ids=str)
def test_every_format(backend, format, transposed, m, rng):
    multiply = hardware.weight_only(backend, transposed, multiprocessors=4)
    check_weight_only(multiply, format, m, rng, k=1100 if hardware.ON_HOPPER else 530)


@pytest.mark.parametrize(
    ("format", "axis"),
    [("int4", 1)] + hardware.ON_HOPPER * [("mxfp4", 1), ("mxfp4", 2), ("fp8_block2d", 2)],
)
def test_ampere_multiplies_each_group_by_its_expert(format, axis, rng):
    """The expert that has no rows is NaN, and the rows after the last group are cleared."""
    sizes, (k, n) = np.array([3, 0, 70 if hardware.ON_HOPPER else 17]), (260, 40)
    x = jnp.asarray(rng.uniform(size=(sizes.sum() + 2, k)), jnp.bfloat16)
    w = rng.normal(size=(3, k, n))
    expected = oracle.fake_quantize(w, format, 1)
    w[1] = np.nan
    q = mxfp.quantize(w if axis == 1 else w.mT, format, axis, backend="reference")
    options = {"recipe": None, "backend": "ampere", "device": "A100"}
    product = jax.jit(
        lambda x, q: mxfp.quantized_ragged_dot(
            x, q if axis == 1 else q.mT, sizes, preferred_element_type=jnp.float32, **options
        )
    )(x, q)
    for rows, expert in ((slice(3), 0), (slice(3, -2), 2)):
        oracle.assert_product(product[rows], oracle.f64(x[rows]), expected[expert])
    assert not product[-2:].any()


def plan(m, format="int4", dtype=jnp.bfloat16, **options):
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, 4096), (4096, 14336)))
    q = jax.eval_shape(lambda w: mxfp.quantize(w, format, 0), w)
    return mxfp.explain(x, q, recipe=None, **options)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_auto_takes_a_kernel_for_a_few_tokens(format):
    chosen = [plan(16, format, device=kind).backend for kind in (*GPUS, "H100", "T4", "TPU7x")]
    assert chosen == ["ampere"] * len(GPUS) + ["hopper", "reference", "reference"]


@pytest.mark.parametrize(("device", "backend"), [("A100", "ampere"), ("H100", "hopper")])
def test_many_tokens_dequantize_unless_that_takes_a_float32_gemm(device, backend):
    assert plan(16384, device=device).backend == "reference"
    assert plan(16384, device=device, precision="highest").backend == backend
    assert plan(16384, dtype=jnp.float32, device=device).backend == backend


@pytest.mark.parametrize("backend", ["ampere", "hopper"])
@pytest.mark.parametrize("format", [("int4", 16, "f32"), ("e4m3", 96, "f32"), ("e4m3", 64, "e8m0")])
def test_other_blocks_are_refused_by_name(backend, format):
    with pytest.raises(ValueError, match=f"but not {as_format(format)}"):
        plan(1, as_format(format), device="H100", backend=backend)


@pytest.mark.parametrize("kind", GPUS)
def test_amperes_stages_fit_in_shared_memory(kind):
    target = resolve_target(kind)
    for format, m, n in itertools.product(mxfp.FORMATS.values(), (1, 16, 999), (64, 10**5)):
        layout = WeightLayout(format, True)
        tokens = ampere_tiling.choose_tiling(layout, m, n, 4096, 1, target).tokens
        stages = ampere_tiling.choose_stages(layout, tokens, n // 64, 16, target)
        assert stages >= 2
        assert stages * ampere_tiling.stage_bytes(layout, tokens) <= target.shared_bytes


@pytest.mark.parametrize("format", ["mxfp8"] + ["fp8", "fp8_block"] * hardware.ON_HOPPER)
def test_long_rows_are_copied_two_steps_at_a_time(format, rng):
    multiply = hardware.weight_only("hopper", False, WeightTiling(8, 256, 1, True), 1)
    check_weight_only(multiply, format, 3, rng, k=4000)


@pytest.mark.parametrize(
    ("format", "reading"),
    [("mxfp4", "transposed"), ("mxfp8", "by quarters")]
    + [("mxfp4", "by quarters"), ("mxfp4", "in order"), ("mxfp8", "transposed")]
    * hardware.ON_HOPPER,
)
@pytest.mark.parametrize("tokens", [8] + [32] * hardware.ON_HOPPER)
def test_a_warp_decodes_exactly_whether_or_not_its_scales_are_small(format, reading, tokens, rng):
    """A warp has 16 rows. Each token picks one column, so the product is the weight itself."""
    q = mxfp.quantize(rng.normal(size=(128, 512)), format, backend="reference")
    codes = rng.integers(30, 129, q.scales.shape, np.uint8)
    codes[::16, 0] = 0, 127, 128, 129, 130, 135, 240, 128
    columns = np.arange(8) * 70
    q = dataclasses.replace(q, scales=jnp.asarray(codes).view(q.scales.dtype))
    x = jnp.eye(512, dtype=jnp.bfloat16)[columns]
    tiling = WeightTiling(tokens, 128, 1, "q" in reading)
    actual = hardware.weight_only("hopper", reading == "transposed", tiling)(x, q, np.dtype("f"))
    elements = dataclasses.replace(q, scales=jnp.ones_like(q.scales)).dequantize(jnp.float32)
    scales = np.where(codes, 2.0 ** (codes - 127.0), 0).repeat(32, axis=1)
    np.testing.assert_array_equal(actual, (oracle.f64(elements) * scales)[:, columns].T)


@pytest.mark.parametrize(("format", "axis", "m"), [("nvfp4", 0, 3), ("fp8", 1, 130)])
def test_weight_only_dot(format, axis, m, rng):
    def multiply(x, q, dtype):
        options = {"recipe": None, "backend": "hopper", "device": hardware.H100}
        numbers = ((1,), (axis,)), ((), ())
        return mxfp.quantized_dot(x, q if axis else q.T, numbers, None, dtype, **options)

    check_weight_only(multiply, format, m, rng)


@pytest.mark.parametrize(("dtype", "sizes"), [("float32", None), ("float16", [1, 2])])
def test_wide_tokens_lose_no_bit(dtype, sizes, rng):
    x, w = rng.uniform(size=(4, 96)).astype(dtype), rng.uniform(1, 2, size=(2, 96, 24))
    x[2, 5], q = np.inf, mxfp.quantize(w, "mxfp4", 1, backend="reference")
    options = {"recipe": None, "backend": "hopper", "device": hardware.H100}
    options["preferred_element_type"] = jnp.float32
    if sizes:
        product = mxfp.quantized_ragged_dot(x, q, np.array(sizes), **options)
    else:
        product = mxfp.quantized_dot(x, q[1], **options)
    expected = oracle.fake_quantize(w[1], "mxfp4", 0)
    oracle.assert_product(product[1:2], oracle.f64(x[1:2]), expected, 1e-6)
    assert np.isposinf(product[2]).all()
    assert product[3].any() == (sizes is None)


def weight_tiling(m, n, k, transposed=False, bits=4, device=hardware.H100):
    layout = WeightLayout(mxfp.FORMATS[f"mxfp{bits}"], transposed)
    return choose_weight_tiling(layout, m, n, k, 1, resolve_target(device))[1]


def test_one_token_evens_out_its_waves_unless_memory_is_the_limit():
    tiling = functools.partial(weight_tiling, 1, 28672, 8192, transposed=True)
    assert [tiling(device=kind).splits for kind in ("H100", "H200")] == [1, 8]
    assert tiling(device="H200", bits=8).splits == 1


def test_an_h200_reads_fast_enough_to_need_more_warpgroups():
    rows = [weight_tiling(16, 28672, 8192, bits=8, device=kind).rows for kind in ("H100", "H200")]
    assert rows == [128, 256]


def test_only_a_large_weight_repays_reordering_the_tokens():
    assert weight_tiling(16, 28672, 8192) == WeightTiling(16, 256, 1, by_quarters=True)
    assert weight_tiling(16, 28672, 8192, transposed=True) == WeightTiling(
        16, 256, 1, by_quarters=False
    )
    assert weight_tiling(256, 4096, 4096) == WeightTiling(128, 128, 2, by_quarters=False)


@pytest.mark.parametrize("weight_first", [False, True])
def test_a_few_mx_tokens_spare_a_large_weight_its_fold(weight_first, monkeypatch, rng):
    n, k = (2100, 2050) if hardware.ON_HOPPER else (260, 70)
    monkeypatch.setattr(support, "_LARGE_WEIGHT", min(support._LARGE_WEIGHT, n * k))
    # Folding would lose the tiny blocks, and with them half of the product.
    sizes = 2.0 ** (np.arange(k) // 32 % 2 * 30)
    x, w = rng.normal(size=(3, k)) * sizes, rng.normal(size=(n, k)) / sizes
    operands = [x.astype(np.float32), mxfp.quantize(w, "mxfp4", backend="reference")]
    operands = operands[::-1] if weight_first else operands
    options = {"dimension_numbers": (((1,), (1,)), ((), ())), "device": hardware.H100}
    plan = mxfp.explain(*operands, precision="highest", **options)
    assert (plan.backend, plan.folds) == ("hopper", False)
    product = mxfp.quantized_dot(*operands, **options)
    expected = oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp4").T
    oracle.assert_product(product.T if weight_first else product, *expected, 1e-5)


@pytest.mark.parametrize(
    ("formats", "sizes", "tolerance"),
    [
        (("int8", "int8"), None, 1e-5),
        (("nvfp4", "nvfp4"), [3, 0, 2], 1e-5),
        (("fp8_block", "fp8_block2d"), None, 2**-8),  # These tokens are rounded to bf16.
    ]
    + hardware.ON_HOPPER * [(("int8", "int4"), None, 1e-5), (("fp8", "mxfp8"), [0, 5], 1e-5)],
    ids=str,
)
def test_a_few_quantized_tokens_are_multiplied_in_bf16(formats, sizes, tolerance, monkeypatch, rng):
    n, k = (2100, 2048) if hardware.ON_HOPPER else (260, 128)
    monkeypatch.setattr(support, "_LARGE_WEIGHT", min(support._LARGE_WEIGHT, n * k))
    x = jnp.asarray(rng.uniform(size=(6, k)) * 2.0 ** rng.integers(-3, 3, (6, 1)), jnp.bfloat16)
    w = rng.normal(size=(len(sizes or [1]), k, n))
    q = mxfp.concatenate(
        [mxfp.quantize(each[None], formats[1], 1, backend="reference") for each in w]
    )
    options = {"recipe": mxfp.Recipe(formats), "device": hardware.H100, "backend": "hopper"}
    options["preferred_element_type"] = jnp.float32
    if sizes:  # The last token is in no group.
        product = mxfp.quantized_ragged_dot(x.at[5].set(jnp.nan), q, np.array(sizes), **options)
        assert not product[5].any()
    else:
        assert "decodes in registers" in mxfp.explain(x, q[0], **options).method
        product = mxfp.quantized_dot(x, q[0], **options)
    for rows, matrix in zip(np.split(np.arange(6), np.cumsum(sizes or [6])), w, strict=False):
        if len(rows):
            expected = oracle.fake_quantize(x[rows], formats[0])
            weight = oracle.fake_quantize(matrix, formats[1], 0)
            oracle.assert_product(product[rows], expected, weight, tolerance)


@hardware.needs_hopper
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("backend", "format"), [("hopper", "mxfp8"), ("hopper", "nvfp4"), ("ampere", "mxfp4")]
)
def test_weight_only_on_a_full_gpu(backend, format, axis):
    x, w = (jax.random.normal(jax.random.key(n), (n, 3072), jnp.bfloat16) for n in (40, 40000))
    w *= 2.0 ** (jnp.arange(3072, dtype=w.dtype)[None] // 32 % 5)
    q = mxfp.quantize(w if axis else w.T, format, axis)
    options = {"dimension_numbers": (((1,), (axis,)), ((), ())), "recipe": None}
    ours, reference = (
        mxfp.quantized_dot(x, q, preferred_element_type=jnp.float32, backend=name, **options)
        for name in (backend, "reference")
    )
    np.testing.assert_allclose(ours, reference, atol=1e-4 * float(abs(reference).max()))
