"""Rounds one matrix so that its product with the calibration inputs changes least."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import pad_to_multiple, repeat_to
from mxfp._numerics import encoding, rounding, search
from mxfp._numerics.encoding import Scales
from mxfp._numerics.formats import Format, element_of

DAMPING = 0.01  # Added to the Hessian's diagonal, as a share of its mean.
_PANEL = 64  # Columns that are rounded one by one, between two large matmuls.
_HIGHEST = lax.Precision.HIGHEST
_Grid: TypeAlias = tuple[jax.Array, jax.Array | None]  # Each value's whole scale and zero point.


def _in_whole_blocks(x: jax.Array, runs: int, block: int) -> jax.Array:
    """Pads each of the `runs` that a row consists of."""
    return pad_to_multiple(x.reshape(len(x), runs, -1), {2: block}).reshape(len(x), -1)


def _weighted_scales(
    w: jax.Array,
    hessian: jax.Array,
    default: Scales,
    format: Format,
    runs: int,
) -> jax.Array:
    """The search, with each block's error weighted by that block's part of the Hessian."""
    assert isinstance(format.block, int)
    block, count = (1, format.block), default.scales.shape[1]
    padded = functools.partial(_in_whole_blocks, runs=runs, block=format.block)
    w, tiles = padded(w), padded(padded(hessian).T)
    diagonal = jnp.einsum("bibj->bij", tiles.reshape(count, format.block, count, format.block))
    amax = encoding.block_amax(w, block)

    def errors_of(scales: jax.Array) -> jax.Array:
        multipliers = rounding.multiplier(scales, default.tensor_scale)
        e = search.residuals(w, format, block, multipliers, amax, default.zero_points)[:, 0]
        return (jnp.einsum("nbi,bij->nbj", e, diagonal, precision=_HIGHEST) * e).sum(2)

    return search.best_scales(default.scales, format, errors_of)


def _compensated(w: jax.Array, hessian: jax.Array, grid: _Grid, format: Format) -> jax.Array:
    """[K, N] weights, each row moved to make up for the rounding of the rows before it.

    This is GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), which inverts nothing.
    """
    upper = jnp.linalg.cholesky(hessian[::-1, ::-1], symmetrize_input=False)[::-1, ::-1]
    feedback = jnp.triu(upper / jnp.diag(upper)[None], 1).T
    k, n = w.shape
    feedback = pad_to_multiple(feedback, {0: _PANEL, 1: _PANEL})
    w, grid = jax.tree.map(lambda x: pad_to_multiple(x, {0: _PANEL}), (w, grid))

    def round_row(errors: jax.Array, row: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        index, original, target, (scale, zero), weights = row
        target += (weights[:, None] * errors).sum(0)
        normalized = rounding.normalize(target, scale, format)
        rounded = rounding.round_around(normalized, element_of(format), zero)
        return errors.at[index].set(original - rounded * scale), target

    def round_panel(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, own_grid, weights = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, _PANEL), (w, grid, feedback)
        )
        targets = own + jnp.dot(weights, errors, precision=_HIGHEST)
        within = lax.dynamic_slice_in_dim(weights, start, _PANEL, axis=1)
        rows = jnp.arange(_PANEL), own, targets, own_grid, within
        new, targets = lax.scan(round_row, jnp.zeros_like(own), rows)
        return lax.dynamic_update_slice_in_dim(errors, new, start, axis=0), targets

    _, targets = lax.scan(round_panel, jnp.zeros_like(w), jnp.arange(0, len(w), _PANEL))
    return targets.reshape(-1, n)[:k]


@jax.jit(static_argnums=(3, 4))
def fit(
    w: jax.Array,
    hessian: jax.Array,
    default: Scales,
    format: Format,
    runs: int,
) -> tuple[jax.Array, jax.Array]:
    """The carriers and the scales of an [N, K] matrix, given the `default` rule's scales.

    K consists of so many equal `runs`, such as heads, and each of them starts a new block. With
    the identity for a Hessian, this is the plain search.
    """
    assert isinstance(format.block, int)
    w, (n, k), energy = rounding.widen(w), w.shape, jnp.diag(hessian)
    hessian = hessian / energy.mean() + DAMPING * jnp.eye(k, dtype=hessian.dtype)
    scales, block = _weighted_scales(w, hessian, default, format, runs), format.block
    grid = rounding.multiplier(scales, default.tensor_scale), default.zero_points
    multipliers, zeros = grid = jax.tree.map(lambda x: x.reshape(n * runs, -1), grid)
    order = jnp.argsort(-energy)  # The busiest channels go first, while most others can adapt.
    each = jax.tree.map(lambda x: repeat_to(x, block, 1, k // runs).reshape(n, k).T[order], grid)
    targets = _compensated(w.T[order], hessian[order][:, order], each, format)
    targets = targets[jnp.argsort(order)].T.reshape(n * runs, -1)
    carriers = encoding.round_blocks(targets, format, (1, block), multipliers, None, zeros)
    return carriers.reshape(n, k), scales
