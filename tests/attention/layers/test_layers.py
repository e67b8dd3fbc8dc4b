import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import mxfp
from mxfp.attention import GroupedQueryAttention, LatentAttention, PagedBatch, attention_fn
from mxfp.rope import Dynamic, LongRope, Rope
from tests.support import attention_oracle as oracle
from tests.support.oracle import f64
from tests.support.rope_oracle import rotate

X = np.random.default_rng(0).normal(size=(2, 6, 64)).astype(np.float32)
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}


@pytest.fixture(autouse=True)
def settings():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield  # Flax's layers broadcast their gains.


def grouped(**options):
    return GroupedQueryAttention(4, 64, 128, num_kv_heads=2, rngs=nnx.Rngs(0), **options)


def latent(**options):
    return LatentAttention(2, 64, **LATENT | options, rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: grouped(rope=Rope(32), window=3, use_sinks=True, normalize_qk="rms", recipe="fp8"),
        lambda: latent(recipe=None),
    ],
    ids=["grouped", "latent"],
)
def test_decoding_equals_the_whole_forward_pass(make):
    layer, decode = (
        make(),
        nnx.jit(lambda layer, x, lengths: layer(x, lengths=lengths, decode=True)),
    )
    whole, lengths = nnx.jit(lambda layer: layer(X))(layer), np.array([3, 2])
    layer.init_cache(X.shape)
    assert_allclose(decode(layer, X[:, :3], lengths)[:, :2], whole[:, :2], atol=1e-4)
    for step in range(3):
        tokens = np.s_[np.arange(2), lengths + step, None]
        assert_allclose(decode(layer, X[tokens], None), whole[tokens], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: grouped(rope=Rope(32), recipe=None, softcap=9, hadamard=True),
        lambda: grouped(rope=Rope(32), recipe=None, window=2, use_sinks=True),
        lambda: latent(recipe=None),
    ],
    ids=["grouped", "window", "latent"],
)
def test_decoding_from_pages_equals_the_whole_forward_pass(make):
    layer, call = make(), nnx.jit(lambda layer, x, *rows: layer(x, paged=PagedBatch(*rows)))
    whole, table = nnx.jit(lambda layer: layer(X))(layer), np.array([[5, 0, 3], [1, 4, 2]])
    layer.init_pages(8, page_size=2)
    for old, new in ((0, 0), (3, 0)), ((3, 0), (5, 1)), ((5, 1), (5, 5)):
        tokens = np.nonzero([[a <= i < b for i in range(6)] for a, b in zip(old, new, strict=True)])
        x = np.pad(X[tokens], [(0, 5 - len(tokens[0])), (0, 0)], constant_values=np.nan)
        out = call(layer, x[None], table, np.array(new), np.cumsum([0, *np.subtract(new, old)]))
        assert_allclose(out[0, : len(tokens[0])], whole[tokens], atol=1e-4)
    layer.copy_pages([5, 3], [6, 7])
    layer.copy_pages([1, 2], [5, 3])  # The first row's old pages are used again.
    table[0] = 6, 0, 7
    table[:, 0] = -1 if getattr(layer, "window", None) else table[:, 0]
    assert_allclose(call(layer, X[:, 5:], table, np.array([6, 6])), whole[:, 5:], atol=1e-4)


