"""Whole jobs, as users write them, by the wall clock."""

import argparse
import functools
import os
from typing import Any

# Several processes share the GPU, so none may claim most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import attention_jobs, decoding, experts, models, peers, table
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job, run_jobs

LAYERS = 4
RECIPES = ("mxfp8", "fp8")
# With this fusion, XLA runs some of a scanned bf16 model's GEMMs twice.
_NO_SLICE_FUSION = {"xla_gpu_enable_dynamic_slice_fusion": False}


def training(sizes: models.Sizes, remat: bool = False) -> Job:
    """The gradient of scanned blocks with float32 weights, which compute in bf16."""

    def model(**options: models.Function) -> models.Function:
        layer = functools.partial(models.block, head=sizes.head, **options)
        return functools.partial(models.loss, layer=layer, remat=remat)

    plain = jax.grad(model())
    entrants = {
        "bf16": Entrant(plain),
        "bf16, no slice fusion": Entrant(plain, compiler_options=_NO_SLICE_FUSION),
        "qwix, `fp8`": Entrant(jax.grad(model(dot=peers.qwix_training_dot))),
    }
    for recipe in RECIPES:
        entrants[f"**`{recipe}`**"] = Entrant(jax.grad(mxfp.quantize_fn(model(), recipe)))
    return Job(functools.partial(models.inputs, sizes, LAYERS), entrants, tolerance=0.2)


def odd_dot(with_gradients: bool) -> Job:
    """A dot of gpt-oss's, whose sizes are no multiple of `fp8_block`'s 128."""

    def entrant(dot: models.Function) -> Entrant:
        def step(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
            y, pullback = jax.vjp(dot, x, w)
            return y, pullback(cotangent)

        return Entrant(step if with_gradients else lambda x, w, _: dot(x, w))

    def inputs() -> tuple[jax.Array, ...]:
        return tuple(random(i, rows, 2880) for i, rows in enumerate((8192, 2880, 8192)))

    ours = functools.partial(mxfp.quantized_dot, recipe="fp8_block")
    return Job(inputs, {"bf16": entrant(jnp.dot), "**`fp8_block`**": entrant(ours)}, tolerance=0.05)


JOBS = {
    "train-8b": functools.partial(training, models.LLAMA_8B),
    "train-8b-remat": functools.partial(training, models.LLAMA_8B, remat=True),
    "train-1b": functools.partial(training, models.LLAMA_1B),
    "train-124m": functools.partial(training, models.SMALL),
    "odd-dot": functools.partial(odd_dot, with_gradients=False),
    "odd-dot-gradients": functools.partial(odd_dot, with_gradients=True),
    "experts-8": functools.partial(experts.training, experts.FEW_LARGE),
    "experts-128": functools.partial(experts.training, experts.MANY_SMALL),
    "experts-one-gemm": functools.partial(experts.one_gemm, experts.FEW_LARGE),
    "experts-256-rows": functools.partial(
        experts.decoding, experts.GPT_OSS, ("mxfp4", "nvfp4", "fp8", "fp8_block2d")
    ),
    "experts-4-rows": functools.partial(
        experts.decoding, experts.GPT_OSS._replace(rows=4), ("mxfp4",)
    ),
    **attention_jobs.JOBS,
    **decoding.JOBS,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    jobs = {name: JOBS[name] for name in parser.parse_args().jobs}
    print(table.environment(), end="\n\n")
    header = (
        "job",
        "who",
        "ms",
        "x the first",
        "error",
        "temporaries: GB",
        "peak: GB",
        "compile: s",
    )
    print(table.markdown(header), table.markdown(["---"] * len(header)), sep="\n")
    for name, results in run_jobs(jobs):
        for i, (who, r) in enumerate(results.items()):
            speed = next(iter(results.values())).seconds / r.seconds
            cells = [f"{r.seconds * 1e3:.4g}", f"{speed:.2f}", f"{r.error:.1%}"]
            cells += [f"{r.temporary_bytes / 1e9:.2f}", f"{r.peak_bytes / 1e9:.2f}"]
            cells += [f"{r.compile_seconds:.0f}"]
            cells = ["" if cell.startswith("nan") else cell for cell in cells]
            print(table.markdown(["" if i else f"`{name}`", who, *cells]), flush=True)


if __name__ == "__main__":
    main()
