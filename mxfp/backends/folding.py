"""Folding: moving power-of-two block scales into fp8 exponents, to leave one scale a row.

The row's scale puts the largest block at the top of fp8's range, and smaller blocks slide down.
A block that would slide too far is kept as it is, with a scale of its own. So is one with
values above about 2^32. The others lose bits only in values that are tiny while the rest of their
block is not, which shows only if that rest meets nothing but zeros. Hopper sums in units of the
rows' scales, so a term underflows only below 2^-60, and 2^120 below its row's and column's largest.

A folded tensor is a QTensor that users never see. Its `tensor_scale` has the scale of each row, and
its `scales` have each block's `shift` as an int8: the power of two that multiplies the row's scale.
That is 0 but for kept blocks, so where there are none, one native fp8 dot multiplies the tensor.

A block is kept if half of it lies about 2^12 or more below its row's largest magnitude, or 2^27 in
e5m2. Hopper then slows only that tile, and `tiled` dequantizes the whole GEMM.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import (
    map_blocks,
    materialize_on_cpu,
    pad_to_multiple,
    split_blocks,
    within_block_axes,
)
from mxfp._numerics import packing, rounding
from mxfp._numerics.formats import E5M2, E8M0, FORMATS, Format, element_of
from mxfp._numerics.qtensor import QTensor, blocks_of
from mxfp.backends.groups import Owners

_BIAS = 127
# Sums are in units of the rows' scales, so a huge one would make ordinary terms underflow.
_HIGHEST_ROW_CODE = _BIAS + 24
_SPARE_BINADES = 3  # Values are faint this far above fp8's subnormals.


def can_fold(format: Format) -> bool:
    return format.scale == "e8m0" and element_of(format).is_float


def row_format(format: Format) -> Format:
    """The format of a fold that keeps no block."""
    return FORMATS["fp8_e5m2" if element_of(format).carrier == E5M2 else "fp8"]


def folded_format(format: Format) -> Format:
    return dataclasses.replace(format, element=row_format(format).element)


def _headroom(format: Format) -> int:
    """How many binades an element can rise within fp8."""
    return int(element_of(row_format(format)).max // element_of(format).max).bit_length() - 1


def row_code(largest_code: jax.Array, format: Format, may_keep: bool = True) -> jax.Array:
    """The e8m0 code of a folded row's scale, from the largest code of its blocks."""
    code = jnp.clip(largest_code - _headroom(format), 1, _HIGHEST_ROW_CODE if may_keep else None)
    return jnp.where(largest_code != 255, code, 255)


def shift_of(code: jax.Array, row: jax.Array) -> jax.Array:
    """The log of a block's scale over its row's, from their codes."""
    return jnp.maximum(code - row, -_BIAS)


def factor_of(shift: jax.Array) -> jax.Array:
    return rounding.power_of_two(shift + _BIAS)


def must_keep(
    quarters: jax.Array,
    shift: jax.Array,
    format: Format,
    to_quarters: Callable[[jax.Array], jax.Array] = lambda x: x[..., None],
) -> jax.Array:
    """Whether sliding would overflow each block, or leave half of it faint.

    The block's largest element cannot tell, as it may be an outlier that meets only zeros.

    Args:
      quarters: [..., 4], the largest even and odd element of each half of a block, as magnitudes.
      to_quarters: broadcasts an entry for each block to `quarters`.
    """
    faint = 2.0 ** (element_of(row_format(format)).min_exponent + _SPARE_BINADES)
    is_faint = quarters * to_quarters(factor_of(shift)) < faint
    # Zeros lose nothing, so all four of them count as much as one faint quarter.
    votes = jnp.where(is_faint, jnp.where(quarters == 0, 1, 4), 0)
    return (votes.sum(axis=-1, dtype=jnp.int32) > 4) | (shift > _headroom(format))


