"""The back ends of the dot and of `quantize`, in the order that `auto` tries them."""

from mxfp._ops.routing.router import Router
from mxfp.backends import hopper
from mxfp.backends.xla import reference, scaled_matmul, tiled
from mxfp.backends.xla.looping import with_groups

_LOOPING = with_groups(scaled_matmul.BACKEND), with_groups(tiled.BACKEND)
ALWAYS_ABLE = reference.BACKEND.name
DOTS = Router("dot", (hopper.BACKEND, *_LOOPING, reference.BACKEND))
ENCODERS = Router("quantization", (hopper.ENCODER, reference.ENCODER))
