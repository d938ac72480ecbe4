import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxrl
from jaxrl.config.loading import resolved_yaml
from jaxrl.storage.checkpoints import Checkpoints

ROOT = Path(__file__).parents[2]


def write_config(path, config):
    path.write_text(resolved_yaml(config))
    return path


def start(*arguments, **options):
    command = [sys.executable, "-m", "jaxrl", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def wait_for(condition, process, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def saved_arrays(folder, group=0):
    """Everything in the newest checkpoint but times, evaluations and pickled envs."""
    arrays = (
        Checkpoints(Path(folder, "checkpoints", f"group-{group}"))
        .newest(print)
        .arrays("state.", "policy.")
    )
    count = len(jaxrl.load(folder)._policies.layout[group]["members"])
    return {name: x[:count] for name, x in arrays.items()}


def assert_same_run(one, other, groups=1):
    for group in range(groups):
        ours, theirs = saved_arrays(one, group), saved_arrays(other, group)
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_array_equal(ours[name], theirs[name], name)
    runs = [jaxrl.load(folder) for folder in (one, other)]
    pd.testing.assert_frame_equal(
        *(run.metrics.drop(columns="seconds") for run in runs), check_exact=True
    )
    timeless = [
        [{k: v for k, v in m.items() if k != "seconds" and "best" not in k} for m in run.summary]
        for run in runs
    ]
    assert timeless[0] == timeless[1]


def stop_at(iteration):
    return lambda progress: progress.iteration == iteration
