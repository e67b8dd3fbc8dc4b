"""On an Explicit mesh, each device attends for its own rows of the batch and its own heads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from mxfp._routing.devices import DeviceLike, Placement
from mxfp._sharding import meshes


def place(device: DeviceLike | None, operands: Any) -> Placement:
    """Kernels can run on an Explicit mesh, as `Shards.map` gives them a `shard_map`."""
    placement = Placement.of(device, operands)
    is_ours = (
        placement.explicit and meshes.shard_count(placement.mesh, placement.mesh.auto_axes) == 1
    )
    return dataclasses.replace(placement, partitioned=None) if is_ours else placement


@dataclasses.dataclass(frozen=True)
class Shards:
    """The mesh axes that split the batch, and those that split the heads."""

    mesh: Any
    batch: tuple[str, ...]
    heads: tuple[str, ...]

    @classmethod
    def of(cls, mesh: Any, x: Any, kv_heads: int) -> "Shards":
        """Follows `x` [B, T, N, H], unless that would part a query head from its key head."""
        batch, _, heads, _ = meshes.spec_of(x)
        is_aligned = kv_heads == 1 or kv_heads % meshes.shard_count(mesh, heads) == 0
        return cls(mesh, batch, heads if is_aligned else ())

    def specs(self, tree: Any, roles: str) -> Any:
        """`roles` has a letter for each leading axis of the leaves: b for batch, n for heads."""
        spec = tuple({"b": self.batch, "n": self.heads}.get(role, ()) for role in roles)
        return jax.tree.map(
            lambda x: meshes.leaf_specs(x, (*spec, *[()] * x.ndim)[: x.ndim], self.mesh), tree
        )

    def map(self, fn: Callable[..., Any], arguments: Any, in_specs: Any, out_specs: Any) -> Any:
        mapped = jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.mesh.explicit_axes),
        )
        return mapped(*jax.reshard(arguments, meshes.on(self.mesh, in_specs)))
