"""`quantized_einsum`, and the `@` of a QTensor."""

import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mxfp._dot.dot import check_options
from mxfp._dot.gradient import quantized_product
from mxfp._dot.plan import Options, Tensor
from mxfp._dot.recipes import RecipeLike
from mxfp._numerics.inputs import as_key, as_operand, result_dtype
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike


def _parse(subscripts: str, lhs_rank: int, rhs_rank: int) -> tuple[str, str, str]:
    """The labels of both operands and of the result, with unused letters in place of '...'."""

    def fail(problem: str) -> ValueError:
        return ValueError(
            f"Bad subscripts {subscripts!r}: {problem}. Write them as in 'btd,dh->bth'."
        )

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        raise fail(f"quantized_einsum takes two operands, not {len(terms)}")
    if any(
        set(term.replace("...", "", 1)) - set(string.ascii_letters) for term in (*terms, output)
    ):
        raise fail("a term may hold only letters and one '...'")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    labels, hidden = [], 0
    for term, rank in zip(terms, (lhs_rank, rhs_rank), strict=True):
        extra = rank - len(term.replace("...", ""))
        if extra < 0 or (extra and "..." not in term):
            raise fail(f"{term!r} does not fit an operand with {rank} axes")
        labels.append(term.replace("...", spare[len(spare) - extra :]))
        hidden = max(hidden, extra)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output = output.replace("...", spare[len(spare) - hidden :])
    if len(set(output)) < len(output) or not set(output) <= set("".join(labels)):
        raise fail("each label of the result must appear once in it, and in an operand")
    return labels[0], labels[1], output


def _take_diagonals(x: Tensor, labels: str) -> tuple[Tensor, str]:
    distinct = "".join(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    if isinstance(x, QTensor):
        raise ValueError(
            f"{labels!r} repeats a label, but a QTensor has no diagonal: its blocks would be "
            "cut. Pass its dequantize() instead."
        )
    return jnp.einsum(f"{labels}->{distinct}", x, precision="highest"), distinct


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    """A sum can overflow float16 where the result does not."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def _sum_lone_labels(x: Tensor, labels: str, wanted: str) -> tuple[Tensor, str]:
    """Sums floats over the labels that nothing else has, so that the dot stays small."""
    lone = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
    if not lone or isinstance(x, QTensor):
        return x, labels
    return x.sum(lone, _sum_dtype(x.dtype)), "".join(label for label in labels if label in wanted)


def quantized_einsum(
    subscripts: str,
    lhs: Any,
    rhs: Any,
    /,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    recipe: RecipeLike = "mxfp8",
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`jnp.einsum` of two operands, as one `quantized_dot`, which documents the options.

    Blocks run over the contracted labels, flattened in rhs's order.

    >>> x, w = jnp.ones((2, 5, 64)), jnp.ones((64, 4, 8))
    >>> mxfp.quantized_einsum("btd,dnh->btnh", x, w).shape
    (2, 5, 4, 8)
    """
    if not isinstance(subscripts, str):
        raise TypeError(
            f"subscripts is a {type(subscripts).__name__}, not a string. Write it as 'ij,jk->ik'."
        )
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    options = check_options(
        None, precision, preferred_element_type, out_sharding, recipe, backend, device
    )
    return _einsum(subscripts, options, lhs, rhs, as_key(key))


@jax.jit(static_argnums=(0, 1), inline=True)  # An eager call then parses nothing.
def _einsum(subscripts: str, options: Options, lhs: Tensor, rhs: Tensor, key: Any) -> jax.Array:
    dtype = result_dtype(lhs.dtype, rhs.dtype, options.dtype)
    left, right, output = _parse(subscripts, lhs.ndim, rhs.ndim)
    (lhs, left), (rhs, right) = _take_diagonals(lhs, left), _take_diagonals(rhs, right)

    # An axis of size 1 broadcasts. Under a label of its own, it is summed away instead.
    spare = (letter for letter in string.ascii_letters if letter not in left + right)
    for label in [label for label in left if label in right]:
        sizes = lhs.shape[left.index(label)], rhs.shape[right.index(label)]
        if sizes[0] == 1 != sizes[1]:
            left = left.replace(label, next(spare))
        elif sizes[1] == 1 != sizes[0]:
            right = right.replace(label, next(spare))
        elif sizes[0] != sizes[1]:
            raise ValueError(
                f"In {subscripts!r}, an axis has size {sizes[0]} in lhs {lhs.shape} but {sizes[1]} "
                f"in rhs {rhs.shape}. Axes with one label must be equally long, or of size 1."
            )
    lhs, left = _sum_lone_labels(lhs, left, right + output)
    rhs, right = _sum_lone_labels(rhs, right, left + output)

    batch = [label for label in left if label in right and label in output]
    contracted = [label for label in left if label in right and label not in output]
    labels = batch + [label for label in left + right if label not in batch + contracted]
    leftover = tuple(axis for axis, label in enumerate(labels) if label not in output)

    def positions(group: list[str]) -> tuple[tuple[int, ...], ...]:
        return tuple(map(left.index, group)), tuple(map(right.index, group))

    options = options._replace(
        dimension_numbers=(positions(contracted), positions(batch)),
        dtype=_sum_dtype(dtype) if leftover else dtype,
        out_sharding=_reorder_sharding(options.out_sharding, output, labels),
    )
    product = quantized_product(options, lhs, rhs, key)
    kept = [label for label in labels if label in output]
    product = product.sum(leftover).astype(dtype) if leftover else product
    return product.transpose([kept.index(label) for label in output])


def _reorder_sharding(sharding: Any, output: str, labels: list[str]) -> Any:
    """`sharding`, which is for axes labelled `output`, for axes labelled `labels`."""
    if sharding is None:
        return None
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=_reorder_sharding(sharding.spec, output, labels))
    by_label = dict(zip(output, sharding.partitions, strict=False))
    return sharding.update(partitions=tuple(map(by_label.get, labels)))


def matmul(lhs: Any, rhs: Any) -> jax.Array:
    """`jnp.matmul`, leaving a float operand unquantized."""
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    if lhs.ndim == 0 or rhs.ndim == 0 or lhs.shape[-1] != rhs.shape[max(rhs.ndim - 2, 0)]:
        raise ValueError(
            f"Cannot multiply shapes {lhs.shape} @ {rhs.shape}: the last axis of the first must "
            "match the rows of the second. Transpose one with .mT."
        )
    m, n = "m" * (lhs.ndim > 1), "n" * (rhs.ndim > 1)
    return quantized_einsum(f"...{m}k,...k{n}->...{m}{n}", lhs, rhs, recipe=None)
