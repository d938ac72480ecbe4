"""Learning curves and diagnostics as Matplotlib figures."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxrl.report.series import Series

MOST_CURVES = 20
RETURNS = ("train_return", "eval_return")
DIAGNOSTICS = (
    "approx_kl",
    "entropy",
    "explained_variance",
    "epochs_run",
    "q_value",
    "td_error",
    "epsilon",
)
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "svg.hashsalt": "jaxrl",
    "text.parse_math": False,  # a $ in a setting is text
}


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}


def draw(axes: Any, series: Sequence[Series], metric: str, axis: str) -> None:
    """Plot one metric against `axis`: each series' interquartile mean and its interval."""
    for index, each in enumerate(series):
        if each.has(metric):
            x, (mean, low, high) = each.curve(metric, axis)
            axes.plot(x, mean, linewidth=1.4, marker="o" if len(x) < 4 else None, **_look(index))
            axes.fill_between(x, low, high, color=_look(index)["color"], alpha=0.16, linewidth=0)
    if not axes.lines:
        axes.text(0.5, 0.5, "no episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set_title(metric, loc="left", fontweight="bold")
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=axis != "seconds"))
    if axis != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if metric == "explained_variance":  # a few early values can be far below -1
        axes.set_ylim(max(axes.get_ylim()[0], -1), min(axes.get_ylim()[1], 1.05), auto=False)


def figure(
    series: Sequence[Series], rows: Sequence[Sequence[tuple[str, str]]], file_format: str
) -> bytes:
    """Draw a grid of panels with one legend, and return the bytes of the image file.

    `rows` holds each panel's metric and x axis. The first row is taller than the others.
    """
    names = [textwrap.fill(each.name, 110) for each in series]
    columns = max(1, min(4, 110 // (max(map(len, names)) + 8)))
    legend = 0.2 * sum(name.count("\n") + 1 for name in names) / columns + 0.2
    heights = [3.6] + [2.3] * (len(rows) - 1)
    with mpl.rc_context(_STYLE):
        canvas = Figure((10, sum(heights) + legend), layout="constrained")
        grid = canvas.add_gridspec(len(rows), 1, height_ratios=heights)
        for i, panels in enumerate(rows):
            cells = grid[i].subgridspec(1, len(panels))
            for j, (metric, axis) in enumerate(panels):
                draw(canvas.add_subplot(cells[j]), series, metric, axis)
        handles = [Line2D([], [], **_look(index)) for index in range(len(series))]
        canvas.legend(handles, names, loc="outside lower left", ncols=columns, frameon=False)
        file = io.BytesIO()
        canvas.savefig(
            file,
            format=file_format,
            dpi=110,
            metadata={"Date": None} if file_format == "svg" else None,
        )
    return file.getvalue()


def overview(series: Sequence[Series], axis: str, file_format: str) -> bytes:
    """Draw the returns above the diagnostics that the runs have logged, as an image file."""

    def present(metrics: Sequence[str]) -> list[tuple[str, str]]:
        return [(metric, axis) for metric in metrics if any(each.has(metric) for each in series)]

    info = dict.fromkeys(name for each in series for name in each.rows if name.startswith("info_"))
    small = present([*DIAGNOSTICS, *list(info)[:8]])
    rows = [
        present(RETURNS) or [(RETURNS[0], axis)],
        *(small[i : i + 4] for i in range(0, len(small), 4)),
    ]
    return figure(series, rows, file_format)
