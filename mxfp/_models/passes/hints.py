"""What a wrapper knows of a matmul's operands, beyond their values."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mxfp._dot.sharing import SharedInput
from mxfp._models import caching, views
from mxfp._models.analysis.provenance import DOTS, Matmul, Program
from mxfp._models.passes.fusion import find_fusions
from mxfp._numerics.producers import Produced


class OperandHints(NamedTuple):
    """How a kernel could make an operand itself, and the quantized forms that dots share.

    Attributes:
      product: of an rhs, the dot's whole result, which a merged launch has given.
    """

    produced: Produced | None = None
    shared: SharedInput | None = None
    product: jax.Array | None = None


NO_HINTS = (OperandHints(), OperandHints())


class Offers:
    """Makes the offers for one evaluation of a program."""

    def __init__(self, program: Program):
        jaxpr = program.jaxpr
        dots = {
            index
            for index, found in program.found.items()
            if isinstance(found, Matmul) and found.name in DOTS
        }
        self._fusions = find_fusions(jaxpr, dots) if dots else {}
        counts = collections.Counter(v for i in dots for v in _variables(jaxpr.eqns[i].invars))
        self._shared = {v: SharedInput() for v, count in counts.items() if count > 1}

    def needed_for(self, atoms: Sequence[Any]) -> list[core.Var]:
        """The variables among `atoms`, and those that a kernel may make them from."""
        variables = _variables(atoms)
        fusions = (self._fusions[v] for v in variables if v in self._fusions)
        return variables + [v for fusion in fusions for v in fusion.inputs]

    def of(self, matmul: Matmul, values: Mapping[core.Var, Any]) -> Sequence[OperandHints]:
        return [self._offer(v, values) for v in matmul.eqn.invars[:2]]

    def _offer(self, v: Any, values: Mapping[core.Var, Any]) -> OperandHints:
        # Outside `jit`, an operand has been computed already, and nothing unused is dropped.
        if not isinstance(v, core.Var) or caching.is_eager(values[v]):
            return OperandHints()
        fusion, produced = self._fusions.get(v), None
        if fusion and not any(views.is_packed(values[x]) for x in fusion.inputs):
            produced = fusion.offer(values[v], [values[x] for x in fusion.inputs])
        return OperandHints(produced, self._shared.get(v))


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [v for v in atoms if isinstance(v, core.Var)]
