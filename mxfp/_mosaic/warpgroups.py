"""What kernels share in which one warpgroup copies and the others multiply."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import GroupedOrder, TileOrder, launch_scheduled
from mxfp._mosaic.sizes import COLUMNS, SLAB, STEP
from mxfp._mosaic.transfers import load_window, store_patch, store_swizzled
from mxfp._mosaic.wgmma import SWIZZLE

_SLOTS, _SLOT_WIDTH = 2, 128  # A slab leaves through two swizzled buffers, this many bytes wide.
STORE_BYTES = _SLOTS * SLAB * _SLOT_WIDTH
BY_ROW = plgpu.Layout.WGMMA.reduce(1)
# Registers of a copying and of a multiplying thread, by how many warpgroups multiply.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


def specialize(
    count: int, rings: Sequence[Ring], copy: Callable[[], None], multiply: Callable[[], None]
) -> None:
    """Runs `multiply` in the first `count` warpgroups. One more fills `rings` with `copy`."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == count)
    def _() -> None:
        if count in _REGISTERS:
            plgpu.set_max_registers(_REGISTERS[count][0], action="decrease")
        copy()
        for ring in rings:
            ring.drain()

    @pl.when(warpgroup < count)
    def _() -> None:
        if count in _REGISTERS:
            plgpu.set_max_registers(_REGISTERS[count][1], action="increase")
        for ring in rings:
            ring.release_all()
        multiply()
        plgpu.wait_smem_to_gmem(0)


def load_vector(ref: Ref, axis: int) -> jax.Array:
    """A value for each row (`axis` 0) or column of a slab, in the threads that hold those."""
    return load_window(ref, (0,), plgpu.Layout.WGMMA.reduce(1 - axis))


def over_slab(vector: jax.Array, axis: int, columns: int = COLUMNS) -> jax.Array:
    """Broadcasts such a vector over the slab."""
    matrix = lax.broadcast_in_dim(vector, (SLAB, columns), [axis])
    return plgpu.layout_cast(matrix, plgpu.Layout.WGMMA)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((SLAB, columns), jnp.float32), plgpu.Layout.WGMMA)


def launch_persistent(
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    order: TileOrder | GroupedOrder,
    max_workers: int,
    count: int,
    **options: Any,
) -> list[jax.Array]:
    """`launch_scheduled`, in `count` warpgroups and one that copies."""
    options |= {"num_threads": count + 1, "thread_name": "warpgroup"}
    return launch_scheduled(kernel, inputs, outputs, order, max_workers, **options)


def panels(count: tuple[int, ...], rows: int, columns: int, dtype: Any) -> Any:
    """The scratch type of `count` matrices that the tensor cores read."""
    width = STEP // np.dtype(dtype).itemsize
    return plgpu.SMEM((*count, ceil_div(columns, width), rows, width), dtype, transforms=(SWIZZLE,))


def fill_panels(
    ring: Ring, slot: jax.Array, source: Ref, rows: tuple[Any, ...], first: jax.Array, buffer: Ref
) -> None:
    """Copies `source[*rows, first:]`, a panel at a time. Zeros stand for what lies past an edge."""
    count, _, width = buffer.shape
    for i in range(count):
        ring.fill(slot, source.at[*rows, pl.ds(first + i * width, width)], buffer.at[i])


def store_buffers(count: int, dtype: np.dtype, slots: int = _SLOTS) -> Any:
    shape = (count, slots, SLAB, _SLOT_WIDTH // dtype.itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(SWIZZLE,))


def _staged(slab: jax.Array, buffers: Ref) -> Iterator[tuple[Ref, int]]:
    """Passes an accumulator through `buffers`, and gives each with its first column."""
    slots, _, width = buffers.shape
    for first in range(0, slab.shape[1], slots * width):
        starts = list(enumerate(range(first, slab.shape[1], width)[:slots]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, start in starts:
            store_swizzled(buffers.at[slot], slab[:, start : start + width])
        plgpu.commit_smem()
        yield from ((buffers.at[slot], start) for slot, start in starts)


def store_slab(
    slab: jax.Array, buffers: Ref, out: Ref, rows: tuple[Any, ...], column: jax.Array | int
) -> None:
    """Writes an accumulator to `out[*rows, column:]`, less what lies past an edge."""
    for buffer, start in _staged(slab.astype(out.dtype), buffers):
        plgpu.copy_smem_to_gmem(buffer, out.at[*rows, pl.ds(column + start, buffer.shape[1])])


def copy_some_rows(buffer: Ref, out: Ref, corner: Index, lines: Index) -> None:
    """From a store buffer, but only between a start and an end along the rows, as TMA cannot."""
    width, run = buffer.shape[1], 16 // out.dtype.itemsize
    tiling = plgpu.Tiling(((SLAB, width), (16, width), (4, width), (run,)))
    layout = plgpu.Layout.TILED(tiling, (-7,), (-3, -2), -1)  # Eight lanes take a row.
    store_patch(out, (0, 1), corner, lines, layout, load_window(buffer, (0, 1), layout, True))


def store_some_rows(slab: jax.Array, buffers: Ref, out: Ref, corner: Index, lines: Index) -> None:
    """As `store_slab`, by `copy_some_rows`."""
    for buffer, start in _staged(slab.astype(out.dtype), buffers):
        copy_some_rows(buffer, out, (corner[0], corner[1] + start), lines)
