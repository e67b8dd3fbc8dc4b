"""The quantized dot that stands in for a matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.axes import as_tuples
from mxfp._dot.dot import check_options
from mxfp._dot.gradient import Forward, Operands, jitted_with_vjp, quantize_and_multiply
from mxfp._dot.plan import Dot, Options
from mxfp._dot.ragged import axis_numbers, check_sizes, ragged_product
from mxfp._models import values
from mxfp._models.analysis import axes
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.decisions import Decision
from mxfp._numerics.inputs import as_operand
from mxfp._numerics.producers import Produced
from mxfp._numerics.rounding import keep_cast


def is_replaced(matmul: Matmul, decision: Decision, given: Sequence[Any]) -> bool:
    """A packed weight needs a dot even without a recipe. Its looked-up rows are no weight."""
    pairs = zip(given, matmul.origins, strict=False)
    return bool(decision.recipe) or any(o.kind == "view" and values.is_packed(x) for x, o in pairs)


class StandIn(NamedTuple):
    """A matmul as a dot, whose rhs is the weight.

    Attributes:
      factor: what the model multiplied the weight by, and so the product is to be multiplied by.
      order: the permutation that gives the product the matmul's order of axes, if it has another.
    """

    matmul: Matmul
    options: Options
    operands: Operands
    factor: jax.Array | None
    order: Sequence[int] | None

    @classmethod
    def of(
        cls, matmul: Matmul, decision: Decision, given: Sequence[Any], key: jax.Array | None = None
    ) -> "StandIn":
        """`given` are the matmul's operands, as the interpreter has them."""
        given, side, params = list(given), matmul.weight_side, matmul.eqn.params
        given[side], factor = values.without_factor(given[side])
        lhs, rhs = (_operand(matmul, i, given[i]) for i in (0, 1))
        sizes, order, sharding = None, None, params["out_sharding"]
        if axes.is_ragged(matmul):
            sizes, numbers = values.as_floats(given[2]).astype(jnp.int32), _ragged(matmul)
            rhs = rhs.mT if matmul.transposed and numbers[2] == 0 else rhs
        else:
            lhs, rhs, numbers = _dense(matmul, lhs, rhs)
            order, sharding = (None, sharding) if side else _swapped(matmul)
        dtype = matmul.eqn.outvars[0].aval.dtype
        if factor is not None and dtype == jnp.float16:  # Without its factor, it may overflow.
            dtype = jnp.float32
        choices = sharding, decision.recipe, decision.backend, decision.device
        options = check_options(None, params["precision"], dtype, *choices)
        options = options._replace(dimension_numbers=numbers, ragged=sizes is not None)
        return cls(matmul, options, Operands(lhs, rhs, key, sizes), factor, order)

    def plan(self) -> Dot:
        operands = self.operands[:2]
        for _ in range(axes.mapped_axes(self.matmul)):
            operands = jax.tree.map(lambda leaf: leaf[0], operands)
        return Dot.of(self.options, *operands)

    def run(self, forward: Forward = quantize_and_multiply, *given: Any) -> jax.Array:
        """The matmul's result. For a dense one, the arguments are as in `with_vjp`."""

        def dot(operands: Operands) -> jax.Array:
            if self.options.ragged:
                return ragged_product(self.options, operands)
            return jitted_with_vjp(forward, self.options, operands, *given)

        for _ in range(axes.mapped_axes(self.matmul)):
            dot = jax.vmap(dot, (Operands(0, 0, None, 0),))  # type: ignore[arg-type]
        return self.result(dot(self.operands))

    def result(self, product: jax.Array) -> jax.Array:
        """The matmul's result, from the dot's."""
        if self.factor is not None:
            product = values.scaled(product, self.factor, self.matmul.eqn.outvars[0].aval.dtype)
        return product.transpose(self.order) if self.order else product


def _operand(matmul: Matmul, side: int, x: Any) -> Any:
    """An array, a packed weight, or an array that a kernel may make for itself."""
    origin, mapped = matmul.origins[side], axes.mapped_axes(matmul)
    if values.is_packed(x) and origin.kind == "view" and values.can_slice(x, mapped):
        return values.bare(x)
    array = floats = values.as_floats(x)
    if side == matmul.weight_side and origin.mantissa_bits:  # It must round as it does if packed.
        array = keep_cast(floats, origin.mantissa_bits)
    is_produced = isinstance(x, Produced) and array is floats and not mapped
    return x if is_produced else as_operand("an operand", array)


def _dense(matmul: Matmul, lhs: Any, rhs: Any) -> tuple[Any, Any, Any]:
    """Operands and dimension numbers. If the model has transposed its weight, that is undone.

    XLA cancels the two transposes, and kernels read the weight as it is stored.
    """
    lhs, rhs, numbers = axes.weight_last(matmul, lhs, rhs)
    if matmul.weight_side == 1 and axes.is_turned(matmul):
        rhs, numbers = rhs.mT, [(left, [1 - i for i in right]) for left, right in numbers]
    return lhs, rhs, as_tuples(numbers)


def _ragged(matmul: Matmul) -> Any:
    """Its numbers, once a transpose of the experts is undone."""
    numbers: Any = axis_numbers(axes.ragged_numbers(matmul))
    count, given = axes.mapped_axes(matmul), [v.aval for v in matmul.eqn.invars]
    types: Any = [jax.ShapeDtypeStruct(x.shape[count:], x.dtype) for x in given]
    check_sizes(types[0], types[1], types[2], numbers)
    return (numbers[0], 3 - numbers[1], 0) if matmul.transposed and numbers[2] == 0 else numbers


def _swapped(matmul: Matmul) -> tuple[list[int], Any]:
    """With the weight on the left, the `order` of the product, and its `out_sharding`."""
    result, sharding = matmul.eqn.outvars[0].aval, matmul.eqn.params["out_sharding"]
    (contracted, _), (batch, _) = axes.dimension_numbers(matmul)
    split = matmul.eqn.invars[0].aval.ndim - len(contracted)
    order = [*range(len(batch)), *range(split, result.ndim), *range(len(batch), split)]
    if sharding:
        sharding = sharding.update(spec=jax.P(*(result.sharding.spec[i] for i in order)))
    return [order.index(axis) for axis in range(result.ndim)], sharding
