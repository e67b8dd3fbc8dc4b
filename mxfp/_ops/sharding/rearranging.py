"""Explicit meshes, for operations that slice, merge or join the axes of several leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from mxfp._ops.sharding.meshes import Spec, automatically, leaf_specs, sharding_of, spec_of


def rearrange(
    fn: Callable[..., Any], operands: Sequence[Any], result_spec: Callable[[int], Spec]
) -> Any:
    """`fn(*operands)`, with each leaf sharded by `result_spec(its rank)` as far as that fits.

    JAX's own rules would judge each leaf by its own shape, and refuse the short ones.
    """
    sharded = [leaf for leaf in jax.tree.leaves(operands) if any(spec_of(leaf))]
    if not sharded:
        return fn(*operands)
    mesh = sharding_of(sharded[0]).mesh
    plain = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), operands)
    result = jax.eval_shape(fn, *plain)
    specs = leaf_specs(result, result_spec(result.ndim), mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(automatically(fn, mesh, specs))(*operands)
