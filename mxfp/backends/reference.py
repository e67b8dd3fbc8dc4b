"""The meaning of the dot: dequantize, multiply, and sum in float32."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._numerics.formats import block_length, element_of
from mxfp._numerics.qtensor import QTensor, multipliers
from mxfp._routing.devices import Target
from mxfp._routing.protocol import Backend, Method
from mxfp.backends.problem import CONTRACT_LAST, Operand, Problem


def apply_row_scales(product: jax.Array, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Scales a float32 [B, M, N] `product` by [B, M, 1] and [B, N, 1] scales."""
    # Scales sit about 2^8 below the values that they serve. Lifted to that size, their
    # product underflows only where the result does.
    lift = 2.0**8
    return (product * lift**-2) * ((lhs * lift) * (rhs * lift).mT)


def fuses_best(problem: Problem) -> str | None:
    """Why this is the fastest route on an H100, if it is: others need more launches."""
    m, weight = problem.sizes[1], problem.rhs.data
    if m > 1 or not isinstance(weight, QTensor):
        return None
    # XLA decodes fp4 slowly, and float tokens spare the kernel a quantizing pass.
    favours_kernel = element_of(weight.format).bits == 4 and not problem.lhs.format
    is_small = weight.size <= (2**21 if favours_kernel else 2**22)
    return "XLA fuses one token's dot with decoding a small weight" if is_small else None


def _split_row_scale(q: QTensor) -> tuple[QTensor, jax.Array]:
    """Takes out the float32 scale that is constant along K. What is left fits in bf16."""
    if q.tensor_scale is not None:
        return dataclasses.replace(q, tensor_scale=None), q.tensor_scale
    return dataclasses.replace(q, scales=jnp.ones_like(q.scales)), multipliers(q)


def _widen(operand: Operand, target: Target) -> tuple[jax.Array, jax.Array | None]:
    """The operand's values, in bf16 where that is exact and faster, and a row scale if any."""
    format = operand.format
    if format is None:
        assert not isinstance(operand.data, QTensor)
        return operand.data, None
    q = operand.quantized()
    if target.platform == "cpu" or (format.scale == "f32" and block_length(format)):
        return q.dequantize(jnp.float32), None
    if format.scale == "e8m0":
        return q.dequantize(jnp.bfloat16), None
    q, row_scale = _split_row_scale(q)
    return q.dequantize(jnp.bfloat16), row_scale


def run(problem: Problem, target: Target) -> jax.Array:
    (lhs, lhs_scale), (rhs, rhs_scale) = _widen(problem.lhs, target), _widen(problem.rhs, target)
    # Products of 16-bit floats are exact in float32; wider ones must not be rounded to TF32.
    narrow = lhs.dtype == rhs.dtype and lhs.dtype.itemsize == 2 and target.platform != "cpu"
    if not narrow:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    precision = lax.Precision.DEFAULT if narrow else lax.Precision.HIGHEST
    if narrow and lhs_scale is None and rhs_scale is None and problem.out_dtype == lhs.dtype:
        # This sums in float32 too, and spares a pass that would only round the result.
        return lax.dot_general(lhs, rhs, CONTRACT_LAST, precision)
    product = lax.dot_general(lhs, rhs, CONTRACT_LAST, precision, jnp.float32)
    if lhs_scale is not None and rhs_scale is not None:
        product = apply_row_scales(product, lhs_scale, rhs_scale)
    elif lhs_scale is not None:
        product *= lhs_scale
    elif rhs_scale is not None:
        product *= rhs_scale.mT
    return product.astype(problem.out_dtype)


BACKEND = Backend(
    name="reference",
    declines=lambda problem, target: None,
    run=run,
    describe=lambda problem, target: Method("dequantize, then one dot_general"),
)
