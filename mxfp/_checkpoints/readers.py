"""What transformers 5.27, vLLM 0.36 and SGLang 1.0 cannot read, and what they can instead."""

import collections
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mxfp._checkpoints import families
from mxfp._checkpoints.activations import ACTIVATIONS
from mxfp._checkpoints.experts import EXPERT
from mxfp._checkpoints.layers import Layer, describes, is_integer
from mxfp._numerics.formats import FORMATS, Format

TRANSFORMERS, VLLM, SGLANG = READERS = "transformers", "vLLM", "SGLang"
_SERVERS = VLLM, SGLANG
# For the formats of weights and activations, the servers that have a kernel for a linear layer,
# and those that have one for experts.
_KERNELS = {
    ("fp8", None): (_SERVERS, ()),
    ("fp8", "fp8"): (_SERVERS, _SERVERS),
    ("fp8", "fp8_tensor"): (_SERVERS, ()),
    ("fp8_tensor", None): (_SERVERS, ()),
    ("fp8_tensor", "fp8"): (_SERVERS, ()),
    ("fp8_tensor", "fp8_tensor"): (_SERVERS, _SERVERS),
    ("fp8_block2d", None): ((VLLM,), ()),
    ("fp8_block2d", "fp8_block"): (_SERVERS, _SERVERS),
    ("mxfp8", None): ((VLLM,), (VLLM,)),
    ("mxfp8", "mxfp8"): (_SERVERS, (VLLM,)),
    ("mxfp6", None): ((VLLM,), (VLLM,)),
    ("mxfp6", "mxfp8"): ((VLLM,), (VLLM,)),
    **{("mxfp4", inputs): (_SERVERS, _SERVERS) for inputs in (None, *ACTIVATIONS)},
    ("nvfp4", None): (_SERVERS, _SERVERS),
    ("nvfp4", "nvfp4"): (_SERVERS, _SERVERS),
    ("int8", None): (_SERVERS, _SERVERS),
    ("int8", "int8"): (_SERVERS, (VLLM,)),
    ("int4", None): (_SERVERS, _SERVERS),
}
_MARLIN_GROUPS = 32, 64, 128, "row"  # Those of the servers' kernels for integer weights.
# The layers that servers join into one matrix.
_FUSED = {
    name: names
    for names in (
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("wq", "wk", "wv"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("wq_a", "wkv"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    )
    for name in names
}
_ROUTER = re.compile(r"\b(gate|router)(\.(layer|linear|classifier|proj|wg))?$")
_TABLE = re.compile(
    r"\b(embed_(tokens|positions|in)\w*|\w*embeddings?|embed|wte|wpe|shared|\w+_attention_bias)$"
)
_HEAD = re.compile(r"\b(lm_head|embed_out|predictions\.decoder)(\.\w+)?$")
_FP8 = FORMATS["fp8"], FORMATS["fp8_tensor"]


class Model(NamedTuple):
    """What a reader is given."""

    layers: Sequence[Layer]
    config: Mapping[str, Any]

    @property
    def packed(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.format]

    @property
    def fused_experts(self) -> list[Layer]:
        """Those that transformers decodes and stacks as it loads them."""
        is_unfused = families.includes(families.UNFUSED, self.config)
        return [x for x in self.layers if x.is_expert and len(x.shape) == 2 and not is_unfused]

    @property
    def dense(self) -> list[Layer]:
        """The packed layers that are modules of their own in transformers."""
        fused = {layer.name for layer in self.fused_experts}
        return [layer for layer in self.packed if layer.name not in fused]

    def within(self, family: re.Pattern[str], layers: Iterable[Layer]) -> list[Layer]:
        return [x for x in layers if families.includes(family, self.config, x.name)]


class Limit(NamedTuple):
    """`finds` gives the layers that these readers cannot take. `says` follows a reader's name."""

    readers: tuple[str, ...]
    finds: Callable[[Model], Sequence[Layer]]
    says: str


def _named(pattern: re.Pattern[str], layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if pattern.search(layer.name)]


def _unlike(
    layers: Iterable[Layer], set_of: Callable[[str], Hashable], trait: Callable[[Layer], Hashable]
) -> list[Layer]:
    """The members of each set that do not all have one `trait`."""
    sets = collections.defaultdict(list)
    for layer in layers:
        sets[set_of(layer.name)].append(layer)
    return [x for key, xs in sets.items() if key and len(set(map(trait, xs))) > 1 for x in xs]


def _unfusable(model: Model) -> list[Layer]:
    def set_of(name: str) -> Hashable:
        parent, _, own = name.rpartition(".")
        return own in _FUSED and (parent, _FUSED[own])

    return _unlike(model.layers, set_of, lambda x: (x.format, x.tensor_scale))


def _unlike_experts(model: Model) -> list[Layer]:
    experts = (layer for layer in model.layers if layer.is_expert)
    return _unlike(experts, lambda name: EXPERT.split(name)[0] + "experts", lambda x: x.format)


def _undecoded_experts(model: Model) -> list[Layer]:
    formats = {layer.format for layer in model.fused_experts}
    needs_only_scales = (
        x.is_repacked and x.symmetric and not x.tensor_scale for x in model.fused_experts
    )
    if formats <= {None, *_FP8} or (len(formats) == 1 and all(needs_only_scales)):
        return []
    return [layer for layer in model.fused_experts if layer.format not in (None, *_FP8)]


def _routers(model: Model) -> list[Layer]:
    has_experts = any(len(x.shape) == 3 or re.search("expert|moe", x.name) for x in model.layers)
    return _named(_ROUTER, model.packed) if has_experts else []


def _conv1d(model: Model) -> list[Layer]:
    return model.within(families.CONV1D, _named(families.CONV1D_LAYER, model.packed))


def _transposed_conv1d(model: Model) -> list[Layer]:
    """Attention and the MLP widen their input, and only `c_proj` narrows it again."""
    return [
        x
        for x in _conv1d(model)
        if x.shape[0] != x.shape[1] and (x.shape[0] > x.shape[1]) != x.name.endswith("c_proj")
    ]


def _rearranged(model: Model) -> list[Layer]:
    pairs = families.REARRANGED.items()
    return [x for family, names in pairs for x in model.within(family, _named(names, model.packed))]


def _tied(model: Model) -> list[Layer]:
    tables = model.config, model.config.get("text_config") or {}
    is_tied = any(table.get("tie_word_embeddings") for table in tables)
    if not is_tied and _named(_HEAD, model.layers):
        return [x for x in model.packed if x.name == "embed_out"]  # It is renamed.
    return _named(_TABLE, model.packed) + _named(_HEAD, model.packed)


def _initialized(model: Model) -> list[Layer]:
    narrow = [x for x in model.dense if x.is_repacked]
    return model.within(families.INITIALIZED, narrow) or _named(_TABLE, narrow)


def _ragged_activations(model: Model) -> list[Layer]:
    return [x for x in model.dense if x.inputs and x.shape[1] % (x.inputs.get("group_size") or 1)]


LIMITS = (
    Limit(READERS, _unlike_experts, "joins a layer's experts, so give {} one format."),
    Limit(
        _SERVERS,
        _unfusable,
        "fuses {}, but they differ in their format or their NVFP4 tensor scale. Pack them with "
        "quantize_params or calibrate, or quantize their concatenation and slice that.",
    ),
    Limit(
        _SERVERS,
        lambda model: _routers(model) + _named(_TABLE, model.packed) + _conv1d(model),
        "takes routers, embeddings and Conv1D layers only in floats. Leave {} unpacked.",
    ),
    Limit(
        (TRANSFORMERS,),
        _undecoded_experts,
        "misreads the experts {}. It needs all of a model's experts in mxfp4, mxfp6, symmetric "
        "int4, or int8 with float activations, or else each layer's in fp8, fp8_tensor or floats.",
    ),
    Limit(
        (TRANSFORMERS,),
        lambda model: model.within(families.STACKED, model.fused_experts),
        "reads this model's experts only as stacks of floats. Pass {} as such.",
    ),
    Limit(
        (TRANSFORMERS,),
        _transposed_conv1d,
        "holds a Conv1D layer as [in, out]. Quantize {} as the checkpoint has them, untransposed.",
    ),
    Limit((TRANSFORMERS,), _rearranged, "rearranges {} without their scales. Leave them unpacked."),
    Limit(
        (TRANSFORMERS,),
        lambda model: model.packed if families.includes(families.SPLIT, model.config) else [],
        "loads no packed layer of this kind of model. Pass {} in floats.",
    ),
)
# transformers can unpack every weight as it loads, if all but the experts have one format.
# Otherwise it keeps them packed in the modules that the targets match, which has these limits too.
MODULE_LIMITS = (
    Limit(
        (TRANSFORMERS,),
        lambda model: model.within(families.RENAMED, model.dense),
        "renames this model's layers, such as {}, and would lose their scales.",
    ),
    Limit(
        (TRANSFORMERS,),
        _initialized,
        "fails to load this model's {} in fewer than 8 bits, or in int8 with float activations.",
    ),
    Limit(
        (TRANSFORMERS,),
        lambda model: _routers(model) + _tied(model) + _conv1d(model),
        "cannot keep routers, tied embeddings or Conv1D layers packed, such as {}.",
    ),
    Limit((TRANSFORMERS,), _ragged_activations, "needs whole blocks in the activations of {}."),
)


def _has_one_format(model: Model) -> bool:
    return len({(layer.format, layer.packing) for layer in model.dense}) <= 1


def should_unpack(model: Model, has_activations: bool) -> bool:
    """Whether transformers is told to unpack as it loads. It then quantizes no activations."""
    return _has_one_format(model) and (
        not has_activations or any(limit.finds(model) for limit in MODULE_LIMITS)
    )


def _kernel_of(layer: Layer, format: Format) -> tuple[str, str | None]:
    """Its key in `_KERNELS`."""
    is_usual = is_integer(format) and format.block in _MARLIN_GROUPS
    if not (inputs := layer.inputs):
        return format.element if is_usual else str(format), None
    if (inputs.get("type"), inputs.get("num_bits")) == ("int", 8):
        return str(format), "int8"
    names = (x for x in (*ACTIVATIONS, "nvfp4") if describes(inputs, FORMATS[x], False))
    return str(format), next(names, "other")


def _without_kernels(model: Model) -> Iterator[tuple[str, Sequence[Layer], str]]:
    cases = collections.defaultdict(list)
    for layer in model.layers:
        if layer.format:
            cases[*_kernel_of(layer, layer.format), layer.is_expert].append(layer)
    for (weights, inputs, is_expert), layers in cases.items():
        for reader in _SERVERS:
            known = [key for key, kinds in _KERNELS.items() if reader in kinds[is_expert]]
            if (weights, inputs) in known:
                continue
            if not (others := [other for name, other in known if name == weights]):
                remedy = f"one of the formats {', '.join(dict(known))}"
            else:
                remedy = "activations=False" if inputs and None in others else "activations='fp8'"
            says = f"has no kernel for {{}} in {weights}, with {inputs or 'float'} activations."
            yield reader, layers, f"{says} Use {remedy}."


def limits_of(model: Model) -> Sequence[Limit]:
    if _has_one_format(model):
        return LIMITS
    remedy = " It can read them if all the packed layers but the experts have one format."
    return *LIMITS, *(limit._replace(says=limit.says + remedy) for limit in MODULE_LIMITS)


def _problems(model: Model) -> Iterator[tuple[str, str]]:
    """Each reader that cannot take the model, with the reason and the remedy."""
    found = [(reader, x.finds(model), x.says) for x in limits_of(model) for reader in x.readers]
    for reader, layers, says in [*found, *_without_kernels(model)]:
        if layers:
            names = ", ".join(f"{layer.name}.weight" for layer in layers[:3])
            yield reader, says.format(names + f" and {len(layers) - 3} more" * (len(layers) > 3))


def check(model: Model, readers: Collection[str] | None) -> None:
    """Raises if one of `readers` cannot take the model. By default, servers get only a warning."""
    problems = list(_problems(model)) if model.packed else []
    required = [TRANSFORMERS] if readers is None else [name.lower() for name in readers]
    if errors := [f"{reader} {says}" for reader, says in problems if reader.lower() in required]:
        failing = dict(problems)
        others = [reader.lower() for reader in READERS if reader not in failing]
        raise ValueError(
            f"Cannot export this model: {' '.join(errors)} Or pass readers={others} to write it "
            f"for {'those and ' * bool(others)}mxfp.load."
        )
    by_text = collections.defaultdict(list)
    for reader, says in problems if readers is None else ():
        by_text[says].append(reader)
    sentences = []
    for says, (reader, *others) in by_text.items():
        also = "".join(f" The same holds for {other}." for other in others)
        sentences.append(f"{reader} {says}{also}")
    if sentences:
        advice = "If the export is for transformers alone, pass readers=['transformers']."
        warnings.warn("\n".join([*sentences, advice]), stacklevel=3)
