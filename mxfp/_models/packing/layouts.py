"""Follows each parameter to its uses, to see which of its values share a matmul's operand."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from mxfp._jaxpr.calls import CALLS, bodies_of
from mxfp._jaxpr.equations import Equation, name_of
from mxfp._models import views
from mxfp._models.analysis.axes import dimension_numbers, group_axes, is_ragged
from mxfp._models.analysis.origins import HANDING_ON, is_view, scaled_side, slice_starts
from mxfp._models.analysis.provenance import Matmul, Program
from mxfp._models.decisions import obstacle

_CUTS = {"slice", "dynamic_slice", "gather", "split", "unstack"}


class View(NamedTuple):
    """A value that is a view of a parameter. Numbers that are not keys name the parameter's axes.

    Attributes:
      along: for an axis of the value, the axis that its neighbours lie along, if there is one.
      spans: for an axis of the value, all the axes that a reshape has merged into it.
      box: the part of each axis that is left after constant slices.
      stacked: the axes that a scan or a traced index takes one entry of at a time.
      casts: the dtypes that it went through.
      is_reversed: some axis runs backwards.
    """

    leaf: int
    along: Mapping[int, int]
    spans: Mapping[int, tuple[int, ...]]
    box: tuple[range, ...]
    stacked: frozenset[int] = frozenset()
    casts: tuple[np.dtype, ...] = ()
    is_reversed: bool = False

    @classmethod
    def whole(cls, leaf: int, shape: Sequence[int]) -> "View":
        axes = range(len(shape))
        return cls(leaf, {a: a for a in axes}, {a: (a,) for a in axes}, tuple(map(range, shape)))

    def scanned(self) -> "View":
        return self._replace(
            along={i - 1: a for i, a in self.along.items() if i},
            spans={i - 1: a for i, a in self.spans.items() if i},
            stacked=self.stacked.union(self.spans.get(0, ())),
        )

    def axes_behind(self, axes: Sequence[int]) -> tuple[int, ...]:
        merged = (a for axis in axes for a in self.spans.get(axis, ()))
        return tuple(a for a in dict.fromkeys(merged) if a not in self.stacked)


class Operand(NamedTuple):
    """A view that is a matmul's weight.

    Attributes:
      contracted, free: the parameter's axes. Blocks run along the last contracted one.
      lengths: of the operand's own contracted axes.
      size: how many values the operand has.
      matrices: the parameter's axes along which whole matrices lie, as an einsum's experts do.
    """

    view: View
    contracted: tuple[int, ...]
    free: tuple[int, ...]
    lengths: tuple[int, ...]
    size: int
    matmul: Matmul
    matrices: tuple[int, ...]

    @property
    def experts(self) -> tuple[int, ...]:
        """The parameter's axes along which a ragged dot's groups lie."""
        if not is_ragged(self.matmul):
            return ()
        _, (_, mapped) = dimension_numbers(self.matmul)
        return self.view.axes_behind([*mapped, *group_axes(self.matmul)])


class Uses:
    """What a program does with one parameter."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.lookups: list[int] = []  # For each, the axis that its rows run along.
        self.has_others = False

    def add(self, eqn: Equation, found: Matmul | None, side: int, view: View) -> None:
        shape = eqn.invars[side].aval.shape
        is_weight = found and side == found.weight_side and found.weight.kind == "view"
        if eqn.primitive.name == "gather" and side == 0:
            rows = [i for i, n in enumerate(eqn.params["slice_sizes"]) if n > 1]
        elif not found or not is_weight or obstacle(found):
            rows = []
        else:
            contracted, batch = (sorted(axes[side]) for axes in dimension_numbers(found))
            batch += group_axes(found) if is_ragged(found) else []
            rows = [i for i in range(len(shape)) if i not in (*contracted, *batch)]
            if not found.is_lookup:
                return self._add_operand(found, view, shape, contracted, rows)
        if rows and rows[-1] in view.along:
            self.lookups.append(view.along[rows[-1]])
        else:
            self.has_others = True

    def _add_operand(
        self,
        matmul: Matmul,
        view: View,
        shape: Sequence[int],
        contracted: list[int],
        free: list[int],
    ) -> None:
        if not contracted or (inner := view.along.get(contracted[-1])) is None:
            self.has_others = True
            return
        axes = (*(a for a in view.axes_behind(contracted) if a != inner), inner)
        others = tuple(a for a in view.axes_behind(free) if a not in axes)
        view = view._replace(stacked=view.stacked - {inner})
        lengths = tuple(shape[i] for i in contracted)
        columns = [i for i in free if i > contracted[0]] or free[-1:]
        within = {*axes, *view.axes_behind(columns)}
        matrices = tuple(a for a in view.axes_behind(range(len(shape))) if a not in within)
        size = math.prod(shape)
        self.operands.append(Operand(view, axes, others, lengths, size, matmul, matrices))


