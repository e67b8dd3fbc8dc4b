"""The warpgroup product, in inline PTX, and in plain Pallas for the interpreter.

A matrix in shared memory has swizzled rows of 128 bytes. A wider one is a stack of such panels.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from mxfp import _compat
from mxfp._mosaic.intrinsics import SCHEDULING_FENCE, from_scalars, scalars_of
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.sizes import STEP
from mxfp._numerics.formats import E4M3, E5M2, INT8

SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
_PTX_TYPES = {E4M3: "e4m3", E5M2: "e5m2", INT8: "s8", np.dtype(jnp.bfloat16): "bf16"}
# High word of a wgmma operand descriptor: 128-byte swizzle, 1024 bytes per 8 rows.
_DESCRIPTOR_HIGH = (1 << 30) | (1024 >> 4)
FIRST_FREE_BARRIER = 8  # Mosaic numbers its own hardware barriers from 0.


class PingPongBarrier(NamedTuple):
    """Hardware barriers with which warpgroups take the tensor cores in turn."""

    own: jax.Array | None  # None: the warpgroup has its turn already.
    next: jax.Array | None  # None: it keeps the turn.

    @classmethod
    def start(cls, warpgroup: jax.Array, warpgroups: int) -> "PingPongBarrier":
        """Gives the first turn to warpgroup 0. All `warpgroups` must call this."""
        own = warpgroup + FIRST_FREE_BARRIER
        ping_pong = cls(own, jnp.where(warpgroup < warpgroups - 1, own + 1, FIRST_FREE_BARRIER))
        pl.when(warpgroup == warpgroups - 1)(lambda: _barrier("arrive", ping_pong.next))
        return ping_pong

    def take(self) -> None:
        _barrier("sync", self.own)

    def sit_out(self) -> None:
        """Passes a turn on unused."""
        self.take()
        _barrier("arrive", self.next)


def _barrier(operation: str, number: jax.Array | None) -> None:
    if _compat.interpreting_kernels():
        return

    @plgpu.inline_mgpu(arg_types=[plgpu.Layout.WG_SPLAT(())])
    def emit(_: Any, number: Any) -> None:
        void, ptx = ir.Type.parse("!llvm.void"), f"bar.{operation} $0, 256;"
        llvm.inline_asm(void, [number.registers.item()], ptx, "r", has_side_effects=True)

    emit(number)


class _Walk(NamedTuple):
    """How the instructions step through an operand in shared memory, in units of 16 bytes."""

    starts: list[int]
    leading: int = 0  # From one panel to the next, if one instruction reads them all.

    @classmethod
    def of(cls, memref: Any, steps: int, by_rows: bool) -> "_Walk":
        strides, size = memref.type.get_strides_and_offset()[0], memref.type.element_type.width
        panel = strides[0] * size // 128 if len(strides) == 3 else 0
        if by_rows:
            return cls([step * STEP for step in range(steps)], panel)
        return cls([step // 4 * panel + step % 4 * 2 for step in range(steps)])


def _wgmma_ptx(
    operands: dict[str, list[str]],
    instruction: str,
    walks: dict[str, _Walk],
    flags: list[int],
    fence: bool,
    pending: bool,
) -> str:
    """`operands` holds the placeholders of each of `tensor_core_product`'s arguments."""
    lines = [".reg .b32 low, first_a, first_b; .reg .b64 a, b;"]
    for name in walks:
        lines += [f"bfe.u32 low, {operands[name][0]}, 4, 14; mov.b32 first_{name}, low;"]
    lines += [SCHEDULING_FENCE] * fence + [f"bar.sync {own}, 256;" for own in operands["own"]]
    lines += ["wgmma.fence.sync.aligned;"]
    for step in range(len(walks["b"].starts)):
        for name, walk in walks.items():
            lines += [
                f"add.u32 low, first_{name}, {walk.starts[step] + (walk.leading << 16)};"
                f" mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"
            ]
        a = "a" if "a" in walks else f"{{{', '.join(operands['a'][4 * step :][:4])}}}"
        keep_sum = int(bool(operands["start"]) or step > 0)
        options = ", ".join(map(str, [keep_sum, *flags]))
        lines += [f"{instruction} {{{', '.join(operands['result'])}}}, {a}, b, {options};"]
    lines += [f"bar.arrive {next}, 256;" for next in operands["next"]]
    lines += [f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {int(pending)};"]
    return "{\n" + "\n".join(lines) + "\n}"


def _as_operand_registers(a: Any) -> list[Any]:
    """An accumulator's pairs, four bytes to a register, as `wgmma` takes them."""
    i16, i32 = (ir.IntegerType.get_signless(bits) for bits in (16, 32))
    if isinstance(a.mlir_dtype, ir.BF16Type):
        return [llvm.bitcast(i32, pair) for pair in a.registers.flat]
    pairs = a.registers.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(-1, 2)
    halves = [[mgpu.utils.bitcast(pair, i16) for pair in two] for two in pairs]
    return [
        llvm.bitcast(i32, vector.from_elements(ir.VectorType.get((2,), i16), h)) for h in halves
    ]


def _accumulator_from(ptx: str, like: Any, inputs: list[Any], tied: int) -> Any:
    """The accumulator that `ptx` writes. The first `tied` inputs are in its registers."""
    kind, count = mgpu.utils.dtype_to_ir_type(like.dtype), like.shape[1] // 2
    written = ["=f" if like.dtype == jnp.float32 else "=r"] * count
    constraints = [*written, *map(str, range(tied)), *["r"] * (len(inputs) - tied)]
    results = llvm.inline_asm(
        llvm.StructType.get_literal([kind] * count),
        inputs,
        ptx,
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    scalars = [llvm.extractvalue(kind, results, [i]) for i in range(count)]
    return from_scalars(scalars, like.shape, mgpu.WGMMA_LAYOUT, mgpu.utils.is_signed(like.dtype))


def _is_ref(x: Any) -> bool:
    return not isinstance(x, jax.Array) or isinstance(x, jax.Ref)


def _interpret_product(
    a: Ref | jax.Array, b: Ref, by_rows: bool, depth: int, first: jax.Array | None
) -> jax.Array:
    def whole(ref: Ref) -> jax.Array:
        x = ref[...].astype(jnp.float32)
        return x if x.ndim == 2 else jnp.concatenate(list(x), axis=1)

    if not _is_ref(a) and a.dtype != jnp.bfloat16:
        a = a.reshape(len(a), -1, 2, 4, 2).swapaxes(2, 3).reshape(a.shape)
    left = whole(a) if _is_ref(a) else a.astype(jnp.float32)
    right = whole(b) if by_rows else whole(b).T
    left, right = (
        lax.dynamic_slice_in_dim(x, 0 if first is None else first, depth, axis)
        for x, axis in ((left, 1), (right, 0))
    )
    return jnp.dot(left, right, precision="highest")


def register_order(columns: int) -> list[int]:
    """The order in which the tensor cores see an accumulator's columns, as an fp8 operand."""
    return np.arange(columns).reshape(-1, 2, 4, 2).transpose(0, 2, 1, 3).ravel().tolist()


def tensor_core_product(
    a: Ref | jax.Array,
    b: Ref,
    start: jax.Array | None = None,
    *,
    depth: int | None = None,
    first: jax.Array | None = None,
    by_rows: bool = False,
    ping_pong: PingPongBarrier | None = None,
    after_adds: bool = False,
    pending: bool = False,
) -> jax.Array:
    """`start + a @ b.T` for `a` of 64 rows, in registers or in shared memory.

    Without `start`, the first instruction overwrites the accumulator; `plgpu.wgmma` would
    clear it with one move a register.

    Args:
      a: fp8, int8 or bf16. For bytes in registers, `b` must be in `register_order`. The sum of
        int8 is an int32, and any other a float32.
      depth: how many columns to read, if not all.
      first: the column to start from, for fp8 in one panel of shared memory.
      by_rows: computes `a @ b` instead, which the tensor cores can do only in bf16.
      after_adds: keeps earlier arithmetic ahead of this. ptxas would hoist the product above
        the additions that free its registers, and then spill.
      pending: waits only for the product before. The result is then good for nothing but the
        next `start`, or `await_product`.
    """
    rows, columns = b.shape[-2], math.prod(b.shape) // b.shape[-2]
    depth, width = (rows, columns) if by_rows else (depth or columns, rows)
    dtype, sums = (np.dtype(np.int32), "s32") if a.dtype == INT8 else (np.dtype(np.float32), "f32")
    if _compat.interpreting_kernels():
        product = _interpret_product(a, b, by_rows, depth, first).astype(dtype)
        return product if start is None else start + product
    shape, in_registers, step = (a.shape[-2], width), not _is_ref(a), 32 // a.dtype.itemsize
    types = f"{_PTX_TYPES[a.dtype]}.{_PTX_TYPES[b.dtype]}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{step}.{sums}.{types}"
    # The signs of floats, and for bf16 whether each that lies in memory is transposed.
    flags = [1, 1] * (a.dtype != INT8) + [*[0] * (not in_registers), int(by_rows)] * (step == 16)
    optional = start, first, *(ping_pong or (None, None))
    starts, firsts, own, next = ([] if x is None else [x] for x in optional)
    tile, accumulator = plgpu.RefType((SWIZZLE,)), plgpu.Layout.WGMMA
    scalars = [[plgpu.Layout.WG_SPLAT(())] * len(x) for x in (firsts, own, next)]
    result = plgpu.ShapeDtypeStruct(shape, dtype, accumulator)

    @plgpu.inline_mgpu(
        arg_types=[
            accumulator if in_registers else tile,
            tile,
            [accumulator] * len(starts),
            *scalars,
        ],
        return_type=result,
    )
    def emit(_: Any, a: Any, b: Any, starts: list[Any], *scalars: list[Any]) -> Any:
        i32, count = ir.IntegerType.get_signless(32), shape[1] // 2
        firsts, own, next = ([x.registers.item() for x in each] for each in scalars)

        def address(ref: Any) -> list[Any]:
            base = llvm.ptrtoint(i32, mgpu.utils.memref_ptr(ref))
            return [arith.addi(base, *firsts) if firsts else base]

        inputs = {
            "start": [value for start in starts for value in scalars_of(start)],
            "a": _as_operand_registers(a) if in_registers else address(a),
            "b": address(b),
            "own": own,
            "next": next,
        }
        numbers = itertools.count()
        names = {
            k: [f"${n}" for _, n in zip(v, numbers, strict=False)]
            for k, v in ({"result": range(count)} | inputs).items()
        }
        values = [value for group in inputs.values() for value in group]
        walks = {} if in_registers else {"a": _Walk.of(a, depth // step, by_rows=False)}
        walks["b"] = _Walk.of(b, depth // step, by_rows)
        ptx = _wgmma_ptx(names, instruction, walks, flags, after_adds, pending)
        return _accumulator_from(ptx, result, values, tied=len(names["start"]))

    return emit(a, b, starts, firsts, own, next)


def await_product(total: jax.Array) -> jax.Array:
    """The result of a `pending` product, once it is there."""
    if _compat.interpreting_kernels():
        return total
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=[result.layout], return_type=result)
    def emit(_: Any, total: Any) -> Any:
        values = scalars_of(total)
        ptx = "wgmma.wait_group.sync.aligned 0;"
        return _accumulator_from(ptx, result, values, len(values))

    return emit(total)
