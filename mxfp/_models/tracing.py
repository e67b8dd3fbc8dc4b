"""Traces a function in its parameters alone, and runs the rewritten trace."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._models import scopes, unmatched_rules, views
from mxfp._models.analysis.origins import Origin
from mxfp._models.analysis.provenance import Program, analyze
from mxfp._models.analysis.routers import find_routers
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


def _in_every_layer(some: Collection[str], paths: Collection[str]) -> set[str]:
    """The `paths` that differ from one of `some` only in the number of their layer."""
    unnumbered = {path: re.sub(r"\d+(?=/)", "", path) for path in paths}
    wanted = {unnumbered[path] for path in some}
    return {path for path in paths if unnumbered[path] in wanted}


def _adapters(params: Any, prefix: str) -> list[str]:
    """The paths of the `nnx.LoRAParam`s. This does not import Flax."""
    if (kind := getattr(sys.modules.get("flax.nnx"), "LoRAParam", None)) is None:
        return []
    pairs = jax.tree.leaves_with_path(params, lambda x: isinstance(x, kind))
    return [prefix + path_name(keys) for keys, x in pairs if isinstance(x, kind)]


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
        self._settings, self._adapters = settings, _adapters(params, settings.prefix)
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

    def trace(self, defer: bool = True, until: tuple[type[Exception], ...] = ()) -> Program:
        """If `defer`, layers and wrappers inside leave their matmuls to the caller's rules.

        One of the errors `until` ends the trace early, and leaves `is_traced` False.
        """

        def call(*weights: Any) -> list[Any]:
            results, self.is_traced = [], False
            with contextlib.suppress(*until):
                results, self.is_traced = self(*weights), True
            return results

        with scopes.in_wrapper(defer):
            jaxpr = jax.make_jaxpr(call)(*map(views.stand_in, self.weights.values()))
        return analyze(jaxpr, self.origins)

    def settings_for(self, program: Program) -> Settings:
        """The settings, which now spare the adapters and the routers of the traced `program`."""
        routers = find_routers(program)
        if not self.is_traced:  # It may have ended in the first of many layers.
            routers = _in_every_layer(routers, self.paths)
        adapters = map(self._settings.deciding_path, self._adapters)
        spared = dict.fromkeys(routers, "a router") | dict.fromkeys(adapters, "a LoRA adapter")
        return dataclasses.replace(self._settings, spared=tuple(sorted(spared.items())))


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
            unmatched_rules.warn_of_misses(program, settings, flat.shapes)
        return evaluate(program, Context(settings), *weights)

    program = flat.trace(defer=settings.tap is None, until=_NEEDS_VALUES)
    settings = flat.settings_for(program)
    if not flat.is_traced:  # Where there are no values, as under jit, the error comes again here.
        return flat.rebuild(call_stepwise(flat, list(flat.weights.values()), flat.origins, run))
    if settings.has_layer_rules:
        unmatched_rules.check_layers(program, settings, flat.all_shapes)
    return flat.rebuild(run(program, *flat.weights.values()))
