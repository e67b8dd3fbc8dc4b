"""A primitive that labels a value, and changes nothing else.

Unlike a record kept in Python, a tag goes wherever its value goes: into `jit`'s cache, and through
`scan`, `vmap` and `grad`. It stays on the value, and is not copied to its derivative.
"""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mxfp._jaxpr.graph import Graph

TAG = "tag"
# A library function or a transformation may put these between an operation and its result.
_FINISHING = {
    "convert_element_type", "mul", "pvary", "reduce_precision", "reshape", "reshard", "transpose",
    TAG,
}  # fmt: skip


class _Tag(core.Primitive):
    """JAX rewrites some types before it lowers, as it does unreduced arrays from 0.12."""

    def is_high(self, *types: Any, **params: Any) -> bool:
        return any(x.is_high for x in types)

    def to_lojax(self, x: Any, *_: Any, label: Hashable) -> Any:
        return x


def _batch(operands: Any, axes: Any, *, label: Hashable) -> tuple[Any, int]:
    if len(operands) == 1:
        return tag(operands[0], label), axes[0]
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return tag(batching.bdim_at_front(operands[0], axes[0], size), label, *operands[1:]), 0


tag_p = _Tag(TAG)
tag_p.def_impl(lambda x, *_, label: x)
tag_p.def_abstract_eval(lambda x, *_, label: x)
ad.primitive_jvps[tag_p] = lambda xs, tangents, *, label: (tag(xs[0], label, *xs[1:]), tangents[0])
ad.primitive_transposes[tag_p] = lambda cotangent, x, *, label: [cotangent]
batching.primitive_batchers[tag_p] = _batch
mlir.register_lowering(tag_p, lambda ctx, x, *_, label: [x])


def tag(x: Any, label: Hashable, *mapped_with: Any) -> Any:
    """Where `vmap` maps any of the others, it maps the result too, along its first axis."""
    return tag_p.bind(x, *mapped_with, label=label)


def has_tag(graph: Graph, label: Hashable) -> bool:
    return any(eqn.primitive is tag_p and eqn.params["label"] == label for eqn in graph.eqns)


def labels_in(graph: Graph) -> Mapping[int, list[Any]]:
    """For each equation whose result is tagged, the labels, the nearest first."""
    labels = collections.defaultdict(list)
    for eqn in graph.eqns:
        if eqn.primitive is tag_p:
            result, _ = graph.before(eqn.invars[0], lambda e: e.primitive.name in _FINISHING)
            labels[graph.position(result)].append(eqn.params["label"])
    return labels
