"""`explain`: which back end a dot takes, and why."""

import dataclasses
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from mxfp._devices import DeviceLike
from mxfp._dispatch import DOTS
from mxfp._dot import describe_call
from mxfp._inputs import as_operand
from mxfp._qtensor import QTensor
from mxfp._recipes import RecipeLike
from mxfp.backends.protocol import Operand


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The route of a dot's forward GEMM.

    Attributes:
      backend: the name of the back end that runs.
      method: what it does, in words.
      folds: whether it folds MX scales in a way that can lose low bits.
      declined: for each other back end, why it does not run.
      able: the back ends that would run if asked for by name.
      device: the kind of device.
      operands: how lhs and rhs reach the back end.
      sizes: the batch, M, N and K of the flattened problem.
    """

    backend: str
    method: str
    folds: bool
    declined: dict[str, str]
    able: tuple[str, ...]
    device: str
    operands: tuple[str, str]
    sizes: tuple[int, ...]

    def __repr__(self) -> str:
        batch, m, n, k = self.sizes
        sizes = f"M={m}, N={n}, K={k}" + (f", batch={batch}" if batch != 1 else "")
        lines = [f"{' x '.join(self.operands)} ({sizes}) on {self.device}"]
        lines += [f"runs on {self.backend}: {self.method}"]
        if self.folds:
            lines += ["  folding can drop values far below their row's largest;"]
            lines += ["  precision='highest' forbids that"]
        lines += [f"not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def _describe(given: Any, operand: Operand) -> str:
    if isinstance(given, QTensor):
        return f"{'stored' if operand.format else 'dequantized'} {given.format}"
    return str(operand.format or given.dtype)


def _unsharded(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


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
    lhs, rhs = as_operand("lhs", lhs), as_operand("rhs", rhs)
    dot = describe_call(
        lhs, rhs, dimension_numbers, precision, preferred_element_type, recipe, backend, device
    )
    problem = jax.eval_shape(dot.forward_problem, *jax.tree.map(_unsharded, (lhs, rhs)))
    left, right, target = problem.lhs, problem.rhs, dot.placement.target
    able = DOTS.able(problem, dot.placement)
    facts = able, target.kind, (_describe(lhs, left), _describe(rhs, right)), problem.sizes
    if dot.is_empty:
        others = {name: "an operand is empty" for name in DOTS.names if name != "reference"}
        return Plan("reference", "zeros, as there is nothing to multiply", False, others, *facts)
    chosen, declined = DOTS.choose(problem, dot.placement, backend)
    method = chosen.describe(problem, target)
    return Plan(chosen.name, method.description, method.folds, declined, *facts)
