"""Compiles all the entrants of some jobs side by side, then measures them and prints a table.

The work is done in other processes: lowering holds Python's lock, JAX keeps the memory that it has
used until its process ends, and a crash should lose nothing else.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any

from examples.benchmarks import stopwatch, table
from examples.benchmarks.stopwatch import Job, Result

# Several processes share the GPU, so this one must not claim most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

HEADER = ("job", "who", "ms", "x best peer", "x bf16", "tokens/s", "error")
HEADER += ("temporaries: GB", "peak: GB", "compile: s")
# How a process takes the card's memory: only while it needs it, as it grows, or in one piece.
_BRIEFLY = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_AS_NEEDED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_AT_ONCE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
_START = time.perf_counter()

MakeJob = Callable[[], Job]
Results = dict[str, Result | None]  # None for an entrant that failed.
_measure_script: Callable[[], Result]  # Set in a script's own process.


def _log(message: str) -> None:
    print(f"[{time.perf_counter() - _START:3.0f} s] {message}", file=sys.stderr, flush=True)


def _set_environment(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def _process(memory: Mapping[str, str]) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["examples.benchmarks.steps", "examples.llama"])
    return ProcessPoolExecutor(1, context, _set_environment, (memory,))


def _call(fn: Callable[..., Any], make: MakeJob, *arguments: Any) -> Any:
    """A job does not pickle, so each process makes it anew."""
    return fn(make(), *arguments)


def _call_apart(memory: Mapping[str, str], *call: Any) -> Any:
    with _process(memory) as process:
        return process.submit(*call).result()


def _before(deadline: float, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Ends this process at the deadline, since nothing else interrupts a compiler."""
    if math.isfinite(deadline):
        signal.alarm(max(1, round(deadline - time.time())))
    result = fn(*arguments)
    signal.alarm(0)
    return result


def _start_script(script: Callable[[], Callable[[], Result]]) -> None:
    global _measure_script
    _measure_script = script()


def _finish_script() -> Result:
    return _measure_script()


@contextlib.contextmanager
def _reporting_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001
        _log(f"{what} failed:\n{traceback.format_exc()}")


def _logged(what: str, result: Result) -> Result:
    losses = "".join(f", loss {loss:.4f}" for loss in result.losses)
    _log(
        f"{what}: {result.seconds * 1e3:.4g} ms, compiled in {result.compile_seconds:.0f} s{losses}"
    )
    return result


def _measure(name: str, make: MakeJob, inputs: Future, compiled: Mapping[Any, Future]) -> Results:
    job = make()
    results: Results = dict.fromkeys(job.entrants)
    if job.trains:
        with _process(_AT_ONCE) as process:
            for who, future in compiled.items():
                with _reporting_failure(what := f"{name}, {who}"):
                    call = stopwatch.measure_alone, inputs.result(), future.result()
                    results[who] = _logged(what, process.submit(*call).result())
    elif job.entrants:
        with _reporting_failure(name):
            programs = inputs.result(), {who: future.result() for who, future in compiled.items()}
            results = _call_apart(_AS_NEEDED, _call, stopwatch.measure_in_turns, make, *programs)
    return results


def measure(jobs: Mapping[str, MakeJob], deadline: float) -> Iterator[tuple[str, Results]]:
    """The results of each job's entrants. The functions that make the jobs must pickle."""
    scripts, compiled, inputs = {}, {}, {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        submit = functools.partial(pool.submit, _call_apart, _BRIEFLY, _before, deadline, _call)
        for name, make in jobs.items():
            job, inputs[name] = make(), submit(stopwatch.compile_inputs, make)
            compiled[name] = {w: submit(stopwatch.compile_entrant, make, w) for w in job.programs}
            for who, script in job.scripts.items():
                own = _process(_AS_NEEDED)
                scripts[name, who] = own, own.submit(_before, deadline, _start_script, script)
    wait([started for _, started in scripts.values()])
    _log("Compiled." if time.time() < deadline - 1 else "Stopped whatever was still compiling.")
    # The scripts go first, because each holds some of the card's memory until it is done.
    by_scripts: dict[str, Results] = {name: {} for name in jobs}
    for (name, who), (process, started) in scripts.items():
        by_scripts[name][who] = None
        with process, _reporting_failure(what := f"{name}, {who}"):
            started.result()
            by_scripts[name][who] = _logged(what, process.submit(_finish_script).result())
    for name, make in jobs.items():
        yield name, _measure(name, make, inputs[name], compiled[name]) | by_scripts[name]


def checked(job: Job, results: Results) -> Results:
    """Without the results that are wrong. Losses are held to those of the first entrant."""
    first, right = next(filter(None, results.values()), None), dict.fromkeys(results)
    for who, result in results.items():
        if result and job.trains:
            result = result._replace(error=stopwatch.loss_error(result.losses, first.losses))
        if result and result.error > job.tolerance:
            _log(f"{who} is off by {result.error:.2g}, more than {job.tolerance:.2g}.")
        else:
            right[who] = result
    return right


def rows(job: Job, results: Results) -> Iterator[list[str]]:
    """A peer that failed may have been the fastest, and so leaves no ratio that it counts in."""
    peers = {who: r.seconds if r else 0 for who, r in results.items() if "**" not in who}
    plain = [seconds for who, seconds in peers.items() if who.startswith("bf16")]
    baselines = [min(times, default=0) or math.nan for times in (peers.values(), plain)]
    for who, r in results.items():
        if r is None:
            yield [who, "failed", *[""] * (len(HEADER) - 3)]
            continue
        cells = [f"{r.seconds * 1e3:.4g}", *(f"{x / r.seconds:.2f}" for x in baselines)]
        cells += [f"{job.tokens / r.seconds:.0f}", f"{r.error:.1%}"]
        cells += [f"{r.temporary_bytes / 1e9:.2f}", f"{r.peak_bytes / 1e9:.2f}"]
        cells += [f"{r.compile_seconds:.0f}"]
        yield [who, *("" if cell.startswith("nan") else cell for cell in cells)]


def run(jobs: Mapping[str, MakeJob], compile_seconds: float = math.inf) -> None:
    """Prints the table, and on stderr, each time as it comes."""
    print(table.environment(), end="\n\n")
    print(table.markdown(HEADER), table.markdown(["---"] * len(HEADER)), sep="\n", flush=True)
    failures = []
    for name, results in measure(jobs, time.time() + compile_seconds):
        job = jobs[name]()
        results = checked(job, results)
        for i, cells in enumerate(rows(job, results)):
            print(table.markdown(["" if i else f"`{name}`", *cells]), flush=True)
        failures += [f"{name}, {who}" for who, result in results.items() if result is None]
    if failures:
        raise SystemExit(f"These failed, for the reasons above: {'; '.join(failures)}.")
