"""Rows with any numbers of queries, on every back end, against each row alone in float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp.attention import KVCache, KVPages, explain, paged_attention
from tests.attention.backends.test_suite import dirty, operands, paged, route  # noqa: F401
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.attention_oracle import assert_rows_close

# ruff: noqa: F811


def each_row_alone(q, k, v, starts, lengths, format, window=9999, **options):
    out = np.zeros((*q.shape[:2], v.shape[3]))
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        place = {"offsets": lengths[row] - (end - start), "local_window_size": (window - 1, 0)}
        if start < end:
            own = q[None, start:end], k[row, None], v[row, None]
            out[start:end] = oracle.attention(*own, format, **place, **options)[0]
    return out


def sequences(rng, tokens, keys, rows, heads=(2, 1), dim=64):
    q, k, v = operands(rng, tokens, keys, heads, (dim, dim), rows)
    return (jnp.asarray(x, jnp.bfloat16) for x in (q[0], k, v))


SINKS = {"window": 50, "softcap": 2.0, "sinks": np.arange(3.0)}
CASES = [("fp8", 16, (2, 1), 64, 140, {}), ("mxfp4", 24, (3, 1), 64, 12, SINKS)]
CASES += hardware.ON_GPU * [
    ("mxfp8", 48, (3, 1), 128, 700, SINKS),
    (None, 16, (40, 2), 128, 300, {"window": 200}),
]


@pytest.mark.parametrize(("format", "size", "heads", "dim", "tokens", "options"), CASES)
def test_one_program_serves_every_mix(route, format, size, heads, dim, tokens, options, rng):
    keys = tokens + 130
    q, k, v = sequences(rng, tokens, keys, 4, heads, dim)
    lengths, center = np.array([keys, tokens // 4, keys - 9, 1]), k[:, :1] if format else None
    pages, table = paged(k, v, lengths, format, size, rng)
    attend = jax.jit(
        lambda x: route(q, pages, table, lengths, query_starts=x, center=center, **options)
    )
    # In the second, the flash kernel has no room for the keys of both long rows.
    mixes = [(1, tokens // 4, tokens // 2, 1), (tokens // 2, 0, tokens // 2, 0)]
    if hardware.ON_GPU or route.backend == "tiled":
        drawn = np.minimum(rng.multinomial(tokens, rng.dirichlet([0.5] * 5, 6))[:, :4], lengths)
        mixes += [(1, 1, 1, 1), (0, 0, 0, 0), (0, 0, tokens, 0), *drawn]
    for counts in mixes:
        starts = np.cumsum([0, *counts])
        actual, tolerance = attend(starts), max(0.012, route.tolerance * (tokens > 128))
        expected = each_row_alone(q, k, v, starts, lengths, format, **options)
        assert_rows_close(actual, expected, tolerance)
        assert not actual[starts[-1] :].any()


def test_a_traced_fault_spoils_only_its_own_rows(route, rng):
    q, k, v = sequences(rng, 9, 20, 4)
    lengths, starts = np.array([20, 2, 20, 20]), np.array([0, 2, 4, 6, 8])
    pages, table = paged(k, v, lengths, "fp8", 16, rng)
    attend = jax.jit(lambda table, x: route(q, pages, table, lengths, query_starts=x))
    right = np.float32(attend(table, starts))
    for place, value, lost in (
        (2, 2**31 - 1, [2, 3, 4, 5]),
        (2, -7, [2, 3, 4, 5]),
        (4, 10, [6, 7, 8]),
        (4, 5, [6, 7, 8]),
        (0, 3, [0, 1]),
    ):
        expected = right.copy()
        expected[lost] = np.nan
        wrong = np.where(np.arange(5) == place, value, starts)
        np.testing.assert_array_equal(np.float32(attend(table, wrong)), expected)
    right[2:6] = np.nan
    # The third row claims a token of the first. Then the second has more queries than keys.
    np.testing.assert_array_equal(np.float32(attend(table, np.array([0, 2, 1, 6, 8]))), right)
    table[2, 0] = pages.count
    np.testing.assert_array_equal(np.float32(attend(table, np.array([0, 2, 5, 6, 8]))), right)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_nan_before_a_window_never_reaches_it(route, format, rng):
    q, k, v = sequences(rng, 2, 40, 1)
    lengths, starts = np.array([40]), np.array([0, 2])
    expected = each_row_alone(q, k, v, starts, lengths, format, window=4)
    k, v = k.at[:, 1:35].set(np.nan), v.at[:, :35].set(np.nan)
    pages, table = paged(k, v, lengths, format, 16, rng)
    if format:
        actual = route(q, pages, table, lengths, window=4, query_starts=starts)
    else:
        actual = route(q[None], KVCache.create(1, 40, 1, 64, None).append(k, v), window=4)[0]
    assert_rows_close(actual, expected, 0.012)


def test_a_traced_page_or_length_that_is_out_of_range_spoils_only_its_sequence(route, rng):
    q, k, v = operands(rng, 1, 40, batch=5)
    pages, table = paged(k, v, lengths := np.full(5, 40), "fp8", 16, rng)
    table[0, 2], table[1, 0], lengths[2], lengths[3] = pages.count, -1, 49, -1
    out = jax.jit(route.__call__)(q, pages, table, lengths)
    assert np.isnan(out[:4]).all()
    assert_rows_close(out[4:], oracle.attention(q, k, v, "fp8")[4:], 0.012)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dims", "length", "options"),
    [("mxfp4", (320, 256), 3, {"window": 99, "softcap": 2.0, "sinks": np.arange(24.0) / 9})]
    + hardware.ON_HOPPER
    * [("fp8", (576, 512), 1, {}), (None, (576, 512), 200, {}), ("nvfp4", (512, 512), 5, {})],
)
def test_many_heads_read_a_latent_from_pages(route, format, dims, length, options, rng):
    q, k, _ = (jnp.asarray(x, jnp.bfloat16) for x in operands(rng, length, 270, (24, 1), dims, 2))
    lengths, table = np.array([270, length + 9]), rng.permutation(34).reshape(2, 17)
    at = np.arange(270)
    slots = np.where(at < lengths[:, None], table[:, at // 16] * 16 + at % 16, -1)
    pages = KVPages.create(34, 16, 1, dims[0], format, value_dim=dims[1], values_in_keys=True)
    pages = dirty(pages).write(k.reshape(-1, 1, dims[0]), None, slots.ravel())
    place = {"offsets": lengths - length, "local_window_size": (options.get("window", 999) - 1, 0)}
    expected = oracle.attention(q, k, k, format, center=False, **place, **options)[..., : dims[1]]
    assert_rows_close(route(q, pages, table, lengths, **options), expected, 0.012)
    packed = route(
        q.reshape(-1, 24, dims[0]),
        pages,
        table,
        lengths,
        query_starts=np.arange(3) * length,
        **options,
    )
    assert_rows_close(packed.reshape(expected.shape), expected, 0.012)


@pytest.mark.slow
@jax.default_matmul_precision("highest")
def test_gradients_are_those_of_each_row_alone(rng):
    q, k, v = operands(rng, 9, 16, batch=2)
    table, lengths, sinks = np.array([[0], [1]]), np.array([16, 7]), np.float32([0, 1])

    def attend(is_packed, q, k, v, sinks):
        pages = KVPages.create(2, 16, 1, 64, None, jnp.float32).write(k, v, np.arange(32))
        if is_packed:
            return paged_attention(q, pages, table, lengths, sinks=sinks, query_starts=[0, 1, 8])[
                :8
            ]
        rows = zip((q[None, :1], q[None, 1:8]), table[:, None], lengths[:, None], strict=True)
        return jnp.hstack([paged_attention(x, pages, *row, sinks=sinks) for x, *row in rows])[0]

    arrays = q[0], k.reshape(32, 1, 64), v.reshape(32, 1, 64), sinks
    packed, alone = (jax.vjp(functools.partial(attend, x), *arrays)[1](q[1, :8]) for x in (1, 0))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), packed, alone)


@hardware.needs_kernels
@pytest.mark.parametrize(
    ("device", "tokens", "backend", "words"),
    [
        (hardware.H100, 2175, "hopper", "flash"),
        (hardware.H100, 128, "hopper", "a split-key kernel"),
        ("NVIDIA A100", 2175, "ampere", "a split-key kernel"),
        ("TPU v6e", 2175, "tiled", "tiles of 17 x 1024"),
    ],
)
def test_routes(device, tokens, backend, words):
    q, pages = jnp.zeros((tokens, 4, 64)), jax.eval_shape(lambda: KVPages.create(9, 16, 1, 64))
    rows = np.zeros((128, 128), int), np.zeros(128, int)
    plan = explain(q, pages, *rows, query_starts=np.zeros(129, int), device=device)
    assert plan.backend == backend
    assert words in plan.method
