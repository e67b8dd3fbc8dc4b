import dataclasses
import html.parser
import itertools
import pathlib
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import mxfp
from mxfp import _progress
from mxfp._compare import run
from mxfp._compare.results import Row
from tests.support import oracle

HOSTILE = r"<script>$\oops$&amp;"


@pytest.fixture(autouse=True)
def promotion_as_qwix_needs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def layer():
    data = np.load(pathlib.Path(__file__).parents[2] / "data/smollm2_layer.npz")
    return data["inputs"][:, :192], data["weight"][:192]


def compare(operands, recipes, backends="reference", **options):
    return mxfp.compare(operands, recipes, backends, progress=False, **options)


def row_of(comparison, recipe, backend):
    (row,) = (r for r in comparison.rows if (r.recipe, r.backend) == (recipe, backend))
    return row


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_figures_against_numpy(packed, layer):
    (x, w), c = layer, compare(layer, ["mxfp4"], ["auto", "reference"], packed=packed)
    exact = oracle.f64(x) @ oracle.f64(w)
    qx, qw = oracle.fake_quantize(x, "mxfp4"), oracle.fake_quantize(w, "mxfp4", 0)
    error, (baseline, auto, row, peer) = qx @ qw - exact, c.rows
    assert row.sqnr_db == pytest.approx(10 * np.log10((exact**2).sum() / (error**2).sum()), 1e-4)
    assert row.max_error == pytest.approx(abs(error).max(), 1e-3)
    flushed = ((x != 0) & (qx == 0)).sum() + ((w != 0) & (qw == 0)).sum()
    assert row.underflow == pytest.approx(flushed / (x.size + w.size))
    assert (row.saturated, row.bits, row.fold_error, row.declined) == (0, 4.25, 0, None)
    assert row.speedup == baseline.seconds / row.seconds
    assert (baseline.recipe, baseline.bits, baseline.speedup) == ("bf16", 16, 1)
    assert 45 < baseline.sqnr_db < 60
    assert (peer.backend, peer.sqnr_db) == ("qwix", pytest.approx(row.sqnr_db, abs=1))
    assert auto.auto
    assert auto.backend == mxfp.explain(x, w, recipe="mxfp4", device=jax.devices()[0]).backend
    assert list(pandas.DataFrame(c.rows)["sqnr_db"]) == [r.sqnr_db for r in c.rows]


@pytest.mark.slow
def test_clipping_and_what_declines():
    x = np.ones((2, 40), np.float32)
    x[0, :3] = 500  # The floor rule leaves its scale at 1, and 448 is the most.
    recipes = [mxfp.Quantizer("mxfp8", "floor"), "mxint8", "int4"]
    c = compare(
        (x, np.ones((3, 40), "f")), recipes, "tiled", dimension_numbers=(([1], [1]), ([], []))
    )
    floor = "mxfp8 (floor) x mxfp8 (floor)"
    assert row_of(c, floor, "tiled").saturated == pytest.approx(3 / 200)
    assert row_of(c, floor, "qwix").declined == "it has no mxfp8 (floor)"
    assert "multiples of 32" in row_of(c, "mxint8", "qwix").declined
    declined = row_of(c, "int4", "tiled")
    assert declined.sqnr_db is declined.seconds is None
    assert "zero points" in declined.declined
    assert declined.declined in str(c)


def test_what_qwix_refuses_costs_no_other_row():
    x = jnp.ones((2, 32), jnp.float8_e4m3fn)
    c = compare((x, x.T), ["mxfp4"])
    assert row_of(c, "mxfp4", "qwix").declined == "it does not quantize float8_e4m3fn"
    assert row_of(c, "mxfp4", "reference").max_error == 0


