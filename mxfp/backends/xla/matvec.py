"""A few tokens times a stored weight on a CPU, decoding the weight as it is multiplied.

Dequantizing first would write and read four bytes for each value. XLA vectorizes elementwise loops
but not a reduction that decodes, so the sum over each short run of K is written out term by term.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import nominal, repeat_to
from mxfp._numerics import layout, packing
from mxfp._numerics.formats import block_length, element_of
from mxfp._numerics.qtensor import QTensor, scale_factors, scaled, unpacked
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.backends.problem import GemmProblem

_RUN = 8  # Bytes, or 6-bit values. A longer run reads more rows at once than a cache has ways.
_MOST_TOKENS = 4  # Each token decodes the weight again.
_FEWEST_VALUES = 2**16


def suits(problem: GemmProblem, target: Target) -> bool:
    weight, (_, m, n, k) = problem.rhs, problem.sizes
    return (
        target.platform == "cpu"
        and problem.lhs.format is None
        and weight.format is not None
        and isinstance(weight.data, QTensor)
        and nominal(m) <= _MOST_TOKENS
        and nominal(n * k) >= _FEWEST_VALUES
        and math.gcd(k, block_length(weight.format) or k) % _RUN == 0
    )


@jax.jit
def _times_token(q: QTensor, x: jax.Array) -> jax.Array:
    """[B, N] from `x` [B, K], and `q` [B, N, K] or [B, K, N] as it lies in memory."""
    element, axis, (batch, k) = element_of(q.format), q.axis + q.ndim, x.shape
    block = block_length(q.format) or k
    run = math.gcd(_RUN * (8 // element.bits), k, block)  # A shard may cut blocks.
    q = unpacked(q) if run % element.group else q
    codes = lax.bitcast_convert_type(q.values, jnp.uint8)
    codes = codes.reshape(*codes.shape[:axis], k // run, -1, *codes.shape[axis + 1 :])
    per_block = q.zero_points, scale_factors(layout.with_row_scales(q))
    zeros, factors = jax.tree.map(lambda y: repeat_to(y, block // run, axis, k // run), per_block)
    x = jnp.expand_dims(x.reshape(batch, k // run, run).transpose(2, 0, 1), 4 - axis)
    if axis == 2:  # The loop runs along K, so it must find these laid out that way.
        zeros, factors, x = lax.optimization_barrier((zeros, factors, x))
    elements = packing.decode_runs(codes, axis + 1, element, is_packed=q.values.dtype == np.uint8)
    terms = [
        scaled(e, element, zeros, factors, np.dtype(np.float32)) * x[i]
        for i, e in enumerate(elements)
    ]
    # XLA would fuse a plain sum with the terms, and then not vectorize them.
    ones, numbers = jnp.ones((batch, k // run), jnp.float32), (((1,), (axis,)), ((0,), (0,)))
    return lax.dot_general(ones, sum(terms[1:], terms[0]), numbers, lax.Precision.HIGHEST)


def _run(problem: GemmProblem, target: Target) -> jax.Array:
    q, x = problem.rhs.data, jnp.asarray(problem.lhs.data, jnp.float32)
    assert isinstance(q, QTensor)
    q = q.mT if problem.rhs.transposed else q
    # Tied to the token, the weight is not decoded ahead of this loop, or of a caller's.
    product = lax.map(lambda x: _times_token(*lax.optimization_barrier((q, x))), x.swapaxes(0, 1))
    return product.swapaxes(0, 1).astype(problem.out_dtype)


METHOD = Method("decode the weight while multiplying it by each token", _run)
