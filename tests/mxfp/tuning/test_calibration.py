"""The scale search and `calibrate`, against slow NumPy versions of both."""

import contextlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp._pytrees import Types
from tests.support import hardware, oracle

pytestmark = pytest.mark.filterwarnings("error")
four_bit = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
rng = np.random.default_rng(0)
K = 64
W = rng.normal(size=(2, K, 8)).astype("f")
# Two sets of inputs, whose channels are correlated in different ways.
XS = (rng.normal(size=(2, 256, K)) * 0.9 ** np.arange(K) @ rng.normal(size=(2, K, K))).astype("f")


def floats(q):
    return oracle.f64(q.dequantize(jnp.float32))


def to_fp4(x, scale):
    return np.clip(x / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(float) * scale


def best_scales(w, format, hessian, heads=1):
    """For each value of a [K, N] matrix. Each head starts a new block."""
    block, scales = {"mxfp4": 32, "nvfp4": 16}[format], np.zeros(w.shape)
    length = len(w) // heads
    for head, i, column in np.ndindex(heads, -(-length // block), w.shape[1]):
        rows = slice(head * length + i * block, head * length + min((i + 1) * block, length))
        x = w[rows, column]
        if format == "mxfp4":
            options = 2.0 ** (np.ceil(np.log2(abs(x).max() / 6)) - np.arange(2))
        else:
            whole = abs(w).max() / (448 * 6)
            code = np.array(abs(x).max() / 6 / whole, ml_dtypes.float8_e4m3fn).view(np.uint8)
            codes = np.minimum(int(code) + np.arange(-2, 7), 126).astype(np.uint8)
            options = codes.view(ml_dtypes.float8_e4m3fn).astype(float) * whole
        errors = [(e := to_fp4(x, s) - x) @ hessian[rows, rows] @ e for s in options]
        scales[rows, column] = options[np.argmin(errors)]
    return scales


def searched(w, format):
    w = oracle.f64(w)
    return to_fp4(w, best_scales(w, format, np.eye(len(w))))


def gptq(w, x, format="mxfp4", heads=1):
    """As the paper has it: the inverse Hessian spreads each error, and then loses that row."""
    w, x = oracle.f64(w).copy(), oracle.f64(x)
    hessian = x.T @ x + 0.01 * np.square(x).sum(0).mean() * np.eye(len(w))
    scales, inverse = best_scales(w, format, hessian, heads), np.linalg.inv(hessian)
    result = np.zeros(w.shape)
    for i in np.argsort(-np.diag(hessian), kind="stable"):
        result[i] = to_fp4(w[i], scales[i])
        w -= np.outer(inverse[:, i], w[i] - result[i]) / inverse[i, i]
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return result


def dot(w, x):
    return x @ w


@four_bit
@pytest.mark.parametrize("sign", [np.abs, np.positive])
def test_the_search_takes_the_best_candidate(format, sign, rng):
    w = sign(rng.normal(size=(72, 16))).astype("f")
    q = mxfp.quantize(w, format, 0, scale_rule="search")
    assert_allclose(floats(q), searched(w, format), rtol=1e-6)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "mxint8"])
def test_the_search_never_has_more_error_at_any_size(format, rng):
    x = rng.standard_t(3, size=(64, 32))
    for size in (1e-30, 1, 1e30):
        w = (x * size).astype("f")
        w[0], w[1, 3] = 0, np.nan
        plain, best = (
            np.square(floats(mxfp.quantize(w, format, scale_rule=rule)) - w).sum(1)
            for rule in ("up", "search")
        )
        assert np.isnan(best[1])
        assert (np.delete(best, 1) <= np.delete(plain, 1) * (1 + 1e-5)).all()
        assert "4" not in format or np.nansum(best) < np.nansum(plain)


@pytest.mark.slow
@four_bit
def test_a_search_recipe_rounds_forward_as_its_name_packs(format, rng):
    name, x, g = f"{format}_search", XS[0, :40], rng.normal(size=(40, 8)).astype("f")
    y, pull_back = jax.vjp(lambda w: mxfp.quantized_dot(x, w, recipe=name), W[0])
    oracle.assert_product(y, searched(x.T, format).T, searched(W[0], format))
    in_8_bits = oracle.fake_quantize(x.T, "mxfp8"), oracle.fake_quantize(g, "mxfp8", 0)
    oracle.assert_product(*pull_back(g), *in_8_bits, 3e-3 if hardware.ON_HOPPER else 1e-5)
    packed = mxfp.quantize_params(dot, W[0], x, format=name)
    assert_allclose(floats(packed), searched(W[0], format), rtol=1e-6)


def test_the_search_needs_8_bit_scales():
    with pytest.raises(ValueError, match="fp8 has f32 scales"):
        mxfp.Quantizer("fp8", "search")


@hardware.needs_kernels
def test_the_hopper_gemm_takes_searched_operands():
    def step(backend):
        recipe = mxfp.Recipe(*[mxfp.Quantizer("mxfp4", "search")] * 3)
        options = {"recipe": recipe, "backend": backend, "device": hardware.H100}
        product, pullback = jax.vjp(
            lambda *xs: mxfp.quantized_dot(*xs, **options), XS[0, :32], W[0]
        )
        return product, *pullback(XS[1, :32, :8])

    with hardware.kernels():
        for actual, wanted in zip(step("hopper"), step("reference"), strict=True):
            assert_allclose(actual, wanted, atol=1e-3 * abs(wanted).max())


@pytest.mark.slow
@four_bit
def test_calibrate_is_gptq_with_weighted_scales(format, rng):
    x = (rng.normal(size=(300, 136)) * 0.97 ** np.arange(136) @ rng.normal(size=(136, 136))).astype(
        "f"
    )
    w = rng.normal(size=(136, 8)).astype("f")
    fitted = floats(mxfp.calibrate(dot, w, [(x[:100],), (x[100:],)], format=format))
    assert_allclose(fitted, gptq(w, x, format), rtol=1e-6)
    assert np.square(x @ (fitted - w)).sum() < 0.5 * np.square(x @ (searched(w, format) - w)).sum()


def scanned(w, xs):
    return lax.map(jax.checkpoint(lambda pair: pair[1] @ pair[0]), (w, xs))


MODELS = {
    "scan": scanned,
    "indexed": lambda w, xs: [xs[1] @ w[1], (w[0].T @ xs[0].T).T],
    "batched": lambda w, xs: jnp.einsum("emk,ekn->emn", xs, w),
    "ragged": lambda w, xs: lax.ragged_dot(xs.reshape(-1, K), w, jnp.array([256, 256])),
    "jit": lambda w, xs: [jax.jit(dot)(w[i], xs[i]) for i in range(2)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("memory", [1.0, float("inf")])
def test_each_matrix_is_fitted_to_its_own_input(name, memory):
    q = mxfp.calibrate(MODELS[name], W, [(XS,)], memory=memory)
    assert_array_equal(floats(q), list(map(gptq, W, XS)))
    assert jax.tree.structure(q) == jax.tree.structure(mxfp.quantize_params(MODELS[name], W, XS))


def test_two_contracted_axes_and_a_cast():
    def heads(w, x):
        return jnp.einsum(
            "mdh,hnd->mn", x.reshape(-1, 2, 32).mT, w.astype(jnp.bfloat16).astype("f")
        )

    w = W[0].reshape(2, 32, 8).transpose(0, 2, 1)
    fitted = floats(mxfp.calibrate(heads, w, [(XS[0],)])).transpose(0, 2, 1)
    assert_array_equal(fitted.reshape(K, 8), gptq(W[0].astype(jnp.bfloat16), XS[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "length", "restarts"), [("mxfp4", 80, 1), ("mxfp4", 40, 2), ("nvfp4", 24, 2)]
)
def test_heads_that_end_inside_a_block(format, length, restarts, rng):
    def project(w, x):
        return jnp.einsum("mhd,hdn->mn", x.reshape(-1, 2, length), w)

    k = 2 * length
    x = np.float32(rng.normal(size=(300, k)) * 0.97 ** np.arange(k) @ rng.normal(size=(k, k)))
    w = rng.normal(size=(2, length, 8)).astype("f")
    q, plain = (
        mxfp.calibrate(project, w, [(x,)], format=format),
        mxfp.quantize_params(project, w, x, format=format),
    )
    assert Types.of(q) == Types.of(plain)
    assert_allclose(floats(q).reshape(k, 8), gptq(w.reshape(k, 8), x, format, restarts), rtol=1e-6)


@pytest.mark.slow
def test_a_set_is_fitted_as_its_concatenation():
    params = {"q": W[0], "k": 5 * W[1]}
    q = mxfp.calibrate(lambda p, x: (x @ p["q"], x @ p["k"]), params, [(XS[0],)], format="nvfp4")
    assert q["q"].tensor_scale == q["k"].tensor_scale
    expected = gptq(np.hstack([*params.values()]), XS[0], "nvfp4")
    assert_allclose(np.hstack([floats(q[name]) for name in params]), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["batched", pytest.param("ragged", marks=pytest.mark.slow)])
def test_padding_is_no_data(name):
    """It may even be NaN. The second expert is left with too few tokens."""
    mask = np.arange(256) < np.array([[200], [40]])
    batches = [(np.where(mask[..., None], XS, np.nan),)]
    with pytest.warns(UserWarning, match=r"\(expert 1\): they saw fewer tokens"):
        q = mxfp.calibrate(MODELS[name], W, batches, masks=[mask])
    assert_array_equal(floats(q), [gptq(W[0], XS[0, :200]), searched(W[1], "mxfp4")])


def test_weights_share_a_hessian_only_if_they_share_the_input(monkeypatch):
    def model(p, xs):
        block = jax.jit(lambda a, b, x: x @ a + x @ b)
        return block(p["a"], p["b"], xs[0]) + block(p["c"], p["d"], xs[1])

    passes, real = [], mxfp._tuning.calibration.sum_over_batches
    monkeypatch.setattr(
        "mxfp._tuning.calibration.sum_over_batches", lambda *a: passes.append(a[3]) or real(*a)
    )
    params = dict(zip("abcd", [*W, *W], strict=True))
    fitted = mxfp.calibrate(model, params, [(XS,)], format={"d": "fp8", ".*": "mxfp4"})
    assert [len(parts) for parts in passes] == [2]
    for name, x in zip("abc", XS[[0, 0, 1]], strict=True):
        assert_array_equal(floats(fitted[name]), gptq(params[name], x))
    assert_array_equal(floats(fitted["d"]), floats(mxfp.quantize(W[1], "fp8", 0)))


@pytest.mark.slow
def test_experts_share_hessians_only_if_they_share_their_groups():
    def model(p, x):
        return [jax.jit(lax.ragged_dot)(x, p[n], jnp.array([n, 256 - n])) for n in p]

    for n, q in mxfp.calibrate(model, {100: W, 150: W}, [(XS[0],)]).items():
        assert_array_equal(floats(q), list(map(gptq, W, np.split(XS[0], [n]))))


@pytest.mark.slow
def test_an_nnx_model():
    with jax.numpy_rank_promotion("allow"):
        model = nnx.Linear(K, 8, rngs=nnx.Rngs(0))
        fitted, expected = mxfp.calibrate(model, [(XS[0],)]), gptq(model.kernel[...], XS[0])
        oracle.assert_product(fitted(XS[1]), oracle.f64(XS[1]), expected)
    assert not isinstance(model.kernel.get_value(), mxfp.QTensor)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (jax.sharding.AxisType.Auto, (P(None, None, "x"), P(None, "x"))),
        (jax.sharding.AxisType.Explicit, (P(None, None, "x"), P())),
        (jax.sharding.AxisType.Explicit, (P(None, "x"), P(None, "x"))),
        (jax.sharding.AxisType.Explicit, (P("x"), P("x"))),
    ],
)
def test_a_sharded_model_stays_sharded(kind, specs):
    def model(p, xs):
        out = None if kind == jax.sharding.AxisType.Auto else jax.NamedSharding(mesh, P())
        return [jnp.einsum("emk,ekn->emn", xs, w, out_sharding=out) for w in p]

    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    w, xs = jax.device_put((W, XS), tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    masks = [np.tile(np.arange(256) < 200, (2, 1))]
    with jax.set_mesh(mesh) if specs[1] else contextlib.nullcontext():
        q, _ = mxfp.calibrate(model, [w, w / 2], [(xs,)], format="nvfp4", masks=masks)
    assert q.values.sharding.is_equivalent_to(w.sharding, 3)
    assert_allclose(floats(q), [gptq(W[i], XS[i, :200], "nvfp4") for i in range(2)], rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "first", "message"),
    [
        (lambda w, xs: scanned(w, xs[:, :9]), False, r"w\[0\], w\[1\]: they saw fewer tokens"),
        (lambda w, xs: lax.ragged_dot(xs[0], w, jnp.array([256, 0])), True, r"w \(expert 1\)"),
        (lambda w, xs: lax.map(lambda i: xs[0] @ w[i], jnp.arange(2)), False, "traced index"),
        (lambda w, xs: xs @ w[::-1], False, "cannot be matched"),
        (lambda w, xs: xs @ w[np.array([1, 0])], False, "cannot be matched"),
    ],
)
def test_what_cannot_be_fitted_is_searched(model, first, message):
    with pytest.warns(UserWarning, match=message):
        q = mxfp.calibrate(lambda p, xs: model(p["w"], xs), {"w": W}, [(XS,)])["w"]
    expected = gptq(W[0], XS[0]) if first else searched(W[0], "mxfp4")
    assert_array_equal(floats(q), [expected, searched(W[1], "mxfp4")])


def test_dead_channels_are_searched_and_the_others_fitted():
    x = XS[0] * (np.arange(K) >= 32)
    with pytest.warns(UserWarning, match="always zero"):
        fitted = floats(mxfp.calibrate(dot, W[0], [(x,)]))
    assert_array_equal(fitted[:32], searched(W[0], "mxfp4")[:32])
    assert_array_equal(fitted, gptq(W[0], x))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([(XS * np.array([1, np.nan], "f")[:, None, None],)], ValueError, r"'w\[1\]' holds NaN"),
        ([], ValueError, "0 batches"),
        ([XS], TypeError, "argument tuples"),
        (iter([(XS,)]), TypeError, "argument tuples"),
        ([(jax.ShapeDtypeStruct(XS.shape, "f"),)], TypeError, "real values"),
    ],
)
def test_bad_input(batches, error, message):
    with pytest.raises(error, match=message):
        mxfp.calibrate(lambda p, xs: scanned(p["w"], xs), {"w": W}, batches)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "mxint8"])
