"""Operations that Pallas lacks, written with Mosaic's lower layer.

The interpreter cannot run that layer, so each one also says the same thing in plain Pallas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from mxfp import _compat
from mxfp._formats import E4M3, E5M2
from mxfp.backends.hopper.launch import Ref

Layout: TypeAlias = Any

SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
_PTX_TYPES = {E4M3: "e4m3", E5M2: "e5m2"}
# High word of a wgmma operand descriptor: 128-byte swizzle, 1024 bytes per 8 rows.
_DESCRIPTOR_HIGH = (1 << 30) | (1024 >> 4)
_FIRST_FREE_BARRIER = 8  # Mosaic numbers its own hardware barriers from 0.
# ptxas hoists a wgmma above the additions that free its registers, and then spills. It moves
# nothing across a loop, even one that is never taken.
_SCHEDULING_FENCE = (
    ".reg .pred never; again: setp.eq.u32 never, low, 0x3fff;"
    " @never nanosleep.u32 0; @never bra.uni again;"
)


class Relay(NamedTuple):
    """Hardware barriers with which warpgroups take the tensor cores in turn."""

    own: jax.Array
    next: jax.Array

    @classmethod
    def start(cls, warpgroup: jax.Array, warpgroups: int) -> "Relay":
        """Gives the first turn to warpgroup 0. All `warpgroups` must call this."""
        if not _compat.interpreting_kernels():

            @plgpu.inline_mgpu()
            def arrive(_: Any) -> None:
                ptx = f"bar.arrive {_FIRST_FREE_BARRIER}, 256;"
                llvm.inline_asm(ir.Type.parse("!llvm.void"), [], ptx, "", has_side_effects=True)

            pl.when(warpgroup == warpgroups - 1)(arrive)
        own = warpgroup + _FIRST_FREE_BARRIER
        return cls(own, jnp.where(warpgroup < warpgroups - 1, own + 1, _FIRST_FREE_BARRIER))


def _wgmma_ptx(columns: int, types: str, accumulate: bool, relay: bool, fence: bool) -> str:
    """Operands: the result's registers (twice if `accumulate`), two addresses, the relay."""
    count = columns // 2
    result = ", ".join(f"${i}" for i in range(count))
    a, b, own, next = (f"${count * (1 + accumulate) + i}" for i in range(4))
    lines = [".reg .b32 low; .reg .b64 a, b;"]
    for name, address in (("a", a), ("b", b)):
        lines += [f"bfe.u32 low, {address}, 4, 14; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"]
    lines += [_SCHEDULING_FENCE] * fence + [f"bar.sync {own}, 256;"] * relay
    lines += ["wgmma.fence.sync.aligned;"]
    for k in range(0, 128, 32):
        keep_sum = int(accumulate or k > 0)
        lines += [
            f"wgmma.mma_async.sync.aligned.m64n{columns}k32.f32.{types}"
            f" {{{result}}}, a, b, {keep_sum}, 1, 1;",
            "add.s64 a, a, 2; add.s64 b, b, 2;",  # 32 bytes on, in units of 16.
        ]
    lines += [f"bar.arrive {next}, 256;"] * relay
    lines += ["wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"]
    return "{\n" + "\n".join(lines) + "\n}"


