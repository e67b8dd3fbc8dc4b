"""The plan of a dot: for the product and for each gradient, its operands and its back end."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import round_up
from mxfp._dot.axes import Axes, parse_dimension_numbers, ragged_axes
from mxfp._dot.gemm import Gemm
from mxfp._dot.groups import Division, within_rows
from mxfp._dot.operands import Use
from mxfp._dot.recipes import Recipe
from mxfp._dot.residual import Residual, suits
from mxfp._numerics.formats import (
    Quantizer,
    block_length,
    element_of,
    has_tensor_scale,
    is_mx_float,
)
from mxfp._numerics.inputs import result_dtype
from mxfp._numerics.producers import Produced, Producer, value_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike, Placement
from mxfp._ops.sharding import meshes
from mxfp._pytrees import Types
from mxfp.backends.groups import Groups, folds_tiles_apart, usual_tile
from mxfp.backends.problem import GemmProblem, Operand, Preparation
from mxfp.backends.routers import ALWAYS_ABLE, DOTS
from mxfp.backends.xla.reference import exact_dtype

Tensor: TypeAlias = jax.Array | QTensor
_BF16 = np.dtype(jnp.bfloat16)


class Options(NamedTuple):
    """A call's arguments besides its arrays, checked and hashable."""

    dimension_numbers: Any
    highest: bool
    dtype: np.dtype | None
    out_sharding: Any
    recipe: Recipe
    backend: str
    device: DeviceLike | None
    ragged: bool = False


class Step(NamedTuple):
    """A GEMM, and how it reads each of two arrays. It takes them in reverse if `swapped`."""

    gemm: Gemm
    uses: tuple[Use, Use]
    swapped: bool = False

    def multiply(self, first: Residual, second: Residual, sizes: jax.Array | None) -> jax.Array:
        return self.gemm.multiply(*((second, first) if self.swapped else (first, second)), sizes)


