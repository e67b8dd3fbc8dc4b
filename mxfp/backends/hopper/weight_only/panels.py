"""Decodes a step of a stored weight, from shared memory into the tensor cores' registers.

A step is 128 bytes of each row, and a panel is 64 of its values. Of a panel, lane 4g + t of a
warp gives rows 2g and 2g + 1, at columns 2t and 2t + 1 of every 8. Each instruction here adds
to the kernel's time, even with many tokens.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._mosaic.sizes import SLAB, STEP
from mxfp._numerics.formats import Element, Format, block_length, element_of
from mxfp.backends.hopper.support import scales_each_step

PANEL = 64  # 128 bytes of each token's activations.
_E4M3_RANGE = 8  # An e4m3 scale is below twice this power of two.


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """How a weight lies in memory, and how the threads share it.

    Attributes:
      transposed: it is [K, N].
      by_quarters: for [N, K], lane t takes quarter t of each row. That needs fewer instructions,
        but the activations must be in `quarter_order`.
      may_branch: e8m0 scales take on the elements' bias, which saves a multiplication. A warp
        whose scales have no room for that branches to it.
    """

    format: Format
    transposed: bool
    by_quarters: bool
    may_branch: bool

    @property
    def element(self) -> Element:
        return element_of(self.format)

    @property
    def step(self) -> int:
        return STEP * 8 // self.element.bits

    @property
    def panels(self) -> int:
        return self.step // PANEL

    @property
    def blocks(self) -> int:
        """How many block scales a row has in a step, of those that decoding applies."""
        block = block_length(self.format)
        return self.step // block if block and not scales_each_step(self.format) else 0

    @property
    def shortfall(self) -> float:
        """The factor by which the decoded values are too small."""
        return 2.0**_E4M3_RANGE if self.format.scale == "e4m3" else 1.0


def quarter_order(layout: WeightLayout) -> np.ndarray:
    """For each column of a step as the tensor cores see it, its place along K."""
    (word, t, half), codes = np.indices((layout.step // 8, 4, 2)), 16 // layout.element.bits
    return np.ravel(t * layout.step // 4 + (word // codes * 2 + half) * codes + word % codes)


def own_row(warpgroup: jax.Array) -> jax.Array:
    """The first of the thread's two rows, within the block."""
    warp, g, _ = registers.place()
    return warpgroup * SLAB + warp * 16 + g * 2


