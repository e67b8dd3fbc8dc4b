"""Operations that Pallas lacks, written with Mosaic's lower layer.

The interpreter cannot run that layer, so each one also says the same thing in plain Pallas.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from mxfp import _compat
from mxfp._mosaic.addresses import register_offsets
from mxfp._numerics import packing, rounding
from mxfp._numerics.formats import ELEMENTS, INT8, Element

Layout: TypeAlias = Any

# ptxas moves nothing across a loop, even one that is never taken. `low` is never 0x3fff.
SCHEDULING_FENCE = (
    ".reg .pred never; again: setp.eq.u32 never, low, 0x3fff;"
    " @never nanosleep.u32 0; @never bra.uni again;"
)


def ptx(template: str, inputs: Sequence[Any], results: int = 1, dtype: Any = jnp.uint32) -> Any:
    """One statement, whose placeholders count the results and then the inputs."""
    kinds, result = {"f32": "f", "i32": "r", "i64": "l"}, mgpu.utils.dtype_to_ir_type(dtype)
    constraints = [f"={kinds[str(result)]}"] * results + [kinds[str(x.type)] for x in inputs]
    whole = llvm.StructType.get_literal([result] * results) if results > 1 else result
    value = llvm.inline_asm(
        whole if results else ir.Type.parse("!llvm.void"),
        list(inputs),
        template,
        ",".join(constraints),
        has_side_effects=not results or ".sync" in template or template.startswith("ld."),
    )
    return (
        [llvm.extractvalue(result, value, [i]) for i in range(results)] if results > 1 else [value]
    )


def scalars_of(array: Any) -> list[Any]:
    """A thread's values of a Mosaic array, in register order."""
    lanes = range(array.layout.vector_length)
    return [vector.extract(reg, [], [lane]) for reg in array.registers.flat for lane in lanes]


def from_scalars(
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
    strides = mgpu.utils.get_contiguous_strides(shape)
    step = layout.tiling.tile_strides(tuple(strides))[layout.vector_dim]
    lanes = np.arange(layout.vector_length) * step
    return np.add.outer(register_offsets(layout, shape, strides), lanes).ravel().tolist()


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
        held = dict(zip(_held_positions(x.layout, x.shape), scalars_of(x), strict=True))
        scalars = [held[sources.item(i)] for i in _held_positions(new.to_mgpu(), sources.shape)]
        return from_scalars(scalars, sources.shape, new.to_mgpu(), x.is_signed)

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
        count = x.layout.vector_length * shape[-1] // x.shape[-1]
        kind = ir.VectorType.get((count,), mgpu.utils.dtype_to_ir_type(dtype))
        views = [vector.bitcast(kind, register) for register in x.registers.flat]
        scalars = [vector.extract(view, [], [i]) for view in views for i in range(count)]
        return from_scalars(scalars, tuple(shape), new.to_mgpu(), is_signed=False)

    return emit(x)


def largest_pairs(x: jax.Array, old: Layout, new: Layout) -> jax.Array:
    """Of each 16 bf16 or float16 along the last axis, the largest even and odd one, with any sign.

    Mosaic's own reduction would first take apart the two values in each register.
    """
    shape = (*x.shape[:-1], x.shape[-1] // 8)
    if _compat.interpreting_kernels():
        bits = rounding.magnitude_bits(x).reshape(*x.shape[:-1], -1, 8, 2).max(axis=-2)
        return jax.lax.bitcast_convert_type(bits, x.dtype).reshape(shape)
    kind = "bf16x2" if x.dtype == jnp.bfloat16 else "f16x2"

    def larger(a: Any, b: Any) -> Any:
        return ptx(f"max.NaN.xorsign.abs.{kind} $0, $1, $2;", [a, b])[0]

    @plgpu.inline_mgpu(arg_types=[old], return_type=plgpu.ShapeDtypeStruct(shape, x.dtype, new))
    def emit(_: Any, x: Any) -> Any:
        i32, held = ir.IntegerType.get_signless(32), dict[int, Any]()
        starts = _held_positions(x.layout, x.shape)[::16]
        for start, register in zip(starts, x.registers.flat, strict=True):
            words = vector.bitcast(ir.VectorType.get((8,), i32), register)
            largest = functools.reduce(larger, (vector.extract(words, [], [i]) for i in range(8)))
            pair = llvm.bitcast(ir.VectorType.get((2,), x.mlir_dtype), largest)
            held |= {start // 8 + i: vector.extract(pair, [], [i]) for i in range(2)}
        scalars = [held[i] for i in _held_positions(new.to_mgpu(), shape)]
        return from_scalars(scalars, shape, new.to_mgpu())

    return emit(x)


def round_to_carriers(x: jax.Array, element: Element) -> jax.Array:
    """Float32 or float16 `x` rounded to `element`, saturating, in the dtype that carries it."""
    # The hardware's cast to fp8 rounds and saturates. The interpreter's is XLA's, which does not.
    if not element.is_fp8 or _compat.interpreting_kernels():
        x = rounding.round_to(x.astype(jnp.float32), element)
    return packing.to_carrier(x, element)


def round_to_int8(x: jax.Array, layout: Layout, noise: jax.Array | None = None) -> jax.Array:
    """The carriers of `rounding.round_to`, from float32, in two instructions. NaN gives any."""
    element = ELEMENTS["int8"]
    if _compat.interpreting_kernels():
        return packing.to_carrier(rounding.round_to(x, element, noise), element)
    arrays = [x * (1 / element.unit), *([] if noise is None else [noise])]
    # Rounded up, the difference keeps its ceiling.
    ceiling = "{.reg .f32 t; sub.rp.f32 t, $1, $2; cvt.rpi.sat.s8.f32 $0, t;}"
    template = "cvt.rni.sat.s8.f32 $0, $1;" if noise is None else ceiling

    @plgpu.inline_mgpu(
        arg_types=[layout] * len(arrays), return_type=plgpu.ShapeDtypeStruct(x.shape, INT8, layout)
    )
    def emit(_: Any, *arrays: Any) -> Any:
        words = (ptx(template, xs)[0] for xs in zip(*map(scalars_of, arrays), strict=True))
        scalars = [arith.trunci(ir.IntegerType.get_signless(8), word) for word in words]
        return from_scalars(scalars, x.shape, layout.to_mgpu(), is_signed=True)

    return emit(*arrays)


def quick_functions(layout: Layout) -> dict[str, Any]:
    """Functions of float32 to about 17 bits, in a fifth of the instructions, by `lax`'s names."""

    def exp(x: Any, sign: int = 1) -> Any:
        return (x * (sign * math.log2(math.e))).exp2(approx=True)

    def logistic(x: Any) -> Any:
        root = (exp(x, -1) + 1).rsqrt(approx=True)
        return root * root

    def apply(fn: Any, x: jax.Array) -> jax.Array:
        result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
        return plgpu.inline_mgpu(arg_types=[layout], return_type=result)(lambda _, x: fn(x))(x)

    quick = () if _compat.interpreting_kernels() else (exp, logistic)
    return {fn.__name__: functools.partial(apply, fn) for fn in quick}
