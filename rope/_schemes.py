"""Frequency schemes, which stretch a model's context. Fields are named as in Hugging Face's."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp.rope._angles import angles_at


def check_positive(name: str, value: Any) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        raise ValueError(f"{name}={value!r} must be a positive, finite number. Pass one.")


def _check_base(name: str, value: float) -> None:
    if value == 1:
        raise ValueError(f"{name}=1 cannot be the base of this scheme's logarithm. Pass more.")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Plain RoPE, and what the other schemes override. Users read those values from a `Rope`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is not bool and not (value is None and field.default is None):
                for number in value if isinstance(value, tuple) else [value]:
                    check_positive(field.name, number)

    @property
    def amplitude(self) -> float:
        return 1.0

    @property
    def softmax_factor(self) -> float:
        return 1.0

    def same_frequencies(self, shorter: Any, longer: Any) -> Any:
        """Whether sequences of these two lengths rotate alike."""
        return True

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        """Radians a position for each pair, in float64; for short inputs, if that matters."""
        return theta ** (-np.arange(0, dim, 2) / dim)

    def angles(self, dim: int, theta: float, positions: jax.Array, length: jax.Array) -> jax.Array:
        """[B, T, pairs], for `positions` [B, T] in sequences whose `length` is [B, 1, 1]."""
        return angles_at(positions, self.frequencies(dim, theta))


PLAIN = Scheme()


@dataclasses.dataclass(frozen=True)
class Linear(Scheme):
    """Divides every frequency by `factor`.

    >>> from mxfp.rope import Linear, Rope
    >>> Rope(4, theta=100, scaling=Linear(2)).frequencies
    array([0.5 , 0.05])
    """

    factor: float

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        return PLAIN.frequencies(dim, theta) / self.factor


@dataclasses.dataclass(frozen=True)
class Dynamic(Scheme):
    """Dynamic NTK: raises theta once a row's length passes `max_position_embeddings`.

    >>> from mxfp.rope import Dynamic, Rope
    >>> rope = Rope(4, scaling=Dynamic(2, max_position_embeddings=8))
    >>> [round(float(rope.cos_sin(jnp.array([7]), length=n).sin[0, 1]), 3) for n in (8, 16)]
    [0.07, 0.023]
    """

    factor: float
    max_position_embeddings: int

    def same_frequencies(self, shorter: Any, longer: Any) -> Any:
        return (longer <= self.max_position_embeddings) | (shorter == longer)

    def angles(self, dim: int, theta: float, positions: jax.Array, length: jax.Array) -> jax.Array:
        excess = jnp.maximum(length - self.max_position_embeddings, 0)
        stretch = jnp.log1p(excess * (self.factor / self.max_position_embeddings))
        exponents = (-np.arange(0, dim, 2) / max(dim - 2, 1)).astype(np.float32)
        plain = self.frequencies(dim, theta)
        change = jnp.expm1(stretch * exponents[None, None]) * plain.astype(np.float32)[None, None]
        return angles_at(positions, plain) + positions.astype(jnp.float32)[..., None] * change


@dataclasses.dataclass(frozen=True)
class Llama3(Scheme):
    """Divides low frequencies by `factor`, keeps high ones, and blends those between.

    >>> from mxfp.rope import Llama3, Rope
    >>> Rope(4, theta=1e8, scaling=Llama3(8)).frequencies
    array([1.00e+00, 1.25e-05])
    """

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError(
                f"low_freq_factor={self.low_freq_factor} must not exceed "
                f"high_freq_factor={self.high_freq_factor}. Swap them."
            )

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        plain = PLAIN.frequencies(dim, theta)
        turns = self.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return plain * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True)
class Yarn(Scheme):
    """YaRN: divides the frequencies of slow pairs by `factor`, and lengthens q and k.

    With g(m) = 1 + 0.1 m ln(factor), the amplitude is `attention_factor` if given; else
    g(mscale) / g(mscale_all_dim) if both are given; else g(1).

    Attributes:
      beta_fast, beta_slow: a pair that turns this often in the original context is kept, or
        divided. Those between are blended.
      truncate: round the ends of that blend outwards to whole pairs.
      mscale_all_dim: also makes `Rope.softmax_factor` g(mscale_all_dim)², as in DeepSeek.

    >>> from mxfp.rope import Rope, Yarn
    >>> round(Rope(64, scaling=Yarn(40, 4096)).amplitude, 3)
    1.369
    """

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def _gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1)

    @property
    def softmax_factor(self) -> float:
        return self._gain(self.mscale_all_dim or 0) ** 2

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        _check_base("theta", theta)

        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * times)
            return dim / 2 * math.log(period, theta)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)  # Not dim / 2 - 1: checkpoints use this.
        divided = np.clip((np.arange(dim // 2) - first) / (last - first or 0.001), 0, 1)
        return PLAIN.frequencies(dim, theta) * (1 - divided + divided / self.factor)


@dataclasses.dataclass(frozen=True)
class LongRope(Scheme):
    """Divides each pair's frequency by its entry of `short_factor`, or of `long_factor` once a
    row's length passes `original_max_position_embeddings`.

    The amplitude is `attention_factor`, or else follows from `factor`, the context's growth.

    >>> from mxfp.rope import LongRope, Rope
    >>> Rope(4, theta=100, scaling=LongRope([1, 2], [1, 8], 4096)).frequencies
    array([1.  , 0.05])
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_max_position_embeddings: int
    factor: float = 1.0
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        for name in ("short_factor", "long_factor"):
            object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))
        super().__post_init__()

    @property
    def amplitude(self) -> float:
        _check_base("original_max_position_embeddings", self.original_max_position_embeddings)
        growth = math.log(max(self.factor, 1), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)

    def same_frequencies(self, shorter: Any, longer: Any) -> Any:
        switch = self.original_max_position_embeddings
        return (longer <= switch) | (shorter > switch)

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        if not len(self.short_factor) == len(self.long_factor) == dim // 2:
            raise ValueError(
                f"short_factor and long_factor have {len(self.short_factor)} and "
                f"{len(self.long_factor)} entries, but dim={dim} has {dim // 2} pairs. "
                "Give each pair one entry."
            )
        return PLAIN.frequencies(dim, theta) / self.short_factor

    def angles(self, dim: int, theta: float, positions: jax.Array, length: jax.Array) -> jax.Array:
        return jnp.where(
            length > self.original_max_position_embeddings,
            angles_at(positions, PLAIN.frequencies(dim, theta) / self.long_factor),
            angles_at(positions, self.frequencies(dim, theta)),
        )


@dataclasses.dataclass(frozen=True)
class Proportional(Scheme):
    """Gemma 4's: pairs span the whole head, but only the first `partial_rotary_factor` turn.

    >>> from mxfp.rope import Proportional, Rope
    >>> Rope(8, scaling=Proportional(0.5)).frequencies
    array([1. , 0.1, 0. , 0. ])
    """

    partial_rotary_factor: float
    factor: float = 1.0

    def frequencies(self, dim: int, theta: float) -> np.ndarray:
        turns = np.arange(dim // 2) < int(self.partial_rotary_factor * dim // 2)
        return PLAIN.frequencies(dim, theta) / self.factor * turns
