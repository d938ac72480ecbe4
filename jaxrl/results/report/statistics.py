"""The interquartile mean and its bootstrap interval (Agarwal et al. 2021)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.results.report.tables import Figure

METHOD = "Figures are the interquartile mean over seeds, with a 95% bootstrap interval."
_RESAMPLES = 1000


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval, each `[points]`.

    All three are NaN where no seed has a value. The bounds are also NaN where only one has.
    """

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _weighted(ordered: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the interquartile mean of `n` sorted values that occur `counts` `[..., n]` times."""
    size, ends = len(ordered), counts.cumsum(-1)
    cut = size // 4  # as scipy.stats.trim_mean cuts
    inside = ends.clip(cut, size - cut) - (ends - counts).clip(cut, size - cut)
    return inside @ ordered / (size - 2 * cut)


def interquartile_mean(values: np.ndarray) -> Estimate:
    """Estimate the interquartile mean over seeds of `values`, `[seeds, points]`.

    The interval is a 95% percentile bootstrap. Values that are not finite are left out.
    """
    result = np.full((3, values.shape[1]), np.nan)
    resamples: dict[int, np.ndarray] = {}
    for point, column in enumerate(values.T):
        ordered = np.sort(column[np.isfinite(column)])
        if size := len(ordered):
            result[0, point] = _weighted(ordered, np.ones(size))
        if size > 1:
            # A resample is a count for each value, so that it does not need to be sorted again.
            if size not in resamples:
                draws = np.random.default_rng(0).multinomial(
                    size, np.full(size, 1 / size), _RESAMPLES
                )
                resamples = {size: draws.astype(np.int32)}
            result[1:, point] = np.percentile(_weighted(ordered, resamples[size]), [2.5, 97.5])
    return Estimate(*result)


def t_interval(values: Any) -> list[float] | None:
    """Return the 95% t interval of the mean of some values, or None if they cannot give one."""
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    from scipy.special import stdtrit  # slow to import, and most runs do not need it

    half = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [float(np.mean(values) - half), float(np.mean(values) + half)]


def return_names(members: Iterable[Mapping[str, Any]]) -> list[str]:
    """List the returns that a table shows for these entries of a summary."""
    tested = any("test_return" in member for member in members)
    return ["test_return"] * tested + ["eval_return", "train_return"]


def summarize(values: list[float | None]) -> Figure:
    """Format the interquartile mean of one value per seed as `mean [low, high]`."""
    mean, *ends = (float(x[0]) for x in interquartile_mean(np.array(values, float)[:, None]))
    return Figure.of(mean, ends)
