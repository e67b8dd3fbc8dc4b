"""Labels say what part each axis plays in an operation, as an einsum's letters do.

From them and from the shardings that it is given, `Signature.split` decides which mesh axes
split each label. Every kind of mesh goes through that one decision.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._arrays import iota, nominal
from mxfp._ops.sharding.meshes import Spec

MeshAxes: TypeAlias = tuple[str, ...]


class Blocks(NamedTuple):
    """Runs of `length` values along the axes `labels`, flattened.

    As the label of an axis, such as that of a tensor's scales, it says that the axis counts them.
    """

    labels: tuple[str, ...]
    length: int


class Labels(tuple[str | Blocks | None, ...]):
    """The label of each axis of an array. None keeps an axis whole. This is a pytree leaf."""

    @property
    def names(self) -> list[str | None]:
        return [label.labels[0] if isinstance(label, Blocks) else label for label in self]


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's share of an operation.

    Attributes:
      sizes: each label's size over all devices.
      split: the mesh axes that split each label, if any do.
      platform: what the program is being lowered for, if that is known.
      xla_partitions: the arrays are whole, and XLA's partitioner will split the program.
      for_export: `jax.export` is lowering the program.
    """

    sizes: Mapping[str, int]
    mesh_shape: Mapping[str, int] = dataclasses.field(default_factory=dict)
    split: Mapping[str, MeshAxes] = dataclasses.field(default_factory=dict)
    platform: str | None = None
    xla_partitions: bool = False
    for_export: bool = False

    def mesh_axes(self, labels: Sequence[str | None]) -> MeshAxes:
        return tuple(axis for label in labels if label for axis in self.split.get(label, ()))

    def count(self, label: str) -> int:
        """How many shards `label` has."""
        return math.prod(self.mesh_shape[axis] for axis in self.mesh_axes([label]))

    def size(self, label: str) -> int:
        return self.sizes[label] // self.count(label)

    def volume(self, labels: Iterable[str]) -> int:
        """How many values an array with `labels` has."""
        sizes = map(self.size, labels)
        return math.prod(map(nominal, sizes))

    def run_length(self, labels: Sequence[str]) -> int:
        """How many values in a row this shard holds of the flattened `labels`."""
        last_split = max((i for i, label in enumerate(labels) if self.count(label) > 1), default=0)
        return math.prod(map(self.size, labels[last_split:]))

    def cuts(self, blocks: Blocks) -> bool:
        """Whether the edge of a shard falls inside a block."""
        is_split = any(self.count(label) > 1 for label in blocks.labels)
        return is_split and self.run_length(blocks.labels) % blocks.length != 0

    def positions(self, labels: Sequence[str]) -> jax.Array:
        """For each value of this shard, its index along the flattened `labels`."""
        flat = jnp.zeros(1, jnp.int32)
        for label in labels:
            own = iota(self.size(label))
            if axes := self.mesh_axes([label]):
                own += lax.axis_index(axes) * self.size(label)
            flat = (flat[:, None] * self.sizes[label] + own[None]).ravel()
        return flat

    def shape(self, shape: Sequence[int], labels: Labels) -> tuple[int, ...]:
        """That of this shard's part of an array."""
        counts = (math.prod(map(self.mesh_shape.__getitem__, axes)) for axes in self.spec(labels))
        return tuple(
            1 if size == 1 else size // count for size, count in zip(shape, counts, strict=True)
        )

    def spec(self, labels: Labels) -> Spec:
        """How an array is sharded. Every device has all of the blocks that a shard would cut."""
        return tuple(
            () if isinstance(label, Blocks) and self.cuts(label) else self.mesh_axes([name])
            for label, name in zip(labels, labels.names, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Signature:
    """The labels of an operation's arrays.

    Attributes:
      operands: the inputs whose shardings count.
      summed: if one of these labels is split, a result that lacks it is a partial sum.
      whole: blocks that no shard may cut.
      leading: labels that are split as in the first input, whatever the others would like.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    sizes: tuple[tuple[str, int], ...]
    operands: tuple[int, ...]
    summed: tuple[str, ...]
    whole: tuple[Blocks, ...]
    leading: tuple[str, ...] = ()

    def split(
        self, inputs: Sequence[Spec], outputs: Sequence[Spec], mesh_shape: Mapping[str, int]
    ) -> Shard:
        """A split under which little has to move, given how the arrays are sharded.

        What all operands agree on comes first, as it moves none of them. The results come next,
        so that FSDP gathers its weights. Mesh axes that are still free follow the operands,
        the largest first.
        """

        def by_label(labels: Labels, spec: Spec) -> dict[str, MeshAxes]:
            return {name: axes for name, axes in zip(labels.names, spec, strict=True) if name}

        shard = Shard(dict(self.sizes), mesh_shape)
        if not any(axes for spec in (*inputs, *outputs) for axes in spec):
            return shard
        operands = [by_label(self.inputs[i], inputs[i]) for i in self.operands]
        operands.sort(key=shard.volume, reverse=True)
        agreed = {
            label: functools.reduce(_common_prefix, (each.get(label, ()) for each in operands))
            for label, _ in self.sizes
            if operands
        }
        kept = {name for labels in self.outputs for name in labels.names if name}
        for i, each in enumerate(operands):
            # Gathering an operand that is smaller than the result beats summing the result.
            if shard.volume(each) <= shard.volume(kept):
                operands[i] = {label: axes for label, axes in each.items() if label in kept}
        first = by_label(self.inputs[0], inputs[0]) if self.leading else {}
        led = {label: first.get(label, ()) for label in self.leading}
        for wishes in (led, agreed, *map(by_label, self.outputs, outputs), *operands):
            for label, axes in wishes.items():
                shard = self._extended(shard, label, axes)
        return shard

    def _extended(self, shard: Shard, label: str, axes: MeshAxes) -> Shard:
        """`shard`, with `label` split over as many of `axes` as it can be."""
        own, taken = shard.mesh_axes([label]), shard.mesh_axes(list(shard.split))
        free = tuple(axis for axis in axes[len(own) :] if axis not in taken)
        for count in range(len(free) if axes[: len(own)] == own else 0, 0, -1):
            finer = dataclasses.replace(shard, split={**shard.split, label: own + free[:count]})
            if finer.sizes[label] % finer.count(label) == 0 and not any(
                map(finer.cuts, self.whole)
            ):
                return finer
        return shard


def _common_prefix(first: MeshAxes, second: MeshAxes) -> MeshAxes:
    return next(first[:n] for n in range(len(first), -1, -1) if first[:n] == second[:n])
