"""How the groups of a ragged dot divide an operand, so that no scale crosses a group."""

import dataclasses
from typing import Literal, NamedTuple

import jax

from mxfp._arrays import iota
from mxfp._numerics import noise
from mxfp._numerics.formats import Quantizer
from mxfp._numerics.producers import Taken
from mxfp._numerics.qtensor import QTensor
from mxfp.backends.groups import Groups, Owners, tile_count, usual_tile
from mxfp.backends.problem import Gathered, Noise, Operand
from mxfp.backends.xla.reference import exact_dtype


class Division(NamedTuple):
    """So many `groups` of `tokens` lie `along` one axis of a [batch, rows, K] operand.

    Along K, the operand becomes a batch of tiles, each of which has up to `tile` tokens of one
    group. Blocks and rotations then start afresh with each group. `fold_apart` is as in `Owners`.
    """

    along: Literal["batch", "rows", "K"]
    tokens: int
    groups: int
    tile: int = 0
    fold_apart: bool = False

    @property
    def tiles(self) -> int:
        return tile_count(self.tokens, self.groups, self.tile)

    def divide(self, operand: Operand, sizes: jax.Array, taken: Taken | None) -> Operand:
        """If the operand's tokens are `taken` from a matrix, a kernel can read them there."""
        if self.along == "batch":
            count = operand.data.shape[0]
            return dataclasses.replace(operand, owners=Owners(iota(count), count, axis=0))
        groups = Groups(sizes, self.tokens)
        if self.along == "rows":
            return dataclasses.replace(operand, owners=groups.of_rows())
        tiles, floats = groups.tiles(self.tile), operand.data
        assert isinstance(floats, jax.Array)
        starts, seeds = tiles.spans[:, :1], operand.noise and operand.noise.row_seeds
        gathered = Gathered(floats, tiles.places(self.tile, outside=self.tokens))
        if taken:
            lines = taken.rows.at[gathered.lines].get(mode="fill", fill_value=len(taken.source))
            gathered = Gathered(taken.source.T[None], lines)
        return Operand(
            tiles.gather(floats, self.tile),
            operand.quantizer,
            transposed=True,
            noise=None if seeds is None else Noise(noise.advanced(seeds, starts)),
            owners=dataclasses.replace(tiles.owners, fold_apart=self.fold_apart),
            gathered=gathered if operand.transposed else None,
        )


def within_rows(quantizer: Quantizer | None) -> Quantizer | None:
    """A square block of tokens could span two groups, so each of its rows gets its own scale."""
    if quantizer is None or not isinstance(block := quantizer.format.block, tuple):
        return quantizer
    return dataclasses.replace(
        quantizer, format=dataclasses.replace(quantizer.format, block=block[0])
    )


def in_tiles(operand: Operand, groups: Groups, tile: int | None) -> Operand:
    """An operand that was not quantized for this GEMM, as floats in the other one's tiles."""
    tile, x = tile or usual_tile(groups.tokens, groups.count), operand.data
    floats = x.dequantize(exact_dtype(x.format)) if isinstance(x, QTensor) else x
    return Operand(groups.tiles(tile).gather(floats, tile), transposed=True)
