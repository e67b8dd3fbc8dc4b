"""Decides which weights to pack, in which format and along which axes. It reads only shapes."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from mxfp._models import unmatched_rules
from mxfp._models.analysis.inputs import find_sets
from mxfp._models.analysis.provenance import Program
from mxfp._models.packing.layouts import Uses, find_uses
from mxfp._models.packing.rounding import Layout, exact_layout, nearest_layout
from mxfp._models.settings import Settings, layer_name
from mxfp._models.tracing import FlatFunction
from mxfp._numerics.formats import Quantizer
from mxfp._numerics.qtensor import QTensor


class Request(NamedTuple):
    """What the user asked for.

    Attributes:
      exact: the same rules, with None for all but those that were given as a Recipe, and so must
        be met exactly.
    """

    settings: Settings
    exact: Settings

    @property
    def has_exact_rules(self) -> bool:
        return any(map(self.exact.recipes_of, range(len(self.exact.rules))))

    def for_weights(self, params: Any) -> "Request":
        exact = dataclasses.replace(self.settings, rules=self.exact.rules)
        return Request(self.settings.for_weights(params), exact.for_weights(params))


class Choice(NamedTuple):
    """How to pack a weight.

    Attributes:
      is_exact: the result must have the values that a Recipe's forward pass rounds to.
    """

    quantizer: Quantizer
    layout: Layout
    is_exact: bool = False


def _singles_out(pattern: re.Pattern[str] | None) -> bool:
    """Whether a pattern names something, unlike `.*`."""
    return pattern is not None and not pattern.fullmatch("\0")


def _layers_by_path(program: Program) -> dict[str, set[int | None]]:
    """For each weight of a matmul, the layers that are used. None stands for the whole."""
    found: dict[str, set[int | None]] = {}
    for matmul in program.matmuls():
        for source in matmul.weight.sources if matmul.weight.kind == "view" else ():
            layers = source.layers(matmul.steps)
            if not matmul.is_lookup:
                found.setdefault(source.path, set()).update(
                    [None] if layers is None else layers.ravel().tolist()
                )
    return found


def _leave(path: str, reason: str) -> Choice | None:
    warnings.warn(
        f"{path!r} stays floats: {reason}. Run the result with the same recipe, which rounds this "
        "weight at each call, or pack it with a format in place of the Recipe.",
        stacklevel=2,
    )
    return None


def _is_packed_as(q: QTensor, quantizer: Quantizer) -> bool:
    return q.format == quantizer.format and quantizer.amax is None


def _choose(
    path: str, shape: tuple[int, ...], uses: Uses, layers: Collection[Any], request: Request
) -> Choice | None:
    """How to pack a weight, if it is to be packed."""
    settings = request.settings
    indices = {settings.rule_index(path, layer) for layer in layers or [None]}
    patterns = [settings.rules[i][0] for i in indices if i < len(settings.rules)]
    recipes = (settings.recipe_at(i, path) for i in indices)
    quantizers = {recipe.forward[1] if recipe else None for recipe in recipes}
    is_exact = any(request.exact.recipe_at(i, path) for i in indices)
    is_named = any(map(_singles_out, patterns))
    if len(quantizers) > 1:
        if not is_exact:
            raise ValueError(
                f"The rules give the layers of {path!r} different formats, but a stack is one "
                "QTensor. Give them one format, or split the stack into several parameters."
            )
        return _leave(path, "its layers have different formats, but a stack is one QTensor")
    if (quantizer := quantizers.pop()) is None:
        return None
    if is_exact and any(operand.matmul.is_reordered for operand in uses.operands):
        return None  # The recipe does not round it either.
    if is_exact and quantizer.stochastic and layers:
        return _leave(path, "its recipe rounds it at random, and differently at each call")
    quantizer = dataclasses.replace(quantizer, stochastic=False)
    if not uses.operands:
        if uses.lookups and is_named:
            return Choice(quantizer, Layout((uses.lookups[0],)))
        return _leave(path, "no matmul takes it alone") if is_exact and layers else None
    is_shared = bool(uses.lookups) or uses.has_others
    if not is_exact:
        is_shared |= len({operand.contracted[-1] for operand in uses.operands}) > 1
        layout = nearest_layout(uses.operands[0], shape, quantizer.format)
        return Choice(quantizer, layout) if settings.has_patterns or not is_shared else None
    if is_shared and not is_named:
        return _leave(path, "the model also reads it unrounded")
    if exact := exact_layout(uses.operands, shape, quantizer.format):
        return Choice(quantizer, exact, is_exact=True)
    return _leave(path, "one QTensor cannot hold what its matmuls round it to")


def _check_every_rule_packs(settings: Settings, packed: Mapping[str, Collection[Any]]) -> None:
    names = [
        alias if layer is None else layer_name(alias, layer)
        for path, layers in packed.items()
        for alias in settings.all_paths(path)
        for layer in {None, *layers}
    ]
    for i, (pattern, _) in enumerate(settings.rules):
        packs = any(recipe.forward[1] for recipe in settings.recipes_of(i))
        if packs and not any(not pattern or pattern.fullmatch(n) for n in names):
            which = f"that matches {pattern.pattern!r} " if pattern else ""
            raise ValueError(
                f"No parameter {which}can be packed: it must feed a plain matmul, not "
                "quantized_dot, and without a pattern nothing else. A router or an adapter needs "
                "a pattern that names it. See mxfp.report."
            )


def choose_packing(
    flat: FlatFunction, request: Request
) -> tuple[dict[int, Choice], list[list[int]]]:
    """How to pack each leaf that is to be packed, and the sets of them that read one input."""
    program = flat.trace()
    request = request._replace(settings=flat.settings_for(program))
    if request.settings.has_layer_rules:
        layers_in = unmatched_rules.count_layers(program, flat.all_shapes)
        request.settings.check_patterns(flat.all_shapes, layers_in)
    uses, layers = find_uses(program, flat.weights), _layers_by_path(program)
    choices, accounted, has_exact_rules = {}, {}, request.has_exact_rules
    for i, x in flat.weights.items():
        path = flat.paths[i]
        choice = _choose(path, x.shape, uses[i], layers.get(path, ()), request)
        if choice and not (isinstance(x, QTensor) and _is_packed_as(x, choice.quantizer)):
            choices[i] = choice
        # Under a Recipe, a matmul's weight that stays floats has been warned of.
        if choice or isinstance(x, QTensor) or (has_exact_rules and path in layers):
            accounted[path] = layers.get(path, ())
    _check_every_rule_packs(request.settings, accounted)
    matmuls = {i: [operand.matmul for operand in uses[i].operands] for i in choices}
    return choices, find_sets(program, matmuls)
