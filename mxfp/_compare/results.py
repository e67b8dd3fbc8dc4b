"""The rows of a comparison, and what users ask of them."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mxfp._dot.recipes import RECIPES, Recipe
from mxfp._models.analysis.inputs import connected
from mxfp._models.capture import paths_in
from mxfp._names import check_name
from mxfp._tables import Part, Printable, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE, PEER = "bf16", "qwix"
GRADIENT_FIELDS = "grad_input_sqnr_db", "grad_weight_sqnr_db"
SPEEDUPS = {"seconds": "speedup", "step_seconds": "step_speedup"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One recipe on one back end, for one pair of operands. What was not measured is None.

    Attributes:
      name: of the operands; "" for a lone pair.
      recipe, backend: their names. The baselines are the recipe "bf16" and the back end "qwix".
      sqnr_db: the exact product's norm over the error's, in decibels. 20 dB is 10%, and 40 is 1%.
        It is that of the whole product or of its median token, whichever is lower. The
        error includes rounding the result to its dtype.
      max_error: the largest absolute error of an element.
      underflow: the share of both operands' values that were not zero, and became zero.
      saturated: the share that lay beyond their block's range, and were clipped.
      bits: for each value of both operands, block scales included.
      seconds: the median of warm, compiled calls, by the wall clock.
      speedup: bf16's time over this row's.
      declined: why the back end cannot run this, or None.
      auto: `backend="auto"` takes this back end.
      folds: it folds MX scales in a way that can lose bits.
      fold_error: how far such folding moves the product, relative to its norm, whether or not
        this back end folds. None if the formats do not fold.
      input_bits, weight_bits: for each value of lhs, and of rhs.
      grad_input_sqnr_db, grad_weight_sqnr_db: as `sqnr_db`, for the gradients in lhs and in rhs.
      step_seconds, step_speedup: as `seconds` and `speedup`, for the product and both gradients.
    """

    name: str
    recipe: str
    backend: str
    sqnr_db: float | None = None
    max_error: float | None = None
    underflow: float | None = None
    saturated: float | None = None
    bits: float | None = None
    seconds: float | None = None
    speedup: float | None = None
    declined: str | None = None
    auto: bool = False
    folds: bool = False
    fold_error: float | None = None
    input_bits: float | None = None
    weight_bits: float | None = None
    grad_input_sqnr_db: float | None = None
    grad_weight_sqnr_db: float | None = None
    step_seconds: float | None = None
    step_speedup: float | None = None


def _figures(rows: Iterable[Row], field: str) -> list[float]:
    return [value for row in rows if (value := getattr(row, field)) is not None]


def _numbers(row: Row) -> dict[str, str | None]:
    """A row's cells by their headings, with None for what was not measured."""

    def show(value: float | None, spec: str) -> str | None:
        return None if value is None else format(value, spec)

    fold = show(row.fold_error, ".1g") or ""
    return {
        "SQNR dB": show(row.sqnr_db, ".1f"),
        "max error": show(row.max_error, ".3g"),
        "flushed": show(row.underflow, ".2%"),
        "clipped": show(row.saturated, ".2%"),
        "fold": f"({fold})" if fold and not row.folds else fold,
        "bits": show(row.bits, ".3g"),
        "weight bits": show(row.weight_bits, ".3g"),
        "ms": show(row.seconds and 1e3 * row.seconds, ".3f"),
        "x bf16": show(row.speedup, ".2f"),
        "dx dB": show(row.grad_input_sqnr_db, ".1f"),
        "dw dB": show(row.grad_weight_sqnr_db, ".1f"),
        "step x bf16": show(row.step_speedup, ".2f"),
    }


