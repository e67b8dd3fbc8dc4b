"""Attention by cuDNN's 16-bit kernels, on NVIDIA GPUs from sm80.

Plain operands go to the forward kernel untouched. With lengths, cuDNN multiplies the padding by
zero, which keeps a NaN, and leaves the padding of its results unwritten, so both are cleared here.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import iota
from mxfp._numerics.rounding import widen
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention._centers import (
    LARGEST_CENTER,
    have_offsets,
    less,
    sample,
    shifts_of,
    through_shifts,
)
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import tiled
from mxfp.attention.backends.groups import Groups, linked_groups
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Backend,
    Gradients,
    Solution,
    Span,
    Visibility,
    anywhere,
)

_BF16, _F16, _F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
_MAX_GRID = 65535
_MAX_GROWTH = 2**30  # Bytes that expanding a bias or a mask may add.
# The bias of a hidden key. cuDNN subtracts large logits exactly only if they are powers of two.
_HIDDEN = {_BF16: -(2.0**41), _F16: -(2.0**15)}
_DROWNING = 2.0**25  # In float32, a bias of this size rounds the scores away.
_NO_WEIGHTS = 2.0**60  # A log-sum-exp under which every weight is zero.


def _tokens(problem: AttentionProblem) -> tuple[Tokens, Tokens, Tokens]:
    assert problem.v is not None
    return problem.q, problem.k, problem.v


def _dtypes(problem: AttentionProblem) -> set[np.dtype]:
    return {_BF16 if tokens.format else tokens.dtype for tokens in _tokens(problem)}


def _is_causal(problem: AttentionProblem) -> bool:
    return problem.visibility.right == 0


def _is_dense(problem: AttentionProblem) -> bool:
    return problem.bias is not None or problem.visibility.mask is not None


def _has_padding(problem: AttentionProblem) -> bool:
    """Whether some last queries or keys may take no part."""
    lengths = problem.visibility.query_lengths, problem.visibility.key_lengths
    is_oblong = _is_causal(problem) and problem.q.length != problem.key_count
    return is_oblong or any(x is not None for x in lengths)


def _seen(problem: AttentionProblem) -> jax.Array:
    rows, columns = Span(0, problem.q.length), Span(0, problem.key_count)
    return problem.visibility.sees(rows, columns, problem.key_count, problem.q.heads)


def _dense_shape(problem: AttentionProblem) -> tuple[int, ...]:
    bias = () if problem.bias is None else problem.bias.shape
    return np.broadcast_shapes(jax.eval_shape(_seen, problem).shape, bias)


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
    if _is_dense(problem):
        return None
    if visibility.segments is not None:
        return "it takes segment_ids only beside a dense bias or mask"
    if not _is_causal(problem) and (visibility.left, visibility.right) != (None, None):
        return "it takes a window that is not causal only beside a dense bias or mask"
    return None


def _declines_operands(problem: AttentionProblem, target: Target) -> str | None:
    if _dtypes(problem) not in ({_BF16}, {_F16}):
        kinds = ", ".join(tokens.kind for tokens in _tokens(problem))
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
    return _declines_dense(problem) if _is_dense(problem) else None


def _declines_dense(problem: AttentionProblem) -> str | None:
    shape = _dense_shape(problem)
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


def _lengths(problem: AttentionProblem) -> tuple[jax.Array, jax.Array]:
    """Of the queries and of the keys, less those that a causal mask or its window leaves out."""

    def within(given: jax.Array | None, size: int) -> jax.Array:
        whole = jnp.full(problem.batch, size, jnp.int32)
        return whole if given is None else jnp.clip(given, 0, whole)

    visibility = problem.visibility
    queries = within(visibility.query_lengths, problem.q.length)
    keys = within(visibility.key_lengths, problem.key_count)
    if _is_causal(problem):
        keys = jnp.minimum(keys, queries)
        if visibility.left is not None:
            queries = jnp.minimum(queries, keys + visibility.left)
    return jnp.where(keys > 0, queries, 0), keys


def _before(lengths: jax.Array, size: int) -> jax.Array:
    """[B, 1, size]"""
    return iota(size)[None, None] < lengths[:, None, None]


def _only(kept: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x` [B, length, heads, H], with zeros for what is not `kept` [B, heads, length]."""
    return x if kept is None else jnp.where(kept.mT[..., None], x, 0)


