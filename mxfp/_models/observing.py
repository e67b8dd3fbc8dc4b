"""Traces a call, and pairs each of its matmuls with what a wrapper noted about it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mxfp._models import scopes
from mxfp._models.analysis.origins import ACTIVATION
from mxfp._models.analysis.provenance import Matmul, Program, analyze, matmuls_in
from mxfp._pytrees import trace_abstractly


class Observation(NamedTuple):
    """The matmuls of a call's forward pass. One that is outside every wrapper has no note.

    Attributes:
      shapes: of the wrapped parameters, by path.
    """

    program: Program
    matmuls: list[tuple[Matmul, scopes.Note | None]]
    shapes: dict[str, tuple[int, ...]]


def _noted(
    program: Program, observer: scopes.Observer
) -> Iterator[tuple[Matmul, scopes.Note | None]]:
    for index, found in program.found.items():
        eqn = program.jaxpr.eqns[index]
        notes = observer.notes_of(eqn)
        if notes == [] or scopes.is_backward(eqn):
            continue
        if notes and len(notes) == len(inner := matmuls_in(found)):
            yield from zip(inner, notes, strict=True)
        elif isinstance(found, Matmul):
            yield found, None
        else:
            for called in found:
                yield from _noted(called, observer)


def observe(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Observation:
    """Arrays may be ShapeDtypeStructs, and are then the program's inputs."""
    with scopes.observing() as observer:
        traced = trace_abstractly(fn, *args, **kwargs)
    if not observer.has_seen_a_wrapper:
        raise TypeError(
            f"{name} is not quantized. Pass the result of mxfp.quantize_fn or "
            "mxfp.quantize_model, or a function that calls one."
        )
    program = analyze(traced, [ACTIVATION] * len(traced.in_avals))
    return Observation(program, list(_noted(program, observer)), observer.shapes)
