"""Checks and conversions of what users pass to attention."""

import numbers
from typing import Any

import jax
import numpy as np

from mxfp._numerics.formats import Format
from mxfp._numerics.inputs import as_int32, as_operand, concrete
from mxfp._numerics.qtensor import QTensor
from mxfp.attention._tokens import as_token_format, rotate


def as_heads(name: str, x: Any) -> jax.Array | QTensor:
    x = as_operand(name, x)
    if x.ndim != 4:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be [batch, length, heads, head_dim]. "
            "Add an axis of size 1 for a missing one."
        )
    if isinstance(x, QTensor) and as_token_format(x.format) and x.axis != -1:
        raise ValueError(f"{name} is {x}, but must be quantized along head_dim. Use axis=-1.")
    return x


def as_integers(name: str, x: Any, shape: tuple[int, ...]) -> jax.Array:
    x = as_int32(name, x)
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, but must have {shape}. Broadcast it.")
    return x


def check_range(name: str, x: Any, low: int, high: Any, remedy: str) -> None:
    """Refuses concrete values that are not from `low` to `high`, which may be one for each."""
    values, limits = concrete(x), concrete(high)
    if values is None:
        return
    limits = np.broadcast_to(2**31 - 1 if limits is None else limits, values.shape)
    if len(wrong := np.argwhere((values < low) | (values > limits))):
        at = tuple(wrong[0].tolist())
        rule = f"must be from {low} to {limits[at]}"
        raise ValueError(f"{name}{list(at) or ''} is {values[at]}, but {rule}. {remedy}")


def as_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be a Python int of at least {least}. Pass one.")
    return int(value)


def for_each_score(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`x` with four axes that broadcast to `shape`."""
    padded = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(padded, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to [batch, heads, queries, "
            f"keys] = {shape}. Add or move its axes."
        )
    return x.reshape(padded)


def check_heads(q: tuple[int, ...], batch: int, kv_heads: int, head_dim: int) -> None:
    if (q[0], q[3]) != (batch, head_dim) or not kv_heads or q[2] % kv_heads:
        raise ValueError(
            f"q has shape {q}, but the keys have a batch of {batch} and {kv_heads} heads of "
            f"{head_dim}. Give q that batch and width, and a multiple of those heads."
        )


def check_rotatable(name: str, x: jax.Array | QTensor) -> None:
    if isinstance(x, QTensor):
        raise ValueError(f"{name} is quantized, but hadamard=True must come first. Pass floats.")


def rotated(name: str, x: Any, format: Format | None) -> jax.Array:
    check_rotatable(name, x)
    return x if format is None else rotate(x)