def _table(rows: list[Row]) -> Table:
    numbers = list(map(_numbers, rows))
    headings = [h for h in numbers[0] if any(cells[h] is not None for cells in numbers)]
    lines = [
        [row.recipe, row.backend + " *" * row.auto, *(cells[h] or "" for h in headings)]
        for row, cells in zip(rows, numbers, strict=True)
    ]
    return Table(("recipe", "back end", *headings), lines, headings)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Printable):
    """The result of `mxfp.compare`. It prints as a table, and shows as one in a notebook.

    Attributes:
      rows: a dataclass for each measurement, ready for `pandas.DataFrame(c.rows)`.
      recipes: those that were compared, by the names that the rows use.
      device: the kind of device that they ran on.
      packed: the weights were quantized beforehand.
      sets: the names whose lhs was one array, as that of q, k and v is.

    >>> x = jax.random.normal(jax.random.key(0), (64, 64))
    >>> layers = {"noisy": (x, x), "exact": (jnp.sign(x), jnp.sign(x))}
    >>> c = mxfp.compare(layers, ["mxfp4"], ["reference"], progress=False)
    >>> [row.name for row in c.ranking()]
    ['noisy', 'exact']
    >>> c.rules(min_sqnr_db=20)
    {'noisy': None, 'exact': 'mxfp4'}
    """

    rows: list[Row]
    recipes: dict[str, Recipe]
    device: str
    packed: bool = False
    sets: Sequence[Sequence[str]] = ()

    def ranking(self, recipe: str | None = None) -> list[Row]:
        """A row for each name, from the largest error down.

        The rows are `recipe`'s (by default, the least exact one's) on the back end that `auto`
        takes, or else on the first that ran.
        """
        if recipe is not None:
            check_name("recipe", recipe, self.recipes)
        best: dict[tuple[str, str], Row] = {}
        for row in sorted(self.rows, key=lambda row: not row.auto):
            if row.recipe in self.recipes and row.backend != PEER and not row.declined:
                best.setdefault((row.name, row.recipe), row)
        ranked = sorted(best.values(), key=lambda row: row.sqnr_db or 0)
        return [row for row in ranked if row.recipe == (recipe or ranked[0].recipe)]

    def rules(self, min_sqnr_db: float) -> dict[str, Recipe | str | None]:
        """Rules for a wrapper or for `quantize_params`, from the operands of `mxfp.capture`.

        Each path gets the recipe with the fewest bits that reaches `min_sqnr_db` in all of its
        matmuls, or None. The weight's bits and the input's count alike, however many tokens there
        are. With `packed=True`, the input's only break a tie. Weights that read one input, such as
        q, k and v, get one recipe, so that other programs can fuse them.
        """
        paths = {row.name: paths_in(row.name) for row in self.rows}
        shared = ([path for name in names for path in paths[name]] for names in self.sets)
        sets = connected([*paths.values(), *shared])
        numbers = {path: number for number, members in enumerate(sets) for path in members}
        found: list[dict[str, list[Row]]] = [{} for _ in sets]
        for label in self.recipes:
            for row in self.ranking(label):
                found[numbers[paths[row.name][0]]].setdefault(label, []).append(row)

        def bits(rows: list[Row]) -> tuple[float, ...]:
            sides = (_figures(rows, f) for f in ("weight_bits", "input_bits"))
            weight, inputs = (max(side or _figures(rows, "bits")) for side in sides)
            return (weight, inputs) if self.packed else (weight + inputs,)

        def cheapest(by_recipe: dict[str, list[Row]]) -> Recipe | str | None:
            costs = [
                (bits(rows), -worst, label)
                for label, rows in by_recipe.items()
                if (worst := min(_figures(rows, "sqnr_db"))) >= min_sqnr_db
            ]
            if not costs:
                return None
            recipe = self.recipes[min(costs)[2]]
            return recipe.name if RECIPES.get(recipe.name) == recipe else recipe

        chosen = list(map(cheapest, found))
        return {re.escape(path): chosen[numbers[path]] for each in paths.values() for path in each}

    def plot(self) -> "Figure":
        """Plots error against speed, or bits if untimed, and for each name. Needs matplotlib."""
        from mxfp._compare import plots

        layers = {label: self.ranking(label) for label in self.recipes} if self._has_layers else {}
        return plots.plot(self._totals(), layers, [row.name for row in self.ranking()], self.device)

    @property
    def _is_timed(self) -> bool:
        return bool(_figures(self.rows, "seconds"))

    @property
    def _has_layers(self) -> bool:
        return len({row.name for row in self.rows}) > 1

    def _totals(self) -> list[Row]:
        """For each recipe and back end: its worst errors over the names, and its whole time."""
        baselines = {row.name: row for row in self.rows if row.recipe == BASELINE}
        groups: dict[tuple[str, str], dict[str, Row]] = {}
        for row in self.rows:
            if not row.declined:
                groups.setdefault((row.recipe, row.backend), {})[row.name] = row

        def total(rows: list[Row]) -> Row:
            fields = "max_error", "underflow", "saturated", "bits", "fold_error", "auto", "folds"
            worst: Any = {field: max(_figures(rows, field), default=None) for field in fields}
            for field in ("sqnr_db", *GRADIENT_FIELDS):
                worst[field] = min(_figures(rows, field), default=None)
            for field, ratio in SPEEDUPS.items():
                if seconds := sum(_figures(rows, field)):
                    baseline = sum(_figures((baselines[row.name] for row in rows), field))
                    worst |= {field: seconds, ratio: baseline / seconds}
            return dataclasses.replace(rows[0], **worst)

        return [total(list(rows.values())) for rows in groups.values()]

    def _layer_table(self) -> Table:
        sqnr = {
            (r.name, r.recipe): f"{r.sqnr_db:.1f}" for k in self.recipes for r in self.ranking(k)
        }
        rows = [
            [r.name, *(sqnr.get((r.name, k), "") for k in self.recipes)] for r in self.ranking()
        ]
        return Table(["SQNR in dB, worst first", *self.recipes], rows, list(self.recipes))

    def _parts(self) -> list[Part]:
        totals, count = self._totals(), len({row.name for row in self.rows})
        several = f"The worst errors{' and the total time' * self._is_timed} of {count} matmuls"
        scope = several if self._has_layers else self.rows[0].name
        parts: list[Part] = [
            f"{scope} on {self.device}" if scope else f"On {self.device}",
            _table(totals),
            "* is auto's choice. A fold error in brackets is avoided by that back end.",
        ]
        declined: dict[tuple[str, str], dict[str, None]] = {}
        for row in self.rows:
            if row.declined:
                declined.setdefault((row.backend, row.declined), {})[row.recipe] = None
        if declined:
            reasons = [
                (name, why, ", ".join(labels)) for (name, why), labels in sorted(declined.items())
            ]
            parts += ["", Table(("declined", "because", "recipes"), reasons)]
        return parts + ["", self._layer_table()] * self._has_layers
