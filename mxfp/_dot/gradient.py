"""The three GEMMs of a quantized dot: the product and its two gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from mxfp import _compat
from mxfp._dot import dispatch
from mxfp._dot.axes import Axes, to_operand
from mxfp._dot.recipes import Recipe
from mxfp._numerics.formats import Quantizer
from mxfp._numerics.noise import derive_seed
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import Placement
from mxfp.backends.problem import Operand, Problem

Tensor: TypeAlias = jax.Array | QTensor


@dataclasses.dataclass(frozen=True)
class Dot:
    """Everything about a call that is known while tracing."""

    axes: tuple[Axes, Axes]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[np.dtype, np.dtype]
    out_dtype: np.dtype
    recipe: Recipe
    highest: bool
    backend: str
    placement: Placement

    @property
    def out_shape(self) -> tuple[int, ...]:
        (lhs, rhs), (lhs_shape, rhs_shape) = self.axes, self.shapes
        return (*(lhs_shape[i] for i in lhs.batch + lhs.free), *(rhs_shape[i] for i in rhs.free))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shapes[0] + self.shapes[1]

    def problem(self, lhs: Operand, rhs: Operand, out_dtype: np.dtype) -> Problem:
        fast = self.recipe.fast_accumulate and not self.highest
        return Problem(lhs, rhs, out_dtype, self.highest, fast)

    def forward_problem(self, lhs: Tensor, rhs: Tensor, key: jax.Array | None = None) -> Problem:
        left, right = (
            with_quantizer(
                x, self.axes[side], self.recipe.forward[side], None, (key, (lhs, rhs), side)
            )
            for side, x in enumerate((lhs, rhs))
        )
        return self.problem(left, right, self.out_dtype)


def with_quantizer(
    x: Tensor, axes: Axes, quantizer: Quantizer | None, hadamard: int | None, entropy: Any
) -> Operand:
    """`x` with its instructions. `entropy` is the arguments of `derive_seed`."""
    operand = to_operand(x, axes, quantizer)
    if operand.quantizer is not None and operand.quantizer.stochastic:
        operand = dataclasses.replace(operand, seed=derive_seed(*entropy))
    return operand if hadamard is None else operand.with_hadamard(hadamard)


def first_order(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes differentiating `fn(static, *arrays)`, a rule of a custom VJP, an error."""
    wrapped: Any = jax.custom_jvp(fn, nondiff_argnums=(0,))

    @wrapped.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            "A quantized dot has a first derivative, in reverse mode, and no second one. "
            "Use lax.dot_general where a gradient is differentiated again."
        )

    return wrapped


def unwrap_primals(primals: Any) -> Any:
    """The values that a forward rule was given, once no QTensor is found to want a gradient."""
    for name, primal in zip(("lhs", "rhs"), primals, strict=False):
        leaves = jax.tree.leaves(primal, is_leaf=lambda leaf: isinstance(leaf, CustomVJPPrimal))
        if isinstance(primal, QTensor) and any(leaf.perturbed for leaf in leaves):
            raise TypeError(
                f"{name} is a {primal.format} QTensor, which is frozen, but a gradient in it was "
                "asked for. Keep it out of grad's arguments, or pass the float array to train it."
            )
    return jax.custom_derivatives.custom_vjp_primal_tree_values(primals)


def _solve(dot: Dot, problem: Problem) -> jax.Array:
    return dispatch.solve(problem, dot.placement, dot.backend).reshape(dot.out_shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None) -> jax.Array:
    return _solve(dot, dot.forward_problem(lhs, rhs, key))


def _trains_on_kernels(dot: Dot) -> bool:
    entries = dot.recipe.forward + dot.recipe.grad_input + dot.recipe.grad_weight
    return dispatch.kernels_take(entries, dot.highest, dot.placement, dot.backend)


