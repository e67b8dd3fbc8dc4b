"""`quantized_moe`, against NumPy's loop over the experts."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mxfp
from tests.support import hardware, oracle

NAMES = "x", "weights", "gate", "up", "down", "gate_bias", "up_bias", "down_bias"
ROUTES = {
    "reference": {"backend": "reference", "device": "cpu"},
    "ragged_dot": {"backend": "reference", "device": "TPU7x"},
    "tiled": {"backend": "tiled", "device": "cpu"},
    "hopper": {"backend": "hopper", "device": hardware.H100},
    "auto": {},
}
# Tokens, choices, experts, width and hidden width.
SMALL, LARGE = (24, 2, 4, 64, 64), (700, 3, 9, 400, 336)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def clamped(gate, up):
    """That of gpt-oss, with limits that these sizes reach."""
    gate, up = jnp.minimum(gate, 1), jnp.clip(up, -1, 1)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def exact_geglu(gate, up):
    """No kernel has its error function."""
    return jax.nn.gelu(gate, approximate=False) * up


def draw(rng, sizes=SMALL, biased=False, dtype=np.float32):
    """Expert 1 is idle, token 0 skips every choice, and token 1 repeats one. The unused are NaN."""
    tokens, k, experts, width, hidden = sizes
    ids = rng.choice([0, *range(2, experts)], (tokens, k))
    ids[0], ids[1], ids[2, 0], ids[3, -1] = -1, 2, experts, np.iinfo(np.int32).min
    shapes = [
        (tokens, width),
        (tokens, k),
        *[(experts, width, hidden)] * 2,
        (experts, hidden, width),
    ]
    shapes += [(experts, hidden), (experts, hidden), (experts, width)] * biased
    arrays = {name: rng.normal(size=shape) for name, shape in zip(NAMES, shapes, strict=False)}
    for name in list(arrays)[2:]:
        arrays[name] *= arrays[name].shape[1] ** -0.5 if arrays[name].ndim == 3 else 0.5
        arrays[name][1] = np.nan
    arrays["x"][0] = arrays["weights"][(ids < 0) | (ids >= experts)] = np.nan
    cotangent = rng.normal(size=(tokens, width))
    cotangent[0] = np.nan
    return (
        {k: v.astype(dtype) for k, v in arrays.items()},
        ids.astype(np.int32),
        cotangent.astype(dtype),
    )


def expected(arrays, ids, cotangent, format, activation=swiglu):
    """The result as "y", and each gradient under its argument's name."""
    dtype, a = cotangent.dtype, jax.tree.map(oracle.f64, arrays)
    found = jax.tree.map(np.zeros_like, a | {"y": a["x"]})

    def dot(left, right):
        if format:
            left, right = oracle.fake_quantize(left, format), oracle.fake_quantize(right, format, 0)
        return oracle.f64((oracle.f64(left) @ oracle.f64(right)).astype(dtype))

    for e in np.intersect1d(ids, range(len(a["up"]))):
        tokens, _ = chosen = np.nonzero(ids == e)
        x, g, w = a["x"][tokens], oracle.f64(cotangent)[tokens], a["weights"][chosen][:, None]
        bias = {name: a[f"{name}_bias"][e] if "up_bias" in a else 0 for name in NAMES[2:5]}
        products = [(dot(x, a[name][e]) + bias[name]).astype(dtype) for name in ("gate", "up")]
        hidden, pullback = jax.vjp(activation, *products)
        weighted = oracle.f64((oracle.f64(hidden) * w).astype(dtype))
        np.add.at(found["y"], tokens, dot(weighted, a["down"][e]) + w * bias["down"])
        by_hidden = dot(g, a["down"][e].T)
        found["down"][e] = dot(weighted.T, g)
        found["weights"][chosen] = (by_hidden * oracle.f64(hidden)).sum(1) + (g * bias["down"]).sum(
            1
        )
        by = dict(
            zip(
                ("gate", "up"),
                map(oracle.f64, pullback((by_hidden * w).astype(dtype))),
                strict=True,
            )
        )
        for name, each in by.items():
            np.add.at(found["x"], tokens, dot(each, a[name][e].T))
            found[name][e] = dot(x.T, each)
        for name, each in (by | {"down": g * w}).items() if "up_bias" in a else ():
            found[f"{name}_bias"][e] = each.sum(0)
    return found


