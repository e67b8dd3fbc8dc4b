"""`explain`: which back end a dot takes, and why."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from mxfp._dot.dot import check_options
from mxfp._dot.plan import Dot
from mxfp._dot.ragged import axis_numbers, check_sizes
from mxfp._dot.recipes import RecipeLike
from mxfp._numerics.inputs import as_int32, as_operand
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike
from mxfp._ops.routing.plan import Plan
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
    sizes |= {"groups": problem.groups.count} if problem.groups else {}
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
    dimension_numbers: Any = None,
    recipe: RecipeLike = "mxfp8",
    device: DeviceLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str = "auto",
    group_sizes: Any = None,
) -> Plan:
    """Says what `quantized_dot` would do with these arguments, and computes nothing.

    Operands may also be `jax.ShapeDtypeStruct`s, or QTensors from `jax.eval_shape`. With
    `group_sizes`, it speaks of `quantized_ragged_dot`.

    A CUDA GPU that is not known by name is taken to be a new one. Our kernels decline a problem in
    which a count, such as K, passes 2^30. On Blackwell they quantize for `scaled_matmul`, except in
    ragged dots, in exported programs, and with a searched scale or a fixed range. MXFP4 stays in
    four bits there from jax 0.12.1 on, and before that takes a byte for each value.

    >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    >>> plan = mxfp.explain(x, x, device="NVIDIA B200")
    >>> plan.backend, sorted(plan.declined)
    ('scaled_matmul', ['ampere', 'hopper', 'reference', 'tiled'])
    """
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    choices = precision, preferred_element_type, None, recipe, backend, device
    if group_sizes is None:
        return describe(Dot.of(check_options(dimension_numbers, *choices), lhs, rhs))
    convert = functools.partial(as_int32, "group_sizes")
    is_abstract = isinstance(group_sizes, jax.ShapeDtypeStruct)
    sizes = jax.eval_shape(convert, group_sizes) if is_abstract else convert(group_sizes)
    check_sizes(lhs, rhs, sizes, numbers := axis_numbers(dimension_numbers))
    options = check_options(None, *choices)._replace(dimension_numbers=numbers, ragged=True)
    return describe(Dot.of(options, lhs, rhs))
