"""The arguments of functions that run a model on real data."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mxfp._models.packing.params import Inputs
from mxfp._models.padding.masks import as_masks


def as_inputs(caller: str, params: Any, batches: Any, masks: Any) -> list[Inputs]:
    if not isinstance(batches, Sequence) or not all(isinstance(b, tuple) for b in batches):
        raise TypeError(
            f"batches is a {type(batches).__name__}, but {caller} needs a list of argument "
            "tuples, which it can read several times. Pass [(x,), ...]."
        )
    if not batches:
        raise ValueError(f"{caller} got 0 batches, but measures on data. Pass at least one.")
    leaves = jax.tree.leaves((params, batches))
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
        raise TypeError(f"{caller} needs real values, but got abstract ones. Call it outside jit.")
    masks = [None] * len(batches) if masks is None else masks
    if not isinstance(masks, Sequence) or len(masks) != len(batches):
        given = (
            f"has {len(masks)}" if isinstance(masks, Sequence) else f"is a {type(masks).__name__}"
        )
        raise ValueError(
            f"masks {given}, but must be a list with a mask for each of the {len(batches)} "
            "batches. Pass [mask, ...], with None for a batch that has no padding."
        )
    return [
        Inputs(batch, {}, as_masks(f"masks[{i}]", masks[i], batch))
        for i, batch in enumerate(batches)
    ]


def check_loss(value: Any) -> jax.Array:
    if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"loss returned {jax.tree.map(jnp.shape, value)} as its shapes, but must return "
            "one float scalar, whose gradient is taken. Return the loss alone."
        )
    return value
