"""Runs a function one operation at a time, for Python code that reads the values it computes.

Each operation becomes a jaxpr of its own, and is rewritten as a whole trace would be. Its results
are ordinary arrays, and their origins are kept beside them.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from mxfp._models import scopes, views
from mxfp._models.analysis.origins import ACTIVATION, Origin
from mxfp._models.analysis.provenance import DOTS, Program, analyze
from mxfp._numerics.qtensor import QTensor


class _PackedTracer(jax.core.Tracer):
    """A packed weight, posing as the floats that it stands for."""

    def __init__(self, trace: jax.core.Trace, weight: QTensor):
        super().__init__(trace, jax.typeof(views.stand_in(weight)))
        self.weight = weight


class _StepwiseTrace(jax.core.Trace):
    def __init__(self, parent: Any, run: Callable[[Program], list[Any]]):
        super().__init__()
        self._parent, self._run, self._is_nested = parent, run, scopes.in_wrapper.value
        self._origins: dict[int, Origin] = {}  # By the array's id, for as long as it lives.
        self._cleanups: dict[int, weakref.ref[Any]] = {}

    def _forget(self, key: int, _: Any) -> None:
        del self._origins[key], self._cleanups[key]

    def origin(self, x: Any) -> Origin:
        return self._origins.get(id(x), ACTIVATION)

    def follow(self, x: Any, origin: Origin) -> Any:
        """`x`, or what stands for it, with that origin."""
        if isinstance(x, QTensor):
            x = _PackedTracer(self, x)
        if origin != ACTIVATION and isinstance(x, jax.Array):
            if self.origin(x).sources and self.origin(x) != origin:  # One array, two origins.
                x = x.copy()
            if id(x) not in self._origins:
                self._cleanups[id(x)] = weakref.ref(x, functools.partial(self._forget, id(x)))
            self._origins[id(x)] = origin
        return x

    def unwrap(self, x: Any) -> Any:
        return x.weight if isinstance(x, _PackedTracer) and x._trace is self else x

    def _step(self, operation: Callable[[], Sequence[Any]]) -> list[Any]:
        names = source_info_util.current_name_stack()

        def named() -> Sequence[Any]:
            with source_info_util.user_context(None, name_stack=names):
                return operation()

        with core.set_current_trace(self._parent):
            traced = jax.make_jaxpr(named)()
            program = analyze(traced, [], consts=list(map(self.origin, traced.consts)))
            consts = list(map(self.unwrap, program.consts))
            with scopes.in_wrapper(self._is_nested):
                results = self._run(dataclasses.replace(program, consts=consts))
            return list(map(self.follow, results, program.outputs))

    def stage_value(self, value: Any) -> Any:
        with core.set_current_trace(self._parent):
            return value if isinstance(value, jax.Array) else self._parent.stage_value(value)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        is_followed = any(self.origin(x) != ACTIVATION or self.unwrap(x) is not x for x in args)
        calls = any(True for _ in core.jaxprs_in_params(params))
        if not (is_followed or calls or primitive.name in ("iota", *DOTS)):
            with core.set_current_trace(self._parent):
                return primitive.bind(*args, **params)
        if primitive.name == "dynamic_slice":  # As literals, the indices can name a layer.
            args = [
                args[0],
                *(i if isinstance(i, jax.core.Tracer) else np.int32(i) for i in args[1:]),
            ]
        results = self._step(lambda: jax.tree.leaves(primitive.bind(*args, **params)))
        return results if primitive.multiple_results else results[0]

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self._step(lambda: primitive.bind(*args, subfuns=(fun,), **params))

    def process_custom_jvp_call(self, primitive: Any, /, *arguments: Any, **params: Any) -> Any:
        *functions, args = arguments
        return self._step(lambda: primitive.bind(*args, subfuns=tuple(functions), **params))

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        trees = []

        def operation() -> list[Any]:
            trees.append(primitive.bind(*args, subfuns=(fun,), **params))
            return list(trees[0])

        results = self._step(operation)
        return trees[0].update(results)


def call_stepwise(
    fn: Callable[..., list[Any]],
    weights: Sequence[Any],
    origins: Sequence[Origin],
    run: Callable[[Program], list[Any]],
) -> list[Any]:
    """`fn(*weights)`, where `run` evaluates each operation."""
    with core.take_current_trace() as parent:
        trace = _StepwiseTrace(parent, run)
    arguments = list(map(trace.follow, weights, origins))
    with core.set_current_trace(trace), scopes.in_wrapper(True):
        return list(map(trace.unwrap, fn(*arguments)))
