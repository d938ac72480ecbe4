"""The jobs of `gpu.py`. To repeat one by hand: python bench/gpu_jobs.py FUNCTION ARGUMENTS_AS_JSON

A job's `source` is a preset or a workload, and `changes` are keys to set in it.
"""

import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import common
from workloads import WORKLOADS, workload

from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.sweeps import to_data

runner = None  # the connection to `gpu_runner.py`, unless the job was started by hand


def report(**result):
    (runner.send if runner else print)(result)


@contextlib.contextmanager
def turn():
    """No other job runs during this block."""

    def pause():
        if runner:
            runner.send("waiting")
            runner.recv()

    pause()
    yield
    pause()


def config_of(source, changes, scale=1.0):
    return load_config(workload(source, True, scale) if source in WORKLOADS else source, changes)


def around_training(context):
    """Put the training loop of `jaxrl.train`, after all compiling, into `context(driver)`."""
    from jaxrl.run.driver import Driver

    train = Driver.train

    def within(driver):
        with context(driver):
            train(driver)

    return mock.patch.object(Driver, "train", within)


def paths(summary):
    stages = summary["groups"][0]["kernels"]
    return {stage: path["reason"] for stage, path in stages.items() if path["path"] == "kernel"}


def device():
    import jax

    from jaxrl.accel.cuda import driver

    found = jax.devices()[0]
    machine = f"{found.device_kind}; driver {driver.version() or 'none'}; {common.hardware()}"
    report(
        machine=f"{machine}; {common.versions('jax', 'gymnax')}",
        platform=found.platform,
        exclusive=driver.admits_one_process(),
    )


def check(source, changes):
    """`jaxrl check`. A kernel that fails leaves its source, its PTX and what its check printed."""
    from jaxrl.accel.cuda.check import configs
    from jaxrl.accel.cuda.kernels import nvrtc

    config = config_of(source, changes)
    checks = [check for check in configs.check(config, anew=True) if check.verdict]
    report(
        kernels=sorted({name.rpartition("_")[0] for check in checks for name in check.sources}),
        errors={check.stage: check.error for check in checks},
    )
    if failed := [check for check in checks if check.failed]:
        files = {"config.yaml": resolved_yaml(config)}
        for check in failed:
            files[f"{check.stage}.log"] = check.log
            for name, code in check.sources.items():
                files[f"{name}.cu"] = code
                with contextlib.suppress(Exception):  # its failure to compile is in the log
                    files[f"{name}.ptx"] = nvrtc.ptx(code)
        report(failure="; ".join(f"{c.stage}: {c.outcome}" for c in failed), files=files)


def tests(selection):
    """The kernels' own tests, which on a GPU launch them for real."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not suites",
        *selection,
    ]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    report(kernels=[], errors={})


def loop(source, changes, scale, side):
    """The training loop alone. `side` is a value of `runtime.kernels`, or a peer."""
    config = config_of(source, changes, scale)
    if side == "rejax":
        import peers

        result = peers.run_rejax(to_data(config), turn)
        rate = config.num_seeds * config.stop.env_steps / result["train_seconds"]
        return report(rate=rate, score=result["return"], paths={})
    if side == "plain":
        import peers

        peers.use_plain_core(config)

    @contextlib.contextmanager
    def timed(driver):
        from jaxrl.core import counters

        with turn():
            yield
            steps = int(counters.to_int(driver.stats.counts["env_steps"]).sum())
            report(rate=steps / driver.record["train_seconds"])

    with around_training(timed):
        run, summary = common.train(config, {"runtime.kernels": "off" if side == "plain" else side})
    scores = [member["eval_return"] for member in run.summary if member["eval_return"] is not None]
    report(score=statistics.median(scores) if scores else None, paths=paths(summary))


def jaxrl_command(*arguments):
    return [sys.executable, "-m", "jaxrl", *map(str, arguments)]


def command(source, changes, scale, side, cache):
    """A whole command, by the user's clock. All its caches are in the folder `cache`."""
    names = ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR", "CUDA_CACHE_PATH")
    variables = os.environ | {name: str(Path(cache, name)) for name in names}
    del variables["XLA_PYTHON_CLIENT_PREALLOCATE"]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(resolved_yaml(config := config_of(source, changes, scale)))
        line = jaxrl_command("train", file, f"runtime.kernels={side}", "--out", Path(folder, "run"))
        if side == "rejax":
            line = common.peer_command(side, config, file)
        began = time.perf_counter()
        subprocess.run(line, env=variables, check=True)
        report(seconds=time.perf_counter() - began)


