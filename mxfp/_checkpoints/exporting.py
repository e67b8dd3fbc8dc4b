"""`export`: writes a folder in the layout of the compressed-tensors package."""

import dataclasses
import json
import numbers
import os
import pathlib
import shutil
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NoReturn

import jax
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints import atomic, experts, families, folders, overwriting, words, writing
from mxfp._checkpoints.activations import declare, declare_cache
from mxfp._checkpoints.configs import as_config
from mxfp._checkpoints.folders import INDEX, SINGLE
from mxfp._checkpoints.layers import Layer, is_integer, layers_of, packing_of
from mxfp._checkpoints.published import DTYPE_KEY, EXPORT_KEY
from mxfp._checkpoints.readers import READERS, Model, check
from mxfp._checkpoints.schemes import stated_settings
from mxfp._checkpoints.settings import config_of
from mxfp._checkpoints.writing import CODES, Stored
from mxfp._names import check_name
from mxfp._numerics.formats import E8M0, FormatLike, by_rows, element_of
from mxfp._numerics.layout import check_leaves, tensor_wide_scale, with_tensor_wide_scale
from mxfp._numerics.qtensor import QTensor

# The files of a model's tokenizer, preprocessor, generation and own code.
_COMPANIONS = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt",
    "*.model", "*.spm", "*.tiktoken", "tekken.json", "chat_template.*", "generation_config.json",
    "*processor_config.json", "configuration_*.py", "modeling_*.py", "tokenization_*.py",
    "*processing_*.py",
)  # fmt: skip


def _as_matrix(name: str, q: QTensor, config: Mapping[str, Any]) -> QTensor:
    """`q`, as compressed-tensors can hold it: blocked along its rows, with one tensor scale."""

    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"Cannot export {name!r}, {q}: {problem} mxfp.save takes any QTensor.")

    block = q.format.block
    if not packing_of(q.format):
        refuse(
            "an export has only e4m3 with f32 scales, mxfp8, mxfp6, mxfp4, nvfp4, and "
            "int8 or int4 with f32 scales along rows."
        )
    if not name.endswith(".weight") or q.ndim != 2:
        refuse(
            "a weight must be a matrix under a name that ends in '.weight', or a stack of them "
            "under one such as 'mlp.experts.down_proj'. Index any other stack."
        )
    if q.axis != -1 and (isinstance(block, int) or block == "row"):
        is_conv1d = families.CONV1D_LAYER.search(name.removesuffix(".weight"))
        if is_conv1d and families.includes(families.CONV1D, config):
            refuse("a Conv1D layer stays [in, out]. Quantize it along its last axis.")
        refuse("a matrix must be [out, in], with its blocks along `in`. Transpose it.")
    if isinstance(block, int) and q.shape[1] % block:
        refuse(f"its rows must be whole blocks of {block}. Use shorter ones, or 'fp8', for it.")
    if (scale := tensor_wide_scale(q)) is None:
        return q
    if len(distinct := np.unique(writing.to_host(scale))) == 1:
        return with_tensor_wide_scale(q, distinct)
    if block == "tensor" and q.axis == -1:
        return dataclasses.replace(q, format=by_rows(q.format))
    refuse("its rows have different tensor scales. Export the parts that it was joined from.")


def _integer_tensors(q: QTensor, layer: Layer) -> dict[str, Any]:
    """By the endings of their names. Codes in words are unsigned."""
    element, (rows, groups) = element_of(q.format), q.scales.shape

    def recoded(leaf: Any, shape: tuple[int, ...], dtype: Any, fn: Any) -> writing.Deferred:
        return writing.Deferred(shape, np.dtype(dtype), lambda: fn(writing.to_host(leaf)))

    def in_words(values: np.ndarray) -> np.ndarray:
        return words.as_words(values if element.has_zero_point else values.view(np.uint8) ^ 0x80)

    def in_columns(zero_points: np.ndarray) -> np.ndarray:
        return words.as_words(words.pair_nibbles(zero_points.T)).T

    tensors = {"_scale": recoded(q.scales, (rows, groups), np.float32, lambda x: x * element.unit)}
    if layer.packing == "int-quantized":
        return tensors | {"": q.values}
    if not layer.symmetric:
        shape = ceil_div(rows, 8), groups
        tensors["_zero_point"] = recoded(q.zero_points, shape, np.int32, in_columns)
    packed = recoded(q.values, (rows, ceil_div(q.values.shape[1], 4)), np.int32, in_words)
    return tensors | {"_packed": packed, "_shape": np.array(q.shape, np.int64)}


def _tensors_of(name: str, x: Any, layers: Mapping[str, Layer]) -> dict[str, Stored]:
    if not isinstance(x, QTensor):
        return {name: Stored(x, CODES[x.dtype.newbyteorder("=")])}
    if is_integer(x.format):
        own = _integer_tensors(x, layers[name])
        return {name + ending: Stored(y, CODES[y.dtype]) for ending, y in own.items()}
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


def _check_tensor(name: Any, x: Any) -> None:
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
    if isinstance(x, QTensor):
        check_leaves(x)


def _unique(pairs: Iterable[tuple[str, Any]], owner: str) -> dict[str, Any]:
    found = {}
    for name, x in pairs:
        if name in found:
            raise ValueError(f"Cannot export {name!r}: {owner} has that name. Drop it.")
        found[name] = x
    return found


