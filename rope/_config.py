"""Reads a Hugging Face config, in any of its spellings, into `Rope`'s arguments."""

import dataclasses
import json
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

from mxfp._numerics.formats import check_name
from mxfp.rope import _schemes
from mxfp.rope._families import FAMILIES, FULL, UNKNOWN, Config, Family
from mxfp.rope._schemes import Scheme, check_positive

Arguments = tuple[int, float, str, Scheme | None, str | None]

_SCHEMES: dict[str, type[Scheme]] = {
    "default": Scheme,
    "linear": _schemes.Linear,
    "dynamic": _schemes.Dynamic,
    "llama3": _schemes.Llama3,
    "yarn": _schemes.Yarn,
    "longrope": _schemes.LongRope,
    "proportional": _schemes.Proportional,
}
_OLD_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
_UNSUPPORTED = {
    "mrope_section": "positions along several axes. For text alone, remove the key",
    "xdrope_section": "positions along several axes. Build a Rope by hand",
    "alpha": "another theta. Build a Rope with theta * alpha ** (dim / (dim - 2))",
    "short_mscale": "an amplitude that depends on the length. Build a Rope by hand",
    "long_mscale": "an amplitude that depends on the length. Build a Rope by hand",
}
_KNOWN_KEYS = {"type", "rope_type", "rope_theta"} | {
    field.name for scheme in _SCHEMES.values() for field in dataclasses.fields(scheme)
}
_ORIGINAL, _MAXIMUM = "original_max_position_embeddings", "max_position_embeddings"


def _load(config: Any) -> Mapping[str, Any]:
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


def _without_nulls(config: Mapping[str, Any]) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _text_config(config: Any) -> Config:
    config = _without_nulls(_load(config))
    if "text_config" in config:
        return {"model_type": config.get("model_type")} | _text_config(config["text_config"])
    return {new: config[old] for old, new in _OLD_NAMES.items() if old in config} | config


def _number(config: Config, key: str) -> float:
    if key not in config:
        raise ValueError(
            f"The config has no {key!r}, which its RoPE needs. Add it, or pass the config "
            "object from transformers, which fills in the model's defaults."
        )
    check_positive(key, config[key])
    return config[key]


