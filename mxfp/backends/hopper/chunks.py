"""The scaffold of the memory-bound passes: chunks of an operand, spread over a warpgroup.

A pass sees its operand as [batch, rows, blocks, block], whichever way round it lies in
memory. Threads load straight into registers, and many small blocks hide the latency.
A chunk that would overhang an edge is moved back to end there. It then repeats part of its
neighbour's work and stores the same bytes, so no access needs a mask.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp import _packing
from mxfp._arrays import ceil_div
from mxfp._formats import E4M3, Element
from mxfp.backends.hopper.intrinsics import Layout, reinterpret, revectorize
from mxfp.backends.hopper.launch import Ref, launch

Extents: TypeAlias = tuple[int, int, int]  # Along rows, along blocks, and within a block.
ROWS, BLOCKS, WITHIN = range(3)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a chunk is split among 4 warps, 32 lanes, and the registers of a thread."""

    warps: Extents
    lanes: Extents
    thread: Extents

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(self.warps, self.lanes, self.thread, strict=True)))

    def layout(self, vector_axis: int = WITHIN, shrink: int = 1) -> Layout:
        """The layout, with `shrink` times fewer entries in a block when they are packed."""
        thread = (*self.thread[:2], self.thread[WITHIN] // shrink)
        warp = tuple(a * b for a, b in zip(self.lanes, thread, strict=True))
        whole = tuple(a * b for a, b in zip(self.warps, warp, strict=True))
        layout = mgpu.TiledLayout(
            plgpu.Tiling((whole, warp, thread)),
            warp_dims=(-9, -8, -7),
            lane_dims=(-6, -5, -4),
            vector_dim=vector_axis - 3,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A kernel argument: [batch, rows], [batch, rows, blocks] or [batch, rows, blocks, block].

    If `transposed`, memory holds it with the rows last.
    """

    data: Any  # An array, a ShapeDtypeStruct for a result, or a Ref inside the kernel.
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One chunk's place in the operand. In registers, its vectors run along K."""

    geometry: Geometry
    index: tuple[Any, ...]  # The batch, and slices of rows and of blocks.

    def _window(self, buffer: Buffer) -> Ref:
        batch, rows, blocks = self.index
        rank = buffer.data.ndim - 1
        along_k = (blocks, slice(None))[: rank - 1]
        if not buffer.transposed:
            return buffer.data.at[batch, rows, *along_k]
        return buffer.data.at[batch, *along_k, rows].transpose((rank - 1, *range(rank - 1)))

    def _layouts(self, buffer: Buffer) -> tuple[Layout, Layout]:
        """The layout whose vectors are contiguous in `buffer`, and the one to compute in."""
        rank, geometry = buffer.data.ndim - 1, self.geometry
        if rank < 3:
            layout = geometry.layout().reduce(tuple(range(rank, 3)))
            return layout, layout
        shrink = geometry.shape[WITHIN] // buffer.data.shape[-2 if buffer.transposed else -1]
        return geometry.layout(ROWS if buffer.transposed else WITHIN, shrink), geometry.layout(WITHIN, shrink)

    def load(self, buffer: Buffer) -> jax.Array:
        stored, computed = self._layouts(buffer)
        x = plgpu.load(self._window(buffer), layout=stored, optimized=False)
        return revectorize(x, stored, computed)

    def store(self, buffer: Buffer, x: jax.Array) -> None:
        stored, computed = self._layouts(buffer)
        if x.size == 1:  # Pallas stores a single value only from a scalar.
            self._window(buffer)[(0,) * x.ndim] = x.max()
        else:
            self._window(buffer)[...] = revectorize(x, computed, stored)

    def spread(self, x: jax.Array, rank: int = 3) -> jax.Array:
        """Broadcasts per-row or per-block values to the chunk's first `rank` axes."""
        layout = self.geometry.layout()
        x = lax.broadcast_in_dim(x, self.geometry.shape[:rank], range(x.ndim))
        return plgpu.layout_cast(x, layout if rank == 3 else layout.reduce(WITHIN))

    def pack(self, carriers: jax.Array, element: Element) -> jax.Array:
        """`_packing.pack` for 8- and 4-bit elements, four values at a time."""
        if element.bits == 8:
            return carriers
        whole, halves, quarters = (self.geometry.layout(shrink=n) for n in (1, 2, 4))
        codes = _packing.narrow(reinterpret(carriers, jnp.uint32, whole, quarters), element)
        pairs = (codes | (codes >> 4)) & 0x00FF00FF
        return reinterpret((pairs | (pairs >> 8)).astype(jnp.uint16), jnp.uint8, quarters, halves)

    def unpack(self, values: jax.Array, element: Element) -> jax.Array:
        """Inverts `pack`."""
        if element.bits == 8:
            return values
        whole, halves, quarters = (self.geometry.layout(shrink=n) for n in (1, 2, 4))
        packed = reinterpret(values, jnp.uint16, halves, quarters).astype(jnp.uint32)
        pairs = (packed | (packed << 8)) & 0x00FF00FF
        words = _packing.widen(pairs | (pairs << 4), element)
        return lax.bitcast_convert_type(reinterpret(words, jnp.uint8, quarters, whole), E4M3)


def _to_memory_order(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, 1, -1)


def run_pass(
    body: Callable[..., None],
    geometry: Geometry,
    chunks_per_block: int,
    inputs: dict[str, Buffer],
    outputs: dict[str, Buffer],
) -> list[jax.Array]:
    """Calls `body(chunks, **inputs, **outputs)` on runs of chunks along K that cover the operand."""
    batch, rows, blocks = next(iter(inputs.values())).data.shape[:3]
    chunk_rows, chunk_blocks, _ = geometry.shape
    grid = (ceil_div(rows, chunk_rows), ceil_div(blocks, chunk_blocks * chunks_per_block))
    buffers = inputs | outputs
    rows_fastest = next(iter(inputs.values())).transposed

    def kernel(*refs: Ref) -> None:
        index, place = lax.axis_index("chunk"), [0, 0]
        for axis in (0, 1) if rows_fastest else (1, 0):  # Neighbours read neighbouring memory.
            index, place[axis] = lax.div(index, grid[axis]), lax.rem(index, grid[axis])

        def window(position: Any, extent: int, size: int) -> Any:
            start = position * extent
            return pl.ds(jnp.minimum(start, size - extent) if size % extent else start, extent)

        row_window = window(place[0], chunk_rows, rows)
        positions = (place[1] * chunks_per_block + i for i in range(chunks_per_block))
        chunks = [Chunk(geometry, (index, row_window, window(p, chunk_blocks, blocks))) for p in positions]
        named = zip(buffers.items(), refs, strict=True)
        body(chunks, **{name: Buffer(ref, buffer.transposed) for (name, buffer), ref in named})

    assert ceil_div(blocks, chunk_blocks) % chunks_per_block == 0 or blocks % chunk_blocks
    results = launch(
        kernel,
        [_to_memory_order(b.data) if b.transposed else b.data for b in inputs.values()],
        [jax.eval_shape(_to_memory_order, b.data) if b.transposed else b.data for b in outputs.values()],
        grid=(batch * math.prod(grid),),
        grid_names=("chunk",),
        kernel_name=f"mxfp{body.__name__}",
    )
    return [jnp.moveaxis(x, -1, 1) if b.transposed else x for x, b in zip(results, outputs.values(), strict=True)]
