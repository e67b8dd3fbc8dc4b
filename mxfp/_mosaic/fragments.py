"""The tensor cores' operands and results, as the `registers` that each thread holds of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from mxfp import _compat
from mxfp._mosaic import accesses
from mxfp._mosaic.indices import Index
from mxfp._mosaic.intrinsics import from_scalars, ptx, scalars_of
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import (
    LAYOUT,
    THREADS,
    across_lanes,
    halves,
    inline,
    instruction,
    place,
    reduce,
    regroup,
    stack,
)
from mxfp._mosaic.transfers import store_patch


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
                sums = ptx(template, inputs, 4, jnp.float32)
                total[:, tile] = np.fromiter(sums, object).reshape(2, 2)
        return total.ravel()

    return inline(each, [a, b, total], total.shape[:-1], jnp.float32)


def transpose(words: jax.Array) -> jax.Array:
    """Each register is a warp's 8 x 8 bf16, of which lane 4g + t has row g at 2t and 2t + 1."""

    def meaning(words: jax.Array) -> jax.Array:
        squares = lax.bitcast_convert_type(words, jnp.uint16).reshape(-1, 8, 8)
        return lax.bitcast_convert_type(squares.mT.reshape(*words.shape, 2), jnp.uint32)

    return instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", meaning, words)


def as_matrix(words: jax.Array, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Words [2, n], placed as `mma`'s `total` is, as the warpgroup's operand of 64 rows.

    The tensor cores get each word as it is, so fp8 needs no `register_order`.
    """
    pairs = 2 // np.dtype(dtype).itemsize
    shape = (64, 8 * pairs * words.shape[1])
    if _compat.interpreting_kernels():
        values = lax.bitcast_convert_type(words, dtype).reshape(2, -1, THREADS, pairs, 2)
        values = values.swapaxes(2, 3).reshape(2, -1, 4, 8, 8)
        return values.transpose(2, 0, 3, 1, 4).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=[LAYOUT],
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, plgpu.Layout.WGMMA),
    )
    def emit(_: Any, words: Any) -> Any:
        pair, layout = (
            ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype)),
            mgpu.WGMMA_LAYOUT,
        )
        parts = scalars_of(words)
        if pairs > 1:
            two = ir.VectorType.get((2,), ir.IntegerType.get_signless(16))
            parts = [vector.extract(llvm.bitcast(two, x), [], [i]) for x in parts for i in (0, 1)]
        registers = np.fromiter((mgpu.utils.bitcast(x, pair) for x in parts), object)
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
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, LAYOUT),
    )
    def emit(_: Any, total: Any) -> Any:
        scalars = np.fromiter(scalars_of(total), object).reshape(-1, 2, 2).swapaxes(0, 1)
        return from_scalars(list(scalars.flat), shape, LAYOUT.to_mgpu())

    return emit(total)


def own_rows() -> jax.Array:
    """The two rows of the warpgroup's accumulator that the thread has parts of."""
    warp, g, _ = place()
    return stack([16 * warp + g, 16 * warp + g + 8])


def as_column(x: jax.Array) -> jax.Array:
    """A float32 for each of `own_rows`, as the warpgroup's vector [64]."""
    if _compat.interpreting_kernels():
        return x.reshape(2, 4, 8, 4)[..., 0].swapaxes(0, 1).ravel()
    layout = plgpu.Layout.WGMMA.reduce(1)

    @plgpu.inline_mgpu(
        arg_types=[LAYOUT], return_type=plgpu.ShapeDtypeStruct((64,), jnp.float32, layout)
    )
    def emit(_: Any, x: Any) -> Any:
        return from_scalars(scalars_of(x), (64,), layout.to_mgpu())

    return emit(x)


def store_row_sums(ref: Ref, corner: Index, lines: Any, x: jax.Array) -> None:
    """Sums the rows of an accumulator into a column of `ref`, between a start and an end row."""
    if _compat.interpreting_kernels():
        return store_patch(ref, (0, 1), corner, lines, None, x.sum(axis=1, keepdims=True))
    own = regroup(lambda x: x.reshape(2, -1), from_matrix(x))
    sums, rows = across_lanes(jnp.add, reduce(jnp.add, own)), own_rows() + corner[0]
    offsets = jnp.where((rows >= lines[0]) & (rows < lines[1]), 0 * rows + corner[1] * 4, -1)
    accesses.store(ref, offsets, regroup(lambda x: x[:, None], sums), rows)
