"""The quantization schemes that `load` knows: what their configs say, and their tensors' names."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple, NoReturn, TypeAlias

from mxfp._checkpoints.folders import Checkpoint
from mxfp._checkpoints.tensors import parse_json

REMEDY = "Use a checkpoint in floats, fp8, MXFP8, MXFP6, MXFP4, NVFP4, int8 or int4."
SETTINGS_KEYS = ("quantization_config", "compression_config", "quantization")
# What a config may hold: for each key, a set of values, the rules of a table, or a test.
Rules: TypeAlias = Mapping[str, Any]


class Naming(NamedTuple):
    """The endings that the names of one weight's tensors have."""

    values: str
    scales: str
    loaded_as: str
    tensor_scale: str | None = None
    divides: bool = False  # By the tensor scale.
    may_be_transposed: bool = False  # It is [in, out] in some models, as in Llama 4's experts.


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    methods: tuple[str, ...]
    rules: Rules
    namings: tuple[Naming, ...]


class _ByType(NamedTuple):
    """The rules of a group of layers, for each type that its weights may have."""

    rules: Mapping[str, Rules]

    def of(self, group: Any) -> Rules:
        match group:
            case {"weights": {"type": str(kind)}} if kind in self.rules:
                return self.rules[kind]
        return self.rules["float"]


def _anything(_: Any) -> bool:
    return True


def _free(keys: str) -> dict[str, Callable[[Any], bool]]:
    """Keys that do not change what a weight's bytes stand for, or that `StatedBlocks` reads."""
    return dict.fromkeys(keys.split(), _anything)


def _is_folded(transform: Any) -> bool:
    """Whether a rotation is all in the weights, and leaves nothing to do when the model runs."""
    if not isinstance(transform, dict) or transform.get("requires_grad"):
        return False
    steps = transform.get("apply")
    places = (
        [isinstance(s, dict) and s.get("location") for s in steps]
        if isinstance(steps, list)
        else []
    )
    return bool(places) and all(place in ("weight_input", "weight_output") for place in places)


_COMMON = _free(
    "quant_method dequantize ignore ignored_layers modules_to_convert modules_to_not_convert "
    "exclude_modules activation_scheme kv_cache_scheme kv_cache_quant_algo version"
)
_WEIGHTS = {
    "type": {"float"},
    "num_bits": {4, 6, 8},
    "symmetric": {True},
    "actorder": {"weight", "static"},  # The other orders permute the columns.
    "strategy": {"tensor", "channel", "group", "tensor_group", "block"},
    **_free("group_size block_structure dynamic observer observer_kwargs scale_dtype zp_dtype"),
}
_PACKINGS = {"float-quantized", "naive-quantized", "mxfp8-quantized", "dense"} | {
    f"{name}-pack-quantized" for name in ("nvfp4", "mxfp4", "mxfp6")
}
_INTEGER_PACKINGS = {"int-quantized", "pack-quantized"}
_GROUP = {"weights": _WEIGHTS, "format": _PACKINGS} | _free(
    "targets input_activations output_activations"
)
_INTEGER_GROUP = _GROUP | {
    "weights": _WEIGHTS | {"type": {"int"}, "num_bits": {4, 8}, "symmetric": {True, False}},
    "format": _INTEGER_PACKINGS | {"naive-quantized", "dense"},
}
# Their configs list each producer's own options for calibrating, and only these bear on the bytes.
_LAYOUT_KEYS = {"*": _anything, "pack_dtype": {"int32"}} | dict.fromkeys(
    ("is_marlin_format", "adapter", "rotation"), frozenset()
)
_ALGORITHMS = {
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8", "MXFP4",
    "W4A16_MXFP4", "W4A8_MXFP4_FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION",
}  # fmt: skip
_ALGORITHM = {"quant_algo": _ALGORITHMS, "group_size": _anything}

_PLAIN = Naming("weight", "weight_scale", "weight")
_INVERSE = Naming("", "_scale_inv", "")  # The scale multiplies, despite its name.

