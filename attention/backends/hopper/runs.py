"""The frame that the flash kernels share: a block holds a run of tokens, and streams tiles by."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from mxfp._arrays import round_up
from mxfp._mosaic import schedulers, warpgroups
from mxfp._mosaic.indices import Index
from mxfp._mosaic.launch import Ref
from mxfp._mosaic.ring import Ring
from mxfp._mosaic.schedulers import Scheduler
from mxfp._mosaic.sizes import SHARED_BYTES, SLAB
from mxfp.attention.backends.hopper.masks import Mask, Steps

LOG2_E = math.log2(math.e)  # The hardware raises 2 to a power, not e.
_BARRIER_BYTES, _ALIGNMENT, _MAX_STAGES = 512, 1024, 4


class Stream(NamedTuple):
    """A ring and its buffers, whose first axis is the slot."""

    ring: Ring
    buffers: Any

    @classmethod
    def scratch(cls, buffers: Any, consumers: int) -> "Stream":
        """A stack of panels takes a copy for each, and any other buffer takes one."""
        leaves = jax.tree.leaves(buffers)
        copies = sum(x.shape[1] if len(x.shape) == 4 else 1 for x in leaves)
        return cls(Ring.scratch(leaves[0].shape[0], copies, consumers), buffers)

    def stage(self, slot: jax.Array) -> Any:
        return jax.tree.map(lambda ref: ref.at[slot], self.buffers)

    def wait(self, turn: jax.Array | int) -> Any:
        return self.stage(self.ring.wait_full(turn))

    def release(self, turn: jax.Array | int) -> None:
        self.ring.release(self.ring.slot(turn))


def most_stages(scratch: Callable[[int], Any]) -> int:
    """The largest count, or 0, for which the types `scratch(count)` fit in shared memory."""

    def size(count: int) -> int:
        leaves = jax.tree.leaves(scratch(count))
        return sum(round_up(math.prod(x.shape) * x.dtype.itemsize, _ALIGNMENT) for x in leaves)

    counts = range(_MAX_STAGES, 0, -1)
    return next((n for n in counts if size(n) + _BARRIER_BYTES <= SHARED_BYTES), 0)


@dataclasses.dataclass(frozen=True)
class Run:
    """Consecutive tokens of one head, and the steps in which they meet the other tokens' tiles."""

    number: jax.Array
    batch: jax.Array
    head: jax.Array
    kv_head: jax.Array
    mask: Mask
    first: jax.Array
    end: jax.Array
    turn: jax.Array  # How many steps came before this run's first.

    @property
    def start(self) -> jax.Array:
        return self.number * (self.mask.slabs * SLAB)

    @property
    def slab(self) -> jax.Array:
        return self.number * self.mask.slabs + lax.axis_index("warpgroup")

    @property
    def zero(self) -> jax.Array:
        """Pallas lets a copy reach past an edge only from a traced start."""
        return 0 * self.batch

    def slab_steps(self) -> Steps:
        return self.mask.slab_steps(self.slab, self.end)

    def turn_of(self, step: jax.Array) -> jax.Array:
        return self.turn + step - self.first


ForEachRun = Callable[[Callable[[Run], None]], None]


def launch_runs(
    kernel: Callable[..., None],
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct],
    mask: Mask,
    heads: tuple[int, int, int],
    multiprocessors: int,
    grows: bool = True,
    **options: Any,
) -> list[jax.Array]:
    """Runs `kernel(for_each_run, inputs, outputs, **scratch)` in a block on each multiprocessor.

    Args:
      heads: the batch, the heads that have runs, and how many of those share a key head.
      grows: later runs have more steps, if attention is causal.
    """
    leaves, tree = jax.tree.flatten((inputs, mask))

    def body(scheduler: Scheduler, *refs: Ref, **scratch: Any) -> None:
        inputs, mask = jax.tree.unflatten(tree, refs[: len(leaves)])

        def for_each_run(visit: Callable[[Run], None]) -> None:
            @scheduler.for_each_tile
            def _(coordinates: Index, turn: jax.Array) -> jax.Array:
                number, batch, head = coordinates
                kv_head = lax.div(head, heads[2])
                own = mask.of_head(batch, kv_head)
                first, end = own.run_steps(number)
                visit(Run(number, batch, head, kv_head, own, first, end, turn))
                return turn + end - first

        kernel(for_each_run, inputs, refs[len(leaves) :], **scratch)

    runs = mask.steps.first.shape[2] // mask.slabs
    order = schedulers.longest_first(runs, *heads[:2], grows=grows)
    options |= {"approx_math": True, "reduces_across_warps": False}
    return warpgroups.launch_persistent(
        body, leaves, outputs, order, multiprocessors, mask.slabs, **options
    )