@pytest.mark.slow
def test_a_layer_refuses_a_step_that_its_pages_cannot_take():
    layer, batch = grouped(rope=Rope(32, scaling=Dynamic(4, 8))), PagedBatch([[0], [1]], [6, 6])
    with pytest.raises(ValueError, match="Call init_pages"):
        layer(X, paged=batch)
    layer.init_pages(2)
    for options, words in [
        ({"decode": True}, "pass paged="),
        ({"paged": batch, "lengths": [1, 1]}, "Omit lengths"),
        ({"paged": batch._replace(query_starts=[0, 6, 12])}, r"an input of \[1, tokens"),
        ({"paged": batch}, "changes its frequencies within the 16 tokens"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer(X, **options)


@pytest.mark.slow
def test_a_windowed_layer_keeps_a_ring_and_takes_a_prompt_of_any_length(rng):
    layer = grouped(rope=Rope(32), window=20, recipe=None, format="mxfp4", query_format=None)
    x, call = rng.normal(size=(1, 460, 64)).astype(np.float32), nnx.jit(type(layer).__call__)
    whole, layer = call(layer, x), nnx.view(layer, decode=True)
    layer.init_cache((1, 10**6, 64))
    assert layer.cache.get_value().capacity == 128
    parts = [call(layer, part) for part in np.split(x, [200, 400, 430], axis=1)]
    assert_allclose(np.hstack(parts), whole, atol=1e-4)


@pytest.mark.parametrize("query_format", [None, "mxfp8"])
def test_query_format(query_format):
    layer = grouped(recipe=None, format="mxfp4", query_format=query_format)
    q, k, v = (project(X) for project in (layer.query, layer.key, layer.value))
    q = oracle.rounded(q, query_format)
    k, v = (oracle.rounded(x, "mxfp4") for x in (oracle.less_first(k), v))
    expected = layer.out(oracle.attention(q, k, v, None, is_causal=True).astype(np.float32))
    assert_allclose(layer(X), expected, atol=1e-4)


SWITCHING = [Dynamic(4, 8), LongRope([1] * 16, [9] * 16, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("scaling", SWITCHING)
def test_a_row_is_rotated_for_its_own_length(scaling, rng):
    layer = grouped(rope=Rope(32, scaling=scaling), recipe=None, format=None)
    x, lengths = rng.normal(size=(2, 16, 64)).astype(np.float32), np.array([4, 9])
    for row, (out, length) in enumerate(zip(layer(x, lengths=lengths), lengths, strict=True)):
        assert_allclose(out[:length], layer(x[row, None, :length])[0], atol=1e-5)


@pytest.mark.slow
def test_multimodal_positions_decode_as_they_run_forward(rng):
    rope = Rope(32, scaling=Dynamic(4, 16), mrope_section=(2, 7, 7))
    layer, positions = (
        grouped(rope=rope, recipe=None, format=None),
        rng.integers(16, size=(3, 2, 6)),
    )
    expected = layer(X, positions=positions, lengths=np.array([6, 6]))
    layer.init_cache(X.shape, X.dtype)
    steps = [layer(X[:, t], positions=positions[..., t], decode=True) for t in np.s_[:4, 4:]]
    assert_allclose(np.concatenate(steps, axis=1), expected, atol=1e-5)
    assert np.abs(layer(X, positions=positions[0]) - expected).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("scaling", SWITCHING)
def test_decoding_across_a_change_of_frequencies_needs_a_fixed_length(scaling, rng):
    rope, x = Rope(32, scaling=scaling), rng.normal(size=(1, 12, 64)).astype(np.float32)
    layer = grouped(rope=rope, recipe=None, format=None, decode=True)
    with pytest.warns(UserWarning, match="Fix its length"):
        layer.init_cache(x.shape)
    assert_allclose(layer(x[:, :6]), layer(x[:, :6], decode=False), atol=1e-5)
    with pytest.raises(ValueError, match="Fix its length"):
        layer(x[:, 6:])
    assert np.isnan(nnx.jit(type(layer).__call__)(layer, x[:, 6:])).all()
    layer.rope = dataclasses.replace(rope, length=12)
    layer.init_cache(x.shape)
    assert_allclose(
        np.hstack([layer(x[:, :6]), layer(x[:, 6:])]), layer(x, decode=False), atol=1e-5
    )


def test_padding_sets_no_scale_of_a_projection():
    layer, padded = grouped(recipe="nvfp4"), X.copy()
    padded[1, 3:] *= 30
    call = nnx.jit(lambda layer, x: layer(x, lengths=np.array([6, 3])))
    np.testing.assert_array_equal(call(layer, padded), call(layer, X))


def test_it_takes_the_parameters_of_flaxs_layer():
    plain = nnx.MultiHeadAttention(4, 64, 128, num_kv_heads=2, normalize_qk=True, rngs=nnx.Rngs(1))
    layer = grouped(recipe=None, format=None, normalize_qk=True)
    nnx.update(layer, nnx.state(plain, nnx.Param))
    assert_allclose(layer(X), plain(X, decode=False, is_causal=True), atol=1e-5)
    rows = mxfp.report(mxfp.quantize_model(layer), X).rows
    assert [row.path for row in rows] == [
        f"{name}/kernel" for name in ("query", "key", "value", "out")
    ]


def test_latent_attention_follows_deepseeks_formulas():
    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def project(x, linear):
        return np.tensordot(x, f64(linear.kernel[...]), 1)

    layer = latent(recipe=None, format=None)
    turn = functools.partial(
        rotate, positions=np.arange(6), frequencies=layer.rope.frequencies, layout="interleaved"
    )
    q, down = project(norm(project(X, layer.query_down)), layer.query), project(X, layer.kv_down)
    up, shared = project(norm(down[..., :48]), layer.kv_up), turn(down[:, :, None, 48:])
    q = np.concatenate([q[..., :8], turn(q[..., 8:])], -1)
    k = np.concatenate([up[..., :8], shared.repeat(2, 2)], -1)
    out = oracle.attention(
        q, k, up[..., 8:], is_causal=True, scale=(1 + 0.1 * np.log(40)) ** 2 / 24**0.5
    )
    assert_allclose(layer(X), np.tensordot(out, f64(layer.out.kernel[...]), 2), atol=1e-5)


SERVED = {
    "wrapped": lambda layer: mxfp.quantize_model(layer, "mxfp4"),
    "named": lambda layer: mxfp.quantize_model(layer, {"kv_up/kernel": "fp8", ".*": "mxfp4"}),
    "packed": lambda layer: mxfp.quantize_model(mxfp.quantize_params(layer, X), "mxfp4"),
    "by recipe": lambda layer: mxfp.quantize_params(layer, X, format=mxfp.RECIPES["mxfp4"]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("serve", SERVED.values(), ids=SERVED)
def test_a_quantized_latent_layer_decodes_as_its_forward_pass(serve):
    layer = serve(latent(recipe=None, format="mxfp4", v_head_dim=32))
    call = nnx.jit(lambda layer, x, decode: layer(x, decode=decode), static_argnums=2)
    whole = call(layer, X, False)
    layer.init_cache(X.shape)
    assert_allclose(np.hstack([call(layer, x, True) for x in np.split(X, 2, 1)]), whole, atol=1e-4)


def test_no_recipe_rounds_the_matmuls_that_decoding_reorders():
    layer = mxfp.quantize_model(latent(), "mxfp4")
    nested = mxfp.quantize_fn(lambda _, x: layer(x), "fp8")
    layer.init_cache(X.shape)
    for report in (
        mxfp.report(layer, X),
        mxfp.report(layer, X, decode=True),
        mxfp.report(nested, {}, X),
    ):
        plain = {(row.path, "decoding" in row.note) for row in report.rows if not row.recipe}
        assert plain == {("kv_up/kernel", True)}


@pytest.mark.slow
def test_every_parameter_of_latent_attention_gets_a_gradient():
    gradients = nnx.jit(nnx.grad(lambda layer: jnp.square(layer(X)).sum()))(latent(recipe=None))
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(gradients))


def test_attention_fn_drops_into_flax():
    fn, mask = functools.partial(attention_fn, format=None), linen.make_causal_mask(X[None, ..., 0])
    x = X[None]  # Flax allows several batch axes.
    plain, ours = (
        nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0), **options)
        for options in ({}, {"attention_fn": fn})
    )
    assert_allclose(ours(x, mask=mask), plain(x, mask=mask), atol=1e-5)
    expected, variables = linen.MultiHeadAttention(2).init_with_output(
        jax.random.key(0), x, mask=mask
    )
    actual = linen.MultiHeadAttention(2, attention_fn=fn).apply(variables, x, mask=mask)
    assert_allclose(actual, expected, atol=1e-5)
    dropping = linen.MultiHeadAttention(2, attention_fn=fn, dropout_rate=0.1, deterministic=False)
    with pytest.raises(ValueError, match=r"dropout_rate=0\.1"):
        dropping.apply(variables, x, rngs={"dropout": jax.random.key(0)})


def test_attention_fn_decodes_with_a_window():
    fn = functools.partial(attention_fn, format=None, local_window_size=(2, 0))
    ours = nnx.MultiHeadAttention(2, 64, attention_fn=fn, rngs=nnx.Rngs(0))
    plain, band = nnx.MultiHeadAttention(2, 64, rngs=nnx.Rngs(0)), np.tri(6) - np.tri(6, k=-3)
    ours.init_cache(X.shape)
    steps = [ours(X[:, t, None], decode=True) for t in range(6)]
    assert_allclose(np.hstack(steps), plain(X, mask=band[None, None], decode=False), atol=1e-5)


def test_attention_fn_takes_an_empty_batch():
    x = jnp.ones((0, 5, 2, 8))
    assert attention_fn(x, x, x, mask=jnp.ones((0, 1, 5, 5))).shape == x.shape


def test_bad_input():
    with pytest.raises(ValueError, match="init_cache"):
        nnx.view(grouped(), decode=True)(X)
    with pytest.raises(ValueError, match="num_kv_heads=3"):
        GroupedQueryAttention(4, 64, num_kv_heads=3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="qk_rope_head_dim=16"):
        latent(rope=Rope(8))
