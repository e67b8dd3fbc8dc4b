"""What a whole job is, and how its entrants are compiled, checked and timed."""

import collections
import functools
import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from examples.benchmarks import torch_peers

ROUNDS = 3
# A card under load lowers its clock to stay within its power limit, and takes a while to settle.
WARM_SECONDS, TIMED_SECONDS = 0.25, 0.35
CARRIED_STEPS = 128
CHECKED_STEPS = 3


class Entrant(NamedTuple):
    """One way to do a job. `prepare` turns the job's inputs into its arguments, untimed.

    Attributes:
      carries: it takes a donated state last, and returns the next one after its result. The state
        starts afresh every `CARRIED_STEPS`.
      waits: the host reads each result before it starts the next step.
      arrange: gives its result the form of the others', to be checked.
    """

    fn: Callable[..., Any]
    prepare: Callable[..., tuple[Any, ...]] | None = None
    compiler_options: dict[str, Any] | None = None
    is_comparable: bool = True  # Its result should be near the job's `exact` one.
    carries: bool = False
    waits: bool = False
    arrange: Callable[[Any], Any] = lambda result: result


class Result(NamedTuple):
    """`losses` are those of a training run's first steps."""

    seconds: float
    error: float = math.nan
    temporary_bytes: float = math.nan
    peak_bytes: float = math.nan
    compile_seconds: float = math.nan
    losses: tuple[float, ...] = ()


class Job(NamedTuple):
    """Ways to do one thing. Ours have bold names, and the names of plain ones start with "bf16".

    Attributes:
      tolerance: bounds the relative error of each array that an entrant returns, or `loss_error`.
      exact: gives the right result from the inputs. By default, the first entrant does.
      torch_steps: each makes a step in PyTorch from the inputs. Its result is not checked.
      scripts: entrants that need a process to themselves. Each compiles what it needs, in little
        of the card's memory, and returns a function that measures it.
      trains: its entrants return a loss, and carry a state so large that they cannot take turns.
      tokens: how many a step handles.
    """

    inputs: Callable[[], tuple[Any, ...]] = tuple
    entrants: Mapping[str, Entrant] = {}
    tolerance: float = 0
    exact: Callable[..., Any] | None = None
    torch_steps: Mapping[str, Callable[..., Callable[[], Any]]] = {}
    scripts: Mapping[str, Callable[[], Callable[[], Result]]] = {}
    trains: bool = False
    tokens: float = math.nan

    @property
    def programs(self) -> dict[str | None, Entrant]:
        """The entrants, and under None, what gives the exact result."""
        return {**self.entrants} | ({None: Entrant(self.exact)} if self.exact else {})


class Compilation(NamedTuple):
    """An entrant's serialized programs, and how long its step took to compile."""

    step: Any
    prepare: Any
    seconds: float


def compile_inputs(job: Job) -> Any:
    return serialize_executable.serialize(jax.jit(job.inputs).lower().compile())


def compile_entrant(job: Job, name: str | None) -> Compilation:
    entrant, inputs = job.programs[name], jax.eval_shape(job.inputs)
    prepare = entrant.prepare and jax.jit(entrant.prepare).lower(*inputs).compile()
    arguments = prepare.out_info if prepare else inputs
    start = time.perf_counter()
    jitted = jax.jit(entrant.fn, donate_argnums=[len(arguments) - 1] * entrant.carries)
    step = jitted.lower(*arguments).compile(entrant.compiler_options)
    seconds, serialize = time.perf_counter() - start, serialize_executable.serialize
    return Compilation(serialize(step), prepare and serialize(prepare), seconds)


def _stepper(entrant: Entrant, compiled: Any, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    if not entrant.carries:
        return functools.partial(compiled, *arguments)

    def results() -> Iterator[Any]:
        copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))
        while True:
            state = copy(arguments[-1])
            for _ in range(CARRIED_STEPS):
                result, state = compiled(*arguments[:-1], state)
                yield jax.device_get(result) if entrant.waits else result

    return results().__next__


