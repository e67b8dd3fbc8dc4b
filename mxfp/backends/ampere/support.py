"""What the kernels can take. This imports no Mosaic, so it works on any jax."""

from mxfp import _compat
from mxfp._mosaic.indices import declines_count
from mxfp._ops.routing.devices import Target
from mxfp.backends.problem import GemmProblem
from mxfp.backends.weight_only import support as weight_only
from mxfp.backends.xla import reference

SM = 80  # The kernels are lowered for this on every GPU, so all run the same instructions.


def declines_target(target: Target) -> str | None:
    if not target.runs_kernels:
        return f"it needs an NVIDIA GPU from sm80 on, such as an A100, not {target.kind}"
    return _compat.why_no_kernels()


def slower_target(target: Target) -> str | None:
    return "this GPU has kernels of its own, in `hopper`" if target.sm == 90 else None


def declines(problem: GemmProblem, target: Target) -> str | None:
    if not (operands := weight_only.floats_and_weight(problem)):
        return "it multiplies only floats by a packed weight"
    too_long = declines_count(4 * max(problem.sizes[1:]), "bytes along an axis")
    return declines_target(target) or too_long or weight_only.declines(problem, *operands)


def _most_tokens(target: Target) -> int:
    """With more, cuBLAS wins back a dequantizing pass: sooner where it has faster instructions."""
    return 64 if (target.sm or 0) // 10 in (10, 11) else 256


def slower(problem: GemmProblem, target: Target) -> str | None:
    if (reason := slower_target(target)) or problem.groups:
        return reason
    tokens, weight = weight_only.floats_and_weight(problem) or (problem.lhs, problem.rhs)
    is_wide = weight_only.bf16_terms(tokens) > 1 or weight_only.WeightLayout.of(weight).scales_sums
    count, spares_float32 = tokens.data.shape[1], is_wide and not problem.narrow
    is_many = count > _most_tokens(target) and not spares_float32
    if is_many or weight.data.size < weight_only.TINY_WEIGHT:
        return f"for {count} tokens, dequantizing the weight once is faster"
    return reference.fuses_best(problem)
