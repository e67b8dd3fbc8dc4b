"""Each thread's own loads and stores, for kernels that are written with `registers`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir.dialects import llvm

from mxfp import _compat
from mxfp._mosaic.addresses import base_address, byte_addresses
from mxfp._mosaic.indices import check_count
from mxfp._mosaic.intrinsics import ptx
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import (
    LAYOUT,
    THREADS,
    full,
    index,
    inline,
    regroup,
    spread,
    stack,
    synchronize,
)
from mxfp._mosaic.transfers import store_window

_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # By bytes.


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
            for value in ptx(
                f"ld.global.nc.{_ACCESS_TYPES[width]} {{{results}}}, [${count} + {start}];",
                [address],
                count,
                dtype,
            )
        ]

    return inline(each, [ref, *places], (*offsets.shape[:-1], words), dtype)


def prefetch(ref: Ref, rows: jax.Array) -> None:
    """Asks the L2 cache for these `rows` of a matrix in global memory."""
    if _compat.interpreting_kernels():
        return

    def each(memref: Any, *places: np.ndarray) -> None:
        for address in byte_addresses(memref, *places):
            for start in range(0, ref.shape[1] * ref.dtype.itemsize, 128):
                ptx(f"prefetch.global.L2 [$0 + {start}];", [address], 0)

    inline(each, [ref, full(rows.shape[:-1], 0, jnp.int32), rows])


def take(
    ref: Ref, rows: jax.Array, columns: jax.Array | None = None, dtype: Any = None
) -> jax.Array:
    """`ref[rows, columns]`, or each row's first entry, read as `dtype`. A byte fills a uint32."""
    size, whole = ref.dtype.itemsize, ref.dtype if ref.dtype.itemsize == 4 else jnp.uint32
    offsets = full(rows.shape[:-1], 0, jnp.int32) if columns is None else columns * size
    return regroup(lambda x: x[..., 0], load(ref, offsets, size, dtype or whole, rows))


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
            for word in ptx(f"{operation} {{{results}}}, [${count} + {skip}];", [address], count)
        ]

    shape = (*rows.shape[:-1], count * len(skips))
    return inline(each, [ref, starts, columns], shape, jnp.uint32, swizzled)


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
    synchronize()  # Other warps may still read what was there.
    store_window(shared, (0, 1), LAYOUT, x)
    synchronize()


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
                ptx(f"{{.reg .pred p; setp.ge.s32 p, $1, 0; {template}}}", inputs, 0)

    inline(each, [ref, x, *places])
