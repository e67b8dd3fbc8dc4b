"""Writes smollm2_layer.npz: real inputs and weights of one linear layer.

They come from SmolLM2-135M by Hugging Face (HuggingFaceTB/SmolLM2-135M, Apache-2.0): the
normalized embeddings of 17 tokens, and a corner of the first layer's query projection.
"""

import pathlib

import ml_dtypes  # noqa: F401  Lets NumPy read bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

tensors = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
embeddings = tensors["model.embed_tokens.weight"][1000:1017].astype(np.float32)
gain = tensors["model.layers.0.input_layernorm.weight"].astype(np.float32)
inputs = embeddings / np.sqrt((embeddings**2).mean(axis=1, keepdims=True) + 1e-5) * gain
weight = tensors["model.layers.0.self_attn.q_proj.weight"].astype(np.float32).T
path = pathlib.Path(__file__).with_name("smollm2_layer.npz")
np.savez_compressed(path, inputs=inputs[:, :200], weight=weight[:200, :24])
