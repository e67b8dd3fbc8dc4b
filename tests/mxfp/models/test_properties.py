"""Properties of generated models, in every way of calling them.

A matmul's result changes exactly if the report says so, and nothing else about a model changes.
"""

import collections
import copy
import functools
import gc
import inspect
import pickle
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from tests.support import oracle

pytestmark = [pytest.mark.usefixtures("as_flax_expects"), pytest.mark.filterwarnings("error")]
X = np.random.default_rng(0).normal(size=(4, 32)).astype("f")
IDS = np.array([5, 0, 7, 7])

# Each gives a list of products, and has so many stacked layers, if any.
USES = {
    "dense": (lambda w, x: [x @ w], 0),
    "left": (lambda w, x: [(w.T @ x.T).T], 0),
    "jit": (jax.jit(lambda w, x: [jnp.einsum("md,dn->mn", x, w)]), 0),
    "remat": (jax.checkpoint(lambda w, x: [x @ w]), 0),
    "cond": (lambda w, x: [lax.cond(x.sum() < 1e9, lambda: x @ w, lambda: x)], 0),
    "lookup": (lambda w, x: [jax.nn.one_hot(IDS, 32) @ w], 0),
    "scan": (lambda w, x: list(lax.map(lambda w: x @ w, w)), 3),
    "indexed": (lambda w, x: [x @ w[i] for i in range(2)], 2),
}


class Block(nnx.Module):
    def __init__(self, use, rng):
        layers = USES[use][1]
        self.use, self.calls = use, nnx.BatchStat(jnp.zeros(()))
        self.w = nnx.Param(jnp.asarray(rng.normal(size=(layers,) * (layers > 0) + (32, 32)), "f"))

    def __call__(self, x):
        return USES[self.use][0](self.w[...], x)


class Model(nnx.Module):
    """Blocks side by side."""

    def __init__(self, rng):
        uses = rng.choice(list(USES), 3, replace=False).tolist()
        self.blocks = nnx.List([Block(use, rng) for use in [*uses, uses[0]]])
        self.blocks[-1].w = self.blocks[0].w
        self.blocks[1].w.set_metadata(note="kept")
        self.title = "generated"

    def __call__(self, x):
        return [block(x) for block in self.blocks]

    def block(self, index):
        """Counts a call of it."""
        self.blocks[index].calls[...] += 1
        return {"block": self.blocks[index], "weight": self.blocks[index].w, "model": self}

    def generate(self, x, limit):
        outputs = []
        while (block := self.block(len(outputs))["block"]).calls[...] < limit:
            outputs.append(USES[block.use][0](block.w[...], x))
            if len(outputs) == len(self.blocks) or np.isnan(outputs[-1][0]).any():
                break
        return outputs

    def stream(self, x):
        yield from (block(x) for block in self.blocks)


def generated(seed):
    """A model, rules for it, and the format that they give each of its products."""
    rng = np.random.default_rng(seed)
    model = Model(rng)
    names = [
        [f"blocks/{i}/w[{layer}]" for layer in range(USES[block.use][1])] or [f"blocks/{i}/w"]
        for i, block in enumerate(model.blocks)
    ]
    chosen = rng.permutation([name for each in names for name in each])[:3].tolist()
    formats = {name: [None, "mxfp8", "mxfp4"][rng.integers(3)] for name in chosen}
    rest = [None, "mxfp4"][seed % 3 != 2]

    def format_of(index, name):
        tied = [re.sub(r"\d", i, name, count=1) for i in "03"] if index in (0, 3) else [name]
        format = next((formats[each] for each in formats if each in tied), rest)
        return None if model.blocks[index].use == "lookup" else format

    rules = {re.escape(name): format for name, format in formats.items()}
    expected = [[format_of(i, name) for name in each] for i, each in enumerate(names)]
    return model, rules | ({".*": rest} if rest else {}), expected


def split_and_merge(model, x):
    graphdef, state = nnx.split(model)
    return jax.jit(lambda state: nnx.merge(graphdef, state)(x))(state)


CALLS = {
    "eager": lambda model, x: model(x),
    "jax.jit": jax.jit(lambda model, x: model(x)),
    "nnx.jit": nnx.jit(lambda model, x: model(x)),
    "split and merge": split_and_merge,
    "parts": lambda model, x: [block(x) for block in model.blocks],
}


def assert_products(products, model, formats):
    for block, results, each in zip(model.blocks, products, formats, strict=True):
        x = np.eye(32)[IDS] if block.use == "lookup" else X
        for result, w, format in zip(results, block.w[...].reshape(-1, 32, 32), each, strict=True):
            rounded = oracle.fake_quantize(x, format), oracle.fake_quantize(w, format, 0)
            oracle.assert_product(result, *rounded)


