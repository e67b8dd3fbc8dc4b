"""Which back end takes a problem, and why the others do not. Every operation shares this."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mxfp._names import check_name
from mxfp._ops.routing.devices import Placement, Target
from mxfp._ops.routing.plan import Plan
from mxfp._ops.routing.protocol import Backend, Method
from mxfp._ops.sharding.labels import Shard
from mxfp._pytrees import Types, has_symbolic_sizes

_OPAQUE = (
    "XLA cannot split it over devices, as it must for a ragged dot outside shard_map, and for Auto "
    "mesh axes in an exported program or in a partly manual shard_map. Put a ragged dot in "
    "shard_map, or make those axes Explicit"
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
class Router:
    """The back ends of an operation, in the order that `auto` tries them."""

    operation: str
    backends: tuple[Backend, ...]

    def __repr__(self) -> str:
        return self.operation

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """Its functions are part of the source, which every fingerprint covers."""
        return self.operation, *self.names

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

    def choose(
        self, problem: Any, target: Target, name: str, xla_partitions: bool, for_export: bool
    ) -> Choice:
        is_symbolic = has_symbolic_sizes(problem)
        reasons = {
            b.name: (_SYMBOLIC if is_symbolic and not b.symbolic else None)
            or b.declines(problem, target)
            or (_OPAQUE if xla_partitions and b.opaque else None)
            or ("jax.export refuses its kernels" if for_export and not b.exports else None)
            for b in self.backends
        }
        able = tuple(n for n, reason in reasons.items() if reason is None)
        if name == "auto":
            reasons |= {n: self[n].slower(problem, target) for n in able}
            name = next(n for n, reason in reasons.items() if reason is None)
            otherwise = f"it could run, but {name} comes first"
        else:
            otherwise = f"it could run, but backend={name!r} was asked for"
        if reason := reasons.pop(name):
            raise ValueError(
                f"backend={name!r} cannot run this {self.operation} on {target.kind}: {reason}. "
                f"Pass backend='auto', or one that can: {', '.join(map(repr, able))}."
            )
        declined = {n: reason or otherwise for n, reason in reasons.items()}
        return Choice(self[name], self[name].method(problem, target), target, declined, able)


@dataclasses.dataclass(frozen=True)
class Route:
    """The choice for a whole problem, which `explain` reads and every shard follows.

    It keeps the problem's types, so that it can choose again if the program is lowered for
    another platform than the expected one.
    """

    router: Router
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

    @property
    def preparation(self) -> "Preparation | None":
        choice = self.choice()
        if not choice.method.prepared:
            return None
        platform = None if self.is_pinned else choice.target.platform
        return Preparation(self.router, choice.backend.name, platform)

    def plan(self, operands: tuple[str, str], sizes: dict[str, int]) -> Plan:
        backend, method, target, declined, able = self.choice()
        how = method.description, method.folds
        return Plan(backend.name, *how, dict(declined), able, target.kind, operands, sizes)


@functools.lru_cache(maxsize=4096)
def _choose(route: Route, target: Target, xla_partitions: bool, for_export: bool) -> Choice:
    return route.router.choose(route.problem.tree, target, route.name, xla_partitions, for_export)


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A back end's wish to quantize its own operands.

    It says nothing of the problem, so that dots which share an operand share its quantization.

    Attributes:
      platform: where the back end runs. None is everywhere.
    """

    router: Router
    name: str
    platform: str | None

    def on(self, shard: Shard) -> Callable[..., Any] | None:
        """The back end's `prepare`, unless another back end takes its place on this shard."""
        backend = self.router[self.name]
        is_elsewhere = self.platform and shard.platform not in (None, self.platform)
        return (
            None if is_elsewhere or (shard.xla_partitions and backend.opaque) else backend.prepare
        )
