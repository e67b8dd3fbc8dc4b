"""`jax.nn.scaled_matmul`, which Blackwell runs on its block-scaled tensor cores."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._arrays import crop, pad_to_multiple
from mxfp._numerics import packing
from mxfp._numerics.formats import E5M2, E8M0, FORMATS, element_of, is_mx_float
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.backends.problem import Backend, GemmProblem, declines_floats
from mxfp.backends.xla.reference import apply_row_scales

_NVFP4 = FORMATS["nvfp4"]
# cuDNN reads scales in tiles of 128 rows by 4 blocks.
_ROW_MULTIPLE, _BLOCK_MULTIPLE = 128, 4


def declines(problem: GemmProblem, target: Target) -> str | None:
    if reason := declines_floats(problem):
        return reason
    lhs, rhs = problem.formats
    if not (is_mx_float(lhs) and is_mx_float(rhs)) and not lhs == rhs == _NVFP4:
        return f"it takes two MX float operands or two nvfp4 ones, not {lhs} and {rhs}"
    if not target.is_gpu and not _compat.HAS_PORTABLE_SCALED_MATMUL:
        return f"before jax 0.11 it runs only on GPUs, and this is jax {jax.__version__}"
    return None


def slower(problem: GemmProblem, target: Target) -> str | None:
    if not target.is_gpu:
        return f"on {target.kind} it expands to dequantize and a wide dot"
    if target.sm == 90:
        return "on sm90 it expands to dequantize and a wide dot, slower than any other back end"
    if problem.narrow and not (_is_fused(problem, target) or _gives_bf16(problem)):
        return f"on {target.kind} it expands to a float32 dot"
    return None


def _gives_bf16(problem: GemmProblem) -> bool:
    """An unfused call dequantizes to its result's type, and float16 cannot hold MX scales."""
    is_final = not (_NVFP4 in problem.formats or (problem.groups and problem.groups.contracted))
    return is_final and problem.out_dtype == jnp.bfloat16


def _is_fused(problem: GemmProblem, target: Target) -> bool:
    """cuBLASLt has no product of e5m2 by e5m2."""
    return target.block_scales and any(element_of(f).carrier != E5M2 for f in problem.formats)


def method(problem: GemmProblem, target: Target) -> Method:
    if _is_fused(problem, target):
        return Method("jax.nn.scaled_matmul", run, gain="arithmetic")
    return Method("jax.nn.scaled_matmul, which XLA expands to dequantize and a wide dot", run)


def _arguments(q: QTensor, target: Target) -> tuple[jax.Array, jax.Array]:
    """Elements and scales, in the types, and on a GPU the sizes, that the fused kernel takes."""
    element = element_of(q.format)
    assert isinstance(q.format.block, int)
    rows, blocks = (_ROW_MULTIPLE, _BLOCK_MULTIPLE) if target.is_gpu else (1, 1)
    values = pad_to_multiple(q.values, {1: rows, 2: blocks * q.format.block})
    scales = pad_to_multiple(q.scales, {1: rows, 2: blocks})
    if not element.is_fp8:
        dtype = element.carrier if scales.dtype == E8M0 else jnp.float4_e2m1fn
        values = packing.from_carrier(values, element).astype(dtype)
    return values, scales


def _batching_every_operand(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Maps `fn` by growing its batch axis. JAX's own rule needs all operands mapped alike."""
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def rule(size: int, is_mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        stacked = (
            x if m else lax.broadcast(x, [size]) for x, m in zip(operands, is_mapped, strict=True)
        )
        merged: Any = wrapped(*(lax.collapse(x, 0, 2) for x in stacked))
        return merged.reshape(size, -1, *merged.shape[1:]), True

    return wrapped


def run(problem: GemmProblem, target: Target) -> jax.Array:
    lhs, rhs = problem.lhs.quantized(), problem.rhs.quantized()
    (lhs_values, lhs_scales), (rhs_values, rhs_scales) = (_arguments(q, target) for q in (lhs, rhs))
    dtype = jnp.bfloat16 if _gives_bf16(problem) else jnp.float32
    multiply = functools.partial(jax.nn.scaled_matmul, preferred_element_type=dtype)
    product = _batching_every_operand(multiply)(lhs_values, rhs_values, lhs_scales, rhs_scales)
    product = _compat.vary_like(crop(product, problem.sizes[:3]), lhs)
    if lhs.tensor_scale is not None and rhs.tensor_scale is not None:
        product = apply_row_scales(product, lhs.tensor_scale, rhs.tensor_scale)
    return product.astype(problem.out_dtype)


# JAX's own rule for splitting it is wrong when a shard's edge falls inside a block.
BACKEND = Backend(
    "scaled_matmul",
    method,
    declines,
    slower,
    opaque=True,
    takes_any_block=lambda problem, target: not target.is_gpu,
)
