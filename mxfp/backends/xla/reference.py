"""The meaning of the dot: dequantize, multiply, and sum in float32.

With 16-bit operands on an accelerator, it takes no float32 GEMM. Decoded values whose scales cannot
stay outside the GEMM, as those of blocks across the contraction cannot, are rounded to bf16.
float16 values that meet bf16 ones are the exact sum of two bf16 terms, and take two GEMMs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mxfp._arrays import nominal
from mxfp._numerics import noise, rounding
from mxfp._numerics.encoding import encode
from mxfp._numerics.formats import Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor, multipliers, packed
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method, in_xla
from mxfp.backends.problem import CONTRACT_LAST, Backend, Encoding, GemmProblem, Operand
from mxfp.backends.xla import looping, matvec

_RAGGED_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
_RAGGED_CONTRACTION = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def exact_dtype(format: Format) -> np.dtype:
    """The narrowest float that holds every value of `format`."""
    return np.dtype(jnp.bfloat16 if format.scale == "e8m0" else jnp.float32)


def _factors(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two exact factors of each scale, both near its square root."""
    exponent = ((rounding.magnitude_bits(scales) >> 23) + 127) >> 1
    return rounding.power_of_two(exponent), scales * rounding.power_of_two(254 - exponent)


def apply_row_scales(product: jax.Array, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Scales a float32 [B, M, N] `product` by [B, M, 1] and [B, N, 1] scales."""
    # The two scales' product can underflow, and one scale alone can overflow the sum. So each is
    # applied in two steps. The select keeps XLA from multiplying the steps together again.
    first, second = (a * b.mT for a, b in zip(_factors(lhs), _factors(rhs), strict=True))
    return jnp.where(product == 0, product, product * first) * second


def sum_dtype(problem: GemmProblem, target: Target) -> np.dtype:
    """That of a product which is yet to be scaled.

    cuBLAS sums in float32 either way, and bf16 moves half the bytes. Rounding it twice is nothing
    beside quantizing both operands.
    """
    is_narrow = problem.narrow and problem.out_dtype == jnp.bfloat16 and len(problem.formats) == 2
    return np.dtype(jnp.bfloat16 if is_narrow and target.is_gpu else jnp.float32)


def fuses_best(problem: GemmProblem) -> str | None:
    """Why this is the fastest back end on an H100, if it is: others need more launches."""
    m, weight = problem.sizes[1], problem.rhs.data
    if nominal(m) > 1 or not isinstance(weight, QTensor):
        return None
    # XLA decodes fp4 slowly, and float tokens spare the kernel a quantizing pass.
    favours_kernel = element_of(weight.format).bits == 4 and not problem.lhs.format
    is_small = weight.size <= (2**21 if favours_kernel else 2**22)
    # Llama's k and v have this size. XLA fuses the two, and then writes out their float32 terms.
    is_small &= bool(problem.lhs.format) or weight.size < 2**22
    return "XLA fuses one token's dot with decoding a small weight" if is_small else None


def _split_row_scale(q: QTensor) -> tuple[QTensor, jax.Array]:
    """Takes out the float32 scale that is constant along K. What is left fits in bf16."""
    if q.tensor_scale is not None:
        return dataclasses.replace(q, tensor_scale=None), q.tensor_scale
    return dataclasses.replace(q, scales=jnp.ones_like(q.scales)), multipliers(q)


def _rounds_to_bf16(problem: GemmProblem, target: Target) -> bool:
    return problem.narrow and target.platform != "cpu"


def _dequantized(q: QTensor, transposed: bool, dtype: DTypeLike) -> jax.Array:
    """In memory order. A transpose next to the dot costs nothing, and any other takes a pass."""
    return q.mT.dequantize(dtype).mT if transposed else q.dequantize(dtype)


def _decoded(operand: Operand, rounds: bool) -> jax.Array:
    if operand.format is None:
        return jnp.asarray(operand.data)
    dtype = jnp.bfloat16 if rounds else exact_dtype(operand.format)
    return _dequantized(operand.quantized(), operand.transposed, dtype)


def widen(operand: Operand, target: Target, rounds: bool) -> tuple[jax.Array, jax.Array | None]:
    """The operand's values, in bf16 where that is exact and faster, and a row scale if any."""
    format = operand.format
    if format and target.platform == "cpu":
        return operand.quantized().dequantize(jnp.float32), None
    if not format or format.scale == "e8m0" or (format.scale == "f32" and block_length(format)):
        return _decoded(operand, rounds), None
    q, row_scale = _split_row_scale(operand.quantized())
    return _dequantized(q, operand.transposed, jnp.bfloat16), row_scale


def _bf16_terms(x: jax.Array) -> list[jax.Array]:
    terms = rounding.split_into_bf16(x, 2) if x.dtype == jnp.float16 else [x]
    return [term.astype(jnp.bfloat16) for term in terms]


def _product(
    dot: Callable[..., jax.Array],
    operands: Sequence[jax.Array],
    out_dtype: DTypeLike,
    target: Target,
    rounds: bool,
) -> jax.Array:
    """`dot` in one dtype, with float32 sums. Unlike in TF32, each product of values is exact."""
    (lhs, rhs), precision = operands, lax.Precision.DEFAULT
    if lhs.dtype == rhs.dtype and lhs.dtype.itemsize == 2 and target.platform != "cpu":
        pairs = [(lhs, rhs)]
    elif rounds:
        pairs = list(itertools.product(_bf16_terms(lhs), _bf16_terms(rhs)))
    else:
        pairs = [(lhs.astype(jnp.float32), rhs.astype(jnp.float32))]
        precision = lax.Precision.HIGHEST
    if len(pairs) == 1 and out_dtype == pairs[0][0].dtype:
        # This sums in float32 too, and spares a pass that would only round the result.
        return dot(*pairs[0], precision=precision)
    first, *rest = (
        dot(*xs, precision=precision, preferred_element_type=jnp.float32) for xs in pairs
    )
    return sum(rest, first).astype(out_dtype)


def _run_groups(problem: GemmProblem, target: Target) -> jax.Array:
    rounds, groups = _rounds_to_bf16(problem, target), problem.groups
    lhs, rhs = (_decoded(x, rounds) for x in (problem.lhs, problem.rhs))
    assert groups is not None
    if groups.contracted:  # Empty tiles hold zeros, so they can join the group before them.
        tiles, _, _, length = problem.sizes
        sizes = jnp.diff(groups.first_tiles(length), append=jnp.int32(tiles)) * length
        lhs, rhs, numbers = *(lax.collapse(x.mT, 0, 2) for x in (lhs, rhs)), _RAGGED_CONTRACTION
    else:
        lhs, rhs, numbers, sizes = lhs[0], rhs.mT, _RAGGED_ROWS, jnp.diff(groups.edges)
    dot = functools.partial(
        lax.ragged_dot_general, group_sizes=sizes, ragged_dot_dimension_numbers=numbers
    )
    product = _product(dot, (lhs, rhs), jnp.float32, target, rounds)
    product = product if groups.contracted else groups.masked(product, 0)[None]
    return product.astype(problem.out_dtype)


def run(problem: GemmProblem, target: Target) -> jax.Array:
    rounds = _rounds_to_bf16(problem, target)
    (lhs, lhs_scale), (rhs, rhs_scale) = (
        widen(x, target, rounds) for x in (problem.lhs, problem.rhs)
    )
    dot = functools.partial(lax.dot_general, dimension_numbers=CONTRACT_LAST)
    if lhs_scale is None and rhs_scale is None:
        return _product(dot, (lhs, rhs), problem.out_dtype, target, rounds)
    dtype = sum_dtype(problem, target)
    product = _product(dot, (lhs, rhs), dtype, target, rounds).astype(jnp.float32)
    if lhs_scale is not None and rhs_scale is not None:
        product = apply_row_scales(product, lhs_scale, rhs_scale)
    elif lhs_scale is not None:
        product *= lhs_scale
    elif rhs_scale is not None:
        product *= rhs_scale.mT
    return product.astype(problem.out_dtype)


def _method(problem: GemmProblem, target: Target) -> Method:
    if looping.why_no_loop(problem, target):
        return Method("dequantize, then one ragged_dot", _run_groups)
    dense = Method("dequantize, then one dot_general", run)
    dense = matvec.METHOD if matvec.suits(problem, target) else dense
    return looping.over_tiles(dense) if problem.groups else dense


BACKEND = Backend("reference", _method, takes_any_block=lambda *_: True)


def encode_packed(problem: Encoding, target: Target | None = None) -> QTensor:
    x, axis = problem.x, problem.axis
    draws = None if problem.seed is None else noise.uniform(problem.seed, x.shape, axis)
    return packed(encode(x, problem.quantizer, axis, draws, problem.shared_over))


ENCODER = in_xla("reference", "plain XLA", encode_packed)
