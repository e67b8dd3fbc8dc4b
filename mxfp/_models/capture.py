"""`capture`: the operands that a model's matmuls really see."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mxfp._models.analysis.axes import in_roles
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.flax.modules import as_function
from mxfp._models.functions import is_module, wrap
from mxfp._models.padding.following import without_padding
from mxfp._models.padding.masks import Masks, as_masks
from mxfp._models.settings import Settings, Tap, layer_name
from mxfp._pytrees import jit_over_arrays

Matrices = tuple[np.ndarray, np.ndarray]


def paths_in(name: str) -> list[str]:
    """The parameters behind one of `capture`'s names."""
    return re.sub(r"\[\d+\]$", "", name).split(" + ")


def _matrices(matmul: Matmul, real: Any, *operands: Any) -> Iterator[Matrices]:
    """The `real` ones of the [M, K] activations, and a [K, N] weight, for each entry or expert."""
    lhs, rhs, *sizes = map(np.asarray, operands)
    x, weight, (left, right) = in_roles(matmul, lhs, rhs)

    def by_matrix(x: np.ndarray) -> Any:
        if not sizes:
            return left.flatten(x)
        pairs = zip(flat := left.flatten(x), sizes[0].reshape(len(flat), -1), strict=True)
        return [rows for x, each in pairs for rows in np.split(x, np.cumsum(each))[:-1]]

    inputs = by_matrix(x)
    if real is not None:
        inputs = map(lambda x, real: x[real[:, 0]], inputs, by_matrix(np.asarray(real)))
    return zip(inputs, right.flatten(weight).mT, strict=True)


def _run(
    fn: Callable[..., Any], params: Any, args: Any, kwargs: Any, masks: Masks
) -> dict[str, list[Matrices]]:
    seen: dict[str, list[tuple[int, Matrices]]] = collections.defaultdict(list)
    inputs = dict[Hashable, np.ndarray]()

    def only_copy(x: np.ndarray) -> np.ndarray:
        return inputs.setdefault((x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()), x)

    def run(
        matmul: Matmul, counters: Sequence[jax.Array], *operands: jax.Array, real: Any = None
    ) -> None:
        found = seen[" + ".join(matmul.paths)]

        def keep(counters: Sequence[Any], *values: Any) -> None:
            steps = [range(int(i), int(i) + 1) for i in counters]
            layers = matmul.weight.sources[0].layers(steps)
            layer = 0 if layers is None else layers.item()
            found.extend((layer, (only_copy(x), w)) for x, w in _matrices(matmul, *values))

        jax.debug.callback(keep, counters, real, *operands)

    def call(params: Any, args: Any, kwargs: Any, masks: Masks) -> list[jax.Array]:
        tap = without_padding(Tap(None, run), (*args, *kwargs.values()), masks)
        # Any recipe selects the matmuls that a wrapper would quantize.
        settings = dataclasses.replace(Settings.of("mxfp8"), tap=tap)
        results = jax.tree.leaves(wrap(fn, settings)(params, *args, **kwargs))
        return [x for x in results if isinstance(x, jax.Array)]

    # Outside `jit`, what the model computes from its inputs alone would leave no trace.
    step = call if all(mask is None for mask in masks) else jit_over_arrays(call)
    jax.block_until_ready(step(params, args, kwargs, masks))
    jax.effects_barrier()
    # A stack's layers are numbered as rules number them, in whatever order they ran.
    return {
        path: [pair for _, pair in sorted(found, key=lambda entry: entry[0])]
        for path, found in seen.items()
    }


def capture(fn: Any, /, *args: Any, masks: Any = None, **kwargs: Any) -> dict[str, Matrices]:
    """Runs a model once, unquantized, and keeps the operands of each matmul for `compare`.

    Args:
      fn: a function `fn(params, ...)`, a Linen module, or an NNX module, which stays as it is.
      *args, **kwargs: one call of it: `params` or Linen's variables, and then real inputs.
        For an NNX module, only the inputs.
      masks: booleans over the tokens, as for one batch of `calibrate`. Rows of padding are left
        out. The call then runs under `jit`.

    Returns:
      For each parameter's path, activations [M, K] and the weight [K, N], in host memory.
      A weight that is used several times, as under `scan` or by experts, has an entry for
      each: `path[0]`, `path[1]` and so on. Routers and adapters have none, as a plain recipe
      leaves them alone. Matmuls that read one input, as q, k and v do, share its array.

    >>> mlp = lambda params, x: jax.nn.relu(x @ params["up"]) @ params["down"]
    >>> params = {"up": jnp.ones((32, 64)), "down": jnp.ones((64, 32))}
    >>> operands = mxfp.capture(mlp, params, jnp.ones((2, 5, 32)))
    >>> {path: (x.shape, w.shape) for path, (x, w) in operands.items()}
    {'up': ((10, 32), (32, 64)), 'down': ((10, 64), (64, 32))}
    """
    fn, params, rest = as_function("capture", fn, args)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
        raise TypeError("capture keeps real values, but got traced ones. Call it outside jit.")
    if is_module(params, "nnx"):
        from mxfp._models.flax import nnx_graph

        params = nnx_graph.clone(params)
    masks = as_masks("masks", masks, (*rest, *kwargs.values()))
    operands = {
        layer_name(path, i) if len(pairs) > 1 else path: (lhs, rhs)
        for path, pairs in _run(fn, params, rest, kwargs, masks).items()
        for i, (lhs, rhs) in enumerate(pairs)
        if lhs.size and rhs.size
    }
    if not operands:
        raise ValueError(
            "No parameter feeds a plain matmul in this call. Pass the model as it was before "
            "quantize_fn, and build mxfp's own layers with recipe=None."
        )
    return operands
