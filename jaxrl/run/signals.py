"""Handling SIGTERM and Ctrl-C, which end a run after the current chunk of iterations."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


class Interruption:
    """Records a request to stop, from a signal or a callback. It is true once the run must stop.

    In a run on several hosts, a signal counts only after `agree` has shared it, so that all
    processes stop at the same iteration.
    """

    def __init__(self) -> None:
        self.received = 0  # by this process, at any moment
        self.signal = 0  # as all processes have agreed
        self.by_callback = False
        self.callback_failed = False
        self.insisted = False  # a second Ctrl-C, which does not wait for a save

    def __bool__(self) -> bool:
        return bool(self.signal or self.by_callback)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch SIGINT and SIGTERM while the block runs. Only the main thread can do so."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {
            number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:
            self.insisted = True
            raise KeyboardInterrupt
        self.received = self.received or number

    def agree(self, seconds: float) -> float:
        """Share requests to stop among all processes, and return the largest of their `seconds`."""
        own = [self.received, self.by_callback, self.callback_failed, seconds]
        values = np.array(own, np.float32)
        if jax.process_count() > 1:
            values = multihost_utils.process_allgather(values).max(0)
        self.signal = int(values[0])
        self.by_callback, self.callback_failed = map(bool, values[1:3])
        return float(values[3])
