"""The schemes of activations and caches: those that a checkpoint had, and those that are asked for.

A static scheme is told by its scales, which are among the tensors, and a dynamic one by the config.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from mxfp._checkpoints import writing
from mxfp._checkpoints.layers import Arguments, Layer, arguments_of, describes
from mxfp._checkpoints.schemes import method_of
from mxfp._numerics.formats import FORMATS, Format, FormatLike, as_format

ACTIVATIONS = ("fp8", "fp8_tensor", "fp8_block", "mxfp8", "mxfp4")
_NVFP4, _FP8_TENSOR = FORMATS["nvfp4"], FORMATS["fp8_tensor"]
_STATIC_FP8 = arguments_of(_FP8_TENSOR, False)
_DYNAMIC_ALGORITHMS = {"FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "MXFP8", "W4A8_MXFP4_FP8"}
_INPUT_SCALE = re.compile(
    r"(.*)\.(input_(global_)?scale|input_zero_point|activation_scale|qscale_act)"
)
_CACHE_SCALE = re.compile(r"(.*?)(\.[kv]_proj)?(\.[kv]_scale)")


def _dynamic(format: Format) -> Arguments:
    return arguments_of(format, False, True)


def _fp8_for(weights: Format) -> Arguments | None:
    """fp8 activations, with the blocks that the kernels for these weights have."""
    if weights == _NVFP4:  # They take only nvfp4 activations.
        return None
    if weights.scale == "e8m0":
        return _dynamic(FORMATS["fp8" if weights.element == "e2m1" else "mxfp8"])
    block = weights.block[1] if isinstance(weights.block, tuple) else weights.block
    return _dynamic(Format("e4m3", block, "f32"))


def _asked(activations: FormatLike | Literal[False], layers: Sequence[Layer]) -> list[Layer]:
    if activations is False:
        return list(layers)
    if (format := as_format(activations)).name not in ACTIVATIONS:
        raise ValueError(
            f"activations={format.name!r} is not a format that readers compute on each call. "
            f"Choose one of: {', '.join(ACTIVATIONS)}."
        )
    choose = _fp8_for if format.name == "fp8" else lambda _: _dynamic(format)
    layers = [x._replace(inputs=choose(x.format)) if x.format else x for x in layers]
    if not any(layer.inputs for layer in layers):
        raise ValueError(
            f"activations={format.name!r} applies to no layer: it needs packed weights, and "
            "nvfp4 ones take no fp8 activations. Leave it out."
        )
    return layers


def _groups(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {
        k: g for k, g in (settings.get("config_groups") or {}).items() if isinstance(g, Mapping)
    }


def _group_of(name: str, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The group that targets a layer: by its name, or else by its class."""
    groups = [group for group in _groups(settings).values() if group.get("weights")]
    for group in groups:
        for target in group.get("targets") or ():
            if target == name or (target.startswith("re:") and re.match(target[3:], name)):
                return group
    return next((group for group in groups if "Linear" in group.get("targets", ["Linear"])), None)


def _stated(layer: Layer, settings: Mapping[str, Any]) -> Layer:
    """`layer`, with the activations that the config gives it, if it has the config's format."""
    assert layer.format
    method = method_of(settings)
    if method == "compressed-tensors" and (group := _group_of(layer.name, settings)):
        if describes(group["weights"], layer.format):
            inputs, outputs = group.get("input_activations"), group.get("output_activations")
            return layer._replace(inputs=inputs, outputs=outputs)
    elif method == "modelopt":
        own = (settings.get("quantized_layers") or {}).get(layer.name, settings)
        if own.get("quant_algo") == "MXFP4" and layer.format.name == "mxfp4":
            return layer._replace(inputs=_dynamic(layer.format))
        if own.get("quant_algo") in _DYNAMIC_ALGORITHMS:
            return layer._replace(inputs=_fp8_for(layer.format))
    elif method in ("fp8", "mxfp8") and settings.get("activation_scheme", "dynamic") == "dynamic":
        return layer._replace(inputs=_fp8_for(layer.format))
    return layer


def _is_static(arguments: Arguments | None) -> bool:
    return arguments is not None and arguments.get("dynamic") is not True


def _scale(x: Any) -> np.ndarray:
    return np.atleast_1d(writing.to_host(x))


