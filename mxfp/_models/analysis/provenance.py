"""Finds a jaxpr's matmuls, and which parameter feeds each of them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from mxfp._dot import gradient, remat
from mxfp._jaxpr.equations import Equation, open_jaxpr
from mxfp._models import scopes
from mxfp._models.analysis import origins
from mxfp._models.analysis.origins import ACTIVATION, HIDDEN, Origin

DOTS = {"dot_general", "ragged_dot_general"}
CONVOLUTION = "conv_general_dilated"
KERNELS = {"pallas_call", "mpmd_map", "ffi_call"}
ATTENTION = {"attention", "block_scores"}
OWN_DOT = "mxfp.quantized_dot"
_REWRITABLE = {"jit", "closed_call", "remat2", "shard_map", "scan", "while", "cond"}


class Place(NamedTuple):
    """What encloses an equation.

    Attributes:
      scans: their lengths, the outermost first.
      shards: the mesh axes of `shard_map`s, and their sizes.
      inside: a primitive that cannot be rewritten, such as a custom derivative.
    """

    scans: tuple[int, ...] = ()
    shards: tuple[tuple[str, int], ...] = ()
    inside: str | None = None


_TOP = Place()


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul:
    """An equation that multiplies: a dot, or else a convolution, attention or a kernel.

    Attributes:
      origins: of its lhs and rhs. For one with more operands, the second stands for them all.
      transposed: the jaxpr has just transposed the matrix, or the experts, that are its rhs.
    """

    eqn: Equation
    origins: tuple[Origin, Origin]
    place: Place
    transposed: bool

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def default(self) -> scopes.Default | None:
        is_forward_dot = self.name in DOTS and not scopes.is_backward(self.eqn)
        return scopes.default_of(self.eqn) if is_forward_dot else None

    @functools.cached_property
    def weight_side(self) -> int:
        if self.default:
            return self.default.weight_side
        left, right = ((origin.kind == "view", bool(origin.sources)) for origin in self.origins)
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


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr, with what was found at each equation: a matmul, or the programs that it calls.

    Attributes:
      lookups: the equations that gather rows of a parameter.
    """

    jaxpr: core.Jaxpr
    consts: Sequence[Any]
    found: dict[int, "Found"]
    outputs: list[Origin]
    lookups: set[int]

    def matmuls(self) -> Iterator[Matmul]:
        for item in self.found.values():
            yield from matmuls_in(item)


Found = Matmul | list[Program]


def matmuls_in(found: Found) -> list[Matmul]:
    if isinstance(found, Matmul):
        return [found]
    return [matmul for program in found for matmul in program.matmuls()]


def is_rewritable(eqn: Equation) -> bool:
    return eqn.primitive.name in _REWRITABLE and "branches_platforms" not in eqn.params