def test_the_fold_error_is_shown_even_where_nothing_folds():
    x, w = np.ones((1, 64), np.float32), np.ones((64, 1), np.float32)
    x[0, :32], x[0, 40], w[:40], w[41:] = 2**8, 1.25 * 2**-9, 0, 0
    row = row_of(compare((x, w), ["mxfp8"]), "mxfp8", "reference")
    exact, folded = 1.25 * 2**-9, 2**-9  # Its block slides by 2^8, which leaves it one bit.
    assert row.fold_error == pytest.approx(oracle.relative_error(folded, exact), 1e-3)
    assert not row.folds


@pytest.mark.slow
def test_zero_and_overflowing_products():
    large = np.full((2, 32), 200, np.float16)
    c = compare({"zero": (0 * large, large.T), "large": (large, large.T)}, ["mxfp8"])
    assert [(r.name, r.sqnr_db, r.max_error) for r in c.ranking()] == [
        ("large", -np.inf, np.inf),
        ("zero", np.inf, 0),
    ]


def test_the_time_is_a_median_of_warm_calls(monkeypatch):
    ticks = itertools.accumulate([0, 99, 0, 5, 0, 1, 0, 70, 0, 3, 0, 4])
    monkeypatch.setattr(run, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert run._median_seconds(lambda: jnp.zeros(())) == 4


def test_progress_goes_to_stderr(monkeypatch, capsys, layer):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(run, "_rows", lambda *_: [Row("", "bf16", "dot_general")] * 3)
    mxfp.compare(layer, "mxfp4", "reference")
    output = capsys.readouterr()
    assert ("0/3" in output.err, output.out) == (True, "")


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("operands", "options", "error", "message"),
    [
        (ONES, {}, TypeError, "must be a pair"),
        ({}, {}, ValueError, "operands is empty"),
        ((ONES, ONES), {"recipes": []}, ValueError, "recipes is empty"),
        ((ONES, ONES), {"recipes": ["mxpf8"]}, ValueError, "Did you mean 'mxfp8'"),
        ((ONES, ONES), {"recipes": {"bf16": None}}, ValueError, "baseline"),
        ((ONES, ONES), {"backends": ["triton"]}, ValueError, "Unknown back end"),
        (
            (ONES, ONES),
            {"recipes": [mxfp.Recipe("fp8", g) for g in (None, "mxfp8")]},
            ValueError,
            "both called",
        ),
        ({"a": (ONES, ONES), "b": (ONES, ONES[:3])}, {}, ValueError, "equal sizes"),
        ({"a": (ONES, ONES * np.nan)}, {}, ValueError, "rhs of 'a' holds NaN"),
        ((ONES[:0], ONES), {}, ValueError, "lhs is empty"),
        ((ONES.astype(int), ONES), {}, TypeError, "only real floats"),
        ((ONES, jax.ShapeDtypeStruct((4, 4), "f")), {}, TypeError, "against real floats"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(operands, options, error, message, monkeypatch):
    monkeypatch.delattr(run, "_rows")
    with pytest.raises(error, match=message):
        mxfp.compare(operands, **options)


@pytest.fixture
def layers():
    sqnr = {"a.b[0]": (21, 30), "a.b[1]": (15, 31), "q + k": (25, 33), HOSTILE: (9, 12)}
    base = Row("", "bf16", "dot_general", 50, 1, 0, 0, 16, 2, 1)
    rows = [dataclasses.replace(base, name=name) for name in sqnr]
    rows += [
        Row(name, recipe, backend, db + bonus, 1, 0, 0, bits, 1, 2, auto=backend == "tiled")
        for name, figures in sqnr.items()
        for recipe, db, bits in zip(("mxfp4", HOSTILE), figures, (4, 8), strict=True)
        for backend, bonus in (("reference", 50), ("tiled", 0), ("qwix", -50))
    ]
    return mxfp.Comparison(
        rows, {"mxfp4": mxfp.RECIPES["mxfp4"], HOSTILE: mxfp.Recipe("fp8", None)}, "cpu"
    )


def test_ranking_and_rules(layers):
    assert [row.sqnr_db for row in layers.ranking()] == [9, 15, 21, 25]
    assert [row.name for row in layers.ranking(HOSTILE)][1:] == ["a.b[0]", "a.b[1]", "q + k"]
    rules = layers.rules(min_sqnr_db=20)
    assert list(rules.values()) == [layers.recipes[HOSTILE], "mxfp4", "mxfp4", None]
    assert list(rules)[:3] == [r"a\.b", "q", "k"]
    with pytest.raises(ValueError, match="Unknown recipe"):
        layers.ranking("fp8")


def test_times_are_summed_against_a_ragged_baseline(layers):
    rows = [
        dataclasses.replace(r, backend="ragged_dot") if r.recipe == "bf16" else r
        for r in layers.rows
    ]
    assert "2.00" in str(dataclasses.replace(layers, rows=rows))


def test_weights_that_read_one_input_get_one_rule(rng):
    def model(params, x):
        return x @ params["q"], x @ params["k"], -x @ params["other"]

    x, w = rng.normal(size=(2, 32, 32)).astype(np.float32)
    operands = mxfp.capture(model, {"q": w, "k": np.sign(w), "other": np.sign(w)}, np.sign(x))
    c = compare(operands, ["mxfp4", "mxfp8"], timed=False, qwix=False)
    assert c.rules(min_sqnr_db=25) == {"q": "mxfp8", "k": "mxfp8", "other": "mxfp4"}


def test_names_stay_text_in_html(layers):
    qfn = mxfp.quantize_fn(lambda params, x: x @ params[HOSTILE])
    q = jax.eval_shape(mxfp.quantize, ONES)
    plan = mxfp.explain(ONES, ONES, device=f"NVIDIA {HOSTILE}")
    for shown, name in (
        (layers, HOSTILE),
        (mxfp.report(qfn, {HOSTILE: ONES}, ONES), HOSTILE),
        (plan, HOSTILE),
        (q, "e8m0"),
    ):
        parser, tags, texts = html.parser.HTMLParser(), set(), []
        parser.handle_starttag, parser.handle_data = (
            lambda t, _, tags=tags: tags.add(t),
            texts.append,
        )
        parser.feed(shown._repr_html_())
        assert tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
        assert any(name in text for text in texts)


def test_plots(layers, tmp_path):
    figure = layers.plot()
    figure.savefig(tmp_path / "plot.png")
    speed, errors = figure.axes
    assert [2, 9] in [line.get_xydata()[0].tolist() for line in speed.lines]
    assert speed.get_title() == "Error against speed on cpu (bf16 has 50.0 dB)"
    assert 50 not in [line.get_xydata()[0, 1] for line in speed.lines]
    assert [label.get_text() for label in errors.get_yticklabels()] == [
        r.name for r in layers.ranking()
    ]
    assert errors.lines[0].get_xydata().tolist() == [[9, 0], [15, 1], [21, 2], [25, 3]]


def test_a_missing_matplotlib_names_the_command(layers, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "mxfp._compare.plots", raising=False)
    monkeypatch.delattr(mxfp._compare, "plots", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'mxfp-jax\[plot\]'"):
        layers.plot()


@pytest.mark.slow
def test_gradients_and_a_whole_step(rng):
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((32, 64), (64, 96)))
    recipe = mxfp.Recipe(("mxfp8", "mxfp4"), grad_input="mxfp8", grad_weight="mxfp4")
    c = mxfp.compare((x, w), {"mixed": recipe}, "reference", gradients=True, progress=False)
    g = oracle.f64(jax.random.normal(jax.random.key(0), (1, 32, 96), jnp.bfloat16)[0])

    def sqnr(a, b, format):
        error = oracle.fake_quantize(a, format) @ oracle.fake_quantize(b, format, 0) - a @ b
        return pytest.approx(20 * np.log10(np.linalg.norm(a @ b) / np.linalg.norm(error)), abs=0.01)

    plain, row, peer = c.rows
    assert row.grad_input_sqnr_db == sqnr(g, w.T, "mxfp8")
    assert row.grad_weight_sqnr_db == sqnr(x.T, g, "mxfp4")
    assert (row.input_bits, row.weight_bits, peer.step_seconds) == (8.25, 4.25, None)
    assert row.step_speedup == plain.step_seconds / row.step_seconds
    assert "step x bf16" in str(c)
    with pytest.raises(ValueError, match="packed weight has no gradient"):
        mxfp.compare((x, w), packed=True, gradients=True)


def test_untimed_rules_feed_quantize_params(rng):
    def model(params, x):
        return x @ params["a"] @ params["b"]

    x, a, b = rng.normal(size=(3, 32, 32)).astype(np.float32)
    params = {"a": a, "b": b}
    operands = mxfp.capture(model, params, x)
    c = mxfp.compare(operands, "mxfp8", "reference", timed=False, progress=False)
    assert {row.seconds for row in c.rows} == {None}
    assert "x bf16" not in str(c)
    sizes = c.plot().axes[0]
    assert "speed" not in sizes.get_title() + sizes.get_xlabel()
    assert sizes.get_xlim()[1] < 10
    assert sizes.get_ylim()[1] < 35
    packed = mxfp.quantize_params(model, params, x, format=c.rules(min_sqnr_db=20))
    assert [str(q.format) for q in packed.values()] == ["mxfp8", "mxfp8"]


@pytest.mark.slow
def test_qwix_can_be_left_out(layer):
    both, ours = (
        mxfp.compare(layer, "mxfp4", "reference", timed=False, qwix=qwix) for qwix in (True, False)
    )
    assert [row.backend for row in both.rows] == ["dot_general", "reference", "qwix"]
    assert ours.rows == both.rows[:2]


@pytest.mark.slow
def test_one_loud_token_does_not_speak_for_the_others(rng):
    x, w = (rng.normal(size=shape).astype("f") for shape in [(63, 64), (64, 32)])
    x[0], x[0, 0], w[0], x[31:] = 0, 4096, 2 * np.sign(w[0]), 0  # Its product is exact.
    c = compare({"w": (x, w)}, ["mxfp4", "mxfp8"], timed=False, qwix=False)
    exact = oracle.f64(x) @ oracle.f64(w)
    error = oracle.fake_quantize(x, "mxfp4") @ oracle.fake_quantize(w, "mxfp4", 0) - exact
    assert oracle.relative_error(exact + error, exact) < 0.01
    typical = np.median(np.linalg.norm(error[:31], axis=1) / np.linalg.norm(exact[:31], axis=1))
    assert row_of(c, "mxfp4", "reference").sqnr_db == pytest.approx(-20 * np.log10(typical), 1e-4)
    assert c.rules(25) == {"w": "mxfp8"}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [4, 1024])
@pytest.mark.parametrize("packed", [False, True])
def test_rules_do_not_depend_on_how_many_tokens_were_captured(packed, tokens, rng):
    x, w = (rng.normal(size=shape).astype("f") for shape in [(tokens, 64), (64, 32)])
    weight_only = mxfp.Recipe((None, "mxfp4"))
    c = compare({"w": (x, w)}, [weight_only, "mxfp8"], packed=packed, timed=False, qwix=False)
    assert c.rules(10) == {"w": weight_only if packed else "mxfp8"}


@pytest.mark.slow
def test_tokens_may_be_sharded_over_an_explicit_mesh(rng):
    def sqnr(*operands):
        row = compare(operands, ["mxfp8"], timed=False, qwix=False).rows[1]
        return row.sqnr_db, row.fold_error

    x, w = rng.normal(size=(2, 64, 64)).astype("f") ** 5  # So that folding loses some bits.
    expected, kinds = sqnr(x, w), (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), kinds, devices=jax.devices("cpu")[:2])):
        assert sqnr(jax.device_put(x, jax.P("data")), w) == pytest.approx(expected, 1e-4)
