"""One suite, which every back end of attention must pass."""

import contextlib
import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from mxfp.attention import (
    KVCache,
    KVPages,
    cached_attention,
    dot_product_attention,
    paged_attention,
)
from tests.conftest import refused
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.attention_oracle import assert_rows_close
from tests.support.oracle import f64, relative_error

DATA = pathlib.Path(__file__).parents[2] / "data"


def kernels_support(q, k, v=None, *bias_and_mask, format="fp8", **options):
    """The table of docs/attention.md. The other back ends take everything."""
    if isinstance(k, KVPages):
        return k.page_size % 8 == 0
    if bias_and_mask or {"bias", "mask"} & options.keys() or options.get("block_size", 128) % 128:
        return False
    if isinstance(k, KVCache):
        is_narrow = k.format or k.stored_keys.dtype == q.dtype == jnp.bfloat16
        is_wide = q.shape[-1] in range(64, 641, 64) and k.value_dim in (256, 512)
        return is_narrow and (is_wide or {q.shape[-1], k.value_dim} <= {64, 128})
    widths = range(64, 257 if format in ("fp8", "mxfp8", "mxfp4") else 129, 32)
    return (format or q.dtype == jnp.bfloat16) and {q.shape[-1], v.shape[-1]} <= set(widths)


def ampere_supports(q, k, *arguments, **options):
    return isinstance(k, KVCache | KVPages) and kernels_support(q, k, *arguments, **options)


SUPPORTS = {"hopper": kernels_support, "ampere": ampere_supports}


@dataclasses.dataclass
class Route:
    backend: str
    device: str | None = None

    @property
    def tolerance(self):
        """Of a row's largest element. The flash kernel rounds the weights to fp8."""
        return {"hopper": 0.12, "ampere": 0.012}.get(self.backend, 1e-4)

    def expected(self, q, k, v, format="fp8", *cotangent, **options):
        rounds = oracle.as_flash_rounds if self.backend == "hopper" else oracle.as_formats_round
        return oracle.attention(q, k, v, format, *cotangent, rounds=rounds, **options)

    def __call__(self, *arguments, **options):
        by_storage = {KVCache: cached_attention, KVPages: paged_attention}
        attend = by_storage.get(type(arguments[1]), dot_product_attention)
        attend = functools.partial(attend, backend=self.backend, device=self.device)
        if self.backend in SUPPORTS and not SUPPORTS[self.backend](*arguments, **options):
            refused(self.backend, attend, *arguments, **options)
        return attend(*arguments, **options)


BACKENDS = [
    pytest.param("reference", marks=pytest.mark.slow),
    "tiled",
    pytest.param("hopper", marks=hardware.needs_kernels),
]
AMPERE = pytest.param("ampere", marks=hardware.needs_kernels)


@pytest.fixture(params=BACKENDS)
def route(request):
    is_kernel = request.param in SUPPORTS
    kernels = hardware.kernels() if is_kernel else contextlib.nullcontext()
    with kernels, jax.default_matmul_precision("highest" if request.param == "tiled" else None):
        yield Route(request.param, hardware.H100 if is_kernel else None)


