"""`quantize`."""

import operator

import jax
from jax import lax
from jax.typing import ArrayLike

from mxfp._dot import dispatch
from mxfp._numerics.formats import FormatLike, Quantizer, check_name
from mxfp._numerics.inputs import as_floats, as_key
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import DeviceLike, Placement
from mxfp._sharding.meshes import keeping_sharding


def quantize(
    x: ArrayLike,
    format: FormatLike = "mxfp8",
    axis: int = -1,
    scale_rule: str = "up",
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> QTensor:
    """Quantizes `x` in blocks along `axis`, which should be the axis that a dot contracts.

    The result is frozen: no gradient flows back to `x`. To train, pass floats to
    `quantized_dot`.

    Args:
      x: a float array. Any length works along `axis`; the last block may be partial.
      format: a `Format`, or a name from `mxfp.FORMATS`.
      axis: the axis that blocks run along. A square block also spans the last other axis.
      scale_rule: for power-of-two scales, "up" (never clips), "even" or "floor" (OCP MX v1.0).
      key: a PRNG key, to round stochastically. That is unbiased unless the scale rule clips.
      backend: "auto", "hopper" (a kernel) or "reference" (plain XLA). All give the same bits.
      device: as in `quantized_dot`.

    >>> mxfp.quantize(jnp.array([500.0, 3.3]), "mxfp8").dequantize()
    Array([512.  ,   3.25], dtype=float32)
    """
    if isinstance(x, QTensor):
        raise TypeError(f"x is already quantized: {x}. To round it again, pass x.dequantize().")
    x, key = as_floats("x", x), as_key(key)
    quantizer = Quantizer(format, scale_rule, stochastic=key is not None)
    check_name("back end for quantize", backend, ("auto", "hopper", "reference"))
    if not -x.ndim <= operator.index(axis) < x.ndim:
        remedy = f"Pass one from {-x.ndim} to {x.ndim - 1}." if x.ndim else "Pass x[None]."
        raise ValueError(f"axis={axis} is not an axis of an array of shape {x.shape}. {remedy}")
    if isinstance(quantizer.format.block, tuple) and x.ndim < 2:
        raise ValueError(
            f"{quantizer.format} has square blocks, which need two axes, but the shape is "
            f"{x.shape}. Use a format with blocks along one axis, such as 'fp8_block'."
        )
    from_end = operator.index(axis) % x.ndim - x.ndim
    placement = Placement.of(device, x)
    return keeping_sharding(
        lambda x, key: dispatch.quantize(x, key, quantizer, from_end, placement, backend),
        lax.stop_gradient(x),
        key,
    )
