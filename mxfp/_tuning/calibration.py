"""`calibrate`: packs weights as `quantize_params` does, but fits their rounding to data."""

import collections
import contextlib
import dataclasses
import functools
import math
import numbers
import operator
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import repeat_to
from mxfp._models.flax.modules import as_function
from mxfp._models.packing.packable import Choice
from mxfp._models.packing.params import (
    Formats,
    Job,
    dereferenced,
    pack_leaf,
    placed_as,
    plan_packing,
    shared_amaxes,
)
from mxfp._models.settings import layer_name
from mxfp._models.tracing import named_leaves
from mxfp._numerics import search
from mxfp._numerics.encoding import Scales
from mxfp._numerics.formats import block_length
from mxfp._numerics.qtensor import QTensor, packed
from mxfp._ops.sharding import meshes
from mxfp._progress import with_progress
from mxfp._pytrees import trace_abstractly
from mxfp._tuning import gptq
from mxfp._tuning.batches import as_inputs
from mxfp._tuning.hessians import Part, Stack, Sums, find_stacks, sum_over_batches

_NAMES_SHOWN = 5
_UNTRACEABLE = (
    "their matrices cannot be matched with inputs, as with a traced index, a sliced contraction "
    "or a shard_map"
)
_OTHER_BLOCKS = "only blocks of a fixed length along one axis can be fitted"
_FEW_TOKENS = "they saw fewer tokens than they have input channels. Pass more batches"
_DEAD_CHANNELS = "some of their input channels were always zero, and only those are affected"


def _with_rule(choice: Choice, scale_rule: str) -> Choice:
    return choice._replace(quantizer=dataclasses.replace(choice.quantizer, scale_rule=scale_rule))


