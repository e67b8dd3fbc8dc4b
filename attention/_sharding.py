"""The labels of attention's arrays. Each device attends for its own rows and its own heads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels
from mxfp.attention._centers import Centers
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import Visibility

BATCH, HEADS = "batch", "heads"


def labels(tree: Any, roles: str) -> Any:
    """`roles` has a letter for each leading axis of the leaves: b for batch, n for heads.

    Query heads and key heads share a label, so a query head stays with its key head.
    """
    names = [{"b": BATCH, "n": HEADS}.get(role) for role in roles]
    return jax.tree.map(lambda x: Labels((*names, *[None] * x.ndim)[: x.ndim]), tree)


def token_labels(x: Any) -> Any:
    return labels(x, "bn" if isinstance(x, Tokens) and x.head_major else "b.n")


def visibility_labels(visibility: Visibility) -> Visibility:
    if visibility.query_starts is not None:  # Any token may be any row's.
        return labels(visibility, "")
    mask, blocks = labels(visibility.mask, "bn"), labels(visibility.blocks, "b.n")
    return dataclasses.replace(labels(visibility, "b"), mask=mask, blocks=blocks)


def center_labels(centers: Centers) -> Centers:
    return dataclasses.replace(labels(centers, "bn"), firsts=labels(centers.firsts, "b.n"))


def sharded_like(x: Any, fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)`, whose leaves have the first axes of `x`, and are sharded as those are."""
    mesh = meshes.mesh_of(arguments)
    if not mesh.explicit_axes:
        return fn(*arguments)

    def spec(leaf: Any) -> jax.P:
        return meshes.leaf_specs(leaf, meshes.spec_of(x)[: leaf.ndim], mesh)

    return meshes.with_result_specs(fn, mesh, lambda result: jax.tree.map(spec, result), *arguments)


def results_like(tree: Any, names: Any) -> Any:
    return jax.tree.map(lambda x, labels: Result(x.shape, x.dtype, labels), tree, names)
