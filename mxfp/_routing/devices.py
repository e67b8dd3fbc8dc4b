"""What the dispatcher knows about the device that a program will run on."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.backend import get_default_device

DeviceLike: TypeAlias = Any  # A jax.Device, or a kind such as "NVIDIA H100".

_GENERATIONS = {
    r"A100|A800": 80,
    r"L4|L40S?": 89,
    r"H100|H200|H800|H20|GH200|SM90": 90,
    r"G?B[123]00|SM100": 100,
}
_PLATFORMS = {
    "cpu": r"CPU",
    "tpu": r"TPU\w*",
    "rocm": r"AMD|ROCM",
    "cuda": r"NVIDIA|TESLA|CUDA|GPU",
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device. `sm` is a CUDA compute capability times ten, where it is known."""

    platform: str
    kind: str
    sm: int | None = None
    # An H100's. It sizes persistent grids, so another count changes only the speed.
    multiprocessors: int = 132

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")


def _parse_kind(kind: str) -> Target | None:
    def mentions(pattern: str) -> bool:
        return re.search(rf"\b({pattern})\b", kind.upper()) is not None

    for pattern, sm in _GENERATIONS.items():
        if mentions(pattern):
            return Target("cuda", kind, sm)
    return next((Target(name, kind) for name, words in _PLATFORMS.items() if mentions(words)), None)


def _from_device(device: Any) -> Target:
    if device.platform != "gpu":
        return Target(device.platform, device.device_kind)
    capability = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    if capability is None:
        return _parse_kind(device.device_kind) or Target("gpu", device.device_kind)
    return Target("cuda", device.device_kind, int("".join(capability.groups())), device.core_count)


def _meshes(arrays: Sequence[Any]) -> list[jax.sharding.AbstractMesh]:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return [mesh for mesh in meshes if not mesh.empty]


def resolve_target(device: DeviceLike | None, arrays: Sequence[Any]) -> Target:
    """The target that `device` names, else the mesh's, else the default device's."""
    if isinstance(device, jax.Device):
        return _from_device(device)
    if device is not None:
        target = _parse_kind(device) if isinstance(device, str) else None
        if target is None:
            raise ValueError(
                f"Unknown device {device!r}. Pass a jax.Device, or a kind such as "
                "'NVIDIA H100', 'NVIDIA B200', 'TPU v6e' or 'cpu'."
            )
        return target
    default = get_default_device()
    for mesh in _meshes(arrays):
        if mesh.abstract_device and mesh.abstract_device.device_kind != default.device_kind:
            kind = mesh.abstract_device.device_kind
            return _parse_kind(kind) or Target(mesh.abstract_device.platform, kind)
    return _from_device(default)


def _why_partitioned(device: DeviceLike | None, arrays: Sequence[Any]) -> str | None:
    if meshes := _meshes(arrays):
        mesh = meshes[0]
        shared = [
            name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes
        ]
        return (
            f"XLA would gather a kernel's operands over mesh axis {shared[0]!r}" if shared else None
        )
    # With several devices, `jit(in_shardings=...)` can shard operands without a visible mesh.
    is_abstract = any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in arrays)
    if device is None and is_abstract and jax.device_count() > 1:
        return "with several devices the program may be sharded, unless device= names one"
    return None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a call runs.

    Attributes:
      target: the device that it is expected on.
      named: the caller named that device.
      partitioned: why kernels must stay out, if XLA may split the program over devices.
      mesh: the mesh in force, or an empty one.
    """

    target: Target
    named: bool
    partitioned: str | None
    mesh: jax.sharding.AbstractMesh

    @classmethod
    def of(cls, device: DeviceLike | None, operands: Any) -> "Placement":
        arrays = jax.tree.leaves(operands)
        mesh = next(iter(_meshes(arrays)), jax.sharding.get_abstract_mesh())
        return cls(
            resolve_target(device, arrays),
            device is not None,
            _why_partitioned(device, arrays),
            mesh,
        )

    @property
    def explicit(self) -> bool:
        return bool(self.mesh.explicit_axes)

    def on(self, platform: str) -> "Placement":
        """The placement if the program is lowered for `platform` after all."""
        if platform == self.target.platform:
            return self
        return dataclasses.replace(self, target=Target(platform, platform))
