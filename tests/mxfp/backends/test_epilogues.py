"""The Hopper GEMM's epilogues, against the same functions of the plain kernel's product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp._numerics.producers import Producer
from mxfp.backends.hopper.tiling import TILINGS
from mxfp.backends.hopper.walks import Dense
from mxfp.backends.problem import Epilogue, Output
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels
BOTH = Output(0), Output(1), Output(0, True), Output(1, True)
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
    from mxfp.backends.hopper.gemm_kernel import Config, Side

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
    for (number, is_amax), x in zip(outputs, actual, strict=True):
        expected = np.abs(exact[number]).max(1, keepdims=True) if is_amax else exact[number]
        np.testing.assert_allclose(oracle.f64(x), expected, rtol=2**-7, atol=0.25)
