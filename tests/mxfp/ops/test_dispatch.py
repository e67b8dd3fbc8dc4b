"""Routes, and the programs that they lower to on devices that this machine need not have."""

import functools
import re
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mxfp
from mxfp import _compat
from tests.support import hardware, oracle
from tests.support.hardware import H100, lowered, needs_kernels

X = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
FP8_DOT = r"dot_general.*f8E4M3FN>, tensor<\S*f8E4M3FN>"
BLOCK_SCALED, KERNEL = "__op$block_scaled_dot", "mosaic_gpu"


def training_step(x, w, **options):
    product, pullback = jax.vjp(functools.partial(mxfp.quantized_dot, **options), x, w)
    return product, pullback(product)


@pytest.mark.parametrize(
    ("device", "recipe", "backend"),
    [
        pytest.param(H100, "mxfp8", "hopper", marks=needs_kernels),
        pytest.param(H100, "int8", "hopper", marks=needs_kernels),
        pytest.param("NVIDIA H200", "fp8_block", "hopper", marks=needs_kernels),
        ("NVIDIA B200", "mxfp4", "scaled_matmul"),
        ("NVIDIA B200", "nvfp4", "scaled_matmul"),
        ("NVIDIA B200", "fp8", "tiled"),
        ("NVIDIA A100", "mxfp8", "scaled_matmul"),
        ("NVIDIA A100", "fp8", "reference"),
        ("NVIDIA Z9000", "mxfp8", "scaled_matmul"),
        ("TPU v6e", "mxfp8", "tiled"),
        ("TPU v6e", "fp8", "tiled"),
        ("TPU7x", mxfp.Format("e4m3", 256, "f32"), "tiled"),
        # A loop over tiles of 128 is many times slower than one dot.
        *(
            (d, "fp8_block", "reference")
            for d in ("TPU v6e", "TPU7x", "NVIDIA B200", "L40S", "GPU")
        ),
        # These have no tensor cores for OCP's fp8.
        *((d, "fp8", "reference") for d in ("Tesla T4", "Tesla V100-SXM2-16GB", "NVIDIA A10G")),
        *((d, "fp8", "reference") for d in ("NVIDIA GeForce RTX 3090", "AMD Instinct MI300X")),
        *((d, "fp8", "tiled") for d in ("NVIDIA GeForce RTX 4090", "AMD Instinct MI355X")),
        ("NVIDIA B200", "fp8_e5m2", "reference"),
        *((d, "int8", "tiled") for d in ("NVIDIA A100", "TPU v5 lite", "TPU v5p", "TPU v6e")),
        *((d, "int8", "reference") for d in ("TPU7x", "Tesla V100-SXM2-16GB", "cpu")),
        *((H100, recipe, "reference") for recipe in ("mxint8", "int4")),
        ("cpu", "mxfp8", "tiled"),
        ("cpu", "mxint8", "reference"),
        (H100, None, "reference"),
    ],
)
def test_routes(device, recipe, backend):
    plan = mxfp.explain(X, X, recipe=recipe, device=device)
    assert plan.backend == backend
    assert {backend, *plan.declined} == {"hopper", "ampere", "scaled_matmul", "tiled", "reference"}
    assert all(f"{name:13}  no    {why}" in str(plan) for name, why in plan.declined.items())


@pytest.mark.parametrize("device", [H100, "TPU7x"])
def test_highest_precision_forbids_lossy_folding(device):
    assert mxfp.explain(X, X, device=device).folds
    assert not mxfp.explain(X, X, device=device, precision=jax.lax.Precision.HIGHEST).folds
    with jax.default_matmul_precision("highest"):
        assert not mxfp.explain(X, X, device=device).folds


@pytest.mark.parametrize("device", ["TPU v5 lite", "TPU v5p", "TPU v6e", "cpu"])
def test_a_device_that_widens_fp8_loses_nothing_to_a_fold(device):
    plan = mxfp.explain(X, X, device=device)
    assert (plan.backend, plan.folds) == ("tiled", False)


@pytest.mark.parametrize(
    ("precision", "folds"),
    [
        ("BF16_BF16_F32", True),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, True),
        (jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), True),
        ("high", True),
        (["default", "highest"], False),
        ("F32_F32_F32", False),
        ("BF16_BF16_F32_X6", False),
        (jax.lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32), False),
    ],
)
def test_only_a_precision_that_keeps_float32_forbids_folding(precision, folds):
    assert mxfp.explain(X, X, device="TPU7x", precision=precision).folds == folds


