"""Which back end takes a problem, and why the others do not."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from mxfp import _compat
from mxfp._devices import Placement
from mxfp._encoding import encode
from mxfp._formats import Quantizer, check_name
from mxfp._noise import derive_seed
from mxfp._qtensor import QTensor, packed
from mxfp.backends import hopper, reference, scaled_matmul, tiled
from mxfp.backends.prepared import as_prepared
from mxfp.backends.protocol import Backend, Operand, Problem

# In the order that `auto` tries them.
BACKENDS = {
    module.BACKEND.name: module.BACKEND for module in (hopper, scaled_matmul, tiled, reference)
}
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def check_backend(backend: str) -> None:
    check_name("back end", backend, ("auto", *BACKENDS))


def declines(backend: Backend, problem: Problem, placement: Placement) -> str | None:
    """Why `backend` cannot run, even if it is asked for by name."""
    reason = backend.declines(problem, placement.target)
    if backend is hopper.BACKEND and not placement.mesh.empty:
        return reason or placement.partitioned
    return reason


def _auto_declines(backend: Backend, problem: Problem, placement: Placement) -> str | None:
    is_kept_out = placement.partitioned if backend is hopper.BACKEND else None
    return (
        declines(backend, problem, placement)
        or is_kept_out
        or backend.slower(problem, placement.target)
    )


def choose(problem: Problem, placement: Placement, name: str) -> tuple[Backend, dict[str, str]]:
    """The back end that runs `problem`, and the reason why each other one does not."""
    if name == "auto":
        reasons = {n: _auto_declines(b, problem, placement) for n, b in BACKENDS.items()}
        name = next(n for n, reason in reasons.items() if reason is None)
        otherwise = f"it could run, but {name} comes first"
    else:
        reasons = {n: declines(b, problem, placement) for n, b in BACKENDS.items()}
        otherwise = f"it could run, but backend={name!r} was asked for"
    if reasons[name]:
        able = ", ".join(repr(n) for n, reason in reasons.items() if reason is None)
        raise ValueError(
            f"backend={name!r} cannot run this dot on {placement.target.kind}: {reasons[name]}. "
            f"Pass backend='auto', or one that can: {able}."
        )
    return BACKENDS[name], {n: reason or otherwise for n, reason in reasons.items() if n != name}


def _by_platform(
    route: Callable[[Placement], Callable[..., Any]], placement: Placement, *args: Any
) -> Any:
    """Calls `route(placement)(*args)` for whichever platform the program is lowered for."""
    expected = route(placement)
    others = (p for p in _PLATFORMS if p != placement.target.platform)
    branches = {platform: route(placement.on(platform)) for platform in others}
    return lax.platform_dependent(*args, default=expected, **branches)


def _is_pinned(placement: Placement, name: str) -> bool:
    """Whether the target's route runs on any platform, as tests and comparisons need."""
    return (
        name == "hopper" or (name != "auto" and placement.named) or _compat.interpreting_kernels()
    )


@jax.jit(static_argnums=(1, 2))
def solve(problem: Problem, placement: Placement, name: str) -> jax.Array:
    """The [B, M, N] product, by the back end `name` or by "auto"."""
    expected, _ = choose(problem, placement, name)
    if _is_pinned(placement, name):
        return expected.run(problem, placement.target)

    def route(placement: Placement) -> Callable[[Problem], jax.Array]:
        backend = choose(problem, placement, name)[0] if name == "auto" else expected
        return lambda problem: backend.run(problem, placement.target)

    return _by_platform(route, placement, problem)


def _on_kernels(
    by_kernel: Callable[[], Any], by_xla: Callable[[], Any], placement: Placement, name: str
) -> Any:
    if _is_pinned(placement, name):
        return by_kernel()
    return lax.platform_dependent(cuda=by_kernel, default=by_xla)


def kernels_take(
    entries: Sequence[Quantizer | None], highest: bool, placement: Placement, name: str
) -> bool:
    """Whether every GEMM of operands that are quantized by `entries` goes to `hopper`."""
    allowed = name == "hopper" or (name == "auto" and not placement.partitioned)
    if not allowed or hopper.declines_target(placement.target):
        return False
    return all(entry and not hopper.declines_operand(entry.format, highest) for entry in entries)


@jax.jit(static_argnums=(2, 3))
def prepare(first: Operand, second: Operand, placement: Placement, name: str) -> list[Operand]:
    """Quantizes a tensor and its transpose for the two kernels that they feed.

    This depends on the tensor alone, so XLA merges the calls of dots that share it.
    """

    def finish(results: Sequence[QTensor]) -> list[Operand]:
        formats = first.format, second.format
        return [as_prepared(q, f) for q, f in zip(results, formats, strict=True) if f]

    return _on_kernels(
        lambda: finish(hopper.prepare(first, second)),
        lambda: finish([first.quantized(), second.quantized()]),
        placement,
        name,
    )


@jax.jit(static_argnums=(2, 3, 4, 5))
def quantize(
    x: jax.Array,
    key: jax.Array | None,
    quantizer: Quantizer,
    axis: int,
    placement: Placement,
    name: str,
) -> QTensor:
    """Quantizes `x` along `axis`, by a kernel where one serves."""
    reason = hopper.declines_target(placement.target) or hopper.declines_quantize(
        x, quantizer, axis
    )
    if name == "hopper" and reason:
        raise ValueError(
            f"backend='hopper' cannot quantize this on {placement.target.kind}: {reason}. "
            "Pass backend='auto' or 'reference'."
        )

    def by_xla() -> QTensor:
        return packed(encode(x, quantizer, axis, None if key is None else derive_seed(key)))

    if reason or name == "reference" or (name == "auto" and placement.partitioned):
        return by_xla()
    return _on_kernels(lambda: hopper.quantize(x, quantizer, axis), by_xla, placement, name)
