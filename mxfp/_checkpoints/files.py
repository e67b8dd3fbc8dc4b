"""`save` and `load`."""

import json
import os
import pathlib
import uuid
from typing import Any

import numpy as np
import safetensors.numpy

from mxfp._checkpoints import published, trees
from mxfp._checkpoints.tensors import Entry, parse_json, read_header, refuse

_VERSION_KEY, _TREE_KEY = "mxfp.version", "mxfp.tree"


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes nested dicts, lists and tuples of arrays, QTensors and scalars as safetensors.

    `load` gives back the same bits. The old file stays whole until the new one is.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.safetensors")
    ...     mxfp.save(path, {"w": mxfp.quantize(jnp.ones((4, 64)), "mxfp4"), "step": 3})
    ...     mxfp.load(path)["w"]
    QTensor(mxfp4, float32[4,64], axis=-1)
    """
    path, tensors = pathlib.Path(path).resolve(), dict[str, np.ndarray]()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}. Name a file, in a folder that exists.")
    structure = json.dumps({"tree": trees.describe(tree, "", tensors)})
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        safetensors.numpy.save_file(
            tensors, partial, {_VERSION_KEY: str(trees.VERSION), _TREE_KEY: structure}
        )
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), f"{path} is not valid JSON")


def _read_index(index: pathlib.Path) -> dict[str, Entry]:
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(
            f"{index} has no weight_map, which says where each tensor is. Get it again."
        )
    paths = {tensor: published.shard_path(index, tensor, name) for tensor, name in places.items()}
    headers = {path: read_header(path)[0] for path in dict.fromkeys(paths.values())}
    for tensor, path in paths.items():
        if tensor not in headers[path]:
            refuse(path, tensor, f"{index.name} lists it, but the file lacks it. Get both again.")
    unlisted = {name: entry for header in headers.values() for name, entry in header.items()}
    return unlisted | {tensor: headers[path][tensor] for tensor, path in paths.items()}


def _find(folder: pathlib.Path) -> pathlib.Path:
    for pattern in (
        "model.safetensors.index.json",
        "model.safetensors",
        "*.safetensors.index.json",
        "*.safetensors",
    ):
        if len(found := sorted(folder.glob(pattern))) == 1:
            return found[0]
    raise ValueError(
        f"{folder} has no index, and {len(found)} safetensors files. Name the file to load."
    )


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote, or a Hugging Face checkpoint, one tensor at a time.

    Args:
      path: a safetensors file, an index of shards, or a folder that holds one.

    Returns:
      The saved tree. For a checkpoint, a flat dict, in which a quantized matrix [out, in] is a
      QTensor under `...weight`, still packed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mxfp.save(f"{folder}/model.safetensors", {"w": [mxfp.quantize(jnp.ones(64))]})
    ...     mxfp.load(folder)
    {'w': [QTensor(mxfp8, float32[64], axis=-1)]}
    """
    path = pathlib.Path(path)
    path = _find(path) if path.is_dir() else path
    entries, metadata = (_read_index(path), {}) if path.suffix == ".json" else read_header(path)
    if _VERSION_KEY not in metadata:
        config = path.with_name("config.json")
        return published.Reader(entries, _read_json(config) if config.is_file() else {}).read()
    if (version := metadata[_VERSION_KEY]) != str(trees.VERSION):
        problem = f"the file is in version {version} of the format, and this is {trees.VERSION}."
        refuse(path, next(iter(entries), ""), f"{problem} Upgrade mxfp-jax.")
    structure = parse_json(metadata.get(_TREE_KEY, ""), f"The metadata of {path} is damaged")
    return trees.rebuild(structure.get("tree"), path, entries)
