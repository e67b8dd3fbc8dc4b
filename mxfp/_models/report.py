"""`report`: every matmul of a wrapped model, and what becomes of it."""

import dataclasses
import math
from typing import Any

import jax

from mxfp._dot.explain import describe
from mxfp._dot.plan import Dot
from mxfp._models.functions import is_module
from mxfp._models.matmuls import decide, is_ragged, weight_last
from mxfp._models.provenance import Matmul
from mxfp._models.settings import Settings
from mxfp._models.tracing import observing
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import trace_abstractly
from mxfp._routing.plan import Plan
from mxfp._tables import Part, Printable, Table

# An H100's rates, which place the break-even well enough for other accelerators too.
_SECONDS_SAVED_PER_FLOP = 1 / 830e12 - 1 / 1480e12
_SECONDS_TO_QUANTIZE_A_VALUE = 3 / 3e12
_SECONDS_TO_LAUNCH_PASSES = 3e-6


@dataclasses.dataclass(frozen=True)
class Row:
    """One matmul of the forward pass.

    Attributes:
      path: the parameter that feeds it, or None.
      shape: the shape of that operand (else of rhs) as it enters the matmul.
      sizes: the batch, M, N and K.
      recipe: the recipe's name, "stored" and a packed weight's format, or None if
        the matmul is left alone.
      backend: the back end that runs it, or None.
      flops: over all shards and iterations of scans. A `while` body or a branch counts once.
      share: its fraction of all the matmuls' FLOPs.
      note: why it is left alone, or why quantizing it will not pay.
    """

    path: str | None
    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    recipe: str | None
    backend: str | None
    flops: int
    share: float
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Printable):
    """The result of `mxfp.report`. It prints as a table, and shows as one in a notebook.

    Attributes:
      rows: a dataclass for each matmul, in the order that they run.

    >>> qfn = mxfp.quantize_fn(lambda params, x: x @ params["w"], "fp8")
    >>> (row,) = mxfp.report(qfn, {"w": jnp.ones((64, 2))}, jnp.ones((8, 64))).rows
    >>> row.path, row.shape, row.recipe, row.share
    ('w', (64, 2), 'fp8', 1.0)
    """

    rows: list[Row]

    def _parts(self) -> list[Part]:
        cells = [
            (
                r.path or "-",
                str(r.shape),
                r.recipe or "-",
                r.backend or "-",
                f"{r.share:.1%}",
                r.note,
            )
            for r in self.rows
        ]
        shares = [row.share for row in self.rows if row.recipe]
        return [
            Table(("path", "shape", "recipe", "backend", "FLOPs", "note"), cells, ["FLOPs"]),
            f"Quantized: {len(shares)} of {len(cells)} matmuls, {sum(shares):.1%} of the FLOPs.",
        ]


def _sizes(matmul: Matmul) -> tuple[int, ...]:
    lhs, rhs, ((contracted, others), (batch, _)) = weight_last(
        matmul, *(v.aval for v in matmul.eqn.invars[:2])
    )
    if is_ragged(matmul):
        rhs_groups = matmul.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
        others = (*others, *rhs_groups) if matmul.weight_side else others
    b, k = (math.prod(lhs.shape[i] for i in axes) for axes in (batch, contracted))
    m = math.prod(size for i, size in enumerate(lhs.shape) if i not in (*batch, *contracted))
    n = math.prod(size for i, size in enumerate(rhs.shape) if i not in others) // max(b, 1)
    return b, m, n, k


def _why_not_faster(dot: Dot, plan: Plan) -> str:
    if dot.options.ragged:
        return "will not pay: ragged dots dequantize"
    gain, (batch, m, n, k) = dot.forward.gemm.route.choice().method.gain, plan.sizes.values()
    if gain is None:
        return f"will not pay: no fp8 speed on {plan.device} by this back end"
    saved = 2 * batch * m * n * k * _SECONDS_SAVED_PER_FLOP
    spent = batch * (m + n) * k * _SECONDS_TO_QUANTIZE_A_VALUE + _SECONDS_TO_LAUNCH_PASSES
    pays = gain == "bandwidth" or saved > spent
    return "" if pays else f"will not pay: too small at M={m}, N={n}, K={k}"


def _row(matmul: Matmul, settings: Settings) -> Row:
    recipe, note, _ = decide(matmul, settings)
    name = backend = None
    dot = (settings.dots or {}).get(id(matmul))
    weight = dot.types.tree[1] if dot and matmul.paths else None
    if dot and (recipe or isinstance(weight, QTensor)):
        plan, name = describe(dot), recipe.name if recipe else f"stored {dot.types.tree[1].format}"
        backend, note = plan.backend, _why_not_faster(dot, plan)
    sizes, shape = _sizes(matmul), matmul.eqn.invars[matmul.weight_side].aval.shape
    path = " + ".join(matmul.paths) if matmul.paths else None
    flops = 2 * math.prod(sizes) * matmul.repeats
    return Row(path, shape, sizes, name, backend, flops, 0, note)


def report(wrapped: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Lists the matmuls of a call, without running it or updating any state.

    Args:
      wrapped: the result of `quantize_fn` or `quantize_model`, or a method of such a model.
      *args, **kwargs: its arguments; for Linen, those of `apply`. Arrays may be
        `jax.ShapeDtypeStruct`s.

    >>> qfn = mxfp.quantize_fn(lambda params, x: x @ params["w"], device="TPU7x")
    >>> x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    >>> mxfp.report(qfn, {"w": x}, x)
    path  shape         recipe  backend   FLOPs  note
    w     (8192, 8192)  mxfp8   tiled    100.0%
    Quantized: 1 of 1 matmuls, 100.0% of the FLOPs.
    """
    if is_module(wrapped, "linen"):
        wrapped = wrapped.apply
    elif is_module(getattr(wrapped, "__self__", None), "nnx"):
        wrapped, args = wrapped.__func__, (wrapped.__self__, *args)
    elif is_module(wrapped, "nnx"):
        wrapped, args = type(wrapped).__call__, (wrapped, *args)
    while isinstance(wrapped, jax.stages.Wrapped):  # Its cache would hide the trace.
        wrapped = getattr(wrapped, "__wrapped__", None)
    with observing() as seen:
        trace_abstractly(wrapped, *args, **kwargs)
    if not seen:
        raise TypeError(
            f"{getattr(wrapped, '__qualname__', wrapped)} is not quantized. "
            "Pass the result of mxfp.quantize_fn or mxfp.quantize_model."
        )
    rows = [_row(matmul, settings) for matmuls, settings in seen for matmul in matmuls]
    total = sum(row.flops for row in rows) or 1
    return Report([dataclasses.replace(row, share=row.flops / total) for row in rows])
