"""Finds the elementwise operations that make a matmul's operand, so that a kernel can run them.

SwiGLU, the scaling of a norm and the cast of a float32 weight are such operations. Computed inside
the kernel that quantizes it, their result never goes to memory. An operand that fits no rule here
is simply read.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from mxfp._jaxpr.equations import Equation, bind, open_jaxpr
from mxfp._numerics.producers import (
    CAST,
    DTYPES,
    OPERATIONS,
    Constant,
    Operation,
    Produced,
    Producer,
)

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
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

    def offer(self, value: Any, inputs: Sequence[Any]) -> Produced:
        for view in self.views:
            inputs = [bind(view, [x])[0] for x in inputs]
        inputs = [x if x.ndim else x.reshape((1,) * value.ndim) for x in inputs]
        return Produced(value, tuple(inputs), self.producer)


def _called(eqn: Equation) -> Any:
    name = _CALLS.get(eqn.primitive.name)
    return name and open_jaxpr(eqn.params[name])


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


class _Graph:
    """Which equation makes each variable of a jaxpr, and which ones read it."""

    def __init__(self, jaxpr: Any):
        self.eqns = jaxpr.eqns
        self.maker = {v: i for i, eqn in enumerate(self.eqns) for v in eqn.outvars}
        self.readers = collections.defaultdict[Any, set[int]](set)
        for i, atoms in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for v in atoms:
                if isinstance(v, core.Var):
                    self.readers[v].add(i)

    def _is_view(self, v: Any) -> bool:
        eqn = self.eqns[self.maker[v]] if v in self.maker else None
        return eqn is not None and eqn.primitive.name in ("reshape", "transpose")

    def _before_views(self, v: Any) -> tuple[Any, list[Equation]]:
        views: list[Equation] = []
        while self._is_view(v):
            views.insert(0, self.eqns[self.maker[v]])
            if not isinstance(v := views[0].invars[0], core.Var) or len(self.readers[v]) > 1:
                return None, views
        return v, views

    def _cone(self, root: Any) -> tuple[list[Equation], list[Any]]:
        """The elementwise equations that serve only `root`, and the variables that they read."""
        inside, waiting, inputs = set[int](), {root: None}, []
        while waiting and len(inside) <= _MOST_STEPS:
            # All that reads a variable comes after it, so the latest can be decided.
            v = max(waiting, key=lambda v: self.maker.get(v, -1))
            del waiting[v]
            eqn = self.eqns[self.maker[v]] if v in self.maker else None
            is_own = v is root or self.readers[v] <= inside
            if eqn and _is_elementwise(eqn, root.aval.shape) and (is_own or _is_widening(eqn)):
                inside.add(self.maker[v])
                waiting |= {x: None for x in eqn.invars if isinstance(x, core.Var)}
            else:
                inputs.append(v)
        return [] if waiting else [self.eqns[i] for i in sorted(inside)], inputs

    def _is_in_memory(self, v: Any) -> bool:
        """If not, XLA would have to write `v` for the kernel, and nothing would be gained."""
        if v not in self.maker:
            return True
        eqn = self.eqns[self.maker[v]]
        if eqn.primitive.name == "reshape" and isinstance(eqn.invars[0], core.Var):
            return self._is_in_memory(eqn.invars[0])
        if eqn.primitive.name in ("slice", "split", "broadcast_in_dim"):
            return False
        is_call = any(True for _ in core.jaxprs_in_params(eqn.params))
        return is_call or "dot_general" in eqn.primitive.name or len(self.readers[v]) > 1

    def fusion(self, operand: Any, matmuls: set[int]) -> Fusion | None:
        if not self.readers[operand] <= matmuls:
            return None
        root, views = self._before_views(operand)
        eqns, inputs = self._cone(root) if root is not None else ([], [])
        whole = [v for v in inputs if v.aval.shape == root.aval.shape]
        if not (eqns and whole and all(map(self._is_in_memory, whole))):
            return None
        is_cheap = (
            sum(v.aval.dtype.itemsize for v in whole) <= _MOST_READ * root.aval.dtype.itemsize
        )
        if not is_cheap or (views and len(whole) < len(inputs)):
            return None
        inputs = [*whole, *(v for v in inputs if v not in whole)]
        return Fusion(tuple(inputs), _producer(eqns, inputs), tuple(views))


def find_fusions(jaxpr: Any, matmuls: set[int]) -> Mapping[core.Var, Fusion]:
    """For each operand of the equations at `matmuls` that has one."""
    graph = _Graph(jaxpr)
    operands = {v for i in matmuls for v in jaxpr.eqns[i].invars if isinstance(v, core.Var)}
    return {v: found for v in operands if (found := graph.fusion(v, matmuls))}
