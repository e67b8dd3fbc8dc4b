"""Turns a problem into the arrays of a weight-only kernel, and its results back into products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import ceil_div, crop, pad_to_multiple, prevent_constant_folding, round_up
from mxfp._mosaic import schedulers
from mxfp._mosaic.indices import div_up
from mxfp._mosaic.schedulers import Group, GroupedOrder, TileOrder
from mxfp._mosaic.sizes import SLAB
from mxfp._numerics import rounding
from mxfp._numerics.formats import block_length
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp._ops.sharding.layers import Layered
from mxfp.backends.groups import Groups, tile_count
from mxfp.backends.problem import GemmProblem, Operand
from mxfp.backends.weight_only.panels import quarter_order
from mxfp.backends.weight_only.support import WeightLayout, WeightTiling, bf16_terms
from mxfp.backends.weight_only.tiles import Arrays
from mxfp.backends.xla.reference import widen


class Products(NamedTuple):
    """bf16 `x` [M, K] times each of `weights` [matrices, N, K], which have one format.

    Attributes:
      transposed: the weights are views of [matrices, K, N].
      sizes: of a group of tokens for each matrix of the one weight. Unused matrices are not read.
      layer: which matrix meets all the tokens, if there are several.
      token_scales: [1, M]. With them, `x` is fp8.
      shifts: if that is folded, int8 [1, K / 128, M * 4].
    """

    x: jax.Array
    weights: Sequence[QTensor]
    transposed: bool
    out_dtype: np.dtype
    sizes: jax.Array | None = None
    layer: jax.Array | None = None
    token_scales: jax.Array | None = None
    shifts: jax.Array | None = None

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout(self.weights[0].format, self.transposed)

    @property
    def widths(self) -> list[int]:
        return [weight.shape[1] for weight in self.weights]

    @property
    def extent(self) -> tuple[int, int, int, int]:
        """M, the sum of each weight's N, K, and the number of groups."""
        groups = 1 if self.sizes is None else len(self.sizes)
        return len(self.x), sum(self.widths), self.x.shape[1], groups

    def steps(self, tiling: WeightTiling) -> int:
        """Of each split of K."""
        return ceil_div(self.x.shape[1], self.layout.step * tiling.splits)

    def order(self, tiling: WeightTiling) -> TileOrder | GroupedOrder:
        """Tiles in flight share rows of the weight. Several weights' tiles follow each other."""
        m, _, _, groups = self.extent
        *grid, tokens = tiling.grid(m, sum(round_up(n, tiling.rows) for n in self.widths))
        if self.sizes is None:
            return schedulers.row_major(*grid, tokens)

        def of_group(group: Group) -> TileOrder:
            return schedulers.row_major(*grid, div_up(group.size, tiling.tokens))

        most = math.prod(grid) * min(tile_count(m, groups + 1, tiling.tokens), m)
        return GroupedOrder(most, m, groups + 1, of_group)

    def by(
        self, launch: Callable[..., list[jax.Array]], kernel: Any, tiling: WeightTiling
    ) -> list[jax.Array]:
        """Has `launch(body, inputs, outputs, order)` run `kernel(scheduler, x, weights, outs)`."""
        m, splits, layer = len(self.x), tiling.splits, self.layer
        arrays = [_arrays(self.layout, weight, layer) for weight in self.weights]
        arrays = [a._replace(token_scales=self.token_scales, shifts=self.shifts) for a in arrays]
        if layer is not None:
            arrays = jax.tree.map(lambda a: Layered(a[:, None], layer) if len(a) > 1 else a, arrays)
        tree: Any
        inputs, tree = jax.tree.flatten((_tokens(self.layout, tiling, self.x), arrays))

        def body(scheduler: Any, *refs: Any, **scratch: Any) -> None:
            kernel(scheduler, *tree.unflatten(refs[: len(inputs)]), refs[len(inputs) :], **scratch)

        is_final = self.out_dtype == jnp.bfloat16 and splits == 1
        dtype = self.out_dtype if is_final else np.dtype(np.float32)
        results = launch(
            body,
            inputs if self.sizes is None else [self.sizes, *inputs],
            [jax.ShapeDtypeStruct((splits, m, round_up(n, SLAB)), dtype) for n in self.widths],
            self.order(tiling),
        )
        return [
            crop(parts.sum(axis=0) if splits > 1 else parts[0], (m, n)).astype(self.out_dtype)
            for parts, n in zip(results, self.widths, strict=True)
        ]


