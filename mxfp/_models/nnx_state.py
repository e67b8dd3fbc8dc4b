"""Carries NNX objects into a traced call, and their updates out of it."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from mxfp._models.settings import Settings
from mxfp._models.tracing import call_quantized
from mxfp._pytrees import replaced

PLAIN_CLASS = "_mxfp_plain_class"  # On a wrapped module's class: the class that it had.


class Packed(nnx.Variable):
    """Holds a QTensor in place of an `nnx.Param`, so that no gradient or optimizer reaches it."""


WEIGHTS = nnx.Any(nnx.Param, Packed)


def is_stateful(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def modules(model: Any) -> list[tuple[tuple[Any, ...], nnx.Module]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]


def plain_class(module: Any) -> type:
    return vars(type(module)).get(PLAIN_CLASS, type(module))


def set_class(module: Any, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


def call_stateful(
    fn: Callable[..., Any], params: Any, args: Any, kwargs: Any, settings: Settings
) -> Any:
    """`call_quantized`, where `params` may be a module, and other arguments may hold state."""
    is_module = isinstance(params, nnx.Module)
    leaves, tree = jax.tree.flatten((args, kwargs), is_stateful)
    stateful = [i for i, leaf in enumerate(leaves) if is_stateful(leaf)]
    nodes, tag = [params if is_module else None, *(leaves[i] for i in stateful)], object()

    def pure_fn(weights: Any) -> tuple[Any, Any, Any]:
        with nnx.merge_context(tag, True) as context:
            model, *others = copies = context.merge(graphdef, state)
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
        args, kwargs = jax.tree.unflatten(tree, replaced(leaves, stateful, others))
        result = fn(model if is_module else weights, *args, **kwargs)
        for node, cls in classes:
            set_class(node, cls)
        new_structure, after = nnx.split(copies)
        if new_structure != structure:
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
        weights = nnx.state(params, WEIGHTS) if is_module else params
        result, changes, rebuilt = call_quantized(pure_fn, weights, settings)
        if rebuilt:
            with nnx.merge_context(tag, False) as merging:
                merging.merge(*rebuilt)
        else:
            nnx.update(nodes, changes)
    return result
