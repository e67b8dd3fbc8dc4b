"""Tags each matmul with what was decided about it, for `report` and `monitor` to read.

It keeps the dots of `losses`, `mlps` and `experts` apart, and asks those passes what they would
fuse.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from mxfp._jaxpr.calls import can_rebuild
from mxfp._jaxpr.equations import Atom, Equation, bind
from mxfp._jaxpr.interpreter import Amendment, Rewrite
from mxfp._jaxpr.tags import tag
from mxfp._models import marks, unmatched_rules, values
from mxfp._models.analysis.provenance import ATTENTION, Matmul, matmuls_in
from mxfp._models.decisions import decide, has_a_weight, is_split
from mxfp._models.marks import Note, Notes
from mxfp._models.matmuls import is_replaced
from mxfp._models.passes import experts, losses, mlps
from mxfp._models.passes.deferring import is_deferred
from mxfp._models.rewrite import Change, Context, Scope
from mxfp._models.settings import Settings
from mxfp._models.unmatched_rules import Shapes


def _note(matmul: Matmul, settings: Settings, steps: Sequence[range], shapes: Shapes) -> Note:
    sources, reason = matmul.weight.sources, decide(matmul, settings, steps).reason
    is_missed = unmatched_rules.with_missed_layers(matmul, settings, shapes)
    remark = "a rule for its layers cannot apply: it takes the stack whole or by a traced index"
    layers, split = sources[0].layers(steps) if sources else None, is_split(matmul, settings)
    return Note(matmul.paths, matmul.weight_side, reason, remark * bool(is_missed), layers, split)


class _Fusion(NamedTuple):
    """What a pass would fuse with a dot, which `describe` says from the values of `inputs`."""

    inputs: Sequence[Atom] = ()
    describe: Callable[..., str | None] = lambda: None


def _fusions(scope: Scope, groups: Sequence[mlps.Group]) -> dict[int, _Fusion]:
    found, planner = {}, mlps.Planner(scope)
    for group in groups:
        describe = functools.partial(planner.describe, group)
        found[group.dots[-1]] = _Fusion(mlps.inputs_of(scope, group), describe)
    for index in losses.losses_in(scope):
        describe = functools.partial(losses.describe, scope, index)
        found[index] = _Fusion(scope.graph.eqns[index].invars, describe)
    for layer in experts.layers_in(scope):
        describe = functools.partial(experts.describe, scope, layer)
        found[layer.dots[-1]] = _Fusion(layer.weights, describe)
    return found


def _costs(scope: Scope, groups: Sequence[mlps.Group]) -> dict[int, tuple[float, float]]:
    """Dots share the pass over an input, and epilogues halve those over an MLP's hidden arrays."""
    inputs = {
        i: id(scope.graph.eqns[i].invars[1 - scope.dots[i].weight_side]) for i in scope.quantized
    }
    sharers = collections.Counter(inputs.values())
    firsts, lasts = {i for g in groups for i in g.dots[:-1]}, {g.dots[-1] for g in groups}
    return {
        i: (1 / sharers[x] / (1 + (i in lasts)), 1 / (1 + (i in firsts))) for i, x in inputs.items()
    }


def _noted_dot(
    scope: Scope, index: int, note: Note, fusion: _Fusion, product: Any, *inputs: Any
) -> Any:
    matmul, is_nested = scope.dots[index], marks.in_wrapper.value
    operands, others = inputs[: len(matmul.eqn.invars)], inputs[len(matmul.eqn.invars) :]
    if is_nested and is_deferred(scope, index, operands):
        return product
    if is_replaced(matmul, scope.decisions[index], operands):
        note = note._replace(
            dot=scope.stand_in(index, operands).plan(), fused=fusion.describe(*others)
        )
    elif not has_a_weight(matmul):
        return tag(product, Notes([note]))
    given, side = list(operands), matmul.weight_side
    given[side], factor = values.without_factor(given[side])
    (zeros,) = bind(matmul.eqn, list(map(values.as_floats, given)))
    zeros = tag(zeros, Notes([note._replace(is_marker=True)]))
    zeros = zeros if factor is None else values.scaled(zeros, factor, zeros.dtype)
    return tag(product, Notes()) + zeros


def _noted_whole(eqn: Equation, notes: Notes, *operands: Any) -> list[Any]:
    """The `jit` stays in one piece under `grad`, as a custom derivative does not."""
    results = jax.jit(lambda *xs: bind(eqn, xs))(*map(values.as_floats, operands))
    return [tag(x, notes) for x in results]


def _has_a_row(matmul: Matmul, _: Settings) -> bool:
    return matmul.name not in ATTENTION


def noting(context: Context, shapes: Shapes) -> Context:
    """The same passes run, and one more. `shapes` are those of the wrapper's parameters.

    The passes that would hide a product from `monitor` only say what they would fuse.
    """

    def note_matmuls(scope: Scope) -> Iterator[Change]:
        settings, steps = scope.context.settings, scope.context.steps
        groups = mlps.mlps_in(scope)
        fusions, costs = _fusions(scope, groups), _costs(scope, groups)
        for index, found in scope.found.items():
            eqn, inner = scope.graph.eqns[index], matmuls_in(found)
            if index in scope.dots:
                note = _note(inner[0], settings, steps, shapes)._replace(
                    costs=costs.get(index, (1, 1))
                )
                fusion = fusions.get(index, _Fusion())
                run = functools.partial(_noted_dot, scope, index, note, fusion)
                yield Amendment(eqn.outvars[0], [*eqn.invars, *fusion.inputs], run)
            elif not (marks.in_wrapper.value or can_rebuild(eqn)):
                notes = Notes([_note(each, settings, each.steps, shapes) for each in inner])
                if any(_has_a_row(each, settings) for each in inner):
                    run = functools.partial(_noted_whole, eqn, notes)
                    yield Rewrite.of(scope.graph, index, run)

    hiding = losses.fuse_losses, mlps.fuse_mlps, experts.fuse_experts
    passes = (x for x in context.passes if x not in hiding)
    return context._replace(passes=(note_matmuls, *passes), wants=_has_a_row, is_pure=False)
