"""Everything that depends on JAX's version or on its private modules.

A private name is looked up when it is used, so that only the feature that needs it can fail.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

HAS_PORTABLE_SCALED_MATMUL = jax.__version_info__ >= (0, 11)
FUSES_MXFP4 = jax.__version_info__ >= (0, 12, 1)  # Before, XLA gives cuDNN no e2m1 under e8m0.
# From jax 0.12, an unreduced array is rewritten before lowering, so a shard_map must make it.
ONLY_JAX_MAKES_UNREDUCED = jax.__version_info__ >= (0, 12)
# For `jit` to leave its equations in place of a call. From jax 0.11, True means something else.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_INTERPRET_MODE = "pallas_tpu_interpret_mode_context_manager"


def why_no_kernels() -> str | None:
    """Why this jax cannot run the kernels, if it cannot."""
    version = jax.__version_info__[:3]
    if version < (0, 11, 1) or version == (0, 12, 0):
        return (
            f"its kernels need jax 0.11.1 or later, but not 0.12.0, and this is {jax.__version__}"
        )
    return None


def _private(module: str, name: str, feature: str, remedy: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"{feature} needs {module}.{name}, which jax {jax.__version__} lacks. "
            f"Install an earlier jax, or {remedy}."
        ) from error


def interpreting_kernels() -> bool:
    """Whether `plgpu.force_gpu_interpret_mode` is on. A jax without that setting never is."""
    setting = getattr(sys.modules.get("jax._src.config"), _INTERPRET_MODE, None)
    return setting is not None and setting.value is not None


def is_under_jit() -> bool:
    """Whether operations are being staged into a jaxpr, and so have no values."""
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


def shard_of_each_device(sharding: Any, ndim: int, devices: int) -> np.ndarray:
    """For each axis of an array, the shard that each device has."""
    to_hlo = _private(
        "jax.extend.sharding",
        "GSPMDSharding._to_xla_hlo_sharding",
        "An Auto mesh",
        "use an Explicit mesh",
    )
    hlo = sharding and to_hlo(sharding, ndim)  # GSPMD may not have given it one yet.
    if not hlo or hlo.is_replicated() or hlo.is_maximal() or hlo.is_unknown():
        return np.zeros((ndim, devices), int)
    places = np.argsort(hlo.tile_assignment_devices())
    return np.array(np.unravel_index(places, hlo.tile_assignment_dimensions()))[:ndim]


def inline_ref_type(transforms: tuple[Any, ...], write: bool) -> Any:
    """A Ref's type for `inline_mgpu`. From jax 0.12, it must say that it only reads an input."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    access: Any = {"write": write} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(transforms, **access)


def unpatched(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with JAX's own dots. qwix replaces them while its model runs, even under an alias."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        patches = sys.modules.get("qwix._src.interception")
        return getattr(patches, "disable_interceptions", lambda fn: fn)(fn)(*args, **kwargs)

    return call


class CudnnOperands(NamedTuple):
    """q, k and v [B, length, heads, H] and a bias [B or 1, N or 1, T, S], of one 16-bit dtype.

    Attributes:
      lengths: [B] int32, of the queries and of the keys.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None = None
    lengths: tuple[jax.Array, jax.Array] | None = None


def _bind_cudnn(
    primitive: str,
    operands: CudnnOperands,
    others: tuple[jax.Array, ...],
    scale: float,
    is_causal: bool,
    window: int | None,
    with_bias: bool = False,
    **params: Any,
) -> list[jax.Array]:
    private = functools.partial(
        _private,
        "jax._src.cudnn.fused_attention_stablehlo",
        feature="cuDNN's forward or backward pass of attention",
        remedy="pass backend='tiled'",
    )
    masks = ("NO_MASK", "CAUSAL") if operands.lengths is None else ("PADDING", "PADDING_CAUSAL")
    params |= {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (operands.bias is not None, with_bias),
        "mask_type": private(f"MaskType.{masks[is_causal]}"),
        "layout": private("AttentionLayout.BTNH").value,
        "sliding_window_length": window,
    }
    if jax.__version_info__ >= (0, 12):
        params |= {"score_mod_name": None, "score_mod_jaxpr": None}

    # JAX's own rule for vmap fails on a bias that broadcasts, and on values of another width.
    @jax.custom_batching.sequential_vmap
    def bind(operands: CudnnOperands, others: tuple[jax.Array, ...]) -> list[jax.Array]:
        q, k, v, bias, lengths = operands
        unused = jnp.zeros(0, q.dtype)
        optional = [unused if bias is None else bias, *(lengths or [unused] * 2)]
        arrays = [q, k, v, *optional, *[unused] * 4, *others]  # No offsets or page tables.
        return private(primitive).bind(*vary_like(arrays, arrays), **params)

    return bind(operands, others)


def cudnn_attention(operands: CudnnOperands, **options: Any) -> list[jax.Array]:
    """The result and its log-sum-exp [B, N, T], which `jax.nn` would round to 16 bits.

    The options are `scale`, `is_causal`, and a causal `window` that counts a query's own key.
    """
    return _bind_cudnn("_dot_product_attention_fwd_p", operands, (), is_training=True, **options)


def cudnn_attention_backward(
    operands: CudnnOperands, out: jax.Array, lse: jax.Array, cotangent: jax.Array, **options: Any
) -> list[jax.Array]:
    """The gradients in q, k and v, and in the bias too if the option `with_bias` is set."""
    return _bind_cudnn("_dot_product_attention_bwd_p", operands, (lse, out, cotangent), **options)


def with_constants_folded(traced: Any) -> Callable[..., list[jax.Array]]:
    """A closed jaxpr as a function, after all that needs none of its inputs has been computed."""
    partially_evaluate = _private(
        "jax._src.interpreters.partial_eval",
        "partial_eval_jaxpr_nounits",
        "mxfp.accumulate",
        "add up the gradients with lax.scan",
    )
    early, late, _, _ = partially_evaluate(traced, [True] * len(traced.in_avals), instantiate=True)
    return functools.partial(core.jaxpr_as_fun(late), *core.jaxpr_as_fun(early)())


def vary_like(tree: Any, others: Any) -> Any:
    """Under `shard_map`, marks `tree` as varying over every mesh axis that `others` varies over."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(others)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
