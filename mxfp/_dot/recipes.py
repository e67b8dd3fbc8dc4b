"""Recipes: the operand formats of a dot's three GEMMs."""

import dataclasses
from types import EllipsisType
from typing import TypeAlias

from mxfp._names import check_name
from mxfp._numerics.formats import FORMATS, Format, FormatLike, Quantizer

Entry: TypeAlias = Quantizer | FormatLike | None
PairLike: TypeAlias = tuple[Entry, Entry] | Entry
Pair: TypeAlias = tuple[Quantizer | None, Quantizer | None]


def _as_pair(name: str, pair: PairLike) -> Pair:
    entries = pair if isinstance(pair, tuple | list) else (pair, pair)
    if len(entries) != 2:
        raise ValueError(
            f"{name}={pair!r} has {len(entries)} entries, but a GEMM has two operands. "
            "Pass a pair, or one entry for both."
        )
    first, second = (e if e is None or isinstance(e, Quantizer) else Quantizer(e) for e in entries)
    return first, second


def _check_unrounded(**options: object) -> None:
    for name, value in options.items():
        if value not in (..., None, (None, None), [None, None]):
            raise ValueError(
                f"{name}={value!r} changes a gradient, but with straight_through=True the "
                f"gradients reuse the forward operands and round nothing. Leave {name} out."
            )


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the operands of a dot, and of its two gradient GEMMs, are quantized.

    An entry is a format, a `Quantizer` (a format with its rounding options), or None to
    leave that operand alone. One entry in place of a pair serves both operands. In a
    gradient GEMM that is left out, lhs and rhs keep their forward entries, and the
    cotangent takes lhs's, without a fixed range.

    Attributes:
      forward: (lhs, rhs).
      grad_input: (cotangent, rhs), for the gradient in lhs.
      grad_weight: (lhs, cotangent), for the gradient in rhs.
      hadamard: the width of a random-sign Hadamard transform on both operands of
        `grad_weight`, which spreads outliers over a block and cancels in the product.
      fast_accumulate: let fp8 tensor cores keep the whole sum in their 14-bit accumulator.
        That is a few percent faster on Hopper, and can be 13% off on one-signed data.
      straight_through: for quantization-aware training. The gradients are those of the forward
        product on its rounded operands, and nothing else is rounded.

    >>> recipe = mxfp.Recipe(forward=("mxfp8", "mxfp4"), grad_weight=None)
    >>> [str(entry.format) for entry in recipe.grad_input], recipe.grad_weight
    (['mxfp8', 'mxfp4'], (None, None))
    """

    forward: Pair
    grad_input: Pair
    grad_weight: Pair
    hadamard: int | None
    fast_accumulate: bool
    straight_through: bool = False  # A pickle that lacks the field reads this default.

    def __init__(
        self,
        forward: PairLike,
        grad_input: PairLike | EllipsisType = ...,
        grad_weight: PairLike | EllipsisType = ...,
        *,
        hadamard: int | None = None,
        fast_accumulate: bool = False,
        straight_through: bool = False,
    ):
        if hadamard is not None and not (
            isinstance(hadamard, int) and hadamard > 1 and hadamard.bit_count() == 1
        ):
            raise ValueError(
                f"hadamard={hadamard!r} is not a width: it must be a power of two. "
                "Pass the block length, such as 32, or None."
            )
        lhs, rhs = _as_pair("forward", forward)
        if straight_through:
            _check_unrounded(grad_input=grad_input, grad_weight=grad_weight, hadamard=hadamard)
            grad_input = grad_weight = None
        cotangent = lhs and dataclasses.replace(lhs, amax=None)  # Its size is nothing like lhs's.
        grad_input = (cotangent, rhs) if grad_input is ... else grad_input
        grad_weight = (lhs, cotangent) if grad_weight is ... else grad_weight
        fields = {
            "forward": (lhs, rhs),
            "grad_input": _as_pair("grad_input", grad_input),
            "grad_weight": _as_pair("grad_weight", grad_weight),
            "hadamard": hadamard,
            "fast_accumulate": fast_accumulate,
            "straight_through": straight_through,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def name(self) -> str:
        """The name in `mxfp.RECIPES`, or else the forward formats."""
        formats = " x ".join(str(entry or "float") for entry in self.forward)
        return next((name for name, recipe in RECIPES.items() if recipe == self), formats)


RecipeLike: TypeAlias = Recipe | Entry


def _stochastic_recipe(format: str, hadamard: int | None = None) -> Recipe:
    cotangent = Quantizer(format, stochastic=True)
    return Recipe(format, (cotangent, format), (format, cotangent), hadamard=hadamard)


def _search_recipe(format: str) -> Recipe:
    return Recipe(Quantizer(format, "search"), "mxfp8", "mxfp8")


_TENSOR_E5M2 = Format("e5m2", "tensor", "f32")

RECIPES = {name: Recipe(name) for name in FORMATS} | {
    "fp8_tensor": Recipe("fp8_tensor", (_TENSOR_E5M2, "fp8_tensor"), ("fp8_tensor", _TENSOR_E5M2)),
    "fp8_block": Recipe(("fp8_block", "fp8_block2d")),
    "mxfp4": _stochastic_recipe("mxfp4", hadamard=32),
    "nvfp4": _stochastic_recipe("nvfp4", hadamard=16),
    # To nearest, int8 would flush all that is under 1/254 of a row's largest: most of a softmax.
    "int8": _stochastic_recipe("int8"),
    "mxfp4_search": _search_recipe("mxfp4"),
    "nvfp4_search": _search_recipe("nvfp4"),
}


def as_recipe(recipe: RecipeLike) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Format) and recipe.name in RECIPES:
        return RECIPES[recipe.name]
    if recipe is None or isinstance(recipe, Format | Quantizer):
        return Recipe(recipe)
    check_name("recipe", recipe, RECIPES)
    return RECIPES[recipe]
