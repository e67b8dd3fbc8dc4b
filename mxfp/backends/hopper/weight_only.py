"""The GEMM of bf16 activations with a stored weight, which is decoded in registers.

It computes the transposed product, so that the weight is the tensor cores' register operand
and there can be as few as 8 tokens. A tile has 256 of the weight's rows, and each step takes
128 bytes of each. Lane 4g + t of a warp decodes quarter t of those, for its rows 2g and 2g + 1,
whichever way round they are stored. The activations' columns are put in the order that results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, crop, pad_to_multiple, round_up
from mxfp._formats import SCALE_DTYPES, Element, Format, block_length, element_of
from mxfp._qtensor import QTensor
from mxfp.backends.hopper import pairs, threads, warpgroups
from mxfp.backends.hopper.launch import Ref
from mxfp.backends.hopper.threads import regroup, spread, stack
from mxfp.backends.hopper.tiling import MAX_TOKENS, SLAB, WEIGHT_ROWS, weight_only_grid
from mxfp.backends.hopper.wgmma import SWIZZLE, tensor_core_product

_WARPGROUPS = WEIGHT_ROWS // SLAB
_BYTES, _PANEL = 128, 64  # A panel is 128 bytes of each token's activations.
_SCALE_BYTES = 16  # The narrowest strip that the copy engine reads.
_E4M3_RANGE = 8  # An e4m3 scale is below twice this power of two.
_SHARED_BYTES, _MAX_STAGES = 225 * 1024, 6


@dataclasses.dataclass(frozen=True)
class _Config:
    format: Format
    transposed: bool  # The weight is [K, N].
    tokens: int
    steps: int  # Of each split of K.

    @property
    def element(self) -> Element:
        return element_of(self.format)

    @property
    def step(self) -> int:
        return _BYTES * 8 // self.element.bits

    @property
    def blocks(self) -> int:
        """How many block scales a row has in a step."""
        block = block_length(self.format)
        return self.step // block if block else 0

    @property
    def steps_a_strip(self) -> int:
        """An [N, K] weight's scales come several steps at once: each row costs a request."""
        widest = _SCALE_BYTES * (1 if self.tokens == MAX_TOKENS else 2)
        return (
            1 if self.transposed or not self.blocks else math.gcd(self.steps, widest // self.blocks)
        )

    @property
    def strip(self) -> int:
        return max(_SCALE_BYTES, self.steps_a_strip * self.blocks)

    @property
    def scales_rebias(self) -> bool:
        """Bounded scales can take on the elements' bias, which saves a multiplication."""
        return self.format.scale == "e4m3"


class _Arrays(NamedTuple):
    x: Any
    values: Any
    scales: Any  # None without blocks.
    row_scales: Any  # [N], [1] for all, or None.


class _Ring(NamedTuple):
    """Stages in shared memory."""

    x: Ref
    values: Ref
    scales: Ref
    full: Ref
    empty: Ref

    def slot(self, index: jax.Array) -> jax.Array:
        return lax.rem(index, self.x.shape[0])

    def scales_at(self, config: _Config, index: jax.Array) -> Ref:
        return self.scales.at[lax.rem(lax.div(index, config.steps_a_strip), self.scales.shape[0])]


def _stored_row(matrix: Any, line: Any) -> Any:
    """In a [K, N] weight, the line of bytes that is `line` of a thread's `matrix`-th 8 x 8 load.

    Lines 2t and 2t + 1 go to lane t. The rotation by t spreads a load over all the banks.
    """
    return (line >> 1) * 32 + (matrix >> 2) * 8 + ((matrix + (line >> 1)) & 3) * 2 + (line & 1)


def _column_order(config: _Config) -> np.ndarray:
    """For each column of a step as the tensor cores see it, its place along K."""
    word, t, half = np.indices((config.step // 8, 4, 2))
    if config.transposed:
        per_byte = config.step // _BYTES
        order = _stored_row(word // per_byte, 2 * t + half) * per_byte + word % per_byte
    else:
        codes = 16 // config.element.bits
        order = t * config.step // 4 + (word // codes * 2 + half) * codes + word % codes
    return order.ravel()


class _Place(NamedTuple):
    """A block's first token, first row of the weight, and first step, in one tile."""

    token: jax.Array
    row: jax.Array
    step: jax.Array
    split: jax.Array
    turn: jax.Array  # How many steps have gone round the ring before.


def _copy(config: _Config, memory: _Arrays, ring: _Ring, place: _Place) -> None:
    tokens, rows = pl.ds(place.token, config.tokens), pl.ds(place.row, WEIGHT_ROWS)

    @pl.loop(0, config.steps)
    def _(index: jax.Array) -> None:
        slot, step = ring.slot(place.turn + index), place.step + index

        def copy(source: Ref, stage: Ref) -> None:
            plgpu.copy_gmem_to_smem(source, stage, ring.full.at[slot])

        plgpu.barrier_wait(ring.empty.at[slot])
        for i in range(2):
            window = pl.ds(place.row + i * _BYTES, _BYTES), pl.ds(step * _BYTES, _BYTES)
            copy(
                memory.values.at[window[::-1] if config.transposed else window],
                ring.values.at[slot, i],
            )
        for i in range(config.step // _PANEL):
            columns = pl.ds(step * config.step + i * _PANEL, _PANEL)
            copy(memory.x.at[tokens, columns], ring.x.at[slot, i])
        if not config.blocks:
            return
        # A last split may run past K. It reads zeros, and any scales will do.
        block = jnp.minimum(step, memory.x.shape[1] // config.step - 1) * config.blocks
        strip = rows, pl.ds(block & -config.strip, config.strip)
        window = (pl.ds(block, config.blocks), rows) if config.transposed else strip
        is_first = index & (config.steps_a_strip - 1) == 0
        scales = ring.scales_at(config, place.turn + index)
        pl.when(is_first)(lambda: copy(memory.scales.at[window], scales))
        pl.when(~is_first)(lambda: plgpu.barrier_arrive(ring.full.at[slot]))


def _own_rows() -> jax.Array:
    """The first of the thread's two rows, within the block."""
    warp, g, _ = threads.place()
    return lax.axis_index("warpgroup") * SLAB + warp * 16 + g * 2


def _load_half(config: _Config, values: Ref, half: int) -> jax.Array:
    """Eight words: half of the thread's share of a step. `values` holds 128 rows."""
    row, t = _own_rows() & (_BYTES - 1), threads.place()[2]
    if config.transposed:
        lane = threads.index() & 31
        lines = stack([_stored_row(half * 8 + i + (lane >> 3), lane & 7) for i in (0, 4)])
        return threads.load_transposed(values, lines, spread(row & -16, lines))
    rows = stack([row, row + 1])
    return threads.load_shared(values, rows, spread(t * 32 + half * 16, rows), 16, swizzled=True)


def _decode(config: _Config, words: jax.Array, panel: int) -> jax.Array:
    """One panel's [2 rows, 8] words of bf16, from a result of `_load_half`."""
    count = 4 * _BYTES // config.step
    decode = functools.partial(
        pairs.decode, element=config.element, rebias=not config.scales_rebias
    )
    if not config.transposed:
        return decode(regroup(lambda x: x[:, panel * count :][:, :count], words))
    decoded = decode(regroup(lambda x: x.reshape(-1, 2 * count)[panel], words))
    return regroup(lambda x: x.reshape(2 * count, 2, -1).swapaxes(0, 1).reshape(2, 8), decoded)


def _load_scales(config: _Config, scales: Ref, step: jax.Array, block: int) -> jax.Array:
    """Both rows' scales, as words [2, 1], for one of the blocks in the thread's quarter."""
    rows = stack([_own_rows() + i for i in range(2)])
    blocks = spread(threads.place()[2] * (config.blocks // 4) + block, rows)
    within_strip = blocks + (step * config.blocks & config.strip - 1)
    codes = threads.load_shared(
        scales, *((blocks, rows) if config.transposed else (rows, within_strip)), 1
    )
    words = pairs.decode_scales(codes, codes, config.format.scale)
    shift = pairs.bias_of(config.element) - _E4M3_RANGE
    return pairs.times_power(words, shift) if config.scales_rebias else words


def _multiply(config: _Config, ring: _Ring, place: _Place) -> jax.Array:
    panels, owned = config.step // _PANEL, config.blocks // 4

    def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
        slot, step = ring.slot(place.turn + index), place.step + index
        plgpu.barrier_wait(ring.full.at[slot])
        values = ring.values.at[slot, lax.axis_index("warpgroup") >> 1]
        halves = [_load_half(config, values, half) for half in range(2)]
        scales = [
            _load_scales(config, ring.scales_at(config, place.turn + index), step, i)
            for i in range(owned)
        ]
        for panel in range(panels):
            words = _decode(config, halves[2 * panel // panels], panel % (panels // 2))
            words = pairs.scaled(words, scales[panel * owned // panels]) if scales else words
            total = tensor_core_product(threads.as_matrix(words), ring.x.at[slot, panel], total)
        plgpu.barrier_arrive(ring.empty.at[slot])
        return total

    return lax.fori_loop(0, config.steps, add_step, warpgroups.zeros(config.tokens))


def _store(
    config: _Config, total: jax.Array, row_scales: Ref | None, out: Ref, place: _Place
) -> None:
    """Writes the thread's two rows as neighbours in `out` [M, N]."""
    (m, n), size = out.shape, out.dtype.itemsize
    slab, row = place.row + lax.axis_index("warpgroup") * SLAB, _own_rows() & (SLAB - 1)

    @pl.when(slab < n)
    def _() -> None:
        sums = regroup(lambda x: x.reshape(2, -1).T, threads.from_matrix(total))
        if row_scales is not None:
            scales = stack([slab + row + i for i in range(2)]) * (4 * (row_scales.shape[0] > 1))
            scales = regroup(lambda x: x[:, 0], threads.load(row_scales, scales, 4, jnp.float32))
            sums *= spread(scales * 2.0 ** (_E4M3_RANGE * config.scales_rebias), sums, axis=1)
        if out.dtype == jnp.bfloat16:
            sums = regroup(lambda x: x[:, None], pairs.pack(sums))
        first = place.token + threads.place()[2] * 2
        tokens = stack([first + i // 2 * 8 + i % 2 for i in range(len(sums))])
        offsets = jnp.where(tokens < m, (tokens * n + spread(row, tokens)) * size, -1)
        threads.store(out.at[:, pl.ds(slab, SLAB)], offsets, sums, stride=n * size)


def _kernel(config: _Config, tree: Any, *refs: Ref, ring: _Ring) -> None:
    memory, out = tree.unflatten(refs[:-1]), refs[-1]
    splits, m, n = out.shape

    def for_each_tile(body: Callable[[_Place], None]) -> None:
        """Tiles in flight share rows of the weight."""
        grid = splits, ceil_div(n, WEIGHT_ROWS), ceil_div(m, config.tokens)

        @plgpu.nd_loop(grid, collective_axes="worker")
        def _(loop: Any) -> None:
            split, rows, tokens = loop.index
            corner = tokens * config.tokens, rows * WEIGHT_ROWS, split * config.steps
            body(_Place(*corner, split, loop.local_index * config.steps))

    def multiply(place: _Place) -> None:
        _store(
            config, _multiply(config, ring, place), memory.row_scales, out.at[place.split], place
        )

    copy = functools.partial(_copy, config, memory, ring)
    warpgroups.specialize(
        _WARPGROUPS, [ring.empty], lambda: for_each_tile(copy), lambda: for_each_tile(multiply)
    )


def _ring(config: _Config) -> _Ring:
    stage_bytes = config.tokens * config.step * 2 + WEIGHT_ROWS * (_BYTES + config.strip)
    stages, panels = min(_MAX_STAGES, _SHARED_BYTES // stage_bytes), config.step // _PANEL
    scales = (config.blocks, WEIGHT_ROWS) if config.transposed else (WEIGHT_ROWS, config.strip)
    strips = ceil_div(stages - 1, config.steps_a_strip) + 1
    return _Ring(
        plgpu.SMEM((stages, panels, config.tokens, _PANEL), jnp.bfloat16, transforms=(SWIZZLE,)),
        plgpu.SMEM((stages, 2, _BYTES, _BYTES), config.element.storage, transforms=(SWIZZLE,)),
        plgpu.SMEM((strips, *scales), SCALE_DTYPES[config.format.scale]) if config.blocks else None,
        plgpu.Barrier(num_arrivals=panels + 2 + bool(config.blocks), num_barriers=stages),
        plgpu.Barrier(num_arrivals=_WARPGROUPS, num_barriers=stages),
    )


def _arrays(config: _Config, x: jax.Array, weight: QTensor) -> _Arrays:
    def as_stored(leaf: jax.Array, along_k: int) -> jax.Array:
        # The copy engine needs rows to start every 16 bytes. For the barrier, see sortable_bits.
        leaf = lax.optimization_barrier(leaf.T if config.transposed else leaf)
        return pad_to_multiple(leaf, {0: along_k, 1: 16} if config.transposed else {1: 16})

    x = pad_to_multiple(x, {1: config.step}).reshape(len(x), -1, config.step)
    row_scales = weight.tensor_scale if config.blocks else weight.scales
    if row_scales is not None:
        row_scales = pad_to_multiple(row_scales[:, 0], {0: SLAB if len(row_scales) > 1 else 1})
    return _Arrays(
        x[..., _column_order(config)].reshape(len(x), -1),
        as_stored(weight.values, 1),
        as_stored(weight.scales, config.blocks) if config.blocks else None,
        row_scales,
    )


def weight_only_gemm(
    x: jax.Array, weight: QTensor, transposed: bool, out_dtype: np.dtype, multiprocessors: int
) -> jax.Array:
    """bf16 [M, K] times [N, K], which is a view of a [K, N] weight if `transposed`."""
    (m, k), n = x.shape, weight.shape[0]
    bits = element_of(weight.format).bits
    tokens, tiles, splits, steps = weight_only_grid(m, n, k, bits, multiprocessors)
    config = _Config(weight.format, transposed, tokens, steps)
    dtype = out_dtype if out_dtype == jnp.bfloat16 and splits == 1 else np.dtype(np.float32)
    inputs, tree = jax.tree.flatten(_arrays(config, x, weight))
    (result,) = warpgroups.launch_persistent(
        functools.partial(_kernel, config, tree),
        inputs,
        [jax.ShapeDtypeStruct((splits, m, round_up(n, SLAB)), dtype)],
        min(tiles * splits, multiprocessors),
        _WARPGROUPS,
        scratch_types={"ring": _ring(config)},
        kernel_name="mxfp_weight_only",
    )
    return crop(result.sum(axis=0) if splits > 1 else result[0], (m, n)).astype(out_dtype)
