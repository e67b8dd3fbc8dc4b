"""How the GEMM cuts up its result."""

import dataclasses

from mxfp._arrays import ceil_div

SLAB = 64  # Rows of one wgmma.
COLUMNS = 128
STEP = 128  # Values of K in a stage: one swizzled row of shared memory.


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
    step_time: int = 0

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


def choose_tiling(batch: int, m: int, n: int, multiprocessors: int, block_scaled: bool) -> Tiling:
    """The tiling that ends first. Large tiles are efficient, but leave multiprocessors idle."""

    def time(tiling: Tiling) -> float:
        rows, columns = tiling.grid(m, n)
        waves = ceil_div(batch * rows * columns, multiprocessors // tiling.blocks)
        # Block scales lengthen the work between two wgmmas, which a third warpgroup hides.
        return waves * tiling.step_time * (1.04 if block_scaled and tiling.warpgroups < 3 else 1)

    return min(TILINGS, key=time)
