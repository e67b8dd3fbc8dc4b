"""What the kernels can take. This imports no Mosaic, so it works on any jax."""

import jax
import jax.numpy as jnp

from mxfp import _compat
from mxfp._devices import Target
from mxfp._formats import Format, Quantizer, block_length, element_of, is_mx_float
from mxfp._qtensor import QTensor
from mxfp.backends.hopper.tiling import STEP
from mxfp.backends.protocol import Operand, Problem, declines_floats

_LARGE_WEIGHT = 2**22  # Values.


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


def _declines_weight_only(problem: Problem, weight: Operand) -> str | None:
    batch, m, n, _ = problem.sizes
    if str(weight.format) not in ("mxfp4", "nvfp4", "mxfp8", "fp8"):
        return f"its weight-only kernel decodes mxfp4, nvfp4, mxfp8 and fp8, not {weight.format}"
    if batch > 1 or (m + 128) * (n + 256) >= 2**29:
        return "its weight-only kernel takes one matrix, and a result of under 2^29 values"
    return None


def _folding_costs_more(problem: Problem, tokens: Operand, weight: Operand) -> bool:
    """A few MX tokens are exact in bf16, and decoding a large weight beats a pass to fold it."""
    few = 256 if weight.data.size >= 8 * _LARGE_WEIGHT else 128
    return (
        all(map(is_mx_float, problem.formats))
        and not weight.folded
        and tokens.data.shape[1] <= few < weight.data.shape[1]
        and weight.data.size >= _LARGE_WEIGHT
        and not _declines_weight_only(problem, weight)
    )


def tokens_and_weight(problem: Problem) -> tuple[Operand, Operand] | None:
    """The operands in that order, if the problem is one for the weight-only kernel."""
    for tokens, weight in ((problem.lhs, problem.rhs), (problem.rhs, problem.lhs)):
        is_stored = isinstance(weight.data, QTensor)
        if is_stored and (not tokens.format or _folding_costs_more(problem, tokens, weight)):
            return tokens, weight
    return None


def declines(problem: Problem, target: Target) -> str | None:
    if reason := declines_target(target):
        return reason
    if operands := tokens_and_weight(problem):
        tokens, weight = operands
        if not tokens.format and tokens.data.dtype != jnp.bfloat16:
            return f"its weight-only kernel takes bfloat16 activations, not {tokens.data.dtype}"
        return _declines_weight_only(problem, weight)
    reasons = (declines_operand(format, problem.highest) for format in problem.formats)
    return declines_floats(problem) or next(filter(None, reasons), None)


def slower(problem: Problem, target: Target) -> str | None:
    if len(problem.formats) == 2 or not (operands := tokens_and_weight(problem)):
        return None
    m, n = (operand.data.shape[1] for operand in operands)
    # In picoseconds for each value of the weight. The kernel trails cuBLAS a little, and needs
    # a pass that reorders the tokens. Float32 scales cost `reference` a pass over the result.
    kernel = m * (2e-4 + 1.4 / n)
    dequantizing = 1.3 + (0 if is_mx_float(problem.formats[0]) else 2 * m / problem.sizes[3])
    return f"for {m} tokens, dequantizing once is faster" if kernel > dequantizing else None
