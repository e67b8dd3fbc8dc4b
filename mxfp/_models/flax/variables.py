"""The state of NNX objects as a list of arrays, which a loop can carry."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from mxfp._models.flax.nnx_graph import key_orders, with_key_orders
from mxfp._pytrees import replaced

_VALUES = (jax.Array, np.ndarray, np.generic, int, float)


class Variables:
    """Those of a pytree that holds NNX objects.

    Attributes:
      arrays: their values. A Ref is not among them, since it carries itself.
    """

    def __init__(self, node: Any):
        self._node, self._orders = node, key_orders(node)
        self._graphdef, state = nnx.split(node)
        self._leaves, self._tree = jax.tree.flatten(state)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, _VALUES)]
        self.arrays = [self._leaves[i] for i in self._places]

    def _state(self, arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._tree, replaced(self._leaves, self._places, arrays))

    def call(self, fn: Callable[[Any], Any], arrays: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """`fn` of a copy that holds `arrays`, and those of them that it updates, by index."""
        copy = with_key_orders(nnx.merge(self._graphdef, self._state(arrays)), self._orders)
        result = fn(copy)
        leaves, tree = jax.tree.flatten(nnx.state(copy))
        if tree != self._tree:  # type: ignore[operator]
            raise ValueError(
                "fn adds or removes a Variable, but every microbatch must find the same ones. "
                "Return what it sows, as with nnx.pop, or create the Variable beforehand."
            )
        after = (leaves[i] for i in self._places)
        return result, {i: x for i, x in enumerate(after) if x is not arrays[i]}

    def update(self, changes: Mapping[int, Any]) -> None:
        """Only what changed is written, so a jitted function may close over the rest."""
        new = set(map(id, changes.values()))
        state = self._state(replaced(self.arrays, list(changes), list(changes.values())))
        changed = nnx.filter_state(
            state, lambda _, v: not new.isdisjoint(map(id, jax.tree.leaves(v)))
        )
        nnx.update(self._node, changed)