def test_wider_formats_gain_too(format):
    plain, fitted = (
        mxfp.quantize(W[0], format, 0),
        mxfp.calibrate(dot, W[0], [(XS[0],)], format=format),
    )
    before, after = (np.square(XS[0] @ (floats(q) - W[0])).sum() for q in (plain, fitted))
    assert after < before / 2


def test_a_weight_in_a_reference():
    q = mxfp.calibrate(lambda w, x: x @ w[...], jax.new_ref(W[0]), [(XS[0],)])
    assert_array_equal(floats(q), gptq(W[0], XS[0]))


@pytest.mark.parametrize("size", [2.0**-100, 2.0**-65, 2.0**62, 2.0**100])
def test_the_size_of_the_inputs_does_not_matter(size):
    assert_array_equal(floats(mxfp.calibrate(dot, W[0], [(XS[0] * size,)])), gptq(W[0], XS[0]))


@pytest.mark.slow
def test_batches_and_experts_of_very_different_sizes():
    largest = abs(XS[0]).max()
    batches = [0 * XS[0], XS[1] / largest * 2.0**31, XS[0] / largest * 2.0**33, XS[1] * 1e-30]
    fitted = mxfp.calibrate(dot, W[0], [(x,) for x in batches])
    assert_array_equal(floats(fitted), gptq(W[0], np.concatenate(batches)))
    xs = XS * np.float32([2.0**-70, 2.0**70])[:, None, None]
    for model in (
        jnp.matmul,
        lambda x, w: lax.ragged_dot(x.reshape(-1, K), w, np.int32([256] * 2)),
    ):
        fitted = mxfp.calibrate(lambda w, x, model=model: model(x, w), W, [(xs,)])
        assert_array_equal(floats(fitted), list(map(gptq, W, XS)))
