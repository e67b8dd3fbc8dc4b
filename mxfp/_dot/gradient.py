"""The stages of a dot: `quantize` each operand, `multiply`, and attach the gradients `with_vjp`.

`quantized_product` puts them together in the plain way. A pass may put them together in another.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
from mxfp._dot.axes import Axes
from mxfp._dot.epilogue import multiply_then
from mxfp._dot.operands import Use, quantize_for
from mxfp._dot.plan import Dot, Options, Step, Tensor
from mxfp._dot.residual import Residual
from mxfp._jaxpr.tags import tag
from mxfp._numerics import rounding
from mxfp._numerics.noise import derive_seed, sample
from mxfp._numerics.producers import CAST, Operation, Produced, Producer, Taken, value_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp.backends.groups import Groups
from mxfp.backends.problem import Epilogue
from mxfp.backends.xla.reference import exact_dtype

# It tags a value in each `jit` of a dot's own, so that a wrapper leaves all in there alone.
OWN_DOT = "mxfp.quantized_dot"


class Quantized(NamedTuple):
    """An operand, as the product reads it, and as it is saved for the other operand's gradient."""

    now: Residual
    saved: Residual | QTensor | Taken | None = None


class Operands(NamedTuple):
    """A dot's arrays. Only a ragged one has group `sizes`.

    Attributes:
      ready: the fields of rhs's `Quantized` that are made already, and so not from its floats.
    """

    lhs: Tensor | Produced | Taken
    rhs: Tensor | Produced
    key: jax.Array | None = None
    sizes: jax.Array | None = None
    ready: tuple[Residual | None, Residual | None] = (None, None)


# `forward(dot, operands, save, *given)` is the product, and both operands as they are saved.
Forward: TypeAlias = Callable[..., tuple[jax.Array, Sequence[Quantized]]]


def in_dtype(weight: Tensor, dtype: np.dtype) -> Tensor | Produced:
    """A cast that the quantizing kernel can make for itself."""
    if isinstance(weight, QTensor) or weight.dtype == dtype:
        return weight
    return Produced.by(Producer((Operation(CAST, (0,), dtype),)), weight)


def _is_noisy(use: Use) -> bool:
    return use.quantizer is not None and use.quantizer.stochastic


def _seed(key: jax.Array | None, data: Any, salt: int = 0) -> jax.Array:
    return derive_seed(key, jax.tree.map(sample, data), salt)


def _quantize(
    name: str,
    x: Tensor | Produced | Taken,
    jobs: Sequence[tuple[Use, Any]],
    sizes: jax.Array | None,
    amaxes: Sequence[jax.Array | None],
) -> list[Residual]:
    """`x` for each use. Each comes with the arguments of `derive_seed`."""
    with jax.named_scope(f"quantize_{name}"):
        if isinstance(x, QTensor):
            return [Residual.of(x, use.axes) for use, _ in jobs]
        seeds = [_seed(*entropy) if _is_noisy(use) else None for use, entropy in jobs]
        return quantize_for(x, [use for use, _ in jobs], seeds, sizes, amaxes)


def _used(tokens: Any, axes: Axes, sizes: jax.Array | None) -> Any:
    """What lies past a ragged dot's last group must not seed the noise."""
    if sizes is None or isinstance(tokens, QTensor):
        return tokens
    return Groups(sizes, tokens.shape[axes.free[0]]).masked(tokens, axes.free[0])


def _entropy(dot: Dot, operands: Operands) -> list[Any]:
    return [_used(value_of(operands.lhs), dot.axes[0], operands.sizes), value_of(operands.rhs)]


def _weight_amax(dot: Dot, weight: jax.Array) -> jax.Array:
    """Each row's largest magnitude. Under a name, it can be saved where all else is recomputed."""
    amax = jnp.abs(lax.stop_gradient(weight)).max(dot.axes[1].contracted, keepdims=True)
    return checkpoint_name(rounding.widen(amax), remat.AMAX)


