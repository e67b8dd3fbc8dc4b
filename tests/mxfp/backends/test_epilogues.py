"""The Hopper GEMM's epilogues, against the same functions of the plain kernel's product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp._numerics.producers import Producer
from mxfp.backends.hopper.tiling import TILINGS
from mxfp.backends.hopper.walks import Dense, GroupedRows
from mxfp.backends.problem import Epilogue, Output
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels
BOTH = Output(0), Output(1), Output(0, "amax"), Output(1, "amax")
# A function of the product and of inputs, whether each of those is whole, and the outputs.
CASES = {
    "two tiles": (lambda p, a, b: (p * a + b, 50 - p * p * b * b), [True, True], BOTH),
    "a tile and a vector": (lambda p, a, v: (p, a * p + v), [True, False], BOTH[::3]),
    "no input": (lambda p: (p + 1,), [], BOTH[::2]),
}
SHAPES = [(TILINGS[0], 70, 200, 256), (TILINGS[1], 130, 72, 128), (TILINGS[3], 5, 131, 130)]
SHAPES += hardware.ON_HOPPER * [(tiling, 4001, 3000, 640) for tiling in TILINGS]


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (case, shape)
        for i, case in enumerate(CASES)
        for j, shape in enumerate(SHAPES)
        if hardware.ON_HOPPER or i == j
    ],
)
def test_an_epilogue_gives_the_function_of_the_product(case, shape, rng):
    from mxfp.backends.hopper.gemm import gemm
    from mxfp.backends.hopper.gemm_block import Config, Side

    (fn, are_whole, outputs), (tiling, m, n, k) = CASES[case], shape

    def draw(*shape, dtype=jnp.bfloat16):
        """Small integers, with which every step is exact."""
        return jnp.asarray(rng.integers(-1, 2, (1, *shape)), np.float32).astype(dtype)

    lhs, rhs = (
        Side(draw(rows, k, dtype=jnp.float8_e4m3fn), jnp.ones((1, 1, rows))) for rows in (m, n)
    )
    inputs = [draw(m if is_whole else 1, n) for is_whole in are_whole]
    if inputs:
        inputs[0] = inputs[0].at[0, m - 1, 3].set(jnp.nan)
    scalars = [jax.ShapeDtypeStruct((), jnp.bfloat16)] * (1 + len(inputs))
    epilogue = Epilogue(tuple(inputs), Producer.of(fn, *scalars), 0, outputs)
    with hardware.kernels():
        config = Config(tiling, 132 if hardware.ON_HOPPER else 2, Dense())
        actual = gemm(lhs, rhs, np.dtype(jnp.bfloat16), config, None, epilogue)
    product = oracle.f64(lhs.values) @ oracle.f64(rhs.values).mT
    exact = fn(product, *map(oracle.f64, inputs))
    for (number, kind), x in zip(outputs, actual, strict=True):
        expected = np.abs(exact[number]).max(1, keepdims=True) if kind == "amax" else exact[number]
        np.testing.assert_allclose(oracle.f64(x), expected, rtol=2**-7, atol=0.25)


@pytest.mark.parametrize("tiling", TILINGS if hardware.ON_HOPPER else TILINGS[:1], ids=str)
def test_groups_have_vectors_and_sums_and_k_may_go_on_in_other_arrays(tiling, rng):
    from mxfp.backends.hopper.gemm import gemm
    from mxfp.backends.hopper.gemm_block import Config, Side

    sizes = np.array(
        [0, 301, 1, 0, 128, 67, 640, 230] if hardware.ON_HOPPER else [70, 0, 3], np.int32
    )
    m, n, k, count = int(sizes.sum()) + 9, 400 if hardware.ON_HOPPER else 72, 144, len(sizes)

    def draw(*shape):
        return np.float32(rng.integers(-1, 2, shape))

    def fn(product, tile, row, bias):
        return product * tile + bias, product.astype(np.float32) * row + 1

    values = [[draw(batch, rows, k) for _ in range(2)] for batch, rows in ((1, m), (count, n))]
    scales = [np.ones((len(x), 4, x.shape[1]), np.float32) for x, _ in values]
    scales[0][:, 2:] = 2
    fp8 = jax.tree.map(lambda x: jnp.asarray(x, jnp.float8_e4m3fn), values)
    sides = [Side(first, each, None, more) for (first, more), each in zip(fp8, scales, strict=True)]
    inputs = jnp.bfloat16(draw(1, m, n)), draw(1, m, 1), jnp.bfloat16(draw(count, 1, n))
    scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in (inputs[0], *inputs)]
    epilogue = Epilogue(inputs, Producer.of(fn, *scalars), 0, (Output(0), Output(1, "sum")))
    with hardware.kernels():
        config = Config(tiling, 132 if hardware.ON_HOPPER else 2, GroupedRows(count), (True, True))
        whole, sums = gemm(*sides, np.dtype(jnp.bfloat16), config, sizes, epilogue)
    owners, (lhs, rhs) = np.repeat(range(count), sizes), values
    tile, row, bias = map(oracle.f64, inputs)
    product = sum(np.einsum("mk,mnk->mn", lhs[i][0, :-9], rhs[i][owners]) * (1 + i) for i in (0, 1))
    expected = fn(product, tile[0, :-9], row[0, :-9], bias[owners, 0])
    np.testing.assert_array_equal(oracle.f64(whole[0, :-9]), expected[0])
    np.testing.assert_array_equal(sums[0, :-9, 0], expected[1].sum(1))
    np.testing.assert_array_equal(sums[0, -9:, 0], n)


@pytest.mark.parametrize(("width", "count"), [(16, 1), (528, 45), (24, 3)])
def test_rows_of_bytes_are_taken(width, count, rng):
    from mxfp.backends.quantize.taking import take_rows

    x, rows = rng.integers(0, 256, (7, width), np.uint8), rng.integers(0, 9, count, np.int32)
    with hardware.kernels():
        np.testing.assert_array_equal(take_rows(x, rows), x[np.minimum(rows, 6)])
