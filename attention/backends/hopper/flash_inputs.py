"""Puts a problem's operands in the forms that the flash kernel reads."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import ceil_div, pad_to_multiple, repeat_to
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.wgmma import register_order
from mxfp._numerics.formats import E4M3, Format, Quantizer
from mxfp._numerics.qtensor import QTensor, multipliers
from mxfp._numerics.rounding import multiplier, to_e8m0
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import Problem
from mxfp.backends.hopper.quantize import passes
from mxfp.backends.problem import Operand

KEYS, WARPGROUPS = 128, 3  # Keys in a tile, and slabs in a run of queries.
QUERIES = WARPGROUPS * SLAB
_SMALLEST_VALUE_SCALE = 2.0**-96  # Its inverse is summed, and must not overflow.


class Term(enum.Enum):
    KEY_SCALE, LOG_VALUE_SCALE, INVERSE_VALUE_SCALE, POSITION = range(4)


class Arrays(NamedTuple):
    """The kernel's inputs, or their Refs."""

    q: Any  # [B, T, N, H]
    q_scales: Any  # [B, N, T], times the softmax scale in base 2.
    k: Any  # [B, S, K, H] or [B, K, S, H]
    v: Any  # [B, K, H, S], in `register_order`.
    terms: Any  # [B, K, tiles, Term, 128]
    limits: Any  # [B, T], in float32: one past each query's last key.
    tiles: Any  # [B, runs, 2]: how many tiles a run sees unmasked, and in all.


def _row_scaled(tokens: Tokens, folded: bool) -> tuple[jax.Array, jax.Array]:
    """e4m3 values with the leaves' axes, and a scale for each token as [B, heads, length]."""
    q = tokens.tensor()
    assert isinstance(q, QTensor)
    shape = q.shape
    if q.format.scale == "e8m0" and not folded:
        q = passes.fold(q.reshape(1, -1, shape[3]), transposed=False)
    scales = multiplier(q.scales[..., :1]).reshape(shape[:3])  # A token's blocks are all alike.
    return q.values.reshape(shape), scales if tokens.head_major else scales.mT


def _turn_values(values: jax.Array, head_major: bool, lengths: jax.Array | None) -> jax.Array:
    """[B, K, H, S], as the tensor cores need. Past a row's length, even NaN becomes zero."""
    axis = 2 if head_major else 1
    if lengths is not None:
        live = lax.broadcasted_iota(jnp.int32, values.shape, axis) < lengths[:, None, None, None]
        values = jnp.where(live, values.view(jnp.uint8), 0).view(E4M3)
    values = pad_to_multiple(values, {axis: passes.MX_BLOCK})
    flat = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    turned = passes.make_contiguous(flat.mT, register_order(passes.MX_BLOCK))
    return turned.reshape(len(values), -1, values.shape[3], values.shape[axis])


def _key_terms(k_scales: jax.Array, v_scales: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Each `Term` of each key, by tiles."""
    k_scales, v_scales = (pad_to_multiple(x, {2: KEYS}) for x in (k_scales, v_scales))
    positions = lax.broadcasted_iota(jnp.int32, k_scales.shape, 2)
    if lengths is not None:
        v_scales = jnp.where(positions < lengths[:, None, None], v_scales, 1)
    v_scales = jnp.maximum(v_scales, _SMALLEST_VALUE_SCALE)
    terms = k_scales, jnp.log2(v_scales), 1 / v_scales, positions.astype(jnp.float32)
    return jnp.stack([term.reshape(*term.shape[:2], -1, KEYS) for term in terms], axis=3)


def _limits(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """`Arrays.limits` and `Arrays.tiles`."""
    length, blocks = problem.q.length, ceil_div(problem.q.length, QUERIES)
    queries = jnp.minimum(jnp.arange(blocks * QUERIES), length - 1)
    limits = problem.visibility.bounds(queries, problem.k.length)[1]
    limits = jnp.broadcast_to(limits, (problem.batch, len(queries)))
    by_block = limits.reshape(problem.batch, blocks, QUERIES)
    tiles = jnp.maximum((by_block.max(axis=2) + KEYS - 1) // KEYS, 1)
    whole = jnp.minimum(by_block.min(axis=2) // KEYS, tiles - 1)  # The last is always masked.
    return limits.astype(jnp.float32), jnp.stack([whole, tiles], axis=2).astype(jnp.int32)


def _typed_as(format: Format, x: jax.Array, values: jax.Array, scales: jax.Array) -> Tokens:
    """`x`'s e4m3 `values`, with `scales` [B, S, K], in the type that XLA's rounding of it has."""
    scales = scales[..., None]
    if format.scale == "e8m0":
        scales = to_e8m0(scales).view(jnp.uint8).repeat(x.shape[3] // passes.MX_BLOCK, axis=3)
    return Tokens(
        values.view(jnp.uint8).reshape(x.shape), scales, None, format, x.dtype, x.shape[3]
    )


def _by_tiles(x: jax.Array, format: Format) -> Tokens:
    """Floats [B, S, K, H] in e4m3, with one power-of-two scale for each tile of 128 tokens."""
    flat = Operand(lax.collapse(x, 2).mT, Quantizer(Format("e4m3", (KEYS, KEYS), "e8m0")), True)
    q = passes.quantize_to_blocks(flat, keep_order=True).mT
    scales = repeat_to(multipliers(q), KEYS, 1, x.shape[1])
    return _typed_as(format, x, q.values, repeat_to(scales, KEYS // x.shape[3], 2, x.shape[2]))


def fold(q: jax.Array, k: jax.Array, v: jax.Array, format: Format) -> tuple[Tokens, Tokens, Tokens]:
    """The operands of a `folded` problem.

    A scale for each key costs the kernel a quarter more time. So from floats, tiles share a power
    of two, which rounds as MXFP8's does until an element is 2^14 below its tile's largest.
    """
    (rows,) = passes.quantize_to_rows(Operand(q.reshape(1, -1, q.shape[3]), Quantizer(format)))
    queries = _typed_as(format, q, rows.values, rows.scales.reshape(q.shape[:3]))
    return queries, _by_tiles(k, format), _by_tiles(v, format)


def to_arrays(problem: Problem) -> Arrays:
    assert problem.v is not None
    (q, q_scales), (k, k_scales), (v, v_scales) = (
        _row_scaled(tokens, problem.folded) for tokens in (problem.q, problem.k, problem.v)
    )
    lengths = problem.visibility.key_lengths
    q_scales = pad_to_multiple(q_scales * (problem.scale / math.log(2)), {2: QUERIES})
    v = _turn_values(v, problem.v.head_major, lengths)
    return Arrays(q, q_scales, k, v, _key_terms(k_scales, v_scales, lengths), *_limits(problem))
