"""The time of an env step against the capacity of replay, which should make no difference.

python bench/replay.py [--capacity STEPS]

DQN trains on four stacked frames of 84 x 84, in one process with that capacity and in another with
a tenth of it. Both fill their replay first, and then take turns. The network is as small as it can
be, so that replay is as large a part of the time as it can be.
"""

import argparse
import statistics
import sys
from pathlib import Path

import common
import turns

STEPS, ROUNDS = 400, 21
ENVS = {"JAX": "Screen", "Python": "ScreenPython"}


def worker(env, capacity):
    source = {
        "env": {"id": f"{Path(__file__).with_name('wide_envs.py')}:{env}", "frame_stack": 4},
        "agent": {"name": "dqn", "batch_size": 32, "env_steps_per_update": 4},
        "network": {"torso": "cnn", "channels": [1], "kernel_sizes": [1], "strides": [12]},
        "collect": {"num_envs": 4},
    }
    sizes = {"agent.replay_capacity": capacity, "agent.warmup_env_steps": capacity}
    block = turns.training(source, sizes, STEPS)
    for _ in range(capacity // STEPS):
        block()
    turns.serve(block)


def row(name, capacity):
    commands = [[__file__, "--worker", ENVS[name], str(n)] for n in (capacity // 10, capacity)]
    (small, _), (large, _) = turns.measure(commands, ROUNDS)
    low, middle, high = statistics.quantiles(b / a for a, b in zip(small, large, strict=True))
    times = (f"{statistics.median(each) / STEPS * 1e6:.0f}" for each in (small, large))
    return name, *times, f"{middle:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        sys.exit(worker(sys.argv[2], int(sys.argv[3])))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    capacity = parser.parse_args().capacity
    print(f"{common.hardware()}, {common.versions('jax')}\n")
    header = ["Env", *(f"CPU µs a step with {n:,}" for n in (capacity // 10, capacity)), "Ratio"]
    common.print_table(header, (row(name, capacity) for name in ENVS))
