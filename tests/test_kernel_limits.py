"""Sizes at which a 32-bit index would wrap, or a CUDA grid would be too large."""

import functools
import io
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mxfp
from mxfp import attention
from mxfp._mosaic import accesses, indices
from tests.support import hardware

pytestmark = hardware.needs_kernels

ON_KERNELS = {"backend": "hopper", "device": hardware.H100}
quantize = functools.partial(mxfp.quantize, **ON_KERNELS)
dot = functools.partial(mxfp.quantized_dot, **ON_KERNELS)
attend = functools.partial(attention.dot_product_attention, **ON_KERNELS)
attend_to_cache = functools.partial(attention.cached_attention, **ON_KERNELS)
select = functools.partial(attention.select_blocks, **ON_KERNELS)


def abstract(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract_cache(*sizes, format="fp8"):
    return jax.eval_shape(lambda: attention.KVCache.create(*sizes, format))


@pytest.fixture
def kernels_of(monkeypatch):
    """The Mosaic IR of each kernel that a function launches on an H100."""
    from jax.experimental.mosaic.gpu import core

    modules, serialize = [], core._run_serde_pass

    def record(module, **options):
        text = io.StringIO()
        module.operation.print(file=text)
        modules.append(text.getvalue())
        return serialize(module, **options)

    def lower(fn, *arguments):
        modules.clear()
        hardware.lowered(fn, "cuda", *arguments)
        assert modules
        return list(modules)

    monkeypatch.setattr(core, "_run_serde_pass", record)
    # On a Hopper, that would also lower the kernels that `vmap` replaces.
    monkeypatch.setattr("mxfp._mosaic.compiling.should_precompile", lambda: False)
    return lower


def grid_of(kernel):
    names = re.search(
        r"gpu.launch .*?blocks\(.*?\) in \(.*? = (\S+), .*? = (\S+), .*? = (\S+)\)", kernel
    )
    return [
        int(re.search(f"{n} = arith.constant (\\d+) : index", kernel)[1]) for n in names.groups()
    ]


def test_even_shares_do_not_wrap():
    for count, parts in [(2**22, 512), (2**31 - 1, 512), (2**23 + 77, 264), (3, 7), (0, 2)]:
        start, end = indices.even_share(count, parts, jnp.arange(parts))
        bounds = [count * i // parts for i in range(parts + 1)]
        assert (start.tolist(), end.tolist()) == (bounds[:-1], bounds[1:])


def test_unravel():
    shape, places = (3, 1, 70_000, 5000), np.array([0, 4999, 5000, 10**9, 1_049_999_999])
    found = indices.unravel(jnp.asarray(places, jnp.int32), shape)
    np.testing.assert_array_equal(found, np.unravel_index(places, shape))


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (lambda x: quantize(x, "mxfp8"), [abstract(4, 64)]),
        (lambda x, w: dot(x, w, recipe="fp8"), [abstract(16, 128), abstract(128, 16)]),
        (attend, [abstract(2, 128, 2, 128)] * 3),
    ],
    ids=["quantize", "dot", "flash"],
)
def test_mapped_axes_join_the_grids_first(kernels_of, fn, arguments):
    alone = [grid_of(kernel)[0] for kernel in kernels_of(fn, *arguments)]
    stacked = [abstract(2, 70_000, 3, *x.shape) for x in arguments]
    grids = map(grid_of, kernels_of(jax.vmap(jax.vmap(jax.vmap(fn))), *stacked))
    assert {tuple(grid) for grid in grids} == {(420_000 * blocks, 1, 1) for blocks in alone}


def test_sparse_prefill_has_a_flat_grid(kernels_of):
    q, blocks = abstract(1, 16384, 16, 128), abstract(1, 16384, 4, 2, dtype=jnp.int32)
    cache = abstract_cache(1, 16384, 4, 128)
    *_, decode = kernels_of(lambda q, c, b: attend_to_cache(q, c, blocks=b), q, cache, blocks)
    assert grid_of(decode) == [65536, 1, 1]


