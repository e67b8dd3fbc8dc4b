"""Finds the elementwise operations that make a matmul's operand, so that a kernel can run them.

SwiGLU, the scaling of a norm and the cast of a float32 weight are such operations. Computed inside
the kernel that quantizes it, their result never goes to memory. An operand that fits no rule here
is simply read. On one Hopper GPU, the gradient of a float32 weight whose cast is fused is written
as float32, without being rounded to bf16 first.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import jax
from jax.extend import core

from mxfp._jaxpr.calls import bodies_of
from mxfp._jaxpr.equations import Atom, Equation, bind, name_of, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Amendment
from mxfp._jaxpr.tags import TAG
from mxfp._models import values
from mxfp._models.rewrite import Scope
from mxfp._numerics.producers import CAST, Produced, Producer, is_elementwise

_MOST_STEPS = 24
# The kernel reads at most this many times the operand's bytes, which is what writing it and
# reading it back would move.
_MOST_READ = 2


@dataclasses.dataclass(frozen=True)
class Fusion:
    """An operand is `producer(*inputs)`, reshaped and transposed by `views`. `eqns` compute it."""

    inputs: tuple[Atom, ...]
    producer: Producer
    views: tuple[Equation, ...]
    eqns: tuple[Equation, ...]

    def offer(self, value: Any, *given: Any) -> Any:
        """The operand as a `Produced`, unless more is known of it or of what makes it."""
        if not isinstance(value, jax.Array) or any(map(values.is_packed, given)):
            return value
        inputs = list(map(values.bare, given))
        for view in self.views:
            inputs = [bind(view, [x])[0] for x in inputs]
        inputs = [x if x.ndim else x.reshape((1,) * value.ndim) for x in inputs]
        return Produced(value, tuple(inputs), self.producer)


def _is_widening(eqn: Equation) -> bool:
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    return eqn.primitive.name == CAST and new.dtype.itemsize > old.dtype.itemsize


def _is_constant(graph: Graph, v: Atom) -> bool:
    """`shard_map` hides each scalar behind these."""
    start, _ = graph.before(v, lambda eqn: name_of(eqn) in ("pvary", CAST))
    return not variables([start]) and not v.aval.shape


def _cone(graph: Graph, root: Atom) -> tuple[list[Equation], list[Atom]]:
    """The elementwise equations that serve only `root`, and the variables that they read."""
    inside, waiting, inputs = set[int](), {root: None}, []
    while waiting and len(inside) <= _MOST_STEPS:
        # All that reads a variable comes after it, so the latest can be decided.
        del waiting[v := max(waiting, key=graph.position)]
        eqn, is_own = graph.maker(v), v is root or inside.issuperset(graph.readers[v])
        fits = eqn and is_elementwise(eqn, root.aval.shape) and (is_own or _is_widening(eqn))
        if eqn and (fits or (is_own and _is_constant(graph, v))):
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
    producer = Producer.of_equations(eqns, inputs, [root])
    return Fusion(tuple(inputs), producer, tuple(views), tuple(eqns)) if producer else None


def fuse_producers(scope: Scope) -> Iterator[Amendment]:
    operands = variables(v for i in scope.quantized for v in scope.graph.eqns[i].invars[:2])
    for operand in dict.fromkeys(operands):
        if fusion := find_fusion(scope.graph, operand, scope.dots):
            yield Amendment(operand, fusion.inputs, fusion.offer)
