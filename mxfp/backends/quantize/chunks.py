"""The scaffold of the memory-bound passes: chunks of an operand, spread over a warpgroup.

A pass sees its operand as [batch, rows, blocks, block], whichever way round it lies in
memory. Threads load straight into registers, and many small blocks hide the latency.
"""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic.intrinsics import (
    Layout,
    largest_pairs,
    quick_functions,
    rearrange,
    reinterpret,
    round_to_carriers,
    round_to_int8,
)
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.sizes import STEP_BLOCKS
from mxfp._mosaic.transfers import (
    gather_patch,
    load_patch,
    load_window,
    scatter,
    store_patch,
    store_window,
)
from mxfp._numerics import noise, packing, rounding
from mxfp._numerics.formats import E4M3, Element
from mxfp._numerics.producers import Producer
from mxfp._pytrees import static
from mxfp.backends.quantize.geometry import BLOCKS, ROWS, WITHIN, Geometry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffer:
    """An argument or result of a pass.

    Attributes:
      data: an array, the dtype of a result, or a Ref inside the kernel.
      width: its entries for each block. With 0, it has one entry for each row.
      transposed: memory holds it with the rows last.
      row_span: how many rows share its entries: one, or all of a chunk's.
      is_masked: it is not padded to whole chunks, so accesses past its edges are skipped.
      lines: [batch, K]. Each batch entry is then those places along K of the one matrix in `data`.
        One past its end stands for zeros.
      by_steps: memory holds its one entry for each block as the GEMM reads them, which is
        [batch, steps of K, rows, the blocks of a step].
    """

    data: Any
    width: int = static()
    transposed: bool = static(default=False)
    row_span: int = static(default=1)
    is_masked: bool = static(default=False)
    lines: Any = None
    by_steps: bool = static(default=False)

    @property
    def extent(self) -> tuple[int, int, int]:
        """The batch, rows and K of an argument."""
        if self.lines is None:
            return self.data.shape
        return len(self.lines), self.data.shape[1], self.lines.shape[1]

    def shape(self, batch: int, rows: int, blocks: int, split: bool = False) -> tuple[int, ...]:
        """Its shape in memory. With `split`, a block's entries have an axis of their own."""
        if self.by_steps and split:
            return batch, ceil_div(blocks, STEP_BLOCKS), rows, STEP_BLOCKS
        along_k = [blocks, self.width] if split else [blocks * self.width]
        along_k, rows = along_k[: min(self.width, 2)], ceil_div(rows, self.row_span)
        return (batch, *along_k, rows) if self.transposed else (batch, rows, *along_k)

    def turn(self, x: jax.Array) -> jax.Array:
        """Goes between [batch, rows, K] and the order in memory."""
        return x.mT if self.transposed and self.width else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fused:
    """A source that is computed in registers. The first of its `inputs` has its shape."""

    inputs: tuple[Buffer, ...]
    producer: Producer = static()

    @property
    def is_approximate(self) -> bool:
        """Whether it has an exponential, whose last bits differ from XLA's in any case."""
        return any(step.name == "exp" for step in self.producer.steps)


