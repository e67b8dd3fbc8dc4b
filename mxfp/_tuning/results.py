"""The result of `monitor`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from mxfp._models.settings import layer_name
from mxfp._tables import Part, Printable, Table
from mxfp._tuning.tallies import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROLES = ("input", "weight", "gradient")


@jax.tree_util.register_pytree_with_keys_class
class Monitoring(Printable, Mapping[str, dict[str, Statistics]]):
    """`stats[path][role]`, in the order that the matmuls run. It is a pytree."""

    def __init__(self, by_path: dict[str, dict[str, Statistics]]):
        self._by_path = by_path

    def __getitem__(self, path: str) -> dict[str, Statistics]:
        return self._by_path[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(path), roles) for path, roles in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, paths: Sequence[str], children: Sequence[Any]) -> "Monitoring":
        return cls(dict(zip(paths, children, strict=True)))

    def _has_values(self) -> bool:
        return all(
            isinstance(x, jax.Array | np.ndarray | np.generic)
            and not isinstance(x, jax.core.Tracer)
            for x in jax.tree.leaves(self)
        )

    def _by_layer(self) -> dict[str, np.ndarray]:
        """For each matmul, or each layer of a stack, the figures as [roles, fields]."""
        layers = {}
        for path, roles in jax.device_get(self).items():
            figures = np.array([roles[role] for role in ROLES])
            if figures.ndim == 2:
                layers[path] = figures
            else:
                layers |= {layer_name(path, i): figures[..., i] for i in range(figures.shape[-1])}
        return layers

    def _parts(self) -> list[Part]:
        if not self._has_values():
            return [repr(self._by_path)]
        cells = [
            (name, role, f"{amax:.3g}", f"{underflow:.1%}", f"{saturated:.1%}", f"{sqnr_db:.1f}")
            for name, figures in self._by_layer().items()
            for role, (amax, underflow, saturated, sqnr_db) in zip(ROLES, figures, strict=True)
        ]
        return [Table(("path", "role", *Statistics._fields), cells, Statistics._fields)]

    def plot(self) -> "Figure":
        """A panel for each figure, with a line for each matmul. It needs the extra `plot`."""
        if not self._has_values():
            raise TypeError("These statistics are traced. Return them from jit, and plot there.")
        from mxfp._tuning.plots import plot

        return plot(self._by_layer(), ROLES)
