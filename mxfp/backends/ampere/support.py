"""What the kernels can take. This imports no Mosaic, so it works on any jax."""

from mxfp import _compat
from mxfp._ops.routing.devices import Target

SM = 80  # The kernels are lowered for this on every GPU, so all run the same instructions.


def declines_target(target: Target) -> str | None:
    if not target.runs_kernels:
        return f"it needs an NVIDIA GPU from sm80 on, such as an A100, not {target.kind}"
    return _compat.why_no_kernels()


def slower_target(target: Target) -> str | None:
    return "this GPU has kernels of its own, in `hopper`" if target.sm == 90 else None
