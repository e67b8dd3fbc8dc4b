"""`block_scores`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mxfp import _compat
from mxfp._arrays import ceil_div, iota, pad_to_multiple
from mxfp._numerics.inputs import as_floats, as_operand
from mxfp._ops.operation import Operation, Run
from mxfp._ops.routing.devices import DeviceLike, Placement, Target
from mxfp._ops.routing.protocol import in_xla, of_a_kernel
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Shard
from mxfp._ops.sharding.primitive import Primitive
from mxfp._pytrees import Types, static
from mxfp.attention._centers import shifts_of
from mxfp.attention._inputs import as_count, as_heads, as_integers
from mxfp.attention._sharding import labels, sharded_like
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends import ampere
from mxfp.attention.backends.protocol import Span, Visibility
from mxfp.attention.backends.tiled import product_dtype
from mxfp.attention.cache.kv_cache import KVCache, newest_tokens
from mxfp.backends.hopper.support import declines_target

_SCORES_AT_ONCE = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    q: jax.Array  # [B, T, H, D]
    keys: Tokens  # One head, head-major.
    limits: jax.Array  # [B, T]: one past each query's last key.
    block_size: int = static()


def _by_xla(problem: Scoring, target: Target) -> jax.Array:
    """A run of blocks at a time, up to the live length."""
    q, size = problem.q, problem.block_size
    keys = jax.tree.map(lambda leaf: pad_to_multiple(leaf, {2: size}), problem.keys)
    blocks = keys.length // size
    per_key = max(q.size // q.shape[3], len(q) * q.shape[3])  # Its scores, or its own values.
    run = min(blocks, max(1, _SCORES_AT_ONCE // (size * per_key)))
    dtype = product_dtype(q.dtype, keys.dtype, target)

    def step(index: jax.Array, out: jax.Array) -> jax.Array:
        start = Span.at(index, run, blocks).start
        values, scales = keys.window(start * size, run * size).tile(dtype)
        scores = jnp.einsum(
            "bthd,bsd->bths",
            q.astype(dtype),
            values[:, 0],
            precision="highest",
            preferred_element_type=jnp.float32,
        )
        at = start * size + lax.broadcasted_iota(jnp.int32, scores.shape, 3)
        scores = jnp.where(at < problem.limits[..., None, None], scores * scales[:, None], -jnp.inf)
        scores = scores.reshape(*q.shape[:3], run, size)
        # XLA's max can drop NaN.
        best = jnp.where(jnp.isnan(scores).any(axis=4), jnp.nan, scores.max(axis=4))
        return lax.dynamic_update_slice_in_dim(out, best, start, 3)

    out = _compat.vary_like(jnp.full((*q.shape[:3], blocks), -jnp.inf, jnp.float32), problem)
    return lax.fori_loop(0, ceil_div(problem.limits.max(), run * size), step, out)


def _by_kernel(problem: Scoring, target: Target) -> jax.Array:
    from mxfp.attention.backends.hopper import scores

    return scores.run(problem.q, problem.keys, problem.limits, problem.block_size)


def _kernel_declines(problem: Scoring, target: Target) -> str | None:
    q, size = problem.q, problem.block_size
    if q.dtype != jnp.bfloat16 or q.shape[3] not in (64, 128) or size % 32:
        found = f"{q.dtype}, {q.shape[3]} and {size}"
        return f"it needs bfloat16, heads of 64 or 128, and blocks of 32n, not {found}"
    return declines_target(target) or ampere.declines_stream(problem.keys)


def _kernel_is_slower(problem: Scoring, target: Target) -> str | None:
    return "it is for a few queries" if problem.q.shape[1] * problem.q.shape[2] > 64 else None


_SCORES = Operation(
    "scoring",
    Primitive("block_scores"),
    (
        of_a_kernel("hopper", _by_kernel, _kernel_declines, _kernel_is_slower),
        in_xla("tiled", "runs of blocks", _by_xla),
    ),
)


def _limits(q: jax.Array, keys: Tokens, visibility: Visibility) -> jax.Array:
    return visibility.bounds(iota(q.shape[1]), keys.length)[1]


class _Score(Run):
    def __call__(self, shard: Shard, q: jax.Array, keys: Tokens, visibility: Visibility) -> Any:
        return self.route.solve(shard, q=q, keys=keys, limits=_limits(q, keys, visibility))


@jax.jit(static_argnums=(3, 4, 5))
def _score(
    q: jax.Array, keys: Any, visibility: Visibility, size: int, placement: Placement, name: str
) -> jax.Array:
    q, keys = lax.stop_gradient((q, keys))
    if not isinstance(keys, Tokens):  # Its leaves keep their dtypes: a bitcast may be a copy.
        keys = Tokens.holding(keys, head_major=True)
    shape, arrays = (*q.shape[:3], ceil_div(keys.length, size)), (q, keys, visibility)
    if not q.size or not keys.length:
        return meshes.zeros(shape, jnp.float32, jax.P(*meshes.spec_of(q)[:3]), arrays) - jnp.inf
    problem = Scoring(q, keys, jax.eval_shape(_limits, *Types.of(arrays).tree), size)
    run, names = _Score(_SCORES.route(problem, placement, name)), labels(q, "b.n")
    result = Result(shape, np.dtype(np.float32), names)
    return run.bind(arrays, (names, *labels((keys, visibility), "b")), result)


def _with_shifts(scores: jax.Array, q: jax.Array, center: jax.Array) -> jax.Array:
    shifts = shifts_of(lax.stop_gradient(q), center, 1.0)
    return jnp.where(scores == -jnp.inf, scores, scores + shifts[..., None])


def block_scores(
    index_q: ArrayLike,
    index_k: Any,
    lengths: ArrayLike | None = None,
    block_size: int = 128,
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
) -> jax.Array:
    """For each query and block of keys, the largest product with a key that the query sees.

    A block that it cannot see scores -inf, and one with a NaN product scores NaN.

    Args:
      index_q: [B, T, H, D], for each row's newest T tokens.
      index_k: [B, S, D] floats, a QTensor along D, or a `KVCache` with one head.
      lengths: [B], the tokens in each row, the newest included. A cache has its own.
      backend: "auto", or one that must run: "hopper" or "tiled".
      device: as in `quantized_dot`.

    Returns:
      float32 [B, T, H, blocks].

    >>> from mxfp.attention import block_scores
    >>> block_scores(jnp.ones((1, 1, 1, 1)), jnp.arange(6.0).reshape(1, 6, 1), jnp.array([3]), 2)
    Array([[[[  1.,   2., -inf]]]], dtype=float32)
    """
    _SCORES.check(backend)
    q, size = as_floats("index_q", index_q), as_count("block_size", block_size)
    as_heads("index_q", q)
    keys: Any
    if isinstance(index_k, KVCache):
        keys, capacity = index_k.stored_keys, index_k.capacity
        if lengths is not None or index_k.hadamard:
            raise ValueError("An index cache has its own lengths, and no rotation. Pass neither.")
        if index_k.window:
            raise ValueError(f"index_k is a ring, {index_k}. Create the index without a window.")
        shape = (len(index_k.lengths), keys.heads, keys.dim)
        visibility = newest_tokens(index_k, q.shape[1])
    else:
        keys = as_operand("index_k", index_k)
        if keys.ndim != 3:
            raise ValueError(
                f"index_k has shape {keys.shape}, but all heads share one key. Pass [B, S, D]."
            )
        keys = as_heads("index_k", jax.tree.map(lambda leaf: leaf[:, None], keys))
        shape, capacity = (keys.shape[0], 1, keys.shape[3]), keys.shape[2]
        lengths = (
            jnp.full(len(q), capacity, jnp.int32)
            if lengths is None
            else as_integers("lengths", lengths, (len(q),))
        )
        visibility = Visibility(key_lengths=lengths, newest=q.shape[1], right=0)
    if shape != (len(q), 1, q.shape[3]):
        raise ValueError(
            f"index_q is {q.shape}, but the index keys have a batch, heads and width of {shape}. "
            "Give them its batch and width, and one head."
        )
    scores = _score(q, keys, visibility, size, Placement.of(device, (q, keys)), backend)
    if isinstance(index_k, KVCache) and index_k.stored_center is not None:
        scores = sharded_like(scores, _with_shifts, scores, q, index_k.stored_center)
    return scores[..., : ceil_div(capacity, size)]
