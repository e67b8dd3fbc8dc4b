"""Helpers for pytrees."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax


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


def replaced(leaves: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


def trace_abstractly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Traces a call in which arrays may be ShapeDtypeStructs. NNX state is copied, not updated."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    abstract = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def call(*values: Any) -> None:
        args, kwargs = jax.tree.unflatten(tree, replaced(leaves, abstract, values))
        fn(*args, **kwargs)

    jax.eval_shape(call, *(leaves[i] for i in abstract))
