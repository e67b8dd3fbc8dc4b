"""`select_blocks`: an exact top-k, in one total order on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mxfp._arrays import prevent_constant_folding
from mxfp._mosaic import lazy
from mxfp._mosaic.indices import declines_count
from mxfp._numerics.inputs import as_floats
from mxfp._ops.operation import Operation, Run
from mxfp._ops.routing.devices import DeviceLike, Placement, Target
from mxfp._ops.routing.protocol import in_xla, of_a_kernel
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp._ops.sharding.primitive import Primitive
from mxfp._pytrees import Types
from mxfp.attention._inputs import as_count, as_integers
from mxfp.attention.backends.selection import INVISIBLE, MAX_KERNEL_K, Selection, selector_geometry
from mxfp.backends.hopper.support import declines_target


def _by_xla(problem: Selection, target: Target) -> jax.Array:
    bits = lax.bitcast_convert_type(problem.scores, jnp.int32)
    ranks = problem.rank(
        bits, lax.broadcasted_iota(jnp.int32, bits.shape, 1), problem.visible[:, None]
    )
    best, ids = lax.top_k(ranks, min(problem.k, bits.shape[1]))  # Ties go to the lower index.
    ids = jnp.where(best != INVISIBLE, ids, -1)
    return jnp.pad(ids, ((0, 0), (0, problem.k - ids.shape[1])), constant_values=-1)


def _kernel_declines(problem: Selection, target: Target) -> str | None:
    rows, length = problem.scores.shape
    if problem.k > MAX_KERNEL_K:
        return f"it takes k up to {MAX_KERNEL_K}"
    return (
        declines_count(4 * length, "bytes in a row")
        or declines_count(rows * selector_geometry(length).chunks, "chunks of rows")
        or declines_target(target)
    )


_KERNEL = lazy("mxfp.attention.backends.hopper.selector", "run")
_SELECTORS = Operation(
    "selection",
    Primitive("select_blocks"),
    (of_a_kernel("hopper", _KERNEL, _kernel_declines), in_xla("reference", "lax.top_k", _by_xla)),
)


def _in_rows(scores: jax.Array, visible: jax.Array) -> tuple[jax.Array, jax.Array]:
    *rows, blocks = scores.shape
    visible = jnp.broadcast_to(jnp.clip(visible, 0, blocks), rows)
    return scores.reshape(-1, blocks), visible.ravel()


class _Select(Run):
    def __call__(self, shard: Shard, scores: jax.Array, visible: jax.Array) -> jax.Array:
        rows, visible = _in_rows(scores, visible)
        return self.route.solve(shard, scores=rows, visible=visible).reshape(*scores.shape[:-1], -1)


@jax.jit(static_argnums=(2, 3, 4))
def _select(
    scores: jax.Array,
    visible: jax.Array,
    counts: tuple[int, int, int],
    placement: Placement,
    name: str,
) -> jax.Array:
    shape, rows = (*scores.shape[:-1], counts[0]), [f"axis{i}" for i in range(visible.ndim)]
    if not scores.size:
        return meshes.zeros(shape, jnp.int32, jax.P(*meshes.spec_of(scores)[:-1]), scores) - 1
    scores = prevent_constant_folding(lax.stop_gradient(scores).astype(jnp.float32))
    flat, limits = jax.eval_shape(_in_rows, *Types.of((scores, visible)).tree)
    problem = Selection(flat, limits, *counts)
    run, labels = _Select(_SELECTORS.route(problem, placement, name)), Labels((*rows, None))
    result = Result(shape, np.dtype(np.int32), labels)
    return run.bind((scores, visible), (labels, Labels(rows)), result)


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

    Subnormal scores keep their order, and a visible block that scores -inf can still be chosen.

    Args:
      scores: [..., blocks].
      visible: how many of its first blocks a row sees. It broadcasts to `scores[..., 0]`, and
        more than there are means all.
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
    return _select(scores, visible, counts, Placement.of(device, (scores, visible)), backend)
