"""Routers and adapters are left alone, unless a rule names them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
ROUTER = "it is a router, and no rule names it"


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.normal(size=s) / 6, jnp.float32) for name, s in shapes.items()}


# There are as many experts as bytes, so no width tells the router from the head.
PARAMS = normal(
    table=(256, 32),
    up=(32, 32),
    router=(32, 256),
    experts=(256, 32, 32),
    biases=(256, 32),
    head=(32, 256),
)
X, IDS, KEY = 6 * normal(x=(64, 32))["x"], jnp.arange(8), jax.random.key(0)


def left_alone(fn, params, *args, recipe="mxfp8"):
    rows = mxfp.report(mxfp.quantize_fn(fn, recipe), params, *args).rows
    return {row.path for row in rows if row.note == ROUTER and not row.recipe}


def top(scores):
    return lax.top_k(scores, 2)[1]


def in_groups(logits):
    """DeepSeek-V3's choice, among the best groups."""
    scores = (jax.nn.sigmoid(logits) + jnp.linspace(0, 0.1, 256)).reshape(-1, 8, 32)
    groups = top(lax.top_k(scores, 2)[0].sum(-1))
    is_open = jax.nn.one_hot(groups, 8).any(1)
    return top(jnp.where(is_open[..., None], scores, 0).reshape(-1, 256))


@jax.custom_jvp
def custom_top(scores):
    return top(scores)


custom_top.defjvps(None)


def sharded_top(scores):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("tokens",))
    return jax.shard_map(top, mesh=mesh, in_specs=jax.P("tokens"), out_specs=jax.P("tokens"))(
        scores
    )


CHOICES = {
    "top_k": top,
    "softmax": lambda s: top(jax.nn.softmax(s.astype(jnp.bfloat16) / 2)),
    "argsort": lambda s: jnp.argsort(-s)[:, :2],
    "argmax": lambda s: jax.nn.log_softmax(s).argmax(-1, keepdims=True),
    "approx_max_k": lambda s: lax.approx_max_k(s, 2)[1],
    "groups": in_groups,
    "jit": jax.jit(top),
    "remat": jax.checkpoint(top),
    "scan": lambda s: lax.map(top, s),
    "carry": lambda s: lax.scan(lambda old, _: (s, top(old)), jnp.zeros(s.shape), length=2)[1][1],
    "cond": lambda s: lax.cond(s[0, 0] > 0, top, lambda s: top(-s), s),
    "custom_jvp": custom_top,
    "shard_map": sharded_top,
}


def gathered(params, x, ids):
    return jnp.einsum("td,tkdf->tf", x, params["experts"][ids]) + params["biases"][ids].sum(1)


