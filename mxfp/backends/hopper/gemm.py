"""Launches `gemm_kernel`, with its operands as TMA reads them and as many stages as fit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import crop, pad_to_multiple, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import COLUMNS, SHARED_BYTES, STEP, STEP_BLOCKS
from mxfp._mosaic.wgmma import SWIZZLE
from mxfp.backends.hopper import epilogues, kept_blocks
from mxfp.backends.hopper.gemm_block import ALIGNMENT, Config, Side
from mxfp.backends.hopper.gemm_kernel import kernel
from mxfp.backends.hopper.walks import Dense, Shape
from mxfp.backends.problem import Epilogue

_SHARED_BYTES = SHARED_BYTES - 1024  # Less the barriers.
_MAX_STAGES = 8


def _scratch(config: Config, sides: Sequence[Side], out_dtype: np.dtype) -> dict[str, Any]:
    tiling, folds = config.tiling, sum(side.shifts is not None for side in sides)
    own_bytes = tiling.warpgroups * (warpgroups.STORE_BYTES + bool(folds) * kept_blocks.TABLE_BYTES)
    stage_bytes = (tiling.rows + COLUMNS) * (STEP + 4 + bool(folds) * STEP_BLOCKS)
    stages = min(_MAX_STAGES, (_SHARED_BYTES - own_bytes) // stage_bytes)

    def staged(side: Side, rows: int) -> Side:
        return Side(
            plgpu.SMEM((stages, rows, STEP), side.values.dtype, transforms=(SWIZZLE,)),
            plgpu.SMEM((stages, rows), jnp.float32),
            None if side.shifts is None else plgpu.SMEM((stages, rows * STEP_BLOCKS), jnp.int8),
        )

    cluster_axis = "cluster" if tiling.blocks > 1 else None
    scratch = {
        "lhs": staged(sides[0], tiling.rows),
        "rhs": staged(sides[1], COLUMNS),
        "buffers": warpgroups.store_buffers(tiling.warpgroups, out_dtype),
        "ring": Ring.scratch(
            stages, 4 if config.block_scaled else 2, tiling.warpgroups, cluster_axis
        ),
    }
    if folds:
        scratch["landed"] = plgpu.Barrier(num_arrivals=folds, num_barriers=stages)
        scratch["tables"] = kept_blocks.table_type(tiling.warpgroups)
    return scratch


def _aligned(x: jax.Array) -> jax.Array:
    return pad_to_multiple(x, {2: ALIGNMENT // x.dtype.itemsize})


def _in_memory(sides: Sequence[Side], pad_scales: bool) -> list[Side]:
    lines = [lax.collapse(_aligned(side.shifts), 0, 2) for side in sides if side.shifts is not None]
    kept = iter(kept_blocks.flagged(*lines))
    return [
        Side(
            _aligned(side.values),
            (_aligned(side.scales) if pad_scales else side.scales).ravel(),
            None if side.shifts is None else next(kept),
            None if side.more is None else _aligned(side.more),
        )
        for side in sides
    ]


@jax.jit(static_argnums=(0, 1, 2))  # Equal GEMMs are traced, lowered and compiled once.
def _gemm(
    out_dtype: np.dtype,
    config: Config,
    pad_scales: bool,
    lhs: Side,
    rhs: Side,
    sizes: jax.Array | None = None,
    epilogue: Epilogue | None = None,
) -> Any:
    tiling, walk, (batch, m, k) = config.tiling, config.walk, lhs.values.shape
    n, k = rhs.values.shape[1], k if lhs.more is None else round_up(k, STEP) + lhs.more.shape[2]
    shape = Shape(batch, m, k, tiling.rows, tiling.grid(m, n)[1])
    matrices, splits = walk.matrices(shape), walk.splits if isinstance(walk, Dense) else 1
    dtype = out_dtype if out_dtype.itemsize == 2 and splits == 1 else np.dtype(np.float32)
    cluster: dict[str, Any] = (
        {"cluster": (tiling.blocks,), "cluster_names": ("cluster",)} if tiling.blocks > 1 else {}
    )
    out = jax.ShapeDtypeStruct((matrices, m, round_up(n, ALIGNMENT // dtype.itemsize)), dtype)
    outputs, scratch = [out], _scratch(config, (lhs, rhs), dtype)
    if epilogue:
        # A group's tile may start at any row.
        rows = round_up(m, tiling.rows) + (sizes is not None) * tiling.rows
        covered = rows, round_up(n, COLUMNS * tiling.blocks)
        epilogue, outputs = epilogues.in_memory(epilogue, out, covered)
        scratch["fetched"] = epilogues.barriers(tiling.warpgroups)
    inputs, tree = jax.tree.flatten((_in_memory((lhs, rhs), pad_scales), epilogue))
    results = warpgroups.launch_persistent(
        functools.partial(kernel, config, shape, lhs.scales.shape[1], tree),
        inputs if sizes is None else [sizes, *inputs],
        outputs,
        walk.order(shape),
        config.multiprocessors // tiling.blocks,
        tiling.warpgroups,
        scratch_types=scratch,
        kernel_name="mxfp_gemm",
        reduces_across_warps=False,
        **cluster,
    )
    if epilogue:
        return epilogues.from_memory(epilogue, results, (batch, m, n))
    (result,) = results
    if splits > 1:
        result = result.reshape(batch, splits, m, -1).sum(axis=1)
    return crop(result, (len(result), m, n)).astype(out_dtype)


def gemm(
    lhs: Side,
    rhs: Side,
    out_dtype: np.dtype,
    config: Config,
    sizes: jax.Array | None = None,
    epilogue: Epilogue | None = None,
) -> Any:
    """fp8 or int8 [B, M, K] x [B, N, K] -> [B, M, N], or with the groups' `sizes`, a ragged dot.

    With an epilogue, it gives the list of that one's outputs.
    """
    padded, bare = (functools.partial(_gemm, out_dtype, config, pad) for pad in (True, False))
    if sizes is not None or epilogue:
        return padded(lhs, rhs, sizes, epilogue)
    is_aligned = all(x.values.shape[1] * 4 % ALIGNMENT == 0 for x in (lhs, rhs))
    if is_aligned or lhs.scales.shape[:2] != (1, 1):
        return padded(lhs, rhs)
    # Padding would cost a single token a launch. A lone line needs none, until vmap stacks it.
    lone = jax.custom_batching.custom_vmap(bare)

    @lone.def_vmap
    def stacked(_: int, is_mapped: list[Side], *sides: Side) -> tuple[jax.Array, bool]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
        return jax.vmap(padded, axes)(*sides), True

    return lone(lhs, rhs)
