"""Keys as the text models of transformers rotate them, at positions along three axes."""

import copy
import importlib

import numpy as np
import pytest

from mxfp.rope import Rope
from mxfp.rope._families import FAMILIES

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:Rope")]
SMALL = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].sections])
def test_against_transformers(family, is_given, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = SMALL | {"model_type": f"{family}_text"}
    if family == "glm4v":  # Its default sections are for half of a head.
        settings["partial_rotary_factor"] = 0.5
    if is_given:
        time, height, width = FAMILIES[family].sections
        settings["rope_scaling"] = YARN | {"mrope_section": [time + 5, height - 1, width - 4]}
    default = transformers.CONFIG_MAPPING[family]().get_text_config()
    config = type(default)(**copy.deepcopy(settings))
    name = type(config).__module__.replace("configuration_", "modeling_")
    members = vars(importlib.import_module(name))
    embedding = next(
        cls
        for name, cls in members.items()
        if name.endswith(("TextRotaryEmbedding", "VLRotaryEmbedding", "OmniRotaryEmbedding"))
    )
    positions = rng.integers(200, size=(3, 2, 7))
    x = torch.tensor(rng.normal(size=(2, 2, 7, getattr(config, "head_dim", None) or 128))).float()
    tables = embedding(config)(x, torch.tensor(positions))
    expected = members["apply_rotary_pos_emb"](x, x, *tables)[1].transpose(1, 2)
    rope = Rope.from_config(settings)
    assert rope == Rope.from_config(config)
    # transformers holds its angles in float32.
    np.testing.assert_allclose(rope(x.transpose(1, 2).numpy(), positions), expected, atol=2e-4)
