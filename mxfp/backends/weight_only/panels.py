"""Decodes a step of a stored weight, from shared memory into the tensor cores' registers.

A step is up to 128 bytes of each row, and a panel is 64 of its values. Of a panel, lane 4g + t of a
warp gives rows 2g and 2g + 1, at columns 2t and 2t + 1 of every 8. Each instruction here adds
to the kernel's time, even with many tokens.
"""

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
from mxfp._numerics import packing
from mxfp._numerics.formats import ELEMENTS, Element
from mxfp.backends.weight_only.support import WeightLayout

_E4M3_RANGE = 8  # An e4m3 scale is below twice this power of two.


def shortfall(layout: WeightLayout) -> float:
    """The factor by which the decoded values are too small."""
    return 2.0**_E4M3_RANGE if layout.format.scale == "e4m3" else 1.0


def quarter_order(layout: WeightLayout) -> np.ndarray:
    """For each column of a step as the tensor cores see it, its place along K."""
    (word, t, half), codes = np.indices((layout.step // 8, 4, 2)), 16 // layout.element.bits
    return np.ravel(t * layout.step // 4 + (word // codes * 2 + half) * codes + word % codes)


def own_row(slab: jax.Array | int) -> jax.Array:
    """The first of the thread's two rows, within the block."""
    warp, g, _ = registers.place()
    return slab * SLAB + warp * 16 + g * 2


def _first_byte_of_fp6(pair: jax.Array) -> jax.Array:
    """Two six-bit codes lie within this byte and the next."""
    return pair * 3 >> 1


def _read_lines(layout: WeightLayout, values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """A [K, N] weight, whose lines of bytes run across the rows."""
    lane, bits = registers.index() & 31, layout.element.bits
    if bits == 4:  # Lane t is given lines 2t and 2t + 1, and needs t and t + 4.
        lane = (lane & 24) + (lane >> 1 & 3) + (lane & 1) * 4
    elif bits == 6:
        lane = _first_byte_of_fp6(lane >> 1) + (lane & 1)
    count, loaded = layout.step_bytes // layout.panels, 24 if bits == 6 else 32
    lines = stack([panel * count + first + lane for first in range(0, count, loaded)])
    columns = spread(row & -16, lines)
    return regroup(np.ravel, accesses.load_matrices(values, lines, columns, transposed=True))


def _read_4_bit_rows(values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """Four lanes read the same words, and lane t keeps byte t of each."""
    t = registers.place()[2]
    columns = stack([registers.full((2,), panel * 32 + i, jnp.int32) for i in (0, 16)])
    rows = spread(stack([row, row + 1]), columns, axis=1)
    words = accesses.load_shared(values, rows, columns, 16, swizzled=True)
    shares = bf16x2.join(0x40 + t * 0x11, regroup(lambda x: x.reshape(2, 2, 2, 2), words))
    return bf16x2.join(0x5140, regroup(lambda x: x.swapaxes(1, 2).reshape(4, 2), shares))


def _read_6_bit_rows(values: Ref, row: jax.Array, panel: int) -> jax.Array:
    """Four lanes read the same words. Of every six bytes, each keeps the two with its codes."""
    columns = stack([registers.full((2,), panel * 48 + i, jnp.int32) for i in (0, 16, 32)])
    rows = spread(stack([row, row + 1]), columns, axis=1)
    words = accesses.load_shared(values, rows, columns, 16, swizzled=True)
    threes = regroup(lambda x: x.swapaxes(0, 1).reshape(2, 4, 3), words)
    selector = 0x10 + _first_byte_of_fp6(registers.place()[2]) * 0x11
    even, odd = (
        bf16x2.join(selector + 0x22 * i, regroup(lambda x, i=i: x[..., i : i + 2], threes))
        for i in range(2)
    )
    return bf16x2.join(0x5140, regroup(np.transpose, registers.in_turn(even, odd)))


def _widen_fp6(codes: jax.Array, element: Element) -> jax.Array:
    """As e4m3 bytes, which lack only a larger bias."""
    shifts = spread((registers.place()[2] & 1) * 4, codes).astype(jnp.uint32)
    pairs = bf16x2.pick_bytes(0x3120, codes, codes) >> shifts
    return packing.widen(bf16x2.pick_bytes(0x7520, pairs, pairs << 2), element)


def read_8_bit_rows(values: Ref, row: jax.Array, panel: int) -> jax.Array:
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
    element = layout.element
    read_rows = {4: _read_4_bit_rows, 6: _read_6_bit_rows, 8: read_8_bit_rows}[element.bits]
    read = functools.partial(_read_lines, layout) if layout.transposed else read_rows
    for panel in range(layout.panels):
        codes = read(values, row, panel)  # In these words, the two rows' bytes alternate.
        if element.has_zero_point:
            words = bf16x2.decode_int4(codes)
        elif element.bits == 6:
            words = bf16x2.decode(_widen_fp6(codes, element), ELEMENTS["e4m3"], rebias=False)
        else:
            words = bf16x2.decode(codes, element, rebias=False, by_bytes=True)
        yield regroup(lambda x: x.reshape(8, 2).T, words)


def share(words: jax.Array, parts: int, part: int) -> jax.Array:
    """A part of registers [rows, n]. If they are fewer than the parts, those share one."""
    if parts == 1:
        return words
    copies = ceil_div(parts, words.shape[1])
    return regroup(lambda x: x.repeat(copies, 1).reshape(len(x), parts, -1)[:, part], words)


def _by_quarters(layout: WeightLayout, values: Ref, row: jax.Array) -> Iterator[jax.Array]:
    first = registers.place()[2] * 32
    columns = stack([stack([first, first + 16])] * 2)
    rows = spread(stack([row, row + 1]), columns)
    halves = accesses.load_shared(values, rows, columns, 16, swizzled=True)
    words = regroup(lambda x: x.reshape(2, 8), halves)
    for panel in range(layout.panels):
        yield bf16x2.decode(share(words, layout.panels, panel), layout.element, rebias=False)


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
    elif layout.may_branch and layout.element.is_float:
        words, lacks_bias = bf16x2.decode_biased_scales(codes, bias)
    else:
        words = bf16x2.decode_scales(codes, "e8m0")
    words = bf16x2.repeat_halves(words)
    by_rows = (lambda x: x.reshape(-1, 2).T) if layout.transposed else (lambda x: x.reshape(2, -1))
    return regroup(lambda x: by_rows(x)[:, :count], words), lacks_bias


def decode(
    layout: WeightLayout,
    values: Ref,
    scales: Ref | None,
    zero_points: jax.Array | None,
    row: jax.Array,
    step: jax.Array,
) -> Iterator[jax.Array]:
    """Each panel of a slab, as words [2, 8] for `fragments.mma` or `fragments.as_matrix`.

    `values` is the square of `STEP` rows that has the slab. `scales` has all the block's rows, and
    for [N, K], maybe a strip of several steps. `zero_points` are registers [2 rows, runs].
    """
    factors, lacks_bias = (
        (None, True) if scales is None else _read_scales(layout, scales, row, step)
    )
    offsets = None if zero_points is None else bf16x2.offsets_of(zero_points)
    read, bias = _by_quarters if layout.by_quarters else _in_order, bf16x2.bias_of(layout.element)
    for panel, words in enumerate(read(layout, values, row & (STEP - 1))):
        own = functools.partial(share, parts=layout.panels, part=panel)
        if offsets is not None:
            words = bf16x2.add(words, bf16x2.over_runs(own(offsets), words))
        if layout.element.is_float and lacks_bias is not False:
            words = bf16x2.times_power(words, bias, None if lacks_bias is True else lacks_bias)
        if layout.format.block == "tensor":  # Its scale stays finite.
            words = bf16x2.restore_nan(words, layout.element)
        yield words if factors is None else bf16x2.scaled(words, own(factors))


def load_tokens(x: Ref) -> jax.Array:
    """A panel of the activations, as the words [tiles, 8] that `fragments.mma` takes."""
    lane, tiles = registers.index() & 31, x.shape[0] // 8
    rows = stack([stack([(lane & 7) + 8 * tile] * 2) for tile in range(tiles)])
    columns = spread(stack([(lane >> 3) * 16 + first for first in (0, 64)]), rows, axis=1)
    return regroup(lambda x: x.reshape(tiles, 8), accesses.load_matrices(x, rows, columns))
