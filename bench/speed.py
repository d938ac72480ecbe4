"""Steps per second beside a peer, on the same work, in the same run.

    python bench/speed.py [WORKLOAD ...] [--repeats 3] [--kernels auto] [--scale 1]

Each timing is a new process. The sides take turns, and each side's fastest run counts, since other
load on a machine only ever slows one. Only the first repeat compiles with an empty cache.
"""

import argparse
import json
import os
import statistics
import tempfile

import common
from workloads import WORKLOADS, workload


def measure(name, side, kernels, scale, accelerator):
    config = workload(name, accelerator, scale)
    if side == "rejax":
        import peers

        result = peers.run_rejax(config)
    else:
        if side == "plain":
            import peers

            peers.use_plain_core(config)
        run, summary = common.train(
            config, {"runtime.kernels": "off" if side == "plain" else kernels}
        )
        result = {key: value for key, value in summary.items() if key.endswith("_seconds")}
        result["return"] = statistics.median(member["eval_return"] for member in run.summary)
    steps = config.num_seeds * config.stop.env_steps
    size = f"{config.num_seeds} x {config.stop.env_steps:,}"
    return {
        **result,
        "rate": steps / result["train_seconds"],
        "memory": common.peak_memory(),
        "size": size,
    }


def compare(name, args, accelerator):
    sides = ("jaxrl", "plain" if name.startswith("recurrent") else "rejax")
    options = ("--kernels", args.kernels, "--scale", args.scale, *["--accelerator"] * accelerator)
    with tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"]:
        runs = [
            [common.in_new_process(__file__, side, name, *options) for side in sides]
            for _ in range(args.repeats)
        ]
    ours, peer = (max(side, key=lambda run: run["rate"]) for side in zip(*runs, strict=True))

    def both(key, form, scale=1):
        return " / ".join(format(run[key] / scale, form) for run in runs[0])

    rates = (
        f"{ours['rate']:,.0f}",
        f"{peer['rate']:,.0f} ({sides[1]})",
        f"{ours['rate'] / peer['rate']:.2f}",
        common.ratio_range([side["rate"] for side in pair] for pair in runs),
    )
    others = (
        both("compile_seconds", ".1f"),
        both("closing_seconds", ".1f"),
        both("memory", ".0f", 1e6),
        both("return", ".1f"),
    )
    return [name, ours["size"], *rates, *others]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", default="auto", choices=["auto", "on", "off"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the env steps")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--accelerator", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.worker == "device":
        import jax

        print(json.dumps(jax.devices()[0].device_kind))
    elif args.worker:
        print(
            json.dumps(
                measure(args.workloads[0], args.worker, args.kernels, args.scale, args.accelerator)
            )
        )
    else:
        device = common.in_new_process(__file__, "device")
        print(f"Device {device}; {common.hardware()}; {common.versions('jax', 'gymnax', 'rejax')}")
        print(
            "Pairs are jaxrl / peer. The return is the median over members; rejax samples its "
            "actions.\n"
        )
        header = [
            "workload",
            "members x steps",
            "steps/s",
            "peer",
            "ratio",
            "by repeat",
            "compile s",
            "closing s",
            "peak MB",
            "return",
        ]
        names = args.workloads or WORKLOADS
        common.print_table(header, (compare(name, args, device != "cpu") for name in names))


if __name__ == "__main__":
    main()
