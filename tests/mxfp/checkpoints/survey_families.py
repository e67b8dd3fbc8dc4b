"""Prints the kinds of model that `export` takes, but that transformers would not load right.

Run it for a new transformers, and add what it prints to `_checkpoints/families.py`. It builds each
default model without weights, and follows their names as loading would. That takes a few minutes.
"""

import random
import re
import warnings

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto as auto
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from mxfp import FORMATS
from mxfp._checkpoints import readers, settings
from mxfp._checkpoints.layers import layers_of

CLASSES = (
    auto.MODEL_MAPPING_NAMES
    | auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    | auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    | auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)


def with_few_experts(config):
    for key in ("num_experts", "n_routed_experts", "num_local_experts"):
        if isinstance(vars(config).get(key), int):
            setattr(config, key, min(getattr(config, key), 8))
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            with_few_experts(part)
    return config


def renamer(model, quantizer=None):
    """Gives a checkpoint's name as the model has it, and the converter's pattern that takes it."""
    steps = get_model_conversion_mapping(model, hf_quantizer=quantizer)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    rest = renamings, converters, model.base_model_prefix, model.state_dict()
    return lambda name: loading.rename_source_key(name, *rest)


def faults_when_unpacked(model, export, config):
    quantizer = CompressedTensorsHfQuantizer(
        transformers.CompressedTensorsConfig.from_dict(config), pre_quantized=True
    )
    quantizer.use_fp8_kernel = False
    plain, quantized = renamer(model), renamer(model, quantizer)
    for layer in export.packed:
        target, source = quantized(f"{layer.name}.weight_scale")
        if target != plain(f"{layer.name}.weight")[0] or not re.search("weight", source or ""):
            yield f"loses the scale of {layer.name}"


def faults_when_packed(model, export, config):
    def matches(name, targets):
        return any(t == name or (t.startswith("re:") and re.match(t[3:], name)) for t in targets)

    rename, modules = renamer(model), dict(model.named_modules(remove_duplicate=False))
    bits = {x.name: 4 if x.format.name == "nvfp4" else 8 for x in export.dense}
    bits = {rename(f"{name}.weight")[0].removesuffix(".weight"): n for name, n in bits.items()}
    for name, module in modules.items():
        groups = [g for g in config["config_groups"].values() if matches(name, g["targets"])]
        is_linear = isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        found = {g["weights"]["num_bits"] for g in groups if is_linear}
        found = set() if matches(name, config["ignore"]) else found
        if found != {bits.get(name)} - {None}:
            yield f"gives {name} the wrong scheme"
    for name, module in modules.items():
        module._is_hf_initialized = False
        for parameter in module.parameters(recurse=False):
            parameter._is_hf_initialized = True
        if bits.get(name) == 4 and "weight" in module._parameters:
            module._parameters["weight_packed"] = module._parameters.pop("weight")
    try:
        model._initialize_missing_keys(is_quantized=True)
    except AttributeError:
        yield "initializes a weight that is packed"


def accepted(layers, config):
    """The export, with the layers that `export` would refuse left in floats."""
    while True:
        export = readers.Model(layers, config)
        limits = (limit for limit in readers.limits_of(export) if "transformers" in limit.readers)
        if not (refused := {x.name for limit in limits for x in limit.finds(export) if x.format}):
            return export
        layers = [x._replace(format=None) if x.name in refused else x for x in layers]


def faults(model):
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    state = loading.revert_weight_conversion(model, state)
    draw, rename, modules = random.Random(0), renamer(model), dict(model.named_modules())
    # `export` knows embeddings only by their usual names.
    tables = {f"{name}.weight" for name, x in modules.items() if isinstance(x, torch.nn.Embedding)}
    matrices = layers_of(state)
    is_table = {layer.name: rename(f"{layer.name}.weight")[0] in tables for layer in matrices}
    for formats in (["fp8"], ["fp8", "mxfp8", None], ["fp8", "nvfp4"]):
        names = ["fp8" if layer.is_expert else draw.choice(formats) for layer in matrices]
        layers = [
            layer._replace(format=FORMATS[name])
            if name and len(layer.shape) == 2 and not is_table[layer.name]
            else layer
            for layer, name in zip(matrices, names, strict=True)
        ]
        export = accepted(layers, model.config.to_dict())
        if config := settings.config_of(export, {}).get("quantization_config"):
            check = faults_when_unpacked if config.get("dequantize") else faults_when_packed
            yield from check(model, export, config)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    unbuilt = []
    for kind, names in sorted(CLASSES.items()):
        try:
            with torch.device("meta"):
                cls = getattr(transformers, names if isinstance(names, str) else names[0])
                model = cls(with_few_experts(transformers.AutoConfig.for_model(kind)))
        except Exception:  # noqa: BLE001  Many have no usable default config.
            unbuilt.append(kind)
            continue
        try:
            fault = next(faults(model), None)
        except ValueError as error:
            fault = f"raises {error}"[:100]
        if fault:
            print(f"{kind}: {fault}", flush=True)
    print(f"Of {len(CLASSES)} kinds, {len(unbuilt)} could not be built:", *unbuilt)
