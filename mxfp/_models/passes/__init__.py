"""The rewrites of a wrapped model. Of two that want an equation, the earlier gets it."""

from mxfp._models.passes.calls import enter_calls
from mxfp._models.passes.dots import replace_dots
from mxfp._models.passes.experts import fuse_experts
from mxfp._models.passes.fusion import fuse_producers
from mxfp._models.passes.layers import cut_scans
from mxfp._models.passes.losses import fuse_losses
from mxfp._models.passes.merging import merge_launches
from mxfp._models.passes.mlps import fuse_mlps
from mxfp._models.passes.recomputing import recompute_in_scans
from mxfp._models.passes.residuals import save_in_place
from mxfp._models.passes.scaling import factor_out_scalars
from mxfp._models.passes.sharing import share_inputs
from mxfp._models.passes.stacks import carry_stacks

PASSES = (
    factor_out_scalars,
    fuse_producers,
    fuse_losses,
    fuse_mlps,
    fuse_experts,
    merge_launches,
    share_inputs,
    replace_dots,
    enter_calls,
    carry_stacks,
    cut_scans,
    recompute_in_scans,
    save_in_place,
)
