"""How the GEMM and the weight-only kernel cut up their results."""

import dataclasses
import itertools
import math

from mxfp._arrays import ceil_div
from mxfp._mosaic.sizes import COLUMNS, SLAB, STEP
from mxfp._ops.routing.devices import Target
from mxfp.backends.weight_only.support import (
    PANEL,
    WeightLayout,
    WeightTiling,
    expected_tiles,
    tile_tokens,
)

MAX_TOKENS = 128  # In a tile of the weight-only kernel.
_FEW_TOKENS = 16  # With 32, a warp's own products are slower than a warpgroup's.
_FP8_TOKENS = 16, 32, 64, 96, MAX_TOKENS, 176  # With blocks, the last would spill registers.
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
    sizes: tuple[int, int, int, int],
    target: Target,
    scales_steps: bool,
    may_split: bool = True,
) -> tuple[Tiling, int]:
    """The tiling, and the number of parts to split K into, that should end first.

    Large tiles are efficient but leave multiprocessors idle. Splitting K fills those, at the
    price of a pass that sums the parts.
    """
    batch, m, n, k = sizes
    reading = batch * (m + n) * k / target.bandwidth

    def nanoseconds(choice: tuple[Tiling, int]) -> float:
        tiling, splits = choice
        tiles = batch * math.prod(tiling.grid(m, n)) * splits
        waves = ceil_div(tiles, target.multiprocessors // tiling.blocks)
        # Block scales and kept blocks add work between two wgmmas, which a third warpgroup hides.
        step = tiling.step_time * (1.04 if scales_steps and tiling.warpgroups < 3 else 1)
        summing = _LAUNCH_TIME + 8 * splits * batch * m * n / target.bandwidth
        return max(waves * ceil_div(k, STEP * splits) * step, reading) + (splits > 1) * summing

    splits = (1, 2, 4, 8, 16, 32, 64, 128) if may_split else (1,)
    return min(itertools.product(TILINGS, splits), key=nanoseconds)


def choose_grouped_tiling(
    sizes: tuple[int, int, int, int], groups: int, multiprocessors: int, has_epilogue: bool
) -> Tiling:
    """For groups of rows, each of which leaves half a tile empty on average."""
    _, m, n, _ = sizes

    def time(tiling: Tiling) -> float:
        rows = max(m / tiling.rows + min(groups, m) / 2, min(groups, m))
        waves = math.ceil(rows * tiling.grid(m, n)[1] / (multiprocessors // tiling.blocks))
        return waves * tiling.step_time

    # Beside a second slab, a group's epilogue would spill registers.
    return min((each for each in TILINGS if each.slabs == 1 or not has_epilogue), key=time)


def multiplies_by_warps(layout: WeightLayout, tokens: int) -> bool:
    """Each warp multiplies alone for few tokens, and for runs that are shorter than a panel."""
    return tokens <= _FEW_TOKENS or layout.run < PANEL


def choose_weight_tiling(
    layout: WeightLayout, m: int, n: int, k: int, groups: int, target: Target
) -> tuple[float, WeightTiling]:
    """The least nanoseconds, less a launch's, and the tiling that takes them."""
    used, multiprocessors, bits = min(groups, m), target.multiprocessors, layout.element.bits
    # Float32 block scales need a second accumulator, and a warp's products the tokens' registers.
    tokens = tile_tokens(m, groups, MAX_TOKENS >> layout.scales_sums + (layout.run < PANEL))
    steps, by_warps = ceil_div(k, layout.step), multiplies_by_warps(layout, tokens)
    # Splitting K fills the GPU. Where decoding is the limit and the partial sums are small, eighths
    # spread the work more evenly than one wave can.
    evenings = {False, bits == 4 and m <= 8 and groups == 1}

    def timed(rows: int, by_quarters: bool, evens: bool) -> tuple[float, WeightTiling]:
        tiles = expected_tiles(m, n, groups, tokens, rows)
        parts = 8 if evens and tiles < multiprocessors else multiprocessors // tiles
        each = ceil_div(steps, max(1, min(parts, steps // 2)))
        splits = ceil_div(steps, each)
        waves = ceil_div(tiles * splits, multiprocessors)
        values = waves * each * rows * layout.step
        # In tokens' worth: a warpgroup's product has a least time, and decoding adds to it.
        product = tokens + 8 if by_warps else max(tokens, 36)
        work = product + (60 if layout.transposed or by_quarters else 75)
        # Two warpgroups hide less latency than four, but spread the reading more evenly.
        multiplying = 2.47e-4 * values * work * (1 if rows > 128 else 1.3 if by_warps else 1.15)
        reading = used * n * k * bits / 8 / target.bandwidth * (1 if rows == 128 else 1.04)
        streaming = max(multiplying, reading)
        if by_warps:  # The two are close and overlap in part, and each tile is slow to start.
            streaming = (multiplying**6 + reading**6) ** (1 / 6) + (4 + waves) * rows
        summing = (splits > 1) * (1350 + 1.1e-3 * splits * m * n)
        reordering = by_quarters * (1700 + 1.3e-3 * m * k)
        time = streaming + summing + reordering
        return time, WeightTiling(tokens, rows, splits, by_quarters)

    choices = itertools.product((128, 256), {False, layout.has_quarters}, evenings)
    return min(itertools.starmap(timed, choices))


def choose_fp8_weight_tiling(
    layout: WeightLayout, m: int, n: int, k: int, groups: int, target: Target, has_blocks: bool
) -> WeightTiling:
    """The weight-only kernel's fastest for fp8 tokens. Either operand may have blocks."""
    used, multiprocessors, bits = min(groups, m), target.multiprocessors, layout.element.bits
    steps, reading = ceil_div(k, layout.step), used * n * k * bits / 8 / target.bandwidth

    def timed(tokens: int, splits: int) -> tuple[float, WeightTiling]:
        each = ceil_div(steps, splits)
        splits = ceil_div(steps, each)
        waves = ceil_div(expected_tiles(m, n, groups, tokens, STEP) * splits, multiprocessors)
        panel = 460 + tokens if has_blocks else 150 + 2.3 * tokens  # Nanoseconds on an H100.
        multiplying = waves * (each * layout.step // STEP + 3) * panel
        summing = (splits > 1) * (1350 + 1.1e-3 * splits * m * n)
        return max(multiplying, reading) + summing, WeightTiling(tokens, STEP, splits)

    choices = itertools.product(_FP8_TOKENS[:-1] if has_blocks else _FP8_TOKENS, range(1, 9))
    return min(itertools.starmap(timed, choices))[1]
