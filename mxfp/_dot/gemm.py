"""The primitive `scaled_dot`: one GEMM of operands that are quantized already."""

import dataclasses
import math

import jax
import numpy as np

from mxfp._dot import cuts
from mxfp._dot.axes import Axes
from mxfp._dot.groups import in_tiles
from mxfp._dot.residual import Residual
from mxfp._numerics.formats import block_length
from mxfp._ops.operation import Run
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

    def multiply(self, lhs: Residual, rhs: Residual, sizes: jax.Array | None) -> jax.Array:
        labels, extents = signature(lhs, rhs)
        dtype: np.dtype = self.route.problem.tree.out_dtype
        with jax.named_scope(self.name):
            return self.bind(
                (lhs, rhs, sizes),
                (*labels, None if sizes is None else Labels([None])),
                Result(self.shape, dtype, Labels(self.axes.names("bmn")), self.spec),
                sizes=extents,
                summed=contraction(lhs),
                xla_partitions=sizes is not None,
            )

    @jax.named_scope("gemm")
    def __call__(
        self, shard: Shard, lhs: Residual, rhs: Residual, sizes: jax.Array | None
    ) -> jax.Array:
        """What a device does with its shards."""
        if sizes is not None:
            return self._of_groups(shard, lhs, rhs, sizes)
        product = self.route.solve(shard, **self.operands(shard, lhs, rhs))
        return self.axes.unflatten(product, shard.shape(self.shape, Labels(self.axes.names("bmn"))))

    def operands(self, shard: Shard, lhs: Residual, rhs: Residual) -> dict[str, Operand]:
        """A dense problem's, on a shard."""
        choice, problem = self.route.choice(shard), self.route.problem.tree
        operands = [x.flatten(shard, names) for x, names in _named(lhs, rhs)]
        if not choice.backend.takes_any_block(problem, choice.target):
            operands = _in_whole_blocks(shard, operands, lhs, rhs)
        return {"lhs": operands[0], "rhs": operands[1]}

    def _of_groups(self, shard: Shard, lhs: Residual, rhs: Residual, sizes: jax.Array) -> jax.Array:
        """A ragged dot gets whole operands, which only XLA's partitioner may split."""
        problem = self.route.problem.tree
        groups = dataclasses.replace(problem.groups, xla_partitions=shard.xla_partitions)
        route = dataclasses.replace(
            self.route, problem=Types.of(dataclasses.replace(problem, groups=groups))
        )
        groups = dataclasses.replace(groups, sizes=sizes)
        left, right = lhs.flatten_whole(shard), rhs.flatten_whole(shard)
        if groups.contracted:
            tile = next((x.shape[2] for x in (lhs, rhs) if x.in_tiles), None)
            left = left if lhs.in_tiles else in_tiles(left, groups, tile)
            right = right if rhs.in_tiles else in_tiles(right, groups, tile)
        product = route.solve(shard, lhs=left, rhs=right, groups=groups)
        return self.axes.unflatten(product, self.shape)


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
