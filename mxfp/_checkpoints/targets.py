"""Patterns that tell a reader which layers have which scheme.

Readers match them against their own names for the layers, which have other prefixes than the
checkpoint's, and sometimes other words. So a pattern says as little as tells its layers from the
rest: `model.layers.3.mlp.up_proj` may be "anything in a numbered layer".
"""

import collections
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from mxfp._checkpoints.experts import EXPERT

Kind = TypeVar("Kind", bound=Hashable)
_ANY_PREFIX, _ANY_LAYER, _ANY_REST = r"(\D[^.]*\.)*", r"\d+", r"\..*"


class _Pattern(NamedTuple):
    """The words before a layer's number, and regular expressions for it and for what follows."""

    stack: tuple[str, ...]
    layer: str
    rest: str


def _split(name: str) -> tuple[tuple[str, ...], str]:
    """The words before the first number, or else before the last word, and the rest."""
    words = name.split(".")
    first = next((i for i, word in enumerate(words) if word[:1].isdigit()), -1)
    return tuple(words[:first]), ".".join(words[first:])


def _candidates(name: str) -> list[_Pattern]:
    """Patterns that match `name`, from the widest to the narrowest."""
    stack, tail = _split(name)
    layer, dot, rest = tail.partition(".")
    if not (dot and layer.isdecimal()):
        return [_Pattern(stack, "", re.escape(tail))]
    exact = re.escape(dot + rest)
    # Readers fuse a layer's experts, and each has its own names for their matrices.
    wide = r"\.(.*\.)?experts\.\d.*" if EXPERT.search(rest) else _ANY_REST
    return [_Pattern(stack, n, rest) for rest in (wide, exact) for n in (_ANY_LAYER, layer)]


def _telling_apart(stack: tuple[str, ...], others: Iterable[tuple[str, ...]]) -> str:
    """What must stand before a layer's number, for it to be in `stack` and not in the `others`."""
    conditions = dict[str, None]()
    for other in others:
        # Readers add and drop the word "model" freely.
        own = [("=", word) for word in stack if word not in (*other, "model")]
        theirs = [("!", word) for word in other if word not in (*stack, "model")]
        if not own + theirs:
            return "".join(rf"{re.escape(word)}\." for word in stack)
        sign, word = (own + theirs)[0]
        conditions[rf"(?{sign}{_ANY_PREFIX}{re.escape(word)}\.)"] = None
    return "".join(conditions) + _ANY_PREFIX


def patterns(kinds: Mapping[str, Kind]) -> dict[Kind, list[str]]:
    """For each kind of layer, targets that match the names of that kind, and no other's."""
    candidates = {name: _candidates(name) for name in kinds}
    stacks, covered = collections.defaultdict(list), collections.defaultdict(set)
    for name, kind in kinds.items():
        stack, tail = _split(name)
        stacks[stack].append((tail, kind))
        for pattern in candidates[name]:
            covered[pattern].add(kind)
            covered[pattern._replace(rest=_ANY_REST)].add(kind)  # Experts are in their layer too.
    layers = collections.defaultdict[tuple[Kind, tuple[str, ...], str], dict[str, None]](dict)
    for name, kind in kinds.items():
        stack, layer, rest = next(p for p in candidates[name] if len(covered[p]) == 1)
        layers[kind, stack, rest][layer] = None
    targets = collections.defaultdict[Kind, dict[str, None]](dict)
    for (kind, stack, rest), numbers in layers.items():
        tail = ("({})" if len(numbers) > 1 else "{}").format("|".join(numbers)) + rest
        rivals = (
            other
            for other, members in stacks.items()
            if other != stack and any(k != kind and re.fullmatch(tail, t) for t, k in members)
        )
        targets[kind][f"re:{_telling_apart(stack, rivals)}{tail}$"] = None
    return {kind: list(found) for kind, found in targets.items()}
