"""Takes stacked experts apart, since compressed-tensors has a matrix for each expert."""

import functools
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
_INPUT_SCALE = "_input_scale"  # ModelOpt's static scale of a stack's activations.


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
        cuts = (functools.partial(cut, leaf, expert) for leaf in range(len(leaves)))
        own = [writing.Deferred(x.shape, x.dtype, f) for x, f in zip(leaves, cuts, strict=True)]
        yield jax.tree.unflatten(structure, own)


def _halves(name: str, x: Any, kind: str, is_transposed: bool) -> tuple[str, ...]:
    """The kinds of matrix that each expert's part of the stack `x` holds."""
    if kind != "gate_up_proj":
        return (kind,)
    block = x.format.block if isinstance(x, QTensor) else None
    if x.shape[2 if is_transposed else 1] % (2 * block[0] if isinstance(block, tuple) else 2):
        raise ValueError(
            f"Cannot export {name!r}: a row or a block lies across gate and up. Quantize them "
            "apart, as gate_proj and up_proj."
        )
    return "gate_proj", "up_proj"


def unstacked(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`tensors`, with `experts.X` [experts, out, in] as `experts.0.X.weight` and so on."""

    @functools.lru_cache(maxsize=1)
    def on_host(name: str, leaf: int) -> np.ndarray:
        return writing.to_host(jax.tree.leaves(tensors[name])[leaf])

    is_packed = any(isinstance(x, QTensor) for x in tensors.values())
    is_unfused = is_packed and families.includes(families.UNFUSED, config)
    renames = _NUMBERED if families.includes(families.NUMBERED, config) else {}
    stacks = {}
    for name, x in tensors.items():
        if x.ndim == 3 and (match := STACK.fullmatch(name)):
            # Floats stay in a stack, if it is one that checkpoints have.
            is_own = match[3] and match[2] in (*_NUMBERED, *_NUMBERED.values())
            if isinstance(x, QTensor) or is_own or is_unfused:
                stacks[name] = match.groups()
    for name, x in tensors.items():
        if name not in stacks:
            if name.removesuffix(_INPUT_SCALE) not in stacks:
                yield name, x
            continue
        if f"{name}_bias" in tensors:
            raise ValueError(
                f"Cannot export {name!r}: readers have no separate experts with biases, as "
                "gpt-oss's are. Pass the stack's dequantize(), or keep it with mxfp.save."
            )
        experts, kind, suffix = stacks[name]
        is_transposed = not suffix and families.includes(families.TRANSPOSED, config)
        kinds, leaves = _halves(name, x, kind, is_transposed), functools.partial(on_host, name)
        scales = tensors.get(name + _INPUT_SCALE)
        scales = None if scales is None else np.broadcast_to(np.ravel(scales), len(x))
        for part, kind in enumerate(kinds):
            for expert, matrix in enumerate(_matrices(x, leaves, is_transposed, part, len(kinds))):
                module = f"{experts}.{expert}.{renames.get(kind, kind)}"
                yield f"{module}.weight", matrix
                if scales is not None:
                    yield f"{module}.input_scale", scales[expert]