@first_order
def _forward(dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None) -> tuple[jax.Array, Any]:
    """The product, and each operand as the other's gradient needs it.

    JAX keeps one residual tree for a trace, whichever operands it is later differentiated
    in. So both are saved, and XLA drops what no gradient uses.
    """
    recipe, problem = dot.recipe, dot.forward_problem(lhs, rhs, key)
    instructions = (recipe.grad_weight[0], recipe.hadamard), (recipe.grad_input[1], None)
    now, saved = [problem.lhs, problem.rhs], list[Operand | QTensor | None]([None, None])
    for side, (x, other) in enumerate(((lhs, rhs), (rhs, lhs))):
        if isinstance(other, QTensor):
            continue
        if isinstance(x, QTensor):
            saved[side] = x
            continue
        later = with_quantizer(x, dot.axes[side].swapped, *instructions[side], (key, x, 2 + side))
        if _trains_on_kernels(dot):
            now[side], saved[side] = dispatch.prepare(now[side], later, dot.placement, dot.backend)
        else:
            # The partitioner loses a sharding in packed bytes, and gathers to recover.
            saved[side] = later.stored(
                pack=dot.backend == "hopper" or not dot.placement.partitioned
            )
    # The cotangent's noise follows the operands as given: their saved forms vary with the route.
    is_noisy = any(q and q.stochastic for q in (recipe.grad_input[0], recipe.grad_weight[1]))
    fingerprint = derive_seed(key, (lhs, rhs)) if is_noisy else None
    return _solve(dot, dot.problem(now[0], now[1], dot.out_dtype)), (*saved, fingerprint)


def _gradient(dot: Dot, side: int, cotangent: Operand, saved: Operand | QTensor) -> jax.Array:
    """The gradient in operand `side`, computed the way round that it lies in memory."""
    if isinstance(saved, QTensor):
        saved = to_operand(saved, dot.axes[1 - side].swapped, None)
    axes, operands = dot.axes[side], (cotangent, saved)
    if axes.transposed:
        axes, operands = axes.swapped, (saved, cotangent)
    problem = dot.problem(*operands, dot.dtypes[side])
    # A recipe or a frozen weight can leave a gradient GEMM unquantized, whatever runs forward.
    backend = dot.backend if len(problem.formats) == 2 else "reference"
    return axes.unflatten(dispatch.solve(problem, dot.placement, backend), dot.shapes[side])


@first_order
def _backward(dot: Dot, residuals: Any, cotangent: jax.Array) -> tuple[Any, Any]:
    (saved_lhs, saved_rhs, fingerprint), recipe = residuals, dot.recipe
    batch, m, _ = dot.axes[0].sizes(dot.shapes[0])
    flat, axes = cotangent.reshape(batch, m, -1), dot.axes[0].of_cotangent(dot.axes[1])
    hadamard = None if isinstance(saved_lhs, QTensor) else recipe.hadamard
    data = flat, fingerprint
    along_n = with_quantizer(flat, axes, recipe.grad_input[0], None, (None, data, 4))
    along_m = with_quantizer(flat, axes.swapped, recipe.grad_weight[1], hadamard, (None, data, 5))
    if (
        _trains_on_kernels(dot)
        and isinstance(saved_lhs, Operand)
        and isinstance(saved_rhs, Operand)
    ):
        along_n, along_m = dispatch.prepare(along_n, along_m, dot.placement, dot.backend)
    return (
        None if saved_rhs is None else _gradient(dot, 0, along_n, saved_rhs),
        None if saved_lhs is None else _gradient(dot, 1, along_m, saved_lhs),
    )


def define_gradient(
    product: Any, forward: Callable[..., Any], backward: Callable[..., Any]
) -> None:
    """Gives a custom VJP of `(static, lhs, rhs, extras)` rules that see only plain values."""

    def forward_rule(static: Any, *primals: Any) -> Any:
        return forward(static, *unwrap_primals(primals))

    def backward_rule(static: Any, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        is_zero = isinstance(cotangent, SymbolicZero)
        return *((None, None) if is_zero else backward(static, residuals, cotangent)), None

    product.defvjp(forward_rule, backward_rule, symbolic_zeros=True)


define_gradient(_product, _forward, _backward)


@jax.jit(static_argnums=0)
def quantized_product(dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None) -> jax.Array:
    """The differentiable product."""
    if dot.is_empty:
        return _compat.vary_like(jnp.zeros(dot.out_shape, dot.out_dtype), (lhs, rhs))
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    lhs, rhs = _compat.vary_like((lhs, rhs), (lhs, rhs, key))
    return _product(dot, lhs, rhs, key)
