"""How every kernel is compiled, launched and mapped by `vmap`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from mxfp import _compat
from mxfp._mosaic.compiling import call_compiling
from mxfp._mosaic.indices import Index, check_count, unravel
from mxfp._ops.sharding.layers import Layered

Ref: TypeAlias = Any  # Pallas has no public type for references.


def launch(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    grid: tuple[int, ...],
    approx_math: bool = False,
    reduces_across_warps: bool = True,
    in_place: int = 0,
    sm: int | None = None,
    **options: Any,
) -> list[Any]:
    """Runs `body(index, *input_refs, *output_refs, **scratch)` for each index of `grid`.

    CUDA allows only 65535 blocks along a grid's second and third axes. So all of `grid`, and every
    axis that `vmap` adds, is flattened onto the first. `options` go to `plgpu.kernel`.

    Args:
      inputs: arrays, or one layer of stacks as `Layered`, whose Refs are of that layer.
      in_place: `body` writes to so many of the first inputs, which follow the outputs as results.
      sm: the compute capability, times ten, whose instructions Mosaic may use. By default it is
        that of this machine's GPU, or without one, Hopper's.
    """
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=approx_math,
        reduction_scratch_bytes=2048 * reduces_across_warps,
        # Our kernels order their shared memory with explicit barriers.
        unsafe_no_auto_barriers=True,
    )
    options |= {"compiler_params": params}
    number = next((x.number for x in inputs if isinstance(x, Layered)), None)
    arrays = [x.stack if isinstance(x, Layered) else x for x in inputs]
    if number is not None:
        body = functools.partial(_in_layer, body, [isinstance(x, Layered) for x in inputs])
        arrays.append(number.reshape(1))
    arrays[:in_place] = _kept_whole(arrays[:in_place])
    results = _launch(body, arrays, outputs, grid, in_place, sm, options)
    results = _compat.vary_like(results, arrays)
    written = zip(inputs, _kept_whole(results[len(outputs) :]), strict=False)
    return results[: len(outputs)] + [
        Layered(new, old.number) if isinstance(old, Layered) else new for old, new in written
    ]


def _kept_whole(arrays: list[jax.Array]) -> list[jax.Array]:
    # Under `scan`, XLA would point a written input at a slice of one stack, and its result at a
    # slice of another, and never copy the first to the second.
    return lax.optimization_barrier(arrays) if arrays else []


def _in_layer(
    body: Callable[..., None], is_stacked: list[bool], index: Index, *refs: Ref, **scratch: Ref
) -> None:
    count = len(is_stacked)
    number, flagged = refs[count][0], zip(refs, is_stacked, strict=False)
    inputs = (ref.at[number] if flag else ref for ref, flag in flagged)
    body(index, *inputs, *refs[count + 1 :], **scratch)


def _name_module(kernel_name: str, shape: tuple[int, ...]) -> None:
    """Mosaic would number each module, and so never find that it has compiled an equal one."""
    if _compat.interpreting_kernels():
        return

    @plgpu.inline_mgpu()
    def emit(context: Any) -> None:
        name = "_".join(map(str, (kernel_name, *shape)))
        context.module.operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)

    emit()


def _launch(
    body: Callable[..., None],
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    grid: tuple[int, ...],
    in_place: int,
    sm: int | None,
    options: dict[str, Any],
) -> list[jax.Array]:
    blocks = math.prod(grid)
    if not blocks:
        return [jnp.zeros(out.shape, out.dtype) for out in outputs] + list(inputs[:in_place])
    check_count(blocks * math.prod(options.get("cluster", ())), f"thread blocks in the grid {grid}")
    for shape in [x.shape for x in inputs] + [out.shape for out in outputs]:
        check_count(max(shape, default=1), f"entries along an axis of {shape}")

    def run(*inputs: jax.Array) -> list[jax.Array]:
        written = [jax.new_ref(x) for x in inputs[:in_place]]

        def on_flat_grid(*refs: Ref, **scratch: Ref) -> None:
            _name_module(options.get("kernel_name", "mxfp"), (outputs or inputs)[0].shape)
            body(unravel(lax.axis_index("block"), grid), *written, *refs, **scratch)

        kernel = plgpu.kernel(
            on_flat_grid, out_type=tuple(outputs), grid=(blocks,), grid_names=("block",), **options
        )
        return [*kernel(*inputs[in_place:]), *map(jax.freeze, written)]

    @jax.custom_batching.custom_vmap
    def call(*inputs: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(False):  # Index arithmetic must stay in 32 bits.
            return list(call_compiling(run, inputs, sm))

    @call.def_vmap
    def mapped(size: int, is_mapped: list[bool], *inputs: jax.Array) -> tuple[Any, list[bool]]:
        inputs = tuple(
            lax.broadcast(x, (size,)) if i < in_place and not is_mapped[i] else x
            for i, x in enumerate(inputs)
        )
        is_mapped = [True] * in_place + is_mapped[in_place:] + [True] * len(outputs)

        def on_example(index: Index, *refs: Ref, **scratch: Ref) -> None:
            flagged = zip(refs, is_mapped, strict=True)
            body(index[1:], *(ref.at[index[0]] if m else ref for ref, m in flagged), **scratch)

        stacked = [jax.ShapeDtypeStruct((size, *out.shape), out.dtype) for out in outputs]
        results = _launch(on_example, inputs, stacked, (size, *grid), in_place, sm, options)
        return results, [True] * len(results)

    return call(*inputs)
