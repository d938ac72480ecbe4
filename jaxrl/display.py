"""Progress and warnings on stderr: a live bar in a terminal or notebook, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.spinner import Spinner

_LINE_SECONDS = 10.0
_PATIENCE_SECONDS = 5.0
_PACE_SECONDS = 30.0


def rounded(value: float, digits: int = 4) -> str:
    """Write a number to `digits` significant digits, or with all its whole digits below 1e9."""
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def _rate(steps_per_second: float) -> str:
    scale, unit = (
        (1e6, "M")
        if steps_per_second >= 999_500
        else (1e3, "k")
        if steps_per_second >= 999.5
        else (1, "")
    )
    return f"{steps_per_second / scale:.3g}{unit} steps/s"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Work(NamedTuple):
    """How far training has come."""

    seconds: float
    env_steps: int  # of all members
    done: float  # the share of its budget that the slowest member has used


class Pace:
    """Measures the recent speed of training, so that a fast warm-up is soon forgotten."""

    def __init__(self, start: Work) -> None:
        self._since = self._next = start

    def at(self, now: Work) -> tuple[float, float | None]:
        """Return the env steps per second, and the seconds left if they can be estimated."""
        seconds, steps, gained = (a - b for a, b in zip(now, self._since, strict=True))
        # A budget of episodes may stand still for long, and an estimate needs it to have moved.
        if now.seconds - self._next.seconds >= _PACE_SECONDS and now.done > self._next.done:
            self._since, self._next = self._next, now
        return steps / seconds, seconds * (1 - now.done) / gained if gained > 0 else None


class Display:
    """Prints progress and warnings. Either kind can be turned off."""

    def __init__(self, *, progress: bool = True, warnings: bool = True) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.progress, self.warnings = progress, warnings
        self._warned: set[str] = set()
        self._bar: Progress | None = None
        self._cell: Any = None
        self._title, self._last_line = "", 0.0

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log file must not end training
            if self.console.is_jupyter:
                print(text, file=sys.stderr)
            else:
                self.console.print(text, soft_wrap=True)

    def say(self, text: str) -> None:
        """Print a line, if progress is shown."""
        if self.progress:
            self._print(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Print a warning, unless the same text or one on the same `topic` was printed before."""
        if self.warnings and (topic or text) not in self._warned:
            self._warned.add(topic or text)
            self._print(f"Warning: {text}")

    @contextlib.contextmanager
    def task(self, title: str) -> Iterator[None]:
        """Show a progress bar with this title while the block runs."""
        self._title, self._last_line = title, time.monotonic()
        if self.progress and self.console.is_jupyter:
            from IPython.display import display  # rich's own live bar would need ipywidgets

            self._cell = display({"text/plain": f"{title} compiling"}, raw=True, display_id=True)
        if not (self.progress and self.console.is_terminal) or self._cell:
            yield
            return
        columns = (
            TextColumn(title),
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
        )
        with Progress(
            *columns,
            console=self.console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as self._bar:
            self._bar.add_task("compiling", total=None)
            try:
                yield
            finally:
                self._bar = None

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Say what the block is doing, if it takes long enough for the user to wonder."""
        if self.progress and self.console.is_terminal and self._bar is None:
            spinner = Spinner("dots", what)
            with Live(spinner, console=self.console, transient=True, redirect_stdout=False):
                yield
            return
        timer = threading.Timer(_PATIENCE_SECONDS, self.say, [f"Still {what}."])
        timer.daemon = True
        if self._bar is None and self._cell is None:  # those say it themselves
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def wants_update(self) -> bool:
        """Return whether enough time has passed since the last `update`."""
        live = self._bar is not None or self._cell is not None
        return time.monotonic() - self._last_line >= (0.2 if live else _LINE_SECONDS)

    def closing(self) -> None:
        """Add to the bar that training has ended, and evaluation and saving are under way."""
        if self._bar is not None:
            task = self._bar.tasks[0]
            self._bar.update(
                task.id,
                description=f"{task.description}  evaluating and saving",
            )

    def update(
        self, done: float | None, rate: float, mean_return: float, seconds_left: float | None
    ) -> None:
        """Show the progress.

        Args:
            done: The share of the budget that is used, or None if that is not known.
            rate: Env steps per second, over all members.
            mean_return: The recent training return, or NaN.
            seconds_left: An estimate of the remaining time, or None.
        """
        self._last_line = time.monotonic()
        parts = [_rate(rate), f"return {'-' if math.isnan(mean_return) else rounded(mean_return)}"]
        text = "  ".join(parts + ([f"{_clock(seconds_left)} left"] if seconds_left else []))
        share = "" if done is None else f"{done:4.0%}  "
        if self._bar is not None:
            total = None if done is None else 1.0
            self._bar.update(self._bar.task_ids[0], total=total, completed=done, description=text)
        elif self._cell is not None:
            bar = ("━" * round(20 * (done or 0))).ljust(20, "·")
            self._cell.update({"text/plain": f"{self._title} {bar} {share}{text}"}, raw=True)
        else:
            self.say(f"{self._title} {share}{text}")
