"""SIGTERM and Ctrl-C, which end a run at the next chunk; and agreement between processes."""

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
        """Take up any process's signal, and return the longest of their `seconds`."""
        own = [self.received, self.by_callback, self.callback_failed, seconds]
        values = np.array(own, np.float32)
        if jax.process_count() > 1:
            values = multihost_utils.process_allgather(values).max(0)
        self.signal = int(values[0])
        self.by_callback, self.callback_failed = map(bool, values[1:3])
        return float(values[3])
