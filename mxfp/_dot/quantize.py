"""`quantize`."""

import dataclasses
import math
import operator
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from mxfp._names import check_name
from mxfp._numerics.encoding import SharedOver
from mxfp._numerics.formats import FormatLike, Quantizer, block_length, element_of
from mxfp._numerics.inputs import as_floats, as_key
from mxfp._numerics.noise import derive_seed
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.operation import Run
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp.backends.problem import Encoding
from mxfp.backends.routers import ENCODERS
from mxfp.backends.xla import reference


class _Encode(Run):
    @jax.named_scope("quantize")
    def __call__(self, shard: Shard, x: jax.Array, seed: jax.Array | None) -> QTensor:
        names, axis = [f"axis{i}" for i in range(x.ndim)], self.route.problem.tree.axis
        shared = SharedOver(shard.mesh_axes([names[axis]]), shard.mesh_axes(names))
        return self.route.solve(shard, x=x, seed=seed, shared_over=shared)


@jax.jit(static_argnums=(2, 3, 4, 5))
def quantize_along(
    x: jax.Array, key: Any, quantizer: Quantizer, axis: int, placement: Placement, backend: str
) -> QTensor:
    """`quantize` of checked arguments. `axis` counts from the end."""
    x, format, seed = lax.stop_gradient(x), quantizer.format, None
    if quantizer.stochastic:
        seed = derive_seed(key, x if key is None else ())
    problem, names = Encoding(x, seed, quantizer, axis), tuple(f"axis{i}" for i in range(x.ndim))
    route = ENCODERS.route(problem, placement, backend)
    q = jax.eval_shape(reference.encode_packed, route.problem.tree)
    length = math.lcm(block_length(format) or 1, element_of(format).group)
    return _Encode(route).bind(
        (x, seed),
        (Labels(names), None if seed is None else Labels()),
        jax.tree.map(lambda leaf: Result(leaf.shape, leaf.dtype, Labels(names)), q),
        sizes=dict(zip(names, x.shape, strict=True)),
        whole=[Blocks((names[i],), length) for i in (q.axis, q.cross_axis) if i],
        # Plain XLA needs no help, and can split blocks that a kernel would have to gather.
        xla_partitions=not route.choice().backend.opaque,
    )


def _as_quantizer(format: FormatLike | Quantizer, scale_rule: str, has_key: bool) -> Quantizer:
    if not isinstance(format, Quantizer):
        return Quantizer(format, scale_rule, stochastic=has_key)
    if scale_rule not in ("up", format.scale_rule):
        raise ValueError(
            f"scale_rule={scale_rule!r} contradicts the Quantizer's {format.scale_rule!r}. "
            "Give the rule to the Quantizer alone."
        )
    return dataclasses.replace(format, stochastic=format.stochastic or has_key)


def quantize(
    x: ArrayLike,
    format: FormatLike | Quantizer = "mxfp8",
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
      format: a `Format`, a name from `mxfp.FORMATS`, or a `Quantizer` with its own options.
      axis: the axis that blocks run along. A square block also spans the last other axis.
      scale_rule: for power-of-two scales, "up" (never clips), "even" or "floor" (OCP MX v1.0).
        For those, NVFP4 and int4, "search" takes the scale with the least squared error.
      key: a PRNG key, to round stochastically. That is unbiased unless the scale rule clips.
      backend: "auto", "hopper" (a kernel) or "reference" (plain XLA). All give the same bits.
      device: as in `quantized_dot`.

    >>> mxfp.quantize(jnp.array([500.0, 3.3]), "mxfp8").dequantize()
    Array([512.  ,   3.25], dtype=float32)
    """
    if isinstance(x, QTensor):
        raise TypeError(f"x is already quantized: {x}. To round it again, pass x.dequantize().")
    x, key = as_floats("x", x), as_key(key)
    quantizer = _as_quantizer(format, scale_rule, key is not None)
    check_name("back end for quantize", backend, ("auto", *ENCODERS.names))
    if not -x.ndim <= operator.index(axis) < x.ndim:
        remedy = f"Pass one from {-x.ndim} to {x.ndim - 1}." if x.ndim else "Pass x[None]."
        raise ValueError(f"axis={axis} is not an axis of an array of shape {x.shape}. {remedy}")
    if isinstance(quantizer.format.block, tuple) and x.ndim < 2:
        raise ValueError(
            f"{quantizer.format} has square blocks, which need two axes, but the shape is "
            f"{x.shape}. Use a format with blocks along one axis, such as 'fp8_block'."
        )
    from_end = operator.index(axis) % x.ndim - x.ndim
    return quantize_along(x, key, quantizer, from_end, Placement.of(device, x), backend)