def tensor_core_product(
    a: Ref,
    b: Ref,
    start: jax.Array | None = None,
    *,
    relay: Relay | None = None,
    after_adds: bool = False,
) -> jax.Array:
    """`start + a @ b.T` for swizzled fp8 tiles [64, 128] and [n, 128] in shared memory.

    Without `start`, the first instruction overwrites the accumulator; `plgpu.wgmma` would
    clear it with one move a register. `after_adds` keeps earlier arithmetic ahead of this.
    """
    shape = (a.shape[0], b.shape[0])
    if _compat.interpreting_kernels():

        def multiply(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
            return accumulator[...]

        product = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
        return product if start is None else start + product

    starts, barriers = [] if start is None else [start], list(relay or ())
    types = f"{_PTX_TYPES[a.dtype]}.{_PTX_TYPES[b.dtype]}"
    ptx = _wgmma_ptx(shape[1], types, bool(starts), bool(barriers), after_adds)
    tile, scalar, accumulator = (
        plgpu.RefType((SWIZZLE,)),
        plgpu.Layout.WG_SPLAT(()),
        plgpu.Layout.WGMMA,
    )

    @plgpu.inline_mgpu(
        arg_types=[tile, tile, [scalar] * len(barriers), [accumulator] * len(starts)],
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, accumulator),
    )
    def emit(_: Any, a: Any, b: Any, barriers: list[Any], starts: list[Any]) -> Any:
        f32, i32, count = ir.F32Type.get(), ir.IntegerType.get_signless(32), shape[1] // 2
        tied = [value for start in starts for value in _scalars(start)]
        integers = [llvm.ptrtoint(i32, mgpu.utils.memref_ptr(ref)) for ref in (a, b)]
        integers += [barrier.registers.item() for barrier in barriers]
        constraints = [*["=f"] * count, *map(str, range(len(tied))), *["r"] * len(integers)]
        results = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * count),
            [*tied, *integers],
            ptx,
            ",".join([*constraints, "~{memory}"]),
            has_side_effects=True,
        )
        scalars = [llvm.extractvalue(f32, results, [i]) for i in range(count)]
        return _from_scalars(scalars, shape, mgpu.WGMMA_LAYOUT)

    return emit(a, b, barriers, starts)


def _scalars(array: Any) -> list[Any]:
    """A thread's values of a Mosaic array, in register order."""
    lanes = range(array.layout.vector_length)
    return [vector.extract(reg, [], [lane]) for reg in array.registers.flat for lane in lanes]


def _from_scalars(
    scalars: list[Any], shape: tuple[int, ...], layout: Any, is_signed: bool | None = None
) -> Any:
    length = layout.vector_length
    register_type = ir.VectorType.get((length,), scalars[0].type)
    registers = np.empty(layout.registers_shape(shape), dtype=object)
    for i, index in enumerate(np.ndindex(registers.shape)):
        registers[index] = vector.from_elements(register_type, scalars[i * length :][:length])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def _held_positions(layout: Any, shape: tuple[int, ...]) -> list[int]:
    """Flat positions of the values that the first thread holds, in register order."""
    strides = layout.tiling.tile_strides(tuple(mgpu.utils.get_contiguous_strides(shape)))
    lanes = np.arange(layout.vector_length) * strides[layout.vector_dim]
    registers = np.ndindex(layout.registers_shape(shape))
    return [int(np.dot(index, strides) + lane) for index in registers for lane in lanes]


def rearrange(
    x: jax.Array, old: Layout, new: Layout, columns: Sequence[int] | None = None
) -> jax.Array:
    """`x[..., columns]` in layout `new`. No value may leave its thread."""
    if _compat.interpreting_kernels() or (old == new and columns is None):
        return x if columns is None else jnp.stack([x[..., i] for i in columns], axis=-1)
    sources = np.arange(x.size).reshape(x.shape)[..., columns or slice(None)]

    @plgpu.inline_mgpu(
        arg_types=[old], return_type=plgpu.ShapeDtypeStruct(sources.shape, x.dtype, new)
    )
    def emit(_: Any, x: Any) -> Any:
        held = dict(zip(_held_positions(x.layout, x.shape), _scalars(x), strict=True))
        scalars = [held[sources.item(i)] for i in _held_positions(new.to_mgpu(), sources.shape)]
        return _from_scalars(scalars, sources.shape, new.to_mgpu(), x.is_signed)

    return emit(x)


def reinterpret(x: jax.Array, dtype: Any, old: Layout, new: Layout) -> jax.Array:
    """Views the last axis, along which both layouts have their vectors, as unsigned `dtype`."""
    if _compat.interpreting_kernels():
        return x.view(dtype)
    shape = list(x.shape)
    shape[-1] = shape[-1] * x.dtype.itemsize // np.dtype(dtype).itemsize

    @plgpu.inline_mgpu(
        arg_types=[old], return_type=plgpu.ShapeDtypeStruct(tuple(shape), dtype, new)
    )
    def emit(_: Any, x: Any) -> Any:
        layout = new.to_mgpu()
        register_type = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.empty(layout.registers_shape(tuple(shape)), dtype=object)
        for index, register in zip(np.ndindex(registers.shape), x.registers.flat, strict=True):
            registers[index] = vector.bitcast(register_type, register)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=False)

    return emit(x)
