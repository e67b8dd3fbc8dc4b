"""Each GPU's default programs, compiled by XLA and ptxas without that GPU."""

import collections
import functools
import operator
import os

import jax
import jax.numpy as jnp
import pytest

import mxfp
from mxfp import attention
from tests.support import absent_gpu

KIND = os.environ.get("MXFP_TEST_GPU", "")
pytestmark = [pytest.mark.compiles, pytest.mark.skipif(not KIND, reason="it needs MXFP_TEST_GPU")]

IS_HOPPER, IS_BLACKWELL = "H100" in KIND, "B200" in KIND or "RTX PRO" in KIND
WEIGHT_ONLY = "mxfp_weight_only" if IS_HOPPER else "mxfp_ampere_weight_only"
SCALED, FP8, PLAIN = "__cudnn$blockScaledDot", "__cublas$lt$matmul$f8", "__cublas$lt$matmul"


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


@functools.cache
def gpu():
    return absent_gpu.device(KIND)


def counts(launches):
    return collections.Counter(launch.name for launch in launches)


def launched(fn, *types):
    return counts(absent_gpu.launches(gpu(), fn, *types))


def with_gradients(fn):
    def step(cotangent, *operands):
        result, pullback = jax.vjp(fn, *operands)
        return result, pullback(cotangent)

    return step


@functools.cache
def dot_with_gradients(recipe):
    step = with_gradients(functools.partial(mxfp.quantized_dot, recipe=recipe))
    return absent_gpu.launches(gpu(), step, *[bf16(4096, 4096)] * 3)


def test_the_count_of_bytes():
    def program(x, packed):
        return x + 1, x[jnp.arange(8) * 9, jnp.arange(8)].astype("f"), packed.astype(jnp.int8)

    x, packed = bf16(1024, 512), jax.ShapeDtypeStruct((4096,), jnp.int4)
    sizes = sorted(launch.bytes for launch in absent_gpu.launches(gpu(), program, x, packed))
    assert sizes == [8 * 32 + 8 * 4, 2048 + 4096, 2 * 2**20]


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4", "fp8", "fp8_block", "int8"])
def test_a_dot_and_its_gradients_take_three_gemms(recipe):
    if IS_HOPPER and recipe != "nvfp4":
        gemm = "mxfp_gemm"
    elif IS_BLACKWELL and recipe in ("mxfp8", "mxfp4", "nvfp4"):
        gemm = SCALED
    else:
        gemm = FP8 if recipe == "fp8" and "A100" not in KIND else PLAIN
    found, rotations = counts(dot_with_gradients(recipe)), 2 * recipe.endswith("fp4")
    if gemm == PLAIN and recipe.startswith("mx"):  # Only autotuning would give these to cuBLAS.
        assert found.keys() <= {"fusion", PLAIN}
    else:
        assert found[gemm] == 3 + rotations * (gemm == PLAIN)


@pytest.mark.skipif(not IS_BLACKWELL, reason="only Blackwell's GEMM applies block scales")
@pytest.mark.parametrize(
    ("recipe", "megabytes", "others"), [("mxfp8", 480, 14), ("mxfp4", 700, 14), ("nvfp4", 700, 30)]
)
def test_quantizing_for_blackwell_moves_few_bytes(recipe, megabytes, others):
    launches = dot_with_gradients(recipe)
    assert counts(launches)["mxfp_quantize_blocks"] == 3
    assert sum(launch.bytes for launch in launches) <= megabytes * 10**6
    assert len(launches) - counts(launches)[SCALED] <= others


@pytest.mark.skipif(not IS_BLACKWELL, reason="only Blackwell's GEMM applies block scales")
def test_blackwells_pass_computes_its_operand():
    def layer(w, gate, up):
        return (jax.nn.silu(gate) * up) @ w

    found = launched(mxfp.quantize_fn(layer), *[bf16(1024, 1024)] * 3)
    assert found == {"mxfp_quantize_blocks": 2, SCALED: 1, "fusion": 2}  # XLA reorders the scales.


def test_decoding_with_packed_experts():
    w = jax.eval_shape(lambda w: mxfp.quantize(w, "mxfp4", 1), bf16(32, 2880, 2880))
    dot = functools.partial(mxfp.quantized_ragged_dot, recipe=None)
    assert (
        launched(dot, bf16(64, 2880), w, jax.ShapeDtypeStruct((32,), jnp.int32))[WEIGHT_ONLY] == 1
    )


@pytest.mark.skipif(not IS_HOPPER, reason="others loop over dense GEMMs")
def test_experts_and_their_gradients():
    def step(ids, cotangent, x, *others):
        layer = with_gradients(lambda x, *others: mxfp.quantized_moe(x, ids, *others))
        return layer(cotangent, x, *others)

    ids, x, up = jax.ShapeDtypeStruct((2048, 2), jnp.int32), bf16(2048, 1024), bf16(8, 1024, 512)
    found = launched(step, ids, x, x, bf16(2048, 2), up, up, bf16(8, 512, 1024))
    assert (found["mxfp_gemm"], found["mxfp_take_rows"]) == (8, 2)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8", "int8", "int4"])
def test_decoding_with_a_packed_weight(format):
    w = jax.eval_shape(lambda w: mxfp.quantize(w, format, 0), bf16(4096, 14336))
    found = launched(operator.matmul, bf16(16, 4096), w)
    assert found.keys() - {"fusion"} == {WEIGHT_ONLY}


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper's kernel takes quantized tokens")
@pytest.mark.parametrize(
    ("recipe", "head"),
    [("fp8", 64), ("fp8", 128), ("int8", 128), ("nvfp4", 128), ("fp8_block", 128)],
)
def test_a_weight_is_read_in_place_for_quantized_tokens(recipe, head):
    def project(w, x):
        return jnp.einsum("tnh,nhd->td", x, w)

    x = bf16(128, 32, head)
    w = mxfp.quantize_params(project, bf16(32, head, 4096), x, format=recipe)
    found = launched(mxfp.quantize_fn(project, recipe), w, x)
    assert found.keys() - {"fusion", "mxfp_quantize_rows"} == {WEIGHT_ONLY}


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_decoding_from_a_quantized_cache(format):
    def step(q, k, cache):
        cache = cache.append(k, k)
        return attention.cached_attention(q, cache), cache

    cache = jax.eval_shape(lambda: attention.KVCache.create(16, 4096, 8, 128, format))
    found = launched(step, bf16(16, 1, 32, 128), bf16(16, 1, 8, 128), cache)
    assert found.keys() - {"copy", "mxfp_merge"} == {"mxfp_append", "mxfp_decode"}


def test_attention_and_its_gradients():
    step = with_gradients(functools.partial(attention.dot_product_attention, is_causal=True))
    q, k = bf16(1, 4096, 32, 128), bf16(1, 4096, 8, 128)
    found = launched(step, q, q, k, k)
    ours = {"mxfp_flash", "mxfp_flash_query_gradients", "mxfp_flash_key_gradients"}
    cudnn = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
    assert found.keys() >= (ours if IS_HOPPER else cudnn)
