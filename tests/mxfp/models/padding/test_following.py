"""With `masks`, a padded batch gives what its sequences give one by one."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import GroupedQueryAttention

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)
N = 4  # The batch, the length and the width, so that no shape says which axis is which.
MASK = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1], [1, 1, 0, 0]], bool)
TOKENS = rng.permutation(N * N).reshape(N, N).astype(np.int32)
SHAPES = {"embed": (N * N, N), "a": (N, N), "b": (N, N), "up": (2, N, N), "down": (2, N, N)}
PARAMS = {name: rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}


@pytest.fixture(autouse=True)
def settings():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def attending(p, x, mask):
    scores = jnp.where(mask[:, None], (x @ p["a"]) @ x.mT, -1e30)
    return jax.nn.softmax(scores) @ x


def time_major(p, x, mask):
    return jnp.einsum("dn,tbd->ntb", p["a"], x.swapaxes(0, 1)).T @ np.tri(N, dtype="f")


def looping(p, x, mask):
    x = lax.scan(jax.checkpoint(lambda x, w: (jax.nn.relu(x @ w) + x, None)), x, p["up"])[0]
    x = lax.cond(mask.any(), lambda x: x @ p["a"], jnp.zeros_like, x)
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * 2), (0, x))[1]


@jax.custom_vjp
def permute(x, order):
    return x[order]


permute.defvjp(lambda x, order: (x[order], order), lambda order, g: (g[order.argsort()], None))


def sorting(p, x, mask):
    rows = x.reshape(-1, N)
    experts = (rows[:, 0] > 0).astype(jnp.int32)
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=2)
    hidden = lax.ragged_dot(permute(rows, order), p["up"], sizes) + p["a"][experts[order]]
    y = lax.ragged_dot(hidden, p["down"], sizes)
    return jnp.zeros_like(rows).at[order].add(y).reshape(x.shape)


def dispatching(p, x, mask):
    """Experts with a capacity. Their unused slots hold zeros."""
    rows = x.reshape(-1, N)
    chosen = jax.nn.one_hot((rows[:, 0] > 0).astype(jnp.int32), 2)
    slots = jax.nn.one_hot((chosen.cumsum(0) - 1).astype(jnp.int32), len(rows)) * chosen[..., None]
    y = jnp.einsum("ecd,edf->ecf", jnp.einsum("tec,td->ecd", slots, rows), p["up"])
    return jnp.einsum("tec,ecf->tf", slots, y).reshape(x.shape)


def with_a_prefix(p, x, mask):
    return (jnp.concatenate([jnp.zeros_like(x, shape=(len(x), 1, N)), x], 1) @ p["a"])[:, 1:]


def pooling(p, x, mask):
    return jnp.where(mask[..., None], x, 0).sum(1)


def behind_a_barrier(p, x, mask):
    x, turned, w = lax.optimization_barrier((x, x.swapaxes(0, 1), p["a"]))
    return x @ w + turned.swapaxes(0, 1)


def by_sequence(model, params):
    found = collections.defaultdict(list)
    for tokens, mask in zip(TOKENS, MASK, strict=True):
        alone = mxfp.capture(model, params, tokens[None, mask], mask[None, mask])
        for name, (x, _) in alone.items():
            found[name].append(x)
    return {name: np.concatenate(rows) for name, rows in found.items()}


def assert_same_rows(captured, expected):
    assert captured.keys() == expected.keys()
    for name, (x, _) in captured.items():
        pair = (rows[rows.any(1)] for rows in (x, expected[name]))
        assert_allclose(*(rows[rows.sum(1).argsort()] for rows in pair), atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "layer",
    [
        time_major,
        behind_a_barrier,
        *(
            pytest.param(layer, marks=pytest.mark.slow)
            for layer in (attending, looping, sorting, dispatching, with_a_prefix, pooling)
        ),
    ],
)
def test_capture_keeps_only_the_real_rows(layer):
    def model(p, tokens, mask):
        return jax.jit(layer)(p, jnp.take(p["embed"], tokens, axis=0), mask) @ p["b"]

    assert_same_rows(
        mxfp.capture(model, PARAMS, TOKENS, MASK, masks=MASK), by_sequence(model, PARAMS)
    )


@pytest.mark.slow
def test_an_nnx_model_with_our_attention_and_state():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(N * N, 32, rngs=rngs)
            self.attention = GroupedQueryAttention(2, 32, 32, recipe=None, format=None, rngs=rngs)
            self.last = nnx.Variable(jnp.zeros(32))

        def __call__(self, tokens):
            y = self.attention(self.embed(tokens))
            self.last[...] = y[0, 0]
            return y

    model, mask = Model(nnx.Rngs(0)), np.arange(N)[None] < 3
    expected = {name: x for name, (x, _) in mxfp.capture(model, TOKENS[:1, :3]).items()}
    assert_same_rows(mxfp.capture(model, TOKENS[:1], masks=mask), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    def shard(w, x):
        return lax.psum(jnp.tanh(x @ w), "x")

    def model(p, x):
        y = jax.shard_map(shard, in_specs=(P(), P("x")), out_specs=P())(p["a"], x)
        return y @ p["b"]

    x, mask = PARAMS["embed"].reshape(N, N, N), np.tile(MASK[:2], (2, 1))
    y = np.tanh(x @ PARAMS["a"]).reshape(2, 2, N, N).sum(0)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        found = mxfp.capture(model, PARAMS, jax.device_put(x, P("x")), masks=mask)
    shards = np.concatenate([found.pop(f"a[{i}]")[0] for i in range(2)])
    assert_same_rows(found | {"a": (shards, None)}, {"a": x[mask], "b": y[MASK[:2]]})


def test_each_argument_may_have_its_own_mask():
    x, masks = PARAMS["embed"].reshape(N, N, N), (MASK.astype(int), None)
    found = mxfp.capture(lambda p, x, y: (x @ p["a"], y @ p["b"]), PARAMS, x, x, masks=masks)
    assert_array_equal(found["a"][0], x[MASK])
    assert_array_equal(found["b"][0], PARAMS["embed"])


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([MASK, MASK], "masks has 2, but must be a list with a mask for each of the 1"),
        (MASK, "masks is a ndarray"),
        ([MASK[:, 1:]], r"masks\[0\] has the shape \(4, 3\).* \[\(4, 4\)\]"),
        ([TOKENS], "the integers 0 and 1"),
        ([np.float32(MASK)], "array of booleans"),
        ([(MASK, MASK)], "tuple of 2 masks, but there are 1 inputs"),
    ],
)
def test_bad_masks(masks, message):
    with pytest.raises(ValueError, match=message):
        mxfp.calibrate(lambda p, i: p["embed"][i] @ p["a"], PARAMS, [(TOKENS,)], masks=masks)
