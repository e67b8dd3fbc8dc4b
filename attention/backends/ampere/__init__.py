"""The kernels in sm80's instructions, which Hopper runs too. Mosaic is imported only to run one."""

from mxfp._mosaic import lazy
from mxfp._mosaic.indices import declines_count
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention._tokens import REGISTER_FORMATS, Tokens
from mxfp.attention.backends import tiled
from mxfp.attention.backends.protocol import AttentionProblem, Backend
from mxfp.backends.ampere.support import declines_target, slower_target

FEW_QUERIES = 64  # For each key head. Decode reads the cache once for every 16.
_FEW_WIDE_QUERIES = 256  # With more, `tiled` reads a latent faster.


def declines_stream(tokens: Tokens) -> str | None:
    """Why a kernel cannot decode `tokens` in registers."""
    if tokens.format not in REGISTER_FORMATS and tokens.kind != "bfloat16":
        return f"it decodes fp8, mxfp8, mxfp4, nvfp4 or bfloat16, not {tokens.kind}"
    return declines_count(tokens.length, "tokens")


def declines_options(problem: AttentionProblem) -> str | None:
    """Why none of our kernels takes the problem."""
    visibility = problem.visibility
    if problem.bias is not None or visibility.mask is not None:
        return f"its kernels have no {'mask' if problem.bias is None else 'bias'}"
    if visibility.blocks is not None and visibility.block_size % 128:
        return f"it reads blocks of a multiple of 128 keys, not {visibility.block_size}"
    return None


def declines_operands(problem: AttentionProblem) -> str | None:
    if not problem.k.head_major:
        return "it reads a KVCache or KVPages"
    dims = problem.q.dim, problem.value_dim
    if not {*dims} <= {64, 128} and not (dims[0] in range(64, 641, 64) and dims[1] in (256, 512)):
        return (
            "it decodes heads of 64 or 128, or values of 256 or 512 with keys of up to 640 in "
            f"steps of 64, not {dims[0]} and {dims[1]}"
        )
    if (pages := problem.visibility.pages) and pages.size % 8:
        return f"it reads pages of a multiple of 8 tokens, not {pages.size}"
    return next(filter(None, map(declines_stream, problem.operands)), None)


def _declines(problem: AttentionProblem, target: Target) -> str | None:
    return declines_target(target) or declines_operands(problem) or declines_options(problem)


def slower(problem: AttentionProblem, target: Target) -> str | None:
    length, is_dense = problem.q.length, problem.visibility.blocks is None and not problem.is_packed
    has_many = length > FEW_QUERIES or length * problem.group > _FEW_WIDE_QUERIES
    if is_dense and has_many and problem.value_dim > 128:
        return "with values this wide, its decode kernel is for a few queries"
    return None


def _slower(problem: AttentionProblem, target: Target) -> str | None:
    return slower_target(target) or slower(problem, target) or problem.declines_bf16()


def method(problem: AttentionProblem, target: Target) -> Method:
    return Method(
        "a split-key kernel that decodes the cache in registers",
        lazy(f"{__name__}.decode", "run"),
        prepared=problem.quantize_in_kernel is not None,
        reads_layers=True,
    )


BACKEND = Backend(
    name="ampere",
    method=method,
    declines=_declines,
    slower=_slower,
    opaque=True,
    symbolic=False,
    gradients=tiled.gradients,
)
