"""Traces a function in its parameters alone, and runs the rewritten trace."""

import dataclasses
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.recording import call_recorded
from mxfp._models import marks, unmatched_rules, values, views
from mxfp._models.analysis.origins import Origin
from mxfp._models.analysis.provenance import Program, analyze
from mxfp._models.analysis.routers import find_routers
from mxfp._models.passes import PASSES
from mxfp._models.passes.deferring import deferring
from mxfp._models.passes.noting import noting
from mxfp._models.passes.tapping import tapping
from mxfp._models.rewrite import Context, evaluate
from mxfp._models.settings import Settings, path_name
from mxfp._numerics.qtensor import QTensor, is_qtensor
from mxfp._pytrees import replaced

_ADAPTER_NAME = re.compile(r"(^|[/_.])lora_[ab]($|[/.])", re.IGNORECASE)


def named_leaves(params: Any, prefix: str = "") -> tuple[list[str], list[Any], Any]:
    pairs, tree = jax.tree.flatten_with_path(params, is_qtensor)
    return [prefix + path_name(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], tree


def shapes_of(params: Any, prefix: str = "") -> dict[str, tuple[int, ...]]:
    paths, leaves, _ = named_leaves(params, prefix)
    return {path: getattr(x, "shape", ()) for path, x in zip(paths, leaves, strict=True)}


def _is_weight(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | jax.Ref | QTensor)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


def _adapters(params: Any, prefix: str) -> list[str]:
    """The paths of those that their name or their class marks. This does not import Flax."""
    kind = getattr(sys.modules.get("flax.nnx"), "LoRAParam", ())
    pairs = jax.tree.leaves_with_path(params, lambda x: isinstance(x, (kind, QTensor)))
    paths = ((prefix + path_name(keys), x) for keys, x in pairs)
    return [path for path, x in paths if isinstance(x, kind) or _ADAPTER_NAME.search(path)]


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
        adapters = map(settings.deciding_path, _adapters(params, settings.prefix))
        self.settings, self._spared = settings, dict.fromkeys(adapters, "a LoRA adapter")
        self._table_lengths = set[int]()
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
        return [Origin.of(self.paths[i], is_qtensor(x)) for i, x in self.weights.items()]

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
            if not is_qtensor(x):
                return x if isinstance(x, jax.Ref) else jnp.asarray(x)
            return x if index >= state_starts or id(x) in given else x.dequantize()

        results = list(map(finish, traced, map(values.bare, results)))
        return jax.tree.unflatten(tree, replaced(untraced, traced, results))

    def trace(self, defer: bool = True) -> Program:
        """If `defer`, layers and wrappers inside leave their matmuls to the caller's rules."""
        with marks.in_wrapper(defer):
            jaxpr = jax.make_jaxpr(self.__call__)(*map(views.stand_in, self.weights.values()))
        return analyze(Graph.of(jaxpr), self.origins)

    def settings_for(self, program: Program) -> Settings:
        """The settings, which now spare the adapters, and the routers of every program so far."""
        routers = find_routers(program, self._table_lengths)
        self._spared = dict.fromkeys(routers, "a router") | self._spared
        return dataclasses.replace(self.settings, spared=tuple(sorted(self._spared.items())))


class _Known(NamedTuple):
    value: Any
    origin: Origin


class _Call:
    """One call of a wrapper. Outside `jit`, it runs in parts if Python reads a value on the way."""

    def __init__(self, flat: FlatFunction):
        self._flat, self._is_nested = flat, marks.in_wrapper.value
        self._layer_counts, self._warnings = dict[str, int](), set[str]()

    def _context(self, settings: Settings) -> Context:
        if settings.tap:
            return tapping(settings, settings.tap)
        context = deferring(settings) if self._is_nested else Context(settings, PASSES)
        return noting(context, self._flat.shapes) if marks.current_observer() else context

    def _check(self, program: Program, settings: Settings, is_last: bool) -> None:
        shapes, counts = self._flat.all_shapes, self._layer_counts
        if settings.has_layer_rules:
            found = unmatched_rules.count_layers(program, shapes)
            counts |= {path: max(count, counts.get(path, 0)) for path, count in found.items()}
            if is_last:
                settings.check_patterns(shapes, counts)
        for message in unmatched_rules.misses(program, settings, shapes):
            if message not in self._warnings and not marks.current_observer():
                self._warnings.add(message)
                warnings.warn(message, stacklevel=2)

    def evaluate(self, program: Program, arguments: Sequence[Any], is_last: bool) -> list[Any]:
        self._check(program, settings := self._flat.settings_for(program), is_last)
        with marks.in_wrapper(self._is_nested):
            return evaluate(program, self._context(settings), *arguments)

    def run(self, graph: Graph, inputs: list[_Known], is_last: bool) -> list[_Known]:
        program = analyze(graph, [x.origin for x in inputs])
        results = self.evaluate(program, [x.value for x in inputs], is_last)
        return list(map(_Known, results, program.outputs))

    def as_array(self, known: _Known) -> Any:
        return jnp.asarray(values.as_floats(known.value))


def call_quantized(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Any:
    """`fn(params)`, with the matmuls that its float and packed leaves feed quantized.

    `fn` is as in `FlatFunction`. A packed parameter that it returns untouched stays packed too.
    """
    flat = FlatFunction(fn, params, settings)
    call, weights, defer = _Call(flat), list(flat.weights.values()), settings.tap is None
    if observer := marks.current_observer():
        observer.has_seen_a_wrapper = True
        observer.shapes |= {} if marks.in_wrapper.value else flat.shapes
    if _compat.is_under_jit():
        return flat.rebuild(call.evaluate(flat.trace(defer), weights, is_last=True))
    types = [jax.typeof(views.stand_in(x)) for x in weights]
    with marks.in_wrapper(defer):
        results = call_recorded(flat, types, list(map(_Known, weights, flat.origins)), call)
    return flat.rebuild([x.value if isinstance(x, _Known) else x for x in results])
