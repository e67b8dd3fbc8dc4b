"""The GEMM's epilogue: an elementwise function of the product's slabs and other arrays' tiles.

It needs no shared memory of its own. The tiles arrive in the two buffers through which the results
then leave, half a slab in each. The first two arrive while the tensor cores work, and any others
while the slab's first half is computed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp import _compat
from mxfp._arrays import ceil_div, crop, pad_to
from mxfp._mosaic import accesses, bf16x2, fragments, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.intrinsics import quick_functions
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.schedulers import Group
from mxfp._mosaic.sizes import COLUMNS, SLAB
from mxfp._mosaic.transfers import load_window, store_swizzled, store_window
from mxfp._mosaic.warpgroups import copy_some_rows, load_vector, over_slab
from mxfp.backends.problem import Epilogue

_HALF, _WARPS = COLUMNS // 2, 4


def barriers(warpgroups: int) -> Any:
    return plgpu.Barrier(num_arrivals=2, num_barriers=warpgroups)


def in_memory(
    epilogue: Epilogue, out: jax.ShapeDtypeStruct, covered: tuple[int, int]
) -> tuple[Epilogue, list[jax.ShapeDtypeStruct]]:
    """Its inputs, and its outputs' types. The tiles have `covered` so many rows and columns.

    A vector for the rows has one axis, and those for the columns have two. For an amax, each thread
    writes a word: the largest of its warp's rows in two columns. Each half of a tile has its sums.
    """
    (batch, m, _), (rows, columns) = out.shape, covered

    def lay_out(x: jax.Array) -> jax.Array:
        if x.shape[1] == 1:
            lines = x[:, 0] if x.shape[2] > 1 else jnp.broadcast_to(x[:, 0], (len(x), columns))
            return pad_to(lines, (len(x), columns))
        return pad_to(x.ravel(), (rows,)) if x.shape[2] == 1 else pad_to(x, out.shape)

    halves = columns // _HALF
    types = {
        "whole": out,
        "amax": jax.ShapeDtypeStruct((batch, rows // SLAB, halves, registers.THREADS), jnp.uint32),
        "sum": jax.ShapeDtypeStruct((m, halves), jnp.float32),
    }
    laid_out = dataclasses.replace(epilogue, inputs=tuple(map(lay_out, epilogue.inputs)))
    return laid_out, [types[output.kind] for output in epilogue.outputs]


def from_memory(epilogue: Epilogue, results: Any, shape: tuple[int, int, int]) -> list[jax.Array]:
    batch, m, n = shape

    def amax(words: jax.Array) -> jax.Array:
        words = words[:, : ceil_div(m, SLAB)]
        # As integers, magnitudes keep their order, and NaN is the largest.
        pairs = [(x & 0x7FFF0000).max(1) for x in (words << 16, words)]
        largest = jnp.stack(pairs, -1).reshape(batch, -1, _WARPS, _HALF).max(2)
        return lax.bitcast_convert_type(largest, jnp.float32).reshape(batch, 1, -1)[..., :n]

    finish = {
        "whole": lambda x: crop(x, shape),
        "amax": amax,
        "sum": lambda halves: halves.sum(1).reshape(1, m, 1),
    }
    return [finish[output.kind](x) for output, x in zip(epilogue.outputs, results, strict=True)]


@dataclasses.dataclass(frozen=True)
class Finish:
    """A warpgroup's epilogue of the slab at `corner`, in a product of `size` rows and columns.

    Attributes:
      matrix: which of rhs's it is made from.
      group: the rows that it may write, if not all.
    """

    epilogue: Epilogue
    outputs: Sequence[Ref]
    buffers: Ref
    barrier: Ref
    corner: Index
    size: tuple[int, int]
    matrix: Any
    group: Group | None

    @property
    def _fetches(self) -> list[list[tuple[int, int]]]:
        """For each round, the half and the input that each buffer gets."""
        tiled = [i for i, x in enumerate(self.epilogue.inputs) if x.ndim == 3]
        return _in_pairs(list(itertools.product(range(2), tiled)))

    def _columns(self, half: int) -> Any:
        return pl.ds(self.corner[2] + half * _HALF, _HALF)

    def _window(self, ref: Ref, half: int) -> Ref:
        return ref.at[self.corner[0], pl.ds(self.corner[1], SLAB), self._columns(half)]

    def _fetch(self, wanted: list[tuple[int, int]]) -> None:
        plgpu.commit_smem()  # Every warp must have read what is there.
        for slot, (half, i) in enumerate(wanted):
            source = self._window(self.epilogue.inputs[i], half)
            plgpu.copy_gmem_to_smem(source, self.buffers.at[slot], self.barrier)

    def _take(self, wanted: list[tuple[int, int]]) -> dict[tuple[int, int], jax.Array]:
        plgpu.barrier_wait(self.barrier)
        return {
            key: load_window(self.buffers.at[slot], (0, 1), plgpu.Layout.WGMMA, swizzled=True)
            for slot, key in enumerate(wanted)
        }

    def start(self) -> None:
        if not self._fetches:
            return
        first, *later = self._fetches
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self._fetch(first)
        for half, i in () if _compat.interpreting_kernels() else itertools.chain(*later):
            plgpu.async_prefetch(self._window(self.epilogue.inputs[i], half))

    def _compute(self, product: jax.Array, half: int, tiles: Any) -> list[jax.Array]:
        def argument(i: int, ref: Ref) -> jax.Array:
            if ref.ndim == 3:
                return tiles[half, i]
            if ref.ndim == 1:
                return over_slab(load_vector(ref.at[pl.ds(self.corner[1], SLAB)], 0), 0, _HALF)
            line = ref.at[jnp.minimum(self.matrix, ref.shape[0] - 1), self._columns(half)]
            return over_slab(load_vector(line, 1), 1, _HALF)

        others = list(itertools.starmap(argument, enumerate(self.epilogue.inputs)))
        arguments = self.epilogue.arguments(product[:, half * _HALF :][:, :_HALF], others)
        overrides = quick_functions(plgpu.Layout.WGMMA)
        results = self.epilogue.producer.results(*arguments, overrides=overrides)
        for output, out in zip(self.epilogue.outputs, self.outputs, strict=True):
            if output.kind == "sum":
                self._sum(results[output.number].astype(jnp.float32), out, half)
        return results

    def _sum(self, x: jax.Array, out: Ref, half: int) -> None:
        (m, n), (_, row, column) = self.size, self.corner
        if n % (2 * COLUMNS):  # The tiles of a cluster may pass the edge, where anything can stand.
            place = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=plgpu.Layout.WGMMA)
            x = jnp.where(place < n - column - half * _HALF, x, 0)
        lines = self.group[1:] if self.group else (0, m)
        fragments.store_row_sums(out, (row, lax.div(column, _HALF) + half), lines, x)

    def _copy(self, buffer: Ref, out: Ref, half: int) -> None:
        whole = functools.partial(plgpu.copy_smem_to_gmem, buffer, self._window(out, half))
        if self.group is None:
            return whole()
        corner = self.corner[1], self._columns(half).start
        some = functools.partial(copy_some_rows, buffer, out.at[0], corner, self.group[1:])
        lax.cond(self.group.covers(corner[0], SLAB), whole, some)

    def _measure(self, buffer: Ref, out: Ref, half: int) -> None:
        """Rows past the edge repeat the last one."""
        (matrix, row, column), thread = self.corner, registers.index()
        first, last = (thread >> 5) * (SLAB // _WARPS), jnp.maximum(self.size[0] - 1 - row, 0)
        rows = registers.stack([jnp.minimum(first + i, last) for i in range(SLAB // _WARPS)])
        words = accesses.load_shared(
            buffer, rows, registers.spread((thread & 31) * 4, rows), 4, True
        )
        largest = registers.regroup(lambda x: x[0], registers.reduce(bf16x2.larger, words, 0))
        window = out.at[matrix, lax.div(row, SLAB), lax.div(column, _HALF) + half]
        store_window(window, (0,), registers.LAYOUT, largest)

    def _leave(self, pieces: list[tuple[int, int]], results: dict[int, list[jax.Array]]) -> None:
        """Each piece is a half of one of the producer's results."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, (half, number) in enumerate(pieces):
            store_swizzled(self.buffers.at[slot], results[half][number])
        plgpu.commit_smem()
        outputs = sorted(
            zip(self.epilogue.outputs, self.outputs, strict=True), key=lambda x: x[0].kind == "amax"
        )
        for (output, out), (slot, (half, number)) in itertools.product(outputs, enumerate(pieces)):
            if output == (number, "amax"):
                self._measure(self.buffers.at[slot], out, half)
            elif output == (number, "whole"):
                self._copy(self.buffers.at[slot], out, half)

    def run(self, total: jax.Array) -> None:
        """It must have been started."""
        product, rounds = total.astype(jnp.bfloat16), self._fetches
        tiles = self._take(rounds[0]) if rounds else {}
        for wanted in rounds[1:]:
            self._fetch(wanted)
        results = {0: self._compute(product, 0, tiles)}
        for wanted in rounds[1:]:
            tiles |= self._take(wanted)
        numbers = dict.fromkeys(number for number, kind in self.epilogue.outputs if kind != "sum")
        for pieces in _in_pairs(list(itertools.product(range(2), numbers))):
            if 1 not in results and any(half for half, _ in pieces):
                results[1] = self._compute(product, 1, tiles)
            self._leave(pieces, results)
        if 1 not in results:
            self._compute(product, 1, tiles)


def _in_pairs(items: list[Any]) -> list[list[Any]]:
    return [items[i : i + 2] for i in range(0, len(items), 2)]