@pytest.mark.parametrize(
    ("version", "runs"),
    [((0, 11, 0), False), ((0, 11, 1), True), ((0, 12, 0), False), ((0, 12, 1), True)],
)
def test_the_kernels_decline_where_jax_breaks_them(version, runs, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    plan = mxfp.explain(X, X, device=f"NVIDIA H100 with jax {version}")
    assert (plan.backend == "hopper") == runs


def test_explain_says_when_a_qtensor_is_dequantized():
    q = jax.eval_shape(lambda x: mxfp.quantize(x, "mxfp4"), X)
    assert mxfp.explain(q, jax.eval_shape(lambda q: q.T, q)).operands == (
        "stored mxfp4",
        "stored mxfp4",
    )
    assert mxfp.explain(X, q).operands == ("mxfp8", "dequantized mxfp4")


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="this jax runs the kernels")
def test_old_jax_declines_the_kernels_with_that_reason():
    assert "need jax 0.11" in mxfp.explain(X, X, device=H100).declined["hopper"]


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_blackwell_gets_the_block_scaled_call_for_all_three_gemms(recipe):
    is_widened = recipe == "mxfp4" and jax.__version_info__ < (0, 12, 1)
    element = "f8E4M3FN" if is_widened else "f4E2M1FN"
    x = jax.ShapeDtypeStruct((100, 100), jnp.bfloat16)
    step = functools.partial(training_step, recipe=recipe, device="NVIDIA B200")
    calls = [line for line in lowered(step, "cuda", x, x).splitlines() if BLOCK_SCALED in line]
    assert calls
    assert all(f"(tensor<1x128x128x{element}>, tensor<1x128x128x{element}>" in c for c in calls)


@pytest.mark.parametrize(
    "recipe", ["mxfp8", "mxfp4", "fp8", mxfp.Format("e4m3", 256, "f32")], ids=str
)
def test_tpu_gets_an_fp8_dot(recipe):
    step = jax.jit(functools.partial(training_step, recipe=recipe))
    text = jax.export.export(step, platforms=["tpu"])(X, X).mlir_module()
    assert re.search(FP8_DOT, text)
    assert BLOCK_SCALED not in text
    assert "scaled_matmul" not in text


@needs_kernels
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "fp8", "fp8_tensor", "fp8_block", "int8"])
def test_hopper_gets_kernels(recipe):
    text = lowered(functools.partial(training_step, recipe=recipe, device=H100), "cuda", X, X)
    assert "mxfp_gemm" in text
    assert not re.search(FP8_DOT, text)


@needs_kernels
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_an_unaligned_kernel_lowers_under_vmap(in_axes):
    dot = functools.partial(mxfp.quantized_dot, device=H100)
    x, w = (
        jnp.ones((2,) * (axis == 0) + s)
        for axis, s in zip(in_axes, ((5, 72), (72, 6)), strict=True)
    )
    assert "mxfp_gemm" in lowered(jax.vmap(dot, in_axes), "cuda", x, w)


@needs_kernels
def test_one_trace_serves_every_platform():
    traced = jax.jit(functools.partial(mxfp.quantized_dot, device=H100)).trace(X, X)
    cuda, cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu"))
    assert KERNEL in cuda
    assert KERNEL not in cpu
    assert re.search(FP8_DOT, cpu)


@needs_kernels
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_kernels_compare_scale_codes_as_signed(format):
    # Mosaic can lose an integer's signedness, and the interpreter does not show that.
    text = lowered(functools.partial(mxfp.quantized_dot, recipe=format, device=H100), "cuda", X, X)
    assert "maxsi" in text
    assert "maxui" not in text


def test_tiled_asks_gpus_for_a_float32_sum():
    def precision(recipe):
        dot = functools.partial(mxfp.quantized_dot, recipe=recipe, backend="tiled")
        return re.search(r"dot_general.*precision = \[(\w+)", lowered(dot, "cuda", X, X))[1]

    assert precision("fp8") == "HIGHEST"
    assert precision(mxfp.Recipe("fp8", fast_accumulate=True)) == "DEFAULT"