@jax.jit
def _error(actual: Any, expected: Any) -> jax.Array:
    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.nan_to_num(jnp.linalg.norm(a - b) / jnp.linalg.norm(b), nan=jnp.inf)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, actual, expected))).max()


def _run_for(seconds: float, step: Callable[[], Any]) -> float:
    """Seconds a step. As in a training loop, the host keeps ahead of the device."""
    start, count, running = time.perf_counter(), 0, collections.deque[Any]()
    while time.perf_counter() - start < seconds or not count:
        running.append(step())
        count += 1
        if len(running) > 2:
            jax.block_until_ready(running.popleft())
    jax.block_until_ready(running[-1])
    return (time.perf_counter() - start) / count


def steady_seconds(steps: list[Callable[[], Any]], rounds: int = ROUNDS) -> list[float]:
    """The median time of each, over rounds in which they take turns."""

    def timed(step: Callable[[], Any]) -> float:
        _run_for(WARM_SECONDS, step)
        return _run_for(TIMED_SECONDS, step)

    times = [list(map(timed, steps)) for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def time_training(step: Callable[[], Any]) -> Result:
    """`step` trains on one batch, and returns its loss."""
    losses = tuple(float(step()) for _ in range(CHECKED_STEPS))
    return Result(*steady_seconds([step], rounds=1), losses=losses)


def loss_error(losses: tuple[float, ...], expected: tuple[float, ...]) -> float:
    """As a share of how far the loss should fall, since any untrained model has about one loss."""
    error = np.abs(np.subtract(losses, expected)).max() / abs(expected[0] - expected[-1])
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _load(serialized: Any) -> Any:
    # Loading a compiled kernel needs the environment variables that this import sets.
    importlib.import_module("jax.experimental.mosaic.gpu")
    devices = jax.devices()[:1]
    return serialize_executable.deserialize_and_load(*serialized, execution_devices=devices)


def _costs(compiled: Any, seconds: float) -> dict[str, Any]:
    memory = compiled.memory_analysis()
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes
    peak = given - memory.alias_size_in_bytes + memory.temp_size_in_bytes
    temporary = memory.temp_size_in_bytes
    return {"temporary_bytes": temporary, "peak_bytes": peak, "compile_seconds": seconds}


def measure_alone(make_inputs: Any, compilation: Compilation) -> Result:
    """An entrant of a job that `trains`. Its state leaves the card when this returns."""
    compiled = _load(compilation.step)
    *arguments, state = _load(compilation.prepare)(*_load(make_inputs)())

    def step() -> jax.Array:
        nonlocal state
        loss, state = compiled(*arguments, state)
        return loss

    return time_training(step)._replace(**_costs(compiled, compilation.seconds))


def measure_in_turns(
    job: Job, make_inputs: Any, compilations: Mapping[str | None, Compilation]
) -> dict[str, Result]:
    inputs = _load(make_inputs)()
    expected, steps, results = job.exact and _load(compilations[None].step)(*inputs), [], {}
    for name, entrant in job.entrants.items():
        step, prepare, seconds = compilations[name]
        compiled, arguments = _load(step), _load(prepare)(*inputs) if prepare else inputs
        steps.append(_stepper(entrant, compiled, arguments))
        first = entrant.arrange(steps[-1]())
        expected = first if expected is None else expected
        error = float(_error(first, expected)) if entrant.is_comparable else math.nan
        results[name] = Result(0, error, **_costs(compiled, seconds))
    del expected, first
    for name, make_step in job.torch_steps.items() if torch_peers.can_run() else ():
        steps.append(make_step(*inputs))
        steps[-1]()
        results[name] = Result(0)
    timed = zip(results.items(), steady_seconds(steps), strict=True)
    return {name: result._replace(seconds=seconds) for (name, result), seconds in timed}
