"""The pool of pages. `test_suite` attends over it on every back end."""

import functools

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


def packed(q, starts, lengths=LENGTHS):
    return paged_attention(q, create(), TABLE, lengths, query_starts=starts)


@pytest.mark.parametrize("call", [(KVPages.write, X, X, SLOTS), (KVPages.copy, SLOTS, SLOTS + 64)])
def test_writing_and_copying_are_in_place(call):
    pages, change = KVPages.create(4096, 16, 2, 64), jax.jit(call[0], donate_argnums=0)
    memory = change.lower(pages, *call[1:]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pages.nbytes / 10 < memory.alias_size_in_bytes


def test_traced_slots_that_are_out_of_range_are_skipped():
    pages = create().write(*[mxfp.quantize(X, "fp8")] * 2, SLOTS)
    after = jax.jit(KVPages.write)(pages, X[:4], X[:4], jnp.array([-1, -16, 64, 2**31 - 1]))
    jax.tree.map(assert_array_equal, after, pages)


@pytest.mark.parametrize("format", ["nvfp4", None])
def test_pages_are_all_read_before_any_is_copied_onto(format):
    before = create(format).write(X, -X, SLOTS)
    copy = jax.jit(KVPages.copy)
    after = copy(before, jnp.array([3, 1, -1, 4, 3]), jnp.array([1, 3, 0, 2, 2**28]))
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        assert_array_equal(new, np.reshape(old, (2, 4, -1))[:, [0, 3, 2, 1]].reshape(old.shape))


@pytest.mark.parametrize(("format", "in_keys"), [("fp8", False), ("nvfp4", True), (None, False)])
def test_saved_pages_load_with_the_same_bits(format, in_keys, tmp_path):
    pages = create(format, value_dim=32, values_in_keys=in_keys)
    pages = pages.write(X, None if in_keys else X[..., 32:], SLOTS)
    mxfp.save(path := tmp_path / "pages.safetensors", {"layer": [pages]})
    jax.tree.map(
        functools.partial(assert_array_equal, strict=True), mxfp.load(path)["layer"][0], pages
    )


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
@pytest.mark.parametrize("rows", ["even", "sparse", "packed"])
def test_pages_sharded_over_heads(kind, rows):
    mesh = jax.make_mesh((2,), ("n",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        heads = jax.NamedSharding(mesh, jax.P(None, None, "n"))
        pages = create(sharding=heads).write(X, -X, SLOTS ^ 16).copy([2, 0], [3, 1])
        q, table = jax.device_put(Q, heads), (TABLE, LENGTHS)
        if rows == "sparse":
            table = sparse_table(np.tile([0, 1], (1, 2, 2, 1)), LENGTHS, TABLE, block_size=16)
        if rows == "packed":
            options = {"query_starts": np.array([0, 2]), "center": 0 * q[:, :1], "softcap": 1e4}
            out = jax.jit(paged_attention, static_argnames="softcap")(
                q[0], pages, *table, **options
            )[None]
        else:
            out = jax.jit(paged_attention)(q, pages, *table)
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
        (lambda: create().copy([0, 1], [2, 2]), "targets has 2 more than once"),
        (lambda: create().copy([4], [0]), r"sources\[0\] is 4"),
        (lambda: create().copy([0], [1, 2]), "targets has shape"),
        (lambda: create(value_dim=65, values_in_keys=True), "Store the values apart"),
        (lambda: create(values_in_keys=True).write(X, X, SLOTS), "Pass None for v"),
        (lambda: packed(Q, [0, 2]), "end to end"),
        (lambda: packed(Q[0], [0, 3]), r"query_starts\[1\] is 3, but must be from 0 to 2"),
        (lambda: packed(Q[0], [0]), "at least one row"),
        (lambda: packed(Q[0], [2, 1]), "must not decrease"),
        (lambda: packed(Q[0], [0, 1, 2]), "there are 2 sequences"),
        (lambda: packed(Q[0], [0, 2], [1]), "Row 0 has 2 queries"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
