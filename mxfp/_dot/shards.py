"""Runs ragged dots on a mesh, where each device finds the groups among its own tokens.

The weights are quantized where they lie, so whatever a device gathers of them has 8 bits. All else
happens within one primitive for the result and one for the gradients, which plan their dots anew
for a shard. On an Auto mesh the two may be split differently, so only the inputs pass between them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
from mxfp._dot.axes import Axes
from mxfp._dot.gradient import (
    OWN_DOT,
    Operands,
    differentiated,
    joined,
    quantize,
    read_primals,
)
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._dot.residual import Residual
from mxfp._jaxpr.tags import tag
from mxfp._numerics.formats import block_length, element_of
from mxfp._numerics.producers import Produced
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp._ops.sharding.primitive import Primitive

_PRIMITIVE = Primitive("ragged_dots")


# A weight on its way to the devices: packed, or as the product and the gradient read it.
_Rounded: TypeAlias = QTensor | tuple[Residual | None, Residual | None]


class Local(NamedTuple):
    """A ragged dot that is yet to get its rows. The last fields are those of its `Operands`."""

    options: Options
    weight: Tensor | Produced
    key: jax.Array | None
    ready: tuple[Residual | None, Residual | None] = (None, None)

    def operands(self, lhs: Any, sizes: jax.Array) -> Operands:
        return Operands(lhs, self.weight, self.key, sizes, self.ready)


def must_split(dot: Dot) -> bool:
    return dot.placement.may_be_sharded and not dot.placement.xla_partitions


def labels_of(axes: Axes, *labels: str | None) -> Labels:
    """From those of the batch, the rows and K."""
    return Labels(labels["bnk".index(name[0])] for name in axes.names("bnk"))


def _for_each_leaf(tree: Any, labels: Labels) -> Any:
    return jax.tree.map(lambda _: labels, tree)


def _gradient_type(x: Any, labels: Labels) -> Result | None:
    if x is None or isinstance(x, QTensor) or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    return Result(x.shape, x.dtype, labels, meshes.cotangent_spec(x))


def _run_length(dot: Dot, axis: int) -> int:
    """How many values along a weight's axis share a scale or a byte, in any of the dot's GEMMs."""
    recipe, weight = dot.options.recipe, dot.types.tree[1]
    formats = [q.format for q in (*recipe.forward, *recipe.grad_input, *recipe.grad_weight) if q]
    if isinstance(weight, QTensor) and axis - 3 in (weight.axis, weight.cross_axis):
        formats.append(weight.format)
    return math.lcm(*(block_length(x) or element_of(x).group for x in formats))


@dataclasses.dataclass(frozen=True)
class Split:
    """`run(shard, arrays, weights)` on each device, where `weights` has a `Local` for each dot.

    What a device gives is added to what others give, unless it has other tokens or outputs.

    Attributes:
      labels: those of the arrays. The first has the tokens.
      dots: the plans of the whole dots.
      widths: for each, the labels of its weight's inputs and outputs.
    """

    run: Callable[[Shard, Any, list[Local]], jax.Array]
    labels: tuple[Labels, ...]
    result: Result
    dots: tuple[Dot, ...]
    widths: tuple[tuple[str | None, str | None], ...]

    def __call__(self, arrays: Sequence[Any], weights: Sequence[Any], key: Any) -> jax.Array:
        operands = (Operands(arrays[0], weight, key) for weight in weights)
        _, weights, others = zip(*map(differentiated, self.dots, operands), strict=True)
        labels = *self.labels, *map(self.weight_labels, range(len(weights)))
        gradients = tuple(map(_gradient_type, (*arrays, *weights), labels))
        inputs = tuple(arrays), weights
        return tag(_product(self, gradients, *_compat.vary_like(inputs, inputs), others), OWN_DOT)

    def weight_labels(self, number: int) -> Labels:
        return labels_of(self.dots[number].axes[1], "experts", *self.widths[number][::-1])

    def _of_weight(self, number: int, weight: _Rounded) -> Any:
        if isinstance(weight, QTensor):
            return _for_each_leaf(weight, self.weight_labels(number))
        both = zip(weight, (self.widths[number][::-1], self.widths[number]), strict=True)
        return tuple(
            x and _for_each_leaf(x, labels_of(x.gemm_axes, "experts", *w)) for x, w in both
        )

    def _extents(self, arrays: Sequence[Any]) -> tuple[dict[str, int], list[Blocks]]:
        """The size of each label, and the blocks that no shard may cut."""
        pairs = [pair for pair in zip(self.labels, arrays, strict=True) if pair[1] is not None]
        whole = []
        for number, dot in enumerate(self.dots):
            pairs.append((labels := self.weight_labels(number), dot.types.tree[1]))
            widths = [(labels.names[i], i) for i in dot.axes[1].free + dot.axes[1].contracted]
            whole += [Blocks((name,), _run_length(dot, i)) for name, i in widths if name]
        sizes = {
            name: n
            for labels, x in pairs
            for name, n in zip(labels.names, x.shape, strict=True)
            if name
        }
        if isinstance(arrays[0], QTensor):  # Packed tokens can be neither cut nor reordered.
            whole += [Blocks((name,), n) for name, n in sizes.items() if name != "outputs"]
        return sizes, whole

    def bind(
        self,
        work: "_Work",
        results: Any,
        arrays: Any,
        weights: Any,
        key: Any,
        cotangent: Any = None,
    ) -> list[jax.Array]:
        labels = (
            *map(_for_each_leaf, arrays, self.labels),
            *itertools.starmap(self._of_weight, enumerate(weights)),
            _for_each_leaf(cotangent, self.result.labels),
            _for_each_leaf(key, Labels()),
        )
        arguments, (sizes, whole) = (*arrays, *weights, cotangent, key), self._extents(arrays)
        options: Any = {"sizes": sizes, "summed": (*sizes,), "whole": whole, "leading": ["tokens"]}
        return _PRIMITIVE(work, arguments, labels, results, **options)


@dataclasses.dataclass(frozen=True)
class _Work:
    """What a device does. With a cotangent, it gives the gradients in the `wanted` inputs."""

    split: Split
    wanted: tuple[int, ...] | None = None

    @property
    def summary(self) -> str:
        backends = dict.fromkeys(
            x.forward.gemm.route.choice().backend.name for x in self.split.dots
        )
        return f"{'forward' if self.wanted is None else 'gradients'} by {', '.join(backends)}"

    def _local(self, shard: Shard, number: int, weight: _Rounded, key: Any) -> Local:
        dot = self.split.dots[number]
        # A target that is named counts as one device.
        target = dot.forward.gemm.route.choice(shard).target
        options = dot.options._replace(device=target)
        if isinstance(weight, QTensor):
            return Local(options, weight, key)
        now, saved = (x and dataclasses.replace(x, shape=x.values.shape) for x in weight)
        whole, labels = dot.types.tree[1], self.split.weight_labels(number)
        unread = jnp.zeros(shard.shape(whole.shape, labels), whole.dtype)  # It takes the gradient.
        return Local(options, unread, key, (now, saved))

    def __call__(self, shard: Shard, *arguments: Any) -> list[jax.Array]:
        (*given, cotangent, key), count = arguments, len(self.split.labels)
        dots = [self._local(shard, i, weight, key) for i, weight in enumerate(given[count:])]
        inputs = [*given[:count], *(dot.weight for dot in dots)]

        def run(chosen: dict[int, jax.Array]) -> jax.Array:
            values = [chosen.get(i, x) for i, x in enumerate(inputs)]
            pairs = zip(dots, values[count:], strict=True)
            return self.split.run(shard, values[:count], [x._replace(weight=w) for x, w in pairs])

        if self.wanted is None:
            return [run({})]
        (gradients,) = jax.vjp(run, {i: inputs[i] for i in self.wanted})[1](cotangent)
        return [gradients[i] for i in self.wanted]

    def keeping(self, flags: Sequence[bool]) -> "_Work":
        return _Work(self.split, self.wanted and tuple(itertools.compress(self.wanted, flags)))


def _forward(split: Split, arrays: Any, weights: Any, others: Any, save: bool) -> tuple[Any, Any]:
    """Devices gather whatever a primitive is given. No gradient needs the last dot's product."""
    now, later, key = list[Any](), list[Any](), others[0].key
    for number, (dot, w, own) in enumerate(zip(split.dots, weights, others, strict=True), 1):
        made = None if isinstance(w, QTensor) else quantize(dot, joined(arrays[0], w, own), 1, save)
        now.append((made.now, None) if made else w)
        later.append((made.now if number < len(weights) else None, made.saved) if made else w)
    (product,) = split.bind(_Work(split), [split.result], arrays, now, key)
    return product, (arrays, later, key)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(split: Split, gradients: Any, arrays: Any, weights: Any, others: Any) -> jax.Array:
    return _forward(split, arrays, weights, others, False)[0]


def _forward_rule(split: Split, gradients: Any, *primals: Any) -> tuple[jax.Array, Any]:
    arrays, weights, others = read_primals(primals, {"an operand": primals[:2]})
    product, saved = _forward(split, arrays, weights, others, True)
    return remat.as_a_dot(remat.prevent_duplication(product), 0), saved


def _backward_rule(
    split: Split, gradients: Sequence[Result | None], saved: Any, cotangent: Any
) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    (arrays, weights, key), found = saved, dict[int, jax.Array]()
    # The results of one primitive are all left unreduced over the same mesh axes.
    kinds = {i: x.spec.unreduced for i, x in enumerate(gradients) if x and x.spec is not None}
    for kind in dict.fromkeys(kinds.values()):
        wanted = tuple(i for i, each in kinds.items() if each == kind)
        results = [gradients[i] for i in wanted]
        made = split.bind(_Work(split, wanted), results, arrays, weights, key, cotangent)
        found |= zip(wanted, made, strict=True)
    each = [found.get(i) for i in range(len(gradients))]
    return tuple(each[: len(arrays)]), tuple(each[len(arrays) :]), None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