class _Weight:
    """A leaf whose matrices are fitted one at a time."""

    def __init__(self, x: Any, choice: Choice, stack: Stack, amax: jax.Array | None):
        x, layout = dereferenced(x), choice.layout
        self._x = x.dequantize() if isinstance(x, QTensor) else x
        self._casts, self._stack, self._format = layout.casts, stack, choice.quantizer.format
        self._default, self._fitted = pack_leaf(x, _with_rule(choice, "up"), amax), list[Any]()
        # Blocks either start afresh in each head, or run on, and are then stored in smaller parts.
        self._runs = stack.k // x.shape[layout.contracted[-1]] if layout.free is None else 1
        whole, stored = (block_length(x) or 1 for x in (self._format, self._default.format))
        self._parts = whole // stored

    def _matrices(self, leaf: jax.Array, layer: int) -> jax.Array:
        """[experts, N, entries along K]"""
        order, layers, experts, k, _ = self._stack
        rows = math.prod(self._x.shape) // (layers * experts * k)
        return _layer_of(leaf, order, (layers, experts, rows, -1), layer)

    def fit_layer(self, layer: int, hessians: Sequence[jax.Array]) -> None:
        q = self._default
        weights = functools.reduce(jnp.astype, self._casts, self._matrices(self._x, layer))
        stored = jax.tree.map(
            lambda leaf: self._matrices(jnp.broadcast_to(leaf, q.scales.shape), layer),
            Scales(q.scales, q.tensor_scale, q.zero_points),
        )
        if meshes.mesh_of(weights).explicit_axes:  # Fitting gathers along every axis.
            weights, stored, hessians = jax.reshard((weights, stored, hessians), jax.P())
        for expert, (w, hessian) in enumerate(zip(weights, hessians, strict=True)):
            default = jax.tree.map(operator.itemgetter(np.s_[expert, :, :: self._parts]), stored)
            values, fitted = gptq.fit(w, hessian, default, self._format, self._runs)
            self._fitted.append((values, repeat_to(fitted, self._parts, 1, stored.scales.shape[2])))

    def result(self) -> QTensor:
        q, order = self._default, self._stack.order

        def joined(matrices: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
            stacked = jnp.stack(matrices).reshape([shape[axis] for axis in order])
            return stacked.transpose(np.argsort(order))

        values, scales = map(joined, zip(*self._fitted, strict=True), (q.shape, q.scales.shape))
        fitted = dataclasses.replace(q, values=values, scales=scales, pad=0)
        return placed_as(self._x, packed(fitted))


@jax.jit(static_argnums=(1, 2))
def _layer_of(
    x: jax.Array, order: tuple[int, ...], shape: tuple[int, ...], layer: int
) -> jax.Array:
    return x.transpose(order).reshape(shape)[layer]


def _passes(stacks: Mapping[int, Stack], memory: int) -> Iterator[list[Part]]:
    """The Hessians that each pass sums: as many layers as fit in `memory`, and at least one."""
    parts, room = list[Part](), memory
    for index, stack in stacks.items():
        start = 0
        while start < stack.layers:
            if parts and room < stack.bytes_per_layer:
                yield parts
                parts, room = [], memory
            stop = min(stack.layers, start + max(1, room // stack.bytes_per_layer))
            parts.append(Part(index, range(start, stop)))
            room, start = room - (stop - start) * stack.bytes_per_layer, stop
    yield from [parts] * bool(parts)


def _usable(sums: Sums, name: str, doubts: dict[str, list[str]]) -> Iterator[jax.Array]:
    """One layer's Hessians, with the identity for each that says too little."""
    energies = np.asarray(jnp.diagonal(sums.hessians, axis1=1, axis2=2))
    if not np.isfinite(energies).all():
        raise ValueError(
            f"The input of {name!r} holds NaN or infinity. Calibration needs finite activations: "
            "check the batches, and the layers before this one."
        )
    for i, (energy, tokens) in enumerate(zip(energies, np.asarray(sums.tokens), strict=True)):
        is_enough = tokens >= len(energy) and energy.any()
        if not (is_enough and energy.all()):
            expert = f" (expert {i})" * (len(energies) > 1)
            doubts[_DEAD_CHANNELS if is_enough else _FEW_TOKENS].append(name + expert)
        yield sums.hessians[i] if is_enough else jnp.eye(len(energy), dtype=jnp.float32)


def _why_unfit(choice: Choice, stack: Stack | None) -> str | None:
    block, axes = choice.quantizer.format.block, choice.layout.contracted
    if not isinstance(block, int):
        return _OTHER_BLOCKS
    return _UNTRACEABLE if stack is None or stack.order[-len(axes) :] != axes else None


def _fit(job: Job, memory: int) -> dict[int, QTensor]:
    found: dict[int, Stack] = {}

    def find(params: Any, inputs: Any) -> None:
        flat = job.flatten(params, inputs)
        found.update(find_stacks(flat, flat.trace()))

    trace_abstractly(find, job.params, job.inputs[0])
    paths, leaves, _ = named_leaves(job.params)
    results, doubts = {}, collections.defaultdict[str, list[str]](list)
    sharing, amaxes = collections.defaultdict[Any, list[int]](list), shared_amaxes(job)
    for i, choice in job.choices.items():
        if not search.has_candidates(choice.quantizer.format):
            results[i] = pack_leaf(leaves[i], choice, None)
        elif reason := _why_unfit(choice, found.get(i)):
            results[i] = pack_leaf(leaves[i], _with_rule(choice, "search"), amaxes.get(i))
            doubts[reason].append(paths[i])
        else:
            sharing[found[i].inputs].append(i)
    stacks = {first: found[first] for first, *_ in sharing.values()}
    passes, weights = list(_passes(stacks, memory)), dict[int, _Weight]()
    for number, parts in enumerate(passes, 1):
        label = f"calibrating, pass {number} of {len(passes)}"
        batches = with_progress(job.inputs, label, "batch")
        sums = sum_over_batches(job.flatten, job.params, batches, parts, stacks)
        for index, layers in with_progress(parts, label, "input"):
            stack, part = stacks[index], sums.pop(0)
            for i in sharing[stack.inputs]:
                if not layers.start:
                    weights[i] = _Weight(leaves[i], job.choices[i], found[i], amaxes.get(i))
                for slot, layer in enumerate(layers):
                    name = layer_name(paths[i], layer) if stack.layers > 1 else paths[i]
                    own = Sums(*(x[slot] for x in part))
                    weights[i].fit_layer(layer, list(_usable(own, name, doubts)))
                if layers.stop == stack.layers:
                    results[i] = weights.pop(i).result()
    for reason, names in doubts.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        warnings.warn(
            f"calibrate falls back to scale_rule='search' for {', '.join(names[:_NAMES_SHOWN])}"
            f"{more}: {reason}.",
            stacklevel=3,
        )
    return results


def _in_their_mesh(tree: Any) -> Any:
    """On an Explicit mesh, the Hessians must be made there too."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(tree))
    found = (x.mesh for x in shardings if isinstance(x, jax.NamedSharding))
    mesh: Any = next((mesh for mesh in found if mesh.explicit_axes), None)
    is_needed = mesh is not None and jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(mesh) if is_needed else contextlib.nullcontext()


def calibrate(
    fn: Any,
    /,
    *args: Any,
    format: Formats = "mxfp4",
    masks: Sequence[Any] | None = None,
    memory: float = 4 << 30,
) -> Any:
    """The result of `quantize_params`, with the rounding fitted to the inputs that matmuls get.

    It chooses each block's scale by the error of the matmul's output, and then rounds by GPTQ.
    The results are ordinary QTensors. Other formats with f32 scales than int4 are not fitted.

    Each layer of a stack and each expert has its own Hessian, of 4 K² bytes for K input channels,
    and matmuls that read one array share theirs. Fitting a matrix takes several float32 copies of
    it and of its Hessian besides. Inputs may have any finite size; NaN or infinity is an error.
    A weight that is picked by a traced index, sliced along its contraction, reversed or used in a
    `shard_map` gets the plain search, with a warning. So do channels that are always zero.

    Args:
      fn: a function `fn(params, ...)`, a Linen module, or an NNX module.
      *args: `params` or Linen's variables, and then `batches`, a sequence of tuples of the other
        arguments. For an NNX module, only `batches`.
      format: as in `quantize_params`. The scale rule plays no part.
      masks: for each batch, booleans over its tokens that are False for padding, which is then no
        data. A mask covers each input whose leading axes have its shape. A tuple in its place has
        a mask, or None, for each argument.
      memory: the most bytes of Hessians to hold, though one layer's always are. A smaller
        bound takes more passes over the batches, and gives the same result.

    >>> layer = lambda params, x: x @ params["w"]
    >>> params = {"w": jax.random.normal(jax.random.key(0), (64, 8))}
    >>> batches = [(jax.random.normal(jax.random.key(i), (128, 64)),) for i in (1, 2)]
    >>> mxfp.calibrate(layer, params, batches, format="nvfp4")
    {'w': QTensor(nvfp4, float32[64,8], axis=-2)}
    """
    fn, params, rest = as_function("calibrate", fn, args)
    if len(rest) != 1:
        raise TypeError(
            f"calibrate got {len(rest)} arguments after the model, but takes only the batches. "
            "Pass [(x, ...), ...]."
        )
    if not (isinstance(memory, numbers.Real) and memory > 0):
        raise ValueError(f"memory={memory!r} is no size. Pass a positive number of bytes.")
    job = plan_packing(fn, params, as_inputs("calibrate", params, rest[0], masks), format)
    with _in_their_mesh((job.params, job.inputs)):
        return job.result(_fit(job, int(min(memory, sys.maxsize))))
