"""Reads the quantized layouts of published checkpoints. Matrices are [out, in]."""

import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints.tensors import Entry
from mxfp._checkpoints.trees import checked, to_device
from mxfp._numerics.formats import E4M3, E5M2, E8M0, FORMATS, Format
from mxfp._numerics.qtensor import QTensor

_METHODS = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")
_SCALES = ("weight_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale")
# Parts of schemes with zero points or reordered columns.
_FOREIGN = ("qweight", "qzeros", "weight_zero_point", "weight_g_idx", "absmax", "SCB")


class Reader:
    """Takes weights and their scales out of `entries`, as QTensors."""

    def __init__(self, entries: Mapping[str, Entry], config: Mapping[str, Any]):
        self.left, self.scheme = dict(entries), config.get("quantization_config") or {}
        name = config.get("dtype") or config.get("torch_dtype")
        self.dtype = np.dtype(name if name in ("float16", "float32") else jnp.bfloat16)

    def _take(self, owner: Entry, name: str) -> np.ndarray:
        if name not in self.left:
            owner.refuse(f"its scale {name!r} is missing. Load the whole folder, with every shard.")
        return self.left.pop(name).read()

    def _tensor(
        self, entry: Entry, format: Format, values: Any, scales: Any, outer: Any = None
    ) -> QTensor:
        cross_axis = -2 if isinstance(format.block, tuple) else None
        q = checked(
            QTensor(values, scales, outer, format, -1, self.dtype, 0, cross_axis),
            entry.path,
            entry.name,
        )
        return jax.tree.map(to_device, q)

    def _gpt_oss(self, entry: Entry) -> QTensor:
        scales = self._take(entry, entry.name.removesuffix("blocks") + "scales")
        if entry.shape != (*scales.shape, 16) or scales.dtype.itemsize != 1:
            entry.refuse(
                f"blocks {entry.shape} need 16 bytes for each of the scales {scales.shape}."
            )
        values = entry.read().reshape(*scales.shape[:-1], -1)
        return self._tensor(entry, FORMATS["mxfp4"], values, scales.view(E8M0))

    def _fp4(self, entry: Entry, prefix: str) -> QTensor:
        scales = self._take(entry, prefix + "weight_scale")
        if scales.dtype in (np.uint8, E8M0):
            return self._tensor(entry, FORMATS["mxfp4"], entry.read(), scales.view(E8M0))
        is_inverse = entry.name.endswith("packed")
        outer = self._take(
            entry, prefix + ("weight_global_scale" if is_inverse else "weight_scale_2")
        )
        outer = outer.astype(np.float32)
        outer = outer.reshape(outer.shape + (1,) * (scales.ndim - outer.ndim))
        return self._tensor(
            entry, FORMATS["nvfp4"], entry.read(), scales, 1 / outer if is_inverse else outer
        )

    def _block(self, entry: Entry, scales: np.ndarray) -> tuple[int, int] | None:
        """The rows and columns that share a scale, or None if whole rows do."""
        if scales.shape == (*entry.shape[:-1], 1) and scales.dtype != E8M0:
            return None
        stated = [self.scheme.get("weight_block_size")]
        for group in (self.scheme.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            size = weights.get("group_size")
            stated += [weights.get("block_structure"), size and [1, size]]
        blocks = [tuple(block) for block in stated if block] or [(128, 128), (1, 32), (1, 128)]
        fitting = (
            b for b in blocks if scales.shape[-2:] == tuple(map(ceil_div, entry.shape[-2:], b))
        )
        block = next(fitting, None)
        if block is None and scales.shape != (*entry.shape[:-1], 1):
            entry.refuse(
                f"its scales {scales.shape} do not fit {entry.shape}, by rows or by {blocks[0]}."
            )
        return block

    def _fp8(self, entry: Entry, prefix: str) -> QTensor:
        name = prefix + "weight_scale_inv"  # It multiplies, despite the name.
        scales = self._take(entry, name if name in self.left else prefix + "weight_scale")
        scales = scales.view(E8M0) if scales.dtype == np.uint8 else scales
        element = "e4m3" if entry.dtype == E4M3 else "e5m2"
        if scales.size == 1:
            scales = scales.astype(np.float32).reshape((1,) * len(entry.shape))
            return self._tensor(entry, Format(element, "tensor", "f32"), entry.read(), scales)
        scales = scales[..., None] if scales.shape == entry.shape[:-1] else scales
        block = self._block(entry, scales)
        if block == (1, 32) and scales.dtype == E8M0:
            return self._tensor(entry, Format(element, 32, "e8m0"), entry.read(), scales)
        scales = scales.astype(np.float32)
        if block is None or block[0] == block[1]:
            return self._tensor(entry, Format(element, block or "row", "f32"), entry.read(), scales)
        scales = scales.repeat(block[0], axis=-2)[..., : entry.shape[-2], :]
        return self._tensor(entry, Format(element, block[1], "f32"), entry.read(), scales)

    def _check_scheme(self) -> None:
        method = self.scheme.get("quant_method")
        foreign = [e for e in self.left.values() if set(e.name.split(".")) & set(_FOREIGN)]
        if foreign or (method not in (None, *_METHODS) and self.left):
            (foreign or list(self.left.values()))[0].refuse(
                f"its quantization scheme ({method or 'unnamed'}) is unknown. "
                "Use a checkpoint in floats, fp8, MXFP8, MXFP4 or NVFP4."
            )

    def read(self) -> dict[str, Any]:
        self._check_scheme()
        result: dict[str, Any] = {}
        for name, entry in list(self.left.items()):
            kind = name.rpartition(".")[2]
            prefix, is_weight = name.removesuffix(kind), kind in ("weight", "weight_packed")
            if entry.dtype == np.uint8 and name.endswith(("_blocks", ".blocks")):
                result[name[: -len(".blocks")]] = self._gpt_oss(entry)
            elif is_weight and entry.dtype == np.uint8:
                result[prefix + "weight"] = self._fp4(entry, prefix)
            elif is_weight and entry.dtype in (E4M3, E5M2):
                result[prefix + "weight"] = self._fp8(entry, prefix)
            else:
                continue
            del self.left[name]
        for name, entry in self.left.items():
            is_scale = name.rpartition(".")[2] in _SCALES
            if (
                is_scale
                or name.endswith("weight_packed")
                or (entry.dtype == E4M3 and "scale" not in name)
            ):
                entry.refuse(
                    "it is part of an unknown quantization scheme, or its weight is missing. "
                    "Load a whole folder in floats, fp8, MXFP8, MXFP4 or NVFP4."
                )
        return result | {name: to_device(entry.read()) for name, entry in self.left.items()}


def shard_path(index: pathlib.Path, tensor: str, name: Any) -> pathlib.Path:
    """The file that an index names. It may be a link, as in the hub's cache, but not a way out."""
    relative = pathlib.PureWindowsPath(str(name))  # This kind splits at both kinds of slash.
    if not isinstance(name, str) or relative.anchor or ".." in relative.parts:
        raise ValueError(
            f"{index} puts tensor {tensor!r} in {name!r}, which is outside its folder."
        )
    if not (path := index.parent / name).is_file():
        raise ValueError(
            f"{index} puts tensor {tensor!r} in {name!r}, which is missing. Download it."
        )
    return path
