"""Reads a Hugging Face config, in any of its spellings, into `Rope`'s arguments."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from mxfp._checkpoints.configs import as_config
from mxfp._names import check_name
from mxfp.rope import _schemes
from mxfp.rope._families import FAMILIES, FULL, UNKNOWN, Config, Family
from mxfp.rope._schemes import Scheme, check_positive
from mxfp.rope._unapplied import unapplied


class Arguments(NamedTuple):
    dim: int
    theta: float
    layout: str
    scaling: Scheme | None
    partial: str | None
    mrope_section: Any
    mrope_interleaved: bool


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
    "xdrope_section": "positions along several axes. Build a Rope by hand",
    "alpha": "another theta. Build a Rope with theta * alpha ** (dim / (dim - 2))",
    "short_mscale": "an amplitude that depends on the length. Build a Rope by hand",
    "long_mscale": "an amplitude that depends on the length. Build a Rope by hand",
}
_BESIDE_THE_SCHEME = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_WITHOUT_ROPE = ("alibi", "use_alibi", "mla_use_nope")
# Settings that leave a rotation of text as it is: of a tower, of the layers without one, of scores.
_OTHER_ROTATIONS = re.compile(r"vision|visual|audio|(no_rope|nope)_layer|scaling_beta")
_ORIGINAL, _MAXIMUM = "original_max_position_embeddings", "max_position_embeddings"


def _without_nulls(config: Mapping[str, Any]) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _text_config(config: Any) -> Config:
    config = _without_nulls(as_config(config))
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


def _split_by_layer(config: Config, family: Family, given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"The config's RoPE parameters are {given!r}, not a dict. Correct them.")
    if any(isinstance(value, Mapping) for value in given.values()):
        return {k: v for k, v in given.items() if isinstance(v, Mapping | None)}
    flat = _without_nulls(given)
    return family.by_layer(config, flat) if family.by_layer else {None: flat}


def _parameters_by_layer(config: Config, family: Family, newer: Any) -> Mapping[Any, Any]:
    """The RoPE parameters of each layer type, or of None if all layers share them.

    `rope_scaling` gives the scheme. Users add it to configs that have theta in the `newer` table.
    """
    older = config.get("rope_scaling")
    by_layer = _split_by_layer(config, family, older or config.get("rope_parameters") or {})
    if not (older and newer):
        return by_layer
    bases, merged = _split_by_layer(config, family, newer), {}
    for layer in bases if None in by_layer else by_layer:
        own, base = by_layer.get(layer, by_layer.get(None)), bases.get(layer, bases.get(None)) or {}
        stated = _without_nulls(older.get(layer) or older)
        kept = _BESIDE_THE_SCHEME - stated.keys()
        merged[layer] = own if own is None else {**own, **{k: base[k] for k in kept & base.keys()}}
    return merged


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


def _current_name(config: Config, name: Any) -> Any:
    is_longrope = name == "su" or (name == "yarn" and config["model_type"] == "phi3")
    return "longrope" if is_longrope else "default" if name == "mrope" else name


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
    name = _current_name(config, parameters.get("rope_type", parameters.get("type", "default")))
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


def _axes(config: Config, family: Family, parameters: Config) -> tuple[Any, bool]:
    """`mrope_section` and `mrope_interleaved`."""
    sections = parameters.get("mrope_section", family.sections)
    if sections is not None and str(config["model_type"]).startswith(("ernie", "hunyuan")):
        raise ValueError(
            f"The config's mrope_section={sections!r} is not supported: this model shares out its "
            "channels in a way of its own. For text alone, remove the key."
        )
    is_asked = sections is not None and bool(parameters.get("mrope_interleaved"))
    sections = tuple(sections) if isinstance(sections, list) else sections
    return sections, family.interleaves if family.sections else is_asked


def _read_layer(
    config: Config, family: Family, layer_type: str | None, parameters: Config, layout: str
) -> tuple[Arguments, Config]:
    """The arguments of a layer's `Rope`, and the settings that they carry out."""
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
    theta, scaling = float(_number(values, "rope_theta")), _scaling(name, values, latent)
    fields = [field.name for field in dataclasses.fields(_SCHEMES[name])]
    in_force: Config = {"factor": 1, "attention_factor": 1, "partial_rotary_factor": 1}
    fields += [_MAXIMUM, _ORIGINAL] + ["partial_rotary_factor"] * (latent or not is_whole)
    in_force |= {key: values[key] for key in ("rope_theta", *fields) if key in values}
    in_force |= {"rotary_dim": dim, "rope_interleave": layout != "half"}
    in_force |= {
        key: parameters[key]
        for key in ("rope_type", "type")
        if _current_name(config, parameters.get(key)) == name
    }
    sections, interleaved = _axes(config, family, parameters)
    in_force |= {"mrope_section": parameters.get("mrope_section"), "mrope_interleaved": interleaved}
    return Arguments(dim, theta, layout, scaling, partial, sections, interleaved), in_force


