"""What runs in place of one matmul: a quantized dot, a tap, or a plain dot that is marked."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from mxfp._dot.plan import Dot
from mxfp._jaxpr.equations import bind
from mxfp._models import scopes, views
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.matmuls import decide, multiply, obstacle
from mxfp._models.passes.hints import OperandHints
from mxfp._models.settings import Settings, Tap


def _has_a_weight(matmul: Matmul) -> bool:
    has_weight = matmul.weight.kind == "view" or matmul.default is not None
    return has_weight and not obstacle(matmul) and not matmul.is_lookup


def _is_tapped(matmul: Matmul, settings: Settings, tap: Tap) -> bool:
    return tap.wants(matmul) if tap.wants else decide(matmul, settings).recipe is not None


def is_wanted(matmul: Matmul, settings: Settings) -> bool:
    """Whether the calls and loops around `matmul` must be rebuilt, since it may be replaced."""
    if settings.tap:
        return _is_tapped(matmul, settings, settings.tap)
    if not _has_a_weight(matmul):
        return False
    is_marked = scopes.current_observer() or (scopes.in_wrapper.value and matmul.default)
    return bool(is_marked or _is_split(matmul, settings) or decide(matmul, settings).recipe)


def _is_split(matmul: Matmul, settings: Settings) -> bool:
    return settings.has_layer_rules and any(
        settings.singles_out(source.path, int(layers.max(initial=0)) + 1)
        for source in matmul.weight.sources
        if (layers := source.layers(matmul.steps)) is not None
    )


def note(matmul: Matmul, settings: Settings, steps: Sequence[range]) -> scopes.Note:
    layers = matmul.weight.sources[0].layers(steps) if matmul.weight.sources else None
    reason = decide(matmul, settings, steps).reason
    return scopes.Note(
        matmul.paths, matmul.weight_side, reason, layers, _is_split(matmul, settings)
    )


def replace(
    matmul: Matmul,
    settings: Settings,
    steps: Sequence[range],
    counters: Sequence[jax.Array | None],
    operands: Sequence[Any],
    offers: Sequence[OperandHints],
) -> jax.Array | None:
    """The product, or None if the equation is to stay as it is."""
    if tap := settings.tap:
        is_tapped = _is_tapped(matmul, settings, tap)
        return tap.run(matmul, counters, *views.as_floats(operands)) if is_tapped else None
    if obstacle(matmul):
        return None
    # Rows of a packed table are an activation like any other, which the recipe is to round.
    sides = zip(operands, matmul.origins, strict=False)
    operands = [*(x if o.kind == "view" else views.as_floats(x) for x, o in sides), *operands[2:]]
    is_packed = any(map(views.is_packed, operands))
    if not (is_packed or _has_a_weight(matmul)):
        return None
    verdict, default = decide(matmul, settings, steps), matmul.default
    if default and verdict.is_default:
        backend = settings.backend if default.backend == "auto" else default.backend
        device = default.device or settings.device
        settings = dataclasses.replace(settings, backend=backend, device=device)
    # A scope's name can stand for neither a packed weight nor a key.
    if scopes.in_wrapper.value and not is_packed and (settings.key is None or not verdict.recipe):
        choices = settings.backend, settings.device, matmul.paths, matmul.weight_side
        with scopes.deferring(scopes.Default(verdict.recipe, *choices)):
            return bind(matmul.eqn, operands)[0]
    is_replaced = verdict.recipe is not None or is_packed
    if not (observer := scopes.current_observer()):
        return multiply(matmul, verdict.recipe, settings, operands, offers) if is_replaced else None
    plans: list[Dot] = []
    with observer.noting([]):
        floats = views.as_floats(operands)
        if is_replaced:
            product = multiply(matmul, verdict.recipe, settings, operands, offers, plans)
        else:
            (product,) = bind(matmul.eqn, floats)
    marker = note(matmul, settings, steps)._replace(dot=plans[0] if plans else None, is_marker=True)
    with observer.noting([marker]):
        (zeros,) = bind(matmul.eqn, floats)
    return product + zeros
