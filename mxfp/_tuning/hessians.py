"""Sums `x.T @ x` over the inputs `x` of a model's matmuls, for each matrix of a weight."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._models.analysis.axes import in_roles, is_ragged, mapped_axes, weight_last
from mxfp._models.analysis.inputs import find_inputs
from mxfp._models.analysis.provenance import Matmul, Program
from mxfp._models.packing.layouts import Operand, find_uses
from mxfp._models.packing.params import Inputs
from mxfp._models.padding.following import without_padding, zero_padding
from mxfp._models.passes.tapping import run_tapped
from mxfp._models.settings import Tap
from mxfp._models.tracing import FlatFunction
from mxfp._numerics import rounding
from mxfp._ops.sharding.meshes import on_any_mesh
from mxfp._pytrees import jit_over_arrays


class Stack(NamedTuple):
    """A weight as [layers, experts, N, K] matrices.

    Attributes:
      order: its axes, in the order that flattens to that.
      inputs: equal for weights that read the same inputs, and so can share their Hessians.
    """

    order: tuple[int, ...]
    layers: int
    experts: int
    k: int
    inputs: Hashable

    @property
    def bytes_per_layer(self) -> int:
        return 4 * self.experts * self.k**2


class Part(NamedTuple):
    """Some layers of the weight that is the leaf with that number."""

    leaf: int
    layers: range


class Sums(NamedTuple):
    """Hessians [layers, experts, K, K], and how many tokens each has seen.

    Attributes:
      exponents: each is of inputs that were divided by 2 to this power, so that their squares
        stay within float32. Fitting does not depend on a Hessian's size.
    """

    hessians: Any
    tokens: Any
    exponents: Any

    @classmethod
    def of(cls, x: jax.Array) -> "Sums":
        """For inputs [..., tokens, K]. Rows of zeros are padding, as in unused expert slots."""
        biased = rounding.magnitude_bits(abs(x).max((-2, -1), initial=0).astype(jnp.float32)) >> 23
        # In coarse steps, so that inputs of an ordinary size, and all in float16, stay as they are.
        exponents = lax.div(biased - 127, jnp.int32(32)) * 32
        factors = rounding.power_of_two(127 - exponents)[..., None, None]
        scaled = (x.astype(jnp.float32) * factors).astype(x.dtype)
        options = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}
        hessians = jnp.einsum("...mi,...mj->...ij", scaled, scaled, **options)
        return cls(hessians, (x != 0).any(-1).sum(-1, dtype=jnp.float32), exponents)

    def plus(self, other: "Sums") -> "Sums":
        exponents = jnp.maximum(self.exponents, other.exponents)
        first, second = (
            x.hessians * rounding.power_of_two(127 + 2 * (x.exponents - exponents))[..., None, None]
            for x in (self, other)
        )
        return Sums(first + second, self.tokens + other.tokens, exponents)


def _input_axes(matmul: Matmul) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The input's batch axes and contracted axes, each in the order of the weight's."""
    _, _, (contracted, batch) = weight_last(matmul, None, None)
    batch, contracted = (
        tuple(x for _, x in sorted(zip(b, a, strict=True))) for a, b in (batch, contracted)
    )
    return batch, contracted


def _as_stack(operand: Operand, shape: Sequence[int]) -> Stack | None:
    matmul, source = operand.matmul, operand.matmul.weight.sources[0]
    rest = [a for a in range(len(shape)) if a not in (*operand.free, *operand.contracted)]
    k, count = (math.prod(shape[a] for a in axes) for axes in (operand.contracted, rest))
    n = math.prod(len(operand.view.box[a]) for a in operand.free)
    if k != math.prod(operand.lengths) or operand.view.is_reversed or matmul.place.shards:
        return None
    experts = operand.size // (n * k or 1)
    if not experts or count % experts or mapped_axes(matmul):
        return None
    layers = count // experts
    # Layers are numbered along the leading axes, and each has its experts.
    leading = [a for a in rest if a in operand.view.stacked or len(operand.view.box[a]) < shape[a]]
    if leading != list(range(len(leading))) or len(rest) - len(leading) > 1 + (experts == 1):
        return None
    is_numbered = source.offset is not None and source.layer_size == math.prod(shape) // layers
    if layers != math.prod(shape[a] for a in leading) or (layers > 1 and not is_numbered):
        return None
    return Stack((*rest, *operand.free, *operand.contracted), layers, experts, k, None)


