"""Attention by cuDNN's 16-bit kernels, on NVIDIA GPUs from sm80.

Plain operands go to the forward kernel untouched. With lengths, cuDNN multiplies the padding by
zero, which keeps a NaN, and leaves the padding of its results unwritten, so both are cleared here.
"""

import math

import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention.backends.cudnn_gradients import gives_bias_gradient, gradients
from mxfp.attention.backends.cudnn_inputs import (
    dense_shape,
    is_causal,
    is_dense,
    make_inputs,
    only,
    tokens_of,
)
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Backend,
    Solution,
)

_BF16, _F16, _F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
_MAX_GRID = 65535
_MAX_GROWTH = 2**30  # Bytes that expanding a bias or a mask may add.


def _dtypes(problem: AttentionProblem) -> set[np.dtype]:
    return {_BF16 if tokens.format else tokens.dtype for tokens in tokens_of(problem)}


def _declines_options(problem: AttentionProblem) -> str | None:
    visibility = problem.visibility
    is_stored = problem.k.head_major or visibility.pages or visibility.newest is not None
    if is_stored or problem.v is None:
        return "it does not read caches or pages"
    if problem.softcap or visibility.blocks is not None:
        return f"it does not take {'a softcap' if problem.softcap else 'blocks'}"
    if problem.sinks is not None and problem.bias is not None:
        return "it takes sinks or a bias, but not both"
    if not problem.scale > 0:
        return f"it needs a positive scale, not {problem.scale}"
    if is_dense(problem):
        return None
    if visibility.segments is not None:
        return "it takes segment_ids only beside a dense bias or mask"
    if not is_causal(problem) and (visibility.left, visibility.right) != (None, None):
        return "it takes a window that is not causal only beside a dense bias or mask"
    return None


def _declines_operands(problem: AttentionProblem, target: Target) -> str | None:
    if _dtypes(problem) not in ({_BF16}, {_F16}):
        kinds = ", ".join(tokens.kind for tokens in tokens_of(problem))
        return f"q, k and v must each be bfloat16 or quantized, or all be float16, not {kinds}"
    lengths, dims = (problem.q.length, problem.key_count), (problem.q.dim, problem.value_dim)
    widest = 256 if target.sm == 90 else 128
    is_latent = target.sm == 90 and dims == (192, 128)
    if not is_latent and (dims[0] != dims[1] or dims[0] % 8 or dims[0] > widest):
        return (
            f"it needs keys and values of one width, a multiple of 8 up to {widest}, or on sm90 of "
            f"192 and 128, not {dims[0]} and {dims[1]}"
        )
    if 1 in lengths:
        return "it needs more than one query and more than one key"
    if max(problem.batch, problem.q.heads) > _MAX_GRID:
        return f"it takes at most {_MAX_GRID} rows, and as many heads"
    return _declines_dense(problem) if is_dense(problem) else None


def _declines_dense(problem: AttentionProblem) -> str | None:
    shape = dense_shape(problem)
    if shape[2] % 2 or shape[3] % 2:
        return f"with a bias or a mask it needs even lengths, not {shape[2]} and {shape[3]}"
    given = max(x.size for x in (problem.bias, problem.visibility.mask) if x is not None)
    if (growth := 2 * (math.prod(shape) - given)) > _MAX_GROWTH:
        return f"expanding the bias or mask to {shape} would add {growth / 2**30:.1f} GiB"
    return None


def declines(problem: AttentionProblem, target: Target) -> str | None:
    """Why cuDNN cannot take `problem`, or None."""
    if target.platform != "cuda" or (target.sm or 0) < 80:
        return "it needs an NVIDIA GPU that is known to be sm80 or later"
    reason = _declines_options(problem)
    return reason or _declines_operands(problem, target)


def _run(problem: AttentionProblem, target: Target) -> Solution:
    """With a bias, the log-sum-exp is that of the shifted logits. Only `gradients` reads it."""
    inputs = make_inputs(problem)
    out, lse = _compat.cudnn_attention(inputs.operands, **inputs.options)
    if problem.shifts is not None:
        lse += problem.shifts
    if inputs.sees is not None:
        lse = jnp.where(inputs.sees, lse, -jnp.inf)
    if problem.sinks is not None:
        of_keys, lse = lse, jnp.logaddexp(lse, problem.sinks[None, :, None])
        out = out.astype(_F32) * jnp.exp(of_keys - lse).mT[..., None]
    return Solution(only(inputs.sees, out).astype(problem.out_dtype), lse)


def _method(problem: AttentionProblem, target: Target) -> Method:
    description = f"cuDNN's {_dtypes(problem).pop()} kernels"
    if any(tokens.format for tokens in tokens_of(problem)):
        description = f"dequantize, then {description}"
    if is_dense(problem):
        description += f", with a dense bias of {dense_shape(problem)}"
    if problem.bias is not None:
        is_fast = gives_bias_gradient(problem, target)
        source = "a second backward pass" if is_fast else "tiled, which is slow"
        description += f"; the bias's gradient, if it is used, comes from {source}"
    return Method(description, _run)


BACKEND = Backend(
    name="cudnn",
    method=_method,
    declines=declines,
    slower=lambda problem, _: problem.declines_bf16(),
    opaque=True,
    symbolic=False,
    exports=False,
    gradients=gradients,
)
