"""Checks and conversions of what users pass in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mxfp._numerics.layout import check_leaves
from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.qwix import from_qwix, is_qarray


def as_floats(name: str, x: Any) -> jax.Array:
    """`x` as a JAX array of real floats. A ShapeDtypeStruct passes through."""
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        if not isinstance(x, jax.typing.ArrayLike) and not hasattr(x, "__jax_array__"):
            raise TypeError(
                f"{name} is a {type(x).__name__}, but must be a float array. "
                "Convert it with jnp.asarray."
            )
        x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        is_complex = jnp.issubdtype(x.dtype, jnp.complexfloating)
        raise TypeError(
            f"{name} has dtype {x.dtype}, but only real floats can be quantized. "
            + ("Pass its real and imaginary parts apart." if is_complex else "Cast it to a float.")
        )
    return x


def as_operand(name: str, x: Any) -> jax.Array | QTensor:
    if is_qarray(x):
        return from_qwix(x)
    if not isinstance(x, QTensor):
        return as_floats(name, x)
    check_leaves(x)
    return x


def as_int32(name: str, x: Any) -> jax.Array:
    """Wider integers saturate: wrapped, they could look valid."""
    x = x if isinstance(x, np.ndarray | np.generic) else jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {x.dtype}, but must hold integers. Cast it to int32.")
    if not np.can_cast(x.dtype, np.int32):
        x = x.clip(max(jnp.iinfo(x.dtype).min, -(2**31)), 2**31 - 1)
    return jnp.asarray(x.astype(np.int32))


def concrete(x: Any) -> np.ndarray | None:
    """The values of `x`, unless it is traced or abstract, or lies on other processes."""
    is_unknown = isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)
    return None if is_unknown or not getattr(x, "is_fully_addressable", True) else np.asarray(x)


def as_key(key: Any) -> jax.Array | None:
    """`key` as one typed PRNG key."""
    if key is None:
        return None
    dtype = getattr(key, "dtype", None)
    if dtype is not None and not jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"key={key!r} is not one PRNG key. Pass jax.random.key(seed), or None.")
    return key


def as_result_dtype(preferred: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(preferred, jnp.floating):
        raise TypeError(
            f"preferred_element_type={np.dtype(preferred)} is not a real float type, as the "
            "result must be. Pass one such as jnp.float32, and cast the result."
        )
    return jax.dtypes.canonicalize_dtype(preferred)


def result_dtype(lhs: np.dtype, rhs: np.dtype, preferred: DTypeLike | None) -> np.dtype:
    if preferred is not None:
        return as_result_dtype(preferred)
    if lhs == rhs:
        return lhs
    # JAX promotes no 8-bit float, but bf16 holds them all.
    lhs, rhs = (dtype if dtype.itemsize > 1 else np.dtype(jnp.bfloat16) for dtype in (lhs, rhs))
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(lhs, rhs)
