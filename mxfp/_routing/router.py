"""Which back end takes a problem, and why the others do not. Dots and attention share this."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import lax

from mxfp import _compat
from mxfp._numerics.formats import check_name
from mxfp._routing.devices import Placement
from mxfp._routing.plan import Plan
from mxfp._routing.protocol import Backend

_KERNELS = "hopper"
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def is_pinned(placement: Placement, name: str) -> bool:
    """Whether the target's route runs on any platform, as tests and comparisons need."""
    return (
        name == _KERNELS or (name != "auto" and placement.named) or _compat.interpreting_kernels()
    )


def on_kernels(
    by_kernel: Callable[[], Any], by_xla: Callable[[], Any], placement: Placement, name: str
) -> Any:
    if is_pinned(placement, name):
        return by_kernel()
    return lax.platform_dependent(cuda=by_kernel, default=by_xla)


def _declines(backend: Backend, problem: Any, placement: Placement) -> str | None:
    """Why `backend` cannot run, even if it is asked for by name."""
    reason = backend.declines(problem, placement.target)
    if backend.name == _KERNELS and not placement.mesh.empty:
        return reason or placement.partitioned
    return reason


def _auto_declines(backend: Backend, problem: Any, placement: Placement) -> str | None:
    is_kept_out = placement.partitioned if backend.name == _KERNELS else None
    return (
        _declines(backend, problem, placement)
        or is_kept_out
        or backend.slower(problem, placement.target)
    )


@dataclasses.dataclass(frozen=True)
class Router:
    """The back ends of an operation, in the order that `auto` tries them."""

    operation: str
    backends: tuple[Backend, ...]

    @property
    def names(self) -> list[str]:
        return [backend.name for backend in self.backends]

    def check(self, name: str) -> None:
        check_name("back end", name, ("auto", *self.names))

    def able(self, problem: Any, placement: Placement) -> tuple[str, ...]:
        """The back ends that would run if asked for by name."""
        return tuple(b.name for b in self.backends if not _declines(b, problem, placement))

    def choose(
        self, problem: Any, placement: Placement, name: str
    ) -> tuple[Backend, dict[str, str]]:
        """The back end that runs `problem`, and the reason why each other one does not."""
        declines = _auto_declines if name == "auto" else _declines
        reasons = {b.name: declines(b, problem, placement) for b in self.backends}
        if name == "auto":
            name = next(n for n, reason in reasons.items() if reason is None)
            otherwise = f"it could run, but {name} comes first"
        else:
            otherwise = f"it could run, but backend={name!r} was asked for"
        if reason := reasons.pop(name):
            able = ", ".join(map(repr, self.able(problem, placement)))
            raise ValueError(
                f"backend={name!r} cannot run this {self.operation} on {placement.target.kind}: "
                f"{reason}. Pass backend='auto', or one that can: {able}."
            )
        chosen = self.backends[self.names.index(name)]
        return chosen, {n: reason or otherwise for n, reason in reasons.items()}

    def plan(
        self,
        problem: Any,
        placement: Placement,
        name: str,
        operands: tuple[str, str],
        sizes: dict[str, int],
    ) -> Plan:
        chosen, declined = self.choose(problem, placement, name)
        method, able = chosen.describe(problem, placement.target), self.able(problem, placement)
        return Plan(chosen.name, *method, declined, able, placement.target.kind, operands, sizes)

    def run(
        self,
        problem: Any,
        placement: Placement,
        name: str,
        step: Callable[[Any], Callable[..., Any]] = lambda backend: backend.run,
    ) -> Any:
        """`step(backend)(problem, target)`, for whichever platform the program is lowered for."""
        expected, _ = self.choose(problem, placement, name)
        if is_pinned(placement, name):
            return step(expected)(problem, placement.target)

        def route(placement: Placement) -> Callable[[Any], Any]:
            backend = self.choose(problem, placement, name)[0] if name == "auto" else expected
            return lambda problem: step(backend)(problem, placement.target)

        others = {p: route(placement.on(p)) for p in _PLATFORMS if p != placement.target.platform}
        return lax.platform_dependent(problem, default=route(placement), **others)
