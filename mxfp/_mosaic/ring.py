"""The ring of shared-memory stages between the warpgroup that copies and those that multiply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._mosaic.launch import Ref


class Ring(NamedTuple):
    """The barriers of each stage. A kernel keeps the stages' buffers, indexed by slot.

    Both sides count their turns from the kernel's start, across tiles, and so agree on each turn's
    slot. The producer calls `wait_empty` and then `fill`. A consumer calls `wait_full`, reads the
    stage, and calls `release`.
    """

    full: Ref
    empty: Ref

    @classmethod
    def scratch(
        cls, stages: int, copies: int, consumers: int, cluster_axis: str | None = None
    ) -> "Ring":
        """The scratch type of a ring whose stages each take `copies` calls of `fill` or `skip`.

        Args:
          consumers: how many of a block's warpgroups release each stage.
          cluster_axis: the blocks along it fill each other's stages, so all must release them.
        """
        counts: Any = {"num_arrivals": consumers, "num_barriers": stages}
        return cls(
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.ClusterBarrier(collective_axes=(cluster_axis,), **counts)
            if cluster_axis
            else plgpu.Barrier(**counts),
        )

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def slot(self, turn: jax.Array | int) -> jax.Array:
        # An unsigned remainder takes fewer instructions.
        return lax.rem(jnp.asarray(turn).astype(jnp.uint32), jnp.uint32(self.stages))

    def wait_empty(self, turn: jax.Array | int) -> jax.Array:
        """Waits until the stage of `turn` may be overwritten, and returns its slot."""
        slot = self.slot(turn)
        plgpu.barrier_wait(self.empty.at[slot])
        return slot

    def fill(self, slot: jax.Array, source: Ref, buffer: Ref, multicast: str | None = None) -> None:
        """Starts a TMA copy to a `buffer` of the stage, in each block along `multicast`."""
        plgpu.copy_gmem_to_smem(source, buffer, self.full.at[slot], collective_axes=multicast)

    def skip(self, slot: jax.Array) -> None:
        """Stands in for a copy that this turn does not need."""
        plgpu.barrier_arrive(self.full.at[slot])

    def wait_full(self, turn: jax.Array | int) -> jax.Array:
        """Waits until the copies of `turn` have landed, and returns its slot."""
        slot = self.slot(turn)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])

    def release_all(self) -> None:
        """Each consumer starts with this, so that the first round finds every stage empty."""
        for slot in range(self.stages):
            self.release(slot)

    def drain(self) -> None:
        """The producer ends with this: a block must outlive all arrivals, its neighbour's too."""
        for slot in range(self.stages):
            plgpu.barrier_wait(self.empty.at[slot])
