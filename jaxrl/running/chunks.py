"""Where each chunk of iterations ends. No result depends on it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxrl.build.totals import totals
from jaxrl.config.schema import Config

ROWS = 100
CHUNK_SECONDS = 0.5  # how long a signal or the progress bar may have to wait
_ROWS_PER_DOUBLING = 16


def log_interval(config: Config) -> int:
    """0 where the run's length is not known."""
    return config.log.every_iterations or -(-(totals(config).iterations or 0) // ROWS)


def next_multiple(iteration: int, every: Sequence[int | None]) -> int:
    return min(((iteration // n + 1) * n for n in every if n), default=2**31 - 1)


def is_multiple(iteration: int, every: int | None) -> bool:
    return every is not None and iteration % every == 0


def marks(
    now: int, end: int, intervals: np.ndarray, logged_every: Sequence[int | None], most: int
) -> list[tuple[int, np.ndarray]]:
    """A chunk's log points and its end, each with the members `[P]` whose row is due there.

    The chunk ends at `end`, or after `most` of them. Multiples of `logged_every` are always logged.
    """
    found: list[tuple[int, np.ndarray]] = []
    distinct, member_of = np.unique(intervals, return_inverse=True)
    while now < end and len(found) < most:
        log_at = np.minimum(_next_log_points(now, distinct), next_multiple(now, logged_every))
        now = min(int(log_at.min()), end)
        found.append((now, (log_at == now)[member_of]))
    return found


def _next_log_points(iteration: int, intervals: np.ndarray) -> np.ndarray:
    """For each interval. Without an interval, rows thin out as the run goes on."""
    growing = 1 << max(0, (iteration // _ROWS_PER_DOUBLING).bit_length() - 1)
    every = np.where(intervals > 0, intervals, growing)
    return (iteration // every + 1) * every


class ChunkSizer:
    """Sizes chunks by the measured time of an iteration."""

    def __init__(self) -> None:
        self.seconds_each: float | None = None
        self.largest = 1

    def measured(self, iterations: int, seconds: float) -> None:
        self.seconds_each = seconds / max(iterations, 1)
        self.largest = max(self.largest, iterations)

    def iterations(self, seconds_left: float) -> int:
        if self.seconds_each is None:
            return 1
        # Growth is bounded, because iterations can get dearer, as when warm-up ends.
        return int(
            np.clip(min(CHUNK_SECONDS, seconds_left) / self.seconds_each, 1, 8 * self.largest)
        )
