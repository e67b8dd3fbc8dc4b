"""Gathers rows of bytes. XLA's gather moves one at a time, and is three times slower."""

import jax
import jax.numpy as jnp

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref, launch

_VECTOR = 16  # Bytes.
_LANES = 32  # Side by side in a row.
_TURNS = 8  # Each thread has so many loads in flight.


@jax.jit
def take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[rows]`, where a row past the end is the last one.

    It finishes one strip of columns before the next, so a row that repeats is in the L2 cache.
    """
    (height, width), count, at_once = x.shape, len(rows), registers.THREADS // _LANES
    if width % _VECTOR:
        return jnp.take(x, rows, axis=0, mode="clip")

    def kernel(index: Index, x: Ref, rows: Ref, out: Ref) -> None:
        (strip, block), thread = index, registers.index()
        first = block * (_TURNS * at_once) + (thread >> _LANES.bit_length() - 1)
        # Past an edge, a thread repeats another's work.
        targets = registers.stack(
            [jnp.minimum(first + i * at_once, count - 1) for i in range(_TURNS)]
        )
        column = jnp.minimum((strip * _LANES + (thread & _LANES - 1)) * _VECTOR, width - _VECTOR)
        columns = registers.spread(column, targets)
        sources = jnp.minimum(accesses.take(rows, targets), height - 1)
        accesses.store(out, columns, accesses.load(x, columns, _VECTOR, rows=sources), targets)

    grid = ceil_div(width, _LANES * _VECTOR), ceil_div(count, _TURNS * at_once)
    out = jax.ShapeDtypeStruct((count, width), x.dtype)
    (taken,) = launch(
        kernel, [x, rows], [out], grid, reduces_across_warps=False, kernel_name="mxfp_take_rows"
    )
    return taken
