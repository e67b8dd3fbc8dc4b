"""Lends a caller's own containers to a traced call, and carries what it stores in them back out.

JAX would pass copies, with sorted dicts, and whatever the call wrote to them would be lost.
"""

import collections
import contextlib
import dataclasses
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})
_CONTAINERS = (dict, list, collections.deque)


@dataclasses.dataclass(frozen=True, slots=True)
class _Placeholder:
    """It stands for a traced value, from the end of the trace until that value is computed."""

    index: int


def is_nnx_object(x: Any) -> bool:
    """This does not import Flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def _is_traced(x: Any) -> bool:
    """Whether `x` belongs to one trace, and cannot be used in another as it is."""
    return isinstance(x, jax.core.Tracer | _Placeholder) or is_nnx_object(x)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _refill(container: Any, entries: Sequence[tuple[Any, Any]]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(entries))
    else:
        container.extend(x for _, x in entries)


def _storage(x: Any) -> list[Any]:
    """The containers in which `x` keeps its items and its attributes."""
    items = [x] if isinstance(x, _CONTAINERS) else []
    is_code = callable(x) or isinstance(x, types.ModuleType)
    return items if is_code or not hasattr(x, "__dict__") else [*items, vars(x)]


class _Substitution:
    """Replaces traced values in place. An immutable pytree is rebuilt, but only if it changes.

    Attributes:
      containers: all that it has come across.
    """

    def __init__(self, replace: Callable[[Any], Any]):
        self._replace, self.containers = replace, list[Any]()
        self._seen: dict[int, tuple[Any, Any]] = {}  # An entry keeps its object's id in use.

    def __call__(self, root: Any) -> Any:
        root = self._visit_once(root)
        for container in self.containers:  # The list grows meanwhile.
            for key, x in _entries(container):
                if type(x) not in _SCALARS and (new := self._visit_once(x)) is not x:
                    container[key] = new
        return root

    def _visit_once(self, x: Any) -> Any:
        if id(x) not in self._seen:
            self._seen[id(x)] = x, self._visit(x)
        return self._seen[id(x)][1]

    def _visit(self, x: Any) -> Any:
        if _is_traced(x):
            return self._replace(x)
        if isinstance(x, jax.Array | jax.Ref):
            return x
        if storage := _storage(x):
            self.containers += storage
            return x
        if not (isinstance(x, tuple) or jax.tree_util.is_tree_node(type(x))):
            return x
        children, node = jax.tree.flatten(x, lambda child: child is not x)
        new = [child if child is x else self._visit_once(child) for child in children]
        return x if all(map(operator.is_, new, children)) else jax.tree.unflatten(node, new)


def _survey(root: Any) -> tuple[dict[int, Any], list[Any]]:
    """The traced values in `root`, by their ids, and its containers."""
    found: dict[int, Any] = {}
    (walk := _Substitution(lambda x: found.setdefault(id(x), x)))(root)
    return found, walk.containers


class Arguments:
    """The arguments of one call, apart from its parameters.

    Attributes:
      nnx_objects: the modules and Variables among them.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]):
        self._given = tuple(args), kwargs
        self._traced, containers = _survey(self._given)
        self._before = [(container, _entries(container)) for container in containers]
        self.nnx_objects = list(filter(is_nnx_object, self._traced.values()))

    def call(self, fn: Callable[..., Any], params: Any, copies: Sequence[Any] = ()) -> list[Any]:
        """Calls `fn` within a trace, and gives the traced values that it has returned or stored.

        `copies` stand in for `nnx_objects`.
        """
        copy_of = dict(zip(map(id, self.nnx_objects), copies, strict=True))
        values: list[Any] = []

        def take(x: Any) -> Any:
            has_escaped = isinstance(x, jax.core.Tracer) and not x._trace.is_valid()
            if id(x) in self._traced or has_escaped:
                return x
            values.append(x)
            return _Placeholder(len(values) - 1)

        with self.restored_on_error():
            given = self._given
            if copies:
                given = _Substitution(lambda x: copy_of.get(id(x), x))(given)
            self._outcome = _Substitution(take)((fn(params, *given[0], **given[1]), given))
        return values

    def result(self, values: Sequence[Any]) -> Any:
        """What `fn` returned. It and the arguments get `values` in place of the traced ones."""

        def put(x: Any) -> Any:
            return values[x.index] if isinstance(x, _Placeholder) else x

        return _Substitution(put)(self._outcome)[0]

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """A trace that fails computes nothing, so a container that it wrote to is put back."""
        try:
            yield
        except BaseException:
            for container, before in self._before:
                old = {id(x) for _, x in before}
                found, _ = _survey([x for _, x in _entries(container) if id(x) not in old])
                if found.keys() - self._traced.keys():
                    _refill(container, before)
            raise
