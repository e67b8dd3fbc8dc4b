"""Writes minimax_attention.npz: a small, random MiniMax-M3 attention layer from transformers.

It needs torch and transformers 5.27.1, which the tests do not.
"""

import pathlib

import numpy as np
import torch
import transformers

config = transformers.MiniMaxM3VLTextConfig(
    vocab_size=50,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    partial_rotary_factor=0.5,
    layer_types=["indexed_attention"],
    index_n_heads=2,
    index_head_dim=16,
    index_block_size=4,
    index_topk_blocks=3,
    num_local_experts=4,
    intermediate_size=8,
)
torch.manual_seed(0)
model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
layer, arrays = model.layers[0].self_attn, {}
layer.register_forward_hook(
    lambda _, args, kwargs, out: arrays.update(x=kwargs["hidden_states"], y=out[0]),
    with_kwargs=True,
)
with torch.no_grad():
    for parameter in layer.parameters():
        parameter.normal_(std=0.2)
    model(torch.randint(50, (2, 30)), use_cache=False)
arrays = {name: x.numpy() for name, x in (arrays | layer.state_dict()).items()}
np.savez_compressed(pathlib.Path(__file__).with_name("minimax_attention.npz"), **arrays)
