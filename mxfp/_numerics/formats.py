"""Number formats as data: an element type, a block and a scale type."""

import dataclasses
import math
import numbers
from typing import Literal, TypeAlias

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from mxfp._names import check_name

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
INT8 = np.dtype(np.int8)


@dataclasses.dataclass(frozen=True)
class Element:
    """A type of at most 8 bits.

    Each element has a one-byte `carrier` that JAX can compute with on every platform:
    its value is the carrier's times `unit`. For the 4- and 6-bit floats, `unit` lines
    their subnormals up with e4m3's, so that a code is an e4m3 byte less some zero bits.
    An element that `has_zero_point` is unsigned, and counts from its block's zero point.
    """

    bits: int
    mantissa_bits: int
    min_exponent: int
    max: float
    carrier: np.dtype
    unit: float = 1.0
    has_zero_point: bool = False

    @property
    def is_float(self) -> bool:
        return self.carrier != np.int8

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def min(self) -> float:
        return -self.max if self.is_float or self.has_zero_point else -128 * self.unit

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.max))

    @property
    def group(self) -> int:
        """The fewest values that fill a whole number of bytes."""
        return 8 // math.gcd(8, self.bits)

    @property
    def storage(self) -> np.dtype:
        return self.carrier if self.bits == 8 else np.dtype(np.uint8)


ELEMENTS = {
    "e4m3": Element(8, 3, -6, 448.0, E4M3),
    "e5m2": Element(8, 2, -14, 57344.0, E5M2),
    "e2m3": Element(6, 3, 0, 7.5, E4M3, unit=2.0**6),
    "e3m2": Element(6, 2, -2, 28.0, E4M3, unit=2.0**4),
    "e2m1": Element(4, 1, 0, 6.0, E4M3, unit=2.0**6),
    "int8": Element(8, 6, 0, 127 / 64, INT8, unit=2.0**-6),
    "int4": Element(4, 3, 3, 15.0, INT8, has_zero_point=True),
}
INT4_MIDDLE = 8  # The zero point of a symmetric int4, and what others subtract to make it signed.
SCALE_DTYPES = {"e8m0": E8M0, "e4m3": E4M3, "f32": np.dtype(np.float32)}

Block: TypeAlias = int | tuple[int, int] | Literal["row", "tensor"]


@dataclasses.dataclass(frozen=True)
class Format:
    """How a tensor is stored: small elements, and one scale for each block of them.

    Wherever a `Format` is taken, a name from `mxfp.FORMATS` does as well.

    Attributes:
      element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "int8" (which counts in 64ths), or "int4"
        (from 0 to 15, less a zero point that each block has beside its scale).
      block: the values that share a scale: a number of them along the quantized axis, a
        square `(n, n)`, the whole axis ("row"), or the whole "tensor".
      scale: "e8m0" (a power of two), "f32", or "e4m3" (times one f32 for the tensor).

    >>> mxfp.Format("e2m1", 32, "e8m0").name
    'mxfp4'
    """

    element: str
    block: Block
    scale: str

    def __post_init__(self) -> None:
        check_name("element type", self.element, ELEMENTS)
        check_name("scale type", self.scale, SCALE_DTYPES)
        match self.block:
            case int(size) if size > 0:
                pass
            case tuple((int(size), int(other))) if size == other > 0:
                pass
            case "row":
                pass
            case "tensor":
                if self.scale != "f32" or not ELEMENTS[self.element].is_fp8:
                    raise ValueError(
                        f"block='tensor' needs fp8 elements, which can hold a NaN, and an f32 "
                        f"scale; got {self.element} and {self.scale}. Use block='row'."
                    )
            case _:
                raise ValueError(
                    f"block={self.block!r} is not a block. Pass a positive int, "
                    "a square such as (128, 128), 'row' or 'tensor'."
                )
        is_square = isinstance(self.block, tuple)
        if ELEMENTS[self.element].has_zero_point and (is_square or self.scale != "f32"):
            raise ValueError(
                f"{self.element} needs f32 scales and blocks along one axis; got {self.scale} and "
                f"block={self.block!r}. Use one such as Format({self.element!r}, 64, 'f32')."
            )

    @property
    def name(self) -> str:
        """The name in `mxfp.FORMATS`, or else a description."""
        names = (name for name, format in FORMATS.items() if format == self)
        return next(names, f"{self.element} with an {self.scale} scale per {self.block}")

    @property
    def bits_per_value(self) -> float:
        """An element's bits, and its share of a block's scale and zero point. A row's count 0."""
        size = math.inf if isinstance(self.block, str) else np.prod(self.block).item()
        element = element_of(self)
        return (
            element.bits + 8 * (SCALE_DTYPES[self.scale].itemsize + element.has_zero_point) / size
        )

    def __str__(self) -> str:
        return self.name


FormatLike: TypeAlias = Format | str

