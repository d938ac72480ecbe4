"""What the bench scripts share."""

import importlib.metadata
import itertools
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def hardware():
    cpu = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} x {cpu}, Python {platform.python_version()}"


def versions(*packages):
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def peak_memory():
    """Bytes: of the accelerator if there is one, else of this process."""
    import jax

    scale = 1 if sys.platform == "darwin" else 1024
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", own)


def in_new_process(script, *arguments):
    """Run `script --worker ...` alone, and return the JSON on its last line."""
    command = [sys.executable, script, "--worker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def train(config, overrides=None):
    """What `jaxrl train` does, run folder included. Returns the run and its `summary.json`."""
    import jaxrl

    with tempfile.TemporaryDirectory() as folder:
        run = jaxrl.train(config, overrides, out=folder)
        run.metrics  # noqa: B018 (read while the folder exists)
        return run, json.loads(Path(folder, "summary.json").read_text())


def peer_command(side, config, file):
    """The command line of a peer on the work of a config, which `file` holds too."""
    from jaxrl.config.sweeps import to_data

    work = json.dumps(to_data(config)) if side == "rejax" else file
    return [sys.executable, Path(__file__).with_name("peers.py"), side, work]


def ratio_range(pairs):
    """Of the ratios within each repeat, which shows how much the machine drifted."""
    ratios = [ours / theirs for ours, theirs in pairs]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
