"""Everything that depends on JAX's version or on its private modules."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config as _config
from jax._src.lax.lax import canonicalize_precision

HAS_KERNELS = jax.__version_info__ >= (0, 11)
HAS_PORTABLE_SCALED_MATMUL = jax.__version_info__ >= (0, 11)


def interpreting_kernels() -> bool:
    """Whether `plgpu.force_gpu_interpret_mode` is on."""
    return _config.pallas_tpu_interpret_mode_context_manager.value is not None


def inline_ref_type(transforms: tuple[Any, ...], write: bool) -> Any:
    """A Ref's type for `inline_mgpu`. From jax 0.12, it must say that it only reads an input."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    access: Any = {"write": write} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(transforms, **access)


def cudnn_attention_gradients(
    operands: tuple[jax.Array, ...],
    out: jax.Array,
    lse: jax.Array,
    cotangent: jax.Array,
    scale: float,
    causal: bool,
) -> tuple[jax.Array, ...]:
    """The gradients in q, k and v by cuDNN's backward kernel, which JAX offers only privately."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused = [jnp.zeros(0, out.dtype)] * 7  # A bias, lengths, offsets and page tables.
    return tuple(
        cudnn._dot_product_attention_bwd_p_wrapper.bind(
            *vary_like([*operands, *unused, lse, out, cotangent], cotangent),
            scale=scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(False, False),
            mask_type=cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK,
            layout=cudnn.AttentionLayout.BTNH.value,
            sliding_window_length=None,
            **({"score_mod": None} if jax.__version_info__ >= (0, 12) else {}),
        )
    )


def asks_for_highest(precision: lax.PrecisionLike) -> bool:
    """Whether `precision`, or else `jax.default_matmul_precision`, rules out shortcuts."""
    resolved = canonicalize_precision(precision)
    if isinstance(resolved, tuple):
        return lax.Precision.HIGHEST in resolved
    return resolved not in (None, lax.DotAlgorithmPreset.DEFAULT)


def vary_like(tree: Any, others: Any) -> Any:
    """Under `shard_map`, marks `tree` as varying over every mesh axis that `others` varies over."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(others)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
