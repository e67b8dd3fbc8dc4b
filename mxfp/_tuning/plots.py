"""The figure of `monitor`'s statistics. Importing this loads matplotlib."""

from collections.abc import Mapping, Sequence

import numpy as np

from mxfp._compare.plots import INCHES_A_LAYER, LEGEND, MOST_LAYERS, Figure, drawing

_PANELS = ("amax", "underflow, %", "saturated, %", "SQNR in dB")


def plot(layers: Mapping[str, np.ndarray], roles: Sequence[str]) -> Figure:
    """`layers` holds each matmul's figures, as [roles, panels]."""
    worst = sorted(layers, key=lambda name: np.nan_to_num(layers[name][:, -1], nan=-np.inf).min())
    shown = set(worst[:MOST_LAYERS])
    names = [name for name in layers if name in shown]
    figures = np.reshape([layers[name] for name in names], (-1, len(roles), len(_PANELS)))
    with drawing(10, 1.5 + INCHES_A_LAYER * len(names)) as figure:
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for i, (axes, label) in enumerate(zip(panels, _PANELS, strict=True)):
            for role, marker, values in zip(roles, "osx", figures[..., i].T, strict=True):
                values = values * (100 if label.endswith("%") else 1)
                axes.plot(values, range(len(names)), marker, label=role, alpha=0.8)
            axes.set_xlabel(label)
            axes.grid(alpha=0.2)
            if label.endswith("%"):
                top = max(axes.get_xlim()[1], 1)
                axes.set_xlim(-0.04 * top, top)
        if (figures[..., 0] > 0).any():
            panels[0].set_xscale("log")
            panels[0].xaxis.set_major_formatter("{x:g}")
            panels[0].xaxis.set_minor_formatter("")
        panels[0].set_yticks(range(len(names)), names, fontsize="small")
        panels[0].set_ylim(max(len(names), 1) - 0.5, -0.5)
        panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), **LEGEND)
        if len(names) < len(layers):
            figure.suptitle(f"The worst {len(names)} of {len(layers)} matmuls")
    return figure
