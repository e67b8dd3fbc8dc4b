"""Exports, read by the real transformers and compressed-tensors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxfp
from examples import llama

pytestmark = pytest.mark.torch
FORMATS = ["fp8", "fp8_tensor", "fp8_block", "fp8_block2d", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
TOKENS = np.arange(12)[None]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def source(torch, transformers, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(
        folder := tmp_path_factory.mktemp("llama")
    )
    return folder


@pytest.fixture(autouse=True)
def fp4_in_float32(torch, monkeypatch):
    """compressed-tensors decodes fp4 into bf16 for any model, which rounds NVFP4's values."""
    from compressed_tensors.compressors.nvfp4 import base

    unpack = functools.partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
    monkeypatch.setattr(base, "unpack_fp4_from_uint8", unpack)


@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
def assert_same_logits(folder, torch, transformers):
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values())
    if hasattr(theirs, "hf_quantizer"):  # A mixed model stays packed until it is used.
        theirs.hf_quantizer.compressor.decompress_model(theirs)
    with torch.no_grad():
        expected = torch.nn.Module.float(theirs)(torch.tensor(TOKENS)).logits.numpy()
    ours = llama.load(folder, jnp.float32)
    np.testing.assert_allclose(nnx.jit(lambda model: model(TOKENS))(ours), expected, atol=1e-3)
    assert np.abs(expected).max() > 1


@pytest.mark.filterwarnings("ignore:vLLM|SGLang", "error:(?s).*fuses")
@pytest.mark.parametrize("format", FORMATS)
def test_the_examples_export(format, source, tmp_path, torch, transformers):
    llama.export(source, tmp_path, format)
    assert_same_logits(tmp_path, torch, transformers)


@pytest.mark.filterwarnings("ignore:vLLM|The export's")
def test_mixed_formats_in_shards(source, tmp_path, torch, transformers):
    tensors, formats = mxfp.load(source), itertools.cycle([*FORMATS, None])
    for name, x in tensors.items():
        if x.ndim == 2 and "embed" not in name and (format := next(formats)):
            tensors[name] = mxfp.quantize(x, format)
    mxfp.export(tmp_path, tensors, source, max_shard_bytes=300_000)
    assert len(list(tmp_path.glob("model-*"))) > 2
    assert_same_logits(tmp_path, torch, transformers)