def _how_it_reads(matmul: Matmul, stack: Stack) -> tuple[Hashable, ...]:
    """Along which axes, and for which layers, a matmul reads its input."""
    layers = matmul.weight.sources[0].layers(matmul.steps) if stack.layers > 1 else None
    return _input_axes(matmul), None if layers is None else layers.tobytes()


def find_stacks(flat: FlatFunction, program: Program) -> dict[int, Stack]:
    """The weights for which it is known, while tracing, which matrix meets which input."""
    sites, stacks = find_inputs(program), {}
    for index, uses in find_uses(program, flat.weights).items():
        found = {_as_stack(operand, flat.weights[index].shape) for operand in uses.operands}
        if len(found) != 1 or (stack := found.pop()) is None:
            continue
        matmuls = [operand.matmul for operand in uses.operands]
        inputs = collections.Counter((sites[m], *_how_it_reads(m, stack)) for m in matmuls)
        stacks[index] = stack._replace(inputs=(stack[1:4], frozenset(inputs.items())))
    return stacks


def _sums_of(matmul: Matmul, stack: Stack, operands: Sequence[jax.Array]) -> Sums:
    """For one layer."""
    x = operands[1 - matmul.weight_side]
    if is_ragged(matmul):
        x = in_roles(matmul, operands[0], operands[1])[2][0].flatten(x)[0]
        ends, row = jnp.cumsum(operands[2]), jnp.arange(len(x), dtype=operands[2].dtype)[:, None]
        return lax.map(
            lambda run: Sums.of(jnp.where((row >= run[0]) & (row < run[1]), x, 0)),
            (ends - operands[2], ends),
        )
    batch, contracted = _input_axes(matmul)
    free = (axis for axis in range(x.ndim) if axis not in (*batch, *contracted))
    return Sums.of(x.transpose(*batch, *free, *contracted).reshape(stack.experts, -1, stack.k))


def _add(
    flat: FlatFunction,
    inputs: Inputs,
    parts: Sequence[Part],
    stacks: Mapping[int, Stack],
    sums: list[Sums],
) -> list[Sums]:
    """Runs the model. References carry the sums out of its loops and branches."""
    program, refs = flat.trace(), jax.tree.map(jax.new_ref, sums)
    uses, wanted = find_uses(program, flat.weights), collections.defaultdict(list)
    for part, ref in zip(parts, refs, strict=True):
        for matmul in dict.fromkeys(operand.matmul for operand in uses[part.leaf].operands):
            wanted[matmul].append((part, ref))

    def add(matmul: Matmul, operands: Any, stack: Stack, ref: Sums, slot: jax.Array) -> None:
        sums_of = on_any_mesh(functools.partial(_sums_of, matmul, stack))
        sums = Sums(*(total[slot] for total in ref)).plus(sums_of(operands))
        for total, new in zip(ref, sums, strict=True):
            total[slot] = new

    def run(
        matmul: Matmul, counters: Sequence[jax.Array], *given: jax.Array, real: Any = None
    ) -> None:
        source, operands = matmul.weight.sources[0], zero_padding(matmul, given, real)
        for (index, layers), ref in wanted[matmul]:
            layer = source.layer(counters) if stacks[index].layers > 1 else 0
            slot = jnp.asarray(layer - layers.start, jnp.int32)
            add_here = functools.partial(add, matmul, operands, stacks[index], ref, slot)
            if len(layers) == stacks[index].layers:
                add_here()
            else:
                lax.cond((slot >= 0) & (slot < len(layers)), add_here, lambda: None)

    tap = without_padding(Tap(wanted.__contains__, run), inputs.args, inputs.masks)
    run_tapped(program, tap, *flat.weights.values())
    return jax.tree.map(jax.freeze, refs)


def sum_over_batches(
    flatten: Callable[[Any, Any], FlatFunction],
    params: Any,
    batches: Iterable[Inputs],
    parts: Sequence[Part],
    stacks: Mapping[int, Stack],
) -> list[Sums]:
    """One pass over the batches. `flatten(params, batch)` is the model."""

    @jit_over_arrays
    def step(params: Any, batch: Inputs, sums: list[Sums]) -> list[Sums]:
        return _add(flatten(params, batch), batch, parts, stacks, sums)

    def zeros(part: Part) -> Sums:
        stack = stacks[part.leaf]
        shape = len(part.layers), stack.experts
        hessians = jnp.zeros((*shape, stack.k, stack.k), jnp.float32)
        return Sums(hessians, jnp.zeros(shape, jnp.float32), jnp.full(shape, -127, jnp.int32))

    sums = list(map(zeros, parts))
    for batch in batches:
        sums = jax.block_until_ready(step(params, batch, sums=sums))
    return sums
