"""Launches memory-bound passes: which thread block takes which chunks.

A chunk that would overhang an edge is moved back to end there. It then repeats part of its
neighbour's work and stores the same bytes, so no access needs a mask. Only an operand that ends
inside a block, or is smaller than a chunk, is masked, or if it is not aligned, padded.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mxfp import _compat
from mxfp._arrays import ceil_div, crop, pad_to, round_up
from mxfp._mosaic.indices import Index, even_share
from mxfp._mosaic.launch import Ref, launch
from mxfp.backends.quantize.chunks import Buffer, Chunk, Source
from mxfp.backends.quantize.geometry import BLOCKS, ROWS, SQUARE, WITHIN, Geometry

_ROUNDS = 512  # Passes that share a kernel take this many turns, so none runs far ahead.
_LAG = 4  # Turns. A pass over columns trails, as one over rows reads memory in longer runs.
_BAND = 4  # Squares side by side along K, so that what they write turned is contiguous too.
_BATCH = 2  # In a grid, it follows ROWS and BLOCKS.
LONGEST_VECTOR = 16  # Values that one access moves.


def _is_buffer(x: Any) -> bool:
    return isinstance(x, Buffer)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Pass:
    """Calls `body(chunks, **inputs, **outputs)` on runs of chunks that cover `source`, an input."""

    body: functools.partial[None]
    geometry: Geometry
    inputs: Mapping[str, Source]
    outputs: dict[str, Buffer]

    def tree_flatten(self) -> tuple[list[jax.Array], Any]:
        """The input arrays are the leaves. The rest compares by value, which a partial does not."""
        arrays, inputs = jax.tree.flatten(self.inputs)
        body = self.body.func, self.body.args, self.body.keywords
        return arrays, (body, self.geometry, inputs, list(self.outputs.items()))

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: list[jax.Array]) -> "Pass":
        (body, args, keywords), geometry, inputs, outputs = rest
        body = functools.partial(body, *args, **keywords)
        return cls(body, geometry, jax.tree.unflatten(inputs, arrays), dict(outputs))

    @property
    def source(self) -> Buffer:
        return jax.tree.leaves(self.inputs["source"], _is_buffer)[0]

    @property
    def size(self) -> tuple[int, int, int]:
        """The batch, rows and blocks."""
        batch, rows, length = self.source.extent
        return batch, rows, ceil_div(length, self.source.width)

    @property
    def padded(self) -> tuple[int, int, int]:
        """When the last chunk moves back, its vectors along rows, or its square, stay aligned."""
        (batch, rows, blocks), (chunk_rows, chunk_blocks, _) = self.size, self.geometry.shape
        alignment = chunk_rows if self.geometry == SQUARE else self.geometry.thread[ROWS]
        return batch, max(round_up(rows, alignment), chunk_rows), max(blocks, chunk_blocks)

    @property
    def grid(self) -> tuple[int, int, int]:
        (batch, rows, blocks), (chunk_rows, chunk_blocks, _) = self.padded, self.geometry.shape
        run = chunk_blocks * self.geometry.chunks
        return batch, ceil_div(rows, chunk_rows), ceil_div(blocks, run)

    @property
    def _overhangs(self) -> bool:
        batch, rows, blocks = self.padded
        return (batch, rows, blocks * self.source.width) != self.source.extent

    def _is_masked(self, buffer: Buffer) -> bool:
        """A buffer like the source needs no padded copy, if its vectors stay whole and aligned."""
        if buffer.lines is not None:
            return True
        is_like = buffer.width == self.geometry.shape[WITHIN] == self.source.width
        is_aligned = self._unpadded(buffer)[2] % LONGEST_VECTOR == 0
        return self._overhangs and is_like and buffer.row_span == 1 and is_aligned

    def _unpadded(self, buffer: Buffer) -> tuple[int, ...]:
        batch, rows, k = self.source.extent
        return (batch, k, rows) if buffer.transposed else (batch, rows, k)

    def _split(self, buffer: Buffer, x: jax.Array | Ref) -> Any:
        shape = buffer.shape(*self.padded, split=True)
        return x if x.shape == shape else x.reshape(shape)

    def arguments(self) -> list[jax.Array]:
        def argument(b: Buffer) -> jax.Array:
            if self._is_masked(b):
                return b.turn(b.data)
            padded = pad_to(b.turn(b.data), b.shape(*self.padded))
            # Left whole, it is the same array for every pass. No interpreted Ref can be reshaped.
            return self._split(b, padded) if _compat.interpreting_kernels() else padded

        def lines(b: Buffer) -> jax.Array | None:
            if b.lines is None:
                return None
            extra = self.padded[2] * b.width - b.lines.shape[1]
            padded = jnp.pad(b.lines, [(0, 0), (0, extra)], constant_values=b.data.shape[2])
            return padded.reshape(len(padded), -1, b.width)

        buffers = jax.tree.leaves(self.inputs, _is_buffer)
        return jax.tree.leaves([(argument(b), lines(b)) for b in buffers])

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                self._unpadded(b) if self._is_masked(b) else b.shape(*self.padded, split=True),
                b.data,
            )
            for b in self.outputs.values()
        ]

    def finish(self, results: list[jax.Array]) -> list[jax.Array]:
        def result(b: Buffer, x: jax.Array) -> jax.Array:
            if self._is_masked(b):
                return b.turn(x)
            if b.by_steps:
                return crop(lax.collapse(x.swapaxes(1, 2), 2), self.size)
            return b.turn(crop(x.reshape(b.shape(*self.padded)), b.shape(*self.size)))

        return list(map(result, self.outputs.values(), results))

    def run(self) -> list[jax.Array]:
        return run_passes(self)[0]

    @property
    def _order(self) -> tuple[int, ...]:
        """The grid's axes, the fastest first."""
        source = self.source
        if source.lines is not None and source.lines.size >= 2 * source.data.shape[2]:
            return BLOCKS, _BATCH, ROWS  # Tokens repeat, and a strip of them stays in the L2 cache.
        return (ROWS, BLOCKS, _BATCH) if source.transposed else (BLOCKS, ROWS, _BATCH)

    def run_block(self, index: jax.Array, refs: list[Ref]) -> None:
        """The work of one thread block. Neighbours read neighbouring memory."""
        grid, size, place = [*self.grid[1:], self.grid[0]], self.padded[1:], {}
        band = math.gcd(grid[BLOCKS], _BAND) if self.geometry == SQUARE else 1
        index, in_band = lax.div(index, band), lax.rem(index, band)
        grid[BLOCKS] //= band
        for axis in self._order:
            index, place[axis] = lax.div(index, grid[axis]), lax.rem(index, grid[axis])
        place[BLOCKS] = place[BLOCKS] * band + in_band

        def window(axis: int, count: int, i: int) -> Any:
            extent = self.geometry.shape[axis]
            start, overhangs = (place[axis] * count + i) * extent, size[axis] % (count * extent)
            return pl.ds(jnp.minimum(start, size[axis] - extent) if overhangs else start, extent)

        rows, count = window(ROWS, 1, 0), self.geometry.chunks
        edges = self.source.extent[1:] if self._overhangs else None
        chunks = [
            Chunk(self.geometry, (place[_BATCH], rows, window(BLOCKS, count, i)), edges)
            for i in range(count)
        ]
        unused = iter(refs)

        def in_kernel(b: Buffer) -> Buffer:
            data, lines = next(unused), None if b.lines is None else next(unused)
            data = data if self._is_masked(b) else self._split(b, data)
            return dataclasses.replace(b, data=data, lines=lines, is_masked=self._is_masked(b))

        inputs = jax.tree.map(in_kernel, self.inputs, is_leaf=_is_buffer)
        self.body(chunks, **inputs, **{name: in_kernel(b) for name, b in self.outputs.items()})


