"""Traces a function in its parameters alone, and runs the rewritten trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._models import misses, scopes, views
from mxfp._models.origins import Origin
from mxfp._models.provenance import Program, analyze
from mxfp._models.rewrite import Context, evaluate
from mxfp._models.settings import Settings, path_name
from mxfp._models.stepwise import call_stepwise
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import replaced

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def named_leaves(params: Any, prefix: str = "") -> tuple[list[str], list[Any], Any]:
    pairs, tree = jax.tree.flatten_with_path(params, views.is_packed)
    return [prefix + path_name(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], tree


def shapes_of(params: Any, prefix: str = "") -> dict[str, tuple[int, ...]]:
    paths, leaves, _ = named_leaves(params, prefix)
    return {path: getattr(x, "shape", ()) for path, x in zip(paths, leaves, strict=True)}


def _is_weight(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | jax.Ref | QTensor)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


class FlatFunction:
    """`fn(params)` as a function of the float and packed parameters, which `fn` sees as floats.

    `fn` returns a result, and state in which packed weights are to stay packed.

    Attributes:
      weights: those parameters, by their place among the leaves.
      paths: of all the leaves. A weight that has several goes by the one that decides its rule.
    """

    def __init__(self, fn: Callable[[Any], Any], params: Any, settings: Settings):
        paths, self._leaves, self._tree = named_leaves(params, settings.prefix)
        self._fn, self.paths = fn, list(map(settings.deciding_path, paths))
        self.weights = {
            i: jnp.asarray(x) if isinstance(x, np.ndarray) else x
            for i, x in enumerate(self._leaves)
            if _is_weight(x)
        }
        self.shapes = {self.paths[i]: x.shape for i, x in self.weights.items()}
        self.all_shapes = shapes_of(params, settings.prefix) | self.shapes
        settings.check_patterns(self.all_shapes)

    @property
    def origins(self) -> list[Origin]:
        return [Origin.of(self.paths[i]) for i in self.weights]

    def with_weights(self, weights: dict[int, Any]) -> Any:
        leaves = replaced(self._leaves, list(weights), list(weights.values()))
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *weights: Any) -> list[Any]:
        """The traced leaves of the result. `rebuild` puts the others back."""
        params = self.with_weights(dict(zip(self.weights, weights, strict=True)))
        results, tree = jax.tree.flatten(self._fn(params))
        traced = [i for i, x in enumerate(results) if isinstance(x, jax.core.Tracer)]
        self._result: tuple[Any, list[Any], list[int]] = (
            tree,
            replaced(results, traced, [None] * len(traced)),
            traced,
        )
        return [results[i] for i in traced]

    def rebuild(self, results: list[Any]) -> Any:
        tree, untraced, traced = self._result
        given, state_starts = set(map(id, self.weights.values())), tree.children()[0].num_leaves

        def finish(index: int, x: Any) -> Any:
            if not views.is_packed(x):
                return x if isinstance(x, jax.Ref) else jnp.asarray(x)
            return x if index >= state_starts or id(x) in given else x.dequantize()

        results = list(map(finish, traced, results))
        return jax.tree.unflatten(tree, replaced(untraced, traced, results))

    def trace(self, defer: bool = True) -> Program:
        """If `defer`, layers and wrappers inside leave their matmuls to the caller's rules."""
        with scopes.in_wrapper(defer):
            jaxpr = jax.make_jaxpr(lambda *weights: self(*weights))(
                *map(views.stand_in, self.weights.values())
            )
        return analyze(jaxpr, self.origins)


def call_quantized(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Any:
    """`fn(params)`, with the matmuls that its float and packed leaves feed quantized.

    `fn` is as in `FlatFunction`. A packed parameter that it returns untouched stays packed too.
    """
    flat = FlatFunction(fn, params, settings)
    if observer := scopes.current_observer():
        observer.has_seen_a_wrapper = True
        observer.shapes |= {} if scopes.in_wrapper.value else flat.shapes

    def run(program: Program, *weights: Any) -> list[Any]:
        if not observer:
            misses.warn_of_misses(program, settings, flat.shapes)
        return evaluate(program, Context(settings), *weights)

    try:
        program = flat.trace(defer=settings.tap is None)
    except _NEEDS_VALUES:
        program = None  # Where there are no values, as under jit, the error comes again below.
    if program is None:
        return flat.rebuild(call_stepwise(flat, list(flat.weights.values()), flat.origins, run))
    if settings.has_layer_rules:
        misses.check_layers(program, settings, flat.all_shapes)
    return flat.rebuild(run(program, *flat.weights.values()))
