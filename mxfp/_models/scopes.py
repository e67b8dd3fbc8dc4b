"""How a trace tells what encloses it about a matmul: by the name of a scope around its equation.

Unlike a record kept in Python, a scope goes wherever the equation goes: into `jit`'s cache, and
through `scan` and `vmap`.
"""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mxfp._dot.plan import Dot
from mxfp._dot.recipes import Recipe
from mxfp._jaxpr.equations import Equation
from mxfp._ops.routing.devices import DeviceLike

# These are part of `jit`'s cache key, so a function that has already run is traced again.
in_wrapper = jax.make_user_context(False)
_observer = jax.make_user_context(None)


class Default(NamedTuple):
    """The recipe that a layer or an inner wrapper wants, unless an outer wrapper has a rule."""

    recipe: Recipe | None
    backend: str = "auto"
    device: DeviceLike | None = None
    paths: tuple[str, ...] = ()
    weight_side: int = 1


_defaults: list[Default] = []
_default_numbers: dict[Default, int] = {}
_lock = threading.Lock()


def _number_in(eqn: Equation, kind: str) -> int | None:
    found = re.findall(rf"mxfp\.{kind}\.(\d+)", str(eqn.source_info.name_stack))
    return int(found[-1]) if found else None


def deferring(default: Default) -> Any:
    """The scope of a plain matmul that is left for the enclosing wrapper to quantize."""
    with _lock:
        if (number := _default_numbers.setdefault(default, len(_defaults))) == len(_defaults):
            _defaults.append(default)
    return jax.named_scope(f"mxfp.default.{number}")


def default_of(eqn: Equation) -> Default | None:
    return None if (number := _number_in(eqn, "default")) is None else _defaults[number]


def reordering() -> Any:
    """The scope of matmuls that decoding does in another order, so that no rule may round them."""
    return jax.named_scope("mxfp.reordered")


def is_reordered(eqn: Equation) -> bool:
    return "mxfp.reordered" in str(eqn.source_info.name_stack)


def is_backward(eqn: Equation) -> bool:
    return "transpose(" in str(eqn.source_info.name_stack)


class Note(NamedTuple):
    """What a wrapper did with a matmul.

    Attributes:
      layers: those of its weight, as `Source.layers` gives them, or None.
      is_split: a rule singles out some layers of that stack.
      dot: the plan of what runs in its place, if anything does.
      is_marker: the equation only shows the operands. Its result stands for zeros, and is added
        to the real product so that it receives the same gradient.
    """

    paths: tuple[str, ...]
    weight_side: int
    reason: str
    layers: np.ndarray | None = None
    is_split: bool = False
    dot: Dot | None = None
    is_marker: bool = False


@dataclasses.dataclass(eq=False)
class Observer:
    """What the wrapped calls within one trace have noted. That trace must not be run as it is.

    Attributes:
      shapes: of their parameters, by path.
    """

    notes: list[Sequence[Note]] = dataclasses.field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    has_seen_a_wrapper: bool = False

    def noting(self, notes: Sequence[Note]) -> Any:
        """The scope of an equation that holds these matmuls. With none, it is to be skipped."""
        self.notes.append(notes)
        return jax.named_scope(f"mxfp.notes.{len(self.notes) - 1}")

    def notes_of(self, eqn: Equation) -> Sequence[Note] | None:
        return None if (number := _number_in(eqn, "notes")) is None else self.notes[number]


def current_observer() -> Observer | None:
    return _observer.value


def is_watched() -> bool:
    """Whether an observer or an outer wrapper will read this trace, and so needs its matmuls."""
    return current_observer() is not None or in_wrapper.value


@contextlib.contextmanager
def observing() -> Iterator[Observer]:
    with _observer(observer := Observer()):
        yield observer
