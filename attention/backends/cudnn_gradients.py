"""cuDNN's backward pass, with keys and values recentred where their offsets would spoil it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import iota
from mxfp._numerics.rounding import widen
from mxfp._ops.routing.devices import Target
from mxfp.attention._centers import (
    LARGEST_CENTER,
    have_offsets,
    less,
    sample,
    shifts_of,
    through_shifts,
)
from mxfp.attention.backends import tiled
from mxfp.attention.backends.cudnn_inputs import (
    Inputs,
    dense_shape,
    has_padding,
    make_inputs,
    only,
    seen_keys,
    tokens_of,
)
from mxfp.attention.backends.groups import Groups, linked_groups
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Gradients,
    Solution,
    Visibility,
    anywhere,
)

_F32 = np.dtype(np.float32)
_NO_WEIGHTS = 2.0**60  # A log-sum-exp under which every weight is zero.


def gives_bias_gradient(problem: AttentionProblem, target: Target) -> bool:
    """Only for the shape that every version of cuDNN supports."""
    shape = dense_shape(problem)
    is_whole = not has_padding(problem) and shape[2] % 128 == shape[3] % 128 == 0
    is_shared = shape[:2] == (1, problem.q.heads)
    return target.sm == 90 and problem.q.dim <= 128 and is_whole and is_shared


def _means(
    problem: AttentionProblem, inputs: Inputs, x: jax.Array, tolerance: jax.Array | None = None
) -> list[jax.Array]:
    """The mean key or value in the group of each query and key, as [B, length or 1, K, H].

    It is zero in the channels where chance or one outlier would explain it, and where subtracting
    it would round a token by more than `tolerance`.
    """
    groups, is_real, wide = Groups(None, None), inputs.keys, x.astype(_F32)
    if problem.visibility.mask is not None or problem.visibility.segments is not None:
        shape = problem.batch, problem.q.length, problem.key_count, problem.k.heads
        groups = linked_groups(Visibility(), inputs.operands.bias, shape)

    def total(x: jax.Array) -> jax.Array:
        if groups.keys is None:
            return x.sum(axis=1, keepdims=True)
        rows, heads = iota(len(x))[:, None, None], iota(x.shape[2])[None, None]
        return jnp.zeros_like(x).at[rows, groups.keys, heads].add(x)

    def each(means: jax.Array, at: jax.Array | None) -> jax.Array:
        return means if at is None else jnp.take_along_axis(means, at[..., None], axis=1)

    sums = total(wide)
    means = sums / total(only(is_real, jnp.ones_like(wide[..., :1])))
    means = jnp.where(sums**2 > 4 * (total(wide**2) - sums * means), means, 0)
    means = widen(jnp.where(jnp.abs(means) <= LARGEST_CENTER, means, 0).astype(x.dtype))
    if tolerance is not None:
        rest = only(is_real, wide - each(means, groups.keys))
        is_rounded = jnp.abs(widen(rest.astype(x.dtype)) - rest) > tolerance
        means = jnp.where(total(is_rounded.astype(_F32)) > 0, 0, means)
    return [each(means, at) for at in groups]


def _key_tolerance(problem: AttentionProblem, q: jax.Array) -> jax.Array:
    """[B, 1, K, H]: an error in a key's channel that is lost in the weights' own rounding."""
    sizes = jnp.abs(sample(q).astype(_F32)).mean(axis=1)
    sizes = sizes.reshape(len(q), 1, problem.k.heads, problem.group, -1).max(axis=3)
    return (2.0**-6 if problem.k.format else 2.0**-9) / (problem.scale * sizes)


class _Backward(NamedTuple):
    """What cuDNN's backward pass reads of the forward one, and what the keys there lack."""

    operands: _compat.CudnnOperands
    out: jax.Array
    shifts: jax.Array | None
    centers: jax.Array | None

    def less_mean_keys(
        self, problem: AttentionProblem, inputs: Inputs, heads: jax.Array
    ) -> "_Backward":
        """In those `heads` [B, K]."""
        q, k, *_ = self.operands
        means = _means(problem, inputs, k, _key_tolerance(problem, q))
        of_queries, of_keys = (jnp.where(heads[:, None, :, None], x, 0) for x in means)
        operands, centers = self.operands._replace(k=less(k, of_keys)), of_queries.swapaxes(1, 2)
        shifts = shifts_of(q, centers, problem.scale).mT
        if self.shifts is not None and self.centers is not None:
            shifts, centers = shifts + self.shifts, centers + self.centers
        return _Backward(operands, self.out, shifts, centers)

    def less_mean_values(
        self, problem: AttentionProblem, inputs: Inputs, heads: jax.Array, shares: jax.Array | None
    ) -> "_Backward":
        """With the result computed again in those `heads`. `shares` are the sinks' weights."""
        v, heads = self.operands.v, heads[:, None, :, None]
        of_queries, of_keys = (jnp.where(heads, x, 0) for x in _means(problem, inputs, v))
        v = less(v, of_keys)
        out = _compat.cudnn_attention(inputs.operands._replace(v=v), **inputs.options)[0]
        if shares is not None:  # A sink's value of zero moves with the others.
            wide, means = out.astype(_F32), of_queries.repeat(problem.group, axis=2)
            out = (wide - shares.mT[..., None] * (wide + means)).astype(out.dtype)
        out = jnp.where(heads.repeat(problem.group, axis=2), only(inputs.sees, out), self.out)
        return self._replace(operands=self.operands._replace(v=v), out=out)


