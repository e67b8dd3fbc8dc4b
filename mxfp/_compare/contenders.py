"""The ways to multiply one pair of operands: in bf16, by qwix, and by our back ends."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._dot import gradient
from mxfp._dot.axes import Axes, parse_dimension_numbers, ragged_axes
from mxfp._dot.dot import check_options, quantized_dot
from mxfp._dot.explain import explain
from mxfp._dot.plan import Dot, Options
from mxfp._dot.quantize import quantize
from mxfp._dot.ragged import quantized_ragged_dot
from mxfp._dot.recipes import Recipe
from mxfp._dot.residual import Residual
from mxfp._numerics.formats import Format, Quantizer, block_length, element_of
from mxfp._numerics.qwix import NAMED_QTYPES, from_qwix
from mxfp.backends.problem import CONTRACT_LAST
from mxfp.backends.routers import ALWAYS_ABLE


@dataclasses.dataclass(frozen=True)
class Job:
    """A dot of float operands. With `packed`, rhs is quantized before the timing starts.

    With group `sizes`, it is a ragged dot.
    """

    lhs: jax.Array
    rhs: jax.Array
    dimension_numbers: Any
    precision: lax.PrecisionLike
    packed: bool
    sizes: jax.Array | None = None

    @property
    def axes(self) -> tuple[Axes, Axes]:
        if self.sizes is not None:
            return ragged_axes(None)
        return parse_dimension_numbers(self.dimension_numbers, self.lhs.shape, self.rhs.shape)

    @property
    def numbers(self) -> Any:
        left, right = self.axes
        numbers = (left.contracted, right.contracted), (left.batch, right.batch)
        return numbers if self.sizes is None else None

    @property
    def device(self) -> Any:
        """The one device that has the operands, or None if they are sharded."""
        first, *others = self.lhs.devices() | self.rhs.devices()
        return None if others else first

    @functools.cached_property
    def flat(self) -> tuple[jax.Array, jax.Array]:
        """Both operands as [B, rows, K]."""
        return self.axes[0].flatten(self.lhs), self.axes[1].flatten(self.rhs)


class Entry(NamedTuple):
    """A compiled call.

    Attributes:
      rounded: the [B, rows, K] operands that it multiplies.
      folds: it folds their scales first.
      step: given a cotangent, the product and the gradients in both operands.
    """

    call: Callable[[], jax.Array]
    rounded: tuple[Any, Any]
    folds: bool = False
    step: Callable[[jax.Array], Sequence[jax.Array]] | None = None


def _plain(lhs: Any, rhs: Any, sizes: Any, numbers: Any, **options: Any) -> jax.Array:
    if sizes is None:
        return lax.dot_general(lhs, rhs, numbers, **options)
    return lax.ragged_dot(lhs, rhs, sizes, **options)


def _ours(lhs: Any, rhs: Any, sizes: Any, numbers: Any, **options: Any) -> jax.Array:
    if sizes is None:
        return quantized_dot(lhs, rhs, numbers, **options)
    return quantized_ragged_dot(lhs, rhs, sizes, **options)


# These are jitted once, so that layers of one shape share their programs.
@jax.jit(static_argnums=(0, 1, 2))
def _call(dot: Any, numbers: Any, options: Any, sizes: Any, lhs: Any, rhs: Any) -> jax.Array:
    return dot(lhs, rhs, sizes, numbers, **dict(options))


@jax.jit(static_argnums=(0, 1, 2))
def _step(
    dot: Any, numbers: Any, options: Any, sizes: Any, lhs: Any, rhs: Any, cotangent: jax.Array
) -> Sequence[jax.Array]:
    product, pullback = jax.vjp(lambda *xs: dot(*xs, sizes, numbers, **dict(options)), lhs, rhs)
    return product, *pullback(cotangent.astype(product.dtype).reshape(product.shape))


def exact_step(job: Job, cotangent: jax.Array) -> Sequence[jax.Array]:
    lhs, rhs = (x.astype(cotangent.dtype) for x in (job.lhs, job.rhs))
    options = (("precision", "highest"),)
    return _step(_plain, job.numbers, options, job.sizes, lhs, rhs, cotangent)


def in_bf16(job: Job) -> Entry:
    lhs, rhs, *flat = (x.astype(jnp.bfloat16) for x in (job.lhs, job.rhs, *job.flat))
    arguments = _plain, job.numbers, (), job.sizes, lhs, rhs
    call, step = (functools.partial(fn, *arguments) for fn in (_call, _step))
    return Entry(call, (flat[0], flat[1]), step=step)


@jax.jit(static_argnums=0)
def _round(options: Options, lhs: jax.Array, rhs: Any, sizes: Any) -> tuple[Any, Any]:
    dot, operands = Dot.of(options, lhs, rhs), gradient.Operands(lhs, rhs, None, sizes)
    residuals = (gradient.quantize(dot, operands, side).now for side in (0, 1))
    left, right = (
        x.quantized() if x.format else x.data for x in map(Residual.flatten_whole, residuals)
    )
    return left, right


def by_backends(
    job: Job, recipe: Recipe, backends: Sequence[str]
) -> Iterator[tuple[str, bool, Entry | str]]:
    """Each back end's own name, whether `auto` takes it, and its entry or why it declines."""
    rhs: Any = job.rhs
    if job.packed and (entry := recipe.forward[1]):
        nearest = dataclasses.replace(entry, stochastic=False)
        rhs = quantize(rhs, nearest, job.axes[1].contracted[-1])
    arguments = job.lhs, rhs, job.numbers, recipe, job.device
    plan_for = functools.partial(
        explain, *arguments, precision=job.precision, group_sizes=job.sizes
    )
    auto = plan_for()
    plain = check_options(job.numbers, None, None, None, recipe, ALWAYS_ABLE, job.device)
    rounded = _round(plain._replace(ragged=job.sizes is not None), job.lhs, rhs, job.sizes)
    for name in (auto.backend if name == "auto" else name for name in backends):
        if name not in auto.able:
            yield name, False, auto.declined[name]
            continue
        options = {"recipe": recipe, "backend": name, "device": job.device}
        static = _ours, job.numbers, (*options.items(), ("precision", job.precision))
        call, step = (
            functools.partial(fn, *static, job.sizes, job.lhs, rhs) for fn in (_call, _step)
        )
        yield name, name == auto.backend, Entry(call, rounded, plan_for(backend=name).folds, step)