@pytest.mark.parametrize(
    ("fn", "arguments", "small", "large"),
    [
        (
            attend_to_cache,
            lambda n: (abstract(1, 1, 4, 128), abstract_cache(1, n, 1, 128, format=None)),
            2**23,
            2**23 + 128,
        ),
        (
            functools.partial(attention.block_scores, **ON_KERNELS),
            lambda n: (abstract(1, 1, 4, 128), abstract(1, n, 128)),
            2**23,
            2**23 + 128,
        ),
        (
            lambda x: select(x, 32, 8),
            lambda n: [abstract(n, 8, dtype=jnp.float32)],
            2**24,
            2**24 + 64,
        ),
        (lambda x: quantize(x, "mxfp8", 0), lambda n: [abstract(64, n)], 2**24, 2**27),
        (
            lambda x, w: dot(x, w, recipe=None),
            lambda n: (
                abstract(n, 256),
                jax.eval_shape(lambda w: mxfp.quantize(w, "mxfp4", 0), abstract(256, 2**14)),
            ),
            2**16,
            2**16 + 256,
        ),
    ],
    ids=["decode", "scores", "select", "quantize", "weight-only"],
)
def test_offsets_widen_only_where_they_must(kernels_of, fn, arguments, small, large):
    def is_wide(kernel):
        widened = set(re.findall(r"(%\w+) = arith.extsi", kernel))
        return bool(widened & set(re.findall(r"arith.muli (%\w+), \S+ : i64", kernel)))

    assert not any(map(is_wide, kernels_of(fn, *arguments(small))))
    assert any(map(is_wide, kernels_of(fn, *arguments(large))))


