"""The primitive `quantize`, which rounds a float array for each GEMM that reads it.

Every device rounds its own shard, so whatever a GEMM must gather has 8 bits.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import round_up
from mxfp._dot import cuts
from mxfp._dot.axes import Axes, axes_of_a_block
from mxfp._dot.groups import Division
from mxfp._dot.residual import Names, Residual
from mxfp._numerics import noise
from mxfp._numerics.encoding import SharedOver
from mxfp._numerics.formats import Format, Quantizer, by_rows, element_of
from mxfp._numerics.producers import Produced, Producer, Taken, value_of
from mxfp._numerics.qtensor import QTensor, packed, unpacked, widened, widened_format
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp.backends import folding
from mxfp.backends.problem import Noise, Operand, OperandLayout, Preparation
from mxfp.backends.routers import ENCODERS

_F32, _BYTES = np.dtype(np.float32), np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True)
class Use:
    """How one GEMM reads an array.

    Attributes:
      alignment: with `hadamard`, no shard may cut a run of this many values along K.
      saved: the GEMM is in the backward pass, and the array is from the forward pass.
      pack: elements narrower than a byte share bytes, to take less memory until then.
      decodes_to: as in `Residual`.
    """

    axes: Axes
    quantizer: Quantizer | None = None
    hadamard: int | None = None
    alignment: int = 1
    division: Division | None = None
    preparation: Preparation | None = None
    saved: bool = False
    pack: bool = False
    decodes_to: np.dtype | None = None

    @property
    def changes_values(self) -> bool:
        return bool(self.quantizer or self.hadamard)

    @property
    def needs_amax(self) -> bool:
        """Whether a kernel must know each row's largest magnitude before it can round any."""
        if not (self.quantizer and self.preparation):
            return False
        format = self.quantizer.format
        return format.block == "row" or self.preparation.layout.folds(format)

    @property
    def widens(self) -> bool:
        return self.preparation is not None and self.preparation.layout.widens

    @property
    def in_tiles(self) -> bool:
        return self.division is not None and self.division.along == "K"


def _names(axes: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"axis{axis}" for axis in axes)


def _rotated_axes(use: Use, shape: Sequence[int]) -> tuple[int, ...]:
    """The last axes of K, which a rotation mixes."""
    k = use.axes.contracted
    return k[len(k) - axes_of_a_block([shape[axis] for axis in k], use.alignment) :]


def _layout(use: Use, shape: tuple[int, ...]) -> tuple[Axes, tuple[int, ...], Names]:
    """The axes, the shape and the names of a residual."""
    axes = use.axes
    if use.division and use.in_tiles:
        tiled = use.division.tiles, axes.sizes(shape)[1], use.division.tile
        return Axes.in_order(1, 1, 1), tiled, [(), _names(axes.free), ()]
    if not (use.preparation or use.hadamard):
        return axes, shape, [_names([axis]) for axis in range(len(shape))]
    # Padding merges the rotated axes. Otherwise they stay apart, and each keeps its sharding.
    rotated = _rotated_axes(use, shape) if use.hadamard else ()
    length = math.prod(shape[axis] for axis in rotated)
    padded = round_up(length, use.hadamard or 1)
    merged = rotated if padded != length else ()
    kept = [axis for axis in axes.order if axis not in merged]
    sizes, names = [shape[axis] for axis in kept], [_names([axis]) for axis in kept]
    if merged:
        sizes, names = [*sizes, padded], [*names, _names(merged)]
    counts = len(axes.batch), len(axes.free)
    return Axes.in_order(*counts, len(sizes) - sum(counts)), tuple(sizes), names


def _packs(use: Use, shape: Sequence[int], axes: Axes) -> bool:
    if not (use.pack and use.quantizer and axes.contracted):
        return False
    element = element_of(use.quantizer.format)
    return element.bits < 8 and shape[axes.contracted[-1]] % element.group == 0


def _must_stay_whole(use: Use, shape: Sequence[int]) -> list[Blocks]:
    """Values that a rotation mixes, or that share a byte, must share a device."""
    rotated = [Blocks(_names(_rotated_axes(use, shape)), use.alignment)] if use.hadamard else []
    if not (use.quantizer and _packs(use, shape, use.axes)):
        return rotated
    group = element_of(use.quantizer.format).group
    return [*rotated, Blocks(_names(use.axes.contracted[-1:]), group)]