def _qwix_declines(entry: Quantizer, x: jax.Array) -> str | None:
    format, block = entry.format, block_length(entry.format) or 1
    element = element_of(format)
    is_float_scaled = format.scale == "f32" and (element.bits == 8 or element.has_zero_point)
    if entry != Quantizer(format) or not (is_float_scaled or format.name in NAMED_QTYPES):
        return f"it has no {entry}"
    if x.dtype.itemsize == 1:
        return f"it does not quantize {x.dtype}"
    if x.shape[2] % block or (isinstance(format.block, tuple) and x.shape[1] % block):
        return f"it needs sizes that are multiples of {block}"
    return None


@jax.jit(static_argnums=1)
def _qwix_quantize(x: jax.Array, format: Format | None) -> Any:
    import qwix

    if format is None:
        return x
    qtype = (
        format.name if format.name in NAMED_QTYPES else np.dtype(element_of(format).carrier).type
    )
    if format.block == "tensor":
        return qwix.quantize(x, qtype)
    qtype, method = (jnp.int4, "minmax") if format.element == "int4" else (qtype, "absmax")
    tiled = (1, 2) if isinstance(format.block, tuple) else (2,) if block_length(format) else ()
    whole = [axis for axis in (0, 1) if axis not in tiled]
    tiles = dict.fromkeys(tiled, block_length(format))
    return qwix.quantize(
        x, qtype, channelwise_axes=whole, tiled_axes=tiles, calibration_method=method
    )


@jax.jit(static_argnums=(2, 3))
def _qwix_dot(lhs: jax.Array, rhs: Any, axes: tuple[Axes, Axes], formats: Any) -> jax.Array:
    import qwix

    if not isinstance(rhs, qwix.QArray):
        rhs = _qwix_quantize(axes[1].flatten(rhs), formats[1])
    # On a GPU, XLA would drop the casts to MX elements, and multiply unrounded values.
    operands = lax.optimization_barrier((_qwix_quantize(axes[0].flatten(lhs), formats[0]), rhs))
    return qwix.dot_general(*operands, CONTRACT_LAST)


def by_qwix(job: Job, recipe: Recipe) -> Entry | str:
    """qwix's own rounding and dot in the recipe's forward formats, or why it has none."""
    if job.sizes is not None:
        return "its ragged dot is not compared"
    for entry, x in zip(recipe.forward, job.flat, strict=True):
        if entry and (reason := _qwix_declines(entry, x)):
            return reason
    formats = tuple(entry and entry.format for entry in recipe.forward)
    if all(format and element_of(format).has_zero_point for format in formats):
        return "only one of its operands can have zero points"
    arrays = list(map(_qwix_quantize, job.flat, formats))
    arguments = job.lhs, arrays[1] if job.packed and formats[1] else job.rhs, job.axes, formats
    try:
        analysis = _qwix_dot.lower(*arguments).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:  # On a GPU, MX formats from float16 do this.
        return f"XLA cannot compile its dot: {str(error).splitlines()[0]}"
    # It keeps a whole product for each tile of K.
    needed = analysis.temp_size_in_bytes if analysis else 0
    memory = (job.device and job.device.memory_stats()) or {}
    if needed > memory.get("bytes_limit", np.inf) - memory.get("bytes_in_use", 0):
        return f"it needs {needed / 1e9:.0f} GB, more than is free"
    left, right = (from_qwix(x, 2) if f else x for x, f in zip(arrays, formats, strict=True))
    return Entry(functools.partial(_qwix_dot, *arguments), (left, right))
