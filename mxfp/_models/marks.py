"""What a trace tells whoever encloses it about a matmul, by a tag on the matmul's result."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mxfp._dot.mlp import Activation
from mxfp._dot.plan import Dot
from mxfp._dot.recipes import Recipe
from mxfp._ops.routing.devices import DeviceLike

# These are part of `jit`'s cache key, so a function that has already run is traced again.
in_wrapper = jax.make_user_context(False)
_observer = jax.make_user_context(None)

REORDERED = "reordered"  # Decoding multiplies in another order, so no rule may round it.


class Default(NamedTuple):
    """The recipe that a layer or an inner wrapper wants, unless an outer wrapper has a rule."""

    recipe: Recipe | None
    backend: str = "auto"
    device: DeviceLike | None = None
    paths: tuple[str, ...] = ()
    weight_side: int = 1


@dataclasses.dataclass(frozen=True)
class Argument:
    """Where the steps of a layer of experts start: one of its `Arrays`."""

    number: int


@dataclasses.dataclass(frozen=True)
class Experts:
    """Where they end."""

    activation: Activation


class Note(NamedTuple):
    """What a wrapper did with a matmul.

    Attributes:
      reason, remark: those of its `Decision`.
      layers: those of its weight, as `Source.layers` gives them, or None.
      is_split: a rule singles out some layers of that stack.
      dot: the plan of what runs in its place, if anything does.
      fused: what a pass joins to that, apart from its operands' producers.
      costs: the shares of a whole quantizing pass that its input and its gradient take.
      is_marker: the equation only shows the operands. Its result stands for zeros, and is added
        to the real product so that it receives the same gradient.
    """

    paths: tuple[str, ...]
    weight_side: int
    reason: str
    remark: str = ""
    layers: np.ndarray | None = None
    is_split: bool = False
    dot: Dot | None = None
    is_marker: bool = False
    fused: str | None = None
    costs: tuple[float, float] = (1, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Notes:
    """A note for each matmul in an equation. With none, a marker speaks for it."""

    each: Sequence[Note] = ()


@dataclasses.dataclass(eq=False)
class Observer:
    """Asks the wrapped calls within one trace for `Notes`. That trace must not be run as it is.

    Attributes:
      shapes: of their parameters, by path.
    """

    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    has_seen_a_wrapper: bool = False


def current_observer() -> Observer | None:
    return _observer.value


@contextlib.contextmanager
def observing() -> Iterator[Observer]:
    with _observer(observer := Observer()):
        yield observer
