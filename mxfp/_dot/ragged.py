"""`quantized_ragged_dot`, by dequantizing around `lax.ragged_dot`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp import _compat
from mxfp._dot.axes import Axes, to_operand
from mxfp._dot.dispatch import check_backend
from mxfp._dot.gradient import Tensor, define_gradient, first_order, with_quantizer
from mxfp._dot.groups import Groups
from mxfp._dot.recipes import Recipe, RecipeLike, as_recipe
from mxfp._numerics.inputs import as_key, as_operand, result_dtype
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import DeviceLike, Placement
from mxfp._sharding import meshes
from mxfp.backends.problem import Operand

RAGGED_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
_RAGGED_CONTRACTION = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
_TOKENS, _EXPERTS = Axes((), (0,), (1,)), Axes((0,), (2,), (1,))


@dataclasses.dataclass(frozen=True)
class _Ragged:
    """Everything about a call that is known while tracing."""

    recipe: Recipe
    dtypes: tuple[np.dtype, np.dtype, np.dtype]  # Of lhs, rhs and the result.
    on_cpu: bool

    def values(self, operand: Operand) -> jax.Array:
        if operand.format is None:
            assert not isinstance(operand.data, QTensor)
            return operand.data
        return operand.quantized().dequantize(
            "bfloat16" if operand.format.scale == "e8m0" else "float32"
        )

    def multiply(
        self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, numbers: Any = RAGGED_ROWS
    ) -> jax.Array:
        narrow = lhs.dtype == rhs.dtype == jnp.bfloat16 and not self.on_cpu
        if not narrow:
            lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
        precision = lax.Precision.DEFAULT if narrow else lax.Precision.HIGHEST
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, jnp.float32)

    def by_rows(self, tokens: Operand, experts: Operand, sizes: jax.Array) -> jax.Array:
        product = self.multiply(self.values(tokens)[0], self.values(experts).mT, sizes)
        return _masked(product, sizes)

    def groups(self, sizes: jax.Array, rows: int) -> Groups:
        return Groups.aligned_for(sizes, rows, self.recipe.grad_weight, self.recipe.hadamard)


def _masked(x: jax.Array, sizes: jax.Array) -> jax.Array:
    """Zeros the rows that belong to no group."""
    return jnp.where(lax.broadcasted_iota(sizes.dtype, x.shape, 0) < sizes.sum(), x, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(call: _Ragged, lhs: Tensor, rhs: Tensor, extras: Any) -> jax.Array:
    (sizes, key), (first, second) = extras, call.recipe.forward
    lhs = lhs if isinstance(lhs, QTensor) else _masked(lhs, sizes)
    tokens = with_quantizer(lhs, _TOKENS, first, None, (key, (lhs, rhs), 0))
    experts = with_quantizer(rhs, _EXPERTS, second, None, (key, (lhs, rhs), 1))
    return call.by_rows(tokens, experts, sizes).astype(call.dtypes[2])


@first_order
def _forward(call: _Ragged, lhs: Tensor, rhs: Tensor, extras: Any) -> tuple[jax.Array, Any]:
    (sizes, key), recipe, saved_lhs = extras, call.recipe, None
    saved_rhs: Operand | QTensor | None = None
    if not isinstance(rhs, QTensor):
        x = lhs.dequantize("float32") if isinstance(lhs, QTensor) else lhs
        entry = None if isinstance(lhs, QTensor) else recipe.grad_weight[0]
        saved_lhs = call.groups(sizes, len(x)).quantize(x, entry, (key, x, 2))
    if isinstance(rhs, QTensor):
        saved_rhs = None if isinstance(lhs, QTensor) else rhs
    elif not isinstance(lhs, QTensor):
        saved_rhs = with_quantizer(
            rhs, _EXPERTS.swapped, recipe.grad_input[1], None, (key, rhs, 3)
        ).stored()
    return _product.fun(call, lhs, rhs, extras), (saved_lhs, saved_rhs, extras)


@first_order
def _backward(call: _Ragged, residuals: Any, cotangent: jax.Array) -> tuple[Any, Any]:
    (saved_lhs, saved_rhs, (sizes, key)), recipe = residuals, call.recipe
    grad_lhs = grad_rhs = None
    cotangent = _masked(cotangent, sizes)
    data = cotangent, saved_lhs, saved_rhs
    if saved_rhs is not None:
        is_frozen = isinstance(saved_rhs, QTensor)
        experts = to_operand(saved_rhs, _EXPERTS.swapped, None) if is_frozen else saved_rhs
        tokens = with_quantizer(cotangent, _TOKENS, recipe.grad_input[0], None, (key, data, 4))
        grad_lhs = call.by_rows(tokens, experts, sizes).astype(call.dtypes[0])
    if saved_lhs is not None:
        groups = call.groups(sizes, len(cotangent))
        rounded = groups.quantize(cotangent, recipe.grad_weight[1], (key, data, 5))
        lhs, rhs = (
            groups.restore(call.values(q)[0].T, scales) for q, scales in (saved_lhs, rounded)
        )
        grad_rhs = call.multiply(lhs, rhs, sizes, _RAGGED_CONTRACTION).astype(call.dtypes[1])
    return grad_lhs, grad_rhs


define_gradient(_product, _forward, _backward)


@jax.jit(static_argnums=0)
def quantized_ragged_product(
    call: _Ragged, lhs: Tensor, rhs: Tensor, sizes: jax.Array, key: Any
) -> jax.Array:
    if 0 in lhs.shape + rhs.shape:
        return _compat.vary_like(
            jnp.zeros((lhs.shape[0], rhs.shape[2]), call.dtypes[2]), (lhs, rhs, sizes)
        )
    lhs, rhs, sizes = _compat.vary_like((lhs, rhs, sizes), (lhs, rhs, sizes, key))
    return _product(call, lhs, rhs, (sizes.astype(jnp.int32), key))


def check_ragged_backend(backend: str) -> None:
    check_backend(backend)
    if backend not in ("auto", "reference"):
        raise ValueError(
            f"backend={backend!r} cannot run a ragged dot: only 'reference' has one. "
            "Pass backend='auto'."
        )


def _check_shapes(lhs: Tensor, rhs: Tensor, sizes: jax.Array) -> None:
    if (
        lhs.ndim != 2
        or rhs.ndim != 3
        or lhs.shape[1] != rhs.shape[1]
        or sizes.shape != rhs.shape[:1]
    ):
        raise ValueError(
            f"The shapes are lhs {lhs.shape}, rhs {rhs.shape} and group_sizes {sizes.shape}, but "
            "must be [M, K], [groups, K, N] and [groups]. Reshape or transpose them."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes has dtype {sizes.dtype}, but counts rows. Cast it to int32.")
    if not isinstance(sizes, jax.core.Tracer):
        counts = np.asarray(sizes)
        if (counts < 0).any() or counts.sum() > lhs.shape[0]:
            raise ValueError(
                f"group_sizes is {counts}, but must not be negative, nor sum to more than lhs's "
                f"{lhs.shape[0]} rows. Pass the number of rows in each group, not their offsets."
            )


def quantized_ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    recipe: RecipeLike = "mxfp8",
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`lax.ragged_dot` on quantized operands, for mixtures of experts.

    Consecutive groups of the rows of `lhs` [M, K] meet their own matrices of `rhs`
    [groups, K, N]. Rows past the last group give zeros. In the gradient of `rhs`, blocks start
    afresh with each group. Other arguments are as in `quantized_dot`; this never folds, so
    every `precision` gives one result.

    >>> mxfp.quantized_ragged_dot(jnp.ones((4, 32)), jnp.ones((2, 32, 1)), jnp.array([1, 2])).T
    Array([[32., 32., 32.,  0.]], dtype=float32)
    """
    lhs, rhs, sizes = as_operand("lhs", lhs), as_operand("rhs", rhs), jnp.asarray(group_sizes)
    _check_shapes(lhs, rhs, sizes)
    check_ragged_backend(backend)
    _compat.asks_for_highest(precision)  # Refuses an unknown one.
    placement = Placement.of(device, (lhs, rhs))
    dtypes = lhs.dtype, rhs.dtype, result_dtype(lhs.dtype, rhs.dtype, preferred_element_type)
    call = _Ragged(as_recipe(recipe), dtypes, placement.target.platform == "cpu")
    product: Any = functools.partial(quantized_ragged_product, call)
    if placement.explicit:
        rows, columns = meshes.spec_of(lhs)[0], meshes.spec_of(rhs)[2]
        natural = jax.P(rows, () if set(rows) & set(columns) else columns)
        product = meshes.automatically(product, placement.mesh, out_sharding or natural)
    return product(lhs, rhs, sizes, as_key(key))
