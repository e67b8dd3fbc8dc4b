"""The one differentiable product, which runs a dot's plan forward and backward."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
from mxfp._dot.axes import Axes
from mxfp._dot.operands import Use, quantize_for
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._dot.residual import Residual
from mxfp._numerics import rounding
from mxfp._numerics.noise import derive_seed
from mxfp._numerics.producers import Produced, value_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp.backends.groups import Groups


class Extras(NamedTuple):
    """What is not differentiated.

    Attributes:
      produced: for each operand, what its kernel makes it from.
      ready: lhs for each of its uses, if it has been quantized for another dot.
      product: the result, if it has been computed with other dots'.
    """

    key: jax.Array | None
    group_sizes: jax.Array | None
    produced: tuple[Produced | None, ...] = (None, None)
    ready: list[Residual] | None = None
    product: jax.Array | None = None

    def operands(self, *given: Tensor) -> list[Any]:
        return [x if made is None else made for x, made in zip(given, self.produced, strict=True)]


_NO_EXTRAS = Extras(None, None)


def _is_noisy(use: Use) -> bool:
    return use.quantizer is not None and use.quantizer.stochastic


def _quantize(
    name: str,
    x: Tensor | Produced,
    jobs: Sequence[tuple[Use, Any]],
    sizes: jax.Array | None,
    amax: jax.Array | None = None,
) -> list[Residual]:
    """`x` for each use. Each comes with the arguments of `derive_seed`."""
    with jax.named_scope(f"quantize_{name}"):
        if isinstance(x, QTensor):
            return [Residual.of(x, use.axes) for use, _ in jobs]
        seeds = [derive_seed(*entropy) if _is_noisy(use) else None for use, entropy in jobs]
        return quantize_for(x, [use for use, _ in jobs], seeds, sizes, amax)


def _used(tokens: Any, axes: Axes, sizes: jax.Array | None) -> Any:
    """What lies past a ragged dot's last group must not seed the noise."""
    if sizes is None or isinstance(tokens, QTensor):
        return tokens
    return Groups(sizes, tokens.shape[axes.free[0]]).masked(tokens, axes.free[0])


def _entropy(dot: Dot, operands: Sequence[Any], sizes: jax.Array | None) -> list[Any]:
    lhs, rhs = map(value_of, operands)
    return [_used(lhs, dot.axes[0], sizes), rhs]


def _weight_amax(dot: Dot, weight: jax.Array) -> jax.Array:
    """Each row's largest magnitude. Under a name, it can be saved where all else is recomputed."""
    amax = jnp.abs(lax.stop_gradient(weight)).max(dot.axes[1].contracted, keepdims=True)
    return checkpoint_name(rounding.widen(amax), remat.AMAX)


def forward_operands(
    dot: Dot, lhs: Tensor, rhs: Tensor, extras: Extras = _NO_EXTRAS, save: bool = False
) -> tuple[list[Residual], list[Any]]:
    """The operands of the product, and if `save`, each as the other's gradient needs it.

    JAX keeps one residual tree for a trace, whichever operands it is later differentiated in. So
    both are saved, and what no gradient uses is dropped later.
    """
    (key, sizes, _, ready, _), now, saved = extras, [], list[Any]()
    operands = extras.operands(lhs, rhs)
    values = _entropy(dot, operands, sizes)
    for side, (name, x) in enumerate(zip(("lhs", "rhs"), operands, strict=True)):
        jobs: list[tuple[Use, Any]] = [(dot.forward.uses[side], (key, values, side))]
        later = dot.gradients[1 - side] if save else None
        is_reused = dot.options.recipe.straight_through and jobs[0][0].changes_values
        if later and not isinstance(x, QTensor) and not is_reused:
            jobs.append((later.uses[1], (key, values[side], 2 + side)))
        amax = _weight_amax(dot, values[1]) if save and side and dot.measures_weight else None
        if ready and not side:
            now.append(ready[0])
            saved.append(ready[1] if later else None)
            continue
        first, *others = _quantize(name, x, jobs, sizes, amax)
        now.append(first)
        if later and is_reused:  # Its blocks run across the gradient's K, so it is dequantized.
            others = [dataclasses.replace(first, read_as=first.axes.swapped)]
        others = checkpoint_name(others, remat.OPERANDS[side])
        saved.append(others[0] if others else x if later else None)
    return now, saved


