"""Writes smollm2_attention.npz, and prints what a rotation and centering do to attention's error.

It needs torch and transformers. The queries, keys and values are those of SmolLM2-135M by
Hugging Face (HuggingFaceTB/SmolLM2-135M, Apache-2.0) on the first 512 tokens of LICENSE.
"""

import pathlib
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.llama import modeling_llama

from mxfp.attention import dot_product_attention

NAME, HERE = "HuggingFaceTB/SmolLM2-135M", pathlib.Path(__file__).parent
text = (HERE.parents[1] / "LICENSE").read_text()
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
model = transformers.AutoModel.from_pretrained(
    NAME, dtype=torch.float32, attn_implementation="eager"
)
attend = modeling_llama.eager_attention_forward
with mock.patch.object(modeling_llama, attend.__name__, wraps=attend) as spy, torch.no_grad():
    model(tokens[:, :512])
layers = [[x.transpose(1, 2).numpy() for x in call.args[1:4]] for call in spy.call_args_list]

q, k, v = (x[:, :140].astype(np.float16) for x in layers[15])
np.savez_compressed(HERE / "smollm2_attention.npz", q=q[:, :, :2], k=k[:, :, :1], v=v[:, :, :1])


def error(layer, **options):
    exact = dot_product_attention(*layer, is_causal=True, format=None)
    return np.linalg.norm(
        dot_product_attention(*layer, is_causal=True, **options) - exact
    ) / np.linalg.norm(exact)


for format in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
    means = (np.mean([error(x, format=format, hadamard=h) for x in layers]) for h in (False, True))
    print(format, *(f"{mean:.1%}" for mean in means))

q, k, v = np.random.default_rng(0).normal(size=(3, 1, 512, 8, 64)).astype(np.float32)
is_first = np.arange(512)[:, None, None] == 0
keys = {f"offset {offset}": k + offset for offset in (0, 8, 40)}
keys["offset 200 in 4 channels"] = k + np.float32(200 * (np.arange(64) % 16 == 0))
keys |= {f"first key x {n}": np.where(is_first, k * n, k) for n in (10, 100, 1000)}
for name, each in {"SmolLM2": layers, **{name: [(q, k, v)] for name, k in keys.items()}}.items():
    means = (np.mean([error(x, center=center) for x in each]) for center in (True, False))
    print(name, *(f"{mean:.1%}" for mean in means))
norms = np.linalg.norm([k[0] for _, k, _ in layers], axis=3)
print(f"first key over the median: at most {(norms[:, 0] / np.median(norms, axis=1)).max():.1f}")
