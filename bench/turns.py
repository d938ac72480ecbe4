"""Timing processes that take turns, so that a change in the machine's speed reaches them all."""

import contextlib
import subprocess
import sys
import time


def training(source, overrides, steps):
    """Return a function that trains the config for `steps` more env steps."""
    import jax
    import numpy as np

    from jaxrl.config.loading import load_config
    from jaxrl.config.sweeps import members
    from jaxrl.engine.status import StatusPoint
    from jaxrl.plan import runtime
    from jaxrl.plan.batches import Builder

    config = load_config(source, {"stop.env_steps": 10**8, **overrides})
    runtime.start(config.runtime)
    (batch,) = Builder().batches(members(config))
    hparams = batch.program.population.place(batch.group.hparams())
    state, iterations = batch.program.init(hparams), 0

    def block():
        nonlocal state, iterations
        iterations += steps // config.steps_per_iteration
        point = StatusPoint(np.int32([iterations]), np.array([True]))
        state, _ = jax.block_until_ready(batch.program.run_chunk(state, hparams, [point]))[:2]
        assert state.iteration.tolist() == [iterations]

    return block


def serve(block):
    """Call `block` for each line of the standard input, and print its CPU and wall seconds."""
    for _ in sys.stdin:
        cpu, wall = time.process_time(), time.perf_counter()
        block()
        print(time.process_time() - cpu, time.perf_counter() - wall, flush=True)


def measure(commands, rounds, warm_up=2):
    """Run Python with each list of arguments. Returns seconds as `[process][CPU, wall][round]`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, *each], **pipes))
            for each in commands
        ]
        times = [[_turn(worker) for worker in workers] for _ in range(warm_up + rounds)]
    return [list(zip(*own, strict=True)) for own in zip(*times[warm_up:], strict=True)]


def _turn(worker):
    print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{' '.join(worker.args)} failed.")
    return [float(seconds) for seconds in line.split()]
