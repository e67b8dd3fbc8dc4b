"""Which recipe each parameter gets, and how parameters are named."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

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


def layer_name(path: str, layer: int) -> str:
    return f"{path}[{layer}]"


def layer_count(shape: Sequence[int]) -> int:
    """The most layers that a parameter could stack."""
    return math.prod(shape[:-2]) if len(shape) > 2 else 0


def _names_layers(pattern: re.Pattern[str] | None) -> bool:
    """Only a pattern with a bracket does. Any other means the same for every layer."""
    return pattern is not None and r"\[" in pattern.pattern


class Tap(NamedTuple):
    """Takes over from the rules.

    Attributes:
      wants: whether it wants a matmul.
      run: given that matmul, the step of each enclosing scan and the operands, it returns a
        result, or None for the plain product.
    """

    wants: Callable[[Any], bool]
    run: Callable[..., jax.Array | None]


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
      aliases: the paths of each weight that has several, such as a tied embedding.
    """

    rules: tuple[tuple[re.Pattern[str] | None, Recipe | None], ...]
    backend: str = "auto"
    device: DeviceLike | None = None
    key: jax.Array | None = None
    prefix: str = ""
    aliases: tuple[tuple[str, ...], ...] = ()
    tap: Tap | None = None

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

    @property
    def has_layer_rules(self) -> bool:
        return any(_names_layers(pattern) for pattern, _ in self.rules)

    @functools.cached_property
    def _paths_by_alias(self) -> dict[str, tuple[str, ...]]:
        return {path: paths for paths in self.aliases for path in paths}

    def all_paths(self, path: str) -> tuple[str, ...]:
        return self._paths_by_alias.get(path, (path,))

    def rule_index(self, path: str, layer: int | None = None) -> int:
        """Which rule decides for a parameter or a layer of it. It is past the last if none does."""
        matches = (
            i
            for i, (pattern, _) in enumerate(self.rules)
            if pattern is None
            or pattern.fullmatch(path)
            or (
                layer is not None
                and _names_layers(pattern)
                and any(pattern.fullmatch(layer_name(p, layer)) for p in self.all_paths(path))
            )
        )
        return next(matches, len(self.rules))

    def deciding_path(self, path: str) -> str:
        """Of a weight's paths, the one that the earliest rule matches."""
        return min(self.all_paths(path), key=self.rule_index)

    def recipe_for(self, path: str, layer: int | None = None) -> Recipe | None:
        index = self.rule_index(path, layer)
        return self.rules[index][1] if index < len(self.rules) else None

    def ruling(self, path: str, layer: int | None = None) -> tuple[Recipe | None, bool]:
        """The recipe, and whether a rule matches at all."""
        return self.recipe_for(path, layer), self.rule_index(path, layer) < len(self.rules)

    def singles_out(self, path: str, layers: int) -> bool:
        """Whether any of so many layers has another recipe than the whole path."""
        whole = self.recipe_for(path)
        return self.has_layer_rules and any(
            self.recipe_for(path, i) != whole for i in range(layers)
        )

    def check_patterns(
        self, shapes: Mapping[str, Sequence[int]], layers: Mapping[str, int] | None = None
    ) -> None:
        """`layers` says how many layers a stack has, where that is known."""
        counts = {
            alias: (layers or {}).get(self.deciding_path(path), layer_count(shape))
            for path, shape in (shapes.items() if self.has_patterns and not self.prefix else ())
            for alias in self.all_paths(path)
        }
        for pattern, _ in self.rules:
            most = max(counts.values(), default=0) if _names_layers(pattern) else 0
            names = (layer_name(p, i) for i in range(most) for p, n in counts.items() if i < n)
            if not pattern or self.prefix or any(map(pattern.fullmatch, [*counts])):
                continue
            if not any(map(pattern.fullmatch, names)):
                raise ValueError(_unmatched(pattern, list(counts)))


def _unmatched(pattern: re.Pattern[str], paths: Sequence[str]) -> str:
    more = f", and {len(paths) - _PATHS_SHOWN} more" * (len(paths) > _PATHS_SHOWN)
    hint = r" A layer of a stack is written as in r'path\[0\]', counting from 0."
    return (
        f"The pattern {pattern.pattern!r} matches no parameter. It must match the whole of one of "
        f"these paths: {', '.join(paths[:_PATHS_SHOWN])}{more}.{hint * ('[' in pattern.pattern)}"
    )
