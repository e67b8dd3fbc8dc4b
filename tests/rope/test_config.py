import itertools
import json
import pathlib
import re
import types
import warnings

import numpy as np
import pytest

from mxfp.rope import Rope, Yarn

FIXTURES = np.load(pathlib.Path(__file__).parents[1] / "data/rope_fixtures.npz")
INDEX = json.loads(FIXTURES["index"].item())
LLAMA = {"model_type": "llama", "head_dim": 64, "max_position_embeddings": 4096}


@pytest.mark.filterwarnings("ignore:Rope does not apply")
@pytest.mark.parametrize("name", INDEX["cases"])
def test_against_transformers(name):
    case = INDEX["cases"][name]
    for layer in case["layers"]:
        rope = Rope.from_config(case["old"], layer)
        assert rope == Rope.from_config(case["new"], layer)
        before, after = FIXTURES[f"{name}/{layer}"][:, None, :, None]
        # transformers holds its angles in float32.
        tolerance = 1e-4 * np.abs(before).max()
        np.testing.assert_allclose(rope(before, INDEX["positions"]), after, atol=tolerance)
        assert rope.softmax_factor == pytest.approx(case["softmax_factor"])


def test_every_source_reads_alike(tmp_path):
    text = '\ufeff{"model_type": "llama",\r\n"rope_theta":1e4,"head_dim":64.0,"rope_scaling":null}'
    (tmp_path / "config.json").write_bytes(text.encode())
    sources = [
        tmp_path,
        str(tmp_path / "config.json"),
        LLAMA | {"rope_theta": 10000, "rope_parameters": {"rope_type": None}},
        types.SimpleNamespace(**LLAMA),
        types.SimpleNamespace(to_dict=lambda: LLAMA),
        {"model_type": "llava", "head_dim": 8, "text_config": types.SimpleNamespace(**LLAMA)},
    ]
    assert {Rope.from_config(source) for source in sources} == {Rope(64)}


@pytest.mark.filterwarnings("ignore:Rope does not apply")
def test_which_spelling_wins():
    yarn = {
        "rope_type": "yarn",
        "factor": 2,
        "original_max_position_embeddings": 9,
        "rope_theta": 7,
    }
    config = LLAMA | {"rope_scaling": yarn, "rope_parameters": {"rope_theta": 8}, "rope_theta": 6}
    assert Rope.from_config(config) == Rope(64, 7, scaling=Yarn(2, 9))
    assert Rope.from_config(config | {"original_max_position_embeddings": 5}).scaling == Yarn(2, 5)
    assert yarn.keys() == {"rope_type", "factor", "original_max_position_embeddings", "rope_theta"}


@pytest.mark.parametrize(("mscale", "scale"), [(1, 0.13523378), (0.707, 0.11472139)])
def test_deepseeks_softmax_scale(mscale, scale):
    yarn = {"type": "yarn", "factor": 40, "mscale": mscale, "mscale_all_dim": mscale}
    config = {"qk_rope_head_dim": 64, "max_position_embeddings": 4096, "rope_scaling": yarn}
    rope = Rope.from_config(config | {"model_type": "new"}, layout="interleaved")
    assert (rope.layout, rope.partial, rope.amplitude) == ("interleaved", "last", 1)
    assert rope.softmax_factor / 192**0.5 == pytest.approx(scale)


def test_a_key_that_is_not_applied_is_named():
    with pytest.warns(UserWarning, match="llama_4_scaling_beta") as caught:
        Rope.from_config({"model_type": "ministral3"})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"model_type": "new", "vision_config": {"rope_theta": 7}}, "vision_config.rope_theta"),
        ({"model_type": "new", "no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"blocks": [{}, {"rotary_base": 7}]}, "blocks.1.rotary_base"),
        ({"text_config": LLAMA, "rope_theta": 5e5}, "rope_theta"),
        (
            {"text_config": types.SimpleNamespace(**LLAMA, use_dynamic_ntk=True)},
            "text_config.use_dynamic_ntk",
        ),
        ({"nope_layer_interval": 4}, "nope_layer_interval"),
        ({"attn_config": {"alibi": True}}, "attn_config.alibi"),
        ({"position_embedding_type": "nope"}, "position_embedding_type"),
        ({"rope_scaling": {"mrope_interleaved": True}}, "rope_scaling.mrope_interleaved"),
        (
            {"model_type": "qwen3_vl", "rope_scaling": {"mrope_interleaved": False}},
            "rope_scaling.mrope_interleaved",
        ),
        ({"use_rope": False}, "use_rope"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"rope_scaling": {"type": "default", "factor": 4}}, "rope_scaling.factor"),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "rope_theta"),
    ],
)
def test_it_warns_wherever_the_key_stands(settings, path):
    with pytest.warns(UserWarning, match=f"config's {path}\\. "):
        Rope.from_config(LLAMA | settings, layout="half")


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"swa_rope_theta": 5e4}, "swa_rope_theta"),
        ({"rope_ratio": 500}, "rope_ratio"),
        ({"attn_config": {"rope_theta": 5e5}}, "attn_config.rope_theta"),
        ({"use_rope": False}, "use_rope"),
    ],
)
def test_an_unknown_model_may_rotate_by_a_key_that_is_not_applied(settings, path):
    with pytest.raises(ValueError, match=f"config's {path}, which may change"):
        Rope.from_config(LLAMA | {"model_type": "new"} | settings, layout="half")


