"""`Rope`."""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mxfp._dot.quantize import quantize
from mxfp._names import check_name
from mxfp._numerics.formats import FormatLike
from mxfp._numerics.inputs import as_operand, result_dtype
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import static
from mxfp.rope import _config
from mxfp.rope._axes import AXES, as_sections, axis_of_each_pair
from mxfp.rope._rotation import LAYOUTS, rotate
from mxfp.rope._schemes import PLAIN, Scheme, check_positive


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CosSin:
    """The result of `Rope.cos_sin`. It is a pytree, and unpacks as `cos, sin`.

    Attributes:
      cos, sin: float32 [T, dim / 2] or [B, T, dim / 2], times the amplitude.
      source: the dim, theta and scaling that made them, and any multimodal sections.

    >>> from mxfp.rope import Rope
    >>> cos, sin = Rope(64).cos_sin(jnp.arange(5))
    >>> cos.shape
    (5, 32)
    """

    cos: jax.Array
    sin: jax.Array
    source: tuple[Any, ...] = static()

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.cos, self.sin))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary position embedding. It holds no arrays, so any Flax module or `jit` can take it.

    Attributes:
      dim: how many channels of a head rotate.
      theta: pair i turns by theta^(-2i / dim) radians a position, before `scaling`.
      layout: "half" pairs channel i with i + dim / 2 (NeoX, Hugging Face's Llama).
        "interleaved" pairs neighbours (GPT-J). "interleaved_to_half" reads neighbours and
        writes halves (DeepSeek-V3).
      scaling: None, `Linear`, `Dynamic`, `Llama3`, `Yarn`, `LongRope` or `Proportional`.
      partial: for heads wider than `dim`, whether their "first" or "last" channels rotate.
      length: fixes the length that `Dynamic` and `LongRope` go by, as decoding needs.
      mrope_section: for positions [3, B, T], how many pairs turn with each of time, height and
        width, as in Qwen-VL.
      mrope_interleaved: the three take the pairs in turn, instead of in three runs.

    >>> from mxfp.rope import Rope
    >>> x = jnp.array([1.0, 0, 0, 0]).reshape(1, 1, 1, 4)
    >>> [round(value, 4) for value in Rope(dim=4)(x, jnp.array([1])).ravel().tolist()]
    [0.5403, 0.0, 0.8415, 0.0]
    """

    dim: int = 64
    theta: float = 1e4
    layout: str = "half"
    scaling: Scheme | None = None
    partial: str | None = None
    length: int | None = None
    mrope_section: tuple[int, ...] | None = None
    mrope_interleaved: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dim, numbers.Integral) or self.dim < 2 or self.dim % 2:
            raise ValueError(
                f"dim={self.dim!r} must be a positive even integer, as channels rotate in pairs. "
                "Pass the width of a head, or of its rotary part."
            )
        check_positive("theta", self.theta)
        check_name("layout", self.layout, LAYOUTS)
        if self.partial is not None:
            check_name("partial", self.partial, ("first", "last"))
        if self.length is not None:
            check_positive("length", self.length)
        if not isinstance(self.scaling, Scheme | None):
            raise TypeError(
                f"scaling={self.scaling!r} is not a scheme. Pass one such as mxfp.rope.Yarn(...), "
                "or read a whole config with Rope.from_config."
            )
        self._scheme.frequencies(self.dim, self.theta)  # Refuses a scheme of another width.
        if self.mrope_section is not None or self.mrope_interleaved:
            sections = as_sections(self.mrope_section, self.dim // 2, self.mrope_interleaved)
            object.__setattr__(self, "mrope_section", sections)

    @classmethod
    def from_config(
        cls, config: Any, layer_type: str | None = None, layout: str | None = None
    ) -> "Rope":
        """The RoPE of a Hugging Face model.

        If a config has both `rope_scaling` and `rope_parameters`, the first gives the scheme, and
        the second whatever else the first lacks. Unlike transformers, this honours `truncate`
        within a layer type, and gives OLMo 3's `rope_theta` to both layer types.

        Args:
          config: a dict, a config object, a `config.json`, or the folder that holds one.
          layer_type: such as "sliding_attention", where layers differ.
          layout: in place of the one that `model_type` implies; needed if that is unknown.

        >>> from mxfp.rope import Rope
        >>> rope = Rope.from_config({"model_type": "glm4", "head_dim": 128})
        >>> rope.dim, rope.layout, rope.partial
        (64, 'interleaved', 'first')
        """
        return cls(**_config.read(config, layer_type, layout)._asdict())

    @property
    def _scheme(self) -> Scheme:
        return self.scaling or PLAIN

    @property
    def _source(self) -> tuple[Any, ...]:
        axes = (self.mrope_section, self.mrope_interleaved) if self.mrope_section else ()
        return self.dim, self.theta, self.scaling, *axes

    @property
    def frequencies(self) -> np.ndarray:
        """Radians a position for each pair, in float64; for short inputs, if that matters."""
        return self._scheme.frequencies(self.dim, self.theta)

    @property
    def amplitude(self) -> float:
        """What the rotary channels are multiplied by. A call applies it."""
        return self._scheme.amplitude

    @property
    def softmax_factor(self) -> float:
        """What DeepSeek's YaRN multiplies the softmax scale by. Attention must apply it."""
        return self._scheme.softmax_factor

    def cos_sin(self, positions: ArrayLike, *, length: ArrayLike | None = None) -> CosSin:
        """The tables for `positions`, [T] or [B, T], to compute once and pass to each layer.

        With `mrope_section`, they may also be [3, B, T]. Otherwise they hold for all three axes.
        `Dynamic` and `LongRope` go by `length`, which is one number or one for each row. By default
        it is this Rope's own, or else one more than each row's largest position.
        """
        positions = jnp.asarray(positions)
        is_precise = jnp.issubdtype(positions.dtype, jnp.floating) and positions.dtype.itemsize >= 4
        if not (is_precise or jnp.issubdtype(positions.dtype, jnp.integer)):
            raise TypeError(
                f"positions has dtype {positions.dtype}, which cannot count tokens exactly. "
                "Make them as int32, or as float32 if they have fractions."
            )
        is_multimodal = self.mrope_section and positions.shape[:-2] == (AXES,)
        if positions.ndim not in (1, 2) and not is_multimodal:
            raise ValueError(
                f"positions has shape {positions.shape}, but must be [T] or [B, T], or with "
                "mrope_section [3, B, T]. For an offset, pass offset + jnp.arange(T)."
            )
        length = self.length if length is None else length
        lengths = None if length is None else jnp.asarray(length, jnp.float32)
        rows = positions.shape[-2:-1] or (() if lengths is None else lengths.shape[:1])
        if lengths is not None and lengths.size != 1 and lengths.shape != rows:
            raise ValueError(
                f"length has shape {lengths.shape}, but positions has {positions.shape}. "
                "Pass one number, or one for each row."
            )
        return _cos_sin(self, positions, lengths)

    def same_frequencies(self, shorter: ArrayLike, longer: ArrayLike) -> Any:
        """Whether keys that were rotated at one length suit queries that are at a longer one."""
        return self.length is not None or self._scheme.same_frequencies(shorter, longer)

    def __call__(
        self,
        x: Any,
        positions: ArrayLike | CosSin | None = None,
        format: FormatLike | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Any:
        """Rotates `x` in float32, and rounds once.

        Args:
          x: [B, T, N, H] floats, or a QTensor, which comes back in its format.
          positions: [T], [B, T] or multimodal [3, B, T], or their `cos_sin`. By default 0 to T - 1.
          format: quantize the result along H. Like any QTensor, it then takes no gradient.
          dtype: the result's, in place of x's.
        """
        x = as_operand("x", x)
        self._check_input(x.shape)
        positions = jnp.arange(x.shape[1]) if positions is None else positions
        tables = positions if isinstance(positions, CosSin) else self.cos_sin(positions)
        self._check_tables(tables, x.shape)
        axis, dtype = -1, result_dtype(x.dtype, x.dtype, dtype)
        if isinstance(x, QTensor):
            format, axis = (format, -1) if format else (x.format, x.axis)
            x = x.dequantize(jnp.float32)
        if format is None:
            return _apply(self, x, tables, dtype)
        rotated = _apply(self, x, tables, np.dtype(np.float32))
        return dataclasses.replace(quantize(rotated, format, axis), dtype=dtype)

    def _check_input(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 4:
            raise ValueError(
                f"x has shape {shape}, but must be [batch, length, heads, head_dim]. "
                "Add an axis of size 1 for a missing one."
            )
        rotary_channels(self, shape[3])

    def _check_tables(self, tables: CosSin, shape: tuple[int, ...]) -> None:
        if tables.source != self._source:
            raise ValueError(
                f"These tables are for dim, theta and scaling of {tables.source}, not for {self}. "
                "Call this Rope's own cos_sin."
            )
        if tables.cos.shape[:-1] not in (shape[1:2], shape[:2], (1, shape[1])):
            raise ValueError(
                f"positions has shape {tables.cos.shape[:-1]}, but x {shape} is [batch, length, "
                f"heads, head_dim]. Pass {shape[1:2]} or {shape[:2]}, or transpose x."
            )


def rotary_channels(rope: Rope, head_dim: int) -> slice:
    """The channels of a head that rotate."""
    if head_dim < rope.dim or (head_dim > rope.dim and rope.partial is None):
        part = ", or partial='first' or 'last' to rotate a part" * (head_dim > rope.dim)
        raise ValueError(
            f"The heads have {head_dim} channels, but this Rope rotates {rope.dim}. "
            f"Give it dim={head_dim}{part}."
        )
    start = head_dim - rope.dim if rope.partial == "last" else 0
    return slice(start, start + rope.dim)


@jax.jit
def _cos_sin(rope: Rope, positions: jax.Array, length: jax.Array | None) -> CosSin:
    axes = positions if positions.ndim == 3 else jnp.atleast_2d(positions)[None]
    length = axes.max(axis=(0, 2), initial=0).astype(jnp.float32) + 1 if length is None else length
    length = length.reshape(length.size, 1, 1)
    angles, *others = (rope._scheme.angles(rope.dim, rope.theta, rows, length) for rows in axes)
    if rope.mrope_section:
        owners = axis_of_each_pair(rope.mrope_section, rope.dim // 2, rope.mrope_interleaved)
        for axis, other in enumerate(others, 1):
            angles = jnp.where(owners[None, None] == axis, other, angles)
    angles = angles if positions.ndim > 1 or len(angles) != 1 else angles[0]
    both = jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * rope.amplitude  # In one launch.
    # Or else XLA fuses the trigonometry into the rotation, and repeats it for every head.
    cos, sin = lax.optimization_barrier(both)
    return CosSin(cos, sin, rope._source)


@jax.jit(static_argnums=3)
def _apply(rope: Rope, x: jax.Array, tables: CosSin, dtype: np.dtype) -> jax.Array:
    channels = rotary_channels(rope, x.shape[3])
    wide = x.dtype if x.dtype == np.float64 else np.float32
    cos, sin = ((table if table.ndim == 3 else table[None]).astype(wide) for table in tables)
    before, rotary, after = jnp.split(x, [channels.start, channels.stop], axis=3)
    parts = before, *rotate(rotary, cos, sin, rope.layout), after
    return jnp.concatenate([part.astype(dtype) for part in parts if part.shape[3]], axis=3)
