"""Whole jobs, as users write them, by the wall clock."""

import argparse
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import (
    attention_jobs,
    decoding,
    dot,
    experts,
    generation,
    models,
    outliers,
    parts,
    routed,
    runner,
    steps,
    training,
)
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job


def odd_dot(with_gradients: bool) -> Job:
    """A dot of gpt-oss's, whose sizes are no multiple of `fp8_block`'s 128."""

    def entrant(fn: models.Function) -> Entrant:
        return dot.with_gradients(fn) if with_gradients else Entrant(lambda x, w, _: fn(x, w))

    def inputs() -> tuple[jax.Array, ...]:
        return tuple(random(i, rows, 2880) for i, rows in enumerate((8192, 2880, 8192)))

    ours = functools.partial(mxfp.quantized_dot, recipe="fp8_block")
    return Job(inputs, {"bf16": entrant(jnp.dot), "**`fp8_block`**": entrant(ours)}, tolerance=0.05)


JOBS = {
    **steps.JOBS,
    "blocks": training.blocks,
    "older-gpus": dot.older_gpus,
    **parts.JOBS,
    "generation": generation.job,
    "serving": generation.serving_job,
    **outliers.JOBS,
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
    **routed.JOBS,
    **attention_jobs.JOBS,
    **decoding.JOBS,
}


def _without(pattern: re.Pattern[str], make: runner.MakeJob) -> Job:
    def kept(entrants: Any) -> dict[str, Any]:
        return {who: entrant for who, entrant in entrants.items() if not pattern.search(who)}

    job = make()
    kinds = ("entrants", "torch_steps", "scripts")
    return job._replace(**{kind: kept(getattr(job, kind)) for kind in kinds})


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument(
        "--compile-seconds",
        type=float,
        default=math.inf,
        help="give up on the entrants that are not compiled by then, and time the others",
    )
    parser.add_argument("--skip", type=re.compile, help="a pattern of entrants to leave out")
    arguments = parser.parse_args()
    jobs = {name: JOBS[name] for name in arguments.jobs}
    if arguments.skip:
        jobs = {name: functools.partial(_without, arguments.skip, jobs[name]) for name in jobs}
    runner.run(jobs, arguments.compile_seconds)


if __name__ == "__main__":
    main()
