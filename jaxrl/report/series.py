"""Grouping a run's members by their settings, to compare the groups over seeds."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl.config.values import by_setting
from jaxrl.report.statistics import Estimate, interquartile_mean, summarize

AXES = {"env_steps": "env_steps", "iterations": "iteration", "seconds": "seconds"}
HEADER = ("setting", "seeds", "eval_return", "train_return", "env_steps", "stopped_by")
NEEDED = ("env_steps", "episodes", "seconds", "train_return")  # columns of metrics.csv
_POINTS = 120


@dataclasses.dataclass(frozen=True)
class Series:
    """The members of one run that differ only in their seed."""

    name: str
    members: Sequence[Mapping[str, Any]]  # their entries in summary.json
    rows: pd.DataFrame  # their rows of metrics.csv

    def has(self, metric: str) -> bool:
        """Return whether any member has logged a number for `metric`."""
        column = self.rows.get(metric)
        return column is not None and column.dtype.kind in "iuf" and bool(column.notna().any())

    def curve(self, metric: str, axis: str) -> tuple[np.ndarray, Estimate]:
        """Return points on the x axis, and the metric's interquartile mean over seeds at each.

        A seed is interpolated between its rows, and left out before its first and after its last.
        """
        rows = self.rows[np.isfinite(self.rows[metric])]
        if metric == "train_return":
            rows = _with_short_ends_pooled(rows)
        rows = rows[["member", AXES[axis], metric]]
        grid = np.unique(rows[AXES[axis]].to_numpy(float))
        if len(grid) > _POINTS:
            grid = np.linspace(grid[0], grid[-1], _POINTS)
        seeds = [each.to_numpy(float).T for _, each in rows.groupby("member")]
        values = [np.interp(grid, x, y, left=np.nan, right=np.nan) for _, x, y in seeds]
        return grid, interquartile_mean(np.array(values).reshape(len(seeds), len(grid)))

    def final_return(self) -> float:
        """Return the mean of the members' last training returns, by which series are ranked."""
        last = self.rows.groupby("member")["train_return"].last().dropna()
        return float(last.mean()) if len(last) else -np.inf

    def table_row(self) -> list[str]:
        """Return this series' cells in the table of results, in the order of `HEADER`."""
        last = self.rows.groupby("member").last()  # of each column, the last value that is there
        reasons = collections.Counter(member["stopped_by"] or "running" for member in self.members)
        # The summary is as old as the last checkpoint, and the log may be further.
        train = [
            m["train_return"] if m["stopped_by"] else last["train_return"].get(m["member"])
            for m in self.members
        ]
        steps = [max(m["env_steps"], last["env_steps"].get(m["member"], 0)) for m in self.members]
        return [
            self.name,
            f"{len(self.members):,}",
            summarize([member["eval_return"] for member in self.members]),
            summarize(train),
            f"{min(steps):,}" + (f" to {max(steps):,}" if max(steps) > min(steps) else ""),
            ", ".join(f"{name} ({n})" if len(reasons) > 1 else name for name, n in reasons.items()),
        ]


def _with_short_ends_pooled(rows: pd.DataFrame) -> pd.DataFrame:
    """Average each member's last return with the one before, if it covers few episodes."""
    member = rows["member"]
    count = rows["episodes"].groupby(member).diff()
    count_before, mean_before = (x.groupby(member).shift() for x in (count, rows["train_return"]))
    short = ~member.duplicated(keep="last") & (2 * count < count_before)
    pooled = (rows["train_return"] * count + mean_before * count_before) / (count + count_before)
    return rows.assign(train_return=rows["train_return"].mask(short, pooled))


def split_run(
    name: str, members: Sequence[Mapping[str, Any]], metrics: pd.DataFrame
) -> list[Series]:
    """Make one series for each combination of swept settings in a run."""
    return [
        Series(
            f"{name} {setting}".strip(),
            some,
            metrics[metrics["member"].isin([m["member"] for m in some])],
        )
        for setting, some in by_setting(members).items()
    ]
