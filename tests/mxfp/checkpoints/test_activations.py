import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mxfp
from tests.mxfp.checkpoints.test_files import DATA
from tests.mxfp.checkpoints.test_readers import packed
from tests.mxfp.checkpoints.test_schemes import DEEPSEEK, stating

pytestmark = pytest.mark.filterwarnings("error")
STATIC = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}


def settings_in(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def inputs_in(folder):
    """The bits, strategy, block and kind of each group's activations."""
    groups = [g.get("input_activations") for g in settings_in(folder)["config_groups"].values()]
    return [g and (g["num_bits"], g["strategy"], g.get("group_size"), g["dynamic"]) for g in groups]


def test_fp8_activations_have_the_blocks_of_each_layers_kernel(tmp_path):
    expected = {
        "fp8": (8, "token", None, True),
        "fp8_tensor": (8, "tensor", None, True),
        "fp8_block2d": (8, "group", 128, True),
        "mxfp8": (8, "group", 32, True),
        "mxfp4": (8, "token", None, True),
        "nvfp4": None,
    }
    mxfp.export(tmp_path, {f"{f}.weight": packed(f) for f in expected}, activations="fp8")
    assert inputs_in(tmp_path) == list(expected.values())
    before = settings_in(tmp_path)
    mxfp.export(tmp_path, mxfp.load(tmp_path))
    assert settings_in(tmp_path) == before
    mxfp.export(tmp_path, mxfp.load(tmp_path), activations=False, readers=[])
    assert not any(inputs_in(tmp_path))


@pytest.mark.parametrize(
    ("format", "activations", "words"),
    [("fp8", "nvfp4", "on each call"), ("nvfp4", "fp8", "no layer"), ("fp8", "fp9", "Unknown")],
)
def test_activations_that_cannot_be_declared(format, activations, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        mxfp.export(tmp_path, {"a.weight": packed(format)}, activations=activations)


@pytest.mark.parametrize("name", ["fp8", "fp8_dynamic", "fp8_block", "nvfp4a16"])
def test_a_scheme_of_compressed_tensors_survives(name, tmp_path):
    tensors = mxfp.load(DATA / name)
    mxfp.export(tmp_path, tensors, DATA / name)
    (old,), (new,) = (settings_in(f)["config_groups"].values() for f in (DATA / name, tmp_path))
    assert new.get("input_activations") == old["input_activations"]
    loaded = mxfp.load(tmp_path)
    assert loaded.keys() == tensors.keys()
    assert_array_equal(loaded.get("0.input_scale"), tensors.get("0.input_scale"))


@pytest.mark.parametrize(
    ("format", "scale", "config", "inputs", "written"),
    [
        ("fp8_block2d", None, DEEPSEEK, (8, "group", 128, True), {}),
        ("mxfp8", None, stating("modelopt", quant_algo="MXFP8"), (8, "group", 32, True), {}),
        ("nvfp4", None, stating("modelopt", quant_algo="W4A16_NVFP4"), None, {}),
        ("fp8_tensor", "input_scale", {}, (8, "tensor", None, False), {"input_scale": 0.25}),
        (
            "fp8_tensor",
            "activation_scale",
            stating("fp8", activation_scheme="static"),
            (8, "tensor", None, False),
            {"input_scale": 0.25},
        ),
        (
            "nvfp4",
            "input_scale",
            stating("modelopt", quant_algo="NVFP4"),
            (4, "tensor_group", 16, "local"),
            {"input_global_scale": 4},
        ),
    ],
)
def test_other_producers_schemes_are_translated(format, scale, config, inputs, written, tmp_path):
    scales = {f"a.{scale}": np.float32(0.25)} if scale else {}
    mxfp.export(tmp_path, {"a.weight": packed(format)} | scales, config)
    assert inputs_in(tmp_path) == [inputs]
    loaded = mxfp.load(tmp_path)
    assert {n[2:]: x.item() for n, x in loaded.items() if n != "a.weight"} == written


@pytest.mark.parametrize(
    "change", [lambda x: x | {"0.weight": packed("nvfp4")}, lambda x: {"0.weight": x["0.weight"]}]
)
def test_a_scheme_that_no_longer_fits_is_not_dropped_silently(change, tmp_path):
    tensors = change(mxfp.load(DATA / "fp8"))
    with pytest.warns(UserWarning, match="activations of 0 .* stay in floats"):
        mxfp.export(tmp_path, tensors, DATA / "fp8")
    assert inputs_in(tmp_path) == [None]
    assert "0.input_scale" not in mxfp.load(tmp_path)


def test_a_caches_scheme_survives(tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(DATA / "llama/config.json", source)
    settings = {"quantization": {"quant_algo": "W4A16_NVFP4", "kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(settings))
    weight = {"attn.k_proj.weight": packed("fp8")}
    mxfp.export(tmp_path / "a", weight | {"attn.k_proj.k_scale": np.float32(2)}, source)
    mxfp.export(tmp_path / "b", mxfp.load(tmp_path / "a"), tmp_path / "a")
    assert settings_in(tmp_path / "b")["kv_cache_scheme"] == STATIC
    assert mxfp.load(tmp_path / "b")["attn.k_scale"].tolist() == [2]
    with pytest.warns(UserWarning, match="cache stays in floats"):
        mxfp.export(tmp_path / "b", weight)
    assert "kv_cache_scheme" not in settings_in(tmp_path / "b")


def test_each_stacked_expert_gets_its_static_scale(tmp_path):
    tensors = {"experts.gate_up_proj": packed("nvfp4").reshape(2, 64, 128)}
    tensors["experts.gate_up_proj_input_scale"] = np.float32([0.5, 0.25])
    mxfp.export(tmp_path, tensors, stating("modelopt", quant_algo="NVFP4"), readers=["vllm"])
    scales = {n: x.item() for n, x in mxfp.load(tmp_path).items() if not n.endswith("weight")}
    kinds = "gate_proj", "up_proj"
    assert scales == {f"experts.{e}.{k}.input_global_scale": 2 << e for e in (0, 1) for k in kinds}


@pytest.mark.parametrize("scheme", [None, "static", {"num_bits": 8, "type": "float"}, "NVFP4"])
def test_other_spellings_of_a_caches_scheme(scheme, recwarn, tmp_path):
    tensors = {"attn.k_proj.weight": packed("fp8"), "attn.k_scale": np.float32([2])}
    mxfp.export(tmp_path, tensors, stating("fp8", kv_cache_scheme=scheme))
    expected = (None, 1) if scheme == "NVFP4" else (STATIC, 0)
    assert (settings_in(tmp_path).get("kv_cache_scheme"), len(recwarn)) == expected
