"""How the kernel cuts up its result, within a device's shared memory."""

from mxfp._arrays import ceil_div
from mxfp._mosaic.sizes import STEP
from mxfp._ops.routing.devices import Target
from mxfp.backends.weight_only.support import (
    WeightLayout,
    WeightTiling,
    expected_tiles,
    tile_tokens,
)

ROWS = STEP  # Two slabs, which share each load of the tokens.
_MAX_TOKENS, _MAX_STAGES = 64, 4
_RESERVED_BYTES = 1024  # CUDA's own, in each block's shared memory.


def stage_bytes(layout: WeightLayout, tokens: int) -> int:
    return tokens * layout.step * 2 + ROWS * (STEP + layout.blocks)


def resident_blocks(layout: WeightLayout, tokens: int, target: Target) -> int:
    """How many blocks with two stages a multiprocessor holds."""
    block_bytes = 2 * stage_bytes(layout, tokens) + _RESERVED_BYTES
    # ptxas takes up to 128 registers a thread for few tokens, and 168 or 255 for more sums.
    by_registers = max(2, 4 - tokens // 32 - layout.scales_sums * layout.step // layout.run // 2)
    return min(by_registers, (target.shared_bytes + _RESERVED_BYTES) // block_bytes)


def choose_stages(layout: WeightLayout, tokens: int, tiles: int, steps: int, target: Target) -> int:
    """The blocks that share a multiprocessor divide its shared memory."""
    blocks = min(resident_blocks(layout, tokens, target), ceil_div(tiles, target.multiprocessors))
    each = (target.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
    return min(_MAX_STAGES, steps + 1, each // stage_bytes(layout, tokens))


def choose_tiling(
    layout: WeightLayout, m: int, n: int, k: int, groups: int, target: Target
) -> WeightTiling:
    """Splitting K gives each multiprocessor several blocks, which hide each other's waits."""
    tokens = tile_tokens(m, groups, _MAX_TOKENS // (1 + layout.scales_sums))
    while not resident_blocks(layout, tokens, target):
        tokens //= 2
    tiles, steps = expected_tiles(m, n, groups, tokens, ROWS), ceil_div(k, layout.step)
    room = resident_blocks(layout, tokens, target) * target.multiprocessors
    # The partial sums should stay well below the weight's own bytes.
    cheap = min(groups, m) * k * layout.element.bits // (8 * 16 * m)
    each = ceil_div(steps, max(1, min(room // tiles, steps // 2, cheap)))
    return WeightTiling(tokens, ROWS, ceil_div(steps, each))
