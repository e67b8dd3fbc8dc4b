"""Calls on one layer of a stack, which a kernel can read and write where it lies."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from mxfp._ops.operation import Run
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.labels import Labels, Shard


@dataclasses.dataclass(frozen=True, eq=False)
class Layered:
    """`stack[number]`, not yet copied out. To `launch`, and in a pytree, it stands for an array."""

    stack: jax.Array
    number: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    def reshape(self, shape: Sequence[int]) -> "Layered":
        return Layered(self.stack.reshape(len(self.stack), *shape), self.number)

    def read(self) -> jax.Array:
        return lax.dynamic_index_in_dim(self.stack, self.number, keepdims=False)

    def stack_with(self, x: "jax.Array | Layered") -> jax.Array:
        """The stack, with `x` as this layer. A `Layered` was made from this one, in place."""
        if isinstance(x, Layered):
            return x.stack
        return lax.dynamic_update_index_in_dim(self.stack, x, self.number, 0)


class LayerRun(Run):
    """A run whose method may take `Layered` inputs.

    Attributes:
      updates: its results are new versions of its first inputs.
    """

    updates = False


@dataclasses.dataclass(frozen=True)
class _OnLayers:
    call: Call
    is_stacked: tuple[bool, ...]

    def __call__(self, shard: Shard, *inputs: jax.Array) -> list[jax.Array]:
        run: Any = self.call.run
        pairs = zip(inputs[:-1], self.is_stacked, strict=True)
        given: list[Any] = [Layered(x, inputs[-1]) if flag else x for x, flag in pairs]
        copies = not run.route.choice(shard).method.reads_layers
        taken = (x.read() if copies and isinstance(x, Layered) else x for x in given)
        results = self.call.on(shard, *taken)
        if not run.updates:
            return results
        versions = zip(given, results, strict=False)
        return [old.stack_with(new) if isinstance(old, Layered) else new for old, new in versions]


def on_layers(call: Call, is_stacked: Sequence[bool], count: int) -> Call:
    """The call that takes stacks of `count` layers for some inputs, and last, a layer's number.

    What it updates comes back as a stack too.
    """
    run: Any = call.run
    grows = [run.updates and is_stacked[i] for i in range(len(call.results))]

    def stacked(labels: Sequence[Labels], flags: Sequence[bool]) -> tuple[Labels, ...]:
        return tuple(Labels([None] * f + [*x]) for x, f in zip(labels, flags, strict=True))

    old, pairs = call.signature, zip(call.results, grows, strict=True)
    inputs, outputs = (*stacked(old.inputs, is_stacked), Labels()), stacked(old.outputs, grows)
    return dataclasses.replace(
        call,
        run=_OnLayers(call, tuple(is_stacked)),
        in_tree=jax.tree.structure((0,) * len(inputs)),
        out_tree=jax.tree.structure([0] * len(outputs)),
        signature=dataclasses.replace(old, inputs=inputs, outputs=outputs),
        results=tuple(dataclasses.replace(r, shape=(count,) * f + r.shape) for r, f in pairs),
    )
