"""Helpers for pytrees."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np


def static(**kwargs: Any) -> Any:
    """A dataclass field that belongs to the tree's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclasses.dataclass(frozen=True)
class Types:
    """The shapes and dtypes of a pytree's leaves. Unlike the pytree, this is hashable."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Any) -> "Types":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


def reorder(mapping: dict[Any, Any], keys: Iterable[Any]) -> None:
    """Gives those of `keys` that `mapping` has that order, in place."""
    for key in keys:
        if key in mapping:
            mapping[key] = mapping.pop(key)


def _dicts_in(tree: Any) -> list[dict[Any, Any]]:
    found: list[dict[Any, Any]] = []

    def note(x: Any) -> bool:
        found.extend([x] if isinstance(x, dict) else [])
        return False

    jax.tree.leaves(tree, note)
    return found


@dataclasses.dataclass(frozen=True)
class KeyOrder:
    """The order of each dict in a pytree. JAX sorts the keys whenever it rebuilds one."""

    keys: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, tree: Any) -> "KeyOrder":
        return cls(tuple(map(tuple, _dicts_in(tree))))

    def restore(self, rebuilt: Any) -> Any:
        for mapping, keys in zip(_dicts_in(rebuilt), self.keys, strict=True):
            reorder(mapping, keys)
        return rebuilt


def has_symbolic_sizes(tree: Any) -> bool:
    """Whether it is being exported for any size."""
    return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(tree) for n in x.shape)


def replaced(leaves: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


def trace_abstractly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The jaxpr of a call whose arrays may be ShapeDtypeStructs. NNX state is not updated."""
    (leaves, tree), order = jax.tree.flatten((args, kwargs)), KeyOrder.of((args, kwargs))
    abstract = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def call(*values: Any) -> list[Any]:
        args, kwargs = order.restore(jax.tree.unflatten(tree, replaced(leaves, abstract, values)))
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, jax.core.Tracer)]

    return jax.make_jaxpr(call)(*(leaves[i] for i in abstract))


def jit_over_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with every leaf that is no array static. Keyword arguments are donated."""

    @jax.jit(static_argnums=0, donate_argnums=2)
    def run(structure: Any, arrays: list[jax.Array], state: dict[str, Any]) -> Any:
        tree, order, others, places = structure
        args = order.restore(jax.tree.unflatten(tree, replaced(others, places, arrays)))
        return fn(*args, **state)

    def call(*args: Any, **state: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        places = tuple(i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray))
        others = tuple(replaced(leaves, places, [None] * len(places)))
        return run((tree, KeyOrder.of(args), others, places), [leaves[i] for i in places], state)

    return call