def _backward(
    problem: AttentionProblem, solution: Solution, cotangent: jax.Array, with_bias: bool = False
) -> list[jax.Array]:
    """cuDNN's backward pass, on operands less the means that would magnify its rounding.

    It takes each row's term from the rounded result, whose error grows with the values' offset, and
    enters the query's gradient times the keys' offset.
    """
    operands, options, queries, keys, sees = inputs = make_inputs(problem)
    if problem.bias is None:  # With one, padded queries are zero already.
        operands = operands._replace(q=only(sees, operands.q))
    dtype = operands.q.dtype
    given = _Backward(operands, solution.out.astype(dtype), problem.shifts, problem.centers.vectors)
    shares = None if problem.sinks is None else solution.shares_of(problem.sinks)
    is_offset = is_blurred = jnp.ones((problem.batch, problem.k.heads), bool)
    if problem.k.format is None:
        is_blurred = solution.blurs_row_term(problem.k.heads)
        is_offset = is_blurred | have_offsets(operands.k, 1.5)

    def pull_back(moves_keys: bool, moves_values: bool) -> list[jax.Array]:
        each = given.less_mean_keys(problem, inputs, is_offset) if moves_keys else given
        each = each.less_mean_values(problem, inputs, is_blurred, shares) if moves_values else each
        lse = solution.lse if each.shifts is None else solution.lse - each.shifts
        q, *others = _compat.cudnn_attention_backward(
            each.operands,
            each.out,
            lse if sees is None else jnp.where(sees, lse, _NO_WEIGHTS),
            only(queries, cotangent).astype(dtype),
            with_bias=with_bias,
            **options,
        )
        if shares is not None and each.centers is not None:
            slopes = shares * solution.row_term(cotangent)
            q = (q.astype(_F32) + through_shifts(slopes, each.centers, problem.scale)).astype(dtype)
        return [q, *others]

    if problem.k.format:  # Its error hides the rest, and this spares a wait for the host.
        q, k, v, *bias = pull_back(True, False)
    else:
        moves = (False, False), (True, False), (True, True)
        case = sum(anywhere(x).astype(jnp.int32) for x in (is_offset, is_blurred))
        q, k, v, *bias = lax.switch(case, [functools.partial(pull_back, *each) for each in moves])
    return [*map(only, (queries, keys, keys), (q, k, v)), *bias]


def gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    if any(tokens.format for tokens in tokens_of(problem)):
        # Or XLA keeps the forward pass's dequantized operands in memory.
        stored, cotangent = lax.optimization_barrier((tokens_of(problem), cotangent))
        problem = dataclasses.replace(problem, q=stored[0], k=stored[1], v=stored[2])
    backward = functools.partial(_backward, problem, solution, cotangent)
    q, k, v = backward()
    # The bias's gradient is computed apart, so that XLA can remove it if nothing uses it.
    if problem.bias is None:
        bias = None
    elif gives_bias_gradient(problem, target):
        each = jnp.where(seen_keys(problem), backward(with_bias=True)[3].astype(_F32), 0)
        shared = [axis for axis, size in enumerate(problem.bias.shape) if size == 1]
        bias = each.sum(shared, keepdims=True).astype(problem.bias.dtype)
    else:
        bias = tiled.gradients(problem, target, solution, cotangent).bias
    return Gradients(q, k, v, bias).cast_for(problem)