def share(shift: jax.Array, is_kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What a block's elements are multiplied by, and the shift that is left to it."""
    left = jnp.where(is_kept, shift, 0)
    return factor_of(shift - left), left


def slide(elements: jax.Array, factor: jax.Array, format: Format) -> jax.Array:
    """The folded elements, before they are rounded to fp8."""
    if element_of(format).carrier == E5M2:  # An infinity must not saturate to a finite value.
        elements = jnp.where(jnp.abs(elements) == jnp.inf, jnp.nan, elements)
    return elements * factor


def row_codes(
    q: QTensor, shared_over: tuple[str, ...] = (), owners: Owners | None = None
) -> jax.Array:
    """The shards along the mesh axes `shared_over`, and the tiles of an owner, share each row's."""
    largest = rounding.scale_codes(q.scales).max(axis=-1, keepdims=True)
    largest = owners.pooled(largest) if owners else largest
    return row_code(lax.pmax(largest, shared_over) if shared_over else largest, q.format)


def shifts(q: QTensor, row: jax.Array) -> jax.Array:
    return shift_of(rounding.scale_codes(q.scales), row)


def kept_blocks(q: QTensor, row: jax.Array) -> jax.Array:
    """`must_keep`, for each block of `q`."""
    blocks = split_blocks(q.values, blocks_of(q))
    blocks = blocks.transpose(*range(0, blocks.ndim, 2), *within_block_axes(q.ndim))
    blocks = pad_to_multiple(lax.collapse(blocks, q.ndim), {-1: 4})
    elements = packing.from_carrier(blocks, element_of(q.format))
    quarters = jnp.abs(elements).reshape(*blocks.shape[:-1], 2, blocks.shape[-1] // 4, 2).max(-2)
    return must_keep(lax.collapse(quarters, q.ndim), shifts(q, row), q.format)


def fold_around(q: QTensor, row: jax.Array, is_kept: jax.Array) -> QTensor:
    """Folds `q` under the scales of these codes, but for the blocks that are kept."""
    format, (factors, left) = folded_format(q.format), share(shifts(q, row), is_kept)

    def fold_block(carriers: jax.Array, factor: jax.Array) -> jax.Array:
        elements = packing.from_carrier(carriers, element_of(q.format))
        # Nothing can overflow, so the cast rounds correctly.
        return slide(elements, factor, q.format).astype(element_of(format).carrier)

    values = map_blocks(fold_block, q.values, blocks_of(q), materialize_on_cpu(factors))
    row_scales = rounding.scale_from_code(row)
    return dataclasses.replace(
        q, values=values, scales=left.astype(jnp.int8), tensor_scale=row_scales, format=format
    )


def fold(q: QTensor, shared_over: tuple[str, ...] = (), owners: Owners | None = None) -> QTensor:
    """Folds `q`, which is unpacked and has its blocks along its last axis."""
    row = row_codes(q, shared_over, owners)
    return fold_around(q, row, kept_blocks(q, row))


def is_folded(q: QTensor) -> bool:
    return q.format.scale == "e8m0" and q.tensor_scale is not None


def row_scaled(folded: QTensor) -> QTensor:
    """The elements under their rows' scales alone, which is all of a fold that keeps no block."""
    assert folded.tensor_scale is not None
    format = row_format(folded.format)
    return QTensor(folded.values, folded.tensor_scale, None, format, -1, folded.dtype)


def block_scaled(folded: QTensor) -> QTensor:
    """The same values as an ordinary MX tensor."""
    assert folded.tensor_scale is not None
    row = rounding.scale_codes(rounding.to_e8m0(folded.tensor_scale))
    codes = jnp.clip(folded.scales.view(jnp.int8).astype(jnp.int32) + row, 0, 254)
    codes = jnp.where(row == 255, row, codes)
    return dataclasses.replace(folded, scales=codes.astype(jnp.uint8).view(E8M0), tensor_scale=None)


def fold_whole(q: QTensor) -> QTensor:
    """`q` as row-scaled fp8, if it `folds_harmlessly` or `folds_exactly`."""
    return row_scaled(fold_around(q, row_codes(q), jnp.bool(False)))


def folds_harmlessly(q: QTensor) -> jax.Array:
    """Whether `fold(q)` keeps no block."""
    row = row_codes(q)
    return ~jnp.any(materialize_on_cpu(kept_blocks(q, row) & (shifts(q, row) != 0)))


def folds_exactly(q: QTensor) -> jax.Array:
    """Whether every block of `q` can slide without losing a bit."""
    fp8, shift = element_of(row_format(q.format)), shifts(q, row_codes(q))
    within = within_block_axes(q.ndim)
    elements = packing.from_carrier(split_blocks(q.values, blocks_of(q)), element_of(q.format))
    # In units of fp8's smallest subnormal, a folded element must be a whole number.
    units = materialize_on_cpu(factor_of(shift))
    units *= 2.0 ** (fp8.mantissa_bits - fp8.min_exponent)
    steps = elements * jnp.expand_dims(jnp.maximum(units, 2.0**-64), within)
    is_exact = materialize_on_cpu(jnp.all(steps == jnp.floor(steps), axis=within))
    return jnp.all(is_exact & (shift <= _headroom(q.format)))