def ragged(params, x, ids):
    order, sizes = ids.ravel().argsort(), jnp.bincount(ids.ravel(), length=256)
    rows = lax.ragged_dot(x[order // ids.shape[1]], params["experts"], sizes)
    return rows[order.argsort()].reshape(*ids.shape, -1).sum(1)


def masked(params, x, ids):
    gates = jax.nn.one_hot(ids, 256).sum(1)
    return (gates[..., None] * jnp.einsum("td,edf->tef", x, params["experts"])).sum(1)


def hidden(params, x, choose=top, dispatch=gathered):
    x += jnp.tanh(x @ params["up"])
    return x + dispatch(params, x, choose(jax.jit(jnp.matmul)(x, params["router"])))


def logits(params, ids, **options):
    return hidden(params, params["table"][ids], **options) @ params["head"]


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_every_way_to_choose(choose):
    model = functools.partial(logits, choose=choose)
    assert left_alone(model, PARAMS, IDS) == {"router"}


@pytest.mark.parametrize("dispatch", [gathered, ragged, masked])
@pytest.mark.parametrize("choice", ["top_k", "argmax"])
def test_every_way_to_dispatch(choice, dispatch):
    def model(params, ids):
        return logits(params, ids, choose=CHOICES[choice], dispatch=dispatch).argmax(-1)

    assert left_alone(model, PARAMS, IDS) == {"router"}


def sample(scores):
    best, ids = lax.top_k(scores, 40)
    return jnp.take_along_axis(ids, jax.random.categorical(KEY, best)[:, None], 1)[:, 0]


def generate(params, ids):
    def step(state, _):
        ids, is_done = state
        angles = jnp.where(is_done, 0.0, 1)[:, None] @ X[:1]
        x = jnp.cos(angles) + params["table"][ids]
        ids = sample(hidden(params, x) @ params["head"])
        return (ids, is_done | (ids == 0)), ids

    return lax.scan(step, (ids, ids < 0), length=3)[1]


HEADS = {
    "sampled": lambda p, ids: sample(logits(p, ids)),
    "likeliest": lambda p, ids: lax.top_k(logits(p, ids), 5),
    "tied": lambda p, ids: top(hidden(p, p["table"][ids]) @ p["table"].T),
    "one_hot": lambda p, ids: top(hidden(p, jax.nn.one_hot(ids, 256) @ p["table"]) @ p["head"]),
    "no table": lambda p, _: sample(hidden(p, X, dispatch=ragged) @ p["head"]),
    "wide": lambda p, _: top(hidden(p, X) @ jnp.tile(p["head"], 4)),
    "generation": generate,
}


@pytest.mark.parametrize("model", HEADS.values(), ids=HEADS)
def test_a_vocabulary_head_is_no_router(model):
    assert left_alone(model, PARAMS, IDS) == {"router"}


def test_a_layer_whose_norm_chooses_is_no_router():
    assert not left_alone(lambda p: top(jnp.linalg.norm(X @ p["up"], axis=1)), PARAMS)


def gate(params, x):
    return lax.top_k(jax.nn.softmax(x @ params["router"]), 8)[1]


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_no_token_changes_its_experts(recipe):
    assert_array_equal(mxfp.quantize_fn(gate, recipe)(PARAMS, X), gate(PARAMS, X))
    assert (mxfp.quantize_fn(gate, {"router": recipe})(PARAMS, X) != gate(PARAMS, X)).any()


@pytest.mark.parametrize(
    ("rules", "recipe"),
    [
        ({".*": "fp8"}, None),
        ({"layers/.*": "fp8"}, None),
        ({".*/kernel": "fp8"}, None),
        ({r"layers/mlp/\w+/kernel": "fp8"}, None),
        ({r".*\[[01]\]": "fp8"}, None),
        ({".*": None, ".*gate.*": "fp8"}, None),
        ({"layers/mlp/gate/kernel": "fp8"}, "fp8"),
        ({".*/(up|gate)/.*": "fp8"}, "fp8"),
        ({r".*/gate/kernel\[[01]\]": "fp8"}, "fp8"),
        ({".*": "mxfp8", ".*gate.*": "fp8"}, "fp8"),
    ],
)
def test_a_rule_must_spell_its_name(rules, recipe):
    def model(params):
        return lax.map(lambda w: top(X @ w), params["layers"]["mlp"]["gate"]["kernel"])

    params = {"layers": {"mlp": {"gate": normal(kernel=(2, 32, 8))}}}
    (row,) = mxfp.report(mxfp.quantize_fn(model, rules), params).rows
    assert row.recipe == recipe


def test_a_function_that_reads_values_spares_the_router_of_every_layer():
    def model(params):
        return [np.asarray(gate(layer, X)) for layer in params]

    params = [{"router": PARAMS["router"]}, {"router": PARAMS["head"]}]
    assert_array_equal(mxfp.quantize_fn(model, "mxfp4")(params), model(params))


def test_an_outer_wrapper_spares_what_an_inner_one_cannot_see():
    inner = mxfp.quantize_fn(lambda params: X @ params["router"])
    assert left_alone(lambda params: top(inner(params)), PARAMS) == {"router"}


def loss(params, x):
    return jnp.square(lax.top_k(x @ params["up"] @ params["router"], 2)[0]).mean()


def packed_in(params):
    return {path for path, x in params.items() if isinstance(x, mxfp.QTensor)}


def test_packing():
    pack = functools.partial(mxfp.quantize_params, loss, PARAMS, X)
    assert packed_in(pack()) == packed_in(pack(format=mxfp.RECIPES["mxfp8"])) == {"up"}
    assert packed_in(pack(format={"router": "fp8"})) == {"router"}
    with pytest.raises(ValueError, match="a pattern that names it"):
        mxfp.quantize_params(gate, PARAMS, X)


@pytest.mark.slow
def test_the_tools_that_measure():
    assert packed_in(mxfp.calibrate(loss, PARAMS, [(X,)])) == {"up"}
    assert mxfp.choose_rules(loss, PARAMS, [(X,)], ["mxfp4"], bits=5) == {"up": "mxfp4"}
    assert set(mxfp.capture(loss, PARAMS, X)) == {"up"}
    _, stats = mxfp.monitor(mxfp.quantize_fn(loss), PARAMS, X)
    assert stats["up"]["weight"].sqnr_db < stats["router"]["weight"].sqnr_db == np.inf


def adapted():
    init = nnx.initializers.normal(1)
    return nnx.Sequential(nnx.LoRALinear(32, 8, lora_rank=4, b_initializer=init, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("rules", ["mxfp4", {"layers/.*": "mxfp4"}])
def test_adapters_are_left_alone(rules):
    plain, model = adapted(), mxfp.quantize_model(adapted(), rules)
    notes = [row.note for row in mxfp.report(model, X).rows if not row.recipe]
    assert notes == ["it is a LoRA adapter, and no rule names it"] * 2
    assert_allclose(model.layers[0].lora(X), plain.layers[0].lora(X), rtol=1e-6)
    graphdef, state = nnx.split(plain)
    qfn = mxfp.quantize_fn(lambda state: nnx.merge(graphdef, state)(X), rules)
    assert [row.recipe for row in mxfp.report(qfn, state).rows] == ["mxfp4", None, None]


@pytest.mark.parametrize("name", ["kernel_lora_a", "up/lora_b/kernel", "up.lora_A.default.weight"])
def test_adapters_are_known_by_their_names(name):
    params = dict.fromkeys([name, "kv_lora_attention"], jnp.ones((32, 4)))

    def recipes(rules):
        qfn = mxfp.quantize_fn(lambda params: [X @ w for w in params.values()], rules)
        return [row.recipe for row in mxfp.report(qfn, params).rows]

    assert recipes({".*": "fp8"}) == [None, "fp8"]
    assert recipes({".*lora.*": "fp8"}) == ["fp8", "fp8"]


@pytest.mark.parametrize("pattern", [".*lora.*", ".*/lora/.*", ".*_[ab]"])
def test_a_rule_can_name_adapters(pattern):
    wrapped = mxfp.quantize_model(adapted(), {pattern: "fp8"})
    assert [row.recipe for row in mxfp.report(wrapped, X).rows] == [None, "fp8", "fp8"]
    packed = mxfp.quantize_params(adapted(), X, format={pattern: "fp8"})
    assert [row.recipe for row in mxfp.report(packed, X).rows] == [None] + ["stored fp8"] * 2
