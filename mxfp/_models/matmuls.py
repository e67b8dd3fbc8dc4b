"""What becomes of one matmul of a model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.dot import check_options, quantized_dot
from mxfp._dot.plan import Dot
from mxfp._dot.ragged import quantized_ragged_dot
from mxfp._dot.recipes import Recipe
from mxfp._models.provenance import Matmul
from mxfp._models.settings import Settings
from mxfp.backends.reference import RAGGED_ROWS


class Verdict(NamedTuple):
    """A matmul's recipe, or None and the reason. `missed`: a rule asked for one in vain."""

    recipe: Recipe | None
    reason: str = ""
    missed: bool = False


def is_ragged(matmul: Matmul) -> bool:
    return matmul.eqn.primitive.name == "ragged_dot_general"


def dimension_numbers(matmul: Matmul) -> Any:
    params = matmul.eqn.params
    if is_ragged(matmul):
        return params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return params["dimension_numbers"]


def obstacle(matmul: Matmul) -> str | None:
    params, dtypes = matmul.eqn.params, [v.aval.dtype for v in matmul.eqn.invars[:2]]
    if matmul.inside in ("custom_jvp_call", "custom_vjp_call"):
        return "it is inside a custom derivative, whose rule would no longer match"
    if matmul.inside:
        return f"it is inside {matmul.inside}, which cannot be rewritten"
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return f"its operands are {dtypes[0]} and {dtypes[1]}, not real floats"
    if is_ragged(matmul) and (
        params["ragged_dot_dimension_numbers"] != RAGGED_ROWS or params["group_offset"] is not None
    ):
        return "only lax.ragged_dot's own dimension numbers, without group_offset, are supported"
    return None


def decide(matmul: Matmul, settings: Settings) -> Verdict:
    if not matmul.paths:
        return Verdict(None, "no operand is a parameter")
    if not dimension_numbers(matmul)[0][0]:
        return Verdict(None, "it contracts nothing")
    (recipe, reason), *others = map(settings.recipe_for, matmul.paths)
    if any(other != recipe for other, _ in others):
        return Verdict(None, "it joins parameters that have different recipes", missed=True)
    if recipe and (why := obstacle(matmul)):
        return Verdict(None, why, missed=True)
    return Verdict(recipe, reason)


def weight_last(matmul: Matmul, lhs: Any, rhs: Any) -> tuple[Any, Any, Any]:
    """Operands and dimension numbers, with the weight as rhs, where recipes expect it."""
    contracted, batch = dimension_numbers(matmul)
    if matmul.weight_side == 1:
        return lhs, rhs, (contracted, batch)
    return rhs, lhs, (contracted[::-1], batch[::-1])


def _planned(lhs: Any, rhs: Any, numbers: Any, arguments: dict[str, Any]) -> Dot:
    """The plan of a dot, or with no `numbers`, of a ragged dot."""
    options = check_options(numbers, **{k: v for k, v in arguments.items() if k != "key"})
    return Dot.of(options._replace(ragged=numbers is None), lhs, rhs)


def multiply(
    matmul: Matmul, recipe: Recipe | None, settings: Settings, *operands: Any
) -> jax.Array:
    """The quantized stand-in for `matmul`."""
    params, result = matmul.eqn.params, matmul.eqn.outvars[0].aval
    options: dict[str, Any] = {
        "recipe": recipe,
        "precision": params["precision"],
        "preferred_element_type": result.dtype,
        "out_sharding": params["out_sharding"],
        "backend": settings.backend,
        "device": settings.device,
        "key": settings.key,
    }

    def dot(lhs: Any, rhs: Any, numbers: Any) -> jax.Array:
        if (dots := settings.dots) is not None:
            dots[id(matmul)] = _planned(lhs, rhs, numbers, options)
        if numbers is None:
            return quantized_ragged_dot(lhs, rhs, operands[2], **options)
        return quantized_dot(lhs, rhs, numbers, **options)

    if is_ragged(matmul):
        return dot(operands[0], operands[1], None)
    if matmul.weight_side == 1:
        lhs, rhs, numbers = weight_last(matmul, *operands)
        if matmul.transposed and len(numbers[0][1]) == 1:
            # XLA cancels the two transposes, and kernels read the weight as it is stored.
            rhs = rhs.T
            numbers = tuple((left, tuple(1 - i for i in right)) for left, right in numbers)
        return dot(lhs, rhs, numbers)
    (contracted, _), (batch, _) = dimension_numbers(matmul)
    split = operands[0].ndim - len(contracted)
    order = [*range(len(batch)), *range(split, result.ndim), *range(len(batch), split)]
    if sharding := params["out_sharding"]:
        options["out_sharding"] = sharding.update(
            spec=jax.P(*(result.sharding.spec[i] for i in order))
        )
    product = dot(*weight_last(matmul, *operands))
    return product.transpose([order.index(axis) for axis in range(result.ndim)])
