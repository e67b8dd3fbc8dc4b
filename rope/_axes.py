"""Multimodal RoPE, in which each pair of channels turns with time, height or width."""

from typing import Any

import numpy as np

AXES = 3


def as_sections(sections: Any, pairs: int, interleaved: bool) -> tuple[int, ...]:
    is_sequence = isinstance(sections, list | tuple) and len(sections) == AXES
    if not (
        is_sequence
        and all(isinstance(n, int | float | np.integer) and n >= 0 and n % 1 == 0 for n in sections)
    ):
        raise ValueError(
            f"mrope_section={sections!r} must be three counts of pairs of channels. Pass those of "
            "time, height and width."
        )
    # Interleaved ones need not add up, since time takes all the pairs that are left.
    if not interleaved and sum(sections) != pairs:
        raise ValueError(
            f"mrope_section={sections!r} has {sum(sections)} pairs of channels, but {pairs} "
            "rotate. Make them add up to dim / 2."
        )
    return tuple(map(int, sections))


def axis_of_each_pair(sections: tuple[int, ...], pairs: int, interleaved: bool) -> np.ndarray:
    if not interleaved:
        return np.repeat(np.arange(AXES), sections)
    turn, axis = np.divmod(np.arange(pairs), AXES)
    return np.where(turn < np.array(sections)[axis], axis, 0)
