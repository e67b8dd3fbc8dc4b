"""The time and the peak memory of `mxfp.calibrate` on Llama 8B blocks with random weights."""

import argparse
import functools
import time

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import models, table
from examples.benchmarks.harness import random

SIZES = models.LLAMA_8B._replace(length=2048)
LAYERS, BATCHES = 2, 16


def model(params: models.Params, x: jax.Array) -> jax.Array:
    return models.through_layers(params, x, functools.partial(models.block, head=SIZES.head))


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.calibration", None, __doc__)
    parser.add_argument("format", choices=["mxfp4", "nvfp4"])
    format = parser.parse_args().format
    if jax.default_backend() != "gpu":
        parser.error(f"it needs a GPU, but found {jax.devices()[0].device_kind}")

    @jax.jit
    def weights() -> models.Params:
        return jax.tree.map(lambda w: w.astype(jnp.bfloat16), models.inputs(SIZES, LAYERS)[0])

    batches = [(random(seed, 1, SIZES.length, SIZES.width),) for seed in range(BATCHES)]
    params, start = jax.block_until_ready(weights()), time.perf_counter()
    jax.block_until_ready(mxfp.calibrate(model, params, batches, format=format))
    seconds, memory = time.perf_counter() - start, jax.devices()[0].memory_stats()
    print(table.environment())
    print(f"{seconds:.0f} s with compiling, and {memory['peak_bytes_in_use'] / 1e9:.1f} GB at most")


if __name__ == "__main__":
    main()
