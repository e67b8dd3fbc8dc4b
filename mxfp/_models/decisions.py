"""What becomes of each matmul. The run, the report and the tools that measure all ask `decide`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from mxfp._dot.gradient import OWN_DOT
from mxfp._dot.ragged import why_unsupported
from mxfp._dot.recipes import Recipe
from mxfp._jaxpr.calls import CUSTOM_DERIVATIVES
from mxfp._models.analysis import axes
from mxfp._models.analysis.origins import Source
from mxfp._models.analysis.provenance import CONVOLUTION, DOTS, KERNELS, Matmul
from mxfp._models.settings import Settings
from mxfp._ops.routing.devices import DeviceLike


class Decision(NamedTuple):
    """A matmul's recipe, or None and the reason. It has a remedy if a rule asked in vain.

    Attributes:
      backend, device: for its dot, which a packed weight needs even without a recipe.
    """

    recipe: Recipe | None
    reason: str = ""
    remedy: str = ""
    backend: str = "auto"
    device: DeviceLike | None = None


def obstacle(matmul: Matmul) -> tuple[str, str] | None:
    """Why no dot can stand in for it, and what the user can do about that."""
    if matmul.name not in DOTS:
        return (
            f"it is in a kernel ({matmul.name}), which cannot be rewritten",
            "Turn that kernel off, as MaxText's megablox=False does, so that JAX's own dot runs",
        )
    if (inside := matmul.place.inside) in CUSTOM_DERIVATIVES:
        return (
            "it is inside a custom derivative, whose rule would no longer match",
            "Call mxfp.quantized_dot in that function and in its rule",
        )
    if inside:
        return (
            f"it is inside {inside}, which cannot be rewritten",
            "Move the matmul out of that call, or call mxfp.quantized_dot in it",
        )
    dtypes = [v.aval.dtype for v in matmul.eqn.invars[:2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return f"its operands are {dtypes[0]} and {dtypes[1]}, not real floats", "Cast them"
    reason = _why_not_ragged(matmul) if axes.is_ragged(matmul) else None
    return (reason, "Write it as lax.ragged_dot of [M, K] by [groups, K, N]") if reason else None


def _why_not_ragged(matmul: Matmul) -> str | None:
    if matmul.eqn.params["group_offset"] is not None:
        return "its group_offset is not supported"
    if matmul.eqn.invars[1].aval.ndim - axes.mapped_axes(matmul) > 3:
        return "its experts have more than three axes"
    return why_unsupported(axes.ragged_numbers(matmul))


def has_a_weight(matmul: Matmul) -> bool:
    """Whether some recipe could apply to it."""
    is_fed = matmul.weight.kind == "view" or matmul.default is not None
    return is_fed and not obstacle(matmul) and not matmul.is_lookup


def is_split(matmul: Matmul, settings: Settings) -> bool:
    """Whether a rule singles out some layers of its stack."""
    return settings.has_layer_rules and any(
        settings.singles_out(source.path, int(layers.max(initial=0)) + 1)
        for source in matmul.weight.sources
        if (layers := source.layers(matmul.steps)) is not None
    )


def _why_no_rule_applies(matmul: Matmul) -> str | None:
    if matmul.name == CONVOLUTION:
        return "convolutions are not quantized"
    if matmul.place.inside == OWN_DOT or not (matmul.name in DOTS or matmul.name in KERNELS):
        return "it has a recipe of its own"
    if matmul.is_reordered:
        return "decoding reorders it, and would round differently"
    if not matmul.weight.sources and not matmul.default:
        return "no operand is a parameter"
    if matmul.name in DOTS and not axes.dimension_numbers(matmul)[0][0]:
        return "it contracts nothing"
    return "it looks up rows by a one-hot operand" if matmul.is_lookup else None


def _ruling(
    settings: Settings, source: Source, steps: Sequence[range]
) -> tuple[Recipe | None, bool]:
    layers = source.layers([s[:1] for s in steps]) if settings.has_layer_rules else None
    return settings.ruling(source.path, next(layers.flat, None) if layers is not None else None)


def decide(matmul: Matmul, settings: Settings, steps: Sequence[range] | None = None) -> Decision:
    """The decision at the first of these steps of each enclosing scan."""

    def leave(reason: str, remedy: str = "") -> Decision:
        return Decision(None, reason, remedy, settings.backend, settings.device)

    if reason := _why_no_rule_applies(matmul):
        return leave(reason)
    weight, default, steps = matmul.weight, matmul.default, matmul.steps if steps is None else steps
    rulings = [_ruling(settings, source, steps) for source in weight.sources]
    recipes, is_matched = {recipe for recipe, _ in rulings}, any(found for _, found in rulings)
    if len(recipes) > 1:
        return leave("it joins parameters that have different recipes", "Give them one recipe")
    recipe = recipes.pop() if is_matched else default and default.recipe
    if not recipe or not any((*recipe.forward, *recipe.grad_input, *recipe.grad_weight)):
        return leave(settings.why_none(weight.paths[0]) if is_matched else "no rule matches")
    if found := obstacle(matmul):
        return leave(*found)
    if weight.kind == "computed" and not default:
        return leave(
            "its weight is computed, and so counts as an activation",
            "Pass the computed weight as a parameter, or call mxfp.quantized_dot on it",
        )
    if is_matched or not default:
        return Decision(recipe, backend=settings.backend, device=settings.device)
    backend = settings.backend if default.backend == "auto" else default.backend
    return Decision(recipe, backend=backend, device=default.device or settings.device)
