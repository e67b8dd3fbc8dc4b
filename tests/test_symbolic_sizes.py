"""A program that is exported for any number of rows gives what it would for each number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp.attention import dot_product_attention
from tests.support import hardware

ROTATING = mxfp.Recipe("mxfp8", hadamard=32)


def gradients(dot):
    return jax.grad(lambda x, w, **options: dot(x, w, **options).sum(), (0, 1))


def ragged(x, w, **options):
    sizes = jnp.stack([jnp.int32(1), jnp.int32(x.shape[0] - 2)])
    return mxfp.quantized_ragged_dot(x, jnp.stack([w, -w]), sizes, "fp8", **options)


def attention(x, w, **options):
    tokens = x.reshape(1, -1, 4, 64)
    return dot_product_attention(tokens, tokens, tokens, format="fp8", is_causal=True, **options)


PROGRAMS = {
    "quantize": lambda x, w, **options: mxfp.quantize(x, **options).dequantize(),
    "dot": mxfp.quantized_dot,
    "mapped": lambda x, w, **options: jax.vmap(lambda x: mxfp.quantized_dot(x, w, **options))(x),
    "packed": lambda x, w, **options: mxfp.quantized_dot(
        x, mxfp.quantize(w, "mxfp4", 0, backend="reference"), recipe=None, **options
    ),
    "blocks of tokens": gradients(functools.partial(mxfp.quantized_dot, recipe="fp8_block")),
    "rotated tokens": gradients(functools.partial(mxfp.quantized_dot, recipe=ROTATING)),
    "ragged": gradients(ragged),
    "attention": attention,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_number_of_rows(name, rng):
    w = rng.normal(size=(256, 256)).astype("f")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 256"), "f")
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        saved = jax.export.export(jax.jit(PROGRAMS[name]), platforms=["cpu"])(rows, w)
        x = rng.normal(size=(131, 256)).astype("f")
        expected = jax.jit(functools.partial(PROGRAMS[name], backend="reference"))(x, w)
        for a, e in zip(*map(jax.tree.leaves, (saved.call(x, w), expected)), strict=True):
            np.testing.assert_allclose(a, e, atol=1e-4 * np.abs(e).max())


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "mapped"])
def test_hopper_leaves_symbolic_sizes_to_xla(name):
    types = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 256"), "f"),
        np.eye(256, dtype="f"),
    )
    program = functools.partial(PROGRAMS[name], device=hardware.H100)
    assert (
        "mosaic"
        not in jax.export.export(jax.jit(program), platforms=["cuda"])(*types).mlir_module()
    )
    with pytest.raises(ValueError, match="sizes that are not symbolic"):
        jax.export.export(jax.jit(functools.partial(program, backend="hopper")))(*types)
