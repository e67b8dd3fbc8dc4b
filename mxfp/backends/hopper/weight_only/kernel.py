"""The GEMM of bf16 activations with a stored weight, which is decoded in registers.

It computes the transposed product, so that the weight is the tensor cores' register operand
and there can be as few as 8 tokens. Each warpgroup takes 64 of the weight's rows.
One launch can take several weights, whose tiles then follow each other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, crop, pad_to_multiple, prevent_constant_folding, round_up
from mxfp._mosaic import accesses, bf16x2, fragments, registers, schedulers, warpgroups
from mxfp._mosaic.indices import Index, div_up
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import Group, GroupedOrder, GroupScheduler, Scheduler, TileOrder
from mxfp._mosaic.sizes import SHARED_BYTES, SLAB, STEP
from mxfp._mosaic.wgmma import SWIZZLE, await_product, tensor_core_product
from mxfp._numerics.formats import block_length
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.layers import Layered
from mxfp.backends.groups import tile_count
from mxfp.backends.hopper.support import scales_each_step
from mxfp.backends.hopper.tiling import MAX_TOKENS, WeightTiling
from mxfp.backends.hopper.weight_only import panels
from mxfp.backends.hopper.weight_only.panels import PANEL, WeightLayout

_SCALE_BYTES = 16  # The narrowest strip that TMA reads.
_SHARED_BYTES = SHARED_BYTES - 2048  # Less the barriers and a spare strip of scales.
_WEIGHT_BYTES_AHEAD = 96 * 1024  # With more in flight, the kernel measured up to a tenth slower.


@dataclasses.dataclass(frozen=True)
class _Config:
    layout: WeightLayout
    tiling: WeightTiling
    steps: int  # Of each split of K.
    one_tile_a_block: bool

    @property
    def steps_a_strip(self) -> int:
        """An [N, K] weight's scales come several steps at once: each row costs a request."""
        if self.layout.transposed or not self.layout.blocks:
            return 1
        widest = _SCALE_BYTES * (1 if self.tiling.tokens == MAX_TOKENS else 2)
        return math.gcd(self.steps, widest // self.layout.blocks)

    @property
    def steps_a_burst(self) -> int:
        """Memory is quicker to give 256 bytes of each long row than a step's 128 bytes twice."""
        is_streaming = self.tiling.by_warps and self.tiling.warpgroups == 4 and self.steps >= 32
        has_bytes_in_rows = self.layout.element.bits == 8 and not self.layout.transposed
        return math.gcd(self.steps, 2) if is_streaming and has_bytes_in_rows else 1

    @property
    def strip(self) -> int:
        return max(_SCALE_BYTES, self.steps_a_strip * self.layout.blocks)


class _Arrays(NamedTuple):
    """A weight's arrays start with an axis of its matrices, which broadcasts."""

    x: Any
    values: Any
    scales: Any  # None without blocks.
    row_scales: Any  # [N], [1] for all, or None.
    step_scales: Any  # Float32 [N or its squares, steps], or None.

    def of_matrix(self, x: Ref, index: jax.Array | int) -> "_Arrays":
        return jax.tree.map(lambda ref: ref.at[index if ref.shape[0] > 1 else 0], self)._replace(
            x=x
        )


class _Stages(NamedTuple):
    """Buffers in shared memory, and their ring."""

    x: Ref
    values: Ref
    scales: Ref
    ring: Ring

    def scales_at(self, config: _Config, turn: jax.Array) -> Ref:
        return self.scales.at[lax.rem(lax.div(turn, config.steps_a_strip), self.scales.shape[0])]


class _Place(NamedTuple):
    """A block's first token, first row of the weight, and first step, in one tile."""

    token: jax.Array
    row: jax.Array
    step: jax.Array
    split: jax.Array
    turn: jax.Array  # How many steps have gone round the ring before.
    end: Any  # Tokens from this one on are not the tile's.
    warpgroup: jax.Array  # Asking for it in each step would repeat all that follows from it.


def _copy(config: _Config, memory: _Arrays, stages: _Stages, place: _Place) -> None:
    layout, tiling, ring = config.layout, config.tiling, stages.ring
    tokens, rows = pl.ds(place.token, tiling.tokens), pl.ds(place.row, tiling.rows)

    @pl.loop(0, config.steps)
    def _(index: jax.Array) -> None:
        slot, step = ring.slot(place.turn + index), place.step + index

        @pl.when(index & (config.steps_a_burst - 1) == 0)
        def _() -> None:
            for i in range(config.steps_a_burst):
                ring.wait_empty(place.turn + index + i)

        for i in range(tiling.rows // STEP):
            window = pl.ds(place.row + i * STEP, STEP), pl.ds(step * STEP, STEP)
            window = window[::-1] if layout.transposed else window
            ring.fill(slot, memory.values.at[window], stages.values.at[slot, i])
        for i in range(layout.panels):
            columns = pl.ds(step * layout.step + i * PANEL, PANEL)
            ring.fill(slot, memory.x.at[tokens, columns], stages.x.at[slot, i])
        if not layout.blocks:
            return
        # A last split may run past K. It reads zeros, and any scales will do.
        block = jnp.minimum(step, ceil_div(memory.x.shape[1], layout.step) - 1) * layout.blocks
        strip = rows, pl.ds(block & -config.strip, config.strip)
        window = (pl.ds(block, layout.blocks), rows) if layout.transposed else strip
        is_first = index & (config.steps_a_strip - 1) == 0
        scales = stages.scales_at(config, place.turn + index)
        pl.when(is_first)(lambda: ring.fill(slot, memory.scales.at[window], scales))
        pl.when(~is_first)(lambda: ring.skip(slot))


def _own_rows(place: _Place) -> jax.Array:
    return stack([place.row + panels.own_row(place.warpgroup) + i for i in range(2)])


def _panels(config: _Config, stages: _Stages, place: _Place, index: jax.Array) -> Iterator[Any]:
    """Waits for a step, and gives the two operands of each of its products."""
    slot = stages.ring.wait_full(place.turn + index)
    values = stages.values.at[slot, place.warpgroup >> 1]
    scales = stages.scales_at(config, place.turn + index) if config.layout.blocks else None
    row, step = panels.own_row(place.warpgroup), place.step + index
    for i, panel in enumerate(panels.decode(config.layout, values, scales, row, step)):
        yield panel, stages.x.at[slot, i]


def _step_by_warps(
    config: _Config, stages: _Stages, place: _Place, index: jax.Array, total: jax.Array
) -> jax.Array:
    """Adds a step to `total`. A warp goes on decoding while its own products run."""
    for panel, x in _panels(config, stages, place, index):
        total = fragments.mma(panel, panels.load_tokens(x), total)
    stages.ring.release(stages.ring.slot(place.turn + index))
    return total


def _step_alone(config: _Config, stages: _Stages, place: _Place, index: jax.Array) -> jax.Array:
    if config.tiling.by_warps:
        return _step_by_warps(config, stages, place, index, _zeros(config))
    product = None
    for panel, x in _panels(config, stages, place, index):
        product = tensor_core_product(fragments.as_matrix(panel), x, product)
    stages.ring.release(stages.ring.slot(place.turn + index))
    assert product is not None
    return fragments.from_matrix(product)


def _multiply_and_scale(config: _Config, stages: _Stages, scales: Ref, place: _Place) -> jax.Array:
    """Each step starts a sum of its own, which meets its float32 scale afterwards."""
    rows = _own_rows(place)
    rows = rows >> 7 if isinstance(config.layout.format.block, tuple) else rows
    rows = jnp.minimum(rows, scales.shape[0] - 1)

    def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
        step = jnp.minimum(place.step + index, scales.shape[1] - 1)
        factors = accesses.take(scales, rows, rows * 0 + step)
        return total + _step_alone(config, stages, place, index) * spread(factors, total)

    return lax.fori_loop(0, config.steps, add_step, _zeros(config))


def _zeros(config: _Config) -> jax.Array:
    return registers.full((2, config.tiling.tokens // 8, 2), 0)


def _multiply(config: _Config, stages: _Stages, place: _Place) -> jax.Array:
    if config.tiling.by_warps:
        by_warps = functools.partial(_step_by_warps, config, stages, place)
        return lax.fori_loop(0, config.steps, by_warps, _zeros(config))
    # Two warpgroups have the registers to decode a panel while the last is still multiplied.
    # In a loop over tiles, ptxas serializes e2m1's products if they are pending across steps.
    layout, within_steps = config.layout, config.tiling.warpgroups == 2
    across_steps = within_steps and (layout.element.bits == 8 or config.one_tile_a_block)

    def release(index: jax.Array | int) -> None:
        stages.ring.release(stages.ring.slot(place.turn + index))

    def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
        for i, (panel, x) in enumerate(_panels(config, stages, place, index)):
            pending = within_steps if i < layout.panels - 1 else across_steps
            total = tensor_core_product(fragments.as_matrix(panel), x, total, pending=pending)
            if across_steps and i == 0:
                pl.when(index > 0)(lambda: release(index - 1))
        if not across_steps:
            release(index)
        return total

    total = lax.fori_loop(0, config.steps, add_step, warpgroups.zeros(config.tiling.tokens))
    if across_steps:
        total = await_product(total)
        release(config.steps - 1)
    return fragments.from_matrix(total)


def _store(
    layout: WeightLayout, total: jax.Array, row_scales: Ref | None, out: Ref, place: _Place
) -> None:
    """Writes the thread's two rows as neighbours in `out` [M, N]."""
    n, size = out.shape[1], out.dtype.itemsize
    slab, row = place.row + place.warpgroup * SLAB, panels.own_row(place.warpgroup) & (SLAB - 1)

    @pl.when(slab < n)
    def _() -> None:
        sums = regroup(lambda x: x.reshape(2, -1).T, total)
        if row_scales is not None:
            rows = _own_rows(place) * int(row_scales.shape[0] > 1)
            sums *= spread(accesses.take(row_scales, rows) * layout.shortfall, sums, axis=1)
        if out.dtype == jnp.bfloat16:
            sums = regroup(lambda x: x[:, None], bf16x2.pack(sums))
        first = place.token + registers.place()[2] * 2
        tokens = stack([first + i // 2 * 8 + i % 2 for i in range(len(sums))])
        offsets = jnp.where(tokens < place.end, spread(row, tokens) * size, -1)
        accesses.store(out.at[:, pl.ds(slab, SLAB)], offsets, sums, rows=tokens)


def _kernel(
    config: _Config, tree: Any, scheduler: Scheduler | GroupScheduler, *refs: Ref, stages: _Stages
) -> None:
    (x, weights), outs = tree.unflatten(refs[: tree.num_leaves]), refs[tree.num_leaves :]
    tiling, counts = config.tiling, [ceil_div(out.shape[2], config.tiling.rows) for out in outs]

    def for_each_tile(
        body: Callable[[_Arrays, Ref, _Place], None],
        of_no_group: Callable[[Ref, _Place], None] | None = None,
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")

        @scheduler.for_each_tile
        def _(coordinates: Index, turn: jax.Array) -> jax.Array:
            *group, split, rows, tokens = coordinates
            matrix, start, end = group or (0, 0, x.shape[0])
            corner = start + tokens * tiling.tokens, rows * tiling.rows, split * config.steps
            place = _Place(*corner, split, turn, end, warpgroup)

            def of_weight(i: int) -> None:
                own = place._replace(row=place.row - sum(counts[:i]) * tiling.rows)
                body(weights[i].of_matrix(x, matrix), outs[i].at[split], own)

            if not group:
                index = sum((rows >= n).astype(jnp.int32) for n in np.cumsum(counts[:-1]).tolist())
                lax.switch(index, [functools.partial(of_weight, i) for i in range(len(outs))])
                return turn + config.steps
            has_expert = matrix < weights[0].values.shape[0]
            pl.when(has_expert)(lambda: of_weight(0))
            if of_no_group:
                pl.when(~has_expert)(lambda: of_no_group(outs[0].at[split], place))
            return turn + jnp.where(has_expert, config.steps, 0)

    def copy(memory: _Arrays, _: Ref, place: _Place) -> None:
        _copy(config, memory, stages, place)

    def multiply(memory: _Arrays, out: Ref, place: _Place) -> None:
        if memory.step_scales is None:
            total = _multiply(config, stages, place)
        else:
            total = _multiply_and_scale(config, stages, memory.step_scales, place)
        _store(config.layout, total, memory.row_scales, out, place)

    def clear(out: Ref, place: _Place) -> None:
        _store(config.layout, _zeros(config), None, out, place)

    warpgroups.specialize(
        tiling.warpgroups,
        [stages.ring],
        lambda: for_each_tile(copy),
        lambda: for_each_tile(multiply, clear),
    )


def _stages(config: _Config) -> _Stages:
    layout, tokens, rows = config.layout, config.tiling.tokens, config.tiling.rows
    stage_bytes = tokens * layout.step * 2 + rows * (STEP + config.strip)
    stages = min(_WEIGHT_BYTES_AHEAD // (rows * STEP), _SHARED_BYTES // stage_bytes)
    stages, squares = round_up(stages, config.steps_a_burst), rows // STEP
    scales = (layout.blocks, rows) if layout.transposed else (rows, config.strip)
    strips = ceil_div(stages - 1, config.steps_a_strip) + 1
    copies = layout.panels + squares + bool(layout.blocks)
    return _Stages(
        plgpu.SMEM((stages, layout.panels, tokens, PANEL), jnp.bfloat16, transforms=(SWIZZLE,)),
        plgpu.SMEM((stages, squares, STEP, STEP), layout.element.storage, transforms=(SWIZZLE,)),
        plgpu.SMEM((strips, *scales), jnp.uint8) if layout.blocks else None,
        Ring.scratch(stages, copies, config.tiling.warpgroups),
    )


def _tokens(layout: WeightLayout, x: jax.Array) -> jax.Array:
    if layout.by_quarters:
        steps = pad_to_multiple(x, {1: layout.step}).reshape(len(x), -1, layout.step)
        x = steps[..., panels.quarter_order(layout)].reshape(len(x), -1)
    return pad_to_multiple(x, {1: 8})


def _arrays(layout: WeightLayout, weight: QTensor, layer: jax.Array | None) -> _Arrays:
    """TMA needs rows to start every 16 bytes. Of a stack, XLA copies no more than the `layer`."""

    def of_layer(leaf: jax.Array) -> jax.Array:
        return leaf if layer is None or len(leaf) == 1 else lax.dynamic_index_in_dim(leaf, layer)

    def padded(leaf: jax.Array, multiples: dict[int, int]) -> jax.Array:
        is_whole = not any(leaf.shape[axis] % n for axis, n in multiples.items())
        return leaf if is_whole else pad_to_multiple(of_layer(leaf), multiples)

    def as_stored(leaf: jax.Array, least: int = 1) -> jax.Array:
        leaf = leaf.mT if layout.transposed else leaf
        is_short = layout.transposed and leaf.shape[-2] < least
        leaf = prevent_constant_folding(leaf)
        return padded(leaf, {-2: least if is_short else 1, -1: 16})

    row_scales = weight.tensor_scale if block_length(weight.format) else weight.scales
    if row_scales is not None:
        row_scales = padded(row_scales[..., 0], {-1: SLAB if row_scales.shape[1] > 1 else 1})
    return _Arrays(
        None,
        as_stored(weight.values),
        as_stored(weight.scales, layout.blocks).view(jnp.uint8) if layout.blocks else None,
        row_scales,
        of_layer(weight.scales) if scales_each_step(weight.format) else None,
    )


def _order(tiling: WeightTiling, m: int, n: int, groups: int | None) -> TileOrder | GroupedOrder:
    """Tiles in flight share rows of the weight."""
    *grid, tokens = tiling.grid(m, n)
    if groups is None:
        return schedulers.row_major(*grid, tokens)

    def of_group(group: Group) -> TileOrder:
        return schedulers.row_major(*grid, div_up(group.size, tiling.tokens))

    most = math.prod(grid) * min(tile_count(m, groups + 1, tiling.tokens), m)
    return GroupedOrder(most, m, groups + 1, of_group)


def weight_only_gemm(
    x: jax.Array,
    weights: Sequence[QTensor],
    transposed: bool,
    out_dtype: np.dtype,
    tiling: WeightTiling,
    multiprocessors: int,
    sizes: jax.Array | None = None,
    layer: jax.Array | None = None,
) -> list[jax.Array]:
    """bf16 [M, K] times each of `weights` [matrices, N, K], which have one format.

    Args:
      transposed: the weights are views of [matrices, K, N].
      sizes: of a group of tokens for each matrix of the one weight. Unused matrices are not read.
      layer: which matrix meets all the tokens, if there are several.
    """
    (m, k), splits, widths = x.shape, tiling.splits, [weight.shape[1] for weight in weights]
    may_branch = tiling.by_warps or tiling.warpgroups > 2  # A branch delays pending products.
    layout = WeightLayout(weights[0].format, transposed, tiling.by_quarters, may_branch)
    rows = sum(round_up(n, tiling.rows) for n in widths)
    order = _order(tiling, m, rows, None if sizes is None else len(sizes))
    is_one_wave = sizes is None and order.count <= multiprocessors
    config = _Config(layout, tiling, ceil_div(k, layout.step * splits), is_one_wave)
    dtype = out_dtype if out_dtype == jnp.bfloat16 and splits == 1 else np.dtype(np.float32)
    arrays = [_arrays(layout, weight, layer) for weight in weights]
    if layer is not None:
        arrays = jax.tree.map(lambda a: Layered(a[:, None], layer) if len(a) > 1 else a, arrays)
    inputs, tree = jax.tree.flatten((_tokens(layout, x), arrays))
    results = warpgroups.launch_persistent(
        functools.partial(_kernel, config, tree),
        inputs if sizes is None else [sizes, *inputs],
        [jax.ShapeDtypeStruct((splits, m, round_up(n, SLAB)), dtype) for n in widths],
        order,
        multiprocessors,
        tiling.warpgroups,
        scratch_types={"stages": _stages(config)},
        kernel_name="mxfp_weight_only",
    )
    return [
        crop(parts.sum(axis=0) if splits > 1 else parts[0], (m, n)).astype(out_dtype)
        for parts, n in zip(results, widths, strict=True)
    ]
