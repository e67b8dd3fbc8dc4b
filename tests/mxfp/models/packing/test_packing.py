import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from numpy.testing import assert_allclose

import mxfp
from mxfp import QTensor, quantize_fn, quantize_params
from tests.support import hardware, oracle

rng = np.random.default_rng(0)
X, W = rng.normal(size=(4, 64)).astype("f"), rng.normal(size=(2, 64, 64)).astype("f") / 8
SIZES = np.array([1, 3], np.int32)


@pytest.fixture(autouse=True)
def settings():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def scanned(w, x):
    return lax.scan(jax.checkpoint(lambda x, w: (x @ w.T, None)), x, w)[0]


def tensor_parallel(w, x):
    mesh = jax.make_mesh(
        (2,), ("n",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    specs = {"in_specs": (jax.P(None, "n"), jax.P("n")), "out_specs": jax.P()}
    return jax.shard_map(lambda x, w: lax.psum(x @ w, "n"), mesh=mesh, **specs)(x, w[0])


USES = {
    "scan": (scanned, -1, "mxfp4"),
    "indexed": (lambda w, x: jax.jit(lambda w: x @ w[1, :, :8])(w), -2, "nvfp4"),
    "heads": (
        lambda w, x: jnp.einsum("bd,ndh->bnh", x, w.reshape(2, 64, 8, 8)[..., 0]),
        -2,
        "fp8_block2d",
    ),
    "merged": (lambda w, x: jnp.tile(x, 2) @ w.reshape(128, 64), -2, "mxfp6"),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x), -2, "fp8"),
    "while": (
        lambda w, x: lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ w[s[0]]), (0, x)
        )[1],
        -2,
        "mxfp8",
    ),
    "experts": (lambda w, x: jnp.einsum("bd,bdn->bn", x, w[np.array([1, 0, 0, 1])]), -2, "mxfp4"),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, SIZES), -2, "mxfp4"),
    "left": (lambda w, x: w[0] @ x.T, -1, "fp8_tensor"),
    "shard_map": (tensor_parallel, -2, "mxfp4"),
    "barrier": (lambda w, x: lax.ragged_dot(*lax.optimization_barrier((x, w)), SIZES), -2, "mxfp4"),
    "device_put": (lambda w, x: x @ jax.device_put(w, jax.memory.Space.Device)[0], -2, "fp8"),
}


@pytest.mark.parametrize("name", USES)
def test_an_unchanged_function_runs_on_packed_weights(name, monkeypatch):
    fn, axis, format = USES[name]
    packed = quantize_params(fn, W, X, format=format)
    assert (packed.axis, packed.format.name) == (axis, format)
    monkeypatch.setattr(mxfp._models.values, "as_floats", assert_floats)
    actual = jax.jit(quantize_fn(fn, None))(packed, X)
    assert_allclose(
        actual, fn(jnp.asarray(oracle.fake_quantize(W, format, axis), "f"), X), atol=1e-5
    )


def test_a_barrier_keeps_gradients_factors_and_the_frozen_weight():
    def fn(w, x):
        x, w = lax.optimization_barrier((x, w * 0.3))
        return jnp.sin(x @ w).sum()

    packed, run = quantize_params(fn, W[0], X, format="mxfp8"), quantize_fn(fn, None)
    floats = jnp.asarray(oracle.fake_quantize(W[0], "mxfp8", 0), "f")
    assert_allclose(jax.jit(jax.grad(run, 1))(packed, X), jax.grad(fn, 1)(floats, X), atol=1e-5)
    assert_allclose(quantize_fn(fn, mxfp.Recipe((None, "mxfp8")))(W[0], X), fn(floats, X), 1e-5)
    with pytest.raises(TypeError, match="frozen"):
        jax.grad(run)(packed, X)


def assert_floats(tree):
    """Stands in for the rewrite's fallback, which would decode the weight."""
    assert not any(
        isinstance(x, QTensor) for x in jax.tree.leaves(tree, lambda x: isinstance(x, QTensor))
    )
    return tree


@pytest.mark.skipif(hardware.ON_GPU, reason="cuBLAS's workspace would hide the weights")
def test_a_stack_is_never_decoded_whole():
    w = jax.eval_shape(
        lambda w: quantize_params(scanned, w, X), jax.ShapeDtypeStruct((256, 64, 64), "float32")
    )
    memory = jax.jit(quantize_fn(scanned, None)).lower(w, X).compile().memory_analysis()
    assert memory.temp_size_in_bytes < w.size


