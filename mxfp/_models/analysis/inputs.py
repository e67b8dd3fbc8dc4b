"""Finds which matmuls read one input, as those of q, k and v do."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jax.extend import core

from mxfp._jaxpr.calls import CALLS, Body, bodies_of
from mxfp._jaxpr.equations import name_of
from mxfp._jaxpr.tags import TAG
from mxfp._models.analysis.origins import HANDING_ON
from mxfp._models.analysis.provenance import Matmul, Program

# Each layer may do these to the input for itself. They keep all its values, and add none.
_REARRANGING = {
    "all_gather", "broadcast_in_dim", "convert_element_type", "copy", "layout_constraint", "name",
    "pvary", "reshape", "reshard", "sharding_constraint", "squeeze", "stop_gradient", "transpose",
    TAG,
}  # fmt: skip
Member = TypeVar("Member")


class Input(NamedTuple):
    """An operand of a matmul. Equal ones have equal values, equally often.

    Attributes:
      source: stands for the value that it is a cast or a rearrangement of.
      way: the equations, loops and branches that lead here from that value.
    """

    source: object
    way: tuple[Hashable, ...] = ()

    def then(self, step: Hashable) -> "Input":
        return Input(self.source, (*self.way, step))


def _entering(body: Body, inner: Program, given: Sequence[Input], is_plain: bool) -> list[Input]:
    return [
        Input(object())
        if x is None or i in body.carried or i in body.sliced
        else (x if is_plain else x.then(inner))
        for i, x in enumerate(body.given(given))
    ]


def _collect(program: Program, given: Sequence[Input], found: dict[Matmul, Any]) -> list[Input]:
    """Adds the inputs of the program's matmuls to `found`, and returns its results."""
    known: dict[Any, Input] = dict(zip(program.graph.inputs, given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Input]:
        fresh = ((v, Input(object())) for v in atoms)
        return [known.setdefault(v, new) if isinstance(v, core.Var) else new for v, new in fresh]

    for index, eqn in enumerate(program.graph.eqns):
        here, name = program.found.get(index), name_of(eqn)
        if isinstance(here, Matmul):
            found[here] = tuple(x for i, x in enumerate(read(eqn.invars)) if i != here.weight_side)
        elif here:
            is_plain = name in CALLS and CALLS[name].returns_as_is
            for body, inner in zip(bodies_of(eqn), here, strict=True):
                results = _collect(inner, _entering(body, inner, read(eqn.invars), is_plain), found)
                known.update(zip(eqn.outvars, results, strict=True) if is_plain else ())
        elif name in _REARRANGING:
            (result,) = eqn.outvars
            known[result] = read(eqn.invars)[0].then((name, result.aval, repr(eqn.params)))
        elif name in HANDING_ON:
            known.update(zip(eqn.outvars, read(eqn.invars), strict=True))
    return read(program.graph.outputs)


def find_inputs(program: Program) -> dict[Matmul, tuple[Input, ...]]:
    """The operands of each matmul but its weight: the input, and any sizes of groups."""
    found = dict[Matmul, tuple[Input, ...]]()
    _collect(program, [Input(object()) for _ in program.graph.inputs], found)
    return found


def connected(groups: Iterable[Sequence[Member]]) -> list[list[Member]]:
    """The groups, with any that have a member in common joined into one."""
    sets = dict[Member, list[Member]]()
    for group in groups:
        for member in group:
            small, large = sorted((sets.setdefault(x, [x]) for x in (group[0], member)), key=len)
            if small is not large:
                large += small
                sets |= dict.fromkeys(small, large)
    return list({id(members): members for members in sets.values()}.values())


def find_sets(program: Program, matmuls: Mapping[int, Iterable[Matmul]]) -> list[list[int]]:
    """Divides weights, each given with its matmuls, into the sets that inputs connect."""
    inputs, first_readers = find_inputs(program), dict[object, int]()
    groups = (
        [weight, *(first_readers.setdefault(inputs[matmul][0].source, weight) for matmul in each)]
        for weight, each in matmuls.items()
    )
    return list(map(sorted, connected(groups)))
