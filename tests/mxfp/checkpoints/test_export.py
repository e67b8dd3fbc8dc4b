import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from tests.mxfp.checkpoints.test_files import DATA
from tests.support import oracle

FORMATS = ["fp8", "fp8_tensor", "fp8_block", "fp8_block2d", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
W = np.random.default_rng(0).normal(size=(130, 128)).astype(np.float32)


@pytest.mark.parametrize("limit", [10**9, 30_000])
def test_load_gives_what_was_exported(limit, tmp_path):
    tensors = {f"{format}.weight": mxfp.quantize(W, format) for format in FORMATS}
    tensors |= {"embed.weight": jnp.asarray(W, jnp.bfloat16), "step": np.int64(2**40)}
    tensors |= {"fp8.gain": W[0], "mask": np.eye(3, dtype=np.uint8)}
    config = {"dtype": "bfloat16", "text_config": {"quantization_config": {"quant_method": "awq"}}}
    mxfp.export(tmp_path, tensors, config, max_shard_bytes=limit)
    loaded = mxfp.load(tmp_path)
    assert loaded.keys() == tensors.keys()
    for format in FORMATS:
        q = loaded[f"{format}.weight"]
        assert (q.format.name, q.dtype) == (format, np.float32)
        tolerance = 2**-22 if format == "nvfp4" else 0
        assert_allclose(q.dequantize(), oracle.fake_quantize(W, format), rtol=tolerance)
    assert_array_equal(loaded["embed.weight"], tensors["embed.weight"], strict=True)
    assert loaded["step"] == 2**40
    assert (tmp_path / "model.safetensors.index.json").exists() == (limit < 10**9)
    written = json.loads((tmp_path / "config.json").read_bytes())
    assert (written["dtype"], written["text_config"]) == ("bfloat16", {})
    assert written["quantization_config"]["ignore"] == ["embed", "lm_head"]


def test_an_export_replaces_the_model_and_keeps_the_rest(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    mxfp.export(tmp_path, {"a": W, "b": W}, {"model_type": "llama"}, max_shard_bytes=1)
    mxfp.export(tmp_path, {"c": W})
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "model.safetensors", "tokenizer.json"}
    assert json.loads((tmp_path / "config.json").read_bytes()) == {"model_type": "llama"}
    assert mxfp.load(tmp_path).keys() == {"c"}


def test_it_warns_of_what_vllm_cannot_fuse(tmp_path, recwarn):
    both = mxfp.quantize(W, "nvfp4")
    mxfp.export(tmp_path, {"mlp.gate_proj.weight": both[:65], "mlp.up_proj.weight": both[65:]})
    assert not recwarn
    other = mxfp.quantize(2 * W, "nvfp4")
    with pytest.warns(UserWarning, match=r"vLLM fuses mlp\.gate_proj\.weight, mlp\.up_proj"):
        mxfp.export(tmp_path, {"mlp.gate_proj.weight": both, "mlp.up_proj.weight": other})


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda q: {"a.weight": mxfp.quantize(W, "mxint8")}, ValueError, "has only"),
        (lambda q: {"a.weight": q.T}, ValueError, "Transpose"),
        (lambda q: {"a.weight": q[None]}, ValueError, "must be a matrix"),
        (lambda q: {"a.kernel": q}, ValueError, "ends in '.weight'"),
        (lambda q: {"a.weight": q[:, :24]}, ValueError, "whole blocks of 16"),
        (
            lambda q: {"a.weight": mxfp.concatenate([q, mxfp.quantize(2 * W, "nvfp4")])},
            ValueError,
            "different tensor scales",
        ),
        (lambda q: {"a.weight": q, "a.weight_scale": W}, ValueError, "has that name"),
        (lambda q: {"a": {"weight": q}}, TypeError, "flat dict"),
        (lambda q: [q], TypeError, "flat dict"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(make, error, words, tmp_path):
    with pytest.raises(error, match=words):
        mxfp.export(tmp_path / "model", make(mxfp.quantize(W, "nvfp4")))
    assert not list(tmp_path.iterdir())


def test_a_shard_size_in_words_is_refused(tmp_path):
    with pytest.raises(TypeError, match="max_shard_bytes='5GB'"):
        mxfp.export(tmp_path, {"a": W}, max_shard_bytes="5GB")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_shards(folder):
    shutil.copytree(DATA / "llama", folder, dirs_exist_ok=True)


def for_pytorch(folder):
    shutil.copy(DATA / "llama/config.json", folder)
    (folder / "pytorch_model.bin").write_bytes(b"weights")


def partly_ours(folder):
    in_shards(folder)
    mxfp.export(folder.parent / "ours", {"a": W})
    shutil.copy(folder.parent / "ours/model.safetensors", folder)


@pytest.mark.parametrize(
    "fill",
    [
        in_shards,
        for_pytorch,
        partly_ours,
        lambda folder: mxfp.save(folder / "model.safetensors", W),
        lambda folder: (folder / "model.safetensors").write_bytes(b"damaged"),
    ],
)
def test_another_model_is_replaced_only_on_request(fill, tmp_path):
    (folder := tmp_path / "model").mkdir()
    fill(folder)
    before = contents(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mxfp.export(folder, {"a": W})
    assert contents(folder) == before
    mxfp.export(folder, {"a": W}, overwrite=True)
    mxfp.export(folder, {"b": W})
    assert set(mxfp.load(folder)) == {"b"}


def test_a_config_alone_is_no_model(tmp_path):
    shutil.copy(DATA / "llama/config.json", tmp_path)
    mxfp.export(tmp_path, {"a": W})
    assert json.loads((tmp_path / "config.json").read_bytes())["model_type"] == "llama"
