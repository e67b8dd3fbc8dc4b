"""Digests that differ for calls that may compile differently, and are the same in every process."""

import dataclasses
import enum
import hashlib
import importlib.util
import pathlib
import types
from types import EllipsisType
from typing import Any

import jax
import numpy as np

_PACKAGES = "mxfp", "mxfp.rope", "mxfp.attention"  # An editable install keeps them apart.
_WITH_AN_EXACT_REPR = int | float | str | np.generic | np.dtype | enum.Enum | EllipsisType | None


def _digest_of_the_source() -> str:
    files = {
        (*spec.name.split("."), *path.relative_to(folder).parts): path
        for spec in filter(None, map(importlib.util.find_spec, _PACKAGES))
        for folder in map(pathlib.Path, spec.submodule_search_locations or ())
        for path in filter(pathlib.Path.is_file, folder.rglob("*.py"))
    }
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(repr(name).encode() + path.read_bytes())
    return digest.hexdigest()


# Read on import, since an upgrade may replace the files while this process runs the old code.
_VERSIONS = _digest_of_the_source(), jax.__version__


def _contents(x: Any) -> Any:
    """All that `x` holds. A `repr` may leave things out, or show an address."""
    if isinstance(x, _WITH_AN_EXACT_REPR | type):
        return x
    parts: Any
    if hasattr(x, "fingerprint"):
        parts = [x.fingerprint]
    elif isinstance(x, types.FunctionType) and "<" not in x.__qualname__:  # It closes over nothing.
        parts = x.__module__, x.__qualname__
    elif dataclasses.is_dataclass(x):
        parts = [getattr(x, field.name) for field in dataclasses.fields(x)]
    elif isinstance(x, jax.P):
        parts = x.partitions, x.unreduced, x.reduced
    elif isinstance(x, jax.ShapeDtypeStruct):
        parts = x.shape, x.dtype
    elif isinstance(x, jax.tree_util.PyTreeDef):
        parts = x.node_data(), x.children()
    elif isinstance(x, tuple | list):
        parts = x
    elif isinstance(x, frozenset):
        parts = sorted(repr(_contents(item)) for item in x)
    else:
        raise TypeError(f"A {type(x).__name__} has no fingerprint. Give it that attribute.")
    return type(x), *map(_contents, parts)


def fingerprint(*values: Any) -> str:
    """Of these values, and of the code that reads them."""
    return hashlib.sha256(repr(_contents((_VERSIONS, values))).encode()).hexdigest()[:32]