FORMATS = {
    "mxfp8": Format("e4m3", 32, "e8m0"),
    "mxfp8_e5m2": Format("e5m2", 32, "e8m0"),
    "mxfp6": Format("e2m3", 32, "e8m0"),
    "mxfp6_e3m2": Format("e3m2", 32, "e8m0"),
    "mxfp4": Format("e2m1", 32, "e8m0"),
    "mxint8": Format("int8", 32, "e8m0"),
    "nvfp4": Format("e2m1", 16, "e4m3"),
    "fp8": Format("e4m3", "row", "f32"),
    "fp8_e5m2": Format("e5m2", "row", "f32"),
    "fp8_tensor": Format("e4m3", "tensor", "f32"),
    "fp8_block": Format("e4m3", 128, "f32"),
    "fp8_block2d": Format("e4m3", (128, 128), "f32"),
    "int8": Format("int8", "row", "f32"),
    "int4": Format("int4", 128, "f32"),
}


def as_format(format: FormatLike) -> Format:
    if isinstance(format, Format):
        return format
    check_name("format", format, FORMATS)
    return FORMATS[format]


def element_of(format: Format) -> Element:
    return ELEMENTS[format.element]


def block_length(format: Format) -> int | None:
    """A block's extent along the quantized axis; None if it spans the axis."""
    if isinstance(format.block, str):
        return None
    return format.block if isinstance(format.block, int) else format.block[0]


def is_mx_float(format: Format) -> bool:
    """Whether `format` is MXFP8, MXFP6 or MXFP4."""
    return format.scale == "e8m0" and format.block == 32 and element_of(format).is_float


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """A format with its rounding options, for an entry of a `Recipe`.

    Attributes:
      format: a `Format` or its name.
      scale_rule: how a power-of-two scale is chosen. "up" never clips. "floor", the rule of OCP
        MX v1.0, can clip a block's largest values. "even" lies between. "search" tries a few
        scales and takes the one with the least squared error; it serves NVFP4 and int4 too.
      stochastic: round elements up or down at random, without bias unless they clip.
      amax: a fixed range. Finite values are clipped to ±amax, and the scale of each row, or of the
        tensor, follows from it instead of from the data. NVFP4's blocks keep their own scales.

    >>> mxfp.Quantizer("mxfp4", stochastic=True).format.element
    'e2m1'
    """

    format: Format
    scale_rule: str
    stochastic: bool
    amax: float | None = None  # A pickle that lacks the field reads this default.

    def __init__(
        self,
        format: FormatLike,
        scale_rule: str = "up",
        stochastic: bool = False,
        amax: float | None = None,
    ):
        format = as_format(format)
        check_name("scale rule", scale_rule, ("up", "even", "floor", "search"))
        if (
            scale_rule == "search"
            and format.scale == "f32"
            and not element_of(format).has_zero_point
        ):
            raise ValueError(
                f"scale_rule='search' chooses among 8-bit scales, but {format} has f32 scales. "
                "Leave scale_rule out, or use an MX format, 'nvfp4' or 'int4'."
            )
        if scale_rule in ("even", "floor") and format.scale != "e8m0":
            raise ValueError(
                f"scale_rule={scale_rule!r} chooses power-of-two scales, but {format} has "
                f"{format.scale} scales. Leave scale_rule out, or use an MX format."
            )
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "scale_rule", scale_rule)
        object.__setattr__(self, "stochastic", stochastic)
        object.__setattr__(self, "amax", None if amax is None else _as_range(amax, format))

    @property
    def searches(self) -> bool:
        """Whether a block's scale depends on all its values, and not only on the largest."""
        return self.scale_rule == "search"

    @property
    def scales_by_largest(self) -> bool:
        """Whether a scale follows from the data's largest magnitude, as kernels take it to."""
        return not self.searches and self.amax is None

    def __str__(self) -> str:
        options = [self.scale_rule] * (self.scale_rule != "up") + ["stochastic"] * self.stochastic
        options += [] if self.amax is None else [f"amax={self.amax:g}"]
        return f"{self.format} ({', '.join(options)})" if options else str(self.format)


def _as_range(amax: float, format: Format) -> float:
    limits = np.finfo(np.float32)
    is_number = isinstance(amax, numbers.Real) and not isinstance(amax, bool)
    if not (is_number and float(limits.tiny) <= float(amax) <= float(limits.max)):
        raise ValueError(
            f"amax={amax!r} is not a range: it must be a positive number that float32 holds. "
            "Pass a Python float, or None to measure the data."
        )
    if element_of(format).has_zero_point or (block_length(format) and format.scale != "e4m3"):
        raise ValueError(
            f"amax fixes the scale of whole rows or of a tensor, but {format} fits each block to "
            "its own values. Leave amax out, or use 'fp8_tensor', 'fp8', 'int8' or 'nvfp4'."
        )
    return float(amax)


def is_wide_float(dtype: np.dtype) -> bool:
    """Whether it is a real float of 16 bits or more."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def has_tensor_scale(format: Format) -> bool:
    return format.block == "tensor" or format.scale == "e4m3"


def by_rows(format: Format) -> Format:
    """A format with one scale for the tensor, as one in which each row has a copy."""
    return dataclasses.replace(format, block="row") if format.block == "tensor" else format