def quantize(
    dot: Dot, operands: Operands, side: int, save: bool = False, later_amax: jax.Array | None = None
) -> Quantized:
    """One operand for the product, and if `save`, for the other's gradient too.

    JAX keeps one residual tree for a trace, whichever operands it is later differentiated in. So
    both are saved, and what no gradient uses is dropped later. `later_amax` is for the saved form.
    """
    x, values = (operands.lhs, operands.rhs)[side], _entropy(dot, operands)
    jobs: list[tuple[Use, Any]] = [(dot.forward.uses[side], (operands.key, values, side))]
    later = dot.gradients[1 - side] if save else None
    is_reused = dot.options.recipe.straight_through and jobs[0][0].changes_values
    # These take less memory as they are, so the backward pass rounds them.
    as_given = x if later and isinstance(x, (QTensor, Taken)) else None
    if later and as_given is None and not is_reused:
        jobs.append((later.uses[1], (operands.key, values[side], 2 + side)))
    amax = _weight_amax(dot, values[1]) if save and side and dot.measures_weight else None
    now, *others = _quantize(("lhs", "rhs")[side], x, jobs, operands.sizes, [amax, later_amax])
    if later and is_reused:  # Its blocks run across the gradient's K, so it is dequantized.
        others = [
            dataclasses.replace(now, read_as=now.axes.swapped, decodes_to=later.uses[1].decodes_to)
        ]
    saved = checkpoint_name(others[0], remat.OPERANDS[side]) if others else as_given
    ready = operands.ready if side else (None, None)
    return Quantized(ready[0] or now, ready[1] or saved)


def multiply(dot: Dot, lhs: Quantized, rhs: Quantized, sizes: jax.Array | None) -> jax.Array:
    return dot.forward.multiply(lhs.now, rhs.now, sizes)


def quantize_and_multiply(
    dot: Dot, operands: Operands, save: bool
) -> tuple[jax.Array, Sequence[Quantized]]:
    """The plain `Forward`."""
    lhs, rhs = (quantize(dot, operands, side, save) for side in (0, 1))
    return multiply(dot, lhs, rhs, operands.sizes), (lhs, rhs)


def joined(lhs: Tensor, rhs: Tensor, others: Operands) -> Operands:
    """`others` has None for an operand, unless a kernel makes that from other arrays."""
    return others._replace(lhs=others.lhs or lhs, rhs=others.rhs or rhs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    forward: Forward, dot: Dot, lhs: Tensor, rhs: Tensor, others: Operands, given: Sequence[Any]
) -> jax.Array:
    return forward(dot, joined(lhs, rhs, others), False, *given)[0]


def _leaves(tree: Any, kind: type) -> list[Any]:
    return jax.tree.leaves(tree, lambda x: isinstance(x, kind))


def read_primals(primals: Any, operands: dict[str, Any]) -> Any:
    """The values of a forward rule's arguments, among which are these named operands."""
    for name, operand in operands.items():
        packed = [q for q in _leaves(operand, QTensor) if isinstance(q, QTensor)]
        if frozen := [q for q in packed if any(x.perturbed for x in _leaves(q, CustomVJPPrimal))]:
            raise TypeError(
                f"{name} is a {frozen[0].format} QTensor, which is frozen, but a gradient in it "
                "was asked for. Keep it out of grad's arguments, or pass the float array to "
                "train it."
            )
    return jax.custom_derivatives.custom_vjp_primal_tree_values(primals)


def for_backward(
    dot: Dot, operands: Operands, product: jax.Array, quantized: Sequence[Quantized]
) -> tuple[jax.Array, Any]:
    """The product as a forward rule gives it, and the residuals that `gradients` takes."""
    if dot.forward.gemm.route.choice().backend.opaque:
        product = remat.prevent_duplication(product)
    product = remat.as_a_dot(product, len(dot.out_axes.batch))
    # The cotangent's noise follows the operands as given: their saved forms vary with the back end.
    is_noisy = any(_is_noisy(step.uses[0]) for step in dot.gradients if step)
    fingerprint = _seed(operands.key, _entropy(dot, operands)) if is_noisy else None
    return product, ([x.saved for x in quantized], fingerprint, operands.sizes)


def _forward_rule(forward: Forward, dot: Dot, *primals: Any) -> tuple[jax.Array, Any]:
    *arrays, given = read_primals(primals, {"lhs": primals[0], "rhs": primals[1]})
    operands = joined(*arrays)
    return for_backward(dot, operands, *forward(dot, operands, True, *given))


