"""Which tiles each block of a persistent kernel takes, and in what order."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic.indices import Index, check_count, div_up, unravel
from mxfp._mosaic.launch import Ref, launch

_SNAKE_WIDTH = 8


@dataclasses.dataclass(frozen=True)
class TileOrder:
    """A sequence of tiles, which is dealt to the workers one round at a time.

    Attributes:
      count: an int, except within a group.
      locate: the coordinates of the tile at a place in the sequence.
      back_and_forth: every other round is dealt in reverse, which evens out shrinking tiles.
    """

    count: Any
    locate: Callable[[jax.Array], Index]
    back_and_forth: bool = False


def row_major(*grid: Any) -> TileOrder:
    return TileOrder(math.prod(grid), lambda place: unravel(place, grid))


def snake(matrices: int, rows: Any, columns: int) -> TileOrder:
    """Winds through each matrix, so that the tiles in flight form a patch that stays in L2."""

    def locate(place: jax.Array) -> Index:
        alone = jnp.int32(0), place
        matrix, within = unravel(place, (matrices, rows * columns)) if matrices > 1 else alone
        if columns <= _SNAKE_WIDTH:  # This spares a division by `rows`, which a group's size sets.
            return matrix, *unravel(within, (rows, columns))
        return matrix, *plgpu.planar_snake(within, (rows, columns), 1, _SNAKE_WIDTH)

    return TileOrder(matrices * rows * columns, locate)


def longest_first(*grid: int, grows: bool = True) -> TileOrder:
    """For tiles whose work `grows` or shrinks along the first axis, as causal attention's does."""

    def locate(place: jax.Array) -> Index:
        first, *others = unravel(place, grid)
        return grid[0] - 1 - first if grows else first, *others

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


class Group(NamedTuple):
    """Which group, and its tokens."""

    number: jax.Array
    start: jax.Array
    end: jax.Array

    @property
    def size(self) -> jax.Array:
        return self.end - self.start

    def covers(self, first: jax.Array, count: int) -> jax.Array:
        return (first >= self.start) & (first + count <= self.end)


@dataclasses.dataclass(frozen=True)
class GroupedOrder:
    """The tiles of consecutive groups of so many `tokens`, whose sizes only the device knows.

    Attributes:
      count: no fewer than there can be.
      groups: with one more than there are sizes, the last has the tokens that are left.
    """

    count: int
    tokens: int
    groups: int
    of_group: Callable[[Group], TileOrder]


@dataclasses.dataclass(frozen=True)
class GroupScheduler:
    """Deals out each group's tiles in turn, and puts the `Group` before their coordinates.

    Each worker reads the sizes itself, which spares a launch that would tabulate them. Whatever
    they hold, a group lies within the tokens.
    """

    order: GroupedOrder
    workers: int
    worker: jax.Array
    sizes: Ref

    def for_each_tile(self, body: Callable[[Index, jax.Array], jax.Array]) -> None:
        check_count(self.order.count, "tiles")
        tokens, known = self.order.tokens, self.sizes.shape[0]

        def visit_group(index: jax.Array, state: Index) -> Index:
            start, place, turn = state  # `place` counts from the group's first tile.
            size = jnp.where(index < known, self.sizes[jnp.minimum(index, known - 1)], tokens)
            group = Group(index, start, start + jnp.minimum(jnp.maximum(size, 0), tokens - start))
            order = self.order.of_group(group)
            rounds = div_up(order.count - place, self.workers)

            def visit(round: jax.Array, turn: jax.Array) -> jax.Array:
                return body((*group, *order.locate(place + round * self.workers)), turn)

            turn = lax.fori_loop(0, rounds, visit, turn)
            return group.end, place + rounds * self.workers - order.count, turn

        lax.fori_loop(0, self.order.groups, visit_group, (jnp.int32(0), self.worker, jnp.int32(0)))


def launch_scheduled(
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    order: TileOrder | GroupedOrder,
    max_workers: int,
    **options: Any,
) -> list[jax.Array]:
    """Runs `kernel(scheduler, *refs, **scratch)` in each worker.

    With a `GroupedOrder`, the first input holds the groups' sizes, and goes to the scheduler.
    """
    workers = min(order.count, max_workers)

    def body(worker: Index, *refs: Ref, **scratch: Ref) -> None:
        if isinstance(order, GroupedOrder):
            kernel(GroupScheduler(order, workers, worker[0], refs[0]), *refs[1:], **scratch)
        else:
            kernel(Scheduler(order, workers, worker[0]), *refs, **scratch)

    return launch(body, inputs, outputs, (workers,), **options)
