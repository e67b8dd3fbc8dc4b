"""Kernels written thread by thread, for operands that are decoded in registers.

Every array here is [..., 128]: its last axis is the warpgroup's threads, and the others are
registers. Each operation also has a meaning in plain JAX, so the interpreter checks which
thread holds what.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from mxfp import _compat
from mxfp._mosaic.addresses import base_address, byte_addresses
from mxfp._mosaic.indices import check_count
from mxfp._mosaic.intrinsics import SCHEDULING_FENCE, from_scalars, scalars_of
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.transfers import store_window
from mxfp._mosaic.wgmma import SWIZZLE

THREADS = 128
_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # By bytes.
_LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((THREADS,), (32,), (1,))), (-3,), (-2,), -1)


def index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_LAYOUT)


def place() -> tuple[jax.Array, jax.Array, jax.Array]:
    """The thread's warp, and g and t for its lane 4g + t."""
    return index() >> 5, (index() >> 2) & 7, index() & 3


def full(shape: Sequence[int], value: Any, dtype: Any = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.full((*shape, THREADS), value, dtype), _LAYOUT)


def _inline(
    fn: Callable[..., Any],
    arguments: Sequence[Any],
    shape: Sequence[int] = (),
    dtype: Any = None,
    swizzled: bool = False,
) -> Any:
    """`fn` on one thread's view: object arrays of MLIR values, and a memref for a Ref."""
    is_array = [isinstance(x, jax.Array) and not isinstance(x, jax.Ref) for x in arguments]
    result = dtype and plgpu.ShapeDtypeStruct((*shape, THREADS), dtype, _LAYOUT)

    ref_type = _compat.inline_ref_type((SWIZZLE,) * swizzled, write=dtype is None)

    def view(x: Any) -> Any:
        if isinstance(x, mgpu.FragmentedArray):
            return np.fromiter(scalars_of(x), object).reshape(x.shape[:-1])
        return x

    @plgpu.inline_mgpu(
        arg_types=[_LAYOUT if flag else ref_type for flag in is_array],
        return_type=result,
    )
    def emit(_: Any, *values: Any) -> Any:
        scalars = fn(*map(view, values))
        signed = None if not dtype or jnp.issubdtype(dtype, jnp.floating) else dtype == jnp.int32
        return result and from_scalars(list(scalars), result.shape, _LAYOUT.to_mgpu(), signed)

    return emit(*arguments)


def _ptx(template: str, inputs: Sequence[Any], results: int = 1, dtype: Any = jnp.uint32) -> Any:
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


def instruction(
    template: str, meaning: Callable[..., jax.Array], *xs: jax.Array, dtype: Any = jnp.uint32
) -> jax.Array:
    """An elementwise PTX instruction, `$0` from `$1` and on."""
    if _compat.interpreting_kernels():
        return meaning(*xs)

    def each(*values: np.ndarray) -> list[Any]:
        rows = zip(*(v.flat for v in values), strict=True)
        return [_ptx(template, row, dtype=dtype)[0] for row in rows]

    return _inline(each, xs, xs[0].shape[:-1], dtype)


def seldom(
    where: jax.Array, template: str, meaning: Callable[..., jax.Array], x: jax.Array, y: jax.Array
) -> jax.Array:
    """`instruction` in the warps whose `where` is not 0. The others keep `x`, and branch past."""
    if _compat.interpreting_kernels():
        return jnp.where(spread(where, x) != 0, meaning(x, y), x)
    count = x.size // THREADS
    moves = " ".join(f"mov.b32 ${i}, ${count + i};" for i in range(count))
    pattern = template.replace("$0", "${0}").replace("$1", "${0}").replace("$2", "${1}")
    work = " ".join(pattern.format(i, 2 * count + i) for i in range(count))
    branch = f".reg .pred p; setp.eq.u32 p, ${3 * count}, 0; @p bra.uni done;"

    def each(*values: np.ndarray) -> list[Any]:
        return _ptx(
            f"{{{moves} {branch} {work} done:}}", [v for x in values for v in x.flat], count
        )

    return _inline(each, [x, y, where], x.shape[:-1], x.dtype)


def _take_rows(x: jax.Array, rows: list[int]) -> jax.Array:
    """For the interpreter: `x[rows]` by slices of even steps, as a kernel holds no constants."""
    parts = []
    while rows:
        first, step = rows[0], rows[min(1, len(rows) - 1)] - rows[0]
        count = next((i for i, row in enumerate(rows) if row != first + i * step), len(rows))
        count = count if step >= 0 else 1
        part = lax.slice_in_dim(x, first, first + (count - 1) * step + 1, max(step, 1))
        parts.append(jnp.broadcast_to(part, (count, THREADS)))
        rows = rows[count:]
    return jnp.concatenate(parts)


