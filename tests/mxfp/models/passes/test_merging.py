"""Packed dots that share a launch, and stacks that the kernel reads in place."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mxfp
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels
K, WIDTHS = 256, (144, 32, 272)


def project(weights, x):
    return [x @ w.astype(x.dtype) for w in weights]


def project_by_rows(weights, x):
    return [x @ w.astype(x.dtype).T for w in weights]


def scanned(layer):
    return lambda stacks, x: lax.scan(lambda x, w: (x, layer(w, x)), x, stacks, reverse=True)[1]


def packed(model, weights, x, format, by_rows=False):
    weights = [w.mT if by_rows else w for w in weights]
    return mxfp.quantize_params(model, weights, x, format=format)


def wrapped(model, recipe=None, **options):
    return jax.jit(mxfp.quantize_fn(model, recipe, device=hardware.H100, **options))


def draw(rng, *layers, widths=WIDTHS):
    x = jnp.asarray(rng.uniform(size=(3, K)), jnp.bfloat16)
    return x, [rng.normal(size=(*layers, K, n)).astype(jnp.bfloat16) for n in widths]


def check(products, x, weights, format):
    if format == "nvfp4":  # Weights that read one input share a tensor scale, as one matrix does.
        products, weights = ([np.concatenate(parts, -1)] for parts in (products, weights))
    for product, stack in zip(products, weights, strict=True):
        for y, w in zip(
            product.reshape(-1, len(x), stack.shape[-1]),
            stack.reshape(-1, *stack.shape[-2:]),
            strict=True,
        ):
            oracle.assert_product(y, oracle.f64(x), oracle.fake_quantize(w, format, 0), 4e-3)


CASES = [("mxfp4", False, (2,)), ("fp8", True, ()), ("nvfp4", False, (1,))] + hardware.ON_HOPPER * [
    (format, by_rows, (3,))
    for format in ("mxfp4", "nvfp4", "mxfp8", "fp8", "fp8_block2d")
    for by_rows in (False, True)
]


@pytest.mark.parametrize(("format", "by_rows", "layers"), CASES, ids=str)
def test_each_product_has_its_own_weight(format, by_rows, layers, rng):
    model, (x, weights) = project_by_rows if by_rows else project, draw(rng, *layers)
    model = scanned(model) if layers else model
    stored = packed(model, weights, x, format, by_rows)
    with hardware.kernels():
        check(wrapped(model)(stored, x), x, weights, format)


@pytest.mark.parametrize("format", ["int4"] + hardware.ON_HOPPER * ["nvfp4", "int8"])
def test_ampere_merges_the_layers_of_stacks_too(format, rng):
    model, (x, weights) = scanned(project), draw(rng, 2, widths=(192, 64))
    (operands,) = launches(model, weights, x, format, backend="ampere")
    assert operands.count("tensor<2x") >= 4  # Each weight's values and scales, whole.
    stored = packed(model, weights, x, format)
    with hardware.kernels():
        check(wrapped(model, backend="ampere")(stored, x), x, weights, format)


def launches(model, weights, x, format="mxfp4", **options):
    stored = jax.eval_shape(lambda: packed(model, weights, x, format))
    text = hardware.lowered(wrapped(model, **options), "cuda", stored, x)
    return re.findall(r"@mosaic_gpu\w*\(.* : \((.*)\) ->", text)


def test_one_launch_reads_every_stack_whole(rng):
    x, weights = draw(rng, 5)
    (operands,) = launches(scanned(project), weights, x)
    assert all(f"<5x1x{K // 2}x{n}xui8>" in operands for n in WIDTHS)


@pytest.mark.parametrize("layers", [(), (5,)])
def test_the_report_has_a_row_for_each_merged_dot(layers, rng):
    model, (x, weights) = (
        scanned(project_by_rows) if layers else project_by_rows,
        draw(rng, *layers),
    )
    stored = jax.eval_shape(lambda: packed(model, weights, x, "mxfp4", by_rows=True))
    rows = mxfp.report(wrapped(model), stored, x).rows
    assert [(r.path, r.recipe, r.sizes[2]) for r in rows] == [
        (str(i), "stored mxfp4", n) for i, n in enumerate(WIDTHS)
    ]


def test_only_dots_of_one_format_and_one_input_merge(rng):
    def model(weights, x):
        return project(weights[:3], x), project(weights[3:], -x)

    x, weights = draw(rng, widths=(16, 32, 48, 64))
    assert len(launches(model, weights, x, {"1": "nvfp4", ".*": "mxfp4"})) == 3


def large(rng, *layers):
    """Weights that are large enough to be read in place with quantized tokens."""
    x = jnp.asarray(rng.uniform(size=(70, 2048)), jnp.bfloat16)
    return x, [rng.normal(size=(*layers, 2048, n)).astype(jnp.bfloat16) for n in (2048, 2112)]


@pytest.mark.parametrize(("format", "recipe"), [("mxfp4", "mxfp8"), ("fp8", "fp8")])
def test_quantized_tokens_take_one_pass_and_one_launch(format, recipe, rng):
    x, weights = large(rng, 2)
    _, operands = sorted(launches(scanned(project), weights, x, format, recipe=recipe), key=len)
    assert "f8E4M3FN" in operands
    assert operands.count("tensor<2x1x") >= 4


@pytest.mark.parametrize(
    ("format", "recipe", "by_rows"),
    [("mxfp4", "mxfp8", False)]
    + hardware.ON_HOPPER * [("mxfp4", "mxfp8", True), ("fp8", "fp8", False), ("fp8", "fp8", True)],
)
def test_quantized_tokens_meet_each_layer_of_each_stack(format, recipe, by_rows, rng):
    """Without a Hopper, this is the program for a Hopper as it runs on a CPU."""
    model, (x, weights) = scanned(project_by_rows if by_rows else project), large(rng, 2)
    run, stored = wrapped(model, recipe), packed(model, weights, x, format, by_rows)
    assert "merged_dots" in str(run.trace(stored, x).jaxpr)
    check(run(stored, x), oracle.fake_quantize(oracle.f64(x), recipe), weights, format)


def test_dots_that_round_stochastically_are_not_merged(rng):
    x, weights = large(rng)
    stored = jax.eval_shape(lambda: packed(project, weights, x, "mxfp4"))
    run = wrapped(project, mxfp.Recipe(mxfp.Quantizer("mxfp8", stochastic=True)))
    assert "merged_dots" not in str(run.trace(stored, x).jaxpr)


def test_it_has_a_gradient_and_runs_on_a_cpu_too(rng):
    x, weights = draw(rng, 2)
    stored = packed(model := scanned(project), weights, x, "mxfp8")

    @jax.jit
    def with_gradient(stored, x):
        products, pull_back = jax.vjp(lambda x: wrapped(model)(stored, x), x)
        return products, pull_back(jax.tree.map(jnp.ones_like, products))[0]

    assert "merged_dots" in str(with_gradient.trace(stored, x).jaxpr)
    products, gradient = with_gradient(*jax.device_put((stored, x), jax.devices("cpu")[0]))
    check(products, x, weights, "mxfp8")
    expected = sum(oracle.fake_quantize(w, "mxfp8", 1).sum(axis=(0, 2)) for w in weights)
    assert oracle.relative_error(gradient, np.tile(expected, (3, 1))) < 0.02
