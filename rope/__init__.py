"""Rotary position embeddings that match a checkpoint's pairing and frequencies."""

from mxfp import _pickles
from mxfp.rope._layers import RotaryEmbedding, YarnRotaryEmbedding
from mxfp.rope._rope import CosSin, Rope
from mxfp.rope._schemes import Dynamic, Linear, Llama3, LongRope, Proportional, Yarn
from mxfp.rope._weights import convert_weights

__all__ = [
    "CosSin",
    "Dynamic",
    "Linear",
    "Llama3",
    "LongRope",
    "Proportional",
    "Rope",
    "RotaryEmbedding",
    "Yarn",
    "YarnRotaryEmbedding",
    "convert_weights",
]
_pickles.use_public_names(__name__)
