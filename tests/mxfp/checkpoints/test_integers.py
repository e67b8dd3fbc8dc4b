"""Integer checkpoints, as AutoGPTQ, AutoAWQ and compressed-tensors wrote and decode them."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax import P
from numpy.testing import assert_array_equal

import mxfp
from tests.mxfp.checkpoints.test_files import DATA
from tests.mxfp.checkpoints.test_schemes import load

ROOT = DATA / "integers"
FORMATS = {
    "gptq_4": ("int4", 32),
    "gptq_4_rows": ("int4", "row"),
    "gptq_8": ("int8", 32),
    "awq": ("int4", 32),
    "w4a16": ("int4", 32),
    "w4a16_asymmetric": ("int4", 32),
    "w4a16_rows": ("int4", "row"),
    "w8a16": ("int8", "row"),
    "w8a8": ("int8", "row"),
    "w8a8_tensor": ("int8", "row"),
    "w4a8": ("int4", 32),
}


def assert_decodes_as(name, tensors):
    with np.load(ROOT / "expected.npz") as arrays:
        expected = arrays[name]
    assert list(tensors) == ["0.weight"]
    assert tensors["0.weight"].format == mxfp.Format(*FORMATS[name], "f32")
    assert_array_equal(tensors["0.weight"].dequantize(expected.dtype), expected, strict=True)


def contents(folder):
    config = json.loads((folder / "config.json").read_bytes())
    return safetensors.numpy.load_file(folder / "model.safetensors"), config["quantization_config"]


def changed(name, folder, tensors=(), **settings):
    """Loads a checkpoint with other tensors and settings. A tensor that is None is left out."""
    old, stated = contents(ROOT / name)
    new = {k: x for k, x in (old | dict(tensors)).items() if x is not None}
    return load(folder, new, {"quantization_config": stated | settings})


@pytest.mark.parametrize("name", FORMATS)
def test_values_are_the_producers_own(name):
    assert_decodes_as(name, mxfp.load(ROOT / name))


@pytest.mark.parametrize("name", ["gptq_4", "gptq_8", "awq"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_shards_that_end_inside_a_word(name, spec):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:8], ("x",))
    q = mxfp.load(ROOT / name, lambda *_: jax.NamedSharding(mesh, spec))["0.weight"]
    assert not q.values.is_fully_replicated
    jax.tree.map(assert_array_equal, q, mxfp.load(ROOT / name)["0.weight"])


@pytest.mark.parametrize("name", ["w4a16", "w4a16_asymmetric", "w4a16_rows", "w8a16", "w8a8"])
def test_an_export_is_what_compressed_tensors_wrote(name, tmp_path):
    mxfp.export(tmp_path, mxfp.load(ROOT / name), ROOT / name)
    (ours, settings), (theirs, stated) = contents(tmp_path), contents(ROOT / name)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), ours, theirs)
    group, original = (x["config_groups"]["group_0"] for x in (settings, stated))
    assert group["weights"].items() <= original["weights"].items()
    assert group.get("input_activations") == original["input_activations"]
    assert settings["format"] == stated["format"]


@pytest.mark.parametrize("name", ["gptq_4", "gptq_8", "awq", "w8a8_tensor"])
@pytest.mark.filterwarnings("error")
def test_other_schemes_export_without_loss(name, tmp_path):
    mxfp.export(tmp_path, mxfp.load(ROOT / name), ROOT / name)
    assert_decodes_as(name, mxfp.load(tmp_path))


@pytest.mark.parametrize(
    ("word", "settings"),
    [
        (0x87654320, {"checkpoint_format": "gptq_v2"}),
        (0x7654321F, {}),
        (0x87654320 - 0x11111111, {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
    ],
)
def test_each_way_to_store_gptqs_zero_points(word, settings, tmp_path):
    zeros = {"0.qzeros": np.full((2, 4), word, np.uint32).view(np.int32)}
    q = changed("gptq_4", tmp_path, zeros, **settings)["0.weight"]
    assert q.zero_points[:8, 0].tolist() == [0, 2, 3, 4, 5, 6, 7, 8]


def test_older_folders_have_a_config_of_their_own_and_no_g_idx(tmp_path):
    for name, file, settings in (
        ("gptq_4", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ):
        tensors = {k: x for k, x in contents(ROOT / name)[0].items() if k != "0.g_idx"}
        (folder := tmp_path / name).mkdir()
        assert_decodes_as(name, load(folder, tensors, settings, file))


def test_activations_in_int8_are_for_int8_rows(tmp_path):
    w = np.ones((8, 128), "f")
    tensors = {f"{format}.weight": mxfp.quantize(w, format) for format in ("int8", "int4")}
    mxfp.export(tmp_path, tensors, activations="int8", readers=[])
    groups = contents(tmp_path)[1]["config_groups"].values()
    inputs = {group["format"]: group.get("input_activations", {}).get("type") for group in groups}
    assert inputs == {"int-quantized": "int", "pack-quantized": None}


def test_stacked_experts(rng, tmp_path):
    q = mxfp.quantize(rng.normal(size=(2, 12, 128)), "int4")
    mxfp.export(tmp_path, {"mlp.experts.gate_up_proj": q}, readers=["vllm"])
    up = mxfp.load(tmp_path)["mlp.experts.1.up_proj.weight"]
    assert_array_equal(up.dequantize(), q.dequantize()[1, 6:])


def in_a_group(**weights):
    return {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4} | weights}}}


WORDS = np.zeros((2, 4), np.int32)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "words"),
    [
        ("gptq_desc_act", {}, {}, "g_idx.*desc_act"),
        ("gptq_8_asymmetric", {}, {}, "qweight.*zero points"),
        ("gptq_4", {}, {"bits": 3}, "GPTQ scheme.*bits=3"),
        ("gptq_4", {}, {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq_4", {}, {"adapter": {"rank": 8}}, "adapter"),
        ("gptq_4", {"0.qzeros": WORDS[:, :3]}, {}, "not those of 4 or 8 bits"),
        ("gptq_4", {"0.qzeros": None}, {}, "'0.qzeros' is missing"),
        ("gptq_4", {"0.qzeros": WORDS - 1}, {"meta": "gptqmodel:7.7.0"}, "gptq_v2"),
        ("gptq_4", {"0.lora_A": WORDS}, {}, "lora_A.*no such tensor"),
        ("gptq_4", {}, {"quant_method": "awq"}, "not those of 4 or 8 bits"),
        ("awq", {}, {"version": "gemv"}, "AWQ scheme.*gemv"),
        ("w4a16", {}, in_a_group(num_bits=6), "num_bits=6"),
        ("w4a16", {}, in_a_group(actorder="group"), "actorder"),
        ("w4a16", {"0.weight_g_idx": WORDS[0]}, {}, "reordered columns"),
        ("w4a16", {"0.weight_scale": np.ones((5, 2), "f")}, {}, "no other blocks"),
        ("w4a16_asymmetric", {"0.weight_zero_point": None}, {}, "weight_zero_point' is missing"),
        ("w8a8", {"0.weight_zero_point": np.ones((10, 1), np.int8)}, {}, "zero points"),
    ],
)
def test_what_a_qtensor_cannot_hold_is_refused_by_name(name, tensors, settings, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        changed(name, tmp_path, tensors, **settings)


def test_without_a_config_gptq_is_not_told_from_awq(tmp_path):
    with pytest.raises(ValueError, match="GPTQ or AWQ, without a config"):
        load(tmp_path, contents(ROOT / "awq")[0])
