"""A block's walk over its tiles, and how their sums leave."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mxfp._arrays import ceil_div
from mxfp._mosaic import accesses, bf16x2, registers
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.registers import regroup, spread, stack
from mxfp._mosaic.schedulers import GroupScheduler, Scheduler
from mxfp._mosaic.sizes import SLAB
from mxfp.backends.weight_only import panels
from mxfp.backends.weight_only.support import WeightLayout, WeightTiling


class Arrays(NamedTuple):
    """A weight's arrays start with an axis of its matrices, which broadcasts."""

    x: Any
    values: Any
    scales: Any  # The bytes that decoding applies, or None.
    row_scales: Any  # [N], [1] for all, or None.
    run_scales: Any  # Float32 block scales, or None.
    zero_points: Any
    token_scales: Any = None  # [M], for fp8 tokens.
    shifts: Any = None  # Of folded tokens: [K / 128, M * 4].

    def of_matrix(self, x: Ref, index: jax.Array | int) -> "Arrays":
        matrix = jax.tree.map(lambda ref: ref.at[index if ref.shape[0] > 1 else 0], self)
        return matrix._replace(x=x)


class Place(NamedTuple):
    """A block's first token, first row of the weight, and first step, in one tile."""

    token: jax.Array
    row: jax.Array
    step: jax.Array
    turn: jax.Array  # How many steps the block has taken before.
    end: Any  # Tokens from this one on are not the tile's.
    slab: Any  # Which 64 of the tile's rows.

    def own_rows(self) -> jax.Array:
        return stack([self.row + panels.own_row(self.slab) + i for i in range(2)])


@dataclasses.dataclass(frozen=True)
class Config:
    layout: WeightLayout
    tiling: WeightTiling
    steps: int  # Of each split of K.

    def zeros(self) -> jax.Array:
        """A slab's sums, as `fragments.mma` places them."""
        return registers.full((2, self.tiling.tokens // 8, 2), 0)


class Walk(NamedTuple):
    """The tiles of one block, with the kernel's arrays. Each of `outs` is [splits, M, N]."""

    config: Config
    scheduler: Scheduler | GroupScheduler
    x: Ref
    weights: Sequence[Arrays]
    outs: Sequence[Ref]

    def for_each_tile(
        self,
        slab: Any,
        body: Callable[[Arrays, Ref, Place], None],
        of_no_group: Callable[[Ref, Place], None] | None = None,
    ) -> None:
        """Calls `body(memory, out, place)`, or for the tokens after all groups, `of_no_group`."""
        (config, scheduler, x, weights, outs), tiling = self, self.config.tiling
        counts = [ceil_div(out.shape[2], tiling.rows) for out in outs]

        @scheduler.for_each_tile
        def _(coordinates: Index, turn: jax.Array) -> jax.Array:
            *group, split, rows, tokens = coordinates
            matrix, start, end = group or (0, 0, x.shape[0])
            corner = start + tokens * tiling.tokens, rows * tiling.rows, split * config.steps
            place = Place(*corner, turn, end, slab)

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


def store(
    layout: WeightLayout, total: jax.Array, row_scales: Ref | None, out: Ref, place: Place
) -> None:
    """Writes the thread's two rows of a slab as neighbours in `out` [M, N]."""
    n, size = out.shape[1], out.dtype.itemsize
    slab, row = place.row + place.slab * SLAB, panels.own_row(place.slab) & (SLAB - 1)

    @pl.when(slab < n)
    def _() -> None:
        sums = regroup(lambda x: x.reshape(2, -1).T, total)
        if row_scales is not None:
            rows = place.own_rows() * int(row_scales.shape[0] > 1)
            factors = accesses.take(row_scales, rows) * panels.shortfall(layout)
            sums *= spread(factors, sums, axis=1)
        if out.dtype == jnp.bfloat16:
            sums = regroup(lambda x: x[:, None], bf16x2.pack(sums))
        first = place.token + registers.place()[2] * 2
        tokens = stack([first + i // 2 * 8 + i % 2 for i in range(len(sums))])
        offsets = jnp.where(tokens < place.end, spread(row, tokens) * size, -1)
        accesses.store(out.at[:, pl.ds(slab, SLAB)], offsets, sums, rows=tokens)
