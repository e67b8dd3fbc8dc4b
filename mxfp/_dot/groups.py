"""Quantizing along a contraction that comes in ragged groups, as an expert's gradient needs.

No block, scale or rotation may span two groups, or one expert's tokens would leak into
another's gradient. So the tokens are spread out until each group starts a block.
"""

import dataclasses

import jax
import jax.numpy as jnp

from mxfp._arrays import round_up
from mxfp._numerics import noise, rounding
from mxfp._numerics.encoding import round_blocks, sortable_bits
from mxfp._numerics.formats import element_of
from mxfp.backends.problem import Operand
from mxfp.backends.reference import exact_dtype


def _group_of_each(sizes: jax.Array, count: int) -> jax.Array:
    """Those past the last group get the number of groups."""
    return jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(count, dtype=sizes.dtype), side="right")


@dataclasses.dataclass(frozen=True)
class Spacing:
    """Spreads `tokens` in `groups` so that each group starts at a multiple of `block`."""

    tokens: int
    groups: int
    block: int
    hadamard: int | None

    @property
    def length(self) -> int:
        return round_up(self.tokens + self.groups * (self.block - 1), self.block)

    def _places(self, sizes: jax.Array) -> jax.Array:
        """Where each token goes; past the end if it has no group."""
        gaps, groups = -sizes % self.block, _group_of_each(sizes, self.tokens)
        shifts = (jnp.cumsum(gaps) - gaps).at[groups].get(mode="fill", fill_value=self.length)
        return jnp.arange(self.tokens, dtype=sizes.dtype) + shifts

    def _owners(self, sizes: jax.Array) -> jax.Array:
        return _group_of_each(sizes + -sizes % self.block, self.length)

    def _for_each_place(self, group_scales: jax.Array, sizes: jax.Array) -> jax.Array:
        return group_scales.at[..., self._owners(sizes)].get(mode="fill", fill_value=1)

    def spread(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """[1, rows, tokens] as [1, rows, length]."""
        zeros = jnp.zeros_like(x, shape=(1, self.length, x.shape[1]))
        return zeros.at[:, self._places(sizes)].set(x.mT, mode="drop").mT

    def quantize_rows(self, operand: Operand, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A spread operand's carriers, and their scale for each row and group."""
        x, quantizer = jnp.asarray(operand.rotated().data), operand.quantizer
        assert quantizer is not None
        x, format = x.astype(jnp.float32), quantizer.format
        bits = jax.ops.segment_max(sortable_bits(x).T, self._owners(sizes), self.groups).T
        amax = rounding.from_magnitude_bits(jnp.maximum(bits, 0), x.dtype)
        scales = rounding.multiplier(rounding.choose_scale(amax, quantizer))
        draws = None if operand.noise is None else operand.noise.draws(self.length)
        carriers = round_blocks(x, format, (1, 1, 1), self._for_each_place(scales, sizes), draws)
        return carriers, scales * element_of(format).unit

    def restore(self, operand: Operand, scales: jax.Array | None, sizes: jax.Array) -> Operand:
        """Undoes all but the rounding, so that the GEMM keeps its size."""
        format = operand.format
        x = jnp.asarray(
            operand.quantized().dequantize(exact_dtype(format)) if format else operand.data
        )
        if scales is not None:
            x = x.astype(jnp.float32) * self._for_each_place(scales[None], sizes)
        if self.hadamard:
            x = noise.hadamard_transform(x, self.hadamard, inverse=True)
        return Operand(x.mT.at[:, self._places(sizes)].get(mode="fill", fill_value=0).mT)
