"""Compiles each kernel in the background, while Python goes on to lower the next.

XLA compiles a program's kernels one after another, and only once all of it is lowered. But Mosaic
keeps every kernel that it has compiled, so one that has been compiled alone costs nothing more.
"""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mxfp import _compat
from mxfp._ops.routing.devices import resolve_target

_POOL = concurrent.futures.ThreadPoolExecutor(4, "mxfp-compile")


def should_precompile() -> bool:
    """A persistent cache may have the whole program, and several processes must compile in step."""
    is_alone = jax.process_count() == 1 and not jax.config.jax_compilation_cache_dir
    return (
        resolve_target(jax.devices()[0]).sm == 90
        and is_alone
        and not _compat.interpreting_kernels()
    )


def _export(kernel: Callable[..., Any], types: list[jax.ShapeDtypeStruct]) -> jax.export.Exported:
    """`kernel` for one device. Within a trace, only a new thread escapes `jax.set_mesh`."""
    export = jax.enable_x64(False)(jax.export.export(jax.jit(kernel), platforms=["cuda"]))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(export, *types).result()


def _compile(exported: jax.export.Exported) -> None:
    """If this fails, so does the compilation of the program, which reports it."""
    jax.jit(exported.call).lower(*exported.in_avals).compile()


def call_compiling(kernel: Callable[..., Any], inputs: Sequence[jax.Array]) -> Any:
    """`kernel(*inputs)`. Exporting it lowers it once, for the program and for the background."""
    if not should_precompile():
        return kernel(*inputs)
    exported = _export(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs])
    _POOL.submit(_compile, exported)
    return exported.call(*inputs)
