"""An attention problem as cuDNN's forward and backward kernels take it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._arrays import iota
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import (
    AttentionProblem,
    Span,
)

_BF16, _F16, _F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
# The bias of a hidden key. cuDNN subtracts large logits exactly only if they are powers of two.
_HIDDEN = {_BF16: -(2.0**41), _F16: -(2.0**15)}
_DROWNING = 2.0**25  # In float32, a bias of this size rounds the scores away.


def tokens_of(problem: AttentionProblem) -> tuple[Tokens, Tokens, Tokens]:
    assert problem.v is not None
    return problem.q, problem.k, problem.v


def is_causal(problem: AttentionProblem) -> bool:
    return problem.visibility.right == 0


def is_dense(problem: AttentionProblem) -> bool:
    return problem.bias is not None or problem.visibility.mask is not None


def has_padding(problem: AttentionProblem) -> bool:
    """Whether some last queries or keys may take no part."""
    lengths = problem.visibility.query_lengths, problem.visibility.key_lengths
    is_oblong = is_causal(problem) and problem.q.length != problem.key_count
    return is_oblong or any(x is not None for x in lengths)


def seen_keys(problem: AttentionProblem) -> jax.Array:
    rows, columns = Span(0, problem.q.length), Span(0, problem.key_count)
    return problem.visibility.sees(rows, columns, problem.key_count, problem.q.heads)


def dense_shape(problem: AttentionProblem) -> tuple[int, ...]:
    bias = () if problem.bias is None else problem.bias.shape
    return np.broadcast_shapes(jax.eval_shape(seen_keys, problem).shape, bias)


def _lengths(problem: AttentionProblem) -> tuple[jax.Array, jax.Array]:
    """Of the queries and of the keys, less those that a causal mask or its window leaves out."""

    def within(given: jax.Array | None, size: int) -> jax.Array:
        whole = jnp.full(problem.batch, size, jnp.int32)
        return whole if given is None else jnp.clip(given, 0, whole)

    visibility = problem.visibility
    queries = within(visibility.query_lengths, problem.q.length)
    keys = within(visibility.key_lengths, problem.key_count)
    if is_causal(problem):
        keys = jnp.minimum(keys, queries)
        if visibility.left is not None:
            queries = jnp.minimum(queries, keys + visibility.left)
    return jnp.where(keys > 0, queries, 0), keys


def _before(lengths: jax.Array, size: int) -> jax.Array:
    """[B, 1, size]"""
    return iota(size)[None, None] < lengths[:, None, None]


def only(kept: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x` [B, length, heads, H], with zeros for what is not `kept` [B, heads, length]."""
    return x if kept is None else jnp.where(kept.mT[..., None], x, 0)


def _dense_bias(problem: AttentionProblem, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The bias and all masks as one bias in `dtype`, less its rows' maxima, and those maxima.

    After that shift, 16 bits are precise for the keys that carry weight, and the log-sum-exp
    is too small to round away the log of the sum.
    """
    seen = seen_keys(problem)
    if problem.bias is None:
        top = jnp.where(seen.any(axis=3), jnp.float32(0), -jnp.inf)
        return jnp.where(seen, jnp.zeros((), dtype), _HIDDEN[dtype]), top
    bias = jnp.where(seen, problem.bias.astype(_F32), -jnp.inf)
    top = bias.max(axis=3)
    bias -= jnp.where(top == -jnp.inf, 0, top)[..., None]
    return jnp.where(bias < _HIDDEN[_F16], _HIDDEN[dtype], bias).astype(dtype), top


class Inputs(NamedTuple):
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


def make_inputs(problem: AttentionProblem) -> Inputs:
    q, k, v = map(_floats, tokens_of(problem))
    bias = lengths = queries = keys = sees = window = None
    if has_padding(problem):
        counts = _lengths(problem)
        queries, keys = _before(counts[0], q.shape[1]), _before(counts[1], k.shape[1])
        lengths = jnp.maximum(counts[0], 1), jnp.maximum(counts[1], 1)
        k, v, sees = only(keys, k), only(keys, v), queries
    elif problem.key_count % 128 and not is_causal(problem):
        # Without lengths, the backward kernel can give NaN in a partial tile of keys.
        lengths = _lengths(problem)
    if is_dense(problem):
        bias, top = _dense_bias(problem, q.dtype)
        sees = top != -jnp.inf
        if problem.bias is not None:  # The shift would bring back scores that float32 loses.
            q = only(jnp.abs(top) < _DROWNING, q)
    elif (left := problem.visibility.left) is not None and left + 1 < problem.q.length:
        window = left + 1
    options = {"scale": problem.scale, "is_causal": is_causal(problem), "window": window}
    return Inputs(_compat.CudnnOperands(q, k, v, bias, lengths), options, queries, keys, sees)
