"""The three GEMMs of a quantized dot: the product and its two gradients."""

import dataclasses
import functools
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from mxfp import _compat, _dispatch
from mxfp._axes import CANONICAL, Axes, to_operand
from mxfp._devices import Placement
from mxfp._formats import Quantizer
from mxfp._noise import derive_key, hadamard_transform
from mxfp._qtensor import QTensor
from mxfp._recipes import Recipe
from mxfp.backends.protocol import Operand, Problem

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

    def forward_operands(self, lhs: Tensor, rhs: Tensor) -> tuple[Operand, Operand]:
        first, second = map(to_operand, (lhs, rhs), self.axes, self.recipe.forward)
        return first, second


def _quantize_now(
    dot: Dot, operand: Operand, key: jax.Array | None, salt: int, *seeds: Any
) -> Operand:
    """Quantizes ahead of the back end. Without `key`, noise is drawn from the data and `seeds`."""
    x, quantizer = operand.data, operand.quantizer
    if quantizer is None:
        return operand
    key = derive_key(key, salt, (x, seeds)) if quantizer.stochastic else None
    name = "auto" if dot.backend in ("auto", "hopper") else "reference"
    q = _dispatch.quantize(x, key, quantizer, -1, dot.placement, name, operand.transposed)
    return Operand(q)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _gemm(
    dot: Dot,
    out_dtype: np.dtype,
    index: int,
    operands: tuple[Operand, Operand],
    key: jax.Array | None,
) -> jax.Array:
    """GEMM number `index`, where 0 is the forward one."""
    lhs, rhs = (
        _quantize_now(dot, operand, key, 2 * index + side, operands[1 - side])
        if operand.quantizer is not None and operand.quantizer.stochastic
        else operand
        for side, operand in enumerate(operands)
    )
    problem = dot.problem(lhs, rhs, out_dtype)
    # A recipe or a frozen weight can leave a gradient GEMM unquantized, whatever runs forward.
    backend = "reference" if index and len(problem.formats) < 2 else dot.backend
    return _dispatch.solve(problem, dot.placement, backend)


@_gemm.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "quantized_dot has a first derivative, in reverse mode, and no second one. "
        "Use lax.dot_general where a gradient is differentiated again."
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None) -> jax.Array:
    return _gemm(dot, dot.out_dtype, 0, dot.forward_operands(lhs, rhs), key).reshape(dot.out_shape)


def _rotated(operand: Operand, width: int | None) -> Operand:
    if width is None:
        return operand
    assert not isinstance(operand.data, QTensor)
    return Operand(hadamard_transform(operand.data, width), operand.quantizer)


def _save(
    dot: Dot, x: Tensor, side: int, quantizer: Quantizer | None, hadamard: int | None, key: Any
) -> Operand | QTensor:
    """What the gradient in the other operand needs of `x`, in as few bytes as the recipe allows."""
    if isinstance(x, QTensor):
        return x
    operand = _rotated(to_operand(x, dot.axes[side].swapped, quantizer), hadamard)
    return _quantize_now(dot, operand, key, 6 + side)


def _check_frozen(name: str, primal: Any) -> None:
    leaves = jax.tree.leaves(primal, is_leaf=lambda leaf: isinstance(leaf, CustomVJPPrimal))
    if isinstance(primal, QTensor) and any(leaf.perturbed for leaf in leaves):
        raise TypeError(
            f"{name} is a {primal.format} QTensor, which is frozen, but a gradient in it was asked "
            "for. Keep it out of grad's arguments, or pass the float array to train it."
        )


def _product_forward(dot: Dot, *primals: Any) -> tuple[jax.Array, Any]:
    _check_frozen("lhs", primals[0])
    _check_frozen("rhs", primals[1])
    lhs, rhs, key = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    # JAX keeps one residual tree for a trace, whichever operands it is later differentiated
    # in. So both are saved, and XLA drops what no gradient uses.
    recipe, saved_lhs, saved_rhs = dot.recipe, None, None
    if not isinstance(rhs, QTensor):
        saved_lhs = _save(dot, lhs, 0, recipe.grad_weight[0], recipe.hadamard, key)
    if not isinstance(lhs, QTensor):
        saved_rhs = _save(dot, rhs, 1, recipe.grad_input[1], None, key)
    return _product.fun(dot, lhs, rhs, key), (saved_lhs, saved_rhs, key)


def _gradient(
    dot: Dot, side: int, cotangent: Operand, saved: Operand | QTensor, key: jax.Array | None
) -> jax.Array:
    """The gradient in operand `side`, computed the way round that it lies in memory."""
    if isinstance(saved, QTensor):
        saved = to_operand(saved, dot.axes[1 - side].swapped, None)
    axes, operands = dot.axes[side], (cotangent, saved)
    if axes.transposed:
        axes, operands = axes.swapped, (saved, cotangent)
    return axes.unflatten(_gemm(dot, dot.dtypes[side], 1 + side, operands, key), dot.shapes[side])


def _product_backward(dot: Dot, residuals: Any, cotangent: jax.Array) -> tuple[Any, Any, None]:
    (saved_lhs, saved_rhs, key), recipe = residuals, dot.recipe
    grad_lhs = grad_rhs = None
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    batch, m, _ = dot.axes[0].sizes(dot.shapes[0])
    cotangent = cotangent.reshape(batch, m, -1)
    if saved_rhs is not None:
        along_n = to_operand(cotangent, CANONICAL, recipe.grad_input[0])
        grad_lhs = _gradient(dot, 0, along_n, saved_rhs, key)
    if saved_lhs is not None:
        along_m = to_operand(cotangent, CANONICAL.swapped, recipe.grad_weight[1])
        hadamard = None if isinstance(saved_lhs, QTensor) else recipe.hadamard
        grad_rhs = _gradient(dot, 1, _rotated(along_m, hadamard), saved_lhs, key)
    return grad_lhs, grad_rhs, None


_product.defvjp(_product_forward, _product_backward, symbolic_zeros=True)


@jax.jit(static_argnums=0)
def quantized_product(dot: Dot, lhs: Tensor, rhs: Tensor, key: jax.Array | None) -> jax.Array:
    """The differentiable product."""
    if dot.is_empty:
        return _compat.vary_like(jnp.zeros(dot.out_shape, dot.out_dtype), (lhs, rhs))
    # Under shard_map, the transpose of this cast sums a replicated operand's gradient.
    lhs, rhs = _compat.vary_like((lhs, rhs), (lhs, rhs, key))
    return _product(dot, lhs, rhs, key)
