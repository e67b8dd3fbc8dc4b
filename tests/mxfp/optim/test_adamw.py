import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

from mxfp.optim import _masters, adamw

SHAPES = {"matrix": (64, 96), "odd": (3, 37, 41), "flat": (4099,), "bias": (96,), "scalar": ()}


@pytest.fixture(autouse=True)
def promotion():
    with jax.numpy_dtype_promotion("standard"):  # optax needs it.
        yield


def draw(rng, dtype, shapes=SHAPES, mean=0.0, scale=1.0, steps=()):
    return {
        name: jnp.asarray(rng.normal(mean, 1, (*steps, *shape)) * scale, dtype)
        for name, shape in shapes.items()
    }


def widened(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def stepper(optimizer):
    def step(carry, gradients):
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return step


def run(optimizer, params, gradients):
    """The parameters and the state after a step for each entry of the gradients' first axis."""
    return jax.lax.scan(stepper(optimizer), (params, optimizer.init(params)), gradients)[0]


def masters(params, state):
    return widened(jax.tree.map(_masters.join, params, state.remainders))


def errors(start, ours, theirs):
    """Each element's distance from optax's result, in units of its parameter's typical move."""
    return {
        name: np.asarray(ours[name] - theirs[name]) / np.sqrt(np.mean((theirs[name] - x) ** 2))
        for name, x in widened(start).items()
    }


def test_the_arguments_are_optaxs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (adamw, optax.adamw))
    assert [(p.name, p.default, p.kind) for p in ours] == [
        (p.name, p.default, p.kind) for p in theirs
    ]


def test_a_bf16_model_and_its_state_take_five_bytes_a_parameter():
    params = {"w": jnp.zeros((512, 512), jnp.bfloat16), "b": jnp.zeros(512, jnp.bfloat16)}
    held = sum(x.nbytes for x in jax.tree.leaves((params, adamw(1e-3).init(params))))
    assert held / (513 * 512) < 5.02


@pytest.mark.parametrize(
    ("dtype", "mean", "scale", "options"),
    [
        (jnp.bfloat16, 0, 1e-3, {}),
        (jnp.bfloat16, 3, 1e4, {"b2": 0.95, "nesterov": True}),
        (jnp.float16, 0, 1e-2, {"b1": 0, "eps_root": 1e-4}),
        (
            jnp.float32,
            0,
            1e-11,
            {
                "eps": 1e-15,
                "weight_decay": optax.linear_schedule(3, 1, 50),
                "mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
            },
        ),
    ],
)
def test_it_follows_optax_on_float32(rng, dtype, mean, scale, options):
    params = draw(rng, dtype, scale=0.02)
    gradients = draw(rng, dtype, mean=mean, scale=scale, steps=(60,))
    rate = optax.cosine_decay_schedule(1e-3, 100)
    ours = masters(*run(adamw(rate, **options), params, gradients))
    theirs, _ = run(optax.adamw(rate, **options), widened(params), widened(gradients))
    for name, error in errors(params, ours, theirs).items():
        if error.size < 4096:
            assert np.abs(error).max() < 5e-3, name
        else:
            assert np.abs(error).max() < 0.7, name
            assert error.std() < 0.11, name
            assert abs(error.mean()) < 0.02, name


@pytest.mark.parametrize("shape", [(64, 64), (64,)])
def test_steps_far_below_the_last_place_add_up(shape):
    params, rate = jnp.full(shape, 1.5, jnp.bfloat16), 2.0**-7 / 1000
    new, state = run(adamw(rate, weight_decay=0), params, jnp.ones((1000, *shape), jnp.bfloat16))
    np.testing.assert_array_equal(new, 1.5 - 2.0**-7)
    assert abs((1.5 - masters(new, state)).mean() / 2.0**-7 - 1) < 0.03