@dataclasses.dataclass(frozen=True)
class Dot:
    """Everything about a call that is known while tracing.

    Attributes:
      specs: how the two gradients and the result are sharded over Explicit mesh axes. `explain`
        needs no `out_sharding`, so `sharded` adds the last.
      offered: for each operand, the type of its `Produced`, or None.
    """

    options: Options
    types: Types
    axes: tuple[Axes, Axes]
    specs: tuple[jax.P, jax.P, jax.P]
    placement: Placement
    offered: Types

    @classmethod
    def of(cls, options: Options, lhs: Any, rhs: Any) -> "Dot":
        offered = Types.of([x if isinstance(x, Produced) else None for x in (lhs, rhs)])
        lhs, rhs = value_of(lhs), value_of(rhs)
        weight = 0 if isinstance(lhs, QTensor) and not isinstance(rhs, QTensor) else 1
        if options.ragged:
            axes = ragged_axes(options.dimension_numbers)
        else:
            axes = parse_dimension_numbers(options.dimension_numbers, lhs.shape, rhs.shape, weight)
        left, right = map(meshes.cotangent_spec, (lhs, rhs))
        specs = left, right, jax.P()
        placement = Placement.of(options.device, (lhs, rhs))
        options = options._replace(device=None, out_sharding=None)  # The other fields say those.
        return cls(options, Types.of((lhs, rhs)), axes, specs, placement, offered)

    @classmethod
    def sharded(cls, options: Options, lhs: Any, rhs: Any) -> "Dot":
        dot = cls.of(options, lhs, rhs)
        spec = _result_spec(options, dot.axes, value_of(lhs), value_of(rhs))
        return dataclasses.replace(dot, specs=(*dot.specs[:2], spec))

    @property
    def is_empty(self) -> bool:
        return any(x.size == 0 for x in self.types.tree)

    @property
    def is_narrow(self) -> bool:
        """As in `GemmProblem`. A QTensor's dtype counts only if there are no floats."""
        floats = [x for x in self.types.tree if not isinstance(x, QTensor)] or self.types.tree
        return not self.options.highest and all(x.dtype.itemsize <= 2 for x in floats)

    @property
    def out_axes(self) -> Axes:
        left, right = self.axes
        return Axes.in_order(len(left.batch), len(left.free), len(right.free))

    @functools.cached_property
    def out(self) -> jax.ShapeDtypeStruct:
        (lhs, rhs), (left, right) = self.types.tree, self.axes
        shape = [lhs.shape[i] for i in left.batch + left.free] + [rhs.shape[i] for i in right.free]
        return jax.ShapeDtypeStruct(shape, result_dtype(lhs.dtype, rhs.dtype, self.options.dtype))

    @functools.cached_property
    def forward(self) -> Step:
        """Reads lhs and rhs."""
        uses = list(map(Use, self.axes, self.options.recipe.forward))
        return self._step("forward", self.types.tree, uses, self.out, self.out_axes, self.specs[2])

    def _is_by_kernel(self, side: int) -> bool:
        """Whether the forward pass quantizes that operand in a kernel of the back end's."""
        use = self.forward.uses[side]
        layout = use.preparation and use.preparation.layout
        return bool(layout and use.quantizer and layout.fuses(use.quantizer))

    @functools.cached_property
    def producers(self) -> list[Producer | None]:
        """For each operand, what its quantizing kernel computes it by, in place of reading it.

        A ragged dot's tokens must be in memory in any case, to be gathered into tiles.
        """
        offered = self.offered.tree
        return [
            x.producer if x and self._is_by_kernel(side) and _fits(x, self.axes[side]) else None
            for side, x in enumerate((None, offered[1]) if self.options.ragged else offered)
        ]

    @property
    def measures_weight(self) -> bool:
        """Whether a kernel needs rhs's row maxima beforehand, and no shards must agree on them."""
        is_dense = self.placement.single_device and not self.options.ragged
        return is_dense and self.axes[1].transposed and self._is_by_kernel(1)

    @property
    def widens_gradient(self) -> bool:
        """Whether rhs was cast, and its gradient's GEMM writes the dtype from before that.

        That spares a pass, but it would double what devices send each other.
        """
        is_cast = (producer := self.producers[1]) is not None and producer.is_cast
        return is_cast and self.placement.single_device

    @functools.cached_property
    def gradients(self) -> tuple[Step | None, Step | None]:
        """In lhs and in rhs. Each reads the cotangent and the other operand. A QTensor has none."""
        recipe, (lhs, rhs) = self.options.recipe, self.types.tree
        by_input = (
            Use(self.out_axes, recipe.grad_input[0]),
            Use(self.axes[1].swapped, recipe.grad_input[1]),
        )
        return (
            None if isinstance(lhs, QTensor) else self._gradient("grad_input", 0, by_input),
            None
            if isinstance(rhs, QTensor)
            else self._gradient("grad_weight", 1, self._by_weight()),
        )

    def _by_weight(self) -> list[Use]:
        """The uses of the cotangent and of lhs, which are contracted over the tokens."""
        recipe, is_stored = self.options.recipe, isinstance(self.types.tree[0], QTensor)
        hadamard = None if is_stored else recipe.hadamard
        lengths = (block_length(q.format) or 1 for q in recipe.grad_weight if q)
        alignment = math.lcm(hadamard or 1, *lengths) if hadamard or self.options.ragged else 1
        pairs = zip((self.out_axes, self.axes[0]), recipe.grad_weight[::-1], strict=True)
        return [Use(axes.swapped, q, hadamard, alignment) for axes, q in pairs]

    def _groups(self, contracted: bool) -> Groups | None:
        if not self.options.ragged:
            return None
        (lhs, rhs), (left, right) = self.types.tree, self.axes
        sizes: Any = jax.ShapeDtypeStruct(right.sizes(rhs.shape)[:1], np.int32)
        return Groups(sizes, left.sizes(lhs.shape)[1], contracted, self.placement.xla_partitions)

    def _second_rounding(self, cotangent: Use, weight: Use) -> Quantizer | None:
        """How a packed rhs is rounded for lhs's gradient, if its blocks run across that K."""
        rhs, other, own = self.types.tree[1], cotangent.quantizer, weight.quantizer
        if not (other and own and isinstance(rhs, QTensor)) or suits(rhs, weight.axes):
            return None
        if element_of(own.format).bits == 8:
            return own
        # Rounding to 4 bits twice would double the weight's error.
        return Quantizer("mxfp8") if is_mx_float(other.format) else None

    def _gradient(self, name: str, side: int, uses: Any) -> Step:
        operands, spec = self.types.tree, self.specs[side]
        # XLA's partitioner could not follow a sharding into packed bytes.
        saved = dataclasses.replace(uses[1], saved=True, pack=not self.placement.may_be_sharded)
        saved = dataclasses.replace(saved, decodes_to=_BF16 if self.is_narrow else None)
        other = operands[1 - side]
        if not side and (quantizer := self._second_rounding(*uses)):
            other = _floats(other.shape, saved.decodes_to or exact_dtype(other.format))
            saved = dataclasses.replace(saved, quantizer=quantizer)
        arrays = self.out, other
        out = self.offered.tree[1].inputs[0] if side and self.widens_gradient else operands[side]
        return self._step(name, arrays, [uses[0], saved], out, self.axes[side], spec)

    def _step(
        self, name: str, arrays: Any, uses: list[Use], out: Any, axes: Axes, spec: jax.P
    ) -> Step:
        options = self.options
        uses = [
            Use(u.axes, decodes_to=u.decodes_to) if isinstance(x, QTensor) else u
            for x, u in zip(arrays, uses, strict=True)
        ]
        groups = self._groups(contracted=name == "grad_weight")
        if groups and not groups.contracted:
            uses[0] = dataclasses.replace(uses[0], quantizer=within_rows(uses[0].quantizer))
        lhs, rhs = map(_as_planned, arrays, uses)
        if groups and groups.contracted and isinstance(rhs.data, QTensor):
            rhs = Operand(_floats(rhs.data.shape, np.float32))  # Its blocks span the groups.
        if swapped := axes.transposed and not (groups and not groups.contracted):
            lhs, rhs, axes = rhs, lhs, axes.swapped  # It is computed as it will lie in memory.
        fast = options.recipe.fast_accumulate and not options.highest
        problem = GemmProblem(
            lhs, rhs, out.dtype, options.highest, fast, groups, narrow=self.is_narrow
        )
        # A recipe or a frozen weight can leave a gradient GEMM unquantized, whatever runs forward.
        is_free = self.is_empty or (name != "forward" and len(problem.formats) < 2)
        route = DOTS.route(problem, self.placement, ALWAYS_ABLE if is_free else options.backend)
        if preparation := Preparation.of(route):
            pack = preparation.packed and not self.placement.may_be_sharded
            uses = [dataclasses.replace(use, preparation=preparation, pack=pack) for use in uses]
        if groups and not self.is_empty:
            apart = folds_tiles_apart(*problem.sizes[1:3])[:: -1 if swapped else 1]
            uses = _divided(uses, groups, route.choice().backend.tile, apart)
        return Step(Gemm(route, name, axes, out.shape, spec), (uses[0], uses[1]), swapped)


