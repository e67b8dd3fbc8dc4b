"""Particular shardings on 8 CPU devices. `test_any_mesh` draws the rest."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import programs
from mxfp._ops.routing.devices import resolve_target
from mxfp.attention import dot_product_attention
from mxfp.backends import folding
from mxfp.backends.problem import Operand
from mxfp.backends.xla import reference
from tests.mxfp.backends.conftest import HAS_SCALED_MATMUL
from tests.support import hardware, oracle

CPU = jax.devices("cpu")
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(CPU[0]):
        yield


def mesh_of(kind, **shape):
    return jax.make_mesh(tuple(shape.values()), tuple(shape), (kind,) * len(shape), devices=CPU)


def uneven(rng, *shape):
    """Few bits keep sums exact. Neighbours differ in size, so each piece of a block has its own."""
    return (rng.integers(-9, 10, shape) * 2.0 ** rng.integers(0, 4, shape)).astype(np.float32)


def step(dot, x, w):
    product, vjp = jax.vjp(dot, x, w)
    cotangent = uneven(np.random.default_rng(1), *product.shape)
    return product, *vjp(jnp.zeros_like(product) + cotangent)


def assert_as_on_one_device(dot, mesh, operands, specs):
    expected = jax.jit(functools.partial(step, dot))(*operands)
    with jax.set_mesh(mesh):
        dot = functools.partial(dot, out_sharding=P()) if mesh.explicit_axes else dot
        results = jax.jit(functools.partial(step, dot))(*jax.device_put(operands, specs))
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=3e-6 * np.abs(wanted).max(), rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_SCALED_MATMUL, reason="it needs jax 0.11 on a CPU")
@pytest.mark.parametrize("device", ["cpu", "NVIDIA B200"])  # Blackwell's pads to whole blocks.
@pytest.mark.parametrize(
    ("kind", "k", "specs"),
    [
        (AxisType.Auto, 128, (P(None, "x"), P("x"))),
        (AxisType.Explicit, 384, (P(None, "x"), P("x"))),
        (AxisType.Auto, 64, (P("x"), P())),
    ],
)
def test_scaled_matmul_with_a_split_contraction(kind, k, specs, device, rng):
    dot = functools.partial(mxfp.quantized_dot, backend="scaled_matmul", device=device)
    assert_as_on_one_device(
        dot, mesh_of(kind, x=8), (uneven(rng, 128, k), uneven(rng, k, 8)), specs
    )


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("recipe", "kind", "specs"),
    [
        ("mxfp8", AxisType.Auto, (P("x", None, "y"), P("y", "x"))),
        ("mxfp4", AxisType.Explicit, (P("x", "y"), P())),
        ("fp8_block", AxisType.Auto, (P(None, "x", "y"), P("y", "x"))),
        ("fp8_tensor", AxisType.Explicit, (P("x"), P(None, "y"))),
    ],
)
def test_what_the_kernels_are_given_on_a_mesh(recipe, kind, specs, monkeypatch, rng):
    """The interpreter has one device, so XLA stands in for the kernels, and checks their inputs."""

    def prepare(*operands):
        pairs = ((x.quantized(), x.shared_over.row) for x in operands)
        return [folding.fold(q, axes) if folding.can_fold(q.format) else q for q, axes in pairs]

    def gemm(problem, target, folds):
        assert {format.block for format in problem.formats} <= {"row", 32, 128, (128, 128)}
        if folds:
            lhs, rhs = (Operand(folding.block_scaled(x.data)) for x in (problem.lhs, problem.rhs))
            problem = dataclasses.replace(problem, lhs=lhs, rhs=rhs)
        return reference.run(problem, target)

    monkeypatch.setattr("mxfp.backends.hopper.run.prepare", prepare)
    monkeypatch.setattr("mxfp.backends.hopper.run.fp8_gemm", gemm)
    options = {"recipe": recipe, "backend": "hopper", "device": "H100, with stand-ins"}
    x, w = uneven(rng, 2, 128, 192), uneven(rng, 192, 144)
    x[:, ::3, 170] *= 1e7  # The other blocks of these rows are kept, and shards cut some of them.
    w[170] = 0
    mesh = mesh_of(kind, x=2, y=4)
    assert_as_on_one_device(functools.partial(mxfp.quantized_dot, **options), mesh, (x, w), specs)


@hardware.needs_kernels
@pytest.mark.parametrize("recipe", [None, "int4"])
def test_a_kernel_gets_whole_blocks_with_their_zero_points(recipe, monkeypatch, rng):
    def gemm(products, target):
        (weight,) = products.weights
        assert weight.format.block == 128
        return [products.x.astype("f") @ weight.dequantize(jnp.float32)[0].T]

    monkeypatch.setattr("mxfp.backends.hopper.weight_only.gemm.gemm", gemm)
    monkeypatch.setattr("mxfp.backends.hopper.support._LARGE_WEIGHT", 1)
    x, w = uneven(rng, 8, 192).astype(jnp.bfloat16), uneven(rng, 192, 264)
    options = {"backend": "hopper", "device": "H100, with stand-ins", "out_sharding": P()}
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=4)):
        tokens, weight = jax.device_put((x, w), (P(None, "x"), P("x")))
        q = mxfp.quantize(weight, "int4", 0)
        product = mxfp.quantized_dot(tokens, q, recipe=recipe, **options)
    rounded = oracle.fake_quantize(x, recipe), oracle.fake_quantize(w, "int4", 0)
    oracle.assert_product(product, *rounded, 2**-8 if recipe else 1e-5)


@pytest.mark.parametrize(
    ("subscripts", "shape", "specs"),
    [
        ("btd,df->btf", (64, 128), (P("x", "y"), P())),
        ("btd,dgf->btgf", (64, 2, 128), (P("x"), P(None, None, "y"))),
    ],
)
def test_a_sharded_inner_axis_shares_the_work(subscripts, shape, specs, rng):
    def layer(w, x):
        return jnp.einsum(subscripts, x, w)

    with jax.set_mesh(mesh_of(AxisType.Auto, x=2, y=4)):
        x, w = jax.device_put((uneven(rng, 2, 128, 64), uneven(rng, *shape)), specs)
        ours, plain = (
            jax.jit(jax.value_and_grad(lambda *a, f=f: (f(*a) ** 2).sum(), (0, 1)))
            .lower(w, x)
            .compile()
            for f in (mxfp.quantize_fn(layer), layer)
        )
    assert programs.matmul_flops(ours) == programs.matmul_flops(plain)
    assert programs.bytes_moved(ours) <= programs.bytes_moved(plain)


@kinds
def test_fsdp_gathers_a_weight_in_eight_bits(kind, rng):
    with jax.set_mesh(mesh_of(kind, x=8)):
        x, w = jax.device_put((uneven(rng, 256, 256), uneven(rng, 256, 64)), P("x"))
        dot = jax.jit(mxfp.quantized_dot, out_shardings=P("x")).lower(x, w).compile()
    assert programs.bytes_moved(dot) == w.size * 33 // 32


def test_part_of_a_mesh_axis_and_a_mesh_of_six(rng):
    x, w = uneven(rng, 12, 96), uneven(rng, 96, 8)
    mesh = jax.sharding.Mesh(np.array(CPU[:6])[::-1], "x")
    # The reshape leaves a third of the mesh axis on one array axis, and a half on the next.
    product = jax.jit(lambda x: mxfp.quantized_dot(x.reshape(3, 4, 96), w).reshape(12, 8))(
        jax.device_put(x, jax.NamedSharding(mesh, P("x")))
    )
    oracle.assert_product(
        product, oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp8", 0)
    )


@kinds
def test_vmap_over_a_sharded_axis(kind, rng):
    def dot(x, w, **options):
        return jax.vmap(lambda x: mxfp.quantized_dot(x, w, recipe="fp8_tensor", **options))(x)

    operands = (
        uneven(rng, 4, 8, 64) * 2.0 ** np.arange(4, dtype="f")[:, None, None],
        uneven(rng, 64, 8),
    )
    assert_as_on_one_device(dot, mesh_of(kind, x=4, y=2), operands, (P("x", None, "y"), P("y")))


def test_unreduced_results_and_gradients(rng):
    x, w = uneven(rng, 64, 128), uneven(rng, 128, 8)
    expected = mxfp.quantized_dot(x, w), jax.grad(lambda w: mxfp.quantized_dot(x, w).sum())(w)
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=2, y=4)):
        operands = jax.device_put((x, w), (P("y", "x"), P("x")))
        spec = P(None, "y", unreduced={"x"})
        product = mxfp.quantized_einsum("mk,kn->nm", *operands, out_sharding=spec)
        tokens, weight = jax.device_put((x, w), (P("x"), P(reduced={"x"})))
        gradient = jax.grad(lambda w: mxfp.quantized_dot(tokens, w).sum())(weight)
        assert (product.sharding.spec, gradient.sharding.spec.unreduced) == (spec, {"x"})
        np.testing.assert_array_equal(jax.reshard(product, P()).T, expected[0])
        np.testing.assert_array_equal(jax.reshard(gradient, P()), expected[1])


def test_a_reduced_weight_seeds_the_same_noise(rng):
    x, w = uneven(rng, 64, 128), uneven(rng, 128, 8)
    gradient = jax.jit(jax.grad(lambda w, x: (mxfp.quantized_dot(x, w, recipe="int8") ** 2).sum()))
    expected = gradient(w, x)
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=2)):
        found = jax.reshard(gradient(*jax.device_put((w, x), (P(reduced={"x"}), P("x")))), P())
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@kinds
def test_export(kind, rng):
    x, w = uneven(rng, 8, 128), uneven(rng, 128, 8)
    with jax.set_mesh(mesh_of(kind, x=8)):
        operands = jax.device_put((x, w), (P("x"), P("x")))
        export = jax.export.export(jax.jit(mxfp.quantized_dot), platforms=["cpu"])
        product = export(*operands).call(*operands)
    oracle.assert_product(
        product, oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, "mxfp8", 0)
    )


@hardware.needs_kernels
def test_a_partly_manual_shard_map_says_why_it_has_no_kernels():
    def explain(x):
        plans.append(mxfp.explain(x, x, device=hardware.H100))
        return x

    plans, mesh = [], mesh_of(AxisType.Auto, x=2, y=4)
    mapped = jax.shard_map(explain, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"x"})
    jax.eval_shape(mapped, jnp.ones((64, 64)))
    assert "Make those axes Explicit" in plans[0].declined["hopper"]


@hardware.needs_kernels
def test_explain_and_jit_agree_among_several_devices_without_a_mesh(monkeypatch):
    monkeypatch.setattr("mxfp._ops.routing.devices._from_device", lambda _: resolve_target("H100"))
    x = jnp.ones((264, 264))
    assert mxfp.explain(x, x).backend == "hopper"
    assert "mxfp_gemm" in hardware.lowered(mxfp.quantized_dot, "cuda", x, x)


def test_the_persistent_cache_can_tell_calls_apart():
    def program(backend):
        x = jax.device_put(jnp.ones((64, 64)), P("x"))
        text = jax.jit(lambda x: mxfp.quantized_dot(x, x, backend=backend)).lower(x).as_text()
        return re.sub(r'backend_config = "\d+"', "", text)

    with jax.set_mesh(mesh_of(AxisType.Auto, x=8)):
        first = program("tiled")
        jax.clear_caches()
        assert program("tiled") == first != program("reference")


def test_the_older_partitioner(rng):
    operands, specs = (uneven(rng, 8, 128), uneven(rng, 128, 8)), (P("x", "y"), P("y"))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert_as_on_one_device(
            mxfp.quantized_dot, mesh_of(AxisType.Auto, x=2, y=4), operands, specs
        )
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.slow
@kinds
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_attention_and_its_gradients(kind, kv_heads, rng):
    def run(q, k, v, bias, sinks):
        attend = functools.partial(dot_product_attention, is_causal=True)
        out, vjp = jax.vjp(lambda *xs: attend(*xs[:4], sinks=xs[4]), q, k, v, bias, sinks)
        return out, *vjp(out)

    shapes = (2, 16, 8, 32), (2, 16, kv_heads, 32), (2, 16, kv_heads, 32), (1, 8, 16, 16), (8,)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    kv = P("x", None, "y" if kv_heads > 1 else None)
    expected = jax.jit(run).lower(*arrays).compile()
    with jax.set_mesh(mesh_of(kind, x=2, y=4)):
        sharded = jax.device_put(arrays, [P("x", None, "y"), kv, kv, P(None, "y"), P("y")])
        compiled = jax.jit(run).lower(*sharded).compile()
        results = compiled(*sharded)
    for actual, wanted in zip(results, expected(*arrays), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max())
    assert programs.matmul_flops(compiled) * 8 == programs.matmul_flops(expected)
    assert programs.bytes_moved(compiled, ["all-gather", "all-to-all"]) == 0


@kinds
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6"])
def test_a_shard_that_ends_inside_a_packed_byte(format, kind, rng):
    x, w = uneven(rng, 1, 72), uneven(rng, 72, 2)
    q = jax.tree.map(np.asarray, mxfp.quantize(w, format, 0))
    with jax.set_mesh(mesh_of(kind, x=8)):
        tokens = jax.device_put(x, P(None, "x"))
        dot = jax.jit(mxfp.quantized_dot).lower(tokens, q).compile()
        product = dot(tokens, q)
    assert programs.matmul_flops(dot) == 2 * w.size // 8
    oracle.assert_product(
        product, oracle.fake_quantize(x, "mxfp8"), oracle.fake_quantize(w, format, 0)
    )


@pytest.mark.parametrize("recipe", ["mxfp6", "nvfp4"])
def test_a_sharded_program_that_was_traced_for_one_device(recipe, rng):
    operands = uneven(rng, 24, 24), uneven(rng, 24, 24)
    run = jax.jit(
        functools.partial(step, functools.partial(mxfp.quantized_dot, recipe=recipe, device="cpu"))
    )
    sharding = jax.NamedSharding(mesh_of(AxisType.Auto, x=8), P("x"))
    results = run(*operands)
    sharded = jax.jit(run, in_shardings=sharding)(*operands)
    for actual, wanted in zip(sharded, results, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=3e-6 * np.abs(wanted).max(), rtol=0)


@pytest.mark.slow
@kinds
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_the_search_sums_the_errors_of_a_block_that_is_cut(kind, format, rng):
    recipe = mxfp.Recipe(mxfp.Quantizer(format, "search"))
    operands = tuple(rng.normal(size=shape).astype(np.float32) for shape in ((16, 64), (64, 8)))
    dot = functools.partial(mxfp.quantized_dot, recipe=recipe)
    assert_as_on_one_device(dot, mesh_of(kind, x=8), operands, (P(None, "x"), P("x")))
