"""A seeded draw of dots, shardings, meshes, formats and back ends, on 8 CPU devices."""

import contextlib
import dataclasses
import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import programs

CPU = jax.devices("cpu")
DRAWS = int(os.environ.get("MXFP_TEST_DRAWS", 40))
MESHES = [(8,), (2, 4), (4, 2), (2, 2, 2)]
KINDS = ["auto", "explicit", "no mesh", "mixed", "partly manual"]
BLOCKED = ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp4", "nvfp4"]
FP8 = ["fp8", "fp8_tensor", "fp8_block"]
RECIPES = {
    "auto": [*BLOCKED, *FP8, "mxint8"],
    "reference": [*BLOCKED, *FP8, "mxint8"],
    "tiled": [*BLOCKED, *FP8],
    "scaled_matmul": BLOCKED if jax.__version_info__ >= (0, 11) else [],
}


@dataclasses.dataclass
class Case:
    """Axes are letters: b for batch, m and n for the rows of lhs and rhs, k for contracted."""

    lhs: list
    rhs: list
    sizes: dict
    mesh_shape: tuple
    kind: str
    specs: list  # Of lhs, rhs and the result.
    backend: str
    recipe: str
    stored: bool

    @property
    def out(self):
        batch = [a for a in self.lhs if a[0] == "b"]
        return batch + [a for a in self.lhs + self.rhs if a[0] in "mn"]

    @property
    def numbers(self):
        groups = ([a for a in self.lhs if a[0] == letter] for letter in "kb")
        return tuple(tuple(tuple(map(x.index, g)) for x in (self.lhs, self.rhs)) for g in groups)


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    counts = {"b": pick([0, 0, 0, 1]), "m": 1, "n": 1, "k": 1} | {pick("mmnk"): pick([1, 2, 2])}
    groups = {letter: [f"{letter}{i}" for i in range(n)] for letter, n in counts.items()}
    # Most of these make shards that end inside a block.
    choices = {1: [72, 128, 192, 256], 2: [8, 24, 32]}
    sizes = {a: pick([8] if a[0] == "b" else choices[len(g)]) for g in groups.values() for a in g}
    lhs, rhs = (rng.permutation(groups["b"] + groups[x] + groups["k"]).tolist() for x in "mn")
    backend = pick([name for name, recipes in RECIPES.items() if recipes])
    mesh_shape, recipe = pick(MESHES), pick(RECIPES[backend])
    kinds = KINDS if len(mesh_shape) > 1 else KINDS[:3]
    kind = pick([k for k in kinds if (k, backend) != ("partly manual", "scaled_matmul")])
    case = Case(lhs, rhs, sizes, mesh_shape, kind, [], backend, recipe, rng.random() < 0.25)
    homes = [dict[str, str]() for _ in range(3)]  # For each array, where each mesh axis is.
    for name in "xyz"[kind == "partly manual" : len(mesh_shape)]:
        axis = pick(list(sizes))
        for home, axes in zip(homes, (lhs, rhs, case.out), strict=True):
            if axis in axes:
                home[name] = axis
        if axis[0] == "m" and rng.random() < 0.5:  # FSDP
            homes[1][name] = pick([a for a in rhs if a[0] != "b"])
        if axis[0] == "k" and rng.random() < 0.3:  # Sequence parallelism
            homes[2][name] = pick(groups["m"])
    for home, axes in zip(homes, (lhs, rhs, case.out), strict=True):
        case.specs.append(P(*(tuple(n for n in home if home[n] == a) or None for a in axes)))
    return case


def arrays(case, seed):
    """Few bits keep a Hadamard transform exact. Each slice has its own size, so scales differ."""
    rng = np.random.default_rng(seed)

    def make(axes):
        shape = [case.sizes[axis] for axis in axes]
        sizes = (2.0 ** rng.integers(0, 3, n) for n in shape)
        x = rng.integers(-20, 21, shape) * functools.reduce(np.multiply.outer, sizes)
        return x.astype(np.float32)

    return make(case.lhs), make(case.rhs), make(case.out)


def step(dot, x, w, cotangent):
    if isinstance(w, mxfp.QTensor):
        product, vjp = jax.vjp(lambda x: dot(x, w), x)
    else:
        product, vjp = jax.vjp(dot, x, w)
    return product, *vjp(cotangent)


