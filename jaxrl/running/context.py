"""What all the batches of a run share: its files, its display, its signals and its callbacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.errors import JaxrlError
from jaxrl.running.display import Display
from jaxrl.running.recorder import Recorder
from jaxrl.running.signals import Interruption
from jaxrl.storage.table import Rows


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback is given at each log point."""

    iteration: int
    seconds: float
    metrics: dict[str, np.ndarray]  # the new rows of metrics.csv, by column


Callbacks = Sequence[Callable[[Progress], Any]]


@dataclasses.dataclass
class RunContext:
    recorder: Recorder
    display: Display
    interruption: Interruption
    callbacks: Callbacks

    def call_back(self, new: Rows, seconds: float) -> None:
        """If a callback fails in one process, this raises in all, so that they save together."""
        interruption, metrics = self.interruption, {name: x.copy() for name, x in new.items()}
        progress = Progress(int(new["iteration"].max()), seconds, metrics)
        try:
            answers = [callback(progress) for callback in self.callbacks]
            interruption.by_callback = any(isinstance(a, bool | np.bool_) and a for a in answers)
        except BaseException:
            interruption.callback_failed = True
            raise
        finally:
            interruption.agree(0)
        if interruption.callback_failed:
            raise JaxrlError("A callback failed in another process of this run. See its output.")
