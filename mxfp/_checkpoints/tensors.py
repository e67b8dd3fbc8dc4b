"""Reads safetensors files, a tensor or a part of one at a time.

The safetensors package cannot give NumPy its fp8 types, nor name the tensor that a damaged
file lacks, so the header is read here.
"""

import dataclasses
import io
import json
import math
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from mxfp._numerics.formats import E4M3, E5M2, E8M0

DTYPES: dict[str, Any] = {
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
_ALIGNMENT = 64  # JAX's CPU devices adopt a buffer that is aligned so, without a copy.
_SHORTEST_READ = 16  # Shorter runs of bytes are cut out of whole rows, to spare system calls.
_SLAB_BYTES = 2**20


def refuse(path: pathlib.Path, name: str, problem: str) -> NoReturn:
    raise ValueError(f"Cannot load tensor {name!r} of {path}: {problem}")


def _aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class File:
    """A file that stays open, so that it is still read whole if a save replaces it."""

    path: pathlib.Path
    stream: io.FileIO
    metadata: dict[str, str]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.stream.seek(offset)
        while buffer:
            if not (count := self.stream.readinto(buffer)):
                raise ValueError(f"{self.path} was truncated while it was read. Load it again.")
            buffer = buffer[count:]


class Shaped:
    """Stands in for an array that is not in memory."""

    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Entry(Shaped):
    """A tensor that is still on disk. Its `view`, `reshape` and `map` read nothing."""

    file: File
    name: str
    stored_dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    convert: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def dtype(self) -> np.dtype:
        if self.convert is None:
            return self.stored_dtype
        return self.convert(np.empty(0, self.stored_dtype)).dtype

    def view(self, dtype: Any) -> "Entry":
        return dataclasses.replace(self, stored_dtype=np.dtype(dtype))

    def reshape(self, shape: Sequence[int]) -> "Entry":
        assert math.prod(shape) == self.size
        return dataclasses.replace(self, shape=tuple(shape))

    def map(self, elementwise: Callable[[np.ndarray], np.ndarray]) -> "Entry":
        return dataclasses.replace(self, convert=elementwise)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        """Reads the part that some slices of step 1 select: `entry[()]` is all of it."""
        box = [range(n)[index[i]] if i < len(index) else range(n) for i, n in enumerate(self.shape)]
        data = self._read(box) if box else self.reshape((1,))._read([range(1)]).reshape(())
        return data if self.convert is None else np.asarray(self.convert(data))

    def _read(self, box: Sequence[range]) -> np.ndarray:
        result = _aligned_empty([len(r) for r in box], self.stored_dtype)
        if not result.size:
            return result
        strides = [math.prod(self.shape[i + 1 :]) * result.itemsize for i in range(self.ndim)]
        cut = max((i for i, r in enumerate(box) if len(r) < self.shape[i]), default=0)
        run = len(box[cut]) * strides[cut]  # The bytes that lie together in the file.
        if cut and run < _SHORTEST_READ:
            step = max(_SLAB_BYTES * len(box[cut]) // (result[0].nbytes * self.shape[cut]), 1)
            rest = [*box[1:cut], range(self.shape[cut]), *box[cut + 1 :]]
            wanted = (slice(None),) * cut + (slice(box[cut].start, box[cut].stop),)
            for i in range(0, len(result), step):
                result[i : i + step] = self._read([box[0][i : i + step], *rest])[wanted]
            return result
        starts = np.array([self.offset + box[cut].start * strides[cut]], np.int64)
        for rows, stride in zip(box[:cut], strides, strict=False):
            starts = np.add.outer(starts, np.arange(rows.start, rows.stop) * stride).ravel()
        buffer = result.reshape(-1).view(np.uint8).data
        for i, start in enumerate(starts):
            self.file.read_into(buffer[i * run : (i + 1) * run], int(start))
        return result

    def refuse(self, problem: str) -> NoReturn:
        refuse(self.file.path, self.name, problem)


def _entry(file: File, name: str, fields: Any, start: int, size: int) -> Entry:
    match fields:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(first), int(last)]} if (
            all(isinstance(n, int) and n >= 0 for n in (*shape, first))
        ):
            if kind not in DTYPES:
                refuse(file.path, name, f"its dtype {kind} is not one of {', '.join(DTYPES)}.")
            entry = Entry(file, name, np.dtype(DTYPES[kind]), tuple(shape), start + first)
        case _:
            problem = f"its header entry {fields!r} is malformed. Get the file again."
            refuse(file.path, name, problem)
    if last - first != entry.size * entry.dtype.itemsize:
        entry.refuse(f"{kind} {shape} does not fill {last - first} bytes. Get the file again.")
    if start + last > size:
        entry.refuse(
            f"it ends at byte {start + last}, but the file is truncated at {size}. Get it again."
        )
    return entry


def read_header(path: pathlib.Path, stream: io.FileIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """A file's tensors, each checked to lie within it, and its metadata."""
    size = os.fstat(stream.fileno()).st_size
    length = int.from_bytes(stream.read(8), "little")
    text = stream.read(length) if 8 + length <= size else b""
    header = parse_json(text, f"{path} is truncated, or is not a safetensors file")
    file = File(path, stream, header.pop("__metadata__", None) or {})
    entries = {name: _entry(file, name, f, 8 + length, size) for name, f in header.items()}
    return entries, file.metadata


def parse_json(text: bytes | str, problem: str) -> dict[str, Any]:
    try:
        table = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{problem} ({error}). Get it again.") from error
    if not isinstance(table, dict):
        raise ValueError(f"{problem}: it holds no JSON object. Get it again.")
    return table
