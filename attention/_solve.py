"""Quantizes, routes and differentiates a call of attention."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._arrays import iota
from mxfp._dot import remat
from mxfp._numerics.formats import Format
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.operation import Operation, Route, Run
from mxfp._ops.routing.devices import Placement
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp._ops.sharding.layers import LayerRun
from mxfp._ops.sharding.primitive import Primitive, first_order_only
from mxfp._pytrees import Types
from mxfp.attention._centers import Centers, centered, shifts_of
from mxfp.attention._sharding import (
    BATCH,
    HEADS,
    center_labels,
    labels,
    sharded_like,
    token_labels,
    visibility_labels,
)
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import ampere, cudnn, hopper, reference, tiled
from mxfp.attention.backends.packing import Pieces
from mxfp.attention.backends.protocol import AttentionProblem, PageTable, Solution, Span, Visibility

_BACKENDS = hopper.BACKEND, ampere.BACKEND, cudnn.BACKEND, tiled.BACKEND, reference.BACKEND
ATTENTION = Operation("attention", Primitive("attention"), _BACKENDS)
attention_gradients_p = Primitive("attention_gradients")
# While `explain` traces a call, its route is noted here.
observer = contextvars.ContextVar[list[Any] | None]("observer", default=None)


class Operands(NamedTuple):
    """As in `AttentionProblem`, but q, k and v are floats, QTensors or a cache's Tokens."""

    q: Any
    k: Any
    v: Any
    bias: jax.Array | None
    sinks: jax.Array | None
    visibility: Visibility
    centers: Centers


def _before_rounding(operands: Operands, scale: float) -> Operands:
    """Does what the centers need of the floats, unless that is left for a kernel."""
    q, k, centers, shifts = operands.q, operands.k, operands.centers, None
    if isinstance(q, Tokens):
        return operands
    if centers.pending:
        k = sharded_like(k, centered, k, centers.firsts)
    if centers.vectors is not None:
        shifts = sharded_like(q, functools.partial(shifts_of, scale=scale), q, centers.vectors).mT
    return operands._replace(k=k, centers=Centers(vectors=centers.vectors, shifts=shifts))


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about a call that is known while tracing.

    Attributes:
      may_fold: q, k and v are floats, and a kernel may round them under scales of its own.
    """

    query_format: Format | None
    format: Format | None
    scale: float
    softcap: float | None
    value_dim: int
    backend: str
    placement: Placement
    precise: bool
    may_fold: bool = False

    def problem(self, operands: Operands) -> AttentionProblem:
        """With each token quantized by itself."""
        encoder = "auto" if self.backend == "auto" else ATTENTION[self.backend].encoder

        def tokens(x: Any, format: Format | None) -> Any:
            is_ready = x is None or isinstance(x, Tokens)
            return x if is_ready else Tokens.of(x, format, self.placement, encoder)

        operands = _before_rounding(operands, self.scale)
        q = tokens(operands.q, self.query_format)
        k, v = (tokens(x, self.format) for x in (operands.k, operands.v))
        in_kernel = self.format if self.may_fold and not self.precise else None
        if k.head_major and isinstance(operands.q, jax.Array):
            in_kernel = self.query_format
        settings = in_kernel, self.precise, self.scale, self.softcap, self.value_dim, q.dtype
        _, _, _, bias, sinks, visibility, centers = operands
        return AttentionProblem(q, k, v, bias, sinks, visibility, centers, *settings)

    def route(self, operands: Operands) -> Route:
        problem = jax.eval_shape(self.problem, Types.of(operands).tree)
        return ATTENTION.route(problem, self.placement, self.backend)


def _arrays(problem: AttentionProblem) -> Operands:
    return Operands(*(getattr(problem, name) for name in Operands._fields))


def _with_new_tokens(fn: Callable[[Any], Any], operands: Operands) -> Operands:
    """Applies `fn` to q, and to k and v unless they are stored."""
    names = "q" if isinstance(operands.k, Tokens) and operands.k.head_major else "qkv"
    return operands._replace(**{name: fn(getattr(operands, name)) for name in names})


def _labels(operands: Operands) -> Operands:
    q, k, v, bias, sinks, visibility, centers = operands
    others = labels(bias, "bn"), labels(sinks, "n"), visibility_labels(visibility)
    return Operands(
        token_labels(q), token_labels(k), token_labels(v), *others, center_labels(centers)
    )


class _OnShard(Run):
    def problem(self, arrays: tuple[Any, ...], is_prepared: bool) -> AttentionProblem:
        """Rounds floats that were left for a kernel, unless what runs `is_prepared` for them."""
        operands, expected = Operands(*arrays), self.route.problem.tree
        in_kernel = None if operands.q.format else expected.quantize_in_kernel
        if in_kernel and not is_prepared:
            rounded = functools.partial(
                Tokens.of, format=in_kernel, placement=self.route.placement, backend="reference"
            )
            floats = _before_rounding(_with_new_tokens(Tokens.tensor, operands), expected.scale)
            operands, in_kernel = _with_new_tokens(rounded, floats), None
        return dataclasses.replace(expected, **operands._asdict(), quantize_in_kernel=in_kernel)


class _Attend(_OnShard, LayerRun):
    """The forward pass on a shard."""

    @jax.named_scope("attention")
    def __call__(self, shard: Shard, *arrays: Any) -> Solution:
        choice = self.route.choice(shard)
        return choice.run(self.problem(arrays, choice.method.prepared))


def _onto_slots(stored: Tokens, pages: PageTable, gradient: jax.Array) -> jax.Array:
    """Sums a gradient [B, S, K, H] in each row's keys into one in the storage."""
    rows = len(stored.values)
    zeros = jnp.zeros((rows, stored.length, *gradient.shape[2:]), gradient.dtype)
    row = iota(len(gradient))[:, None] % rows
    return zeros.at[row, pages.slots(Span(0, pages.length))].add(gradient)


