"""Puts the tensors of a published checkpoint together as QTensors, whose leaves stay on disk."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints import integers
from mxfp._checkpoints.folders import Checkpoint
from mxfp._checkpoints.schemes import (
    COMPANION,
    FOREIGN,
    REMEDY,
    Naming,
    Scheme,
    StatedBlocks,
    groups_of,
    recognize,
)
from mxfp._checkpoints.tensors import Entry, refuse
from mxfp._numerics.formats import E4M3, E5M2, E8M0, FORMATS, Format, element_of
from mxfp._numerics.layout import misfit, resized
from mxfp._numerics.qtensor import QTensor

# In the metadata of files that `export` wrote: a mark, and a prefix for each weight's name.
EXPORT_KEY, DTYPE_KEY = "mxfp.export", "mxfp.dtype:"
_FP8 = {E4M3: "e4m3", E5M2: "e5m2"}
_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_USUAL_BLOCKS = [(128, 128), (1, 32), (1, 128)]
_WEIGHT_SCALE = re.compile(r"(weight_scale(_2)?|weight_global_scale|_scale_inv|qscale_weight)$")
# A weight's format, its blocks' axis, and its values, scales and tensor scale.
_Parts = tuple[Format, int, Any, Any, Any]


def _as_float32(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32, copy=False)


def _for_each_matrix(scale: Entry, values: Entry) -> Entry | None:
    """`scale` with the rank of `values`, if it has one entry, or one for each stacked matrix."""
    stack = values.shape[:-2]
    if scale.size == 1:
        return scale.reshape((1,) * values.ndim)
    if scale.shape in (stack, (*stack, 1), (*stack, 1, 1)):
        return scale.reshape((*stack, 1, 1))
    return None


def _narrow(naming: Naming, values: Entry, scales: Entry, outer: Entry | None) -> _Parts:
    """4- or 6-bit elements, packed into bytes."""
    if naming.values.endswith("blocks"):
        if values.shape != (*scales.shape, 16) or not scales.ndim:
            values.refuse(
                f"blocks {values.shape} need 16 bytes for each of the scales {scales.shape}."
            )
        values = values.reshape(resized(scales.shape, -1, 16 * scales.shape[-1]))
    is_transposed = naming.may_be_transposed and values.shape[-1:] == scales.shape[-1:]
    axis, values = -2 if is_transposed else -1, values.view(np.uint8)
    if scales.dtype in (np.uint8, E8M0):
        has_six_bits = naming.divides and values.size == 24 * scales.size
        return FORMATS["mxfp6" if has_six_bits else "mxfp4"], axis, values, scales.view(E8M0), None
    if scales.dtype != E4M3 or naming.tensor_scale is None:
        values.refuse(
            f"integers with {scales.dtype} scales in {scales.name!r} are an unknown quantization "
            f"scheme. {REMEDY}"
        )
    if outer is None:
        name = values.name.removesuffix(naming.values) + naming.tensor_scale
        values.refuse(f"its scale {name!r} is missing. Load the whole folder, with every shard.")
    if (fitted := _for_each_matrix(outer, values)) is None:
        if outer.shape not in (values.shape[:-1], (*values.shape[:-1], 1)):
            values.refuse(f"its tensor scale {outer.shape} does not fit {values.shape}.")
        fitted = outer.reshape((*values.shape[:-1], 1))
    convert = (lambda x: 1 / _as_float32(x)) if naming.divides else _as_float32
    return FORMATS["nvfp4"], axis, values, scales, fitted.map(convert)


def _row_axis(naming: Naming, values: Entry, scales: Entry) -> int | None:
    """The axis that a scale spans whole, if there is one for each row or each column."""
    axes = (-1, -2) if naming.may_be_transposed and values.ndim > 1 else (-1,)
    fitting = [
        axis
        for axis in axes
        if scales.shape in (resized(values.shape, axis, 1), tuple(np.delete(values.shape, axis)))
    ]
    if len(fitting) > 1:
        values.refuse(
            f"its scales {scales.shape} fit both the rows and the columns of {values.shape}, and "
            "ModelOpt does not record which. Export the experts as separate matrices."
        )
    return fitting[0] if fitting else None


def _fp8(naming: Naming, values: Entry, scales: Entry, stated: StatedBlocks) -> _Parts:
    element = _FP8[values.dtype]
    scales = scales.view(E8M0) if scales.dtype == np.uint8 else scales
    if not jnp.issubdtype(scales.dtype, jnp.floating) or not values.ndim:
        values.refuse(f"its scales are {scales.dtype}, which is an unknown scheme. {REMEDY}")
    if (values.ndim, scales.ndim, scales.shape[1::2]) == (2, 4, (1, 1)):  # ModelOpt's blocks.
        scales = scales.reshape(scales.shape[::2])

    def fits(block: tuple[int, int]) -> bool:
        counts = map(ceil_div, values.shape[-2:], block[-values.ndim :])
        return scales.shape == (*values.shape[:-2], *counts)

    own, block = stated.of(values.name.rpartition(".")[0]), None
    if own and fits(own):
        block = own
    elif scales.dtype == E8M0 and scales.size > 1 and fits((1, 32)):
        block = (1, 32)
    elif whole := _for_each_matrix(scales, values):
        return Format(element, "tensor", "f32"), -1, values, whole.map(_as_float32), None
    elif axis := _row_axis(naming, values, scales):
        rows = scales.reshape(resized(values.shape, axis, 1)).map(_as_float32)
        return Format(element, "row", "f32"), axis, values, rows, None
    blocks = stated.all or _USUAL_BLOCKS
    if (block := block or next(filter(fits, blocks), None)) is None:
        values.refuse(
            f"its scales {scales.shape} do not fit {values.shape}, by rows or by {blocks[0]}. "
            "Keep it beside the config.json that gives its block size."
        )
    if block == (1, 32) and scales.dtype == E8M0:
        return Format(element, 32, "e8m0"), -1, values, scales, None
    floats: Any = scales.map(_as_float32)
    if block[0] == block[1]:
        return Format(element, block, "f32"), -1, values, floats, None
    if block[0] > 1:  # No format has oblong blocks.
        floats = floats[()].repeat(block[0], axis=-2)[..., : values.shape[-2], :]
    return Format(element, block[1], "f32"), -1, values, floats, None


def _check_foreign(entries: Mapping[str, Entry]) -> None:
    for pattern, scheme in FOREIGN.items():
        for name in filter(re.compile(rf"(^|\.)({pattern})(\.|$)").search, entries):
            entries[name].refuse(f"its quantization scheme ({scheme}) is unknown. {REMEDY}")


def _check_leftover(entry: Entry, entries: Mapping[str, Entry], is_quantized: bool) -> None:
    """Refuses a tensor that no weight took, unless it means something by itself."""
    name, dtype = entry.name, entry.dtype
    module, dot, kind = name.rpartition(".")
    is_weight = kind in ("weight", "weight_packed")
    if dtype == np.uint32 and f"{module}{dot}scales" in entries:
        entry.refuse(f"its quantization scheme (MLX) is unknown. {REMEDY}")
    has_scale = any(name + ending in entries for ending in ("_scale", "_scales", ".scales"))
    if not has_scale and (
        (is_weight and dtype in (*_FP8, np.uint8))
        or (dtype == np.uint8 and name.endswith(("_blocks", ".blocks")))
    ):
        scale = f"{module}{dot}weight_scale" if is_weight else name[: -len("blocks")] + "scales"
        if scale not in entries:
            entry.refuse(
                f"its scale {scale!r} is missing. Load the whole folder, with every shard."
            )
    is_code = dtype.kind in "iu" and (
        has_scale or (entry.ndim > 1 and (is_weight or (is_quantized and dtype.itemsize == 1)))
    )
    if is_code or _WEIGHT_SCALE.search(name) or (dtype in _FP8 and "scale" not in name):
        entry.refuse(
            f"it is part of an unknown quantization scheme, or its weight is missing. {REMEDY}"
        )


def _check_companion(entry: Entry, weights: Mapping[str, QTensor], scheme: Scheme) -> None:
    module, dot, kind = entry.name.rpartition(".")
    if dot and f"{module}.weight" in weights and not COMPANION.fullmatch(kind):
        entry.refuse(
            f"it belongs to a quantized layer, but the {scheme.name} scheme has no such tensor, "
            f"so its effect on that layer is unknown. {REMEDY}"
        )


def _check_types(
    weights: Mapping[str, QTensor], settings: Mapping[str, Any], checkpoint: Checkpoint
) -> None:
    """Refuses floats in a checkpoint whose config has only integers."""
    types = {g["weights"].get("type") for g in groups_of(settings).values() if g.get("weights")}
    for name, q in weights.items() if types == {"int"} else ():
        if element_of(q.format).is_float:
            problem = f"it is in {q.format}, but its config says {settings.get('format')} integers."
            refuse(checkpoint.path, name, f"{problem} Get both again.")


def _model_dtype(config: Mapping[str, Any]) -> str:
    tables = (table for table in (config, config.get("text_config")) if isinstance(table, dict))
    name = next(filter(None, (t.get("dtype") or t.get("torch_dtype") for t in tables)), None)
    return name if name in ("float16", "float32") else "bfloat16"


def _take_weight(
    values: Entry,
    naming: Naming,
    left: dict[str, Entry],
    stated: StatedBlocks,
    dtype_of: Callable[[Entry, str], str],
) -> tuple[str, QTensor]:
    """Takes `values` and its scales out of `left`, as a QTensor and its name."""
    stem = values.name.removesuffix(naming.values)
    name, scales = stem + naming.loaded_as, left.pop(stem + naming.scales)
    del left[values.name]
    if name in left:
        values.refuse(f"the checkpoint has {name!r} as well. Keep only one of them.")
    if values.dtype in _FP8:
        format, axis, values, scales, outer = _fp8(naming, values, scales, stated)
    else:
        outer = left.get(stem + naming.tensor_scale) if naming.tensor_scale else None
        format, axis, values, scales, outer = _narrow(naming, values, scales, outer)
    if outer is not None:
        del left[outer.name]
    dtype = dtype_of(values, name)
    cross_axis = -2 if isinstance(format.block, tuple) else None
    leaves: Any = values, scales, outer
    q = QTensor(leaves[0], leaves[1], leaves[2], format, axis, jnp.dtype(dtype), 0, cross_axis)
    if problem := misfit(q, "Get the file again."):
        values.refuse(problem)
    return name, q


def assemble(checkpoint: Checkpoint) -> dict[str, Entry | QTensor]:
    """Every tensor of the checkpoint, either as part of a QTensor or as itself."""
    scheme, settings = recognize(checkpoint)
    entries, stated = checkpoint.entries, StatedBlocks(settings)
    left, dtype = dict(entries), _model_dtype(checkpoint.configs.get("config.json", {}))

    def dtype_of(values: Entry, name: str) -> str:
        return values.file.metadata.get(DTYPE_KEY + name, dtype)

    weights = dict(integers.take_weights(scheme.name, left, settings, stated, dtype_of))
    _check_foreign(left)
    for name, entry in entries.items():
        fitting = (
            naming
            for naming in scheme.namings
            if name.endswith(naming.values)
            and name.removesuffix(naming.values) + naming.scales in left
        )
        if name in left and entry.dtype in (*_FP8, *_BYTES) and (naming := next(fitting, None)):
            weights.update([_take_weight(entry, naming, left, stated, dtype_of)])
    _check_types(weights, settings, checkpoint)
    for entry in left.values():
        if EXPORT_KEY not in entry.file.metadata:  # There, it was handed over as a plain array.
            _check_leftover(entry, entries, bool(settings))
            _check_companion(entry, weights, scheme)
    return weights | left
