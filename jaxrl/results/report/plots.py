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

from jaxrl.results.report import baselines
from jaxrl.results.report.aggregates import THRESHOLDS, Aggregates
from jaxrl.results.report.layout import MOST_CURVES, RETURNS, Panel
from jaxrl.results.report.series import Series
from jaxrl.results.report.statistics import Estimate

_WIDTH, _LINE = 10, 110  # of the figure, in inches and in characters
_TICKS = 7  # the characters of a panel's width that its y axis takes
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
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
    _draw_baselines(axes, series, metric, looks)
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=axis != "seconds"))
    if axis != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    bottom, top = axes.get_ylim()
    if metric == "explained_variance" and top > -1:  # a few early values can be far below -1
        axes.set_ylim(max(bottom, -1), min(top, 1.05), auto=False)


def _draw_baselines(axes: Any, series: Sequence[Series], metric: str, looks: Any) -> None:
    """Draw a level line for each baseline, or one in each series' colour if they differ much."""
    key = "eval_return" if metric in RETURNS else f"eval_{metric.removeprefix('eval_')}"
    levels: dict[str, list[tuple[float, str]]] = {}
    for each in series:
        for name, figures in baselines.overall(each.members).items():
            if figures.get(key) is not None:
                levels.setdefault(name, []).append((figures[key], looks[each.name]["color"]))
    heights = [*axes.get_ylim(), *(y for own in levels.values() for y, _ in own)]
    near, labels = 0.07 * (max(heights) - min(heights)), dict[float, list[str]]()
    for name, own in levels.items():
        ys = [y for y, _ in own]
        for y, colour in own if max(ys) - min(ys) > near else [(sum(ys) / len(ys), "0.3")]:
            axes.axhline(y, color=colour, linestyle=":", linewidth=1.2)
            # Lines that lie close share a label, so that none covers another.
            labels.setdefault(next((x for x in labels if abs(x - y) < near), y), []).append(name)
    for y, names in labels.items():
        text = ", ".join(dict.fromkeys(names)) + " (evaluated)" * (metric != key)
        place = (0.99, y), (0, 2), ("axes fraction", "data"), "offset points"
        axes.annotate(text, *place, color="0.3", ha="right", size=8).set_in_layout(False)
    if levels:
        axes.set_ylim(min(heights) - near, max(heights) + 1.5 * near)


def figure(
    series: Sequence[Series],
    rows: Sequence[Sequence[Panel]],
    file_format: str,
    smooth: int = 1,
    title: str | None = None,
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
                heading = panel.metric if panel.env is None else panel.env
                axes.set_title(_broken(heading, room), loc="left", weight="bold", size=10)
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
            canvas.text(0.99, 0.005, f"Moving average over {smooth:,} log rows", ha="right", size=8)
        return _saved(canvas, file_format, title)


def across_envs(aggregates: Aggregates, file_format: str, title: str | None = None) -> bytes:
    """Draw the normalised interquartile means, the profiles and the chances of improvement."""
    colours = {name: f"C{i}" for i, name in enumerate(aggregates.means)}
    pairs = aggregates.improvements

    def intervals(axes: Any, rows: Sequence[tuple[str, str, Estimate]], heading: str) -> None:
        for i, (_, colour, (mean, low, high)) in enumerate(rows):
            axes.plot(
                [low, high], [i, i], color=colour, alpha=0.4, linewidth=9, solid_capstyle="butt"
            )
            axes.plot(mean, i, "|", color=colour, markersize=13, markeredgewidth=2)
        axes.set_yticks(range(len(rows)), [textwrap.fill(name, 22) for name, *_ in rows])
        axes.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(False, axis="y")
        axes.set_title(heading, loc="left", weight="bold", size=10)

    with mpl.rc_context(_STYLE):
        canvas = Figure(
            (_WIDTH, max(2.9, 0.33 * len(pairs) + 1) + 0.3 * bool(title)), layout="constrained"
        )
        means, profiles, *others = canvas.subplots(1, 2 + bool(pairs))
        intervals(
            means, [(k, colours[k], x) for k, x in aggregates.means.items()], "Interquartile mean"
        )
        means.set_xlabel("normalised score")
        for name, (share, low, high) in aggregates.profiles.items():
            profiles.plot(THRESHOLDS, share, color=colours[name], linewidth=1.4)
            profiles.fill_between(
                THRESHOLDS, low, high, color=colours[name], alpha=0.16, linewidth=0
            )
        profiles.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.03, 1.03))
        profiles.set_title("Performance profile", loc="left", weight="bold", size=10)
        for axes in others:
            intervals(
                axes,
                [(f"{a} > {b}", colours[a], x) for (a, b), x in pairs.items()],
                "Probability of improvement",
            )
            axes.axvline(0.5, color="0.3", linestyle=":", linewidth=1)
            axes.set_xlabel("probability")
        return _saved(canvas, file_format, title)


def _saved(canvas: Figure, file_format: str, title: str | None) -> bytes:
    """Return a figure as a file that holds no date, so that the same runs give the same bytes."""
    if title:
        canvas.suptitle(textwrap.fill(title, 90), size=13, weight="bold")
    file, dates = io.BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    canvas.savefig(file, format=file_format, dpi=110, metadata=dates.get(file_format))
    return file.getvalue()
