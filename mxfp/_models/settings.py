"""Which recipe each parameter gets, and how parameters are named."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey

from mxfp._dot.recipes import Recipe, RecipeLike, as_recipe
from mxfp._numerics.inputs import as_key
from mxfp._numerics.qtensor import is_qtensor
from mxfp._ops.routing.devices import DeviceLike, resolve_target
from mxfp.backends.routers import DOTS

Rule: TypeAlias = RecipeLike | Callable[[str, tuple[int, ...]], RecipeLike]
Rules: TypeAlias = Rule | Mapping[str, Rule]
_PATHS_SHOWN = 40
_COMMON_NAMES = {"kernel", "weight", "w"}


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


def _matches(pattern: re.Pattern[str] | None, path: str, layer: int | None) -> bool:
    if pattern is None or pattern.fullmatch(path):
        return True
    is_layer = layer is not None and _names_layers(pattern)
    return is_layer and bool(pattern.fullmatch(layer_name(path, layer or 0)))


def _without_its_name(path: str) -> str:
    """A path that only a pattern which spells the weight's own name can tell from this one.

    That name is `gate` in `mlp/gate/kernel`. In `lora/lora_a`, the module's is a part of it.
    """
    parts = path.split("/")
    name = next((part for part in reversed(parts) if part not in _COMMON_NAMES), parts[-1])
    other = "9" * 9 if name.isdigit() else "unnamed"
    is_own = (part == name or name.startswith(f"{part}_") for part in parts)
    return "/".join(other if flag else part for part, flag in zip(parts, is_own, strict=True))


class Tap(NamedTuple):
    """Takes over from the rules.

    Attributes:
      wants: whether it wants a matmul. None wants those that the rules would quantize.
      run: given that matmul, the step of each enclosing scan and the operands, it returns a
        result, or None for the plain product.
      passes: they come before the one that calls `run`.
    """

    wants: Callable[[Any], bool] | None
    run: Callable[..., jax.Array | None]
    passes: tuple[Callable[[Any], Any], ...] = ()


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{pattern!r} is not a regular expression ({error}). "
            "Write rules as in {'layers/.*/kernel': 'mxfp8'}."
        ) from error


class _Question(NamedTuple):
    """A rule that is a function, before the weights are known."""

    fn: Callable[[str, tuple[int, ...]], Any]
    convert: Callable[[Any], Recipe | None]

    def ask(self, path: str, shape: tuple[int, ...]) -> Recipe | None:
        answer = self.fn(path, shape)
        try:
            return None if answer is None else self.convert(answer)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The rule's function returned {answer!r} for {path!r}, but must return one "
                f"recipe or format, or None. {error}"
            ) from error


@dataclasses.dataclass(frozen=True)
class _Answers:
    """What a function gave each path. Unlike the function, this compares by value and pickles."""

    pairs: frozenset[tuple[str, Recipe | None]]

    @functools.cached_property
    def by_path(self) -> dict[str, Recipe | None]:
        return dict(self.pairs)


def _as_rule(rule: Any, convert: Callable[[Any], Recipe | None]) -> Recipe | _Question | None:
    if callable(rule) and not isinstance(rule, type):
        return _Question(rule, convert)
    return None if rule is None else convert(rule)


def _matrices(params: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the float and packed leaves that have two axes or more."""
    return {
        path_name(keys): tuple(x.shape)
        for keys, x in jax.tree.leaves_with_path(params, is_qtensor)
        if len(getattr(x, "shape", ())) > 1 and jnp.issubdtype(x.dtype, jnp.inexact)
    }


