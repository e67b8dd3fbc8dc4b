"""What the kernels can take. This imports no Mosaic, so it works on any jax."""

from mxfp import _compat
from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic.indices import declines_count
from mxfp._mosaic.sizes import STEP, STEP_BLOCKS
from mxfp._numerics.formats import FORMATS, Format, Quantizer, block_length, element_of, is_mx_float
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp.backends.hopper.tiling import choose_weight_tiling
from mxfp.backends.problem import Encoding, GemmProblem, Operand, declines_floats
from mxfp.backends.weight_only import support as weight_only
from mxfp.backends.xla import reference

_LARGE_WEIGHT = 2**22  # Values.
_INT8 = FORMATS["int8"]


def declines_target(target: Target) -> str | None:
    if target.sm != 90:
        return f"it needs an sm90 GPU such as an H100, not {target.kind}"
    return _compat.why_no_kernels()


def _is_scaled_fp8(format: Format) -> bool:
    return element_of(format).is_fp8 and format.scale == "f32"


def declines_format(format: Format) -> str | None:
    """Why no pass reads or writes `format` as it is stored."""
    if format == _INT8:
        return None
    if (format.block in (16, 32, 64, 128) and not element_of(format).has_zero_point) or (
        _is_scaled_fp8(format) and format.block in ("row", "tensor", (128, 128))
    ):
        return None
    return f"it has no pass for {format}"


def declines_encoding(problem: Encoding, target: Target) -> str | None:
    x, quantizer, axis = problem.x, problem.quantizer, problem.axis
    if reason := declines_target(target):
        return reason
    if quantizer.stochastic:
        return "it rounds stochastically only within a dot"
    if not quantizer.scales_by_largest:
        return "it has no pass that searches for scales or takes a fixed range"
    if x.size == 0:
        return "the array is empty"
    if isinstance(quantizer.format.block, tuple) and axis < -2:
        return "square blocks must span the last two axes"
    blocks = x.size // min(x.shape[axis], 16)
    return declines_format(quantizer.format) or declines_count(blocks, "rows or blocks of 16")


def fuses(quantizer: Quantizer) -> bool:
    is_plain = quantizer.scales_by_largest and not quantizer.stochastic
    return is_plain and not declines_format(quantizer.format)


def is_int8(problem: GemmProblem) -> bool:
    return all(format == _INT8 for format in problem.formats)


def declines_operand(format: Format, highest: bool) -> str | None:
    """Why the fp8 GEMM cannot take an operand in `format`."""
    if is_mx_float(format):
        return f"it folds {format} scales, which precision='highest' forbids" if highest else None
    if not _is_scaled_fp8(format):
        return f"{format} does not fold into fp8"
    if (block_length(format) or STEP) % STEP:
        return f"it applies scales every {STEP} values, more rarely than {format} needs"
    return None


def _declines_sizes(batch: int, m: int, n: int, k: int) -> str | None:
    scales = batch * round_up(max(m, n), 4) * ceil_div(k, STEP)
    return declines_count(k, "values of K") or declines_count(scales, f"runs of {STEP} along K")


def _largest_sizes(problem: GemmProblem) -> tuple[int, int, int, int]:
    """Those of a dense GEMM whose indices reach as far."""
    (batch, m, n, k), groups = problem.sizes, problem.groups
    if groups is None:
        return batch, m, n, k
    return (1, m, n, k + groups.count * STEP) if groups.contracted else (1, m, groups.count * n, k)


def _declines_formats(problem: GemmProblem) -> str | None:
    floats = () if is_int8(problem) else problem.formats
    return next(filter(None, (declines_operand(x, problem.highest) for x in floats)), None)


def _is_faster_in_bf16(problem: GemmProblem, tokens: Operand, weight: Operand) -> bool:
    """For a few quantized tokens, decoding a large weight beats any pass that rewrites it."""
    assert tokens.format is not None
    assert weight.format is not None
    matrices, n, k = weight.data.shape
    few = 256 if n * k >= 8 * _LARGE_WEIGHT else 128
    must_round = tokens.format.scale == "f32" and block_length(tokens.format)
    return (
        bool(is_mx_float(weight.format) or weight.transposed or _declines_formats(problem))
        and (problem.narrow or not must_round)
        and ceil_div(tokens.data.shape[1], matrices) <= few < n
        and weight.data.size >= _LARGE_WEIGHT
        and not weight_only.declines(problem, tokens, weight)
    )


def _has_row_scales(format: Format) -> bool:
    return _is_scaled_fp8(format) and not block_length(format)