def operands(rng, length, keys, heads=(2, 1), dims=(64, 64), batch=1):
    shapes = (length, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    q, k, v = (rng.normal(size=(batch, *shape)).astype(np.float32) for shape in shapes)
    sizes = 2 ** rng.uniform(-2, 1, (batch, keys, heads[1], 1)).astype(np.float32)
    return q, k * sizes, v / sizes


def dirty(cache):
    """The cache or pages, with NaN in every byte."""
    stored = jax.tree.map(
        lambda x: jnp.full_like(x, 255 if x.dtype == jnp.uint8 else np.nan),
        {"stored_keys": cache.stored_keys, "stored_values": cache.stored_values},
    )
    return dataclasses.replace(cache, **stored)


def filled(k, v, format, lengths=None, dtype=jnp.float32, capacity=300):
    """A cache of `k` and `v`, with NaN in every byte past a row's length."""
    batch, _, heads, dim = k.shape
    cache = KVCache.create(batch, capacity, heads, dim, format, dtype, value_dim=v.shape[3])
    return dirty(cache).append(k, v, lengths)


@pytest.mark.parametrize(
    ("format", "length", "keys", "heads", "dims", "is_causal"),
    [
        ("fp8", 330, 330, (2, 1), (128, 128), True),
        ("mxfp8", 9, 9, (4, 2), (64, 128), True),
        ("fp8", 70, 263, (1, 1), (64, 64), False),
        (None, 1001, 503, (3, 1), (24, 40), True),
    ],
)
def test_shapes_and_formats(route, format, length, keys, heads, dims, is_causal, rng):
    q, k, v = operands(rng, length, keys, heads, dims)
    options = {"format": format, "is_causal": is_causal}
    actual, expected = route(q, k, v, **options), oracle.attention(q, k, v, **options)
    assert_rows_close(actual, route.expected(q, k, v, **options), route.tolerance)
    if format:
        exact = oracle.attention(q, k, v, is_causal=is_causal)
        assert relative_error(actual, exact) < 1.5 * relative_error(expected, exact)


@pytest.mark.parametrize("data", ["real", "one-signed"])
def test_other_data(route, data, rng):
    real = np.load(DATA / "smollm2_attention.npz")
    q, k, v = (real[name].astype(np.float32) for name in "qkv")
    if data == "one-signed":
        q, k, v = (rng.uniform(size=x.shape).astype(np.float32) for x in (q, k, v))
    actual, exact = route(q, k, v, is_causal=True), oracle.attention(q, k, v, is_causal=True)
    expected = oracle.attention(q, k, v, "fp8", is_causal=True)
    assert_rows_close(actual, route.expected(q, k, v, is_causal=True), route.tolerance)
    assert relative_error(actual, exact) < 1.5 * relative_error(expected, exact)


def every_option(rng, batch=2, heads=4, length=150, keys=200):
    return {
        "bias": rng.normal(size=(1, heads, length, keys)).astype(np.float32),
        "sinks": rng.normal(size=heads).astype(np.float32),
        "mask": rng.uniform(size=(batch, 1, 1, keys)) < 0.8,
        "scale": 0.2,
        "softcap": 3.0,
        "local_window_size": (140, 30),
        "query_seq_lengths": np.array([length, 131]),
        "key_value_seq_lengths": np.array([170, keys]),
        "segment_ids": tuple(
            np.arange(batch * n).reshape(batch, n) % n // 135 for n in (length, keys)
        ),
    }


def test_every_option_with_its_gradients(route, rng):
    (q, k, v), options = operands(rng, 150, 200, (4, 2), (64, 32), batch=2), every_option(rng)
    route(q, k, v, **options)

    def attend(q, k, v, bias, sinks):
        return route(q, k, v, **options | {"bias": bias, "sinks": sinks})

    actual, pull_back = jax.vjp(attend, q, k, v, options["bias"], options["sinks"])
    assert_rows_close(actual, oracle.attention(q, k, v, "fp8", **options), route.tolerance)
    cotangent = rng.normal(size=actual.shape).astype(np.float32)
    *expected, bias, sinks = oracle.attention(q, k, v, "fp8", cotangent, **options)
    for ours, theirs in zip(
        pull_back(cotangent), [*expected, bias.sum(0)[None], sinks], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("is_causal", [True] + [False] * hardware.ON_GPU)
def test_gradients_in_bf16(route, is_causal, rng):
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, 131, 131))
    gradients = jax.vjp(functools.partial(route, is_causal=is_causal), q, k, v)[1](q)
    expected = route.expected(q, k, v, "fp8", q, is_causal=is_causal)
    for ours, theirs in zip(gradients, expected[:3], strict=True):
        assert ours.dtype == jnp.bfloat16
        np.testing.assert_allclose(f64(ours), theirs, atol=0.05 * np.abs(theirs).max())
        assert relative_error(ours, theirs) < 0.04


