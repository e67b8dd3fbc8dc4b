import functools
import itertools
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import mxfp
from mxfp.attention import (
    BlockSparseAttention,
    KVCache,
    block_scores,
    cached_attention,
    select_blocks,
    sparse_table,
)
from mxfp.attention.backends import selection
from mxfp.rope import Rope
from tests.support import attention_oracle as oracle
from tests.support import hardware
from tests.support.oracle import f64

SPECIAL = np.array(
    [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, -1e-45, 3e-42, -1e30, 1e29, 1e30], "f"
)


@pytest.fixture(params=["auto", pytest.param("hopper", marks=hardware.needs_kernels)])
def route(request):
    if request.param == "auto":
        yield {"device": "cpu"}
    else:
        with hardware.kernels():
            yield {"backend": "hopper", "device": hardware.H100}


def sorted_ids(row, k, visible, init, local):
    def score(i):
        plain = -1e30 if math.isnan(row[i]) else row[i]
        return float(np.float32(1e29 if i >= visible - local else 1e30 if i < init else plain))

    return (sorted(range(visible), key=lambda i: (-score(i), i)) + [-1] * k)[:k]


def hard_scores(rng, shape):
    """Few distinct values, so that there are ties on every boundary."""
    return np.where(
        rng.uniform(size=shape) < 0.5, rng.choice(SPECIAL, shape), rng.integers(-2, 2, shape)
    ).astype("f")


def test_the_worked_example(route):
    scores = np.array([-0.0, np.nan, 0, -np.inf, 2, np.inf, 2, -1e30, 1e29, np.nan], "f")
    ids = select_blocks(scores, 12, 10, local_blocks=0, **route)
    assert ids.tolist() == [5, 8, 4, 6, 0, 2, 1, 7, 9, 3, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1, 65, 74, 128, 129, 5000])
def test_selection_against_a_python_sort(route, capacity, rng):
    is_interpreted = "backend" in route and not hardware.ON_HOPPER
    shapes = [(4, 1)] if is_interpreted else list(itertools.product((1, 4, 8), (1, 2, 4)))
    shapes = shapes if hardware.ON_GPU or capacity == 74 else shapes[::4]  # Each one compiles.
    select = functools.partial(select_blocks, k=16, init_blocks=2, local_blocks=3, **route)
    for index, (length, heads) in enumerate(shapes):
        scores = hard_scores(rng, (1 if is_interpreted else 3, length, heads, capacity))
        scores[..., 1::2, :, 20:] = np.fmin(
            scores[..., 1::2, :, 20:], 1e-44
        )  # Lets small ones win.
        visible = rng.integers(0, capacity + 1, (len(scores), length, 1))
        visible[0, 0] = capacity
        expected = [
            sorted_ids(scores[i].tolist(), 16, visible[i[:2]].item(), 2, 3)
            for i in np.ndindex(scores.shape[:3])
        ]
        jitted = jax.jit(select)
        for call in [select] + [jitted, jitted] * (index == 1):
            assert call(scores, visible=visible).reshape(-1, 16).tolist() == expected


def test_the_selectors_geometry():
    assert {selection.selector_geometry(n) for n in range(1, 129)} == {(128, 1)}
    for capacity in (129, 1024, 2049, 10**6):
        tile, chunks = selection.selector_geometry(capacity)
        assert 0 < (chunks - 1) * tile < capacity <= chunks * tile
        assert chunks * selection.MAX_KERNEL_K < capacity  # So merging comes to an end.


@hardware.needs_kernels
def test_geometry_never_changes_a_result(monkeypatch, rng):
    scores = hard_scores(rng, (2, 300))
    monkeypatch.setattr(selection, "selector_geometry", lambda n: selection.Geometry(512, 1))
    with hardware.kernels():
        ids = select_blocks(scores, 32, 290, backend="hopper", device=hardware.H100)
    assert ids.tolist() == [sorted_ids(row.tolist(), 32, 290, 0, 1) for row in scores]