def test_a_zeroed_weight_ignores_its_remainder(rng):
    optimizer, params = adamw(1e-3), draw(rng, jnp.bfloat16, {"w": (64, 64)})
    _, state = run(optimizer, params, jax.tree.map(lambda x: x[None], params))
    pruned = jax.tree.map(jnp.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(params, state, pruned)
    np.testing.assert_allclose(abs(widened(updates)["w"]), 1e-3, rtol=0.2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_non_finite_gradient_spoils_its_own_element_for_good(rng, dtype):
    params = draw(rng, dtype, {"large": (4096,), "small": (8,)})
    spoiled = jax.tree.map(
        lambda x: x.at[:3].mul(jnp.array([np.nan, np.inf, -np.inf], dtype)), params
    )

    def nans(optimizer):
        first, state = jax.jit(optimizer.update)(spoiled, optimizer.init(params), params)
        second, _ = jax.jit(optimizer.update)(params, state, params)
        return jax.tree.map(np.isnan, widened([first, second]))

    np.testing.assert_equal(nans(adamw(1e-3)), nans(optax.adamw(1e-3)))


WRAPPERS = {
    "clipped": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(1e-2)),
    "accumulated": lambda make: optax.MultiSteps(make(1e-2), 2),
    "guarded": lambda make: optax.apply_if_finite(make(1e-2), 3),
    "injected": lambda make: optax.inject_hyperparams(make)(
        optax.linear_schedule(1e-2, 0, 8), b1=optax.linear_schedule(0.9, 0.5, 8)
    ),
    "partitioned": lambda make: optax.partition(
        {"adam": make(1e-2), "sgd": optax.sgd(1e-2)}, {"w": "adam", "b": "sgd"}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_optaxs_wrappers_take_it(rng, wrap):
    shapes = {"w": (64, 64), "b": (64,)}
    params = draw(rng, jnp.bfloat16, shapes, scale=0.02)
    gradients = draw(rng, jnp.bfloat16, shapes, steps=(6,))
    ours, _ = run(wrap(adamw), params, gradients)
    theirs, _ = run(wrap(optax.adamw), widened(params), widened(gradients))
    assert all(error.std() < 0.1 for error in errors(params, widened(ours), theirs).values())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_any_sharding_gives_the_same_bits_with_no_collective(rng, kind):
    specs = {"w": P("x", "y"), "stack": P(None, None, ("x", "y")), "b": P("y")}
    params = draw(rng, jnp.bfloat16, {"w": (66, 100), "stack": (3, 40, 40), "b": (100,)})
    optimizer = adamw(1e-2)
    step = jax.jit(stepper(optimizer))
    cpus = jax.devices("cpu")
    params = jax.device_put(params, cpus[0])
    expected, _ = step((params, optimizer.init(params)), params)
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=cpus)):
        params = jax.device_put(params, specs)
        start = params, optimizer.init(params)
        compiled = step.lower(start, params).compile()
        result, _ = compiled(start, params)
    assert not re.search("all-(gather|reduce|to-all)|collective-permute", compiled.as_text())
    jax.tree.map(np.testing.assert_array_equal, result, expected)
    for _, state in (start, result):
        for tree in (state.moments, state.mu, state.nu, state.remainders):
            for (key,), x in jax.tree.leaves_with_path(tree):
                assert x.sharding.is_equivalent_to(params[key.key].sharding, x.ndim)


def test_nnx_trains_with_it_and_resumes_from_orbax(rng, tmp_path):
    x = jnp.asarray(rng.normal(size=(32, 64)), jnp.bfloat16)
    transformation = adamw(3e-3)

    def create():
        model = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(model, gradients)
        return loss

    first, resumed = create(), create()
    losses = [float(step(*first)) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(first))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "state", nnx.state(resumed)))
    step(*first), step(*resumed)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(resumed), nnx.state(first))


def test_the_state_pickles_under_its_public_name():
    assert b"_adamw" not in pickle.dumps(adamw(1e-3).init(jnp.ones(3)))


def test_bad_input_is_refused():
    optimizer = adamw(1e-3)
    with pytest.raises(TypeError, match=r"int32\[3\], but adamw trains real floats"):
        optimizer.init(jnp.arange(3))
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(jnp.ones(3), optimizer.init(jnp.ones(3)))
