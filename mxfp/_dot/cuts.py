"""Blocks that the edge of a shard cuts, as when 8 devices share a contraction of 128.

No element moves. Each shard sees such a block as shorter pieces, and the shards agree on the
block's scale, so the result is the unsharded one.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div, iota, repeat_to, round_up
from mxfp._dot.axes import axes_of_a_block
from mxfp._numerics import encoding, layout, packing, rounding, search
from mxfp._numerics.formats import Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor, block_shape, packed, unpacked
from mxfp._ops.sharding.labels import Blocks, Shard
from mxfp.backends import folding
from mxfp.backends.problem import Operand

ROWS, K = 1, 2


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a shard's values lie among blocks along the flattened axes `labels`."""

    shard: Shard
    labels: tuple[str, ...]
    length: int

    @property
    def blocks(self) -> Blocks:
        count = axes_of_a_block([self.shard.sizes[label] for label in self.labels], self.length)
        return Blocks(self.labels[len(self.labels) - count :], self.length)

    @property
    def run(self) -> int:
        return self.shard.run_length(self.blocks.labels)

    @property
    def piece(self) -> int:
        """A length whose pieces lie within both one block and one shard."""
        return math.gcd(self.run, self.length)

    @property
    def _grid(self) -> tuple[int, int]:
        """The shard holds this many lines of scales, and all of this many blocks in each."""
        inner = self.blocks.labels
        lines = math.prod(self.shard.size(label) for label in self.labels if label not in inner)
        return lines, ceil_div(math.prod(self.shard.sizes[label] for label in inner), self.length)

    def _block_of_each_piece(self) -> jax.Array:
        lines, count = self._grid
        within = self.shard.positions(self.blocks.labels)[:: self.piece] // self.length
        return (iota(lines)[:, None] * count + within[None]).ravel()

    def largest(self, bits: jax.Array, axis: int) -> jax.Array:
        """Each block's maximum over all shards, from each piece's."""
        ids, count = self._block_of_each_piece(), math.prod(self._grid)
        own = jax.ops.segment_max(jnp.moveaxis(bits, axis, 0), ids, count)
        return lax.pmax(jnp.moveaxis(own, 0, axis), self.shard.mesh_axes(self.blocks.labels))

    def total(self, values: jax.Array, axis: int) -> jax.Array:
        """Each block's sum over all shards, from each piece's."""
        ids, count = self._block_of_each_piece(), math.prod(self._grid)
        own = jax.ops.segment_sum(jnp.moveaxis(values, axis, 0), ids, count)
        return lax.psum(jnp.moveaxis(own, 0, axis), self.shard.mesh_axes(self.blocks.labels))

    def for_each_piece(self, scales: jax.Array, axis: int) -> jax.Array:
        return jnp.take(scales, self._block_of_each_piece(), axis, mode="clip")

    def padded_runs(self) -> tuple[jax.Array, jax.Array]:
        """For each run padded to whole blocks: its nearest own values, and which are real."""
        lines, run = self._grid[0], self.run
        shifts = jnp.tile(self.shard.positions(self.blocks.labels)[::run] % self.length, lines)
        padded = round_up(run + self.length - self.piece, self.length)
        within = iota(padded)[None] - shifts[:, None]
        starts = iota(len(shifts))[:, None] * run
        is_real = (within >= 0) & (within < run)
        return (starts + jnp.clip(within, 0, run - 1)).ravel(), is_real.ravel()


def find_cuts(
    shard: Shard, format: Format | None, rows: Sequence[str], k: Sequence[str]
) -> dict[int, Cut]:
    """For the axes of [batch, rows, K] along which `shard` cuts a block of `format`."""
    if format is None or (length := block_length(format)) is None:
        return {}
    groups = {K: k, ROWS: rows} if isinstance(format.block, tuple) else {K: k}
    cuts = {axis: Cut(shard, tuple(labels), length) for axis, labels in groups.items()}
    return {axis: cut for axis, cut in cuts.items() if shard.cuts(cut.blocks)}


