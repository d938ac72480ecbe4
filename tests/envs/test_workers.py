import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxrl.errors import EnvError
from tests.envs import python_envs
from tests.envs.driving import make

STAY, BOTH = np.zeros(2, np.int32), np.ones(2, bool)
# It has no __main__ guard, defines its own class, and ends with its worker stuck in a step.
SCRIPT = """
import numpy as np
from tests.envs import driving, python_envs

class Mine(python_envs.Faulty):
    pass

pool = driving.make(Mine, kwargs={"fault": "hang", "at": 2}, workers=1, log_info=["pid"]).open(1)
pool.reset([0])
step = lambda: pool.step(np.zeros(1, int), np.ones(1, bool))[1]
print(int(step().info["pid"][0]), flush=True)
step()
"""


def start(fault, at):
    """A pool of two workers after one step, that step's info, and the processes."""
    env = make(python_envs.Faulty(fault, at), workers=2, log_info=["pid", "jax"])
    pool = env.open(2)
    pool.reset([0, 1])
    info = pool.step(STAY, BOTH)[1].info
    return pool, info, [psutil.Process(int(pid)) for pid in info["pid"]]


def test_workers_skip_jax_outlast_signals_and_end_on_close():
    pool, info, workers = start("raise", 99)
    with contextlib.closing(pool):
        assert info["jax"].tolist() == [0, 0]
        workers[0].send_signal(signal.SIGINT)
        workers[1].send_signal(signal.SIGTERM)
        assert pool.step(STAY, BOTH)[1].reward.tolist() == [2, 2]
    pool.close()
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "(?s)in explode.*the market is closed"), ("exit", "died with exit status 7")],
)
def test_a_failure_ends_every_worker(fault, message):
    pool, _, workers = start(fault, 2)
    with pytest.raises(EnvError, match=message):
        pool.step(STAY, BOTH)
    assert not any(worker.is_running() for worker in workers)


def test_a_busy_worker_follows_its_killed_parent():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
