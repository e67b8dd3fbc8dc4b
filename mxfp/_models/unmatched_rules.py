"""Warnings about weights and layers that a rule asks for in vain."""

import warnings
from collections.abc import Mapping

from mxfp._models.analysis.provenance import Program
from mxfp._models.matmuls import decide
from mxfp._models.settings import Settings, layer_count, layer_name


def _misses(
    program: Program, settings: Settings, shapes: Mapping[str, tuple[int, ...]]
) -> list[str]:
    messages = []
    for matmul in program.matmuls():
        if (verdict := decide(matmul, settings)).remedy:
            messages.append(
                f"The matmul of {' + '.join(matmul.paths)!r} stays unquantized: {verdict.reason}. "
                f"{verdict.remedy}, or give the path the rule None."
            )
        for source in matmul.weight.sources if matmul.weight.kind == "view" else ():
            if source.layers(matmul.steps) is None and (
                settings.singles_out(source.path, layer_count(shapes[source.path]))
            ):
                messages.append(
                    f"A rule names layers of {source.path!r}, as in {layer_name(source.path, 0)}, "
                    "but a matmul takes the stack whole or by a traced index, and follows the "
                    "rule of the whole path. Scan over the stack, or index it by a Python int."
                )
    return messages


def check_layers(
    program: Program, settings: Settings, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Checks the patterns again, now that the trace has shown how many layers each stack has."""
    counts: dict[str, int] = {}
    for matmul in program.matmuls():
        for source in matmul.weight.sources:
            if (layers := source.layers(matmul.steps)) is not None:
                known = counts.get(source.path, 0), *shapes[source.path][:1]
                counts[source.path] = max(int(layers.max(initial=0)) + 1, *known)
    settings.check_patterns(shapes, counts)


def warn_of_misses(
    program: Program, settings: Settings, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for message in dict.fromkeys(_misses(program, settings, shapes)):
        warnings.warn(message, stacklevel=5)
