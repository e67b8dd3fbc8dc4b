"""Launches memory-bound passes: which thread block takes which chunks.

A chunk that would overhang an edge is moved back to end there. It then repeats part of its
neighbour's work and stores the same bytes, so no access needs a mask.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mxfp._arrays import ceil_div, crop, pad_to, round_up
from mxfp._mosaic.indices import Index, even_share
from mxfp._mosaic.launch import Ref, launch
from mxfp.backends.hopper.quantize.chunks import Buffer, Chunk
from mxfp.backends.hopper.quantize.geometry import BLOCKS, ROWS, SQUARE, Geometry

_ROUNDS = 512  # Passes that share a kernel take this many turns, so none runs far ahead.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Pass:
    """Calls `body(chunks, **inputs, **outputs)` on runs of chunks that cover the first input."""

    body: functools.partial[None]
    geometry: Geometry
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]

    def tree_flatten(self) -> tuple[list[jax.Array], Any]:
        """The input arrays are the leaves. The rest compares by value, which a partial does not."""
        inputs = [(name, dataclasses.replace(b, data=None)) for name, b in self.inputs.items()]
        rest = (
            self.body.func,
            self.body.args,
            self.body.keywords,
            self.geometry,
            inputs,
            list(self.outputs.items()),
        )
        return [b.data for b in self.inputs.values()], rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: list[jax.Array]) -> "Pass":
        body, args, keywords, geometry, inputs, outputs = rest
        pairs = zip(inputs, arrays, strict=True)
        filled = {name: dataclasses.replace(b, data=x) for (name, b), x in pairs}
        return cls(functools.partial(body, *args, **keywords), geometry, filled, dict(outputs))

    @property
    def source(self) -> Buffer:
        return next(iter(self.inputs.values()))

    @property
    def size(self) -> tuple[int, int, int]:
        """The batch, rows and blocks."""
        batch, rows, length = self.source.data.shape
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

    def arguments(self) -> list[jax.Array]:
        return [
            pad_to(b.turn(b.data), b.shape(*self.padded)).reshape(b.shape(*self.padded, split=True))
            for b in self.inputs.values()
        ]

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(b.shape(*self.padded, split=True), b.data)
            for b in self.outputs.values()
        ]

    def finish(self, results: list[jax.Array]) -> list[jax.Array]:
        return [
            b.turn(crop(x.reshape(b.shape(*self.padded)), b.shape(*self.size)))
            for b, x in zip(self.outputs.values(), results, strict=True)
        ]

    def run(self) -> list[jax.Array]:
        return run_passes(self)[0]

    def run_block(self, index: jax.Array, refs: list[Ref]) -> None:
        """The work of one thread block. Neighbours read neighbouring memory."""
        grid, size, place = self.grid[1:], self.padded[1:], {}
        for axis in (ROWS, BLOCKS) if self.source.transposed else (BLOCKS, ROWS):
            index, place[axis] = lax.div(index, grid[axis]), lax.rem(index, grid[axis])

        def window(axis: int, count: int, i: int) -> Any:
            extent = self.geometry.shape[axis]
            start, overhangs = (place[axis] * count + i) * extent, size[axis] % (count * extent)
            return pl.ds(jnp.minimum(start, size[axis] - extent) if overhangs else start, extent)

        rows, count = window(ROWS, 1, 0), self.geometry.chunks
        chunks = [
            Chunk(self.geometry, (index, rows, window(BLOCKS, count, i))) for i in range(count)
        ]
        named = zip((self.inputs | self.outputs).items(), refs, strict=True)
        self.body(chunks, **{name: dataclasses.replace(b, data=ref) for (name, b), ref in named})


@jax.jit  # Equal passes are traced, lowered and compiled once.
def run_passes(*passes: Pass) -> list[list[jax.Array]]:
    """The results of each pass: [batch, rows], or [batch, rows, blocks * width] in whole blocks.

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
            first, end = even_share(counts[i], rounds, round)
            index = first + turn - sum(shares[:i])
            work = functools.partial(each.run_block, index, sources[i] + results[i])
            pl.when((index >= first) & (index < end))(work)

    name = "_".join(dict.fromkeys(each.body.func.__name__ for each in passes))
    results = launch(kernel, inputs, outputs, (rounds, sum(shares)), kernel_name=f"mxfp_{name}")
    return list(map(Pass.finish, passes, jax.tree.unflatten(output_tree, results)))
