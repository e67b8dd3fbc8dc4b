import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mxfp
from tests.support import oracle

quantize_fn = functools.partial(mxfp.quantize_fn, backend="reference")
dot = functools.partial(mxfp.quantized_dot, backend="reference")


@pytest.fixture
def data(rng):
    return [jnp.asarray(rng.normal(size=(32, 32)), jnp.float32) for _ in "wx"]


def assert_quantized(actual, x, w, format="mxfp8"):
    oracle.assert_product(
        actual, oracle.fake_quantize(x, format), oracle.fake_quantize(w, format, 0)
    )


def carried_through_a_loop(w, x):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1], c[2] @ c[1]), (0, w, x))[2]


def in_shard_map(w, x):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    fsdp = lambda w, x: x @ lax.all_gather(w, "d", tiled=True)  # noqa: E731
    return jax.shard_map(fsdp, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(w, x)


SPELLINGS = {
    "matmul": lambda w, x: x @ w,
    "dot": lambda w, x: jnp.dot(x, w),
    "einsum": lambda w, x: jnp.einsum("kab,mk->mab", w.reshape(32, 4, 8), x).reshape(32, 32),
    "tensordot": lambda w, x: jnp.tensordot(x, w.T, (1, 1)),
    "weight first": lambda w, x: (w.T @ x.T).T,
    "pieces": lambda w, x: x @ jnp.concatenate([w[:, :8], jnp.split(w, [8], 1)[1]], axis=1),
    "expert": lambda w, x: x @ w[None][jnp.array([0])][0],
    "ragged": lambda w, x: lax.ragged_dot(x, w[None], jnp.array([32])),
    "jit": jax.jit(lambda w, x: x @ jax.jit(jnp.transpose)(w.T)),
    "remat": jax.checkpoint(lambda w, x: x @ w),
    "scanned weights": lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w[None])[0],
    "scanned inputs": lambda w, x: lax.map(lambda x: x @ w, x[None])[0],
    "cond": lambda w, x: lax.cond(x.sum() < 1e9, lambda: x @ w, lambda: x),
    "while": carried_through_a_loop,
    "vmap": jax.vmap(lambda w, x: w.T @ x, (None, 0)),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_reaches_the_matmul_and_its_gradients(name, data):
    (w, x), qfn = data, quantize_fn(SPELLINGS[name])
    assert_quantized(qfn(w, x), x, w)
    if name != "while":
        grad_w, grad_x = jax.jit(lambda w, x: jax.vjp(qfn, w, x)[1](x + 1))(w, x)
        assert_quantized(grad_w, x.T, x + 1)
        assert_quantized(grad_x, x + 1, w.T)


def test_a_weight_on_the_left_takes_the_weights_entry(data):
    w, x = data
    product = quantize_fn(lambda w, x: w @ x, mxfp.Recipe((None, "mxfp4")))(w, x)
    oracle.assert_product(product, oracle.fake_quantize(w, "mxfp4"), oracle.f64(x))


@pytest.mark.parametrize("order", [(None, "mxfp8", "mxfp4"), ("mxfp4", "mxfp8", None)])
def test_what_was_traced_before_does_not_matter(order, data):
    (w, x), plain = data, jax.jit(lambda w, x: jnp.dot(x, w, precision="highest"))
    for format in order:
        fn = plain if format is None else jax.jit(quantize_fn(plain, format))
        assert_quantized(fn(w, x), x, w, format)


def test_rules_go_by_path_and_the_first_match_wins(data):
    w, x = data
    params = {"layers": [{"w": w}, {"w": w}, {"w": w}], "head": w}

    def every(params, x):
        return [jnp.dot(x, w, precision="highest") for w in jax.tree.leaves(params)]

    rules = {"layers/0/w": "mxfp4", "layers/1/.*": None, "layers/.*": "mxfp8"}
    for product, format in zip(
        quantize_fn(every, rules)(params, x), [None, "mxfp4", None, "mxfp8"], strict=True
    ):
        assert_quantized(product, x, w, format)
    with pytest.raises(ValueError, match=r"'layers' matches no parameter.*head, layers/0/w"):
        quantize_fn(every, {"layers": "mxfp8"})(params, x)


def test_activations_are_left_alone(data):
    def scores(params, tokens):
        embedded = params["table"][tokens]
        updated = lax.fori_loop(0, 2, lambda _, h: h @ embedded, params["start"])
        return embedded @ embedded.T, updated

    params, tokens = {"table": data[0], "start": data[1]}, jnp.arange(32)
    for actual, expected in zip(
        quantize_fn(scores)(params, tokens), scores(params, tokens), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_other_arguments_and_results_pass_as_they_are(data):
    def fn(params, x, *, train, name):
        """Doc."""
        return {
            "y": params["act"](x @ params["w"]) if train else None,
            "name": name,
            "n": params["n"],
        }

    (w, x), qfn = data, quantize_fn(fn)
    result = qfn(params={"w": w, "act": jnp.negative, "n": 3}, x=x, train=True, name="a")
    assert (result["name"], result["n"]) == ("a", 3)
    assert_quantized(-result["y"], x, w)
    assert (inspect.signature(qfn), qfn.__doc__) == (inspect.signature(fn), "Doc.")


def test_custom_derivatives_stay_right(data):
    @jax.custom_vjp
    def tripled_gradient(w):
        return w

    tripled_gradient.defvjp(lambda w: (w, None), lambda _, g: (3 * g,))
    w, x = data
    gradient = jax.grad(quantize_fn(lambda w, x: (x @ tripled_gradient(w)).sum()))(w, x)
    assert_quantized(gradient / 3, x.T, np.ones((32, 32)))


def test_a_matmul_out_of_reach_is_warned_of_and_reported(data):
    inside = jax.custom_jvp(lambda w, x: x @ w)
    inside.defjvp(lambda primals, tangents: (inside(*primals), tangents[0]))
    (w, x), qfn = data, quantize_fn(lambda params, x: inside(params["w"], x))
    with pytest.warns(UserWarning, match="'w' stays unquantized: it is inside a custom derivative"):
        product, tangent = jax.jvp(lambda w: qfn({"w": w}, x), (w,), (x,))
    np.testing.assert_array_equal(product, x @ w)
    np.testing.assert_array_equal(tangent, x)
    (row,) = mxfp.report(qfn, {"w": w}, x).rows
    assert (row.path, row.recipe) == ("w", None)


def test_a_quantized_dot_in_the_model_keeps_its_recipe(data):
    w, x = data
    assert_quantized(quantize_fn(lambda w, x: dot(x, w), "mxfp4")(w, x), x, w)


def test_a_traced_key_reaches_dots_inside_loops(data):
    @jax.jit
    def gradient(key):
        qfn = quantize_fn(SPELLINGS["scanned weights"], "mxfp4", key=key)
        return jax.grad(lambda w: (qfn(w, data[1]) ** 2).sum())(data[0])

    assert (gradient(jax.random.key(0)) != gradient(jax.random.key(1))).any()


def test_the_trace_grows_linearly_with_the_layers(data):
    def size(layers):
        model = quantize_fn(lambda ws, x: functools.reduce(jnp.dot, ws, x))
        return len(jax.make_jaxpr(model)([data[0]] * layers, data[1]).eqns)

    assert size(40) == 10 * size(4)


def test_report():
    def model(params, x):
        x = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0]
        return x @ x.T, x[:32, :32] @ params["tiny"], x @ params["head"].T

    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    params = {"stack": shaped(3, 4096, 4096), "tiny": shaped(32, 32), "head": shaped(4096, 4096)}
    qfn = jax.jit(mxfp.quantize_fn(model, {"stack|tiny": "mxfp8"}, device="NVIDIA B200"))
    report = mxfp.report(qfn, params, shaped(4096, 4096))
    assert [
        (r.path, r.shape[0], r.recipe, r.backend, round(r.share, 3), r.note) for r in report.rows
    ] == [
        ("stack", 4096, "mxfp8", "scaled_matmul", 0.6, ""),
        (None, 4096, None, None, 0.2, "no operand is a parameter"),
        ("tiny", 32, "mxfp8", "scaled_matmul", 0, "will not pay: too small at M=32, N=32, K=32"),
        ("head", 4096, None, None, 0.2, "no rule matches"),
    ]
    assert str(report).endswith("2 of 4 matmuls, 60.0% of the FLOPs.")
    with pytest.raises(TypeError, match="model is not quantized"):
        mxfp.report(model, params, shaped(4096, 4096))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": {"(": "fp8"}}, "not a regular expression"),
        ({"recipe": {"w": "fp9"}}, "Unknown recipe"),
        ({"backend": "triton"}, "Unknown back end"),
        ({"device": "abacus"}, "Unknown device"),
    ],
)
def test_bad_options_fail_when_wrapping(options, message):
    with pytest.raises(ValueError, match=message):
        mxfp.quantize_fn(jnp.dot, **options)
