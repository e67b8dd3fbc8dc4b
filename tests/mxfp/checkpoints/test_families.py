"""Tiny random models of many families, exported and opened by default `from_pretrained`."""

import dataclasses
import functools
import itertools
import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import mxfp

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:vLLM|SGLang|The export's")]

HEADS = {"num_attention_heads": 2, "hidden_size": 128, "intermediate_size": 256}
ENCODER = HEADS | {"num_hidden_layers": 2, "initializer_range": 0.06}
TEXT = ENCODER | {"vocab_size": 32, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}
# Every token meets every expert, or a rounding error could change its choice.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "n_group": 1, "topk_group": 1}
GEMMA = {"vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 31}
CAUSAL = "AutoModelForCausalLM"
# For each family, its type, the class that writes it, the one that reads it, and its config.
FAMILIES = {
    "llama": ("llama", CAUSAL, CAUSAL, TEXT),
    "llama, bare": ("llama", CAUSAL, "AutoModel", TEXT | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", CAUSAL, CAUSAL, TEXT | EXPERTS | {"num_experts": 2}),
    "mixtral": ("mixtral", CAUSAL, CAUSAL, TEXT | {"num_local_experts": 2}),
    "deepseek": (
        "deepseek_v3",
        CAUSAL,
        CAUSAL,
        TEXT | EXPERTS | LATENT | {"n_routed_experts": 2, "first_k_dense_replace": 1},
    ),
    "llama4": (
        "llama4_text",
        CAUSAL,
        CAUSAL,
        TEXT | {"num_local_experts": 1, "intermediate_size_mlp": 128},
    ),
    "gemma3": ("gemma3", *["AutoModelForImageTextToText"] * 2, GEMMA | {"text_config": TEXT}),
    "phi3": ("phi3", CAUSAL, CAUSAL, TEXT | {"eos_token_id": 1}),
    "bert": ("bert", *["AutoModelForSequenceClassification"] * 2, TEXT | {"num_labels": 32}),
    "vit": ("vit", *["AutoModelForImageClassification"] * 2, VISION | {"num_labels": 32}),
    "t5": (
        "t5",
        *["AutoModelForSeq2SeqLM"] * 2,
        {"d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 2, "vocab_size": 32},
    ),
    "gpt2": ("gpt2", CAUSAL, CAUSAL, {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 32}),
}
LAYER = r"(?!.*(\.gate|router|attention_bias)$).*\.\d+\."
EXPERT = r".*\.experts\."
FORMATS = ["fp8", "fp8_tensor", "fp8_block", "fp8_block2d", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
# A module takes the format of the first pattern that matches it, or several formats in turn.
# A mix's name has its experts, router or embedding first, and then the rest.
MIXES = {format: {LAYER: [format]} for format in FORMATS} | {
    "floats+nvfp4": {EXPERT: [None], LAYER: ["nvfp4", None]},
    "mxfp4+fp8": {EXPERT: ["mxfp4"], LAYER: ["fp8"]},
    "fp8+8bits": {EXPERT: ["fp8"], LAYER: ["mxfp8", "fp8", None], r".*head$|.*classifier": ["fp8"]},
    "mxfp4+any": {EXPERT: ["mxfp4"], LAYER: [*FORMATS, None]},
    "everything": {EXPERT: [None], "": ["mxfp4"]},
    "table+fp8": {r".*(embed_tokens|word_embeddings|shared|wte)$": ["mxfp8"], LAYER: ["fp8"]},
    "router+fp8": {r".*(\.gate|router)$": ["mxfp8"], LAYER: ["fp8"]},
}
# A dot is a round trip, and an x is a refusal. The columns are the mixes, in their order.
TABLE = {
    "llama":       "........ .......",
    "llama, bare": "........ .....x.",
    "qwen3_moe":   "..xxx..x ......x",
    "mixtral":     "..xxx..x ......x",
    "deepseek":    "..xxx..x ......x",
    "llama4":      "........ ......x",
    "gemma3":      "........ ...x.x.",
    "phi3":        "........ .......",
    "bert":        "........ .....x.",
    "vit":         "........ ..xx...",
    "t5":          "........ ...x.x.",
    "gpt2":        "........ ..xx.x.",
}  # fmt: skip


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Gives the folder of a family's model, in float32."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    torch.set_num_threads(1)

    @functools.cache
    def folder_of(family):
        kind, writer, _, settings = FAMILIES[family]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
        model = getattr(transformers, writer).from_config(config)
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.any():  # Gemma's projection of images starts at 0.
                weight.data.normal_(std=0.06)
        model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return folder_of


def run(family, folder, **options):
    """The model's outputs, once it has loaded with no weight missing or unused."""
    import torch
    import transformers

    kind, _, reader, _ = FAMILIES[family]
    model, notes = getattr(transformers, reader).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(notes.values()), notes
    tokens = torch.arange(1, 25).reshape(2, 12)
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    inputs = {
        "vit": {"pixel_values": images},
        "gemma3": {"pixel_values": images, "input_ids": tokens.index_fill(1, torch.arange(4), 31)},
        "t5": {"input_ids": tokens, "decoder_input_ids": tokens},
    }
    with torch.no_grad():
        return model(**inputs.get(kind, {"input_ids": tokens}))[0].float().numpy()


def packed(folder, mix):
    tensors, rules = mxfp.load(folder), {p: itertools.cycle(f) for p, f in mix.items()}
    for name, x in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        formats = next((rules[pattern] for pattern in rules if re.match(pattern, module)), None)
        is_stack = x.ndim == 3 and re.match(EXPERT, name)  # Llama 4 has [experts, in, out].
        is_matrix = x.ndim == 2 and module != name and x.shape[1] % 128 == 0
        if (is_matrix or is_stack) and formats and (format := next(formats)):
            tensors[name] = mxfp.quantize(x, format, axis=1)
    return tensors


def assert_reads_as(family, export, tensors, original):
    """Our logits are those of the same model, with our values of its weights, in float32."""
    folder = export.with_name("floats")
    shutil.copytree(original, folder, dirs_exist_ok=True)
    floats = {
        name: np.asarray(x.dequantize(jnp.float32) if isinstance(x, mxfp.QTensor) else x)
        for name, x in tensors.items()
    }
    safetensors.numpy.save_file(floats, folder / "model.safetensors", {"format": "pt"})
    expected = run(family, folder, dtype="float32")
    own_error = np.linalg.norm(run(family, folder, dtype="bfloat16") - expected)
    assert own_error < 0.03 * np.linalg.norm(expected)
    assert np.linalg.norm(run(family, export) - expected) <= 2 * own_error


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_makes_the_round_trip_or_is_refused(family, mix, source, tmp_path):
    tensors, folder = packed(source(family), MIXES[mix]), tmp_path / "export"
    assert any(isinstance(x, mxfp.QTensor) for x in tensors.values())
    if dict(zip(MIXES, TABLE[family].replace(" ", ""), strict=True))[mix] == "x":
        with pytest.raises(ValueError, match=r"transformers .* pass readers="):
            mxfp.export(folder, tensors, source(family))
        assert not folder.exists()
    else:
        mxfp.export(folder, tensors, source(family))
        assert_reads_as(family, folder, tensors, source(family))


@pytest.mark.parametrize(
    ("family", "formats", "is_read"),
    [
        ("llama", ["int4"], True),
        ("llama", ["int4", "int8", "fp8"], True),
        ("qwen3_moe", ["int8"], True),
        ("qwen3_moe", ["int4"], False),
        ("t5", ["int8", "fp8"], False),
    ],
)
def test_integers(family, formats, is_read, source, tmp_path):
    tensors, folder = packed(source(family), {LAYER: formats}), tmp_path / "export"
    if is_read:
        mxfp.export(folder, tensors, source(family))
        assert_reads_as(family, folder, tensors, source(family))
    else:
        with pytest.raises(ValueError, match=r"transformers .* pass readers="):
            mxfp.export(folder, tensors, source(family))


def test_symmetric_int4_experts(source, tmp_path):
    tensors = packed(source("qwen3_moe"), {EXPERT: ["int4"]})
    for name, q in tensors.items():
        if isinstance(q, mxfp.QTensor):
            tensors[name] = dataclasses.replace(q, zero_points=jnp.full_like(q.zero_points, 8))
    mxfp.export(tmp_path / "export", tensors, source("qwen3_moe"))
    assert_reads_as("qwen3_moe", tmp_path / "export", tensors, source("qwen3_moe"))


def test_a_vision_tower_in_floats_is_told_from_the_layers_of_text(source, tmp_path):
    tensors = packed(source("gemma3"), {"vision": [None], LAYER: ["nvfp4", "mxfp8", "fp8"]})
    # As the hub's checkpoints name it.
    published = {n.replace("tower.", "tower.vision_model."): x for n, x in tensors.items()}
    mxfp.export(tmp_path / "export", published, source("gemma3"))
    assert_reads_as("gemma3", tmp_path / "export", tensors, source("gemma3"))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_as_transformers_stacks_them(family, source, tmp_path):
    import transformers

    state = transformers.AutoModelForCausalLM.from_pretrained(source(family)).state_dict()
    tensors = {
        name: mxfp.quantize(x.numpy(), "mxfp4") if x.ndim == 3 else x.numpy()
        for name, x in state.items()
    }
    mxfp.export(tmp_path / "export", tensors, source(family))
    assert_reads_as(family, tmp_path / "export", tensors, source(family))


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp8_block2d", "mxfp8"])
def test_activations_are_quantized_as_ours_are(format, source, tmp_path):
    import torch
    import transformers

    tensors = packed(source("llama"), MIXES[format])
    mxfp.export(tmp_path, tensors, source("llama"), activations="fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model(torch.zeros((1, 1), dtype=int))  # This unpacks the weights.
    x = (torch.randn(1, 8, 256, generator=torch.Generator().manual_seed(0)) ** 3).to(model.dtype)
    actual = model.model.layers[0].mlp.down_proj(x).detach().float().numpy()
    x, w = (
        x.float().numpy(),
        np.asarray(tensors["model.layers.0.mlp.down_proj.weight"].dequantize()),
    )
    rounded = mxfp.quantize(x, format.replace("2d", "")).dequantize()
    expected = np.asarray(rounded) @ w.T
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(x @ w.T - expected)


@pytest.mark.parametrize("family", ["vit", "qwen3_moe"])
def test_activations_do_not_keep_a_model_from_loading(family, source, tmp_path):
    """transformers quantizes no activations of experts, nor of a model that it must unpack."""
    tensors = packed(source(family), {EXPERT if "moe" in family else LAYER: ["fp8"]})
    mxfp.export(tmp_path / "export", tensors, source(family), activations="fp8")
    assert_reads_as(family, tmp_path / "export", tensors, source(family))


def test_static_scales_of_activations_and_the_cache_are_read(source, tmp_path):
    tensors = packed(source("llama"), MIXES["fp8_tensor"])
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.replace("weight", "input_scale")] = np.float32(0.05)
        if name.endswith(("k_proj.weight", "v_proj.weight")):  # As ModelOpt names them.
            tensors[name.replace("weight", f"{name[-13]}_scale")] = np.float32(0.05)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    config = json.loads((source("llama") / "config.json").read_bytes())
    mxfp.export(tmp_path / "static", tensors, config | {"quantization_config": settings})
    mxfp.export(tmp_path / "again", mxfp.load(tmp_path / "static"), tmp_path / "static")
    actual, floats = run("llama", tmp_path / "again"), run("llama", source("llama"))
    np.testing.assert_array_equal(actual, run("llama", tmp_path / "static"))
    assert np.linalg.norm(actual - floats) < 0.15 * np.linalg.norm(floats)
