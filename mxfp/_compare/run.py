"""`compare`: checks its arguments, and measures each row."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._compare import contenders, losses
from mxfp._compare.contenders import Entry, Job
from mxfp._compare.results import BASELINE, GRADIENT_FIELDS, PEER, SPEEDUPS, Comparison, Row
from mxfp._dot.ragged import check_sizes
from mxfp._dot.recipes import RECIPES, Recipe, RecipeLike, as_recipe
from mxfp._numerics.inputs import as_floats, as_int32
from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.qwix import is_qarray
from mxfp._ops.routing.devices import resolve_target
from mxfp._progress import with_progress
from mxfp.backends import folding
from mxfp.backends.routers import DOTS

_SAMPLES = 5
_SAMPLE_SECONDS = 2e-3  # Shorter calls run back to back for this long, to hide the dispatch.


class _Wanted(NamedTuple):
    """The flags of `compare` that say what to measure."""

    timed: bool
    gradients: bool
    qwix: bool


def _median_seconds(call: Callable[[], jax.Array]) -> float:
    def sample(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        result.block_until_ready()
        return (time.perf_counter() - start) / count

    count = max(1, int(_SAMPLE_SECONDS / sample(1)))
    return statistics.median(sample(count) for _ in range(_SAMPLES))


def _bits(rounded: Sequence[Any]) -> dict[str, float]:
    a, b = (
        x.format.bits_per_value if isinstance(x, QTensor) else 8 * x.dtype.itemsize for x in rounded
    )
    mean = a + (b - a) * rounded[1].size / (rounded[0].size + rounded[1].size)
    return {"bits": mean, "input_bits": a, "weight_bits": b}


def _measurer(job: Job, timed: bool, gradients: bool) -> Callable[[Entry], dict[str, Any]]:
    exact = losses.exact_product(*job.flat, job.sizes)
    if gradients:  # Values that bf16 holds, so that every row gets the same cotangent.
        narrow = jax.random.normal(jax.random.key(0), exact.shape, jnp.bfloat16)
        exact_gradients = contenders.exact_step(job, narrow.astype(exact.dtype))[1:]

    def measure(entry: Entry) -> dict[str, Any]:
        sqnr, largest = losses.product_errors(entry.call(), exact)  # This compiles it, too.
        shares = losses.operand_losses(job.flat, entry.rounded, fold=entry.folds)
        figures = {"sqnr_db": sqnr, "max_error": largest, **shares._asdict()}
        calls: dict[str, Callable[[], jax.Array]] = {"seconds": entry.call}
        if gradients and (step := entry.step):
            for name, *pair in zip(GRADIENT_FIELDS, step(narrow)[1:], exact_gradients, strict=True):
                figures[name] = losses.product_errors(*pair)[0]
            calls["step_seconds"] = lambda: step(narrow)[-1]
        times = {name: _median_seconds(call) for name, call in calls.items() if timed}
        return {name: float(x) for name, x in figures.items()} | _bits(entry.rounded) | times

    return measure


def _rows(
    name: str, job: Job, recipes: Mapping[str, Recipe], backends: list[str], wanted: _Wanted
) -> Iterator[Row]:
    measure = _measurer(job, wanted.timed, wanted.gradients)
    baseline = measure(contenders.in_bf16(job))

    def speedups(figures: dict[str, Any]) -> dict[str, Any]:
        return {to: baseline[of] / figures[of] for of, to in SPEEDUPS.items() if of in figures}

    plain = "dot_general" if job.sizes is None else "ragged_dot"
    yield Row(name, BASELINE, plain, **baseline, **speedups(baseline))

    def row(label: str, backend: str, entry: Entry | str, **others: Any) -> Row:
        if isinstance(entry, str):
            return Row(name, label, backend, declined=entry)
        figures = measure(entry)
        return Row(
            name, label, backend, folds=entry.folds, **figures, **speedups(figures), **others
        )

    for label, recipe in recipes.items():
        formats = [entry.format for entry in recipe.forward if entry]
        can_fold = len(formats) == 2 and any(map(folding.can_fold, formats))
        fold_error = None
        for backend, is_auto, entry in contenders.by_backends(job, recipe, backends):
            if can_fold and fold_error is None and isinstance(entry, Entry):
                fold_error = losses.fold_error(*entry.rounded, job.sizes)
            yield row(label, backend, entry, auto=is_auto, fold_error=fold_error)
        if wanted.qwix:
            yield row(label, PEER, contenders.by_qwix(job, recipe))


def _with_groups(job: Job, sizes: jax.Array) -> Job:
    """The rows of no group are left out, since no error comes from them."""
    if job.dimension_numbers is not None:
        raise ValueError(
            f"dimension_numbers={job.dimension_numbers} is given, but a ragged dot is compared "
            "as [M, K] by [groups, K, N]. Transpose the operands, and leave it out."
        )
    check_sizes(job.lhs, job.rhs, sizes, None)
    if not (rows := int(sizes.sum())):
        raise ValueError(
            "group_sizes is all zeros, so there is no error to measure. Pass real ones."
        )
    return dataclasses.replace(job, lhs=job.lhs[:rows], sizes=sizes.astype(jnp.int32))


def _as_job(name: str, pair: Any, *options: Any) -> Job:
    of = f" of {name!r}" if name else ""
    if not isinstance(pair, tuple | list) or len(pair) not in (2, 3):
        raise TypeError(
            f"The operands{of} are a {type(pair).__name__}, but must be a pair. "
            "Pass (lhs, rhs), (lhs, experts, group_sizes), or {name: (lhs, rhs)} as mxfp.capture "
            "returns."
        )
    arrays = []
    for side, x in zip((f"lhs{of}", f"rhs{of}"), pair, strict=False):
        if isinstance(x, QTensor | jax.ShapeDtypeStruct | jax.core.Tracer) or is_qarray(x):
            raise TypeError(
                f"{side} is a {type(x).__name__}, but errors are measured against real floats. "
                "Pass those, outside jit. To time a stored weight, add packed=True."
            )
        arrays.append(x := as_floats(side, x))
        if not x.size or not losses.is_finite(x):
            fault = "holds NaN or infinity" if x.size else f"is empty, of shape {x.shape}"
            raise ValueError(f"{side} {fault}, so it has no error to measure. Pass finite values.")
    job = Job(arrays[0], arrays[1], *options)
    if len(pair) == 3:
        return _with_groups(job, as_int32("group_sizes", pair[2]))
    if not job.axes[0].contracted:
        raise ValueError(
            "dimension_numbers contracts nothing, but blocks run along that. Name an axis."
        )
    return job


def _as_recipes(recipes: Any) -> dict[str, Recipe]:
    if recipes is None or isinstance(recipes, Mapping):
        return {str(k): as_recipe(r) for k, r in (RECIPES if recipes is None else recipes).items()}
    named: dict[str, Recipe] = {}
    for recipe in map(as_recipe, recipes if isinstance(recipes, list | tuple) else [recipes]):
        if named.setdefault(recipe.name, recipe) != recipe:
            raise ValueError(
                f"Two different recipes are both called {recipe.name!r}. "
                "Name them yourself, with recipes={name: recipe}."
            )
    return named


def _sets(pairs: Mapping[str, tuple[Any, ...]]) -> list[list[str]]:
    readers = collections.defaultdict(list)
    for name, (lhs, *_) in list(pairs.items()):  # The list keeps each id in use.
        readers[id(lhs)].append(str(name))
    return [names for names in readers.values() if len(names) > 1]


def compare(
    operands: tuple[Any, ...] | Mapping[str, tuple[Any, ...]],
    recipes: Sequence[RecipeLike] | Mapping[str, RecipeLike] | RecipeLike = None,
    backends: Sequence[str] | str | None = None,
    *,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    precision: lax.PrecisionLike = None,
    packed: bool = False,
    progress: bool = True,
    timed: bool = True,
    gradients: bool = False,
    qwix: bool = True,
) -> Comparison:
    """Measures the error and the speed of a dot, by each recipe on each back end.

    It runs on the operands' device, beside a bf16 dot and beside qwix in the same formats.

    Args:
      operands: floats `(lhs, rhs)`, such as [M, K] and [K, N], or `{name: (lhs, rhs)}`, such
        as `mxfp.capture` takes from a model. `(lhs, experts, group_sizes)` is a ragged dot.
      recipes: recipes or their names, or `{label: recipe}`. By default, all of `mxfp.RECIPES`.
      backends: their names, where "auto" stands for the one that it takes. By default, all.
      dimension_numbers, precision: as in `quantized_dot`.
      packed: quantize rhs beforehand, as a stored weight is. Otherwise that is timed too.
      progress: show a bar on stderr, once this has taken two seconds.
      timed: False measures only the errors, which calls each dot once.
      gradients: also measure the two gradient GEMMs, for a normal cotangent, and a whole step.
      qwix: False leaves out qwix's rows, and the time that they take.

    >>> x, w = jax.random.normal(jax.random.key(0), (2, 64, 64))
    >>> c = mxfp.compare((x, w), ["mxfp4"], ["reference"], progress=False)
    >>> [(row.recipe, row.backend, round(row.sqnr_db)) for row in c.rows]
    [('bf16', 'dot_general', 51), ('mxfp4', 'reference', 16), ('mxfp4', 'qwix', 16)]
    """
    pairs = operands if isinstance(operands, Mapping) else {"": operands}
    chosen = _as_recipes(recipes)
    backends = DOTS.names if backends is None else backends
    names = [backends] if isinstance(backends, str) else list(backends)
    for kind, given in (("operands", pairs), ("recipes", chosen), ("backends", names)):
        if not given:
            raise ValueError(f"{kind} is empty, so there is nothing to compare. Pass at least one.")
    if BASELINE in chosen:
        raise ValueError(
            f"{BASELINE!r} names the baseline, which is always there. Use another label."
        )
    if packed and gradients:
        raise ValueError(
            "packed=True and gradients=True conflict, since a packed weight has no gradient. "
            "Leave one out."
        )
    for backend in names:
        DOTS.check(backend)

    def jobs() -> Iterator[tuple[str, Job]]:  # One at a time, as a model's may not fit together.
        for name, pair in pairs.items():
            yield str(name), _as_job(str(name), pair, dimension_numbers, precision, packed)

    # This checks every pair before any is measured.
    devices = {resolve_target(job.device, (job.lhs, job.rhs)).kind for _, job in jobs()}
    wanted = _Wanted(timed, gradients, qwix)
    rows: Iterable[Row] = (
        row for name, job in jobs() for row in _rows(name, job, chosen, names, wanted)
    )
    if progress:
        total = len(pairs) * (1 + len(chosen) * (len(names) + qwix))
        rows = with_progress(rows, "comparing", "row", total)
    return Comparison(list(rows), chosen, ", ".join(sorted(devices)), packed, _sets(pairs))