def _read_again(q: QTensor, use: Use, entropy: Any, sizes: jax.Array | None) -> Residual:
    """A packed operand, for the other's gradient."""
    q = lax.optimization_barrier(q)  # XLA would keep what the forward pass decoded until now.
    if use.quantizer is None:
        return Residual.of(q, use.axes, use.decodes_to)
    floats = q.dequantize(use.decodes_to or exact_dtype(q.format))
    return _quantize("rhs", floats, [(use, entropy)], sizes, ())[0]


@jax.jit(static_argnums=(0, 1), static_argnames="postpones")
def gradients(
    both: Sequence[Step | None],
    out_axes: Axes,
    residuals: Any,
    cotangent: jax.Array | Produced | Taken,
    amax: jax.Array | None = None,
    epilogue: Epilogue | None = None,
    postpones: bool = False,
) -> list[Any]:
    """In lhs and in rhs. `amax` is that of each of the cotangent's columns, if it is known.

    With an epilogue, its outputs take the place of the gradient in lhs. If it `postpones` that
    gradient, the two operands of its GEMM do.
    This is one function in the lowered program, however its dots computed their products.
    """
    (saved, fingerprint, sizes), results = residuals, list[Any]([None, None])
    cotangent = jax.tree.map(lambda x: tag(x, OWN_DOT), cotangent)
    entropy = _used(value_of(cotangent), out_axes, sizes), fingerprint
    steps = [(side, step) for side, step in enumerate(both) if step]
    jobs = [(step.uses[0], (None, entropy, 4 + side)) for side, step in steps]
    quantized = _quantize(
        "cotangent", cotangent, jobs, sizes, [amax if side else None for side, _ in steps]
    )
    for (side, step), rounded in zip(steps, quantized, strict=True):
        other = saved[1 - side]
        if isinstance(other, QTensor):
            other = _read_again(other, step.uses[1], (None, entropy, 6), sizes)
        elif isinstance(other, Taken):
            (other,) = _quantize("lhs", other, [(step.uses[1], (None, fingerprint))], sizes, ())
        if epilogue and not side:
            results[side] = multiply_then(step, rounded, other, sizes, epilogue)
        elif postpones and not side:
            results[side] = rounded, other
        else:
            results[side] = step.multiply(rounded, other, sizes)
    return results


def _backward_rule(_: Forward, dot: Dot, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    return *gradients(dot.gradients, dot.out_axes, residuals, cotangent), None, None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def differentiated(dot: Dot, operands: Operands) -> tuple[Any, Any, Operands]:
    """What the two gradients flow into, and the other arrays, as `joined` takes them."""
    lhs, rhs = operands.lhs, operands.rhs
    values = [value_of(lhs), value_of(rhs)]
    fused: Any = [x if f else None for x, f in zip((lhs, rhs), dot.producers, strict=True)]
    if isinstance(rhs, Produced) and dot.widens_gradient:
        (values[1],) = rhs.inputs
    fused = lax.stop_gradient(fused)
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    lhs, rhs = _compat.vary_like(values, operands)
    return lhs, rhs, operands._replace(lhs=fused[0], rhs=fused[1])


def with_vjp(forward: Forward, options: Options, operands: Operands, *given: Any) -> jax.Array:
    """The product that `forward` computes, with the gradients that the dot's plan says.

    No gradient flows into `given`, which are pytrees for `forward` alone.
    """
    dot = Dot.sharded(options, operands.lhs, operands.rhs)
    if dot.is_empty:
        return meshes.zeros(dot.out.shape, dot.out.dtype, dot.specs[2], operands)
    return tag(_product(forward, dot, *differentiated(dot, operands), given), OWN_DOT)


# Equal dots are traced once, and stay one function in the lowered program.
jitted_with_vjp = jax.jit(with_vjp, static_argnums=(0, 1))


@jax.jit(static_argnums=0)
def quantized_product(
    options: Options, lhs: Tensor, rhs: Tensor, key: jax.Array | None
) -> jax.Array:
    return with_vjp(quantize_and_multiply, options, Operands(lhs, rhs, key))
