"""Hands matmuls to a tool that measures them, in place of quantizing them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models.analysis.provenance import Matmul, Program
from mxfp._models.passes.calls import enter_calls
from mxfp._models.rewrite import Context, Scope, evaluate, is_quantized
from mxfp._models.settings import Settings, Tap
from mxfp._models.values import as_floats


def tapping(settings: Settings, tap: Tap) -> Context:
    def wants(matmul: Matmul, settings: Settings) -> bool:
        return tap.wants(matmul) if tap.wants else is_quantized(matmul, settings)

    def run(matmul: Matmul, context: Context, *operands: Any) -> list[jax.Array] | None:
        result = tap.run(matmul, context.counters, *map(as_floats, operands))
        return None if result is None else [result]

    def tap_dots(scope: Scope) -> Iterator[Rewrite]:
        for index, found in scope.program.found.items():
            if isinstance(found, Matmul) and wants(found, settings):
                yield Rewrite.of(scope.graph, index, functools.partial(run, found, scope.context))

    return Context(settings, (*tap.passes, tap_dots, enter_calls), wants, is_pure=False)


def run_tapped(program: Program, tap: Tap, *arguments: Any) -> list[Any]:
    return list(map(as_floats, evaluate(program, tapping(Settings(()), tap), *arguments)))
