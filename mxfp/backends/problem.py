"""The one problem that every back end of the dot solves."""

import dataclasses

import jax
import numpy as np
from jax import lax

from mxfp._arrays import pad_to_multiple
from mxfp._numerics.encoding import encode
from mxfp._numerics.formats import Format, Quantizer
from mxfp._numerics.noise import hadamard_transform
from mxfp._numerics.qtensor import QTensor, packed, unpacked
from mxfp._pytrees import static

CONTRACT_LAST = (((2,), (2,)), ((0,), (0,)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A [batch, rows, K] operand. Floats are quantized by the back end, which can fuse that.

    Attributes:
      data: a QTensor blocked along K, or floats.
      quantizer: how to quantize floats along K.
      transposed: `data` is a view of a [batch, K, rows] array. Kernels read that instead.
      seed: for stochastic rounding.
      hadamard: the width of a Hadamard transform to apply before quantizing.
      shared_over: the mesh axes whose shards share a row's or the tensor's scale.
      folded: an MX `data` comes from `prepare`, and on Hopper has equal scales along a row.
    """

    data: jax.Array | QTensor
    quantizer: Quantizer | None = static(default=None)
    transposed: bool = static(default=False)
    seed: jax.Array | None = None
    hadamard: int | None = static(default=None)
    shared_over: tuple[str, ...] = static(default=())
    folded: bool = static(default=False)

    @property
    def format(self) -> Format | None:
        if isinstance(self.data, QTensor):
            return self.data.format
        return None if self.quantizer is None else self.quantizer.format

    def with_hadamard(self, width: int) -> "Operand":
        assert not isinstance(self.data, QTensor)
        data = pad_to_multiple(self.data, {2: width})
        operand = dataclasses.replace(self, data=data, hadamard=width)
        return operand if self.quantizer else operand.rotated()

    def rotated(self) -> "Operand":
        """The operand after its Hadamard transform, by plain XLA."""
        if self.hadamard is None or isinstance(self.data, QTensor):
            return self
        data = hadamard_transform(self.data, self.hadamard)
        return dataclasses.replace(self, data=data, transposed=False, hadamard=None)

    def quantized(self) -> QTensor:
        """The operand in its format, unpacked, by plain XLA working in memory order."""
        if self.hadamard:
            return self.rotated().quantized()
        x, axis = (self.data.mT, -2) if self.transposed else (self.data, -1)
        if isinstance(x, QTensor):
            # If it is a constant, XLA would dequantize it while compiling, and can scramble it.
            q = unpacked(lax.optimization_barrier(x))
        else:
            assert self.quantizer is not None, "Back ends that call this decline float operands."
            q = encode(x, self.quantizer, axis, self.seed, self.shared_over)
        return q.mT if self.transposed else q

    def stored(self, pack: bool = True) -> "Operand":
        """The operand after its quantizer, to keep for later."""
        if self.quantizer is None:
            return self
        q = self.quantized()
        return Operand(packed(q) if pack else q, None, self.transposed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """[B, M, K] x [B, N, K] -> [B, M, N]. A back end never sees an empty one.

    Attributes:
      highest: the caller asked for `precision="highest"`, which forbids lossy folding.
      fast_accumulate: fp8 tensor cores may keep the whole sum in their short accumulator.
    """

    lhs: Operand
    rhs: Operand
    out_dtype: np.dtype = static()
    highest: bool = static(default=False)
    fast_accumulate: bool = static(default=False)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, M, N and K."""
        batch, m, k = self.lhs.data.shape
        return batch, m, self.rhs.data.shape[1], k

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats of the operands that are quantized."""
        return tuple(op.format for op in (self.lhs, self.rhs) if op.format is not None)


def declines_floats(problem: Problem) -> str | None:
    for name, operand in (("lhs", problem.lhs), ("rhs", problem.rhs)):
        if operand.format is None:
            return f"{name} is not quantized along the contraction"
    return None
