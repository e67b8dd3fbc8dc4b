"""Writes checkpoints/: a tiny random Llama, and linear layers that compressed-tensors packs.

It needs torch, transformers 5.27.1 and compressed-tensors 0.21, which the tests do not.
"""

import pathlib

import numpy as np
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

ROOT = pathlib.Path(__file__).with_name("checkpoints")
torch.manual_seed(0)

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 16}
heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
llama = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)
)
llama.save_pretrained(ROOT / "llama", max_shard_size="40KB")
(ROOT / "llama/generation_config.json").unlink()
with torch.no_grad():
    expected = {"llama": llama(torch.arange(12)[None]).logits.numpy()}


def calibrate(layer):
    options, weight = layer.quantization_scheme.weights, layer.weight.detach()
    rows, columns = options.block_structure or (1, options.group_size or weight.shape[1])
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    amax = amax.max().reshape(1) if options.strategy == "tensor" else amax
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    outer = getattr(layer, "weight_global_scale", None)
    layer.weight_scale.data = calculate_qparams(-amax, amax, options, outer)[0]


for scheme in ("NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"):
    model = torch.nn.Sequential(
        torch.nn.Linear(160 if "BLOCK" in scheme else 64, 130 if "BLOCK" in scheme else 3)
    )
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}))
    calibrate(model[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (folder := ROOT / scheme.lower()).mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    expected[folder.name] = model[0].weight.detach().float().numpy()
np.savez_compressed(ROOT / "expected.npz", **expected)
