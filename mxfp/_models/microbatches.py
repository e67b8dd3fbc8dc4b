"""`accumulate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from mxfp import _compat
from mxfp._models.arguments import is_nnx_object
from mxfp._pytrees import KeyOrder, replaced


def _count(batches: Any) -> int:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(batches)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arguments after the parameters have the shapes {shapes}, but all must start with "
            "the number of microbatches. Reshape each to [microbatches, ...]."
        )
    return shapes[0][0]


class _State:
    """The arrays that the NNX objects among the parameters hold, and that a call may update."""

    def __init__(self, params: Any):
        self._params, self.arrays = params, list[Any]()
        if any(map(is_nnx_object, jax.tree.leaves(params, is_nnx_object))):
            from mxfp._models.flax.variables import Variables

            self._variables = Variables(params)
            self.arrays = self._variables.arrays

    def call(self, fn: Callable[[Any], Any], arrays: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """The result of `fn(params)` with these arrays, and those that it updates, by index."""
        return self._variables.call(fn, arrays) if arrays else (fn(self._params), {})

    def update(self, changes: dict[int, Any]) -> None:
        if changes:
            self._variables.update(changes)


def _zero_total(result: Any) -> jax.Array:
    if not (jnp.issubdtype(result.dtype, jnp.number) or result.dtype == bool):
        raise TypeError(
            f"fn returns an array of {result.dtype}, but only numbers can be averaged. "
            "Leave it out."
        )
    is_wide = jnp.issubdtype(result.dtype, jnp.inexact) and result.dtype.itemsize >= 4
    return jnp.zeros_like(ad.zeros_like_aval(result), None if is_wide else jnp.float32)


def _mean(total: jax.Array, count: int, dtype: Any) -> jax.Array:
    return (total / count).astype(dtype if jnp.issubdtype(dtype, jnp.inexact) else total.dtype)


def _hoisted(traced: Any, fixed: dict[int, Any]) -> Callable[..., list[jax.Array]]:
    """A jaxpr as a function of its inputs other than `fixed`, with what needs none of them done.

    An effect must happen for each microbatch, so a Ref that may change counts as an input.
    """
    values = [*traced.consts, *map(fixed.get, range(len(traced.in_avals)))]
    effects = {type(effect).__name__ for effect in traced.effects} - {"ReadEffect"}
    refs = [i for i, x in enumerate(values) if effects and isinstance(x, jax.Ref)]
    places = [*refs, *(i for i, x in enumerate(values) if x is None)]

    def run(*inputs: Any) -> list[jax.Array]:
        given, count = replaced(values, places, inputs), len(traced.consts)
        return jax.core.eval_jaxpr(traced.jaxpr, given[:count], *given[count:])

    if effects <= {"WriteEffect", "AccumEffect"}:
        types = [aval for i, aval in enumerate(traced.in_avals) if i not in fixed]
        run = _compat.with_constants_folded(jax.make_jaxpr(run)(*(values[i] for i in refs), *types))
    return functools.partial(run, *(values[i] for i in refs))


def accumulate(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn(params, *microbatch)`, averaged over microbatches, with each weight quantized once.

    Whatever depends on `params` alone is computed before the loop. For the gradient of a wrapped
    function, that is both quantized copies of each weight. A callback in `fn`, such as
    `jax.debug.print`, makes each microbatch quantize them anew.

    Args:
      fn: usually the `grad` or `value_and_grad` of a loss, by JAX or NNX. Its state advances with
        each microbatch, as in a loop: NNX Variables among `params`, and Refs.

    Returns:
      A function of `params`, and of arrays whose first axis counts the microbatches. It sums in
      float32, and returns the dtypes that `fn` does. The mean of integers or booleans is float32.

    >>> loss = mxfp.quantize_fn(lambda params, x: (x @ params["w"]).mean())
    >>> step = jax.jit(mxfp.accumulate(jax.grad(loss)))
    >>> step({"w": jnp.ones((32, 2))}, jnp.ones((4, 8, 32)))["w"][0]
    Array([0.5, 0.5], dtype=float32)
    """

    @functools.wraps(fn, updated=())
    def averaged(params: Any, *batches: Any) -> Any:
        count, state, order = _count(batches), _State(params), KeyOrder.of(batches)
        result_orders = []

        def step(arrays: list[Any], microbatch: Any) -> tuple[Any, dict[int, Any]]:
            result, changes = state.call(lambda p: fn(p, *order.restore(microbatch)), arrays)
            result_orders.append(KeyOrder.of(result))
            return result, changes

        first = jax.tree.map(lambda x: x[0], batches)
        traced, (types, changes) = jax.make_jaxpr(step, return_shape=True)(state.arrays, first)
        tree, changing = jax.tree.structure(types), sorted(changes)
        results = traced.out_avals[: len(jax.tree.leaves(types))]
        rest = _hoisted(traced, {i: x for i, x in enumerate(state.arrays) if i not in changes})

        def add(carry: Any, microbatch: Any) -> tuple[Any, None]:
            totals, outputs = carry[0], rest(*carry[1], *jax.tree.leaves(microbatch))
            totals = [t + x.astype(t.dtype) for t, x in zip(totals, outputs, strict=False)]
            return (totals, list(outputs[len(totals) :])), None

        start = list(map(_zero_total, results)), [state.arrays[i] for i in changing]
        (totals, arrays), _ = lax.scan(add, start, batches)
        state.update(dict(zip(changing, arrays, strict=True)))
        means = [_mean(t, count, result.dtype) for t, result in zip(totals, results, strict=True)]
        return result_orders[0].restore(jax.tree.unflatten(tree, means))

    return averaged
