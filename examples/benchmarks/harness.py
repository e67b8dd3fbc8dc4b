"""Checks contenders, times them in turns, and prints Markdown tables."""

import concurrent.futures
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS, CALLS = 5, 8
REST_SECONDS = 0.03  # So that no contender inherits clocks that the last one throttled.


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds a call: in kernels (on a GPU), and by the wall clock, back to back."""

    seconds: float
    wall_seconds: float


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function to time.

    Attributes:
      check: takes its result and raises if that is wrong.
      timer: times a function outside JAX. Without one, `fn` is compiled and timed here.
    """

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    check: Callable[[Any], None]
    timer: Callable[[], Timing] | None = None


@jax.jit
def _worst_row_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    errors = jnp.linalg.norm(actual - expected, axis=-1) / jnp.linalg.norm(expected, axis=-1)
    return jnp.nan_to_num(errors, nan=jnp.inf).max()


def close_to(expected: jax.Array, tolerance: float) -> Callable[[Any], None]:
    """A check of every row's relative error, so that one bad tile cannot hide."""

    def check(actual: jax.Array) -> None:
        error = float(_worst_row_error(actual, expected))
        if error > tolerance:
            raise AssertionError(f"a row is off by {error:.2g}, more than {tolerance:.2g}")

    return check


def _time(fn: jax.stages.Compiled, args: tuple[Any, ...]) -> Timing:
    calls = CALLS if jax.default_backend() == "gpu" else 1
    start = time.perf_counter()
    jax.block_until_ready([fn(*args) for _ in range(calls)])
    wall = (time.perf_counter() - start) / calls
    if jax.default_backend() != "gpu":
        return Timing(wall, wall)
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.Cupti(finalize=False).measure(fn, iterations=CALLS)(*args)
    return Timing(statistics.median(milliseconds) / 1e3, wall)


def _compile(contenders: Sequence[Contender]) -> list[Callable[..., Any]]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [
            None if c.timer else pool.submit(jax.jit(c.fn).lower(*c.args).compile)
            for c in contenders
        ]
        return [job.result() if job else c.fn for job, c in zip(jobs, contenders, strict=True)]


def race(contenders: Sequence[Contender]) -> dict[str, Timing]:
    """Checks each contender, then times them in turns and takes the medians."""
    entries = list(zip(contenders, _compile(contenders), strict=True))
    for contender, fn in entries:
        try:
            contender.check(fn(*contender.args))
        except AssertionError as error:
            error.add_note(f"Wrong result from {contender.name!r}.")
            raise
    samples: dict[str, list[Timing]] = {c.name: [] for c in contenders}
    for _ in range(ROUNDS):
        for c, fn in entries:
            time.sleep(REST_SECONDS)
            samples[c.name].append(c.timer() if c.timer else _time(fn, c.args))
    return {
        name: Timing(*map(statistics.median, zip(*map(dataclasses.astuple, timings), strict=True)))
        for name, timings in samples.items()
    }


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{0 if seconds >= 1e-4 else 1}f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
