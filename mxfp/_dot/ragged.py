"""`quantized_ragged_dot`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp._dot.axes import ragged_axes
from mxfp._dot.dot import check_options
from mxfp._dot.gradient import Operands, quantize_and_multiply, with_vjp
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._dot.recipes import RecipeLike
from mxfp._dot.shards import Local, Split, labels_of, must_split
from mxfp._numerics.inputs import as_int32, as_key, as_operand, concrete
from mxfp._numerics.producers import value_of
from mxfp._ops.routing.devices import DeviceLike
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp.backends.groups import Groups


def why_unsupported(numbers: lax.RaggedDotDimensionNumbers) -> str | None:
    (left, right), batch = numbers.dot_dimension_numbers
    lhs, rhs = (*left, *numbers.lhs_ragged_dimensions), (*right, *numbers.rhs_group_dimensions)
    is_matrix = len(left) == len(right) == 1 and sorted(lhs) == [0, 1]
    if is_matrix and len(set(rhs) & {0, 1, 2}) == len(rhs) == 2 and not any(batch):
        return None
    return "a ragged dot must have groups of rows, one contracted axis and no batch axis"


def axis_numbers(numbers: lax.RaggedDotDimensionNumbers | None) -> tuple[int, int, int] | None:
    """The argument of `ragged_axes`."""
    if numbers is None:
        return None
    if not isinstance(numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(
            f"dimension_numbers={numbers!r} does not say where the groups lie. "
            "With group_sizes, pass a lax.RaggedDotDimensionNumbers."
        )
    if rule := why_unsupported(numbers):
        raise ValueError(f"dimension_numbers is {numbers}, but {rule}. Use vmap for a batch.")
    ((lhs_k,), (rhs_k,)), _ = numbers.dot_dimension_numbers
    return lhs_k, rhs_k, numbers.rhs_group_dimensions[0]


def check_sizes(lhs: Tensor, rhs: Tensor, sizes: Any, numbers: Any) -> None:
    left, right = ragged_axes(numbers)
    if (
        (lhs.ndim, rhs.ndim) != (2, 3)
        or left.sizes(lhs.shape)[2] != right.sizes(rhs.shape)[2]
        or sizes.shape != right.sizes(rhs.shape)[:1]
    ):
        order = " in the order of dimension_numbers" * (numbers is not None)
        raise ValueError(
            f"The shapes are lhs {lhs.shape}, rhs {rhs.shape} and group_sizes {sizes.shape}, but "
            f"must be [M, K], [groups, K, N] and [groups]{order}. Reshape or transpose them."
        )
    counts, rows = concrete(sizes), left.sizes(lhs.shape)[1]
    if counts is not None and ((counts < 0).any() or counts.sum() > rows):
        raise ValueError(
            f"group_sizes is {counts}, but must not be negative, nor sum to more than lhs's "
            f"{rows} rows. Pass the number of rows in each group, not their offsets."
        )


def _on_a_device(shard: Shard, arrays: Any, weights: list[Local]) -> jax.Array:
    """It has some of the rows and some of the experts. Those of other experts give zeros."""
    (lhs, sizes), (dot,) = arrays, weights
    first_row, first_group = (shard.positions([label])[0] for label in ("tokens", "experts"))
    edges = Groups(sizes, shard.sizes["tokens"]).edges - first_row
    edges = lax.dynamic_slice_in_dim(edges, first_group, shard.size("experts") + 1)
    edges = edges.clip(0, shard.size("tokens"))

    def product(rows: Any) -> jax.Array:
        return with_vjp(quantize_and_multiply, dot.options, dot.operands(rows, jnp.diff(edges)))

    if shard.count("experts") == 1:
        return product(lhs)
    (axis,) = ragged_axes(dot.options.dimension_numbers)[0].free
    return jnp.roll(product(jnp.roll(lhs, -edges[0], axis)), edges[0], 0)  # Groups start at row 0.


@jax.jit(static_argnums=0)
def ragged_product(options: Options, operands: Operands) -> jax.Array:
    lhs = value_of(operands.lhs)
    dot = Dot.sharded(options, lhs, operands.rhs)
    if dot.is_empty or not must_split(dot):
        return with_vjp(quantize_and_multiply, options, operands)
    split = Split(
        _on_a_device,
        labels=(labels_of(dot.axes[0], "", "tokens", "inputs"), Labels([None])),
        result=Result(dot.out.shape, dot.out.dtype, Labels(["tokens", "outputs"]), dot.specs[2]),
        dots=(dot,),
        widths=(("inputs", "outputs"),),
    )
    return split((lhs, operands.sizes), [operands.rhs], operands.key)


def quantized_ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    recipe: RecipeLike = "mxfp8",
    *,
    dimension_numbers: lax.RaggedDotDimensionNumbers | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`lax.ragged_dot` on quantized operands, for mixtures of experts.

    Consecutive groups of the rows of `lhs` [M, K] meet their own matrices of `rhs`
    [groups, K, N]. Rows past the last group give zeros. No scale crosses a group: each expert has
    its own tensor scale, and in the gradient of `rhs`, blocks start afresh with each group.

    Rows past the last group may hold NaN, and have zero gradients. Tokens in `fp8_block2d` get a
    scale for each row, since a square block could span two groups. Concrete sizes that are
    negative, or that sum to more than the rows, are an error.

    Args:
      group_sizes: how many rows each group has. If they are traced, a negative one counts as
        zero, and a group that would pass the last row ends there.
      dimension_numbers: as for `lax.ragged_dot_general`, for axes in another order, such as
        experts that are stored as [groups, N, K].

    The other arguments are as in `quantized_dot`.

    >>> mxfp.quantized_ragged_dot(jnp.ones((4, 32)), jnp.ones((2, 32, 1)), jnp.array([1, 2])).T
    Array([[32., 32., 32.,  0.]], dtype=float32)
    """
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    sizes = as_int32("group_sizes", group_sizes)
    check_sizes(lhs, rhs, sizes, numbers := axis_numbers(dimension_numbers))
    options = check_options(
        None, precision, preferred_element_type, out_sharding, recipe, backend, device
    )._replace(dimension_numbers=numbers, ragged=True)
    return ragged_product(options, Operands(lhs, rhs, as_key(key), sizes))
