"""Copies from global to shared memory by `cp.async`, for kernels of one warpgroup and no TMA."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from mxfp import _compat
from mxfp._mosaic import registers
from mxfp._mosaic.addresses import base_address, byte_addresses
from mxfp._mosaic.intrinsics import ptx
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import THREADS

_PREFETCH = ".L2::256B"  # Memory is quicker to give 256 bytes of a row than 128 bytes twice.


def start(source: Ref, corner: tuple[Any, Any], buffer: Ref, swizzled: bool = False) -> None:
    """Starts to fill `buffer` from the matrix's `corner` on. Zeros stand for what is past an edge.

    A row of `buffer` has a power of two from 4 to 128 bytes. Each thread copies up to 16 at once,
    and the corner and the rows of `source` must start at multiples of so many.
    """
    if _compat.interpreting_kernels():
        grown = jnp.pad(source[...], [(0, n) for n in buffer.shape])
        buffer[...] = lax.dynamic_slice(grown, corner, buffer.shape)
        return
    itemsize, (height, width) = source.dtype.itemsize, buffer.shape
    size = min(16, width * itemsize)
    lanes = width * itemsize // size
    rows = THREADS // lanes  # Of each round.
    row, byte = registers.index() >> lanes.bit_length() - 1, (registers.index() & lanes - 1) * size
    column = corner[1] * itemsize + byte
    left = jnp.where(column < source.shape[1] * itemsize, source.shape[0] - corner[0] - row, 0)
    place = row * (width * itemsize) + (byte ^ (row & 7) << 4 if swizzled else byte)
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{_PREFETCH}"

    def each(origin: Any, memref: Any, *values: np.ndarray) -> None:
        (address,) = byte_addresses(origin, values[0], values[1])
        left, place, row = (x.item() for x in values[2:])
        place = arith.addi(arith.trunci(place.type, base_address(memref)), place)
        for first in range(0, height, rows):
            skip = mgpu.c(first * source.shape[1] * itemsize, address.type)
            ptx(
                f"{{.reg .pred outside, own; setp.le.s32 outside, $2, {first};"
                f" setp.lt.s32 own, $3, {height - first}; {'@own' * (height < first + rows)}"
                f" {copy} [$0 + {first * width * itemsize}], [$1], {size}, outside;}}",
                [place, arith.addi(address, skip), left, row],
                0,
            )

    arguments = [buffer, column, corner[0] + row, left, place, row]
    registers.inline(each, arguments, swizzled=swizzled, source=source)


def _emit(statement: str) -> None:
    if not _compat.interpreting_kernels():
        registers.inline(lambda: ptx(statement, [], 0), [])


def commit() -> None:
    """Makes a group of the copies that were started since the last, even if there are none."""
    _emit("cp.async.commit_group;")


def wait(pending: int) -> None:
    """Waits until all but the last so many groups have landed, in every thread."""
    _emit(f"cp.async.wait_group {pending};")
    registers.synchronize()