def _divided(
    uses: list[Use], groups: Groups, tile: int | None, apart: tuple[bool, ...]
) -> list[Use]:
    """Says where the groups lie, for each use whose scales would otherwise cross them."""
    counts = groups.tokens, groups.count
    if groups.contracted:
        tile = math.lcm(tile or usual_tile(*counts), *(use.alignment for use in uses))
        return [
            dataclasses.replace(use, division=Division("K", *counts, tile, flag))
            for use, flag in zip(uses, apart, strict=True)
        ]
    return [
        dataclasses.replace(use, division=division)
        if use.quantizer and has_tensor_scale(use.quantizer.format)
        else use
        for use, division in zip(
            uses, (Division("rows", *counts), Division("batch", *counts)), strict=True
        )
    ]


def _floats(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _fits(x: Produced, axes: Axes) -> bool:
    """Whether each input is whole, or has one entry for each row or for each place along K."""
    return all(y.shape == x.value.shape or 1 in axes.sizes(y.shape)[1:] for y in x.inputs)


def _as_planned(x: Any, use: Use) -> Operand:
    """The types of the whole operand, from which its back end is chosen."""
    if not isinstance(x, QTensor):
        batch, rows, k = use.axes.sizes(x.shape)
        flat = _floats((batch, rows, round_up(k, use.hadamard or 1)), x.dtype)
        return Operand(flat, use.quantizer, use.axes.transposed)
    return jax.eval_shape(lambda q: Residual.of(q, use.axes, use.decodes_to).flatten_whole(), x)


@_compat.unpatched
def _result_spec(options: Options, axes: tuple[Axes, Axes], lhs: Any, rhs: Any) -> jax.P:
    """How `lax.dot_general` would shard the result."""
    wanted = options.out_sharding
    if wanted is None and not meshes.mesh_of((lhs, rhs)).explicit_axes:
        return jax.P()
    if options.ragged:
        rows, columns = (
            meshes.spec_of(x)[a.free[0]] for x, a in zip((lhs, rhs), axes, strict=True)
        )
        natural = meshes.as_partition_spec((rows, () if set(rows) & set(columns) else columns))
        return natural if wanted is None else getattr(wanted, "spec", wanted)

    def stand_in(x: Any) -> jax.ShapeDtypeStruct:
        sharding = meshes.sharding_of(x)
        return jax.ShapeDtypeStruct(
            x.shape, "float32", sharding=None if sharding.mesh.empty else sharding
        )

    left, right = axes
    numbers = (left.contracted, right.contracted), (left.batch, right.batch)
    plain = functools.partial(lax.dot_general, dimension_numbers=numbers, out_sharding=wanted)
    return jax.make_jaxpr(plain)(stand_in(lhs), stand_in(rhs)).out_avals[0].sharding.spec