def encode(operand: Operand, cuts: Mapping[int, Cut]) -> QTensor:
    """`operand.quantized()`, with the scales of all the blocks along each axis that is cut."""
    operand = operand.rotated()
    quantizer = operand.quantizer
    assert quantizer is not None
    x, format = encoding.within_range(jnp.asarray(operand.data), quantizer), quantizer.format
    cross_axis = encoding.default_cross_axis(format, -1)
    whole = block_shape(format, x.shape, -1, cross_axis)
    piece = tuple(cuts[axis].piece if axis in cuts else n for axis, n in enumerate(whole))

    def amax_of(x: jax.Array) -> jax.Array:
        bits = rounding.magnitude_bits(encoding.block_amax(x, piece))
        for axis, cut in cuts.items():
            bits = cut.largest(bits, axis)
        return rounding.from_magnitude_bits(bits, jnp.float32)

    scales, tensor_scale, zero_points = encoding.choose_scales(
        x, quantizer, amax_of, lambda: encoding.finite_amax(x, -1, operand.shared_over)
    )

    def for_each_piece(entries: jax.Array) -> jax.Array:
        for axis, cut in cuts.items():
            entries = cut.for_each_piece(entries, axis)
        return entries

    zeros = jax.tree.map(for_each_piece, zero_points)

    def errors_of(amax: jax.Array, scales: jax.Array) -> jax.Array:
        multipliers = for_each_piece(rounding.multiplier(scales, tensor_scale))
        errors = search.squared_errors(x, format, piece, multipliers, for_each_piece(amax), zeros)
        for axis, cut in cuts.items():
            errors = cut.total(errors, axis)
        return errors

    if quantizer.searches:
        scales = search.best_scales(scales, format, functools.partial(errors_of, amax_of(x)))
    multipliers = for_each_piece(rounding.multiplier(scales, tensor_scale))
    draws = None if operand.noise is None else operand.noise.draws(x.shape[K])
    values = encoding.round_blocks(x, format, piece, multipliers, draws, zeros)
    return QTensor(values, scales, tensor_scale, format, -1, x.dtype, 0, cross_axis, zero_points)


def in_pieces(q: QTensor, cuts: Mapping[int, Cut]) -> QTensor:
    """Such a tensor as an ordinary one, whose blocks are the pieces along K."""
    if not cuts:
        return q
    length = block_length(q.format)
    assert length is not None
    for axis, cut in cuts.items():
        q = layout.map_scales(functools.partial(cut.for_each_piece, axis=axis), q)
    scales = q.scales
    extents = {axis: cuts[axis].piece if axis in cuts else length for axis in (ROWS, K)}
    if q.cross_axis is not None:
        scales = repeat_to(scales, extents[ROWS], ROWS, q.shape[ROWS])
    format = dataclasses.replace(q.format, block=extents[K])
    return dataclasses.replace(q, scales=scales, format=format, cross_axis=None)


def fold(q: QTensor, cuts: Mapping[int, Cut], operand: Operand) -> QTensor:
    """`folding.fold` of such a tensor. The shards agree on which blocks to keep."""
    pieces = in_pieces(q, cuts)
    row = folding.row_codes(pieces, operand.shared_over.row, operand.owners)
    blocks = own = folding.kept_blocks(pieces, row)
    if cut := cuts.get(K):
        blocks = cut.largest(own.astype(jnp.int32), K) > 0
        own = cut.for_each_piece(blocks, K)
    _, shifts = folding.share(folding.shifts(q, row), blocks)
    return dataclasses.replace(
        folding.fold_around(pieces, row, own), scales=shifts.astype(jnp.int8)
    )


def in_whole_blocks(operand: Operand, cut: Cut, length: int | None) -> Operand:
    """An operand `in_pieces`, padded with zeros along K so that its blocks are `length` again."""
    (nearest, is_real), q = cut.padded_runs(), operand.data

    def padded(x: Any, zero: Any = 0) -> jax.Array:
        return jnp.where(is_real[None, None], jnp.take(x, nearest, K, mode="clip"), zero)

    if not isinstance(q, QTensor):
        return Operand(padded(q))
    q, zero = unpacked(q), jnp.zeros((), element_of(q.format).carrier)
    if length and (piece := block_length(q.format)):
        q = layout.map_scales(lambda x: jnp.take(x, nearest[::length] // piece, K, mode="clip"), q)
        format = dataclasses.replace(q.format, block=length) if piece < length else q.format
        q = dataclasses.replace(q, format=format)
    if q.zero_points is not None:
        points = repeat_to(q.zero_points, length or len(nearest), K, len(nearest))
        zero = packing.to_carrier(jnp.float32(0), element_of(q.format), points)
    q = dataclasses.replace(q, values=padded(q.values, zero))
    return Operand(packed(q), stored=operand.stored)
