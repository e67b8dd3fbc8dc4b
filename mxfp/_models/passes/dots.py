"""Replaces each matmul that has a recipe or a packed weight by a quantized dot."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models.matmuls import is_replaced
from mxfp._models.rewrite import Scope


def replace_dots(scope: Scope) -> Iterator[Rewrite]:
    def run(index: int, *operands: Any) -> list[jax.Array] | None:
        matmul = scope.dots[index]
        if not (is_replaced(matmul, scope.decisions[index], operands) or matmul.is_of_experts):
            return None
        return [scope.stand_in(index, operands).run()]

    for index in scope.dots:
        yield Rewrite.of(scope.graph, index, functools.partial(run, index))
