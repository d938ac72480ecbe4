"""Stepping Python envs in worker processes."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import numpy as np

from jaxrl.config import imports
from jaxrl.core.calling import blame
from jaxrl.envs.python.contract import Contract
from jaxrl.envs.python.group import SplitGroup
from jaxrl.envs.python.recipe import Recipe
from jaxrl.errors import EnvError, JaxrlError

# multiprocessing's spawn would run the user's script again, and its fork is unsafe under JAX.
_PROGRAM = (
    "import sys; _, descriptor, parent, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "from jaxrl.envs.python.worker import serve; serve(int(descriptor), int(parent))"
)
_CLOSE_SECONDS = 3.0


class _Worker:
    """A worker process, and the connection to it."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        arguments = [theirs.fileno(), os.getpid(), *sys.path]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C and signals to the trainer's group pass it by
            )

    def send(self, method: str, arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            self.connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            reply = self.connection.recv()
        except (EOFError, OSError):
            self.end(time.monotonic() + _CLOSE_SECONDS)
            status = self.process.returncode
            cause = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
            raise EnvError(
                f"An env worker (process {self.process.pid}) died with {cause}. The env crashed, "
                "exited or ran out of memory; env.workers: 0 runs it in this process."
            ) from None
        if isinstance(reply, JaxrlError):
            raise reply
        return reply

    def end(self, deadline: float) -> None:
        """Wait for the worker until `deadline`, then kill what is left of its process group."""
        if self.process.returncode is not None:
            return
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0.0, deadline - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class RemoteGroups(SplitGroup):
    """Divides `count` envs among worker processes, each of which steps an `EnvGroup`."""

    def __init__(self, recipe: Recipe, terms: Contract, count: int, workers: int) -> None:
        sizes = np.diff([count * index // workers for index in range(workers + 1)]).tolist()
        super().__init__(sizes)
        with blame("env.workers", "pickling the env for the workers (name it by module or file)"):
            orders = [cloudpickle.dumps((recipe, terms, size)) for size in sizes]
        self._workers: list[_Worker] = []
        self._end = weakref.finalize(self, _end, self._workers)
        try:
            self._workers.extend(_Worker() for _ in orders)
            self.call("build", [(imports.known, order) for order in orders])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._end()

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(method, own)
        return [worker.receive() for worker in self._workers]


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.send("close", ())
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.end(deadline)
