"""Refuses to replace weights that another program wrote, which may be their only copy."""

import filecmp
import io
import pathlib
from collections.abc import Sequence

from mxfp._checkpoints import atomic
from mxfp._checkpoints.folders import VERSION_KEY
from mxfp._checkpoints.published import EXPORT_KEY
from mxfp._checkpoints.tensors import read_header

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx")


def _is_foreign(path: pathlib.Path, mark: str) -> bool:
    """Whether the file holds anything, and lacks `mark` in its metadata."""
    try:
        with io.FileIO(path) as stream:
            return bool(path.stat().st_size) and mark not in read_header(path, stream)[1]
    except FileNotFoundError:  # There is none, or another export has just moved it.
        return False
    except ValueError:
        return True


def check_file(path: pathlib.Path) -> None:
    if _is_foreign(path, VERSION_KEY):
        raise FileExistsError(
            f"{path} exists, and mxfp.save did not write it. Name another file, or pass "
            "overwrite=True to replace it."
        )


def check_folder(
    folder: pathlib.Path, copied: Sequence[pathlib.Path], present: Sequence[pathlib.Path]
) -> None:
    """`copied` and `present` are the tokenizer's files and the like, of the source and of `folder`.

    An earlier export's may be replaced, but none may be left to be taken for the new model's.
    """
    files = atomic.listing(folder) if folder.exists() else {}
    weights = sorted(name for name in files if name.endswith(_WEIGHTS))
    at_risk = list(filter(atomic.is_model_file, weights))
    if not at_risk and any(map(atomic.is_model_file, files)):
        at_risk = weights  # They would stay, but lose their config or their index.
    if name := next((name for name in at_risk if _is_foreign(files[name], EXPORT_KEY)), None):
        raise FileExistsError(
            f"{folder} holds a model that mxfp.export did not write, in {name}. Name another "
            "folder, or pass overwrite=True to replace that model."
        )
    left = sorted({path.name for path in present} - {path.name for path in copied})
    if at_risk and copied and left:
        raise FileExistsError(
            f"{folder} holds an earlier export with {left[0]}, which {copied[0].parent} lacks. "
            "Delete that file, or pass overwrite=True to keep it beside the new model."
        )
    for path in () if at_risk else copied:
        if path.name in files and not filecmp.cmp(path, files[path.name], shallow=False):
            raise FileExistsError(
                f"{folder} has another {path.name} than {path.parent}. Name another folder, or "
                "pass overwrite=True to replace that file."
            )