def test_real_configs_warn_only_of_what_is_not_applied():
    warned = set()
    for case in INDEX["cases"].values():
        for config, layer in itertools.product((case["old"], case["new"]), case["layers"]):
            with warnings.catch_warnings(record=True, action="always") as caught:
                Rope.from_config(config, layer)
            for warning in caught:
                paths = re.search(r"config's (.*?)\. If", str(warning.message))[1].split(", ")
                warned |= {(config["model_type"], path.rpartition(".")[2]) for path in paths}
    assert warned == {
        ("llama", "partial_rotary_factor"),
        ("minimax_m3_vl_text", "rotary_dim"),
        ("ministral3", "llama_4_scaling_beta"),
        ("mistral4", "llama_4_scaling_beta"),
    }


@pytest.mark.filterwarnings("error")
def test_a_scheme_added_to_a_config_keeps_its_theta():
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    config = LLAMA | {"rope_scaling": yarn, "rope_interleaved": False}
    flat = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert Rope.from_config(config | flat) == Rope(64, 1e6, scaling=Yarn(4, 1024))
    flat["rope_parameters"]["mrope_section"] = [8, 12, 12]
    assert Rope.from_config(config | flat).mrope_section == (8, 12, 12)
    nested = {"full_attention": {"rope_theta": 7}, "sliding_attention": {"rope_theta": 8}}
    config |= {"model_type": "gemma3_text", "rope_parameters": nested}
    assert Rope.from_config(config, "full_attention") == Rope(64, 7, scaling=Yarn(4, 1024))
    assert Rope.from_config(config, "sliding_attention") == Rope(64, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "new"])
def test_interleaved_sections(family):
    parameters = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    config = {"text_config": {"model_type": family, "rope_parameters": parameters, "head_dim": 256}}
    expected = Rope(64, 1e7, partial="first", mrope_section=(11, 11, 10), mrope_interleaved=True)
    assert Rope.from_config(config, layout="half") == expected


@pytest.mark.filterwarnings("error")
def test_qwen2_vls_own_spelling():
    config = {"model_type": "qwen2_vl", "hidden_size": 3584, "num_attention_heads": 28}
    config |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    assert Rope.from_config(config) == Rope(128, 1e6, mrope_section=[16, 24, 24])


@pytest.mark.parametrize(
    ("settings", "layer", "words"),
    [
        ({"model_type": "llama9"}, None, "layout="),
        ({"model_type": None}, None, "layout="),
        ({"rope_scaling": {"type": "axial"}}, None, "axial"),
        ({"rope_scaling": {"mrope_section": [8, 8]}}, None, "three counts"),
        ({"rope_scaling": {"mrope_section": [8, 8, 8]}}, None, "add up"),
        (
            {"model_type": "ernie4_5", "rope_scaling": {"mrope_section": [8, 8, 16]}},
            None,
            "its own",
        ),
        ({"model_type": "deepseek_v3", "mla_use_nope": True}, None, "mla_use_nope.*no RoPE"),
        ({"rope_scaling": {"type": "dynamic", "factor": 1, "alpha": 9}}, None, "alpha"),
        ({"rope_scaling": {"type": "linear"}}, None, "no 'factor'"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, None, "low_freq_factor"),
        ({"rope_scaling": {"factor": 8}}, None, "rope_type"),
        ({"rope_theta": "big"}, None, "rope_theta='big'"),
        ({"head_dim": None}, None, "hidden_size"),
        ({"model_type": "falcon", "alibi": True}, None, "no RoPE"),
        ({"model_type": "gemma3_text"}, None, "layer_type="),
        ({"model_type": "gemma3_text"}, "sliding", "sliding_attention"),
        ({"model_type": "cohere2"}, "full_attention", "no RoPE"),
        ({"layer_types": ["a", "b"], "no_rope_layers": [1, 0]}, "b", "no RoPE"),
    ],
)
def test_it_does_not_guess(settings, layer, words):
    with pytest.raises(ValueError, match=words):
        Rope.from_config(LLAMA | settings, layer)


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        Rope.from_config(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json is not JSON"):
        Rope.from_config(tmp_path)
