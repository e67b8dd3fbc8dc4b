"""The dot and `quantize`, with their back ends in the order that `auto` tries them."""

from mxfp._ops.operation import Operation
from mxfp._ops.sharding.primitive import Primitive
from mxfp.backends import ampere, hopper
from mxfp.backends.xla import reference, scaled_matmul, tiled
from mxfp.backends.xla.looping import with_groups

_KERNELS = hopper.BACKEND, ampere.BACKEND
_LOOPING = with_groups(scaled_matmul.BACKEND), with_groups(tiled.BACKEND)
ALWAYS_ABLE = reference.BACKEND.name
DOTS = Operation("dot", Primitive("scaled_dot"), (*_KERNELS, *_LOOPING, reference.BACKEND))
ENCODERS = Operation("quantization", Primitive("quantize"), (hopper.ENCODER, reference.ENCODER))
