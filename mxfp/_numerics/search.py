"""The scale rule "search": of a few scales for a block, the one that leaves the least error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import split_blocks, within_block_axes
from mxfp._numerics import rounding
from mxfp._numerics.formats import Format, element_of

# For each type of scale: the codes to try, as steps from the default rule's, and the largest code.
_STEPS = {"e8m0": (-1,), "e4m3": (-2, -1, 1, 2, 3, 4, 5, 6)}
_LARGEST_CODE = {"e8m0": 254, "e4m3": 126}
# With its zero point kept, a smaller scale clips both ends of a block's range.
_FACTORS = (0.96, 0.92, 0.88, 0.84, 0.8, 0.76, 0.72, 0.68)


def has_candidates(format: Format) -> bool:
    return format.scale in _STEPS or element_of(format).has_zero_point


def _neighbours(scales: jax.Array, step: jax.Array, format: Format) -> jax.Array:
    """`scales`, as the bits of 8-bit ones or as floats, moved by one of the steps or factors."""
    if format.scale not in _STEPS:
        return jnp.maximum(scales * step, rounding.SMALLEST_SCALE)
    return jnp.clip(scales.astype(jnp.int32) + step, 1, _LARGEST_CODE[format.scale]).astype(
        jnp.uint8
    )


def best_scales(
    scales: jax.Array, format: Format, errors_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Each of the default `scales`, or its neighbour that has a smaller error. NaN stays NaN."""
    if format.scale in _STEPS:
        first, steps = scales.view(jnp.uint8), jnp.array(_STEPS[format.scale], jnp.int32)
    else:
        first, steps = scales, jnp.array(_FACTORS, jnp.float32)

    def try_step(state: tuple[jax.Array, jax.Array], step: jax.Array) -> tuple[Any, None]:
        best, least = state
        candidate = _neighbours(first, step, format)
        error = errors_of(candidate.view(scales.dtype))
        return (jnp.where(error < least, candidate, best), jnp.minimum(error, least)), None

    # Unrolled, NVFP4's steps would take most of a model's time to compile.
    (best, _), _ = lax.scan(try_step, (first, errors_of(scales)), steps, unroll=len(steps) == 1)
    return best.view(scales.dtype)


def residuals(
    x: jax.Array,
    format: Format,
    block: tuple[int, ...],
    multipliers: jax.Array,
    amax: jax.Array,
    zero_points: jax.Array | None = None,
) -> jax.Array:
    """The rounding errors of `split_blocks(x)`, in a unit for each block that keeps them near 1."""
    unit = jnp.clip(rounding.binade(amax), rounding.SMALLEST_SCALE, 2.0**126)
    scale, unit, zero = jax.tree.map(
        lambda a: jnp.expand_dims(a, within_block_axes(x.ndim)), (multipliers, unit, zero_points)
    )
    blocks = rounding.widen(split_blocks(x, block))
    rounded = rounding.round_around(
        rounding.normalize(blocks, scale, format), element_of(format), zero
    )
    return rounded * (scale / unit) - blocks / unit


def squared_errors(x: jax.Array, *arguments: Any) -> jax.Array:
    """For each block, the sum of the squares of its `residuals`."""
    return jnp.square(residuals(x, *arguments)).sum(within_block_axes(x.ndim))
