"""Published layouts, built in NumPy as their producers' source describes them."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mxfp
from tests.mxfp.checkpoints.test_files import write

rng = np.random.default_rng(0)
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
CODES = rng.integers(16, size=(2, 6, 64))
BYTES = (CODES[..., ::2] | CODES[..., 1::2] << 4).astype(np.uint8)
EXPONENTS = rng.integers(120, 130, (2, 6, 2)).astype(np.uint8)
MXFP4 = FP4[CODES] * np.repeat(2.0 ** (EXPONENTS - 127.0), 32, -1)
BLOCK_SCALES = rng.uniform(1, 400, (2, 6, 4)).astype(ml_dtypes.float8_e4m3fn)
NVFP4 = FP4[CODES] * np.repeat(BLOCK_SCALES.astype(float), 16, -1)
FP8 = rng.uniform(-400, 400, (2, 130, 200)).astype(ml_dtypes.float8_e4m3fn)
HALVES = np.float32([0.5, 0.25])


def powers(*shape):
    return (2.0 ** rng.integers(-9, 9, shape)).astype(np.float32)


def times_blocks(scales, rows, columns):
    return FP8.astype(float) * scales.repeat(rows, -2).repeat(columns, -1)[..., :130, :200]


def load(folder, tensors, settings=None, file="config.json", metadata=None):
    write(folder / "model.safetensors", tensors, metadata)
    if settings:
        (folder / file).write_text(json.dumps(settings))
    return mxfp.load(folder)


def stating(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def grouped(packing="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return stating("compressed-tensors", format=packing, config_groups={"group_0": group})


S128, S64, S100, ROWS, COLUMNS = (
    powers(2, *shape) for shape in [(2, 2), (3, 4), (2, 2), (130,), (200,)]
)
DEEPSEEK = stating("fp8", weight_block_size=[128, 128], fmt="e4m3", activation_scheme="dynamic")
MODELOPT = stating("modelopt", quant_algo="NVFP4", producer={"name": "modelopt"}, group_size=16)
MODELOPT_FP8 = stating("modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")
NVFP4_LAYER = {
    "a.weight": BYTES[0],
    "a.weight_scale": BLOCK_SCALES[0],
    "a.weight_scale_2": HALVES[0],
}
FP8_LAYER = {"a.weight": FP8[0], "a.weight_scale": HALVES[:1]}
LAYOUTS = {
    "fused fp8 experts": (
        {"e.up": FP8, "e.up_scale_inv": S128},
        DEEPSEEK,
        times_blocks(S128, 128, 128),
    ),
    "DeepSeek-V4 fp8": (
        {"a.weight": FP8[0], "a.scale": S128[0].astype(ml_dtypes.float8_e8m0fnu)},
        DEEPSEEK,
        times_blocks(S128, 128, 128)[0],
    ),
    "DeepSeek-V4 fp4": (
        {
            "a.weight": BYTES[0].view(np.int8),
            "a.scale": EXPONENTS[0].view(ml_dtypes.float8_e8m0fnu),
        },
        DEEPSEEK,
        MXFP4[0],
    ),
    "Mistral": (
        {"a.weight": FP8[0], "a.qscale_weight": ml_dtypes.bfloat16(0.5)},
        None,
        FP8[0].astype(float) / 2,
    ),
    "a text_config's blocks of 64": (
        {"a.weight": FP8[0], "a.weight_scale_inv": S64[0]},
        {"text_config": stating("fp8", weight_block_size=[64.0, 64.0])},
        times_blocks(S64, 64, 64)[0],
    ),
    "oblong blocks": (
        {"a.weight": FP8[0], "a.weight_scale": S64[0, :2]},
        grouped(strategy="block", block_structure="128x64"),
        times_blocks(S64[:, :2], 128, 64)[0],
    ),
    "ModelOpt's blocks": (
        {"a.weight": FP8[0], "a.weight_scale": S128[0, :, None, :, None]},
        stating("modelopt", quant_algo="FP8_PB_WO"),
        times_blocks(S128, 128, 128)[0],
    ),
    "ModelOpt's experts": (
        {"e.up": BYTES, "e.up_weight_scale": BLOCK_SCALES, "e.up_weight_scale_2": HALVES},
        MODELOPT,
        NVFP4 * HALVES[:, None, None],
    ),
    "ModelOpt's experts as [in, out]": (
        {"e.up": BYTES.mT, "e.up_weight_scale": BLOCK_SCALES.mT, "e.up_weight_scale_2": HALVES[0]},
        MODELOPT,
        NVFP4.mT / 2,
    ),
    "ModelOpt's experts by row": (
        {"e.up": FP8, "e.up_weight_scale": ROWS},
        MODELOPT_FP8,
        FP8.astype(float) * ROWS[:, :, None],
    ),
    "ModelOpt's experts by column": (
        {"e.up": FP8, "e.up_weight_scale": COLUMNS},
        MODELOPT_FP8,
        FP8.astype(float) * COLUMNS[:, None],
    ),
    "ModelOpt's experts by tensor": (
        {"e.up": FP8, "e.up_weight_scale": HALVES},
        stating("modelopt", quant_algo="FP8"),
        FP8.astype(float) * HALVES[:, None, None],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_values(name, tmp_path):
    tensors, config, expected = LAYOUTS[name]
    loaded = load(tmp_path, tensors, config)
    assert list(loaded) == list(tensors)[:1]
    assert_array_equal(loaded.popitem()[1].dequantize("float32"), expected)


def test_a_group_that_names_a_layer_decides_its_block(tmp_path):
    def group(target, size):
        return {
            "targets": [target],
            "weights": {"strategy": "block", "block_structure": [size] * 2},
        }

    config = stating(
        "compressed-tensors", config_groups={0: group("a", 128), 1: group("re:b", 100)}
    )
    tensors = {"a.weight": FP8[0], "a.weight_scale": S128[0]}
    loaded = load(tmp_path, tensors | {"b.weight": FP8[0], "b.weight_scale": S100[0]}, config)
    assert_array_equal(loaded["a.weight"].dequantize("f"), times_blocks(S128, 128, 128)[0])
    assert_array_equal(loaded["b.weight"].dequantize("f"), times_blocks(S100, 100, 100)[0])


def test_static_scales_and_other_tensors_come_as_arrays(tmp_path):
    others = {"a.input_scale": HALVES, "a.k_scale": HALVES, "a.bias": HALVES, "norm.scale": HALVES}
    others |= {"norm.weight": HALVES, "router.table": CODES[0].astype(np.int32)}
    loaded = load(tmp_path, NVFP4_LAYER | others, MODELOPT)
    assert_array_equal(loaded.pop("a.weight").dequantize("f"), NVFP4[0] / 2)
    np.testing.assert_equal({name: np.asarray(x) for name, x in loaded.items()}, others)


MLX = {"a.weight": BYTES[0].view(np.uint32), "a.scales": EXPONENTS[0]}


def rotated(*locations, **options):
    config, steps = grouped(), [{"targets": ["Linear"], "location": place} for place in locations]
    groups = {"R1": {"type": "hadamard", "apply": steps, "head_dim": 64} | options}
    config["quantization_config"]["transform_config"] = {"config_groups": groups}
    return config


def test_rotations_that_are_folded_into_the_weights_load(tmp_path):
    loaded = load(tmp_path, FP8_LAYER, rotated("weight_input", "weight_output"))
    assert_array_equal(loaded["a.weight"].dequantize("f"), FP8[0].astype(float) / 2)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (FP8_LAYER, rotated("weight_input", "input"), "compressed-tensors.*transform_config"),
        (FP8_LAYER, rotated("weight_input", requires_grad=True), "transform_config"),
        (FP8_LAYER, grouped(symmetric=False), "symmetric=False"),
        (FP8_LAYER, grouped(actorder="group"), "actorder"),
        (FP8_LAYER, grouped("pack-quantized", type="int"), "pack-quantized"),
        (FP8_LAYER, stating("compressed-tensors", sparsity_config={"format": "x"}), "sparsity"),
        (FP8_LAYER, stating("fp8", swizzled=True), "fp8 scheme.*swizzled=True"),
        (FP8_LAYER, stating("fp8", weight_block_size=[0, 8]), "two positive integers"),
        (FP8_LAYER, {"text_config": stating("quark")}, "quark"),
        (FP8_LAYER, {"quantization_config": "fp8"}, "scheme 'fp8'"),
        (FP8_LAYER | {"a.rotation": HALVES}, None, "'a.rotation'.*no such tensor"),
        (NVFP4_LAYER | {"a.pre_quant_scale": HALVES}, MODELOPT, "pre_quant_scale.*AWQ"),
        (NVFP4_LAYER, stating("modelopt", quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (NVFP4_LAYER | {"a.comfy_quant": BYTES[0, 0]}, None, "comfy_quant.*ComfyUI"),
        (NVFP4_LAYER, DEEPSEEK, "unknown"),
        (MLX, None, "MLX"),
        (MLX, {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "MLX"),
        ({"a.weight": BYTES[0].view(np.int8), "a.weight_scale": HALVES}, None, "unknown"),
        ({"a.weight": BYTES[0].view(np.int8)}, None, "unknown"),
        ({"e.up": BYTES}, MODELOPT, "unknown"),
        ({"e.up": BYTES, "e.up_weight_scale": BLOCK_SCALES}, None, "up_weight_scale_2' is missing"),
        ({"e.up_blocks": BYTES}, None, "up_scales' is missing"),
        ({"e.up": FP8[..., :130], "e.up_weight_scale": ROWS}, MODELOPT_FP8, "rows and the columns"),
    ],
)
def test_anything_else_is_refused_by_name(tensors, config, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        load(tmp_path, tensors, config)


def test_settings_outside_config_json_count(tmp_path):
    with pytest.raises(ValueError, match="ComfyUI"):
        load(tmp_path, NVFP4_LAYER, metadata={"_quantization_metadata": "{}"})
    mistral = {"qformat_weight": "fp8_e4m3", "block_size_out": 64, "block_size_in": 64}
    tensors = {"a.weight": FP8[0], "a.qscale_weight": S64[0]}
    loaded = load(tmp_path, tensors, {"quantization": mistral}, "params.json")
    assert_array_equal(loaded["a.weight"].dequantize("f"), times_blocks(S64, 64, 64)[0])
    awq = {"quantization": {"quant_algo": "W4A16_AWQ"}}
    with pytest.raises(ValueError, match=r"hf_quant_config\.json.*W4A16_AWQ"):
        load(tmp_path, NVFP4_LAYER, awq, "hf_quant_config.json")


def test_a_folder_is_one_whole_model(tmp_path):
    shard = write(tmp_path / "model-00001-of-00002.safetensors", {"a": HALVES, "stale": HALVES})
    with pytest.raises(ValueError, match="one shard of a model"):
        mxfp.load(tmp_path)
    assert mxfp.load(shard).keys() == {"a", "stale"}
    index = {"weight_map": {"a": shard.name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert mxfp.load(tmp_path).keys() == {"a"}
    write(tmp_path / "model.safetensors", {"a": 2 * HALVES})
    with pytest.raises(ValueError, match="left from another save"):
        mxfp.load(tmp_path)
