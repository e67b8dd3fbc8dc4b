"""`quantized_dot`."""

from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from mxfp._dot.axes import as_tuples
from mxfp._dot.gradient import quantized_product
from mxfp._dot.plan import Options
from mxfp._dot.recipes import RecipeLike, as_recipe
from mxfp._numerics.inputs import as_key, as_operand, as_result_dtype
from mxfp._ops.routing.devices import DeviceLike, resolve_target
from mxfp._ops.routing.precision import asks_for_highest
from mxfp.backends.routers import DOTS


def check_options(
    dimension_numbers: lax.DotDimensionNumbers | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Any,
    recipe: RecipeLike,
    backend: str,
    device: DeviceLike | None,
) -> Options:
    """An eager call pays for this each time. All else happens once, while it is traced."""
    DOTS.check(backend)
    if not isinstance(device, str | None):
        resolve_target(device)
    if not isinstance(out_sharding, jax.NamedSharding | jax.P | None):
        raise TypeError(
            f"out_sharding={out_sharding!r} names no mesh axes. Pass a NamedSharding or a P."
        )
    return Options(
        None if dimension_numbers is None else as_tuples(dimension_numbers),
        asks_for_highest(precision),
        None if preferred_element_type is None else as_result_dtype(preferred_element_type),
        out_sharding,
        as_recipe(recipe),
        backend,
        device,
    )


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

    `int8` sums exactly in int32, in runs of under 2^17 terms that are then added in float32. The
    runs are shorter in Hopper's weight-only kernel.

    A packed weight's blocks run across the sums of the input's gradient. So a recipe that quantizes
    that gradient in 8 bits rounds the weight again, and a narrower MX recipe rounds it to `mxfp8`.
    Otherwise the weight is decoded, to bf16 if the result is bf16. A gradient GEMM with an
    unquantized operand runs on `reference`, whatever `backend` says.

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
      backend: "auto", or one that must run: "hopper", "ampere", "scaled_matmul", "tiled" or
        "reference".
      device: the `jax.Device`, or the kind (such as "NVIDIA H100"), to choose a back end for.
        By default the mesh's, or else the default device.
      key: seeds stochastic rounding, together with the data, so a fixed key is safe.

    >>> x, w = jnp.ones((2, 64)), jnp.full((64, 3), 0.5)
    >>> mxfp.quantized_dot(x, w, recipe="mxfp4")
    Array([[32., 32., 32.],
           [32., 32., 32.]], dtype=float32)
    """
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    options = check_options(
        dimension_numbers, precision, preferred_element_type, out_sharding, recipe, backend, device
    )
    return quantized_product(options, lhs, rhs, as_key(key))
