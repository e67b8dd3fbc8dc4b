"""Finds the dots with packed weights that can share a launch, or read a scanned stack in place."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mxfp._dot.merging import merge_key, merged_products
from mxfp._dot.plan import Dot
from mxfp._jaxpr.equations import Equation
from mxfp._models import caching, matmuls, scopes, views
from mxfp._models.analysis.provenance import Matmul, Program
from mxfp._models.settings import Settings
from mxfp._numerics.qtensor import QTensor


class Layer(NamedTuple):
    """A step of the innermost scan, and pairs of a packed weight and the stack that it is from."""

    number: jax.Array
    slices: Sequence[tuple[QTensor, QTensor]]

    def stack_of(self, weight: QTensor) -> QTensor | None:
        return next((stack for own, stack in self.slices if own.values is weight.values), None)


class _Member(NamedTuple):
    """A matmul whose rhs is `source`, after the equations `steps`."""

    matmul: Matmul
    source: core.Var
    steps: tuple[Equation, ...]

    @classmethod
    def of(cls, matmul: Matmul, makers: Mapping[Any, Equation]) -> "_Member":
        source, steps = matmul.eqn.invars[1], list[Equation]()
        allowed = ["transpose"] * matmuls.is_turned(matmul) + ["convert_element_type"]
        for name in allowed:
            eqn = makers.get(source)
            if eqn and eqn.primitive.name == name and isinstance(eqn.invars[0], core.Var):
                source, steps = eqn.invars[0], [eqn, *steps]
        return cls(matmul, source, tuple(steps))

    def weight(self, values: Mapping[core.Var, Any]) -> QTensor | None:
        """The rhs, if it is packed and can be had already."""
        weight: Any = values.get(self.source)
        for eqn in self.steps:
            weight = next(iter(views.apply(eqn, [weight]) or ()), None)
        return weight if views.is_packed(weight) else None


class Merger:
    """Makes the merged products for one evaluation of a program, each when the first is due."""

    def __init__(
        self, program: Program, settings: Settings, steps: Sequence[range], layer: Layer | None
    ):
        self._settings, self._steps, self._layer = settings, steps, layer
        self._members, self._products = dict[int, _Member](), dict[int, jax.Array]()
        self._waiting = collections.defaultdict[Any, list[int]](list)
        if settings.tap or scopes.is_watched():
            return
        makers = {v: eqn for eqn in program.jaxpr.eqns for v in eqn.outvars}
        for index, found in program.found.items():
            if isinstance(found, Matmul) and self._may_merge(found):
                self._members[index] = _Member.of(found, makers)
                self._waiting[found.eqn.invars[0]].append(index)

    def _may_merge(self, matmul: Matmul) -> bool:
        return (
            matmul.name == "dot_general"
            and all(isinstance(v, core.Var) for v in matmul.eqn.invars)
            and (matmul.weight_side, matmul.weight.kind) == (1, "view")
            and not matmuls.obstacle(matmul)
            and matmuls.decide(matmul, self._settings, self._steps).recipe is None
        )

    def needed_for(self, index: int) -> list[core.Var]:
        return [self._members[index].source] if index in self._members else []

    def product(self, index: int, values: Mapping[core.Var, Any]) -> jax.Array | None:
        """That of the equation at `index`, unless it is to run by itself."""
        if index in self._members and index not in self._products:
            self._merge(self._members[index].matmul.eqn.invars[0], index, values)
        return self._products.pop(index, None)

    def _merge(self, input: core.Var, first: int, values: Mapping[core.Var, Any]) -> None:
        x, groups = values[input], collections.defaultdict[Any, dict[int, Any]](dict)
        # Outside `jit`, a layer has been copied out already, and each dot is compiled alone.
        if views.is_packed(x) or caching.is_eager(x):
            return
        for index in self._waiting[input]:
            member = self._members[index]
            if index < first or index in self._products:
                continue
            if (weight := member.weight(values)) is None:
                continue
            _, weight, numbers = matmuls.as_stored(member.matmul, x, weight)
            dot = Dot.of(
                matmuls.options_of(member.matmul, None, self._settings, numbers), x, weight
            )
            stack = self._layer and self._layer.stack_of(values[member.source])
            is_stacked = stack is not None
            if key := merge_key(dot):
                groups[key, is_stacked][index] = dot, stack if is_stacked else weight
        for (_, is_stacked), group in groups.items():
            if first in group and (is_stacked or len(group) > 1):
                dots, weights = zip(*group.values(), strict=True)
                layer = self._layer.number if self._layer and is_stacked else None
                self._products.update(
                    zip(group, merged_products(dots, x, weights, layer), strict=True)
                )