SCHEMES = (
    Scheme(
        "fp8",
        ("fp8", "mxfp8"),
        _COMMON
        | _free("weight_block_size weight_per_tensor act_per_tensor block_size_out block_size_in")
        | _free("qscheme_act qdynamic_act is_checkpoint_fp8_serialized")
        | {
            "fmt": {"e4m3", "e5m2"},
            "scale_fmt": {"float", "ue8m0"},
            "expert_dtype": {"fp8", "fp4"},
            "store_dtype": {"fp8", "mxfp4"},
            "qformat_weight": {"fp8_e4m3"},
            "qscheme_weight": {"TENSOR", "BLOCK"},
        },
        (
            _INVERSE,
            _PLAIN,
            Naming(".weight", ".scale", ".weight"),  # DeepSeek-V4
            Naming("weight", "qscale_weight", "weight"),  # Mistral
        ),
    ),
    Scheme(
        "gpt-oss",
        ("mxfp4",),
        _COMMON,
        (Naming("_blocks", "_scales", ""), Naming(".blocks", ".scales", ""), _PLAIN),
    ),
    Scheme(
        "ModelOpt",
        ("modelopt",),
        _COMMON
        | _ALGORITHM
        | _free("producer kv_cache_quantized_layers kv_cache_schema_version")
        | _free("kv_cache_deployment_supported")
        | {"config_groups": {"*": _GROUP}, "quantized_layers": {"*": _ALGORITHM}},
        (
            Naming("weight", "weight_scale", "weight", "weight_scale_2"),
            Naming("", "_weight_scale", "", "_weight_scale_2", may_be_transposed=True),
            _INVERSE,
        ),
    ),
    Scheme(
        "compressed-tensors",
        ("compressed-tensors",),
        _COMMON
        | _free("quantization_status global_compression_ratio moe_sparsity_config")
        | _free("run_compressed use_optimized_inference")
        | {
            "config_groups": {"*": _ByType({"float": _GROUP, "int": _INTEGER_GROUP})},
            "format": _PACKINGS | _INTEGER_PACKINGS | {"mixed-precision"},
            "transform_config": {"config_groups": {"*": _is_folded}},
            "sparsity_config": lambda table: (
                isinstance(table, dict) and table.get("format") == "dense"
            ),
        },
        (
            Naming("weight_packed", "weight_scale", "weight", "weight_global_scale", divides=True),
            _PLAIN,
            _INVERSE,
        ),
    ),
)
# A file without a config can be told by its tensors alone. Fuller namings come first.
UNNAMED = Scheme(
    "unnamed",
    (),
    {key: rule for scheme in SCHEMES for key, rule in scheme.rules.items()},
    tuple(sorted((x for s in SCHEMES for x in s.namings), key=lambda x: not x.tensor_scale)),
)
# These have the same tensors, so only a config tells them apart.
_BY_CONFIG = (
    Scheme(
        "GPTQ",
        ("gptq",),
        _LAYOUT_KEYS
        | {"bits": {4, 8}}
        | dict.fromkeys(("checkpoint_format", "format"), frozenset({"gptq", "gptq_v2"})),
        (),
    ),
    Scheme(
        "AWQ",
        ("awq",),
        _LAYOUT_KEYS
        | dict.fromkeys(("bits", "w_bit"), frozenset({4}))
        | dict.fromkeys(("version", "checkpoint_format", "format"), frozenset({"gemm", "GEMM"})),
        (),
    ),
)
# Parts of tensors' names that give away a scheme which we cannot read.
FOREIGN = {
    "qweight|qzeros": "GPTQ or AWQ, without a config that says which",
    "absmax|SCB": "bitsandbytes",
    "weight_zero_point": "one with zero points",
    "weight_g_idx": "one with reordered columns",
    "bitmask": "a sparse one of compressed-tensors",
    "_?pre_quant_scale|svdquant_lora_a": "ModelOpt's AWQ or SVDQuant",
    "comfy_quant|scaled_fp8": "ComfyUI's",
}
# What may stand beside a quantized weight: its bias, and static scales of activations and caches.
COMPANION = re.compile(
    r".*bias|weight_shape|qscale_act|"
    r"(input|output|activation|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)"
)


def _breaches(settings: Any, rule: Any, key: str) -> Iterator[str]:
    """The settings that `rule` does not allow. An empty one asks for nothing."""
    rule = rule.of(settings) if isinstance(rule, _ByType) else rule
    if isinstance(rule, Mapping) and isinstance(settings, Mapping):
        for name, value in settings.items():
            inner = rule.get(name, rule.get("*"))
            if value or (name == "symmetric" and value is not None):
                yield from _breaches(value, inner, f"{key}.{name}".removeprefix("."))
    elif not (rule(settings) if callable(rule) else isinstance(rule, Set) and settings in [*rule]):
        yield f"{key}={settings!r:.80}"


