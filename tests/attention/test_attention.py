import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import mxfp
from mxfp.attention import (
    KVCache,
    block_scores,
    cached_attention,
    dot_product_attention,
    explain,
    select_blocks,
)
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.oracle import relative_error

Q, K, V = (
    np.random.default_rng(i).normal(size=(2, 9, n, 32)).astype("f") for i, n in enumerate((4, 2, 2))
)
LARGE = jax.ShapeDtypeStruct((1, 512, 2, 128), jnp.bfloat16)


@pytest.fixture(autouse=True)
def exact_products(request):
    with jax.default_matmul_precision(None if "hopper" in request.node.name else "highest"):
        yield


def test_it_stands_in_for_jax_nn():
    options = {
        "bias": Q[0, :, 0, :9],
        "mask": np.arange(9) != 4,
        "is_causal": True,
        "local_window_size": 3,
        "query_seq_lengths": np.array([9, 5], np.int32),
        "key_value_seq_lengths": np.array([8, 9], np.int32),
    }
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        expected = jax.nn.dot_product_attention(Q, K, V, **options)
    assert_allclose(dot_product_attention(Q, K, V, format=None, **options), expected, atol=1e-5)


def test_vmap_and_quantized_operands():
    expected = oracle.attention(Q, K, V, "mxfp8")
    attend = functools.partial(dot_product_attention, format="mxfp8")
    assert_allclose(jax.vmap(attend)(Q, K, V), expected, atol=1e-5)
    k, v = mxfp.quantize(K - K[:, :1]), mxfp.quantize(V)
    assert_allclose(jax.jit(lambda: attend(Q, k, v, backend="reference"))(), expected, atol=1e-5)


def test_empty_operands():
    assert dot_product_attention(Q[:, :0], K, V).shape == (2, 0, 4, 32)
    assert not dot_product_attention(Q, K[:, :0], V[:, :0]).any()


def test_a_hadamard_rotation_lowers_the_error_on_real_activations():
    real = np.load(pathlib.Path(__file__).parents[1] / "data/smollm2_attention.npz")
    q, k, v = (real[name].astype("f") for name in "qkv")
    plain, rotated = (
        relative_error(
            dot_product_attention(q, k, v, format="mxfp8", hadamard=h), oracle.attention(q, k, v)
        )
        for h in (False, True)
    )
    assert rotated < 0.9 * plain


def test_memory_is_linear_in_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 32), jnp.float32)
        gradient = jax.grad(lambda x: dot_product_attention(x, x, x, is_causal=True).sum())
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**16) < 2**16 * 32 * 4 * 16


@pytest.mark.parametrize(
    ("kind", "kv_heads"), [(AxisType.Auto, 2), (AxisType.Explicit, 2), (AxisType.Explicit, 1)]
)
def test_sharding_over_batch_and_heads(kind, kv_heads):
    def step(q, k, v):
        out, pull_back = jax.vjp(functools.partial(dot_product_attention, is_causal=True), q, k, v)
        return out, *pull_back(out)

    operands = Q, K[:, :, :kv_heads], V[:, :, :kv_heads]
    out = oracle.attention(*operands, "fp8", is_causal=True)
    expected = out, *oracle.attention(*operands, "fp8", out, is_causal=True)[:3]
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("b", "n"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    ):
        sharded = [
            jax.device_put(x, jax.P("b", None, "n" if x.shape[2] > 1 else None)) for x in operands
        ]
        compiled = jax.jit(step).lower(*sharded).compile()
        results = compiled(*sharded)
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert results[0].sharding.is_equivalent_to(sharded[0].sharding, 4)
    for actual, wanted in zip(results, expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-4)


def test_a_cache_follows_an_explicit_sharding():
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("b", "n"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4])
    ):
        q, k, v = jax.device_put((Q, K, V), jax.P("b", None, "n"))
        cache = KVCache.create(2, 16, 2, 32).append(k, v)
        out = cached_attention(q, cache)
    assert cache.stored_keys.values.addressable_shards[0].data.shape[:2] == (1, 1)
    assert_allclose(out, oracle.attention(Q, K, V, "fp8", is_causal=True), atol=1e-5)


@hardware.needs_kernels
def test_hopper_is_explained_and_lowered():
    plan = explain(LARGE, LARGE, LARGE, 1.0, softcap=30, device=hardware.H100)
    assert (plan.backend, plan.declined["hopper"]) == ("tiled", "its kernels have no bias")
    assert "slow" in plan.method
    assert "slow" not in explain(LARGE, LARGE, LARGE, device="TPU v6e").method
    attend = functools.partial(dot_product_attention, is_causal=True, device=hardware.H100)
    gradient = jax.grad(lambda x: attend(x, x, x).sum())
    text = hardware.lowered(gradient, "cuda", LARGE.update(shape=(1, 9, 2, 64)))
    for kernel in "round_tiles", "flash", "flash_query_gradients", "flash_key_gradients":
        assert f"mxfp_{kernel}" in text
    assert "mosaic" not in hardware.lowered(gradient, "tpu", LARGE)
    cache = jax.eval_shape(lambda: KVCache.create(1, 4096, 2, 128, "nvfp4"))
    decode = functools.partial(cached_attention, device=hardware.H100)
    assert "mxfp_decode" in hardware.lowered(
        decode, "cuda", LARGE.update(shape=(1, 1, 8, 128)), cache
    )


