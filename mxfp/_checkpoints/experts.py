"""Takes stacked experts apart, since compressed-tensors has a matrix for each expert."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mxfp._checkpoints import families, writing
from mxfp._numerics.qtensor import QTensor

EXPERT = re.compile(r"\bexperts\.\d+\.")
STACK = re.compile(r"((?:.*\.)?experts)\.([a-zA-Z]\w*)(\.weight)?")
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclasses.dataclass(frozen=True)
class _Part:
    """One expert's share of a leaf. It is cut out when it is written, so no stack is doubled."""

    shape: tuple[int, ...]
    dtype: np.dtype
    cut: Callable[[], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.cut().reshape(self.shape), dtype)


def _matrices(
    stack: Any, on_host: Callable[[int], np.ndarray], is_transposed: bool, part: int, parts: int
) -> Iterator[Any]:
    """For each expert, one of `parts` equal runs of its matrix's rows."""

    def select(x: Any, expert: int = 0) -> Any:
        x = x[min(expert, len(x) - 1)]  # A scale may stand for all experts, or for all rows.
        x = x.T if is_transposed else x
        return x if len(x) == 1 else x[part * len(x) // parts : (part + 1) * len(x) // parts]

    def cut(leaf: int, expert: int) -> np.ndarray:
        return select(on_host(leaf), expert)

    unplaced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stack)
    leaves, structure = jax.tree.flatten(jax.eval_shape(select, unplaced))
    for expert in range(len(stack)):
        yield structure.unflatten(
            _Part(x.shape, x.dtype, functools.partial(cut, i, expert)) for i, x in enumerate(leaves)
        )


def unstacked(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`tensors`, with `experts.X` [experts, out, in] as `experts.0.X.weight` and so on."""

    @functools.lru_cache(maxsize=1)
    def on_host(name: str, leaf: int) -> np.ndarray:
        return writing.to_host(jax.tree.leaves(tensors[name])[leaf])

    is_packed = any(isinstance(x, QTensor) for x in tensors.values())
    is_unfused = is_packed and families.includes(families.UNFUSED, config)
    renames = _NUMBERED if families.includes(families.NUMBERED, config) else {}
    for name, x in tensors.items():
        if not (x.ndim == 3 and (match := STACK.fullmatch(name))):
            yield name, x
            continue
        experts, kind, suffix = match.groups()
        # Readers take floats in the stacks that checkpoints have.
        is_ours = suffix and kind in (*_NUMBERED, *_NUMBERED.values())
        if not (isinstance(x, QTensor) or is_ours or is_unfused):
            yield name, x
            continue
        if f"{name}_bias" in tensors:
            raise ValueError(
                f"Cannot export {name!r}: readers have no separate experts with biases, as "
                "gpt-oss's are. Pass the stack's dequantize(), or keep it with mxfp.save."
            )
        is_transposed = not suffix and families.includes(families.TRANSPOSED, config)
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        block = x.format.block if isinstance(x, QTensor) else None
        rows = x.shape[2 if is_transposed else 1]
        if len(kinds) > 1 and rows % (2 * block[0] if isinstance(block, tuple) else 2):
            raise ValueError(
                f"Cannot export {name!r}: a row or a block lies across gate and up. Quantize them "
                "apart, as gate_proj and up_proj."
            )
        leaves = functools.partial(on_host, name)
        for part, kind in enumerate(kinds):
            for expert, matrix in enumerate(_matrices(x, leaves, is_transposed, part, len(kinds))):
                yield f"{experts}.{expert}.{renames.get(kind, kind)}.weight", matrix
