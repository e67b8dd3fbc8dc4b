"""Writes an export's `quantization_config`."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from mxfp._checkpoints import readers, targets
from mxfp._checkpoints.layers import Layer, arguments_of
from mxfp._checkpoints.readers import Model
from mxfp._checkpoints.schemes import SETTINGS_KEYS
from mxfp._numerics.formats import FORMATS


def _scheme(layer: Layer) -> str | None:
    """A group without its targets, as JSON."""
    if layer.format is None:
        return None
    weights = {**arguments_of(layer.format), "symmetric": layer.symmetric}
    scheme = {"format": layer.packing, "weights": weights}
    sides = {"input_activations": layer.inputs, "output_activations": layer.outputs}
    return json.dumps(scheme | {key: side for key, side in sides.items() if side})


def _groups_and_ignored(model: Model) -> tuple[list[dict[str, Any]], list[str]]:
    found = targets.patterns({x.name: (x.is_expert, _scheme(x)) for x in model.layers})
    groups, ignored = [], []
    for (is_expert, scheme), patterns in found.items():
        if scheme is None:
            ignored += patterns
            continue
        # transformers takes the first group whose patterns say "experts" for the routed ones, and
        # the first whose patterns do not for the rest.
        patterns = patterns if is_expert else [p.replace("experts", "expert[s]") for p in patterns]
        groups.append({"targets": patterns} | json.loads(scheme))
    if (experts := model.fused_experts) and not any(layer.format for layer in experts):
        # Only its decoder of fp8 lets floats through. Readers ignore this group's targets.
        scheme = _scheme(experts[0]._replace(format=FORMATS["fp8"]))
        groups.append({"targets": found[True, None]} | json.loads(str(scheme)))
    # A head that is tied to the embedding has no tensor, but vLLM looks for it all the same.
    is_tied = not any(layer.name.endswith("lm_head") for layer in model.layers)
    return groups, ignored + ["lm_head"] * is_tied


def _without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in SETTINGS_KEYS}
    if isinstance(text := config.get("text_config"), Mapping):
        config["text_config"] = _without_settings(text)
    return config


def _needs_bfloat16(layer: Layer) -> bool:
    return layer.format is not None and layer.format.scale != "f32"


def _in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    inner = {k: v for k, v in config.items() if isinstance(v, Mapping) and "model_type" in v}
    dtypes = dict.fromkeys(config.keys() & {"torch_dtype"} | {"dtype"}, "bfloat16")
    return {**config, **dtypes, **{key: _in_bfloat16(part) for key, part in inner.items()}}


def config_of(model: Model, cache: Mapping[str, Any]) -> dict[str, Any]:
    """The model's config, with how its layers and `cache` are quantized now."""
    config = _without_settings(model.config)
    if not (model.packed or any(cache.values())):
        return config
    groups, ignored = _groups_and_ignored(model)
    packings = {group["format"] for group in groups} or {"dense"}
    groups += cache.get("config_groups", {}).values()
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        **cache,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }
    has_activations = any(cache.values()) or any(x.inputs or x.outputs for x in model.dense)
    dtype = config.get("dtype") or config.get("torch_dtype")
    if readers.should_unpack(model, has_activations):
        settings["dequantize"] = True
    elif "model_type" in config and dtype != "bfloat16" and any(map(_needs_bfloat16, model.dense)):
        warnings.warn(
            f"The export's config has the dtype bfloat16 in place of {dtype}, since transformers "
            "decodes these MX or NVFP4 weights into no other. To keep the dtype, use one format, "
            "and no activations.",
            stacklevel=3,
        )
        config = _in_bfloat16(config)
    return config | {"quantization_config": settings}
