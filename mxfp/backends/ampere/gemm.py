"""Sizes and launches the weight-only kernel."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic.schedulers import launch_scheduled
from mxfp._mosaic.sizes import STEP
from mxfp._mosaic.wgmma import SWIZZLE
from mxfp._ops.routing.devices import Target
from mxfp.backends.ampere.gemm_kernel import Stages, kernel
from mxfp.backends.ampere.support import SM
from mxfp.backends.ampere.tiling import ROWS, choose_stages, choose_tiling, resident_blocks
from mxfp.backends.weight_only.run import Products
from mxfp.backends.weight_only.support import PANEL, WeightLayout, WeightTiling
from mxfp.backends.weight_only.tiles import Config


def _stages(layout: WeightLayout, tokens: int, count: int) -> Stages:
    scales = (layout.blocks, ROWS) if layout.transposed else (ROWS, layout.blocks)
    return Stages(
        plgpu.SMEM((count, layout.panels, tokens, PANEL), jnp.bfloat16, transforms=(SWIZZLE,)),
        plgpu.SMEM((count, ROWS, STEP), layout.element.storage, transforms=(SWIZZLE,)),
        plgpu.SMEM((count, *scales), jnp.uint8) if layout.blocks else None,
    )


def gemm(products: Products, target: Target, tiling: WeightTiling | None = None) -> list[jax.Array]:
    layout = products.layout
    tiling = tiling or choose_tiling(layout, *products.extent, target)
    config, tiles = Config(layout, tiling, products.steps(tiling)), products.order(tiling).count
    count = choose_stages(layout, tiling.tokens, tiles, config.steps, target)
    resident = resident_blocks(layout, tiling.tokens, target) * target.multiprocessors
    launch = functools.partial(
        launch_scheduled,
        # The hardware deals tiles out best, but only the blocks know how many the groups have.
        max_workers=tiles if products.sizes is None else resident,
        sm=SM,
        reduces_across_warps=False,
        scratch_types={"stages": _stages(layout, tiling.tokens, count)},
        kernel_name="mxfp_ampere_weight_only",
    )
    return products.by(launch, functools.partial(kernel, config), tiling)
