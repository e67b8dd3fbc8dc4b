"""Our own format: a tree's arrays as tensors, and its structure as JSON in the metadata.

A node is `[kind, contents]`. An array of a dtype that not every safetensors reader has is
stored as unsigned integers of its width.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._checkpoints import placing
from mxfp._checkpoints.folders import Checkpoint
from mxfp._checkpoints.tensors import refuse
from mxfp._checkpoints.writing import CODES, Stored, check_reachable
from mxfp._numerics.formats import Format
from mxfp._numerics.layout import LEAVES, misfit
from mxfp._numerics.qtensor import QTensor

VERSION = 1
_DEEPEST = 100  # Reading takes several of Python's 1000 frames for each level.
# Classes of higher layers, by their `saved_as`. Each has `to_saved` and `from_saved`.
_CLASSES = {"kv_cache": "mxfp.attention:KVCache", "kv_pages": "mxfp.attention:KVPages"}


def _join(path: str, key: str | int) -> str:
    return f"{path}/{key}" if path else str(key)


def _describe_array(x: Any, path: str, tensors: dict[str, Stored]) -> list[Any]:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return [
            "key",
            [str(jax.random.key_impl(x)), describe(jax.random.key_data(x), path, tensors)],
        ]
    check_reachable(path, x)
    name, dtype = path, x.dtype.newbyteorder("=")
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.kind != "m"  # NumPy counts durations.
    if not (is_number or dtype.kind == "b") or dtype.itemsize > 8:
        raise TypeError(
            f"Cannot save {path!r}: its dtype {dtype} is no number of at most 64 bits. "
            "Convert or drop it."
        )
    while name in tensors or name in ("", "__metadata__"):  # Keys may hold slashes themselves.
        name += "'"
    is_common = dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64", "bfloat16")
    tensors[name] = Stored(x, CODES[dtype] if is_common else f"U{8 * dtype.itemsize}")
    return ["array", [name, x.dtype.name]]


def _flaw(q: QTensor, remedy: str) -> str | None:
    """What keeps `q` from being saved or loaded, if anything does."""
    if q.format.scale == "e4m3" and q.tensor_scale is None:
        return f"its tensor scale is missing. {remedy}"
    return misfit(q, remedy)


def describe(node: Any, path: str, tensors: dict[str, Stored], depth: int = 0) -> list[Any]:
    """The structure of `node`. Its arrays are added to `tensors`."""
    if depth >= _DEEPEST and isinstance(node, Mapping | list | tuple):
        raise ValueError(
            f"Cannot save '{path[:40]}...': a tree may be {_DEEPEST} levels deep, and this one is "
            "deeper or holds itself. Flatten it."
        )

    def child(key: Any, value: Any) -> list[Any]:
        if not isinstance(key, str | int):
            raise TypeError(f"Cannot save {path!r}: its key {key!r} is no str or int. Convert it.")
        return describe(value, _join(path, key), tensors, depth + 1)

    if isinstance(node, QTensor):
        if problem := _flaw(node, "Save its leaves as plain arrays."):
            raise ValueError(f"Cannot save {path!r}, a malformed QTensor: {problem}")
        fields = {"format": dataclasses.astuple(node.format), "dtype": np.dtype(node.dtype).name}
        fields |= {name: getattr(node, name) for name in ("axis", "pad", "cross_axis")}
        return ["qtensor", fields | {name: child(name, getattr(node, name)) for name in LEAVES}]
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _describe_array(node, path, tensors)
    if (kind := getattr(type(node), "saved_as", None)) in _CLASSES:
        return [kind, describe(node.to_saved(), path, tensors)]
    if isinstance(node, Mapping):
        return ["dict", [[key, child(key, value)] for key, value in node.items()]]
    if type(node) in (list, tuple):
        return [type(node).__name__, [child(i, value) for i, value in enumerate(node)]]
    if isinstance(node, int | float | str | None):
        return ["value", node]
    raise TypeError(
        f"Cannot save {path!r}, a {type(node).__name__}: a tree is made of dicts, lists, tuples, "
        "arrays, QTensors, KVCaches, KVPages and scalars. Convert it, as nnx.to_pure_dict does "
        "NNX state."
    )


def _on_disk(node: Any, checkpoint: Checkpoint) -> Any:
    """The Entry, or the QTensor of them, that `node` describes."""
    path, entries = checkpoint.path, checkpoint.entries
    match node:
        case ["value", None]:
            return None
        case ["array", [str(name), str(dtype)]]:
            if name not in entries or entries[name].dtype.itemsize != np.dtype(dtype).itemsize:
                refuse(path, name, f"it is missing, or is not {dtype}. Save the file again.")
            return entries[name].view(dtype)
        case ["qtensor", {"format": [element, block, scale], "values": [_, [name, _]]} as fields]:
            format = Format(element, tuple(block) if isinstance(block, list) else block, scale)
            fields = {"zero_points": ["value", None]} | fields  # Not every file has the field.
            values, scales, outer, zeros = (_on_disk(fields[leaf], checkpoint) for leaf in LEAVES)
            rest = fields["axis"], np.dtype(fields["dtype"]), fields["pad"], fields["cross_axis"]
            q = QTensor(values, scales, outer, format, *rest, zeros)
            if problem := _flaw(q, "Save the file again."):
                refuse(path, name, problem)
            return q
    raise ValueError(f"The metadata of {path} is damaged at {str(node)[:200]}. Save it again.")


def rebuild(
    node: Any, path: str, checkpoint: Checkpoint, shardings: placing.Shardings | None
) -> Any:
    """Inverts `describe`."""

    def child(key: Any, value: Any) -> Any:
        return rebuild(value, _join(path, key), checkpoint, shardings)

    match node:
        case ["value", value]:
            return value
        case ["list" | "tuple" as kind, [*items]]:
            return (list if kind == "list" else tuple)(child(i, x) for i, x in enumerate(items))
        case ["dict", [*pairs]]:
            return {key: child(key, value) for key, value in pairs}
        case [str(kind), ["dict", _] as fields] if kind in _CLASSES:
            saved = rebuild(fields, path, checkpoint, shardings)
            return pkgutil.resolve_name(_CLASSES[kind]).from_saved(**saved)
        case ["key", [str(impl), data]]:
            x = _on_disk(data, checkpoint)
            data = placing.read(path, x, placing.sharding_for(shardings, path, x.shape[:-1]))
            return jax.random.wrap_key_data(data, impl=impl)
    x = _on_disk(node, checkpoint)
    return placing.read(path, x, placing.sharding_for(shardings, path, x.shape))
