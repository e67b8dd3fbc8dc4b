"""A call of an operation on labelled arrays, and what one device does for it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._ops.sharding.labels import Blocks, Labels, MeshAxes, Shard, Signature
from mxfp._ops.sharding.meshes import Spec


@dataclasses.dataclass(frozen=True)
class Result:
    """The type of a result. On an Explicit mesh, it follows its labels unless it has a `spec`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    labels: Labels
    spec: jax.P | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """`run(shard, *arguments)` on flat lists of arrays. It is hashable if `run` is.

    Attributes:
      mapped: for each `vmap` around the call, from the innermost, the inputs that it maps.
      xla_partitions: `run` cannot work on a shard, so XLA's partitioner splits it.
      settings: JAX's settings while tracing, which may have changed by the time that `run` runs.
    """

    run: Callable[..., Any]
    in_tree: Any
    out_tree: Any
    signature: Signature
    results: tuple[Result, ...]
    xla_partitions: bool
    settings: tuple[bool, str | None]
    mapped: tuple[tuple[bool, ...], ...] = ()

    @classmethod
    def of(
        cls,
        run: Callable[..., Any],
        arguments: Sequence[Any],
        labels: Sequence[Any],
        results: Any,
        *,
        sizes: Mapping[str, int] | None = None,
        summed: Sequence[str] = (),
        whole: Sequence[Blocks] = (),
        leading: Sequence[str] = (),
        xla_partitions: bool = False,
    ) -> "Call":
        """`labels` has `Labels` for each leaf of `arguments`, and `results` has `Result`s.

        An axis of size 1 broadcasts. A label has the size of its shortest other axis, which must
        divide the rest, unless `sizes` gives it. `Signature` explains the other options.
        """
        leaves, in_tree = jax.tree.flatten(tuple(arguments))
        types, out_tree = jax.tree.flatten(results)
        found: dict[str, int] = {}

        def fit(labels: Labels, shape: tuple[int, ...]) -> Labels:
            fitted = Labels(
                None if n == 1 else label for label, n in zip(labels, shape, strict=True)
            )
            for label, size in zip(fitted, shape, strict=True):
                if isinstance(label, str):
                    found[label] = jax.core.min_dim(found.get(label, size), size)
            return fitted

        given = jax.tree.leaves(tuple(labels))
        inputs = tuple(fit(names, x.shape) for names, x in zip(given, leaves, strict=True))
        outputs = tuple(fit(result.labels, result.shape) for result in types)
        counts = [len(jax.tree.leaves(argument)) for argument in arguments]
        firsts = [sum(counts[:i]) for i, count in enumerate(counts) if count]
        operands = [i for i in firsts if any(inputs[i])]
        all_sizes = tuple({**found, **(sizes or {})}.items())
        signature = Signature(
            inputs, outputs, all_sizes, tuple(operands), tuple(summed), tuple(whole), tuple(leading)
        )
        settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision
        return cls(run, in_tree, out_tree, signature, tuple(types), xla_partitions, settings)

    def __repr__(self) -> str:
        """What a printed jaxpr shows."""
        return getattr(self.run, "summary", "...")

    def batched(self, is_mapped: Sequence[bool], size: int, mesh_axes: MeshAxes) -> "Call":
        """The call under `vmap`, where mapped inputs and all results have a new first axis."""
        label, old = f"mapped{len(self.mapped)}", self.signature
        pairs = zip(old.inputs, is_mapped, strict=True)
        signature = dataclasses.replace(
            old,
            inputs=tuple(Labels((label, *labels)) if flag else labels for labels, flag in pairs),
            outputs=tuple(Labels((label, *labels)) for labels in old.outputs),
            sizes=(*old.sizes, (label, size)),
        )

        def grown(result: Result) -> Result:
            spec = result.spec
            if spec is not None:
                spec = spec.update(partitions=(mesh_axes or None, *spec.partitions))
            return dataclasses.replace(result, shape=(size, *result.shape), spec=spec)

        results, mapped = tuple(map(grown, self.results)), (*self.mapped, tuple(is_mapped))
        return dataclasses.replace(self, signature=signature, results=results, mapped=mapped)

    def zeros(self, *_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(result.shape, result.dtype) for result in self.results]

    def on(self, shard: Shard, *inputs: jax.Array) -> list[jax.Array]:
        """A shard's results, before any sum over the devices."""

        def run(*inputs: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(self.run(shard, *jax.tree.unflatten(self.in_tree, inputs)))

        def vmap(fn: Any, is_mapped: tuple[bool, ...]) -> Any:
            return jax.vmap(fn, tuple(0 if flag else None for flag in is_mapped))

        x64, precision = self.settings
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            return functools.reduce(vmap, self.mapped, run)(*inputs)

    def partitioned(
        self, shard: Shard, wanted: Sequence[Spec], unreduced: Collection[str] = ()
    ) -> tuple[Callable[..., list[jax.Array]], list[Spec], list[Spec]]:
        """What each device runs, and the shardings of its inputs and of its results.

        Partial sums are scattered where the `wanted` sharding allows, as for FSDP's gradients.
        """
        outputs = zip(self.signature.outputs, self.results, wanted, strict=True)
        sums = [self._sum(shard, *output, unreduced) for output in outputs]

        def on_device(*inputs: jax.Array) -> list[jax.Array]:
            return [each.of(x) for each, x in zip(sums, self.on(shard, *inputs), strict=True)]

        return on_device, list(map(shard.spec, self.signature.inputs)), [s.spec for s in sums]

    def _sum(
        self, shard: Shard, labels: Labels, result: Result, wanted: Spec, unreduced: Collection[str]
    ) -> "_Sum":
        lacking = [label for label in self.signature.summed if label not in labels.names]
        pending = [axis for axis in shard.mesh_axes(lacking) if axis not in unreduced]
        spec, scatters = list(shard.spec(labels)), []
        for i, (own, axes) in enumerate(zip(spec, wanted, strict=True)):
            extra = axes[len(own) :]
            divides = result.shape[i] % math.prod(shard.mesh_shape[axis] for axis in axes) == 0
            if extra and divides and axes[: len(own)] == own and set(extra) <= set(pending):
                spec[i], pending = axes, [axis for axis in pending if axis not in extra]
                scatters.append((i, extra))
        copies = tuple(axis for axis in unreduced if axis not in shard.mesh_axes(lacking))
        return _Sum(tuple(spec), scatters, tuple(pending), copies)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """How the devices add up their parts of a result, and how that leaves it sharded.

    Attributes:
      copies: mesh axes that the caller will sum over, although each device has the whole sum.
    """

    spec: Spec
    scatters: list[tuple[int, MeshAxes]]
    rest: MeshAxes
    copies: MeshAxes

    def of(self, x: jax.Array) -> jax.Array:
        if self.copies:
            x = jnp.where(lax.axis_index(self.copies) == 0, x, 0)
        for axis, mesh_axes in self.scatters:
            x = lax.psum_scatter(x, mesh_axes, scatter_dimension=axis, tiled=True)
        return lax.psum(x, self.rest) if self.rest else x
