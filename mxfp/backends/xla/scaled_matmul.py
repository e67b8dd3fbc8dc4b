"""`jax.nn.scaled_matmul`, which Blackwell runs on its block-scaled tensor cores.

XLA reorders each operand's scales for cuDNN in a launch of its own. Writing that order would not
spare it, since XLA does not cancel the two transposes. The call has no argument for NVFP4's tensor
scales, so those take more launches.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._arrays import ceil_div, crop, pad_to_multiple, prevent_constant_folding
from mxfp._mosaic import lazy
from mxfp._mosaic.indices import declines_count
from mxfp._numerics.formats import E5M2, FORMATS, Quantizer, element_of, is_mx_float
from mxfp._numerics.qtensor import QTensor, widened
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp._pytrees import has_symbolic_sizes
from mxfp.backends.problem import Backend, GemmProblem, Operand, OperandLayout, declines_floats
from mxfp.backends.xla.reference import apply_row_scales, sum_dtype

_MXFP4, _NVFP4 = FORMATS["mxfp4"], FORMATS["nvfp4"]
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
    if problem.narrow and not (_is_fused(problem, target) or _gives_bf16(problem, target)):
        return f"on {target.kind} it expands to a float32 dot"
    return None


def _gives_bf16(problem: GemmProblem, target: Target) -> bool:
    """An unfused call dequantizes to its result's type, and float16 cannot hold MX scales."""
    if problem.out_dtype != jnp.bfloat16 or (problem.groups and problem.groups.contracted):
        return False
    may_round_twice = target.block_scales and sum_dtype(problem, target) == jnp.bfloat16
    return may_round_twice or _NVFP4 not in problem.formats  # Its tensor scales apply afterwards.


def _is_fused(problem: GemmProblem, target: Target) -> bool:
    """cuBLASLt has no product of e5m2 by e5m2."""
    return target.block_scales and any(element_of(f).carrier != E5M2 for f in problem.formats)


def _is_four_bits(problem: GemmProblem, target: Target) -> bool:
    """Whether the call takes e2m1 elements. Others that are narrower than a byte become e4m3."""
    takes_mxfp4 = _compat.FUSES_MXFP4 and target.block_scales
    return set(problem.formats) in ({_NVFP4}, {_MXFP4} if takes_mxfp4 else {})


def method(problem: GemmProblem, target: Target) -> Method:
    packed = _is_four_bits(problem, target)
    run = functools.partial(_run, is_four_bits=packed)
    if not _is_fused(problem, target):
        return Method("jax.nn.scaled_matmul, which XLA expands to dequantize and a wide dot", run)
    has_kernels = target.runs_kernels and not _compat.why_no_kernels()
    if not has_kernels or problem.groups or has_symbolic_sizes(problem) or _is_too_large(problem):
        return Method("jax.nn.scaled_matmul", run, gain="arithmetic")
    description = "our quantizing kernels, then jax.nn.scaled_matmul"
    return Method(description, run, prepared=True, gain="arithmetic", packed=packed)


def _is_too_large(problem: GemmProblem) -> bool:
    """For the indices of the quantizing kernels."""
    batch, m, n, k = problem.sizes
    return bool(declines_count(max(k, batch * max(m, n) * ceil_div(k, 16)), "blocks"))


def _arguments(operand: Operand, target: Target, is_four_bits: bool) -> tuple[Any, ...]:
    """Elements and scales, in the types, and on a GPU the sizes, that the fused kernel takes."""
    q = operand.data
    if not (is_four_bits and isinstance(q, QTensor) and q.values.dtype == jnp.uint8):
        q = operand.quantized()
    assert isinstance(q.format.block, int)
    rows, blocks = (_ROW_MULTIPLE, _BLOCK_MULTIPLE) if target.is_gpu else (1, 1)
    is_packed = q.values.dtype == jnp.uint8
    values = q.values if is_packed else widened(q).values
    values = pad_to_multiple(values, {1: rows, 2: blocks * q.format.block // (1 + is_packed)})
    if is_packed:
        values = prevent_constant_folding(values).view(jnp.float4_e2m1fn)
    scales = pad_to_multiple(q.scales, {1: rows, 2: blocks})
    return values.astype(jnp.float4_e2m1fn) if is_four_bits else values, scales, q.tensor_scale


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


def _run(problem: GemmProblem, target: Target, is_four_bits: bool) -> jax.Array:
    operands = (_arguments(x, target, is_four_bits) for x in (problem.lhs, problem.rhs))
    values, scales, tensor_scales = zip(*operands, strict=True)
    dtype = jnp.bfloat16 if _gives_bf16(problem, target) else jnp.float32
    multiply = functools.partial(jax.nn.scaled_matmul, preferred_element_type=dtype)
    product = _batching_every_operand(multiply)(*values, *scales)
    product = _compat.vary_like(crop(product, problem.sizes[:3]), values[0])
    if tensor_scales[0] is not None:
        product = apply_row_scales(product.astype(jnp.float32), *tensor_scales)
    return product.astype(problem.out_dtype)


def _layout(widens: bool) -> OperandLayout:
    quantize = lazy("mxfp.backends.quantize.passes", "quantize_for_scaled_matmul")

    def fuses(quantizer: Quantizer) -> bool:
        return quantizer.scales_by_largest and not quantizer.stochastic

    prepare = functools.partial(quantize, widens=widens)
    return OperandLayout(prepare, fuses=fuses, widens=widens, is_optional=True)


# JAX's own rule for splitting it is wrong when a shard's edge falls inside a block.
BACKEND = Backend(
    "scaled_matmul",
    method,
    declines,
    slower,
    opaque=True,
    layout=_layout(widens=True),
    packed_layout=_layout(widens=False),
    takes_any_block=lambda problem, target: not target.is_gpu,
)
