"""Writes rope_fixtures.npz. It needs torch and transformers 5.27.1, which the tests do not.

Each case builds a small model, and records the keys that reach its attention, with the
model's rotation and without. So it shows the pairing, the rotary part and the amplitude.
"""

import contextlib
import copy
import json
import pathlib
import sys
from unittest import mock

import numpy as np
import torch
import transformers

POSITIONS = [0, 1, 7, 100, 700]
SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8}
SMALL |= {"num_hidden_layers": 1, "intermediate_size": 16, "moe_intermediate_size": 16}
SMALL |= {"pad_token_id": 0, "max_position_embeddings": 2048}
ORIGINAL = "original_max_position_embeddings"
BOTH = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 8, "q_lora_rank": 16}
YARN = {"type": "yarn", "factor": 40, ORIGINAL: 256}
DEEPSEEK = LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": list(range(1, 13))}
PHI3 = {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **LONG}}
GPTJ = {"rotary_dim": 8, "n_embd": 64, "n_head": 4, "num_attention_heads": 4}
DEFAULTS = """cohere ernie4_5 gemma gemma2 glm glm4 glm4_moe gpt_oss granite llama minimax_m2
    ministral3 mistral mixtral olmo2 phi qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm
    starcoder2 falcon gpt_neox llama4_text"""

CASES = {name: {} for name in DEFAULTS.split()} | {
    "llama: llama3": {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {ORIGINAL: 256}},
    "llama: linear": {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "llama: dynamic": {
        "max_position_embeddings": 128,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    },
    "llama: a fraction that it ignores": {"partial_rotary_factor": 0.5},
    "llama4_text: equal bands": {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0, ORIGINAL: 256}},
    "qwen2: yarn": {"rope_theta": 1e6, "rope_scaling": YARN | {"mscale": 3.0}},
    "qwen3: yarn without a factor": {"rope_scaling": YARN | {"factor": None, "beta_fast": None}},
    "phi3: long": PHI3 | {ORIGINAL: 256},
    "phi3: short": PHI3 | {ORIGINAL: 1024},
    "phi3: called yarn": PHI3 | {ORIGINAL: 256, "rope_scaling": {"type": "yarn", **LONG}},
    "gpt_neox: old names": {"rotary_emb_base": 500, "rotary_pct": 0.5},
    "minimax_m2: rotary_dim": {"rotary_dim": 64},
    "minimax_m3_vl_text": {"partial_rotary_factor": 0.25, "num_local_experts": 4},
    "gemma3_text": BOTH
    | {"rope_local_base_freq": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": BOTH | {"vocab_size_per_layer_input": 8},
    "olmo3": BOTH | {"rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.2}},
    "modernbert": BOTH | {"global_rope_theta": 9e4, "local_rope_theta": 300.0},
    "cohere2": {"layer_types": ["sliding_attention"]},
    "helium": {"hidden_size": 256},
    "qwen3_next": {"layer_types": ["full_attention"], "num_experts": 16},
    "qwen3_5_text": {"layer_types": ["full_attention"]},
    "gptj": GPTJ,
    "codegen": GPTJ,
    "deepseek_v2": DEEPSEEK | {"first_k_dense_replace": 1},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3: halves": DEEPSEEK | {"rope_interleave": False},
    "deepseek_v32": DEEPSEEK,
    "glm_moe_dsa": LATENT,
    "glm4_moe_lite": LATENT,
    "mistral4": LATENT,
}


def keys_of(model, rotated):
    """The first head's keys [T, H] in each layer, and the factors on their softmax scales."""
    module, keys, factors = sys.modules[type(model).__module__], [], []

    def attend(layer, query, key, value, *args, scaling=None, **kwargs):
        keys.append(key[0, 0].numpy())
        factors.append(scaling * key.shape[-1] ** 0.5 if hasattr(layer, "kv_lora_rank") else 1.0)
        shape = (*query.shape[:3], value.shape[-1])
        zeros = torch.zeros(shape)  # So that a later layer's input does not depend on RoPE.
        return zeros if type(layer).__name__[:4] in ("GPTJ", "Code") else zeros.transpose(
            1, 2
        ), None

    def falcon(query, key, value, **kwargs):
        return attend(None, query, key, value)[0].transpose(1, 2)

    def unrotated(x, other, *args, **kwargs):
        return (x, other) if other.ndim == x.ndim and torch.is_floating_point(other) else x

    with contextlib.ExitStack() as stack, torch.no_grad():
        patches = [(module, "eager_attention_forward", attend)]
        patches += [(cls, "_attn", attend) for cls in vars(module).values()]
        patches += [(torch.nn.functional, "scaled_dot_product_attention", falcon)]
        if not rotated:
            patches += [
                (module, name, unrotated) for name in vars(module) if "apply_rotary" in name
            ]
        for owner, name, replacement in patches:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, replacement))
        model(torch.arange(1, 6)[None], position_ids=torch.tensor([POSITIONS]), use_cache=False)
    return keys, factors


arrays, index = {}, {}
for case, settings in CASES.items():
    old = SMALL | settings | {"model_type": case.split(":")[0]}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(old))
    torch.manual_seed(0)
    attention = "sdpa" if old["model_type"] == "falcon" else "eager"
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    (inputs, _), (outputs, factors) = keys_of(model, False), keys_of(model, True)
    layers = settings.get("layer_types", [None])
    for layer, x, y in zip(layers, inputs, outputs, strict=True):
        assert not np.allclose(x, y), case
        arrays[f"{case}/{layer}"] = np.stack([x, y])
    new = json.loads(config.to_json_string(use_diff=False))
    index[case] = {"old": old, "new": new, "layers": layers, "softmax_factor": factors[0]}
np.savez_compressed(
    pathlib.Path(__file__).with_name("rope_fixtures.npz"),
    index=json.dumps({"positions": POSITIONS, "cases": index}).encode(),
    **arrays,
)
