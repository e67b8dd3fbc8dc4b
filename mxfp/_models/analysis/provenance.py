"""Finds a graph's matmuls, and which parameter feeds each of them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jax.extend import core

from mxfp._dot.gradient import OWN_DOT
from mxfp._jaxpr.calls import Body, bodies_of, can_rebuild
from mxfp._jaxpr.equations import Atom, Equation, name_of
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.tags import has_tag, labels_in
from mxfp._models import marks
from mxfp._models.analysis import origins
from mxfp._models.analysis.origins import ACTIVATION, HIDDEN, Origin

DOTS = {"dot_general", "ragged_dot_general"}
CONVOLUTION = "conv_general_dilated"
KERNELS = {"pallas_call", "mpmd_map", "ffi_call"}
ATTENTION = {"attention", "block_scores"}
_MULTIPLYING = {*DOTS, CONVOLUTION, *KERNELS, *ATTENTION, "scaled_dot"}
Label = TypeVar("Label")


def _first(kind: type[Label], labels: Sequence[Any]) -> Label | None:
    return next((label for label in labels if isinstance(label, kind)), None)


class Place(NamedTuple):
    """What encloses an equation.

    Attributes:
      scans: their lengths, the outermost first.
      shards: the mesh axes of `shard_map`s, and their sizes.
      inside: a primitive that cannot be rewritten, such as a custom derivative, or `OWN_DOT`.
    """

    scans: tuple[int, ...] = ()
    shards: tuple[tuple[str, int], ...] = ()
    inside: str | None = None

    def within(self, eqn: Equation, body: Body) -> "Place":
        scans = self.scans if body.length is None else (*self.scans, body.length)
        inside = self.inside or (None if can_rebuild(eqn) else name_of(eqn))
        return Place(scans, (*self.shards, *body.shards), inside)


_TOP = Place()


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul:
    """An equation that multiplies: a dot, or else a convolution, attention or a kernel.

    Attributes:
      origins: of its lhs and rhs. For one with more operands, the second stands for them all.
      transposed: the jaxpr has just transposed the matrix, or the experts, that are its rhs.
      labels: the `marks` that its result is tagged with.
    """

    eqn: Equation
    origins: tuple[Origin, Origin]
    place: Place
    transposed: bool
    labels: Sequence[Any]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def default(self) -> marks.Default | None:
        return _first(marks.Default, self.labels) if self.name in DOTS else None

    @property
    def is_of_experts(self) -> bool:
        """Whether `quantized_moe` made it. In XLA's ragged dot, each row meets every expert."""
        return self.name == "ragged_dot_general" and bool(self.default and not self.default.paths)

    @property
    def is_reordered(self) -> bool:
        return marks.REORDERED in self.labels

    @functools.cached_property
    def weight_side(self) -> int:
        if self.default:
            return self.default.weight_side
        left, right = ((o.kind == "view", bool(o.sources), not o.is_picked) for o in self.origins)
        return 0 if left > right else 1

    @property
    def weight(self) -> Origin:
        return self.origins[self.weight_side]

    @property
    def paths(self) -> tuple[str, ...]:
        return self.weight.paths or (self.default.paths if self.default else ())

    @property
    def is_lookup(self) -> bool:
        return self.origins[1 - self.weight_side].kind == "one_hot"

    @property
    def steps(self) -> tuple[range, ...]:
        return tuple(map(range, self.place.scans))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A graph, with what was found at each equation: a matmul, or a program for each of its bodies.

    Attributes:
      known: the origins of its variables.
      labels: the `marks` of its equations.
    """

    graph: Graph
    found: dict[int, "Found"]
    known: dict[core.Var, Origin]
    labels: Mapping[int, Sequence[Any]]

    def origins(self, atoms: Sequence[Atom]) -> list[Origin]:
        known = self.known
        return [known.get(v, ACTIVATION) if isinstance(v, core.Var) else ACTIVATION for v in atoms]

    @property
    def outputs(self) -> list[Origin]:
        return self.origins(self.graph.outputs)

    def notes(self, index: int) -> marks.Notes | None:
        return _first(marks.Notes, self.labels.get(index, ()))

    def matmuls(self) -> Iterator[Matmul]:
        for item in self.found.values():
            yield from matmuls_in(item)


Found = Matmul | list[Program]


def matmuls_in(found: Found) -> list[Matmul]:
    if isinstance(found, Matmul):
        return [found]
    return [matmul for program in found for matmul in program.matmuls()]


def _body(eqn: Equation, body: Body, operands: list[Origin], place: Place) -> Program:
    """A carry stays a parameter only if every iteration hands it on. If not, `operands` says so."""
    graph, depth = Graph.of(body.jaxpr), len(place.scans)
    if name_of(eqn) == "jit" and has_tag(graph, OWN_DOT):
        place = place._replace(inside=OWN_DOT)
    while True:
        inputs = body.given(operands, ACTIVATION)
        if None in body.operands:  # For a warning, a guess by type will do.
            by_type = {v.aval: o for v, o in zip(eqn.invars, operands, strict=True) if o.sources}
            inputs = [by_type.get(v.aval, ACTIVATION) for v in graph.inputs]
        for i in body.sliced:
            inputs[i] = inputs[i].scanned(depth, eqn.invars[i].aval.shape)
        program = analyze(graph, inputs, place.within(eqn, body))
        pairs = zip(body.carried, program.outputs, strict=False)
        kept: Any = {body.operands[i]: origins.either(inputs[i], new) for i, new in pairs}
        if all(operands[i] == origin for i, origin in kept.items()):
            return program
        for i, origin in kept.items():
            operands[i] = origin


def _call(
    eqn: Equation, bodies: Sequence[Body], operands: list[Origin], place: Place
) -> tuple[list[Program], list[Origin]]:
    """The programs that `eqn` calls, and the origins of its results."""
    programs, candidates = [_body(eqn, body, operands, place) for body in bodies], []
    for body, program in zip(bodies, programs, strict=True):
        given, rest = body.given(operands), program.outputs[len(body.carried) :]
        if body.length is not None:
            rest = [origin.restacked(len(place.scans)) for origin in rest]
        if body.gives_results:
            candidates.append([given[i] for i in body.carried] + rest)
    agreed = [functools.reduce(origins.either, each) for each in zip(*candidates, strict=True)]
    return programs, agreed or [ACTIVATION] * len(eqn.outvars)


def _only_scales(eqn: Equation, inputs: Sequence[Origin]) -> bool:
    """Whether a dot multiplies an activation by a number for each of its batch entries."""
    if eqn.primitive.name != "dot_general" or any(origin.sources for origin in inputs):
        return False
    return eqn.invars[1].aval.ndim == len(eqn.params["dimension_numbers"][1][1])


def _factors(eqn: Equation, inputs: list[Origin]) -> tuple[Origin, Origin]:
    name = eqn.primitive.name
    if name in DOTS or name == CONVOLUTION:
        return inputs[0], inputs[1]
    pairs = () if name in ATTENTION else zip(eqn.invars, inputs, strict=True)
    weights = [o for v, o in pairs if o.sources and origins.is_matrix(v.aval.shape)]
    return ACTIVATION, origins.joined([o for o in weights if not o.is_vector], "computed")


def _is_transposed(graph: Graph, eqn: Equation) -> bool:
    swap = {"dot_general": (1, 0), "ragged_dot_general": (0, 2, 1)}.get(eqn.primitive.name)
    maker = graph.maker(eqn.invars[1]) if swap else None
    return bool(maker and name_of(maker) == "transpose" and maker.params["permutation"] == swap)


def analyze(graph: Graph, inputs: Sequence[Origin], place: Place = _TOP) -> Program:
    """Follows the origins of the `inputs` through the graph, and through all that it calls."""
    program = Program(graph, {}, dict(zip(graph.inputs, inputs, strict=True)), labels_in(graph))
    for index, eqn in enumerate(graph.eqns):
        operands = program.origins(eqn.invars)
        if eqn.primitive.name in _MULTIPLYING and not _only_scales(eqn, operands):
            pair, labels = _factors(eqn, operands), program.labels.get(index, ())
            program.found[index] = Matmul(eqn, pair, place, _is_transposed(graph, eqn), labels)
            is_of_weights = all(origin.sources for origin in pair)  # As in LoRA's `a @ b`.
            results = [ACTIVATION if is_of_weights else HIDDEN] * len(eqn.outvars)
        elif bodies := bodies_of(eqn):
            program.found[index], results = _call(eqn, bodies, operands, place)
        else:
            results = origins.results_of(eqn, operands)
        program.known.update(zip(eqn.outvars, results, strict=True))
    return program
