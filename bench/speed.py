"""The whole command and its training loop, beside a peer, on the same work in the same run.

    python bench/speed.py [WORKLOAD ...] [--repeats 3] [--kernels auto] [--scale 1]

Each side runs as its users would run it, in a new process: once with empty caches, and then again
as often as `--repeats` says. The peer is given JAX's compile cache. The sides take turns, and each
side's fastest repeat counts, since other load on a machine only ever slows one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
from workloads import WORKLOADS, workload

from jaxrl.config.loading import resolved_yaml


def timed(command, cache):
    """Run a command with all its caches in one folder. Give its seconds, memory and last line."""
    variables = os.environ | {"XDG_CACHE_HOME": str(cache), "CUDA_CACHE_PATH": str(cache / "cuda")}
    for name in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        lines = output.read().splitlines() or [""]
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n" + "\n".join(lines[-40:]))
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return {"seconds": seconds, "memory": megabytes, "printed": lines[-1]}


def measure(config, side, folder, kernels):
    """One run of `jaxrl train`, or of the peer's script."""
    file, cache = folder / "config.yaml", folder / side
    file.write_text(resolved_yaml(config))
    if side != "jaxrl":
        found = timed(common.peer_command(side, config, file), cache)
        return found | json.loads(found["printed"])
    with tempfile.TemporaryDirectory() as out:
        words = "train", file, f"runtime.kernels={kernels}", "--out", out
        found = timed([sys.executable, "-m", "jaxrl", *words], cache)
        summary = json.loads(Path(out, "summary.json").read_text())
    returns = [member["eval_return"] for member in summary["members"]]
    return found | {"train_seconds": summary["train_seconds"], "return": statistics.median(returns)}


def compare(name, args, accelerator):
    config = workload(name, accelerator, args.scale)
    sides = ("jaxrl", "plain" if name.startswith("recurrent") else "rejax")
    with tempfile.TemporaryDirectory() as folder:
        first, *again = (
            [measure(config, side, Path(folder), args.kernels) for side in sides]
            for _ in range(1 + args.repeats)
        )

    def fastest(runs, key):
        return [min(run[key] for run in side) for side in zip(*runs, strict=True)]

    def seconds(ours, theirs):
        if sides[1] == "plain":  # which is jaxrl too, so only its loop is of interest
            return f"{ours:.1f}"
        return f"{ours:.1f} / {theirs:.1f} = {theirs / ours:.2f}x"

    ours, theirs = fastest([first, *again], "train_seconds")
    steps = config.num_seeds * config.stop.env_steps
    return [
        name,
        f"{config.num_seeds} x {config.stop.env_steps:,}",
        seconds(*fastest(again, "seconds")),
        seconds(*fastest([first], "seconds")),
        f"{steps / ours:,.0f} / {steps / theirs:,.0f} = {theirs / ours:.2f}x",
        f"{min(run['seconds'] - run['train_seconds'] for run, _ in again):.1f}",
        " / ".join(f"{run['memory']:.0f}" for run in first),
        " / ".join(f"{run['return']:.1f}" for run in first),
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--kernels", default="auto", choices=["auto", "on", "off"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the env steps")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    with tempfile.TemporaryDirectory() as folder:
        asking = "import jax, jaxrl.run.training; print(jax.devices()[0].device_kind)"
        device = timed([sys.executable, "-c", asking], Path(folder))["printed"]
        bare = [timed([sys.executable, "-c", "import jax"], Path(folder)) for _ in range(3)]
    print(f"Device {device}; {common.hardware()}; {common.versions('jax', 'gymnax', 'rejax')}")
    print(f"Importing JAX alone takes {min(run['seconds'] for run in bare):.1f} s.")
    print("Pairs are jaxrl / peer. The return is the median over members; rejax samples actions.\n")
    header = ["Workload", "Members x steps", "Again, s", "First time, s", "Loop, steps/s"]
    header += ["Outside the loop, s", "Peak MB", "Return"]
    names = args.workloads or WORKLOADS
    common.print_table(header, (compare(name, args, device != "cpu") for name in names))


if __name__ == "__main__":
    main()
