"""A jaxpr as a graph: which equation makes each variable, and which ones read it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

from mxfp._jaxpr.equations import Atom, Equation, Jaxpr, open_jaxpr, variables


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Equations go by their index. The index after the last stands for whoever reads `outputs`."""

    inputs: Sequence[Atom]
    eqns: Sequence[Equation]
    outputs: Sequence[Atom]
    consts: Mapping[core.Var, Any]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Graph":
        opened = open_jaxpr(jaxpr)
        consts = dict(zip(opened.constvars, getattr(jaxpr, "consts", ()), strict=False))
        return cls(opened.invars, opened.eqns, opened.outvars, consts)

    @functools.cached_property
    def makers(self) -> Mapping[core.Var, int]:
        return {v: index for index, eqn in enumerate(self.eqns) for v in eqn.outvars}

    @functools.cached_property
    def readers(self) -> Mapping[core.Var, list[int]]:
        """In order. An equation is there as often as it reads the variable."""
        readers = collections.defaultdict(list)
        for index, atoms in enumerate([*(eqn.invars for eqn in self.eqns), self.outputs]):
            for v in variables(atoms):
                readers[v].append(index)
        return readers

    def position(self, atom: Atom) -> int:
        """The index of its maker, or -1 if it is there from the start."""
        return self.makers.get(atom, -1) if isinstance(atom, core.Var) else -1

    def maker(self, atom: Atom) -> Equation | None:
        return self.eqns[index] if (index := self.position(atom)) >= 0 else None

    def is_dead(self, index: int) -> bool:
        """Whether nothing reads what that equation makes, and it has no effect."""
        if index == len(self.eqns) or self.eqns[index].effects:
            return False
        return not any(self.readers[v] for v in self.eqns[index].outvars)

    def before(self, atom: Atom, passes: Callable[[Equation], bool]) -> tuple[Atom, list[Equation]]:
        """Follows first operands back, while `passes`. It gives the start, and the way from it."""
        way = []
        while (eqn := self.maker(atom)) and passes(eqn):
            atom = eqn.invars[0]
            way.append(eqn)
        return atom, way[::-1]

    def needed_for(self, atoms: Iterable[Atom], start: int) -> list[int]:
        """The equations from `start` on that `atoms` depend on, in order."""
        needed, pending = set[int](), list(atoms)
        while pending:
            if (index := self.position(pending.pop())) >= start and index not in needed:
                needed.add(index)
                pending += self.eqns[index].invars
        return sorted(needed)
