"""`report`: every matmul of a wrapped model, and what becomes of it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from mxfp._dot.explain import describe
from mxfp._dot.plan import Dot
from mxfp._models.analysis.origins import is_matrix
from mxfp._models.analysis.provenance import ATTENTION, CONVOLUTION, DOTS, Matmul
from mxfp._models.analysis.sizes import flops_of, problem_of, route_of, sizes_of
from mxfp._models.functions import is_module
from mxfp._models.marks import Note
from mxfp._models.observing import Observation, observe
from mxfp._models.settings import layer_name
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.plan import Plan
from mxfp._tables import Part, Printable, Table

# A weight is large if it has this share of all the parameters' values, or this many.
_LARGE_SHARE, _LARGE_SIZE = 0.01, 2**20
# An H100's rates, which place the break-even well enough for other accelerators too.
_SECONDS_SAVED_PER_FLOP = 1 / 830e12 - 1 / 1480e12
_SECONDS_TO_QUANTIZE_A_VALUE = 2 / 3e12  # A training step moves 6 bytes, for its three GEMMs.
_SECONDS_TO_LAUNCH_PASSES = 3e-6


@dataclasses.dataclass(frozen=True)
class Row:
    """One matmul of the forward pass.

    Attributes:
      path: the parameter that feeds it, or None. If rules single out layers of a stack, each run
        of layers has a row, as in `layers/w[0:5]` and `layers/w[5]`.
      shape: the shape of that operand (else of rhs) as it enters the matmul.
      sizes: the batch, M, N and K. A kernel has none.
      recipe: the recipe's name, "stored" and a packed weight's format, or None if
        the matmul is left alone.
      backend: the back end that runs it, or None.
      flops: over all shards and iterations of scans. A `while` body or a branch counts once.
      share: its fraction of the FLOPs of all matmuls, convolutions and attention. A Pallas
        kernel counts if it has a cost estimate.
      note: why it is left alone, or why quantizing it will not pay.
      fused: what its kernels compute as well, as in "weight: cast".
    """

    path: str | None
    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    recipe: str | None
    backend: str | None
    flops: int
    share: float
    note: str
    fused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Printable):
    """The result of `mxfp.report`. It prints as a table, and shows as one in a notebook.

    Attributes:
      rows: a dataclass for each matmul and convolution, in the order that they run.
      attention: a row for each call of `mxfp.attention`, which no wrapper changes.
      unreached: the shape of each large weight that reaches no matmul, by its path.

    >>> qfn = mxfp.quantize_fn(lambda params, x: x @ params["w"], "fp8")
    >>> (row,) = mxfp.report(qfn, {"w": jnp.ones((64, 2))}, jnp.ones((8, 64))).rows
    >>> row.path, row.shape, row.recipe, row.share
    ('w', (64, 2), 'fp8', 1.0)
    """

    rows: list[Row]
    attention: Sequence[Row] = ()
    unreached: dict[str, tuple[int, ...]] | None = None

    def _parts(self) -> list[Part]:
        named = [(r.path or "-", r) for r in self.rows] + [("attention", r) for r in self.attention]
        cells = [
            (name, str(r.shape), r.recipe or "-", r.backend or "-", f"{r.share:.1%}", _remarks(r))
            for name, r in named
        ]
        shares, count = [row.share for row in self.rows if row.recipe], len(self.rows)
        return [
            Table(("path", "shape", "recipe", "backend", "FLOPs", "note"), cells, ["FLOPs"]),
            *(
                f"{path} {shape} reaches no matmul."
                for path, shape in (self.unreached or {}).items()
            ),
            f"Quantized: {len(shares)} of {count} matmuls, {sum(shares):.1%} of the FLOPs.",
        ]


def _remarks(row: Row) -> str:
    return "; ".join(filter(None, [row.note, *(f"fused {text}" for text in row.fused)]))


def _fused(note: Note) -> tuple[str, ...]:
    pairs = zip(("input", "weight"), note.dot.producers, strict=True) if note.dot else ()
    producers = (f"{role}: {producer}" for role, producer in pairs if producer)
    return *producers, *filter(None, [note.fused])


def _why_not_faster(dot: Dot, plan: Plan, costs: tuple[float, float]) -> str:
    gain, (batch, m, n, k, *groups) = (
        dot.forward.gemm.route.choice().method.gain,
        plan.sizes.values(),
    )
    if gain is None:
        return f"will not pay: no fp8 speed on {plan.device} by this back end"
    saved = 2 * batch * m * n * k * _SECONDS_SAVED_PER_FLOP
    is_trained = not any(isinstance(x, QTensor) for x in dot.types.tree)
    values = m * k * costs[0] + math.prod(groups) * n * k + m * n * costs[1] * is_trained
    spent = batch * values * _SECONDS_TO_QUANTIZE_A_VALUE + _SECONDS_TO_LAUNCH_PASSES
    pays = gain == "bandwidth" or saved > spent
    return "" if pays else f"will not pay: too small at M={m}, N={n}, K={k}"


def _path(note: Note) -> str | None:
    path = " + ".join(note.paths) or None
    if path is None or not note.is_split or note.layers is None:
        return path
    layers = sorted(set(note.layers.flat))
    if len(layers) == 1:
        return layer_name(path, layers[0])
    is_run = layers[-1] - layers[0] == len(layers) - 1
    return f"{path}[{f'{layers[0]}:{layers[-1] + 1}' if is_run else ', '.join(map(str, layers))}]"


def _what_runs(matmul: Matmul, note: Note) -> tuple[str | None, str | None, str]:
    """The recipe, the back end and the note of a row."""
    if dot := note.dot:
        recipe, plan = dot.options.recipe, describe(dot)
        stored = [x.format for x in dot.types.tree if isinstance(x, QTensor)]
        name, remarks = recipe.name, [_why_not_faster(dot, plan, note.costs)]
        if note.reason:
            name = f"stored {stored[-1]}"
        elif stored and stored[-1] != getattr(recipe.forward[1], "format", None):
            remarks.insert(0, f"its weight is stored as {stored[-1]}")
        return name, plan.backend, "; ".join(filter(None, remarks))
    if matmul.name not in ("scaled_dot", *ATTENTION):
        return None, None, note.reason
    problem, backend = problem_of(matmul), route_of(matmul).choice().backend
    if matmul.name in ATTENTION:
        keys = problem.keys if matmul.name == "block_scores" else problem.k
        return keys.format and keys.format.name, backend.name, "counted without its mask"
    name = " x ".join(dict.fromkeys(str(x.format or "float") for x in (problem.lhs, problem.rhs)))
    return name if problem.formats else None, backend.name, "it has a recipe of its own"


def _row(matmul: Matmul, note: Note | None) -> Row:
    note = note or Note((), 1, "it is outside the wrapper")
    sizes = sizes_of(matmul, note.weight_side)
    has_operand = matmul.name in DOTS or matmul.name == CONVOLUTION
    shape = matmul.eqn.invars[note.weight_side].aval.shape if has_operand else sizes[:1:-1]
    recipe, backend, text = _what_runs(matmul, note)
    flops, text = flops_of(matmul, sizes), "; ".join(filter(None, [note.remark, text]))
    return Row(_path(note), shape, sizes, recipe, backend, flops, 0, text, _fused(note))


def _unreached(observation: Observation) -> dict[str, tuple[int, ...]]:
    reached = {path for _, note in observation.matmuls if note for path in note.paths}
    large = min(_LARGE_SHARE * sum(map(math.prod, observation.shapes.values())), _LARGE_SIZE)
    return {
        path: shape
        for path, shape in observation.shapes.items()
        if path not in reached and is_matrix(shape) and math.prod(shape) >= large
    }


def report(wrapped: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Lists the matmuls of a call, without running it or updating any state.

    Args:
      wrapped: the result of `quantize_fn` or `quantize_model`, a method of such a model, or a
        function that calls one.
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
    observation = observe(getattr(wrapped, "__qualname__", str(wrapped)), wrapped, *args, **kwargs)
    found = [(matmul.name in ATTENTION, _row(matmul, note)) for matmul, note in observation.matmuls]
    found = [(flag, row) for flag, row in found if row.sizes or row.flops or row.path]
    total = sum(row.flops for _, row in found) or 1
    found = [(flag, dataclasses.replace(row, share=row.flops / total)) for flag, row in found]
    rows, attention = ([row for flag, row in found if flag == want] for want in (False, True))
    return Report(rows, attention, _unreached(observation))
