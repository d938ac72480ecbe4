"""A worker process: it builds a group of envs, then answers calls to it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from multiprocessing.connection import Connection

_GRACE_SECONDS = 1.0


def serve(descriptor: int, parent: int) -> None:
    """Answer the trainer's calls until it closes the connection.

    Args:
        descriptor: The file descriptor of the connection.
        parent: The trainer's process id. The worker ends when that process is gone.
    """
    # The trainer saves on these signals, and needs its envs for that. A handler, unlike SIG_IGN,
    # is not inherited by programs that the env starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    # If a child of the env held the connection open, the trainer would miss this worker's death.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(EOFError, ConnectionError):
        _answer(connection)


def _answer(connection: Connection) -> None:
    # These imports take a while, so they come after the signal handlers.
    import pickle

    from jaxrl.config import imports
    from jaxrl.core.calling import FAILURES
    from jaxrl.envs.python.contract import as_env_error
    from jaxrl.envs.python.single_group import EnvGroup

    group = None
    try:
        while True:
            method, arguments = connection.recv()
            if method == "close":
                return
            try:
                if group is None:
                    imports.adopt(arguments[0])
                    group, reply = EnvGroup.build(*pickle.loads(arguments[1])), None
                else:
                    reply = getattr(group, method)(*arguments)
            except FAILURES as error:
                reply = as_env_error(error)
            connection.send(reply)
    finally:
        if group is not None:
            group.close()


def _follow(parent: int) -> None:
    """End this worker and what it started once the trainer is gone, even during a step."""
    while os.getppid() == parent:
        time.sleep(0.2)
    time.sleep(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)