class _Differentiate(_OnShard):
    """The backward pass on a shard. Its gradients pass straight through the rounding."""

    @jax.named_scope("attention_gradients")
    def __call__(self, shard: Shard, solution: Solution, cotangent: jax.Array, *arrays: Any) -> Any:
        choice, is_stored = self.route.choice(shard), Operands(*arrays).k.head_major
        problem = self.problem(arrays, choice.method.prepared and not is_stored)
        out, cotangent = (problem.visibility.fill_invalid(x, 0) for x in (solution.out, cotangent))
        solution = solution._replace(out=out)
        if pieces := Pieces.evenly(problem) if problem.is_packed else None:
            solution = Solution(pieces.cut(solution.out), pieces.cut(solution.lse, 2))
            problem, cotangent = pieces.as_rows(problem), pieces.cut(cotangent)
        q, k, v, bias = choice.backend.gradients(problem, choice.target, solution, cotangent)
        if pieces:
            q = pieces.join(q, jnp.zeros((*out.shape[:3], q.shape[3]), q.dtype))
        if problem.v is None:
            k, v = k.at[..., : problem.value_dim].add(v), None
        if pages := problem.visibility.pages:
            k, v = jax.tree.map(functools.partial(_onto_slots, problem.k, pages), (k, v))
        if is_stored:
            k, v = jax.tree.map(lambda x: x.swapaxes(1, 2), (k, v))
        sinks = None
        if problem.sinks is not None:
            terms = solution.shares_of(problem.sinks) * solution.row_term(cotangent)
            sinks = -terms.sum(axis=(0, 2))
        return q, k, v, bias, sinks


class _Static(NamedTuple):
    """`specs` shard the gradients in q, k, v, the bias and the sinks over Explicit mesh axes."""

    call: Call
    route: Route
    specs: tuple[jax.P | None, ...]
    is_frozen: tuple[bool, ...]  # Whether q, k and v were quantized already.


def _solved(static: _Static, operands: Operands) -> tuple[Operands, Solution]:
    call, route, (q, k, v) = static.call, static.route, first_order_only(operands[:3])
    operands, results = operands._replace(q=q, k=k, v=v), _solution_type(call, operands.q)
    if route.choice().method.prepared:
        operands = _with_new_tokens(Tokens.holding, operands)
    arrays = _arrays(call.problem(operands))
    return arrays, _Attend(route).bind(arrays, _labels(arrays), results)


def _forward(static: _Static, operands: Operands) -> tuple[jax.Array, Any]:
    arrays, solution = _solved(static, operands)
    if static.route.choice().backend.opaque:
        solution = remat.prevent_duplication(solution)
    return solution.out, (arrays, solution)


def _solution_type(call: Call, q: Any) -> Any:
    (batch, length, heads, _), spec = q.shape, meshes.as_partition_spec(meshes.spec_of(q)[:3])
    names = Labels((BATCH, None, HEADS, None))
    out = Result((batch, length, heads, call.value_dim), q.dtype, names, spec)
    lse = Result((batch, heads, length), np.dtype(np.float32), Labels((BATCH, HEADS, None)))
    return Solution(out, lse)  # type: ignore[arg-type]


def _gradient_type(x: Any, names: Any, spec: jax.P | None) -> Result | None:
    if x is None:
        return None
    shape = (*x.values.shape[:3], x.dim) if isinstance(x, Tokens) else x.shape
    return Result(shape, x.dtype, jax.tree.leaves(names)[0], spec)


def _backward(static: _Static, saved: Any, cotangent: jax.Array) -> Any:
    (arrays, solution), names = saved, _labels(saved[0])
    solution_labels = Solution(labels(solution.out, "b.n"), labels(solution.lse, "bn"))
    *gradients, bias, sinks = attention_gradients_p(
        _Differentiate(static.route),
        (solution, cotangent, *arrays),
        (solution_labels, solution_labels.out, *names),
        tuple(map(_gradient_type, arrays, names, static.specs)),
        summed=(BATCH, HEADS),
    )

    def as_given(gradient: Any, tokens: Tokens | None, is_frozen: bool) -> Any:
        if tokens is None or is_frozen:
            return None
        return dataclasses.replace(tokens, values=gradient) if tokens.head_major else gradient

    q, k, v = map(as_given, gradients, arrays, static.is_frozen)
    return (Operands(q, k, v, bias, sinks, None, None),)  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(static: _Static, operands: Operands) -> jax.Array:
    return _solved(static, operands)[1].out


_differentiable.defvjp(_forward, _backward)


@jax.jit(static_argnums=0)
def quantized_attention(call: Call, operands: Operands) -> jax.Array:
    q, k = operands[:2]
    if 0 in (*q.shape[:3], call.value_dim, k.length if isinstance(k, Tokens) else k.shape[1]):
        return meshes.zeros(
            (*q.shape[:3], call.value_dim), q.dtype, _solution_type(call, q).out.spec, operands
        )
    specs = tuple(None if x is None else meshes.cotangent_spec(x) for x in operands[:5])
    is_frozen = tuple(isinstance(x, QTensor | Tokens) and bool(x.format) for x in operands[:3])
    static = _Static(call, call.route(operands), specs, is_frozen)
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    return _differentiable(static, _compat.vary_like(operands, operands))


def solve(call: Call, operands: Operands) -> jax.Array:
    ATTENTION.check(call.backend)
    if (seen := observer.get()) is not None:
        seen.append(call.route(operands))
    return quantized_attention(call, operands)
