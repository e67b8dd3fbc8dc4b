"""Writes checkpoints/integers/: linear layers that three packages pack, and how they decode them.

It needs torch, transformers, compressed-tensors 0.21, auto-gptq 0.7.1 and autoawq 0.2.7. The last
two need only accelerate of their other dependencies, since only their layers are imported.
"""

import importlib.util
import json
import pathlib
import sys

import numpy as np
import torch
import transformers.pytorch_utils  # noqa: F401  AutoGPTQ counts on it.
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

ROOT = pathlib.Path(__file__).with_name("checkpoints") / "integers"
OUT, IN, GROUP = 32, 64, 32
expected = {}
torch.manual_seed(0)
torch.set_grad_enabled(False)

for package in ("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.quantization", "awq"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
gptq_grid = importlib.import_module("auto_gptq.quantization.quantizer")
gptq_layer = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
awq_layer = importlib.import_module("awq.modules.linear.gemm")
awq_packing = importlib.import_module("awq.utils.packing_utils")


def write(name, model, settings=None):
    (folder := ROOT / name).mkdir(parents=True, exist_ok=True)
    config = {"dtype": "float16", "quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {k: x.contiguous() for k, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    return folder


def on_a_grid(bits, symmetric, groups):
    """A layer that AutoGPTQ has rounded, with its [out, groups] scales and zero points."""
    linear, grids = torch.nn.Linear(IN, OUT, bias=False), []
    for group in groups.unique():
        grid = gptq_grid.Quantizer()
        grid.configure(bits, perchannel=True, sym=symmetric)
        grid.find_params(linear.weight[:, groups == group], weight=True)
        linear.weight[:, groups == group] = grid.quantize(linear.weight[:, groups == group])
        grids.append(grid)
    return linear.half(), *(torch.cat([getattr(g, k) for g in grids], 1) for k in ("scale", "zero"))


in_order = torch.arange(IN, dtype=torch.int32) // GROUP
for name, bits, symmetric, groups in [
    ("gptq_4", 4, False, in_order),
    ("gptq_4_rows", 4, True, in_order * 0),
    ("gptq_8", 8, True, in_order),
    ("gptq_8_asymmetric", 8, False, in_order),
    ("gptq_desc_act", 4, True, in_order[torch.randperm(IN)]),
]:
    size = GROUP if groups.any() else -1
    layer = gptq_layer.QuantLinear(bits, size, IN, OUT, False)
    layer.pack(*on_a_grid(bits, symmetric, groups), groups)
    settings = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": "desc" in name}
    write(name, torch.nn.Sequential(layer), settings | {"quant_method": "gptq"})
    expected[name] = layer(torch.eye(IN, dtype=torch.float16)).T.numpy()

linear, scales, zeros = on_a_grid(4, False, in_order)
layer = awq_layer.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
write("awq", torch.nn.Sequential(layer), settings | {"quant_method": "awq"})
decoded = awq_packing.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP)
expected["awq"] = decoded.T.numpy()

TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
for name, length, weights, inputs in [
    ("w4a16", IN, {"num_bits": 4, "group_size": GROUP}, None),
    ("w4a16_asymmetric", IN, {"num_bits": 4, "group_size": GROUP, "symmetric": False}, None),
    ("w4a16_rows", 37, {"num_bits": 4, "strategy": "channel", "symmetric": False}, None),
    ("w8a16", 37, {"num_bits": 8, "strategy": "channel"}, None),
    ("w8a8", IN, {"num_bits": 8, "strategy": "channel"}, TOKENS),
    ("w8a8_tensor", IN, {"num_bits": 8, "strategy": "tensor"}, TOKENS),
    ("w4a8", IN, {"num_bits": 4, "group_size": GROUP}, TOKENS),
]:
    model = torch.nn.Sequential(torch.nn.Linear(length, 10, bias=False))
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}))
    layer, options = model[0], model[0].quantization_scheme.weights
    blocks = layer.weight.reshape(*layer.weight_scale.shape, -1)
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), options)
    layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(write(name, model))
    compressor.decompress_model(model)
    expected[name] = layer.weight.numpy()
np.savez_compressed(ROOT / "expected.npz", **expected)
