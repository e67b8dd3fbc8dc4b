"""Sizes and launches Hopper's weight-only kernel."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import SHARED_BYTES, STEP
from mxfp._mosaic.wgmma import SWIZZLE
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp.backends.groups import Groups
from mxfp.backends.hopper.run import as_side, to_bytes
from mxfp.backends.hopper.tiling import (
    choose_fp8_weight_tiling,
    choose_weight_tiling,
    multiplies_by_warps,
)
from mxfp.backends.hopper.weight_only.kernel import Config, Stages, kernel
from mxfp.backends.problem import Operand
from mxfp.backends.weight_only.run import Products
from mxfp.backends.weight_only.support import WeightLayout, WeightTiling

_SHARED_BYTES = SHARED_BYTES - 2048  # Less the barriers and a spare strip of scales.
_WEIGHT_BYTES_AHEAD = 96 * 1024  # With more in flight, the kernel measured up to a tenth slower.


def _stages(config: Config) -> Stages:
    layout, tokens, rows = config.layout, config.tiling.tokens, config.tiling.rows
    stage_bytes = tokens * config.panels * STEP + rows * (STEP + config.strip)
    stages = min(_WEIGHT_BYTES_AHEAD // (rows * STEP), _SHARED_BYTES // stage_bytes)
    stages, squares = round_up(stages, config.steps_a_burst), rows // STEP
    scales = (layout.blocks, rows) if layout.transposed else (rows, config.strip)
    strips = ceil_div(stages - 1, config.steps_a_strip) + 1
    copies = config.panels + squares + bool(layout.blocks)
    return Stages(
        warpgroups.panels((stages,), tokens, layout.step, config.token_type),
        plgpu.SMEM((stages, squares, STEP, STEP), layout.element.storage, transforms=(SWIZZLE,)),
        plgpu.SMEM((strips, *scales), jnp.uint8) if layout.blocks else None,
        Ring.scratch(stages, copies, config.tiling.slabs),
    )


def gemm(products: Products, target: Target, tiling: WeightTiling | None = None) -> list[jax.Array]:
    tiling = tiling or choose_weight_tiling(products.layout, *products.extent, target)[1]
    by_warps = products.token_scales is None and multiplies_by_warps(products.layout, tiling.tokens)
    may_branch = by_warps or tiling.slabs > 2  # A branch delays pending products.
    layout = WeightLayout(
        products.layout.format, products.transposed, tiling.by_quarters, may_branch
    )
    is_one_wave = products.sizes is None and products.order(tiling).count <= target.multiprocessors
    config = Config(layout, tiling, products.steps(tiling), by_warps, is_one_wave, products.x.dtype)
    launch = functools.partial(
        warpgroups.launch_persistent,
        max_workers=target.multiprocessors,
        count=tiling.slabs,
        scratch_types={"stages": _stages(config)},
        kernel_name="mxfp_weight_only",
    )
    return products.by(launch, functools.partial(kernel, config), tiling)


def in_fp8(
    tokens: Operand,
    weights: Sequence[Operand],
    out_dtype: np.dtype,
    target: Target,
    layer: jax.Array | None = None,
    groups: Groups | None = None,
    tiling: WeightTiling | None = None,
) -> list[jax.Array]:
    """As `several_weights`, with the tokens as the fp8 GEMM would read them."""
    x, stored = as_side(to_bytes(tokens), 1), cast(list[QTensor], [w.data for w in weights])
    sizes, transposed = None if groups is None else groups.sizes, weights[0].transposed
    products = Products(
        x.values[0], stored, transposed, out_dtype, sizes, layer, x.scales[0], x.shifts
    )
    layout = products.layout
    has_blocks = x.shifts is not None or layout.blocks > 0 or layout.scales_sums
    tiling = tiling or choose_fp8_weight_tiling(layout, *products.extent, target, has_blocks)
    return [y[None] for y in gemm(products, target, tiling)]