def returns(source, changes):
    run, summary = common.train(config_of(source, changes))
    scores = [member["train_return"] for member in run.summary]
    diverged = sum(member["stopped_by"] == "diverged" for member in run.summary)
    report(scores=[x for x in scores if x is not None], diverged=diverged, paths=paths(summary))


def repeats(source, changes, flags):
    """Train twice, and once more with a kill after the first checkpoint and a resume."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    with tempfile.TemporaryDirectory() as folder:
        file, first, second, killed = (Path(folder, name) for name in ("c.yaml", "a", "b", "c"))
        file.write_text(resolved_yaml(config_of(source, changes)))
        for out in (first, second):
            subprocess.run(jaxrl_command("train", file, "--out", out), check=True)
        report(again=same(first, second))
        with subprocess.Popen(jaxrl_command("train", file, "--out", killed)) as process:
            while process.poll() is None and not any(killed.glob("checkpoints/*/[0-9]*")):
                time.sleep(0.005)
            process.kill()
        if process.returncode >= 0:
            raise SystemExit("The run ended before it could be killed. Give it more iterations.")
        subprocess.run(jaxrl_command("resume", killed), check=True)
        report(resumed=same(first, killed))


def same(*folders):
    """Whether two runs have the same log and the same last weights, bit for bit."""
    os.environ["JAX_PLATFORMS"], platforms = "cpu", os.environ.get("JAX_PLATFORMS", "")
    import jax  # on the CPU, since the runs that follow may need the GPU to themselves
    import numpy as np

    import jaxrl

    os.environ["JAX_PLATFORMS"] = platforms
    a, b = runs = list(map(jaxrl.load, folders))
    weights = [jax.tree.leaves(run.policy(len(run.summary) - 1).params) for run in runs]
    logs = a.metrics.drop(columns="seconds").equals(b.metrics.drop(columns="seconds"))
    return logs and all(map(np.array_equal, *weights))


def profile(source, changes, scale):
    """The launches that take the most time on the device, in microseconds per iteration."""
    import jax

    @contextlib.contextmanager
    def traced(driver):
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with turn(), jax.profiler.trace(folder, profiler_options=options):
                yield
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        on_gpu = [plane for plane in data.planes if plane.name.startswith("/device:GPU")]
        events = [e for p in on_gpu for x in p.lines if "Stream" in x.name for e in x.events] or [
            event
            for plane in data.planes
            for line in plane.lines
            for event in line.events
            if "hlo_op" in dict(event.stats) and not event.name.startswith("while")
        ]
        iterations = int(driver.stats.iteration.max())
        times, counts = collections.Counter(), collections.Counter()
        for event in events:
            times[event.name[:60]] += event.duration_ns / 1e3 / iterations
            counts[event.name[:60]] += 1 / iterations
        largest = [[name, counts[name], time] for name, time in times.most_common(12)]
        whole = 1e6 * driver.record["train_seconds"] / iterations
        report(largest=largest, busy=times.total(), launches=counts.total(), whole=whole)

    with around_training(traced):
        common.train(config_of(source, changes | {"evaluate.episodes": 0}, scale))


def score(source, changes, folder, figure):
    """Train a preset until it ends or is stopped. The next call goes on from its checkpoint."""
    import jaxrl

    with contextlib.suppress(SystemExit):  # from SIGTERM, after the run has been saved
        jaxrl.train(source, changes, out=folder, resume=True)
    members = json.loads(Path(folder, "summary.json").read_text())["members"]
    keys = {"env_steps": "env_steps", "figure": figure, "train_return": "train_return"}
    report(**{name: [member.get(key) for member in members] for name, key in keys.items()})


if __name__ == "__main__":
    runner = Connection(int(sys.argv[3])) if sys.argv[3:] else None
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