def with_gradients(layer):
    def step(arrays, ids, cotangent):
        y, pullback = jax.vjp(lambda arrays: layer(ids=ids, **arrays), arrays)
        return pullback(cotangent)[0] | {"y": y}

    return jax.jit(step)


def run(route="reference", **options):
    return with_gradients(functools.partial(mxfp.quantized_moe, **ROUTES[route], **options))


def assert_close(found, wanted, tolerance=1e-4, relative=0):
    """Element by element, in units of each array's root mean square."""
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        size = np.sqrt(np.mean(np.square(array)))
        np.testing.assert_allclose(
            oracle.f64(found[name]), array, relative, tolerance * size, False, name
        )
        assert not np.any(oracle.f64(found[name])[~np.any(array, tuple(range(1, array.ndim)))]), (
            name
        )


@pytest.mark.parametrize(
    ("route", "recipe", "activation", "biased"),
    [
        ("reference", "mxfp8", swiglu, False),
        ("ragged_dot", None, clamped, True),
        pytest.param("ragged_dot", "fp8_tensor", swiglu, False, marks=pytest.mark.slow),
        pytest.param("tiled", "fp8", clamped, True, marks=pytest.mark.slow),
        pytest.param("ragged_dot", "mxfp8", exact_geglu, True, marks=pytest.mark.slow),
    ],
)
def test_it_is_each_experts_quantized_mlp(route, recipe, activation, biased, rng):
    case = draw(rng, biased=biased)
    if route == "ragged_dot":  # Off a TPU, XLA's own multiplies each row by every expert.
        case = jax.tree.map(np.nan_to_num, case)
    found = run(route, recipe=recipe and mxfp.Recipe(recipe), activation=activation)(*case)
    assert_close(
        found, expected(*case, recipe, activation), 0.1 if hardware.ON_GPU and recipe else 1e-4
    )


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("recipe", "activation", "biased"),
    [
        ("mxfp8", swiglu, False),
        ("fp8", clamped, True),
        pytest.param("fp8_tensor", swiglu, False, marks=hardware.needs_hopper),
    ],
)
def test_the_kernels_in_bf16(recipe, activation, biased, rng):
    case = draw(rng, LARGE if hardware.ON_HOPPER else SMALL, biased, jnp.bfloat16)
    with hardware.kernels():
        found = run("hopper", recipe=mxfp.Recipe(recipe), activation=activation)(*case)
    wanted = expected(*case, recipe, activation)
    # A product's last bit can move a value across fp8's step, or across a clamp.
    assert_close(found, wanted, 1.5 if biased else 0.5, relative=2**-3)
    assert all(oracle.relative_error(found[k], wanted[k]) < 0.025 + 0.025 * biased for k in wanted)


@pytest.mark.parametrize(
    "route", ["reference", pytest.param("hopper", marks=hardware.needs_kernels)]
)
@pytest.mark.parametrize("only", [3, -1], ids=["one expert has all", "all are skipped"])
def test_every_token_chooses_alike(only, route, rng):
    arrays, ids, cotangent = jax.tree.map(np.nan_to_num, draw(rng))
    case = arrays, np.full_like(ids, only), cotangent
    with hardware.kernels() if route == "hopper" else jax.default_device(None):
        found = run(route, recipe="mxfp8")(*case)
    assert_close(found, expected(*case, "mxfp8"), 0.2 if hardware.ON_GPU else 1e-4)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_tokens_or_no_choices(shape):
    experts, x = np.ones((2, 32, 32), np.float32), np.ones((shape[0], 32), np.float32)
    arrays = {
        "x": x,
        "weights": np.ones(shape, np.float32),
        "gate": experts,
        "up": experts,
        "down": experts,
    }
    found = run()(arrays, np.zeros(shape, np.int32), x)
    assert found["y"].shape == x.shape
    assert not any(map(np.any, found.values()))


