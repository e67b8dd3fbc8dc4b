"""What a variable may hold while a model is rewritten: an array, or something that says more.

A packed weight is a QTensor. The others wrap the variable's true `value`, which XLA drops if all
its readers make do with the rest. An equation that no pass rewrites gets plain floats.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from mxfp._jaxpr.caching import bind_cached
from mxfp._jaxpr.equations import Equation, name_of
from mxfp._models import views
from mxfp._models.analysis.origins import HANDING_ON, keeps_factor
from mxfp._numerics.producers import Produced
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding.layers import Layered


class Annotated:
    """A pytree with a `value`, and with something that a pass knows about it."""

    value: Any

    def viewed(self, eqn: Equation, others: Sequence[Any]) -> Sequence[Any]:
        """The results of an equation whose first operand this is."""
        return bind(eqn, [self.value, *others])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sliced(Annotated):
    """`stack[number]`, which a kernel can read where it lies."""

    value: Any
    stack: Any
    number: jax.Array

    @classmethod
    def of(cls, stack: jax.Array, number: jax.Array) -> "Sliced":
        return cls(Layered(stack, number).read(), stack, number)

    def viewed(self, eqn: Equation, others: Sequence[Any]) -> Sequence[Any]:
        """A cast of a packed weight is only another way to read its stack."""
        results = super().viewed(eqn, others)
        is_same = any(isinstance(x, QTensor) and x.values is self.value.values for x in results)
        return [dataclasses.replace(self, value=results[0])] if is_same else results


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled(Annotated):
    """`weight * factor`. A dot rounds the weight alone, just as it would be packed."""

    value: jax.Array
    weight: Any
    factor: jax.Array

    def viewed(self, eqn: Equation, others: Sequence[Any]) -> Sequence[Any]:
        results = super().viewed(eqn, others)
        if not keeps_factor(eqn):
            return results
        factor = lax.stop_gradient(self.factor) if name_of(eqn) == "stop_gradient" else self.factor
        pairs = zip(results, bind(eqn, [self.weight, *others]), strict=True)
        return [Scaled(value, weight, factor) for value, weight in pairs]


_SPECIAL = (QTensor, Annotated, Produced)


def bare(x: Any) -> Any:
    """An array or a QTensor."""
    return bare(x.value) if isinstance(x, (Annotated, Produced)) else x


def without_factor(x: Any) -> tuple[Any, jax.Array | None]:
    return (x.weight, x.factor) if isinstance(x, Scaled) else (x, None)


def scaled(x: jax.Array, factor: jax.Array, dtype: Any) -> jax.Array:
    wide = factor.dtype if factor.dtype.itemsize > x.dtype.itemsize else x.dtype
    return lax.mul(x.astype(wide), factor.astype(wide)).astype(dtype)


def is_packed(x: Any) -> bool:
    """Whether a dot would find a packed weight in it."""
    return isinstance(bare(without_factor(x)[0]), QTensor)


def can_slice(x: Any, axes: int = 1) -> bool:
    """Whether `scan` or `vmap` can take so many leading axes off it, leaf by leaf."""
    if not isinstance(q := bare(without_factor(x)[0]), QTensor):
        return True
    is_stacked = all(leaf.shape[:axes] == q.shape[:axes] for leaf in jax.tree.leaves(q))
    return is_stacked and all(axis + q.ndim >= axes for axis in (q.axis, q.cross_axis) if axis)


def as_floats(x: Any) -> Any:
    return x.dequantize() if isinstance(x := bare(x), QTensor) else x


def _handed_on(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    parts = [(x.value, bare(x.weight)) if isinstance(x, Scaled) else (bare(x),) for x in operands]
    pairs = zip(operands, views.hand_on(eqn, parts), strict=True)
    return [
        Scaled(new[0], new[1], x.factor) if isinstance(x, Scaled) else new[0] for x, new in pairs
    ]


def bind(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """An equation that no pass rewrites. A view keeps what is known of its operand, if it can."""
    if not any(isinstance(x, _SPECIAL) for x in operands):
        return bind_cached(eqn, operands)
    if name_of(eqn) in HANDING_ON:
        return _handed_on(eqn, operands)
    first, *others = operands
    if isinstance(first, Annotated):
        return first.viewed(eqn, others)
    others = list(map(as_floats, others))
    viewed = views.apply(eqn, first, others) if isinstance(first, QTensor) else None
    return viewed or bind_cached(eqn, [as_floats(first), *others])
