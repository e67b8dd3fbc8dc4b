"""The part that each axis of a dot's operands plays."""

from typing import Any

from jax import lax

from mxfp._dot.axes import Axes, parse_dimension_numbers, ragged_axes
from mxfp._dot.ragged import axis_numbers
from mxfp._models.analysis.provenance import Matmul


def is_ragged(matmul: Matmul) -> bool:
    return matmul.name == "ragged_dot_general"


def dimension_numbers(matmul: Matmul) -> Any:
    params = matmul.eqn.params
    if is_ragged(matmul):
        return params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return params["dimension_numbers"]


def group_axes(matmul: Matmul) -> list[int]:
    """Those of a ragged dot's rhs."""
    return list(matmul.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)


def mapped_axes(matmul: Matmul) -> int:
    """How many leading axes `vmap` has given all three operands of a ragged dot."""
    if not is_ragged(matmul) or matmul.eqn.params["out_sharding"]:
        return 0
    left, right = map(list, dimension_numbers(matmul)[1])
    is_mapped = left == right == list(range(matmul.eqn.invars[2].aval.ndim - 1))
    return len(left) if is_mapped else 0


def ragged_numbers(matmul: Matmul) -> lax.RaggedDotDimensionNumbers:
    """As they were inside `vmap`."""
    numbers, mapped = matmul.eqn.params["ragged_dot_dimension_numbers"], mapped_axes(matmul)

    def inside(axes: Any) -> list[int]:
        return [int(axis) - mapped for axis in axes if axis >= mapped]

    dot: Any = tuple(tuple(map(inside, pair)) for pair in numbers.dot_dimension_numbers)
    groups = map(inside, (numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions))
    return lax.RaggedDotDimensionNumbers(dot, *groups)


def weight_last(
    matmul: Matmul, lhs: Any, rhs: Any, side: int | None = None
) -> tuple[Any, Any, Any]:
    """Operands and dimension numbers, with the weight as rhs, where recipes expect it."""
    contracted, batch = dimension_numbers(matmul)
    if (matmul.weight_side if side is None else side) == 1:
        return lhs, rhs, (contracted, batch)
    return rhs, lhs, (contracted[::-1], batch[::-1])


def in_roles(
    matmul: Matmul, lhs: Any, rhs: Any, side: int | None = None
) -> tuple[Any, Any, tuple[Axes, Axes]]:
    """The input, the weight, and the part that each of their axes plays."""
    if not is_ragged(matmul):
        x, weight, numbers = weight_last(matmul, lhs, rhs, side)
        return x, weight, parse_dimension_numbers(numbers, x.shape, weight.shape)
    count = mapped_axes(matmul)

    def mapped(axes: Axes) -> Axes:
        groups = axes.batch, axes.free, axes.contracted
        batch, *others = (tuple(axis + count for axis in group) for group in groups)
        return Axes((*range(count), *batch), *others)

    left, right = map(mapped, ragged_axes(axis_numbers(ragged_numbers(matmul))))
    return lhs, rhs, (left, right)


def is_turned(matmul: Matmul) -> bool:
    """Whether the model has transposed rhs, in a way that the dot can undo."""
    return matmul.transposed and len(dimension_numbers(matmul)[0][1]) == 1
