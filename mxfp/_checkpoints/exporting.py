"""`export`: writes a folder in the layout of the compressed-tensors package."""

import collections
import dataclasses
import json
import numbers
import os
import pathlib
import re
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from mxfp._checkpoints import atomic, overwriting, writing
from mxfp._checkpoints.configs import as_config
from mxfp._checkpoints.folders import INDEX, SINGLE
from mxfp._checkpoints.published import DTYPE_KEY, EXPORT_KEY
from mxfp._checkpoints.schemes import SETTINGS_KEYS
from mxfp._checkpoints.writing import CODES, Stored
from mxfp._numerics.formats import E8M0, FORMATS, Format, element_of
from mxfp._numerics.layout import check_leaves, tensor_wide_scale, with_tensor_wide_scale
from mxfp._numerics.qtensor import QTensor

_PACKINGS = {
    FORMATS["mxfp8"]: "mxfp8-quantized",
    FORMATS["mxfp6"]: "mxfp6-pack-quantized",
    FORMATS["mxfp4"]: "mxfp4-pack-quantized",
    FORMATS["nvfp4"]: "nvfp4-pack-quantized",
}
_SCALE_DTYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}
_FUSED = (re.compile(r"\b[qkv]_proj\.weight$"), re.compile(r"\b(gate|up)_proj\.weight$"))


def _packing(format: Format) -> str | None:
    is_fp8 = (format.element, format.scale) == ("e4m3", "f32")
    return "float-quantized" if is_fp8 else _PACKINGS.get(format)


def _as_matrix(name: str, q: QTensor) -> QTensor:
    """`q`, as compressed-tensors can hold it: blocked along its rows, with one tensor scale."""

    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"Cannot export {name!r}, {q}: {problem} mxfp.save takes any QTensor.")

    check_leaves(q)
    block = q.format.block
    if not _packing(q.format):
        refuse("compressed-tensors has only e4m3 with f32 scales, mxfp8, mxfp6, mxfp4 and nvfp4.")
    if not name.endswith(".weight") or q.ndim != 2:
        refuse("a weight must be a matrix under a name that ends in '.weight'. Index a stack.")
    if q.axis != -1 and (isinstance(block, int) or block == "row"):
        refuse("a matrix must be [out, in], with its blocks along `in`. Transpose it.")
    if isinstance(block, int) and q.shape[1] % block:
        refuse(f"its rows must be whole blocks of {block}. Use a format such as 'fp8' for it.")
    if (scale := tensor_wide_scale(q)) is None:
        return q
    if len(distinct := np.unique(writing.to_host(scale))) == 1:
        return with_tensor_wide_scale(q, distinct)
    if block == "tensor" and q.axis == -1:
        return dataclasses.replace(q, format=dataclasses.replace(q.format, block="row"))
    refuse("its rows have different tensor scales. Export the parts that it was joined from.")


def _tensors_of(name: str, x: Any) -> dict[str, Stored]:
    if not isinstance(x, QTensor):
        return {name: Stored(x, CODES[x.dtype.newbyteorder("=")])}
    is_packed = element_of(x.format).bits < 8
    tensors = {
        f"{name}_packed" if is_packed else name: Stored(x.values, CODES[x.values.dtype]),
        f"{name}_scale": Stored(
            x.scales, "U8" if x.scales.dtype == E8M0 else CODES[x.scales.dtype]
        ),
    }
    if x.tensor_scale is not None:
        tensors[f"{name}_global_scale"] = Stored(1 / x.tensor_scale, "F32")
    return tensors


def _checked(name: Any, x: Any) -> Any:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic) and isinstance(x.dtype, np.dtype)
    if not isinstance(name, str) or not (
        isinstance(x, QTensor) or (is_array and x.dtype.newbyteorder("=") in CODES)
    ):
        raise TypeError(
            f"Cannot export {name!r}, a {getattr(x, 'dtype', type(x).__name__)}. Pass a flat dict "
            "from names to QTensors and to arrays of the dtypes that safetensors has."
        )
    for leaf in jax.tree.leaves(x):
        writing.check_reachable(name, leaf)
    return _as_matrix(name, x) if isinstance(x, QTensor) else x


def _group(format: Format, targets: list[str]) -> dict[str, Any]:
    weights = {"type": "float", "num_bits": element_of(format).bits, "symmetric": True}
    if isinstance(format.block, tuple):
        weights |= {"strategy": "block", "block_structure": format.block}
    elif isinstance(format.block, int):
        strategy = "tensor_group" if format.scale == "e4m3" else "group"
        weights |= {"strategy": strategy, "group_size": format.block}
    else:
        weights["strategy"] = "channel" if format.block == "row" else "tensor"
    if format.scale in _SCALE_DTYPES:
        weights["scale_dtype"] = _SCALE_DTYPES[format.scale]
    weights["dynamic"] = False
    return {"targets": targets, "format": _packing(format), "weights": weights}


