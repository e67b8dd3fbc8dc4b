"""Writes safetensors files, a tensor at a time.

The safetensors package needs every tensor in host memory at once.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from mxfp._checkpoints.tensors import DTYPES, Shaped

CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}


class Stored(NamedTuple):
    """An array, on any devices, and the safetensors dtype that its bytes are labelled with."""

    array: Any
    code: str

    @property
    def nbytes(self) -> int:
        return self.array.size * self.array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Deferred(Shaped):
    """An array that is made when it is written, so that no model is doubled in memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.make().reshape(self.shape), dtype)


def check_reachable(name: str, x: Any) -> None:
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(
            f"Cannot write {name!r}: some of its shards belong to other processes. Save it with "
            "Orbax, which takes QTensors, or gather it with multihost_utils.process_allgather."
        )


def to_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array):
        # An array keeps its host copy for as long as it lives, so a short-lived one is read.
        x = jax.device_put(x.addressable_data(0) if x.is_fully_replicated else x, may_alias=False)
    return np.asarray(x, x.dtype.newbyteorder("="), order="C")


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write(file: BinaryIO, tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].array.dtype.itemsize)  # Aligns them.
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        x, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": x.code, "shape": x.array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(to_host(tensors[name].array).reshape(-1).view(np.uint8).data)
    flush(file)
