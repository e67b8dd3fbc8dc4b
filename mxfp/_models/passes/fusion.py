"""Finds the elementwise operations that make a matmul's operand, so that a kernel can run them.

SwiGLU, the scaling of a norm and the cast of a float32 weight are such operations. Computed inside
the kernel that quantizes it, their result never goes to memory. An operand that fits no rule here
is simply read.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mxfp._jaxpr.calls import bodies_of
from mxfp._jaxpr.equations import Atom, Equation, Jaxpr, bind, name_of, open_jaxpr, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Amendment
from mxfp._jaxpr.tags import TAG
from mxfp._models import values
from mxfp._models.rewrite import Scope
from mxfp._numerics.producers import (
    CAST,
    DTYPES,
    OPERATIONS,
    Constant,
    Operation,
    Produced,
    Producer,
)

_CALLS = {"jit", "custom_jvp_call"}
_MOST_STEPS = 24
# The kernel reads at most this many times the operand's bytes, which is what writing it and
# reading it back would move.
_MOST_READ = 2


@dataclasses.dataclass(frozen=True)
class Fusion:
    """An operand is `producer(*inputs)`, reshaped and transposed by `views`."""

    inputs: tuple[core.Var, ...]
    producer: Producer
    views: tuple[Equation, ...]

    def offer(self, value: Any, *given: Any) -> Any:
        """The operand as a `Produced`, unless more is known of it or of what makes it."""
        if not isinstance(value, jax.Array) or any(map(values.is_packed, given)):
            return value
        inputs = list(map(values.bare, given))
        for view in self.views:
            inputs = [bind(view, [x])[0] for x in inputs]
        inputs = [x if x.ndim else x.reshape((1,) * value.ndim) for x in inputs]
        return Produced(value, tuple(inputs), self.producer)


def _called(eqn: Equation) -> Jaxpr | None:
    return open_jaxpr(bodies_of(eqn)[0].jaxpr) if name_of(eqn) in _CALLS else None


def _is_elementwise(eqn: Equation, shape: tuple[int, ...]) -> bool:
    if [v.aval.shape for v in eqn.outvars] != [shape] or eqn.outvars[0].aval.dtype not in DTYPES:
        return False
    if not all(v.aval.dtype in DTYPES and _is_traced_or_scalar(v) for v in eqn.invars):
        return False
    if called := _called(eqn):
        is_closed = called.eqns and called.outvars == called.eqns[-1].outvars
        is_closed = is_closed and not called.constvars
        return bool(is_closed) and all(_is_elementwise(inner, shape) for inner in called.eqns)
    name = eqn.primitive.name
    return name in OPERATIONS or (name == "integer_pow" and eqn.params["y"] in (2, 3))


def _is_traced_or_scalar(atom: Any) -> bool:
    return isinstance(atom, core.Var) or not atom.aval.shape


def _is_widening(eqn: Equation) -> bool:
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    return eqn.primitive.name == CAST and new.dtype.itemsize > old.dtype.itemsize


def _producer(eqns: Sequence[Equation], inputs: Sequence[core.Var]) -> Producer:
    steps: list[Operation] = []

    def step(name: str, operands: Sequence[Any], dtype: np.dtype) -> int:
        steps.append(Operation(name, tuple(operands), dtype))
        return len(inputs) + len(steps) - 1

    def emit(eqns: Sequence[Equation], known: dict[Any, Any]) -> int:
        for eqn in eqns:
            operands = [
                known[v] if isinstance(v, core.Var) else Constant(float(v.val)) for v in eqn.invars
            ]
            dtype = eqn.outvars[0].aval.dtype
            if called := _called(eqn):
                last = emit(called.eqns, dict(zip(called.invars, operands, strict=True)))
            elif eqn.primitive.name == "integer_pow":
                last = step("square", operands, dtype)
                last = step("mul", [last, *operands], dtype) if eqn.params["y"] == 3 else last
            else:
                last = step(eqn.primitive.name, operands, dtype)
            known[eqn.outvars[0]] = last
        return last

    emit(eqns, {v: i for i, v in enumerate(inputs)})
    return Producer(tuple(steps))


def _cone(graph: Graph, root: Atom) -> tuple[list[Equation], list[Atom]]:
    """The elementwise equations that serve only `root`, and the variables that they read."""
    inside, waiting, inputs = set[int](), {root: None}, []
    while waiting and len(inside) <= _MOST_STEPS:
        # All that reads a variable comes after it, so the latest can be decided.
        del waiting[v := max(waiting, key=graph.position)]
        eqn, is_own = graph.maker(v), v is root or inside.issuperset(graph.readers[v])
        if eqn and _is_elementwise(eqn, root.aval.shape) and (is_own or _is_widening(eqn)):
            inside.add(graph.position(v))
            waiting |= dict.fromkeys(variables(eqn.invars))
        else:
            inputs.append(v)
    return [] if waiting else [graph.eqns[i] for i in sorted(inside)], inputs


def _is_read_twice(graph: Graph, v: core.Var) -> bool:
    return graph.readers[v][0] != graph.readers[v][-1]


def _is_in_memory(graph: Graph, v: Atom) -> bool:
    """If not, XLA would have to write `v` for the kernel, and nothing would be gained."""
    v, _ = graph.before(v, lambda eqn: name_of(eqn) in ("reshape", TAG))
    if (eqn := graph.maker(v)) is None:
        return True
    if eqn.primitive.name in ("slice", "split", "broadcast_in_dim"):
        return False
    return bool(bodies_of(eqn)) or "dot_general" in eqn.primitive.name or _is_read_twice(graph, v)


def find_fusion(graph: Graph, operand: Atom, dots: Collection[int]) -> Fusion | None:
    """How a kernel could make `operand`, if only the equations at `dots` read it."""
    root, views = graph.before(operand, lambda eqn: name_of(eqn) in ("reshape", "transpose"))
    if graph.maker(root) is None or not all(i in dots for i in graph.readers[operand]):
        return None
    if any(_is_read_twice(graph, view.invars[0]) for view in views):
        return None
    eqns, inputs = _cone(graph, root)
    whole = [v for v in inputs if v.aval.shape == root.aval.shape]
    if not (eqns and whole and all(_is_in_memory(graph, v) for v in whole)):
        return None
    is_cheap = sum(v.aval.dtype.itemsize for v in whole) <= _MOST_READ * root.aval.dtype.itemsize
    if not is_cheap or (views and len(whole) < len(inputs)):
        return None
    inputs = [*whole, *(v for v in inputs if v not in whole)]
    return Fusion(tuple(inputs), _producer(eqns, inputs), tuple(views))


def fuse_producers(scope: Scope) -> Iterator[Amendment]:
    quantized = [] if scope.is_eager else [i for i in scope.dots if scope.decisions[i].recipe]
    operands = variables(v for i in quantized for v in scope.graph.eqns[i].invars[:2])
    for operand in dict.fromkeys(operands):
        if fusion := find_fusion(scope.graph, operand, scope.dots):
            yield Amendment(operand, fusion.inputs, fusion.offer)
