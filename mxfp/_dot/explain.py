"""`explain`: which back end a dot takes, and why."""

import dataclasses
from typing import Any

from jax import lax
from jax.typing import DTypeLike

from mxfp._dot.dot import check_options
from mxfp._dot.plan import Dot
from mxfp._dot.recipes import RecipeLike
from mxfp._numerics.inputs import as_operand
from mxfp._numerics.qtensor import QTensor
from mxfp._routing.devices import DeviceLike
from mxfp._routing.plan import Plan
from mxfp.backends.problem import Operand


def _describe(given: Any, operand: Operand) -> str:
    if isinstance(given, QTensor):
        return f"{'stored' if operand.format else 'dequantized'} {given.format}"
    return str(operand.format or given.dtype)


def describe(dot: Dot) -> Plan:
    """The forward pass of `dot`, from the very route that it runs by."""
    route, (lhs, rhs) = dot.forward.gemm.route, dot.types.tree
    problem = route.problem.tree
    sizes = dict(zip(("batch", "M", "N", "K"), problem.sizes, strict=True))
    plan = route.plan((_describe(lhs, problem.lhs), _describe(rhs, problem.rhs)), sizes)
    if not dot.is_empty:
        return plan
    declined = dict.fromkeys(plan.declined, "an operand is empty")
    return dataclasses.replace(
        plan, method="zeros, as there is nothing to multiply", declined=declined
    )


def explain(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    recipe: RecipeLike = "mxfp8",
    device: DeviceLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str = "auto",
) -> Plan:
    """Says what `quantized_dot` would do with these arguments, and computes nothing.

    Operands may also be `jax.ShapeDtypeStruct`s, or QTensors from `jax.eval_shape`.

    >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    >>> plan = mxfp.explain(x, x, device="NVIDIA B200")
    >>> plan.backend, sorted(plan.declined)
    ('scaled_matmul', ['hopper', 'reference', 'tiled'])
    """
    options = check_options(
        dimension_numbers, precision, preferred_element_type, None, recipe, backend, device
    )
    return describe(Dot.of(options, as_operand("lhs", lhs), as_operand("rhs", rhs)))
