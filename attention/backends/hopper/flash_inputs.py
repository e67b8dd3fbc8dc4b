"""Puts a problem's operands in the forms that the flash kernel reads."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import pad_to_multiple
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.sizes import SLAB
from mxfp._mosaic.transfers import load_window
from mxfp._mosaic.warpgroups import load_vector, over_slab
from mxfp._mosaic.wgmma import register_order
from mxfp._numerics import rounding
from mxfp._numerics.formats import E4M3
from mxfp._numerics.qtensor import QTensor
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.hopper.flash_rounding import KEYS, MXFP8, round_tiles
from mxfp.attention.backends.hopper.runs import Run
from mxfp.attention.backends.protocol import AttentionProblem
from mxfp.backends.problem import Operand
from mxfp.backends.quantize import passes

_SMALLEST_VALUE_SCALE = 2.0**-96  # Its inverse is summed, and must not overflow.


class Term(enum.Enum):
    """Of each key. `IS_SHARED` says that all of a tile's keys have the same other terms."""

    KEY_SCALE, LOG_VALUE_SCALE, INVERSE_VALUE_SCALE, IS_SHARED = range(4)


class Arrays(NamedTuple):
    """The kernel's inputs, or their Refs."""

    q: Any  # [B, T, N, H]
    q_scales: Any  # [B, N, T], or None for floats.
    k: Any  # [B, K, S, H]
    v: Any  # [B, K, H, S]; fp8 is in `register_order`.
    terms: Any  # [B, K, tiles, Term, 128]
    centers: Any  # As `padded_centers`, if the kernel computes the queries' shifts.
    shifts: Any  # [B, N, T], if it does not.


def _terms(k_scales: jax.Array, v_scales: jax.Array, is_shared: jax.Array) -> list[jax.Array]:
    """A value that is not finite is zero by now. Its NaN reaches only the logits that see it."""
    is_finite, floored = v_scales == v_scales, jnp.maximum(v_scales, _SMALLEST_VALUE_SCALE)
    inverse = jnp.where(is_finite, 1 / floored, 1)
    return [k_scales, jnp.where(is_finite, jnp.log2(floored), jnp.nan), inverse, is_shared]


def _row_scaled(tokens: Tokens, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Values [B, heads, length, H] in `dtype`, and a scale for each token."""
    if dtype != E4M3:
        return tokens.tile(dtype)
    q = tokens.tensor()
    shape = q.shape
    if not isinstance(q, QTensor):
        (q,) = passes.quantize_to_rows(Operand(q.reshape(1, -1, shape[3]), MXFP8), may_keep=False)
    elif q.format.scale == "e8m0":
        q = passes.fold(q.reshape(1, -1, shape[3]), transposed=False, may_keep=False)
    parts = q.values.reshape(shape), rounding.multiplier(q.scales).reshape(shape[:3])
    values, scales = (x if tokens.head_major else x.swapaxes(1, 2) for x in parts)
    return values, scales


def _turned(values: jax.Array) -> jax.Array:
    """[B, K, H, S], as the tensor cores need."""
    values = pad_to_multiple(values, {2: KEYS})
    if values.dtype != E4M3:
        return values.mT
    flat = lax.collapse(values, 0, 2).mT
    return passes.make_contiguous(flat, register_order(passes.MX_BLOCK)).reshape(values.mT.shape)


def _stored_keys_and_values(problem: AttentionProblem, dtype: np.dtype) -> list[jax.Array]:
    """`Arrays.k`, `v` and `terms` from tokens that are not to be rounded again."""
    assert problem.v is not None
    (k, k_scales), (v, v_scales) = (_row_scaled(x, dtype) for x in (problem.k, problem.v))
    is_finite = jnp.isfinite(v.astype(jnp.float32)).all(axis=3) & jnp.isfinite(v_scales)
    v = jnp.where(is_finite[..., None], v.view(f"uint{8 * dtype.itemsize}"), 0).view(dtype)
    k_scales, v_scales = (
        pad_to_multiple(x, {2: KEYS}).reshape(*x.shape[:2], -1, KEYS)
        for x in (k_scales, jnp.where(is_finite, v_scales, jnp.nan))
    )
    is_alike = (k_scales == k_scales[..., :1]) & (v_scales == v_scales[..., :1])
    is_shared = jnp.broadcast_to(is_alike.all(axis=3, keepdims=True), is_alike.shape)
    return [k, _turned(v), jnp.stack(_terms(k_scales, v_scales, is_shared.astype(jnp.float32)), 3)]


def padded_centers(problem: AttentionProblem, run: int) -> jax.Array | None:
    """[B, K, T or 1, H], in whole runs of queries and whole slabs of channels."""
    if (centers := problem.centers.vectors) is None:
        return None
    return pad_to_multiple(centers, {2: run if centers.shape[2] > 1 else 1, 3: SLAB})


def load_centers(centers: Ref, run: Run, first: int, width: int) -> jax.Array:
    """Some channels of the centers of a slab's queries."""
    own, channels = centers.at[run.batch, run.kv_head], pl.ds(first, width)
    if own.shape[0] == 1:
        return over_slab(load_vector(own.at[0, channels], 1), 1, width)
    return load_window(own.at[pl.ds(run.slab * SLAB, SLAB), channels], (0, 1), plgpu.Layout.WGMMA)


def to_arrays(problem: AttentionProblem, dtype: np.dtype, run: int) -> Arrays:
    """For products in `dtype`, and runs of so many queries."""
    assert problem.v is not None
    q = problem.q
    if problem.quantize_in_kernel:
        floats = problem.k.values, problem.v.values
        k, v, terms = round_tiles(*floats, problem.centers, problem.quantize_in_kernel, _terms)
    else:
        k, v, terms = _stored_keys_and_values(problem, dtype)
    # The kernel rounds the queries itself, if it has room for them as floats.
    has_room = q.dim * q.dtype.itemsize <= 256 and problem.value_dim <= 128
    if q.format is None and (has_room or dtype != E4M3):
        return Arrays(q.values, None, k, v, terms, padded_centers(problem, run), None)
    values, scales = _row_scaled(q, dtype)
    scales, shifts = jax.tree.map(lambda x: pad_to_multiple(x, {2: run}), (scales, problem.shifts))
    return Arrays(values.swapaxes(1, 2), scales, k, v, terms, None, shifts)
