"""Finds a jaxpr's matmuls, and which parameter feeds each of them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import core

# The paths of the parameters that a value is a view of: none for an activation, and several
# for a concatenation.
Origin: TypeAlias = tuple[str, ...]

Equation: TypeAlias = Any  # A JaxprEqn, whose annotations hide that its values have shapes.

_MATMULS = {"dot_general", "ragged_dot_general"}
# These move or cast the values of their first operand, and compute nothing.
_VIEWS = {
    "all_gather", "all_gather_invariant", "all_gather_reduced", "broadcast_in_dim",
    "convert_element_type", "copy", "dynamic_slice", "layout_constraint", "name", "pad",
    "ppermute", "pvary", "reduce_precision", "reshape", "reshard", "rev", "sharding_constraint",
    "slice", "split", "squeeze", "stop_gradient", "tile", "transpose", "unstack",
}  # fmt: skip
_ELEMENTWISE_VIEWS = {"device_put", "optimization_barrier"}
_REWRITABLE = {"jit", "closed_call", "remat2", "shard_map", "scan", "while", "cond"}
_KERNELS = {"pallas_call", "mpmd_map"}
_ALREADY_QUANTIZED = {"quantized_attention", "quantized_product"}


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A matmul's equation, and where it stands.

    Attributes:
      origins: of its lhs and rhs.
      repeats: how many times it runs, over scans and shards.
      transposed: its rhs is a matrix that the jaxpr has just transposed, as in `x @ w.T`.
      inside: an enclosing primitive that cannot be rewritten, such as a custom derivative.
    """

    eqn: Equation
    origins: tuple[Origin, Origin]
    repeats: int
    transposed: bool
    inside: str | None

    @property
    def weight_side(self) -> int:
        return 0 if self.origins[0] and not self.origins[1] else 1

    @property
    def paths(self) -> Origin:
        return self.origins[self.weight_side]


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr, with what was found at each equation: a matmul, or the programs that it calls."""

    jaxpr: core.Jaxpr
    consts: Sequence[Any]
    found: dict[int, "Matmul | list[Program]"]
    outputs: list[Origin]

    def matmuls(self) -> Iterator[Matmul]:
        for item in self.found.values():
            if isinstance(item, Matmul):
                yield item
            else:
                for program in item:
                    yield from program.matmuls()


def is_rewritable(eqn: Equation) -> bool:
    return eqn.primitive.name in _REWRITABLE and "branches_platforms" not in eqn.params


def is_view(eqn: Equation) -> bool:
    """Gathering matrices picks experts. Gathering rows embeds tokens, and makes an activation."""
    name = eqn.primitive.name
    return name in _VIEWS or (
        name == "gather" and sum(n > 1 for n in eqn.params["slice_sizes"]) > 1
    )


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
    return [
        first if all(o == first for o in rest) else ()
        for first, *rest in zip(*candidates, strict=True)
    ]


def _loop(
    body: Any, inputs: list[Origin], carry: slice, repeats: int, inside: str | None
) -> Program:
    """A carry stays a parameter only if every iteration hands it on."""
    while True:
        program = analyze(body, inputs, repeats, inside)
        kept = _agreed([inputs[carry], program.outputs[: len(inputs[carry])]])
        if kept == inputs[carry]:
            return program
        inputs[carry] = kept


def _call(
    eqn: Equation, inputs: list[Origin], repeats: int, inside: str | None
) -> tuple[list[Program], list[Origin]]:
    """The programs that `eqn` calls, and the origins of its results."""
    name, params = eqn.primitive.name, eqn.params
    if not is_rewritable(eqn):
        inside = inside or name
    if name == "scan":
        consts, carries = scan_counts(eqn)
        body = _loop(
            params["jaxpr"],
            inputs,
            slice(consts, consts + carries),
            repeats * params["length"],
            inside,
        )
        return [body], inputs[consts:][:carries] + body.outputs[carries:]
    if name == "while":
        for_test, for_body = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] :]
        carry = slice(params["body_nconsts"], None)
        body = _loop(params["body_jaxpr"], for_body, carry, repeats, inside)
        test = analyze(params["cond_jaxpr"], for_test + for_body[carry], repeats, inside)
        return [test, body], for_body[carry]
    if name == "cond":
        branches = [analyze(branch, inputs[1:], repeats, inside) for branch in params["branches"]]
        return branches, _agreed([branch.outputs for branch in branches])
    if name == "shard_map":
        repeats *= math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    programs = []
    for jaxpr in core.jaxprs_in_params(params):
        arguments = inputs
        if len(jaxpr.invars) != len(inputs):  # For a warning, a guess by type will do.
            by_type = {
                v.aval: origin for v, origin in zip(eqn.invars, inputs, strict=True) if origin
            }
            arguments = [by_type.get(v.aval, ()) for v in jaxpr.invars]
        programs.append(
            analyze(params["jaxpr"] if name == "jit" else jaxpr, arguments, repeats, inside)
        )
    is_call = len(programs) == 1 and len(programs[0].outputs) == len(eqn.outvars)
    return programs, programs[0].outputs if is_call else [()] * len(eqn.outvars)


def _view_of(eqn: Equation, inputs: list[Origin]) -> Origin:
    name = eqn.primitive.name
    if is_view(eqn):
        return inputs[0]
    if name in ("concatenate", "stack") and all(inputs):
        return tuple(dict.fromkeys(path for origin in inputs for path in origin))
    return ()


def analyze(
    traced: Any, inputs: Sequence[Origin], repeats: int = 1, inside: str | None = None
) -> Program:
    """Follows the origins of the `inputs` through an open or closed jaxpr."""
    jaxpr = traced if isinstance(traced, core.Jaxpr) else traced.jaxpr
    origins: dict[Any, Origin] = dict(zip(jaxpr.invars, inputs, strict=True))
    found: dict[int, Matmul | list[Program]] = {}
    transposes: set[core.Var] = set()

    def read(atoms: Sequence[Any]) -> list[Origin]:
        return [() if isinstance(v, core.Literal) else origins.get(v, ()) for v in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        name, operands = eqn.primitive.name, read(eqn.invars)
        results = [_view_of(eqn, operands)] * len(eqn.outvars)
        if name in _MATMULS:
            transposed = isinstance(eqn.invars[1], core.Var) and eqn.invars[1] in transposes
            found[index] = Matmul(eqn, (operands[0], operands[1]), repeats, transposed, inside)
        elif name == "transpose" and eqn.params["permutation"] == (1, 0):
            transposes.add(eqn.outvars[0])
        elif name in _ELEMENTWISE_VIEWS:
            results = operands
        elif name in _KERNELS or (name == "jit" and eqn.params["name"] in _ALREADY_QUANTIZED):
            pass
        elif any(True for _ in core.jaxprs_in_params(eqn.params)):
            found[index], results = _call(eqn, operands, repeats, inside)
        origins.update(zip(eqn.outvars, results, strict=True))
    return Program(jaxpr, getattr(traced, "consts", ()), found, read(jaxpr.outvars))
