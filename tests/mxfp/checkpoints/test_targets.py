import random
import re

import pytest

from mxfp._checkpoints.targets import patterns

LAYERS = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate", "mlp.shared_experts.up_proj"]
LAYERS += ["mlp.experts.0.up_proj", "mlp.experts.11.up_proj", "mlp.0", "block.1.self_attn.q_proj"]
# Prefixes in a checkpoint, and in a reader.
MODELS = [
    {"model.layers": "layers"},
    {"layers": "wav2vec2.layers"},
    {"encoder.block": "t5.encoder.block", "decoder.block": "t5.decoder.block"},
    {"model.layers": "model.language_model.layers", "visual.layers": "model.visual.layers"},
    {
        "language_model.model.layers": "model.language_model.layers",
        "vision_tower.vision_model.encoder.layers": "model.vision_tower.encoder.layers",
        "audio_tower.encoder.layers": "model.audio_tower.encoder.layers",
    },
    {"a.b": "a.b", "b.a": "b.a", "model.a.b": "model.a.b"},
]


def kinds_of(name, targets):
    return [kind for kind, own in targets.items() if any(re.match(t[3:], name) for t in own)]


@pytest.mark.parametrize("prefixes", MODELS)
@pytest.mark.parametrize("seed", range(8))
def test_each_layer_matches_only_its_kind(prefixes, seed):
    draw = random.Random(seed)
    tails = [f"{index}.{layer}" for index in (0, 1, 10) for layer in LAYERS] + ["q_proj", "gate"]
    names = {f"{old}.{tail}": f"{new}.{tail}" for old, new in prefixes.items() for tail in tails}
    kinds = {name: draw.choices("abc", [4**seed, 1, 1])[0] for name in names}
    targets = patterns(kinds)
    for name, renamed in names.items():
        assert kinds_of(name, targets) == kinds_of(renamed, targets) == [kinds[name]]


def test_a_model_in_one_format_survives_any_renaming_within_its_layers():
    targets = patterns({"vit.encoder.layer.0.attention.query": "fp8", "classifier": None})
    assert kinds_of("vit.layers.0.attention.q_proj", targets) == ["fp8"]
    assert kinds_of("pooler.dense", targets) == []


def test_patterns_do_not_multiply_with_layers_and_experts():
    names = [(i, f"layers.{i}.mlp.experts.{e}.w1") for i in range(60) for e in range(64)]
    targets = patterns({name: i % 2 for i, name in names})
    assert [len(own) for own in targets.values()] == [1, 1]
    assert kinds_of("model.layers.3.block_sparse_moe.experts.0.gate_proj", targets) == [1]
