"""Choosing the iterations at which to log, and at which each call to the device ends.

Where a call ends has no effect on any result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.plan.totals import totals

ROWS = 100
CHUNK_SECONDS = 0.5  # how long a signal or the progress bar may have to wait
_ROWS_PER_DOUBLING = 16


def log_interval(config: Config) -> int:
    """Return the iterations between log points, or 0 if the run's length is not known."""
    return config.log.every_iterations or -(-(totals(config).iterations or 0) // ROWS)


def next_multiple(iteration: int, every: Sequence[int | None]) -> int:
    """Return the first later iteration that is a multiple of any interval in `every`."""
    return min(((iteration // n + 1) * n for n in every if n), default=2**31 - 1)


def is_multiple(iteration: int, every: int | None) -> bool:
    """Return whether something that happens `every` so many iterations is due. None is never."""
    return every is not None and iteration % every == 0


def marks(
    now: int, end: int, intervals: np.ndarray, logged_every: Sequence[int | None], most: int
) -> list[tuple[int, np.ndarray]]:
    """List the iterations in a chunk at which the device records its status.

    Args:
        now: The number of iterations that are complete.
        end: The iteration at which the chunk ends at the latest.
        intervals: Each member's `log_interval`, `[P]`.
        logged_every: Further intervals, at whose multiples every member logs.
        most: The chunk ends early after this many entries.

    Returns:
        The log points and the chunk's end, each with a mask `[P]` of the members that log there.
    """
    found: list[tuple[int, np.ndarray]] = []
    distinct, member_of = np.unique(intervals, return_inverse=True)
    while now < end and len(found) < most:
        log_at = np.minimum(_next_log_points(now, distinct), next_multiple(now, logged_every))
        now = min(int(log_at.min()), end)
        found.append((now, (log_at == now)[member_of]))
    return found


def _next_log_points(iteration: int, intervals: np.ndarray) -> np.ndarray:
    """Return each interval's next log point. For 0, the gaps grow as the run goes on."""
    growing = 1 << max(0, (iteration // _ROWS_PER_DOUBLING).bit_length() - 1)
    every = np.where(intervals > 0, intervals, growing)
    return (iteration // every + 1) * every


class ChunkSizer:
    """Chooses how many iterations make a chunk of about `CHUNK_SECONDS`."""

    def __init__(self) -> None:
        self.seconds_each: float | None = None
        self.largest = 1

    def measured(self, iterations: int, seconds: float) -> None:
        """Record how long the last chunk took."""
        self.seconds_each = seconds / max(iterations, 1)
        self.largest = max(self.largest, iterations)

    def iterations(self, seconds_left: float) -> int:
        """Return the size of the next chunk, which should also end within `seconds_left`."""
        if self.seconds_each is None:
            return 1
        # Growth is bounded, because iterations can become slower, as when warm-up ends.
        return int(
            np.clip(min(CHUNK_SECONDS, seconds_left) / self.seconds_each, 1, 8 * self.largest)
        )
