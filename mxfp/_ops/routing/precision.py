"""What a `precision` argument allows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_Preset = lax.DotAlgorithmPreset
# These keep all of a float32's bits, in one pass or in several.
_EXACT_PRESETS = {
    _Preset.F32_F32_F32,
    _Preset.F64_F64_F64,
    _Preset.TF32_TF32_F32_X3,
    _Preset.BF16_BF16_F32_X6,
    _Preset.BF16_BF16_F32_X9,
}


def asks_for_highest(precision: Any) -> bool:
    """Whether `precision`, or else `jax.default_matmul_precision`, rules out shortcuts."""
    precision = tuple(precision) if isinstance(precision, list) else precision
    return _asks_for_highest(precision, jax.config.jax_default_matmul_precision)


@functools.cache
def _asks_for_highest(precision: Any, default: str | None) -> bool:
    # JAX resolves and checks the many spellings only while it traces a dot.
    dot = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))
    resolved = dot(jax.ShapeDtypeStruct((1,), jnp.float32)).eqns[-1].params["precision"]
    if isinstance(resolved, lax.DotAlgorithm):
        is_wide = jnp.finfo(resolved.lhs_precision_type).bits >= 32
        return is_wide or resolved.num_primitive_operations >= 6
    if isinstance(resolved, tuple):
        return lax.Precision.HIGHEST in resolved
    return resolved in _EXACT_PRESETS