def test_ids_of_64_bits_do_not_wrap():
    x, experts = np.ones((1, 32), np.float32), np.ones((2, 32, 32), np.float32)
    assert not mxfp.quantized_moe(x, np.array([[2**32]]), x[:, :1], *[experts] * 3).any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "route", ["reference", pytest.param("hopper", marks=hardware.needs_kernels)]
)
def test_packed_experts_pass_gradients_back(route, transposed, rng):
    arrays, ids, cotangent = draw(rng, biased=True)
    floats = {name: arrays.pop(name) for name in NAMES[2:5]}
    packed = {
        k: mxfp.quantize(w.mT if transposed else w, "mxfp4", 1 + transposed)
        for k, w in floats.items()
    }
    with hardware.kernels() if route == "hopper" else jax.default_device(None):
        found = run(route, recipe=None, activation=clamped, transposed=transposed, **packed)(
            arrays, ids, cotangent
        )
    rounded = {k: oracle.fake_quantize(np.nan_to_num(w), "mxfp4", 1) for k, w in floats.items()}
    wanted = expected(arrays | rounded, ids, cotangent, None, clamped)
    assert_close(found, {name: wanted[name] for name in found})


def test_a_packed_expert_is_frozen(rng):
    arrays, *others = draw(rng)
    with pytest.raises(TypeError, match="mxfp8 QTensor, which is frozen"):
        run()(arrays | {"up": mxfp.quantize(arrays["up"], "mxfp8", 1)}, *others)


def test_an_activation_may_have_parameters(rng):
    arrays, ids, _ = jax.tree.map(np.nan_to_num, draw(rng))

    def total(factor):
        options = {"recipe": None, "activation": lambda gate, up: gate * up * factor}
        return mxfp.quantized_moe(ids=ids, **arrays, **options, **ROUTES["ragged_dot"]).sum()

    np.testing.assert_allclose(*jax.jit(jax.value_and_grad(total))(1.0), 1e-4)
    np.testing.assert_allclose(total(np.full((1, 64), 2, np.float32)), total(2), 1e-4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.ones((2, 12, 64)), r"x has the shape .2, 12, 64."),
        ("ids", np.zeros((23, 2), int), r"ids has the shape .23, 2., but must be .24 tokens"),
        ("ids", np.zeros((24, 2)), "ids has dtype float"),
        ("weights", np.ones((24, 3)), r"weights has the shape .24, 3., but must be .24, 2."),
        ("gate", np.ones((64, 64)), "gate has the shape"),
        ("up", np.ones((4, 64, 32)), r"up has the shape .4, 64, 32., but must be .4, 64, 64."),
        ("down", np.ones((3, 64, 64)), "down has the shape .* pass transposed=True"),
        ("up_bias", np.ones(64), r"up_bias has the shape .64,., but must be .4, 64."),
        ("activation", lambda gate, up: (gate * up).sum(), "activation gives the shape"),
    ],
)
def test_an_error_names_the_argument(name, value, message, rng):
    arrays, ids, _ = draw(rng)
    with pytest.raises((TypeError, ValueError), match=message):
        mxfp.quantized_moe(**arrays | {"ids": ids, name: value})


def residual_sizes(fn, *arguments):
    return [
        x.shape
        for x in jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *arguments))
    ]


def test_it_scatters_nothing_and_saves_no_row_of_the_full_width(rng):
    arrays, ids, cotangent = draw(rng, (24, 2, 4, 96, 64))
    layer = functools.partial(mxfp.quantized_moe, **ROUTES["reference"])
    assert "scatter" not in hardware.lowered(with_gradients(layer), "cpu", arrays, ids, cotangent)
    saved = residual_sizes(lambda arrays: layer(ids=ids, **arrays), arrays)
    assert (48, 64) in saved
    assert (48, 96) not in saved


# The mesh axes of the tokens, the experts, the width and the hidden width.
LAYOUTS = {
    "fsdp and tensor": ("data", None, "data", "model"),
    "experts": ("data", "model", None, None),
    "experts and hidden": (None, "model", None, "data"),
}


