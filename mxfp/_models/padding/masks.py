"""The `masks` that a user passes, and the arrays that each of them covers."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

Masks = tuple[np.ndarray | None, ...]


def covered_by(mask: Any, argument: Any) -> Iterator[Any]:
    for x in jax.tree.leaves(argument) if mask is not None else ():
        if isinstance(x, jax.Array | np.ndarray) and x.shape[: mask.ndim] == mask.shape:
            yield x


def _as_mask(name: str, mask: Any, arguments: Any) -> np.ndarray | None:
    if mask is None:
        return None
    mask = np.asarray(mask)
    if mask.dtype.kind not in "biu" or not mask.ndim or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{name} is {mask.dtype}{list(mask.shape)}, but must be an array of booleans, or of "
            "the integers 0 and 1. Pass True for each real token, and False for padding."
        )
    if not list(covered_by(mask, arguments)):
        shapes = [x.shape for x in jax.tree.leaves(arguments) if hasattr(x, "shape")]
        raise ValueError(
            f"{name} has the shape {mask.shape}, but must have the leading axes of one of its "
            f"inputs, whose shapes are {shapes}. Pass one entry for each token."
        )
    return mask.astype(bool)


def as_masks(name: str, masks: Any, arguments: Sequence[Any]) -> Masks:
    """One for each argument of a call. A mask that is not in a tuple serves them all."""
    if not isinstance(masks, tuple):
        return (_as_mask(name, masks, arguments),) * len(arguments)
    if len(masks) != len(arguments):
        raise ValueError(
            f"{name} is a tuple of {len(masks)} masks, but there are {len(arguments)} inputs. "
            "Pass a mask or None for each, or one array for all."
        )
    return tuple(_as_mask(f"{name}[{i}]", mask, arguments[i]) for i, mask in enumerate(masks))