def test_padding_gives_zeros_and_may_hold_nan(route, rng):
    q, k, v = operands(rng, 20, 140, (1, 1), batch=3)
    lengths = {
        "query_seq_lengths": np.array([20, 7, 20]),
        "key_value_seq_lengths": np.array([130, 5, 0]),
    }
    expected = route.expected(q, k, v, **lengths)
    k[0, 130:] = v[0, 130:] = k[1:, 5:] = v[1:, 5:] = np.nan
    actual, pull_back = jax.vjp(functools.partial(route, **lengths), q, k, v)
    assert_rows_close(actual, expected, route.tolerance)
    assert all(np.isfinite(gradient).all() for gradient in pull_back(q))


def test_no_token_depends_on_a_later_one(route, rng):
    q, k, v = operands(rng, 70, 70, (1, 1))
    v[0, 3] = 0
    before = route(q, k, v, is_causal=True)
    assert_rows_close(before, route.expected(q, k, v, is_causal=True), route.tolerance)
    for x in (q, k, v):
        x[:, 40:] *= 1e6
    np.testing.assert_array_equal(route(q, k, v, is_causal=True)[:, :40], before[:, :40])
    assert not route(q, k, 0 * v, is_causal=True).any()


def test_an_outlier_token_does_not_harm_its_neighbours(route, rng):
    q, k, v = operands(rng, 140, 140)
    k[:, 100] *= 1000
    v[:, 100] *= 1000
    actual, exact = (fn(q, k, v, is_causal=True)[:, :100] for fn in (route, oracle.attention))
    rounded = oracle.attention(q, k, v, "fp8", is_causal=True)[:, :100]
    assert relative_error(actual, exact) < 1.5 * relative_error(rounded, exact)


def test_a_long_mean_of_ones_is_one(route):
    if route.backend == "hopper" and not hardware.ON_HOPPER:
        pytest.skip("the interpreter has no short accumulator")
    keys = 131072
    q, v = jnp.zeros((1, 1, 1, 64)), jnp.ones((1, keys, 1, 64))
    cache = KVCache.create(1, keys, 1, 64).append(v, v)
    np.testing.assert_allclose(route(q, v, v), 1, rtol=2e-3)
    np.testing.assert_allclose(route(q, cache), 1, rtol=4e-3)  # Its weights may be bf16.


@pytest.mark.parametrize(
    ("format", "dim", "length", "options"),
    [
        ("fp8", 128, 1, {}),
        ("mxfp8", 64, 5, {"window": 100, "softcap": 2.0, "sinks": np.arange(8.0)}),
        ("mxfp4", 128, 1, {}),
        ("nvfp4", 64, 2, {}),
        (None, 128, 1, {}),
    ],
)
def test_decode(route, format, dim, length, options, rng):
    q, k, v = (
        jnp.asarray(x, jnp.bfloat16) for x in operands(rng, length, 270, (8, 2), (dim, dim), 2)
    )
    lengths = np.array([270, 37])
    actual = route(q, filled(k, v, format, lengths, jnp.bfloat16), **options)
    window = (options.get("window", 999) - 1, 0)
    expected = oracle.attention(
        q, k, v, format, offsets=lengths - length, local_window_size=window, **options
    )
    assert_rows_close(actual, expected, 0.012)


@pytest.mark.parametrize(
    ("query_format", "dtype", "is_rounded"),
    [("mxfp4", jnp.float16, False), ("nvfp4", jnp.float32, True)]
    + [("nvfp4", jnp.float32, False), ("fp8", jnp.bfloat16, True)] * hardware.ON_HOPPER,
)
def test_decode_queries_in_a_format_of_their_own(route, query_format, dtype, is_rounded, rng):
    """Seven tokens of three heads are two sets of queries, and one token is in both."""
    keys = 20000 if hardware.ON_HOPPER else 140  # So many are split among a hundred blocks.
    q, k, v = operands(rng, 7, keys, (3, 1))
    q = jnp.asarray(q, dtype)
    given = mxfp.quantize(q, query_format, backend="reference") if is_rounded else q
    rounded = given.dequantize(jnp.float32) if is_rounded else oracle.rounded(q, query_format)
    actual = route(given, filled(k, v, "fp8", capacity=keys), query_format=query_format)
    stored = oracle.rounded(oracle.less_first(k), "fp8"), oracle.rounded(v, "fp8")
    expected = oracle.attention(rounded, *stored, None, offsets=keys - 7, is_causal=True)
    assert actual.dtype == dtype
    assert_rows_close(actual, expected, 0.012)


