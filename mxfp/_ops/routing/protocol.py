"""What a back end declares about itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from mxfp._ops.routing.devices import Target


class Method(NamedTuple):
    """How a back end solves a problem. It is chosen once, and then runs on every shard.

    Attributes:
      run: takes the problem, or one shard of it, and the target.
      folds: it folds scales in a way that can lose low bits.
      prepared: its back end quantizes float operands itself, into the layout that it reads.
      packed: that is the back end's `packed_layout`.
      gain: what makes it faster than bf16, if anything: narrow "arithmetic", or the "bandwidth"
        that a packed weight saves.
      run_merged: for a dot, multiplies one lhs by several stored weights in one launch. It
        takes lhs, those, the result's dtype, the target, and the layer if the weights are stacks.
      reads_layers: its problem's stored arrays may be `Layered`.
      has_epilogue: for a dot, its kernel runs the problem's epilogue, and gives that one's outputs.
    """

    description: str
    run: Callable[[Any, Target], Any]
    folds: bool = False
    prepared: bool = False
    gain: Literal["arithmetic", "bandwidth"] | None = None
    run_merged: Callable[..., Any] | None = None
    reads_layers: bool = False
    has_epilogue: bool = False
    packed: bool = False


def _no_reason(problem: Any, target: Target) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Backend:
    """A way to solve the problems of one operation, such as the dot or attention.

    Attributes:
      declines: why it cannot take a problem, or None.
      slower: why `auto` should pass it over although it could, or None.
      opaque: XLA cannot split it over devices, so it must be given its shard.
      exports: `jax.export` accepts its programs.
      symbolic: it takes sizes that `jax.export` leaves symbolic.
    """

    name: str
    method: Callable[[Any, Target], Method]
    declines: Callable[[Any, Target], str | None] = _no_reason
    slower: Callable[[Any, Target], str | None] = _no_reason
    opaque: bool = False
    exports: bool = True
    symbolic: bool = True


def in_xla(name: str, description: str, run: Callable[[Any, Target], Any]) -> Backend:
    """A back end that takes every problem, with one method."""
    return Backend(name, lambda *_: Method(description, run))


def of_a_kernel(
    name: str, run: Any, declines: Any, slower: Any = _no_reason, *, reads_layers: bool = False
) -> Backend:
    """A back end that is one kernel."""
    method = Method("a kernel", run, reads_layers=reads_layers)
    return Backend(name, lambda *_: method, declines, slower, opaque=True, symbolic=False)
