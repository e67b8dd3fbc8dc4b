"""`monitor`: how close each matmul of a training step is to its formats' limits.

Each matmul gets a probe, which is an array of zeros. Its custom gradient is the matmul's tallies.
So JAX's own backward pass carries them out of loops, branches, `remat` and `shard_map`.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._dot.axes import Axes
from mxfp._dot.recipes import Recipe
from mxfp._jaxpr.equations import is_backward
from mxfp._models.analysis.axes import in_roles, is_ragged
from mxfp._models.analysis.provenance import Matmul, Program
from mxfp._models.flax.modules import with_full_paths
from mxfp._models.functions import is_module
from mxfp._models.marks import Note
from mxfp._models.observing import observe
from mxfp._models.passes.tapping import run_tapped
from mxfp._models.settings import Tap
from mxfp._numerics.formats import Quantizer
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp._tuning.batches import check_loss
from mxfp._tuning.results import ROLES, Monitoring
from mxfp._tuning.tallies import Statistics, Tally, merge, tally
from mxfp.backends.groups import Groups


def _quantizers(note: Note) -> list[Quantizer | None]:
    """For each role. An operand that is packed already is not rounded again."""
    recipe = note.dot.options.recipe if note.dot else Recipe(None)
    given = note.dot.types.tree if note.dot else (None, None)
    forward = zip(given, recipe.forward, strict=True)
    return [
        *(None if isinstance(x, QTensor) else quantizer for x, quantizer in forward),
        recipe.grad_input[0] or recipe.grad_weight[1],
    ]


def _cotangent_axes(left: Axes, right: Axes, note: Note) -> Axes:
    """As the input's gradient reads it, unless only the weight's gradient rounds it."""
    counts = len(left.batch), len(left.free), len(right.free)
    recipe = note.dot.options.recipe if note.dot else Recipe(None)
    axes = Axes.in_order(*counts)
    if note.weight_side == 0:
        axes = Axes.in_order(counts[0], counts[2], counts[1]).swapped
    return axes if recipe.grad_input[0] else axes.swapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _record(
    axes: Axes, quantizer: Quantizer | None, probe: jax.Array, forward: jax.Array, zeros: jax.Array
) -> jax.Array:
    return zeros


def _tallies_as_gradient(
    axes: Axes, quantizer: Quantizer | None, forward: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array, None, None]:
    backward = _compat.vary_like(tally(cotangent, axes, quantizer), forward)
    return jnp.concatenate([forward, backward[None]]), None, None


_record.defvjp(lambda _, __, probe, forward, zeros: (zeros, forward), _tallies_as_gradient)


def _probe_shape(matmul: Matmul) -> tuple[int, ...]:
    """A slot for each time that it runs, since gradients add up and an amax must not."""
    return *(size for _, size in matmul.place.shards), *matmul.place.scans


def _in_groups(x: jax.Array, sizes: jax.Array, axis: int) -> jax.Array:
    """With zeros for the rows past the last group."""
    if sizes.ndim > 1:
        return jax.vmap(_in_groups, (0, 0, None))(x, sizes, axis - 1)
    return Groups(sizes, x.shape[axis]).masked(x, axis)


def _watch(
    matmul: Matmul, note: Note, probe: jax.Array, counters: Sequence[jax.Array], operands: Any
) -> jax.Array:
    """The zeros that a marker stands for."""
    lhs, rhs, *sizes = lax.stop_gradient(operands)
    x, weight, (left, right) = in_roles(matmul, lhs, rhs, note.weight_side)
    if is_ragged(matmul):
        x = _in_groups(x, sizes[0], left.free[0])
    *quantizers, last = _quantizers(note)
    slot = probe[*(lax.axis_index(axis) for axis, _ in matmul.place.shards), *counters]
    forward = _compat.vary_like(list(map(tally, (x, weight), (left, right), quantizers)), slot)
    result = matmul.eqn.outvars[0].aval
    zeros = meshes.zeros(result.shape, result.dtype, result.sharding.spec, (lhs, rhs))
    return _record(_cotangent_axes(left, right, note), last, slot, jnp.stack(forward), zeros)


def _summarize(found: Sequence[tuple[Note, jax.Array]]) -> dict[str, Statistics]:
    """The statistics of one path, from the tallies of all its matmuls."""
    layers = [note.layers for note, _ in found if note.layers is not None]
    is_stack = len(layers) == len(found)
    groups = np.concatenate(
        [
            np.broadcast_to(layers[i] if is_stack else 0, tallies.shape[:-2]).ravel()
            for i, (_, tallies) in enumerate(found)
        ]
    ).astype(np.int32)
    tallies = jnp.concatenate([each.reshape(-1, *each.shape[-2:]) for _, each in found])
    count = int(groups.max(initial=0)) + 1
    merged = {role: merge(tallies[:, i], groups, count) for i, role in enumerate(ROLES)}
    return merged if is_stack else jax.tree.map(lambda x: x[0], merged)


def monitor(
    loss: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any
) -> tuple[jax.Array, Monitoring]:
    """A loss, and what rounding does to each matmul's input, weight and incoming gradient.

    It runs one forward and one backward pass, and updates no state. It works under `jit`, and on
    a mesh. The figures are those of the recipe's formats, before a back end folds them, and the
    uses of one weight are merged. The gradient is rounded as it is for the input's gradient; the
    rounding along the tokens, for the weight's gradient, is not measured.

    Args:
      loss: a scalar function `loss(params, ...)` that is wrapped, or that calls a wrapped one.
      params, *args, **kwargs: its arguments. For NNX, `params` is the wrapped model.

    Returns:
      The loss, and `stats[path][role]`, where `role` is "input", "weight" or "gradient". Each has
      `amax`, `underflow`, `saturated` and `sqnr_db`. These are scalars, or for a stack, have an
      entry for each layer. They are NaN for a matmul that the loss's gradient does not reach.
      Outside `jit`, `stats` prints as a table, and `stats.plot()` draws it.

    >>> layer = mxfp.quantize_fn(lambda params, x: x @ params["w"], "mxfp4")
    >>> x = jnp.ones((4, 32)).at[:, 0].set(100)
    >>> value, stats = mxfp.monitor(lambda p: layer(p, x).sum(), {"w": jnp.ones((32, 8))})
    >>> float(stats["w"]["input"].amax), float(stats["w"]["input"].underflow)
    (100.0, 0.96875)
    """

    def call(params: Any, /, *args: Any, **kwargs: Any) -> jax.Array:
        params = with_full_paths(params) if is_module(params, "nnx") else params
        return check_loss(loss(params, *args, **kwargs))

    program, matmuls, _ = observe(getattr(loss, "__name__", "loss"), call, params, *args, **kwargs)
    notes = {matmul: note for matmul, note in matmuls if note and note.is_marker}
    _check(program, notes)

    def run(probes: list[jax.Array]) -> jax.Array:
        probe_of = dict(zip(notes, probes, strict=True))

        def watch(matmul: Matmul, counters: Sequence[jax.Array], *operands: Any) -> jax.Array:
            return _watch(matmul, notes[matmul], probe_of[matmul], counters, operands)

        return run_tapped(program, Tap(notes.__contains__, watch))[0]

    shape = len(ROLES), len(Tally._fields)
    probes = [jnp.zeros((*_probe_shape(matmul), *shape), jnp.float32) for matmul in notes]
    value, tallies = jax.value_and_grad(run)(probes)
    by_path = collections.defaultdict(list)
    for note, each in zip(notes.values(), tallies, strict=True):
        by_path[" + ".join(note.paths)].append((note, each))
    return value, Monitoring({path: _summarize(found) for path, found in by_path.items()})


def _check(program: Program, notes: Mapping[Matmul, Note]) -> None:
    if program.graph.inputs:
        raise TypeError("monitor measures values, but got a ShapeDtypeStruct. Pass real arrays.")
    if any(is_backward(matmul.eqn) for matmul in program.matmuls()):
        raise ValueError("loss takes a gradient, but monitor takes its own. Pass the loss itself.")
    for matmul, note in notes.items():
        if matmul.place.inside:
            raise ValueError(
                f"The matmul of {' + '.join(note.paths)!r} is inside {matmul.place.inside}, which "
                "monitor cannot enter. Call the wrapped function outside it."
            )
