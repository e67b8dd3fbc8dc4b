"""What the wrappers need to know of an NNX model: its modules, its weights and their paths."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from mxfp._models.arguments import is_nnx_object
from mxfp._models.settings import Settings
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp._pytrees import reorder

Path = tuple[Any, ...]


def _leaf_specs(q: QTensor, spec: jax.P, mesh: Any) -> Any:
    axes = meshes.as_spec(spec, q.ndim)
    if {name for names in axes for name in names} <= set(mesh.axis_names):
        return meshes.leaf_specs(q, axes, mesh)

    def fit(leaf: Any) -> jax.P:  # Without the mesh, only an axis of one entry is known not to fit.
        return jax.P(*(a or None if n > 1 else None for n, a in zip(leaf.shape, axes, strict=True)))

    return jax.tree.map(fit, q)


class Packed(nnx.Variable):
    """Holds a QTensor in place of an `nnx.Param`, so that no gradient or optimizer reaches it."""

    def replace(self, *args: Any, **kwargs: Any) -> Any:
        """`nnx.get_partition_spec` passes the weight's spec, and gets one that fits each leaf."""
        q = self.get_raw_value()
        if args and isinstance(args[0], jax.P) and isinstance(q, QTensor) and any(args[0]):
            placed = getattr(getattr(q.values, "sharding", None), "mesh", None)
            mesh = self.get_metadata("mesh", None) or placed or jax.sharding.get_abstract_mesh()
            args = (_leaf_specs(q, args[0], mesh), *args[1:])
        return super().replace(*args, **kwargs)


WEIGHTS = nnx.Any(nnx.Param, Packed)


def modules(model: Any) -> list[tuple[Path, nnx.Module]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]


def _as_dict(node: Any) -> dict[Any, Any] | None:
    return vars(node) if isinstance(node, nnx.Dict) else node if isinstance(node, dict) else None


def key_orders_in(graph: Iterable[tuple[Path, Any]]) -> dict[Path, tuple[Any, ...]]:
    """The keys of each dict, by its path. Flax sorts them whenever it rebuilds one."""
    return {path: tuple(entries) for path, node in graph if (entries := _as_dict(node))}


def key_orders(model: Any) -> dict[Path, tuple[Any, ...]]:
    return key_orders_in(nnx.iter_graph(model))


def with_key_orders(model: Any, orders: Mapping[Path, tuple[Any, ...]]) -> Any:
    for path, node in list(nnx.iter_graph(model)) if orders else ():
        if entries := _as_dict(node):
            reorder(entries, orders.get(path, ()))
    return model


def clone(model: Any) -> Any:
    return with_key_orders(nnx.clone(model), key_orders(model))


def check_variables(model: Any) -> None:
    check_nodes(nnx.iter_graph(model))


def check_nodes(graph: Iterable[tuple[Path, Any]]) -> None:
    for path, node in graph:
        if isinstance(node, nnx.Variable) and (node.hijax or (node.ref and WEIGHTS(path, node))):
            raise TypeError(
                f"The Variable {'/'.join(map(str, path))!r} has "
                f"{'hijax' if node.hijax else 'ref'}=True, but a wrapper must trace plain arrays. "
                "Convert the model first, with nnx.with_vars(model, hijax=False, ref=False)."
            )


def _variables(node: Any, prefix: str, ancestors: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """Unlike Flax's own walk, this goes to a shared node by each of its paths."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    for key, attribute in vars(node).items():
        for keys, child in jax.tree.leaves_with_path({key: attribute}, is_nnx_object):
            if isinstance(child, nnx.Variable):
                yield prefix + name(keys), child
            elif is_nnx_object(child) and id(child) not in ancestors:
                yield from _variables(child, f"{prefix}{name(keys)}/", ancestors | {id(child)})


def with_aliases(settings: Settings, model: Any) -> Settings:
    """`jax.jit` unties shared weights and `nnx.jit` does not, so the ties are noted beforehand."""
    if not settings.needs_paths or settings.aliases or settings.prefix:
        return settings
    paths = collections.defaultdict(list)
    for path, variable in _variables(model, "", frozenset([id(model)])):
        paths[id(variable)].append(path)
    shared = (tuple(sorted(each)) for each in paths.values() if len(each) > 1)
    return dataclasses.replace(settings, aliases=tuple(sorted(shared)))