@jax.jit  # Equal passes are traced, lowered and compiled once.
def run_passes(*passes: Pass) -> list[list[jax.Array]]:
    """The results of each pass: [batch, rows], or [batch, rows, at least K].

    Several passes over one array share a kernel, and sweep it side by side. What one has read,
    the others then find in the L2 cache.
    """
    counts = [math.prod(each.grid) for each in passes]
    rounds = min(_ROUNDS, *counts) if len(passes) > 1 else 1
    shares = [ceil_div(count, rounds) for count in counts]
    inputs, input_tree = jax.tree.flatten([each.arguments() for each in passes])
    outputs, output_tree = jax.tree.flatten([each.result_types() for each in passes])

    def kernel(block: Index, *refs: Ref) -> None:
        sources = jax.tree.unflatten(input_tree, refs[: len(inputs)])
        results = jax.tree.unflatten(output_tree, refs[len(inputs) :])
        round, turn = block
        if len(passes) == 1:
            return passes[0].run_block(turn, sources[0] + results[0])
        for i, each in enumerate(passes):
            lag = _LAG % rounds * each.source.transposed
            first, end = even_share(counts[i], rounds, lax.rem(round + (rounds - lag), rounds))
            index = first + turn - sum(shares[:i])
            work = functools.partial(each.run_block, index, sources[i] + results[i])
            pl.when((index >= first) & (index < end))(work)

    name = "_".join(dict.fromkeys(each.body.func.__name__ for each in passes))
    results = launch(kernel, inputs, outputs, (rounds, sum(shares)), kernel_name=f"mxfp_{name}")
    return list(map(Pass.finish, passes, jax.tree.unflatten(output_tree, results)))
