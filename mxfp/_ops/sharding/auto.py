"""Auto meshes, where shardings are known only once XLA has propagated them.

XLA calls back with each array's sharding as a list of devices. That may use part of a mesh axis,
or come from no mesh at all, so it is read against a mesh of our own whose axes have prime sizes.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from mxfp import _compat
from mxfp._ops.sharding.call import Call
from mxfp._ops.sharding.fingerprints import fingerprint
from mxfp._ops.sharding.labels import Labels, MeshAxes, Signature
from mxfp._ops.sharding.meshes import Spec, as_partition_spec

_NO_MESH = AbstractMesh((), ())


def _prime_factorizations(n: int) -> Iterator[tuple[int, ...]]:
    """In every order."""
    divisors = [d for d in range(2, n + 1) if n % d == 0]
    for prime in (d for d in divisors if all(d % other for other in divisors if other < d)):
        yield from ((prime, *rest) for rest in _prime_factorizations(n // prime))
    if n == 1:
        yield ()


def _mesh_axes(shard_of_device: np.ndarray, shape: tuple[int, ...]) -> MeshAxes | None:
    """The axes of a mesh of `shape` that number the shards so, if any do."""
    strides = [shard_of_device[math.prod(shape[i + 1 :])] for i in range(len(shape))]
    axes = sorted(np.flatnonzero(strides), key=lambda i: -strides[i])
    coordinates = np.indices(shape).reshape(len(shape), -1)
    numbered = np.zeros(len(shard_of_device), int)
    for i in axes:
        numbered = numbered * shape[i] + coordinates[i]
    return tuple(map(str, axes)) if np.all(numbered == shard_of_device) else None


def _read(arrays: Sequence[Any], devices: int) -> tuple[AbstractMesh, list[Spec]]:
    """A mesh, and each array's spec on it. XLA reshards an axis that no spec describes."""
    tilings = [_compat.shard_of_each_device(x.sharding, x.ndim, devices) for x in arrays]

    def read_on(shape: tuple[int, ...]) -> list[list[MeshAxes | None]]:
        return [[_mesh_axes(shards, shape) for shards in tiling] for tiling in tilings]

    shape = min(
        _prime_factorizations(devices), key=lambda s: sum(row.count(None) for row in read_on(s))
    )
    mesh = AbstractMesh(shape, tuple(map(str, range(len(shape)))), (AxisType.Auto,) * len(shape))
    return mesh, [tuple(axes or () for axes in row) for row in read_on(shape)]


def _propagation_rule(signature: Signature) -> SdyShardingRule:
    unique = (f"whole{i}" for i in itertools.count())

    def mapping(labels: Labels) -> ArrayMapping:
        return ArrayMapping(*(name or next(unique) for name in labels.names))

    return SdyShardingRule(*(tuple(map(mapping, x)) for x in (signature.inputs, signature.outputs)))


def _partitioned_by_callback(call: Call, platform: str | None, devices: int) -> Any:
    def shardings(mesh: AbstractMesh, specs: Sequence[Spec]) -> tuple[Any, ...]:
        return tuple(jax.NamedSharding(mesh, as_partition_spec(spec)) for spec in specs)

    def partition(_: Any, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        mesh, specs = _read([*inputs, *outputs], devices)
        given, wanted = specs[: len(inputs)], specs[len(inputs) :]
        shard = dataclasses.replace(
            call.signature.split(given, wanted, mesh.shape), platform=platform
        )
        on_device, in_specs, out_specs = call.partitioned(shard, wanted)

        def outside_the_mesh(*inputs: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return on_device(*inputs)

        return mesh, outside_the_mesh, list(shardings(mesh, out_specs)), shardings(mesh, in_specs)

    def infer_results(_: Any, inputs: Any, outputs: Any) -> list[Any]:
        """GSPMD asks this, where Shardy reads the rule."""
        mesh, specs = _read(inputs, devices)
        shard = call.signature.split(specs, [], mesh.shape)
        return list(shardings(mesh, list(map(shard.spec, call.signature.outputs))))

    # With several devices, only the types of this function's results are used.
    fn: Any = custom_partitioning(lambda *inputs: call.zeros())
    rule = _propagation_rule(call.signature)
    fn.def_partition(partition, infer_results, decode_shardings=False, sharding_rule=rule)
    return fn


def lower_without_a_mesh(fn: Any, ctx: Any, values: Sequence[Any], devices: int) -> Any:
    """Lowers `fn` as for plain `jit` on so many devices.

    `custom_partitioning` only counts them. JAX would supply the real ones on request, but then
    refuse to lower for an abstract mesh.
    """
    context = mlir.ShardingContext(devices, (jax.devices()[0],) * devices)
    ctx = ctx.replace(
        module_context=ctx.module_context.replace(axis_context=context),
        avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in],
    )
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return mlir.lower_fun(fn)(ctx, *values)


def lower(ctx: Any, values: Sequence[Any], call: Call, platform: str | None, devices: int) -> Any:
    """Lowers `call` to an operation that XLA splits by calling back."""
    fn = _partitioned_by_callback(call, platform, devices)
    # The callback is no part of the program, so only this lets the persistent cache tell it apart.
    with set_xla_metadata(mxfp_call=fingerprint(call, platform)):
        return lower_without_a_mesh(lambda *inputs: fn(*inputs), ctx, values, devices)
