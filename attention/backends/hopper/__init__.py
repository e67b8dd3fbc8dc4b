"""Hopper's kernels: what they take, and which one runs. Mosaic is imported only to run one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._mosaic import lazy
from mxfp._mosaic.indices import declines_count
from mxfp._numerics.formats import E4M3, FORMATS
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention.backends import ampere, cudnn, tiled
from mxfp.attention.backends.packing import in_pieces
from mxfp.attention.backends.protocol import AttentionProblem, Backend, Gradients, Solution
from mxfp.backends.hopper.support import declines_target

_FP8_FORMATS = [FORMATS[name] for name in ("fp8", "mxfp8", "mxfp4")]
_SPARE_TOKENS = 128  # With fewer, beyond one for each packed row, a call is taken to be decoding.
_FEW_LATENT_QUERIES = 16
_WIDEST_LATENT = 576  # The queries and two tiles of keys fill shared memory.
_MAX_BLOCKS = 32  # Each query's ids lie in shared memory.


def _product_dtype(problem: AttentionProblem) -> np.dtype:
    is_fp8 = all(tokens.format in _FP8_FORMATS for tokens in problem.operands)
    return np.dtype(E4M3 if is_fp8 else jnp.bfloat16)


def _blocks_decline(problem: AttentionProblem) -> str | None:
    if (blocks := problem.visibility.blocks) is not None and blocks.shape[3] > _MAX_BLOCKS:
        return f"its flash kernels take up to {_MAX_BLOCKS} blocks a query, not {blocks.shape[3]}"
    return None


def _flash_declines(problem: AttentionProblem) -> str | None:
    if problem.v is None:
        return "its flash kernel needs values that are stored apart from the keys"
    for tokens in problem.operands:
        if tokens.format is None and tokens.kind != "bfloat16":
            return f"its flash kernel takes quantized operands or bfloat16, not {tokens.kind}"
    dims, dtype = (problem.q.dim, problem.value_dim), _product_dtype(problem)
    widest = 256 // dtype.itemsize
    if any(dim % 32 or not 64 <= dim <= widest for dim in dims):
        return (
            f"with products in {dtype}, its flash kernel takes keys and values of 64 to {widest} "
            f"in steps of 32, not {dims[0]} and {dims[1]}"
        )
    return _blocks_decline(problem) or declines_count(problem.key_count, "keys")


def _decodes(problem: AttentionProblem) -> bool:
    if problem.is_packed:
        return True
    has_few = problem.q.length * problem.group <= ampere.FEW_QUERIES
    is_sparse = problem.visibility.blocks is not None and not ampere.declines_operands(problem)
    return problem.k.head_major and (has_few or is_sparse or bool(_flash_declines(problem)))


def _has_chunks(problem: AttentionProblem) -> bool:
    """Whether packed rows are worth a launch of the flash kernel too."""
    if (starts := problem.visibility.query_starts) is None or _flash_declines(problem):
        return False
    return problem.q.length >= len(starts) + _SPARE_TOKENS


def _reads_a_latent(problem: AttentionProblem) -> bool:
    """Whether the kernel for many heads takes a problem that is decoded."""
    fits = problem.v is None and 256 <= problem.value_dim <= problem.q.dim <= _WIDEST_LATENT
    queries = problem.group * (1 if problem.is_packed else problem.q.length)
    return fits and problem.visibility.blocks is None and queries > _FEW_LATENT_QUERIES


def _declines(problem: AttentionProblem, target: Target) -> str | None:
    if reason := declines_target(target) or ampere.declines_options(problem):
        return reason
    return ampere.declines_operands(problem) if _decodes(problem) else _flash_declines(problem)


def _slower(problem: AttentionProblem, target: Target) -> str | None:
    if _decodes(problem):
        reason = None if _reads_a_latent(problem) else ampere.slower(problem, target)
        return reason and f"{_flash_declines(problem)}, and {reason}"
    if _product_dtype(problem) == E4M3:
        return None
    if cudnn.declines(problem, target) is None:
        return "it would multiply in bfloat16, for which cuDNN is tuned"
    return problem.declines_bf16()


def _gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    kernels = lazy(f"{__name__}.flash_gradients", "gradients")
    is_too_wide = max(problem.q.dim, problem.value_dim) > 256
    run = tiled.gradients if _blocks_decline(problem) or is_too_wide else kernels
    return run(problem, target, solution, cotangent)


def _method(problem: AttentionProblem, target: Target) -> Method:
    dtype = _product_dtype(problem)
    if _has_chunks(problem):
        description = f"a flash kernel in {dtype} for long chunks, and a split-key one for the rest"
        run = functools.partial(lazy(f"{__name__}.chunks", "run"), dtype=dtype)
        folds = dtype == E4M3 and any(tokens.row_scales is None for tokens in problem.operands)
        return Method(description, run, folds, problem.quantize_in_kernel is not None)
    if _reads_a_latent(problem):
        description = "a split-key kernel that decodes a latent for 64 heads at once"
        return Method(description, in_pieces(lazy(f"{__name__}.latent", "run")), reads_layers=True)
    if _decodes(problem):
        return ampere.method(problem, target)
    run = functools.partial(lazy(f"{__name__}.flash", "run"), dtype=dtype)
    if dtype != E4M3:
        return Method("a bf16 flash kernel", run)
    rounds = problem.quantize_in_kernel is not None and not problem.k.head_major
    scales = "rounds its operands itself" if rounds else "applies each token's scale"
    folds = rounds or any(tokens.row_scales is None for tokens in problem.operands)
    return Method(f"an fp8 flash kernel that {scales}; backward, bf16", run, folds, rounds)


BACKEND = Backend(
    name="hopper",
    method=_method,
    declines=_declines,
    slower=_slower,
    opaque=True,
    symbolic=False,
    gradients=_gradients,
    encoder="auto",
)
