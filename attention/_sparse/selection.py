"""`select_blocks`: an exact top-k, in one total order on every back end."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from mxfp._mosaic.indices import declines_count
from mxfp._numerics.inputs import as_floats
from mxfp._routing.devices import DeviceLike, Placement, Target
from mxfp._routing.protocol import Backend, Method
from mxfp._routing.router import Router
from mxfp._sharding import meshes
from mxfp.attention._inputs import as_count, as_integers
from mxfp.attention._sharding import Shards, place
from mxfp.attention.backends.selection import INVISIBLE, MAX_KERNEL_K, Problem, selector_geometry
from mxfp.backends.hopper import declines_target


def _by_xla(problem: Problem, target: Target) -> jax.Array:
    bits = lax.bitcast_convert_type(problem.scores, jnp.int32)
    ranks = problem.rank(
        bits, lax.broadcasted_iota(jnp.int32, bits.shape, 1), problem.visible[:, None]
    )
    best, ids = lax.top_k(ranks, min(problem.k, bits.shape[1]))  # Ties go to the lower index.
    ids = jnp.where(best != INVISIBLE, ids, -1)
    return jnp.pad(ids, ((0, 0), (0, problem.k - ids.shape[1])), constant_values=-1)


def _by_kernel(problem: Problem, target: Target) -> jax.Array:
    from mxfp.attention.backends.hopper import selector

    return selector.run(problem)


def _kernel_declines(problem: Problem, target: Target) -> str | None:
    rows, length = problem.scores.shape
    if problem.k > MAX_KERNEL_K:
        return f"it takes k up to {MAX_KERNEL_K}"
    return (
        declines_count(4 * length, "bytes in a row")
        or declines_count(rows * selector_geometry(length).chunks, "chunks of rows")
        or declines_target(target)
    )


_SELECTORS = Router(
    "selection",
    (
        Backend("hopper", _kernel_declines, _by_kernel, lambda *_: Method("a kernel")),
        Backend("reference", lambda *_: None, _by_xla, lambda *_: Method("lax.top_k")),
    ),
)


@jax.jit(static_argnums=(2, 3, 4))
def _select(
    scores: jax.Array,
    visible: jax.Array,
    counts: tuple[int, int, int],
    placement: Placement,
    name: str,
) -> jax.Array:
    def on_one_device(scores: jax.Array, visible: jax.Array) -> jax.Array:
        *rows, blocks = scores.shape
        if not scores.size:
            return jnp.full((*rows, counts[0]), -1, jnp.int32)
        problem = Problem(
            scores.reshape(-1, blocks), jnp.broadcast_to(visible, rows).ravel(), *counts
        )
        return _SELECTORS.run(problem, placement, name).reshape(*rows, -1)

    # For the barrier, see sortable_bits.
    scores = lax.optimization_barrier(lax.stop_gradient(scores).astype(jnp.float32))
    if not placement.explicit:
        return on_one_device(scores, visible)
    rows = meshes.spec_of(scores)[:-1]
    specs = jax.P(*rows), meshes.leaf_specs(visible, rows, placement.mesh)
    return Shards(placement.mesh, (), ()).map(on_one_device, (scores, visible), specs, specs[0])


def select_blocks(
    scores: ArrayLike,
    k: int,
    visible: ArrayLike,
    init_blocks: int = 0,
    local_blocks: int = 1,
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """The ids of each row's best `k` visible blocks, best first, and then -1.

    Higher scores come first, and then lower ids. NaN counts as -1e30, and -0 as 0.

    Args:
      scores: [..., blocks].
      visible: how many of its first blocks a row sees. It broadcasts to `scores[..., 0]`.
      init_blocks, local_blocks: this many first blocks score 1e30, and then this many last
        visible ones 1e29. They count against `k`.
      backend: "auto", or one that must run: "hopper" or "reference". All give the same ids.
      device: as in `quantized_dot`.

    >>> from mxfp.attention import select_blocks
    >>> select_blocks(jnp.array([0.5, 2, 2, jnp.nan, 1, 0, 9]), k=3, visible=6)
    Array([5, 1, 2], dtype=int32)
    """
    _SELECTORS.check(backend)
    scores, given = as_floats("scores", scores), jnp.shape(visible)
    counts = (
        as_count("k", k),
        as_count("init_blocks", init_blocks, 0),
        as_count("local_blocks", local_blocks, 0),
    )
    shape = (1,) * (scores.ndim - 1 - len(given)) + given
    if len(shape) != scores.ndim - 1 or any(
        n not in (1, m) for n, m in zip(shape, scores.shape, strict=False)
    ):
        raise ValueError(
            f"visible has shape {given}, which does not broadcast to the rows of scores "
            f"{scores.shape}. For [B, T, H, blocks], pass [B, T, 1]."
        )
    visible = as_integers("visible", visible, given).reshape(shape)
    return _select(scores, visible, counts, place(device, (scores, visible)), backend)
