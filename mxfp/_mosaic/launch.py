"""What all the kernels share: how they are compiled and called."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp import _compat

Ref: TypeAlias = Any  # Pallas has no public type for references.


def launch(
    body: Callable[..., None],
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    approx_math: bool = False,
    **options: Any,
) -> list[jax.Array]:
    """Runs `body(*input_refs, *output_refs, **scratch)`. `options` go to `plgpu.kernel`."""
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=approx_math,
        # Our kernels order their shared memory with explicit barriers.
        unsafe_no_auto_barriers=True,
    )
    kernel = plgpu.kernel(body, out_type=tuple(outputs), compiler_params=params, **options)
    with jax.enable_x64(False):  # Index arithmetic must stay in 32 bits.
        results = kernel(*inputs)
    return _compat.vary_like(list(results), inputs)
