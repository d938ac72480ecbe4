"""Grouping a run's members by their settings, to compare the groups over seeds."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl.config.secrets import masked_members
from jaxrl.config.values import by_setting, label
from jaxrl.results.report import baselines
from jaxrl.results.report.statistics import (
    METHOD,
    Estimate,
    interquartile_mean,
    return_names,
    summarize,
)
from jaxrl.results.report.tables import Figure, Table

AXES = {"env_steps": "env_steps", "iterations": "iteration", "seconds": "seconds"}
NEEDED = ("env_steps", "episodes", "seconds", "train_return")  # columns of metrics.csv
_POINTS = 120


@dataclasses.dataclass(frozen=True)
class Series:
    """The members of one run that differ only in their seed."""

    name: str
    members: Sequence[Mapping[str, Any]]  # their entries in summary.json
    rows: pd.DataFrame  # their rows of metrics.csv
    env: str = ""

    def has(self, metric: str) -> bool:
        """Return whether any member has logged a number for `metric`."""
        column = self.rows.get(metric)
        return column is not None and column.dtype.kind in "iuf" and bool(column.notna().any())

    def curve(self, metric: str, axis: str, smooth: int = 1) -> tuple[np.ndarray, Estimate]:
        """Return points on the x axis, and the metric's interquartile mean over seeds at each.

        A seed's values are averaged over `smooth` log rows, centred so that the curve does not lag.
        The seed is interpolated between them, and keeps its last value until its log ends.
        """
        rows = self.rows[np.isfinite(self.rows[metric])]
        if metric == "train_return":
            rows = _with_short_ends_pooled(rows)
        grid = np.unique(rows[AXES[axis]].to_numpy(float))
        if len(grid) > _POINTS:
            grid = np.linspace(grid[0], grid[-1], _POINTS)
        x = self.rows[AXES[axis]].to_numpy(float)
        y = rows[metric].reindex(self.rows.index).to_numpy(float)
        seeds = self.rows.groupby("member").indices.values()
        values = [_on_grid(grid, x[own], y[own], smooth) for own in seeds]
        return grid, interquartile_mean(np.array(values).reshape(len(seeds), len(grid)))

    def final_return(self) -> float:
        """Return the mean of the members' last training returns, by which series are ranked."""
        last = self.rows.groupby("member")["train_return"].last().dropna()
        return float(last.mean()) if len(last) else -np.inf

    def table_row(self, returns: Sequence[str]) -> list[str]:
        """Return this series' cells in the table of results, with one for each of `returns`."""
        last = self.rows.groupby("member").last()  # of each column, the last value that is there
        reasons = collections.Counter(member["stopped_by"] or "running" for member in self.members)
        # The summary is as old as the last checkpoint, and the log may be further.
        train = [
            m["train_return"] if m["stopped_by"] else last["train_return"].get(m["member"])
            for m in self.members
        ]
        steps = [max(m["env_steps"], last["env_steps"].get(m["member"], 0)) for m in self.members]
        return [
            self.name or "all",
            Figure.extent([len(self.members)]),
            *(
                summarize(train if name == "train_return" else [m.get(name) for m in self.members])
                for name in returns
            ),
            Figure.extent(steps),
            ", ".join(f"{name} ({n})" if len(reasons) > 1 else name for name, n in reasons.items()),
        ]


def results_tables(series: Sequence[Series]) -> tuple[dict[str, Table], dict[str, str]]:
    """Return the tables of results and of any baselines, and how each was made, by their titles."""
    members = [member for each in series for member in each.members]
    returns = return_names(members)
    returns += dict.fromkeys(
        key for member in members for key in member if key.startswith("eval_info_")
    )
    several = len({each.env for each in series}) > 1
    results = [["env"] * several + ["setting", "seeds", *returns, "env_steps", "stopped_by"]]
    results += [[each.env] * several + each.table_row(returns) for each in series]
    found: dict[str, Table] = {"Results": results}
    if beside := baselines.table({str(i): each.members for i, each in enumerate(series)}):
        own = (series[int(row[0])] for row in beside[1:])
        rows = [
            [x.env] * several + [x.name or "all", *row[1:]]
            for x, row in zip(own, beside[1:], strict=True)
        ]
        found["Baselines"] = [["env"] * several + beside[0], *rows]
    return found, {"Results": METHOD, "Baselines": baselines.METHOD}


