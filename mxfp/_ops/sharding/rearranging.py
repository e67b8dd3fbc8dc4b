"""Explicit meshes, for operations that slice, merge or join the axes of several leaves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mxfp._ops.sharding.meshes import Spec, leaf_specs, sharding_of, spec_of, with_result_specs


def rearrange(
    fn: Callable[..., Any], operands: Sequence[Any], result_spec: Callable[[int], Spec]
) -> Any:
    """`fn(*operands)`, with each leaf sharded by `result_spec(its rank)` as far as that fits."""
    sharded = [leaf for leaf in jax.tree.leaves(operands) if any(spec_of(leaf))]
    if not sharded:
        return fn(*operands)
    mesh = sharding_of(sharded[0]).mesh

    def specs_of(result: Any) -> Any:
        return leaf_specs(result, result_spec(result.ndim), mesh)

    return jax.jit(functools.partial(with_result_specs, fn, mesh, specs_of))(*operands)
