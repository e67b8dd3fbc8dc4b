"""The groups of a ragged dot: which tokens each has, and which values may share a scale."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import iota, nominal
from mxfp._numerics import rounding
from mxfp._numerics.encoding import finite_bits
from mxfp._pytrees import static

_SHORTEST_TILE, _LONGEST_TILE = 32, 512
_FEW_ROWS = 2560


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Owners:
    """The group of each entry along `axis` of a [batch, rows, K] operand.

    `ids` go up to `count`, which stands for no group.

    Attributes:
      fold_apart: they are tiles, each of which a kernel may fold under scales of its own.
    """

    ids: jax.Array
    count: int = static()
    axis: int = static()
    fold_apart: bool = static(default=False)

    def pooled(self, codes: jax.Array) -> jax.Array:
        """For each entry, the largest of its group's integers."""
        codes = jnp.moveaxis(codes, self.axis, 0)
        # The ids are sorted, but when XLA is told so, it takes a slower kernel on a GPU.
        largest = jax.ops.segment_max(codes, self.ids, self.count + 1)
        return jnp.moveaxis(largest[self.ids], 0, self.axis)

    def pooled_amax(self, amax: jax.Array) -> jax.Array:
        bits = self.pooled(rounding.magnitude_bits(amax))
        return rounding.from_magnitude_bits(bits, amax.dtype)

    def tensor_amax(self, x: jax.Array) -> jax.Array:
        """The largest finite magnitude of each entry's group."""
        bits = finite_bits(x).max((1 - self.axis, 2), keepdims=True)
        return rounding.from_magnitude_bits(self.pooled(bits), x.dtype)


class Tiles(NamedTuple):
    """Runs of tokens that each belong to one group. `spans` has their starts and ends."""

    owners: Owners
    spans: jax.Array

    def places(self, length: int, outside: int) -> jax.Array:
        """[tiles, length]: the number of each token, and `outside` past each tile's end."""
        places = self.spans[:, :1] + lax.broadcasted_iota(jnp.int32, (1, length), 1)
        return jnp.where(places < self.spans[:, 1:], places, outside)

    def gather(self, x: jax.Array, length: int) -> jax.Array:
        """[1, rows, tokens] as [tiles, rows, length], with zeros past each tile's end."""
        places = self.places(length, outside=x.shape[2])
        return jnp.take(x[0].T, places, axis=0, mode="fill", fill_value=0).mT


def tile_count(tokens: int, groups: int, length: int) -> int:
    return tokens // length + groups


def first_tile(group: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """Leaves room for a part-filled tile after each group, so that no earlier size matters."""
    return lax.div(start, jnp.int32(length)) + group


def folds_tiles_apart(m: int, n: int) -> tuple[bool, bool]:
    """Whether lhs and rhs do so, where groups divide K. If not, a pass finds each group's maxima.

    Scales for each tile cost the GEMM little in one operand, and a quarter more time in both.
    """
    m, n = nominal(m), nominal(n)
    return m >= n or n <= _FEW_ROWS, m < n or m <= _FEW_ROWS


def usual_tile(tokens: int, groups: int) -> int:
    """A length near the mean group's, so that part-filled tiles at most double the work."""
    mean = min(max(nominal(tokens) // groups, _SHORTEST_TILE), _LONGEST_TILE)
    return 1 << (mean.bit_length() - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Consecutive groups of so many `tokens`. What lies past the last one counts as zero.

    A negative size counts as zero, and a group that would pass the last token ends there.

    Attributes:
      contracted: they divide K, and each has a matrix of the result. Both operands then come in
        `tiles`, so that no block spans two groups. Otherwise they divide M, and each has a matrix
        of rhs.
      xla_partitions: XLA's partitioner splits the GEMM over devices.
    """

    sizes: jax.Array
    tokens: int = static()
    contracted: bool = static(default=False)
    xla_partitions: bool = static(default=False)

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    @property
    def edges(self) -> jax.Array:
        """Where each group starts, and where the last one ends."""
        ends = jnp.cumsum(jnp.clip(self.sizes.astype(jnp.int32), 0, self.tokens))
        return jnp.pad(jnp.clip(ends, 0, self.tokens), (1, 0))

    def masked(self, x: jax.Array, axis: int) -> jax.Array:
        """`x`, with zeros past the last group along `axis`."""
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) < self.edges[-1], x, 0)

    def repeat(self, vectors: jax.Array) -> jax.Array:
        """For each token, its group's row of `vectors`."""
        return jnp.take(vectors, self.of_rows().ids, axis=0, mode="fill", fill_value=0)

    def sum(self, x: jax.Array) -> jax.Array:
        """The transpose of `repeat`. Tiles are summed first, so that few sums meet in one place."""
        tiles = self.tiles(length := usual_tile(self.tokens, self.count))
        sums = tiles.gather(x.T[None], length).sum(axis=2, dtype=jnp.float32)
        return jax.ops.segment_sum(sums, tiles.owners.ids, self.count).astype(x.dtype)

    def of_rows(self) -> Owners:
        return Owners(_runs_before(self.edges[1:], self.tokens), self.count, axis=1)

    def first_tiles(self, length: int) -> jax.Array:
        return first_tile(iota(self.count), self.edges[:-1], length)

    def tiles(self, length: int) -> Tiles:
        """Each group starts a tile. A tile that no group needs is empty."""
        count, firsts = tile_count(self.tokens, self.count, length), self.first_tiles(length)
        ids, edges = _runs_before(firsts[1:], count), self.edges
        starts = edges[ids] + (iota(count) - firsts[ids]) * length
        spans = jnp.minimum(jnp.stack([starts, starts + length], 1), edges[ids + 1, None])
        return Tiles(Owners(ids, self.count, axis=0), spans)


def _runs_before(ends: jax.Array, count: int) -> jax.Array:
    """For each of `count` places, how many of `ends` it has reached."""
    places = iota(count)
    return jnp.searchsorted(ends, places, side="right", method="scan_unrolled").astype(jnp.int32)
