"""Stepping Python envs in worker processes."""

from __future__ import annotations

import contextlib
import itertools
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
import jax
import numpy as np

from jaxrl.config import imports
from jaxrl.core.actions import rows_of
from jaxrl.envs.construct import blame
from jaxrl.envs.python.contract import Contract
from jaxrl.envs.python.group import StepArrays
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


class RemoteGroups:
    """Divides `count` envs among worker processes, and has the methods of one `EnvGroup`."""

    def __init__(self, recipe: Recipe, terms: Contract, count: int, workers: int) -> None:
        edges = [count * index // workers for index in range(workers + 1)]
        self._rows = [slice(*pair) for pair in itertools.pairwise(edges)]
        with blame("env.workers", "pickling the env for the workers (name it by module or file)"):
            orders = [cloudpickle.dumps((recipe, terms, r.stop - r.start)) for r in self._rows]
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _end, self._workers)
        try:
            self._workers.extend(_Worker() for _ in orders)
            self._call("build", [(imports.known, order) for order in orders])
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Sequence[int]) -> list[np.ndarray]:
        return _join(self._call("reset", [(seeds[rows],) for rows in self._rows]))

    def step(self, actions: Any, active: np.ndarray) -> StepArrays:
        orders = [(rows_of(actions, rows), active[rows]) for rows in self._rows]
        return _join(self._call("step", orders))

    def save(self) -> list[bytes] | None:
        parts = self._call("save", [()] * len(self._rows))
        return None if None in parts else list(itertools.chain(*parts))

    def restore(self, saved: Sequence[bytes]) -> bool:
        return all(self._call("restore", [(saved[rows],) for rows in self._rows]))

    def _call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(method, own)
        return [worker.receive() for worker in self._workers]


def _join(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.send("close", ())
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.end(deadline)
