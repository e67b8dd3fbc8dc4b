"""Hugging Face configs, in any of the forms in which users hold them."""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any


def as_config(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        path = pathlib.Path(config)
        path = path / "config.json" if path.is_dir() else path
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no file {str(path)!r}. Pass a config.json or its folder; "
                "download a hub model's with huggingface_hub.hf_hub_download."
            )
        try:
            config = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON ({error}). Pass a config.json.") from error
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    elif not isinstance(config, Mapping) and hasattr(config, "__dict__"):
        config = vars(config)
    if not isinstance(config, Mapping):
        raise TypeError(
            f"The config is a {type(config).__name__}, not a table of settings. "
            "Pass a dict, a config object, a config.json or its folder."
        )
    return config
