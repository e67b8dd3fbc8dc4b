"""Which tiles each block of a persistent kernel takes, and in what order."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic.indices import Index, check_count, unravel

_SNAKE_WIDTH = 8


@dataclasses.dataclass(frozen=True)
class TileOrder:
    """A sequence of tiles, which is dealt to the workers one round at a time.

    Attributes:
      locate: the coordinates of the tile at a place in the sequence.
      back_and_forth: every other round is dealt in reverse, which evens out shrinking tiles.
    """

    count: int
    locate: Callable[[jax.Array], Index]
    back_and_forth: bool = False


def row_major(*grid: int) -> TileOrder:
    return TileOrder(math.prod(grid), lambda place: unravel(place, grid))


def snake(matrices: int, rows: int, columns: int) -> TileOrder:
    """Winds through each matrix, so that the tiles in flight form a patch that stays in L2."""

    def locate(place: jax.Array) -> Index:
        matrix, within = unravel(place, (matrices, rows * columns))
        return matrix, *plgpu.planar_snake(within, (rows, columns), 1, _SNAKE_WIDTH)

    return TileOrder(matrices * rows * columns, locate)


def longest_first(*grid: int) -> TileOrder:
    """For tiles whose work grows along the first axis, as causal attention's does."""

    def locate(place: jax.Array) -> Index:
        first, *others = unravel(place, grid)
        return grid[0] - 1 - first, *others

    return TileOrder(math.prod(grid), locate, back_and_forth=True)


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """One `worker`'s share of the tiles. A worker is a thread block, or a cluster of them."""

    order: TileOrder
    workers: int
    worker: jax.Array

    def for_each_tile(self, body: Callable[[Index, jax.Array], jax.Array]) -> None:
        """Calls `body(coordinates, turn)`, which returns the ring's turn after its last stage."""
        check_count(self.order.count, "tiles")

        def seat(round: jax.Array | int) -> jax.Array:
            if not self.order.back_and_forth:
                return self.worker
            return jnp.where(round & 1 == 0, self.worker, self.workers - 1 - self.worker)

        def visit(round: jax.Array, turn: jax.Array) -> jax.Array:
            return body(self.order.locate(round * self.workers + seat(round)), turn)

        rounds: Any
        rounds, left = divmod(self.order.count, self.workers)
        if left:  # A count that stays static lets LLVM narrow the slots' arithmetic.
            rounds += (seat(rounds) < left).astype(jnp.int32)
        lax.fori_loop(0, rounds, visit, jnp.int32(0))
