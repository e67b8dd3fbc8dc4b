"""`quantized_dot`."""

from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from mxfp import _compat
from mxfp._dot.axes import parse_dimension_numbers
from mxfp._dot.dispatch import check_backend
from mxfp._dot.gradient import Dot, Tensor, quantized_product
from mxfp._dot.recipes import RecipeLike, as_recipe
from mxfp._dot.sharding import place_kernels, sharded_product
from mxfp._numerics.inputs import as_key, as_operand, result_dtype
from mxfp._routing.devices import DeviceLike, Placement


def describe_call(
    lhs: Tensor,
    rhs: Tensor,
    dimension_numbers: lax.DotDimensionNumbers | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    recipe: RecipeLike,
    backend: str,
    device: DeviceLike | None,
) -> Dot:
    """Checks the arguments that `quantized_dot` and `explain` share."""
    check_backend(backend)
    dot = Dot(
        axes=parse_dimension_numbers(dimension_numbers, lhs.shape, rhs.shape),
        shapes=(lhs.shape, rhs.shape),
        dtypes=(lhs.dtype, rhs.dtype),
        out_dtype=result_dtype(lhs.dtype, rhs.dtype, preferred_element_type),
        recipe=as_recipe(recipe),
        highest=_compat.asks_for_highest(precision),
        backend=backend,
        placement=Placement.of(device, (lhs, rhs)),
    )
    return place_kernels(dot, lhs, rhs)


def quantized_dot(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: RecipeLike = "mxfp8",
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`lax.dot_general` on quantized operands: their dequantized product, summed in float32.

    It works under `jit`, `vmap` and `grad` (reverse mode only), where the two gradient
    GEMMs are quantized too. `mxfp.explain` says which back end runs, and why.

    Args:
      lhs, rhs: float arrays, which `recipe` quantizes along the contraction, or `QTensor`s
        or `qwix.QArray`s, which are used as they are.
      dimension_numbers: as for `lax.dot_general`. By default, lhs's last axis is contracted
        with rhs's first.
      precision: "highest" forbids lossy folding of MX scales. None follows
        `jax.default_matmul_precision`.
      preferred_element_type: the result's float dtype; by default, the operands'.
      out_sharding: as for `lax.dot_general`.
      recipe: a `Recipe`, a name from `mxfp.RECIPES`, or None to leave floats alone.
      backend: "auto", or one that must run: "hopper", "scaled_matmul", "tiled", "reference".
      device: the `jax.Device`, or the kind (such as "NVIDIA H100"), to choose a route for.
        By default the mesh's, or else the default device.
      key: seeds stochastic rounding, together with the data, so a fixed key is safe.

    >>> x, w = jnp.ones((2, 64)), jnp.full((64, 3), 0.5)
    >>> mxfp.quantized_dot(x, w, recipe="mxfp4")
    Array([[32., 32., 32.],
           [32., 32., 32.]], dtype=float32)
    """
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    dot = describe_call(
        lhs, rhs, dimension_numbers, precision, preferred_element_type, recipe, backend, device
    )
    if out_sharding is not None or dot.placement.explicit:
        return sharded_product(dot, lhs, rhs, as_key(key), out_sharding)
    return quantized_product(dot, lhs, rhs, as_key(key))
