"""Our own format: a tree's arrays as tensors, and its structure as JSON in the metadata.

A node is `[kind, contents]`. An array of a dtype that not every safetensors reader has is
stored as unsigned integers of its width.
"""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints.tensors import Entry, refuse
from mxfp._numerics.formats import SCALE_DTYPES, Format, element_of
from mxfp._numerics.qtensor import QTensor, blocks_of

VERSION = 1
_LEAVES = ("values", "scales", "tensor_scale")


def _describe_array(x: Any, path: str, tensors: dict[str, np.ndarray]) -> list[Any]:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return [
            "key",
            [str(jax.random.key_impl(x)), describe(jax.random.key_data(x), path, tensors)],
        ]
    x, name = np.asarray(x), path
    if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
        raise TypeError(
            f"Cannot save {path!r}: its dtype {x.dtype} is no number. Convert or drop it."
        )
    x = np.asarray(x, x.dtype.newbyteorder("="), order="C")
    while name in tensors or name in ("", "__metadata__"):  # Keys may hold slashes themselves.
        name += "'"
    is_common = x.dtype.kind in "biu" or x.dtype.name in (
        "float16",
        "float32",
        "float64",
        "bfloat16",
    )
    tensors[name] = x if is_common else x.view(f"uint{8 * x.dtype.itemsize}")
    return ["array", [name, x.dtype.name]]


def describe(node: Any, path: str, tensors: dict[str, np.ndarray]) -> list[Any]:
    """The structure of `node`. Its arrays are added to `tensors`."""

    def child(key: Any, value: Any) -> list[Any]:
        if not isinstance(key, str | int):
            raise TypeError(f"Cannot save {path!r}: its key {key!r} is no str or int. Convert it.")
        return describe(value, f"{path}/{key}" if path else str(key), tensors)

    if isinstance(node, QTensor):
        fields = {"format": dataclasses.astuple(node.format), "dtype": np.dtype(node.dtype).name}
        fields |= {name: getattr(node, name) for name in ("axis", "pad", "cross_axis")}
        return ["qtensor", fields | {name: child(name, getattr(node, name)) for name in _LEAVES}]
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _describe_array(node, path, tensors)
    if isinstance(node, Mapping):
        return ["dict", [[key, child(key, value)] for key, value in node.items()]]
    if type(node) in (list, tuple):
        return [type(node).__name__, [child(i, value) for i, value in enumerate(node)]]
    if isinstance(node, int | float | str | None):
        return ["value", node]
    raise TypeError(
        f"Cannot save {path!r}, a {type(node).__name__}: a tree is made of dicts, lists, tuples, "
        "arrays, QTensors and scalars. Convert it, as nnx.to_pure_dict does NNX state."
    )


def to_device(x: np.ndarray) -> Any:
    """A JAX array, unless JAX would narrow its 64 bits."""
    return jnp.asarray(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x


def checked(q: QTensor, path: pathlib.Path, name: str) -> QTensor:
    """`q`, once its leaves are seen to fit each other."""
    dtypes = element_of(q.format).storage, SCALE_DTYPES[q.format.scale]
    if (q.values.dtype, q.scales.dtype) != dtypes or not q.scales.ndim == q.ndim >= -q.axis > 0:
        found = (f"{x.dtype}{list(x.shape)}" for x in (q.values, q.scales))
        refuse(path, name, f"values and scales of {' and '.join(found)} are no {q.format} tensor.")
    blocks = tuple(map(ceil_div, q.shape, blocks_of(q)))
    broadcasts = [q.tensor_scale] if q.format.scale == "e4m3" else []
    if q.format.block == "tensor":
        broadcasts += [q.scales]
    elif q.scales.shape != blocks and q.size:
        refuse(
            path,
            name,
            f"{q.format} {q.shape} needs scales of shape {blocks}, not {q.scales.shape}.",
        )
    for x in broadcasts:
        if (
            x is None
            or x.ndim != q.ndim
            or any(n not in (1, m) for n, m in zip(x.shape, blocks, strict=True))
        ):
            refuse(path, name, f"its tensor scale is missing, or does not fit the shape {q.shape}.")
    return q


def rebuild(node: Any, path: pathlib.Path, entries: Mapping[str, Entry]) -> Any:
    """Inverts `describe`."""
    match node:
        case ["value", value]:
            return value
        case ["list" | "tuple" as kind, [*items]]:
            return (list if kind == "list" else tuple)(rebuild(x, path, entries) for x in items)
        case ["dict", [*pairs]]:
            return {key: rebuild(value, path, entries) for key, value in pairs}
        case ["key", [str(impl), data]]:
            return jax.random.wrap_key_data(rebuild(data, path, entries), impl=impl)
        case ["array", [str(name), str(dtype)]]:
            if name not in entries or entries[name].dtype.itemsize != np.dtype(dtype).itemsize:
                refuse(path, name, f"it is missing, or is not {dtype}. Save the file again.")
            return to_device(entries[name].read().view(dtype))
        case ["qtensor", {"format": [element, block, scale], "values": [_, [name, _]]} as fields]:
            format = Format(element, tuple(block) if isinstance(block, list) else block, scale)
            values, scales, outer = (rebuild(fields[leaf], path, entries) for leaf in _LEAVES)
            rest = fields["axis"], np.dtype(fields["dtype"]), fields["pad"], fields["cross_axis"]
            return checked(QTensor(values, scales, outer, format, *rest), path, name)
    raise ValueError(f"The metadata of {path} is damaged at {str(node)[:200]}. Save it again.")