def _kept(
    layer: Layer, scales: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Layer, Mapping[str, Any]]:
    """A layer's activations as they were, and their static `scales` as an export names them."""
    layer = _stated(layer, settings)
    if not scales:
        return layer._replace(inputs=None) if _is_static(layer.inputs) else layer, {}
    if _is_static(layer.inputs):
        return layer, scales
    (kind, scale), *_ = scales.items()
    is_nvfp4 = kind == "input_global_scale" or (
        "FP4" in str(settings) if method_of(settings) == "modelopt" else not settings
    )
    if layer.format == _NVFP4 and is_nvfp4:
        # ModelOpt's scale multiplies, and this one divides.
        scale = _scale(scale) if kind == "input_global_scale" else 1 / _scale(scale)
        inputs = arguments_of(_NVFP4, False, "local")
        return layer._replace(inputs=inputs), {"input_global_scale": scale}
    is_fp8 = kind != "input_global_scale" and "input_zero_point" not in scales and scale.size == 1
    if layer.format and layer.format.scale == "f32" and is_fp8:
        return layer._replace(inputs=_STATIC_FP8), {"input_scale": _scale(scale)}
    return layer._replace(inputs=None), {}


def declare(
    tensors: Mapping[str, Any],
    layers: Sequence[Layer],
    settings: Mapping[str, Any],
    activations: FormatLike | Literal[False] | None,
) -> tuple[dict[str, Any], list[Layer]]:
    """The layers with their activations, and `tensors` with just the static scales for those."""
    tensors = dict(tensors)
    scales: dict[str, dict[str, Any]] = {layer.name: {} for layer in layers if layer.format}
    for name in list(tensors):
        if (match := _INPUT_SCALE.fullmatch(name)) and match[1] in scales:
            scales[match[1]][match[2]] = tensors.pop(name)
    if activations is not None:
        return tensors, _asked(activations, layers)
    declared, lost = [], []
    for layer in layers:
        if layer.format:
            had = scales[layer.name] or _had_activations(layer.name, settings)
            layer, own = _kept(layer, scales[layer.name], settings)
            tensors |= {f"{layer.name}.{kind}": x for kind, x in own.items()}
            lost += [layer.name] * bool(had and not layer.inputs)
        declared.append(layer)
    if lost:
        warnings.warn(
            f"The activations of {lost[0]} ({len(lost)} such layers) stay in floats: their scheme "
            "was for weights in another format, or its static scales are not among the tensors. "
            "Pass activations='fp8' for a dynamic scheme, or activations=False for floats.",
            stacklevel=3,
        )
    return tensors, declared


def _had_activations(name: str, settings: Mapping[str, Any]) -> bool:
    group = _group_of(name, settings) or {}
    return bool(group.get("input_activations") or settings.get("activation_scheme"))


def _renamed_cache_scales(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """ModelOpt keeps them with the projections, and compressed-tensors with the attention."""
    for name, x in tensors.items():
        match = _CACHE_SCALE.fullmatch(name)
        yield (match[1] + match[3], _scale(x)) if match and match[2] else (name, x)


def declare_cache(
    tensors: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`tensors`, and the settings that quantize the cache and attention's own operands."""
    tensors = dict(_renamed_cache_scales(tensors))
    has_scales = any(map(_CACHE_SCALE.fullmatch, tensors))
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    groups = {}
    if method_of(settings) == "compressed-tensors":
        groups = {k: group for k, group in _groups(settings).items() if not group.get("weights")}
    elif scheme == "FP8" or (isinstance(scheme, Mapping) and describes(scheme, _FP8_TENSOR)):
        scheme = _STATIC_FP8
    schemes = [scheme, *(group.get("input_activations") for group in groups.values())]
    if isinstance(scheme, str) or (not has_scales and any(map(_is_static, schemes))):
        warnings.warn(
            f"The cache stays in floats: compressed-tensors cannot hold its scheme ({scheme}) "
            "unless that is fp8, with k_scale and v_scale among the tensors. Choose the cache's "
            "format in the reader.",
            stacklevel=3,
        )
        return tensors, {}
    return tensors, {"config_groups": groups} | ({"kv_cache_scheme": scheme} if scheme else {})
