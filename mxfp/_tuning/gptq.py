"""Rounds one matrix so that its product with the calibration inputs changes least."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import pad_to_multiple, repeat_to
from mxfp._numerics import encoding, rounding, search
from mxfp._numerics.formats import Format, element_of

DAMPING = 0.01  # Added to the Hessian's diagonal, as a share of its mean.
_PANEL = 64  # Columns that are rounded one by one, between two large matmuls.
_HIGHEST = lax.Precision.HIGHEST


def _in_whole_blocks(x: jax.Array, runs: int, block: int) -> jax.Array:
    """Pads each of the `runs` that a row consists of."""
    return pad_to_multiple(x.reshape(len(x), runs, -1), {2: block}).reshape(len(x), -1)


def _weighted_scales(
    w: jax.Array,
    hessian: jax.Array,
    scales: jax.Array,
    tensor_scale: jax.Array,
    format: Format,
    runs: int,
) -> jax.Array:
    """The search, with each block's error weighted by that block's part of the Hessian."""
    assert isinstance(format.block, int)
    block, count = (1, format.block), scales.shape[1]
    padded = functools.partial(_in_whole_blocks, runs=runs, block=format.block)
    w, tiles = padded(w), padded(padded(hessian).T)
    diagonal = jnp.einsum("bibj->bij", tiles.reshape(count, format.block, count, format.block))
    amax = encoding.block_amax(w, block)

    def errors_of(scales: jax.Array) -> jax.Array:
        multipliers = rounding.multiplier(scales, tensor_scale)
        e = search.residuals(w, format, block, multipliers, amax)[:, 0]
        return (jnp.einsum("nbi,bij->nbj", e, diagonal, precision=_HIGHEST) * e).sum(2)

    return search.best_scales(scales, format, errors_of)


def _compensated(w: jax.Array, hessian: jax.Array, scales: jax.Array, format: Format) -> jax.Array:
    """[K, N] weights, each row moved to make up for the rounding of the rows before it.

    This is GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), which inverts nothing.
    """
    upper = jnp.linalg.cholesky(hessian[::-1, ::-1], symmetrize_input=False)[::-1, ::-1]
    feedback = jnp.triu(upper / jnp.diag(upper)[None], 1).T
    k, n = w.shape
    feedback = pad_to_multiple(feedback, {0: _PANEL, 1: _PANEL})
    w, scales = (pad_to_multiple(x, {0: _PANEL}) for x in (w, scales))

    def round_row(errors: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, original, target, scale, weights = row
        target += (weights[:, None] * errors).sum(0)
        rounded = rounding.round_to(rounding.normalize(target, scale, format), element_of(format))
        return errors.at[index].set(original - rounded * scale), target

    def round_panel(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, scale, weights = (
            lax.dynamic_slice_in_dim(x, start, _PANEL) for x in (w, scales, feedback)
        )
        targets = own + jnp.dot(weights, errors, precision=_HIGHEST)
        within = lax.dynamic_slice_in_dim(weights, start, _PANEL, axis=1)
        rows = jnp.arange(_PANEL), own, targets, scale, within
        new, targets = lax.scan(round_row, jnp.zeros_like(own), rows)
        return lax.dynamic_update_slice_in_dim(errors, new, start, axis=0), targets

    _, targets = lax.scan(round_panel, jnp.zeros_like(w), jnp.arange(0, len(w), _PANEL))
    return targets.reshape(-1, n)[:k]


@jax.jit(static_argnums=(4, 5))
def fit(
    w: jax.Array,
    hessian: jax.Array,
    scales: jax.Array,
    tensor_scale: jax.Array,
    format: Format,
    runs: int,
) -> tuple[jax.Array, jax.Array]:
    """The carriers and the scales of an [N, K] matrix, given the default rule's `scales`.

    K consists of so many equal `runs`, such as heads, and each of them starts a new block. With
    the identity for a Hessian, this is the plain search.
    """
    assert isinstance(format.block, int)
    w, (n, k), energy = rounding.widen(w), w.shape, jnp.diag(hessian)
    hessian = hessian / energy.mean() + DAMPING * jnp.eye(k, dtype=hessian.dtype)
    scales = _weighted_scales(w, hessian, scales, tensor_scale, format, runs)
    multipliers = rounding.multiplier(scales, tensor_scale).reshape(n * runs, -1)
    order = jnp.argsort(-energy)  # The busiest channels go first, while most others can adapt.
    each = repeat_to(multipliers, format.block, 1, k // runs).reshape(n, k)
    targets = _compensated(w.T[order], hessian[order][:, order], each.T[order], format)
    targets = targets[jnp.argsort(order)].T.reshape(n * runs, -1)
    carriers = encoding.round_blocks(targets, format, (1, format.block), multipliers, None)
    return carriers.reshape(n, k), scales
