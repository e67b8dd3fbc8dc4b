"""The primitive `merged_dots`: one input times several packed weights, in one launch.

A step of generation is so short that launches take much of it. The weights may also be stacks of
layers, which the kernel then reads in place, where `scan` would copy out each layer.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax

from mxfp._dot.axes import Axes
from mxfp._dot.gemm import Gemm
from mxfp._dot.gradient import Operands, Quantized, quantize
from mxfp._dot.plan import Dot
from mxfp._dot.residual import Residual
from mxfp._numerics.producers import value_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp._ops.sharding.primitive import Primitive

merged_dots_p = Primitive("merged_dots")


def merge_key(dot: Dot) -> Hashable | None:
    """What dots of one input must have in common to be merged. None if this one cannot be."""
    weight = dot.axes[1]
    is_in_order = (weight.swapped if weight.transposed else weight).order
    if dot.is_empty or not dot.placement.single_device or list(is_in_order) != sorted(is_in_order):
        return None
    route, use = dot.forward.gemm.route, dot.forward.uses[0]
    if use.quantizer and use.quantizer.stochastic:  # Each dot has noise of its own.
        return None
    if dot.forward.swapped or weight.batch or not route.choice().method.run_merged:
        return None
    return use, dot.producers[0], weight.transposed, route.problem.tree.rhs.format, dot.out.dtype


@dataclasses.dataclass(frozen=True)
class _Merged:
    gemms: tuple[Gemm, ...]

    @property
    def summary(self) -> str:
        return f"{len(self.gemms)} {self.gemms[0].summary}"

    @jax.named_scope("gemm")
    def __call__(
        self, shard: Shard, lhs: Residual, weights: list[Residual], layer: jax.Array | None
    ) -> list[jax.Array]:
        left, rights = lhs.flatten_whole(shard), [w.flatten_whole(shard) for w in weights]
        routes = [gemm.route for gemm in self.gemms]
        if run := (choice := routes[0].choice(shard)).method.run_merged:
            products = run(left, rights, routes[0].problem.tree.out_dtype, choice.target, layer)
        else:  # It is being lowered for another platform.
            if layer is not None:
                rights = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, layer), rights)
            products = [
                route.choice(shard).run(dataclasses.replace(route.problem.tree, lhs=left, rhs=rhs))
                for route, rhs in zip(routes, rights, strict=True)
            ]
        return [g.axes.unflatten(x, g.shape) for g, x in zip(self.gemms, products, strict=True)]


def _stacked(axes: Axes) -> Axes:
    return Axes((0,), *(tuple(i + 1 for i in group) for group in (axes.free, axes.contracted)))


def merged_products(
    dots: Sequence[Dot], lhs: Any, weights: Sequence[QTensor], layer: jax.Array | None
) -> list[jax.Array]:
    """Of dots with one `merge_key`, without a gradient. With a `layer`, `weights` are stacks."""
    gemms = tuple(dot.forward.gemm for dot in dots)
    axes = [dot.axes[1] if layer is None else _stacked(dot.axes[1]) for dot in dots]
    source = lax.stop_gradient(lhs if dots[0].producers[0] else value_of(lhs))
    tokens = quantize(dots[0], Operands(source, weights[0]), 0).now
    operands = tokens, list(map(Residual.of, weights, axes)), layer
    labels = jax.tree.map(lambda leaf: Labels([None] * leaf.ndim), operands)
    results = [Result(dot.out.shape, dot.out.dtype, Labels([None] * dot.out.ndim)) for dot in dots]
    with jax.named_scope("forward"):
        return merged_dots_p(_Merged(gemms), lax.stop_gradient(operands), labels, results)


def from_merged(
    dot: Dot, operands: Operands, save: bool, product: jax.Array
) -> tuple[jax.Array, Sequence[Quantized]]:
    """The `Forward` of a dot whose product a merged launch has given."""
    return product, [quantize(dot, operands, side, save) for side in (0, 1)]
