"""Keeps a weight apart from a scalar that the model multiplies it by, as in `x @ (w * s)`.

The dot then rounds `w`, which is what packing stores, and its product takes the scalar.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from mxfp._jaxpr.equations import Equation, bind
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._models.analysis.origins import scaled_side
from mxfp._models.rewrite import Loop, LoopRewrite, Scan, Scope
from mxfp._models.values import Scaled, as_floats, without_factor


def _apart(eqn: Equation, side: int, *operands: Any) -> list[Scaled]:
    floats, (weight, earlier) = list(map(as_floats, operands)), without_factor(operands[side])
    factor = jnp.asarray(floats[1 - side]).reshape(())
    factor = factor.astype(jnp.float32) if factor.dtype.itemsize < 4 else factor
    factor = 1 / factor if eqn.primitive.name == "div" else factor
    factor = factor if earlier is None else factor * earlier.astype(factor.dtype)
    return [Scaled(bind(eqn, floats)[0], weight, factor)]


def _scanning_weights(scan: Scan, loop: Loop) -> Any:
    """A factor is the same for every step."""
    scaled = {i: x for i, x in enumerate(loop.xs) if isinstance(x, Scaled)}

    def step(context: Any, carry: Any, slices: list[Any]) -> Any:
        slices = [
            Scaled(x[0], x[1], scaled[i].factor) if i in scaled else x for i, x in enumerate(slices)
        ]
        return loop.step(context, carry, slices)

    xs = [(x.value, x.weight) if i in scaled else x for i, x in enumerate(loop.xs)]
    return scan(loop._replace(step=step, xs=xs))


def factor_out_scalars(scope: Scope) -> Iterator[Rewrite | LoopRewrite]:
    for index, eqn in enumerate(scope.graph.eqns):
        if (side := scaled_side(eqn)) is not None and scope.program.known[eqn.outvars[0]].is_scaled:
            yield Rewrite.of(scope.graph, index, functools.partial(_apart, eqn, side))
    for index in scope.scans:
        yield LoopRewrite(index, _scanning_weights)
