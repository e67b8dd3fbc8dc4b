"""Finds the files of a checkpoint, and opens one whole version of them."""

import contextlib
import dataclasses
import fnmatch
import io
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mxfp._checkpoints import atomic
from mxfp._checkpoints.tensors import Entry, parse_json, read_header, refuse

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
VERSION_KEY = "mxfp.version"
CONFIGS = (
    "config.json",
    "hf_quant_config.json",
    "params.json",
    "quantize_config.json",
    "quant_config.json",
)
_ATTEMPTS = 100


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The tensors at `path`, the metadata if it is one file, and the configs beside it."""

    path: pathlib.Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    configs: dict[str, dict[str, Any]]


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), f"{path} is not valid JSON")


def _find(folder: pathlib.Path, files: Mapping[str, pathlib.Path]) -> str:
    visible = [name for name in files if not name.startswith("._")]  # As macOS leaves them.
    for pattern in (INDEX, SINGLE, "*.safetensors.index.json", "*.safetensors"):
        if len(found := fnmatch.filter(visible, pattern)) == 1:
            break
    else:
        raise ValueError(
            f"{folder} has no index, and {len(found)} safetensors files. Name the file to load."
        )
    part = re.search(r"(\d+)-of-(\d+)\.safetensors$", found[0])
    if part and not int(part[1]) == int(part[2]) <= 1:
        raise ValueError(
            f"{folder} has only {found[0]}, which is one shard of a model. Download the others "
            "and the index, or name this file to load it alone."
        )
    return found[0]


def _places(index: pathlib.Path) -> dict[str, str]:
    """The file of each tensor. It may be a link, as in the hub's cache, but not a way out."""
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(
            f"{index} has no weight_map, which says where each tensor is. Get it again."
        )
    for tensor, name in places.items():
        relative = pathlib.PureWindowsPath(str(name))  # This kind splits at both kinds of slash.
        if not isinstance(name, str) or relative.anchor or ".." in relative.parts:
            raise ValueError(
                f"{index} puts tensor {tensor!r} in {name!r}, which is outside its folder."
            )
    return places


def _open(
    path: pathlib.Path, files: Mapping[str, pathlib.Path], stack: contextlib.ExitStack
) -> Checkpoint:
    folder = path if path.is_dir() else path.parent

    def locate(name: str) -> pathlib.Path:
        return files.get(name, folder / name)

    def header(name: str) -> tuple[dict[str, Entry], dict[str, str]]:
        return read_header(folder / name, stack.enter_context(io.FileIO(locate(name))))

    name = _find(folder, files) if path == folder else path.name
    if name.endswith(".json"):
        places, entries, metadata, headers = _places(locate(name)), {}, dict[str, str](), {}
        if path == folder and SINGLE in files and SINGLE not in places.values():
            raise ValueError(
                f"{folder} has both {SINGLE} and {name}, which lists other files, so one of them "
                "is left from another save. Delete that one, or name the one to load."
            )
        for tensor, shard in places.items():
            if shard not in headers and not locate(shard).is_file():
                raise ValueError(
                    f"{folder / name} puts tensor {tensor!r} in {shard!r}, which is missing. "
                    "Download it."
                )
            if shard not in headers:
                headers[shard] = header(shard)[0]
            if tensor not in headers[shard]:
                problem = f"{name} lists it, but the file lacks it. Get both again."
                refuse(folder / shard, tensor, problem)
            entries[tensor] = headers[shard][tensor]
    else:
        entries, metadata = header(name)
    wanted = () if VERSION_KEY in metadata else CONFIGS
    configs = {config: _read_json(locate(config)) for config in wanted if locate(config).is_file()}
    return Checkpoint(folder / name, entries, metadata, configs)


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[Checkpoint]:
    """Opens every file at once, and again if an export replaced some of them meanwhile."""
    folder = path if path.is_dir() else path.parent
    if path != folder and not atomic.is_model_file(path.name):  # No export touches it.
        with contextlib.ExitStack() as stack:
            yield _open(path, {}, stack)
        return
    for _ in range(_ATTEMPTS):
        before = atomic.version(folder)
        with contextlib.ExitStack() as stack:
            try:
                checkpoint = _open(path, atomic.listing(folder), stack)
            except (OSError, ValueError):
                if atomic.version(folder) == before:
                    raise
                continue
            if VERSION_KEY in checkpoint.metadata or atomic.version(folder) == before:
                yield checkpoint
                return
    raise ValueError(f"{folder} changed {_ATTEMPTS} times while it was opened. Load it later.")
