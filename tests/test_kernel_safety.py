"""Every kernel on a Hopper: the same bits each time, and cases to run under compute-sanitizer."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

import mxfp
from mxfp import attention
from mxfp.backends.weight_only.support import WeightTiling
from tests.support import hardware

pytestmark = [hardware.needs_kernels, hardware.needs_hopper]

REPEATS = int(os.environ.get("MXFP_TEST_REPEATS", 200))  # Fewer suit the sanitizer.
SIZES = {"tiny": (1, 3, 5), "unaligned": (131, 259, 333), "full": (2049, 4100, 2881)}  # M, N, K


def random(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape, jnp.bfloat16)


def training(recipe, m, n, k):
    dot = functools.partial(mxfp.quantized_dot, recipe=recipe, backend="hopper")
    return (
        jax.value_and_grad(lambda x, w: (dot(x, w) ** 2).sum(), (0, 1)),
        random(m, k),
        random(k, n),
    )


def kept_blocks(m, n, k):
    def uneven(x):
        draws = jax.random.uniform(jax.random.key(0), x.shape)
        return jnp.where(draws < 2e-4, x * 1e6, x)

    step, *operands = training("mxfp8", m, n, k)
    return step, *map(uneven, operands)


def quantizing(format, m, n, k):
    def both_ways(x):
        return [mxfp.quantize(x, format, axis, backend="hopper") for axis in (0, 1)]

    return both_ways, random(n, k)


def stored(recipe, format, m, n, k, backend="hopper"):
    def both_ways(x, w, turned):
        dot = functools.partial(mxfp.quantized_dot, recipe=recipe, backend=backend)
        return dot(x, w), dot(x, turned, (((1,), (1,)), ((), ())))

    w = mxfp.quantize(random(k, n), format, 0, backend="reference")
    return both_ways, random(m, k), w, w.T


def wide_tiles(format, m, n, k):
    """The weight-only tiles that only a large weight is given."""

    def every_way(x, w):
        return [
            hardware.weight_only("hopper", transposed, WeightTiling(t, 256, 1, quarters))(
                x, w, x.dtype
            )
            for t in (8, 16)
            for transposed, quarters in ((True, False), (False, True), (False, False))
        ]

    return every_way, random(m, k), mxfp.quantize(random(n, k), format, backend="reference")


def ragged(recipe, format, m, n, k, backend="hopper"):
    """Traced sizes that are negative or too large must stay within the arrays."""

    def step(x, w, sizes):
        dot = functools.partial(mxfp.quantized_ragged_dot, recipe=recipe, backend=backend)
        if format:
            return dot(x, w, sizes)
        return jax.value_and_grad(lambda x, w: (dot(x, w, sizes) ** 2).sum(), (0, 1))(x, w)

    w = random(5, k, n)
    w = mxfp.quantize(w, format, 1, backend="reference") if format else w
    return step, random(m, k), w, jnp.array([m // 3, -7, 0, 2**31 - 1, 5])


def packed_on_ampere(is_ragged, format, *sizes):
    return (ragged if is_ragged else stored)(None, format, *sizes, backend="ampere")


def experts(m, n, k):
    """Ids that are out of range must stay within the arrays."""
    ids = jnp.array([0, -7, 2, 2**31 - 1, 2, 3, -(2**31)])[jnp.arange(2 * m).reshape(m, 2) % 7]

    def total(arrays):
        return (mxfp.quantized_moe(arrays[0], ids, *arrays[1:], backend="hopper") ** 2).sum()

    arrays = random(m, k), random(m, 2), *[random(3, k, n) / 64] * 2, random(3, n, k) / 64
    return jax.value_and_grad(total), arrays


def flash(dim, mask, m, n, k):
    options = {
        "causal": {},
        "lengths": {"key_value_seq_lengths": jnp.array([n, n // 2]), "sinks": jnp.ones(8)},
        "window": {"local_window_size": (300, 0), "softcap": 5},
        "segments": {"segment_ids": tuple(jnp.arange(2 * t).reshape(2, t) // 99 for t in (m, n))},
    }[mask]
    attend = functools.partial(attention.dot_product_attention, is_causal=True, backend="hopper")

    def step(*operands):
        out, pull_back = jax.vjp(functools.partial(attend, **options), *operands)
        return out, pull_back(out)

    return step, random(2, m, 8, dim), random(2, n, 2, dim), -random(2, n, 2, dim)


def decode(format, m, n, k):
    def dense_and_sparse(q, cache, index_q, index):
        cache = cache.append(q[:, :, :2], q[:, :, 2:4])
        scores = attention.block_scores(index_q, index, cache.lengths, backend="hopper")
        visible = (cache.lengths[:, None, None] + 127) // 128
        ids = attention.select_blocks(scores, 3, visible, backend="hopper")
        attend = functools.partial(attention.cached_attention, q, cache, backend="hopper")
        return attend(), attend(blocks=ids), scores, ids

    keys = random(3, 5 * n, 2, 128)
    cache = attention.KVCache.create(3, 5 * n, 2, 128, format)
    cache = cache.append(keys, -keys, jnp.array([5 * n - 1, 0, n]))
    return dense_and_sparse, random(3, 1, 8, 128), cache, random(3, 1, 2, 128), keys[:, :, 0]


def latent(format, m, n, k):
    tokens = random(3, 5 * n, 1, 576)
    cache = attention.KVCache.create(3, 5 * n, 1, 576, format, value_dim=512, values_in_keys=True)
    attend = functools.partial(attention.cached_attention, query_format=None, backend="hopper")
    return attend, random(3, 1, 24, 576), cache.append(tokens, None, jnp.array([5 * n, 0, n]))


def paged(format, m, n, k):
    """Traced pages and lengths that are out of range must stay within the pool."""
    keys, entries = random(n, 2, 128), n // 16 + 1
    pages = attention.KVPages.create(entries, 16, 2, 128, format).write(keys, -keys, jnp.arange(n))
    table = jnp.arange(entries)[None, ::-1] * jnp.array([[1], [2**20], [-1], [1]])
    attend = functools.partial(attention.paged_attention, backend="hopper")
    return attend, random(4, 1, 8, 128), pages, table, jnp.array([n, n, n, 2**31 - 1])


def packed(format, m, n, k):
    """So must traced starts. The first row is for the flash kernel, and the third is decoded."""
    attend, _, pages, table, lengths = paged(format, m, n, k)
    starts = jnp.array([0, min(n, 200), 250, 251, 2**31 - 1])

    def together(*arrays):
        return attend(*arrays[:-1], query_starts=arrays[-1])

    return together, random(300, 8, 128), pages, table.at[2].set(table[0]), lengths, starts


CASES = [
    *((training, recipe) for recipe in ("mxfp8", "fp8", "fp8_block", "mxfp4", "int8")),
    (kept_blocks,),
    *((quantizing, format) for format in ("mxfp6", "nvfp4", "fp8_block2d")),
    *((stored, None, format) for format in ("mxfp4", "nvfp4", "mxfp8", "fp8")),
    *((wide_tiles, format) for format in ("nvfp4", "mxfp8")),
    *((packed_on_ampere, *case) for case in ((False, "int4"), (False, "mxfp6"), (True, "mxfp4"))),
    (stored, "mxfp8", "mxfp4"),
    (stored, "fp8", "fp8"),
    (ragged, "mxfp8", "mxfp4"),
    *((ragged, *case) for case in (("mxfp8", None), (None, "mxfp4"), (None, "fp8_block2d"))),
    (experts,),
    (flash, 128, "causal"),
    (flash, 64, "lengths"),
    (flash, 256, "window"),
    (flash, 96, "segments"),
    *((decode, format) for format in ("fp8", "nvfp4", None)),
    (latent, "fp8"),
    (paged, "fp8"),
    (packed, "fp8"),
]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("case", CASES, ids=lambda c: "-".join([c[0].__name__, *map(str, c[1:])]))
def test_the_same_bits_every_time(case, size):
    fn, *arguments = case[0](*case[1:], *SIZES[size])

    @jax.jit
    def bits(*arguments):
        return [leaf.ravel().view(jnp.uint8) for leaf in jax.tree.leaves(fn(*arguments))]

    first = bits(*arguments)
    is_same = jax.jit(lambda a, b: jnp.stack(list(map(jnp.array_equal, a, b))).all())
    verdicts = [is_same(first, bits(*arguments)) for _ in range(REPEATS)]
    assert all(verdicts)
