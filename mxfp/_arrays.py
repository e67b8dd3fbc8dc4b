"""Shape helpers: padding, and moving between an array and its blocks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Count = TypeVar("Count", int, jax.Array)
Tree = TypeVar("Tree")


def ceil_div(a: Count, b: int) -> Count:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << (count - 1).bit_length()


def nominal(size: int) -> int:
    """The size to choose a method by. One that `jax.export` leaves symbolic counts as large."""
    return 2**20 if jax.export.is_symbolic_dim(size) else size


def iota(size: int) -> jax.Array:
    """The indices below `size`. They are int32, as lengths are, even with x64 on."""
    return jnp.arange(size, dtype=jnp.int32)


def pad_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Appends zero bytes along each axis of `x` up to `shape`."""
    if x.shape == tuple(shape):
        return x
    if x.dtype == jnp.float8_e8m0fnu:  # It has no zero to pad with.
        padded = pad_to(lax.bitcast_convert_type(x, jnp.uint8), shape)
        return lax.bitcast_convert_type(padded, x.dtype)
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def pad_to_multiple(x: jax.Array, multiples: Mapping[int, int]) -> jax.Array:
    """Pads `x` so that each axis in `multiples` is a multiple of its entry."""
    shape = list(x.shape)
    for axis, multiple in multiples.items():
        shape[axis] = round_up(shape[axis], multiple)
    return pad_to(x, shape)


def crop(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return x if x.shape == tuple(shape) else lax.slice(x, (0,) * x.ndim, shape)


def split_blocks(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Splits every axis into (blocks, within a block), padding partial blocks with zeros."""
    x = pad_to_multiple(x, dict(enumerate(block)))
    pairs = ((size // extent, extent) for size, extent in zip(x.shape, block, strict=True))
    return x.reshape([size for pair in pairs for size in pair])


def within_block_axes(ndim: int) -> tuple[int, ...]:
    """The axes of `split_blocks`' result that run within a block."""
    return tuple(range(1, 2 * ndim, 2))


def map_blocks(
    fn: Callable[..., jax.Array], x: jax.Array, block: Sequence[int], *per_block: jax.Array | None
) -> jax.Array:
    """Applies elementwise `fn(x, *per_block)`, giving each value of `x` its block's entries."""
    entries = jax.tree.map(lambda e: jnp.expand_dims(e, within_block_axes(x.ndim)), per_block)
    blocks = fn(split_blocks(x, block), *entries)
    sizes = zip(blocks.shape[::2], blocks.shape[1::2], strict=True)
    return crop(blocks.reshape([count * extent for count, extent in sizes]), x.shape)


def repeat_to(x: jax.Array, repeats: int, axis: int, length: int) -> jax.Array:
    """Repeats each entry along `axis` and keeps the first `length`."""
    return lax.slice_in_dim(jnp.repeat(x, repeats, axis=axis), 0, length, axis=axis)


def materialize_on_cpu(x: Tree) -> Tree:
    """Keeps XLA from fusing the making of `x` into a CPU loop that it cannot vectorize."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def prevent_constant_folding(x: Any) -> Any:
    """XLA's constant folding scrambles a transposed array that is then bitcast."""
    return lax.optimization_barrier(x)
