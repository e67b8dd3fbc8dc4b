"""Hopper's weight-only kernel with quantized tokens, which runs on the fp8 tensor cores."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

import mxfp
from mxfp._ops.routing.devices import resolve_target
from mxfp.backends.groups import Groups
from mxfp.backends.problem import Operand
from mxfp.backends.weight_only.support import WeightTiling
from tests.support import hardware, oracle

pytestmark = hardware.needs_kernels
TOLERANCE = 2e-3  # The tensor cores truncate each sum of 128 terms.


@pytest.fixture(autouse=True)
def kernels():
    with hardware.kernels():
        yield


def multiply(x, w, formats, transposed, tiling, sizes=None):
    """`x` [M, K] times `w` [matrices, N, K]. With two multiprocessors, a block has many tiles."""
    from mxfp.backends.hopper.weight_only.gemm import in_fp8

    target = dataclasses.replace(resolve_target(hardware.H100), multiprocessors=2)

    @jax.jit
    def product(x, w, sizes):
        groups = None if sizes is None else Groups(sizes, x.shape[1])
        operands = Operand(x), [Operand(w, transposed=transposed)]
        return in_fp8(*operands, np.dtype(np.float32), target, None, groups, tiling)[0][0]

    quantize = functools.partial(mxfp.quantize, backend="reference")
    return oracle.f64(product(*map(quantize, (x[None], w), formats), sizes))


def rounded(x, w, formats):
    of_weight = dataclasses.astuple(BY_64) if formats[1] == BY_64 else formats[1]
    return oracle.fake_quantize(x, formats[0]), oracle.fake_quantize(w, of_weight).T


BY_64 = mxfp.Format("e4m3", 64, "f32")
CASES = [(("fp8", "fp8"), True, 2), (("mxfp8", "mxfp4"), False, 1), (("fp8", BY_64), True, 2)]
if hardware.ON_HOPPER:
    PAIRS = [
        *itertools.product(("fp8", "mxfp8"), ("fp8", "mxfp4")),
        ("mxfp4", "mxfp4"),
        ("fp8_e5m2", "fp8_tensor"),
        ("mxfp8_e5m2", "fp8_e5m2"),
        *(("fp8", weight) for weight in ("fp8_block", "fp8_block2d", BY_64)),
    ]
    CASES = [(x, t, 1 + (i + t) % 2) for i, x in enumerate(PAIRS) for t in (False, True)]


@pytest.mark.parametrize(("formats", "transposed", "splits"), CASES, ids=str)
def test_products_match_the_oracle_and_a_nan_spoils_only_its_own(formats, transposed, splits, rng):
    (m, n, k), tokens = ((300, 263, 1100), 160) if hardware.ON_HOPPER else ((19, 70, 300), 16)
    x = rng.uniform(size=(m, k)) * 2.0 ** rng.integers(-20, 20, (m, 1))
    w = rng.normal(size=(n, k)) * 2.0 ** rng.integers(-2, 3, (n, k // 20)).repeat(20, 1)
    lhs, rhs = rounded(x, w, formats)
    spoiled = [] if formats[1] in ("fp8_tensor", "fp8_block2d") else [67]
    x[3, 40] = w[spoiled, 70] = np.nan
    actual = multiply(x, w[None], formats, transposed, WeightTiling(tokens, 128, splits))
    assert np.isnan(actual[3]).all()
    assert np.isnan(actual[:, spoiled]).all()
    actual = np.delete(np.delete(actual, 3, 0), spoiled, 1)
    oracle.assert_product(actual, np.delete(lhs, 3, 0), np.delete(rhs, spoiled, 1), TOLERANCE)


@pytest.mark.parametrize("transposed", [True] + hardware.ON_HOPPER * [False])
def test_every_code_is_exact_at_every_distance_from_its_neighbours(transposed, rng):
    """Each token picks one column. Only the second slab has blocks too far apart to fold."""
    n, k = 128, 256
    codes = rng.choice([0, 0.5, 1, 1.5, 2, 3, 4, 6], (n, k)) * rng.choice([-1, 1], (n, k))
    codes[:, ::32] = 6
    exponents = rng.integers(-6, 6, (n, k // 32))
    exponents[:, 0], exponents[64:, 1] = 0, np.arange(-32, 32)
    w = codes * 2.0 ** (exponents + rng.integers(-40, 40, (n, 1))).repeat(32, 1)
    x = np.eye(k)[:: 1 if hardware.ON_HOPPER else 9]
    actual = multiply(x, w[None], ("mxfp8", "mxfp4"), transposed, WeightTiling(32, 128, 1))
    np.testing.assert_array_equal(actual, x @ w.T)


@pytest.mark.parametrize("format", ["mxfp4"] + hardware.ON_HOPPER * ["fp8"])
def test_a_token_keeps_its_small_blocks_beside_an_outlier(format, rng):
    (m, n, k), formats = (150 if hardware.ON_HOPPER else 9, 20, 512), ("mxfp8", format)
    x, w = rng.normal(size=(m, k)), rng.normal(size=(n, k))
    x[-2, 300], w[:, 300] = 2.0**30, 0
    x[-2, 288:300] = x[-2, 301:320] = 0
    actual = multiply(x, w[None], formats, False, WeightTiling(-(-m // 16) * 16, 128, 1))
    oracle.assert_product(actual, *rounded(x, w, formats), TOLERANCE)


@pytest.mark.parametrize(
    ("formats", "transposed"),
    [(("mxfp8", "mxfp4"), True)]
    + hardware.ON_HOPPER * [(("mxfp8", "mxfp4"), False), (("fp8", "fp8"), True)],
    ids=str,
)
def test_each_group_meets_its_expert(formats, transposed, rng):
    """The expert that has no rows is NaN, and so are the rows after the last group."""
    sizes, (n, k) = np.array([3, 0, 70 if hardware.ON_HOPPER else 11], np.int32), (40, 260)
    x, w = rng.uniform(size=(sizes.sum() + 2, k)), rng.normal(size=(3, n, k))
    x[-2:] = w[1] = np.nan
    actual = multiply(x, w, formats, transposed, WeightTiling(32, 128, 1), sizes)
    for rows, expert in ((slice(3), 0), (slice(3, -2), 2)):
        oracle.assert_product(actual[rows], *rounded(x[rows], w[expert], formats), TOLERANCE)
    assert not actual[-2:].any()


@pytest.mark.parametrize(
    ("recipe", "format", "axis", "counts"),
    [
        ("fp8", "fp8", 0, [1, 64, 128, 512, 2048]),
        ("fp8", "fp8", 1, [1, 64, 128]),
        ("mxfp8", "fp8", 1, []),
        ("mxfp8", "mxfp4", 0, [128, 512]),
        ("fp8", "mxfp4", 1, [1, 64, 128, 512]),
        ("mxfp8", "mxfp8", 0, []),
        ("fp8", "fp8_block2d", 0, [1, 64, 128, 512, 2048]),
        ("fp8", BY_64, 1, [1, 64, 128, 512, 2048, 4096]),
        ("fp8_block", "fp8_block2d", 0, []),
    ],
)
def test_it_takes_the_numbers_of_tokens_for_which_it_is_fastest(recipe, format, axis, counts):
    def takes(m, **options):
        x, w = (jax.ShapeDtypeStruct((rows, 4096), "bfloat16") for rows in (m, 4096))
        q = jax.eval_shape(lambda w: mxfp.quantize(w, format, axis), w)
        numbers = ((1,), (axis,)), ((), ())
        plan = mxfp.explain(x, q, numbers, recipe=recipe, device=hardware.H100, **options)
        return "for the fp8 tensor cores" in str(plan)

    assert [m for m in (1, 64, 128, 512, 2048, 4096) if takes(m)] == counts
    assert takes(128, precision="highest") == (recipe == "fp8" and format != "mxfp4")
