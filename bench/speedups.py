"""What each of the CPU speed-ups in `jaxrl/accel/cpu` gains on the workloads that it serves.

    python bench/speedups.py [WORKLOAD ...]

One process trains with all speed-ups, and one more without each. They take turns to run short
blocks of iterations, so that a change in the machine's speed reaches them all. The gain is the
median over the rounds of (CPU time without) / (CPU time with) - 1. Compiling is not counted.
"""

import argparse
import contextlib
import statistics
from unittest import mock

import atari
import common
import sb3
import turns
import workloads

# name: the config, the env steps in a block, and the speed-ups that apply.
CASES = {
    "python-ppo-4": (sb3.CASES["ppo, 4 envs"], 4096, ["transcribe"]),
    "python-dqn-1": (sb3.CASES["dqn, 1 env"], 2000, ["transcribe", "jit_small"]),
    "python-dqn-10": (sb3.CASES["dqn, 10 envs"], 4000, ["jit_small"]),
    "cartpole-1": (workloads.CARTPOLE, 20_480, ["product", "CPU_FLAGS"]),
    "dqn-1": (workloads.DQN, 10_000, ["product", "CPU_FLAGS"]),
    "frames-dqn-1": (atari.FRAMES_DQN, 16, ["convolution", "keep_freed_memory"]),
}


def turned_off(speedup):
    """A context in which plain JAX stands in for one speed-up."""
    from jaxrl.accel.cpu.products import plain_products

    return {
        "none": contextlib.nullcontext(),
        "transcribe": mock.patch("jaxrl.accel.cpu.transcribe", return_value=None),
        "jit_small": mock.patch("jaxrl.accel.cpu.inlining.available", return_value=False),
        "convolution": mock.patch("jaxrl.accel.cpu.convolutions.is_plain", return_value=True),
        "keep_freed_memory": mock.patch("jaxrl.accel.cpu.keep_freed_memory"),
        "product": plain_products(),
        "CPU_FLAGS": mock.patch("jaxrl.plan.runtime.set_cpu_flags"),
    }[speedup]


def compare(name, rounds):
    _, steps, speedups = CASES[name]
    # The rounds that warm up compile, and take DQN past its own warm-up.
    commands = [[__file__, name, "--without", speedup] for speedup in ["none", *speedups]]
    with_all, *others = (cpu for cpu, _ in turns.measure(commands, rounds))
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
            source, steps, _ = CASES[args.names[0]]
            return turns.serve(turns.training(source, {}, steps))
    print(f"{common.hardware()}; {common.versions('jax', 'gymnasium')}")
    common.print_table(
        ["speed-up", "workload", "CPU µs a step with it", "without it", "gain", "quartiles"],
        (row for name in args.names or CASES for row in compare(name, args.rounds)),
    )


if __name__ == "__main__":
    main()
