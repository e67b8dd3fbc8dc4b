"""What becomes of one matmul of a model."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.axes import Axes, as_tuples, parse_dimension_numbers, ragged_axes
from mxfp._dot.dot import check_options
from mxfp._dot.gradient import quantized_product
from mxfp._dot.plan import Dot, Options
from mxfp._dot.ragged import axis_numbers, check_sizes, why_unsupported
from mxfp._dot.recipes import Recipe
from mxfp._models import scopes
from mxfp._models.analysis.origins import Source
from mxfp._models.analysis.provenance import CONVOLUTION, DOTS, KERNELS, OWN_DOT, Matmul
from mxfp._models.passes.hints import NO_HINTS, OperandHints
from mxfp._models.settings import Settings
from mxfp._numerics.inputs import as_operand
from mxfp._numerics.producers import Produced, value_of
from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.rounding import keep_cast

_CALL_THE_DOT = "Call mxfp.quantized_dot there"


class Verdict(NamedTuple):
    """A matmul's recipe, or None and the reason. It has a remedy if a rule asked in vain.

    Attributes:
      is_default: no rule matches, so the recipe is that of a layer or an inner wrapper.
    """

    recipe: Recipe | None
    reason: str = ""
    remedy: str = ""
    is_default: bool = False


def is_ragged(matmul: Matmul) -> bool:
    return matmul.name == "ragged_dot_general"


def dimension_numbers(matmul: Matmul) -> Any:
    params = matmul.eqn.params
    if is_ragged(matmul):
        return params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return params["dimension_numbers"]


def group_axes(matmul: Matmul) -> list[int]:
    """Those of a ragged dot's rhs."""
    return list(matmul.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)


def obstacle(matmul: Matmul) -> str | None:
    if matmul.name not in DOTS:
        return f"it is in a kernel ({matmul.name}), which cannot be rewritten"
    params, dtypes = matmul.eqn.params, [v.aval.dtype for v in matmul.eqn.invars[:2]]
    if (inside := matmul.place.inside) in ("custom_jvp_call", "custom_vjp_call"):
        return "it is inside a custom derivative, whose rule would no longer match"
    if inside:
        return f"it is inside {inside}, which cannot be rewritten"
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return f"its operands are {dtypes[0]} and {dtypes[1]}, not real floats"
    if not is_ragged(matmul):
        return None
    if params["group_offset"] is not None:
        return "its group_offset is not supported"
    if matmul.eqn.invars[1].aval.ndim > 3:
        return "its experts have more than three axes"
    return why_unsupported(params["ragged_dot_dimension_numbers"])


def _why_no_rule_applies(matmul: Matmul) -> str | None:
    if matmul.name == CONVOLUTION:
        return "convolutions are not quantized"
    if matmul.place.inside == OWN_DOT or matmul.name not in DOTS | KERNELS:
        return "it has a recipe of its own"
    if scopes.is_reordered(matmul.eqn):
        return "decoding reorders it, and would round differently"
    if not matmul.weight.sources and not matmul.default:
        return "no operand is a parameter"
    if matmul.name in DOTS and not dimension_numbers(matmul)[0][0]:
        return "it contracts nothing"
    return "it looks up rows by a one-hot operand" if matmul.is_lookup else None


def _ruling(
    settings: Settings, source: Source, steps: Sequence[range]
) -> tuple[Recipe | None, bool]:
    layers = source.layers([s[:1] for s in steps]) if settings.has_layer_rules else None
    return settings.ruling(source.path, next(layers.flat, None) if layers is not None else None)


def decide(matmul: Matmul, settings: Settings, steps: Sequence[range] | None = None) -> Verdict:
    """The verdict at the first of these steps of each enclosing scan."""
    if reason := _why_no_rule_applies(matmul):
        return Verdict(None, reason)
    weight, steps = matmul.weight, matmul.steps if steps is None else steps
    rulings = [_ruling(settings, source, steps) for source in weight.sources]
    recipes, is_matched = {recipe for recipe, _ in rulings}, any(found for _, found in rulings)
    if len(recipes) > 1:
        reason = "it joins parameters that have different recipes"
        return Verdict(None, reason, "Give them one recipe")
    recipe = recipes.pop() if is_matched else matmul.default and matmul.default.recipe
    if not recipe or not any((*recipe.forward, *recipe.grad_input, *recipe.grad_weight)):
        return Verdict(
            None, settings.why_none(weight.paths[0]) if is_matched else "no rule matches"
        )
    if reason := obstacle(matmul):
        return Verdict(None, reason, _CALL_THE_DOT)
    if weight.kind == "computed" and not matmul.default:
        return Verdict(
            None, "its weight is computed, and so counts as an activation", _CALL_THE_DOT
        )
    return Verdict(recipe, is_default=not is_matched)


def segments(matmuls: Sequence[Matmul], settings: Settings, depth: int, length: int) -> list[range]:
    """The runs of steps of the scan at `depth` in which no matmul's recipe changes."""
    edges = {0, length}
    for matmul in matmuls if settings.has_layer_rules else ():
        for source in matmul.weight.sources:
            if (layers := source.layers(matmul.steps)) is not None:
                recipes = [
                    [settings.ruling(source.path, layer) for layer in step.flat]
                    for step in layers.swapaxes(0, depth)[:, None]
                ]
                edges |= {i for i in range(1, len(recipes)) if recipes[i] != recipes[i - 1]}
    return list(itertools.starmap(range, itertools.pairwise(sorted(edges)))) or [range(0)]


