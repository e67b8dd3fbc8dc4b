"""How the GEMM and the weight-only kernel cut up their results."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from mxfp._arrays import ceil_div

SLAB = 64  # Rows of one wgmma.
COLUMNS = 128
STEP = 128  # Values of K in a stage: one swizzled row of shared memory.
WEIGHT_ROWS, MAX_TOKENS = 256, 128  # The weight-only kernel's tile.
_BYTES_PER_NANOSECOND = 3000
_LAUNCH_TIME = 2500  # Nanoseconds.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's share of the result: `warpgroups` x `slabs` x 64 rows, by 128 columns.

    Attributes:
      blocks: how many blocks work side by side as a cluster, sharing their loads of lhs.
      step_time: nanoseconds for one step of K on an H100 that is fully loaded.
    """

    warpgroups: int
    slabs: int
    blocks: int
    step_time: int

    @property
    def rows(self) -> int:
        return self.warpgroups * self.slabs * SLAB

    def grid(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, COLUMNS * self.blocks)


TILINGS = (
    Tiling(warpgroups=3, slabs=1, blocks=2, step_time=565),
    Tiling(warpgroups=2, slabs=2, blocks=2, step_time=765),
    Tiling(warpgroups=2, slabs=1, blocks=1, step_time=450),
    Tiling(warpgroups=1, slabs=1, blocks=1, step_time=320),
)


def choose_tiling(
    sizes: tuple[int, int, int, int], multiprocessors: int, block_scaled: bool
) -> tuple[Tiling, int]:
    """The tiling, and the number of parts to split K into, that should end first.

    Large tiles are efficient but leave multiprocessors idle. Splitting K fills those, at the
    price of a pass that sums the parts.
    """
    batch, m, n, k = sizes
    reading = batch * (m + n) * k / _BYTES_PER_NANOSECOND

    def nanoseconds(choice: tuple[Tiling, int]) -> float:
        tiling, splits = choice
        waves = ceil_div(
            batch * math.prod(tiling.grid(m, n)) * splits, multiprocessors // tiling.blocks
        )
        # Block scales lengthen the work between two wgmmas, which a third warpgroup hides.
        step = tiling.step_time * (1.04 if block_scaled and tiling.warpgroups < 3 else 1)
        summing = _LAUNCH_TIME + 8 * splits * batch * m * n / _BYTES_PER_NANOSECOND
        return max(waves * ceil_div(k, STEP * splits) * step, reading) + (splits > 1) * summing

    return min(itertools.product(TILINGS, (1, 2, 4, 8, 16, 32, 64, 128)), key=nanoseconds)


class WeightOnlyGrid(NamedTuple):
    """Tiles of `tokens` by `WEIGHT_ROWS`, each in `splits` parts of `steps` steps of K."""

    tokens: int
    tiles: int
    splits: int
    steps: int


def weight_only_grid(m: int, n: int, k: int, bits: int, multiprocessors: int) -> WeightOnlyGrid:
    tokens, steps = min(MAX_TOKENS, max(8, 1 << (m - 1).bit_length())), ceil_div(k * bits, 8 * STEP)
    tiles = ceil_div(m, tokens) * ceil_div(n, WEIGHT_ROWS)
    wanted = max(1, min(multiprocessors // tiles, steps // 2))  # Splits, to fill the GPU.
    each = ceil_div(steps, wanted)
    return WeightOnlyGrid(tokens, tiles, ceil_div(steps, each), each)