def _is_own_dot(eqn: Equation) -> bool:
    """Its file tells: a user's function may have its name, and its primitives may be inlined."""
    is_jit = eqn.primitive.name == "jit"
    return is_jit and open_jaxpr(eqn.params["jaxpr"]).debug_info.func_filename == gradient.__file__


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many constants and carries a scan has. Ranks tell, and do so in every version of JAX."""
    body = eqn.params["jaxpr"]
    sliced = sum(
        v.aval.shape != aval.shape for v, aval in zip(eqn.invars, body.in_avals, strict=True)
    )
    carries = sum(
        v.aval.shape == aval.shape for v, aval in zip(eqn.outvars, body.out_avals, strict=True)
    )
    return len(eqn.invars) - sliced - carries, carries


def _agreed(candidates: Sequence[Sequence[Origin]]) -> list[Origin]:
    return [functools.reduce(origins.either, each) for each in zip(*candidates, strict=True)]


def _loop(body: Any, inputs: list[Origin], carry: slice, place: Place) -> Program:
    """A carry stays a parameter only if every iteration hands it on."""
    while True:
        program = analyze(body, inputs, place)
        kept = _agreed([inputs[carry], program.outputs[: len(inputs[carry])]])
        if kept == inputs[carry]:
            return program
        inputs[carry] = kept


def _scan(eqn: Equation, inputs: list[Origin], place: Place) -> tuple[list[Program], list[Origin]]:
    (consts, carries), depth = scan_counts(eqn), len(place.scans)
    carry = slice(consts, consts + carries)
    for i in range(carry.stop, len(inputs)):
        inputs[i] = inputs[i].scanned(depth, eqn.invars[i].aval.shape)
    place = place._replace(scans=(*place.scans, eqn.params["length"]))
    body = _loop(eqn.params["jaxpr"], inputs, carry, place)
    return [body], inputs[carry] + [origin.restacked(depth) for origin in body.outputs[carries:]]


def _call(eqn: Equation, inputs: list[Origin], place: Place) -> tuple[list[Program], list[Origin]]:
    """The programs that `eqn` calls, and the origins of its results."""
    name, params = eqn.primitive.name, eqn.params
    if _is_own_dot(eqn):
        program = analyze(params["jaxpr"], inputs, place._replace(inside=OWN_DOT))
        return [program], [HIDDEN] * len(eqn.outvars)
    if not is_rewritable(eqn):
        place = place._replace(inside=place.inside or name)
    if name == "scan":
        return _scan(eqn, inputs, place)
    if name == "while":
        for_test, for_body = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] :]
        carry = slice(params["body_nconsts"], None)
        body = _loop(params["body_jaxpr"], for_body, carry, place)
        test = analyze(params["cond_jaxpr"], for_test + for_body[carry], place)
        return [test, body], for_body[carry]
    if name == "cond":
        branches = [analyze(branch, inputs[1:], place) for branch in params["branches"]]
        return branches, _agreed([branch.outputs for branch in branches])
    if name == "shard_map":
        sizes = [
            (a, n) for a, n in params["mesh"].shape.items() if a in params["newly_manual_axes"]
        ]
        place = place._replace(shards=(*place.shards, *sizes))
    programs = []
    for jaxpr in core.jaxprs_in_params(params):
        arguments = inputs
        if len(jaxpr.invars) != len(inputs):  # For a warning, a guess by type will do.
            pairs = zip(eqn.invars, inputs, strict=True)
            by_type = {v.aval: origin for v, origin in pairs if origin.sources}
            arguments = [by_type.get(v.aval, ACTIVATION) for v in jaxpr.invars]
        programs.append(analyze(params["jaxpr"] if name == "jit" else jaxpr, arguments, place))
    is_call = len(programs) == 1 and len(programs[0].outputs) == len(eqn.outvars)
    return programs, programs[0].outputs if is_call else [ACTIVATION] * len(eqn.outvars)


def _operands(eqn: Equation, inputs: list[Origin]) -> tuple[Origin, Origin] | None:
    """The origins of a `Matmul`, if `eqn` is one."""
    name = eqn.primitive.name
    if name in DOTS or name == CONVOLUTION:
        return inputs[0], inputs[1]
    if name in KERNELS or name == "scaled_dot":
        pairs = zip(eqn.invars, inputs, strict=True)
        weights = [o for v, o in pairs if o.sources and origins.is_matrix(v.aval.shape)]
        return ACTIVATION, origins.joined([o for o in weights if not o.is_vector], "computed")
    return (ACTIVATION, ACTIVATION) if name in ATTENTION else None


def analyze(
    traced: Any, inputs: Sequence[Origin], place: Place = _TOP, consts: Sequence[Origin] = ()
) -> Program:
    """Follows the origins of the `inputs`, and of `consts`, through an open or closed jaxpr."""
    jaxpr = open_jaxpr(traced)
    known: dict[Any, Origin] = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, consts, strict=False))
    found: dict[int, Found] = {}
    transposes: dict[core.Var, int] = {}
    lookups: set[int] = set()

    def read(atoms: Sequence[Any]) -> list[Origin]:
        return [known.get(v, ACTIVATION) if isinstance(v, core.Var) else ACTIVATION for v in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        name, operands = eqn.primitive.name, read(eqn.invars)
        if name == "dot_general" and remat.is_marker(eqn):
            results = [HIDDEN]
        elif pair := _operands(eqn, operands):
            rhs = eqn.invars[1] if name in DOTS else None
            rank = transposes.get(rhs) if isinstance(rhs, core.Var) else None
            found[index] = Matmul(eqn, pair, place, rank == 2 + (name == "ragged_dot_general"))
            is_of_weights = all(origin.sources for origin in pair)  # As in LoRA's `a @ b`.
            results = [ACTIVATION if is_of_weights else HIDDEN] * len(eqn.outvars)
        elif any(True for _ in core.jaxprs_in_params(eqn.params)):
            found[index], results = _call(eqn, operands, place)
        else:
            results = origins.results_of(eqn, operands)
        if name == "transpose" and eqn.params["permutation"] in ((1, 0), (0, 2, 1)):
            transposes[eqn.outvars[0]] = eqn.outvars[0].aval.ndim
        is_lookup = name == "gather" and operands[0].sources and not origins.is_view(eqn)
        if is_lookup and origins.is_matrix(eqn.invars[0].aval.shape):
            lookups.add(index)
        known.update(zip(eqn.outvars, results, strict=True))
    return Program(jaxpr, getattr(traced, "consts", ()), found, read(jaxpr.outvars), lookups)
