"""`choose_rules`: the mix of formats that harms a loss least, within a budget of bits.

A matmul's harm is the sum over tokens of (cotangent . change of its output)^2, which estimates
the second-order change of the loss. As in `monitor`, it comes out as the gradient of a probe.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._dot.recipes import Recipe
from mxfp._jaxpr.equations import bind
from mxfp._models.analysis.axes import dimension_numbers, is_ragged
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.decisions import Decision
from mxfp._models.matmuls import StandIn
from mxfp._models.packing.layouts import find_uses
from mxfp._models.packing.params import Inputs, Job, as_weight_recipe, plan_packing
from mxfp._models.packing.rounding import round_parameter
from mxfp._models.padding.following import without_padding, zero_padding
from mxfp._models.passes.tapping import run_tapped
from mxfp._models.settings import Tap
from mxfp._models.tracing import named_leaves
from mxfp._progress import with_progress
from mxfp._pytrees import jit_over_arrays
from mxfp._tuning.batches import as_inputs, check_loss

Recipes = tuple[Recipe | None, ...]


def _feature_axes(matmul: Matmul) -> tuple[int, ...]:
    """The axes of the result that come from the weight alone."""
    ndim, side = matmul.eqn.outvars[0].aval.ndim, matmul.weight_side
    if is_ragged(matmul):
        return (ndim - 1,)
    contracted, batch = (len(axes[side]) for axes in dimension_numbers(matmul))
    count = matmul.eqn.invars[side].aval.ndim - contracted - batch
    return tuple(range(ndim - count, ndim) if side else range(batch, batch + count))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _watch(matmul: Matmul, recipes: Recipes, probe: jax.Array, operands: Any, y: jax.Array) -> Any:
    return y


def _harms_as_gradient(matmul: Matmul, recipes: Recipes, saved: Any, cotangent: jax.Array) -> Any:
    (operands, y), axes = jax.tree.map(jnp.asarray, saved), _feature_axes(matmul)

    def harm(recipe: Recipe | None) -> jax.Array:
        rounded = StandIn.of(matmul, Decision(recipe), operands).run() if recipe else y
        change = rounded.astype(jnp.float32) - y.astype(jnp.float32)
        effects = jnp.where(cotangent == 0, 0, change * cotangent.astype(jnp.float32))
        return jnp.square(effects.sum(axes)).sum()

    return jnp.stack(list(map(harm, recipes))), None, cotangent


_watch.defvjp(lambda _, __, probe, operands, y: (y, (operands, y)), _harms_as_gradient)


def _harms(job: Job, recipes: Recipes, params: Any, inputs: Inputs) -> jax.Array:
    """[sets, recipes], on one batch."""
    flat = job.flatten(params, inputs)
    program = flat.trace()
    uses = find_uses(program, flat.weights)
    sets = enumerate(job.sets)
    rows = {use.matmul: row for row, members in sets for i in members for use in uses[i].operands}

    def loss(probes: jax.Array) -> jax.Array:
        def run(matmul: Matmul, _: Any, *operands: jax.Array, real: Any = None) -> jax.Array:
            (y,) = bind(matmul.eqn, operands)
            probe = _compat.vary_like(probes[rows[matmul]], y)
            return _watch(matmul, recipes, probe, zero_padding(matmul, operands, real), y)

        tap = without_padding(Tap(rows.__contains__, run), inputs.args, inputs.masks)
        return run_tapped(program, tap, *flat.weights.values())[0]

    return jax.grad(loss)(jnp.zeros((len(job.sets), len(recipes)), jnp.float32))


def _bits(job: Job, recipes: Recipes) -> tuple[np.ndarray, int]:
    """[sets, recipes] bits in all, with scales and padding, and how many values there are."""
    leaves = named_leaves(job.params)[1]

    def bits(index: int, recipe: Recipe | None) -> int:
        x = jax.ShapeDtypeStruct(leaves[index].shape, leaves[index].dtype)
        if recipe and (quantizer := recipe.forward[1]):
            x = round_parameter.eval_shape(x, quantizer, job.choices[index].layout)
        return sum(8 * leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(x))

    table = [[sum(bits(i, recipe) for i in members) for recipe in recipes] for members in job.sets]
    return np.array(table), sum(math.prod(leaves[i].shape) for i in job.choices)


def _allocate(harms: np.ndarray, costs: np.ndarray, budget: float) -> np.ndarray:
    """From the cheapest, takes the upgrade that removes most harm for each bit, while one fits."""
    rows, chosen = np.arange(len(costs)), np.lexsort((harms, costs))[:, 0]
    while True:
        gains, extra = harms[rows, chosen, None] - harms, costs - costs[rows, chosen, None]
        is_open = (gains > 0) & (extra <= budget - costs[rows, chosen].sum())
        if not is_open.any():
            return chosen
        worth = np.where(is_open, gains / np.maximum(extra, 1), -1)
        row, column = np.unravel_index(worth.argmax(), worth.shape)
        chosen[row] = column


def choose_rules(
    loss: Any,
    params: Any,
    batches: Sequence[Any],
    formats: Sequence[Any],
    *,
    bits: float,
    masks: Sequence[Any] | None = None,
) -> dict[str, Any]:
    """Rules that give each weight one of `formats`, so that the loss is harmed least.

    It takes one forward and one backward pass of the float model for each batch.

    Args:
      loss: a scalar function `loss(params, *batch)`.
      params: its parameters, or an NNX model.
      batches: a sequence of tuples of its other arguments.
      formats: what to choose from. A format rounds only the weight, a `Recipe` rounds the forward
        pass as it says, and None leaves floats.
      bits: the most bits for each value, scales included, as a mean over the weights that
        `quantize_params` would pack.
      masks: as in `calibrate`. The padding's share of the loss does not count.

    Returns:
      `{regex: one of formats}`, for `format=` or `recipe=`. A stack gets one format, and so do
      weights that read one input, such as q, k and v.

    >>> params = dict(zip("ab", jax.random.normal(jax.random.key(0), (2, 32, 32))))
    >>> loss = lambda p, x: jnp.square(x @ p["a"] + (9 * x) @ p["b"]).mean()
    >>> mxfp.choose_rules(loss, params, [(jnp.eye(32),)], ["mxfp4", "mxfp8"], bits=6.25)
    {'a': 'mxfp4', 'b': 'mxfp8'}
    """
    calls = as_inputs("choose_rules", params, batches, masks)
    if isinstance(formats, str) or not formats:
        raise ValueError(f"formats={formats!r} offers no choice. Pass a list of formats.")
    formats = list(formats)
    recipes = tuple(map(as_weight_recipe, formats))
    # Any format finds the weights that can be packed.
    job = plan_packing(lambda *args: check_loss(loss(*args)), params, calls, "mxfp8")
    costs, count = _bits(job, recipes)
    if not bits * count >= (least := costs.min(1).sum()):
        raise ValueError(
            f"bits={bits} cannot be met: the least that these formats allow is "
            f"{math.ceil(1e4 * least / count) / 1e4}. Raise bits, or add a narrower format."
        )
    step = jit_over_arrays(functools.partial(_harms, job, recipes))
    each = with_progress(job.inputs, "choosing rules", "batch")
    harms = np.sum([np.asarray(step(job.params, inputs), float) for inputs in each], axis=0)
    paths = named_leaves(job.params)[0]
    if len(bad := np.flatnonzero(~np.isfinite(harms).all(1))):
        names = " or ".join(repr(paths[i]) for i in job.sets[int(bad[0])])
        raise ValueError(
            f"The harm of rounding {names} is NaN or infinite. The loss and its "
            "gradient must be finite: check the batches."
        )
    chosen = _allocate(harms, costs, bits * count)
    by_leaf = {i: formats[c] for members, c in zip(job.sets, chosen, strict=True) for i in members}
    return {re.escape(paths[i]): by_leaf[i] for i in job.choices}
