"""Replaces a file, or a folder's model, so that a reader gets the old one or the new, whole.

Both are first written under a hidden name. One rename then commits a file. A model is several
files, so one rename commits them as a pending folder, out of which they are moved into place.
`listing` sees a folder as it will be once that is done, and the next export finishes the job.
`config.json` moves last, so until then other programs find no config, and never a mixed model.
A failed write removes what it wrote, and raises an OSError that names the path.
"""

import contextlib
import glob
import json
import os
import pathlib
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from mxfp._checkpoints.writing import flush

_PENDING, _MANIFEST = ".export.pending", "files.json"
_MODEL_FILE = re.compile(
    r"(hf_quant_|quantize_|quant_)?config\.json|"
    r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def is_model_file(name: str) -> bool:
    """Whether an export replaces or removes a file of this name."""
    return bool(_MODEL_FILE.fullmatch(name))


@contextlib.contextmanager
def _locked(path: pathlib.Path, wait: bool = True) -> Iterator[bool]:
    """Says whether it holds a lock on `path`. The system releases it if this process dies."""
    if sys.platform == "win32":  # It refuses to delete what is open, which protects as well.
        yield True
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        except OSError:  # Another writer has it, or the file system has no locks.
            is_held = False
        yield is_held
    finally:
        os.close(descriptor)


def _remove(path: pathlib.Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _partial(folder: pathlib.Path, name: str, is_folder: bool) -> Iterator[pathlib.Path]:
    """An empty hidden file or folder. Those that killed writers of `name` left are removed."""
    prefix = f".{name[:48]}."
    path = folder / f"{prefix}{uuid.uuid4().hex}.partial"
    with contextlib.ExitStack() as stack:
        with _locked(folder):  # Or another writer could take `path` for a leftover.
            for old in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.partial"):
                # It may have been committed since, or be another user's.
                tolerated = contextlib.suppress(FileNotFoundError, PermissionError)
                with tolerated, _locked(old, wait=False) as is_abandoned:
                    if is_abandoned:
                        _remove(old)
            (path.mkdir if is_folder else path.touch)()
            stack.callback(_remove, path)
            stack.enter_context(_locked(path))
        yield path


@contextlib.contextmanager
def _naming(path: pathlib.Path) -> Iterator[None]:
    """A failed write names no file, or a hidden one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def replacing_file(path: pathlib.Path) -> Iterator[BinaryIO]:
    with _naming(path), _partial(path.parent, path.name, is_folder=False) as partial:
        with partial.open("wb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)


def _pending_names(folder: pathlib.Path) -> list[str] | None:
    try:
        return json.loads((folder / _PENDING / _MANIFEST).read_bytes())
    except FileNotFoundError:
        return None


def _finish(folder: pathlib.Path) -> None:
    """Moves a pending model into place. It can be interrupted and run again."""
    pending = folder / _PENDING
    if (names := _pending_names(folder)) is not None:
        # Without a config, no other program takes a mix of old and new files for a model.
        if (pending / "config.json").exists():
            (folder / "config.json").unlink(missing_ok=True)
        for path in list(folder.iterdir()):
            if is_model_file(path.name) and path.name not in names:
                path.unlink()
        for name in sorted(names, key="config.json".__eq__):
            if (pending / name).exists():
                (pending / name).replace(folder / name)
    _remove(pending)


@contextlib.contextmanager
def replacing_model(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """A folder to write in. Its files replace the config and the weights of `folder`."""
    with _naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _partial(folder, "export", is_folder=True) as partial:
            yield partial
            names = os.listdir(partial)
            with (partial / _MANIFEST).open("wb") as file:
                file.write(json.dumps(names).encode())
                flush(file)
            with _locked(folder):
                _finish(folder)
                partial.replace(folder / _PENDING)
                _finish(folder)


def listing(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Where each file of `folder` is, counting a pending model as in place."""
    names, paths = _pending_names(folder), {path.name: path for path in folder.iterdir()}
    if names is None:
        return paths
    pending = {name: folder / _PENDING / name for name in names}
    others = {name: path for name, path in paths.items() if not is_model_file(name)}
    return others | {name: p if p.exists() else folder / name for name, p in pending.items()}


def version(folder: pathlib.Path) -> object:
    """A value that changes whenever an export changes the model in `folder`."""

    def identity(path: pathlib.Path) -> object:
        try:
            status = path.lstat()
        except FileNotFoundError:
            return object()
        return path, status.st_ino, status.st_mtime_ns

    return {identity(path) for name, path in listing(folder).items() if is_model_file(name)}
