"""The primitive `scaled_dot`: one GEMM of operands that are quantized already."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from mxfp._dot import cuts
from mxfp._dot.axes import Axes
from mxfp._dot.groups import in_tiles
from mxfp._dot.residual import Residual
from mxfp._numerics.formats import block_length
from mxfp._ops.operation import Route, Run
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp._pytrees import Types
from mxfp.backends.problem import Operand


@dataclasses.dataclass(frozen=True)
class Gemm(Run):
    """A GEMM's route, and its result's axes, shape and sharding over Explicit mesh axes."""

    name: str
    axes: Axes
    shape: tuple[int, ...]
    spec: jax.P | None

    @property
    def summary(self) -> str:
        return f"{self.name} by {self.route.choice().backend.name}"

    def multiply(
        self, lhs: Residual, rhs: Residual, sizes: jax.Array | None, *also: Residual
    ) -> jax.Array:
        """The product of a second pair like the first is added to it, if there is one `also`."""
        labels, extents = signature(lhs, rhs)
        dtype: np.dtype = self.route.problem.tree.out_dtype
        with jax.named_scope(self.name):
            return self.bind(
                (lhs, rhs, sizes, *also),
                (*labels, None if sizes is None else Labels([None]), *labels[: len(also)]),
                Result(self.shape, dtype, Labels(self.axes.names("bmn")), self.spec),
                sizes=extents,
                summed=contraction(lhs),
                xla_partitions=sizes is not None,
            )

    @jax.named_scope("gemm")
    def __call__(
        self, shard: Shard, lhs: Residual, rhs: Residual, sizes: jax.Array | None, *also: Residual
    ) -> jax.Array:
        """What a device does with its shards."""
        route, arrays = self.route_on(shard), self.arrays(shard, lhs, rhs, sizes)
        more = self.arrays(shard, also[0], also[1], sizes) if also else None
        if more and route.choice(shard).method.has_epilogue:
            arrays, more = arrays | {"also": (more["lhs"], more["rhs"])}, None
        product = route.solve(shard, **arrays)
        product = product + route.solve(shard, **more) if more else product
        return self.axes.unflatten(product, shard.shape(self.shape, Labels(self.axes.names("bmn"))))

    def route_on(self, shard: Shard) -> Route:
        """A ragged dot is given whole operands, and must know if XLA is going to split them."""
        if (problem := self.route.problem.tree).groups is None:
            return self.route
        groups = dataclasses.replace(problem.groups, xla_partitions=shard.xla_partitions)
        problem = Types.of(dataclasses.replace(problem, groups=groups))
        return dataclasses.replace(self.route, problem=problem)

    def arrays(
        self, shard: Shard, lhs: Residual, rhs: Residual, sizes: jax.Array | None
    ) -> dict[str, Any]:
        """The problem's fields, on a shard."""
        if sizes is not None:
            groups = dataclasses.replace(self.route_on(shard).problem.tree.groups, sizes=sizes)
            operands = [x.flatten_whole(shard) for x in (lhs, rhs)]
            if groups.contracted:
                tile = next((x.shape[2] for x in (lhs, rhs) if x.in_tiles), None)
                pairs = zip(operands, (lhs, rhs), strict=True)
                operands = [x if own.in_tiles else in_tiles(x, groups, tile) for x, own in pairs]
            return {"lhs": operands[0], "rhs": operands[1], "groups": groups}
        choice, problem = self.route.choice(shard), self.route.problem.tree
        operands = [x.flatten(shard, names) for x, names in _named(lhs, rhs)]
        if not choice.backend.takes_any_block(problem, choice.target):
            operands = _in_whole_blocks(shard, operands, lhs, rhs)
        return {"lhs": operands[0], "rhs": operands[1]}


def _named(lhs: Residual, rhs: Residual) -> list[tuple[Residual, tuple[str, ...]]]:
    return [(lhs, lhs.gemm_axes.names("bmk")), (rhs, rhs.gemm_axes.names("bnk"))]


def signature(lhs: Residual, rhs: Residual) -> tuple[list[Residual], dict[str, int]]:
    """The operands' labels, and the size of each."""
    labels, sizes = [], dict[str, int]()
    for x, names in _named(lhs, rhs):
        sizes |= dict(zip(names, x.shape, strict=True))
        labels.append(x.labels([(name,) for name in names]))
    return labels, sizes


def contraction(x: Residual) -> tuple[str, ...]:
    return tuple(f"k{i}" for i in range(len(x.gemm_axes.contracted)))


def _in_whole_blocks(shard: Shard, operands: list[Operand], *sources: Residual) -> list[Operand]:
    """Pads both operands alike along K, if the shard cuts the blocks of either."""
    lengths = [block_length(x.format) if x.format and not x.read_as else None for x in sources]
    cut = cuts.Cut(shard, contraction(sources[0]), math.lcm(*filter(None, lengths)))
    if not shard.cuts(cut.blocks):
        return operands
    return [
        cuts.in_whole_blocks(x, cut, length) for x, length in zip(operands, lengths, strict=True)
    ]