def on_a_mesh(case, kind, layout):
    tokens, experts, width, hidden = LAYOUTS[layout]
    specs = dict.fromkeys(("x", "weights"), P(tokens)) | dict.fromkeys(
        NAMES[5:7], P(experts, hidden)
    )
    specs |= dict.fromkeys(("gate", "up"), P(experts, width, hidden))
    specs |= {"down": P(experts, hidden, width), "down_bias": P(experts)}
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])
    specs = {name: specs[name] for name in case[0]}, P(tokens), P(tokens)
    with jax.set_mesh(mesh):
        return mesh, jax.device_put(case, specs)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (AxisType.Auto, "fsdp and tensor"),
        pytest.param(AxisType.Explicit, "fsdp and tensor", marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, "experts and hidden", marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, "experts", marks=pytest.mark.slow),
    ],
)
def test_on_a_mesh(kind, layout, rng):
    """Each device starts blocks of tokens afresh, so here the experts' gradient is not rounded."""
    case, recipe = draw(rng, biased=True), mxfp.Recipe("mxfp8", grad_weight=None)
    mesh, sharded = on_a_mesh(case, kind, layout)
    with jax.default_device(mesh.devices.flat[0]):  # A GPU would multiply the floats in TF32.
        wanted = run(recipe=recipe)(*case)
    with jax.set_mesh(mesh):
        compiled = run("auto", recipe=recipe).lower(*sharded).compile()
        found = compiled(*sharded)
    assert_close(found, jax.tree.map(oracle.f64, wanted))
    gathered = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather", compiled.as_text())
    # Bytes of the experts and their scales, and with the bias, nothing else.
    assert {dtype for dtype, _ in gathered} == ({"u8"} if layout == "fsdp and tensor" else set())


def test_inside_shard_map(rng):
    case = jax.tree.map(np.nan_to_num, draw(rng, biased=True))
    mesh, sharded = on_a_mesh(case, AxisType.Explicit, "experts")
    specs = {name: P("data" if name in NAMES[:2] else None) for name in NAMES}

    def layer(ids, **arrays):
        def on_a_device(arrays, ids):
            return mxfp.quantized_moe(ids=ids, **arrays, recipe=None)

        return jax.shard_map(on_a_device, in_specs=(specs, P("data")), out_specs=P("data"))(
            jax.reshard(arrays, specs), ids
        )

    with jax.set_mesh(mesh):
        assert_close(with_gradients(layer)(*sharded), expected(*case, None))


@hardware.needs_kernels
def test_a_mesh_stays_on_the_kernels(rng):
    mesh, sharded = on_a_mesh(draw(rng, dtype=jnp.bfloat16), AxisType.Explicit, "experts")
    with jax.set_mesh(mesh):
        text = hardware.lowered(run("auto", device=hardware.H100), "cuda", *sharded)
    assert "mosaic_gpu" in text
    assert not re.search(r"dot_general.*contracting_dims = \[\d", text)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [P("data"), P()], ids=["split", "whole"])
def test_reduced_experts_get_each_tokens_gradient_once(tokens, rng):
    arrays, ids, cotangent = case = draw(rng)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def layer(**arrays):
        reduced = {name: jax.reshard(arrays[name], P(reduced={"data"})) for name in NAMES[2:5]}
        return mxfp.quantized_moe(**arrays | reduced, recipe=None)

    with jax.set_mesh(mesh):
        specs = {name: tokens if name in NAMES[:2] else P() for name in arrays}, tokens, tokens
        found = with_gradients(layer)(*jax.device_put(case, specs))
    assert_close(found, expected(arrays, ids, cotangent, None))


@pytest.mark.slow
def test_it_exports_for_any_number_of_tokens(rng):
    (arrays, ids, _), (tokens,) = draw(rng), jax.export.symbolic_shape("tokens")
    inputs = arrays.pop("x"), ids, arrays.pop("weights")
    layer = jax.jit(functools.partial(mxfp.quantized_moe, **arrays, device=jax.devices()[0]))
    types = [jax.ShapeDtypeStruct((tokens, x.shape[1]), x.dtype) for x in inputs]
    np.testing.assert_allclose(
        jax.export.export(layer)(*types).call(*inputs), layer(*inputs), atol=1e-5
    )