@pytest.mark.parametrize(
    ("format", "dims", "in_keys"),
    [("fp8", (576, 512), True), ("nvfp4", (256, 256), False)]
    + [
        (format, *sizes)
        for format in ("fp8", "mxfp8", "mxfp4", "nvfp4", None) * hardware.ON_HOPPER
        for sizes in (((640, 512), True), ((320, 256), False), ((128, 64), True))
    ],
)
def test_decode_wide_heads_and_latents(route, format, dims, in_keys, rng):
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, 2, 270, (5, 1), dims, 2))
    lengths, sizes = np.array([270, 37]), {"value_dim": dims[1], "values_in_keys": in_keys}
    cache = dirty(KVCache.create(2, 300, 1, dims[0], format, **sizes))
    cache = cache.append(k, None if in_keys else v, lengths)
    if in_keys and format:
        k = jnp.concatenate([k[..., : dims[1]], oracle.less_first(k[..., dims[1] :])], axis=3)
    options = {"offsets": lengths - 2, "is_causal": True, "center": not in_keys}
    expected = oracle.attention(q, k, k if in_keys else v, format, **options)
    assert_rows_close(route(q, cache), expected[..., : dims[1]], 0.012)


# Hopper decodes with ampere's kernel, so ampere needs only the case in which they part.
@pytest.mark.parametrize("route", [*BACKENDS, AMPERE], indirect=True)
def test_chunked_prefill_of_ragged_rows(route, rng):
    q, k, v = operands(rng, 70, 200, batch=2)
    past, real = np.array([130, 3]), np.array([70, 41])
    chunk = (np.stack([x[0, 130:200], x[1, 3:73]]) for x in (k, v))
    cache = filled(k, v, "fp8", past).append(*chunk, real)
    expected = oracle.attention(
        q, k, v, "fp8", offsets=past, is_causal=True, query_seq_lengths=real
    )
    assert_rows_close(route(q, cache), expected, route.tolerance)


def test_against_onnxruntime(route, rng):
    from examples.benchmarks.onnx_attention import group_query_attention

    (q, k, v), sinks = operands(rng, 40, 40, (4, 2), (32, 32)), rng.normal(size=4).astype("f")
    cache, past = KVCache.create(1, 64, 2, 32, None, jnp.float32), np.zeros((2, 1, 2, 64, 32), "f")
    options = {"scale": 0.3, "softcap": 4.0, "sinks": sinks}
    for start, end in (0, 30), (30, 39), (39, 40):  # A prompt, a chunk, and a decode step.
        new = q[:, start:end], k[:, start:end], v[:, start:end]
        expected = group_query_attention(*new, past, end, local_window_size=17, **options)()
        cache = cache.append(*new[1:])
        assert_rows_close(route(new[0], cache, window=17, **options), expected, route.tolerance)


