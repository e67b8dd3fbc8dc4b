"""The pool of pages. `test_suite` attends over it on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import KVPages, explain, paged_attention, sparse_table
from tests.support import attention_oracle as oracle
from tests.support import hardware

X = np.random.default_rng(0).normal(size=(20, 2, 64)).astype(np.float32)
Q, TABLE, LENGTHS = X[None, -2:], np.array([[3, 1]]), np.array([20])
SLOTS = np.r_[48:64, 16:20]


def create(format="fp8", **options):
    return KVPages.create(4, 16, 2, 64, format, jnp.float32, **options)


def test_writing_is_in_place():
    pages = KVPages.create(4096, 16, 2, 64)
    write = jax.jit(KVPages.write, donate_argnums=0)
    memory = write.lower(pages, X, X, SLOTS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pages.nbytes / 10 < memory.alias_size_in_bytes


def test_traced_slots_that_are_out_of_range_are_skipped():
    pages = create().write(*[mxfp.quantize(X, "fp8")] * 2, SLOTS)
    after = jax.jit(KVPages.write)(pages, X[:4], X[:4], jnp.array([-1, -16, 64, 2**31 - 1]))
    jax.tree.map(assert_array_equal, after, pages)


@jax.enable_x64()
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_traced_64_bit_slots_and_pages_do_not_wrap_into_range(dtype):
    pages, beyond = create().write(X, X, SLOTS), lambda x: (x + 2**32).astype(dtype)
    jax.tree.map(assert_array_equal, jax.jit(KVPages.write)(pages, -X, -X, beyond(SLOTS)), pages)
    assert np.isnan(jax.jit(paged_attention)(Q, pages, beyond(TABLE), LENGTHS)).all()


@jax.default_matmul_precision("highest")
def test_gradients_sum_over_the_sequences_that_share_a_page():
    def attend(k, v):
        pages = create(None).write(k, v, SLOTS)
        return paged_attention(Q.repeat(2, 0), pages, TABLE.repeat(2, 0), LENGTHS.repeat(2))

    once = oracle.attention(Q, X[None], -X[None], None, Q, offsets=18, is_causal=True)[1:3]
    assert_allclose(jax.vjp(attend, X, -X)[1](Q.repeat(2, 0)), 2 * np.vstack(once), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_pages_sharded_over_heads(kind, is_sparse):
    mesh = jax.make_mesh((2,), ("n",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        heads = jax.NamedSharding(mesh, jax.P(None, None, "n"))
        pages, table = create(sharding=heads).write(X, -X, SLOTS), (TABLE, LENGTHS)
        if is_sparse:
            table = sparse_table(np.tile([0, 1], (1, 2, 2, 1)), LENGTHS, TABLE, block_size=16)
        out = jax.jit(paged_attention)(jax.device_put(Q, heads), pages, *table)
    assert pages.stored_keys.values.addressable_shards[0].data.shape[1] == 1
    expected = oracle.attention(
        Q, X[None], -X[None], "fp8", offsets=18, is_causal=True, center=False
    )
    oracle.assert_rows_close(out, expected, 1e-4)


@hardware.needs_kernels
def test_hopper_is_explained_and_lowered():
    pages = jax.eval_shape(create)
    assert "split-key" in explain(Q, pages, TABLE, LENGTHS, device=hardware.H100).method

    def attend(pages):
        return paged_attention(Q, pages, TABLE, LENGTHS, device=hardware.H100)

    assert "mxfp_decode" in hardware.lowered(attend, "cuda", pages)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: KVPages.create(0, 16, 1, 8), "count=0"),
        (lambda: KVPages.create(2**27, 16, 1, 8), "several pools"),
        (lambda: create(sharding=jax.P("pages")), "splits the tokens"),
        (
            lambda: create().write(X[:1], X[:1], [64]),
            r"slots\[0\] is 64, but must be from -1 to 63",
        ),
        (lambda: create().write(X[:2], X[:2], [5, 5]), "5 more than once"),
        (lambda: create().write(X, X, [0]), "Flatten the batch"),
        (lambda: paged_attention(Q, create(), [[3, 4]], [20]), r"page_table\[0, 1\] is 4"),
        (lambda: paged_attention(Q, create(), TABLE, [33]), r"lengths\[0\] is 33"),
        (lambda: paged_attention(Q, create(), TABLE[0], LENGTHS), "page_table has shape"),
        (lambda: paged_attention(Q, create(), [[[0], [0]]], [[1, 1]], window=4), "sparse table"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