Kernel: TypeAlias = Callable[[Products, Target], list[jax.Array]]


def _tokens(layout: WeightLayout, tiling: WeightTiling, x: jax.Array) -> jax.Array:
    if tiling.by_quarters:
        steps = pad_to_multiple(x, {1: layout.step}).reshape(len(x), -1, layout.step)
        x = steps[..., quarter_order(layout)].reshape(len(x), -1)
    return pad_to_multiple(x, {1: 16 // x.dtype.itemsize})


def _arrays(layout: WeightLayout, weight: QTensor, layer: jax.Array | None) -> Arrays:
    """Copies need rows to start every 16 bytes. Of a stack, XLA pads no more than the `layer`."""

    def of_layer(leaf: jax.Array) -> jax.Array:
        return leaf if layer is None or len(leaf) == 1 else lax.dynamic_index_in_dim(leaf, layer)

    def padded(leaf: jax.Array, multiples: dict[int, int]) -> jax.Array:
        is_whole = not any(leaf.shape[axis] % n for axis, n in multiples.items())
        return leaf if is_whole else pad_to_multiple(of_layer(leaf), multiples)

    def as_stored(leaf: jax.Array) -> jax.Array:
        return prevent_constant_folding(leaf.mT if layout.transposed else leaf)

    def for_copies(leaf: jax.Array, least: int = 1) -> jax.Array:
        is_short = layout.transposed and leaf.shape[-1] < least
        return padded(as_stored(leaf), {-2: least if is_short else 1, -1: 16})

    has_blocks = block_length(weight.format) or layout.scales_sums
    row_scales = weight.tensor_scale if has_blocks else weight.scales
    if row_scales is not None:
        row_scales = padded(row_scales[..., 0], {-1: SLAB if row_scales.shape[1] > 1 else 1})
    return Arrays(
        None,
        for_copies(weight.values),
        for_copies(weight.scales, layout.blocks).view(jnp.uint8) if layout.blocks else None,
        row_scales,
        as_stored(weight.scales) if layout.scales_sums else None,
        jax.tree.map(as_stored, weight.zero_points),
    )


def _in_bf16_terms(x: jax.Array, count: int) -> jax.Array:
    """[M, K] as [M * count, K], where each token is exactly the sum of so many rows."""
    terms = jnp.stack(rounding.split_into_bf16(x, count), axis=1)
    return lax.collapse(terms, 0, 2).astype(jnp.bfloat16)


def several_weights(
    kernel: Kernel,
    tokens: Operand,
    weights: Sequence[Operand],
    out_dtype: np.dtype,
    target: Target,
    layer: jax.Array | None = None,
    groups: Groups | None = None,
) -> list[jax.Array]:
    floats, row_scales = widen(tokens, target, rounds=True)
    (_, m, _), terms, stored = floats.shape, bf16_terms(tokens), [w.data for w in weights]
    sizes, is_final = None if groups is None else groups.sizes, terms == 1 and row_scales is None
    products = Products(
        floats[0] if terms == 1 else _in_bf16_terms(floats[0], terms),
        cast(list[QTensor], stored),
        weights[0].transposed,
        out_dtype if is_final else np.dtype(np.float32),
        sizes if sizes is None or terms == 1 else sizes.clip(0, m) * terms,
        layer,
    )

    def finish(x: jax.Array) -> jax.Array:
        x = x[None] if terms == 1 else x.reshape(1, m, terms, -1).sum(axis=2)
        if row_scales is not None:
            x = groups.masked(x * row_scales, 1) if groups else x * row_scales
        return x.astype(out_dtype)

    return list(map(finish, kernel(products, target)))


def one_weight(
    several: Callable[..., list[jax.Array]],
    problem: GemmProblem,
    target: Target,
    weight_first: bool,
) -> jax.Array:
    x, w = (problem.rhs, problem.lhs) if weight_first else (problem.lhs, problem.rhs)
    (product,) = several(x, [w], problem.out_dtype, target, groups=problem.groups)
    return product.mT if weight_first else product
