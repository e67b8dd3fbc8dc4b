"""The problems that back ends solve: a GEMM, and quantizing an array."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp import _compat
from mxfp._arrays import pad_to_multiple, prevent_constant_folding
from mxfp._numerics.encoding import (
    ONE_SHARD,
    SharedOver,
    block_amax,
    encode,
    loadable,
    share_amax,
)
from mxfp._numerics.formats import (
    Format,
    Quantizer,
    block_length,
    by_rows,
    element_of,
    has_tensor_scale,
)
from mxfp._numerics.noise import hadamard_transform, uniform_at
from mxfp._numerics.producers import Produced, Producer
from mxfp._numerics.qtensor import QTensor, unpacked
from mxfp._ops.operation import Operation, Route
from mxfp._ops.routing import protocol
from mxfp._ops.routing.devices import Target
from mxfp._ops.sharding.labels import Shard
from mxfp._pytrees import static
from mxfp.backends.groups import Groups, Owners

CONTRACT_LAST = (((2,), (2,)), ((0,), (0,)))
INT8_OVERFLOW = 2**17  # So many products of -128 and -128 overflow an int32.


class Noise(NamedTuple):
    """The noise of stochastic rounding.

    Attributes:
      row_seeds: [batch, rows].
      positions: [K], each value's index along its row, unless they simply count from 0.
    """

    row_seeds: jax.Array
    positions: jax.Array | None = None

    def draws(self, length: int, transposed: bool = False) -> jax.Array:
        """[batch, rows, K], or if `transposed`, [batch, K, rows]."""
        positions = jnp.arange(length) if self.positions is None else self.positions
        seeds, positions = self.row_seeds[..., None], positions.astype(jnp.uint32)[None, None]
        return uniform_at(*(x.mT if transposed else x for x in (seeds, positions)))


class Gathered(NamedTuple):
    """Where a batch of tiles comes from.

    Attributes:
      source: [1, rows, tokens].
      lines: [tiles, K], the token at each place. One past the last stands for zeros.
    """

    source: jax.Array
    lines: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A [batch, rows, K] operand.

    A back end is chosen, and may `prepare` an operand, while that is floats and a quantizer. By
    the time that it runs, such an operand is a QTensor.

    Attributes:
      data: a QTensor blocked along K, or floats.
      quantizer: how to quantize floats along K.
      transposed: `data` is a view of a [batch, K, rows] array. Kernels read that instead.
      hadamard: the width of a Hadamard transform to apply before quantizing.
      stored: `data` was quantized earlier, by the caller or in the forward pass.
      produced: how the floats were made, from inputs of [batch, rows or 1, K or 1].
      amax: [batch, rows], each row's largest magnitude, if that is known.
      owners: in a ragged dot, the groups that each have a tensor scale of their own. Tiles of one
        group share the scales of their rows as well.
      gathered: a kernel can read the tiles from there, and spare XLA the copy.
    """

    data: jax.Array | QTensor
    quantizer: Quantizer | None = static(default=None)
    transposed: bool = static(default=False)
    noise: Noise | None = None
    hadamard: int | None = static(default=None)
    shared_over: SharedOver = static(default=ONE_SHARD)
    stored: bool = static(default=False)
    produced: Produced | None = None
    amax: jax.Array | None = None
    owners: Owners | None = None
    gathered: Gathered | None = None

    @property
    def format(self) -> Format | None:
        if isinstance(self.data, QTensor):
            return self.data.format
        return None if self.quantizer is None else self.quantizer.format

    def with_hadamard(self, width: int) -> "Operand":
        assert not isinstance(self.data, QTensor)
        data = pad_to_multiple(self.data, {2: width})
        produced = self.produced if data.shape == self.data.shape else None
        operand = dataclasses.replace(self, data=data, hadamard=width, produced=produced)
        return operand if self.quantizer else operand.rotated()

    def rotated(self) -> "Operand":
        """The operand after its Hadamard transform, by plain XLA."""
        if self.hadamard is None or isinstance(self.data, QTensor):
            return self
        data = hadamard_transform(self.data, self.hadamard)
        outdated: Any = dict.fromkeys(("hadamard", "gathered", "produced", "amax"))
        return dataclasses.replace(self, data=data, transposed=False, **outdated)

    def group_amax(self) -> jax.Array | None:
        """What the scales that a whole group shares must cover, if the format has any."""
        if self.owners is None or self.quantizer is None or isinstance(self.data, QTensor):
            return None
        x, format = loadable(self.data), self.quantizer.format
        if has_tensor_scale(format):
            return share_amax(self.owners.tensor_amax(x), self.shared_over.tensor)
        if block_length(format) or element_of(format).has_zero_point:
            return None
        return self.owners.pooled_amax(block_amax(x, (1, 1, x.shape[2])))

    def quantized(self) -> QTensor:
        """The operand in its format, unpacked, by plain XLA working in memory order."""
        if self.hadamard:
            return self.rotated().quantized()
        x, axis = (self.data.mT, -2) if self.transposed else (self.data, -1)
        if isinstance(x, QTensor):
            q = unpacked(prevent_constant_folding(x) if self.stored else x)
        else:
            assert self.quantizer is not None, "Back ends that call this decline float operands."
            draws = None if self.noise is None else self.noise.draws(x.shape[axis], self.transposed)
            quantizer, covered = self.quantizer, self.group_amax()
            if covered is not None:
                covered = covered.mT if self.transposed else covered
                quantizer = dataclasses.replace(quantizer, format=by_rows(quantizer.format))
            q = encode(x, quantizer, axis, draws, self.shared_over, covered)
        return q.mT if self.transposed else q


