"""Quantizes an input once for all the dots that read it, such as those of q, k and v."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mxfp._dot.sharing import shared_products
from mxfp._jaxpr.equations import Atom, variables
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models.rewrite import Scope


def _run(scope: Scope, indices: Sequence[int], x: Any, *weights: Any) -> list[jax.Array]:
    dots = [
        scope.stand_in(index, (x, weight) if scope.dots[index].weight_side else (weight, x))
        for index, weight in zip(indices, weights, strict=True)
    ]
    options, (lhs, _, key, *_) = tuple(dot.options for dot in dots), dots[0].operands
    products = shared_products(options, lhs, [dot.operands.rhs for dot in dots], key)
    return [dot.result(product) for dot, product in zip(dots, products, strict=True)]


def share_inputs(scope: Scope) -> Iterator[Rewrite]:
    readers = collections.defaultdict[Atom, list[int]](list)
    for index, matmul in () if scope.is_eager else scope.dots.items():
        if matmul.name == "dot_general" and scope.decisions[index].recipe:
            for x in variables([matmul.eqn.invars[1 - matmul.weight_side]]):
                readers[x].append(index)
    for x, indices in readers.items():
        if len(matmuls := [scope.dots[index] for index in indices]) > 1:
            inputs = [x, *(matmul.eqn.invars[matmul.weight_side] for matmul in matmuls)]
            outputs = [matmul.eqn.outvars[0] for matmul in matmuls]
            yield Rewrite(indices, inputs, outputs, functools.partial(_run, scope, indices))