def on_mesh(case, dot, operands, frozen):
    """The compiled step and its results."""
    names = tuple("xyz"[: len(case.mesh_shape)])
    explicit = {"explicit": names, "mixed": names[:1]}.get(case.kind, ())
    types = tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in names)
    mesh = jax.make_mesh(case.mesh_shape, names, types, devices=CPU)
    shardings = [jax.NamedSharding(mesh, spec) for spec in case.specs]
    if explicit:
        entries = ((axes,) if isinstance(axes, str) else axes or () for axes in case.specs[2])
        spec = P(*(tuple(a for a in axes if a in explicit) or None for axes in entries))
        dot = functools.partial(dot, out_sharding=spec)

    def run(*operands):
        return step(dot, *operands)[: 2 if frozen else 3]

    if case.kind == "partly manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"x"})
    in_shardings = mxfp.leaf_shardings(list(operands), shardings)
    out_shardings = (shardings[2], *shardings[: 1 if frozen else 2])
    with contextlib.nullcontext() if case.kind == "no mesh" else jax.set_mesh(mesh):
        operands = jax.device_put(list(operands), in_shardings)
        compiled = jax.jit(run, out_shardings=out_shardings).lower(*operands).compile()
        return compiled, compiled(*operands)


def cuts_a_rotation(case):
    """A Hadamard transform mixes neighbouring tokens, so a shard that ends among them gathers."""
    width, mesh = (
        mxfp.RECIPES[case.recipe].hadamard,
        dict(zip("xyz", case.mesh_shape, strict=False)),
    )
    for axes, spec in ((case.lhs, case.specs[0]), (case.out, case.specs[2])):
        run = 1
        for axis, names in reversed(list(zip(axes, spec, strict=True))):
            run *= case.sizes[axis] if axis[0] == "m" else 1
            if (
                width
                and axis[0] == "m"
                and names
                and run // math.prod(map(mesh.get, names)) % width
            ):
                return True
    return False


@pytest.mark.parametrize(
    "seed", [s if s < 4 else pytest.param(s, marks=pytest.mark.slow) for s in range(DRAWS)]
)
def test_results_flops_and_traffic(seed):
    check(draw(seed), seed)


@pytest.mark.slow
def test_a_rotation_over_a_sharded_inner_axis_keeps_the_work_split():
    axes, tokens = (["m0", "m1", "k0"], ["k0", "n0"]), P(None, "x", None)
    sizes, specs = {"m0": 8, "m1": 24, "k0": 64, "n0": 32}, [tokens, P(), tokens]
    check(Case(*axes, sizes, (8,), "auto", specs, "auto", "mxfp4", stored=False), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("recipe", "backend", "kind", "k"),
    [
        ("int4", "auto", "explicit", 192),
        ("int4", "auto", "auto", 72),
        ("int8", "tiled", "auto", 192),
    ],
)
def test_integers_whose_blocks_a_shard_cuts(recipe, backend, kind, k, stored):
    axes, sizes = (["m0", "k0"], ["k0", "n0"]), {"m0": 24, "k0": k, "n0": 32}
    specs = [P(None, "x"), P("x", None), P(None, None)]
    check(Case(*axes, sizes, (8,), kind, specs, backend, recipe, stored), seed=0)


def check(case, seed):
    x, w, cotangent = floats = arrays(case, seed)
    dot = functools.partial(
        mxfp.quantized_dot, dimension_numbers=case.numbers, recipe=case.recipe, backend=case.backend
    )
    with jax.default_device(CPU[0]):
        if case.stored:
            w = mxfp.quantize(
                w, mxfp.RECIPES[case.recipe].forward[1].format, max(case.numbers[0][1])
            )
            if mxfp.explain(x, w, case.numbers).operands[1].startswith("dequantized"):
                dot = functools.partial(dot, backend="auto")
        whole = jax.jit(functools.partial(step, dot)).lower(x, w, cotangent).compile()
        expected = whole(x, w, cotangent)
        ours, results = on_mesh(case, dot, (x, w, cotangent), case.stored)
        plain_dot = functools.partial(lax.dot_general, dimension_numbers=case.numbers)
        if case.stored:  # Packed bytes that cannot be shared out evenly are on every device.
            mesh = jax.sharding.AbstractMesh(case.mesh_shape, tuple("xyz"[: len(case.mesh_shape)]))
            case.specs[1] = mxfp.leaf_shardings(
                w, jax.NamedSharding(mesh, case.specs[1])
            ).values.spec
        plain, _ = on_mesh(case, plain_dot, floats, case.stored)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=3e-6 * jnp.abs(wanted).max(), rtol=0)
    if case.kind == "partly manual":  # There XLA alone splits the program.
        return
    assert 0 < programs.matmul_flops(ours) <= 1.3 * programs.matmul_flops(plain)
    # Shards agree on a scale by its float32 maximum: at worst, one for every 16 values, both ways.
    scales = sum(array.size for array in floats) * 2 * 4 / 16
    assert (
        cuts_a_rotation(case) or programs.bytes_moved(ours) <= programs.bytes_moved(plain) + scales
    )
