"""Stored keys or values, [rows, heads, slots, ...], as a `KVCache` and `KVPages` hold them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from mxfp._numerics.formats import FormatLike
from mxfp._numerics.inputs import as_floats
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Placement
from mxfp.attention._tokens import Tokens, as_token_format

TILE = 128  # The decode kernel reads whole tiles of this many tokens.


def empty(shape: tuple[int, ...], format: FormatLike | None, dtype: DTypeLike) -> Tokens:
    """Zeros of [rows, heads, slots, head_dim]."""
    quantize = functools.partial(
        Tokens.of,
        format=as_token_format(format),
        placement=Placement.of(None, ()),
        backend="reference",
    )
    token = as_floats("dtype", jax.ShapeDtypeStruct((1, 1, 1, shape[3]), dtype))
    leaves = jax.eval_shape(quantize, token)
    zeros = jax.tree.map(lambda x: jnp.zeros((*shape[:3], x.shape[3]), x.dtype), leaves)
    return dataclasses.replace(zeros, head_major=True)


def check_format(name: str, x: jax.Array | QTensor, stored: Tokens) -> None:
    if isinstance(x, QTensor) and x.format != stored.format:
        raise ValueError(
            f"{name} is in {x.format}, but the cache is in {stored.format}. Pass floats."
        )


@jax.custom_jvp
def _undifferentiated(x: jax.Array) -> jax.Array:
    return x


@_undifferentiated.defjvp
def _refuse_gradient(*_: Any) -> NoReturn:
    raise TypeError(
        "A gradient was asked for in keys or values that go into a quantized cache, which cannot "
        "carry one. To train them, attend without a cache, or create it with format=None. To "
        "freeze them, apply lax.stop_gradient first."
    )


def admitted(stored: Tokens, *new: Any) -> list[Any]:
    """New keys and values. Stored as bytes, floats would silently get a gradient of zero."""
    if stored.format is None:
        return list(new)
    return [_undifferentiated(x) if isinstance(x, jax.Array) else lax.stop_gradient(x) for x in new]


def like(stored: Tokens, x: jax.Array | QTensor, placement: Placement) -> Tokens:
    """New tokens [rows, T, heads, H] in the format of `stored`."""
    return Tokens.of(x, stored.format, placement, "auto")


def nbytes(*stored: Tokens | None) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(stored))


def placed(make: Callable[[], Any], sharding: Any, axes: tuple[int | None, int]) -> Any:
    """`make()`, each device making its own part. `axes` are those of the rows and of the heads."""
    if sharding is None:
        return make()
    spec = getattr(sharding, "spec", sharding)
    if not isinstance(spec, jax.P):
        raise TypeError(f"sharding={sharding!r} names no mesh axes. Pass a NamedSharding or a P.")
    if any(names and axis not in axes for axis, names in enumerate(spec)):
        raise ValueError(
            f"sharding={spec} splits the tokens or the channels, but a device attends over all of "
            "those. Shard only the heads, or the rows of a KVCache."
        )
    names = [None if axis is None or axis >= len(spec) else spec[axis] for axis in axes]

    def of_leaf(leaf: Any) -> Any:
        own = jax.P(*names[: 2 if leaf.ndim == 4 else 1])
        return own if sharding is spec else sharding.update(spec=own)

    return jax.jit(make, out_shardings=jax.tree.map(of_leaf, jax.eval_shape(make)))()