def pooled(series: Sequence[Series]) -> list[Series]:
    """Join the series that have the same name and env, as further seeds of the first."""
    found: dict[tuple[str, str], Series] = {}
    for each in series:
        if first := found.get((each.name, each.env)):
            shift = max(member["member"] for member in first.members) + 1
            members = [
                member | {"member": member["member"] + shift} for member in map(dict, each.members)
            ]
            rows = pd.concat(
                [first.rows, each.rows.assign(member=each.rows["member"] + shift)],
                ignore_index=True,
            )
            each = Series(each.name, [*first.members, *members], rows, each.env)
        found[each.name, each.env] = each
    return list(found.values())


def _on_grid(grid: np.ndarray, x: np.ndarray, y: np.ndarray, smooth: int) -> np.ndarray:
    """One seed's values at these points. `y` is NaN in the rows that have no value."""
    logged = ~np.isnan(y)
    if not logged.any():
        return np.full(len(grid), np.nan)
    if smooth > 1:
        window = pd.Series(y).rolling(min(smooth, 2 * len(y)), min_periods=1, center=True)
        y = window.mean().to_numpy()
    return np.where(grid <= x[-1], np.interp(grid, x[logged], y[logged], left=np.nan), np.nan)


def _with_short_ends_pooled(rows: pd.DataFrame) -> pd.DataFrame:
    """Average each member's last return with the one before, if it covers few episodes."""
    member = rows["member"]
    count = rows["episodes"].groupby(member).diff()
    count_before, mean_before = (x.groupby(member).shift() for x in (count, rows["train_return"]))
    short = ~member.duplicated(keep="last") & (2 * count < count_before)
    pooled = (rows["train_return"] * count + mean_before * count_before) / (count + count_before)
    return rows.assign(train_return=rows["train_return"].mask(short, pooled))


def split_run(
    name: str, members: Sequence[Mapping[str, Any]], metrics: pd.DataFrame, envs: Sequence[str]
) -> list[Series]:
    """Make one series for each combination of swept settings in a run.

    `envs` names each member's env. A series' name leaves that out, since it has its own panels.
    """
    own = dict(zip((member["member"] for member in members), envs, strict=True))
    members, series = masked_members(members), []
    metrics = _with_final_evaluations(metrics, members)
    for some in by_setting(members).values():
        numbers, swept = [member["member"] for member in some], some[0]["settings"]
        setting = label(_without_env(swept) if len(set(envs)) > 1 else swept)
        rows = metrics[metrics["member"].isin(numbers)]
        series.append(Series(f"{name} {setting}".strip(), some, rows, own[numbers[0]]))
    return series


def _with_final_evaluations(
    metrics: pd.DataFrame, members: Sequence[Mapping[str, Any]]
) -> pd.DataFrame:
    """Add the closing evaluation, which comes after a member's last row is written, to that row."""
    rows, columns = pd.MultiIndex.from_frame(metrics[["member", "iteration"]]), {}
    for name in {key for member in members for key in member if key.startswith("eval_")}:
        final = pd.Series(
            {(m["member"], m["iterations"]): m.get(name) for m in members}, dtype=float
        )
        closing = pd.Series(final.reindex(rows).to_numpy(), metrics.index)
        columns[name] = closing.fillna(pd.to_numeric(metrics.get(name, closing), errors="coerce"))
    return metrics.assign(**columns)


def _without_env(settings: Mapping[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in settings.items() if key != "env.id"}
    section = rest.pop("env", None) or {}
    return {f"env.{key}": value for key, value in section.items() if key != "id"} | rest
