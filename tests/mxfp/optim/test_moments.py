import jax
import jax.numpy as jnp
import numpy as np

from mxfp._numerics.noise import random_bits
from mxfp.optim._moments import pack, unpack

UNIT = np.float32(0.5)


def test_every_code_survives_a_round_trip():
    codes = jnp.arange(2**16, dtype=jnp.uint16)
    noise = jnp.full(codes.shape, 0x80008000, jnp.uint32)
    np.testing.assert_array_equal(pack(*unpack(codes, UNIT), UNIT, noise), codes)


@jax.jit
def rounded(mu, root):
    """Each pair, rounded many times along a new first axis."""
    noise = random_bits(jnp.uint32(1), (4096, len(mu)))
    return unpack(pack(mu[None], root[None], UNIT, noise), UNIT)


def test_rounding_is_close_and_unbiased_at_any_size(rng):
    root = np.exp2(rng.uniform(-44, 19.8, 256)).astype(np.float32)
    ratio = rng.uniform(-1, 1, 256).astype(np.float32)
    new_mu, new_root = rounded(ratio * root, root)
    for error, largest in (
        (new_mu / root[None] - ratio[None], 0.08),
        (new_root / root[None] - 1, 0.125),
    ):
        assert np.abs(error).max() < largest
        assert np.abs(error.mean(0)).max() < 0.004


def test_values_out_of_range_saturate():
    mu, root = rounded(jnp.array([0.0, -1e30, 1.0]), jnp.array([0.0, np.inf, 1e-20]))
    assert (root == np.float32([[2.0**-44, 1.875 * 2**19, 2.0**-44]])).all()
    assert np.allclose(mu / root, np.float32([[0, -31.5, 31.5]]), 1e-6, 0)  # A GPU's division.
