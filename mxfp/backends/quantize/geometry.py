"""How the threads of a warpgroup share a chunk of a memory-bound pass."""

import dataclasses
import functools
import math
from typing import TypeAlias

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic.intrinsics import Layout

Extents: TypeAlias = tuple[int, int, int]  # Along rows, along blocks, and within a block.
ROWS, BLOCKS, WITHIN = range(3)

_RUN = 16  # A thread holds this many neighbours along K: one 16-byte store of fp8.
_USUAL_CHUNKS, _MAX_CHUNKS = 8, 16  # More would not fit in registers.
LONGEST_HELD_ROW = _MAX_CHUNKS * 128 * _RUN  # Of 16-bit values.
_HELD_BYTES = _MAX_CHUNKS * _RUN * 2  # By each thread.
_FILLING_BLOCKS = 1024  # Thread blocks: about eight for each multiprocessor.
MOST_ROWS = 512  # Every chunk's number of rows divides this.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A chunk's split among 4 warps, 32 lanes and registers, and how many a block takes along K."""

    warps: Extents
    lanes: Extents
    thread: Extents
    chunks: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(self.warps, self.lanes, self.thread, strict=True)))

    def layout(self, vector_axis: int = WITHIN, width: int | None = None) -> Layout:
        """The layout, where packing leaves a block with `width` entries."""
        return _layout(self, vector_axis, width or self.shape[WITHIN])


@functools.cache  # Mosaic is slow to make a layout, and a pass asks for the same few many times.
def _layout(geometry: Geometry, vector_axis: int, width: int) -> Layout:
    run = geometry.thread[WITHIN] * width // geometry.shape[WITHIN]
    thread = (*geometry.thread[:WITHIN], run)
    warp = tuple(a * b for a, b in zip(geometry.lanes, thread, strict=True))
    whole = tuple(a * b for a, b in zip(geometry.warps, warp, strict=True))
    vector = (*thread[:WITHIN], math.gcd(run, _RUN) if vector_axis == WITHIN else run)
    layout = mgpu.TiledLayout(
        plgpu.Tiling((whole, warp, thread, vector)),
        warp_dims=(-12, -11, -10),
        lane_dims=(-9, -8, -7),
        vector_dim=vector_axis - 3,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _along_rows(across: int, block: int, chunks: int) -> Geometry:
    """Threads side by side over `across` blocks of a row. Those left over take further rows."""
    within = block // _RUN
    lanes = min(across, 32 // within)
    warps = across // lanes
    return Geometry(
        (4 // warps, warps, 1), (32 // within // lanes, lanes, within), (1, 1, _RUN), chunks
    )


def _widths(blocks: int, block: int) -> list[int]:
    """The numbers of blocks that a chunk can span, from the widest down."""
    return [n for n in (128, 64, 32, 16, 8, 4, 2, 1) if n <= min(blocks, 128 * _RUN // block)]


def streaming(blocks: int, block: int) -> Geometry:
    """For contiguous rows, when no chunk needs another. Two chunks keep more loads in flight."""
    across = _widths(blocks, block)[0]
    count = ceil_div(blocks, across)
    return _along_rows(across, block, chunks=1 if count % 2 and count < 16 else 2)


def whole_rows(shape: tuple[int, ...], blocks: int, block: int) -> Geometry:
    """For contiguous rows that a block holds whole, to reduce over them.

    A narrower chunk spans more rows, and can repeat less work at the end of one. Each thread then
    has more loads in flight, which pays if there are rows enough to fill the GPU even so.
    """
    (batch, rows, _), (widest, *others) = shape, _widths(blocks, block)
    in_a_chunk = 128 * _RUN // block
    fitting = [n for n in others if ceil_div(blocks, n) <= _USUAL_CHUNKS and widest // n <= rows]
    narrowest = max(2, _FILLING_BLOCKS * in_a_chunk / (batch * rows))
    filling = [n for n in fitting[::-1] if n >= narrowest]
    across = min([*filling, widest, *fitting], key=lambda n: round_up(blocks, n))
    return _along_rows(across, block, chunks=ceil_div(blocks, across))


def across_rows(block: int, transposes: bool) -> Geometry:
    """For memory that holds the rows last. Each thread has a 4 x 16 patch, which it can turn."""
    within = block // _RUN
    along_k = max(within, 4 if transposes else 2)
    return Geometry((4, 1, 1), (32 // along_k, along_k // within, within), (4, 1, _RUN))


def whole_columns(blocks: int, block: int, itemsize: int) -> Geometry | None:
    """As `across_rows`, but for rows that a block holds whole, or None if they are too long.

    The longer they are, the fewer it takes, down to the 32 bytes that memory sends at once.
    """
    within = block // _RUN
    for warps, rows in ((4, 4), (2, 4), (1, 4), (1, 2)):
        one = Geometry((warps, 4 // warps, 1), (8, 4 // within, within), (rows, 1, _RUN))
        chunks = ceil_div(blocks, one.shape[BLOCKS])
        if chunks * math.prod(one.thread) * itemsize <= _HELD_BYTES:
            return dataclasses.replace(one, chunks=chunks)
    return None


# For transposed memory: a chunk that is a 128 x 128 block, and threads that hold whole MX blocks.
SQUARE = Geometry((1, 1, 4), (16, 1, 2), (8, 1, _RUN))
WHOLE_BLOCKS = Geometry((4, 1, 1), (16, 2, 1), (2, 1, 32))