@pytest.mark.parametrize(
    ("format", "length", "heads"), [(None, 1, 4), ("fp8", 9, 2), ("mxfp4", 4, 1)]
)
def test_block_scores(route, format, length, heads, rng):
    q, k = (
        jnp.asarray(rng.normal(size=s), jnp.bfloat16)
        for s in ((2, length, heads, 64), (2, 300, 64))
    )
    lengths = np.array([299, 3])
    scores = np.einsum("bthd,bsd->bths", f64(q), oracle.rounded(k, format))
    scores[0, ..., 70] = np.nan
    seen = oracle.visible(2, length, 300, lengths - length, is_causal=True).swapaxes(1, 2)
    expected = np.maximum.reduceat(np.where(seen, scores, -np.inf), np.arange(0, 300, 64), axis=3)
    k = k.at[0, 70].set(np.nan).at[1, 3:].set(np.nan)
    actual = f64(
        block_scores(
            q, mxfp.quantize(k, format, backend="reference") if format else k, lengths, 64, **route
        )
    )
    assert not np.isfinite(actual[0, ..., 1]).any()
    assert_allclose(actual, expected, atol=1e-4)


def test_sparse_table():
    blocks = np.array([[[5, 1, 2], [9, 0, 0]], [[0, -1, -1]] * 2])
    table = np.array([[7, 3, 9, 4, 8, 6]] * 2)
    pages, lengths = sparse_table(blocks, np.array([702, 1]), table)
    assert pages[0, 0].tolist() == [*range(24, 32), *range(72, 80), *range(48, 56)]
    assert pages[0, 1].tolist() == pages[1, 1].tolist() == [*range(56, 64)] + [0] * 16
    assert lengths.tolist() == [[317, 128], [0, 1]]
    assert not pages[1, 0].any()
    assert (
        sparse_table(blocks[:, :, None], np.array([702, 1]), table, stride=16)[0][0, 0, 0, 8] == 144
    )


def minimax_layer(**options):
    weights = np.load(pathlib.Path(__file__).parents[2] / "data/minimax_attention.npz")
    options |= {"num_kv_heads": 2, "rope": Rope(8, 5e6, partial="first"), "recipe": None}
    layer = BlockSparseAttention(4, 32, 64, k=3, block_size=4, **options, rngs=nnx.Rngs(0))
    names = {
        "query": "q",
        "key": "k",
        "value": "v",
        "out": "o",
        "index_query": "indexer.q",
        "index_key": "indexer.k",
    }
    for ours, theirs in names.items():
        kernel = getattr(layer, ours).kernel
        kernel[...] = weights[f"{theirs}_proj.weight"].T.reshape(kernel.shape)
        if hasattr(layer, f"{ours}_ln"):
            getattr(layer, f"{ours}_ln").scale[...] = 1 + weights[f"{theirs}_norm.weight"]
    return layer, weights["x"], weights["y"]


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
def test_the_layer_against_transformers():
    layer, x, expected = minimax_layer(format=None)
    assert_allclose(nnx.jit(lambda layer: layer(x))(layer), expected, atol=1e-4)
    layer.init_cache(x.shape)
    decode = nnx.jit(lambda layer, x: layer(x, decode=True))
    parts = [decode(layer, part) for part in np.split(x, [27, 28, 29], axis=1)]
    assert_allclose(np.concatenate(parts, axis=1), expected, atol=1e-4)


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
def test_gradients_reach_all_but_the_index():
    layer, x, _ = minimax_layer(index_format="fp8")
    gradients = nnx.jit(nnx.grad(lambda layer: jnp.square(layer(x)).sum()))(layer)
    for path, gradient in nnx.to_flat_state(gradients):
        assert np.isfinite(gradient[...]).all()
        assert gradient[...].any() != path[0].startswith("index")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: select_blocks(x, 0, 1), "k=0"),
        (lambda x: select_blocks(x, 2, np.ones(3, int)), "does not broadcast"),
        (lambda x: block_scores(x, x[:, :, 0], np.ones(1, int), 0), "block_size=0"),
        (lambda x: block_scores(x, x, np.ones(1, int)), r"\[B, S, D\]"),
        (lambda x: block_scores(x, KVCache.create(1, 9, 4, 8)), "one head"),
        (
            lambda x: cached_attention(
                x, KVCache.create(1, 9, 4, 8), blocks=np.ones((1, 2, 2, 3), int)
            ),
            "key head",
        ),
        (lambda x: sparse_table(x.astype(int), [1], x[:, 0, 0].astype(int), 24), "must divide"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call(np.ones((1, 2, 4, 8), "f"))


def test_a_sparse_table_of_an_empty_batch():
    pages, lengths = sparse_table(np.ones((0, 1, 3), int), np.ones(0, int), np.ones((0, 4), int))
    assert (pages.shape, lengths.shape) == ((0, 1, 24), (0, 1))


def test_more_visible_blocks_than_there_are_means_all():
    assert select_blocks(jnp.array([[3.0, 2, 1]]), 1, visible=4).tolist() == [[2]]
