"""What rounding does to operands and to their product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import map_blocks
from mxfp._dot.ragged import quantized_ragged_dot
from mxfp._numerics.formats import element_of
from mxfp._numerics.qtensor import QTensor, blocks_of, multipliers, unpacked
from mxfp._ops.sharding.meshes import on_any_mesh
from mxfp.backends import folding
from mxfp.backends.problem import CONTRACT_LAST

# A float32 scale is a rounded quotient, so it can miss its block's largest value by this much.
_SLACK = 1 + 2.0**-20


class Losses(NamedTuple):
    """Shares of all the values in both operands."""

    underflow: jax.Array
    saturated: jax.Array


@jax.jit
def exact_product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """[B, M, K] x [B, N, K], in float32 or wider. With `sizes`, groups of M meet rhs's matrices."""
    dtype = jnp.float64 if jnp.float64 in (lhs.dtype, rhs.dtype) else jnp.float32
    if sizes is not None:
        return quantized_ragged_dot(lhs[0].astype(dtype), rhs.mT.astype(dtype), sizes, None)[None]
    return lax.dot_general(lhs.astype(dtype), rhs.astype(dtype), CONTRACT_LAST, "highest")


def _median(ratios: jax.Array, is_counted: jax.Array) -> jax.Array:
    ranked = jnp.sort(jnp.where(is_counted, ratios, 0), axis=None, descending=True)
    return ranked[is_counted.sum() // 2]


def _relative(error: jax.Array, exact: jax.Array) -> jax.Array:
    """The ratio of norms over all values, or in the median row if that is larger.

    One token can have nearly all of a product's energy, and would hide the others' errors.
    """

    def ratio(axis: int | None) -> jax.Array:
        largest = jnp.abs(exact).max(axis, keepdims=True)  # This keeps the squares within range.
        unit = jnp.maximum(largest, jnp.finfo(exact.dtype).tiny)
        noise, signal = (jnp.sqrt(jnp.square(x / unit).sum(axis)) for x in (error, exact))
        return jnp.where(noise == 0, 0, noise / signal)

    return jnp.maximum(ratio(None), _median(ratio(-1), (exact != 0).any(-1)))


@jax.jit
def is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x.astype(jnp.float32)).all()


@jax.jit
@on_any_mesh
def product_errors(actual: jax.Array, exact: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The SQNR in dB, and the largest absolute error. A result that overflowed has -inf and inf."""
    error = actual.reshape(exact.shape).astype(exact.dtype) - exact
    error = jnp.where(jnp.isfinite(error), error, jnp.inf)
    return -20 * jnp.log10(_relative(error, exact)), jnp.abs(error).max()


def _values(x: jax.Array | QTensor, fold: bool = False) -> jax.Array:
    if not isinstance(x, QTensor):
        return x.astype(jnp.float32)
    if not (fold and folding.can_fold(x.format)):
        return x.dequantize(jnp.float32)
    # On a GPU, XLA drops a cast to fp8 that is widened again, and with it the rounding.
    folded = lax.optimization_barrier(folding.fold(unpacked(x)))
    return folding.block_scaled(folded).dequantize(jnp.float32)


def is_saturated(x: jax.Array, rounded: jax.Array | QTensor) -> jax.Array:
    if not isinstance(rounded, QTensor):
        return jnp.isinf(rounded)
    element = element_of(rounded.format)

    def is_outside(x: jax.Array, scale: jax.Array) -> jax.Array:
        # With a scale of zero, the whole block is flushed instead.
        return (scale > 0) & ((x > element.max * scale) | (x < element.min * scale))

    return map_blocks(is_outside, x, blocks_of(rounded), multipliers(rounded) * _SLACK)


@jax.jit(static_argnames="fold")
@on_any_mesh
def operand_losses(
    floats: tuple[jax.Array, ...], rounded: tuple[jax.Array | QTensor, ...], *, fold: bool
) -> Losses:
    """How many of the [B, rows, K] `floats` became zero, and how many were clipped."""
    pairs = [(x.astype(jnp.float32), q) for x, q in zip(floats, rounded, strict=True)]
    flushed = [(x != 0) & (_values(q, fold) == 0) for x, q in pairs]
    clipped = [is_saturated(x, q) for x, q in pairs]
    total = float(sum(x.size for x in floats))
    return Losses(
        *(
            (a.sum(dtype=jnp.float32) + b.sum(dtype=jnp.float32)) / total
            for a, b in (flushed, clipped)
        )
    )


@jax.jit
@on_any_mesh
def _folds_exactly(q: QTensor) -> jax.Array:
    return folding.folds_exactly(unpacked(q))


def fold_error(lhs: jax.Array | QTensor, rhs: jax.Array | QTensor, sizes: Any) -> float:
    """How far folding moves the product of rounded operands, relative to that product."""
    folded = (x for x in (lhs, rhs) if isinstance(x, QTensor) and folding.can_fold(x.format))
    # With 4 bits it seldom moves at all, and measuring that takes three products.
    return 0.0 if all(map(_folds_exactly, folded)) else float(_moved_by_folding(lhs, rhs, sizes))


@jax.jit
@on_any_mesh
def _moved_by_folding(lhs: jax.Array | QTensor, rhs: jax.Array | QTensor, sizes: Any) -> jax.Array:
    (a, b), (folded_a, folded_b) = ((_values(lhs, f), _values(rhs, f)) for f in (False, True))
    # Subtracting the two products instead would leave mostly their rounding.
    moved = exact_product(folded_a - a, folded_b, sizes) + exact_product(a, folded_b - b, sizes)
    return _relative(moved, exact_product(a, b, sizes))
