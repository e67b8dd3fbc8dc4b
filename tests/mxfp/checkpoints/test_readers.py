"""What `export` says of readers. test_families holds what it says of transformers to the truth."""

import functools
import json

import numpy as np
import pytest

import mxfp

pytestmark = pytest.mark.filterwarnings("error")
W = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float32)
LINEAR, EXPERT = "layers.0.mlp.down_proj.weight", "layers.0.mlp.experts.0.down_proj.weight"


@functools.cache
def packed(format):
    return mxfp.quantize(W, format)


@pytest.mark.parametrize(
    ("format", "activations", "linear", "experts"),
    [  # The initials of transformers, vLLM and SGLang.
        ("fp8", None, "tvs", "t"),
        ("fp8", "fp8", "tvs", "tvs"),
        ("fp8", "mxfp4", "t", "t"),
        ("fp8_tensor", None, "tvs", "t"),
        ("fp8_tensor", "fp8", "tvs", "tvs"),
        ("fp8_block", None, "t", ""),
        ("fp8_block2d", None, "tv", ""),
        ("fp8_block2d", "fp8", "tvs", "vs"),
        ("mxfp8", None, "tv", "v"),
        ("mxfp8", "fp8", "tvs", "v"),
        ("mxfp6", None, "tv", "tv"),
        ("mxfp4", None, "tvs", "tvs"),
        ("mxfp4", "mxfp4", "tvs", "tvs"),
        ("nvfp4", None, "tvs", "vs"),
        ("nvfp4", "mxfp8", "t", ""),
        ("int8", None, "tvs", "tvs"),
        ("int8", "int8", "tvs", "v"),
        ("int4", None, "tvs", "vs"),
        (mxfp.Format("int4", 16, "f32"), None, "t", ""),
    ],
)
def test_a_named_reader_takes_it_or_refuses(format, activations, linear, experts, tmp_path):
    for name, initials in {LINEAR: linear, EXPERT: experts}.items():
        for reader in ("transformers", "vLLM", "SGLang"):
            export = functools.partial(mxfp.export, activations=activations, readers=[reader])
            if reader[0].lower() in initials:
                export(tmp_path, {name: packed(format)})
            else:
                with pytest.raises(ValueError, match=f"{reader} .*{name}"):
                    export(tmp_path, {name: packed(format)})


def test_by_default_servers_get_a_warning_and_transformers_an_error(tmp_path):
    with pytest.warns(UserWarning, match="vLLM has no kernel.*activations='fp8'.*SGLang") as caught:
        mxfp.export(tmp_path, {EXPERT: packed("fp8")})
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match=r"misreads.*in mxfp4.*readers=\['vllm', 'sglang'\]"):
        mxfp.export(tmp_path, {EXPERT: packed("nvfp4")})
    with pytest.raises(ValueError, match="Unknown reader 'vlm'"):
        mxfp.export(tmp_path, {EXPERT: packed("nvfp4")}, readers=["vlm"])


@pytest.mark.parametrize(
    "names",
    ["gate_proj up_proj", "q_proj v_proj", "w1 w3", "q_a_proj kv_a_proj_with_mqa", "query key"],
)
def test_layers_that_a_server_fuses_must_be_alike(names, tmp_path):
    first, second = (f"layers.0.{name}.weight" for name in names.split())
    q = packed("nvfp4")
    mxfp.export(tmp_path, {first: q[:64], second: q[64:]})
    for other in (mxfp.quantize(2 * W, "nvfp4"), packed("mxfp4"), W):
        with pytest.warns(UserWarning, match=f"vLLM fuses {first}, {second}"):
            mxfp.export(tmp_path, {first: q, second: other})


@pytest.mark.parametrize(
    ("model_type", "formats", "words"),
    [
        ("mixtral", {"0.experts.0.w1": "fp8", "0.experts.1.w2": None}, "one format"),
        ("mixtral", {"0.experts.0.w2": "mxfp4", "1.experts.0.w2": None}, "all of a model's"),
        ("mixtral", {"0.experts.0.w2": "mxfp4", "1.experts.0.w2": "mxfp6"}, "all of a model's"),
        ("gemma4_text", {"0.experts.0.down_proj": "mxfp4"}, "only as stacks"),
        ("nomic_bert", {"0.attn.Wqkv": "fp8"}, "without their scales"),
        ("dinov2", {"0.mlp.fc1": "fp8"}, "no packed layer"),
        ("llama", {"embed_tokens": "mxfp4", "lm_head": "fp8"}, "fewer than 8 bits"),
        ("gpt_neox", {"0.dense": "fp8", "embed_out": "mxfp4"}, "embed_out"),
    ],
)
def test_what_transformers_would_misread_is_an_error(model_type, formats, words, tmp_path):
    tensors = {f"{name}.weight": packed(f) if f else W for name, f in formats.items()}
    with pytest.raises(ValueError, match=f"transformers .*{words}"):
        mxfp.export(tmp_path / "model", tensors, {"model_type": model_type})
    assert not list(tmp_path.iterdir())


def test_a_conv1d_layer_is_not_transposed(tmp_path):
    name, gpt2 = "h.0.attn.c_attn.weight", {"model_type": "gpt2"}
    with pytest.raises(ValueError, match="along its last axis"):
        mxfp.export(tmp_path, {name: packed("mxfp4").T[:64]}, gpt2)
    with pytest.raises(ValueError, match="untransposed"):
        mxfp.export(tmp_path, {name: packed("mxfp4")[:, :64]}, gpt2)


def test_a_mix_that_transformers_runs_only_in_bfloat16_says_so(tmp_path):
    config = {"model_type": "llama", "torch_dtype": "float32"}
    mxfp.export(tmp_path, {"a.weight": packed("mxfp4")}, config)
    assert json.loads((tmp_path / "config.json").read_bytes())["torch_dtype"] == "float32"
    with pytest.warns(UserWarning, match="bfloat16 in place of float32"):
        mxfp.export(tmp_path, {"a.weight": packed("mxfp4"), "b.weight": packed("fp8")}, config)
    assert json.loads((tmp_path / "config.json").read_bytes())["torch_dtype"] == "bfloat16"