def stated_settings(configs: Mapping[str, Mapping[str, Any]]) -> tuple[str, Any]:
    """Which of the files says how the checkpoint is quantized, and what it says."""
    config = configs.get("config.json", {})
    for table in (config, config.get("text_config")):
        for key in SETTINGS_KEYS:
            if isinstance(table, Mapping) and table.get(key):
                return "config.json", table[key]
    for name in ("hf_quant_config.json", "params.json"):  # ModelOpt's, and Mistral's.
        if settings := configs.get(name, {}).get("quantization"):
            return name, settings
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if (settings := configs.get(name, {})).keys() & {"bits", "w_bit"}:
            return name, {"quant_method": method, **settings}
    return "", {}


def method_of(settings: Mapping[str, Any]) -> str | None:
    marks = {"quant_algo": "modelopt", "qformat_weight": "fp8", "bits": "MLX"}
    return settings.get("quant_method") or next((marks[k] for k in marks if k in settings), None)


def groups_of(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {
        k: g for k, g in (settings.get("config_groups") or {}).items() if isinstance(g, Mapping)
    }


def group_finder(settings: Mapping[str, Any]) -> Callable[[str], Mapping[str, Any]]:
    """Gives the group that targets a layer: by its name, or else by its class."""
    groups = [group for group in groups_of(settings).values() if group.get("weights")]
    targets = {target: group for group in groups for target in group.get("targets") or ()}
    named = by_target(targets)
    return lambda name: named(name) or targets.get("Linear", {})


def recognize(checkpoint: Checkpoint) -> tuple[Scheme, Mapping[str, Any]]:
    """The scheme that accounts for every key of the checkpoint's settings, and those settings."""
    source, settings = stated_settings(checkpoint.configs)
    if not settings:
        source, text = "its metadata", checkpoint.metadata.get("quantization_config", "{}")
        settings = parse_json(text, f"The metadata of {checkpoint.path} is damaged")

    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"Cannot load {checkpoint.path}: {problem} {REMEDY}")

    if "_quantization_metadata" in checkpoint.metadata:
        refuse("its quantization scheme (ComfyUI's) is unknown.")
    if not isinstance(settings, Mapping):
        refuse(f"{source} gives the unknown quantization scheme {settings!r}.")
    method = method_of(settings)
    scheme = (
        next((s for s in (*SCHEMES, *_BY_CONFIG) if method in s.methods), None)
        if method
        else UNNAMED
    )
    if scheme is None:
        refuse(f"its quantization scheme ({method}), from {source}, is unknown.")
    if breaches := list(_breaches(settings, scheme.rules, "")):
        refuse(
            f"{source} asks for a variant of the {scheme.name} scheme that is unknown: "
            f"{', '.join(breaches[:4])}. If that has no bearing on the weights, remove it."
        )
    return scheme, settings


def by_target(values: Mapping[str, Any]) -> Callable[[str], Any]:
    """Gives the value for a module: that of its name, or else of the first pattern that matches."""
    patterns = [target for target in values if target.startswith("re:")]

    def value_of(module: str) -> Any:
        matches = (target for target in patterns if re.match(target.removeprefix("re:"), module))
        return values.get(module) or values.get(next(matches, ""))

    return value_of


class StatedBlocks:
    """The blocks that a config names, as (rows, columns): `all`, and that `of` a module."""

    def __init__(self, settings: Mapping[str, Any]):
        mistral = [settings.get("block_size_out"), settings.get("block_size_in")]
        whole = settings.get("weight_block_size") or (all(mistral) and mistral)
        self.all = [self._parse(whole)] if whole else []
        if "quant_algo" in settings and (size := settings.get("group_size")):
            self.all += [self._parse([size, size])] * ("FP8_" in str(settings["quant_algo"]))
        size = settings.get("group_size") or settings.get("q_group_size")
        if method_of(settings) in ("gptq", "awq") and size and size != -1:
            self.all.append(self._parse([1, size]))
        blocks: dict[str, tuple[int, int]] = {}
        for group in groups_of(settings).values():
            weights = group.get("weights") or {}
            size = weights.get("group_size")
            if block := weights.get("block_structure") or (size and size != -1 and [1, size]):
                self.all.append(self._parse(block))
                blocks |= dict.fromkeys(group.get("targets") or (), self.all[-1])
        self.of = by_target(blocks)

    @staticmethod
    def _parse(block: Any) -> tuple[int, int]:
        text = block if isinstance(block, str) else repr(block)  # compressed-tensors has "8x8" too.
        if not (match := re.fullmatch(r"\[?([1-9]\d*)(?:\.0)?(?:x|, )([1-9]\d*)(?:\.0)?\]?", text)):
            raise ValueError(
                f"The config gives the block {block!r}, which is not two positive integers. "
                "Correct it, or get the config again."
            )
        return int(match[1]), int(match[2])