def _multiply(dot: Dot, operands: list[Residual], extras: Extras) -> jax.Array:
    if extras.product is not None:
        return extras.product
    return dot.forward.multiply(operands[0], operands[1], extras.group_sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(dot: Dot, lhs: Tensor, rhs: Tensor, extras: Extras) -> jax.Array:
    return _multiply(dot, forward_operands(dot, lhs, rhs, extras)[0], extras)


def _forward_rule(dot: Dot, *primals: Any) -> tuple[jax.Array, Any]:
    for name, primal in zip(("lhs", "rhs"), primals, strict=False):
        leaves = jax.tree.leaves(primal, is_leaf=lambda leaf: isinstance(leaf, CustomVJPPrimal))
        if isinstance(primal, QTensor) and any(leaf.perturbed for leaf in leaves):
            raise TypeError(
                f"{name} is a {primal.format} QTensor, which is frozen, but a gradient in it was "
                "asked for. Keep it out of grad's arguments, or pass the float array to train it."
            )
    lhs, rhs, extras = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    operands, saved = forward_operands(dot, lhs, rhs, extras, save=True)
    product = _multiply(dot, operands, extras)
    if dot.forward.gemm.route.choice().backend.opaque:
        product = remat.prevent_duplication(product)
    product = remat.as_a_dot(product, len(dot.out_axes.batch))
    # The cotangent's noise follows the operands as given: their saved forms vary with the back end.
    is_noisy = any(_is_noisy(step.uses[0]) for step in dot.gradients if step)
    values = _entropy(dot, extras.operands(lhs, rhs), extras.group_sizes)
    fingerprint = derive_seed(extras.key, values) if is_noisy else None
    return product, (saved, fingerprint, extras.group_sizes)


def _backward_rule(dot: Dot, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    (saved, fingerprint, sizes), gradients = residuals, list[Any]([None, None])
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    entropy = _used(cotangent, dot.out_axes, sizes), fingerprint
    steps = [(side, step) for side, step in enumerate(dot.gradients) if step]
    jobs = [(step.uses[0], (None, entropy, 4 + side)) for side, step in steps]
    for (side, step), rounded in zip(
        steps, _quantize("cotangent", cotangent, jobs, sizes), strict=True
    ):
        other = saved[1 - side]
        other = Residual.of(other, step.uses[1].axes) if isinstance(other, QTensor) else other
        gradients[side] = step.multiply(rounded, other, sizes)
    return *gradients, None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@jax.jit(static_argnums=0)
def quantized_product(
    options: Options,
    lhs: Tensor | Produced,
    rhs: Tensor | Produced,
    key: jax.Array | None,
    sizes: jax.Array | None,
    ready: list[Residual] | None = None,
    product: jax.Array | None = None,
) -> jax.Array:
    """The product of a dot, or with group `sizes`, of a ragged dot."""
    values, arrays = [value_of(lhs), value_of(rhs)], (lhs, rhs, key, sizes)
    dot = Dot.of(options, lhs, rhs).sharded_like(*values)
    if dot.is_empty:
        return meshes.zeros(dot.out.shape, dot.out.dtype, dot.specs[2], arrays)
    fused: Any = tuple(x if f else None for x, f in zip((lhs, rhs), dot.producers, strict=True))
    if isinstance(rhs, Produced) and dot.widens_gradient:
        (values[1],) = rhs.inputs
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    lhs, rhs = _compat.vary_like(values, arrays)
    return _product(dot, lhs, rhs, Extras(key, sizes, lax.stop_gradient(fused), ready, product))
