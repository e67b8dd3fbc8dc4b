"""Traces a function whose Python may read the values that it computes, and runs it only once.

Operations are recorded, as under `jit`. When Python asks for a value, all that has been recorded
so far is handed over as a graph and computed, and the recording goes on from there.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core, source_info_util

from mxfp import _compat
from mxfp._jaxpr.calls import is_plain_jit
from mxfp._jaxpr.equations import Atom, Equation, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import interpret


class Evaluator(Protocol):
    """Computes the parts of a recording. Its values are objects of its own."""

    def run(self, graph: Graph, inputs: list[Any], is_last: bool) -> list[Any]: ...

    def as_array(self, value: Any) -> Any: ...


class _Promise(jax.core.Tracer):
    """An array that is computed when Python first reads it. Until then, `value` is None."""

    def __init__(self, trace: "_Recording", atom: Atom, value: Any = None):
        super().__init__(trace, atom.aval)
        self.atom, self.value = atom, value

    def to_concrete_value(self) -> Any:
        """JAX often asks only whether there is a value. So an array stands for its own."""
        if self.shape:
            return self
        array = self.read()
        return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array

    def read(self) -> Any:
        recording: Any = self._trace
        return recording.read(self)

    def full_lower(self) -> Any:
        """One that Python has kept beyond the call is an array like any other."""
        recording: Any = self._trace
        return self.read() if recording.is_over else self


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.read(), name)(*args, **kwargs)


for _name in (
    "__array__", "__bool__", "__complex__", "__dlpack__", "__float__", "__format__", "__index__",
    "__int__", "__reduce__", "__str__", "block_until_ready", "devices", "tobytes", "tolist",
):  # fmt: skip
    setattr(_Promise, _name, _reading(_name))


def _is_inlined(eqn: Equation) -> bool:
    """Whether `jit` would leave its equations in place of it, as it does for `jnp`'s functions."""
    return is_plain_jit(eqn) and eqn.params["inline"] is _compat.INLINE


class _Recording(jax.core.Trace):
    def __init__(self, parent: Any, evaluator: Evaluator):
        super().__init__()
        self.requires_low, self.is_over = False, False
        self._parent, self._evaluator = parent, evaluator
        self._names = source_info_util.current_name_stack()
        self._begin()

    def _begin(self) -> None:
        self._eqns, self._promised = list[Equation](), list[weakref.ref[_Promise]]()
        self._inputs, self._consts = dict[core.Var, Any](), dict[core.Var, Any]()
        self._const_by_id = dict[int, core.Var]()

    def owns(self, x: Any) -> bool:
        return isinstance(x, _Promise) and x._trace is self

    def _atom(self, x: Any) -> Atom:
        if self.owns(x):
            if x.value is not None:
                self._inputs[x.atom] = x.value
            return x.atom
        if not isinstance(x, (jax.Array, jax.Ref, jax.core.Tracer)) and np.ndim(x) == 0:
            return core.Literal(x, jax.typeof(x))
        if id(x) not in self._const_by_id:
            self._const_by_id[id(x)] = v = core.Var(jax.typeof(x))
            self._consts[v] = x
        return self._const_by_id[id(x)]

    def _record(self, eqn: Equation, operands: Sequence[Any]) -> list[_Promise]:
        """`eqn` again, on these operands."""
        results = [_Promise(self, core.Var(v.aval)) for v in eqn.outvars]
        atoms = {"invars": list(map(self._atom, operands)), "outvars": [x.atom for x in results]}
        self._eqns.append(eqn.replace(**atoms, source_info=source_info_util.current()))
        self._promised += map(weakref.ref, results)
        return results

    def _record_call(self, call: Callable[[], Sequence[Any]]) -> list[Any]:
        with core.set_current_trace(self._parent):
            return interpret(Graph.of(jax.make_jaxpr(call)()), [], bind=self._record)

    def compute(self, is_last: bool = False) -> None:
        """Runs what has been recorded. The results that Python still holds get their values."""
        held = [x for x in (ref() for ref in self._promised) if x is not None]
        graph = Graph(list(self._inputs), self._eqns, [x.atom for x in held], self._consts)
        inputs = list(self._inputs.values())
        self._begin()
        with core.set_current_trace(self._parent), source_info_util.set_name_stack(self._names):
            for x, value in zip(held, self._evaluator.run(graph, inputs, is_last), strict=True):
                x.value = value

    def read(self, x: _Promise) -> Any:
        if not variables([x.atom]):
            return np.asarray(x.atom.val, x.dtype)
        if x.value is None:
            self.compute()
        with core.set_current_trace(self._parent):
            return self._evaluator.as_array(x.value)

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        if np.ndim(value) == 0:  # As a literal, an index can be known to whoever reads the graph.
            return _Promise(self, self._atom(value))
        with core.set_current_trace(self._parent):
            return self._parent.stage_value(value)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self._parent):
            types, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
        outputs = list(map(core.Var, types if primitive.multiple_results else [types]))
        eqn = core.new_jaxpr_eqn(list(map(self._atom, args)), outputs, primitive, params, effects)
        if _is_inlined(eqn):
            return interpret(Graph.of(params["jaxpr"]), args, bind=self._record)
        results = self._record(eqn, args)
        return results if primitive.multiple_results else results[0]

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self._record_call(lambda: primitive.bind(*args, subfuns=(fun,), **params))

    def process_custom_jvp_call(self, primitive: Any, /, *arguments: Any, **params: Any) -> Any:
        *functions, args = arguments
        return self._record_call(lambda: primitive.bind(*args, subfuns=tuple(functions), **params))

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        trees = []

        def call() -> list[Any]:
            trees.append(primitive.bind(*args, subfuns=(fun,), **params))
            return list(trees[0])

        results = self._record_call(call)
        return trees[0].update(results)


def call_recorded(
    fn: Callable[..., list[Any]], types: Sequence[Any], values: Sequence[Any], evaluator: Evaluator
) -> list[Any]:
    """`fn`, of arguments that have these types and these of the evaluator's values.

    Each result is one of the evaluator's values, or an array that was never recorded.
    """
    with core.take_current_trace() as parent:
        recording = _Recording(parent, evaluator)
    arguments = [_Promise(recording, core.Var(t), x) for t, x in zip(types, values, strict=True)]
    try:
        with core.set_current_trace(recording), source_info_util.reset_name_stack():
            results = fn(*arguments)
    finally:  # What came before an error has its effects too.
        recording.is_over = True
        recording.compute(is_last=True)
    return [(x.value or x.read()) if recording.owns(x) else x for x in results]
