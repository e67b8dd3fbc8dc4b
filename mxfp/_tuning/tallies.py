"""Counts what rounding does to a tensor, in a form that can be merged over shards and steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mxfp._compare.losses import is_saturated
from mxfp._dot.axes import Axes
from mxfp._numerics import noise, rounding
from mxfp._numerics.encoding import encode, sortable_bits
from mxfp._numerics.formats import Quantizer
from mxfp._ops.sharding.meshes import on_any_mesh

_TINY = 2.0**-126


class Statistics(NamedTuple):
    """What rounding does to one tensor. Each is a scalar, or for a stack, has an entry per layer.

    Attributes:
      amax: the largest magnitude, before rounding.
      underflow: the share of the values that were not zero, and are rounded to zero.
      saturated: the share of the values that are clipped.
      sqnr_db: the ratio of signal to rounding error. It is infinite if there is no error.
    """

    amax: jax.Array
    underflow: jax.Array
    saturated: jax.Array
    sqnr_db: jax.Array


class Tally(NamedTuple):
    """`signal` and `error` are sums of squares in units of `amax`, which keeps them in range."""

    amax: jax.Array
    values: jax.Array
    flushed: jax.Array
    clipped: jax.Array
    signal: jax.Array
    error: jax.Array


def _tally(x: jax.Array, axes: Axes, quantizer: Quantizer | None) -> jax.Array:
    x = axes.flatten(x).astype(jnp.float32)
    amax = rounding.from_magnitude_bits(sortable_bits(x).max(initial=0), x.dtype)
    rounded, clipped = x, jnp.zeros((), bool)
    if quantizer and x.size:
        is_noisy = quantizer.stochastic
        draws = noise.uniform(noise.derive_seed(None, x), x.shape, -1) if is_noisy else None
        q = encode(x, quantizer, -1, draws)
        rounded, clipped = q.dequantize(), is_saturated(x, q)
    counts = (mask.sum(dtype=jnp.float32) for mask in ((x != 0) & (rounded == 0), clipped))
    squares = (jnp.square(y / jnp.maximum(amax, _TINY)).sum() for y in (x, rounded - x))
    return jnp.stack([amax, jnp.float32(x.size), *counts, *squares])


@jax.jit(static_argnums=(1, 2))
def tally(x: jax.Array, axes: Axes, quantizer: Quantizer | None) -> jax.Array:
    """The fields of a `Tally`, for `x` as a GEMM with these axes rounds it."""
    return on_any_mesh(_tally)(x, axes=axes, quantizer=quantizer)


@jax.jit(static_argnums=2)
def merge(tallies: jax.Array, groups: jax.Array, count: int) -> Statistics:
    """The statistics of `count` groups of [n, 6] tallies. A group with no values has NaNs."""
    parts = Tally(*tallies.T)
    bits = jax.ops.segment_max(rounding.magnitude_bits(parts.amax), groups, count)
    amax = rounding.from_magnitude_bits(jnp.maximum(bits, 0), parts.amax.dtype)
    weights = jnp.square(parts.amax / jnp.maximum(amax, _TINY)[groups])
    values, flushed, clipped, signal, error = (
        jax.ops.segment_sum(part, groups, count)
        for part in (*parts[1:4], parts.signal * weights, parts.error * weights)
    )
    sqnr_db = jnp.where(error == 0, jnp.inf, 10 * jnp.log10(signal / error))
    figures = amax, flushed / values, clipped / values, sqnr_db
    return Statistics(*(jnp.where(values > 0, figure, jnp.nan) for figure in figures))
