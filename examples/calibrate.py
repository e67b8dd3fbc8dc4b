"""Calibrates a Llama-family model on a text file, and exports it for transformers and vLLM."""

import argparse
import functools
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import mxfp

if __package__:
    from . import llama
else:  # It runs as a script.
    import llama

CHOOSING_WINDOWS = 4  # The choice of formats takes a backward pass, and needs little data.
CHARACTERS_PER_TOKEN = 16  # More than any text needs, so the rest of a long file is not read.


def read_windows(path: pathlib.Path, tokenizer: Any, length: int, count: int) -> np.ndarray:
    """The first `count` windows of the text, or as many as it has."""
    with path.open(encoding="utf-8") as file:
        text = file.read(CHARACTERS_PER_TOKEN * length * count)
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    return tokens[: min(count, len(tokens) // length) * length].reshape(-1, length)


def calibrate_and_export(
    source: pathlib.Path,
    folder: pathlib.Path,
    windows: np.ndarray,
    formats: Sequence[str | None],
    bits: float | None,
    overwrite: bool,
) -> None:
    """Writes the model of `source` to `folder`, with the layers' matrices calibrated."""
    logits, matrices, others = llama.load_as_function(source, llama.default_dtype())
    batches = [(others, window[None]) for window in windows]

    def loss(matrices: Any, others: Any, tokens: jax.Array) -> jax.Array:
        return llama.next_token_loss(functools.partial(logits, matrices, others), tokens)

    def export(folder: pathlib.Path | str, packed: dict[str, Any]) -> None:
        mxfp.export(folder, packed | others, config=source, overwrite=overwrite)

    rules: Any = formats[0]
    if bits is not None:
        rules = mxfp.choose_rules(loss, matrices, batches[:CHOOSING_WINDOWS], formats, bits=bits)
    # Plain rounding is quick, so a trial with it meets any refusal before the long calibration.
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as trial:
        export(trial, mxfp.quantize_params(logits, matrices, *batches[0], format=rules))
    export(folder, mxfp.calibrate(logits, matrices, batches, format=rules))


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("text", type=pathlib.Path, help="UTF-8, of the kind that it will serve")
    parser.add_argument("folder", type=pathlib.Path, help="where to write the model")
    parser.add_argument("--formats", nargs="+", default=["nvfp4"], choices=llama.WEIGHT_FORMATS)
    parser.add_argument("--bits", type=float, help="the mean for a value, if formats are mixed")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=64, help="the most to calibrate on")
    parser.add_argument("--held-out", type=int, default=8, help="windows for the perplexity")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in the folder")
    arguments = parser.parse_args()
    for flag, least in {"length": 2, "windows": 1, "held_out": 1}.items():
        if (value := getattr(arguments, flag)) < least:
            parser.error(f"--{flag.replace('_', '-')} is {value}: pass {least} or more")
    if (len(set(arguments.formats)) > 1) != (arguments.bits is not None):
        parser.error("pass one format, or several --formats and the --bits that they may take")
    if set(arguments.formats) == {"none"}:
        parser.error("--formats none would pack nothing: name a format")
    return parser, arguments


def main() -> None:
    parser, arguments = parse_arguments()
    folder, length, held_out = arguments.folder, arguments.length, arguments.held_out

    def measure(name: str, folder: pathlib.Path, text: np.ndarray) -> None:
        perplexity = llama.perplexity(llama.load(folder, llama.default_dtype()), text, length)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        print(f"{name}: perplexity {perplexity:.3f}, {size / 1e6:.0f} MB", flush=True)

    try:
        source = llama.download(arguments.model)
        if folder.exists() and folder.samefile(source):
            parser.error(f"{folder} holds the model itself: name another folder")
        if folder.exists() and any(folder.iterdir()) and not arguments.overwrite:
            parser.error(f"{folder} is not empty: name another folder, or pass --overwrite")
        tokenizer = llama.load_tokenizer(source)
        windows = read_windows(arguments.text, tokenizer, length, arguments.windows + held_out)
        if len(windows) <= held_out:
            parser.error(
                f"{arguments.text} has {len(windows)} windows of {length} tokens, and needs more "
                f"than the {held_out} that are held out: pass more text, or a smaller --length"
            )
        seen, unseen = windows[:-held_out], windows[-held_out:].ravel()
        print(f"{seen.size} tokens to calibrate on, and {unseen.size} held out", flush=True)
        measure("before", source, unseen)
        formats = [None if format == "none" else format for format in arguments.formats]
        calibrate_and_export(source, folder, seen, formats, arguments.bits, arguments.overwrite)
    except (OSError, ValueError) as error:
        parser.error(f"cannot calibrate {arguments.model}: {error}")
    measure("after", folder, unseen)


if __name__ == "__main__":
    main()
