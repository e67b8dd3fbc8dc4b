"""Weights and layers that a rule asks for in vain."""

import math
from collections.abc import Iterator, Mapping

from mxfp._models.analysis.provenance import DOTS, Matmul, Program
from mxfp._models.decisions import decide
from mxfp._models.settings import Settings, layer_count, layer_name

Shapes = Mapping[str, tuple[int, ...]]


def with_missed_layers(matmul: Matmul, settings: Settings, shapes: Shapes) -> list[str]:
    """The paths of its weight whose layers a rule names, though it is not known which it reads."""
    is_asked = settings.has_layer_rules and matmul.weight.kind == "view"
    return [
        source.path
        for source in (matmul.weight.sources if is_asked else ())
        if source.layers(matmul.steps) is None
        and settings.singles_out(source.path, layer_count(shapes[source.path]))
    ]


def misses(program: Program, settings: Settings, shapes: Shapes) -> Iterator[str]:
    """A warning for each."""
    for matmul in program.matmuls():
        if (decision := decide(matmul, settings)).remedy:
            yield (
                f"The matmul of {' + '.join(matmul.paths)!r} stays unquantized: {decision.reason}. "
                f"{decision.remedy}, or give the path the rule None."
            )
        for path in with_missed_layers(matmul, settings, shapes):
            yield (
                f"A rule names layers of {path!r}, as in {layer_name(path, 0)}, but a matmul "
                "takes the stack whole or by a traced index, and follows the rule of the whole "
                "path. Scan over the stack, or index its first axis by a Python int."
            )


def count_layers(program: Program, shapes: Shapes) -> dict[str, int]:
    """How many layers each stack has, as the size of the parts that its matmuls read shows."""
    counts: dict[str, int] = {}
    for matmul in program.matmuls():
        is_view = matmul.name in DOTS and matmul.weight.kind == "view"
        operand = matmul.eqn.invars[matmul.weight_side].aval.size if is_view else None
        for source in matmul.weight.sources:
            shape, part = shapes[source.path], source.layer_size or operand
            if part and (source.layer_size or part < math.prod(shape)):
                count = math.prod(shape) // part
                count = count if source.layer_size else min(count, layer_count(shape))
                counts[source.path] = max(count, counts.get(source.path, 0))
    return counts