@pytest.mark.parametrize(
    ("fn", "arguments", "reason"),
    [
        (lambda x: quantize(x, "fp8"), [abstract(2**31, 2)], r"2\^30 rows or blocks"),
        (dot, [abstract(1, 2**31), abstract(2**31, 1)], r"2\^30 values of K"),
        (dot, [abstract(2**31, 16), abstract(16, 8)], r"2\^30 runs of 128"),
        (dot, [abstract(2**29, 16), abstract(16, 8)], r"2\^30 MX blocks in a step"),
        (attend, [abstract(1, 128, 1, 64), *[abstract(1, 2**30 + 1, 1, 64)] * 2], r"2\^30 keys"),
        (lambda x: select(x, 1, 1), [abstract(1, 2**29, dtype=jnp.float32)], r"2\^30 bytes"),
    ],
)
def test_back_ends_state_their_limits(fn, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        hardware.lowered(fn, "cuda", *arguments)


def test_a_launch_refuses_what_would_wrap():
    from mxfp._mosaic import registers
    from mxfp._mosaic.launch import launch

    def run(x, grid=(1,)):
        def body(index, source, out):
            offsets = registers.index() * 4
            accesses.store(out, offsets, accesses.load(source, offsets, 4))

        return launch(body, [x], [abstract(128, dtype=jnp.uint32)], grid)

    for fn, x, counted in [
        (run, abstract(2**31), "entries along an axis"),
        (run, abstract(2**16, 2**15), "bytes in"),
        (jax.vmap(functools.partial(run, grid=(2**16,))), abstract(2**15, 256), "thread blocks"),
    ]:
        with pytest.raises(ValueError, match=f"{counted} .* Split the arrays"):
            jax.eval_shape(fn, x)


@pytest.mark.parametrize(("columns", "axes"), [(65, (0, 1)), (64, (1, 0))])
def test_a_load_refuses_vectors_that_are_misaligned_or_strided(columns, axes):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from mxfp._mosaic.launch import launch
    from mxfp._mosaic.transfers import load_window, store_window

    def body(index, source, out):
        x = load_window(source.at[:, :64], axes, plgpu.Layout.WGMMA)
        store_window(out, (0, 1), plgpu.Layout.WGMMA, x)

    def copy(x):
        return launch(body, [x], [abstract(64, 64)], (1,))

    with pytest.raises(ValueError, match="aligned vectors"):
        hardware.lowered(copy, "cuda", abstract(64, columns))


@functools.partial(jax.jit, static_argnums=0)
def noise(shape, seed=0):
    """bf16 in [-1, 1), hashed from each place, so that making it takes no other memory."""
    bits = jnp.uint32(seed)
    for axis in range(len(shape)):
        bits = (bits + lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return ((bits >> 16).astype(jnp.float32) / 2**15 - 1).astype(jnp.bfloat16)


def assert_same_bits(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a).view(np.uint8), np.asarray(b).view(np.uint8))


def assert_rows_close(found, expected, tolerance):
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


def softmax_attention(q, k, v):
    """[heads, H] queries over [S, H] keys and values."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    weights = np.exp(q @ k.T / math.sqrt(q.shape[-1]))
    return weights @ v / weights.sum(-1, keepdims=True)


def test_nested_and_empty_maps():
    def mapped(**options):
        return jax.vmap(jax.vmap(lambda x: mxfp.quantize(x, "mxfp4", **options)), 1)

    x = noise((2, 3, 2, 64))
    with hardware.kernels():
        assert_same_bits(mapped(**ON_KERNELS)(x), mapped(backend="reference")(x))
        assert mapped(**ON_KERNELS)(x[:, :0]).shape == (0, 2, 2, 64)


@hardware.needs_hopper
class TestOnHopper:
    def test_the_forward_pass_of_2_to_the_33_values(self):
        x, w = noise((2**22, 2048)), noise((2048, 128), 1)
        found = jax.jit(lambda x, w: jax.vjp(functools.partial(dot, recipe="mxfp8"), x, w))(x, w)[0]
        expected = mxfp.quantized_dot(x[-256:], w, recipe="mxfp8", backend="reference")
        assert_rows_close(found[-256:], expected, 0.01)

    def test_blocks_whose_values_lie_far_apart(self):
        x = noise((128, 2**26 + 2**24))
        found = jax.jit(lambda x: quantize(x, "fp8_block", 0))(x)
        expected = mxfp.quantize(x[:, -256:], "fp8_block", 0, backend="reference")
        assert_same_bits([leaf[:, -256:] for leaf in jax.tree.leaves(found)], expected)

    def test_a_map_over_70000_examples(self):
        x, w = noise((70_000, 4, 128)), noise((128, 16), 1)
        found = jax.jit(jax.vmap(lambda x: quantize(x, "mxfp8")))(x)
        assert_same_bits(found, mxfp.quantize(x, "mxfp8", backend="reference"))
        nested = jax.jit(jax.vmap(jax.vmap(lambda x: dot(x, w, recipe="fp8"))))
        expected = mxfp.quantized_dot(
            x[-64:].reshape(-1, 128), w, recipe="fp8", backend="reference"
        )
        assert_rows_close(nested(x.reshape(-1, 2, 2, 128))[-64:].reshape(-1, 16), expected, 0.01)

    def test_a_weight_only_result_of_over_2_gib(self):
        x, w = noise((2**16 + 200, 256)), mxfp.quantize(noise((256, 2**14), 1), "mxfp4", 0)
        found = jax.jit(functools.partial(dot, recipe=None))(x, w)
        expected = np.asarray(x[-256:], np.float64) @ np.asarray(w.dequantize(), np.float64)
        assert_rows_close(found[-256:], expected, 0.01)

    @pytest.mark.parametrize("shape", [(2**24 + 64, 8), (2**19 + 64, 1024)])
    def test_selection_from_many_rows(self, shape):
        scores = noise(shape)
        found = select(scores, 32, shape[1], local_blocks=0)[-128:, : shape[1]]
        expected = np.argsort(-np.asarray(scores[-128:], np.float32), kind="stable")[:, :32]
        np.testing.assert_array_equal(found, expected)

    def test_sparse_prefill_of_16384_tokens(self):
        q, k, v = (noise((1, 16384, heads, 128), i) for i, heads in enumerate((16, 4, 4)))
        cache = attention.KVCache.create(1, 16384, 4, 128, None).append(k, v)
        own_block = jnp.broadcast_to(jnp.arange(16384)[:, None, None] // 128, (1, 16384, 4, 1))
        found = attend_to_cache(q, cache, blocks=own_block)[0, -1, -4:]
        expected = softmax_attention(q[0, -1, -4:], k[0, -128:, -1], v[0, -128:, -1])
        assert_rows_close(found, expected, 0.02)

    def test_a_cache_of_over_2_to_the_23_tokens(self):
        length = 2**23 + 1024
        q, k, v = (
            noise((1, 1, 4, 128)),
            noise((1, length, 1, 128), 1),
            noise((1, length, 1, 128), 2),
        )
        cache = attention.KVCache.create(1, length, 1, 128, None).append(k, v)
        expected = softmax_attention(q[0, 0], k[0, -512:, 0], v[0, -512:, 0])
        assert_rows_close(attend_to_cache(q, cache, window=512)[0, 0], expected, 0.02)
        scores = attention.block_scores(q, cache, **ON_KERNELS)[0, 0, :, -4:]
        products = np.asarray(q[0, 0], np.float64) @ np.asarray(k[0, -512:, 0], np.float64).T
        assert_rows_close(scores, products.reshape(4, 4, 128).max(axis=2), 1e-4)
