"""The primitive `scaled_dot`: one GEMM of operands that are quantized already."""

import dataclasses
import math

import jax
import numpy as np

from mxfp._dot import cuts
from mxfp._dot.axes import Axes
from mxfp._dot.residual import Residual
from mxfp._numerics.formats import block_length
from mxfp._routing.router import Route
from mxfp._sharding.call import Result
from mxfp._sharding.labels import Labels, Shard
from mxfp._sharding.primitive import Primitive
from mxfp.backends.problem import Groups, Operand

scaled_dot_p = Primitive("scaled_dot")


@dataclasses.dataclass(frozen=True)
class Gemm:
    """A GEMM's route, and its result's axes, shape and sharding over Explicit mesh axes."""

    name: str
    route: Route
    axes: Axes
    shape: tuple[int, ...]
    spec: jax.P | None

    @property
    def summary(self) -> str:
        return f"{self.name} by {self.route.choice().backend.name}"

    def multiply(self, lhs: Residual, rhs: Residual, sizes: jax.Array | None) -> jax.Array:
        operands, extents, labels = _named(lhs, rhs), dict[str, int](), []
        for x, names in operands:
            extents |= dict(zip(names, x.shape, strict=True))
            labels.append(x.labels([(name,) for name in names]))
        dtype: np.dtype = self.route.problem.tree.out_dtype
        with jax.named_scope(self.name):
            return scaled_dot_p(
                self,
                (lhs, rhs, sizes),
                (*labels, None if sizes is None else Labels([None])),
                Result(self.shape, dtype, Labels(self.axes.names("bmn")), self.spec),
                sizes=extents,
                summed=_contraction(lhs),
                by_xla=sizes is not None,
            )

    @jax.named_scope("gemm")
    def __call__(
        self, shard: Shard, lhs: Residual, rhs: Residual, sizes: jax.Array | None
    ) -> jax.Array:
        """What a device does with its shards."""
        choice, problem = self.route.choice(shard), self.route.problem.tree
        operands = [x.flatten(shard, names) for x, names in _named(lhs, rhs)]
        groups = None
        if sizes is not None:
            groups = Groups(sizes, problem.groups.contracted)
            operands = [
                x.spacing.restore(operand, x.group_scales, sizes) if x.spacing else operand
                for x, operand in zip((lhs, rhs), operands, strict=True)
            ]
        if not choice.backend.takes_any_block(problem, choice.target):
            operands = _in_whole_blocks(shard, operands, lhs, rhs)
        left, right = operands
        product = choice.run(dataclasses.replace(problem, lhs=left, rhs=right, groups=groups))
        shape = self.shape if groups else shard.shape(self.shape, Labels(self.axes.names("bmn")))
        return self.axes.unflatten(product, shape)


def _named(lhs: Residual, rhs: Residual) -> list[tuple[Residual, tuple[str, ...]]]:
    return [(lhs, lhs.gemm_axes.names("bmk")), (rhs, rhs.gemm_axes.names("bnk"))]


def _contraction(x: Residual) -> tuple[str, ...]:
    return tuple(f"k{i}" for i in range(len(x.gemm_axes.contracted)))


def _in_whole_blocks(shard: Shard, operands: list[Operand], *sources: Residual) -> list[Operand]:
    """Pads both operands alike along K, if the shard cuts the blocks of either."""
    lengths = [block_length(x.format) if x.format and not x.read_as else None for x in sources]
    cut = cuts.Cut(shard, _contraction(sources[0]), math.lcm(*filter(None, lengths)))
    if not shard.cuts(cut.blocks):
        return operands
    return [
        cuts.in_whole_blocks(x, cut, length) for x, length in zip(operands, lengths, strict=True)
    ]