def seeds(quick, count):
    return [s if s < quick else pytest.param(s, marks=pytest.mark.slow) for s in range(count)]


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_product_changes_exactly_as_the_report_says(seed, way):
    model, rules, formats = generated(seed)
    wrapped = mxfp.quantize_model(model, rules, backend="reference")
    assert_products(CALLS[way](wrapped, X), model, formats)
    rows = mxfp.report(CALLS[way], wrapped, X).rows
    reported = [row.recipe for row in rows for _ in range(row.flops // (2 * X.size * 32))]
    assert reported == [format for each in formats for format in each]


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_all_but_the_rounding_is_as_in_the_plain_model(seed):
    model, rules, formats = generated(seed)
    wrapped = mxfp.quantize_model(model, rules, backend="reference")
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(type(wrapped), name) == getattr(Model, name)
    assert inspect.signature(wrapped.block) == inspect.signature(model.block)
    assert (wrapped.title, wrapped.block.__doc__) == (model.title, model.block.__doc__)
    assert_products(wrapped.generate(X, limit=2), model, formats)
    assert_products(list(wrapped.stream(X)), model, formats)
    model.generate(X, limit=2)
    for each in (model, wrapped):
        assert each.generate(X, limit=2) == []
        found = each.block(1)
        assert found["block"] is each.blocks[1]
        assert found["weight"] is each.blocks[1].w
        assert found["model"] is each
        found["block"].calls[...] += 10
    assert jax.tree.structure(nnx.state(wrapped)) == jax.tree.structure(nnx.state(model))
    jax.tree.map(assert_array_equal, nnx.state(wrapped), nnx.state(model))
    graphdef, state = pickle.loads(pickle.dumps(nnx.split(wrapped)))
    for twin in (
        pickle.loads(pickle.dumps(wrapped)),
        copy.deepcopy(wrapped),
        nnx.merge(graphdef, state),
    ):
        assert (type(twin), twin.blocks[1].w.note) == (type(wrapped), "kept")
        assert twin.blocks[0].w is twin.blocks[3].w
        assert_products(twin(X), model, formats)


@pytest.mark.parametrize("way", ["eager", "jax.jit", "nnx.jit"])
def test_a_rule_for_a_tied_head_holds_everywhere(way):
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
            self.head.kernel = self.embed.embedding

        def __call__(self, ids):
            return self.head(self.embed(ids))

    model = Tied(nnx.Rngs(0))
    wrapped = mxfp.quantize_model(model, {"head/.*": None, ".*": "mxfp4"})
    assert_allclose(CALLS[way](wrapped, IDS), model(IDS), atol=1e-6)
    (row,) = mxfp.report(CALLS[way], wrapped, IDS).rows
    assert (row.path, row.recipe) == ("head/kernel", None)


class Scaled(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x @ self.param("w", lambda _: jnp.full((32, 2), 1.1))


def test_a_linen_model_pickles():
    wrapped = mxfp.quantize_model(Scaled(), "mxfp4", backend="reference")
    twin = pickle.loads(pickle.dumps(wrapped))
    assert twin == wrapped
    assert_array_equal(twin.apply(twin.init(jax.random.key(0), X), np.ones(32, "f")), [32, 32])


# A generated program is a list of steps. Each spells its matmul in one of the FORMS, puts that
# inside two of the NESTS, and has one of the HABITS of ordinary Python. When only weights are
# rounded, the wrapped program must do exactly what the plain one does with rounded weights.
ONLY_WEIGHTS = mxfp.Recipe((None, "mxfp4"))

FORMS = {
    "dense": lambda w, x: x @ w,
    "left": lambda w, x: (w.T @ x.T).T,
    "experts": lambda w, x: jnp.einsum("md,edn->men", x, w.reshape(32, 2, 16).swapaxes(0, 1)),
    "ragged": lambda w, x: lax.ragged_dot(x, w[None], jnp.array([len(x)])),
}


def in_a_batched_while(w, x):
    def row(x, steps):
        return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]

    return jax.vmap(row)(x, 1 + jnp.arange(len(x)) % 2)


def in_a_batched_cond(w, x):
    return jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ w, lambda: x))(x)


def batched_ragged(w, x):
    sizes = jnp.array([[len(x)]])
    return jax.vmap(lax.ragged_dot)(x[None], w[None, None], sizes)


RARER_FORMS = {
    "scaled": lambda w, x: x @ (w * 0.5),
    "divided": lambda w, x: x @ (w / jnp.float32(2)),
    "columns": lambda w, x: x @ w[:, np.arange(32) * 5 % 32],
    "named transpose": lambda w, x: jax.named_call(jnp.matmul, name="transpose(k)")(x, w),
    "batched while": in_a_batched_while,
    "batched cond": in_a_batched_cond,
    "batched ragged": batched_ragged,
}

