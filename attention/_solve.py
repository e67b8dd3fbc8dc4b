"""Quantizes, routes and differentiates a call of attention."""

import contextvars
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp import _compat
from mxfp._numerics.formats import Format
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import Placement
from mxfp._routing.router import Router, on_kernels
from mxfp._sharding import meshes
from mxfp.attention._sharding import Shards
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import hopper, reference, tiled
from mxfp.attention.backends.protocol import Problem, Visibility

ATTENTION = Router("attention", (hopper.BACKEND, tiled.BACKEND, reference.BACKEND))
# While `explain` traces a call, its arguments are noted here.
observer = contextvars.ContextVar[list[Any] | None]("observer", default=None)


class Operands(NamedTuple):
    """As in `Problem`, but q, k and v are floats, QTensors or a cache's Tokens."""

    q: Any
    k: Any
    v: Any
    bias: jax.Array | None
    sinks: jax.Array | None
    visibility: Visibility


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about a call that is known while tracing.

    Attributes:
      may_fold: q, k and v are floats, and a kernel may share scales between their tokens.
    """

    query_format: Format | None
    format: Format | None
    scale: float
    softcap: float | None
    value_dim: int
    backend: str
    placement: Placement
    may_fold: bool = False

    def problem(self, operands: Operands) -> Problem:
        def tokens(x: Any, format: Format | None) -> Any:
            is_ready = x is None or isinstance(x, Tokens)
            return x if is_ready else Tokens.of(x, format, self.placement, self.backend)

        q, k, v = map(tokens, operands[:3], (self.query_format, self.format, self.format))
        settings = self.may_fold, self.scale, self.softcap, self.value_dim, q.dtype
        problem = Problem(q, k, v, operands.bias, operands.sinks, operands.visibility, *settings)
        if (
            self.may_fold
            and ATTENTION.choose(problem, self.placement, self.backend)[0] is hopper.BACKEND
        ):
            fold = functools.partial(hopper.fold, *operands[:3], self.format)
            q, k, v = on_kernels(
                fold, lambda: (problem.q, problem.k, problem.v), self.placement, self.backend
            )
        return dataclasses.replace(problem, q=q, k=k, v=v)


def _forward(call: Call, frozen: tuple[bool, ...], operands: Operands) -> tuple[jax.Array, Any]:
    problem = call.problem(operands)
    solution = ATTENTION.run(problem, call.placement, call.backend)
    return solution.out, (problem, solution)


def _backward(call: Call, frozen: tuple[bool, ...], saved: Any, cotangent: jax.Array) -> Any:
    """The gradients in the dequantized operands pass straight through the rounding."""
    problem, solution = saved

    def step(backend: Any) -> Any:
        return functools.partial(backend.gradients, solution=solution, cotangent=cotangent)

    q, k, v, bias = ATTENTION.run(problem, call.placement, call.backend, step)
    if problem.v is None:
        k, v = k.at[..., : problem.value_dim].add(v), None
    if problem.k.head_major:
        k, v = (
            tokens and dataclasses.replace(tokens, values=x.swapaxes(1, 2))
            for tokens, x in ((problem.k, k), (problem.v, v))
        )
    sinks = None
    if problem.sinks is not None:
        share = jnp.exp(problem.sinks[None, :, None] - solution.lse)
        sinks = -jnp.where(solution.lse == -jnp.inf, 0, share * solution.row_term(cotangent)).sum(
            axis=(0, 2)
        )
    q, k, v = (None if is_frozen else x for x, is_frozen in zip((q, k, v), frozen, strict=True))
    return (Operands(q, k, v, bias, sinks, None),)  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(call: Call, frozen: tuple[bool, ...], operands: Operands) -> jax.Array:
    return _forward(call, frozen, operands)[0]


_differentiable.defvjp(_forward, _backward)


def _on_one_device(call: Call, operands: Operands) -> jax.Array:
    q, k = operands[:2]
    if 0 in (*q.shape[:3], call.value_dim, k.length if isinstance(k, Tokens) else k.shape[1]):
        return _compat.vary_like(jnp.zeros((*q.shape[:3], call.value_dim), q.dtype), operands)
    frozen = tuple(isinstance(x, QTensor | Tokens) and x.format is not None for x in operands[:3])
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    return _differentiable(call, frozen, _compat.vary_like(operands, operands))


def _on_mesh(call: Call, operands: Operands) -> jax.Array:
    q, k, v, bias, sinks, visibility = operands
    is_cache = isinstance(k, Tokens)
    shards = Shards.of(call.placement.mesh, q, k.heads if is_cache else k.shape[2])
    specs = Operands(
        shards.specs(q, "b.n"),
        shards.specs(k, "bn" if is_cache else "b.n"),
        shards.specs(v, "bn" if is_cache else "b.n"),
        bias=shards.specs(bias, "bn"),
        sinks=shards.specs(sinks, "n"),
        visibility=dataclasses.replace(
            shards.specs(visibility, "b"),
            mask=shards.specs(visibility.mask, "bn"),
            blocks=shards.specs(visibility.blocks, "b.n"),
        ),
    )
    out_spec = jax.tree.leaves(specs.q)[0]
    out = shards.map(functools.partial(_on_one_device, call), (operands,), (specs,), out_spec)
    return jax.reshard(out, jax.NamedSharding(shards.mesh, jax.P(*meshes.spec_of(q)[:3])))


@jax.jit(static_argnums=0)
def quantized_attention(call: Call, operands: Operands) -> jax.Array:
    return (_on_mesh if call.placement.explicit else _on_one_device)(call, operands)


def solve(call: Call, operands: Operands) -> jax.Array:
    ATTENTION.check(call.backend)
    if (seen := observer.get()) is not None:
        seen.append(
            (call, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands))
        )
    return quantized_attention(call, operands)
