"""The kinds of model that transformers 5.27 loads in a way of their own, by `model_type`.

`python -m tests.mxfp.checkpoints.survey_families` finds those that are missing here.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any


def _any_of(types: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, types.split())))


# It renames their layers beyond a prefix, or shares them, before it matches the targets.
RENAMED = _any_of(
    """audio-spectrogram-transformer axk2 bailing_hybrid bark beit cohere_asr* cosmos3_* d_fine
    deepseek_ocr2 deepseek_v4 deimv2 deit *detr* dory dots3_note ergo ernie4_5_vl_moe exaone
    glm5_next* *grounding-dino gte hunyuan_vl hy_v3 hy_v4* hyperclovax_vision_v2 ibert ijepa
    inkling2* jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3* liquid_codec
    llava_onevision1_5* mask2former maskformer minicpm5_moe minimax_m3_vl mistral_large4*
    nemotron_h_omni nomic_bert oneformer ovis2_5 param2moe phimoe pi0* pixio pp_doclayout_* radio
    sam3_tracker* sarvam_moe segformer shieldgemma2 step3p7 swin timesfm2_5 ultrabert vit vit_mae
    vit_msn vivit zamba*"""
)
# Their initializers, which run on loading, read a `weight` that 4- and 6-bit layers lack.
INITIALIZED = _any_of(
    """afmoe altclip blt bridgetower chinese_clip* clap clipseg clvp cvt dinov3_vit falcon
    falcon_mamba fastspeech2_* gpt_bigcode groupvit hiera kosmos-2 longcat_flash longt5 mamba
    mamba2 mgp-str mlcd* modernbert* mt5 nanochat neomme owlv* phi4_multimodal pix2struct
    pop2piano pvt* recurrent_gemma rwkv sam3_lite_text seggpt siglip* swiftformer swin2sr
    switch_transformers t5 timesformer udop umt5 videoprism* vitdet vjepa2 wav2vec2-bert
    wav2vec2-conformer wavlm xclip xcodec xlstm"""
)
# It splits some of their matrices as it loads, and so takes no compressed-tensors config at all.
SPLIT = _any_of(
    """dinov2* gradium_phonon_tts hrm_text inkling_mm_model molmo[23]* nemo_speechlm qianfan_ocr
    sapiens2 tipsv2* unlimited_ocr"""
)
# It splits, permutes or renames these layers' weights, but not their scales.
REARRANGED = {
    _any_of("gte jina_embeddings_v3 kimi_k25 nomic_bert param2moe radio sarvam_moe"): re.compile(
        r"(qkv|qkv_proj|query_key_value|up_gate_proj)$"
    ),
    _any_of("deepseek_v4 inkling2* lara_mini mistral_large4 qwen4* rf_detr"): re.compile(
        r"(^head|llm\.embed|\.in_proj|\.w[qk]|_weight|refpoint_embed)$"
    ),
    _any_of("granitemoe* hy_v3 phimoe step3p7"): re.compile(r"\.(gate|router\.layer)$"),
}
# It reads their experts only as stacks.
STACKED = _any_of(
    """aria* gemma4* granitemoe* hy_v4* inkling* lara_mini mistral4 muse_spark* qwen3_vl_moe*
    step3p7 zaya"""
)
# Their checkpoints call an expert's gate, up and down matrices w1, w3 and w2.
NUMBERED = _any_of("deepseek_v4 kimi_linear lfm2_moe minimax* mistral_large4* mixtral phimoe")
# Their checkpoints stack experts as [experts, in, out].
TRANSPOSED = _any_of("llama4* qwen3_vl_moe*")
# In a quantized model, it makes each of their experts a layer of its own.
UNFUSED = _any_of("llama4*")
# Their `Conv1D` layers hold [in, out].
CONV1D = _any_of("clvp decision_transformer gpt2 gpt-sw3 imagegpt openai-gpt")
CONV1D_LAYER = re.compile(r"\b(c_attn|q_attn|c_fc|c_proj)$")


def _types(config: Mapping[str, Any], layer: str | None) -> Iterator[str]:
    yield str(config.get("model_type"))
    for key, inner in config.items():
        if isinstance(inner, Mapping) and "model_type" in inner:
            part = key.removesuffix("_config")
            if layer is None or part == "text" or part[:3] in layer:  # "vis" is also in "visual".
                yield from _types(inner, layer)


def includes(family: re.Pattern[str], config: Mapping[str, Any], layer: str | None = None) -> bool:
    """Whether the model or a part of it is in `family`. With `layer`, the part that holds it."""
    return any(map(family.match, _types(config, layer)))
