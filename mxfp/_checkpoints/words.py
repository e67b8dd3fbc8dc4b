"""Integer codes that checkpoints pack into int32 words, read and written a part at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints.tensors import Entry, Shaped

WORD_BITS = 32


def split_words(words: np.ndarray, bits: int) -> np.ndarray:
    """The uint8 codes of each word, along a new last axis. The earliest has the lowest bits."""
    bytes_ = np.ascontiguousarray(words)[..., None].view(np.uint8)
    if bits == 8:
        return bytes_
    return np.stack([bytes_ & 15, bytes_ >> 4], -1).reshape(*words.shape, 8)


def pair_nibbles(codes: np.ndarray) -> np.ndarray:
    """4-bit codes along the last axis, two to a byte."""
    codes = _padded(codes, 2)
    return codes[..., ::2] | codes[..., 1::2] << 4


def as_words(bytes_: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_padded(bytes_, 4)).view(np.int32)


def _padded(x: np.ndarray, multiple: int) -> np.ndarray:
    missing = -x.shape[-1] % multiple
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


@dataclasses.dataclass(frozen=True)
class Recoded(Shaped):
    """A tensor on disk, seen in another layout. As of an Entry, only the part asked for is read.

    Attributes:
      read: gives the part that a range along each axis selects.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Sequence[range]], np.ndarray]

    @classmethod
    def of(cls, entry: Entry) -> "Recoded":
        def read(box: Sequence[range]) -> np.ndarray:
            return entry[tuple(slice(along.start, along.stop) for along in box)]

        return cls(entry.shape, entry.dtype, read)

    @classmethod
    def constant(cls, value: np.generic, shape: tuple[int, ...]) -> "Recoded":
        return cls(shape, value.dtype, lambda box: np.full(list(map(len, box)), value))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        index = (*index, *[slice(None)] * (self.ndim - len(index)))
        box = [range(n)[part] for n, part in zip(self.shape, index, strict=True)]
        return np.ascontiguousarray(self.read(box))

    @property
    def mT(self) -> "Recoded":
        def swapped(x: Sequence[Any]) -> tuple[Any, ...]:
            return *x[:-2], x[-1], x[-2]

        return Recoded(swapped(self.shape), self.dtype, lambda box: self.read(swapped(box)).mT)

    def map(self, elementwise: Callable[[np.ndarray], np.ndarray]) -> "Recoded":
        dtype = elementwise(np.empty(0, self.dtype)).dtype
        return Recoded(self.shape, dtype, lambda box: elementwise(self.read(box)))

    def codes(self, bits: int, length: int, order: Any = slice(None)) -> "Recoded":
        """The first `length` codes of each row of words. Those of a word are taken in `order`."""
        count = WORD_BITS // bits

        def read(box: Sequence[range]) -> np.ndarray:
            *rows, wanted = box
            words = self.read([*rows, range(wanted.start // count, ceil_div(wanted.stop, count))])
            codes = split_words(words, bits)[..., order]
            codes = codes.reshape(*words.shape[:-1], words.shape[-1] * count)
            return codes[..., wanted.start % count :][..., : len(wanted)]

        return Recoded((*self.shape[:-1], length), np.dtype(np.uint8), read)

    def paired(self) -> "Recoded":
        """Its 4-bit codes, two to a byte. A row has an even number of them."""

        def read(box: Sequence[range]) -> np.ndarray:
            return pair_nibbles(self.read([*box[:-1], range(2 * box[-1].start, 2 * box[-1].stop)]))

        return Recoded((*self.shape[:-1], self.shape[-1] // 2), self.dtype, read)
