"""The cuDNN back end. Without a GPU, a stand-in for its kernels checks the code around them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp import _compat
from mxfp.attention import KVCache, dot_product_attention, explain
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.oracle import f64, relative_error

A100 = "NVIDIA A100"
HAS_CUDNN = hardware.ON_GPU and float(jax.devices()[0].compute_capability) >= 8
attend = functools.partial(
    dot_product_attention, format=None, backend="cudnn", device=None if HAS_CUDNN else hardware.H100
)


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def types(length=256, keys=256, dims=(64, 64), dtype=jnp.bfloat16, batch=2):
    shapes = (length, 4, dims[0]), (keys, 2, dims[0]), (keys, 2, dims[1])
    return [array(batch, *shape, dtype=dtype) for shape in shapes]


MASK, IDS = array(256, 256, dtype=bool), array(2, 256, dtype=jnp.int32)
LENGTHS, SINKS = array(2, dtype=jnp.int32), array(4)


@pytest.mark.parametrize(
    ("operands", "options", "reason"),
    [
        (types(), {"is_causal": True, "local_window_size": 9, "sinks": SINKS}, None),
        (types(77, 99, dtype=jnp.float16), {"query_seq_lengths": LENGTHS, "device": A100}, None),
        (types(dims=(256, 256)), {}, None),
        (types(dims=(192, 128)), {}, None),
        (types(dtype=jnp.float32), {"format": "mxfp4"}, None),
        (types(), {"mask": MASK, "segment_ids": IDS, "local_window_size": 9}, None),
        (types(2**15, 2**15), {"bias": array(4, 2**15, 2**15)}, None),
        (types(2**15, 2**15), {"bias": array(4, 1, 2**15)}, "would add 8.0 GiB"),
        (types(), {"device": "NVIDIA T4"}, "sm80"),
        (types(), {"device": "AMD MI300X"}, "NVIDIA"),
        (types(), {"device": "cuda"}, "known to be"),
        (types(dtype=jnp.float32), {}, "not float32"),
        (types(dims=(256, 256)), {"device": A100}, "up to 128"),
        (types(dims=(128, 64)), {}, "one width"),
        (types(dims=(20, 20)), {}, "multiple of 8"),
        (types(length=1), {}, "more than one query"),
        (types(batch=2**16), {}, "at most 65535"),
        (types(keys=99), {"bias": array(99)}, "even lengths"),
        (types(), {"softcap": 30}, "softcap"),
        (types(), {"scale": -1}, "positive scale"),
        (types(), {"blocks": array(2, 256, 1, 1, dtype=jnp.int32)}, "blocks"),
        (types(), {"segment_ids": IDS}, "segment_ids"),
        (types(), {"local_window_size": 9}, "not causal"),
        (types(), {"sinks": SINKS, "bias": array(256)}, "not both"),
    ],
)
def test_what_it_takes(operands, options, reason):
    plan = explain(*operands, **{"format": None, "device": hardware.H100, **options})
    assert ("cudnn" in plan.able) == (reason is None)
    assert reason is None or reason in plan.declined["cudnn"]


def test_it_declines_a_cache():
    cache = jax.eval_shape(lambda: KVCache.create(2, 256, 2, 64, None))
    assert "caches" in explain(types()[0], cache, device=hardware.H100).declined["cudnn"]


@pytest.mark.parametrize(("shape", "source"), [((4, 1, 256), "second"), ((2, 1, 1, 256), "tiled")])
def test_it_says_what_gives_the_gradient_of_a_bias(shape, source):
    plan = explain(*types(), array(*shape), format=None, backend="cudnn", device=hardware.H100)
    assert re.search(f"gradient.*{source}", plan.method)


def with_gradients(fn):
    def step(cotangent, *operands):
        out, pullback = jax.vjp(fn, *operands)
        return out, *pullback(cotangent)

    return step


def test_plain_operands_meet_only_the_forward_kernel():
    fn = functools.partial(attend, is_causal=True, local_window_size=9, device=hardware.H100)
    text = hardware.lowered(with_gradients(fn), "cuda", types()[0], *types())
    # The backward pass has three branches, and the last computes the result again.
    kernels = re.findall(r"__cudnn\$fmhaSoftmax(\w*)", text)
    assert kernels == ["", "Backward", "Backward", "", "Backward"]
    assert len(re.findall(r"sliding_window_length\W+(?:22: )?10\b", text)) == 5
    # The transposes only name the layout in which the kernels write.
    others = set(re.findall(r"stablehlo\.(\w+).*x64xbf16>", hardware.lowered(fn, "cuda", *types())))
    assert others <= {"custom_call", "transpose", "optimization_barrier"}


def test_it_lowers_under_vmap_with_every_operand():
    def fn(q, k, v, bias):
        options = {"key_value_seq_lengths": jnp.array([3, 200]), "device": hardware.H100}
        return jax.vmap(lambda q: attend(q, k, v, bias, is_causal=True, **options))(q)

    q, k, v = types(dims=(192, 128))
    operands = array(3, 2, 256, 4, 128), array(3, *q.shape), k, v, array(256)
    text = hardware.lowered(with_gradients(fn), "cuda", *operands)
    assert text.count("__cudnn$fmhaScaleBiasSoftmax") == text.count("PADDING_CAUSAL") == 5
    assert text.count("stablehlo.case") == 1  # Only one branch runs.


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs 4 devices")
def test_each_device_runs_its_own_shard():
    fn = with_gradients(functools.partial(attend, device=hardware.H100))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        q, k, v = (x.update(sharding=jax.P("x", None, "y")) for x in types())
        text = hardware.lowered(fn, "cuda", q, q, k, v)
    assert len(re.findall(r"__cudnn.*: \(tensor<1x256x2x64xbf16>", text)) == 5


def _logits(operands, scale, is_causal, window):
    """Also q, k and v for each query head, and which of their tokens are within the lengths."""
    assert operands.bias is None or operands.bias.dtype == operands.q.dtype
    q, k, v = (x.astype(jnp.float32) for x in operands[:3])
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    rows, columns = np.arange(q.shape[1]), np.arange(k.shape[1])
    lengths = operands.lengths or (np.array([len(rows)]), np.array([len(columns)]))
    queries, keys = (at[None] < n[:, None] for at, n in zip((rows, columns), lengths, strict=True))
    behind = rows[:, None] - columns
    seen = ((behind >= 0) | (not is_causal)) & (behind < (window or np.inf))
    logits = jnp.einsum("btnh,bsnh->bnts", q, k) * scale
    logits += 0 if operands.bias is None else operands.bias.astype(jnp.float32)
    logits = jnp.where(seen[None, None] & keys[:, None, None], logits, -jnp.inf)
    return logits, q, k, v, queries, keys


def _written(x, where, dtype):
    return jnp.where(where[..., None, None], x, jnp.nan).astype(dtype)


def _narrowed(x, operands):
    """As the tensor cores take it."""
    return jax.lax.reduce_precision(x, 8, jnp.finfo(operands.q.dtype).nmant)


def _forward(operands, **options):
    logits, _, _, v, queries, _ = _logits(operands, **options)
    weights = jnp.exp(logits - logits.max(axis=3, keepdims=True))
    out = jnp.einsum("bnts,bsnh->btnh", _narrowed(weights, operands), v)
    out /= weights.sum(axis=3).mT[..., None]
    lse = jnp.where(queries[:, None], jax.nn.logsumexp(logits, axis=3), jnp.nan)
    return _written(out, queries, operands.q.dtype), lse


def _backward(operands, out, lse, cotangent, with_bias=False, **options):
    logits, q, k, v, queries, keys = _logits(operands, **options)
    weights, pull = jnp.exp(logits - lse[..., None]), cotangent.astype(jnp.float32)
    mean = (pull * out.astype(jnp.float32)).sum(3).mT[..., None]
    each = weights * (jnp.einsum("btnh,bsnh->bnts", pull, v) - mean)
    each, weights = _narrowed(each, operands), _narrowed(weights, operands)
    d_q = jnp.einsum("bnts,bsnh->btnh", each * options["scale"], k)
    d_k, d_v = (
        jnp.einsum("bnts,btnh->bsnh", x, y).reshape(*operands.k.shape[:3], -1, y.shape[3]).sum(3)
        for x, y in ((each * options["scale"], q), (weights, pull))
    )
    gradients = [_written(*x, out.dtype) for x in ((d_q, queries), (d_k, keys), (d_v, keys))]
    return gradients + [each.sum(0, keepdims=True).astype(out.dtype)] * with_bias


def stand_in_for_cudnn(monkeypatch):
    """The stand-ins read the padding of their operands, and leave NaN in that of their results."""
    if not HAS_CUDNN:
        monkeypatch.setattr(_compat, "cudnn_attention", _forward)
        monkeypatch.setattr(_compat, "cudnn_attention_backward", _backward)


@pytest.fixture
def _kernels(monkeypatch):
    stand_in_for_cudnn(monkeypatch)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def lengths(queries, keys):
    return {"query_seq_lengths": np.array(queries), "key_value_seq_lengths": np.array(keys)}


def case(name, operands, is_quick=False, **options):
    marks = () if is_quick or hardware.ON_GPU else pytest.mark.slow
    return pytest.param(operands, options, id=name, marks=marks)


CAUSAL = {"is_causal": True}
WINDOW = CAUSAL | {"local_window_size": (40, 0)}
# Some queries see no key, and the others none of the first tile.
SPARSE = (normal(2, 1, 256, 256) > 0) & (np.arange(256) >= 128) & (np.arange(256)[:, None] % 7 > 0)
# It needs more than 16 bits, until each row's maximum is taken from it.
ALIBI = np.float32([0.7, 0.3, 0.1, 0.01])[:, None, None] * np.arange(3000, 3256, dtype=np.float32)
CASES = [
    case("causal", types(), **CAUSAL),
    case("odd-float16", types(77, 203, dtype=jnp.float16)),
    case("window-sinks", types(333, 333), sinks=normal(4) + 3, **WINDOW),
    case("fewer-queries", types(70, 300), **CAUSAL),
    case("fewer-keys", types(300, 70), **WINDOW),
    case("lengths", types(batch=3), **lengths([100, 0, 999], [130, 5, 0])),
    case("lengths-window", types(), True, **lengths([250, 30], [100, 200]), **WINDOW),
    case("heads-256", types(dims=(256, 256)), bias=normal(256, 256), **CAUSAL),
    case("latent", types(dims=(192, 128)), **CAUSAL),
    case("fp8-from-float32", types(dtype=jnp.float32), format="fp8", **CAUSAL),
    case("mask-sinks", types(), True, mask=SPARSE, sinks=normal(4)),
    case("mask-float16", types(dtype=jnp.float16), mask=SPARSE),
    case("mask-segments", types(), mask=SPARSE, segment_ids=np.tile(np.arange(256) // 99, (2, 1))),
    case("alibi", types(), True, bias=ALIBI, **CAUSAL),
    case("shared-bias", types(), bias=normal(1, 4, 256, 256)),
    case("whole-bias", types(70, 202), bias=normal(2, 4, 70, 202), local_window_size=50),
    case("bias-lengths", types(), bias=normal(2, 1, 1, 256), **lengths([99, 256], [200, 31])),
    case("infinite-bias", types(), bias=np.where(SPARSE, np.float32(0), -np.inf)),
]


@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize(("operands", "options"), CASES)
def test_results_and_gradients(rng, operands, options):
    if HAS_CUDNN and not hardware.ON_HOPPER and operands[0].shape[3] > 128:
        pytest.skip("it needs an sm90 GPU")
    q, k, v = (rng.normal(size=x.shape).astype(x.dtype) for x in operands)
    cotangent = rng.normal(size=(*q.shape[:3], v.shape[3])).astype(q.dtype)
    expected = oracle.attention(q, k, v, **options)
    *gradients, bias, sinks = oracle.attention(q, k, v, cotangent=cotangent, **options)
    for x, name in (q, "query"), (k, "key_value"), (v, "key_value"):
        for row, length in enumerate(options.get(f"{name}_seq_lengths", ())):
            x[row, length:] = np.nan
    learned = {name: options[name] for name in ("bias", "sinks") if name in options}
    step = with_gradients(lambda q, k, v, learned: attend(q, k, v, **options | learned))
    *results, by_name = jax.jit(step)(cotangent, q, k, v, learned)
    for actual, exact in zip(results, (expected, *gradients), strict=True):
        assert actual.dtype == q.dtype
        assert relative_error(actual, exact) < 0.012
        np.testing.assert_array_less(np.abs(f64(actual) - exact), 0.03 * np.abs(exact).max())
    assert not f64(results[0])[~expected.any(axis=3)].any()
    if "bias" in learned:
        shape = (1,) * (4 - learned["bias"].ndim) + learned["bias"].shape
        exact = bias.sum(tuple(i for i, n in enumerate(shape) if n == 1))
        assert relative_error(by_name["bias"].reshape(exact.shape), exact) < 0.02
    if "sinks" in learned:
        assert relative_error(by_name["sinks"], sinks) < 0.03


@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize("bias", [-1e9, pytest.param(-3e38, marks=pytest.mark.slow)])
def test_a_huge_bias_leaves_uniform_weights(rng, bias):
    q, k, v = (rng.normal(size=(1, n, 1, 64)).astype(jnp.bfloat16) for n in (2, 8, 8))
    step = with_gradients(functools.partial(attend, bias=np.full((2, 8), bias, np.float32)))
    out, d_q, d_k, d_v = jax.jit(step)(np.ones_like(q), q, k, v)
    np.testing.assert_allclose(f64(out)[0, 0], f64(v)[0].mean(0), atol=0.01)
    np.testing.assert_allclose(f64(d_v), 2 / 8, rtol=0.01)
    assert np.isfinite(f64(d_q)).all()
    assert np.isfinite(f64(d_k)).all()


@pytest.mark.skipif(not HAS_CUDNN, reason="it needs an sm80 GPU")
def test_vmap_over_the_queries_alone(rng):
    q, k, v = (rng.normal(size=x.shape).astype(x.dtype) for x in types())
    outs = jax.vmap(lambda q: attend(q, k, v, mask=SPARSE))(np.stack([q, -q]))
    assert relative_error(outs[1], oracle.attention(-q, k, v, mask=SPARSE)) < 0.012


def test_an_export_passes_it_over():
    attend = jax.jit(functools.partial(dot_product_attention, format=None, device=A100))
    assert "__cudnn" in hardware.lowered(attend, "cuda", *types())
    assert "__cudnn" not in jax.export.export(attend, platforms=["cuda"])(*types()).mlir_module()
