"""Compiles each kernel in the background, while Python goes on to lower the next.

XLA compiles a program's kernels one after another, and only once all of it is lowered. But Mosaic
keeps every kernel that it has compiled, so one that has been compiled alone costs nothing more.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mxfp import _compat
from mxfp._ops.routing.devices import resolve_target

_POOL = concurrent.futures.ThreadPoolExecutor(4, "mxfp-compile")


def should_precompile() -> bool:
    """A persistent cache may have the whole program, and several processes must compile in step."""
    is_alone = jax.process_count() == 1 and not jax.config.jax_compilation_cache_dir
    return resolve_target(jax.devices()[0]).runs_kernels and is_alone


@dataclasses.dataclass(frozen=True)
class _Architecture(jax.sharding.AbstractDevice):
    """Mosaic writes for the mesh's device if that has a capability, and else for this machine's."""

    compute_capability: str


def _mesh_for(sm: int | None) -> jax.sharding.AbstractMesh:
    device = _Architecture(f"sm{sm}", None, "gpu", f"{sm // 10}.{sm % 10}") if sm else None
    return jax.sharding.AbstractMesh((), (), abstract_device=device)


def _export(
    kernel: Callable[..., Any], types: list[jax.ShapeDtypeStruct], sm: int | None
) -> jax.export.Exported:
    """`kernel` for one device. Within a trace, only a new thread escapes `jax.set_mesh`."""

    def export() -> jax.export.Exported:
        with jax.enable_x64(False), jax.sharding.use_abstract_mesh(_mesh_for(sm)):
            return jax.export.export(jax.jit(kernel), platforms=["cuda"])(*types)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(export).result()


def _compile(exported: jax.export.Exported) -> None:
    """If this fails, so does the compilation of the program, which reports it."""
    jax.jit(exported.call).lower(*exported.in_avals).compile()


def call_compiling(kernel: Callable[..., Any], inputs: Sequence[jax.Array], sm: int | None) -> Any:
    """`kernel(*inputs)`. Exporting it lowers it once, for the program and for the background.

    It also lets the kernel be lowered for `sm`, whichever GPU this machine has.
    """
    if _compat.interpreting_kernels() or not (sm or should_precompile()):
        return kernel(*inputs)
    exported = _export(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs], sm)
    if should_precompile():
        _POOL.submit(_compile, exported)
    return exported.call(*inputs)
