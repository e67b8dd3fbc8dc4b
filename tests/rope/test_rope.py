import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.rope import Dynamic, Linear, Llama3, LongRope, Proportional, Rope, Yarn, convert_weights
from tests.support import rope_oracle as oracle
from tests.support.oracle import f64, fake_quantize

LAYOUTS = ["half", "interleaved", "interleaved_to_half"]


@pytest.fixture
def x(rng):
    return rng.normal(size=(2, 5, 3, 32)).astype(np.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("partial", [None, "first", "last"])
def test_layouts_and_parts(layout, partial, x):
    rope = Rope(8 if partial else 32, 500, layout, Yarn(1, 64, attention_factor=1.5), partial)
    part = {None: np.s_[...], "first": np.s_[..., :8], "last": np.s_[..., 24:]}[partial]
    packed = np.array([[0, 1, 2, 0, 1], [70000, 70001, -3, 9, 9]])
    for positions in (None, packed, packed[1], packed[:1]):
        expected, at = f64(x), np.arange(5) if positions is None else positions
        expected[part] = oracle.rotate(x[part], at, oracle.plain(rope.dim, 500), layout, 1.5)
        assert_allclose(rope(x, positions), expected, atol=5e-6)


@pytest.mark.parametrize(("interleaved", "axes"), [(False, "00001122"), (True, "01201200")])
def test_each_pair_turns_with_its_own_axis(interleaved, axes, x, rng):
    plain, x = Rope(16, 50, "interleaved", Dynamic(2, 64)), x[..., :16]
    rope = dataclasses.replace(plain, mrope_section=(4, 2, 2), mrope_interleaved=interleaved)
    positions = rng.integers(64, size=(3, 2, 5))
    each = [oracle.rotate(x, at, oracle.plain(16, 50), "interleaved") for at in positions]
    expected = np.stack([each[int(axes[i // 2])][..., i] for i in range(16)], axis=-1)
    assert_allclose(rope(x, positions), expected, atol=5e-6)
    assert_array_equal(rope(x, positions[1]), plain(x, positions[1]))
    positions[2, 1, 0] = 199  # Any axis counts toward its row's length.
    assert_array_equal(rope(x, positions), rope(x, rope.cos_sin(positions, length=[64, 200])))
    with pytest.raises(ValueError, match="own cos_sin"):
        plain(x, rope.cos_sin(positions))
    for other, wrong in [(plain, positions), (rope, positions[:2])]:
        with pytest.raises(ValueError, match=r"mrope_section \[3, B, T\]"):
            other(x, wrong)


def test_worked_examples():
    unit, one = np.eye(1, 4, dtype=np.float32)[None, None], np.array([1])
    assert_allclose(Rope(4)(unit, one).ravel(), [0.5403, 0, 0.8415, 0], atol=1e-4)
    assert_allclose(
        Rope(4, layout="interleaved")(unit, one).ravel(), [0.5403, 0.8415, 0, 0], atol=1e-4
    )
    pair = jnp.zeros((1, 3, 1, 128), jnp.bfloat16).at[..., 1].set(1)
    rotated = Rope(128)(pair, np.array([4095, 256, 257]))
    assert rotated.dtype == jnp.bfloat16
    assert_allclose(f64(rotated)[0, 0, 0, 1], -0.742, atol=1e-3)
    assert rotated[0, 1, 0, 1] != rotated[0, 2, 0, 1]
    assert Yarn(64, 4096, attention_factor=1).amplitude == 1
    assert_allclose(Yarn(64, 4096).amplitude, 1.4159, atol=1e-4)


@pytest.mark.parametrize(
    ("rope", "pairs", "expected"),
    [
        (Rope(64, 1e4, scaling=Yarn(40, 4096)), [10, 16, 31], [5.623413e-2, 5.5e-3, 3.333804e-6]),
        (
            Rope(64, 1.5e5, scaling=Yarn(32, 4096, truncate=False)),
            [10, 16],
            [1.9335e-2, 4.564839e-4],
        ),
        (Rope(64, 5e4, scaling=Yarn(32, 4096, 1, 1)), [16, 31], [4.472136e-3, 8.764413e-7]),
        (Rope(64, 5e5, scaling=Llama3(32)), [14, 16, 18], [3.211446e-3, 4.295568e-4, 1.946164e-5]),
        (Rope(8, 1e4, scaling=Proportional(0.5, 2)), [0, 1, 2, 3], [0.5, 0.05, 0, 0]),
    ],
)
def test_published_frequencies(rope, pairs, expected):
    assert_allclose(rope.frequencies[pairs], expected, rtol=1e-6)


@pytest.mark.parametrize("scaling", [None, Linear(0.1), Yarn(40, 4096), Dynamic(2, 2**31 - 1)])
def test_far_positions_are_as_good_as_near_ones(scaling, rng):
    rope = Rope(128, scaling=scaling)
    positions = np.concatenate([rng.integers(0, 10**7, 2000), [10**7, 2**30 + 1, -(10**7)]])
    angles = positions[:, None] * rope.frequencies
    for table, fn in zip(jax.jit(rope.cos_sin)(positions), (np.cos, np.sin), strict=True):
        assert_allclose(table, rope.amplitude * fn(angles), atol=3e-6)


def test_fractional_positions(x):
    positions = np.array([0.5, -1.25, 3, 100000.75, 7], np.float32)
    expected = oracle.rotate(x, f64(positions), oracle.plain(32), "half")
    assert_allclose(Rope(32)(x, positions), expected, atol=5e-6)


def test_schemes_that_follow_the_length(x):
    long = Rope(32, scaling=LongRope([1] * 16, np.arange(1, 17), 8))
    dynamic, plain = Rope(32, scaling=Dynamic(3, 8)), oracle.plain(32)
    call = jax.jit(lambda rope, positions: rope(x, positions))
    for rope, beyond in (
        (long, plain / np.arange(1, 17)),
        (dynamic, oracle.plain(32, 1e4 * 1.375 ** (32 / 30))),
    ):
        for last, frequencies in (8, beyond), (7, plain):
            at = np.array([0, 1, 2, 3, last])
            assert_allclose(call(rope, at), oracle.rotate(x, at, frequencies, "half"), atol=5e-6)
        expected = oracle.rotate(x, np.arange(5), beyond, "half")
        assert_allclose(rope(x, rope.cos_sin(np.arange(5), length=9)), expected, atol=5e-6)


def test_tables_serve_only_their_own_frequencies(x):
    rope = Rope(32, layout="interleaved")
    tables = Rope(32).cos_sin(np.arange(5))
    assert_array_equal(jax.jit(lambda tables: rope(x, tables))(tables), rope(x))
    with pytest.raises(ValueError, match="own cos_sin"):
        Rope(32, 1e6)(x, tables)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_gradient_rotates_back_in_real_arithmetic(layout, x):
    rope = Rope(32, layout=layout)
    gradient = jax.grad(lambda y: (rope(y) * x).sum())
    assert_allclose(
        gradient(x), oracle.rotate(x, -np.arange(5), oracle.plain(32), layout), atol=5e-6
    )
    assert "complex" not in jax.jit(gradient).lower(x).as_text()


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_quantized_input_and_output_round_once(format, rng):
    rope, x = Rope(64), jnp.asarray(rng.normal(size=(1, 40, 4, 64)), jnp.bfloat16)
    stored = mxfp.quantize(x, format)
    for result, source in (rope(x, format=format), x), (rope(stored), stored.dequantize("float32")):
        assert (result.format.name, result.dtype, result.shape) == (format, x.dtype, x.shape)
        expected = fake_quantize(rope(source.astype(jnp.float32)), format)
        assert_allclose(result.dequantize("float32"), expected, rtol=1e-6)
    twice = fake_quantize(rope(x), format)
    assert not np.allclose(twice, rope(x, format=format).dequantize("float32"), rtol=0.01)


@pytest.mark.parametrize("partial", [None, "first", "last"])
@pytest.mark.parametrize(("old", "new"), [LAYOUTS[:2], LAYOUTS[1::-1], LAYOUTS[::-2], LAYOUTS[1:]])
def test_converted_weights_keep_the_scores(old, new, partial, rng):
    def scores(rope, kernels, biases):
        q, k = (
            f64(rope((x @ w + b).reshape(1, 6, 2, 12)))
            for w, b in zip(kernels, biases, strict=True)
        )
        return np.einsum("btnh,bsnh->nts", q, k)

    x, kernels, biases = (rng.normal(size=shape) for shape in ((6, 7), (2, 7, 24), (2, 24)))
    rope = Rope(8 if partial else 12, layout=old, partial=partial)
    converted = convert_weights(kernels.mT, rope, new, head_dim=12, axis=1).mT
    moved = convert_weights(biases, rope, new, head_dim=12)
    target = dataclasses.replace(rope, layout=new)
    assert_allclose(scores(target, converted, moved), scores(rope, kernels, biases), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: Rope(31), ValueError, "dim=31"),
        (lambda x: Rope(32, theta=0), ValueError, "theta=0"),
        (lambda x: Rope(32, layout="neox"), ValueError, "interleaved_to_half"),
        (lambda x: Rope(32, scaling={"type": "yarn"}), TypeError, "from_config"),
        (lambda x: Rope(32, scaling=LongRope([1], [1], 8)), ValueError, "16 pairs"),
        (lambda x: Rope(32, 1, scaling=Yarn(4, 8)), ValueError, "theta=1"),
        (lambda x: LongRope([1], [1], 1).amplitude, ValueError, "embeddings=1"),
        (lambda x: Linear(float("nan")), ValueError, "factor=nan"),
        (lambda x: Rope(16)(x), ValueError, "partial='first'"),
        (lambda x: Rope(64, partial="first")(x), ValueError, "dim=32"),
        (lambda x: Rope(32)(x[0]), ValueError, "batch, length"),
        (lambda x: Rope(32)(x.astype(int)), TypeError, "float"),
        (lambda x: Rope(32)(x, np.arange(3)), ValueError, r"\(2, 5\)"),
        (lambda x: Rope(32)(x, 7), ValueError, "offset"),
        (lambda x: Rope(32)(x, jnp.arange(5, dtype=jnp.bfloat16)), TypeError, "bfloat16"),
        (lambda x: convert_weights(x, Rope(8, partial="last"), "half"), ValueError, "head_dim"),
        (lambda x: convert_weights(x, Rope(32), "half", axis=1), ValueError, "whole heads"),
    ],
)
def test_bad_input(call, error, words, x):
    with pytest.raises(error, match=words):
        call(x)


@pytest.mark.parametrize("scaling", [Dynamic(4, 8), LongRope([1, 1], [9, 9], 8)])
def test_each_row_has_its_own_length(scaling):
    rope, positions = Rope(4, scaling=scaling), np.array([[0, 3], [0, 999]])
    alone = np.stack([rope.cos_sin(row).sin for row in positions])
    np.testing.assert_allclose(rope.cos_sin(positions).sin, alone, atol=1e-6)
    each = np.stack([rope.cos_sin(positions[0], length=n).sin for n in (4, 1000)])
    np.testing.assert_allclose(rope.cos_sin(positions[0], length=[4, 1000]).sin, each, atol=1e-6)
    with pytest.raises(ValueError, match="one for each row"):
        rope.cos_sin(positions, length=[1, 2, 3])