def weight_last(
    matmul: Matmul, lhs: Any, rhs: Any, side: int | None = None
) -> tuple[Any, Any, Any]:
    """Operands and dimension numbers, with the weight as rhs, where recipes expect it."""
    contracted, batch = dimension_numbers(matmul)
    if (matmul.weight_side if side is None else side) == 1:
        return lhs, rhs, (contracted, batch)
    return rhs, lhs, (contracted[::-1], batch[::-1])


def _ragged_numbers(matmul: Matmul) -> Any:
    return axis_numbers(matmul.eqn.params["ragged_dot_dimension_numbers"])


def in_roles(
    matmul: Matmul, lhs: Any, rhs: Any, side: int | None = None
) -> tuple[Any, Any, tuple[Axes, Axes]]:
    """The input, the weight, and the part that each of their axes plays."""
    if is_ragged(matmul):
        return lhs, rhs, ragged_axes(_ragged_numbers(matmul))
    x, weight, numbers = weight_last(matmul, lhs, rhs, side)
    return x, weight, parse_dimension_numbers(numbers, x.shape, weight.shape)


def as_stored(matmul: Matmul, lhs: Any, rhs: Any) -> tuple[Any, Any, Any]:
    """Operands and dimension numbers. If the model has transposed rhs, that is undone.

    XLA cancels the two transposes, and kernels read the weight as it is stored.
    """
    numbers = dimension_numbers(matmul)
    if not is_turned(matmul):
        return lhs, rhs, numbers
    return lhs, rhs.mT, tuple((left, tuple(1 - i for i in right)) for left, right in numbers)


def is_turned(matmul: Matmul) -> bool:
    return matmul.transposed and len(dimension_numbers(matmul)[0][1]) == 1


def options_of(matmul: Matmul, recipe: Recipe | None, settings: Settings, numbers: Any) -> Options:
    params, dtype = matmul.eqn.params, matmul.eqn.outvars[0].aval.dtype
    choices = params["precision"], dtype, params["out_sharding"], recipe
    options = check_options(None, *choices, settings.backend, settings.device)
    numbers = numbers if is_ragged(matmul) else as_tuples(numbers)
    return options._replace(dimension_numbers=numbers, ragged=is_ragged(matmul))


def multiply(
    matmul: Matmul,
    recipe: Recipe | None,
    settings: Settings,
    operands: Sequence[Any],
    offers: Sequence[OperandHints] = NO_HINTS,
    plans: list[Dot] | None = None,
) -> jax.Array:
    """The quantized stand-in for `matmul`. Its plan is added to `plans`."""
    params, result = matmul.eqn.params, matmul.eqn.outvars[0].aval
    side, bits, operands = matmul.weight_side, matmul.weight.mantissa_bits, list(operands)
    if bits and not isinstance(operands[side], QTensor):  # It must round as it does when packed.
        operands[side] = keep_cast(operands[side], bits)
    for i, offer in enumerate(offers):
        if offer.produced and offer.produced.value is operands[i]:
            operands[i] = offer.produced

    def dot(
        lhs: Any, rhs: Any, numbers: Any, out_sharding: Any = params["out_sharding"]
    ) -> jax.Array:
        options = options_of(matmul, recipe, settings, numbers)._replace(out_sharding=out_sharding)
        shared = offers[1 - side].shared
        lhs, rhs = (
            x if isinstance(x, Produced) else as_operand("an operand", x) for x in (lhs, rhs)
        )
        if plans is not None:
            plans.append(Dot.of(options, lhs, rhs))
        sizes = operands[2].astype(jnp.int32) if options.ragged else None
        ready = shared and plans is None and shared.quantized_for(Dot.of(options, lhs, rhs), lhs)
        return quantized_product(
            options, lhs, rhs, settings.key, sizes, ready or None, offers[1].product
        )

    if is_ragged(matmul):
        (lhs, rhs, sizes), numbers = operands, _ragged_numbers(matmul)
        check_sizes(value_of(lhs), value_of(rhs), sizes, numbers)
        if matmul.transposed and numbers[2] == 0:  # As in `as_stored`.
            rhs, numbers = rhs.mT, (numbers[0], 3 - numbers[1], 0)
        return dot(lhs, rhs, numbers)
    if matmul.weight_side == 1:
        return dot(*as_stored(matmul, operands[0], operands[1]))
    (contracted, _), (batch, _) = dimension_numbers(matmul)
    split = matmul.eqn.invars[0].aval.ndim - len(contracted)
    order = [*range(len(batch)), *range(split, result.ndim), *range(len(batch), split)]
    if sharding := params["out_sharding"]:
        sharding = sharding.update(spec=jax.P(*(result.sharding.spec[i] for i in order)))
    product = dot(*weight_last(matmul, operands[0], operands[1]), sharding)
    return product.transpose([order.index(axis) for axis in range(result.ndim)])
