import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import mxfp
from mxfp._numerics import encoding
from tests.support import oracle

SHAPE = (6, 160)  # Tests share it, and so share compiled programs.
every_format = pytest.mark.parametrize("format", oracle.FORMATS)


def round_trip(x, format, **options):
    return oracle.f64(mxfp.quantize(x, format, **options).dequantize(jnp.float32))


@st.composite
def arrays(draw):
    """Rows of very different sizes, with a few arbitrary values and many exact ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    x = rng.normal(size=SHAPE) * 2.0 ** rng.integers(-4, 4, SHAPE)
    x = x.astype(draw(st.sampled_from([np.float32, jnp.bfloat16]))).astype(np.float32)
    sizes = st.floats(2.0**-20, 2.0**10, width=32)
    x[0, :16] = draw(hnp.arrays(np.float32, 16, elements=sizes | st.just(0.0)))
    exponents = draw(hnp.arrays(np.int32, (SHAPE[0], 1), elements=st.integers(-60, 60)))
    return np.ldexp(x, exponents)


@every_format
@given(x=arrays())
def test_values_match_the_oracle_exactly(format, x):
    np.testing.assert_array_equal(round_trip(x, format), oracle.fake_quantize(x, format))


@pytest.mark.parametrize("format", [f for f in oracle.FORMATS if f.startswith("mx")])
@given(x=arrays())
def test_floor_rule_matches_gfloat_blocks(format, x):
    info = oracle.ELEMENTS[oracle.FORMATS[format][0]]
    block_info = gfloat.BlockFormatInfo(format, info, 32, gfloat.formats.format_info_ocp_e8m0)
    blocks = oracle.f64(x[0]).reshape(-1, 32)
    expected = [gfloat.quantize_block(block_info, b, gfloat.compute_scale_amax) for b in blocks]
    np.testing.assert_array_equal(round_trip(x, format, scale_rule="floor")[0], np.ravel(expected))


@every_format
def test_a_middle_axis_of_any_length(format, rng):
    x = rng.normal(size=(2, 131, 5)).astype(jnp.bfloat16)
    q = mxfp.quantize(x, format, axis=1)
    assert (q.shape, q.axis, q.dtype) == (x.shape, -2, jnp.bfloat16)
    np.testing.assert_array_equal(q.dequantize(jnp.float32), oracle.fake_quantize(x, format, 1))


@pytest.mark.parametrize("size", [7, 16, 48, 128])
def test_a_gpus_windows_find_the_largest_of_each_block(size, monkeypatch, rng):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda bits, cuda, default: cuda(bits))
    x = rng.normal(size=(4, 3 * size - 2)).astype(jnp.bfloat16)
    x[0], x[1, -1], x[2, size] = 0, np.nan, -np.inf
    blocks = np.pad(np.abs(oracle.f64(x)), [(0, 0), (0, 2)]).reshape(4, 3, size)
    np.testing.assert_array_equal(encoding.block_amax(jnp.asarray(x), (1, size)), blocks.max(2))


@pytest.mark.parametrize(("rule", "expected"), [("up", 512), ("floor", 448)])
def test_amax_500(rule, expected):
    assert round_trip(np.full(SHAPE, 500, np.float32), "mxfp8", scale_rule=rule).max() == expected


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "mxint8"])
@given(x=arrays())
def test_even_rule_matches_the_oracle(format, x):
    expected = oracle.fake_quantize(x, format, rule="even")
    np.testing.assert_array_equal(round_trip(x, format, scale_rule="even"), expected)


def test_even_rule_clips_fp4_below_seven():
    x = np.array([[6.99, 0.5], [7, 0.5]], np.float32)
    assert round_trip(x, "mxfp4", scale_rule="even").tolist() == [[6, 0.5], [8, 0]]


def test_even_rule_loses_least_in_fp4(rng):
    x = rng.normal(size=(256, 256)).astype(np.float32)
    even, *others = (round_trip(x, "mxfp4", scale_rule=r) for r in ("even", "up", "floor"))
    assert oracle.relative_error(even, x) < min(oracle.relative_error(y, x) for y in others)


@every_format
@pytest.mark.parametrize("value", [0, 1e-30, 0.005, 1e4, np.finfo(np.float32).max])
def test_extreme_sizes_stay_finite_and_close(format, value):
    x = np.full(SHAPE, value, np.float32)
    x[:, 1] = 0
    element = oracle.FORMATS[format][0]
    step = 2.0 ** (1 - oracle.ELEMENTS[element].precision) if "mx" in format else 1e-6
    np.testing.assert_allclose(round_trip(x, format), x, rtol=step)


def test_int4_spans_more_than_float32_holds():
    x = np.zeros(SHAPE, np.float32)
    x[:, :2] = 3e38, -1.5e38
    np.testing.assert_allclose(round_trip(x, "int4"), x, rtol=1e-6)


def test_integers_are_stored_as_their_plain_codes():
    q = mxfp.quantize(jnp.array([-3.0, 12.0, 0.4, 5.0]), "int4")
    assert (q.values.tolist(), q.scales.tolist(), q.zero_points.tolist()) == (
        [0xF0, 0x83],
        [1],
        [3],
    )
    assert mxfp.quantize(jnp.array([-2.54, 1.0]), "int8").values.tolist() == [-127, 50]


def test_a_value_near_the_smallest_scale():
    np.testing.assert_allclose(round_trip(jnp.array([1e-36, 0]), "fp8"), [1e-36, 0], rtol=2**-4)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "fp8"])
def test_float16_loses_nothing_more_than_float32(format, rng):
    x = rng.normal(0, 0.02, SHAPE).astype(np.float16)
    np.testing.assert_array_equal(round_trip(x, format), round_trip(x.astype(np.float32), format))
    largest = np.full(SHAPE, np.finfo(np.float16).max)
    np.testing.assert_array_equal(mxfp.quantize(largest, format).dequantize(), largest)


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_stays_so_and_spares_other_rows(format, bad):
    x = np.ones(SHAPE, np.float32)
    x[2, 3] = bad
    result = round_trip(x, format)
    assert not np.isfinite(result[2, 3])
    spared = result[:, 128:] if format == "fp8_block2d" else np.delete(result, 2, axis=0)
    np.testing.assert_allclose(spared, 1, rtol=1e-6)


def test_square_blocks_end_at_multiples_of_128():
    x = np.repeat(np.arange(1, 577, dtype=np.float32)[:, None], 8, axis=1)
    scales = np.asarray(mxfp.quantize(x, "fp8_block2d").scales)
    np.testing.assert_allclose(scales[:, 0] * 448, [128, 256, 384, 512, 576], rtol=1e-6)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "nvfp4", "fp8", "fp8_block2d", "int4"])
@pytest.mark.parametrize("shape", [(0, 64), (4, 0)])
def test_empty_arrays(format, shape):
    assert mxfp.quantize(jnp.zeros(shape), format).dequantize().shape == shape


def test_stochastic_rounding_picks_neighbours_without_bias():
    x = np.full((323, 32), 1.3, np.float32)
    x[:, 0] = 6
    first, again, other = (round_trip(x, "mxfp4", key=jax.random.key(i)) for i in (0, 0, 1))
    assert set(first[:, 1:].flat) == {1, 1.5}
    assert first[:, 1:].mean() == pytest.approx(1.3, abs=0.01)
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("format", ["mxfp8", "mxint8", "nvfp4", "fp8_e5m2", "int8", "int4"])
def test_stochastic_rounding_is_unbiased_for_every_value(format, rng):
    row = rng.normal(size=64).astype(np.float32)
    draws = round_trip(np.tile(row, (4096, 1)), format, key=jax.random.PRNGKey(0))
    np.testing.assert_array_less(np.abs(draws.mean(0) - row), 5 * draws.std(0) / 64 + 1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "mxpf8"}, ValueError, "Unknown format 'mxpf8'. Did you mean 'mxfp8'"),
        ({"axis": 2}, ValueError, r"axis=2 .* shape \(4, 8\). Pass one from -2 to 1"),
        ({"scale_rule": "ceil"}, ValueError, "Unknown scale rule 'ceil'"),
        ({"key": 0}, TypeError, "key=0 is not one PRNG key"),
        ({"x": np.ones(4, np.int32)}, TypeError, "int32.*Cast it"),
        ({"x": np.ones(4, np.complex64)}, TypeError, "complex64.*imaginary"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": np.ones(4), "format": "fp8_block2d"}, ValueError, "need two axes"),
        ({"backend": "hopper", "device": "cpu"}, ValueError, "needs an sm90 GPU"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        mxfp.quantize(**{"x": np.ones((4, 8), np.float32)} | arguments)


def test_a_quantizer_stands_for_a_format_and_its_options(rng):
    x = rng.normal(size=(4, 64)).astype(np.float32)
    floor, noisy = mxfp.Quantizer("mxfp4", "floor"), mxfp.Quantizer("mxfp4", stochastic=True)
    expected = mxfp.quantize(x, "mxfp4", scale_rule="floor").dequantize()
    np.testing.assert_array_equal(mxfp.quantize(x, floor).dequantize(), expected)
    assert (mxfp.quantize(x, noisy).dequantize() != mxfp.quantize(x, "mxfp4").dequantize()).any()
    with pytest.raises(ValueError, match="'even' contradicts the Quantizer's 'floor'"):
        mxfp.quantize(x, floor, scale_rule="even")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_cast_before_the_dot_is_not_optimized_away(dtype, rng):
    def rounded(w):
        options = {"recipe": "fp8", "backend": "reference", "preferred_element_type": jnp.float32}
        return mxfp.quantized_dot(jnp.eye(64, dtype=dtype), w, **options)

    w = rng.normal(size=(64, 128)).astype(np.float32)
    fused = jax.jit(lambda w: rounded(w.astype(dtype)))(w)
    np.testing.assert_array_equal(fused, rounded(w.astype(dtype)))
