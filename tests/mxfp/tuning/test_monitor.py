import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import mxfp
from tests.support import oracle

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X, G, W = (
    (rng.normal(size=shape) * np.exp(2 * rng.normal(size=shape))).astype("f")
    for shape in ((8, 64), (2, 8, 32), (2, 64, 32))
)
RECIPE = mxfp.Recipe(mxfp.Quantizer("mxfp4", "floor"))


def expected(x, axis, format="mxfp4"):
    """The amax, underflow, saturation and SQNR under the scale rule "floor"."""
    x, rounded = oracle.f64(x), oracle.fake_quantize(x, format, axis, "floor")
    if format is None:
        return np.abs(x).max(), 0, 0, np.inf
    blocks = np.abs(np.moveaxis(x, axis, -1).reshape(-1, 32))
    limits = 1.5 * 2 ** np.floor(np.log2(blocks.max(1, keepdims=True)))
    sqnr = -20 * np.log10(oracle.relative_error(rounded, x))
    return np.abs(x).max(), np.mean((rounded == 0) & (x != 0)), np.mean(blocks > limits), sqnr


def assert_layer(roles, x, w, g, format="mxfp4"):
    for role, tensor, axis in ("input", x, -1), ("weight", w, 0), ("gradient", g, -1):
        assert_allclose(roles[role], expected(tensor, axis, format), rtol=1e-4, err_msg=role)


def in_shard_map(w, x):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    return jax.shard_map(lambda w, x: x @ w, mesh=mesh, **specs)(w, x)


LAYERS = {
    "plain": lambda w, x: x @ w,
    "left": lambda w, x: (w.T @ x.T).T,
    "remat": jax.checkpoint(lambda w, x: x @ w),
    "cond": lambda w, x: lax.cond(x[0, 0] < 1e9, lambda: x @ w, lambda: 2 * x @ w),
    "microbatches": lambda w, x: lax.map(lambda x: x @ w, x.reshape(4, 2, 64)).reshape(8, 32),
    "twice": lambda w, x: jnp.concatenate([x[:3] @ w, x[3:] @ w]),
    "ragged": lambda w, x: lax.ragged_dot(x, w[None], jnp.array([8])),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize(
    "name", [n if n == "microbatches" else pytest.param(n, marks=slow) for n in LAYERS]
)
def test_the_figures_of_each_role(name):
    layer = jax.jit(mxfp.quantize_fn(lambda p, x: LAYERS[name](p["w"], x), RECIPE))

    def loss(params, x):
        return (layer(params, x) * G[0]).sum()

    plain = loss({"w": W[0]}, X)
    value, stats = jax.jit(lambda *args: mxfp.monitor(loss, *args))({"w": W[0]}, X)
    assert_allclose(value, plain, rtol=1e-5)
    assert_layer(stats["w"], X, W[0], G[0])


@slow
@pytest.mark.parametrize("around", [jax.vmap, lambda f: lambda x: lax.map(f, x)])
def test_a_loop_around_the_wrapper(around):
    layer = mxfp.quantize_fn(lambda p, x: x @ p["w"], RECIPE)

    def loss(params):
        return (around(lambda x: layer(params, x))(X) * G[0]).sum()

    assert_layer(mxfp.monitor(loss, {"w": W[0]})[1]["w"], X, W[0], G[0])


def stack_loss(params, x):
    return (lax.map(lambda w: x @ w, params["<w>"]) * G).sum()


def test_a_stack_has_an_axis_a_table_and_a_plot():
    loss = mxfp.quantize_fn(stack_loss, {r"<w>\[1\]": None, ".*": RECIPE})
    _, stats = jax.jit(lambda *args: mxfp.monitor(loss, *args))({"<w>": W}, X)
    for i, format in enumerate(["mxfp4", None]):
        assert_layer(jax.tree.map(lambda x, i=i: x[i], stats["<w>"]), X, W[i], G[i], format)
    assert str(stats).splitlines()[-1].split() == [
        "<w>[1]", "gradient", f"{np.abs(G[1]).max():.3g}", "0.0%", "0.0%", "inf",
    ]  # fmt: skip
    assert "&lt;w&gt;[0]" in stats._repr_html_()
    amax = stats.plot().axes[0]
    assert [label.get_text() for label in amax.get_yticklabels()] == ["<w>[0]", "<w>[1]"]
    assert_allclose(amax.lines[1].get_xdata(), np.abs(W).max(axis=(1, 2)))


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    loss = mxfp.quantize_fn(stack_loss, RECIPE)
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))):
        args = jax.device_put(({"<w>": W}, X), ({"<w>": jax.P(None, None, "b")}, jax.P("a")))
        _, stats = jax.jit(lambda *args: mxfp.monitor(loss, *args))(*args)
    for i in range(2):
        layer = jax.tree.map(lambda x, i=i: np.asarray(x)[i], stats["<w>"])
        assert_layer(layer, X, W[i], G[i])


@slow
@jax.numpy_rank_promotion("allow")
def test_an_nnx_model_has_full_paths_and_keeps_its_state():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(64, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
        nnx.Linear(32, 8, rngs=rngs),
    )
    model = mxfp.quantize_params(nnx.Sequential(*layers), X, format=RECIPE)

    def loss(model, x):
        return model.layers[2](model.layers[1](model.layers[0](x))).sum()

    for run in (mxfp.monitor, nnx.jit(mxfp.monitor, static_argnums=0)):
        _, stats = run(loss, model, X)
        assert list(stats) == ["layers/0/kernel", "layers/2/kernel"]
        assert_allclose(stats["layers/0/kernel"]["input"], expected(X, -1), rtol=1e-4)
        assert stats["layers/0/kernel"]["weight"].sqnr_db == np.inf
        assert not model.layers[1].mean[...].any()


@slow
def test_figures_that_are_not_finite():
    def loss(params, x):
        return (x @ params["w"]).sum() + lax.stop_gradient(x @ params["frozen"]).sum()

    x = jnp.asarray(X).at[0, 0].set(jnp.inf)
    _, stats = mxfp.monitor(mxfp.quantize_fn(loss), {"w": W[0], "frozen": W[1]}, x)
    assert (stats["w"]["input"].amax, stats["w"]["gradient"].amax) == (np.inf, 1)
    assert np.isnan(stats["frozen"]["gradient"]).all()


def test_what_is_no_loss():
    layer = mxfp.quantize_fn(lambda w: X @ w)
    with pytest.raises(TypeError, match="one float scalar"):
        mxfp.monitor(layer, W[0])
    with pytest.raises(TypeError, match="is not quantized"):
        mxfp.monitor(lambda w: (X @ w).sum(), W[0])
    with pytest.raises(ValueError, match="takes a gradient"):
        mxfp.monitor(lambda w: jax.grad(lambda w: layer(w).sum())(w).sum(), W[0])
