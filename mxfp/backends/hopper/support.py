"""What the kernels can take. This imports no Mosaic, so it works on any jax."""

import jax
import jax.numpy as jnp

from mxfp import _compat
from mxfp._devices import Target
from mxfp._formats import Format, Quantizer, block_length, element_of, is_mx_float
from mxfp._qtensor import QTensor
from mxfp.backends.hopper.tiling import STEP
from mxfp.backends.protocol import Problem, declines_floats


def declines_target(target: Target) -> str | None:
    if target.sm != 90:
        return f"it needs an sm90 GPU such as an H100, not {target.kind}"
    if not _compat.HAS_KERNELS:
        return f"its kernels need jax 0.11, and this is jax {jax.__version__}"
    return None


def declines_format(format: Format) -> str | None:
    """Why no pass reads or writes `format` as it is stored."""
    is_scaled_fp8 = element_of(format).is_fp8 and format.scale == "f32"
    if format.block in (16, 32, 64, 128) or (
        is_scaled_fp8 and format.block in ("row", "tensor", (128, 128))
    ):
        return None
    return f"it has no pass for {format}"


def declines_quantize(x: jax.Array, quantizer: Quantizer, axis: int) -> str | None:
    if quantizer.stochastic:
        return "it rounds stochastically only within a dot"
    if x.size == 0:
        return "the array is empty"
    if isinstance(quantizer.format.block, tuple) and axis < -2:
        return "square blocks must span the last two axes"
    return declines_format(quantizer.format)


def declines_operand(format: Format, highest: bool) -> str | None:
    """Why the GEMM cannot take an operand in `format`."""
    if is_mx_float(format):
        return f"it folds {format} scales, which precision='highest' forbids" if highest else None
    if not element_of(format).is_fp8 or format.scale != "f32":
        return f"{format} does not fold into fp8"
    if (block_length(format) or STEP) % STEP:
        return f"it applies scales every {STEP} values, more rarely than {format} needs"
    return None


def stored_side(problem: Problem) -> int | None:
    """For a weight-only problem, which operand is the weight."""
    is_stored = [isinstance(operand.data, QTensor) for operand in (problem.lhs, problem.rhs)]
    return is_stored.index(True) if any(is_stored) and len(problem.formats) == 1 else None


def _declines_weight_only(problem: Problem, side: int) -> str | None:
    (format,), (batch, m, n, _) = problem.formats, problem.sizes
    dtype = (problem.lhs if side else problem.rhs).data.dtype
    if format.name not in ("mxfp4", "nvfp4", "mxfp8", "fp8"):
        return f"its weight-only kernel decodes mxfp4, nvfp4, mxfp8 and fp8, not {format}"
    if dtype != jnp.bfloat16:
        return f"its weight-only kernel takes bfloat16 activations, not {dtype}"
    if batch > 1 or (m + 128) * (n + 256) >= 2**29:
        return "its weight-only kernel takes one matrix, and a result of under 2^29 values"
    return None


def declines(problem: Problem, target: Target) -> str | None:
    if (side := stored_side(problem)) is not None:
        return declines_target(target) or _declines_weight_only(problem, side)
    reasons = (declines_operand(format, problem.highest) for format in problem.formats)
    return declines_target(target) or declines_floats(problem) or next(filter(None, reasons), None)
