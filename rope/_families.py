"""What a Hugging Face config leaves unsaid, by `model_type`. Checked against transformers 5.27."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class Family:
    """A model's pairing, and its config class's defaults.

    Attributes:
      fraction: the default share of a head that rotates; None if the model rotates it all.
      latent: it has multi-head latent attention, which rotates a head's last channels.
      sections: the default `mrope_section`, if its positions have three axes.
      interleaves: those axes take the pairs in turn, whatever the config says.
      defaults: for other top-level keys.
      by_layer: turns a config and its flat RoPE parameters into those of each layer type.
    """

    layout: str | None
    theta: float = 1e4
    head_dim: int | None = None
    fraction: float | None = None
    latent: bool = False
    sections: tuple[int, int, int] | None = None
    interleaves: bool = False
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    by_layer: Callable[[Config, Config], Mapping[str, Config | None]] | None = None


def _gemma3(config: Config, flat: Config) -> dict[str, Config]:
    return {FULL: flat, SLIDING: {"rope_theta": config.get("rope_local_base_freq", 1e4)}}


def _gemma4(config: Config, flat: Config) -> dict[str, Config]:
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    return {FULL: flat or full, SLIDING: flat}


def _modernbert(config: Config, flat: Config) -> dict[str, Config]:
    return {
        FULL: {"rope_theta": config.get("global_rope_theta", 1.6e5)} | flat,
        SLIDING: {"rope_theta": config.get("local_rope_theta", 1e4)} | flat,
    }


def _deepseek_v4(config: Config, flat: Config) -> dict[str, Config]:
    theta = {"rope_theta": config.get("compress_rope_theta", 1.6e5)}
    return {"main": {}, "compress": {"attention_factor": 1.0} | flat | theta}


def _yarn(factor: float, original: int, **more: Any) -> dict[str, Config]:
    fields = {"factor": factor, "original_max_position_embeddings": original}
    return {"rope_parameters": {"rope_type": "yarn", **fields, **more}}


_HALF, _NEIGHBOURS, _TO_HALF = "half", "interleaved", "interleaved_to_half"
_MISTRAL_YARN = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_ROTARY_DIM = {"rotary_dim": 64}
_MAY_INTERLEAVE = {"rope_interleave": True}
_QWEN2_VL = Family(_HALF, 1e6, sections=(16, 24, 24))
_QWEN3_5 = Family(_HALF, head_dim=256, fraction=0.25, sections=(11, 11, 10), interleaves=True)

UNKNOWN = Family(None, fraction=1.0)
FAMILIES = {
    "codegen": Family(_NEIGHBOURS, fraction=1.0, defaults=_ROTARY_DIM),
    "cohere": Family(_NEIGHBOURS, 5e5),
    "cohere2": Family(_NEIGHBOURS, by_layer=lambda _, flat: {FULL: None, SLIDING: flat}),
    "deepseek_v2": Family(_NEIGHBOURS, latent=True),
    "deepseek_v3": Family(_TO_HALF, latent=True, defaults=_MAY_INTERLEAVE),
    "deepseek_v32": Family(_TO_HALF, latent=True),
    "deepseek_v4": Family(_NEIGHBOURS, latent=True, by_layer=_deepseek_v4),
    "ernie4_5": Family(_NEIGHBOURS, 5e5, 128),
    "falcon": Family(_HALF),
    "gemma": Family(_HALF, head_dim=256),
    "gemma2": Family(_HALF, head_dim=256),
    "gemma3": Family(_HALF, 1e6, 256, by_layer=_gemma3),
    "gemma4": Family(_HALF, head_dim=256, defaults={"global_head_dim": 512}, by_layer=_gemma4),
    "glm": Family(_NEIGHBOURS, head_dim=128, fraction=0.5),
    "glm4": Family(_NEIGHBOURS, head_dim=128, fraction=0.5),
    "glm4_moe": Family(_HALF, fraction=0.5),
    "glm4_moe_lite": Family(_TO_HALF, latent=True, defaults=_MAY_INTERLEAVE),
    "glm4v": Family(_NEIGHBOURS, fraction=1.0, sections=(8, 12, 12)),
    "glm4v_moe": Family(_HALF, fraction=0.5, sections=(8, 12, 12)),
    "glm_moe_dsa": Family(_TO_HALF, latent=True),
    "gpt_neox": Family(_HALF, fraction=0.25),
    "gpt_oss": Family(_HALF, 1.5e5, 64, defaults=_yarn(32, 4096, truncate=False)),
    "gptj": Family(_NEIGHBOURS, fraction=1.0, defaults=_ROTARY_DIM),
    "granite": Family(_HALF),
    "helium": Family(_NEIGHBOURS, 1e5, 128),
    "llama": Family(_HALF),
    "llama4": Family(_NEIGHBOURS, 5e5, 128),
    "minimax_m2": Family(_HALF, 5e6, 128, fraction=1.0, defaults={"rotary_dim": None}),
    "minimax_m3_vl": Family(_HALF, 5e6, 128, fraction=1.0),
    "ministral3": Family(
        _HALF, head_dim=128, defaults=_yarn(16, 16384, rope_theta=1e6, **_MISTRAL_YARN)
    ),
    "mistral": Family(_HALF),
    "mistral4": Family(
        _TO_HALF, latent=True, defaults=_MAY_INTERLEAVE | _yarn(128, 8192, **_MISTRAL_YARN)
    ),
    "mixtral": Family(_HALF, 1e6),
    "modernbert": Family(_HALF, by_layer=_modernbert),
    "olmo2": Family(_HALF),
    "olmo3": Family(_HALF, 5e5, by_layer=lambda _, flat: {FULL: flat, SLIDING: {}}),
    "phi": Family(_HALF, fraction=0.5),
    "phi3": Family(_HALF, fraction=1.0, defaults={"original_max_position_embeddings": 4096}),
    "qwen2": Family(_HALF),
    "qwen2_5_omni": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": Family(_HALF),
    "qwen2_vl": _QWEN2_VL,
    "qwen3": Family(_HALF, head_dim=128),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": Family(_HALF),
    "qwen3_next": Family(_HALF, head_dim=256, fraction=0.25),
    "qwen3_vl": Family(_HALF, 5e5, 128, sections=(24, 20, 20), interleaves=True),
    "qwen3_vl_moe": Family(_HALF, 5e5, sections=(24, 20, 20), interleaves=True),
    "roformer": Family(_NEIGHBOURS),
    "smollm3": Family(_HALF, 2e6),
    "stablelm": Family(_HALF, fraction=0.25),
    "starcoder2": Family(_HALF),
}
