"""Where a thread's values lie in memory, for inline Mosaic code.

An offset takes 32 bits if those reach the whole reference, and otherwise 64, which cost more
instructions and registers.
"""

import functools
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


def _thread_offset(layout: Any, strides: Sequence[int], width: Any) -> Any:
    """How many vectors lie between the first thread's registers and this thread's."""
    steps, extents = layout.tiling.tile_strides(tuple(strides)), layout.tiled_tiling_shape
    thread, offset, threads = mgpu.utils.thread_idx(), mgpu.c(0, width), 1
    for dim in reversed((*layout.warp_dims, *layout.lane_dims)):
        is_replicated = isinstance(dim, plgpu.Replicated)
        count = dim.times if is_replicated else extents[dim]
        if not is_replicated:
            group = arith.divui(thread, mgpu.c(threads, thread.type))
            index = _widen(arith.remui(group, mgpu.c(count, thread.type)), width)
            step = mgpu.c(steps[dim] // layout.vector_length, width)
            offset = arith.addi(offset, arith.muli(index, step))
        threads *= count
    return offset


def _check_vectors(layout: Any, shape: Sequence[int], strides: Sequence[int]) -> None:
    """A vector must be contiguous, and start at a multiple of its length."""
    extents, steps = (
        layout.tiling.tile_shape(tuple(shape)),
        layout.tiling.tile_strides(tuple(strides)),
    )
    length, along = layout.vector_length, len(extents) + layout.vector_dim
    for dim, (extent, step) in enumerate(zip(extents, steps, strict=True)):
        if extent > 1 and (step != 1 if dim == along else step % length):
            raise ValueError(
                f"Memory with strides {strides} does not hold aligned vectors of {layout}. "
                "Pad the array, or choose a layout whose vectors run along its last axis."
            )


def register_pointers(
    memref: Any,
    axes: Sequence[int],
    layout: Any,
    vector: Any,
    swizzled: bool = False,
    columns: tuple[int, int] | None = None,
) -> list[Any]:
    """A pointer to each `vector` that this thread holds of `memref.transpose(axes)`.

    Args:
      swizzled: in each 8 rows of 128 bytes, the row's number is XORed into that of its 16 bytes.
      columns: the first and the count, to take only some along the last axis.
    """
    shape, strides = ([x[i] for i in axes] for x in (memref.type.shape, _strides(memref)))
    first, shape[-1] = columns or (0, shape[-1])
    _check_vectors(layout, shape, strides)
    base, width = mgpu.utils.memref_ptr(memref), _offset_type(memref)
    own, size = _thread_offset(layout, strides, width), mgpu.utils.bytewidth(vector)

    def constant(value: int) -> Any:
        return mgpu.c(value, width)

    @functools.cache
    def in_first_rows(start: int) -> Any:
        offset = arith.addi(own, constant(start)) if start else own
        if swizzled:
            row = arith.remui(arith.divui(offset, constant(128 // size)), constant(8))
            offset = arith.xori(offset, arith.muli(row, constant(16 // size)))
        return mgpu.utils.getelementptr(base, [offset], vector)

    def pointer(start: int) -> Any:
        """What the swizzle leaves alone is added last, and so folds into the instruction."""
        low = start % (1024 // size) if swizzled else 0
        return mgpu.utils.getelementptr(in_first_rows(low), [constant(start - low)], vector)

    starts = register_offsets(layout, tuple(shape), strides) + first * strides[-1]
    return list(map(pointer, (starts // layout.vector_length).tolist()))


def register_coordinates(layout: Any, shape: tuple[int, ...], weights: Sequence[int]) -> list[Any]:
    """For each register, the sum of its first value's indices, each times its weight."""
    i32 = ir.IntegerType.get_signless(32)
    own = _thread_offset(layout, [weight * layout.vector_length for weight in weights], i32)
    starts = register_offsets(layout, shape, weights).tolist()
    return [arith.addi(own, mgpu.c(start, i32)) for start in starts]


def bounded_pointers(
    memref: Any, axes: Sequence[int], coordinates: Sequence[list[Any]], lines: Sequence[Any] = ()
) -> list[tuple[Any, Any]]:
    """A pointer to each place in `memref.transpose(axes)`, and whether it lies inside.

    One that would not points to the start instead. `lines` narrows the first axis of `memref`
    to a start and an end.
    """
    base, width = mgpu.utils.memref_ptr(memref), _offset_type(memref)
    element = ir.IntegerType.get_signless(memref.type.element_type.width)

    def locate(*indices: Any) -> tuple[Any, Any]:
        checks, offset = [], mgpu.c(0, width)
        for index, axis in zip(indices, axes, strict=True):
            size = mgpu.c(memref.type.shape[axis], index.type)
            if lines and axis == 0:
                within, size = arith.subi(index, lines[0]), arith.subi(lines[1], lines[0])
            else:
                within = index
            checks.append(arith.cmpi(arith.CmpIPredicate.ult, within, size))
            step = arith.muli(_widen(index, width), mgpu.c(_strides(memref)[axis], width))
            offset = arith.addi(offset, step)
        is_inside = functools.reduce(arith.andi, checks)
        offset = arith.select(is_inside, offset, mgpu.c(0, width))
        return mgpu.utils.getelementptr(base, [offset], element), is_inside

    return list(map(locate, *coordinates))
