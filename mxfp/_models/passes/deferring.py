"""Inside another wrapper, leaves each matmul plain, and tags it with the recipe that it wants."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mxfp._jaxpr.interpreter import Rewrite
from mxfp._jaxpr.tags import tag
from mxfp._models import marks, values
from mxfp._models.analysis.provenance import Matmul
from mxfp._models.decisions import has_a_weight
from mxfp._models.matmuls import is_replaced
from mxfp._models.passes.calls import enter_calls
from mxfp._models.passes.dots import replace_dots
from mxfp._models.passes.layers import cut_scans
from mxfp._models.passes.scaling import factor_out_scalars
from mxfp._models.rewrite import Context, Scope, is_quantized
from mxfp._models.settings import Settings


def is_deferred(scope: Scope, index: int, operands: Sequence[Any]) -> bool:
    """A tag can stand for neither a packed weight nor a key."""
    decision = scope.decisions[index]
    if is_replaced(scope.dots[index], decision._replace(recipe=None), operands):
        return False
    return scope.context.settings.key is None or not decision.recipe


def _defer_dots(scope: Scope) -> Iterator[Rewrite]:
    def run(index: int, *operands: Any) -> list[jax.Array] | None:
        if not is_deferred(scope, index, operands):
            return None
        matmul, decision = scope.dots[index], scope.decisions[index]
        choices = decision.recipe, decision.backend, decision.device
        default = marks.Default(*choices, matmul.paths, matmul.weight_side)
        return [tag(values.bind(matmul.eqn, operands)[0], default)]

    for index, matmul in scope.dots.items():
        if has_a_weight(matmul):
            yield Rewrite.of(scope.graph, index, functools.partial(run, index))


def _wants(matmul: Matmul, settings: Settings) -> bool:
    return bool(matmul.default) or is_quantized(matmul, settings)


def deferring(settings: Settings) -> Context:
    """The passes that only make a model fast are left to the outermost wrapper."""
    passes = _defer_dots, factor_out_scalars, replace_dots, enter_calls, cut_scans
    return Context(settings, passes, _wants)
