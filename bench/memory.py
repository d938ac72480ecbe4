"""The memory that `jaxrl explain` states, against the peak of training and of resuming.

python bench/memory.py [CASE ...]

Each command is a new process with no compile cache. The peak is that of the resident memory, summed
over the process and its env workers. DQN's replay is full when a checkpoint is written, and
training goes on after that.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil

ENVS = Path(__file__).with_name("wide_envs.py")
WIDE, WIDE_PYTHON, SCREEN = (f"{ENVS}:{name}" for name in ("Wide", "WidePython", "Screen"))
REPLAY = {"name": "dqn", "replay_capacity": 100_000, "warmup_env_steps": 100_000}
FILLING = {"collect": {"num_envs": 10, "steps_per_env": 10}, "checkpoint.every_iterations": 1000}
CASES = {
    "ppo-small": {"extends": "ppo_cartpole"},
    "ppo-envs": {"extends": "ppo_cartpole", "collect.num_envs": 8192},
    "ppo-wide": {"env.id": WIDE, "agent.name": "ppo", "collect.num_envs": 1024},
    "ppo-cnn": {"extends": "ppo_breakout", "collect.num_envs": 256, "agent.epochs": 1},
    "ppo-seeds": {
        "extends": "ppo_cartpole",
        "num_seeds": 256,
        "network.hidden": [256, 256],
        "agent.epochs": 1,
        "collect.steps_per_env": 8,
    },
    "dqn-wide": {"env.id": WIDE, "agent": REPLAY, **FILLING, "stop.iterations": 1100},
    "dqn-frames": {
        "env": {"id": SCREEN, "frame_stack": 4},
        "agent": {"name": "dqn", "replay_capacity": 10**6, "warmup_env_steps": 10**6},
        "agent.batch_size": 32,
        "network": {"torso": "cnn", "channels": [8], "kernel_sizes": [1], "strides": [12]},
        "collect": {"num_envs": 10, "steps_per_env": 10},
        "checkpoint": {"every_iterations": 10_000, "every_seconds": None},
        "stop.iterations": 10_010,
    },
    "python-dqn": {"env.id": WIDE_PYTHON, "agent": REPLAY, **FILLING, "stop.iterations": 1100},
    "python-ppo": {"env.id": WIDE_PYTHON, "agent.name": "ppo", "collect.num_envs": 512},
    "python-workers": {"env": {"id": "gymnasium:CartPole-v1", "workers": 2}, "agent.name": "ppo"},
}


def command(*arguments):
    return [sys.executable, "-m", "jaxrl", *map(str, arguments)]


def peak(*arguments):
    """The system's own high-water mark of the command, and the most seen of each of its workers."""
    workers = {}
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command(*arguments), stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                now = {child.pid: child.memory_info().rss for child in process.children()}
                workers = max(workers, now, key=lambda sizes: sum(sizes.values()))
            time.sleep(0.05)
        if ended[1]:
            output.seek(0)
            raise SystemExit(output.read()[-3000:])
    return ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) + sum(workers.values())


def row(name):
    config = {"stop.env_steps": None, "stop.iterations": 3, "runtime.compile_cache": False}
    config |= {"evaluate.episodes": 4} | CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "config.json"), Path(folder, "run")
        path.write_text(json.dumps(config))
        stated = json.loads(subprocess.check_output(command("explain", path, "--json")))[
            "memory_bytes"
        ]
        training = peak("train", path, "--out", out)
        resuming = peak("resume", out, f"stop.iterations={config['stop.iterations'] + 2}")
    sizes = (f"{size / 1e6:,.0f}" for size in (stated, training, resuming))
    return name, *sizes, f"{stated / max(training, resuming):.2f}"


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"{common.hardware()}, {common.versions('jax')}\n")
    header = ["Case", "Stated MB", "Peak MB, train", "Peak MB, resume", "Stated / peak"]
    common.print_table(header, map(row, sys.argv[1:] or CASES))
