"""The batch, M, N and K of everything that multiplies, and so its FLOPs."""

import math
from typing import Any

from mxfp._models.analysis.axes import group_axes, is_ragged, weight_last
from mxfp._models.analysis.provenance import ATTENTION, CONVOLUTION, DOTS, KERNELS, Matmul

Sizes = tuple[int, ...]


def _of_dot(matmul: Matmul, side: int) -> Sizes:
    left, right = (v.aval for v in matmul.eqn.invars[:2])
    lhs, rhs, ((contracted, others), (batch, _)) = weight_last(matmul, left, right, side)
    if is_ragged(matmul):
        others = (*others, *group_axes(matmul)) if side else others
    b, k = (math.prod(lhs.shape[i] for i in axes) for axes in (batch, contracted))
    m = math.prod(size for i, size in enumerate(lhs.shape) if i not in (*batch, *contracted))
    n = math.prod(size for i, size in enumerate(rhs.shape) if i not in others) // max(b, 1)
    return b, m, n, k


def _of_convolution(matmul: Matmul) -> Sizes:
    """As one GEMM over patches, padding included."""
    kernel, result = matmul.eqn.invars[1].aval, matmul.eqn.outvars[0].aval
    n = kernel.shape[matmul.eqn.params["dimension_numbers"].rhs_spec[0]]
    return 1, result.size // max(n, 1), n, kernel.size // max(n, 1)


def route_of(matmul: Matmul) -> Any:
    """That of one of this library's own primitives. A call on layers wraps the plain call."""
    run = matmul.eqn.params["call"].run
    return run.route if hasattr(run, "route") else run.call.run.route


def problem_of(matmul: Matmul) -> Any:
    """What one of this library's own primitives hands to its back end."""
    return route_of(matmul).problem.tree


def _of_attention(matmul: Matmul) -> Sizes:
    """Every query meets every key, whatever the mask. K adds up the two products."""
    problem, (*batch, queries, heads, _) = problem_of(matmul), matmul.eqn.outvars[0].aval.shape
    if matmul.name == "block_scores":
        return math.prod(batch) * heads, queries, problem.keys.length, problem.q.shape[-1]
    return math.prod(batch) * heads, queries, problem.k.length, problem.q.dim + problem.value_dim


def sizes_of(matmul: Matmul, weight_side: int) -> Sizes:
    """A kernel has none."""
    if matmul.name in DOTS:
        return _of_dot(matmul, weight_side)
    if matmul.name == CONVOLUTION:
        return _of_convolution(matmul)
    if matmul.name in ATTENTION:
        return _of_attention(matmul)
    if matmul.name in KERNELS:
        return ()
    _, m, n, k = problem_of(matmul).sizes
    return matmul.eqn.outvars[0].aval.size // max(m * n, 1), m, n, k  # vmap adds to the batch.


def flops_of(matmul: Matmul, sizes: Sizes) -> int:
    """Over all shards and steps of scans. A kernel counts as its cost estimate says, if at all."""
    estimate = matmul.eqn.params.get("cost_estimate")
    once = 2 * math.prod(sizes) if sizes else estimate.flops if estimate else 0
    return once * math.prod(matmul.place.scans) * math.prod(n for _, n in matmul.place.shards)
