"""Traces a call, and pairs each of its matmuls with what a wrapper noted about it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mxfp._jaxpr.equations import is_backward
from mxfp._jaxpr.graph import Graph
from mxfp._models import marks
from mxfp._models.analysis.origins import ACTIVATION
from mxfp._models.analysis.provenance import Matmul, Program, analyze, matmuls_in
from mxfp._pytrees import trace_abstractly


class Observation(NamedTuple):
    """The matmuls of a call's forward pass. One that is outside every wrapper has no note.

    Attributes:
      shapes: of the wrapped parameters, by path.
    """

    program: Program
    matmuls: list[tuple[Matmul, marks.Note | None]]
    shapes: dict[str, tuple[int, ...]]


def _noted(program: Program) -> Iterator[tuple[Matmul, marks.Note | None]]:
    for index, found in program.found.items():
        notes = program.notes(index)
        if (notes and not notes.each) or is_backward(program.graph.eqns[index]):
            continue
        if notes and len(notes.each) == len(inner := matmuls_in(found)):
            yield from zip(inner, notes.each, strict=True)
        elif isinstance(found, Matmul):
            yield found, None
        else:
            for called in found:
                yield from _noted(called)


def observe(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Observation:
    """Arrays may be ShapeDtypeStructs, and are then the program's inputs."""
    with marks.observing() as observer:
        traced = trace_abstractly(fn, *args, **kwargs)
    if not observer.has_seen_a_wrapper:
        raise TypeError(
            f"{name} is not quantized. Pass the result of mxfp.quantize_fn or "
            "mxfp.quantize_model, or a function that calls one."
        )
    program = analyze(Graph.of(traced), [ACTIVATION] * len(traced.in_avals))
    return Observation(program, list(_noted(program)), observer.shapes)
