"""Reads safetensors files a tensor at a time.

The safetensors package cannot give NumPy its fp8 types, nor name the tensor that a damaged
file lacks, so the header is read here.
"""

import dataclasses
import json
import math
import pathlib
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from mxfp._numerics.formats import E4M3, E5M2, E8M0

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def refuse(path: pathlib.Path, name: str, problem: str) -> NoReturn:
    raise ValueError(f"Cannot load tensor {name!r} of {path}: {problem}")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor that is still on disk."""

    path: pathlib.Path
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def read(self) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset)
        return data.view(self.dtype).reshape(self.shape)

    def refuse(self, problem: str) -> NoReturn:
        refuse(self.path, self.name, problem)


def _entry(path: pathlib.Path, name: str, fields: Any, start: int, size: int) -> Entry:
    match fields:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(first), int(last)]} if (
            all(isinstance(n, int) and n >= 0 for n in (*shape, first))
        ):
            if kind not in _DTYPES:
                refuse(path, name, f"its dtype {kind} is not one of {', '.join(_DTYPES)}.")
            entry = Entry(path, name, np.dtype(_DTYPES[kind]), tuple(shape), start + first)
        case _:
            refuse(path, name, f"its header entry {fields!r} is malformed. Get the file again.")
    if last - first != math.prod(shape) * entry.dtype.itemsize:
        entry.refuse(f"{kind} {shape} does not fill {last - first} bytes. Get the file again.")
    if start + last > size:
        entry.refuse(
            f"it ends at byte {start + last}, but the file is truncated at {size}. Get it again."
        )
    return entry


def read_header(path: pathlib.Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """A file's tensors, each checked to lie within it, and its metadata."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if 8 + length <= size else b""
    header = parse_json(text, f"{path} is truncated, or is not a safetensors file")
    metadata = header.pop("__metadata__", None) or {}
    return {name: _entry(path, name, f, 8 + length, size) for name, f in header.items()}, metadata


def parse_json(text: bytes | str, problem: str) -> dict[str, Any]:
    try:
        table = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{problem} ({error}). Get it again.") from error
    if not isinstance(table, dict):
        raise ValueError(f"{problem}: it holds no JSON object. Get it again.")
    return table
