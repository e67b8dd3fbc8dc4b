"""What a back end consists of."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from mxfp._routing.devices import Target


class Method(NamedTuple):
    """What a back end does with a problem, in words, and whether its folding can lose bits."""

    description: str
    folds: bool = False


@dataclasses.dataclass(frozen=True)
class Backend:
    """A way to solve problems: the dot's, or attention's.

    Attributes:
      declines: why it cannot take a problem, or None.
      slower: why `auto` should pass it over although it could, or None.
    """

    name: str
    declines: Callable[[Any, Target], str | None]
    run: Callable[[Any, Target], Any]
    describe: Callable[[Any, Target], Method]
    slower: Callable[[Any, Target], str | None] = lambda problem, target: None