def _read_lines(layout: WeightLayout, values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """A [K, N] weight, whose lines of bytes run across the rows."""
    lane, count = registers.index() & 31, STEP // layout.panels
    if layout.element.bits == 4:  # Lane t is given lines 2t and 2t + 1, and needs t and t + 4.
        lane = (lane & 24) + (lane >> 1 & 3) + (lane & 1) * 4
    lines = stack([panel * count + first + lane for first in range(0, count, 32)])
    columns = spread(row & -16, lines)
    return regroup(np.ravel, accesses.load_matrices(values, lines, columns, transposed=True))


def _read_e2m1_rows(values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """Four lanes read the same words, and lane t keeps byte t of each."""
    t = registers.place()[2]
    columns = stack([registers.full((2,), panel * 32 + i, jnp.int32) for i in (0, 16)])
    rows = spread(stack([row, row + 1]), columns, axis=1)
    words = accesses.load_shared(values, rows, columns, 16, swizzled=True)
    shares = bf16x2.join(0x40 + t * 0x11, regroup(lambda x: x.reshape(2, 2, 2, 2), words))
    return bf16x2.join(0x5140, regroup(lambda x: x.swapaxes(1, 2).reshape(4, 2), shares))


def _read_e4m3_rows(values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """Two lanes read the same words, and each keeps half."""
    _, g, t = registers.place()
    swapped = g >> 2  # These lanes read their second row first, which lies in other banks.
    row, word = row + swapped, stack([(t >> 1) * 4] * 2)
    columns = stack([word ^ (panel * 64 + i) for i in range(0, 64, 16)])
    rows = spread(stack([row, row ^ 1]), columns, axis=1)
    words = accesses.load_shared(values, rows, columns, 4, swizzled=True, skips=(0, 8))
    selector = (0x5140 + (t & 1) * 0x2222) ^ (swapped * 0x4444)
    return bf16x2.join(selector, regroup(lambda x: x.swapaxes(1, 2).reshape(8, 2), words))


def _in_order(layout: WeightLayout, values: Ref, row: jax.Array) -> Iterator[jax.Array]:
    read_rows = _read_e2m1_rows if layout.element.bits == 4 else _read_e4m3_rows
    read = functools.partial(_read_lines, layout) if layout.transposed else read_rows
    for panel in range(layout.panels):
        codes = read(values, row, panel)  # In these words, the two rows' bytes alternate.
        words = bf16x2.decode(codes, layout.element, rebias=False, by_bytes=True)
        yield regroup(lambda x: x.reshape(8, 2).T, words)


def _share(layout: WeightLayout, words: jax.Array, panel: int) -> jax.Array:
    """A panel's part of a step's [2 rows, n] registers. If they are few, panels share one."""
    copies = ceil_div(layout.panels, words.shape[1])
    return regroup(lambda x: x.repeat(copies, 1).reshape(2, layout.panels, -1)[:, panel], words)


def _by_quarters(layout: WeightLayout, values: Ref, row: jax.Array) -> Iterator[jax.Array]:
    first = registers.place()[2] * 32
    columns = stack([stack([first, first + 16])] * 2)
    rows = spread(stack([row, row + 1]), columns)
    halves = accesses.load_shared(values, rows, columns, 16, swizzled=True)
    words = regroup(lambda x: x.reshape(2, 8), halves)
    for panel in range(layout.panels):
        yield bf16x2.decode(_share(layout, words, panel), layout.element, rebias=False)


def _read_scales(
    layout: WeightLayout, scales: Ref, row: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array | bool]:
    """Those of the blocks that the thread's values are in, as words [2 rows, blocks].

    The second result says whether the elements still need their bias: for all, or for each warp.
    """
    count = layout.blocks // 4 if layout.by_quarters else layout.blocks
    if layout.transposed:
        blocks = stack([registers.full((), i, jnp.int32) for i in range(count)])
        codes = accesses.load_shared(scales, blocks, spread(row, blocks), 2)
    else:
        first = step * layout.blocks & scales.shape[1] - 1
        columns = stack([first + registers.place()[2] * (count * layout.by_quarters)] * 2)
        codes = accesses.load_shared(scales, stack([row, row + 1]), columns, count)
    pairs, bias = 1 if layout.transposed else ceil_div(count, 2), bf16x2.bias_of(layout.element)
    codes = regroup(lambda x: x[:, :pairs].ravel(), bf16x2.widen_bytes(codes))
    if count == 1 and not layout.transposed:  # An empty half would count as a scale of 2^-127.
        codes *= 0x10001
    lacks_bias: jax.Array | bool = layout.format.scale == "e8m0"
    if layout.format.scale == "e4m3":
        words = bf16x2.times_power(bf16x2.decode_scales(codes, "e4m3"), bias - _E4M3_RANGE)
    elif layout.may_branch:
        words, lacks_bias = bf16x2.decode_biased_scales(codes, bias)
    else:
        words = bf16x2.decode_scales(codes, "e8m0")
    words = bf16x2.repeat_halves(words)
    by_rows = (lambda x: x.reshape(-1, 2).T) if layout.transposed else (lambda x: x.reshape(2, -1))
    return regroup(lambda x: by_rows(x)[:, :count], words), lacks_bias


def decode(
    layout: WeightLayout, values: Ref, scales: Ref | None, row: jax.Array, step: jax.Array
) -> Iterator[jax.Array]:
    """Each panel of the warpgroup's slab, as words [2, 8] for `fragments.as_matrix`.

    `values` is the square of `STEP` rows that has the slab. `scales` has all the block's rows, and
    for [N, K], a strip of several steps.
    """
    factors, lacks_bias = (
        (None, True) if scales is None else _read_scales(layout, scales, row, step)
    )
    read, bias = _by_quarters if layout.by_quarters else _in_order, bf16x2.bias_of(layout.element)
    for panel, words in enumerate(read(layout, values, row & (STEP - 1))):
        if lacks_bias is not False:
            words = bf16x2.times_power(words, bias, None if lacks_bias is True else lacks_bias)
        yield words if factors is None else bf16x2.scaled(words, _share(layout, factors, panel))


def load_tokens(x: Ref) -> jax.Array:
    """A panel of the activations, as the words [tiles, 8] that `fragments.mma` takes."""
    lane, tiles = registers.index() & 31, x.shape[0] // 8
    rows = stack([stack([(lane & 7) + 8 * tile] * 2) for tile in range(tiles)])
    columns = spread(stack([(lane >> 3) * 16 + first for first in (0, 64)]), rows, axis=1)
    return regroup(lambda x: x.reshape(tiles, 8), accesses.load_matrices(x, rows, columns))