def test_only_the_chosen_blocks_are_read(route, rng):
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, 2, 520, (4, 2), batch=2))
    lengths = np.array([520, 257])
    ids = np.array([[[4, 1, 1, -1, 99], [0, 1, 2, 3, 4]], [[2, 4, -7, 2, 3], [-1] * 5]])
    chosen = (ids[..., None] == np.arange(520) // 128).any(axis=2).repeat(2, axis=1)[:, :, None]
    expected = oracle.attention(q, k, v, "fp8", offsets=lengths - 2, is_causal=True, chosen=chosen)
    if route.backend != "reference":
        is_read = chosen[:, ::2, 0].swapaxes(1, 2)[..., None]
        k = jnp.where(is_read, k, np.nan).at[:, 0].set(k[:, 0])  # That is the center.
        v = jnp.where(is_read, v, np.nan)
    cache = filled(k, v, "fp8", lengths, jnp.bfloat16, 520)
    assert_rows_close(route(q, cache, blocks=ids[:, None].repeat(2, axis=1)), expected, 0.012)


def paged(k, v, lengths, format, size, rng, block=None):
    """Dirty pages, with each `block` of tokens at a random place, and the table of those places."""
    k = oracle.less_first(k) if format else k
    (batch, keys, heads, dim), block = k.shape, block or size
    blocks, at = -(-keys // block), np.arange(keys)
    table = 1 + rng.permutation(batch * blocks).reshape(batch, blocks)
    slots = np.where(at < lengths[:, None], table[:, at // block] * block + at % block, -1)
    pages = KVPages.create((table.size + 1) * block // size, size, heads, dim, format, k.dtype)
    return dirty(pages).write(*(x.reshape(-1, heads, dim) for x in (k, v)), slots.ravel()), table


@pytest.mark.parametrize(
    ("format", "size", "length", "options"),
    [
        ("fp8", 16, 1, {}),
        ("mxfp4", 48, 3, {"window": 100, "softcap": 2.0, "sinks": np.arange(4.0)}),
        (None, 256, 1, {}),
        ("fp8", 32, 37, {}),
        ("fp8", 128, 1, {"window": 100}),  # It is shorter than a page, and lies in two.
        ("nvfp4", 5, 2, {"window": 7}),
    ],
)
def test_pages(route, format, size, length, options, rng):
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, length, 270, (4, 2), batch=2))
    lengths, window = np.array([270, 37]), options.get("window", 999)
    pages, table = paged(k, v, lengths, format, size, rng)
    starts, first = np.arange(table.shape[1]) * size, lengths[:, None] - length - window + 1
    table[(starts >= lengths[:, None]) | (starts + size <= first)] = -1
    expected = oracle.attention(
        q, k, v, format, offsets=lengths - length, local_window_size=(window - 1, 0), **options
    )
    tolerance = max(0.012, route.tolerance * (length > 32))
    actual = route(q, pages, table, lengths, center=k[:, :1] if format else None, **options)
    assert_rows_close(actual, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("index_heads", [1, 2])
def test_pages_from_a_sparse_table(route, index_heads, rng):
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, 2, 400, (4, 2)))
    ids = np.array([[[[3, 0], [1, -1]], [[2, 1], [3, 2]]]])[:, :, :index_heads]
    lengths, sinks = np.array([400]), np.arange(4.0)
    pages, places = paged(k, v, lengths, "fp8", 16, rng, block=128)
    table = mxfp.attention.sparse_table(ids, lengths, places)
    chosen = (ids[..., None] == np.arange(400) // 128).any(axis=3).swapaxes(1, 2)
    options = {"chosen": chosen.repeat(4 // index_heads, axis=1), "sinks": sinks}
    expected = oracle.attention(q, k, v, "fp8", offsets=398, is_causal=True, **options)
    assert_rows_close(route(q, pages, *table, sinks=sinks, center=k[:, :1]), expected, 0.012)


def test_a_ring_that_has_wrapped(route, rng):
    q, k, v = operands(rng, 2, 700, batch=2)
    lengths = np.array([700, 130])
    ring = KVCache.create(2, 256, 1, 64, window=255).append(k, v, lengths)
    expected = oracle.attention(q, k, v, "fp8", offsets=lengths - 2, local_window_size=(254, 0))
    assert_rows_close(route(q, ring), expected, 0.012)


def test_a_row_whose_bias_is_hugely_negative_has_uniform_weights(route):
    q, v, bias = jnp.zeros((1, 1, 1, 64)), jnp.ones((1, 8, 1, 64)), jnp.full((1, 8), -1e9)
    route(q, v, v, bias)
    np.testing.assert_allclose(jax.grad(lambda x: route(q, v, x, bias).sum())(v), 1 / 8, rtol=1e-5)
