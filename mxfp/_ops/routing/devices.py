"""What each kind of device can do, and which kind a call will run on."""

import dataclasses
import math
import re
from typing import Any, TypeAlias

import jax
from jax.extend.backend import get_default_device

from mxfp._ops.sharding import meshes

DeviceLike: TypeAlias = Any  # A jax.Device, or a kind such as "NVIDIA H100".
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # Any other has 99.


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device.

    Attributes:
      sm: its CUDA compute capability times ten, where that is known.
      fp8: it multiplies OCP's e4m3 natively. Other devices widen it first.
      int8: it multiplies int8 faster than 16-bit floats.
      block_scales: it applies MX and NVFP4 scales inside its matmul.
      multiprocessors: this sizes persistent grids, so a wrong count changes only the speed.
      bandwidth: the bytes that it reads in a nanosecond, which guides the choice of tiles.
    """

    platform: str
    kind: str
    sm: int | None = None
    fp8: bool = False
    int8: bool = False
    block_scales: bool = False
    multiprocessors: int = 132
    bandwidth: int = 3000

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")

    @property
    def runs_kernels(self) -> bool:
        """Whether it has sm80's instructions, which are the fewest that a kernel of ours needs."""
        return (self.sm or 0) >= 80

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may have. A multiprocessor has 1024 bytes more."""
        return 1024 * _SHARED_KIB.get(self.sm or 0, 99)


def _cuda(sm: int | None, **sizes: int) -> Target:
    """A GPU that is not in the table is taken to be newer than those that are."""
    level = sm or 100
    return Target("cuda", "", sm, level >= 89, level >= 75, level >= 100, **sizes)


# The first row whose words are in a device's name describes it.
_DEVICES = {
    r"V100S?": _cuda(70),
    r"T4G?|RTX 20\d\d": _cuda(75),
    r"A100|A800|A30": _cuda(80, multiprocessors=108, bandwidth=1700),
    r"A10G?|A16|A40|RTX 30\d\d|RTX A\d+": _cuda(86, multiprocessors=82, bandwidth=700),
    r"L4|L20|L40S?|RTX 40[5-9]0|ADA": _cuda(89, multiprocessors=142, bandwidth=800),
    r"H200": _cuda(90, bandwidth=4400),
    r"H100|H800|H20|GH200|SM90": _cuda(90),
    r"G?B[123]00|SM100": _cuda(100, multiprocessors=148, bandwidth=7000),
    r"RTX 50[5-9]0|RTX PRO|GB10": _cuda(120, multiprocessors=188, bandwidth=1600),
    r"MI35\dX?": Target("rocm", "", fp8=True, int8=True),
    r"MI3\d\d\w?": Target("rocm", "", int8=True),  # Its fp8 types are not OCP's.
    r"MI\d+\w?|AMD|ROCM": Target("rocm", ""),
    r"TPU ?V?([7-9]|\d\d)\w*": Target("tpu", "", fp8=True),
    r"TPU ?V?[56]\w*": Target("tpu", "", int8=True),
    r"TPU\w*": Target("tpu", ""),
    r"CPU": Target("cpu", ""),
    r"NVIDIA|TESLA|CUDA|GPU": _cuda(None),
}


def _look_up(kind: str) -> Target | None:
    rows = (row for words, row in _DEVICES.items() if re.search(rf"\b({words})\b", kind.upper()))
    return next((dataclasses.replace(row, kind=kind) for row in rows), None)


def _from_device(device: Any) -> Target:
    kind = device.device_kind
    listed = _look_up(kind) or Target(device.platform, kind)
    if capability := re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", "")):
        sizes = {"multiprocessors": device.core_count, "bandwidth": listed.bandwidth}
        return dataclasses.replace(_cuda(int("".join(capability.groups())), **sizes), kind=kind)
    return listed


def resolve_target(device: DeviceLike | None, arrays: Any = ()) -> Target:
    """The target that `device` names, else the mesh's, else the default device's."""
    if isinstance(device, Target):
        return device
    if isinstance(device, jax.Device):
        return _from_device(device)
    if device is not None:
        target = _look_up(device) if isinstance(device, str) else None
        if target is None:
            raise ValueError(
                f"Unknown device {device!r}. Pass a jax.Device, or a kind such as "
                "'NVIDIA H100', 'NVIDIA B200', 'TPU7x' or 'cpu'."
            )
        return target
    default, expected = get_default_device(), meshes.mesh_of(arrays).abstract_device
    if expected and expected.device_kind != default.device_kind:
        return _look_up(expected.device_kind) or Target(expected.platform, expected.device_kind)
    return _from_device(default)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a call is expected to run.

    Attributes:
      named: the caller named the target.
      may_be_sharded: as far as tracing can tell, several devices may share the call.
      xla_partitions: only XLA can split the call, as in a `shard_map` that leaves Auto axes.
      single_device: the whole program runs on one device.
    """

    target: Target
    named: bool
    may_be_sharded: bool
    xla_partitions: bool
    single_device: bool

    @classmethod
    def of(cls, device: DeviceLike | None, arrays: Any) -> "Placement":
        mesh = meshes.mesh_of(arrays)
        shards = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
        # `jit(in_shardings=...)` can shard operands without a visible mesh.
        is_unknown = mesh.empty and device is None and jax.device_count() > 1
        is_partly_manual = bool(mesh.manual_axes) and meshes.shard_count(mesh, mesh.auto_axes) > 1
        target, single_device = resolve_target(device, arrays), mesh.size <= 1 and not is_unknown
        return cls(
            target, device is not None, shards > 1 or is_unknown, is_partly_manual, single_device
        )

    def target_on(self, platform: str | None) -> Target:
        """The target if the program is lowered for `platform`."""
        if platform in (None, self.target.platform):
            return self.target
        return _look_up(str(platform)) or self.target
