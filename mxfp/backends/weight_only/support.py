"""What the weight-only kernels can take. This imports no Mosaic, so it works on any jax."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mxfp._arrays import ceil_div, next_power_of_two
from mxfp._mosaic import lazy
from mxfp._mosaic.sizes import SLAB, STEP
from mxfp._numerics.formats import Element, Format, block_length, element_of
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.protocol import Method
from mxfp.backends.problem import GemmProblem, Operand

PANEL = 64  # 128 bytes of each token's activations.
TINY_WEIGHT = 2**16  # Values.
_BF16_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}
_SHORTEST_RUN = 32
_RUN = "mxfp.backends.weight_only.run"


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """How a weight lies in memory, and how the threads share it.

    Attributes:
      transposed: it is [K, N].
      by_quarters: for [N, K], lane t takes quarter t of each row. That needs fewer instructions,
        but the activations must be in `quarter_order`.
      may_branch: e8m0 scales take on the elements' bias, which saves a multiplication. A warp
        whose scales have no room for that branches to it.
    """

    format: Format
    transposed: bool
    by_quarters: bool = False
    may_branch: bool = True

    @classmethod
    def of(cls, weight: Operand) -> "WeightLayout":
        assert weight.format is not None
        return cls(weight.format, weight.transposed)

    @property
    def element(self) -> Element:
        return element_of(self.format)

    @property
    def step(self) -> int:
        """The values of each row that a stage holds."""
        return STEP * (8 // self.element.bits)

    @property
    def step_bytes(self) -> int:
        """Six-bit values leave a quarter of a stage unused."""
        return self.step * self.element.bits // 8

    @property
    def panels(self) -> int:
        return self.step // PANEL

    @property
    def scales_sums(self) -> bool:
        """Whether it has block scales that bf16 cannot hold, which apply to each run's sum."""
        has_blocks = block_length(self.format) is not None or self.element.has_zero_point
        return self.format.scale == "f32" and has_blocks

    @property
    def run(self) -> int:
        """How many values of a step are summed before they meet a float32 scale."""
        return min((self.scales_sums and block_length(self.format)) or self.step, self.step)

    @property
    def blocks(self) -> int:
        """How many block scales a row has in a step, of those that decoding applies."""
        block = block_length(self.format)
        return self.step // block if block and not self.scales_sums else 0

    @property
    def has_quarters(self) -> bool:
        """Whether it may be read `by_quarters`."""
        is_simple = self.element.bits != 6 and not self.element.has_zero_point
        return is_simple and self.run == self.step and not self.transposed


class WeightTiling(NamedTuple):
    """A kernel's tiles: `tokens` by `rows` of the weight, in `splits` parts of K.

    Attributes:
      by_quarters: a pass reorders the tokens first, so that an [N, K] weight decodes faster.
    """

    tokens: int
    rows: int
    splits: int
    by_quarters: bool = False

    @property
    def slabs(self) -> int:
        return self.rows // SLAB

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return self.splits, ceil_div(n, self.rows), ceil_div(m, self.tokens)


def tile_tokens(m: int, groups: int, limit: int) -> int:
    used = min(groups, m)
    most = ceil_div(m, used) * min(used, 2)  # Few groups have over twice the mean of tokens.
    return min(limit, max(8, next_power_of_two(most)))


def expected_tiles(m: int, n: int, groups: int, tokens: int, rows: int) -> int:
    """Each group that has tokens leaves half a tile empty, on average."""
    used = min(groups, m)
    return max(ceil_div(m, tokens) + used // 2, used) * ceil_div(n, rows)


def bf16_terms(tokens: Operand) -> int:
    """The kernels multiply in bf16, so they take a wider token as a sum of so many."""
    return 1 if tokens.format else _BF16_TERMS[tokens.data.dtype.name]


def floats_and_weight(problem: GemmProblem) -> tuple[Operand, Operand] | None:
    """The operands in that order, if one stays in floats and the other is stored."""
    orders = (problem.lhs, problem.rhs), (problem.rhs, problem.lhs)
    return next(((x, w) for x, w in orders if isinstance(w.data, QTensor) and not x.format), None)


def _decodes(layout: WeightLayout) -> bool:
    format, block = layout.format, block_length(layout.format) or layout.step
    if format.scale == "f32":
        return block % layout.step == 0 or (layout.step % block == 0 and block >= _SHORTEST_RUN)
    return format.block in (16, 32) and (format.scale == "e8m0" or format.element == "e2m1")


def declines(problem: GemmProblem, tokens: Operand, weight: Operand) -> str | None:
    if not tokens.format and tokens.data.dtype.name not in _BF16_TERMS:
        return f"its weight-only kernel takes {', '.join(_BF16_TERMS)}, not {tokens.data.dtype}"
    if not _decodes(WeightLayout.of(weight)):
        return (
            "its weight-only kernel decodes MX and NVFP4 blocks of 16 or 32, and float32 scales "
            f"for rows or for a power of two from {_SHORTEST_RUN} values, but not {weight.format}"
        )
    if problem.groups and weight is problem.lhs:
        return "in a ragged dot, its weight-only kernel decodes only the experts"
    return "its weight-only kernel takes one matrix" if problem.sizes[0] > 1 else None


def method(problem: GemmProblem, weight: Operand, kernel: Callable[..., Any]) -> Method:
    """`kernel` is a back end's `run.Kernel`."""
    return method_of(problem, weight, functools.partial(lazy(_RUN, "several_weights"), kernel))


def method_of(problem: GemmProblem, weight: Operand, several: Callable[..., Any]) -> Method:
    """`several` is like `run.several_weights` with a kernel."""
    grouped, weight_first = ", over groups" if problem.groups else "", weight is problem.lhs
    run = functools.partial(lazy(_RUN, "one_weight"), several, weight_first=weight_first)
    merged = None if weight_first or problem.groups else several
    description = f"the weight-only kernel{grouped}, which decodes in registers"
    return Method(description, run, gain="bandwidth", run_merged=merged)
