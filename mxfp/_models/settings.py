"""Which recipe each parameter gets, and how parameters are named."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.tree_util import DictKey, GetAttrKey

from mxfp._dot.recipes import Recipe, RecipeLike, as_recipe
from mxfp._numerics.inputs import as_key
from mxfp._routing.devices import DeviceLike, resolve_target
from mxfp.backends.routers import DOTS

Rules: TypeAlias = RecipeLike | Mapping[str, RecipeLike]
_PATHS_SHOWN = 40


def path_name(keys: Sequence[Any]) -> str:
    """A pytree path as `layers/0/kernel`, without Linen's `params/` or NNX's `/value`."""
    if len(keys) > 1 and keys[0] == DictKey("params"):
        keys = keys[1:]
    if keys and keys[-1] == GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{pattern!r} is not a regular expression ({error}). "
            "Write rules as in {'layers/.*/kernel': 'mxfp8'}."
        ) from error


@dataclasses.dataclass(frozen=True)
class Settings:
    """A wrapper's arguments.

    Attributes:
      rules: patterns and their recipes, in order. A pattern of None matches every path.
      prefix: the path of the parameters in their model, if they are only a part of it.
      dots: for a report, it is given the plan of each matmul that is replaced, by the matmul's id.
      tap: for `capture`, it is shown each matmul and its operands, and nothing is quantized.
    """

    rules: tuple[tuple[re.Pattern[str] | None, Recipe | None], ...]
    backend: str
    device: DeviceLike | None
    key: jax.Array | None
    prefix: str = ""
    dots: dict[int, Any] | None = None
    tap: Callable[..., None] | None = None

    @classmethod
    def of(cls, recipe: Rules, backend: str, device: DeviceLike | None, key: Any) -> "Settings":
        DOTS.check(backend)
        if device is not None:
            resolve_target(device)
        pairs = (
            [(_compile(p), r) for p, r in recipe.items()]
            if isinstance(recipe, Mapping)
            else [(None, recipe)]
        )
        rules = tuple((pattern, None if r is None else as_recipe(r)) for pattern, r in pairs)
        return cls(rules, backend, device, as_key(key))

    @property
    def has_patterns(self) -> bool:
        return any(pattern for pattern, _ in self.rules)

    def recipe_for(self, path: str) -> tuple[Recipe | None, str]:
        """The recipe of the parameter at `path`, or None and the reason."""
        for pattern, recipe in self.rules:
            if pattern is None or pattern.fullmatch(path):
                return recipe, "" if recipe else "its rule is None"
        return None, "no rule matches"

    def check_patterns(self, paths: Sequence[str]) -> None:
        for pattern, _ in self.rules:
            if pattern and not self.prefix and not any(map(pattern.fullmatch, paths)):
                more = f", and {len(paths) - _PATHS_SHOWN} more" * (len(paths) > _PATHS_SHOWN)
                raise ValueError(
                    f"The pattern {pattern.pattern!r} matches no parameter. It must match the "
                    f"whole of one of these paths: {', '.join(paths[:_PATHS_SHOWN])}{more}."
                )
