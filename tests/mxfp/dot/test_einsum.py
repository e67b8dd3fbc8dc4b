import jax.numpy as jnp
import numpy as np
import pytest

import mxfp
from tests.support import oracle


@pytest.mark.parametrize(
    ("subscripts", "lhs_shape", "rhs_shape"),
    [
        ("btd,dnh->btnh", (2, 3, 8), (8, 4, 5)),
        ("bthd,bshd->bhts", (2, 3, 4, 8), (2, 5, 4, 8)),
        ("kj, ij", (3, 8), (4, 8)),
        ("...k,...kn->n...", (2, 1, 8), (3, 8, 4)),
        ("ijx,jky->ki", (3, 8, 2), (8, 4, 5)),
        ("iij,jk->ik", (3, 3, 8), (8, 4)),
        ("ij,jk->ik", (3, 1), (8, 4)),
        (",i->i", (), (4,)),
    ],
)
def test_subscripts_mean_what_they_do_in_numpy(subscripts, lhs_shape, rhs_shape, rng):
    x, w = (rng.integers(-1, 2, shape).astype(np.float32) for shape in (lhs_shape, rhs_shape))
    product = mxfp.quantized_einsum(subscripts, x, w, backend="reference")
    np.testing.assert_array_equal(product, np.einsum(subscripts, x, w), strict=True)


def test_it_quantizes_along_the_contraction(rng):
    x, w = rng.normal(size=(5, 2, 32)), rng.normal(size=(2, 32, 3, 2))
    q = mxfp.quantize(w, "mxfp4", axis=1)
    product = mxfp.quantized_einsum("tnh,nhdy->td", x, q, backend="reference")
    lhs, rhs = oracle.fake_quantize(x.reshape(5, 64), "mxfp8"), oracle.fake_quantize(w, "mxfp4", 1)
    oracle.assert_product(product, lhs, rhs.reshape(64, 3, 2).sum(-1))


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,jk,kl->il", "two operands, not 3"),
        ("ijk,jk->i", "'ijk' does not fit an operand with 2 axes"),
        ("ij,jk->iz", "each label of the result"),
        ("i1,1k->ik", "only letters"),
        ("ij,kj->ik", "size 8 in lhs .* but 2 in rhs"),
    ],
)
def test_bad_subscripts(subscripts, message):
    with pytest.raises(ValueError, match=message):
        mxfp.quantized_einsum(subscripts, jnp.ones((4, 8)), jnp.ones((8, 2)))


@pytest.mark.parametrize("subscripts", ["ij,k->k", "k,ij->k"])
def test_a_sum_may_pass_the_range_of_float16(subscripts):
    big, small = jnp.full((64, 64), 64, jnp.float16), jnp.full(3, 2**-10, jnp.float16)
    operands = (big, small) if subscripts[0] == "i" else (small, big)
    for dtype in (jnp.float32, None):
        product = mxfp.quantized_einsum(subscripts, *operands, preferred_element_type=dtype)
        np.testing.assert_array_equal(product, np.full(3, 256, dtype or np.float16), strict=True)


@pytest.mark.parametrize("subscripts", ["BTNH,NHD->BTD", "BTHK,HKD->BTD"])
def test_blocks_follow_the_weight_whatever_the_letters(subscripts, rng):
    def layer(w, x):
        return jnp.einsum(subscripts, x, w)

    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 5, 4, 32), (4, 32, 8)))
    lhs = oracle.fake_quantize(x.reshape(5, 128), "mxfp4")
    rhs = oracle.fake_quantize(w.reshape(128, 8), "mxfp4", 0)
    packed = mxfp.quantize_params(layer, w, x)
    assert 8 * packed.nbytes / packed.size == 4.25
    for weight in (w, packed):
        oracle.assert_product(mxfp.quantize_fn(layer, "mxfp4")(weight, x)[0], lhs, rhs)
