import itertools
import json
import shutil

import jax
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
    mxfp.export(tmp_path, tensors, config, readers=[], max_shard_bytes=limit)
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


def test_an_export_replaces_the_model_and_keeps_the_rest(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    mxfp.export(tmp_path, {"a": W, "b": W}, {"model_type": "llama"}, max_shard_bytes=1)
    mxfp.export(tmp_path, {"c": W})
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "model.safetensors", "tokenizer.json"}
    assert json.loads((tmp_path / "config.json").read_bytes()) == {"model_type": "llama"}
    assert mxfp.load(tmp_path).keys() == {"c"}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4"])
@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp8_block2d", "mxfp6", "nvfp4", None])
def test_stacked_experts_are_taken_apart(format, model_type, rng, tmp_path):
    floats = rng.normal(size=(2, 256, 128)).astype(np.float32)
    name, stack = "mlp.experts.gate_up_proj", mxfp.quantize(floats, format) if format else floats
    expected = np.asarray(stack.dequantize()) if format else floats
    tensors = {name: stack.mT if model_type == "llama4" else stack, "a.weight": mxfp.quantize(W)}
    mxfp.export(tmp_path, tensors, {"model_type": model_type, "dtype": "bfloat16"}, readers=[])
    loaded = mxfp.load(tmp_path)
    if format is None and model_type != "llama4":
        assert_array_equal(loaded.pop(name), floats)
    else:
        for expert, (half, kind) in itertools.product(range(2), enumerate(["gate", "up"])):
            x = loaded.pop(f"mlp.experts.{expert}.{kind}_proj.weight")
            rows = expected[expert, 128 * half : 128 * (half + 1)]
            assert_allclose(x.dequantize() if format else x, rows, rtol=2**-22)
    assert list(loaded) == ["a.weight"]


def test_sharded_experts_keep_their_own_scales(tmp_path):
    stack = jax.vmap(lambda x: mxfp.quantize(x, "nvfp4"))(np.stack([W, 1e6 * W]))
    mesh = jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(stack, jax.NamedSharding(mesh, jax.P("experts")))
    tensors = {"moe.experts.down_proj.weight": sharded}
    mxfp.export(tmp_path, tensors, {"model_type": "mixtral"}, readers=["vllm"])
    loaded = mxfp.load(tmp_path)
    actual = [loaded[f"moe.experts.{expert}.w2.weight"].dequantize() for expert in range(2)]
    assert_allclose(actual, stack.dequantize(), rtol=2**-22)


def test_a_folder_brings_its_tokenizer_along(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "export"
    shutil.copytree(DATA / "llama", source)
    brought = {"tokenizer.json", "spiece.model", "generation_config.json", "chat_template.jinja"}
    for name in [*brought, "notes.txt", "train.py"]:
        (tmp_path / name).write_text(name)
        (source / name).symlink_to(tmp_path / name)  # As in the hub's cache.
    folder.mkdir()
    (folder / "tokenizer.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"another tokenizer\.json"):
        mxfp.export(folder, {"a": W}, source)
    assert contents(folder) == {"tokenizer.json": b"mine"}
    mxfp.export(folder, {"a": W}, source, overwrite=True)
    (tmp_path / "spiece.model").write_text("newer")
    mxfp.export(folder, {"a": W}, source)
    mxfp.export(folder, {"a": W}, folder)
    assert contents(folder).keys() == brought | {"config.json", "model.safetensors"}
    assert all(contents(folder)[name] == contents(source)[name] for name in brought)
    assert not any(path.is_symlink() for path in folder.iterdir())
    (source / "chat_template.jinja").unlink()
    with pytest.raises(FileExistsError, match=r"earlier export with chat_template\.jinja"):
        mxfp.export(folder, {"a": W}, source)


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
        (lambda q: {"experts.up": q[None], "experts.0.up.weight": q}, ValueError, "has that name"),
        (lambda q: {"experts.up": q[None], "experts.up_bias": W}, ValueError, "with biases"),
        (lambda q: {"experts.up": q[None].mT}, ValueError, "Transpose"),
        (
            lambda q: {"experts.gate_up_proj": mxfp.quantize(W[None], "fp8_block2d")},
            ValueError,
            "across gate and up",
        ),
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
