"""Finds the settings of a config that look like RoPE's, but that a `Rope` does not carry out."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

_LOOKS_LIKE_ROPE = re.compile(
    r"(^|_)((m|xd|le)?rope|ntk|nope(?!_head_dim)|alibi)|rotary|yarn|^position_embedding_type$",
    re.IGNORECASE,
)
_SWITCH = re.compile(r"(use_)?(rope|rotary)(_emb|_embeddings?)?")
# The other names of a setting.
_SPELLINGS = {
    "rope_theta": re.compile(r".*(theta|_base|_base_freq)"),
    "partial_rotary_factor": re.compile(r"rotary_pct|(rope|rotary)_(emb_)?(fraction|percentage)"),
    "rotary_dim": re.compile(r"qk_rope_head_dim"),
    "rope_interleave": re.compile(r"(rope|rotary_emb)_interleaved"),
}


def _settings(table: Mapping[Any, Any], path: str, is_rope: bool) -> Iterator[tuple[str, str, Any]]:
    """The path, key and value of each setting that is named like RoPE's, or in such a table."""
    for key, value in table.items():
        key = str(key)
        is_own = is_rope or bool(_LOOKS_LIKE_ROPE.search(key))
        if isinstance(value, Mapping):
            yield from _settings(value, f"{path}{key}.", is_own)
        elif is_own and value is not None:
            yield path + key, key, value
        elif isinstance(value, list):
            tables = {i: item for i, item in enumerate(value) if isinstance(item, Mapping)}
            yield from _settings(tables, f"{path}{key}.", False)


def unapplied(
    config: Mapping[str, Any], in_force: Sequence[Mapping[str, Any]], moot: Collection[str]
) -> list[str]:
    """The paths of the settings whose value no layer has `in_force`, apart from the `moot` keys."""

    def holds(key: str, value: Any) -> bool:
        if _SWITCH.fullmatch(key):
            return value is True
        if key == "position_embedding_type":
            return value in ("rope", "rotary")
        name = next((name for name, other in _SPELLINGS.items() if other.fullmatch(key)), key)
        values = [layer[name] for layer in in_force if name in layer]
        return key in moot or value in values or (not value and "rope_interleave" not in name)

    return [path for path, key, value in _settings(config, "", False) if not holds(key, value)]
