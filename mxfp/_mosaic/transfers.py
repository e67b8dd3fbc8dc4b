"""Loads and stores of whole arrays, between a layout's registers and memory.

Mosaic's own keep every offset in 32 bits, however far apart the rows lie. They also emit each
register's address afresh, and a store first loads what it overwrites. All that is optimized away,
but it would be half of a GEMM's operations, and take time to lower and to compile.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from mxfp import _compat
from mxfp._mosaic.addresses import bounded_pointers, register_coordinates, register_pointers
from mxfp._mosaic.intrinsics import Layout, scalars_of
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.wgmma import SWIZZLE

_MATRIX_SHAPE = "#nvvm.ld_st_matrix_shape<m=8, n=8>"
# Lane 8j + i gives `stmatrix` the address of row i of 8, at column 8j.
_MATRIX_LINES = mgpu.TiledLayout(
    plgpu.Tiling(((64, 32), (16, 32), (8, 32), (8,))), (-7,), (-2, -3), -1
)


def _transfer_type(memref: Any, layout: Any) -> Any:
    """A register's type in memory. LLVM has no 8-bit floats."""
    element = memref.type.element_type
    element = ir.IntegerType.get_signless(8) if element.width == 8 else element
    return ir.VectorType.get((layout.vector_length,), element)


def _bitcast(register: Any, to: Any) -> Any:
    return register if register.type == to else vector.bitcast(to, register)


def _as_array(
    loads: list[Any], memref: Any, dtype: Any, shape: tuple[int, ...], layout: Any
) -> Any:
    held = layout.registers_element_type(memref.type.element_type)
    registers = np.fromiter((_bitcast(load, held) for load in loads), object)
    return mgpu.FragmentedArray(
        _registers=registers.reshape(layout.registers_shape(shape)),
        _layout=layout,
        _is_signed=mgpu.utils.is_signed(dtype),
    )