def _config(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, saying how `tensors` are quantized in place of what it said."""
    config = {key: value for key, value in config.items() if key not in SETTINGS_KEYS}
    if isinstance(text := config.get("text_config"), Mapping):
        config["text_config"] = _config(text, {})
    modules = collections.defaultdict(list)
    for name, x in tensors.items():
        if name.endswith(".weight") and x.ndim == 2:
            format = x.format if isinstance(x, QTensor) else None
            modules[format].append(name.removesuffix(".weight"))
    # A head that is tied to the embedding has no tensor, but vLLM looks for it all the same.
    ignored = modules.pop(None, []) + ["lm_head"] * ("lm_head.weight" not in tensors)
    groups = [_group(format, targets) for format, targets in modules.items() if format]
    if groups:
        packings = {group["format"] for group in groups}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": packings.pop() if len(packings) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": ignored,
        }
    return config


def _warn_of_unfusable(tensors: Mapping[str, Any]) -> None:
    kinds, names = collections.defaultdict(set), collections.defaultdict(list)
    for name, x in tensors.items():
        for pattern in _FUSED:
            if match := pattern.search(name):
                key = name[: match.start()], pattern
                names[key].append(name)
                outer = getattr(x, "tensor_scale", None)
                format = x.format if isinstance(x, QTensor) else None
                kinds[key].add((format, None if outer is None else outer.item()))
    if unlike := [names[key] for key in kinds if len(kinds[key]) > 1]:
        warnings.warn(
            f"vLLM fuses {', '.join(unlike[0])}, but they differ in their format or their NVFP4 "
            f"tensor scale ({len(unlike)} such sets), so it would refuse or misread them. "
            "For vLLM, quantize each set's concatenation, and slice that. transformers needs no "
            "such care.",
            stacklevel=3,
        )


def _shards(tensors: Mapping[str, Any], limit: int) -> dict[str, dict[str, Any]]:
    """The tensors of each file. A weight stays with its scales."""
    shards: list[dict[str, Any]] = [{}]
    size = 0
    for name, x in tensors.items():
        if shards[-1] and size + x.nbytes > limit:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = x, size + x.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}


def _write_json(path: pathlib.Path, text: str) -> None:
    with path.open("wb") as file:
        file.write(f"{text}\n".encode())
        writing.flush(file)


def export(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    config: Any = None,
    *,
    max_shard_bytes: int = 5 * 10**9,
    overwrite: bool = False,
) -> None:
    """Writes a model as a compressed-tensors folder, which transformers and `load` read.

    Nothing is rounded again. The folder's old config and weights are replaced only once all the
    new ones are written. Its other files, such as a tokenizer's, stay.

    Args:
      folder: it is made if it does not exist.
      tensors: a flat dict, as `load` gives. A QTensor is a matrix [out, in] under `...weight`, in
        fp8 (by tensor, row or block), `mxfp8`, `mxfp6`, `mxfp4` or `nvfp4`. Formats may be mixed.
      config: the model's Hugging Face config: a dict, a config object, a `config.json` or its
        folder. By default, the one in `folder`, if any. Its `quantization_config` is replaced.
      max_shard_bytes: a larger model is written as several files and an index.
      overwrite: replace a model that `export` did not write. Otherwise that is a FileExistsError.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mxfp.export(folder, {"up.weight": mxfp.quantize(jnp.ones((4, 64)), "nvfp4")})
    ...     mxfp.load(folder)
    {'up.weight': QTensor(nvfp4, float32[4,64], axis=-1)}
    """
    folder = pathlib.Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"Cannot export to {folder}, which is a file. Name a folder.")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}. Pass a flat dict, as load gives.")
    if not isinstance(max_shard_bytes, numbers.Real):
        raise TypeError(f"max_shard_bytes={max_shard_bytes!r} is no size. Pass a number of bytes.")
    if not overwrite:
        overwriting.check_folder(folder)
    if config is None:
        config = atomic.listing(folder).get("config.json", {}) if folder.exists() else {}
    tensors = {name: _checked(name, x) for name, x in tensors.items()}
    config_text = json.dumps(_config(as_config(config), tensors), indent=2)
    files, places = {}, dict[str, str]()
    for file_name, shard in _shards(tensors, max_shard_bytes).items():
        stored = [pair for name, x in shard.items() for pair in _tensors_of(name, x).items()]
        for name, _ in stored:
            if name in places:
                raise ValueError(
                    f"Cannot export {name!r}: a weight's scale has that name. Drop it."
                )
            places[name] = file_name
        dtypes = {DTYPE_KEY + n: str(x.dtype) for n, x in shard.items() if isinstance(x, QTensor)}
        files[file_name] = dict(stored), {"format": "pt", EXPORT_KEY: "1"} | dtypes
    _warn_of_unfusable(tensors)
    with atomic.replacing_model(folder) as partial:
        for file_name, contents in files.items():
            with (partial / file_name).open("wb") as file:
                writing.write(file, *contents)
        if len(files) > 1:
            size = sum(x.nbytes for x in tensors.values())
            index = {"metadata": {"total_size": size}, "weight_map": places}
            _write_json(partial / INDEX, json.dumps(index, indent=2))
        _write_json(partial / "config.json", config_text)