def _parameters_by_layer(config: Config, family: Family) -> Mapping[Any, Any]:
    """The RoPE parameters of each layer type, or of None if all layers share them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ValueError(f"The config's RoPE parameters are {given!r}, not a dict. Correct them.")
    if any(isinstance(value, Mapping) for value in given.values()):
        return {k: v for k, v in given.items() if isinstance(v, Mapping | None)}
    flat = _without_nulls(given)
    return family.by_layer(config, flat) if family.by_layer else {None: flat}


def _head_dim(config: Config, family: Family, layer_type: str | None) -> float:
    overrides, types = config.get("per_layer_config"), config.get("layer_types", [])
    for index, override in (overrides or {}).items():
        if "head_dim" in override and types[int(index)] == layer_type:
            return _number(override, "head_dim")
    if layer_type == FULL and overrides is None and "global_head_dim" in config:
        return _number(config, "global_head_dim")
    if "head_dim" in config:
        return _number(config, "head_dim")
    if family.head_dim:
        return family.head_dim
    return _number(config, "hidden_size") // _number(config, "num_attention_heads")


def _scheme_name(config: Config, parameters: Config) -> str:
    for key, meaning in _UNSUPPORTED.items():
        if key in parameters:
            raise ValueError(
                f"The config's {key}={parameters[key]!r} is not supported: it asks for {meaning}."
            )
    if "factor" in parameters and not parameters.keys() & {"rope_type", "type"}:
        raise ValueError(
            f"The config's RoPE has a factor, but no scheme: {parameters}. Add a rope_type."
        )
    name = parameters.get("rope_type", parameters.get("type", "default"))
    if name == "su" or (name == "yarn" and config["model_type"] == "phi3"):
        return "longrope"
    check_name("RoPE scheme", name, _SCHEMES)
    return str(name)


def _scaling(name: str, values: Config, latent: bool) -> Scheme | None:
    """`values` holds the RoPE parameters, over what the top level adds to them."""
    if name in ("yarn", "longrope") and "factor" not in values:
        values["factor"] = _number(values, _MAXIMUM) / _number(values, _ORIGINAL)
    for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
        if values.get(key) == 0:  # transformers reads these as absent.
            del values[key]
    fields = dataclasses.fields(_SCHEMES[name])
    for field in fields:
        is_needed = field.default is dataclasses.MISSING or name == "llama3"
        if is_needed and field.name not in values:
            _number(values, field.name)
    scheme = _SCHEMES[name](**{f.name: values[f.name] for f in fields if f.name in values})
    if isinstance(scheme, _schemes.Yarn) and scheme.mscale_all_dim and not latent:
        # Only latent attention scales its softmax.
        amplitude = scheme.amplitude
        return dataclasses.replace(
            scheme, attention_factor=amplitude, mscale=None, mscale_all_dim=None
        )
    return None if name == "default" else scheme


def _read_layer(
    config: Config, family: Family, layer_type: str | None, parameters: Config, layout: str
) -> Arguments:
    parameters = _without_nulls(parameters)
    name = _scheme_name(config, parameters)
    defaults = {"rope_theta": family.theta, "partial_rotary_factor": family.fraction or 1.0}
    latent = family.latent or (family is UNKNOWN and "qk_rope_head_dim" in config)
    if latent:
        head_dim = _number({"qk_rope_head_dim": 64} | config, "qk_rope_head_dim")
    else:
        head_dim = _head_dim(config, family, layer_type)
    if "rotary_dim" in config and ("rotary_dim" in family.defaults or family is UNKNOWN):
        # The half keeps the product below from falling short of a whole number.
        defaults["partial_rotary_factor"] = (_number(config, "rotary_dim") + 0.5) / head_dim
    values = defaults | {key: config[key] for key in defaults if key in config}
    values |= _without_nulls({_ORIGINAL: config.get(_MAXIMUM)}) | parameters
    outermost = (_MAXIMUM, _ORIGINAL) if layer_type is None else (_MAXIMUM,)
    values |= {key: config[key] for key in outermost if key in config}

    is_whole = latent or name == "proportional" or (name == "default" and not family.fraction)
    dim = int(head_dim * (1 if is_whole else _number(values, "partial_rotary_factor")))
    partial = "last" if latent else "first" if dim < head_dim else None
    return (
        dim,
        float(_number(values, "rope_theta")),
        layout,
        _scaling(name, values, latent),
        partial,
    )


def _check_layer_type(config: Config, layer_type: str) -> None:
    types = config.get("layer_types") or [layer_type]
    check_name("layer type", layer_type, dict.fromkeys(types))
    flags = zip(config.get("layer_types", ()), config.get("no_rope_layers", ()), strict=False)
    if {rotates for name, rotates in flags if name == layer_type} == {0}:
        raise ValueError(f"This model's {layer_type} layers have no RoPE. Do not rotate in them.")


def read(source: Any, layer_type: str | None, layout: str | None) -> Arguments:
    config = {"model_type": None} | _text_config(source)
    family = FAMILIES.get(str(config["model_type"]).removesuffix("_text"), UNKNOWN)
    config = _without_nulls(family.defaults) | config
    if config.get("alibi"):
        raise ValueError("The config has alibi=True, so the model has no RoPE. Do not rotate.")
    if "rope_interleave" in family.defaults and not config["rope_interleave"]:
        layout = layout or "half"
    if not (layout := layout or family.layout):
        raise ValueError(
            f"model_type {config['model_type']!r} is unknown, and a config does not say which "
            "channels are paired. Pass layout='half' (as rotate_half does), 'interleaved' "
            "(neighbours) or 'interleaved_to_half'."
        )
    by_layer = _parameters_by_layer(config, family)
    if layer_type is not None and None in by_layer:
        _check_layer_type(config, layer_type)
    elif layer_type is not None:
        check_name("layer type", layer_type, by_layer)
        by_layer = {layer_type: by_layer[layer_type]}
    if (
        unknown := {key for p in by_layer.values() for key in p or ()}
        - _KNOWN_KEYS
        - _UNSUPPORTED.keys()
    ):
        warnings.warn(
            f"Rope does not apply the config's {', '.join(sorted(unknown))}. If the model uses "
            "that, as some do to scale their queries, apply it yourself.",
            stacklevel=3,
        )
    found = {
        None if parameters is None else _read_layer(config, family, name, parameters, layout)
        for name, parameters in by_layer.items()
    }
    found -= {None} if layer_type is None else set()
    if len(found) > 1:
        raise ValueError(
            f"This model's layers differ in their RoPE. Pass layer_type=, one of {list(by_layer)}."
        )
    if (arguments := found.pop()) is None:
        raise ValueError(f"This model's {layer_type} layers have no RoPE. Do not rotate in them.")
    return arguments
