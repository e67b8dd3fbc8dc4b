"""`linear_cross_entropy`, against a loss in float64."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mxfp
from tests.support import hardware, oracle
from tests.support.oracle import f64

BF16 = jnp.bfloat16


def exact(h, table, labels, weights, softcap=None, logits=None):
    """The losses, and both gradients of their weighted sum."""
    h, table, labels = f64(h).reshape(-1, h.shape[-1]), f64(table), np.ravel(labels)
    h = np.where(labels[:, None] < 0, 0, h)
    z = h @ table.T if logits is None else f64(logits).reshape(len(h), -1)
    z = softcap * np.tanh(z / softcap) if softcap else z
    logs = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    is_label = np.arange(len(table)) == labels[:, None]
    dz = (np.exp(logs) - is_label) * (np.ravel(weights) * (labels >= 0))[:, None]
    dz *= 1 - (z / softcap) ** 2 if softcap else 1
    return -(logs * is_label).sum(1), dz @ table, dz.T @ h


def ours(h, table, labels, weights, **options):
    def run(h, table, labels, weights):
        losses = functools.partial(mxfp.linear_cross_entropy, labels=labels, **options)
        if isinstance(table, mxfp.QTensor):
            value, pullback = jax.vjp(lambda h: losses(h, table), h)
        else:
            value, pullback = jax.vjp(losses, h, table)
        return value, *pullback(weights)

    return jax.jit(run)(h, table, labels, weights)


def draw(rng, tokens=(2, 20), width=64, words=150, dtype=np.float32, spread=2):
    h = jnp.asarray(rng.normal(size=(*tokens, width)), dtype)
    table = jnp.asarray(rng.normal(size=(words, width)) * spread * width**-0.5, dtype)
    labels = np.where(rng.random(tokens) < 0.2, -100, rng.integers(0, words, tokens))
    return h, table, labels.astype(np.int32), rng.normal(size=tokens).astype(np.float32)


def assert_close(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=False):
        np.testing.assert_allclose(f64(a).reshape(e.shape), e, 0, tolerance * np.abs(e).max())


@pytest.mark.parametrize(
    ("tokens", "words", "softcap", "spread"),
    [((2, 20), 150, None, 2), ((3, 211), 7, 3.0, 4), ((), 5, None, 2), ((9,), 40, None, 300)],
    ids=["plain", "capped, in chunks", "one token", "huge logits"],
)
def test_without_a_recipe_it_is_exact(tokens, words, softcap, spread, rng):
    arrays = draw(rng, tokens, words=words, spread=spread)
    actual = ours(*arrays, recipe=None, softcap=softcap)
    assert (actual[0].shape, actual[0].dtype) == (tokens, np.float32)
    assert_close(actual, exact(*arrays, softcap), 1e-4)


@pytest.mark.parametrize(
    ("recipe", "backend", "softcap"),
    [("mxfp8", "reference", None), ("fp8", "tiled", 5.0)]
    + [pytest.param("mxfp8", "scaled_matmul", None, marks=hardware.needs_kernels)]
    + [pytest.param("mxfp8", "hopper", None, marks=hardware.needs_kernels)]
    + hardware.ON_HOPPER
    * [("fp8", "hopper", None), ("fp8_block", "hopper", 5.0), ("mxfp8", "hopper", 5.0)],
)
def test_it_is_the_loss_of_the_quantized_logits(recipe, backend, softcap, rng):
    h, table, *others = draw(rng, *hardware.ON_HOPPER * [(3, 700), 320, 5001], dtype=BF16)
    devices = {"hopper": hardware.H100, "scaled_matmul": "NVIDIA B200"}
    options = {
        "recipe": recipe,
        "backend": backend,
        "device": None if hardware.ON_GPU else devices.get(backend),
    }
    with hardware.kernels() if backend == "hopper" else contextlib.nullcontext():
        actual = ours(h, table, *others, softcap=softcap, **options)
    logits = mxfp.quantized_einsum("btd,vd->btv", h, table, recipe=recipe, backend="reference")
    expected = exact(h, table, *others, softcap, logits)
    assert [x.dtype for x in actual] == [np.float32, BF16, BF16]
    assert_close(actual[:1], expected, 0.005)
    assert_close(actual, expected, 0.08)  # A term of two fp8 factors can be 12% off.
    for a, e in zip(actual, expected, strict=True):
        assert oracle.relative_error(f64(a).reshape(e.shape), e) < 0.025


def test_a_confident_token_keeps_its_small_gradient(rng):
    """The label's term cancels against the softmax's, so neither may be rounded alone."""
    _, table, _, weights = draw(rng, (32,), spread=8)
    labels = rng.integers(0, len(table), 32).astype(np.int32)
    h = table[labels] * 0.25
    logits = mxfp.quantized_einsum("td,vd->tv", h, table)
    losses, by_h, _ = exact(h, table, labels, weights, logits=logits)
    assert np.median(losses) < 1e-2
    actual = ours(h, table, labels, weights)
    np.testing.assert_allclose(actual[0], losses, 1e-3)
    assert (np.linalg.norm(actual[1] - by_h, axis=1) < 0.06 * np.linalg.norm(by_h, axis=1)).all()


def test_a_frequent_word_adds_up_in_float32():
    h, table = jnp.ones((2048, 32), BF16), jnp.zeros((4, 32), BF16)
    arrays = h, table, np.zeros(2048, np.int32), np.ones(2048, np.float32)
    assert_close(ours(*arrays, device="TPU7x"), exact(*arrays), 0.01)


def test_an_ignored_token_reaches_nothing(rng):
    h, table, labels, weights = draw(rng)
    spoiled = ours(
        jnp.where(labels[..., None] < 0, jnp.nan, h), table, labels, weights, recipe=None
    )
    assert_close(spoiled, exact(h, table, labels, weights), 1e-5)
    assert not np.any(spoiled[0][labels < 0])
    assert not np.any(spoiled[1][labels < 0])


@pytest.mark.parametrize("label", [np.int32(150), np.int64(2**32), np.uint32(2**31)])
def test_a_word_past_the_vocabulary_is_refused(label, rng):
    h, table, *_ = draw(rng, (2,))
    with pytest.raises(ValueError, match="only 150 words"):
        mxfp.linear_cross_entropy(h, table, np.array([3, label], label.dtype))


def test_a_traced_word_past_the_vocabulary_gives_nan(rng):
    h, table, _, weights = draw(rng, (2,))
    losses, by_h, _ = ours(h, table, np.int32([3, 150]), weights, recipe=None)
    assert np.isnan(losses).tolist() == np.isnan(by_h).all(1).tolist() == [False, True]


@pytest.mark.parametrize(("format", "recipe"), [("nvfp4", None), ("mxfp4", "mxfp8")])
def test_the_table_may_be_packed(format, recipe, rng):
    h, table, *others = draw(rng)
    packed = mxfp.quantize(table, format)
    logits = mxfp.quantized_einsum("btd,vd->btv", h, packed, recipe=recipe)
    expected = exact(h, packed.dequantize(), *others, logits=logits)
    assert_close(ours(h, packed, *others, recipe=recipe), expected, 0.03 if recipe else 1e-5)


def test_a_straight_through_recipe_differentiates_the_rounded_operands(rng):
    h, table, *others = draw(rng)
    recipe = mxfp.Recipe("mxfp4", straight_through=True)
    rounded = (mxfp.quantize(x, "mxfp4").dequantize() for x in (h, table))
    assert_close(
        ours(h, table, *others, recipe=recipe, softcap=4), exact(*rounded, *others, 4), 1e-5
    )


def test_it_maps_and_runs_inside_a_wrapper(rng):
    h, table, labels, _ = draw(rng)
    wrapped = mxfp.quantize_fn(lambda w, *xs: mxfp.linear_cross_entropy(xs[0], w, xs[1]), "mxfp4")
    expected = mxfp.linear_cross_entropy(h, table, labels)
    np.testing.assert_allclose(jax.vmap(wrapped, (None, 0, 0))(table, h, labels), expected, 1e-5)
    (row,) = mxfp.report(wrapped, table, h, labels).rows
    assert (row.recipe, row.note) == ("mxfp8", "it has a recipe of its own")


def test_the_only_word_is_certain(rng):
    assert not any(np.any(x) for x in ours(*draw(rng, words=1)))


def test_no_tokens_give_no_losses():
    h, table, labels = jnp.ones((2, 0, 8)), jnp.ones((4, 8)), jnp.ones((2, 0), int)
    losses, _, by_table = ours(h, table, labels, jnp.ones((2, 0)))
    assert losses.shape == (2, 0)
    assert not by_table.any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_never_holds_float32_logits(dtype):
    tokens, words = 4093, 8192
    shapes = ((tokens, 32), dtype), ((words, 32), dtype), ((tokens,), "int32")
    step = jax.jit(jax.grad(lambda *xs: mxfp.linear_cross_entropy(*xs).sum(), (0, 1)))
    compiled = step.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 4.3 * tokens * words
    assert not re.search(
        rf"= f32\[(1,)?{tokens},{words}\]\S* (fusion|custom-call|dot)", compiled.as_text()
    )


@pytest.mark.skipif(hardware.ON_GPU, reason="it needs 8 devices")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "device"),
    [("Auto", "TPU7x"), ("Explicit", "TPU7x"), ("Explicit", None), ("Manual", "TPU7x")],
    ids=["Auto", "Explicit", "Explicit, in chunks", "Manual"],
)
def test_the_vocabulary_may_be_sharded(kind, device, rng):
    arrays = draw(rng, (4, 128), words=4 * 96, dtype=BF16)
    expected = [f64(x) for x in ours(*arrays, device=device)]
    axis_type = AxisType.Auto if kind == "Auto" else AxisType.Explicit
    specs = P("data"), P("model"), P("data"), P("data")
    losses = functools.partial(mxfp.linear_cross_entropy, device=device)
    if kind == "Manual":
        losses = jax.shard_map(
            losses,
            in_specs=(P("data"), P(), P("data")),
            out_specs=P("data"),
            axis_names={"data", "model"},
        )
        specs = P("data"), P(), *specs[2:]

    @jax.jit
    def step(h, table, labels, weights):
        value, pullback = jax.vjp(lambda *xs: losses(*xs, labels), h, table)
        return value, *pullback(weights)

    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)):
        arrays = jax.device_put(arrays, specs)
        compiled = step.lower(*arrays).compile()
        assert_close(compiled(*arrays), expected, 0.02)
    if kind != "Manual":
        assert not re.search(r"= \(?\w+\[([\d,]*,)?384[\],]", compiled.as_text())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"table": jnp.ones((8, 5))}, ValueError, "Transpose"),
        ({"table": jnp.ones((0, 8))}, ValueError, "neither 0"),
        ({"labels": jnp.ones((3, 1), int)}, ValueError, r"shape \(3,\)"),
        ({"labels": jnp.ones(3)}, TypeError, "integer"),
        ({"softcap": 0}, ValueError, "positive"),
        ({"recipe": "fp7"}, ValueError, "fp7"),
    ],
)
def test_bad_arguments_are_refused(change, error, words):
    arguments = {"h": jnp.ones((3, 8)), "table": jnp.ones((5, 8)), "labels": jnp.ones(3, int)}
    with pytest.raises(error, match=words):
        mxfp.linear_cross_entropy(**arguments | change)
