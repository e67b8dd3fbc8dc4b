"""Sizes and launches Hopper's weight-only kernel."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, round_up
from mxfp._mosaic import warpgroups
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.sizes import SHARED_BYTES, STEP
from mxfp._mosaic.wgmma import SWIZZLE
from mxfp._ops.routing.devices import Target
from mxfp.backends.hopper.tiling import choose_weight_tiling, multiplies_by_warps
from mxfp.backends.hopper.weight_only.kernel import Config, Stages, kernel
from mxfp.backends.weight_only.run import Products
from mxfp.backends.weight_only.support import PANEL, WeightLayout, WeightTiling

_SHARED_BYTES = SHARED_BYTES - 2048  # Less the barriers and a spare strip of scales.
_WEIGHT_BYTES_AHEAD = 96 * 1024  # With more in flight, the kernel measured up to a tenth slower.


def _stages(config: Config) -> Stages:
    layout, tokens, rows = config.layout, config.tiling.tokens, config.tiling.rows
    stage_bytes = tokens * layout.step * 2 + rows * (STEP + config.strip)
    stages = min(_WEIGHT_BYTES_AHEAD // (rows * STEP), _SHARED_BYTES // stage_bytes)
    stages, squares = round_up(stages, config.steps_a_burst), rows // STEP
    scales = (layout.blocks, rows) if layout.transposed else (rows, config.strip)
    strips = ceil_div(stages - 1, config.steps_a_strip) + 1
    copies = layout.panels + squares + bool(layout.blocks)
    return Stages(
        plgpu.SMEM((stages, layout.panels, tokens, PANEL), jnp.bfloat16, transforms=(SWIZZLE,)),
        plgpu.SMEM((stages, squares, STEP, STEP), layout.element.storage, transforms=(SWIZZLE,)),
        plgpu.SMEM((strips, *scales), jnp.uint8) if layout.blocks else None,
        Ring.scratch(stages, copies, config.tiling.slabs),
    )


def gemm(products: Products, target: Target, tiling: WeightTiling | None = None) -> list[jax.Array]:
    tiling = tiling or choose_weight_tiling(products.layout, *products.extent, target)[1]
    by_warps = multiplies_by_warps(products.layout, tiling.tokens)
    may_branch = by_warps or tiling.slabs > 2  # A branch delays pending products.
    layout = WeightLayout(
        products.layout.format, products.transposed, tiling.by_quarters, may_branch
    )
    is_one_wave = products.sizes is None and products.order(tiling).count <= target.multiprocessors
    config = Config(layout, tiling, products.steps(tiling), by_warps, is_one_wave)
    launch = functools.partial(
        warpgroups.launch_persistent,
        max_workers=target.multiprocessors,
        count=tiling.slabs,
        scratch_types={"stages": _stages(config)},
        kernel_name="mxfp_weight_only",
    )
    return products.by(launch, functools.partial(kernel, config), tiling)
