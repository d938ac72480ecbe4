"""Learning curves and diagnostics as Matplotlib figures."""

from __future__ import annotations

import io
import itertools
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxrl.results.report.layout import MOST_CURVES, RETURNS, Panel
from jaxrl.results.report.series import Series

_WIDTH, _LINE = 10, 110  # of the figure, in inches and in characters
_TICKS = 7  # the characters of a panel's width that its y axis takes
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "svg.hashsalt": "jaxrl",
    "text.parse_math": False,  # a $ in a setting is text
}


def _looks(series: Sequence[Series]) -> dict[str, dict[str, Any]]:
    """A colour and a line style for each name. A setting looks the same in every env."""
    return {
        name: {"color": f"C{i % 10}", "linestyle": "-" if i < 10 else "--"}
        for i, name in enumerate(dict.fromkeys(each.name for each in series))
    }


def _handles(looks: dict[str, dict[str, Any]]) -> list[Line2D]:
    return [Line2D([], [], **look) for look in looks.values()]


def _broken(title: str, room: int) -> str:
    """A title on lines of `room` characters. It breaks after a prefix, or else after a word."""
    lines = []
    for part in [title] if len(title) <= room else re.split("(?<=[:/])", title):
        lines += re.findall(rf".{{1,{room}}}$|.{{1,{room}}}(?<=[ _-])|.{{{room}}}", part)
    return "\n".join(lines)


def _draw(axes: Any, series: Sequence[Series], panel: Panel, looks: Any, smooth: int) -> None:
    """Plot each series' interquartile mean and its interval."""
    metric, axis, _ = panel
    for each in series:
        if each.has(metric):
            (x, (mean, low, high)), look = each.curve(metric, axis, smooth), looks[each.name]
            axes.plot(x, mean, linewidth=1.4, marker="o" if len(x) < 4 else None, **look)
            axes.fill_between(x, low, high, color=look["color"], alpha=0.16, linewidth=0)
    if not axes.lines:
        why = "no episode has ended yet" if metric == RETURNS[0] else "not logged"
        axes.text(0.5, 0.5, why, ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=axis != "seconds"))
    if axis != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    bottom, top = axes.get_ylim()
    if metric == "explained_variance" and top > -1:  # a few early values can be far below -1
        axes.set_ylim(max(bottom, -1), min(top, 1.05), auto=False)


def figure(
    series: Sequence[Series], rows: Sequence[Sequence[Panel]], file_format: str, smooth: int = 1
) -> bytes:
    """Draw rows of panels, and return the bytes of the image file.

    The figure has one legend, unless it has more names than a panel has curves. Then each panel
    has its own. `smooth` is that of `Series.curve`.
    """
    looks = _looks(series)
    shared = looks if len(looks) <= MOST_CURVES and any(looks) else {}
    names = [textwrap.fill(name, _LINE) for name in shared]
    columns = max(1, min(4, _LINE // (max(map(len, names), default=0) + 8)))
    legend = 0.2 * sum(name.count("\n") + 1 for name in names) / columns + 0.2
    heights = [3.6 if len(row) < 3 and i == 0 else 2.3 for i, row in enumerate(rows)]
    with mpl.rc_context(_STYLE):
        canvas = Figure((_WIDTH, sum(heights) + legend), layout="constrained")
        # A last, short row keeps to the columns of those above it.
        cells = list(itertools.accumulate(map(len, rows), max))
        grid = canvas.add_gridspec(len(rows), math.lcm(*cells), height_ratios=heights)
        for i, row in enumerate(rows):
            span, room = grid.ncols // cells[i], _LINE // cells[i] - _TICKS
            for j, panel in enumerate(row):
                axes = canvas.add_subplot(grid[i, j * span : (j + 1) * span])
                own = [each for each in series if panel.env in (None, each.env)]
                _draw(axes, own, panel, shared or _looks(own), smooth)
                title = panel.metric if panel.env is None else panel.env
                axes.set_title(_broken(title, room), loc="left", weight="bold", size=10)
                if panel.env is not None and j == 0:
                    axes.set_ylabel(textwrap.fill(panel.metric, 24), fontweight="bold")
                if not shared and any(looks):
                    labels = [textwrap.fill(name, room) for name in _looks(own)]
                    axes.legend(_handles(_looks(own)), labels, fontsize=7).set_in_layout(False)
        if shared:
            canvas.legend(
                _handles(shared), names, loc="outside lower left", ncols=columns, frameon=False
            )
        if smooth > 1:
            canvas.suptitle(f"Moving average over {smooth:,} log rows", x=0.99, ha="right", size=9)
        file = io.BytesIO()
        canvas.savefig(
            file,
            format=file_format,
            dpi=110,
            metadata={"Date": None} if file_format == "svg" else None,
        )
    return file.getvalue()