@hardware.needs_kernels
@pytest.mark.parametrize("device", ["A100", "A10", "L40S", "B200", "RTX PRO 6000"])
def test_other_nvidia_gpus_read_a_cache_on_ampere(device):
    cache = jax.eval_shape(lambda: KVCache.create(1, 4096, 2, 128))
    for length, precision, backend in (
        (1, None, "ampere"),
        (999, None, "ampere"),
        (1, "highest", "tiled"),
    ):
        q = jax.ShapeDtypeStruct((1, length, 8, 128), jnp.float32)
        with jax.default_matmul_precision(precision):
            assert explain(q, cache, device=device).backend == backend


@hardware.needs_kernels
def test_hopper_decodes_from_a_latent():
    cache = KVCache.create(2, 300, 1, 576, value_dim=512, values_in_keys=True)
    q, options = jnp.ones((2, 1, 16, 576), jnp.bfloat16), {"device": hardware.H100}

    def loss(q):
        return cached_attention(q, cache, query_format=None, **options).sum()

    assert "mxfp_decode" in hardware.lowered(jax.grad(loss), "cuda", q)
    assert "64 heads at once" in explain(q.repeat(17, axis=1), cache, **options).method
    assert explain(q.repeat(17, axis=1), cache, device="NVIDIA A100").backend == "tiled"


@hardware.needs_kernels
@jax.enable_x64()
def test_hopper_lowers_the_sparse_and_weight_only_kernels_even_with_x64():
    def step(x, w):
        options = {"backend": "hopper", "device": hardware.H100}
        index = mxfp.quantized_dot(x[0, :, 0], w, recipe=None, **options)
        scores = block_scores(x[:, :1], index[None], block_size=32, **options)
        return select_blocks(scores, 4, 16, **options)

    text = hardware.lowered(
        step, "cuda", LARGE, mxfp.quantize(jnp.ones((128, 128), jnp.bfloat16), "mxfp4", 0)
    )
    assert all(f"mxfp_{name}" in text for name in ("weight_only", "block_scores", "select"))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"q": Q[:, :, :3]}, ValueError, "multiple"),
        ({"v": V[:, :4]}, ValueError, "same batch, length"),
        ({"k": K.astype(int)}, TypeError, "float"),
        ({"k": mxfp.quantize(K, axis=1)}, ValueError, "along head_dim"),
        ({"mask": np.ones((9, 9))}, TypeError, "bias="),
        ({"bias": np.ones((3, 9, 9))}, ValueError, r"\(2, 4, 9, 9\)"),
        ({"sinks": np.ones(2)}, ValueError, "4 heads"),
        ({"softcap": -1}, ValueError, "softcap=-1"),
        ({"local_window_size": (-1, 0)}, ValueError, "local_window_size=-1"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "3 entries"),
        ({"segment_ids": (0, 0, 1)}, ValueError, "3 entries"),
        ({"query_seq_lengths": np.ones(3, int)}, ValueError, r"\(2,\)"),
        ({"format": "fp8_block2d"}, ValueError, "between tokens"),
        ({"backend": "xla"}, ValueError, "tiled"),
        ({"backend": "cudnn", "device": "cpu"}, ValueError, "cannot run this"),
        ({"backend": "hopper", "device": "cpu"}, ValueError, "sm90"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        dot_product_attention(**{"q": Q, "k": K, "v": V} | options)


def test_64_bit_lengths_do_not_wrap_and_64_bit_ids_stay_apart():
    ids = np.arange(18).reshape(2, 9) // 4
    wide = {"segment_ids": ids + 2**40, "key_value_seq_lengths": np.full(2, 2**32)}
    np.testing.assert_array_equal(
        dot_product_attention(Q, K, V, **wide),
        dot_product_attention(Q, K, V, segment_ids=ids, key_value_seq_lengths=np.full(2, 9)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"sinks": np.ones(4, "f"), "segment_ids": np.arange(18).reshape(2, 9) // 4},
        {"mask": np.arange(9) > 2, "key_value_seq_lengths": np.array([5, 9])},
        {"blocks": np.zeros((2, 9, 1, 1), int), "block_size": 4},
    ],
)
def test_x64_changes_no_result_or_gradient(options):
    def step():
        attend = functools.partial(dot_product_attention, backend="tiled", **options)
        out, pull_back = jax.vjp(attend, Q, K, V)
        return out, *pull_back(out)

    with jax.enable_x64():  # Strict promotion is on, so a stray int64 index raises.
        results = step()
    for actual, expected in zip(results, step(), strict=True):
        assert_allclose(actual, expected, atol=1e-5, strict=True)


@hardware.needs_kernels
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_trace_for_hopper_saves_only_its_operands_and_still_runs_on_a_cpu(format, rng):
    operands = jax.device_put(rng.normal(size=(3, 1, 40, 2, 64)).astype("f"), jax.devices("cpu")[0])

    def pull_back(device, operands):
        attend = functools.partial(dot_product_attention, format=format, device=device)
        return jax.vjp(attend, *operands)[1]

    saved = jax.tree.leaves(jax.eval_shape(functools.partial(pull_back, hardware.H100), operands))
    large = sorted(str(x.dtype) for x in saved if x.shape == operands.shape[1:])
    assert large == ["float32"] * 4  # The result, and q, k and v, which the kernels round.
    gradients = jax.jit(lambda device, x: pull_back(device, x)(x[0]), static_argnums=0)
    np.testing.assert_array_equal(gradients(hardware.H100, operands), gradients("cpu", operands))


@pytest.mark.parametrize("format", ["fp8", None])
@pytest.mark.parametrize("operand", range(3))
def test_a_second_derivative_is_refused(operand, format):
    def loss(*qkv):
        return (dot_product_attention(*qkv, format=format) ** 2).sum()

    with pytest.raises(TypeError, match="no second one"):
        jax.grad(lambda *qkv: jax.grad(loss, operand)(*qkv).sum(), operand)(Q, K, V)
