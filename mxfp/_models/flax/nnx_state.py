"""Carries NNX objects into a traced call, and their updates out of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from mxfp._models.arguments import is_nnx_object
from mxfp._models.flax.classes import plain_class, set_class
from mxfp._models.flax.nnx_graph import (
    WEIGHTS,
    Packed,
    check_nodes,
    key_orders,
    key_orders_in,
    with_aliases,
    with_key_orders,
)
from mxfp._models.settings import Settings
from mxfp._models.tracing import call_quantized
from mxfp._numerics.qtensor import is_qtensor


@dataclasses.dataclass(frozen=True)
class _Reference:
    """In a result, this stands for the module or Variable at `path` among the arguments."""

    path: tuple[Any, ...]


def _with_references(result: Any, nodes: Any) -> Any:
    if not any(map(is_nnx_object, jax.tree.leaves(result, is_nnx_object))):
        return result
    paths = {id(node): path for path, node in nnx.iter_graph(nodes) if is_nnx_object(node)}
    return jax.tree.map(
        lambda x: _Reference(paths[id(x)]) if id(x) in paths else x,
        result,
        is_leaf=lambda x: id(x) in paths,
    )


def _resolved(result: Any, nodes: Any, weights: Any) -> Any:
    """`result` with the caller's own objects. A weight that a method returns is floats."""
    leaves, tree = jax.tree.flatten(result, is_qtensor)
    packed = {id(x) for x in jax.tree.leaves(weights, is_qtensor) if is_qtensor(x)}
    leaves = [x.dequantize() if id(x) in packed else x for x in leaves]
    if any(isinstance(x, _Reference) for x in leaves):
        by_path = dict(nnx.iter_graph(nodes))
        leaves = [by_path[x.path] if isinstance(x, _Reference) else x for x in leaves]
    return jax.tree.unflatten(tree, leaves)


def call_stateful(
    fn: Callable[[Any, Sequence[Any]], Any], params: Any, objects: Sequence[Any], settings: Settings
) -> Any:
    """`call_quantized` of `fn(params, objects)`, where `params` may be a module too."""
    is_module = isinstance(params, nnx.Module)
    nodes, tag = [params if is_module else None, *objects], object()
    graph = list(nnx.iter_graph(nodes))  # Flax's walks are slow, so this one serves twice.
    orders = key_orders_in(graph)
    check_nodes((path[1:], node) for path, node in graph if path[:1] == (0,))
    settings = with_aliases(settings, params) if is_module else settings

    def pure_fn(weights: Any) -> tuple[Any, Any, Any]:
        with nnx.merge_context(tag, True) as context:
            model, *others = copies = with_key_orders(context.merge(graphdef, state), orders)
        if is_module:
            nnx.update(model, weights)
        structure, before = nnx.split(copies)
        values = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(before)}
        # The model's parts run plainly here, as this call quantizes them all.
        classes = [
            (node, type(node))
            for _, node in nnx.iter_graph(model)
            if isinstance(node, nnx.Module | Packed)
        ]
        for node, cls in classes:  # A packed weight is floats here, and filters must find it.
            set_class(node, nnx.Param if cls is Packed else plain_class(node))
        result = _with_references(fn(model if is_module else weights, others), copies)
        for node, cls in classes:
            set_class(node, cls)
        new_structure, after = nnx.split(copies)
        if new_structure != structure:
            orders.update(key_orders(copies))
            with nnx.split_context(tag) as context:
                return result, None, context.split(copies)
        # Only what changed is written back, so a jitted function may close over the model.
        changes = [
            (path, v)
            for path, v in nnx.to_flat_state(after)
            if list(map(id, jax.tree.leaves(v))) != list(map(id, values[path]))
        ]
        return result, nnx.from_flat_state(changes), None

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graphdef, state = context.split(nodes)
        weights = nnx.filter_state(state.get(0, nnx.State({})), WEIGHTS) if is_module else params
        result, changes, rebuilt = call_quantized(pure_fn, weights, settings.for_weights(weights))
        if rebuilt:
            with nnx.merge_context(tag, False) as merging:
                merging.merge(*rebuilt)
            with_key_orders(nodes, orders)
        else:
            nnx.update(nodes, changes)
    return _resolved(result, nodes, weights if is_module else None)
