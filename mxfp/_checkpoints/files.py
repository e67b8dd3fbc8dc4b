"""`save` and `load`."""

import json
import os
import pathlib
from typing import Any

from mxfp._checkpoints import atomic, folders, overwriting, placing, published, trees, writing
from mxfp._checkpoints.folders import VERSION_KEY
from mxfp._checkpoints.tensors import parse_json, refuse

_TREE_KEY = "mxfp.tree"


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False) -> None:
    """Writes nested dicts, lists and tuples of arrays, QTensors, KVCaches, KVPages and scalars.

    The file is safetensors, and `load` gives back the same bits. The old file stays whole until the
    new one is. Arrays may be sharded over this process's devices; to save from several processes,
    use Orbax. The tree may be 100 levels deep, and may hold no stack of caches. The name must not
    end in `.json`. A file that `save` did not write is replaced only with `overwrite=True`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.safetensors")
    ...     mxfp.save(path, {"w": mxfp.quantize(jnp.ones((4, 64)), "mxfp4"), "step": 3})
    ...     mxfp.load(path)["w"]
    QTensor(mxfp4, float32[4,64], axis=-1)
    """
    path, tensors = pathlib.Path(path).resolve(), dict[str, writing.Stored]()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}. Name a file, in a folder that exists.")
    if path.name.endswith(".json"):
        raise ValueError(f"Cannot save to {path}: load takes such a file for an index. Rename it.")
    if not overwrite:
        overwriting.check_file(path)
    structure = json.dumps({"tree": trees.describe(tree, "", tensors)})
    with atomic.replacing_file(path) as file:
        writing.write(file, tensors, {VERSION_KEY: str(trees.VERSION), _TREE_KEY: structure})


def load(path: str | os.PathLike[str], shardings: placing.Shardings | None = None) -> Any:
    """Reads what `save` wrote, or a Hugging Face checkpoint, one tensor at a time.

    A checkpoint in a quantization scheme that is not known raises a ValueError that names it. The
    scheme is read from `config.json` or its `text_config`, or else from `hf_quant_config.json`,
    `params.json`, `quantize_config.json` or `quant_config.json`. A tensor that the index does not
    list is ignored.

    Without a config, any scheme but the integers is recognized by its tensors. These are refused:

    - integers of other widths than 4 and 8 bits, 8 bits with zero points, and scattered groups;
    - bitsandbytes, MLX, and the layouts of single kernels, such as Marlin and AWQ's `gemv`;
    - weights that need a further step: sparsity, ModelOpt's `pre_quant_scale`, ComfyUI's files, and
      rotations that are not folded in;
    - a folder that is not one whole model. Name a file to load just that one.

    Args:
      path: a safetensors file, an index of shards, or a folder that holds one.
      shardings: `shardings(name, shape)` gives each tensor's Sharding, or None for the default
        device. A QTensor's shape is its logical one, and a saved tree's names are paths such as
        "layers/0/w". Each process reads only its own shards.

    Returns:
      The saved tree. For a checkpoint, a flat dict, in which a quantized matrix [out, in] is a
      QTensor under `...weight`, still packed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mxfp.save(f"{folder}/model.safetensors", {"w": [mxfp.quantize(jnp.ones(64))]})
    ...     mxfp.load(folder)
    {'w': [QTensor(mxfp8, float32[64], axis=-1)]}
    """
    if shardings is not None and not callable(shardings):
        raise TypeError(
            f"shardings is a {type(shardings).__name__}, but must be a function. "
            "Pass one such as lambda name, shape: sharding."
        )
    with folders.opened(pathlib.Path(path)) as checkpoint:
        path, metadata = checkpoint.path, checkpoint.metadata
        if VERSION_KEY not in metadata:
            return {
                name: placing.read(name, x, placing.sharding_for(shardings, name, x.shape))
                for name, x in published.assemble(checkpoint).items()
            }
        if (version := metadata[VERSION_KEY]) != str(trees.VERSION):
            problem = (
                f"the file is in version {version} of the format, and this is {trees.VERSION}."
            )
            refuse(path, next(iter(checkpoint.entries), ""), f"{problem} Upgrade mxfp-jax.")
        structure = parse_json(metadata.get(_TREE_KEY, ""), f"The metadata of {path} is damaged")
        return trees.rebuild(structure.get("tree"), "", checkpoint, shardings)
