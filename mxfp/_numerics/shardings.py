"""`leaf_shardings`."""

from typing import Any

import jax
from jax.tree_util import keystr

from mxfp._numerics.qtensor import QTensor, is_qtensor
from mxfp._ops.sharding import meshes


def _for_leaves(q: QTensor, sharding: Any, name: str) -> Any:
    if isinstance(sharding, QTensor):  # As tree.map makes it: one for each leaf.
        sharding = sharding.values
    if isinstance(sharding, jax.NamedSharding):
        mesh, spec = sharding.mesh, sharding.spec
    elif isinstance(sharding, jax.P):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
    else:
        return jax.tree.map(lambda _: sharding, q)
    if len(spec) > q.ndim:
        raise ValueError(f"{spec} has more axes than tree{name}, {q}. Pass a shorter one.")
    axes = meshes.as_spec(spec, q.ndim)
    if unknown := {axis for entry in axes for axis in entry} - set(mesh.axis_names):
        raise ValueError(
            f"{spec}, for tree{name}, names {sorted(unknown)}, but the current mesh has the axes "
            f"{mesh.axis_names}. Call this under jax.set_mesh, or pass a NamedSharding."
        )
    specs = meshes.leaf_specs(q, axes, mesh)
    if isinstance(sharding, jax.P):
        return specs
    return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)


def leaf_shardings(tree: Any, shardings: Any) -> Any:
    """Turns shardings of QTensors' logical shapes into shardings of their leaves.

    The result suits `jax.device_put` and the `in_shardings` of `jax.jit`. An axis of a QTensor's
    leaf that cannot be shared out evenly, such as that of a row's one scale, is replicated. Plain
    arrays keep the sharding that they are given.

    Args:
      tree: a pytree of QTensors and arrays, real or abstract, such as NNX state.
      shardings: `tree`, or a prefix of it, with a Sharding, a PartitionSpec or None for each
        QTensor and array. Only the paths must agree, so those of the unquantized model will do.

    >>> mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    >>> q = mxfp.quantize(jnp.ones((4, 64)), "fp8")
    >>> shardings = mxfp.leaf_shardings(q, jax.NamedSharding(mesh, jax.P(None, "model")))
    >>> q = jax.device_put(q, shardings)
    >>> q.values.is_fully_replicated, q.scales.is_fully_replicated
    (False, True)
    """
    given = dict(jax.tree.leaves_with_path(shardings, lambda x: x is None or is_qtensor(x)))

    def find(path: tuple[Any, ...], x: Any) -> Any:
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in given), None)
        if prefix is None:
            raise ValueError(
                f"shardings has no entry for tree{keystr(path)}. Add one; None leaves it to JAX."
            )
        return _for_leaves(x, given[prefix], keystr(path)) if is_qtensor(x) else given[prefix]

    return jax.tree.map_with_path(find, tree, is_leaf=is_qtensor)
