"""The schemes of activations and caches: those that a checkpoint had, and those that are asked for.

A static scheme is told by its scales, which are among the tensors, and a dynamic one by the config.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from mxfp._checkpoints import writing
from mxfp._checkpoints.layers import Arguments, Layer, arguments_of, describes, is_integer
from mxfp._checkpoints.schemes import group_finder, groups_of, method_of
from mxfp._numerics.formats import FORMATS, Format, FormatLike, as_format

ACTIVATIONS = ("fp8", "fp8_tensor", "fp8_block", "mxfp8", "mxfp4", "int8")
_NVFP4, _FP8_TENSOR = FORMATS["nvfp4"], FORMATS["fp8_tensor"]
_STATIC_FP8 = arguments_of(_FP8_TENSOR, False)
_DYNAMIC_FP8 = {"FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "MXFP8", "W4A8_MXFP4_FP8"}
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

    def choose(weights: Format) -> Arguments | None:
        if is_integer(weights) or is_integer(format):  # Only int8 rows have a kernel together.
            return _dynamic(format) if weights == format else None
        return _fp8_for(weights) if format.name == "fp8" else _dynamic(format)

    layers = [x._replace(inputs=choose(x.format)) if x.format else x for x in layers]
    if not any(layer.inputs for layer in layers):
        raise ValueError(
            f"activations={format.name!r} applies to no layer: it needs packed weights. nvfp4 "
            "ones take no fp8 activations, and among integers only int8 meets int8. Leave it out."
        )
    return layers


def _algorithm(name: str, settings: Mapping[str, Any]) -> str:
    """ModelOpt's name for a layer's scheme. The method `fp8` is given names of that kind."""
    if method_of(settings) in ("fp8", "mxfp8"):
        has_fp4 = "fp4" in str(settings.get("expert_dtype") or settings.get("store_dtype"))
        dynamic = "W4A8_MXFP4_FP8" if has_fp4 else "FP8_BLOCK_SCALES"
        return dynamic if settings.get("activation_scheme", "dynamic") == "dynamic" else "FP8"
    return str((settings.get("quantized_layers") or {}).get(name, settings).get("quant_algo"))


def _stated(
    layer: Layer, format: Format, group: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Layer, bool]:
    """`layer` with the config's activations if they suit `format`, and whether there were any."""
    if method_of(settings) == "compressed-tensors":
        inputs, outputs = group.get("input_activations"), group.get("output_activations")
        fits = bool(group) and describes(group["weights"], format)
        return layer._replace(inputs=inputs, outputs=outputs) if fits else layer, bool(inputs)
    algorithm = _algorithm(layer.name, settings)
    is_mxfp4 = format.name == "mxfp4" and "MXFP4" in algorithm
    if algorithm == "MXFP4" and is_mxfp4:
        layer = layer._replace(inputs=_dynamic(format))
    elif algorithm in _DYNAMIC_FP8 and (format.element == "e4m3" or is_mxfp4):
        layer = layer._replace(inputs=_fp8_for(format))
    return layer, algorithm in (*_DYNAMIC_FP8, "MXFP4", "FP8", "NVFP4")


def _is_static(arguments: Arguments | None) -> bool:
    return arguments is not None and arguments.get("dynamic") is not True


def _scale(x: Any) -> np.ndarray:
    return np.atleast_1d(writing.to_host(x))


def _with_scales(
    layer: Layer, format: Format, scales: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Layer, Mapping[str, Any]]:
    """`layer` with the scheme that its static `scales` are for, and those as an export has them."""
    if not scales:
        return layer._replace(inputs=None) if _is_static(layer.inputs) else layer, {}
    if _is_static(layer.inputs):
        return layer, scales
    (kind, scale), *others = scales.items()
    is_global = kind == "input_global_scale"
    # Nothing else has an `input_scale` for nvfp4. It multiplies, and the global one divides.
    is_modelopts = method_of(settings) in ("modelopt", None) and not is_global
    if others or scale.size > 1:
        return layer._replace(inputs=None), {}
    if format == _NVFP4 and (
        is_global or (is_modelopts and _algorithm(layer.name, settings) != "FP8")
    ):
        scales = {"input_global_scale": _scale(scale) if is_global else 1 / _scale(scale)}
        return layer._replace(inputs=arguments_of(_NVFP4, False, "local")), scales
    if format.scale == "f32" and not (is_global or is_integer(format)):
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
    declared, lost, group_of = [], [], group_finder(settings)
    for layer in layers:
        if format := layer.format:
            layer, had_scheme = _stated(layer, format, group_of(layer.name), settings)
            layer, own = _with_scales(layer, format, scales[layer.name], settings)
            tensors |= {f"{layer.name}.{kind}": x for kind, x in own.items()}
            if (had_scheme or scales[layer.name]) and not layer.inputs:
                lost.append(layer.name)
        declared.append(layer)
    if lost:
        warnings.warn(
            f"The activations of {lost[0]} ({len(lost)} such layers) stay in floats: their scheme "
            "was for weights in another format, or its static scales are not among the tensors. "
            "Pass activations='fp8' for a dynamic scheme, or activations=False for floats.",
            stacklevel=3,
        )
    return tensors, declared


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
        groups = {k: group for k, group in groups_of(settings).items() if not group.get("weights")}
    elif isinstance(scheme, Mapping):
        scheme = _STATIC_FP8 if describes(scheme, _FP8_TENSOR) else str(scheme)
    elif scheme in ("FP8", "static") or (settings and has_scales and not scheme):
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
