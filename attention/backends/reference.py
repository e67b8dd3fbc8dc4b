"""The definition of the result: dequantize, then a whole softmax in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.attention.backends.packing import in_pieces
from mxfp.attention.backends.protocol import AttentionProblem, Backend, Gradients, Solution, Span

_F32 = np.dtype(np.float32)


def _dequantized(problem: AttentionProblem) -> list[jax.Array]:
    tiles = problem.q.tile(_F32), *problem.keys_and_values(Span(0, problem.key_count), _F32)
    return [tile.dequantize().swapaxes(1, 2) for tile in tiles]


def _attend(
    problem: AttentionProblem,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    shifts: jax.Array | None,
    bias: jax.Array | None,
) -> Solution:
    batch, length, heads, _ = q.shape
    seen = problem.visibility.sees(Span(0, length), Span(0, k.shape[1]), k.shape[1], heads)
    is_padding = ~seen.any(axis=3)  # Such a query may hold NaN.
    q = jnp.where(is_padding.mT[..., None], 0, q)
    shifts = None if shifts is None else jnp.where(is_padding, 0, shifts)
    grouped = q.reshape(batch, length, -1, problem.group, q.shape[3])
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, k, precision="highest") * problem.scale
    logits = problem.adjust(scores.reshape(batch, heads, length, -1), shifts, bias)
    logits = jnp.where(seen, logits, -jnp.inf)
    sinks = -jnp.inf if problem.sinks is None else problem.sinks[None, :, None, None]
    top = jnp.maximum(logits.max(axis=3, keepdims=True), sinks)
    top = jax.lax.stop_gradient(jnp.where(top == -jnp.inf, 0, top))
    weights = jnp.exp(logits - top)
    total = weights.sum(axis=3, keepdims=True) + jnp.exp(sinks - top)
    weights = (weights / jnp.where(total == 0, 1, total)).reshape(scores.shape)
    out = jnp.einsum("bkgts,bskh->btkgh", weights, v, precision="highest")
    lse = (top + jnp.log(total))[..., 0]
    out = out.reshape(batch, length, heads, -1).astype(problem.out_dtype)
    return Solution(problem.visibility.fill_invalid(out), lse)


def _run(problem: AttentionProblem, target: Target) -> Solution:
    q, k, v = _dequantized(problem)
    return _attend(problem, q, k, v, problem.shifts, problem.bias)


def _gradients(
    problem: AttentionProblem, target: Target, solution: Solution, cotangent: jax.Array
) -> Gradients:
    attend = functools.partial(_attend, problem)
    operands = *_dequantized(problem), problem.shifts, problem.bias
    _, vjp, _ = jax.vjp(lambda *xs: tuple(attend(*xs)), *operands, has_aux=True)
    q, k, v, shifts, bias = vjp(cotangent)
    if shifts is not None:
        q += problem.through_shifts(shifts, Span(0, problem.q.length))
    return Gradients(q, k, v, bias).cast_for(problem)


BACKEND = Backend(
    name="reference",
    method=lambda *_: Method("dequantize, then a whole softmax in float32", in_pieces(_run)),
    gradients=_gradients,
)
