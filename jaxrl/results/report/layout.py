"""Choosing what a report's figure shows: its metrics, its curves and its grid of panels."""

from __future__ import annotations

import collections
import fnmatch
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxrl.config.values import suggestion
from jaxrl.errors import ConfigError
from jaxrl.results.report.series import Series

MOST_CURVES = 20  # in one panel
RETURNS = ("train_return", "eval_return")
DIAGNOSTICS = (
    "level",
    "imitation_loss",
    "cloning_loss",
    "approx_kl",
    "entropy",
    "explained_variance",
    "epochs_run",
    "q_value",
    "td_error",
    "epsilon",
    "temperature",
)
_COLUMNS, _MOST_INFO, _MOST_PANELS = 4, 8, 400
_ONE_ACTION = 0.9  # from this share of a member's last steps, an action gets a panel


class Panel(NamedTuple):
    metric: str
    axis: str
    env: str | None = None  # None draws every series


def by_env(series: Sequence[Series]) -> dict[str, list[Series]]:
    groups = collections.defaultdict(list)
    for each in series:
        groups[each.env].append(each)
    return groups


def best(series: Sequence[Series]) -> list[Series]:
    """At most `MOST_CURVES` series of each env.

    Returns of different envs do not compare, so a setting is judged by its mean rank in them.
    """
    groups, ranks = by_env(series).values(), collections.defaultdict(list)
    for group in groups:
        for rank, each in enumerate(sorted(group, key=lambda each: -each.final_return())):
            ranks[each.name].append(rank / len(group))
    return [
        each
        for group in groups
        for each in (
            sorted(group, key=lambda each: (np.mean(ranks[each.name]), each.name))[:MOST_CURVES]
            if len(group) > MOST_CURVES
            else group
        )
    ]


def chosen_metrics(series: Sequence[Series], patterns: Sequence[str]) -> list[str]:
    """The logged metrics that these names stand for. A `*` in a name stands for any text."""
    logged = [name for name in _columns(series) if name != "member"]
    chosen: list[str] = []
    for pattern in patterns:
        found = [pattern] if pattern in logged else fnmatch.filter(logged, pattern)
        if not found:
            hint = suggestion(pattern, logged) or f" They have {', '.join(logged)}."
            raise ConfigError(f"--metric: these runs have logged no {pattern}.{hint}")
        chosen += found
    return list(dict.fromkeys(chosen))


def grid(series: Sequence[Series], metrics: Sequence[str], axis: str) -> list[list[Panel]]:
    """Rows with a panel for each env and metric.

    Without `metrics`, these are the returns, and for a few envs also the diagnostics.
    """

    def present(names: Sequence[str]) -> list[str]:
        return [name for name in names if any(each.has(name) for each in series)]

    envs, bands = list(by_env(series)), [list(metrics)]
    if not metrics:
        names = [name for name in DIAGNOSTICS if name != "epochs_run" or _varies(series, name)]
        names += [*_dominant_actions(series), *_telling_info(series)]
        small = present(names) if len(envs) <= _COLUMNS else []
        # A closing evaluation alone makes no curve, and the table has it.
        curves = any(
            each.rows.groupby("member")["eval_return"].count().max() > 1 for each in series
        )
        bands = [present(RETURNS[: 1 + curves]) or [RETURNS[0]], small]
    if (count := len(envs) * sum(map(len, bands))) > _MOST_PANELS:
        raise ConfigError(
            f"The report would have {count:,} panels, and the limit is {_MOST_PANELS}. Give fewer "
            "runs, or choose fewer metrics with --metric."
        )
    if len(envs) == 1:
        lines = [[Panel(metric, axis) for metric in band] for band in bands if band]
    else:
        lines = [[Panel(metric, axis, env) for env in envs] for band in bands for metric in band]
    return [row for line in lines for row in _wrapped(line)]


def _columns(series: Sequence[Series]) -> list[str]:
    return list(dict.fromkeys(name for each in series for name in each.rows))


def _varies(series: Sequence[Series], name: str) -> bool:
    """Whether a metric changes within any series."""
    return any(each.rows[name].nunique() > 1 for each in series if name in each.rows)


def _dominant_actions(series: Sequence[Series]) -> list[str]:
    """The shares of the action that a member ends up taking most, and of any taken almost alone."""
    last = pd.concat(each.rows.groupby("member").tail(1) for each in series)
    shares = last.filter(regex="^action_share_").select_dtypes("number").max().dropna()
    most = shares.nlargest(_COLUMNS)
    return [name for i, name in enumerate(most.index) if i == 0 or most[name] >= _ONE_ACTION]


def _telling_info(series: Sequence[Series]) -> list[str]:
    """The env's own figures. If they are many, constants are left out, then final values."""

    def dullness(name: str) -> tuple[bool, bool]:
        values = pd.concat(each.rows[name] for each in series if name in each.rows)
        return values.nunique() < 2, name.endswith("_final")

    info = [name for name in _columns(series) if name.startswith("info_")]
    kept = sorted(info, key=dullness)[:_MOST_INFO]
    return [name for name in info if name in kept]


def _wrapped(panels: list[Panel]) -> list[list[Panel]]:
    width = math.ceil(len(panels) / math.ceil(len(panels) / _COLUMNS))
    return [panels[i : i + width] for i in range(0, len(panels), width)]
