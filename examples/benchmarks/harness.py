"""Checks contenders, and times them in turns."""

import concurrent.futures
import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Shape = tuple[int, int, int]

ROUNDS, CALLS = 5, 8
REST_SECONDS = 0.03  # So that no contender inherits clocks that the last one throttled.


class Timing(NamedTuple):
    """Seconds a call: in kernels (on a GPU), and by the wall clock, back to back."""

    seconds: float
    wall_seconds: float


class Work(NamedTuple):
    """What a job cannot avoid: reading its inputs, writing its results, and multiplying."""

    bytes: float = 0
    fp8_flops: float = 0
    bf16_flops: float = 0


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function to time.

    Attributes:
      check: takes its result and raises if that is wrong.
      work: sets its floor. Peers have none.
      timer: times a function outside JAX. Without one, `fn` is compiled and timed here.
    """

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    check: Callable[[Any], None]
    work: Work | None = None
    timer: Callable[[], Timing] | None = None
    note: str = ""


class Race(NamedTuple):
    """Ways to do one job. The first is the peer that the others are held against."""

    job: str
    contenders: Sequence[Contender]


@jax.jit(static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # Drawn in bf16, there would be only 128 distinct values.
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)


def random(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return _normal(seed, shape, dtype)


def nbytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))


@jax.jit(static_argnums=2)
def _worst_row_error(actual: jax.Array, expected: jax.Array, typical: bool) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    norms = jnp.linalg.norm(expected, axis=-1)
    norms = jnp.maximum(norms, jnp.sqrt(jnp.square(norms).mean())) if typical else norms
    errors = jnp.linalg.norm(actual - expected, axis=-1) / norms
    return jnp.nan_to_num(errors, nan=jnp.inf).max()


def close_to(expected: Any, tolerance: float, typical: bool = False) -> Callable[[Any], None]:
    """A check of every row's relative error, so that one bad tile cannot hide.

    With `typical`, a row whose terms cancel is held to the size of a typical row.
    """

    def check(actual: Any) -> None:
        errors = jax.tree.map(lambda *xs: _worst_row_error(*xs, typical), actual, expected)
        error = max(jax.tree.leaves(errors))
        if error > tolerance:
            raise AssertionError(f"a row is off by {error:.2g}, more than {tolerance:.2g}")

    return check


def _time(fn: Callable[..., Any], args: tuple[Any, ...], calls: int) -> Timing:
    calls = calls if jax.default_backend() == "gpu" else 1
    start = time.perf_counter()
    for _ in range(calls):
        result = fn(*args)
    jax.block_until_ready(result)
    wall = (time.perf_counter() - start) / calls
    if jax.default_backend() != "gpu":
        return Timing(wall, wall)
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.Cupti(finalize=False).measure(fn, iterations=calls)(*args)
    return Timing(statistics.median(milliseconds) / 1e3, wall)


def _compile(contenders: Sequence[Contender]) -> list[Callable[..., Any]]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [
            None
            if c.timer or isinstance(c.fn, jax.stages.Compiled)
            else pool.submit(jax.jit(c.fn).lower(*c.args).compile)
            for c in contenders
        ]
        return [job.result() if job else c.fn for job, c in zip(jobs, contenders, strict=True)]


def _sample(entries: Sequence[tuple[Contender, Any]], rounds: int, calls: int) -> list[Timing]:
    samples: list[list[Timing]] = [[] for _ in entries]
    for _ in range(rounds):
        for (contender, fn), timings in zip(entries, samples, strict=True):
            timings.append(
                contender.timer() if contender.timer else _time(fn, contender.args, calls)
            )
            time.sleep(min(REST_SECONDS, 100 * timings[-1].seconds))
    return [Timing(*map(statistics.median, zip(*timings, strict=True))) for timings in samples]


def measure(
    contenders: Sequence[Contender], rounds: int | None = None, calls: int = CALLS
) -> list[Timing]:
    """Checks each contender, then times them in turns and takes the medians."""
    entries = list(zip(contenders, _compile(contenders), strict=True))
    for contender, fn in entries:
        try:
            contender.check(fn(*contender.args))
        except AssertionError as error:
            error.add_note(f"Wrong result from {contender.name!r}.")
            raise
    return _sample(entries, rounds or ROUNDS, calls)
