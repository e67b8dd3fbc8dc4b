"""Reads tensors onto devices. A process reads only its own devices' shards."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.shardings import leaf_shardings

Shardings: TypeAlias = Callable[[str, tuple[int, ...]], Any]


def sharding_for(shardings: Shardings | None, name: str, shape: tuple[int, ...]) -> Any:
    sharding = None if shardings is None else shardings(name, shape)
    if isinstance(sharding, jax.P) and not (mesh := jax.sharding.get_mesh()).empty:
        return jax.NamedSharding(mesh, sharding)
    if not isinstance(sharding, jax.sharding.Sharding | None):
        raise TypeError(
            f"shardings gave {sharding!r} for {name!r}. Return a Sharding or None, or a "
            "PartitionSpec under jax.set_mesh."
        )
    return sharding


def _read_array(x: Any, sharding: jax.sharding.Sharding | None) -> Any:
    if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x[()]  # JAX would narrow its 64 bits.
    if sharding is None:
        return jax.device_put(x[()], may_alias=True)
    shards: dict[str, np.ndarray] = {}

    def read(index: Any) -> np.ndarray:
        if str(index) not in shards:  # Replicas are read once.
            shards[str(index)] = x[index]
        return shards[str(index)]

    return jax.make_array_from_callback(x.shape, sharding, read)


def read(name: str, x: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """`x` is an Entry, or a QTensor of them."""
    try:
        if isinstance(x, QTensor):
            leaves = leaf_shardings(x, sharding)
            result = jax.tree.map(_read_array, x, leaves)
        else:
            result = _read_array(x, sharding)
    except ValueError as error:
        raise ValueError(f"Cannot place {name!r}, of shape {x.shape}: {error}") from error
    return jax.block_until_ready(result)  # Or host copies would pile up behind slow transfers.