class Output(NamedTuple):
    """One of an epilogue's results: whole, as its columns' largest magnitudes or its rows' sums."""

    number: int
    kind: Literal["whole", "amax", "sum"] = "whole"

    def of(self, x: jax.Array) -> jax.Array:
        if self.kind == "amax":
            return jnp.abs(x).max(1, keepdims=True).astype(jnp.float32)
        return x.sum(2, jnp.float32, keepdims=True) if self.kind == "sum" else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """An elementwise function of a product, whose `outputs` a GEMM gives in its place.

    Attributes:
      inputs: the function's other arguments, which are [1, M, N] in the product's dtype, or vectors
        [1, M, 1] or [1, 1, N]. In a ragged dot, each group may have its own: [groups, 1, N].
      position: that of the product among the arguments.
    """

    inputs: tuple[jax.Array, ...]
    producer: Producer = static()
    position: int = static()
    outputs: tuple[Output, ...] = static()

    def arguments(self, product: jax.Array, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return [*inputs[: self.position], product, *inputs[self.position :]]

    def by_xla(self, product: jax.Array, groups: Groups | None = None) -> list[jax.Array]:
        inputs = [groups.repeat(x[:, 0])[None] if groups and len(x) > 1 else x for x in self.inputs]
        results = self.producer.results(*jnp.broadcast_arrays(*self.arguments(product, inputs)))
        return [output.of(results[output.number]) for output in self.outputs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmProblem:
    """[B, M, K] x [B, N, K] -> [B, M, N]. A back end never sees an empty one.

    Attributes:
      highest: the caller asked for `precision="highest"`, which forbids lossy folding.
      fast_accumulate: fp8 tensor cores may keep the whole sum in their short accumulator.
      epilogue: only a method that `has_epilogue` is given one, and only for a bf16 product.
      also: for such a method, a second lhs and rhs like the first, whose product is added.
      narrow: the dot has 16-bit operands and the default precision, so a value that bf16 cannot
        hold may be rounded to it, to spare a float32 GEMM.
    """

    lhs: Operand
    rhs: Operand
    out_dtype: np.dtype = static()
    highest: bool = static(default=False)
    fast_accumulate: bool = static(default=False)
    groups: Groups | None = None
    epilogue: Epilogue | None = None
    narrow: bool = static(default=False)
    also: tuple[Operand, Operand] | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, M, N and K."""
        batch, m, k = self.lhs.data.shape
        return batch, m, self.rhs.data.shape[1], k

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats of the operands that are quantized."""
        return tuple(op.format for op in (self.lhs, self.rhs) if op.format is not None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Encoding:
    """The problem of `mxfp.quantize`: floats `x` as a packed QTensor along `axis`, from the end."""

    x: jax.Array
    seed: jax.Array | None
    quantizer: Quantizer = static()
    axis: int = static()
    shared_over: SharedOver = static(default=ONE_SHARD)


class OperandLayout(NamedTuple):
    """How a back end's kernels read operands, which is with K contiguous.

    Attributes:
      prepare: quantizes one `Operand`, or two views of one array, into QTensors in this layout.
      folds: the formats that are folded. Any other keeps its own scales.
      fuses: whether `prepare` would compute an operand that is `produced` in its own kernel.
      widens: elements narrower than a byte become the e4m3 of the same value.
      is_optional: `prepare` only saves time, so other platforms and exports go without it.
      take_rows: gathers rows of bytes, if it can do so faster than XLA.
    """

    prepare: Callable[..., Sequence[QTensor]]
    folds: Callable[[Format], bool] = lambda format: False
    fuses: Callable[[Quantizer], bool] = lambda quantizer: False
    widens: bool = False
    is_optional: bool = False
    take_rows: Callable[[jax.Array, jax.Array], jax.Array] | None = None


@dataclasses.dataclass(frozen=True)
class Backend(protocol.Backend):
    """A back end of the dot.

    Attributes:
      layout: that of the operands of its `prepared` methods. Each element has a byte.
      packed_layout: that of the methods whose operands stay `packed`.
      tile: in a contraction over groups, the length of tile that suits it, if one does.
      takes_any_block: whether it runs a problem's formats with shorter blocks too, which a shard's
        edge can make. If not, such a shard is padded to whole blocks.
    """

    layout: OperandLayout | None = None
    packed_layout: OperandLayout | None = None
    tile: int | None = None
    takes_any_block: Callable[[GemmProblem, Target], bool] = lambda problem, target: False


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A back end's wish to have operands in its own layout.

    It says nothing of the problem, so that dots which share an operand share its quantization.

    Attributes:
      platform: where the back end runs. None is everywhere.
    """

    operation: Operation
    name: str
    platform: str | None
    packed: bool = False

    @classmethod
    def of(cls, route: Route) -> "Preparation | None":
        choice = route.choice()
        if not choice.method.prepared:
            return None
        own = cls(route.operation, choice.backend.name, None, choice.method.packed)
        is_forced = route.is_pinned and (
            _compat.interpreting_kernels() or not own.layout.is_optional
        )
        return own if is_forced else dataclasses.replace(own, platform=choice.target.platform)

    @property
    def layout(self) -> OperandLayout:
        backend = self.operation[self.name]
        return backend.packed_layout if self.packed else backend.layout

    def on(self, shard: Shard) -> OperandLayout | None:
        """The layout, unless plain XLA quantizes the shard."""
        is_elsewhere = self.platform and shard.platform not in (None, self.platform)
        is_left_to_xla = shard.xla_partitions or (shard.for_export and self.layout.is_optional)
        return None if is_elsewhere or is_left_to_xla else self.layout


def declines_floats(problem: GemmProblem) -> str | None:
    for name, operand in (("lhs", problem.lhs), ("rhs", problem.rhs)):
        if operand.format is None:
            return f"{name} is not quantized along the contraction"
    return None
