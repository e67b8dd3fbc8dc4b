"""Evaluates a program as its passes rewrite it.

A pass is a function of a `Scope`, which is one graph with the decisions about its matmuls. It
yields changes: a `Rewrite` of a group of equations, an `Amendment` of a value, or a `LoopRewrite`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from mxfp import _compat
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Amendment, Rewrite, interpret
from mxfp._models import values
from mxfp._models.analysis.provenance import Found, Matmul, Program
from mxfp._models.decisions import Decision, decide, is_split, obstacle
from mxfp._models.matmuls import StandIn
from mxfp._models.settings import Settings

Change: TypeAlias = "Rewrite | Amendment | LoopRewrite"
Pass: TypeAlias = Callable[["Scope"], Iterable[Change]]


def is_quantized(matmul: Matmul, settings: Settings) -> bool:
    """In any layer. That of the first step is enough, unless a rule singles out others."""
    return bool(decide(matmul, settings).recipe) or is_split(matmul, settings)


class Context(NamedTuple):
    """How to rewrite, and for each enclosing scan, where the evaluation stands.

    Attributes:
      wants: whether the calls and loops around a matmul are to be entered for its sake.
      is_pure: the passes go by the decisions alone, so equal calls need rewriting only once.
      steps: the run of steps that is being traced. A scan is cut where a layer's recipe changes.
      counters: the present step.
      has_policy: it is inside a checkpoint that the user gave a policy.
    """

    settings: Settings
    passes: tuple[Pass, ...]
    wants: Callable[[Matmul, Settings], bool] = is_quantized
    is_pure: bool = True
    steps: tuple[range, ...] = ()
    counters: tuple[jax.Array, ...] = ()
    has_policy: bool = False

    def with_pass(self, first: Pass | None = None, last: Pass | None = None) -> "Context":
        passes = filter(None, (first, *self.passes, last))
        return self._replace(passes=tuple(dict.fromkeys(passes)))


class Loop(NamedTuple):
    """A scan over some `steps`, where `carry, ys = step(context, carry, slices of xs)`."""

    step: Callable[[Context, Any, Any], tuple[Any, Any]]
    carry: Any
    xs: Any
    steps: range


Scan: TypeAlias = Callable[[Loop], tuple[Any, Any]]


class LoopRewrite(NamedTuple):
    """`carry, ys = run(scan, loop)` for the scan at `position`. `scan` applies the later passes."""

    position: int
    run: Callable[[Scan, Loop], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Scope:
    """One evaluation of one program."""

    program: Program
    context: Context

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @functools.cached_property
    def is_eager(self) -> bool:
        """Outside `jit`, each equation runs by itself, and nothing unused is dropped."""
        return not _compat.is_under_jit()

    @functools.cached_property
    def found(self) -> Mapping[int, Found]:
        """Without what an inner wrapper has dealt with, and noted for an observer."""
        return {i: x for i, x in self.program.found.items() if not self.program.notes(i)}

    @functools.cached_property
    def dots(self) -> Mapping[int, Matmul]:
        """The matmuls that a quantized dot could stand in for."""
        return {i: x for i, x in self.found.items() if isinstance(x, Matmul) and not obstacle(x)}

    @functools.cached_property
    def decisions(self) -> Mapping[int, Decision]:
        """For each of `dots`."""
        settings, steps = self.context.settings, self.context.steps
        return {i: decide(matmul, settings, steps) for i, matmul in self.dots.items()}

    @functools.cached_property
    def quantized(self) -> Collection[int]:
        """The dots that have a recipe and can be fused with their neighbours, as under `jit`."""
        return {} if self.is_eager else {i: None for i in self.dots if self.decisions[i].recipe}

    @functools.cached_property
    def calls(self) -> Mapping[int, list[Program]]:
        return {i: x for i, x in self.found.items() if not isinstance(x, Matmul)}

    @functools.cached_property
    def scans(self) -> Mapping[int, Program]:
        """The body of each."""
        eqns = self.graph.eqns
        return {i: x[0] for i, x in self.calls.items() if eqns[i].primitive.name == "scan"}

    @functools.cached_property
    def changes(self) -> list[Change]:
        return [change for each in self.context.passes for change in each(self)]

    @functools.cached_property
    def loops(self) -> Mapping[int, list[LoopRewrite]]:
        loops = collections.defaultdict(list)
        for change in self.changes:
            if isinstance(change, LoopRewrite):
                loops[change.position].append(change)
        return loops

    def stand_in(self, index: int, operands: Sequence[Any]) -> StandIn:
        key = self.context.settings.key
        return StandIn.of(self.dots[index], self.decisions[index], operands, key)


def evaluate(program: Program, context: Context, *arguments: Any) -> list[Any]:
    """Its outputs, which may be any of `values`' kinds."""
    changes = (x for x in Scope(program, context).changes if not isinstance(x, LoopRewrite))
    return interpret(program.graph, arguments, changes, values.bind)