def test_a_tied_embedding_is_packed_only_if_named():
    def model(params, tokens):
        return (params["embed"][tokens] @ params["w"] + params["bias"]) @ params["embed"].T

    params, tokens = {"embed": W[0], "w": W[1], "bias": X[0]}, np.array([3, 5])
    for format, names in ("mxfp4", {"w"}), ({"embed": "nvfp4", ".*": None}, {"embed"}):
        packed = quantize_params(model, params, tokens, format=format)
        assert {name for name, x in packed.items() if isinstance(x, QTensor)} == names
        floats = packed | {name: packed[name].dequantize() for name in names}
        assert_allclose(quantize_fn(model, None)(packed, tokens), model(floats, tokens), atol=1e-5)
    rows = mxfp.report(quantize_fn(model, None), packed, tokens).rows
    assert [(row.recipe, row.backend) for row in rows] == [
        (None, None),
        ("stored nvfp4", "reference"),
    ]
    with pytest.raises(ValueError, match="matches 'bias' can be packed"):
        quantize_params(model, params, tokens, format={"bias": "fp8"})


def test_the_input_gradient_uses_the_decoded_weight():
    q = mxfp.quantize(W[0], "mxfp4", axis=0)
    gradient = jax.grad(lambda x: quantize_fn(lambda w, x: x @ w, None)(q, x).sum())(X)
    assert_allclose(gradient[0], oracle.fake_quantize(W[0], "mxfp4", 0).sum(axis=1), atol=1e-5)


def test_lora_on_a_packed_nnx_model():
    model = nnx.LoRALinear(64, 64, lora_rank=2, rngs=nnx.Rngs(0))
    packed = quantize_params(model, X, format={"kernel": "mxfp4"})
    model.kernel[...] = oracle.fake_quantize(model.kernel[...], "mxfp4", 0).astype("f")
    step = nnx.jit(nnx.grad(lambda model: jnp.square(model(X)).sum()))
    actual, expected = step(packed), step(model)
    assert set(actual) == {"bias", "lora"}
    assert_allclose(actual["lora"]["lora_b"][...], expected["lora"]["lora_b"][...], atol=1e-4)


def test_an_nnx_stack_under_scan():
    class Stack(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W))

        def __call__(self, x):
            axes = nnx.StateAxes({nnx.Param: 0}), nnx.Carry
            return nnx.scan(lambda self, x: x @ self.w[...], in_axes=axes, out_axes=nnx.Carry)(
                self, x
            )

    packed, (first, second) = quantize_params(Stack(), X), oracle.fake_quantize(W, "mxfp4", 1)
    for call in (packed, functools.partial(nnx.jit(lambda model, x: model(x)), packed)):
        assert_allclose(call(X), X @ first @ second, atol=1e-5)
        assert isinstance(packed.w.get_value(), QTensor)
        assert not nnx.state(packed, nnx.Param)


def test_linen():
    model = linen.DenseGeneral(8, axis=(1, 2))
    x = X.reshape(4, 2, 32)
    variables = model.init(jax.random.key(0), x)
    packed = quantize_params(model, variables, x, format="nvfp4")
    expected = X @ oracle.fake_quantize(variables["params"]["kernel"].reshape(64, 8), "nvfp4", 0)
    assert_allclose(mxfp.quantize_model(model, None).apply(packed, x), expected, atol=1e-5)


@hardware.needs_kernels
def test_the_report_reads_the_plan_of_the_operands_that_arrive():
    def layers(params, x):
        return x @ params["w"], x[:, :40] @ params["w"][8:48]

    x, w = (jax.ShapeDtypeStruct((n, 4096), jnp.bfloat16) for n in (4, 4096))
    packed = {"w": jax.eval_shape(lambda w: mxfp.quantize(w, "mxfp4", 0), w)}
    rows = mxfp.report(mxfp.quantize_fn(layers, None, device=hardware.H100), packed, x).rows
    # The slice cuts blocks, so that weight is dequantized.
    assert [(row.recipe, row.backend) for row in rows] == [("stored mxfp4", "hopper"), (None, None)]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
@pytest.mark.parametrize("spec", ["etd,edf->etf", "td,edf->etf", "etd,efd->etf", "td,efd->etf"])
def test_each_expert_of_an_einsum_has_its_own_tensor_scale(spec, format):
    def experts(w, x):
        return jnp.einsum(spec, x, w)

    w, x = W * np.float32([1e6, 1])[:, None, None], np.stack([X, -X]) if spec[0] == "e" else X
    rounded = np.stack([oracle.fake_quantize(each, format, int("efd" in spec)) for each in w])
    actual = quantize_fn(experts, None)(quantize_params(experts, w, x, format=format), x)
    for ours, expected in zip(actual, np.einsum(spec, x, rounded), strict=True):
        assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
