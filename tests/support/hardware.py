"""What this machine can run, and stand-ins for what it cannot."""

import contextlib
import dataclasses
import importlib

import jax
import pytest

from mxfp._ops.routing.devices import resolve_target

H100 = "NVIDIA H100"
ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = ON_GPU and jax.devices()[0].compute_capability == "9.0"

needs_kernels = pytest.mark.kernels
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="it needs an sm90 GPU")


def kernels():
    """A context in which kernels run: on the GPU if it is a Hopper, else in the interpreter."""
    if ON_HOPPER:
        return contextlib.nullcontext()
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.force_gpu_interpret_mode()


def lowered(fn, platform, *args):
    """The StableHLO text of `fn` for a platform that this machine need not have."""
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def weight_only(backend, transposed, tiling=None, multiprocessors=132):
    """`multiply(x, q, dtype)` for an [N, K] weight, by a back end's weight-only kernel."""
    from mxfp.backends.weight_only.run import Products

    module = {"hopper": "hopper.weight_only", "ampere": "ampere"}[backend]
    gemm = importlib.import_module(f"mxfp.backends.{module}.gemm").gemm
    target = dataclasses.replace(resolve_target(H100), multiprocessors=multiprocessors)

    @jax.jit(static_argnums=2)
    def multiply(x, q, dtype):
        return gemm(Products(x, [q[None]], transposed, dtype), target, tiling)[0]

    return multiply
