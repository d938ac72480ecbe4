"""What each of the CPU speed-ups in `jaxrl/speedups` gains on the workloads that it serves.

    python bench/speedups.py [WORKLOAD ...]

One process trains with all speed-ups, and one more without each. They take turns to run short
blocks of iterations, so that a change in the machine's speed reaches them all. The gain is the
median over the rounds of (CPU time without) / (CPU time with) - 1. Compiling is not counted.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from unittest import mock

import common
import sb3
import workloads

# name: the config, the env steps in a block, and the speed-ups that apply.
CASES = {
    "python-ppo-4": (sb3.CASES["ppo, 4 envs"], 4096, ["transcribe"]),
    "python-dqn-1": (sb3.CASES["dqn, 1 env"], 2000, ["transcribe", "jit_small"]),
    "python-dqn-10": (sb3.CASES["dqn, 10 envs"], 4000, ["jit_small"]),
    "cartpole-1": (workloads.CARTPOLE, 20_480, ["product", "CPU_FLAGS"]),
    "dqn-1": (workloads.DQN, 10_000, ["product", "CPU_FLAGS"]),
}


def turned_off(speedup):
    """A context in which plain JAX stands in for one speed-up."""
    from jaxrl.speedups.products import plain_products

    return {
        "none": contextlib.nullcontext(),
        "transcribe": mock.patch("jaxrl.speedups.transcribe", return_value=None),
        "jit_small": mock.patch("jaxrl.speedups.inlining.available", return_value=False),
        "product": plain_products(),
        "CPU_FLAGS": mock.patch("jaxrl.build.runtime.set_cpu_flags"),
    }[speedup]


def serve(name):
    """Train one block for each line of the standard input, and print its CPU seconds."""
    import jax
    import numpy as np

    from jaxrl.build import runtime
    from jaxrl.build.programs import Builder
    from jaxrl.config.loading import load_config
    from jaxrl.config.sweeps import members
    from jaxrl.training.program import StatusPoint

    source, steps, _ = CASES[name]
    config = load_config(source, {"stop.env_steps": 10**8})
    runtime.start(config.runtime)
    (batch,) = Builder().batches(members(config))
    hparams = batch.program.population.place(batch.group.hparams())
    state, iterations = batch.program.init(hparams), 0
    for _ in sys.stdin:
        iterations += steps // config.steps_per_iteration
        point, began = StatusPoint(np.int32([iterations]), np.array([True])), time.process_time()
        state, _ = jax.block_until_ready(batch.program.advance(state, hparams, point))
        seconds = time.process_time() - began
        assert state.iteration.tolist() == [iterations]
        print(seconds, flush=True)
    batch.program.close()


def block(worker):
    print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{' '.join(worker.args)} failed.")
    return float(line)


def compare(name, rounds):
    _, steps, speedups = CASES[name]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, name, "--without", speedup],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for speedup in ["none", *speedups]
        ]
        # The first two rounds compile, and take DQN past its warm-up.
        times = [[block(worker) for worker in workers] for _ in range(2 + rounds)][2:]
    with_all, *others = zip(*times, strict=True)
    for speedup, without in zip(speedups, others, strict=True):
        gains = [a / b - 1 for a, b in zip(without, with_all, strict=True)]
        low, median, high = statistics.quantiles(gains)
        per_step = [f"{1e6 * statistics.median(x) / steps:.1f}" for x in (with_all, without)]
        yield [speedup, name, *per_step, f"{median:+.0%}", f"{low:+.0%} to {high:+.0%}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--without", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"there is no workload {unknown.pop()}. Choose from {', '.join(CASES)}.")
    if args.without:
        with turned_off(args.without):
            return serve(*args.names)
    print(f"{common.hardware()}; {common.versions('jax', 'gymnasium')}")
    common.print_table(
        ["speed-up", "workload", "CPU µs a step with it", "without it", "gain", "quartiles"],
        (row for name in args.names or CASES for row in compare(name, args.rounds)),
    )


if __name__ == "__main__":
    main()
