"""An operation, such as the dot or attention, from the choice of its back end to its primitive.

`Operation.route` chooses a back end for a whole problem. A `Run` of that route is then bound to
labelled arrays, and when the program is lowered, it solves each device's shard of the problem.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from mxfp._names import check_name
from mxfp._ops.routing.devices import Placement, Target
from mxfp._ops.routing.plan import Plan
from mxfp._ops.routing.protocol import Backend, Method
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.labels import Shard
from mxfp._ops.sharding.primitive import Primitive, on_explicit_axes
from mxfp._pytrees import Types, has_symbolic_sizes

_OPAQUE = (
    "XLA cannot split it over devices, as it must for Auto mesh axes in an exported program or in "
    "a partly manual shard_map. Make those axes Explicit"
)
_SYMBOLIC = "it needs sizes that are not symbolic"


class Choice(NamedTuple):
    """The back end that runs a problem on a target, and why each other one does not."""

    backend: Any
    method: Method
    target: Target
    declined: dict[str, str]
    able: tuple[str, ...]

    def run(self, problem: Any) -> Any:
        return self.method.run(problem, self.target)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A primitive, and its back ends in the order that `auto` tries them.

    Attributes:
      name: what an error calls it.
      inlines_xla: a back end in plain XLA is traced in place of the primitive, so that JAX can
        differentiate it.
    """

    name: str
    primitive: Primitive
    backends: tuple[Backend, ...]
    inlines_xla: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """Its functions are part of the source, which every fingerprint covers."""
        return self.name, *self.names

    @property
    def names(self) -> list[str]:
        return [backend.name for backend in self.backends]

    def __getitem__(self, name: str) -> Any:
        return self.backends[self.names.index(name)]

    def check(self, name: str) -> None:
        check_name("back end", name, ("auto", *self.names))

    def route(self, problem: Any, placement: Placement, name: str) -> "Route":
        """Raises a ValueError if the back end `name` cannot take `problem` where it is expected."""
        route = Route(self, Types.of(problem), placement, name)
        route.choice()
        return route


@dataclasses.dataclass(frozen=True)
class Route:
    """The choice for a whole problem, which `explain` reads and every shard follows.

    It keeps the problem's types, so that it can choose again if the program is lowered for
    another platform than the expected one.
    """

    operation: Operation
    problem: Types
    placement: Placement
    name: str

    @property
    def is_pinned(self) -> bool:
        """A named back end on a named device runs that device's program on any platform."""
        return self.name != "auto" and self.placement.named

    def choice(self, shard: Shard | None = None) -> Choice:
        platform = None if shard is None or self.is_pinned else shard.platform
        xla_partitions = self.placement.xla_partitions or bool(shard and shard.xla_partitions)
        for_export = bool(shard and shard.for_export)
        return _choose(self, self.placement.target_on(platform), xla_partitions, for_export)

    def solve(self, shard: Shard, **arrays: Any) -> Any:
        """Runs the back end on the problem, with a shard's `arrays` in place of the whole ones."""
        return self.choice(shard).run(dataclasses.replace(self.problem.tree, **arrays))

    def plan(self, operands: tuple[str, str], sizes: dict[str, int]) -> Plan:
        backend, method, target, declined, able = self.choice()
        how = method.description, method.folds
        return Plan(backend.name, *how, dict(declined), able, target.kind, operands, sizes)


@functools.lru_cache(maxsize=4096)
def _choose(route: Route, target: Target, xla_partitions: bool, for_export: bool) -> Choice:
    operation, problem, name = route.operation, route.problem.tree, route.name
    is_symbolic = has_symbolic_sizes(problem)
    reasons = {
        b.name: (_SYMBOLIC if is_symbolic and not b.symbolic else None)
        or b.declines(problem, target)
        or (_OPAQUE if xla_partitions and b.opaque else None)
        or ("jax.export refuses its kernels" if for_export and not b.exports else None)
        for b in operation.backends
    }
    able = tuple(n for n, reason in reasons.items() if reason is None)
    if name == "auto":
        reasons |= {n: operation[n].slower(problem, target) for n in able}
        name = next(n for n, reason in reasons.items() if reason is None)
        otherwise = f"it could run, but {name} comes first"
    else:
        otherwise = f"it could run, but backend={name!r} was asked for"
    if reason := reasons.pop(name):
        raise ValueError(
            f"backend={name!r} cannot run this {operation.name} on {target.kind}: {reason}. "
            f"Pass backend='auto', or one that can: {', '.join(map(repr, able))}."
        )
    declined = {n: reason or otherwise for n, reason in reasons.items()}
    return Choice(operation[name], operation[name].method(problem, target), target, declined, able)


@dataclasses.dataclass(frozen=True)
class Run:
    """A call of an operation. A subclass says what a device does with its shards."""

    route: Route

    def __call__(self, shard: Shard, *arguments: Any, **_: Any) -> Any:
        raise NotImplementedError

    def bind(self, arguments: Sequence[Any], labels: Any, results: Any, **options: Any) -> Any:
        """Runs on every device. The arguments are those of `Call.of`."""
        operation = self.route.operation
        if not operation.inlines_xla or self.route.choice().backend.opaque:
            return operation.primitive(self, arguments, labels, results, **options)
        call = Call.of(self, arguments, labels, results, **options)  # XLA splits it on Auto axes.
        leaves = on_explicit_axes(call, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(call.out_tree, leaves)
