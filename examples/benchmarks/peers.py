"""Other ways to multiply fp8 and MX operands, and to attend."""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from qwix._src.core import dot_general_qt

import mxfp
from examples.benchmarks.harness import CALLS, Contender, Timing

CONTRACT_LAST = (((1,), (1,)), ((), ()))
# XLA widens a packed weight inside the GEMM only with these, and only if each row has one scale.
TRITON = {"xla_gpu_enable_triton_gemm": True}
QWIX_WEIGHTS = {"qwix's fp8": jnp.float8_e4m3fn, "qwix's int4": jnp.int4}


def scaled_matmul(a: mxfp.QTensor, b: mxfp.QTensor) -> jax.Array:
    operands = (x[None] for x in (a.values, b.values, a.scales, b.scales))
    return jax.nn.scaled_matmul(*operands, preferred_element_type=jnp.bfloat16)[0]


def qwix_dot(a: jax.Array, b: jax.Array, format: str) -> jax.Array:
    qtype, tiles = ("mxfp8", {1: 32}) if format == "mxfp8" else (jnp.float8_e4m3fn, {})
    lhs, rhs = (qwix.quantize(x, qtype, channelwise_axes=[0], tiled_axes=tiles) for x in (a, b))
    return qwix.dot_general(lhs, rhs, CONTRACT_LAST, preferred_element_type=jnp.bfloat16)


def qwix_rows(x: jax.Array, dtype: Any = jnp.float8_e4m3fn) -> qwix.QArray:
    """A matrix with a scale for each row."""
    return qwix.quantize(x, dtype, channelwise_axes=[0])


def qwix_weight_only_dot(x: jax.Array, w: qwix.QArray) -> jax.Array:
    """Floats times the `qwix_rows` of a weight [N, K]. It is fast only with `TRITON`."""
    axes = ((x.ndim - 1,), (1,)), ((), ())
    return qwix.dot_general(x, w, axes, preferred_element_type=x.dtype)


def qwix_serving_dot(x: jax.Array, w: qwix.QArray) -> jax.Array:
    """Tokens times the `qwix_rows` of a weight [N, K], which is how cuBLAS reads fp8."""
    tokens = qwix_rows(x.reshape(-1, x.shape[-1]))
    y = qwix.dot_general(tokens, w, CONTRACT_LAST, preferred_element_type=x.dtype)
    return y.reshape(*x.shape[:-1], -1)


def qwix_training_dot(x: jax.Array, w: jax.Array, dtype: Any = jnp.float8_e4m3fn) -> jax.Array:
    """qwix's per-row fp8 or int8 in all three GEMMs, as its training provider configures it."""
    config = dot_general_qt.DotGeneralQtConfig(
        lhs_qtype=dtype, rhs_qtype=dtype, dlhs_grad_qtype=dtype, drhs_grad_qtype=dtype
    )
    return dot_general_qt.dot_general_qt(x, w, (((x.ndim - 1,), (0,)), ((), ())), config)


def torch_scaled_mm(
    name: str, a: mxfp.QTensor, b: mxfp.QTensor, check: Callable[[Any], None]
) -> list[Contender]:
    """`torch._scaled_mm` on the same bytes, with a float32 sum; nothing if it is not installed."""
    if jax.default_backend() != "gpu" or importlib.util.find_spec("torch") is None:
        return []
    import torch

    lhs, rhs = (
        torch.from_dlpack(q.values.view(jnp.uint8)).view(torch.float8_e4m3fn) for q in (a, b)
    )
    lhs_scales, rhs_scales = (torch.from_dlpack(q.scales) for q in (a, b))
    lhs_scales = lhs_scales.t().contiguous().t()  # Its block kernel reads them column by column.

    def multiply() -> torch.Tensor:
        return torch._scaled_mm(lhs, rhs.t(), lhs_scales, rhs_scales.t(), out_dtype=torch.bfloat16)

    def timer() -> Timing:
        start = time.perf_counter()
        for _ in range(CALLS):
            multiply()
        torch.cuda.synchronize()
        wall = (time.perf_counter() - start) / CALLS
        events = [torch.cuda.Event(enable_timing=True) for _ in range(CALLS + 1)]
        for event in events:
            multiply()
            event.record()
        torch.cuda.synchronize()
        milliseconds = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
        return Timing(statistics.median(milliseconds) / 1e3, wall)

    return [Contender(name, multiply, (), lambda y: check(jnp.from_dlpack(y)), timer=timer)]