def _reshaped_spans(view: View, old: Sequence[int], new: Sequence[int]) -> dict[int, Any]:
    def extents(shape: Sequence[int]) -> list[tuple[int, int]]:
        return [(math.prod(shape[i + 1 :]), math.prod(shape[i:])) for i in range(len(shape))]

    return {
        axis: tuple(
            a
            for i, (start, stop) in enumerate(extents(old))
            if max(low, start) < min(high, stop)
            for a in view.spans.get(i, ())
        )
        for axis, (low, high) in enumerate(extents(new))
    }


def _cut(eqn: Equation, index: int, view: View) -> View:
    """Notes which part of each axis the `index`-th result of a slice has."""
    box, stacked = list(view.box), set(view.stacked)
    for axis, length in enumerate(eqn.invars[0].aval.shape):
        moved = views.follow(eqn, axis)
        kept = 1 if moved is None else eqn.outvars[index].aval.shape[moved]
        if kept == length or (own := view.along.get(axis)) is None or len(box[own]) != length:
            continue
        if (starts := slice_starts(eqn, axis)) is not None:
            box[own] = box[own][starts[index] :][:kept]
        elif kept == 1:
            stacked.add(own)
    return view._replace(box=tuple(box), stacked=frozenset(stacked))


def _viewed(eqn: Equation, index: int, view: View) -> View:
    name, old, new = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[index].aval
    view = _cut(eqn, index, view) if name in _CUTS else view

    def moved(by_axis: Mapping[int, Any]) -> dict[int, Any]:
        pairs = ((views.follow(eqn, axis), own) for axis, own in by_axis.items())
        return {axis: own for axis, own in pairs if axis is not None}

    spans = _reshaped_spans(view, old.shape, new.shape) if name == "reshape" else moved(view.spans)
    casts = view.casts if new.dtype == old.dtype else (*view.casts, new.dtype)
    is_reversed = view.is_reversed or name == "rev"
    return view._replace(along=moved(view.along), spans=spans, casts=casts, is_reversed=is_reversed)


def _collect(program: Program, inputs: Sequence[View | None], uses: dict[int, Uses]) -> list[Any]:
    """Adds the program's uses of its `inputs`, and returns the views among its results."""
    known: dict[Any, Any] = dict(zip(program.graph.inputs, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [known.get(v) if isinstance(v, core.Var) else None for v in atoms]

    for index, eqn in enumerate(program.graph.eqns):
        given, found = read(eqn.invars), program.found.get(index)
        if isinstance(found, list):
            for body, inner in zip(bodies_of(eqn), found, strict=True):
                pairs = enumerate(body.given(given))
                taken = [view.scanned() if view and i in body.sliced else view for i, view in pairs]
                results = _collect(inner, taken, uses)
            if (call := CALLS.get(name_of(eqn))) and call.returns_as_is:
                known.update(zip(eqn.outvars, results, strict=True))
            continue
        if name_of(eqn) in HANDING_ON:
            known.update(zip(eqn.outvars, given, strict=True))
            continue
        if is_view(eqn) and (view := given[0]):
            known.update((v, _viewed(eqn, i, view)) for i, v in enumerate(eqn.outvars))
            continue
        if (scaled := scaled_side(eqn)) is not None and given[scaled]:
            known[eqn.outvars[0]], given[scaled] = given[scaled], None
        for side, view in enumerate(given):
            if view:
                uses[view.leaf].add(eqn, found, side, view)
    return read(program.graph.outputs)


def find_uses(program: Program, weights: Mapping[int, Any]) -> dict[int, Uses]:
    uses: dict[int, Uses] = collections.defaultdict(Uses)
    _collect(program, [View.whole(i, x.shape) for i, x in weights.items()], uses)
    return uses
