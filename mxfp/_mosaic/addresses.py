"""Where a thread's values lie in global memory, for inline Mosaic code.

An offset takes 32 bits if those reach the whole reference, and otherwise 64, which cost more
instructions and registers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm


def base_address(memref: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memref))


def _strides(memref: Any) -> list[int]:
    return memref.type.get_strides_and_offset()[0]


def _offset_type(memref: Any, unit: int = 1) -> Any:
    """The integer type for offsets into `memref`, if each element counts as `unit`."""
    last = sum((n - 1) * s for n, s in zip(memref.type.shape, _strides(memref), strict=True))
    return ir.IntegerType.get_signless(32 if (last + 1) * unit <= 2**31 else 64)


def _widen(x: Any, to: Any) -> Any:
    return x if x.type == to else arith.extsi(to, x)


def byte_addresses(memref: Any, offsets: np.ndarray, rows: np.ndarray | None = None) -> list[Any]:
    """The 64-bit addresses of byte `offsets` into the `rows` of `memref`, or into all of it."""
    base, itemsize = base_address(memref), mgpu.utils.bytewidth(memref.type.element_type)
    places = list(offsets.flat)
    if rows is not None:
        width = _offset_type(memref, itemsize)
        stride = mgpu.c(_strides(memref)[0] * itemsize, width)
        places = [
            arith.addi(arith.muli(_widen(row, width), stride), _widen(offset, width))
            for row, offset in zip(rows.flat, places, strict=True)
        ]
    return [llvm.add(base, _widen(x, base.type), llvm.IntegerOverflowFlags.nsw) for x in places]


def register_offsets(layout: Any, shape: tuple[int, ...], strides: Sequence[int]) -> np.ndarray:
    """Where each register of the first thread starts, in an array with these `strides`."""
    counts, steps = layout.registers_shape(shape), layout.tiling.tile_strides(tuple(strides))
    offsets = np.zeros(1, np.int64)
    for count, step in zip(counts, steps, strict=True):
        if count > 1:
            offsets = np.add.outer(offsets, np.arange(count) * step).ravel()
    return offsets


def register_pointers(memref: Any, axes: Sequence[int], layout: Any, vector: Any) -> list[Any]:
    """A pointer to each `vector` that this thread holds of `memref.transpose(axes)`.

    Mosaic's own loads and stores keep these offsets in 32 bits, however far apart the rows lie.
    """
    shape, strides = ([x[i] for i in axes] for x in (memref.type.shape, _strides(memref)))
    steps, length = layout.tiling.tile_strides(tuple(strides)), layout.vector_length
    width, thread = _offset_type(memref), mgpu.utils.thread_idx()
    offset, threads, extents = mgpu.c(0, width), 1, layout.tiled_tiling_shape
    for dim in reversed((*layout.warp_dims, *layout.lane_dims)):
        is_replicated = isinstance(dim, plgpu.Replicated)
        count = dim.times if is_replicated else extents[dim]
        if not is_replicated:
            group = arith.divui(thread, mgpu.c(threads, thread.type))
            index = _widen(arith.remui(group, mgpu.c(count, thread.type)), width)
            offset = arith.addi(offset, arith.muli(index, mgpu.c(steps[dim] // length, width)))
        threads *= count
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], vector)
    return [
        mgpu.utils.getelementptr(first, [mgpu.c(start // length, width)], vector)
        for start in register_offsets(layout, tuple(shape), strides).tolist()
    ]
