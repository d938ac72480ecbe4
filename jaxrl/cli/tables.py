"""Results as text tables."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.config.secrets import masked_members
from jaxrl.config.values import by_setting
from jaxrl.results.report import baselines
from jaxrl.results.report.statistics import METHOD, return_names, summarize
from jaxrl.results.report.tables import Figure

SummaryEntry = Mapping[str, Any]


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Format rows as plain columns, which neither a pipe nor a narrow terminal cuts short."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def baseline_lines(members: Sequence[SummaryEntry]) -> list[str]:
    """Format the table of these members' baselines, if they have any."""
    rows = baselines.table(by_setting(masked_members(members)))
    return ["", table(rows[0], rows[1:]), baselines.METHOD] if rows else []


def closing_table(summary: SummaryEntry) -> str:
    """Format the results that `jaxrl train` prints at its end, from the run's `summary.json`."""
    rows, names = [], return_names(summary["members"])
    levels = ["level"] * any("level" in member for member in summary["members"])
    for name, members in by_setting(masked_members(summary["members"])).items():
        reasons = collections.Counter(member["stopped_by"] for member in members)
        stopped = ", ".join(
            f"{reason} ({n})" if len(reasons) > 1 else reason for reason, n in reasons.items()
        )
        returns = [summarize([member.get(key) for member in members]) for key in names]
        if levels:
            returns.append(Figure.extent([member.get("level", 0) for member in members]))
        rows.append(
            [
                name or "all",
                len(members),
                *returns,
                Figure.extent([m["env_steps"] for m in members]),
                stopped,
            ]
        )
    lines = [table(["setting", "seeds", *names, *levels, "env_steps", "stopped_by"], rows)]
    if any(row[1] != 1 for row in rows):
        lines.append(METHOD)
    lines += baseline_lines(summary["members"])
    if overshoot := max(member.get("overshoot_env_steps", 0) for member in summary["members"]):
        lines.append(
            f"Finishing the last episodes took up to {overshoot:,} env steps beyond the budget."
        )
    steps, seconds = (
        sum(member["env_steps"] for member in summary["members"]),
        summary["train_seconds"],
    )
    rate = f" ({steps / seconds:,.0f} per second)" if seconds else ""
    lines.append(
        f"In all, {steps:,} env steps in {seconds:.1f} s{rate}, after "
        f"{summary['compile_seconds']:.1f} s "
        "of compiling."
    )
    return "\n".join(lines)