@dataclasses.dataclass(frozen=True)
class Settings:
    """A wrapper's arguments.

    Attributes:
      rules: patterns and their recipes, in order. A pattern of None matches every path.
        `for_weights` replaces each function by its answers, and must come before any look-up.
      prefix: the path of the parameters in their model, if they are only a part of it.
      aliases: the paths of each weight that has several, such as a tied embedding.
      spared: the paths that only a rule which names them quantizes, and what each of them is.
    """

    rules: tuple[tuple[re.Pattern[str] | None, Recipe | _Question | _Answers | None], ...]
    backend: str = "auto"
    device: DeviceLike | None = None
    key: jax.Array | None = None
    prefix: str = ""
    aliases: tuple[tuple[str, ...], ...] = ()
    tap: Tap | None = None
    spared: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(
        cls,
        recipe: Rules,
        backend: str = "auto",
        device: DeviceLike | None = None,
        key: Any = None,
        convert: Callable[[Any], Recipe | None] = as_recipe,
    ) -> "Settings":
        DOTS.check(backend)
        if device is not None:
            resolve_target(device)
        pairs = (
            [(_compile(p), r) for p, r in recipe.items()]
            if isinstance(recipe, Mapping)
            else [(None, recipe)]
        )
        rules = tuple((pattern, _as_rule(rule, convert)) for pattern, rule in pairs)
        return cls(rules, backend, device, as_key(key))

    @property
    def has_questions(self) -> bool:
        return any(isinstance(rule, _Question) for _, rule in self.rules)

    def for_weights(self, params: Any) -> "Settings":
        """The settings, once each function has been asked about the weights that it is to rule."""
        if not self.has_questions:
            return self
        shapes, rules = _matrices(params), list(self.rules)
        for i, (pattern, rule) in enumerate(rules):
            if isinstance(rule, _Question):
                earlier = dataclasses.replace(self, rules=tuple(rules[:i]))
                each = (earlier._answers(rule, pattern, *weight) for weight in shapes.items())
                rules[i] = pattern, _Answers(frozenset(p for one in each for p in one.items()))
        return dataclasses.replace(self, rules=tuple(rules))

    def _answers(
        self,
        question: _Question,
        pattern: re.Pattern[str] | None,
        path: str,
        shape: tuple[int, ...],
    ) -> dict[str, Recipe | None]:
        """For each path of one weight, what a function that follows these rules gives it."""
        paths, layers = self.all_paths(path), range(layer_count(shape) * _names_layers(pattern))
        asked = [p for p in paths if any(_matches(pattern, p, i) for i in (None, *layers))]
        answers = {p: question.ask(p, shape) for p in asked}
        if len(set(answers.values())) > 1 and not any(self.ruling(p)[1] for p in paths):
            raise ValueError(
                f"The rule's function gives {' and '.join(map(repr, asked))} different recipes, "
                "but they are one weight. Give them the same, or let an earlier pattern decide, "
                f"as in {{{asked[0]!r}: None, '.*': function}}."
            )
        return dict.fromkeys(paths, answers[asked[0]]) | answers if asked else {}

    @property
    def needs_paths(self) -> bool:
        """Whether weights can differ in their recipes."""
        return any(p or isinstance(rule, _Question | _Answers) for p, rule in self.rules)

    def recipes_of(self, index: int) -> set[Recipe]:
        """All that one rule gives."""
        rule = self.rules[index][1]
        given = rule.by_path.values() if isinstance(rule, _Answers) else [rule]
        return {recipe for recipe in given if isinstance(recipe, Recipe)}

    def recipe_at(self, index: int, path: str) -> Recipe | None:
        """What one rule gives a path. An index past the last gives None."""
        rule = self.rules[index][1] if index < len(self.rules) else None
        assert not isinstance(rule, _Question)
        return rule.by_path.get(path) if isinstance(rule, _Answers) else rule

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

    @functools.cached_property
    def _spared_by_path(self) -> dict[str, str]:
        return dict(self.spared)

    def _matching(self, path: str, layer: int | None) -> Iterator[int]:
        for i, (pattern, rule) in enumerate(self.rules):
            if isinstance(rule, _Answers) and path not in rule.by_path:
                continue
            layers = self.all_paths(path) if layer is not None and _names_layers(pattern) else ()
            if _matches(pattern, path, None) or any(_matches(pattern, p, layer) for p in layers):
                yield i

    def _passes_over(self, index: int, path: str, layer: int | None) -> bool:
        pattern, _ = self.rules[index]
        if path not in self._spared_by_path or self.recipe_at(index, path) is None:
            return False
        return not any(
            _matches(pattern, p, layer) and not _matches(pattern, _without_its_name(p), layer)
            for p in self.all_paths(path)
        )

    def rule_index(self, path: str, layer: int | None = None) -> int:
        """Which rule decides for a parameter or a layer of it. It is past the last if none does."""
        deciding = (i for i in self._matching(path, layer) if not self._passes_over(i, path, layer))
        return next(deciding, len(self.rules))

    def why_none(self, path: str) -> str:
        """Why a path that some rule matches has no recipe."""
        kind = self._spared_by_path.get(path)
        is_spared = kind and self.rule_index(path) == len(self.rules)
        return f"it is {kind}, and no rule names it" if is_spared else "its rule is None"

    def deciding_path(self, path: str) -> str:
        """Of a weight's paths, the one that the earliest rule matches."""
        return min(self.all_paths(path), key=self.rule_index)

    def recipe_for(self, path: str, layer: int | None = None) -> Recipe | None:
        return self.recipe_at(self.rule_index(path, layer), path)

    def ruling(self, path: str, layer: int | None = None) -> tuple[Recipe | None, bool]:
        """The recipe, and whether a rule matches at all."""
        return self.recipe_for(path, layer), next(self._matching(path, layer), None) is not None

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
