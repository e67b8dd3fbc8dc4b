"""What a wrapper reaches, and what the report says of the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import GroupedQueryAttention, block_scores, dot_product_attention
from tests.mxfp.models.test_functions import SPELLINGS, assert_quantized, quantize_fn
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
slow = pytest.mark.slow
W, X = map(jnp.asarray, np.random.default_rng(0).normal(size=(2, 32, 32)).astype("f"))


def linear(params, x):
    return x @ params["w"]


def rows_of(fn, *args):
    return [(row.path, row.recipe) for row in mxfp.report(fn, *args).rows]


def in_a_kernel(w, x):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda w, x: x @ (w + 0.5), "computed"),
        (lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)).T, "computed"),
        (lambda w, x: jnp.where(x > 0, w, 0) @ x, "computed"),
        (in_a_kernel, "in a kernel"),
    ],
)
def test_a_weight_out_of_reach_is_named(layer, reason):
    def model(params, x):
        return layer(params["w"], x)

    with pytest.warns(UserWarning, match=f"'w' stays unquantized.*{reason}.*the rule None"):
        jax.eval_shape(quantize_fn(model), {"w": W}, X)
    remedy = "Turn that kernel off" if layer is in_a_kernel else "Pass the computed weight"
    with pytest.warns(UserWarning, match=remedy):
        quantize_fn(model)({"w": W}, X)
    jax.eval_shape(quantize_fn(model, {"w": None}), {"w": W}, X)
    assert rows_of(quantize_fn(model), {"w": W}, X) == [("w", None)]


def test_a_ref_is_a_weight_like_any_other():
    qfn, params = quantize_fn(lambda params, x: x @ params["w"][...]), {"w": jax.new_ref(W)}
    assert_quantized(qfn(params, X), X, W)
    assert rows_of(qfn, params, X) == [("w", "mxfp8")]


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_nnx_variables_that_cannot_be_traced(kind):
    model = nnx.with_vars(nnx.Linear(32, 4, rngs=nnx.Rngs(0)), **{kind: True})
    for attempt in (
        lambda: mxfp.quantize_model(model),
        lambda: mxfp.quantize_params(model, X),
        lambda: quantize_fn(lambda model: model(X))(model),
    ):
        with pytest.raises(TypeError, match=rf"'bias' has {kind}=True.*nnx\.with_vars"):
            attempt()
    plain = nnx.with_vars(model, hijax=False, ref=False)
    assert rows_of(mxfp.quantize_model(plain), X) == [("kernel", "mxfp8")]


@pytest.mark.parametrize("name", ["quantized_attention", "quantized_product"])
def test_a_function_may_have_any_name(name):
    def layer(w, x):
        return x @ w

    layer.__name__ = name
    assert_quantized(quantize_fn(jax.jit(layer))(W, X), X, W)


@pytest.mark.parametrize(
    "one_hot", [lambda ids: jax.nn.one_hot(ids, 32), lambda ids: ids[:, None] == jnp.arange(32)]
)
def test_a_one_hot_product_is_a_lookup(one_hot):
    qfn, ids = quantize_fn(lambda table, ids: one_hot(ids) @ table, "mxfp4"), jnp.array([3, 0])
    assert_array_equal(qfn(W, ids), W[ids])
    assert "looks up" in mxfp.report(qfn, W, ids).rows[0].note


def test_rows_of_a_packed_table_are_floats():
    table, ids = mxfp.quantize(W, "mxfp4"), np.array([3, 0])
    rows, same = quantize_fn(lambda table: (table[ids], table), None)(table)
    assert_array_equal(rows, oracle.fake_quantize(W, "mxfp4")[ids])
    assert same is table


@pytest.mark.parametrize(
    "around", [lambda f: f, jax.jit, lambda f: lambda *args: f(*args), jax.checkpoint]
)
def test_wrapping_again_replaces_the_recipe(around):
    inner, params = around(quantize_fn(linear, "mxfp4")), {"w": W}
    assert_quantized(inner(params, X), X, W, "mxfp4")
    for format in ("mxfp8", None):
        assert_quantized(quantize_fn(inner, format)(params, X), X, W, format)
        assert rows_of(quantize_fn(inner, format), params, X) == [("w", format)]


@pytest.mark.parametrize("packed", [False, True])
def test_an_inner_wrapper_keeps_the_weights_that_are_its_own(packed):
    teacher = functools.partial(
        quantize_fn(linear, None if packed else mxfp.Recipe((None, "mxfp4"))),
        {"w": mxfp.quantize(W, "mxfp4", 0) if packed else W},
    )
    qfn = quantize_fn(lambda params, x: (teacher(x), x @ params["v"]))
    theirs, ours = qfn({"v": W}, X)
    oracle.assert_product(theirs, oracle.f64(X), oracle.fake_quantize(W, "mxfp4", 0))
    assert_quantized(ours, X, W)
    name = "stored mxfp4" if packed else "float x mxfp4"
    assert rows_of(qfn, {"v": W}, X) == [("w", name), ("v", "mxfp8")]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (None, [None] * 4),
        pytest.param("mxfp4", ["mxfp4"] * 4, marks=slow),
        pytest.param({"out/.*": None}, ["fp8"] * 3 + [None], marks=slow),
    ],
)
def test_the_switch_reaches_our_own_layers(rules, expected):
    def build(recipe):
        return GroupedQueryAttention(1, 32, recipe=recipe, format=None, rngs=nnx.Rngs(0))

    wrapped, twin = mxfp.quantize_model(build("fp8"), rules), build(None)
    for name, recipe in zip(("query", "key", "value", "out"), expected, strict=True):
        setattr(twin, name, getattr(build(recipe), name))
    call = nnx.jit(lambda layer: layer(X[None, :4]))
    assert_allclose(call(wrapped), call(twin), atol=1e-5)
    assert [row.recipe for row in mxfp.report(wrapped, X[None, :4]).rows] == expected


def test_the_report_counts_convolutions_and_attention():
    def model(params, image):
        numbers = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(image, params["conv"], (1, 1), "SAME", None, None, numbers)
        x = mxfp.quantized_dot(x @ params["w"], params["own"], recipe="fp8")
        return dot_product_attention(x, x, x), block_scores(x, x[:, :, 0], block_size=4)

    shapes = {"conv": (3, 3, 32, 32), "w": (32, 32), "own": (32, 32), "idle": (64, 32), "b": (999,)}
    params = {path: jax.ShapeDtypeStruct(shape, "f") for path, shape in shapes.items()}
    report = mxfp.report(quantize_fn(model), params, jax.ShapeDtypeStruct((2, 8, 4, 32), "f"))
    dense, scores = 2 * 64 * 32 * 32, 2 * (2 * 4) * 8 * 8 * 32
    assert [(row.path, row.recipe, row.flops) for row in report.rows] == [
        ("conv", None, 9 * dense),
        ("w", "mxfp8", dense),
        ("own", "fp8", dense),
    ]
    assert [row.flops for row in report.attention] == [2 * scores, scores]
    assert report.rows[1].share == dense / (11 * dense + 3 * scores)
    assert report.unreached == {"idle": (64, 32)}
    assert "idle (64, 32) reaches no matmul." in str(report)


def test_the_report_sees_all_around_a_jit_that_has_run():
    step, params = jax.jit(quantize_fn(linear)), {"w": W}
    step(params, X)

    def loop(params, x):
        x = lax.scan(lambda x, _: (step(params, x), None), x, length=3)[0]
        return (step(params, x) @ x).sum()

    for fn in (loop, jax.grad(loop)):
        rows = mxfp.report(fn, params, X).rows
        assert [(r.path, r.share) for r in rows] == [("w", 0.6), ("w", 0.2), (None, 0.2)]
    assert_quantized(step(params, X), X, W)


def test_the_report_names_a_stored_format_that_is_not_the_recipes():
    (row,) = mxfp.report(quantize_fn(linear), {"w": mxfp.quantize(W, "mxfp4", 0)}, X).rows
    assert (row.recipe, row.note.split(";")[0]) == ("mxfp8", "its weight is stored as mxfp4")


def test_the_report_knows_that_a_gathered_weight_is_decoded():
    qfn = quantize_fn(SPELLINGS["shard_map"], None)
    (row,) = mxfp.report(qfn, mxfp.quantize(W, "mxfp4", 0), X).rows
    assert (row.recipe, row.backend) == (None, None)


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.grad, marks=slow)])
def test_an_eager_scan_compiles_once(transform, caplog):
    def body(x, w):
        return jax.nn.relu(x @ w), None

    def model(w, x):
        return lax.scan(body, x, w)[0].sum()

    run, stack = transform(quantize_fn(model)), W[None]
    first = run(stack, X)
    with jax.log_compiles():
        assert_array_equal(run(stack, X), first)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_loops_that_differ_in_a_constant_share_no_program():
    def model(w, x, factor):
        return lax.scan(lambda x, w: (x @ w * factor, None), x, w)[0]

    for factor in (1.0, 2.0, jnp.full(32, 4.0), jnp.full(32, 8.0)):
        assert_quantized(quantize_fn(model)(W[None], X, factor) / factor, X, W)


@pytest.mark.parametrize(
    "name", [n if n in ("einsum", "jit") else pytest.param(n, marks=slow) for n in SPELLINGS]
)
def test_python_may_read_values(name):
    def model(w, x):
        assert float(jax.nn.relu(w).max()) > 0
        y = SPELLINGS[name](w, x)
        return y if np.isfinite(np.asarray(lax.stop_gradient(y))).all() else None

    assert_quantized(quantize_fn(model)(W, X), X, W)
    packed = mxfp.quantize(W, "mxfp4", 0)
    expected = oracle.fake_quantize(W, "mxfp4", 0)
    oracle.assert_product(quantize_fn(model, None)(packed, X), oracle.f64(X), expected)


@slow
def test_python_may_branch_under_grad_but_not_under_jit():
    def model(w, x):
        y = jax.nn.relu(x) @ w
        return y.sum() if y[0, 0] < 1e9 else 0.0

    assert_quantized(jax.grad(quantize_fn(model))(W, X), np.maximum(X, 0).T, np.ones((32, 32)))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(quantize_fn(model))(W, X)


@pytest.mark.parametrize("name", ["transpose", "transpose(k)", "mxfp.product", "mxfp.default.0"])
def test_a_scope_may_have_any_name(name):
    qfn = quantize_fn(jax.named_scope(name)(linear))
    assert_quantized(qfn({"w": W}, X), X, W)
    assert rows_of(qfn, {"w": W}, X) == [("w", "mxfp8")]


def test_the_report_keeps_the_order_of_dots_that_share_an_input():
    qfn = quantize_fn(lambda p, x: (x @ p["a"], -x @ p["b"], x @ p["c"]))
    assert rows_of(qfn, dict.fromkeys("abc", W), X) == [(name, "mxfp8") for name in "abc"]


def test_columns_that_an_index_picks_are_a_weight():
    qfn, ids = quantize_fn(lambda head, ids: X @ head[:, ids]), np.array([7, 0, 7, 30])
    for head in (W, mxfp.quantize(W, "mxfp8", 0)):
        assert_quantized(jax.jit(qfn)(head, ids), X, W[:, ids])
    # Beside a whole weight, they are tokens.
    embed = quantize_fn(lambda p: p["w"] @ p["table"][:, ids], mxfp.Recipe((None, "mxfp4")))
    product = embed({"w": W, "table": X})
    oracle.assert_product(product, oracle.fake_quantize(W, "mxfp4"), oracle.f64(X[:, ids]))


def test_a_mapped_ragged_dot():
    def stages(w, x):
        return jax.vmap(lax.ragged_dot)(x, w, sizes)

    w, x = jnp.stack([W, -W, W.T, X]).reshape(2, 2, 32, 32), X.reshape(2, 16, 32)
    sizes, qfn = jnp.array([[5, 11], [16, 0]]), quantize_fn(stages)
    product, pull_back = jax.vjp(jax.jit(qfn), w, x)
    gradient, _ = pull_back(jnp.ones_like(product))
    served = quantize_fn(stages)(mxfp.quantize_params(stages, w, x, format="mxfp8"), x)
    for stage, expert, rows in (0, 0, slice(5)), (0, 1, slice(5, 16)), (1, 0, slice(16)):
        tokens = x[stage, rows]
        assert_quantized(product[stage, rows], tokens, w[stage, expert])
        assert_quantized(served[stage, rows], tokens, w[stage, expert])
        assert_quantized(gradient[stage, expert], tokens.T, np.ones(tokens.shape))
    (row,) = mxfp.report(qfn, w, x).rows
    assert (row.recipe, row.sizes) == ("mxfp8", (2, 16, 32, 32))
    _, stats = mxfp.monitor(lambda w: qfn(w, x).sum(), w)
    assert stats[""]["input"].amax == abs(x).max()
