"""Helpers for pytrees."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax


def static(**kwargs: Any) -> Any:
    """A dataclass field that belongs to the tree's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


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
