"""`linear_cross_entropy`."""

import functools
import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import next_power_of_two, nominal, round_up
from mxfp._dot.dot import check_options
from mxfp._dot.gradient import Operands, in_dtype
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._dot.recipes import RecipeLike
from mxfp._dot.softmax import keeps_narrow, split_logits
from mxfp._numerics.inputs import as_floats, as_int32, as_key, as_operand, concrete
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike
from mxfp._ops.sharding import meshes

_MOST_CHUNKS, _FEWEST_TOKENS = 16, 128


def _losses(
    options: Options, softcap: float | None, key: Any, table: Tensor, h: jax.Array, labels: Any
) -> jax.Array:
    is_ignored = labels < 0
    h = jnp.where(is_ignored[..., None], 0, h)  # Padding must reach no scale, and may be NaN.
    operands = Operands(h, in_dtype(table, h.dtype), key)
    label, others = split_logits(options, softcap, operands, jnp.maximum(labels, 0))
    # Multiplied, the NaN of a word past the vocabulary reaches the gradients too.
    losses = jax.nn.softplus(others - label) * jnp.where(labels < len(table), 1, jnp.nan)
    return jnp.where(is_ignored, 0, losses)


def _chunking(h: jax.Array) -> tuple[int, int]:
    """The axis of tokens that is dealt out, and into how many chunks."""
    spec, mesh = meshes.spec_of(h)[:-1], meshes.mesh_of(h)
    local = [
        nominal(n) // meshes.shard_count(mesh, axes) for n, axes in zip(h.shape, spec, strict=False)
    ]
    axis = int(np.argmax(local))
    wanted = min(_MOST_CHUNKS, local[axis], math.prod(local) // _FEWEST_TOKENS)
    count = next_power_of_two(wanted + 1) // 2 or 1
    return axis, math.gcd(count, local[axis]) if spec[axis] else count


def _in_chunks(losses: Any, table: Tensor, h: jax.Array, labels: jax.Array) -> jax.Array:
    """Tokens are dealt out in turn, so that every chunk has some of each device's."""
    axis, count = _chunking(h)
    if count == 1:
        return losses(table, h, labels)
    length = round_up(h.shape[axis], count)

    def dealt(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)]
        x = x if length == x.shape[axis] else jnp.pad(x, widths, constant_values=fill)
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :]), axis + 1, 0
        )

    # The chunks' gradients add up in float32.
    table = table if isinstance(table, QTensor) else table.astype(jnp.float32)
    step = jax.checkpoint(lambda chunk: losses(table, *chunk), prevent_cse=False)
    chunks = lax.map(step, (dealt(h, 0), dealt(labels, -1)))
    joined = lax.collapse(jnp.moveaxis(chunks, 0, axis + 1), axis, axis + 2)
    return (
        joined if length == h.shape[axis] else lax.slice_in_dim(joined, 0, h.shape[axis], 1, axis)
    )


@jax.jit(static_argnums=(0, 1))
def _cross_entropy(
    options: Options, softcap: float | None, key: Any, table: Tensor, h: jax.Array, labels: Any
) -> jax.Array:
    if not labels.size:
        return jnp.zeros_like(labels, jnp.float32)
    losses = functools.partial(_losses, options, softcap, key)
    if not labels.ndim or keeps_narrow(Dot.of(options, h, in_dtype(table, h.dtype))):
        return losses(table, h, labels)
    return _in_chunks(losses, table, h, labels)


def _check_shapes(h: jax.Array, table: Tensor, labels: tuple[int, ...]) -> None:
    if table.ndim != 2 or not h.ndim or table.shape[1] != h.shape[-1] or not table.size:
        raise ValueError(
            f"table has the shape {table.shape} and h has {h.shape}, but they must be "
            "[words, width] and [..., width], with neither 0. "
            "Transpose a head that is [width, words]."
        )
    if labels != h.shape[:-1]:
        raise ValueError(
            f"labels has the shape {labels}, but each token of h needs one. "
            f"Pass the shape {h.shape[:-1]}."
        )


def _as_labels(labels: Any, words: int) -> jax.Array:
    labels = as_int32("labels", labels)
    if (known := concrete(labels)) is not None and (last := known.max(initial=0)) >= words:
        raise ValueError(
            f"labels has {last}, but the table has only {words} words. "
            "Give a token that is to be ignored a negative label."
        )
    return labels


def linear_cross_entropy(
    h: Any,
    table: Any,
    labels: Any,
    *,
    recipe: RecipeLike = "mxfp8",
    softcap: float | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """The cross-entropy of the logits `h @ table.T`, which are never all in memory as float32.

    The three matmuls are quantized as in `quantized_dot`, but the label's own term of each gradient
    is not rounded.

    On Hopper, `mxfp8` and `fp8` round the logits' gradient to `fp8_block`, which keeps the
    softmax's long tail at full speed, unless `precision="highest"`. With bf16 `h`, on a TPU or with
    a GPU kernel, the logits are kept in bf16. Otherwise chunks of tokens take turns, and their
    logits are computed again for the gradient.

    Args:
      h: [..., width]. The table is cast to its dtype. The logits are bf16 if it is, else float32.
      table: [words, width], floats or a `QTensor`. On a mesh, its words may be sharded.
      labels: integers [...]. A token with a negative label is ignored, whatever `h` holds for it.
        One past the last word is an error, or under `jit`, gives NaN.
      softcap: if given, the logits become `softcap * tanh(logits / softcap)`.
      recipe, precision, backend, device, key: as for `quantized_dot`.

    Returns:
      Each token's loss as float32, which is 0 for an ignored one.

    >>> h, table = jnp.ones((3, 32)), jnp.ones((8, 32))
    >>> mxfp.linear_cross_entropy(h, table, jnp.array([5, 0, -1])).round(2)
    Array([2.08, 2.08, 0.  ], dtype=float32)
    """
    h, table = as_floats("h", h), as_operand("table", table)
    _check_shapes(h, table, np.shape(labels))
    labels = _as_labels(labels, len(table))
    if softcap is not None and not (isinstance(softcap, Real) and 0 < softcap < math.inf):
        raise ValueError(f"softcap={softcap!r} is not a positive number. Pass one, or None.")
    # Float16 is too short for the gradient of a mean over tokens, times a word's share.
    dtype = h.dtype if h.dtype == jnp.bfloat16 else jnp.float32
    numbers = ((h.ndim - 1,), (1,)), ((), ())
    options = check_options(numbers, precision, dtype, None, recipe, backend, device)
    return _cross_entropy(options, softcap and float(softcap), as_key(key), table, h, labels)