def _as_matrices(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    for name, x in tensors.items():
        _check_tensor(name, x)
    return {
        name: _as_matrix(name, x, config) if isinstance(x, QTensor) else x
        for name, x in _unique(experts.unstacked(tensors, config), "a stacked expert").items()
    }


def _source(config: Any, folder: pathlib.Path) -> tuple[dict[str, Any], list[pathlib.Path]]:
    """The model's configs by their files' names, and the files that go along with it."""
    is_folder = isinstance(config, str | os.PathLike) and os.path.isdir(config)
    if config is not None and not is_folder:
        return {"config.json": as_config(config)}, []
    source = pathlib.Path(config) if is_folder else folder
    files = atomic.listing(source) if source.exists() else {}
    configs = {name: as_config(files[name]) for name in folders.CONFIGS if name in files}
    if "config.json" not in configs:
        configs["config.json"] = {} if config is None else as_config(config)  # Which raises.
    if not folder.exists() or not source.samefile(folder):
        return configs, _companions(source)
    return configs, []


def _companions(folder: pathlib.Path) -> list[pathlib.Path]:
    found = {path for pattern in _COMPANIONS for path in folder.glob(pattern)}
    return sorted(filter(pathlib.Path.is_file, found))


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
    activations: FormatLike | Literal[False] | None = None,
    readers: Collection[str] | None = None,
    max_shard_bytes: int = 5 * 10**9,
    overwrite: bool = False,
) -> None:
    """Writes a model as a compressed-tensors folder, for transformers, vLLM, SGLang and `load`.

    Nothing is rounded again. The folder's old config and weights are replaced only once all the
    new ones are written, and its other files stay.

    GPT-2's `Conv1D` layers stay [in, out], with blocks along `out`. The experts of Llama 4 and
    Qwen3-VL are [experts, in, out], and those of gpt-oss must be floats.

    `activations="fp8"` scales each token for `fp8` and `mxfp4` weights, the tensor for
    `fp8_tensor`, and 128 values for `fp8_block2d`. It means `mxfp8` for `mxfp8` and `mxfp6`, and
    floats for `nvfp4`. "fp8_tensor", "fp8_block", "mxfp8" and "mxfp4" apply to all layers. Integer
    weights take only "int8", which is by token and for `int8` weights. If the source's scheme no
    longer fits a weight, its activations stay in floats, with a warning.

    The experts of a layer must have one format, and in transformers, `mxfp4`, `mxfp6` or integer
    experts must be so in every layer. vLLM and SGLang need one format and one NVFP4 tensor scale
    for layers that read one input. They take integers by row or in groups of 32, 64 or 128, and
    routers, embeddings and `Conv1D` layers only in floats.

    In transformers, a mix of formats or a model with quantized activations stays packed until its
    first call. Its MX and NVFP4 weights run only in bf16, so the config says so, with a warning.
    What transformers cannot keep packed, such as ViT or a tied embedding, takes no mix, and its
    activations stay in floats.

    Args:
      folder: it is made if it does not exist.
      tensors: a flat dict, as `load` gives. A QTensor is a matrix [out, in] under `...weight`, or
        a stack [experts, out, in] under a name such as `...experts.gate_up_proj`. It is in fp8 (by
        tensor, row or block), `mxfp8`, `mxfp6`, `mxfp4`, `nvfp4`, `int8` or `int4`. Formats may be
        mixed. Only square blocks may be partial.
      config: the model's Hugging Face config: a dict, a config object, a `config.json` or its
        folder. A folder's tokenizer, preprocessor and generation files are copied. By default,
        the config in `folder`, if any.
      activations: the format in which a reader quantizes each packed layer's input, on each call.
        "fp8" has the blocks that go with the layer's weight. False leaves them in floats. By
        default, they are as `config` and the static scales in `tensors` say.
      readers: those of "transformers", "vllm" and "sglang" that must be able to read it, or else
        a ValueError says why not. By default transformers must, and the others get a warning.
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
    readers = [readers] if isinstance(readers, str) else readers
    for reader in readers or ():
        check_name("reader", str(reader).lower(), [name.lower() for name in READERS])
    configs, companions = _source(config, folder)
    if not overwrite:
        overwriting.check_folder(folder, companions, _companions(folder))
    config, settings = configs["config.json"], stated_settings(configs)[1]
    settings = settings if isinstance(settings, Mapping) else {}
    tensors, cache = declare_cache(_as_matrices(tensors, config), settings)
    tensors, layers = declare(tensors, layers_of(tensors), settings, activations)
    files, named = {}, {f"{layer.name}.weight": layer for layer in layers}
    for file_name, shard in _shards(tensors, max_shard_bytes).items():
        stored = [pair for name, x in shard.items() for pair in _tensors_of(name, x, named).items()]
        dtypes = {DTYPE_KEY + n: str(x.dtype) for n, x in shard.items() if isinstance(x, QTensor)}
        files[file_name] = stored, {"format": "pt", EXPORT_KEY: "1"} | dtypes
    places = _unique(
        ((name, file) for file, (stored, _) in files.items() for name, _ in stored),
        "a weight's scale",
    )
    check(Model(layers, config), readers)
    config_text = json.dumps(config_of(Model(layers, config), cache), indent=2)
    with atomic.replacing_model(folder) as partial:
        for file_name, (stored, metadata) in files.items():
            with (partial / file_name).open("wb") as file:
                writing.write(file, dict(stored), metadata)
        if len(files) > 1:
            size = sum(x.nbytes for stored, _ in files.values() for _, x in stored)
            index = {"metadata": {"total_size": size}, "weight_map": places}
            _write_json(partial / INDEX, json.dumps(index, indent=2))
        for path in companions:
            with path.open("rb") as original, (partial / path.name).open("wb") as file:
                shutil.copyfileobj(original, file)
                writing.flush(file)
        _write_json(partial / "config.json", config_text)
