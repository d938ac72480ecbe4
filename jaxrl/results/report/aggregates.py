"""Comparing methods across envs, with stratified bootstrap intervals (Agarwal et al. 2021).

A method's scores are a list with an array `[..., seeds]` for each env. Every env counts the same,
whatever its number of seeds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.errors import ConfigError
from jaxrl.results.report.series import Series
from jaxrl.results.report.statistics import Estimate
from jaxrl.results.report.tables import Figure, Table

Scores = Sequence[np.ndarray]
THRESHOLDS = np.linspace(0, 1, 101)  # of the performance profile
_RESAMPLES, _MOST_METHODS = 2000, 10


def normalised(returns: Mapping[str, Scores]) -> dict[str, list[np.ndarray]]:
    """Map each env's lowest return of any method and seed to 0, and its highest to 1."""
    ranges = [
        (min(map(np.min, env)), max(map(np.max, env)))
        for env in zip(*returns.values(), strict=True)
    ]
    return {
        name: [
            (x - low) / (high - low) if high > low else np.ones_like(x)
            for x, (low, high) in zip(own, ranges, strict=True)
        ]
        for name, own in returns.items()
    }


def interquartile_mean(scores: Scores) -> np.ndarray:
    """Return the mean of the middle half of all runs' scores."""
    common = math.lcm(*(x.shape[-1] for x in scores))
    weights = np.concatenate([np.full(x.shape[-1], float(common // x.shape[-1])) for x in scores])
    values, total = np.concatenate(scores, -1), common * len(scores)
    order, cut = values.argsort(-1), total // 4  # as scipy.stats.trim_mean cuts
    ends = weights[order].cumsum(-1)
    inside = ends.clip(cut, total - cut) - (ends - weights[order]).clip(cut, total - cut)
    return (inside * np.take_along_axis(values, order, -1)).sum(-1) / (total - 2 * cut)


def profile(scores: Scores, thresholds: np.ndarray = THRESHOLDS) -> np.ndarray:
    """Return the share of runs whose score is above each threshold, `[..., thresholds]`."""
    return np.stack([np.mean([(x > at).mean(-1) for x in scores], 0) for at in thresholds], -1)


def improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """Return the chance that a run beats one of another method on the same env. A tie is half."""

    def on_env(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        wins = [(1 + np.sign(x[..., i, None] - y)).mean(-1) / 2 for i in range(x.shape[-1])]
        return np.mean(wins, 0)

    return np.mean(list(itertools.starmap(on_env, zip(ours, theirs, strict=True))), 0)


def estimate(statistic: Callable[..., np.ndarray], *methods: Scores) -> Estimate:
    """Return a statistic of some methods' scores, with a 95% interval from redrawn seeds."""
    value, random = statistic(*methods), np.random.default_rng(0)
    if all(len(x) == 1 for scores in methods for x in scores):
        return Estimate(value, value * np.nan, value * np.nan)
    drawn = ([random.choice(x, (_RESAMPLES, len(x))) for x in scores] for scores in methods)
    return Estimate(value, *np.percentile(statistic(*drawn), [2.5, 97.5], axis=0))


class Aggregates(NamedTuple):
    """The figures of each method, and of each pair."""

    means: dict[str, Estimate]
    profiles: dict[str, Estimate]
    improvements: dict[tuple[str, str], Estimate]
    method: str  # how they were made, in words

    @classmethod
    def of(cls, series: Sequence[Series]) -> Aggregates:
        """Compare the series by name. Each name must have trained on every env."""
        envs, names = (
            list(dict.fromkeys(getattr(x, key) for x in series)) for key in ("env", "name")
        )
        if len(names) > _MOST_METHODS:
            raise ConfigError(
                f"--aggregate compares up to {_MOST_METHODS} methods, and these are {len(names)}. "
                "Give fewer."
            )
        found = {(each.name, each.env): each for each in series}
        for name, env in (pair for pair in itertools.product(names, envs) if pair not in found):
            raise ConfigError(
                f"--aggregate needs every method on every env, and {name or 'the run'} has no run "
                "on "
                f"{env}. Give the runs of one method the same --label."
            )
        members = [member for each in series for member in each.members]
        kinds = ("test_return", "eval_return", "train_return")
        kind = next((k for k in kinds if all(m.get(k) is not None for m in members)), None)
        if kind is None:
            raise ConfigError(
                "--aggregate needs a return of every member, and some have none yet. Let them "
                "finish."
            )
        scores = normalised(
            {
                name or "all": [
                    np.array([m[kind] for m in found[name, env].members], float) for env in envs
                ]
                for name in names
            }
        )
        return cls(
            {name: estimate(interquartile_mean, x) for name, x in scores.items()},
            {name: estimate(profile, x) for name, x in scores.items()},
            {
                (a, b): estimate(improvement, scores[a], scores[b])
                for a, b in itertools.combinations(scores, 2)
            },
            f"A score is a seed's {kind}, scaled so that the worst on its env is 0 and the best 1. "
            f"Intervals are 95% stratified bootstrap intervals over {len(envs)} "
            f"env{'s' * (len(envs) > 1)}.",
        )

    def tables(self) -> dict[str, Table]:
        def figure(x: Estimate) -> Figure:
            return Figure.of(float(x.mean), [float(x.low), float(x.high)])

        means = [[name, figure(x)] for name, x in self.means.items()]
        pairs = [[*pair, figure(x)] for pair, x in self.improvements.items()]
        found: dict[str, Table] = {"Across envs": [["setting", "normalised_iqm"], *means]}
        if pairs:
            found["Probability of improvement"] = [["setting", "over", "probability"], *pairs]
        return found