def load_window(
    ref: Ref, axes: tuple[int, ...], layout: Layout, swizzled: bool = False
) -> jax.Array:
    """`ref[...].transpose(axes)`. The vectors of `layout` must be contiguous in memory."""
    if _compat.interpreting_kernels():
        return ref[...].transpose(axes)
    shape = tuple(ref.shape[axis] for axis in axes)

    @plgpu.inline_mgpu(
        arg_types=[_compat.inline_ref_type((SWIZZLE,) * swizzled, write=False)],
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def emit(_: Any, memref: Any) -> Any:
        tiled = layout.to_mgpu()
        stored = _transfer_type(memref, tiled)
        pointers = register_pointers(memref, axes, tiled, stored, swizzled)
        return _as_array(
            [llvm.load(stored, at) for at in pointers], memref, ref.dtype, shape, tiled
        )

    return emit(ref)


def _store_registers(
    memref: Any, axes: tuple[int, ...], x: Any, swizzled: bool, first: int = 0
) -> None:
    stored = _transfer_type(memref, x.layout)
    pointers = register_pointers(memref, axes, x.layout, stored, swizzled, (first, x.shape[-1]))
    for register, at in zip(x.registers.flat, pointers, strict=True):
        llvm.store(_bitcast(register, stored), at)


def store_window(ref: Ref, axes: tuple[int, ...], layout: Layout, x: jax.Array) -> None:
    """Inverts `load_window`."""
    if _compat.interpreting_kernels():
        ref[...] = x.transpose(np.argsort(axes).tolist())
        return

    @plgpu.inline_mgpu(arg_types=[_compat.inline_ref_type((), write=True), layout])
    def emit(_: Any, memref: Any, x: Any) -> None:
        _store_registers(memref, axes, x, swizzled=False)

    emit(ref, plgpu.layout_cast(x, layout))


def scatter(ref: Ref, offsets: jax.Array, layout: Layout, x: jax.Array) -> None:
    """Puts the low byte of each int32 at these uint32 `offsets` into contiguous memory."""
    if _compat.interpreting_kernels():
        ref[...] = ref[...].ravel().at[offsets].set(x.astype(ref.dtype)).reshape(ref.shape)
        return

    @plgpu.inline_mgpu(arg_types=[_compat.inline_ref_type((), write=True), layout, layout])
    def emit(_: Any, memref: Any, offsets: Any, x: Any) -> None:
        base, (byte, wide) = (
            mgpu.utils.memref_ptr(memref),
            map(ir.IntegerType.get_signless, (8, 64)),
        )
        for offset, value in zip(scalars_of(offsets), scalars_of(x), strict=True):
            at = mgpu.utils.getelementptr(base, [arith.extui(wide, offset)], byte)
            llvm.store(arith.trunci(byte, value), at)

    emit(ref, offsets, plgpu.layout_cast(x, layout))


def _patch_pointers(
    memref: Any, axes: tuple[int, ...], place: Any, shape: tuple[int, ...], layout: Any
) -> list[tuple[Any, Any]]:
    """`place` is the corner, and then the lines, if any."""
    place = [scalar.registers.item() for scalar in place]
    weights = ((1, 0), (0, 1)) if len(shape) == 2 else ((1, 0, 0), (0, shape[2], 1))
    coordinates = [
        [arith.addi(start, x) for x in register_coordinates(layout, shape, each)]
        for start, each in zip(place, weights, strict=False)
    ]
    return bounded_pointers(memref, axes, coordinates, place[2:])


def _load_inside(places: list[tuple[Any, Any]], stored: Any) -> list[Any]:
    return [
        arith.select(is_inside, llvm.load(stored, at), llvm.mlir_zero(stored))
        for at, is_inside in places
    ]


def _grown(x: jax.Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    """For the interpreter: the matrix, with room for a patch of `shape` anywhere."""
    return jnp.pad(x.transpose(axes), [(0, 2 * shape[0]), (0, 2 * math.prod(shape[1:]))])


def _store_lines(ref: Ref, corner: Any, lines: Any, x: jax.Array) -> None:
    """For the interpreter, which must not rewrite what other warpgroups are writing."""
    (row, column), (height, width) = corner, x.shape

    @pl.loop(jnp.maximum(row, lines[0]), jnp.minimum(row + height, lines[1]))
    def _(line: jax.Array) -> None:
        values = lax.dynamic_index_in_dim(x, line - row, keepdims=False)
        for first in range(0, ref.shape[1], width):
            window = ref.at[line, first : min(first + width, ref.shape[1])]
            pl.when(column == first)(
                functools.partial(jax.ref.set, window, ..., values[: window.shape[0]])
            )


def load_patch(
    ref: Ref, axes: tuple[int, ...], corner: Any, shape: tuple[int, ...], layout: Layout
) -> jax.Array:
    """Rows by blocks by values, from the `corner` of the matrix `ref[...].transpose(axes)` on.

    What lies past an edge is zero. No vector of `layout` may straddle one.
    """
    if _compat.interpreting_kernels():
        matrix = _grown(ref[...], axes, shape)
        return lax.dynamic_slice(matrix, corner, (shape[0], math.prod(shape[1:]))).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=[_compat.inline_ref_type((), write=False), *[plgpu.Layout.WG_SPLAT] * 2],
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def emit(_: Any, memref: Any, *place: Any) -> Any:
        tiled = layout.to_mgpu()
        stored = _transfer_type(memref, tiled)
        loads = _load_inside(_patch_pointers(memref, axes, place, shape, tiled), stored)
        return _as_array(loads, memref, ref.dtype, shape, tiled)

    return emit(ref, *corner)


def gather_patch(ref: Ref, row: jax.Array, lines: jax.Array, layout: Layout) -> jax.Array:
    """As `load_patch` of the transposed `ref` from a `row` on, but of the columns that are `lines`.

    `lines` has the patch's shape, and repeats along its rows.
    """
    if _compat.interpreting_kernels():
        matrix = lax.dynamic_slice_in_dim(_grown(ref[...], (1, 0), lines.shape), row, len(lines))
        return jnp.take(matrix, lines[0], axis=1, mode="clip")

    @plgpu.inline_mgpu(
        arg_types=[_compat.inline_ref_type((), write=False), plgpu.Layout.WG_SPLAT, layout],
        return_type=plgpu.ShapeDtypeStruct(lines.shape, ref.dtype, layout),
    )
    def emit(_: Any, memref: Any, row: Any, lines: Any) -> Any:
        tiled, stored = lines.layout, _transfer_type(memref, lines.layout)
        own = register_coordinates(tiled, lines.shape, (1, 0, 0))
        rows = [arith.addi(row.registers.item(), x) for x in own]
        places = bounded_pointers(memref, (1, 0), [rows, scalars_of(lines)[:: tiled.vector_length]])
        return _as_array(_load_inside(places, stored), memref, ref.dtype, lines.shape, tiled)

    return emit(ref, row, lines)


def store_patch(
    ref: Ref, axes: tuple[int, ...], corner: Any, lines: Any, layout: Layout, x: jax.Array
) -> None:
    """Inverts `load_patch`. What lies past an edge is dropped.

    Args:
      lines: a start and an end along the first axis of `ref`, which count as its edges, or ().
        With those, `x` is a matrix that starts at a multiple of its width, and `axes` are in order.
    """
    if _compat.interpreting_kernels():
        if lines:
            return _store_lines(ref, corner, lines, x)
        grown = _grown(ref[...], axes, x.shape)
        grown = lax.dynamic_update_slice(grown, lax.collapse(x, 1), corner)
        ref[...] = lax.slice(grown.transpose(axes), (0, 0), ref.shape)
        return
    scalars = [plgpu.Layout.WG_SPLAT] * (2 + len(lines))

    @plgpu.inline_mgpu(arg_types=[_compat.inline_ref_type((), write=True), layout, *scalars])
    def emit(_: Any, memref: Any, x: Any, *place: Any) -> None:
        stored = _transfer_type(memref, x.layout)
        places = _patch_pointers(memref, axes, place, x.shape, x.layout)
        for register, (at, is_inside) in zip(x.registers.flat, places, strict=True):
            with mgpu.when(is_inside):
                llvm.store(_bitcast(register, stored), at)

    emit(ref, plgpu.layout_cast(x, layout), *corner, *lines)


def _store_matrices(memref: Any, x: Any) -> None:
    """Each `stmatrix` writes four registers of 16-bit pairs: 8 x 32 values for each warp."""
    i32, shape = ir.IntegerType.get_signless(32), ir.Attribute.parse(_MATRIX_SHAPE)
    line = _transfer_type(memref, _MATRIX_LINES)
    pointers = register_pointers(memref, (0, 1), _MATRIX_LINES, line, swizzled=True)
    # A thread's registers alternate between its two rows.
    fours = x.registers.reshape(-1, 4, 2).swapaxes(1, 2).reshape(-1, 4)
    for registers, at in zip(fours, pointers, strict=True):
        words = [llvm.bitcast(i32, pair) for pair in registers]
        nvvm.stmatrix(at, words, nvvm.MMALayout.row, shape, nvvm.LdStMatrixEltType.B16)


def store_swizzled(ref: Ref, x: jax.Array, first: int = 0) -> None:
    """From an accumulator's layout to 64 swizzled rows of 128 bytes, from column `first` on.

    Values of 16 bits must fill the rows.
    """
    if _compat.interpreting_kernels():
        ref[:, first : first + x.shape[1]] = x
        return

    @plgpu.inline_mgpu(
        arg_types=[_compat.inline_ref_type((SWIZZLE,), write=True), plgpu.Layout.WGMMA]
    )
    def emit(_: Any, memref: Any, x: Any) -> None:
        if ref.dtype.itemsize == 2:
            _store_matrices(memref, x)
        else:
            _store_registers(memref, (0, 1), x, swizzled=True, first=first)

    emit(ref, x)
