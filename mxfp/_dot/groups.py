"""Quantizing along rows that come in ragged groups, as an expert's weight gradient needs.

No block, scale or rotation may span two groups, or one expert's tokens would leak into
another's gradient. So the rows are spread out until each group starts a block.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._arrays import round_up
from mxfp._dot.axes import Axes
from mxfp._dot.gradient import with_quantizer
from mxfp._numerics import noise, packing, rounding
from mxfp._numerics.encoding import sortable_bits
from mxfp._numerics.formats import Quantizer, block_length, element_of
from mxfp.backends.problem import Operand


def _group_of_each_row(sizes: jax.Array, rows: int) -> jax.Array:
    """Rows past the last group get the number of groups."""
    return jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(rows, dtype=sizes.dtype), side="right")


class Groups(NamedTuple):
    number: int
    places: jax.Array  # For each row, where it is spread to; past the end if it has no group.
    owners: jax.Array  # For each spread row, its group.
    hadamard: int | None

    @classmethod
    def aligned_for(
        cls,
        sizes: jax.Array,
        rows: int,
        quantizers: Sequence[Quantizer | None],
        hadamard: int | None,
    ) -> "Groups":
        block = math.lcm(hadamard or 1, *(block_length(q.format) or 1 for q in quantizers if q))
        length, gaps = round_up(rows + len(sizes) * (block - 1), block), -sizes % block
        groups = _group_of_each_row(sizes, rows)
        shifts = (jnp.cumsum(gaps) - gaps).at[groups].get(mode="fill", fill_value=length)
        places = jnp.arange(rows, dtype=sizes.dtype) + shifts
        return cls(len(sizes), places, _group_of_each_row(sizes + gaps, length), hadamard)

    def _for_each_row(self, scales: jax.Array) -> jax.Array:
        return scales.at[self.owners].get(mode="fill", fill_value=1)

    def quantize(
        self, x: jax.Array, quantizer: Quantizer | None, entropy: Any
    ) -> tuple[Operand, jax.Array | None]:
        """[rows, columns] spread, rotated and rounded; and scales, if each group has just one."""
        spread = jnp.zeros_like(x, shape=(len(self.owners), x.shape[1]))
        spread = spread.at[self.places].set(x, mode="drop")
        operand = with_quantizer(spread, Axes((), (1,), (0,)), quantizer, self.hadamard, entropy)
        if quantizer is None or quantizer.format.block != "row":
            return operand.stored(), None
        element = element_of(quantizer.format)
        x = jnp.asarray(operand.rotated().data)[0].T.astype(jnp.float32)
        bits = jax.ops.segment_max(sortable_bits(x), self.owners, self.number)
        amax = rounding.from_magnitude_bits(jnp.maximum(bits, 0), x.dtype)
        scales = rounding.multiplier(rounding.choose_scale(amax, quantizer))
        draws = None if operand.seed is None else noise.uniform(operand.seed, x.shape, 0)
        normalized = rounding.normalize(x, self._for_each_row(scales), quantizer.format)
        carriers = packing.to_carrier(rounding.round_to(normalized, element, draws), element)
        return Operand(carriers.T[None]), scales * element.unit

    def restore(self, spread: jax.Array, scales: jax.Array | None) -> jax.Array:
        """Undoes all that `quantize` did but the rounding, so that the GEMM keeps its size."""
        if scales is not None:
            spread = spread.astype(jnp.float32) * self._for_each_row(scales)
        if self.hadamard:
            spread = noise.hadamard_transform(spread.T, self.hadamard, inverse=True).T
        return spread.at[self.places].get(mode="fill", fill_value=0)
