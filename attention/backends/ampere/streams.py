"""Loads cached tokens straight into registers, as operands of `fragments.mma`.

A warp takes 32 tokens, and a run of up to 128 channels. Lane 4g + t holds a quarter t of a key's
run, or an eighth g of a value's. Its scores are those of queries g and g + 8 with the keys 8t to
8t + 7.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._numerics.formats import Element, element_of
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import PageTable


@dataclasses.dataclass(frozen=True)
class Stream:
    """One head's keys or values."""

    tokens: Tokens  # Its leaves are Refs, as are the ids of the row's pages.
    pages: PageTable | None = None

    @property
    def element(self) -> Element | None:
        return element_of(self.tokens.format) if self.tokens.format else None

    @property
    def has_blocks(self) -> bool:
        return self.tokens.format is not None and self.tokens.format.block != "row"

    def slot(self, key: jax.Array) -> jax.Array:
        """Where a key lies. From a multiple of eight, the next seven follow it."""
        if self.pages is None:
            return key
        page, size = lax.div(key, self.pages.size), self.pages.size
        return key + (accesses.take(self.pages.ids, page) - page) * size

    def load(self, keys: jax.Array, first: jax.Array, count: int) -> tuple[jax.Array, Any]:
        """The words of `count` channels of `keys` from `first` on, and their scales' bytes."""
        values, scales, first = self.tokens.values, self.tokens.scales, spread(first, keys)
        bits = self.element.bits if self.element else 16
        words = accesses.load(values, (first * bits) >> 3, count * bits // 8, rows=keys)
        if scales is None or not self.has_blocks:
            return words, None
        block = self.tokens.dim // scales.shape[1]
        blocks = (lax.div(first, block) + i for i in range(ceil_div(count, block)))
        codes = [accesses.load(scales, each, 1, rows=keys) for each in blocks]
        return words, regroup(lambda *xs: np.concatenate(xs, -1), *codes)

    def decode(self, words: jax.Array, low: Any, high: Any) -> jax.Array:
        words = bf16x2.decode(words, self.element)
        if low is None or self.tokens.format is None:
            return words
        return bf16x2.scaled(
            words, bf16x2.decode_scales(low | (high << 16), self.tokens.format.scale)
        )

    def load_row_scales(self, slot: jax.Array) -> jax.Array | None:
        """Those of eight tokens."""
        if (scales := self.tokens.row_scales) is None:
            return None
        return accesses.load(scales, registers.full((), 0, jnp.int32), 32, jnp.float32, rows=slot)

    def own_keys(self, start: jax.Array) -> jax.Array:
        """The slots of the four keys that the thread loads."""
        g = registers.place()[1]
        first = self.slot(start + (g >> 1) * 8) + (g & 1)
        return stack([first + 2 * j for j in range(4)])

    def load_keys(
        self, start: jax.Array, run: range, last: int | None = None
    ) -> tuple[jax.Array, Any]:
        """`load`, for the warp's keys. Any past `last` repeat that one."""
        keys, t, quarter = self.own_keys(start), registers.place()[2], len(run) // 4
        keys = keys if last is None else jnp.minimum(keys, last)
        return self.load(keys, run.start + t * quarter, quarter)


def streams_of(k: Tokens, v: Tokens | None, pages: Any, sequence: Any, head: jax.Array) -> Any:
    stored = (sequence if k.values.shape[0] > 1 else 0), head  # Sequences can share their pages.
    return (Stream(jax.tree.map(lambda ref: ref.at[stored], x), pages) for x in (k, v or k))


def in_decoded_order(q: Any, keys: Tokens) -> Any:
    """Puts the channels of `q` in the order that `bf16x2.decode` gives those of `keys`."""
    codes = 16 // element_of(keys.format).bits if keys.format else 1
    return q.reshape(*q.shape[:-1], -1, 2, codes).mT.reshape(q.shape)