def _check_layer_type(config: Config, layer_type: str) -> None:
    types = config.get("layer_types") or [layer_type]
    check_name("layer type", layer_type, dict.fromkeys(types))
    flags = zip(config.get("layer_types", ()), config.get("no_rope_layers", ()), strict=False)
    if {rotates for name, rotates in flags if name == layer_type} == {0}:
        raise ValueError(f"This model's {layer_type} layers have no RoPE. Do not rotate in them.")


def _check_unapplied(
    source: Mapping[str, Any],
    config: Config,
    family: Family,
    layer_type: str | None,
    in_force: list[Config],
) -> None:
    moot = []
    flags = zip_longest(config.get("layer_types", ()), config.get("no_rope_layers", ()))
    if "no_rope_layers" in config and all(
        rotates != 0 for name, rotates in flags if layer_type is None or name in (None, layer_type)
    ):
        moot += ["no_rope_layers", "no_rope_layer_interval"]
    if source.get("text_config") is not None:
        source = {**source, "text_config": as_config(source["text_config"])}
    default = family.defaults.get("rope_parameters")
    if default and config["rope_parameters"] is default and not config.get("rope_scaling"):
        source = {**source, "rope_parameters": default}
    paths = unapplied(source, [*in_force, {"rope_type": "default", "type": "default"}], moot)
    # A known model is tested to rotate as transformers does, whatever else its config holds.
    if family is UNKNOWN and (doubts := [p for p in paths if not _OTHER_ROTATIONS.search(p)]):
        raise ValueError(
            f"Rope does not apply the config's {', '.join(doubts)}, which may change the rotation "
            f"of the unknown model_type {config['model_type']!r}. Build a Rope by hand, or pass a "
            "dict without that."
        )
    if paths:
        warnings.warn(
            f"Rope does not apply the config's {', '.join(paths)}. If the model uses "
            "that, as some do to scale their queries, apply it yourself.",
            stacklevel=4,
        )


def read(source: Any, layer_type: str | None, layout: str | None) -> Arguments:
    source = as_config(source)
    config = {"model_type": None} | _text_config(source)
    newer = config.get("rope_parameters")
    family = FAMILIES.get(str(config["model_type"]).removesuffix("_text"), UNKNOWN)
    config = _without_nulls(family.defaults) | config
    if key := next(filter(config.get, _WITHOUT_ROPE), None):
        raise ValueError(f"The config has {key}=True, so the model has no RoPE. Do not rotate.")
    if "rope_interleave" in family.defaults and not config["rope_interleave"]:
        layout = layout or "half"
    if not (layout := layout or family.layout):
        raise ValueError(
            f"model_type {config['model_type']!r} is unknown, and a config does not say which "
            "channels are paired. Pass layout='half' (as rotate_half does), 'interleaved' "
            "(neighbours) or 'interleaved_to_half'."
        )
    by_layer = every_layer = _parameters_by_layer(config, family, newer)
    if layer_type is not None and None in by_layer:
        _check_layer_type(config, layer_type)
    elif layer_type is not None:
        check_name("layer type", layer_type, by_layer)
        by_layer = {layer_type: by_layer[layer_type]}
    layers = {
        name: _read_layer(config, family, name, parameters, layout)
        for name, parameters in by_layer.items()
        if parameters is not None
    }
    found = {layers[name][0] if name in layers else None for name in by_layer}
    found -= {None} if layer_type is None else set()
    if len(found) > 1:
        raise ValueError(
            f"This model's layers differ in their RoPE. Pass layer_type=, one of {list(by_layer)}."
        )
    if (arguments := found.pop()) is None:
        raise ValueError(f"This model's {layer_type} layers have no RoPE. Do not rotate in them.")
    in_force = [settings for _, settings in layers.values()]
    in_force += [  # The layer types that were not asked for have Ropes of their own.
        {"rope_theta": config.get("rope_theta")} | p
        for name, p in every_layer.items()
        if name not in layers and p is not None
    ]
    _check_unapplied(source, config, family, layer_type, in_force)
    return arguments