def _dense_bias(problem: AttentionProblem, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The bias and all masks as one bias in `dtype`, less its rows' maxima, and those maxima.

    After that shift, 16 bits are precise for the keys that carry weight, and the log-sum-exp
    is too small to round away the log of the sum.
    """
    seen = _seen(problem)
    if problem.bias is None:
        top = jnp.where(seen.any(axis=3), jnp.float32(0), -jnp.inf)
        return jnp.where(seen, jnp.zeros((), dtype), _HIDDEN[dtype]), top
    bias = jnp.where(seen, problem.bias.astype(_F32), -jnp.inf)
    top = bias.max(axis=3)
    bias -= jnp.where(top == -jnp.inf, 0, top)[..., None]
    return jnp.where(bias < _HIDDEN[_F16], _HIDDEN[dtype], bias).astype(dtype), top


class _Inputs(NamedTuple):
    """What both kernels take. Booleans broadcast to [B, N, length], and None is all true.

    Attributes:
      queries, keys: those that are not padding.
      sees: the queries that see a key.
    """

    operands: _compat.CudnnOperands
    options: dict[str, Any]
    queries: jax.Array | None
    keys: jax.Array | None
    sees: jax.Array | None


def _floats(tokens: Tokens) -> jax.Array:
    if tokens.format is None:
        return tokens.values
    return tokens.tile(_F32).dequantize().astype(_BF16).swapaxes(1, 2)


def _inputs(problem: AttentionProblem) -> _Inputs:
    q, k, v = map(_floats, _tokens(problem))
    bias = lengths = queries = keys = sees = window = None
    if _has_padding(problem):
        counts = _lengths(problem)
        queries, keys = _before(counts[0], q.shape[1]), _before(counts[1], k.shape[1])
        lengths = jnp.maximum(counts[0], 1), jnp.maximum(counts[1], 1)
        k, v, sees = _only(keys, k), _only(keys, v), queries
    elif problem.key_count % 128 and not _is_causal(problem):
        # Without lengths, the backward kernel can give NaN in a partial tile of keys.
        lengths = _lengths(problem)
    if _is_dense(problem):
        bias, top = _dense_bias(problem, q.dtype)
        sees = top != -jnp.inf
        if problem.bias is not None:  # The shift would bring back scores that float32 loses.
            q = _only(jnp.abs(top) < _DROWNING, q)
    elif (left := problem.visibility.left) is not None and left + 1 < problem.q.length:
        window = left + 1
    options = {"scale": problem.scale, "is_causal": _is_causal(problem), "window": window}
    return _Inputs(_compat.CudnnOperands(q, k, v, bias, lengths), options, queries, keys, sees)


def _run(problem: AttentionProblem, target: Target) -> Solution:
    """With a bias, the log-sum-exp is that of the shifted logits. Only `_gradients` reads it."""
    inputs = _inputs(problem)
    out, lse = _compat.cudnn_attention(inputs.operands, **inputs.options)
    if problem.shifts is not None:
        lse += problem.shifts
    if inputs.sees is not None:
        lse = jnp.where(inputs.sees, lse, -jnp.inf)
    if problem.sinks is not None:
        of_keys, lse = lse, jnp.logaddexp(lse, problem.sinks[None, :, None])
        out = out.astype(_F32) * jnp.exp(of_keys - lse).mT[..., None]
    return Solution(_only(inputs.sees, out).astype(problem.out_dtype), lse)


def _gives_bias_gradient(problem: AttentionProblem, target: Target) -> bool:
    """Only for the shape that every version of cuDNN supports."""
    shape = _dense_shape(problem)
    is_whole = not _has_padding(problem) and shape[2] % 128 == shape[3] % 128 == 0
    is_shared = shape[:2] == (1, problem.q.heads)
    return target.sm == 90 and problem.q.dim <= 128 and is_whole and is_shared


def _means(
    problem: AttentionProblem, inputs: _Inputs, x: jax.Array, tolerance: jax.Array | None = None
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
    means = sums / total(_only(is_real, jnp.ones_like(wide[..., :1])))
    means = jnp.where(sums**2 > 4 * (total(wide**2) - sums * means), means, 0)
    means = widen(jnp.where(jnp.abs(means) <= LARGEST_CENTER, means, 0).astype(x.dtype))
    if tolerance is not None:
        rest = _only(is_real, wide - each(means, groups.keys))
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
        self, problem: AttentionProblem, inputs: _Inputs, heads: jax.Array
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
        self, problem: AttentionProblem, inputs: _Inputs, heads: jax.Array, shares: jax.Array | None
    ) -> "_Backward":
        """With the result computed again in those `heads`. `shares` are the sinks' weights."""
        v, heads = self.operands.v, heads[:, None, :, None]
        of_queries, of_keys = (jnp.where(heads, x, 0) for x in _means(problem, inputs, v))
        v = less(v, of_keys)
        out = _compat.cudnn_attention(inputs.operands._replace(v=v), **inputs.options)[0]
        if shares is not None:  # A sink's value of zero moves with the others.
            wide, means = out.astype(_F32), of_queries.repeat(problem.group, axis=2)
            out = (wide - shares.mT[..., None] * (wide + means)).astype(out.dtype)
        out = jnp.where(heads.repeat(problem.group, axis=2), _only(inputs.sees, out), self.out)
        return self._replace(operands=self.operands._replace(v=v), out=out)


def _backward(
    problem: AttentionProblem, solution: Solution, cotangent: jax.Array, with_bias: bool = False
) -> list[jax.Array]:
    """cuDNN's backward pass, on operands less the means that would magnify its rounding.

    It takes each row's term from the rounded result, whose error grows with the values' offset, and
    enters the query's gradient times the keys' offset.
    """
    operands, options, queries, keys, sees = inputs = _inputs(problem)
    if problem.bias is None:  # With one, padded queries are zero already.
        operands = operands._replace(q=_only(sees, operands.q))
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
            _only(queries, cotangent).astype(dtype),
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
    return [*map(_only, (queries, keys, keys), (q, k, v)), *bias]


def _gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    if any(tokens.format for tokens in _tokens(problem)):
        # Or XLA keeps the forward pass's dequantized operands in memory.
        stored, cotangent = lax.optimization_barrier((_tokens(problem), cotangent))
        problem = dataclasses.replace(problem, q=stored[0], k=stored[1], v=stored[2])
    backward = functools.partial(_backward, problem, solution, cotangent)
    q, k, v = backward()
    # The bias's gradient is computed apart, so that XLA can remove it if nothing uses it.
    if problem.bias is None:
        bias = None
    elif _gives_bias_gradient(problem, target):
        each = jnp.where(_seen(problem), backward(with_bias=True)[3].astype(_F32), 0)
        shared = [axis for axis, size in enumerate(problem.bias.shape) if size == 1]
        bias = each.sum(shared, keepdims=True).astype(problem.bias.dtype)
    else:
        bias = tiled.gradients(problem, target, solution, cotangent).bias
    return Gradients(q, k, v, bias).cast_for(problem)


def _method(problem: AttentionProblem, target: Target) -> Method:
    description = f"cuDNN's {_dtypes(problem).pop()} kernels"
    if any(tokens.format for tokens in _tokens(problem)):
        description = f"dequantize, then {description}"
    if _is_dense(problem):
        description += f", with a dense bias of {_dense_shape(problem)}"
    if problem.bias is not None:
        is_fast = _gives_bias_gradient(problem, target)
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
    gradients=_gradients,
)
