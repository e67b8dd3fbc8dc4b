"""Keys are rounded less a center, or an offset that they share would take all their bits.

The center is the first key, as no causal result may depend on a later one. It moves all of a
query's scores by one shift, which cancels in the softmax unless there is a softcap or a sink.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._numerics import rounding
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import static

LARGEST_CENTER = 2.0**10
_SINK_SIZE, _SINK_PEAK = 1.25, 4  # Its root mean square at most, and its peak over that at least.
_SAMPLES = 64


def is_center(largest: jax.Array, mean_square: jax.Array) -> jax.Array:
    """Whether a first key may be taken to resemble those after it. Kernels use this too.

    A huge one is an outlier, which would drown them. A small one with a few peaks is an attention
    sink, as trained models have, and lies opposite them. One key cannot show more than that.
    """
    is_no_sink = (mean_square > _SINK_SIZE**2) | (largest * largest < mean_square * _SINK_PEAK**2)
    return is_no_sink & (largest <= LARGEST_CENTER)


def as_center(keys: jax.Array) -> jax.Array:
    """What these first keys [..., H] give as centers, in float32."""
    x = rounding.widen(lax.stop_gradient(keys))
    x = jnp.where(jnp.isfinite(x), x, 0)
    return jnp.where(is_center(jnp.abs(x).max(axis=-1), (x * x).mean(axis=-1))[..., None], x, 0)


def difference(keys: jax.Array, centers: jax.Array, dtype: np.dtype) -> jax.Array:
    """The keys less their centers, rounded to `dtype`. Kernels use this too."""
    rest = keys - centers
    if dtype == jnp.float16:  # Where it would overflow, the center is under a fiftieth of the key.
        rest = jnp.where(jnp.abs(rest) > float(jnp.finfo(dtype).max), keys, rest)
    return rest.astype(dtype)


def less(keys: jax.Array, centers: jax.Array) -> jax.Array:
    """Rounded to the keys' dtype as the kernels do it, even where XLA would skip the cast."""
    return rounding.widen(difference(rounding.widen(keys), centers, keys.dtype)).astype(keys.dtype)


def centers_at(k: jax.Array, firsts: jax.Array | None) -> jax.Array:
    """Of the keys [B, S, K, H], those at `firsts` [B, length or 1, K or 1], or else the first."""
    if firsts is None:
        return as_center(k[:, :1])
    return as_center(jnp.take_along_axis(k, firsts[..., None], axis=1, mode="clip"))


def centered(k: jax.Array, firsts: jax.Array | None) -> jax.Array:
    return less(k, centers_at(k, firsts))


def shifts_of(q: jax.Array | QTensor, centers: jax.Array, scale: float) -> jax.Array:
    """[B, T, N]: the score of each query with its center, of [B, K, T or 1, H]."""
    q = q.dequantize(jnp.float32) if isinstance(q, QTensor) else rounding.widen(q)
    grouped = q.reshape(*q.shape[:2], centers.shape[1], q.shape[2] // centers.shape[1], q.shape[3])
    return lax.collapse((grouped * centers.swapaxes(1, 2)[:, :, :, None]).sum(axis=4), 2) * scale


def through_shifts(slopes: jax.Array, centers: jax.Array, scale: float) -> jax.Array:
    """The gradient [B, T, N, H] in the queries, from `slopes` [B, N, T] in their shifts."""
    each = centers.repeat(slopes.shape[1] // centers.shape[1], axis=1)
    return ((slopes * scale)[..., None] * each).swapaxes(1, 2)


def sample(x: jax.Array, step: int = 0) -> jax.Array:
    """Some of the tokens [B, length, ...], or those a `step` later.

    The golden ratio spreads them evenly, and out of step with any length of the segments.
    """
    places = np.arange(_SAMPLES, dtype=np.float32) * 0.618034 % 1 * (x.shape[1] - 1)
    return jnp.take(x, places.astype(np.int32) + step, axis=1, mode="clip")


def have_offsets(x: jax.Array, times: float) -> jax.Array:
    """[B, heads]: whether most tokens [B, length, heads, H] are so many `times` their spread.

    It compares a sample of neighbours, so segments may differ in their offsets. Zeros are padding.
    """
    own, others = (sample(x, step).astype(jnp.float32) for step in range(2))
    size, spread = (own**2).sum(axis=3), ((own - others) ** 2).sum(axis=3) / 2
    return 2 * (size > times**2 * spread).sum(axis=1) > (size > 0).sum(axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Centers:
    """What a back end must know of a call's centers. No gradient reaches them.

    Attributes:
      pending: the keys are floats, from which the centers are still to be subtracted.
      firsts: then, as `centered` takes them.
      vectors: [B, K, T or 1, H], each query's center, if its shift does not cancel.
      shifts: [B, N, T], from the queries before their rounding. None while that is pending.
    """

    firsts: jax.Array | None = None
    vectors: jax.Array | None = None
    shifts: jax.Array | None = None
    pending: bool = static(default=False)