@needs_kernels
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_kernels_are_chosen_on_a_mesh(kind):
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (kind,), abstract_device=h100)
    with jax.sharding.use_abstract_mesh(mesh):
        assert mxfp.explain(X, X).backend == "hopper"
        x = X.update(sharding=jax.NamedSharding(mesh, jax.P("x")))
        traced = jax.jit(training_step).trace(x, x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert str(traced.jaxpr).count("by hopper") == 3
    assert ("CustomSPMDPartitioning" if kind == AxisType.Auto else "mxfp_gemm") in text


def equations(jaxpr):
    inner = (j for eqn in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(eqn.params))
    return len(jaxpr.eqns) + sum(map(equations, inner))


@pytest.mark.parametrize("recipe", mxfp.RECIPES)
def test_a_gradient_traces_to_few_equations(recipe):
    step = functools.partial(training_step, recipe=recipe, device=H100)
    assert equations(jax.make_jaxpr(step)(X, X).jaxpr) < 200


def test_a_profile_names_the_quantizing_and_each_gemm():
    x = jnp.ones((64, 64))
    text = jax.jit(training_step).lower(x, x).as_text(debug_info=True)
    for scope in ("lhs", "rhs", "cotangent"):
        assert f"quantize_{scope}/" in text
    for scope in ("forward", "grad_input", "grad_weight"):
        assert f"{scope}/" in text


def test_a_vanished_private_import_fails_only_its_feature(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.cudnn.fused_attention_stablehlo", None)
    monkeypatch.delattr("jax.extend.sharding.GSPMDSharding")
    x = jnp.ones((8, 40))
    assert mxfp.quantized_dot(x, x.T)[0, 0] == 40
    with pytest.raises(NotImplementedError, match=r"backward pass of attention.*backend='tiled'"):
        _compat.cudnn_attention(
            _compat.CudnnOperands(x, x, x), scale=1, is_causal=True, window=None
        )
    with pytest.raises(NotImplementedError, match=r"An Auto mesh needs.*use an Explicit mesh"):
        _compat.shard_of_each_device(None, 2, 8)


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block", "nvfp4"])
def test_tiled_needs_memory_linear_in_operands_and_result(recipe):
    x = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
    dot = jax.jit(functools.partial(mxfp.quantized_dot, recipe=recipe, backend="tiled"))
    temporary = dot.lower(x, x).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 3 * (3 * x.size * 4)


def test_the_error_of_folding_is_within_its_bound(rng):
    x, w = (
        rng.normal(size=(16, 256)) * 2.0 ** rng.integers(-5, 5, (16, 8)).repeat(32, 1) for _ in "xw"
    )
    options = {"dimension_numbers": (((1,), (1,)), ((), ())), "device": "TPU7x"}
    folded, exact = (mxfp.quantized_dot(x, w, backend=b, **options) for b in ("tiled", "reference"))
    largest_x, largest_w = (np.abs(y).reshape(16, 8, 32).max(2) for y in (x, w))
    bound = 32 * 2**-5 * largest_x @ largest_w.T
    rounding = (3e-3 if hardware.ON_GPU else 1e-6) * (np.abs(x) @ np.abs(w).T)
    assert (folded != exact).any()
    np.testing.assert_array_less(np.abs(folded - exact), bound + rounding)
    assert oracle.relative_error(folded, exact) < 1e-3


@pytest.mark.parametrize("span", [9, 11, 14, 15, 100])
def test_mxfp4_loses_nothing_to_a_fold(span):
    block = np.resize(np.float32([0.5, 1, 1.5, 2, 3, 4, 6]), 32)
    x, picks = np.hstack([block * 2.0**span, block])[None], np.eye(64, dtype=np.float32)
    folded = mxfp.quantized_dot(x, picks, recipe="mxfp4", backend="tiled", device="TPU7x")
    np.testing.assert_array_equal(folded, x)


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("sizes", "recipe", "format", "backend"),
    [
        ((1, 576, 7168), None, "mxfp8", "reference"),
        ((1, 576, 7168), "mxfp8", "mxfp4", "reference"),
        ((4, 576, 7168), None, "mxfp4", "hopper"),
        ((1, 4096, 4096), None, "mxfp8", "hopper"),
        ((1, 1024, 4096), None, "fp8", "hopper"),
        ((1024, 4096, 4096), None, "mxfp4", "hopper"),
        ((4096, 4096, 4096), None, "mxfp4", "reference"),
        ((4096, 4096, 4096), None, "fp8", "hopper"),
        ((16384, 4096, 4096), None, "fp8", "reference"),
        ((1, 576, 7168), None, "mxfp4", "hopper"),
        ((1, 2880, 2880), "fp8_block", None, "hopper"),
        ((1, 4096, 4096), "fp8_block", None, "hopper"),
    ],
)
def test_auto_takes_the_route_that_measured_fastest(sizes, recipe, format, backend):
    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in (sizes[::2], sizes[1:]))
    w = jax.eval_shape(lambda w: mxfp.quantize(w, format), w) if format else w
    plan = mxfp.explain(x, w, (((1,), (1,)), ((), ())), recipe, device=hardware.H100)
    assert plan.backend == backend


def kernel_hashes(text):
    return set(re.findall(r'kernel_hash = "(.*?)", ', text))


@needs_kernels
def test_programs_share_their_kernels():
    dot = functools.partial(mxfp.quantized_dot, device=H100)
    first, second = (lowered(fn, "cuda", X, X) for fn in (dot, lambda x, w: dot(x, w) + 1))
    assert kernel_hashes(first) == kernel_hashes(second) != set()


@needs_kernels
@pytest.mark.parametrize("devices", [1, 2])
def test_the_background_compiles_the_kernels_that_the_program_has(devices, monkeypatch):
    queued, x = [], jax.ShapeDtypeStruct((256, 136 + 128 * devices), jnp.bfloat16)  # New to JAX.
    monkeypatch.setattr("mxfp._mosaic.compiling.should_precompile", lambda: True)
    monkeypatch.setattr("mxfp._mosaic.compiling._POOL.submit", lambda _, one: queued.append(one))
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices("cpu")[:devices])
    with jax.set_mesh(mesh), jax.enable_x64(True):
        program = lowered(
            lambda x: mxfp.quantized_dot(x, jnp.ones((x.shape[1], 8), x.dtype), device=H100),
            "cuda",
            x.update(sharding=jax.NamedSharding(mesh, jax.P("x"))),
        )
    assert [one.nr_devices for one in queued] == [1] * 4  # Two passes, the flags, the GEMM.
    assert kernel_hashes("".join(one.mlir_module() for one in queued)) == kernel_hashes(program)
