"""A back end is given its operands in the layout that it declares."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import mxfp
from mxfp._ops.routing.protocol import Method
from mxfp.backends import folding
from mxfp.backends.problem import Backend, Operand, OperandLayout
from mxfp.backends.routers import DOTS
from mxfp.backends.xla import reference
from tests.support import oracle


@pytest.mark.parametrize(("format", "folds"), [("mxfp8", True), ("mxfp8", False), ("nvfp4", False)])
def test_operands_are_folded_only_if_the_layout_says_so(format, folds, monkeypatch, rng):
    prepared, multiplied = [], []

    def prepare(*operands):
        prepared.extend(operands)
        return [folding.fold(x.quantized()) if folds else x.quantized() for x in operands]

    def run(problem, target):
        tensors = problem.lhs.data, problem.rhs.data
        multiplied.extend(map(folding.is_folded, tensors))
        lhs, rhs = (Operand(folding.block_scaled(q) if folds else q) for q in tensors)
        return reference.run(dataclasses.replace(problem, lhs=lhs, rhs=rhs), target)

    name, layout = f"{format}, {folds}", OperandLayout(prepare, lambda _: folds)
    backend = Backend(name, lambda *_: Method("", run, prepared=True), layout=layout)
    monkeypatch.setitem(vars(DOTS), "backends", (*DOTS.backends, backend))
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((5, 64), (64, 3)))
    dot = functools.partial(mxfp.quantized_dot, recipe=mxfp.Recipe(format), backend=name)
    expected = oracle.fake_quantize(x, format), oracle.fake_quantize(w, format, 0)
    oracle.assert_product(jax.jit(dot)(x, w), *expected, 2e-5)
    assert (len(prepared), multiplied) == (2, [folds, folds])