def regroup(fn: Callable[..., np.ndarray], *xs: jax.Array) -> jax.Array:
    """Renames registers, for free. `fn` indexes, reshapes or stacks NumPy stand-ins for `xs`."""
    ends = np.cumsum([x.size // THREADS for x in xs])
    parts = zip(np.split(np.arange(ends[-1]), ends[:-1]), xs, strict=True)
    sources = np.asarray(fn(*(part.reshape(x.shape[:-1]) for part, x in parts)))
    if _compat.interpreting_kernels():
        flat = jnp.concatenate([x.reshape(-1, THREADS) for x in xs])
        return _take_rows(flat, sources.ravel().tolist()).reshape(*sources.shape, THREADS)

    def pick(*values: np.ndarray) -> np.ndarray:
        return np.concatenate([v.ravel() for v in values])[sources.ravel()]

    return _inline(pick, xs, sources.shape, xs[0].dtype)


def stack(xs: Sequence[jax.Array]) -> jax.Array:
    return regroup(lambda *xs: np.stack(xs), *xs)


def in_turn(*xs: jax.Array) -> jax.Array:
    """Registers [..., n] as [..., n * len(xs)], taking one from each of `xs` in turn."""
    return regroup(lambda *xs: np.stack(xs, -1).reshape(*xs[0].shape[:-1], -1), *xs)


def spread(x: jax.Array, like: jax.Array, axis: int = 0) -> jax.Array:
    """Broadcasts the registers of `x`, whose axes start at `axis`, to those of `like`."""
    after = (1,) * (like.ndim - x.ndim - axis)
    return regroup(lambda x: np.broadcast_to(x.reshape(x.shape + after), like.shape[:-1]), x)


def exchange(x: jax.Array, lanes: int) -> jax.Array:
    """`x` of the thread whose index differs in the bits of `lanes`, within a warp."""
    template = f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, -1;"
    return instruction(template, lambda x: x[..., jnp.arange(THREADS) ^ lanes], x, dtype=x.dtype)


def reduce(combine: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """Reduces a thread's registers over their last axis, whose length is a power of two."""
    while x.shape[-2] > 1:
        x = combine(*(regroup(lambda x, i=i: x[..., i::2], x) for i in range(2)))
    return regroup(lambda x: x[..., 0], x)


def across_lanes(combine: Callable[..., jax.Array], x: jax.Array, lanes: int = 4) -> jax.Array:
    """Reduces over each power of two of neighbouring `lanes`: by default, those that share a g."""
    for bit in range(lanes.bit_length() - 1):
        x = combine(x, exchange(x, 1 << bit))
    return x


def across_warp(operation: str, x: jax.Array) -> jax.Array:
    """The "max" or "min" of a warp's int32."""

    def meaning(x: jax.Array) -> jax.Array:
        return getattr(x.reshape(*x.shape[:-1], 4, 32), operation)(-1).repeat(32, -1)

    return instruction(f"redux.sync.{operation}.s32 $0, $1, -1;", meaning, x, dtype=jnp.int32)


def _places(ref: Ref, offsets: jax.Array, rows: jax.Array | None) -> list[jax.Array]:
    """The arguments of `byte_addresses`. The interpreter gets plain offsets into `ref`."""
    reach = math.prod(ref.shape if rows is None else ref.shape[1:]) * ref.dtype.itemsize
    check_count(reach, f"bytes in {'' if rows is None else 'a row of '}{ref.shape}")
    if rows is None:
        return [offsets]
    return [rows * reach + offsets] if _compat.interpreting_kernels() else [offsets, rows]


def load(
    ref: Ref, offsets: jax.Array, size: int, dtype: Any = jnp.uint32, rows: jax.Array | None = None
) -> jax.Array:
    """`size` bytes from each of the aligned byte `offsets` into contiguous global memory.

    The result is [..., words, 128]. One or two bytes fill a word. With `rows`, each offset counts
    from the start of its row, and `ref` may exceed the 2 GiB that an offset reaches.
    """
    width, words, places = math.gcd(size, 16), max(size // 4, 1), _places(ref, offsets, rows)
    if _compat.interpreting_kernels():
        at = places[0][..., None] + jnp.arange(size).reshape((1,) * offsets.ndim + (-1,))
        data = ref[...].ravel().view(jnp.uint8).at[at].get(mode="fill", fill_value=255)
        data = data.astype(jnp.uint32).reshape(*offsets.shape, words, -1)
        joined = sum(data[..., i] << 8 * i for i in range(data.shape[-1]))
        return lax.bitcast_convert_type(joined, dtype).mT
    count = max(width // 4, 1)
    results = ", ".join(f"${i}" for i in range(count))

    def each(memref: Any, *places: np.ndarray) -> list[Any]:
        return [
            value
            for address in byte_addresses(memref, *places)
            for start in range(0, size, width)
            for value in _ptx(
                f"ld.global.nc.{_ACCESS_TYPES[width]} {{{results}}}, [${count} + {start}];",
                [address],
                count,
                dtype,
            )
        ]

    return _inline(each, [ref, *places], (*offsets.shape[:-1], words), dtype)


def take(
    ref: Ref, rows: jax.Array, columns: jax.Array | None = None, dtype: Any = None
) -> jax.Array:
    """`ref[rows, columns]`, or each row's first entry, of 32-bit values, read as `dtype`."""
    offsets = full(rows.shape[:-1], 0, jnp.int32) if columns is None else columns * 4
    return regroup(lambda x: x[..., 0], load(ref, offsets, 4, dtype or ref.dtype, rows))


def _shared_load(
    operation: str,
    count: int,
    ref: Ref,
    rows: jax.Array,
    columns: jax.Array,
    swizzled: bool,
    skips: Sequence[int] = (0,),
    xors_last: bool = True,
) -> jax.Array:
    results = ", ".join(f"${i}" for i in range(count))
    # A swizzled row starts at a multiple of 128, so that its XOR can come last. If it comes first,
    # it leaves the loop, but each address then takes a register.
    starts = rows * (ref.shape[1] * ref.dtype.itemsize) + ((rows & 7) << 4 if swizzled else columns)
    starts, xors_last = starts if xors_last else starts ^ columns, swizzled and xors_last

    def each(memref: Any, starts: np.ndarray, columns: np.ndarray) -> list[Any]:
        base = llvm.trunc(starts.flat[0].type, base_address(memref), llvm.IntegerOverflowFlags.none)
        addresses = [llvm.add(base, x, llvm.IntegerOverflowFlags.nsw) for x in starts.flat]
        return [
            word
            for address in (map(llvm.xor, addresses, columns.flat) if xors_last else addresses)
            for skip in skips
            for word in _ptx(f"{operation} {{{results}}}, [${count} + {skip}];", [address], count)
        ]

    shape = (*rows.shape[:-1], count * len(skips))
    return _inline(each, [ref, starts, columns], shape, jnp.uint32, swizzled)


def load_shared(
    ref: Ref,
    rows: jax.Array,
    columns: jax.Array,
    size: int,
    swizzled: bool = False,
    skips: Sequence[int] = (0,),
) -> jax.Array:
    """As `load`, in a matrix in shared memory, at each of `skips` within 16 bytes."""
    if _compat.interpreting_kernels():
        return jnp.concatenate([load(ref, columns + i, size, rows=rows) for i in skips], -2)
    operation = f"ld.shared.{_ACCESS_TYPES[size]}"
    return _shared_load(operation, max(size // 4, 1), ref, rows, columns, swizzled, skips)


def publish(shared: Ref, x: jax.Array) -> None:
    """Puts 32-bit registers [n] in `shared` [n, 128], where every warp can read them."""
    plgpu.commit_smem()  # A barrier, for the warps that still read what was there.
    store_window(shared, (0, 1), _LAYOUT, x)
    plgpu.commit_smem()


def published_by(warp: jax.Array, shared: Ref) -> jax.Array:
    """What the same lane of that warp gave to `publish`."""
    rows = stack([full((), i, jnp.int32) for i in range(shared.shape[0])])
    words = load_shared(shared, rows, spread((warp * 32 + (index() & 31)) * 4, rows), 4)
    return lax.bitcast_convert_type(regroup(np.ravel, words), jnp.float32)


def load_matrices(
    ref: Ref, rows: jax.Array, columns: jax.Array, transposed: bool = False
) -> jax.Array:
    """Four 8 x 8 matrices of 16 bits for each warp, from swizzled bytes, as [..., 4] words.

    Lane 8i + j says where line j of matrix i starts. Lane 4g + t gets columns 2t and 2t + 1 of
    line g, or if `transposed`, column g of lines 2t and 2t + 1.
    """
    if _compat.interpreting_kernels():
        lines = load(ref, columns, 16, rows=rows).mT.view(jnp.uint16)
        lines = lines.reshape(*rows.shape[:-1], 4, 4, 8, 8).swapaxes(-3, -4)
        pairs = (lines.mT if transposed else lines).reshape(*rows.shape[:-1], 4, THREADS, 2)
        return lax.bitcast_convert_type(pairs, jnp.uint32)
    operation = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return _shared_load(operation, 4, ref, rows, columns, swizzled=True, xors_last=False)


def store(
    ref: Ref, offsets: jax.Array, x: jax.Array, rows: jax.Array | None = None, size: int = 4
) -> None:
    """Inverts `load` for 32-bit `x`. Nothing is stored at a negative offset.

    With `rows`, `ref` may be some columns of a matrix. A `size` of 1 or 2 stores so many low
    bytes of a single word.
    """
    words, places, size = x.shape[-2], _places(ref, offsets, rows), min(size, 4)
    if _compat.interpreting_kernels():
        at = places[0][..., None, :] // size + lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 2)
        x = x.view(jnp.uint32).astype(f"uint{8 * size}")
        whole = ref[...].ravel().view(x.dtype)
        at = jnp.where(offsets[..., None, :] < 0, whole.size, at)
        ref[...] = whole.at[at].set(x, mode="drop").view(ref.dtype).reshape(ref.shape)
        return
    count = math.gcd(words, 4)
    kind, values = _ACCESS_TYPES[count * size], ", ".join(f"${2 + i}" for i in range(count))

    def each(memref: Any, x: np.ndarray, *places: np.ndarray) -> None:
        addresses = byte_addresses(memref, *places)
        for address, offset, run in zip(
            addresses, places[0].flat, x.reshape(-1, words), strict=True
        ):
            for i in range(0, words, count):
                template = f"@p st.global.{kind} [$0 + {4 * i}], {{{values}}};"
                inputs = [address, offset, *run[i : i + count]]
                _ptx(f"{{.reg .pred p; setp.ge.s32 p, $1, 0; {template}}}", inputs, 0)

    _inline(each, [ref, x, *places])


def pin() -> None:
    """Keeps the loads so far ahead of what follows. ptxas would sink them to their first use."""
    if not _compat.interpreting_kernels():
        template = f"{{.reg .b32 low; mov.u32 low, %nsmid; {SCHEDULING_FENCE}}}"
        _inline(lambda: _ptx(template, [], 0), [])


def halves(words: jax.Array) -> jax.Array:
    """For the interpreter: the two bf16 of each word in float32, along a new last axis."""
    return lax.bitcast_convert_type(words, jnp.bfloat16).astype(jnp.float32)


def mma(a: jax.Array, b: jax.Array, total: jax.Array) -> jax.Array:
    """`total + a @ b.T` within each warp, on words of two bf16, summed in float32.

    Lane 4g + t holds a share of K, the same one in `a` and `b`, and:

      a [2, words]: rows g and g + 8.
      b [tiles, words]: row g of each tile of 8.
      total [2, tiles, 2]: rows g and g + 8, at columns 2t and 2t + 1 of each tile.
    """
    if _compat.interpreting_kernels():
        a, b = (halves(x).reshape(*x.shape[:2], 4, 8, 4, 2) for x in (a, b))
        product = jnp.einsum("rkwgth,jkwnth->rjwgn", a, b, precision="highest")
        return total + product.reshape(2, -1, THREADS, 2).mT
    template = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    def each(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        for k in range(0, a.shape[1], 2):
            for tile, row in enumerate(b):
                inputs = [*a[:, k : k + 2].T.flat, *row[k : k + 2], *total[:, tile].flat]
                sums = _ptx(template, inputs, 4, jnp.float32)
                total[:, tile] = np.fromiter(sums, object).reshape(2, 2)
        return total.ravel()

    return _inline(each, [a, b, total], total.shape[:-1], jnp.float32)


def as_matrix(words: jax.Array) -> jax.Array:
    """Words [2, n], placed as `mma`'s `total` is, as the warpgroup's bf16 [64, 8n]."""
    shape = (64, 8 * words.shape[1])
    if _compat.interpreting_kernels():
        values = lax.bitcast_convert_type(words, jnp.bfloat16).reshape(2, -1, 4, 8, 8)
        return values.transpose(2, 0, 3, 1, 4).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=[_LAYOUT],
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, plgpu.Layout.WGMMA),
    )
    def emit(_: Any, words: Any) -> Any:
        pair, layout = ir.VectorType.get((2,), ir.BF16Type.get()), mgpu.WGMMA_LAYOUT
        registers = np.fromiter((llvm.bitcast(pair, x) for x in scalars_of(words)), object)
        registers = registers.reshape(2, -1).T.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return emit(words)


def from_matrix(total: jax.Array) -> jax.Array:
    """The warpgroup's accumulator [64, 8n], as `mma`'s `total`."""
    shape = (2, total.shape[1] // 8, 2, THREADS)
    if _compat.interpreting_kernels():
        return total.reshape(4, 2, 8, -1, 4, 2).transpose(1, 3, 5, 0, 2, 4).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=[plgpu.Layout.WGMMA],
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, _LAYOUT),
    )
    def emit(_: Any, total: Any) -> Any:
        scalars = np.fromiter(scalars_of(total), object).reshape(-1, 2, 2).swapaxes(0, 1)
        return from_scalars(list(scalars.flat), shape, _LAYOUT.to_mgpu())

    return emit(total)