def _multiplies_in_fp8(tokens: Format, weight: Format) -> bool:
    """Whether the weight-only kernel has a way for these formats."""
    if _is_scaled_fp8(weight) and block_length(weight):
        return _has_row_scales(tokens)
    takes_tokens = is_mx_float(tokens) or _has_row_scales(tokens)
    return takes_tokens and (_is_scaled_fp8(weight) or weight == FORMATS["mxfp4"])


def _reading_in_place_pays(problem: GemmProblem) -> bool:
    """The GEMM multiplies faster, so many tokens repay its pass to fold or transpose the weight."""
    tokens, weight = problem.lhs, problem.rhs
    count = ceil_div(tokens.data.shape[1], weight.data.shape[0])
    if weight.data.size < _LARGE_WEIGHT // 4:
        return False
    if _declines_formats(problem):
        return True
    folds_tokens, folds_weight = map(is_mx_float, problem.formats)
    if folds_tokens and folds_weight and count <= 64:
        return not _is_faster_in_bf16(problem, tokens, weight)
    if folds_tokens or folds_weight:
        return count <= 512 and (folds_weight or weight.transposed)
    return count <= (2048 if weight.transposed else 128)


def reads_weight_in_fp8(problem: GemmProblem) -> bool:
    """Whether the weight-only kernel takes the problem, on the fp8 tensor cores."""
    tokens, weight = problem.lhs, problem.rhs
    if not (tokens.format and isinstance(weight.data, QTensor)):
        return False
    folds = any(map(is_mx_float, problem.formats))
    return (
        _multiplies_in_fp8(tokens.format, weight.data.format)
        and not (folds and problem.highest)
        and not weight_only.declines(problem, tokens, weight)
        and _reading_in_place_pays(problem)
    )


def tokens_and_weight(problem: GemmProblem) -> tuple[Operand, Operand] | None:
    """The operands in that order, if the problem is one for the weight-only kernel."""
    for tokens, weight in ((problem.lhs, problem.rhs), (problem.rhs, problem.lhs)):
        if (
            isinstance(weight.data, QTensor)
            and tokens.format
            and _is_faster_in_bf16(problem, tokens, weight)
        ):
            return tokens, weight
    return weight_only.floats_and_weight(problem)


def declines(problem: GemmProblem, target: Target) -> str | None:
    if reason := declines_target(target) or _declines_sizes(*_largest_sizes(problem)):
        return reason
    in_place = reads_weight_in_fp8(problem)
    if not in_place and (operands := tokens_and_weight(problem)):
        return weight_only.declines(problem, *operands)
    reason = None if in_place else _declines_formats(problem)
    shifts = any(map(is_mx_float, problem.formats)) * max(problem.sizes[1:3]) * STEP_BLOCKS
    too_many = declines_count(shifts, "MX blocks in a step of K")
    return declines_floats(problem) or reason or too_many


def _dequantizing_is_faster(
    problem: GemmProblem, tokens: Operand, weight: Operand, target: Target
) -> bool:
    """By both back ends' nanoseconds, as fitted to `examples.benchmarks.sweep` on an H100."""
    if weight_only.bf16_terms(tokens) > 1:
        return weight.data.size < weight_only.TINY_WEIGHT  # Both take two launches, and no more.
    layout = weight_only.WeightLayout.of(weight)
    if layout.scales_sums and (layout.element.is_float or not problem.narrow):
        return False  # Dequantizing would round fp8 to bf16, or take a float32 GEMM.
    (_, m, k), n, format = tokens.data.shape, weight.data.shape[1], str(weight.format)
    by_kernel = choose_weight_tiling(layout, m, n, k, 1, target)[0]
    by_kernel *= 1.06 if format == "mxfp8" else 1
    dequantizing, by_cublas = 2100 + 1.6e-3 * n * k, 2.31e-6 * m * n * k
    scaling = 0 if layout.format.scale == "e8m0" or layout.scales_sums else 1500 + 2.2e-3 * m * n
    return dequantizing + by_cublas + scaling < by_kernel


def slower(problem: GemmProblem, target: Target) -> str | None:
    if problem.groups:
        return None
    if reason := reference.fuses_best(problem):
        return reason
    operands = tokens_and_weight(problem) if len(problem.formats) == 1 else None
    if operands and _dequantizing_is_faster(problem, *operands, target):
        return f"for {operands[0].data.shape[1]} tokens, dequantizing the weight once is faster"
    return None