Source: TypeAlias = Buffer | Fused


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One chunk's place in the operand. In registers, its vectors run along K."""

    geometry: Geometry
    index: tuple[Any, ...]  # The batch, and slices of rows and of blocks.
    edges: tuple[int, ...] | None  # The operand's rows and K, if chunks reach past them.

    def _window(self, buffer: Buffer) -> tuple[Ref, tuple[int, ...]]:
        """The chunk's part of `buffer`, and the order of its axes that puts the rows first."""
        batch, rows, blocks = self.index
        rank = buffer.data.ndim - 1
        along_k = (blocks, slice(None))[: rank - 1]
        if buffer.row_span > 1:
            rows = lax.div(rows.start, buffer.row_span)
        if not buffer.transposed:
            window = buffer.data.at[batch, rows, *along_k]
            return window, tuple(range(len(window.shape)))
        return buffer.data.at[batch, *along_k, rows], (rank - 1, *range(rank - 1))

    def _layouts(self, buffer: Buffer) -> tuple[Layout, Layout]:
        """The layout whose vectors are contiguous in `buffer`, and the one to compute in."""
        rank, geometry = buffer.data.ndim - 1 + buffer.is_masked, self.geometry
        if rank < 3 or buffer.row_span > 1:
            layout = geometry.layout().reduce(tuple(range(rank, 3)) or ROWS)
            return layout, layout
        stored = geometry.layout(ROWS if buffer.transposed else WITHIN, buffer.width)
        return stored, geometry.layout(WITHIN, buffer.width)

    def _patch(self, buffer: Buffer) -> tuple[Ref, tuple[int, ...], Any]:
        """A masked buffer's matrix, the order of its axes, and the chunk's corner."""
        batch, rows, blocks = self.index
        corner = jnp.int32(rows.start), jnp.int32(blocks.start * buffer.width)
        return buffer.data.at[batch], (1, 0) if buffer.transposed else (0, 1), corner

    def _gather(self, buffer: Buffer, stored: Layout, computed: Layout) -> jax.Array:
        batch, rows, blocks = self.index
        lines = load_window(buffer.lines.at[batch, blocks], (0, 1), computed.reduce(ROWS))
        lines = rearrange(self.broadcast(lines, first=BLOCKS), computed, stored)
        return gather_patch(buffer.data.at[0], jnp.int32(rows.start), lines, stored)

    def load(self, buffer: Source) -> jax.Array:
        if isinstance(buffer, Fused):
            return self._compute(buffer)
        stored, computed = self._layouts(buffer)
        if buffer.lines is not None:
            x = self._gather(buffer, stored, computed)
        elif buffer.is_masked:
            x = load_patch(*self._patch(buffer), self.geometry.shape, stored)
        else:
            x = load_window(*self._window(buffer), stored)
        return rearrange(x, stored, computed)

    def store(self, buffer: Buffer, x: jax.Array) -> None:
        if buffer.by_steps:
            return self._store_by_steps(buffer.data, x)
        stored, computed = self._layouts(buffer)
        if buffer.is_masked:
            store_patch(*self._patch(buffer), (), stored, rearrange(x, computed, stored))
        else:
            store_window(*self._window(buffer), stored, rearrange(x, computed, stored))

    def _store_by_steps(self, ref: Ref, x: jax.Array) -> None:
        layout = self.geometry.layout().reduce(WITHIN)
        row, block = (
            plgpu.broadcasted_iota(jnp.uint32, x.shape, axis, layout=layout)
            + jnp.asarray(window.start).astype(jnp.uint32)
            for axis, window in enumerate(self.index[1:])
        )
        step, place = (f(block, jnp.uint32(STEP_BLOCKS)) for f in (lax.div, lax.rem))
        offsets = (step * ref.shape[2] + row) * STEP_BLOCKS + place
        scatter(ref.at[self.index[0]], offsets, layout, x)

    def _compute(self, source: Fused) -> jax.Array:
        def whole(x: jax.Array) -> jax.Array:
            return x if x.ndim == 3 else self.broadcast(x, first=ROWS if x.ndim == 1 else BLOCKS)

        overrides = quick_functions(self.geometry.layout())
        x = source.producer(*(whole(self.load(b)) for b in source.inputs), overrides=overrides)
        if self.edges is None or source.producer.is_cast:
            return x
        # The producer need not give zero for the zeros that lie past an edge.
        rows = self.iota(ROWS) + jnp.uint32(self.index[1].start)
        return jnp.where((rows < self.edges[0]) & (self.positions() < self.edges[1]), x, 0)

    def broadcast(self, x: jax.Array, rank: int = 3, first: int = ROWS) -> jax.Array:
        """Broadcasts `x`, whose axes start at `first`, to the chunk's first `rank` axes."""
        layout = self.geometry.layout()
        x = lax.broadcast_in_dim(x, self.geometry.shape[:rank], range(first, first + x.ndim))
        return plgpu.layout_cast(x, layout if rank == 3 else layout.reduce(WITHIN))

    def iota(self, axis: int) -> jax.Array:
        shape, layout = self.geometry.shape, self.geometry.layout()
        return plgpu.broadcasted_iota(jnp.uint32, shape, axis, layout=layout)

    def positions(self) -> jax.Array:
        """Each element's index along K."""
        first_block = jnp.asarray(self.index[2].start).astype(jnp.uint32)
        return (self.iota(BLOCKS) + first_block) * self.geometry.shape[WITHIN] + self.iota(WITHIN)

    def draws(self, seeds: Buffer | None) -> jax.Array | None:
        """The noise of stochastic rounding, from the seed of each row."""
        if seeds is None:
            return None
        return noise.uniform_at(self.broadcast(self.load(seeds)), self.positions())

    def round(self, x: jax.Array, element: Element, draws: jax.Array | None = None) -> jax.Array:
        """The carriers of float32 `x`."""
        if not element.is_float:
            return round_to_int8(x, self.geometry.layout(), draws)
        if draws is None:
            return round_to_carriers(x, element)
        return packing.to_carrier(rounding.round_to(x, element, draws), element)

    def block_amax(self, x: jax.Array) -> jax.Array:
        """Each block's largest magnitude, in float32."""
        if x.dtype.itemsize == 4:
            return rounding.max_magnitude(x, WITHIN)
        whole, short = (self.geometry.layout(width=x.shape[WITHIN] // n) for n in (1, 8))
        largest = rounding.max_magnitude(largest_pairs(x, whole, short), WITHIN)
        return plgpu.layout_cast(largest, whole.reduce(WITHIN))

    def quarter_amax(self, x: jax.Array) -> jax.Array:
        """Of each half of a block of 32 16-bit floats, the largest even and odd magnitude."""
        pairs = largest_pairs(x, self.geometry.layout(), self.geometry.layout(width=4))
        return jnp.abs(pairs.astype(jnp.float32))

    def broadcast_to_quarters(self, x: jax.Array) -> jax.Array:
        x = lax.broadcast_in_dim(x, (*x.shape, 4), (ROWS, BLOCKS))
        return plgpu.layout_cast(x, self.geometry.layout(width=4))

    def permute(self, x: jax.Array, order: list[int]) -> jax.Array:
        """Reorders each block. No value may leave its thread."""
        return rearrange(x, self.geometry.layout(), self.geometry.layout(), order)

    def pack(self, carriers: jax.Array, element: Element) -> jax.Array:
        """`packing.pack`, on 32-bit words of four values."""
        if element.bits == 8:
            return carriers
        block, kept = self.geometry.shape[WITHIN], element.bits // 2
        whole, words, packed = (self.geometry.layout(width=block * n // 4) for n in (4, 1, kept))
        codes = packing.narrow(reinterpret(carriers, jnp.uint32, whole, words), element)
        codes = reinterpret(packing.close_gaps(codes, element), jnp.uint8, words, whole)
        return rearrange(codes, whole, packed, [i for i in range(block) if i % 4 < kept])

    def unpack(self, values: jax.Array, element: Element) -> jax.Array:
        """Inverts `pack`."""
        if element.bits == 8:
            return values
        block, kept = self.geometry.shape[WITHIN], element.bits // 2
        whole, words, packed = (self.geometry.layout(width=block * n // 4) for n in (4, 1, kept))
        spaced = rearrange(
            values, packed, whole, [i // 4 * kept + i % 4 % kept for i in range(block)]
        )
        codes = packing.open_gaps(reinterpret(spaced, jnp.uint32, whole, words), element)
        carriers = reinterpret(packing.widen(codes, element), jnp.uint8, words, whole)
        return lax.bitcast_convert_type(carriers, E4M3)
