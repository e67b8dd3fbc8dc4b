"""The figures of a comparison. Importing this loads matplotlib."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mxfp._compare.results import Row

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Plots need matplotlib. Install it with: python -m pip install 'mxfp-jax[plot]'",
        name=error.name,
    ) from error

_MARKERS = {
    "hopper": "o",
    "ampere": "P",
    "scaled_matmul": "D",
    "tiled": "s",
    "reference": "^",
}
INCHES_A_LAYER, MOST_LAYERS = 0.19, 300
LEGEND: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 1}


@contextlib.contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    with pyplot.rc_context({"text.parse_math": False}):  # Names are text.
        yield (figure := pyplot.figure(figsize=(width, height), layout="constrained"))
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # Or a notebook shows it twice.


def _speed_axis(axes: Axes, speedups: Sequence[float]) -> None:
    least, most = min(speedups, default=1), max(speedups, default=1)
    axes.set_xlabel("speed over bf16")
    if least / 1.5 < 1 < most * 1.5:
        axes.axvline(1, color="0.6", linewidth=1, linestyle="--", zorder=0)
    if most > 4 * least:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())


def _tradeoff(axes: Axes, totals: Sequence[Row], colors: Mapping[str, Any]) -> None:
    for row in totals:
        point: Any = row.speedup or row.bits, row.sqnr_db
        marker = _MARKERS.get(row.backend, "x")
        axes.plot(*point, marker, color=colors[row.recipe], markersize=8, alpha=0.8)
    axes.grid(alpha=0.2)
    backends = list(dict.fromkeys(row.backend for row in totals))
    handles = [pyplot.Line2D([], [], color=c, linewidth=6) for c in colors.values()]
    handles += [
        pyplot.Line2D([], [], color="0.3", marker=_MARKERS.get(b, "x"), ls="") for b in backends
    ]
    labels = [*colors, *backends]
    axes.legend(
        handles,
        labels,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + len(labels) // 15,
        **LEGEND,
    )


def _layers(
    axes: Axes, layers: Mapping[str, Sequence[Row]], order: Sequence[str], colors: Mapping[str, Any]
) -> None:
    places = {name: i for i, name in enumerate(order)}
    for recipe, rows in layers.items():
        points = [(row.sqnr_db, places[row.name]) for row in rows if row.name in places]
        axes.plot(*zip(*points, strict=True), "o", color=colors[recipe], markersize=5)
    axes.set_yticks(range(len(order)), order, fontsize="small")
    axes.set(ylim=(len(order) - 0.5, -0.5), xlabel="SQNR in dB")
    axes.grid(alpha=0.2)


def plot(
    totals: Sequence[Row], layers: Mapping[str, Sequence[Row]], order: Sequence[str], device: str
) -> Figure:
    """Error against speed or size, over the error of each of the `layers`, if there are any.

    The first of `totals` is bf16's. Its point would lie far from the rest, so the title gives it.
    """
    baseline, *totals = totals
    palette = pyplot.color_sequences["tab20"]
    cycle = itertools.cycle(palette[::2] + palette[1::2])
    colors = dict(zip(dict.fromkeys(row.recipe for row in totals), cycle, strict=False))
    title = "Each matmul, worst first"
    if len(order) > MOST_LAYERS:
        title, order = f"The worst {MOST_LAYERS} of {len(order)} matmuls", order[:MOST_LAYERS]
    heights = [3.8] + [1 + INCHES_A_LAYER * len(order)] * bool(layers and order)
    with drawing(8, sum(heights)) as figure:
        panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)
        _tradeoff(top := panels[0, 0], totals, colors)
        if baseline.speedup:
            _speed_axis(top, [row.speedup for row in totals if row.speedup])
        else:
            top.set_xlabel("bits for each value")
        cost = f"speed on {device}" if baseline.speedup else "size"
        top.set_title(f"Error against {cost} (bf16 has {baseline.sqnr_db:.1f} dB)")
        top.set_ylabel("worst " * bool(layers) + "SQNR in dB")
        if len(heights) > 1:
            _layers(panels[1, 0], layers, order, colors)
            panels[1, 0].set_title(title)
    return figure