def _residual_type(use: Use, shape: tuple[int, ...]) -> Residual:
    """A residual whose leaves are `Result`s."""
    axes, shape, names = _layout(use, shape)
    stored = use.saved and use.quantizer is not None
    bare = Residual(
        0, axes, shape, preparation=use.preparation, in_tiles=use.in_tiles, stored=stored
    )
    labels = bare.labels(names).values

    def plain(dtype: np.dtype, sizes: dict[int, int]) -> Result:
        return Result(tuple(sizes.get(axis, n) for axis, n in enumerate(shape)), dtype, labels)

    def scales(format: Format) -> Result:
        sizes, labels = bare.scale_layout(format, names)
        return Result(sizes, _F32 if format.scale == "f32" else _BYTES, labels)

    if use.quantizer is None:
        return dataclasses.replace(bare, values=plain(_F32, {}))
    format, element = by_rows(use.quantizer.format), element_of(use.quantizer.format)
    format = widened_format(format) if use.widens else format
    leaves: dict[str, Any] = {"values": plain(_BYTES, {})}
    if _packs(use, shape, axes):
        inner = axes.contracted[-1]
        leaves["values"] = plain(_BYTES, {inner: shape[inner] * element.bits // 8})
        leaves["is_packed"] = True
    if format.scale == "e4m3":
        shared = () if use.division and use.division.along == "rows" else axes.free
        leaves["tensor_scale"] = plain(_F32, dict.fromkeys(shared + axes.contracted, 1))
    if element.has_zero_point:
        leaves["zero_points"] = dataclasses.replace(scales(format), dtype=_BYTES)
    if use.preparation and use.preparation.layout.folds(format):
        leaves["folded_scales"] = scales(folding.row_format(format))
    return dataclasses.replace(bare, **leaves, format=format, scales=scales(format))


def _noise(shard: Shard, axes: Axes, seed: jax.Array, shape: tuple[int, ...]) -> Noise:
    """Each value gets the noise that it would get on one device."""
    k, rows = _names(axes.contracted), shard.positions(_names(axes.batch + axes.free))
    seeds = noise.row_seeds(seed, rows.reshape(shape[:2]))
    if not shard.mesh_axes(k):
        return Noise(seeds)
    if shard.run_length(k) == shape[2]:
        return Noise(noise.advanced(seeds, shard.positions(k)[0]))
    return Noise(seeds, shard.positions(k))


def _flat_input(axes: Axes, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A producer's input as [batch, rows, K], [batch, rows, 1] or [batch, 1, K]."""
    k = axes.sizes(x.shape)[2]
    constant = () if x.shape == shape else axes.contracted if k == 1 else axes.free
    return axes.flatten(
        jnp.broadcast_to(x, [1 if i in constant else n for i, n in enumerate(shape)])
    )


def _operand(shard: Shard, use: Use, x: Any, seed: Any, amax: Any, sizes: Any) -> Operand:
    axes, flat, produced = use.axes, use.axes.flatten(value_of(x)), None
    if isinstance(x, Produced):
        inputs = tuple(_flat_input(axes, y, x.value.shape) for y in x.inputs)
        produced = Produced(flat, inputs, x.producer)
    tensor = axes.free + axes.contracted if use.division else axes.order
    shared = SharedOver(*(shard.mesh_axes(_names(group)) for group in (axes.contracted, tensor)))
    operand = Operand(flat, use.quantizer, axes.transposed, shared_over=shared, produced=produced)
    if amax is not None:
        operand = dataclasses.replace(operand, amax=axes.flatten(amax)[..., 0])
    if seed is not None:
        operand = dataclasses.replace(operand, noise=_noise(shard, axes, seed, flat.shape))
    if use.division:
        operand = use.division.divide(operand, sizes, x if isinstance(x, Taken) else None)
    return operand.with_hadamard(use.hadamard) if use.hadamard else operand


@dataclasses.dataclass(frozen=True)
class _Quantize:
    """What a device does with its shard of an array of `shape`."""

    shape: tuple[int, ...]
    uses: tuple[Use | None, ...]  # None: that result has turned out to be unused.
    producer: Producer | None

    @property
    def summary(self) -> str:
        uses = ", ".join(f"{use.quantizer} along {use.axes.contracted}" for use in self.uses if use)
        return f"{uses} of {self.producer}" if self.producer else uses

    def keeping(self, flags: Sequence[bool]) -> "_Quantize":
        is_kept = iter(flags)
        uses = tuple(use if use and next(is_kept) else None for use in self.uses)
        return dataclasses.replace(self, uses=uses)

    @jax.named_scope("quantize")
    def __call__(self, shard: Shard, arrays: Any, seeds: Any, sizes: Any) -> list[Residual]:
        inputs, amaxes = arrays
        x = Produced.by(self.producer, *inputs) if self.producer else inputs[0]
        jobs = [
            _Job(
                shard,
                use,
                _residual_type(use, self.shape),
                _operand(shard, use, x, seed, amax, sizes),
            )
            for use, seed, amax in zip(self.uses, seeds, amaxes, strict=True)
            if use
        ]
        results: list[Residual] = []
        for prepare, group in itertools.groupby(jobs, lambda job: job.prepare):
            same = list(group)
            if prepare:
                results += map(_Job.holding, same, prepare(*(job.operand for job in same)))
            else:
                results += [job.by_xla() for job in same]
        return results


@dataclasses.dataclass(frozen=True)
class _Job:
    """One use of one shard."""

    shard: Shard
    use: Use
    type: Residual
    operand: Operand

    @property
    def _cuts(self) -> dict[int, cuts.Cut]:
        rows, k = _names(self.use.axes.free), _names(self.use.axes.contracted)
        return cuts.find_cuts(self.shard, self.operand.format, rows, k)

    @property
    def _layout(self) -> OperandLayout | None:
        return self.use.preparation.on(self.shard) if self.use.preparation else None

    @property
    def prepare(self) -> Any:
        """The back end's own way to quantize, if it has one and the shard is a plain block of K."""
        is_scattered = self.operand.noise is not None and self.operand.noise.positions is not None
        needs_xla = self.operand.quantizer and not self.operand.quantizer.scales_by_largest
        layout = None if self._cuts or is_scattered or needs_xla else self._layout
        return layout and layout.prepare

    def by_xla(self) -> Residual:
        if self.operand.quantizer is None:
            return self._unflatten(values=self.operand.data)
        q = cuts.encode(self.operand, self._cuts) if self._cuts else self.operand.quantized()
        if self.type.folded_scales and self._layout:
            q = cuts.fold(q, self._cuts, self.operand)
        q = widened(q) if self.use.widens else q
        return self.holding(packed(q) if self.type.is_packed else q)

    def holding(self, q: QTensor) -> Residual:
        q = q if self.type.is_packed else unpacked(q)
        outer = "folded_scales" if folding.is_folded(q) else "tensor_scale"
        leaves = {outer: q.tensor_scale, "zero_points": q.zero_points}
        return self._unflatten(values=q.values, scales=q.scales, **leaves)

    def _unflatten(self, **flat: Any) -> Residual:
        """From [batch, rows, K] leaves. One that is not given is never read."""
        axes, leaves = self.type.axes, dict[str, Any]()
        for field in dataclasses.fields(self.type):
            if isinstance(result := getattr(self.type, field.name), Result):
                shape = self.shard.shape(result.shape, result.labels)
                leaf = flat.get(field.name, jnp.zeros((), result.dtype)).view(result.dtype)
                leaves[field.name] = axes.unflatten(
                    jnp.broadcast_to(leaf, axes.sizes(shape)), shape
                )
        return dataclasses.replace(self.type, **leaves)


@dataclasses.dataclass(frozen=True)
class _Take:
    """Gathers the rows of a quantized matrix. Only a ragged dot does so, on one device's arrays."""

    preparation: Preparation | None
    summary = "take rows"

    def __call__(self, shard: Shard, values: jax.Array, rows: jax.Array) -> jax.Array:
        layout = self.preparation and self.preparation.on(shard)
        if layout and layout.take_rows:
            return layout.take_rows(values, rows)
        return jnp.take(values, rows, axis=0, mode="clip")


def _quantize_then_take(x: Taken, use: Use, seed: jax.Array | None) -> Residual:
    """Each row of the source is rounded once, however often it is taken."""
    (once,), whole = quantize_for(x.source, [use], [seed], None), Labels([None, None])
    result = Result((x.rows.size, once.values.shape[1]), once.values.dtype, whole)
    arguments, labels = (once.values, x.rows), (whole, Labels([None]))
    values = ENCODERS.primitive(
        _Take(use.preparation), arguments, labels, result, xla_partitions=True
    )
    taken = jax.tree.map(lambda leaf: jnp.take(leaf, x.rows, axis=0, mode="clip"), once)
    return dataclasses.replace(taken, values=values, shape=(x.rows.size, *once.shape[1:]))


def quantize_for(
    source: jax.Array | Produced | Taken,
    uses: Sequence[Use],
    seeds: Sequence[jax.Array | None],
    sizes: jax.Array | None,
    amaxes: Sequence[jax.Array | None] = (),
) -> list[Residual]:
    """`source` for each of its `uses`.

    Those that round stochastically have `seeds`, and the first ones may have their rows' `amaxes`.
    """
    x, results = value_of(source), dict[int, Residual]()
    producer = source.producer if isinstance(source, Produced) else None
    inputs: Any = source.inputs if isinstance(source, Produced) else (source,)
    for i, use in enumerate(uses):
        if not use.changes_values:
            results[i] = Residual.of(x, use.axes)
        elif isinstance(source, Taken) and not use.division:
            results[i] = _quantize_then_take(source, use, seeds[i])
    if busy := [i for i in range(len(uses)) if i not in results]:
        work, names = tuple(uses[i] for i in busy), _names(range(x.ndim))
        divides_tokens = any(use.division and use.division.along != "batch" for use in work)
        seeds, sizes = [seeds[i] for i in busy], sizes if divides_tokens else None
        arrays = inputs, [amaxes[i] if i < len(amaxes) else None for i in busy]
        residuals = ENCODERS.primitive(
            _Quantize(x.shape, work, producer),
            (arrays, seeds, sizes),
            (
                jax.tree.map(lambda y: Labels(names[: y.ndim]), arrays),
                *jax.tree.map(lambda y: Labels([None] * y.ndim), (seeds, sizes)),
            ),
            [_residual_type(use, x.shape) for use in work],
            sizes=dict(zip(names, x.shape, strict=True)),
            whole=[blocks for use in work for blocks in _must_stay_whole(use, x.shape)],
            xla_partitions=divides_tokens,
        )
        results |= zip(busy, residuals, strict=True)
    return [results[i] for i in range(len(uses))]