NESTS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda w, x: lax.cond(jnp.ones(()) > 0, f, lambda w, x: x, w, x),
    "scan": lambda f: lambda w, x: lax.map(lambda x: f(w, x), x[None])[0],
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, x[None])[0],
    "wrapper": lambda f: mxfp.quantize_fn(f, None),
}


def assigns(step, x, given):
    given["caches"][0] = step(x) + given["caches"][0]
    return given["caches"][0]


def appends(step, x, given):
    given["caches"].append({"z": step(x), "a": x})
    return next(iter(given["caches"][-1].values()))


def reads_in_order(step, x, given):
    for factor in given["factors"].values():
        x = x * factor + 1
    return step(x)


def uses_a_property(step, x, given):
    step.x[...] = x
    return step.product


def drops_out(step, x, given):
    return step(step.dropout(x))


def counts_in_a_ref(step, x, given):
    given["counter"][...] += 1
    return step(x) + given["counter"][...]


def calls_back(step, x, given):
    jax.debug.callback(lambda: given["effects"].update(["callback"]))
    return step(x)


HABITS = [assigns, appends, reads_in_order, uses_a_property, drops_out, counts_in_a_ref, calls_back]


class Step(nnx.Module):
    def __init__(self, form, nests, habit, w):
        self.form, self.nests, self.habit, self.w = form, nests, habit, nnx.Param(w)
        self.x, self.dropout = nnx.Cache(jnp.asarray(X)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def _product(self):
        def product(w, x):
            return (FORMS | RARER_FORMS)[self.form](w, x).reshape(x.shape)

        for nest in self.nests:
            product = NESTS[nest](product)
        return product

    def __call__(self, x):
        return self._product()(self.w[...], x)

    @property
    def product(self):
        return self.x[...] @ self.w[...]


class Program(nnx.Module):
    """Every form, nest and habit comes up for each seed. `prepare` is applied to the weights."""

    def __init__(self, seed, habits, prepare=lambda w: w, forms=FORMS):
        rng = np.random.default_rng(seed)
        count = max(map(len, (forms, NESTS, habits)))
        forms, inner, outer, habits = (
            np.resize(rng.permutation(list(choices)), count).tolist()
            for choices in (forms, NESTS, NESTS, habits)
        )
        self.steps, weights = nnx.Dict(), rng.normal(size=(count, 32, 32)).astype("f") / 6
        for i in rng.permutation(count):
            nests = () if "ragged" in forms[i] else (inner[i], outer[i])
            w = jnp.asarray(prepare(weights[i]), "float32")
            self.steps[f"step{i}"] = Step(forms[i], nests, habits[i], w)

    def __call__(self, x, given):
        results = {}
        for name, step in self.steps.items():
            results[name] = x = jnp.tanh(step.habit(step, x, given))
        return results


def call_whole(model, x, given):
    return model(x, given)


def call_steps(model, x, given):
    return {name: step.habit(step, x, given) for name, step in model.steps.items()}


def inputs(x):
    return {"caches": [x], "factors": {"z": 2, "a": -1}, "counter": jax.new_ref(jnp.float32(0))}


def outcome(call, model, transform=lambda f: f):
    """All that a caller can see of one call."""
    counter, effects = jax.new_ref(jnp.float32(0)), collections.Counter()

    @transform
    def run(model, x):
        results = call(model, x, given := inputs(x) | {"counter": counter, "effects": effects})
        return [*results.values(), *jax.tree.leaves(given["caches"])]

    results = jax.block_until_ready(run(model, X))
    jax.effects_barrier()
    state = jax.tree.leaves(nnx.state(model, (nnx.Cache, nnx.RngCount)))
    return [*results, *state, counter[...]], effects


def rounded(w):
    return oracle.fake_quantize(w, "mxfp4", 0)


def assert_same(actual, expected):
    assert actual[1] == expected[1]
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert_allclose(ours, theirs, atol=2e-4)


def accumulated(model, x, given):
    def loss(model, x):
        return model(x, {**given, "caches": [x]})["step0"].sum(), jnp.int32(3)

    step = nnx.value_and_grad(loss, has_aux=True)
    batches = jnp.stack([x, -x])
    if type(model) is Program:
        results = jax.tree.map(lambda a, b: (a + b) / 2, *(step(model, x) for x in batches))
    else:
        results = mxfp.accumulate(step)(model, batches)
    return dict(enumerate(jax.tree.leaves(results)))


PREPARATIONS = {
    "wrapped": lambda model: mxfp.quantize_model(model, ONLY_WEIGHTS),
    "by a function": lambda model: mxfp.quantize_model(model, lambda *_: ONLY_WEIGHTS),
    "packed": lambda model: mxfp.quantize_params(model, X, inputs(X), format=ONLY_WEIGHTS),
}


@pytest.mark.parametrize(
    ("preparation", "call", "transform"),
    [
        ("wrapped", call_whole, nnx.jit),
        ("by a function", call_steps, nnx.jit),
        ("packed", call_whole, nnx.jit),
        pytest.param("wrapped", accumulated, nnx.jit, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("seed", seeds(1, 3))
def test_a_program_is_the_plain_one_with_rounded_weights(seed, preparation, call, transform):
    wrapped = PREPARATIONS[preparation](Program(seed, HABITS))
    expected = outcome(call, Program(seed, HABITS, rounded), transform)
    assert_same(outcome(call, wrapped, transform), expected)


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_a_program_runs_alike_outside_jit(seed):
    wrapped = mxfp.quantize_model(Program(seed, HABITS), ONLY_WEIGHTS)
    assert_same(outcome(call_whole, wrapped), outcome(call_whole, Program(seed, HABITS, rounded)))


@pytest.mark.parametrize("seed", seeds(1, 3))
def test_the_report_has_every_step_of_a_program(seed):
    model = mxfp.quantize_model(Program(seed, [assigns, uses_a_property]), "mxfp8")
    rows = mxfp.report(model, X, {"caches": [X]}).rows
    assert {row.path: row.recipe for row in rows} == {f"steps/{n}/w": "mxfp8" for n in model.steps}


def test_a_wrapped_program_is_freed():
    model = mxfp.quantize_model(Program(0, [assigns]), ONLY_WEIGHTS, key=(key := jax.random.key(0)))
    references = [weakref.ref(x) for x in (key, model.steps["step0"].w[...])]
    del model, key
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def assert_programs_agree(seed, habits, forms):
    """In their results and in the report."""
    model = mxfp.quantize_model(Program(seed, habits, forms=forms), ONLY_WEIGHTS)
    expected = outcome(call_whole, Program(seed, habits, rounded, forms), nnx.jit)
    assert_same(outcome(call_whole, model, nnx.jit), expected)
    rows = mxfp.report(model, X, inputs(X)).rows
    assert {row.path for row in rows if row.recipe} == {f"steps/{name}/w" for name in model.steps}


@pytest.mark.parametrize(
    "form", [f if f == "scaled" else pytest.param(f, marks=pytest.mark.slow) for f in RARER_FORMS]
)
def test_a_rarer_form_is_reached_in_every_nest(form):
    assert_programs_agree(0, [assigns], [form])


def test_a_scaled_weight_is_packed():
    habits, forms = [assigns], ["scaled", "divided"]
    packed = mxfp.quantize_params(Program(0, habits, forms=forms), X, inputs(X))
    assert not nnx.state(packed, nnx.Param)
    expected = outcome(call_whole, Program(0, habits, rounded, forms), nnx.jit)
    assert_same(outcome(call_whole, packed, nnx.jit), expected)


@pytest.mark.parametrize(
    "flag",
    [
        "jax_remat3",
        *(
            pytest.param(flag, marks=pytest.mark.slow)
            for flag in ("jax_custom_vjp3", "jax_custom_jvp3")
        ),
    ],
)
def test_an_upgrade_flag_changes_nothing(flag, request):
    if flag not in jax.config.values:
        pytest.skip(f"this jax has no {flag}")
    request.addfinalizer(functools.partial(jax.config.update, flag, jax.config.values[flag]))
    jax.config.update(flag, True)
    assert_programs_agree(0, [assigns], ["dense", "left"])


def reads_values(step, x, given):
    given["effects"].update(["python"])
    batches = given.setdefault("batches", iter([x, -x, x / 2]))
    given["caches"] += [float(step(batch).sum()) for batch in batches]
    return step(x)


@pytest.mark.parametrize("seed", seeds(1, 3))
def test_python_that_reads_values_runs_once(seed):
    habits, forms = [reads_values, appends, counts_in_a_ref, calls_back], ["dense"]
    model = mxfp.quantize_model(Program(seed, habits, forms=forms), ONLY_WEIGHTS)
    expected = outcome(call_whole, Program(seed, habits, rounded, forms))
    assert_same(outcome(call_whole, model), expected)


def test_a_closed_over_teacher_stays_plain_when_values_are_read():
    teacher = jnp.asarray(np.random.default_rng(0).normal(size=(32, 32)), "float32")
    both = mxfp.quantize_fn(lambda w: (float((X @ w).sum()), X @ w, X @ teacher), ONLY_WEIGHTS)
    _, student, taught = both(teacher)
    oracle.assert_product(student, oracle.f64(X), rounded(teacher))
    oracle.assert_product(taught, oracle.f64(X), oracle.f64(teacher))
