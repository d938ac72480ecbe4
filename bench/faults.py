"""Kill a run with SIGKILL again and again, and compare its end with that of an unbroken run.

    python bench/faults.py [--kills 30] [KEY=VALUE ...]

A third of the kills come at a random moment of start-up. The others wait for a new checkpoint, and
then come at a random moment of training, or of the next save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.table import read_metrics

SETTINGS = [
    "dqn_cartpole",
    "stop.env_steps=2_000_000",
    "log.every_iterations=500",
    "checkpoint.every_iterations=4100",
    "evaluate.episodes=0",
    "runtime.devices=1",
]


def launch(out, overrides):
    command = [
        sys.executable,
        "-m",
        "jaxrl",
        "train",
        *SETTINGS,
        *overrides,
        "--out",
        out,
        "--resume",
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait(process, condition):
    while not condition():
        if process.poll() is not None:
            raise SystemExit(
                f"The run ended ({process.returncode}) before it was "
                f"killed:\n{process.stderr.read()}"
            )
        time.sleep(0.002)


def kill_once(out, overrides, moment):
    """Returns whether a save was under way."""
    began, saves = time.time(), out / "checkpoints/group-0"
    earlier = set(saves.glob("[0-9]*"))

    def touched(path):
        try:
            return path.stat().st_mtime >= began
        except FileNotFoundError:
            return False

    with launch(out, overrides) as process:
        wait(process, lambda: touched(out / "config.yaml"))
        if moment != "start":
            wait(process, lambda: set(saves.glob("[0-9]*")) - earlier)
        if moment == "save":
            wait(process, lambda: touched(saves / "partial"))
        time.sleep(random.uniform(0, {"start": 1.5, "training": 0.5, "save": 0.15}[moment]))
        saving = touched(saves / "partial")
        process.kill()
        assert "damaged" not in process.stderr.read()
    return saving


def state_of(out):
    checkpoint = Checkpoints(out / "checkpoints/group-0").newest(print)
    return checkpoint and checkpoint.arrays("state.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--kills", type=int, default=30)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        whole, broken, saves, points = Path(folder, "whole"), Path(folder, "broken"), 0, []
        assert launch(whole, args.overrides).wait() == 0
        for kill in range(args.kills):
            saves += kill_once(broken, args.overrides, ("start", "training", "save")[kill % 3])
            state = state_of(broken)
            points.append(int(state["state.iteration"][0]) if state else 0)
        assert launch(broken, args.overrides).wait() == 0
        ours, theirs = state_of(broken), state_of(whole)
        same_state = all(
            np.array_equal(ours[name], theirs[name], equal_nan=True) for name in theirs
        )
        logs = [
            read_metrics(out / "metrics.csv").drop(columns="seconds") for out in (broken, whole)
        ]
    print(f"{args.kills} kills, {saves} of them during a save; resumed from iterations {points}")
    print(
        f"all {len(theirs)} state arrays equal: {same_state}; all {len(logs[1])} log rows equal: "
        f"{logs[0].equals(logs[1])}"
    )
    sys.exit(not (same_state and logs[0].equals(logs[1])))


if __name__ == "__main__":
    main()
