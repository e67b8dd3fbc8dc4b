"""What lets a policy of `jax.checkpoint` find a dot's product and residuals."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from mxfp import _compat
from mxfp._ops.sharding import meshes

PRODUCT, AMAX = "mxfp.product", "mxfp.amax"
OPERANDS = ("mxfp.input", "mxfp.weight")


def prevent_duplication(result: Any) -> Any:
    """If `scan` stacks a kernel's result and something else reads it, XLA runs the kernel twice."""
    return lax.optimization_barrier(result)


@_compat.unpatched
def as_a_dot(product: jax.Array, batch_axes: int) -> jax.Array:
    """`product`, as the result of a `dot_general`, which is what the policies for dots look for.

    It is an outer product with ones, which XLA removes.
    """
    product, sharding = checkpoint_name(product, PRODUCT), meshes.sharding_of(product)
    if sharding.spec.unreduced:  # `dot_general` takes no such operand.
        return product
    axes = tuple(range(batch_axes))
    spec = meshes.as_partition_spec(meshes.spec_of(product)[:batch_axes])
    ones = meshes.zeros(product.shape[:batch_axes], product.dtype, spec, product) + 1
    with jax.named_scope(PRODUCT):
        return lax.dot_general(product, ones, (((), ()), (axes, axes)), lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class SavingAmax:
    """A policy that also saves a weight's largest magnitudes, which spares reading it again."""

    policy: Callable[..., Any] | None

    def __call__(self, primitive: Any, *types: Any, **params: Any) -> Any:
        if primitive.name == "name" and params["name"] == AMAX:
            return True
        return self.policy(primitive, *types, **params) if self.policy else False
